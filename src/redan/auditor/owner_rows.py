"""Rows as a model's owner would hand them to it, for the check from outside.

Where the caller gave an array, a sparse matrix or a frame, rows are cut from that container and edited in it.
Redan's table is used only to say which cell an edit changes. A file has no container, so its rows are
rebuilt from the table, in each container that its owner might load it into.
"""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from redan.core.arrays import Bools, Floats, Ints, Matrix, storing_zeros, take_columns, to_dense
from redan.data import indicator, to_frame
from redan.models.inputs import AlignedModel
from redan.rules.edits import Proposals

# An array, a sparse matrix, or a pandas or Polars frame. pandas is not a dependency, so it has no type here.
Container = Any


@dataclass(frozen=True)
class RowBatch:
    """Rows to ask the model about."""

    # Each row's position in the input.
    positions: Ints
    # The rows as Redan's table has them, edits made.
    X: Matrix
    # For edited rows, the cells that differ from the input: one proposal for each row.
    changes: Proposals | None = None

    def take(self, rows: Ints) -> "RowBatch":
        return RowBatch(self.positions[rows], self.X[rows], self.changes and self.changes.take(rows))


@dataclass(frozen=True)
class CallerContainer:
    """Builds rows from the caller's own array, sparse matrix or frame."""

    container: Container
    aligned: AlignedModel
    # The container's columns that the model reads, in the order that it gets them, and their names for it.
    columns: list[int]
    labels: tuple[str, ...] | None
    # For each column of the table, its place in `columns`, or -1 if the model does not read it.
    place: Ints
    # Which columns of the table are indicators of one value of a text column.
    is_text: Bools

    @classmethod
    def of(cls, container: Container, aligned: AlignedModel) -> Self | None:
        """None unless the container itself holds every input of the model."""
        table, full, public = aligned.table, aligned.full_table, aligned.detector.public
        own = full.columns or full.names
        known = isinstance(container, pl.DataFrame) or type(container) in (np.ndarray, np.ma.MaskedArray)
        if not (known or _is_pandas(container) or sparse.issparse(container)) or public is None:
            return None
        # The options `unset` and `precision` state a step that the owner's code takes before the model.
        if container.shape[1:] != (len(own),) or aligned.options.unset == "zero" or aligned.options.precision:
            return None
        position = {name: column for column, name in enumerate(own)}
        text = {
            indicator(column, value): column
            for column, values in table.categories.items()
            for value in values
        }
        if table.names != own and (full.named or table.names[0] in full.position):
            origin = np.array([position.get(text.get(name, name), -1) for name in table.names])
        else:
            # The table has the container's columns in order, under the model's names if it had none.
            origin = np.where(np.arange(len(table.names)) < len(own), np.arange(len(table.names)), -1)
        columns = list(dict.fromkeys(origin[aligned.source].tolist()))
        if -1 in columns or (public.columns is not None and len(public.columns) != len(columns)):
            return None
        if aligned.detector.native:
            # Redan's own models take the whole record, and find their columns in it.
            columns = list(range(len(own)))
        elif public.columns is None:
            # A model without names gets the columns in the caller's order, whatever order Redan chose.
            columns.sort()
        elif full.named and all(name in position for name in public.columns):
            columns = [position[name] for name in public.columns]
        place = np.full(len(own) + 1, -1)
        place[columns] = np.arange(len(columns))
        is_text = np.array([name in text for name in table.names]) if text else np.zeros(len(origin), bool)
        return cls(container, aligned, columns, public.columns, place[origin], is_text)

    def can_make(self, changes: Proposals) -> Bools:
        """For each proposal, whether all its new text values occur in the container, to be copied from."""
        lacking = self._sets_text(changes) & (self._donors[changes.column] < 0)
        return ~np.isin(np.arange(len(changes.row)), changes.owner[lacking])

    def __call__(self, batch: RowBatch) -> Container:
        rows = self._cut(batch.positions)
        if batch.changes is None:
            return rows
        changes = batch.changes
        numeric = ~self.is_text[changes.column] & (self.place[changes.column] >= 0)
        rows = _with_numbers(
            rows, changes.owner[numeric], self.place[changes.column[numeric]], changes.value[numeric]
        )
        if sparse.issparse(rows):
            # A cell that an edit makes 0 stays stored in a column that the caller stores whole.
            whole = self.aligned.options.data.stored_zeros
            rows = storing_zeros(
                rows, tuple(at for at, column in enumerate(self.columns) if whole.get(column))
            )
        text = self._sets_text(changes)
        for place in np.unique(self.place[changes.column[text]]).tolist():
            here = text & (self.place[changes.column] == place)
            donors = batch.positions.copy()
            donors[changes.owner[here]] = self._donors[changes.column[here]]
            rows = _with_column(rows, place, self._cut(donors))
        return rows

    def _sets_text(self, changes: Proposals) -> Bools:
        return self.is_text[changes.column] & (changes.value == 1) & (self.place[changes.column] >= 0)

    @cached_property
    def _donors(self) -> Ints:
        """For each text value of the table, the position of an input row that has it, or -1."""
        donors = np.full(len(self.place), -1)
        text = np.flatnonzero(self.is_text)
        for chunk in self.aligned.table.chunks():
            rows, columns = take_columns(chunk.X, text).nonzero()
            donors[text[columns]] = chunk.rows[rows]
        return donors

    def _cut(self, positions: Ints) -> Container:
        container = self.container
        every_column = self.columns == list(range(container.shape[1]))
        if isinstance(container, pl.DataFrame):
            rows = container[positions] if every_column else container[positions, self.columns]
        elif _is_pandas(container):
            rows = container.iloc[positions] if every_column else container.iloc[positions, self.columns]
        else:
            rows = (container.tocsr() if sparse.issparse(container) else container)[positions]
            return rows if every_column else rows[:, self.columns]
        if self.labels is not None and tuple(map(str, rows.columns)) != self.labels:
            rows.columns = list(self.labels)
        return rows


