"""The reader of JSON Lines, and of JSON files that hold one array of records."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import polars as pl
from scipy import sparse

from redan.core import limits
from redan.core.errors import InputError
from redan.data import roles
from redan.data.cells import canonical_csr, downcast
from redan.data.formats.nested import flatten
from redan.data.raw_table import RawTable
from redan.data.streams import decode

Json: TypeAlias = Any
JsonRecord: TypeAlias = dict[str, Json]

_START = re.compile(rb'\s*(\{\s*["}]|\[\s*[\[{\]])')
_KEY = r'"(?:[^"\\]|\\.)*"\s*:'
_NOT_QUOTE_OR_BRACKET = bytes(set(range(256)) - set(b'"[]{}'))
# Whether records list only their ones is judged by this many.
_SAMPLE_RECORDS = 200
# A table of more cells than this may have at most so many for each byte of its text.
_FEW_CELLS = 2**22
_MAX_CELLS_PER_BYTE = 8


def is_json(start: bytes) -> bool:
    """Whether a file that starts so holds JSON objects, or an array of objects or arrays."""
    return _START.match(start) is not None


def read_json(source: str, chunks: Iterable[bytes]) -> Iterator[RawTable]:
    """One raw table for each chunk of JSON Lines."""
    only_ones = None
    lines_read = 0
    for chunk in chunks:
        _check_nesting(chunk, source)
        every_line = decode(chunk).split("\n")[:-1]
        lines = {number: line for number, line in enumerate(every_line, lines_read + 1) if line.strip()}
        lines_read += len(every_line)
        if not lines:
            continue
        if only_ones is None:
            only_ones = lists_only_ones(_records(source, lines))
        if only_ones:
            raw = from_listed_ones(source, zip(lines, _records(source, lines), strict=True), len(chunk))
        else:
            raw = flatten(source, _frame(source, lines))
        yield replace(raw, lines=np.array(list(lines)))


def try_read_ndjson(
    text: bytes, height: int, schema: Mapping[str, type[pl.DataType] | pl.Struct] | None = None
) -> pl.DataFrame | None:
    """Polars' quick reading of `height` lines. None if it fails or drops one, which leaves them to `json`."""
    try:
        frame = pl.read_ndjson(text, schema=schema, infer_schema_length=None)
    except pl.exceptions.PolarsError:
        return None
    return frame if frame.height == height else None


def lists_only_ones(records: Iterable[JsonRecord]) -> bool:
    """Whether records name only the 0/1 features that are 1, so that the others are 0."""
    sample = islice(records, _SAMPLE_RECORDS)
    values = [value for record in sample for value in _features_and_rest(record)[0].values()]
    return bool(values) and all(_is_number(value) and value == 1 for value in values)


def from_listed_ones(source: str, records: Iterable[tuple[int, JsonRecord]], size: int) -> RawTable:
    """The sparse table of such records, each after its line's number. They take about `size` bytes."""
    column_of: dict[str, int] = {}
    indices: list[int] = []
    values: list[float | None] = []
    starts = [0]
    others = []
    for line, record in records:
        features, rest = _features_and_rest(record)
        for name, value in features.items():
            if value is not None and not _is_number(value):
                raise InputError(
                    f"{source}, line {line}, has {str(value)[:60]!r} for {name!r}. Write 1 there."
                )
        indices += (column_of.setdefault(name, len(column_of)) for name in features)
        values += features.values()
        starts.append(len(indices))
        others.append({key: None if value is None else str(value) for key, value in rest.items()})
    entries = (np.array(values, np.float64), np.array(indices, np.int64), starts)
    X = sparse.csr_array(entries, shape=(len(others), len(column_of)))
    keys = dict.fromkeys(key for rest in others for key in rest)
    if twice := keys.keys() & column_of.keys():
        raise InputError(f"{source} has both text and numbers under {min(twice)!r}. Give each key one type.")
    _check_cells(len(others) * len(keys), size, source)
    frame = pl.DataFrame([_column(key, [rest.get(key) for rest in others]) for key in keys])
    raw = RawTable.of_matrix(source, downcast(canonical_csr(X)), list(column_of), frame)
    return replace(raw, implicit_zeros=True, notes=("A feature that a record leaves out is 0.",))


