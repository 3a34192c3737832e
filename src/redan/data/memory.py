"""Tables from the caller's arrays and frames, which are never written to. pandas is never imported."""

import re
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import polars as pl
from scipy import sparse

from redan.core import limits
from redan.core.arrays import BLOCK_CELLS, Matrix, blocks, take_columns
from redan.core.errors import InputError
from redan.data import roles
from redan.data.assemble import assemble
from redan.data.cells import canonical_csr, downcast, numpy_type
from redan.data.flows import zeek
from redan.data.formats.jsonlines import from_listed_ones, lists_only_ones
from redan.data.labels import AUTOMATIC, Labels
from redan.data.matching import align
from redan.data.raw_table import RawTable, clean_names
from redan.data.table import Table, default_names
from redan.data.values import EMPTY_STRING, NAN, empty_cell_value

SOURCE = "the data"
# An array, a sparse matrix, a tensor, a list, or a frame, column or type of pandas or Polars.
Container: TypeAlias = Any
# The `kind` of NumPy's booleans, integers and floats.
_REAL_KINDS = "biuf"
_NUMBER = int | float | np.integer | np.floating | np.bool_
# A rough size in bytes of one entry of a dict, for the limit on tables that are nearly all gaps.
_ENTRY_BYTES = 8


def table_from(
    X: Container, y: Container = None, labels: Labels = AUTOMATIC, *, need_labels: bool | None = None
) -> Table:
    """The table of rows that are already in memory.

    Args:
        X: A NumPy array, a SciPy sparse matrix, a pandas or Polars frame, or a list of rows.
        y: One label for each row, 1 for malicious. Without it, a frame's own label column is used if
            every row has a recognised label.
        labels: The label column and its values, if they are not recognised.
        need_labels: Whether the rows must have labels. If so, unlabelled rows are left out. By default
            they must if `labels` are given.
    """
    raw = _raw_table(X)
    limits.COLUMNS.check(len(raw.columns), SOURCE)
    table = assemble(
        [raw],
        labels,
        need_labels=y is not None or (labels != AUTOMATIC if need_labels is None else need_labels),
        from_file=False,
        y=None if y is None else label_series(y, len(raw), SOURCE),
    )
    assert isinstance(table, Table)
    return replace(table, reread=raw.written_column) if table.numeric_strings else table


def inputs_from(
    X: Container, names: tuple[str, ...] | None, width: int | None, *, own_model: bool = False
) -> Matrix:
    """The caller's rows as a model's inputs. The other arguments are those of `align`."""
    is_matrix = (type(X) is np.ndarray or sparse.issparse(X)) and X.dtype.kind in _REAL_KINDS and X.ndim == 2
    # Naming and matching the columns would cost several times the scoring of a row. Of a model's names,
    # only f0, f1, ... in another order can move an array's columns.
    in_order = not names or not re.fullmatch(r"f\d+", names[0]) or names == default_names(len(names))
    if is_matrix and in_order and X.shape[0] and X.shape[1] == width:
        return numeric_matrix(X, SOURCE)
    if is_frame_of(X, names):
        return frame_matrix(X)
    table = X if isinstance(X, Table) else table_from(X)
    table, inputs = align(zeek.with_unset_as_zero(table), names, width, own_model=own_model)
    return take_columns(table.X, inputs)


def is_frame_of(X: Container, names: tuple[str, ...] | None) -> bool:
    """Whether `X` is a pandas frame of plain numbers that a model of these inputs reads as they are."""
    if not (_is_pandas(X) and X.ndim == 2 and len(X) and tuple(X.columns) == names):
        return False
    return all(map(_is_real, set(X.dtypes))) and set(X.columns).isdisjoint(zeek.UNSET_IS_ZERO)


def frame_matrix(X: Container) -> Matrix:
    """A frame that `is_frame_of` a model's inputs, left in pandas' column-major order."""
    return numeric_matrix(X.to_numpy(np.result_type(np.uint8, *set(X.dtypes))), SOURCE)


def label_series(y: Container, height: int, source: str) -> pl.Series:
    """The labels of `height` rows as a column called `y`."""
    if not isinstance(y, pl.Series):
        array = _pandas_cells(y) if _is_pandas(y) and y.ndim == 1 else _to_array(y)
        if array.ndim != 1 and array.shape[1:] != (1,):
            raise InputError(
                f"{source}: y has shape {array.shape}. Give one label for each row, 1 for malicious."
            )
        y = _to_series("y", array.ravel())[0]
    if len(y) != height:
        raise InputError(
            f"{source}: X has {height:,} rows but y has {len(y):,}. Give one label for each row."
        )
    return y.alias("y")


