"""Conversions of whole columns to numbers and to text, and the smallest matrix that holds them exactly."""

import numpy as np
import polars as pl
from scipy import sparse

from redan.core.arrays import Matrix, blocks, stored_cells
from redan.data.values import BOOLEANS, MISSING, PANDAS_NA

# A table with at least WIDE columns is held sparse if at most this share of its cells is set.
SPARSE_FROM_COLUMNS = 1000
MAX_SPARSE_DENSITY = 0.2
# Cells are tested for being 0 or 1 this many at a time, since the first few settle it for most numeric data.
_CELLS_PER_TEST = 2**16
_NUMPY_TYPES = {
    "Boolean": "bool",
    **{f"Float{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind.lower()}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)},
}


def is_number(dtype: pl.DataType) -> bool:
    """Whether a column of this type holds nothing but numbers, booleans and nulls."""
    return dtype.is_numeric() or dtype in (pl.Boolean, pl.Null)


def numpy_type(dtype: pl.DataType) -> np.dtype:
    """The NumPy type of a numeric Polars type. Those that NumPy lacks, such as decimals, are float64."""
    return np.dtype(_NUMPY_TYPES.get(dtype.base_type().__name__, "float64"))


def parse_number(text: pl.Expr) -> pl.Expr:
    """Text as Float64: null where it is missing or no number. `values.number_from_text` reads one cell so."""
    trimmed = text.str.strip_chars().str.replace("\N{MINUS SIGN}", "-", literal=True)
    boolean = trimmed.str.to_lowercase().replace_strict(BOOLEANS, default=None, return_dtype=pl.Float64)
    return trimmed.cast(pl.Float64, strict=False).fill_null(boolean)


def is_missing(text: pl.Expr) -> pl.Expr:
    """Whether each cell, among numbers, would stand for a missing one."""
    return text.str.strip_chars().str.to_lowercase().is_in(MISSING).fill_null(True)


def missing_as_null(text: pl.Series) -> pl.Series:
    """A CSV file's text column, with null wherever `pandas.read_csv` gives NaN."""
    missing = text.is_in(sorted(PANDAS_NA)).fill_null(False)
    return text.set(missing, None) if missing.any() else text


def to_numbers(column: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The column as Float64, and a mask of the stray cells, which are neither numbers nor missing."""
    if is_number(column.dtype):
        return column.cast(pl.Float64), pl.repeat(False, len(column), eager=True)
    text = to_text(column)
    plain = text.cast(pl.Float64, strict=False)
    if plain.null_count() == text.null_count():
        return to_numbers(plain)
    read = text.to_frame().select(value=parse_number(pl.first()), missing=is_missing(pl.first()))
    return read["value"].alias(column.name), read["value"].is_null() & ~read["missing"]


def to_text(column: pl.Series) -> pl.Series:
    """The column as strings. Whole numbers have no decimal point, and NaN is null."""
    if column.dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if column.dtype == pl.Duration:
        return column.dt.to_string()
    if column.dtype.is_nested() or column.dtype == pl.Object:
        cells = [",".join(map(str, cell)) if isinstance(cell, list) else cell for cell in column.to_list()]
        return pl.Series(column.name, [None if cell is None else str(cell) for cell in cells], pl.String)
    return column.cast(pl.String)


def downcast(X: Matrix) -> Matrix:
    """`X` in the type that `Table.X` promises, sharing memory where it has that type already."""
    floats = np.float32 if X.dtype == np.float32 else np.float64
    dtype = np.uint8 if _all_zero_or_one(stored_cells(X)) else floats
    if sparse.issparse(X) and X.dtype != dtype:
        return sparse.csr_array((X.data.astype(dtype), X.indices, X.indptr), shape=X.shape)
    return X.astype(dtype, copy=False)


def compact(X: Matrix) -> Matrix:
    """`X` narrowed, and sparse if it is wide and mostly zeros."""
    X = downcast(X)
    if sparse.issparse(X) or X.shape[1] < SPARSE_FROM_COLUMNS or not X.size:
        return X
    if np.count_nonzero(X) > MAX_SPARSE_DENSITY * X.size:
        return X
    return sparse.vstack([_dense_to_csr(X[block]) for block in blocks(*X.shape)], format="csr")


def canonical_csr(X: Matrix) -> Matrix:
    """Any sparse matrix as CSR with sorted indices and no stored zeros. `X` itself is left as it is."""
    csr = sparse.csr_array(X if X.format == "csr" else X.copy())
    if not (csr.has_canonical_format and csr.data.all()):
        csr = csr.copy()
        csr.sum_duplicates()
        csr.eliminate_zeros()
    return csr


def _all_zero_or_one(values: np.ndarray) -> bool:
    if values.dtype == bool or not values.size:
        return True
    if values.dtype.kind in "iu":
        # Read as unsigned, a negative number is a large one.
        return bool(values.view(values.dtype.str.replace("i", "u")).max() <= 1)
    step = max(1, _CELLS_PER_TEST * len(values) // values.size)
    pieces = (values[start : start + step] for start in range(0, len(values), step))
    return all(((piece == 0) | (piece == 1)).all() for piece in pieces)


def _dense_to_csr(X: np.ndarray) -> Matrix:
    """One search of the flattened cells is several times quicker than SciPy's by row and column."""
    rows, width = X.shape
    at = np.flatnonzero(X != 0)
    starts = np.searchsorted(at, np.arange(rows + 1) * width).astype(np.int32)
    return sparse.csr_array((X.ravel()[at], (at % width).astype(np.int32), starts), shape=X.shape)
