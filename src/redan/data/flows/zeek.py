"""The layout of Zeek's conn.log: TSV, JSON, and the labelled forms of IoT-23."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core.arrays import Matrix, to_dense
from redan.core.errors import InputError, listing
from redan.data.cells import to_text
from redan.data.flows.parser import LineBatch, LogParser
from redan.data.flows.records import (
    PreparedFlows,
    numeric_column,
    with_columns,
    with_numeric_ports,
    with_text_as_numbers,
)
from redan.data.raw_table import RawTable
from redan.data.table import BaseTable, Table, TableT

# Zeek leaves these unset in a connection for which no time elapsed.
TIMED_FIELDS = ("duration", "orig_bytes", "resp_bytes")
# The fields that read as 0 where a file leaves them unset.
UNSET_IS_ZERO = (*TIMED_FIELDS, "missed_bytes")
# The side column that remembers where they were: bit i is set where the file left `UNSET_IS_ZERO[i]` unset.
UNSET = "redan.unset"
_REQUIRED = ("orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes")
NUMBERS = (*TIMED_FIELDS, *_REQUIRED, "missed_bytes")
TEXT = ("proto", "conn_state")
FEATURES = (*NUMBERS, *TEXT)
_PORTS = ("id.orig_p", "id.resp_p")
FIELDS = (*FEATURES, *_PORTS, "ts", "uid", "id.orig_h", "id.resp_h", "service", "history", "tunnel_parents")
# IoT-23 joins its two labels to the last field with spaces, in the header and in the rows.
LABEL_JOINT = " {2,}"


def is_log(start: bytes) -> bool:
    """Whether a file that starts so is in Zeek's TSV form."""
    return start.startswith((b"#separator", b"#fields"))


def read_log(source: str, chunks: Iterable[bytes]) -> Iterator[RawTable]:
    """The rows of a log in Zeek's TSV form. Those of joined logs have the columns of their own header."""
    parser = LogParser(source, strict=True)
    return (_raw_table(source, batch) for chunk in chunks for batch in parser.feed(chunk))


def _raw_table(source: str, batch: LineBatch) -> RawTable:
    frame, lines = batch.cells, batch.lines
    if frame.to_series(-1).has_nulls():
        filled = np.array([bool(line.strip()) for line in batch.text.split(b"\n")[:-1]])
        frame, lines = frame.filter(filled), lines[filled]
    typed = [_as_numbers_if_plain(cells) if cells.name in (*NUMBERS, "ts") else cells for cells in frame]
    return replace(RawTable.of_frame(source, pl.DataFrame(typed)), lines=lines)


def _as_numbers_if_plain(cells: pl.Series) -> pl.Series:
    """The cells as numbers, unless one is stray text, which `prepare` will then name."""
    numbers = cells.cast(pl.Float64, strict=False)
    return numbers if numbers.null_count() == cells.null_count() + (cells == "-").sum() else cells


def split_joined_labels(raw: RawTable) -> RawTable:
    """The table with IoT-23's two labels split from the last field. Any other table is returned as it is."""
    last = raw.columns[-1] if raw.columns else ""
    parts = re.split(LABEL_JOINT, last)
    if len(parts) < 2 or "label" not in parts or set(parts) & set(raw.columns):
        return raw
    raw = raw.spill([last])
    cells = to_text(raw.frame[last]).str.replace_all(LABEL_JOINT, "\t").str.splitn("\t", len(parts))
    frame = raw.frame.drop(last).hstack(cells.struct.rename_fields(parts).struct.unnest().get_columns())
    return replace(raw, columns=(*raw.columns[:-1], *parts), frame=frame)


def matches(raw: RawTable) -> bool:
    """Whether these are the records of a conn.log."""
    columns = set(raw.columns)
    is_zeek = "id.orig_h" in columns or columns.issuperset(_REQUIRED)
    return is_zeek and all(name in raw.frame for name in TEXT)


def prepare(raw: RawTable, from_file: bool) -> PreparedFlows:
    """Type the counts. Those that a file leaves unset become 0; a caller's missing cells stay missing."""
    if absent := [name for name in _REQUIRED if name not in raw.columns]:
        raise InputError(f"{raw.source} is a Zeek conn.log without {listing(absent)}. Export every field.")
    raw = with_text_as_numbers(raw, NUMBERS)
    unset_rows = 0
    if from_file:
        optional = [numeric_column(raw, name) for name in UNSET_IS_ZERO]
        bits = np.packbits([cells.is_null().to_numpy() for cells in optional], axis=0, bitorder="little")[0]
        filled = [cells.fill_null(0.0) for cells in optional]
        raw = with_numeric_ports(with_columns(raw, [*filled, pl.Series(UNSET, bits)]), _PORTS)
        unset_rows = int(np.count_nonzero(bits))
    else:
        omitted = [name for name in UNSET_IS_ZERO if name not in raw.columns]
        raw = with_columns(raw, (numeric_column(raw, name) for name in omitted))
    return PreparedFlows(raw, FEATURES, unset_rows=unset_rows).with_origin("ts", "id.orig_h")


def is_from_file(table: BaseTable) -> bool:
    """Whether a table was read from a Zeek file, and so remembers which of its cells were unset."""
    side = table.first_chunk().side if table.layout == "zeek" else None
    return side is not None and UNSET in side


def with_unset_as_missing(table: TableT) -> TableT:
    """A Zeek file's table with NaN where the file left a cell unset. It is `table` if there is none."""
    if not is_from_file(table) or not any(_unset_bits(chunk).any() for chunk in table.chunks([UNSET])):
        return table

    def restored(chunk: Table) -> Matrix:
        X = to_dense(chunk.X, chunk.dtype).copy()
        for bit, name in enumerate(UNSET_IS_ZERO):
            if name in chunk.position:
                X[_unset_bits(chunk) & (1 << bit) != 0, chunk.position[name]] = np.nan
        return X

    return table.remade(restored, side=[UNSET])


def with_unset_as_zero(table: TableT) -> TableT:
    """A Zeek table with 0 for its missing durations and byte counts. It is `table` if there is none."""
    columns = unset_columns(table)
    if not columns:
        return table

    def filled(chunk: Table) -> Matrix:
        X = to_dense(chunk.X, chunk.dtype).copy()
        X[:, columns] = np.where(np.isnan(X[:, columns]), 0, X[:, columns])
        return X

    return table.remade(filled)


def unset_columns(table: BaseTable) -> list[int]:
    """The positions of the columns in which a Zeek table holds unset cells as missing."""
    if table.layout != "zeek":
        return []
    return [table.position[name] for name in UNSET_IS_ZERO if name in table.gaps]


def _unset_bits(chunk: Table) -> NDArray[np.uint8]:
    assert chunk.side is not None
    return chunk.side[UNSET].to_numpy()
