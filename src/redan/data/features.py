"""One-hot encoding: columns joined into a matrix of features, and that matrix turned back into a frame."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import polars as pl
from scipy import sparse

from redan.core.arrays import Ints, Matrix, take_columns
from redan.core.errors import InputError
from redan.data.cells import MAX_SPARSE_DENSITY, SPARSE_FROM_COLUMNS, compact, downcast, to_numbers, to_text
from redan.data.table import indicator

# Digits with separators, a currency sign or a unit, and the errors that a spreadsheet writes for a number.
_FORMATTED_NUMBER = (
    r"^\s*[-+(']?[$€£]?\s?-?\d[\d.,'\s]*(%|[$€£)]|\s[A-Za-z]{1,5}|[kKMG]?B|m?s)?\s*$|^#[A-Z/0]+[!?]$"
)


class FeatureBuilder:
    """Collects the features of `height` rows from several places, to be joined into one matrix."""

    def __init__(self, height: int) -> None:
        self.categories: dict[str, tuple[str, ...]] = {}
        self._height = height
        self._names: list[str] = []
        self._pieces: list[Matrix] = []

    def add_matrix(self, X: Matrix, names: Iterable[str]) -> None:
        """Add the columns of `X`. A feature that is added twice has the later cells."""
        if X.shape[1]:
            self._names += names
            self._pieces.append(X)

    def add_numbers(self, column: pl.Series) -> None:
        """Add a numeric column as one feature."""
        self.add_matrix(downcast(column.to_numpy(writable=True)[:, None]), [column.name])

    def add_text(self, column: pl.Series, all_values: Iterable[str]) -> None:
        """Add one indicator for each of `all_values`, which are those that the column has in any chunk."""
        values = tuple(sorted(all_values))
        text = to_text(column).fill_null("")
        codes = text.cast(pl.Enum(values)).to_physical().to_numpy().astype(np.int32)
        starts = np.arange(self._height + 1, dtype=np.int32)
        X = sparse.csr_array((np.ones(self._height, np.uint8), codes, starts), (self._height, len(values)))
        names = (indicator(column.name, value) for value in values)
        self.add_matrix(X if len(values) >= SPARSE_FROM_COLUMNS else X.toarray(), names)
        self.categories[column.name] = values

    def join(self, names: Sequence[str]) -> Matrix:
        """The matrix of the features `names`. One that was never added is 0."""
        position = {name: at for at, name in enumerate(self._names)}
        source = np.array([position.get(name, -1) for name in names], np.int64)
        if len(self._pieces) == 1:
            return downcast(take_columns(self._pieces[0], source))
        if self._should_be_sparse():
            X = sparse.hstack([sparse.csr_array(compact(piece)) for piece in self._pieces], format="csr")
            return downcast(take_columns(X, source))
        dtype = np.result_type(np.uint8, *{piece.dtype for piece in self._pieces})
        X = np.zeros((self._height, len(names)), dtype)
        start = 0
        for piece in self._pieces:
            target = np.flatnonzero((source >= start) & (source < start + piece.shape[1]))
            _set_columns(X, target, take_columns(piece, source[target] - start))
            start += piece.shape[1]
        return downcast(X)

    def _should_be_sparse(self) -> bool:
        if any(map(sparse.issparse, self._pieces)):
            return True
        if len(self._names) < SPARSE_FROM_COLUMNS:
            return False
        cells = self._height * len(self._names)
        return sum(map(np.count_nonzero, self._pieces)) <= MAX_SPARSE_DENSITY * cells


def _set_columns(X: np.ndarray, target: Ints, piece: np.ndarray) -> None:
    """`X[:, target] = piece`, a run of adjacent columns at a time, which is many times quicker."""
    for run in np.split(np.arange(len(target)), np.flatnonzero(np.diff(target) != 1) + 1):
        if len(run):
            X[:, target[run[0]] : target[run[-1]] + 1] = piece[:, run[0] : run[-1] + 1]


def as_numbers(column: pl.Series, where: Callable[[int], str]) -> pl.Series:
    """A column that must be numeric, as Float64. `where` gives the place of a row, for the error."""
    numbers, stray = to_numbers(column)
    if stray.any():
        raise stray_text(column, stray, where)
    return numbers


def formatted_numbers(text: pl.Series) -> pl.Series:
    """Which cells look meant as numbers, such as `1,200`, `12%` and `#DIV/0!`."""
    return text.str.contains(_FORMATTED_NUMBER)


def stray_text(column: pl.Series, stray: pl.Series, where: Callable[[int], str]) -> InputError:
    """The error for the first cell of a numeric column that the mask `stray` marks."""
    at = stray.arg_true()[0]
    text = to_text(column.slice(at, 1))[0]
    return InputError(
        f"{where(at)}, has {text[:60]!r} in the numeric column {column.name!r}. Write a plain number "
        "such as 1234.5 there, or leave the cell empty if the value is missing."
    )


def to_frame(X: Matrix, names: Sequence[str], categories: Mapping[str, Sequence[str]]) -> pl.DataFrame:
    """Features as a Polars frame, with each text column back in the place of its first indicator.

    A text cell is null where it was missing, or where none of its indicators is set.
    """
    cells = X.toarray(order="F") if sparse.issparse(X) else X
    column_and_value = {
        indicator(column, value): (column, value) for column, values in categories.items() for value in values
    }
    places_by_column: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        column = column_and_value[name][0] if name in column_and_value else name
        places_by_column.setdefault(column, []).append(at)
    columns = []
    for column, places in places_by_column.items():
        if names[places[0]] not in column_and_value:
            columns.append(pl.Series(column, cells[:, places[0]]))
            continue
        values = [column_and_value[names[at]][1] or None for at in places]
        is_set = cells[:, places] > 0.5
        codes = np.where(is_set.any(axis=1), is_set.argmax(axis=1), len(places))
        columns.append(pl.Series(column, [*values, None], pl.String).gather(codes))
    return pl.DataFrame(columns)