def numeric_matrix(X: Matrix, source: str) -> Matrix:
    """An array or a sparse matrix of real numbers, in the form of `Table.X`."""
    if X.ndim != 2:
        raise InputError(
            f"{source}: X has shape {X.shape}. Give rows by columns; one row is X.reshape(1, -1)."
        )
    if X.dtype.kind not in _REAL_KINDS:
        raise InputError(f"{source}: X holds {X.dtype} values. Give real numbers.")
    limits.COLUMNS.check(X.shape[1], source)
    if sparse.issparse(X):
        return downcast(canonical_csr(X))
    # A batch that is cut from a frame's array is scattered in memory, and is best fetched only once.
    return downcast(X if X.flags.forc or X.size > BLOCK_CELLS else X.copy("K"))


def as_documents(X: Container) -> pl.Series | None:
    """A sequence of strings, or of lists of strings that are not the rows of a table, as one column."""
    is_sequence = isinstance(X, list | tuple | pl.Series) or getattr(X, "ndim", None) == 1
    if not is_sequence or sparse.issparse(X) or not len(X):
        return None
    cells = X.to_list() if hasattr(X, "to_list") else list(X)
    if all(isinstance(cell, str) for cell in cells):
        return pl.Series(cells, dtype=pl.String)
    are_lists = all(
        isinstance(cell, list | tuple) and all(isinstance(word, str) for word in cell) for cell in cells
    )
    if are_lists and (hasattr(X, "to_list") or len(set(map(len, cells))) > 1):
        return pl.Series(list(map(list, cells)), dtype=pl.List(pl.String))
    return None


def _raw_table(X: Container) -> RawTable:
    if isinstance(X, pl.LazyFrame):
        X = X.collect()
    if isinstance(X, list | tuple) and X and isinstance(X[0], dict):
        if not all(isinstance(row, dict) and all(isinstance(key, str) for key in row) for row in X):
            raise InputError(f"{SOURCE}: X is not a table. Give every row as a dict from names to values.")
        if lists_only_ones(X):
            return from_listed_ones(SOURCE, enumerate(X, 1), _ENTRY_BYTES * sum(map(len, X)))
        X = pl.DataFrame(X, infer_schema_length=None, strict=False)
    if (documents := as_documents(X)) is not None:
        X = documents.to_frame("documents")
    if isinstance(X, pl.DataFrame):
        raw = RawTable.of_frame(SOURCE, X)
        return replace(raw, originals={name: {"": None} for name in raw.frame.columns})
    if _is_pandas(X) and X.ndim == 2:
        return _from_pandas(X)
    if not sparse.issparse(X):
        try:
            X = np.ma.filled(X.astype(np.float64), np.nan) if np.ma.isMaskedArray(X) else _to_array(X)
        except (ValueError, TypeError) as error:
            raise InputError(f"{SOURCE}: X is not a table ({error}). Give rows of equal length.") from error
        if X.dtype.names:
            return from_columns({name: X[name] for name in X.dtype.names})
        if X.ndim == 2 and X.dtype.kind in "OUS":
            return replace(from_columns(dict(zip(default_names(X.shape[1]), X.T, strict=True))), named=False)
    matrix = numeric_matrix(X, SOURCE)
    names = default_names(X.shape[1])
    return replace(
        RawTable.of_matrix(SOURCE, matrix, names), named=False, dtypes=dict.fromkeys(names, X.dtype)
    )


def from_columns(columns: dict[str, np.ndarray]) -> RawTable:
    converted = {name: _to_series(name, cells) for name, cells in columns.items()}
    raw = RawTable.of_frame(SOURCE, pl.DataFrame([series for series, _ in converted.values()]))
    return replace(raw, originals={name: originals for name, (_, originals) in converted.items()})


def _to_array(values: Container) -> np.ndarray:
    # A PyTorch tensor may be on a GPU, or carry gradients.
    return values.numpy(force=True) if hasattr(values, "requires_grad") else np.asarray(values)


def _is_pandas(value: object) -> bool:
    return hasattr(value, "iloc")


