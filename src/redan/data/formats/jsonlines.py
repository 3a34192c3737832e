"""JSON Lines, and JSON files that hold one array of records."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from redan.core import limits
from redan.core.errors import InputError
from redan.data.cells import canonical_csr, narrowed
from redan.data.formats.nested import flattened
from redan.data.raw_table import RawTable, stands_apart
from redan.data.streams import decode

_START = re.compile(rb'\s*(\{\s*["}]|\[\s*[\[{\]])')
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_SAMPLE_LINES = 200
_FEW_CELLS = 2**22
_NUMBER: Any = int | float | None | np.integer | np.floating | np.bool_


def is_json(start: bytes) -> bool:
    return _START.match(start) is not None


def read_json(source: str, chunks: Iterable[bytes]) -> Iterator[RawTable]:
    chunks = iter(chunks)
    start = next(chunks)
    if is_array := start.lstrip().startswith(b"["):
        start = _as_lines(source, chain([start], chunks))
    listing_ones, above = None, 0
    for chunk in chain([start], chunks):
        _check_nesting(chunk, source)
        lines = decode(chunk).split("\n")[:-1]
        filled = [(above + at, line) for at, line in enumerate(lines, 1) if line and not line.isspace()]
        above += len(lines)
        if not filled:
            continue
        if listing_ones is None:
            listing_ones = lists_ones(_records(source, filled))
        numbers = [number for number, _ in filled]
        if listing_ones:
            sheet = listed(source, zip(numbers, _records(source, filled), strict=True), len(chunk))
        else:
            sheet = flattened(source, _frame(source, filled))
        yield sheet if is_array else replace(sheet, lines=np.array(numbers))


def _check_nesting(text: bytes, source: str) -> None:
    """Parsers recurse, so the depth is measured before any of them runs."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quote = marks == ord('"')
    brackets = marks[~quote & ~np.logical_xor.accumulate(quote)]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    limits.NESTING.check(int(np.cumsum(steps, dtype=np.int32).max(initial=0)), source)


def _parse(text: str, where: str) -> Any:
    try:
        value = json.loads(text)
        if "\\u" in text:
            json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
        return value
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where} is not valid JSON ({error}). Give one whole record on each line."
        ) from error


def _as_lines(source: str, chunks: Iterable[bytes]) -> bytes:
    text = b"".join(chunks)
    _check_nesting(text, source)
    rows = (row if isinstance(row, dict) else {"features": row} for row in _parse(decode(text), source))
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def _records(source: str, lines: list[tuple[int, str]]) -> Iterator[dict[str, Any]]:
    for number, line in lines:
        record = _parse(line, f"{source}, line {number},")
        if not isinstance(record, dict):
            raise InputError(f"{source}, line {number}, is not a JSON object. Give one record on each line.")
        yield record


def _frame(source: str, lines: list[tuple[int, str]]) -> pl.DataFrame:
    text = "\n".join(line for _, line in lines)
    # Every key will be a column of every row.
    keys = pl.Series([text]).str.extract_all(r'"(?:[^"\\]|\\.)*"\s*:').explode().n_unique()
    _check_cells(len(lines) * keys, len(text), source)
    try:
        frame = pl.read_ndjson(text.encode(), infer_schema_length=None)
        if frame.height == len(lines):
            return frame
    except pl.exceptions.PolarsError:
        pass
    # Python's parser names the faulty line, and takes the NaN and Infinity that Python writes.
    records = list(_records(source, lines))
    names = dict.fromkeys(key for record in records for key in record)
    try:
        return pl.DataFrame([_column(key, [record.get(key) for record in records]) for key in names])
    except (pl.exceptions.PolarsError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{source} mixes lists, objects and plain values under one key. Give each key one type."
        ) from error


def _check_cells(cells: int, size: int, source: str) -> None:
    if cells > max(_FEW_CELLS, 8 * size):
        raise InputError(
            f"{source} has records that share few of their keys, so its table would be nearly all gaps. "
            "List only the features that are 1, or store it sparse, as NPZ or svmlight."
        )


def _column(name: str, cells: list[Any]) -> pl.Series:
    kinds = set(map(type, cells)) - {type(None)}
    if kinds <= {list} or kinds <= {dict}:
        return pl.Series(name, cells, strict=False)
    if kinds & {list, dict}:
        raise TypeError(name)
    return pl.Series(name, [None if cell is None else str(cell) for cell in cells], pl.String)


def _features(record: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A record's features, which may stand under the key `features`, and its other fields."""
    if isinstance(record.get("features"), dict):
        return record["features"], {key: value for key, value in record.items() if key != "features"}
    other = {key: value for key, value in record.items() if isinstance(value, str) or stands_apart(key)}
    return {key: value for key, value in record.items() if key not in other}, other


def lists_ones(records: Iterable[dict[str, Any]]) -> bool:
    """Whether records name only the 0/1 features that are 1, so that the others are 0."""
    values = [value for record in islice(records, _SAMPLE_LINES) for value in _features(record)[0].values()]
    return bool(values) and all(isinstance(value, _NUMBER) and value == 1 for value in values)


def listed(source: str, records: Iterable[tuple[int, dict[str, Any]]], size: int) -> RawTable:
    """The sheet of such records, each with its line. `size` is about the bytes that they take."""
    column: dict[str, int] = {}
    indices: list[int] = []
    values: list[float | None] = []
    starts, others = [0], []
    for number, record in records:
        features, other = _features(record)
        for name, value in features.items():
            if not isinstance(value, _NUMBER) or abs(value or 0) > 1e308:
                raise InputError(
                    f"{source}, line {number}, has {str(value)[:60]!r} for {name!r}. Write 1 there."
                )
        indices += (column.setdefault(name, len(column)) for name in features)
        values += features.values()
        starts.append(len(indices))
        others.append({key: None if value is None else str(value) for key, value in other.items()})
    X = sparse.csr_array(
        (np.array(values, np.float64), np.array(indices, np.int64), starts), (len(others), len(column))
    )
    keys = dict.fromkeys(key for other in others for key in other)
    if twice := keys.keys() & column.keys():
        raise InputError(f"{source} has both text and numbers under {min(twice)!r}. Give each key one type.")
    _check_cells(len(others) * len(keys), size, source)
    frame = pl.DataFrame([_column(key, [other.get(key) for other in others]) for key in keys])
    sheet = RawTable.of_matrix(source, narrowed(canonical_csr(X)), list(column), frame)
    return replace(sheet, open_ended=True, notes=("A feature that a record leaves out is 0.",))
