"""Tables from arrays and frames that the caller holds."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Matrix, blocks, take_columns
from redan.core.errors import InputError
from redan.data.assemble import assemble
from redan.data.cells import canonical_csr, narrowed
from redan.data.formats.jsonlines import listed, lists_ones
from redan.data.labels import AUTOMATIC, Labels
from redan.data.matching import align
from redan.data.raw_table import RawTable, clean_names, stands_apart
from redan.data.table import Table, numbered

SOURCE = "the data"


def table_from(X: Any, y: Any = None, labels: Labels = AUTOMATIC, *, need_labels: bool = False) -> Table:
    """The table of a NumPy array, a SciPy sparse matrix, a pandas or Polars frame, or a list of rows.

    `y` is 1 for malicious. Without it, a frame's own label column is used if every row has a plain
    label; with `need_labels` or any of `labels`, it must have one, and unlabelled rows are left out.
    """
    sheet = _sheet(X)
    limits.COLUMNS.check(len(sheet.columns), SOURCE)
    written = None if y is None else label_series(y, len(sheet), SOURCE)
    needed = need_labels or y is not None or labels != AUTOMATIC
    return assemble([sheet], labels, need_labels=needed, from_file=False, y=written)


def inputs_from(X: Any, names: tuple[str, ...] | None, width: int | None) -> Matrix:
    """The caller's rows as the inputs of a model with these names and this width."""
    plain = (type(X) is np.ndarray or sparse.issparse(X)) and X.dtype.kind in "biuf" and X.ndim == 2
    # Naming and matching the columns would cost several times the scoring of a row. Of names, only
    # f0, f1, ... in another order can move an array's columns.
    in_order = not names or not re.fullmatch(r"f\d+", names[0]) or names == numbered(len(names))
    if plain and in_order and X.shape[0] and X.shape[1] == width:
        return numeric_matrix(X, SOURCE)
    table, inputs = align(X if isinstance(X, Table) else table_from(X), names, width)
    return take_columns(table.X, inputs)


def label_series(y: Any, height: int, source: str) -> pl.Series:
    values = _series("y", y) if _is_pandas(y) and y.ndim == 1 else y
    if not isinstance(values, pl.Series):
        array = _array(values)
        if array.ndim != 1 and array.shape[1:] != (1,):
            raise InputError(
                f"{source}: y has shape {array.shape}. Give one label for each row, 1 for malicious."
            )
        values = _from_array("y", array.ravel())
    if len(values) != height:
        raise InputError(
            f"{source}: X has {height:,} rows but y has {len(values):,}. Give one label for each row."
        )
    return values.alias("y")


def numeric_matrix(X: Any, source: str) -> Matrix:
    """Rows by columns of real numbers, in the form of `Table.X`."""
    if X.ndim != 2:
        raise InputError(
            f"{source}: X has shape {X.shape}. Give rows by columns; one row is X.reshape(1, -1)."
        )
    if X.dtype.kind not in "biuf":
        raise InputError(f"{source}: X holds {X.dtype} values. Give real numbers.")
    limits.COLUMNS.check(X.shape[1], source)
    return narrowed(canonical_csr(X) if sparse.issparse(X) else X)


def _sheet(X: Any) -> RawTable:
    if isinstance(X, pl.LazyFrame):
        X = X.collect()
    if isinstance(X, list | tuple) and X and isinstance(X[0], dict):
        if not all(isinstance(row, dict) and all(isinstance(key, str) for key in row) for row in X):
            raise InputError(f"{SOURCE}: X is not a table. Give every row as a dict from names to values.")
        if lists_ones(X):
            return listed(SOURCE, enumerate(X, 1), 8 * sum(map(len, X)))
        X = pl.DataFrame(X, infer_schema_length=None, strict=False)
    if isinstance(X, pl.DataFrame):
        return RawTable.of_frame(SOURCE, X)
    if _is_pandas(X) and X.ndim == 2:
        return _from_pandas(X)
    if not sparse.issparse(X):
        try:
            X = np.ma.filled(X.astype(np.float64), np.nan) if np.ma.isMaskedArray(X) else _array(X)
        except (ValueError, TypeError) as error:
            raise InputError(f"{SOURCE}: X is not a table ({error}). Give rows of equal length.") from error
        if X.dtype.names:
            return RawTable.of_frame(
                SOURCE, pl.DataFrame([_from_array(name, X[name]) for name in X.dtype.names])
            )
        if X.ndim == 2 and X.dtype.kind in "OUS":
            columns = map(_from_array, numbered(X.shape[1]), X.T)
            return replace(RawTable.of_frame(SOURCE, pl.DataFrame(list(columns))), named=False)
    matrix = numeric_matrix(X, SOURCE)
    names = numbered(X.shape[1])
    return replace(
        RawTable.of_matrix(SOURCE, matrix, names), named=False, dtypes=dict.fromkeys(names, X.dtype)
    )


