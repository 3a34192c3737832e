"""Flattening the structs and lists of Parquet and JSON into plain columns."""

from dataclasses import replace

import numpy as np
import polars as pl
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Ints, Matrix
from redan.core.errors import InputError
from redan.data import roles
from redan.data.cells import canonical_csr, downcast, is_number, to_text
from redan.data.raw_table import RawTable, clean_names

# A list of numbers under one of these names is the whole row, so its columns are f0, f1, ...
_ROW_VECTORS = ("features", "x", "X")
# Zeek's list of the tunnels that carried a connection, which are identifiers.
_ZEEK_TUNNELS = "tunnel_parents"


def flatten(source: str, frame: pl.DataFrame) -> RawTable:
    """Structs become dotted columns, lists of numbers numbered columns, and lists of strings 0/1 features."""
    flat: list[pl.Series] = []
    string_lists: list[pl.Series] = []
    # A stack, so that a struct's fields take its place in the order of the columns.
    pending = frame.get_columns()[::-1]
    while pending:
        column = pending.pop()
        if isinstance(column.dtype, pl.Array):
            column = column.arr.to_list()
        if isinstance(column.dtype, pl.Struct):
            pending += [field.alias(f"{column.name}.{field.name}") for field in column.struct.unnest()][::-1]
        elif not isinstance(column.dtype, pl.List):
            flat.append(column)
        elif _holds_no_features(column.name) or column.dtype.inner.is_nested():
            flat.append(to_text(column))
        elif is_number(inner := column.dtype.inner) and inner != pl.Null:  # type: ignore[arg-type]
            flat += _vector_columns(column, source)
        else:
            string_lists.append(column)
    names = clean_names([column.name for column in flat])
    renamed = [column.alias(name) for column, name in zip(flat, names, strict=True)]
    raw = RawTable.of_frame(source, pl.DataFrame(renamed))
    return _with_string_lists(raw, string_lists) if string_lists else raw


def multi_hot(strings: pl.Series, lengths: Ints, source: str) -> tuple[Matrix, list[str]]:
    """The 0/1 matrix of rows that hold `lengths` of these strings each, and its sorted column names."""
    names = strings.unique().sort()
    limits.COLUMNS.check(len(names), source)
    codes = strings.cast(pl.Enum(names)).to_physical().to_numpy().astype(np.int32)
    starts = np.r_[0, np.cumsum(lengths)]
    X = sparse.csr_array((np.ones(len(codes), bool), codes, starts), shape=(len(lengths), len(names)))
    return downcast(canonical_csr(X)), names.to_list()


def _holds_no_features(name: str) -> bool:
    return roles.names_label_or_identifier(name) or name == _ZEEK_TUNNELS


def _vector_columns(column: pl.Series, source: str) -> list[pl.Series]:
    lengths = column.list.len().fill_null(0)
    if lengths.n_unique() > 1:
        raise InputError(
            f"{source}: the lists of numbers in {column.name!r} differ in length. "
            "Give every row the same number, or list features by name."
        )
    length = lengths[0] if len(column) else 0
    limits.COLUMNS.check(length, source)
    if not length:
        return []
    prefix = "f" if column.name in _ROW_VECTORS else f"{column.name}."
    cells = column.explode().to_numpy().reshape(len(column), length)
    return [pl.Series(f"{prefix}{at}", values) for at, values in enumerate(cells.T)]


def _with_string_lists(raw: RawTable, lists: list[pl.Series]) -> RawTable:
    """The strings of a column called `features` are whole names. Any other column's name is their prefix."""
    pieces = [sparse.csr_array(raw.block)] if raw.block_names else []
    names: list[str] = []
    lost_repeats = False
    for column in lists:
        present = column.cast(pl.List(pl.String)).list.drop_nulls()
        lengths = present.list.len().fill_null(0).to_numpy().astype(np.int64)
        strings = present.explode().drop_nulls().str.strip_chars()
        if column.name.casefold() != "features":
            strings = f"{column.name}::" + strings
        X, distinct = multi_hot(strings, lengths, raw.source)
        lost_repeats |= bool(X.sum() < len(strings))
        pieces.append(X)
        names += distinct
    if twice := set(names) & set(raw.columns):
        raise InputError(f"{raw.source} has {min(twice)!r} both as a column and in a list. Rename one.")
    X = sparse.hstack(pieces, format="csr")
    joined = RawTable.of_matrix(raw.source, X, [*raw.block_names, *names], raw.frame)
    return replace(joined, implicit_zeros=True, lost_repeats=lost_repeats, dtypes=raw.dtypes)
