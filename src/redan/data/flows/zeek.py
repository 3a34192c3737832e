"""Zeek's conn.log: TSV, JSON, and the labelled forms of IoT-23."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import polars as pl

from redan.core.errors import InputError, listing
from redan.core.text import counted
from redan.data.cells import to_text
from redan.data.flows.records import frame_of, marked, numbers, ports, seconds, with_frame, words
from redan.data.formats.delimited import read_delimited
from redan.data.formats.dialect import Dialect
from redan.data.raw_table import RawTable, clean_names
from redan.data.streams import decode

# Zeek leaves these unset where a connection never got going.
_COUNTS = ("duration", "orig_bytes", "resp_bytes")
UNSET_IS_ZERO = (*_COUNTS, "missed_bytes")
_PACKETS = ("orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes")
NUMBERS = (*_COUNTS, *_PACKETS, "missed_bytes")
TEXT = ("proto", "conn_state")
FEATURES = (*NUMBERS, *TEXT)
_WORDS = (*TEXT, "uid", "id.orig_h", "id.resp_h", "service", "history", "tunnel_parents")
FIELDS = (*NUMBERS, *_WORDS, "ts", "id.orig_p", "id.resp_p")
_FLAGS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
_DIRECTIVE = re.compile(rb"^#(\w*)(.*)$", re.MULTILINE)
_GLUE = " {2,}"


def is_log(start: bytes) -> bool:
    return start.startswith((b"#separator", b"#fields"))


def read_log(source: str, chunks: Iterable[bytes]) -> Iterator[RawTable]:
    """The rows of a log in Zeek's TSV form."""
    chunks = iter(chunks)
    start = next(chunks)
    header = re.match(rb"(?:#.*\n)*", start)
    assert header is not None
    directives = {name: value.rstrip(b"\r") for name, value in _DIRECTIVE.findall(header[0])}
    fields = directives.get(b"fields", b"")
    if len(fields) < 2 or not fields[:1].isascii():
        raise InputError(f"{source} is a Zeek log with no #fields line. Give the log with its whole header.")
    if (kind := decode(directives.get(b"path", b" conn")[1:])) and not kind.startswith("conn"):
        raise InputError(f"{source} is Zeek's {kind!r} log. Give its conn.log.")
    separator = decode(fields[:1])
    cells = decode(fields[1:]).split(separator)
    dialect = Dialect(separator, clean_names(cells), tuple(cells), header[0].count(b"\n"), quoted=False)
    return read_delimited(source, (_rows(chunk, fields, source) for chunk in chain([start], chunks)), dialect)


def _rows(chunk: bytes, fields: bytes, source: str) -> bytes:
    """The chunk with its directives blanked: rotated logs, once joined, have them between rows."""
    if not chunk.startswith(b"#") and b"\n#" not in chunk:
        return chunk
    if any(name == b"fields" and value.rstrip(b"\r") != fields for name, value in _DIRECTIVE.findall(chunk)):
        raise InputError(
            f"{source} joins Zeek logs that have different #fields. Give them as separate files."
        )
    return _DIRECTIVE.sub(b"", chunk)


def unglued(sheet: RawTable) -> RawTable:
    """IoT-23 joins its two labels to the last field with spaces, in the header and in the rows."""
    name = sheet.columns[-1] if sheet.columns else ""
    parts = re.split(_GLUE, name)
    if len(parts) < 2 or "label" not in parts or set(parts) & set(sheet.columns):
        return sheet
    sheet = sheet.spill([name])
    cells = to_text(sheet.frame[name]).str.replace_all(_GLUE, "\t").str.splitn("\t", len(parts))
    frame = sheet.frame.drop(name).hstack(cells.struct.rename_fields(parts).struct.unnest().get_columns())
    return replace(sheet, columns=(*sheet.columns[:-1], *parts), frame=frame)


def matches(sheet: RawTable) -> bool:
    columns = set(sheet.columns)
    known = "id.orig_h" in columns or columns.issuperset(_PACKETS)
    return known and all(name in sheet.frame for name in TEXT)


def records(sheet: RawTable) -> pl.DataFrame:
    """The records under Zeek's own names, alike for TSV and JSON: `ts` in seconds, unset fields null."""
    frame = frame_of(sheet)
    return frame.with_columns(
        *numbers(frame, NUMBERS, sheet),
        *(seconds(frame[name]) for name in ("ts",) if name in frame),
        *(ports(frame[name]) for name in ("id.orig_p", "id.resp_p") if name in frame),
        *(words(frame[name]) for name in _WORDS if name in frame),
        *(_flags(frame[name]) for name in ("local_orig", "local_resp") if name in frame),
    )


def _flags(column: pl.Series) -> pl.Series:
    return words(column).str.to_lowercase().replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)


def prepare(sheet: RawTable) -> tuple[RawTable, tuple[str, ...]]:
    frame = records(sheet)
    if lacking := [name for name in _PACKETS if name not in frame]:
        raise InputError(f"{sheet.source} is a Zeek conn.log without {listing(lacking)}. Export every field.")
    frame = frame.with_columns(pl.lit(None, pl.Float64).alias(name) for name in NUMBERS if name not in frame)
    unset = frame.select(pl.any_horizontal(pl.col(UNSET_IS_ZERO).is_null()).sum()).item()
    sheet = with_frame(sheet, frame.with_columns(pl.col(UNSET_IS_ZERO).fill_null(0.0))).noting(
        "Zeek connections: the features are duration, bytes, packets, protocol and state."
    )
    if unset:
        sheet = sheet.noting(
            "An unset duration or byte count means that none elapsed, and reads as 0: "
            f"{counted(unset, 'row')}."
        )
    return marked(
        sheet, frame.get_column("ts", default=None), frame.get_column("id.orig_h", default=None)
    ), FEATURES