def _array(values: Any) -> np.ndarray:
    # A PyTorch tensor may be on a GPU, or carry gradients.
    return values.numpy(force=True) if hasattr(values, "requires_grad") else np.asarray(values)


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def _from_pandas(frame: Any) -> RawTable:
    raw = [str(name) for name in frame.columns]
    named = list(frame.columns) != list(range(len(raw)))
    names = numbered(len(raw)) if not named else tuple(raw) if len(set(raw)) == len(raw) else clean_names(raw)
    kinds = list(frame.dtypes)
    thin = [getattr(kind, "fill_value", None) == 0 for kind in kinds]
    plain = thin if any(thin) else [isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in kinds]
    bulk = [at for at, name in enumerate(names) if plain[at] and not stands_apart(name)]
    if any(thin) and bulk:
        block = frame.iloc[:, bulk].sparse.to_coo()
    else:
        block = _rows_of(frame, bulk, np.result_type(np.uint8, *{kinds[at] for at in bulk}))
    X = numeric_matrix(block, SOURCE)
    rest = [_series(names[at], frame.iloc[:, at]) for at in sorted(set(range(len(names))) - set(bulk))]
    sheet = RawTable.of_matrix(SOURCE, X, [names[at] for at in bulk], pl.DataFrame(rest))
    types = {kind: _numeric_type(kind) for kind in set(kinds)}
    dtypes = {
        name: dtype for name, kind in zip(names, kinds, strict=True) if (dtype := types[kind]) is not None
    }
    return replace(sheet, columns=names, named=named, dtypes=dtypes)


def _numeric_type(kind: Any) -> np.dtype[Any] | None:
    """The NumPy type behind a plain, nullable, sparse or categorical pandas type, if it is numeric."""
    if hasattr(kind, "categories"):
        return _numeric_type(kind.categories.dtype)
    plain = getattr(kind, "numpy_dtype", getattr(kind, "subtype", kind))
    return plain if isinstance(plain, np.dtype) and plain.kind in "biuf" else None


def _rows_of(frame: Any, columns: list[int], dtype: np.dtype) -> np.ndarray:
    """These columns in C order. Integers are often 0/1, so they are narrowed a few columns at a time."""
    if dtype.kind == "f" or dtype.itemsize == 1:
        numbers = frame if len(columns) == frame.shape[1] else frame.iloc[:, columns]
        return np.ascontiguousarray(numbers.to_numpy(dtype))
    cuts = list(blocks(len(columns), 4 * len(frame)))
    pieces = [narrowed(frame.iloc[:, columns[cut]].to_numpy(dtype)) for cut in cuts]
    rows = np.empty((len(frame), len(columns)), np.result_type(*{piece.dtype for piece in pieces}))
    for cut, piece in zip(cuts, pieces, strict=True):
        rows[:, cut] = piece
    return rows


def _series(name: str, column: Any) -> pl.Series:
    """A pandas column, by way of NumPy so that PyArrow is not needed."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return _from_array(name, column.to_numpy())
    cells = column.to_numpy(object, copy=True)
    cells[column.isna().to_numpy(bool)] = None
    series = _from_array(name, cells)
    return (
        series.cast(pl.Categorical)
        if column.dtype.name == "category" and series.dtype == pl.String
        else series
    )


def _from_array(name: str, array: np.ndarray) -> pl.Series:
    if array.dtype.kind in "biuf":
        return pl.Series(name, array)
    cells = array.astype(str).tolist() if array.dtype.kind in "SMm" else array.tolist()
    if all(cell is None or isinstance(cell, int | float | np.number | np.bool_) for cell in cells):
        return pl.Series(name, np.array(cells, np.float64), nan_to_null=True)
    return pl.Series(name, [None if cell is None or cell != cell else str(cell) for cell in cells], pl.String)
