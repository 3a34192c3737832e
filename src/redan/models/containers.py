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
    """Fresh copies of the rows of `X`, whose columns are `names`, each batch with the positions of its rows.

    A cell that its integer or boolean column cannot hold, such as NaN or a fraction, makes that column
    floating-point, as it would in the user's own container. Such rows go in batches of their own, so that
    the types in which a row is scored do not depend on the other rows.
    """
    dtypes = [data.dtypes.get(name, np.dtype(data.dtype)) for name in names]
    if data.container in ("pandas", "polars") and len(names) == X.shape[1]:
        return _frame_batches(to_dense(X, X.dtype), data, names, dtypes)
    return _matrix_batches(X, data, np.result_type(*set(dtypes) or [data.dtype]))


def holds(dtype: np.dtype, cells: Cells) -> Bools:
    """For each cell, whether `dtype` can hold it. A floating-point type holds any, after rounding."""
    if dtype.kind == "f" or dtype == cells.dtype:
        return np.ones(cells.shape, bool)
    return cast_cells(cells, dtype) == cells


def cast_cells(cells: Cells, dtype: np.dtype) -> Cells:
    """A C-ordered copy in another type, with no warning for cells that do not fit."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(cells, dtype, order="C")


def _matrix_batches(X: Matrix, data: DataFacts, dtype: np.dtype) -> Iterator[tuple[Ints, Batch]]:
    """Batches for a container with one type for all its cells."""
    if data.container == "sparse":
        X = to_csr(X)
        row_of_cell = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
        fits = ~np.isin(np.arange(X.shape[0]), row_of_cell[~holds(dtype, X.data)])
    else:
        X = to_dense(X, X.dtype)
        fits = np.asarray(holds(dtype, X).all(axis=1))
    for chosen, batch_type in ((fits, dtype), (~fits, data.dtype)):
        if not chosen.any():
            continue
        rows = X if chosen.all() else X[chosen]
        if data.container == "sparse":
            yield np.flatnonzero(chosen), sparse.csr_matrix(rows, dtype=batch_type, copy=True)
        else:
            cells = cast_cells(rows, batch_type)
            yield np.flatnonzero(chosen), cells if data.container == "array" else _frame(cells, data)


def _frame_batches(
    cells: Cells, data: DataFacts, names: Sequence[str], dtypes: list[np.dtype]
) -> Iterator[tuple[Ints, Batch]]:
    """Batches for a frame: one for each set of columns that cannot keep their type."""
    misfit = np.zeros(cells.shape, bool)
    for dtype in set(dtypes) - {cells.dtype}:
        of_type = np.array([other == dtype for other in dtypes])
        misfit[:, of_type] = ~holds(dtype, cells[:, of_type])
    group_of_row = np.zeros(len(cells), int)
    if misfit.any():
        group_of_row = np.unique(misfit[:, misfit.any(axis=0)], axis=0, return_inverse=True)[1].ravel()
    text_of = {indicator(text, value): text for text, values in data.categories.items() for value in values}
    for group in range(group_of_row.max() + 1):
        positions = np.flatnonzero(group_of_row == group)
        rows = cells[positions]
        texts = text_columns(rows, data, names)
        columns: dict[str, object] = {}
        for name, column, dtype, widened in zip(names, rows.T, dtypes, misfit[positions[0]], strict=True):
            if name in text_of:
                # A text column stands in the place of its indicators.
                columns[text_of[name]] = texts[text_of[name]]
            else:
                columns[name] = cast_cells(column, data.dtype if widened else dtype)
        yield positions, _frame(columns, data)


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
            if data.container == "polars":
                column[column != column] = None  # NaN
            texts[name] = column.tolist()
    return texts


def _frame(columns: object, data: DataFacts) -> Batch:
    library = require(data.container, "A model that takes frames")
    # Polars marks a missing cell as null, where NumPy has only NaN.
    return (
        library.DataFrame(columns, nan_to_null=True)
        if data.container == "polars"
        else library.DataFrame(columns)
    )


def row_count(rows: Batch) -> int:
    """The rows of an array, a matrix or a frame, or the documents in a list."""
    return len(rows) if isinstance(rows, list) else int(rows.shape[0])
