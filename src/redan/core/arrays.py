"""Array types, and helpers that treat dense and sparse matrices alike."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]
# Rows by columns: a NumPy array, or a `scipy.sparse.csr_array` with sorted indices and no stored zeros.
Matrix: TypeAlias = Any

# The cells that are made dense at a time: 32 MiB as float64.
BLOCK_CELLS = 2**22
_FIRST_ROWS = 64


def to_dense(X: Matrix, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """`X` as a C-ordered array, which may share its memory."""
    return np.ascontiguousarray(X.toarray() if sparse.issparse(X) else X, dtype=dtype)


def to_csr(X: Matrix, dtype: DTypeLike = np.float64) -> Matrix:
    """`X` as CSR with NaN stored, which may share its memory."""
    return sparse.csr_array(X).astype(dtype, copy=False)


def stored_cells(X: Matrix) -> NDArray[Any]:
    """The values that `X` holds in memory: all its cells, or a sparse matrix's non-zero ones."""
    return X.data if sparse.issparse(X) else X


def blocks(rows: int, width: int) -> Iterator[slice]:
    """Cut `rows` rows into slices that are cheap to hold densely at `width` cells a row."""
    step = max(1, BLOCK_CELLS // max(1, width))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def zero_one(X: Matrix) -> Bools:
    """For each column, whether all its cells are 0, 1 or missing."""

    def is_other(values: NDArray[Any]) -> Bools:
        return (values != 0) & (values != 1) & ~np.isnan(values)

    binary = np.ones(X.shape[1], bool)
    if X.dtype == np.uint8:
        return binary
    if sparse.issparse(X):
        binary[X.indices[is_other(X.data)]] = False
    else:
        # The first rows rule out most numeric columns.
        for block in (slice(_FIRST_ROWS), *blocks(*X.shape)):
            columns = np.flatnonzero(binary)
            binary[columns] = ~is_other(take_columns(X[block], columns)).any(axis=0)
    return binary


def selector(source: Ints, width: int) -> Matrix:
    """The matrix S for which column j of `X @ S` is column `source[j]` of X, or 0 where that is -1."""
    kept = np.flatnonzero(source >= 0)
    return sparse.csr_array((np.ones(len(kept), np.uint8), (source[kept], kept)), shape=(width, len(source)))


def take_columns(X: Matrix, source: Ints) -> Matrix:
    """The columns `source` of `X`, in that order; -1 gives a column of zeros."""
    if len(source) == X.shape[1] and np.array_equal(source, np.arange(len(source))):
        return X
    if sparse.issparse(X):
        return (X @ selector(source, X.shape[1])).sorted_indices()
    taken = np.take(X, source, axis=1)
    taken[:, source < 0] = 0
    return taken


def moved_columns(columns: Ints, source: Ints) -> Ints:
    """The new numbers of `columns`, where column j has moved to `source[j]`. A -1 stays -1."""
    return np.where(columns >= 0, source[columns], -1)


def last_float(passes: Callable[[Floats], Bools], count: int, halvings: int = 1) -> Floats:
    """Bisection over all float64: for `count` tests that each pass up to some number, those numbers.

    A call of `passes` gets all the points of the next `halvings`, as 2**halvings - 1 runs of `count`.
    """

    def as_float(bits: Ints) -> Floats:
        return np.copysign(np.abs(bits).view(np.float64), bits)

    # Floats of one sign are ordered as their bit patterns are. The two infinities are the outer bounds.
    ends, each = np.empty((2**halvings + 1, count), np.int64), np.arange(count)
    ends[-1] = np.float64(np.inf).view(np.int64)
    ends[0] = -ends[-1]
    strides = [2**power for power in reversed(range(halvings))]
    for _ in range(0, 64, halvings):
        for stride in strides:
            low, high = ends[: -1 : 2 * stride], ends[2 * stride :: 2 * stride]
            # The means, rounded down, without overflow.
            ends[stride :: 2 * stride] = (low >> 1) + (high >> 1) + (low & high & 1)
        passed = np.reshape(passes(as_float(ends[1:-1].ravel())), (len(ends) - 2, count))
        last = np.zeros(count, np.int64)
        for stride in strides:
            last += stride * passed[last + stride - 1, each]
        ends[0], ends[-1] = ends[last, each], ends[last + 1, each]
    return as_float(ends[0])


def cells_at(X: Matrix, row: Ints, column: Ints) -> Floats:
    """X[row[k], column[k]] for each k."""
    return np.asarray(X[row, column], np.float64).ravel() if len(row) else np.empty(0)


def storing_zeros(X: Matrix, columns: tuple[int, ...]) -> Matrix:
    """A sparse matrix with a stored 0 for each cell that it leaves out of these columns."""
    if not columns:
        return X
    held = X.tocoo()
    row = np.append(held.row, np.repeat(np.arange(X.shape[0]), len(columns)))
    column = np.append(held.col, np.tile(columns, X.shape[0]))
    # Repeated cells are added up, and a sum of 0 stays stored.
    return sparse.csr_matrix((np.pad(held.data, (0, len(row) - held.nnz)), (row, column)), shape=X.shape)


def with_cells(X: Matrix, row: Ints, column: Ints, value: Floats) -> Matrix:
    """`X` with these distinct cells set. A dense `X` is written to, so it must be the caller's own copy."""
    if not sparse.issparse(X):
        X[row, column] = value
        return X
    old = X.tocoo()
    width = np.int64(X.shape[1])
    kept = ~np.isin(old.row * width + old.col, row * width + column)
    places = (np.r_[old.row[kept], row].astype(np.int32), np.r_[old.col[kept], column].astype(np.int32))
    X = sparse.csr_array((np.r_[old.data[kept], value].astype(X.dtype), places), shape=X.shape)
    X.eliminate_zeros()
    return X