def _is_number(value: Json) -> bool:
    """Whether it is a number that float64 can hold, which not all of Python's integers are."""
    if isinstance(value, int):
        return abs(value) <= sys.float_info.max
    return isinstance(value, float | np.integer | np.floating | np.bool_)


def _features_and_rest(record: JsonRecord) -> tuple[JsonRecord, JsonRecord]:
    """A record's features, which may stand under the key `features`, and its other fields."""
    if isinstance(record.get("features"), dict):
        return record["features"], {key: value for key, value in record.items() if key != "features"}
    rest = {
        key: value
        for key, value in record.items()
        if isinstance(value, str) or roles.names_label_or_identifier(key)
    }
    return {key: value for key, value in record.items() if key not in rest}, rest


def _frame(source: str, lines: dict[int, str]) -> pl.DataFrame:
    text = "\n".join(lines.values())
    # Every key will be a column of every row.
    keys = pl.Series([text]).str.extract_all(_KEY).explode().n_unique()
    _check_cells(len(lines) * keys, len(text), source)
    if (frame := try_read_ndjson(text.encode(), len(lines))) is not None:
        return frame
    # Python's parser names the faulty line, and takes the NaN and Infinity that Python writes.
    records = list(_records(source, lines))
    names = dict.fromkeys(key for record in records for key in record)
    try:
        return pl.DataFrame([_column(key, [record.get(key) for record in records]) for key in names])
    except (pl.exceptions.PolarsError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{source} mixes lists, objects and plain values under one key. Give each key one type."
        ) from error


def _column(name: str, cells: list[Json]) -> pl.Series:
    """Lists or objects as they are, and plain values as text. A mixture raises TypeError."""
    kinds = set(map(type, cells)) - {type(None)}
    if kinds <= {list} or kinds <= {dict}:
        return pl.Series(name, cells, strict=False)
    if kinds & {list, dict}:
        raise TypeError(name)
    return pl.Series(name, [None if cell is None or cell != cell else str(cell) for cell in cells], pl.String)


def _records(source: str, lines: dict[int, str]) -> Iterator[JsonRecord]:
    for number, line in lines.items():
        record = _parse(line, f"{source}, line {number},")
        if not isinstance(record, dict):
            raise InputError(f"{source}, line {number}, is not a JSON object. Give one record on each line.")
        yield record


def array_as_lines(source: str, chunks: Iterable[bytes]) -> bytes:
    """One JSON array, which is read whole, as JSON Lines."""
    text = b"".join(chunks)
    _check_nesting(text, source)
    rows = (row if isinstance(row, dict) else {"features": row} for row in _parse(decode(text), source))
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def _parse(text: str, where: str) -> Json:
    try:
        value = json.loads(text)
        if "\\u" in text:
            json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
        return value
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where} is not valid JSON ({error}). Give one whole record on each line."
        ) from error


def _check_nesting(text: bytes, source: str) -> None:
    """Parsers recurse, so the depth of brackets outside strings is measured before any of them runs."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_QUOTE_OR_BRACKET), np.uint8)
    is_quote = marks == ord('"')
    in_string = np.logical_xor.accumulate(is_quote)
    brackets = marks[~is_quote & ~in_string]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    limits.NESTING.check(int(np.cumsum(steps, dtype=np.int32).max(initial=0)), source)


def _check_cells(cells: int, size: int, source: str) -> None:
    if cells > max(_FEW_CELLS, _MAX_CELLS_PER_BYTE * size):
        raise InputError(
            f"{source} has records that share few of their keys, so its table would be nearly all gaps. "
            "List only the features that are 1, or store it sparse, as NPZ or svmlight."
        )
