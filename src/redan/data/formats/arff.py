"""Weka's ARFF format. Its rows, dense or sparse, are rewritten line for line as CSV, for that parser."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from redan.core import limits
from redan.core.errors import InputError
from redan.data.formats.delimited import TextColumns, read_delimited
from redan.data.formats.dialect import Dialect, sniff
from redan.data.raw_table import RawTable, clean_names
from redan.data.streams import CHUNK_BYTES, decode

# Python before 3.11.5 mismatches a possessive repeat of a group, so those are written as atomic groups.
_START = re.compile(rb"(?>(?:\s*+%[^\n]*+)*)\s*+@relation\b", re.IGNORECASE)
_QUOTED = r"""'(?>(?:[^'\\]++|\\.)*)'|"(?>(?:[^"\\]++|\\.)*)\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)", re.IGNORECASE)
# A cell, with the comma after it. In a sparse row, it starts with the number of its column.
_CELL = re.compile(rf"\s*+((?>(?:{_QUOTED}|[^,'\"%{{}}]++)*))(,?)")
# Tabs may stand for the commas, outside quotes and unless a comment follows.
_TABS = re.compile(rf"({_QUOTED})|\t\s*+(?!%)")
# In rows whose quoted cells are each cut down to one quote: what CSV would read otherwise. A quote or `?`
# counts unless it is a whole cell.
_IRREGULAR = re.compile(rb"[\"%{} \t'?](?:(?<![?'])|[^,\r\n]|(?<=[^,\n].))")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def is_arff(start: bytes) -> bool:
    return _START.match(start) is not None


def read_arff(source: str, chunks: Iterable[bytes], text_columns: TextColumns) -> Iterator[RawTable]:
    """One raw table for each chunk. As in CSV, nominal values that are all numbers are read as numbers."""
    chunks = iter(chunks)
    attributes: list[tuple[str, str]] = []
    lines = ((line, text) for text in map(io.BytesIO, chunks) for line in text)
    for number, (raw_line, text) in enumerate(lines, 1):
        line = decode(raw_line).strip()
        if line.lower().startswith("@data"):
            first_rows = text.read()
            break
        if found := _ATTRIBUTE.fullmatch(line):
            attributes.append((_unquoted(found[1]), found[2]))
        is_known = found or not line or line.lower().startswith(("%", "@relation"))
        if not is_known or (found and found[2].lower().startswith("relational")):
            raise InputError(f"{source}, line {number}, declares no plain @attribute. Correct or delete it.")
    else:
        raise InputError(f"{source} has no @data line. Put one above its rows.")
    limits.COLUMNS.check(len(attributes), source)
    # A sparse row leaves out the cells that are 0, which for a nominal attribute is its first value.
    omitted = [_csv_cell(_cells(kind[1:])[0][0]) if kind[0] == "{" else "0" for _, kind in attributes]
    rows = _as_csv(source, (chunk for part in ([first_rows], chunks) for chunk in part), omitted, number)
    first = next(filter(None, rows), b"")
    dialect = Dialect(",", names=clean_names([name for name, _ in attributes]), preamble=number)
    with suppress(InputError):
        dialect = replace(dialect, binary_run=sniff(first, source, separators=",").binary_run)
    for part in read_delimited(source, chain([b"\n" * number, first], rows), dialect, text_columns):
        yield replace(part, named=True, from_csv=False)


def _as_csv(source: str, chunks: Iterable[bytes], omitted: Sequence[str], number: int) -> Iterator[bytes]:
    """The rows as CSV, line for line. The file has `number` lines above them."""
    for chunk in chunks:
        if (regular := _regular_as_csv(chunk)) is not None:
            number += chunk.count(b"\n")
            yield regular
            continue
        rewritten = bytearray()
        for line in decode(chunk).split("\n")[:-1]:
            number += 1
            limits.DENSE_CELLS.check(number * len(omitted), source)
            rewritten += f"{_csv_line(line.strip(), omitted, f'{source}, line {number}')}\n".encode()
            if len(rewritten) > CHUNK_BYTES:
                yield bytes(rewritten)
                rewritten.clear()
        yield bytes(rewritten)


def _regular_as_csv(chunk: bytes) -> bytes | None:
    """Dense rows with no escapes, rewritten all at once. None for any others."""
    parts = (re.sub(rb"(?m)^%.*", b"", chunk) if b"%" in chunk else chunk).split(b"'")
    outside = b"'".join(parts[::2]).replace(b", ", b",")
    if len(parts) % 2 == 0 or _IRREGULAR.search(outside) or re.search(rb'[\\"\n]', b"".join(parts[1::2])):
        return None
    parts[::2] = outside.replace(b"?", b"").split(b"'")
    return b'"'.join(parts)


def _csv_line(line: str, omitted: Sequence[str], place: str) -> str:
    is_sparse = line.startswith("{")
    if "," not in line and not is_sparse:
        line = _TABS.sub(lambda found: found[1] or ",", line)
    cells, rest = _cells(line.removeprefix("{"))
    if rest.partition("%")[0].strip() != ("}" if is_sparse else ""):
        raise InputError(
            f"{place}, cannot be read from {rest[:20]!r} on. Check its quotes and braces, and delete any "
            "weight of the row."
        )
    if not is_sparse:
        return ",".join(map(_csv_cell, cells))
    row = list(omitted)
    for cell in filter(None, cells):
        column, *value = cell.split(maxsplit=1)
        if not (value and column.isdecimal() and int(column) < len(row)):
            raise InputError(f"{place}, has {cell[:20]!r}. Give a column below {len(row):,}, and its value.")
        row[int(column)] = _csv_cell(value[0])
    return ",".join(row)


def _cells(text: str) -> tuple[list[str], str]:
    """The cells with which `text` starts, and what follows them."""
    cells = []
    for found in _CELL.finditer(text):
        cells.append(found[1].strip())
        if not found[2]:
            break
    return cells, text[found.end() :]


def _unquoted(cell: str) -> str:
    if not cell.startswith(("'", '"')):
        return cell
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), cell[1:-1])


def _csv_cell(cell: str) -> str:
    if cell == "?":
        return ""
    text = _unquoted(cell).replace('"', '""')
    return f'"{text}"' if re.search('[,"\r\n]', text) else text