def _from_pandas(frame: Container) -> RawTable:
    """Columns go by way of NumPy, so that PyArrow is not needed."""
    named = list(frame.columns) != list(range(frame.shape[1]))
    names = tuple(map(str, frame.columns)) if named else default_names(frame.shape[1])
    if len(set(names)) < len(names):
        names = clean_names(names)
    types = list(frame.dtypes)
    is_sparse = [getattr(dtype, "fill_value", None) == 0 for dtype in types]
    fits_block = is_sparse if any(is_sparse) else list(map(_is_real, types))
    in_block = [
        at for at, name in enumerate(names) if fits_block[at] and not roles.names_label_or_identifier(name)
    ]
    if any(is_sparse) and in_block:
        block = frame.iloc[:, in_block].sparse.to_coo()
    else:
        block = _row_major(frame, in_block, np.result_type(np.uint8, *{types[at] for at in in_block}))

    numeric_types = {dtype: _numeric_type(dtype) for dtype in set(types)}
    dtypes = {name: numeric_types[dtype] for name, dtype in zip(names, types, strict=True)}
    others = []
    originals = {}
    for at in sorted(set(range(len(names))) - set(in_block)):
        name = names[at]
        series, originals[name] = _to_series(name, _pandas_cells(frame.iloc[:, at]))
        if types[at].name == "category" and series.dtype == pl.String:
            series = series.cast(pl.Categorical)
        elif dtypes[name] is None and series.dtype.is_integer():
            dtypes[name] = numpy_type(series.dtype)
        others.append(series)
    raw = RawTable.of_matrix(
        SOURCE, numeric_matrix(block, SOURCE), [names[at] for at in in_block], pl.DataFrame(others)
    )
    stated = {name: dtype for name, dtype in dtypes.items() if dtype is not None}
    return replace(raw, columns=names, named=named, originals=originals, dtypes=stated)


def _is_real(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in _REAL_KINDS


def _numeric_type(dtype: Container) -> np.dtype | None:
    """The NumPy type behind a plain, nullable, sparse or categorical pandas type, if it is numeric."""
    if hasattr(dtype, "categories"):
        return _numeric_type(dtype.categories.dtype)
    plain = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
    if hasattr(dtype, "numpy_dtype") and dtype.numpy_dtype.kind == "f":
        # scikit-learn widens nullable and Arrow-backed floats, where it leaves NumPy's float32 as it is.
        return np.dtype(np.float64)
    return plain if _is_real(plain) else None


def _row_major(frame: Container, columns: list[int], dtype: np.dtype) -> np.ndarray:
    """These columns in C order. Integers are often 0/1, so they are narrowed a few columns at a time."""
    if dtype.kind == "f" or dtype.itemsize == 1:
        numbers = frame if len(columns) == frame.shape[1] else frame.iloc[:, columns]
        return np.ascontiguousarray(numbers.to_numpy(dtype))
    groups = list(blocks(len(columns), 4 * len(frame)))
    pieces = [downcast(frame.iloc[:, columns[group]].to_numpy(dtype)) for group in groups]
    rows = np.empty((len(frame), len(columns)), np.result_type(*{piece.dtype for piece in pieces}))
    for group, piece in zip(groups, pieces, strict=True):
        rows[:, group] = piece
    return rows


def _pandas_cells(column: Container) -> np.ndarray:
    return column.to_numpy() if _is_real(column.dtype) else column.to_numpy(object)


def _to_series(name: str, array: np.ndarray) -> tuple[pl.Series, dict[str, object]]:
    """A column as numbers or as strings, and the cells behind the strings, as in `Table.originals`."""
    if array.dtype.kind in _REAL_KINDS:
        return pl.Series(name, array), {}
    cells = array.astype(str).tolist() if array.dtype.kind in "SMm" else array.tolist()
    if set(map(type, cells)) == {str}:
        return pl.Series(name, cells, pl.String), {}
    empties = [empty_cell_value(cell) for cell in cells]
    is_missing = np.array([empty not in (None, EMPTY_STRING) for empty in empties], bool)
    filled = [cell for cell, missing in zip(cells, is_missing, strict=True) if not missing]
    if all(issubclass(kind, _NUMBER) for kind in set(map(type, filled))):
        return _numbers(name, filled, is_missing), {}

    # One kind of missing cell is null. Any others, such as None beside NaN, are values of their own.
    missing_kinds = {empties[at] for at in np.flatnonzero(is_missing)}
    null = NAN if NAN in missing_kinds else min(filter(None, missing_kinds), default=None)
    texts: list[str | None] = []
    originals: dict[str, object] = {}
    for cell, empty in zip(cells, empties, strict=True):
        if isinstance(cell, str):
            texts.append(cell)
        elif empty is not None and empty == null:
            texts.append(None)
            originals[""] = cell
        else:
            texts.append(text := empty or str(cell))
            originals[text] = cell
    if twice := (originals.keys() - {""}) & {cell for cell in cells if isinstance(cell, str)}:
        raise InputError(
            f"{SOURCE} has both {originals[min(twice)]!r} and the text {min(twice)!r} in {name!r}. "
            "Give the column one type."
        )
    return pl.Series(name, texts, pl.String), originals


def _numbers(name: str, filled: list[float], is_missing: np.ndarray) -> pl.Series:
    """Python's numbers as a column with nulls: of integers if they all are, and otherwise Float64."""
    values = np.array(filled)
    cells = np.zeros(len(is_missing), values.dtype if values.dtype.kind in "iu" else np.float64)
    cells[~is_missing] = values
    return pl.Series(name, cells).scatter(np.flatnonzero(is_missing), None)