def from_table(aligned: AlignedModel) -> Iterator[Callable[[RowBatch], Container]]:
    """Ways to build the model's input from Redan's table, the cheapest first."""
    yield partial(_matrix, aligned)
    libraries = ["polars", "pandas", "categorical"] if importlib.util.find_spec("pandas") else ["polars"]
    for library in libraries:
        yield partial(_frame, aligned, library, False)
        if aligned.table.categories:
            yield partial(_frame, aligned, library, True)


def _matrix(aligned: AlignedModel, batch: RowBatch) -> Container:
    cells = take_columns(batch.X, aligned.source)
    facts = aligned.options.data
    if facts.container == "sparse":
        return sparse.csr_matrix(cells, dtype=facts.dtype)
    return to_dense(cells, facts.dtype).copy()


def _frame(aligned: AlignedModel, library: str, parse_numbers: bool, batch: RowBatch) -> Container:
    """A frame of `library`. With `parse_numbers`, a text column that holds only numbers becomes numeric."""
    facts, public = aligned.options.data, aligned.detector.public
    labels = public.columns if public else None
    names = [aligned.table.names[column] for column in aligned.source]
    # A model with as many columns as inputs reads each text value as a 0/1 column of its own.
    categories = {} if labels is not None and len(labels) == len(names) else aligned.table.categories
    cells = to_dense(take_columns(batch.X, aligned.source), facts.dtype)
    series = []
    for column in to_frame(cells, names, categories):
        if column.dtype != pl.String:
            series.append(pl.Series(column.name, _try_cast(column.to_numpy(), facts.dtypes.get(column.name))))
        elif parse_numbers and column.cast(pl.Float64, strict=False).null_count() == column.null_count():
            series.append(pl.Series(column.name, _try_cast(column.cast(pl.Float64).to_numpy(), np.int64)))
        else:
            series.append(column)
    frame = pl.DataFrame(series)
    if labels is not None:
        frame.columns = list(labels)
    if library == "polars":
        return frame
    import pandas as pd

    rows = pd.DataFrame({column.name: column.to_numpy() for column in frame}).fillna(np.nan)
    if library == "categorical":
        text = [
            label for label, column in zip(frame.columns, series, strict=True) if column.name in categories
        ]
        return rows.astype(dict.fromkeys(text, "category"))
    return rows


def _is_pandas(container: Container) -> bool:
    return hasattr(container, "iloc")


def _try_cast(values: Floats, dtype: Any) -> NDArray[Any]:
    """`values` in the type `dtype`, unless that is a type of whole numbers which cannot hold them."""
    if dtype is None:
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
    return cast if cast.dtype.kind in "fO" or np.array_equal(cast, values) else values


def _with_cells(cells: NDArray[Any], where: Ints | tuple[Ints, Ints], values: Floats) -> NDArray[Any]:
    """`cells`, written to, with some of them set. They are widened only if they cannot hold the values."""
    values = _try_cast(values, cells.dtype)
    cells = cells.astype(values.dtype, copy=False)
    cells[where] = values
    return cells


def _with_numbers(rows: Container, row: Ints, column: Ints, value: Floats) -> Container:
    """`rows`, which were cut from the container and may be written to, with these numeric cells set."""
    if sparse.issparse(rows):
        # Zeros that the caller stored are kept. One that an edit makes is left out, as an absent feature is.
        held = rows.tocoo()
        kept = ~np.isin(held.row.astype(np.int64) * rows.shape[1] + held.col, row * rows.shape[1] + column)
        new = value != 0
        data = np.concatenate([held.data[kept], _try_cast(value[new], rows.dtype)])
        places = np.r_[held.row[kept], row[new]], np.r_[held.col[kept], column[new]]
        return type(rows)((data, [place.astype(np.int32) for place in places]), shape=rows.shape)
    if isinstance(rows, np.ndarray):
        return _with_cells(rows, (row, column), value)
    if _is_pandas(rows):
        if len(types := set(rows.dtypes)) == 1 and isinstance(types.pop(), np.dtype):
            return type(rows)(
                _with_cells(rows.to_numpy(copy=True), (row, column), value), columns=rows.columns
            )
        rows = rows.copy()
    for place in np.unique(column).tolist():
        here = column == place
        if isinstance(rows, pl.DataFrame):
            old = rows.to_series(place)
            cells = _with_cells(old.to_numpy(writable=True), row[here], value[here])
            rows.replace_column(place, pl.Series(old.name, cells, nan_to_null=old.has_nulls()))
            continue
        old = rows.iloc[:, place]
        if isinstance(old.dtype, np.dtype):
            rows.isetitem(place, _with_cells(old.to_numpy(copy=True), row[here], value[here]))
            continue
        cells = _with_cells(old.to_numpy(np.float64, copy=True, na_value=np.nan), row[here], value[here])
        rows.isetitem(place, cells)
        # A nullable column keeps its type, unless that is one of whole numbers and cannot hold the edit.
        if old.dtype.kind == "f" or (old.dtype.kind in "biu" and np.isin(value[here], (0, 1)).all()):
            rows.isetitem(place, rows.iloc[:, place].astype(old.dtype))
    return rows


def _with_column(rows: Container, place: int, donors: Container) -> Container:
    """`rows`, with the column at `place` taken from `donors`."""
    if isinstance(rows, pl.DataFrame):
        return rows.replace_column(place, donors.to_series(place))
    rows = rows.copy()
    if _is_pandas(rows):
        rows.isetitem(place, donors.iloc[:, place].array)
    else:
        rows[:, place] = donors[:, place]
    return rows
