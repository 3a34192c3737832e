"""Handing rows to the user's own code in the container and the types that the user's data has."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from redan.core.arrays import Bools, Ints, Matrix, to_csr, to_dense
from redan.core.errors import require
from redan.data.table import indicator
from redan.data.values import cells_by_value
from redan.models.detector import DataFacts

# A NumPy array, a SciPy sparse matrix, or a pandas or Polars frame.
Batch: TypeAlias = Any
Cells: TypeAlias = NDArray[Any]


def typed_batches(X: Matrix, data: DataFacts, names: Sequence[str]) -> Iterator[tuple[Ints, Batch]]:
    """Fresh copies of the rows of `X`, each batch with the positions of its rows.

    A cell that its integer or boolean column cannot hold, such as NaN or a fraction, makes that column
    floating-point, as it would in the user's own container. Such rows go in batches of their own, so that
    the types in which a row is scored do not depend on the other rows.

    Args:
        X: The rows, with a 0/1 indicator column for each value of a text column.
        data: The user's container and types.
        names: The names of the columns of `X`.
    """
    if data.container in ("array", "sparse") or len(names) != X.shape[1]:
        yield from _matrix_batches(X, data, names)
    else:
        yield from _frame_batches(to_dense(X), data, names)


def holds(dtype: np.dtype, cells: Cells) -> Bools:
    """For each cell, whether `dtype` can hold it. A floating-point type holds any, after rounding."""
    if dtype.kind == "f" or dtype == cells.dtype:
        return np.ones(cells.shape, bool)
    return converted(cells, dtype) == cells


def converted(cells: Cells, dtype: np.dtype) -> Cells:
    """A C-ordered copy in another type, with no warning for cells that do not fit."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(cells, dtype, order="C")


def _matrix_batches(X: Matrix, data: DataFacts, names: Sequence[str]) -> Iterator[tuple[Ints, Batch]]:
    """Batches for a container with one type for all its cells."""
    fallback = np.dtype(data.dtype)
    stated = {data.dtypes.get(name, fallback) for name in names} or {fallback}
    dtype = np.result_type(*stated)
    if data.container == "sparse":
        X = to_csr(X)
        row_of_cell = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
        fits = ~np.isin(np.arange(X.shape[0]), row_of_cell[~holds(dtype, X.data)])
    else:
        X = to_dense(X, X.dtype)
        fits = np.asarray(holds(dtype, X).all(axis=1))
    for chosen, batch_type in ((fits, dtype), (~fits, fallback)):
        if chosen.any():
            rows = X if chosen.all() else X[chosen]
            yield np.flatnonzero(chosen), _matrix(rows, batch_type, data)


def _matrix(rows: Matrix, dtype: np.dtype, data: DataFacts) -> Batch:
    if data.container == "sparse":
        return sparse.csr_matrix(rows, dtype=dtype, copy=True)
    cells = converted(rows, dtype)
    if data.container == "array":
        return cells
    return require(data.container, "A model that takes frames").DataFrame(cells)


def _frame_batches(cells: Cells, data: DataFacts, names: Sequence[str]) -> Iterator[tuple[Ints, Batch]]:
    """Batches for a frame: one for each set of columns that cannot keep their type."""
    fallback = np.dtype(data.dtype)
    dtypes = [data.dtypes.get(name, fallback) for name in names]
    misfit = np.zeros(cells.shape, bool)
    for dtype in set(dtypes):
        of_type = np.array([other == dtype for other in dtypes])
        misfit[:, of_type] = ~holds(dtype, cells[:, of_type])
    _, group_of_row = np.unique(misfit[:, misfit.any(axis=0)], axis=0, return_inverse=True)
    for group in np.unique(group_of_row):
        positions = np.flatnonzero(group_of_row == group)
        columns: dict[str, Cells | list[object]] = {}
        for name, column, dtype, widened in zip(
            names, cells[positions].T, dtypes, misfit[positions[0]], strict=True
        ):
            columns[name] = converted(column, fallback if widened else dtype)
        yield positions, _frame(_with_text(columns, cells[positions], data, names), data)


def _with_text(
    columns: dict[str, Cells | list[object]], cells: Cells, data: DataFacts, names: Sequence[str]
) -> dict[str, Cells | list[object]]:
    """The columns, with each text column in the place of its indicators."""
    texts = text_columns(cells, data, names)
    origin = {indicator(name, value): name for name in texts for value in data.categories[name]}
    return {
        origin.get(name, name): texts[origin[name]] if name in origin else column
        for name, column in columns.items()
    }


def text_columns(cells: Cells, data: DataFacts, names: Sequence[str]) -> dict[str, list[object]]:
    """Each text column that has indicators among `names`, with its cells as the user had them."""
    position = {name: place for place, name in enumerate(names)}
    texts = {}
    for name, values in data.categories.items():
        present = [value for value in values if indicator(name, value) in position]
        if present:
            column = np.full(len(cells), None, object)
            originals = cells_by_value(present, data.originals.get(name, {}))
            for value in present:
                column[cells[:, position[indicator(name, value)]] == 1] = originals[value]
            texts[name] = column.tolist()
    return texts


def _frame(columns: dict[str, Cells | list[object]], data: DataFacts) -> Batch:
    library = require(data.container, "A model that takes frames")
    if data.container == "polars":
        # Polars marks a missing cell as null, where NumPy has only NaN.
        nulled = {
            name: [None if cell != cell else cell for cell in column] if isinstance(column, list) else column
            for name, column in columns.items()
        }
        return library.DataFrame(nulled, nan_to_null=True)
    return library.DataFrame(columns)
