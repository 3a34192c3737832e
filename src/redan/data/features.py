"""Loose columns turned into features, and indicator features folded back into text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from scipy import sparse

from redan.core.arrays import Matrix, take_columns
from redan.core.errors import InputError
from redan.data.cells import THIN, WIDE, compact, narrowed, to_numbers, to_text
from redan.data.table import indicator

# Digits dressed with separators, a currency sign or a unit.
_DRESSED = r"^\s*[-+(']?[$€£]?\s?-?\d[\d.,'\s]*(%|[$€£)]|\s[A-Za-z]{1,5}|[kKMG]?B|m?s)?\s*$"


@dataclass
class Features:
    """Features gathered from several places, to be joined once."""

    height: int
    names: list[str] = field(default_factory=list)
    pieces: list[Matrix] = field(default_factory=list)
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def add_matrix(self, X: Matrix, names: Iterable[str]) -> None:
        if X.shape[1]:
            self.names += names
            self.pieces.append(X)

    def add_numbers(self, column: pl.Series) -> None:
        self.add_matrix(narrowed(column.to_numpy(writable=True)[:, None]), [column.name])

    def add_text(self, column: pl.Series, known: Iterable[str]) -> None:
        """`known` are all the values that the column has, in any chunk."""
        text, values = to_text(column).fill_null(""), tuple(sorted(known))
        codes = text.cast(pl.Enum(values)).to_physical().to_numpy().astype(np.int32)
        ones = np.ones(self.height, np.uint8), codes, np.arange(self.height + 1, dtype=np.int32)
        X = sparse.csr_array(ones, shape=(self.height, len(values)))
        self.add_matrix(
            X if len(values) >= WIDE else X.toarray(), (indicator(column.name, v) for v in values)
        )
        self.categories[column.name] = values

    def join(self, names: Sequence[str]) -> Matrix:
        """The matrix of these features. One that was never added is 0."""
        position = {name: at for at, name in enumerate(self.names)}
        source = np.array([position.get(name, -1) for name in names], np.int64)
        if len(self.pieces) == 1:
            return narrowed(take_columns(self.pieces[0], source))
        if any(map(sparse.issparse, self.pieces)) or self._is_thin():
            X = sparse.hstack([sparse.csr_array(compact(piece)) for piece in self.pieces], format="csr")
            return narrowed(take_columns(X, source))
        X = np.zeros(
            (self.height, len(names)), np.result_type(np.uint8, *{piece.dtype for piece in self.pieces})
        )
        start = 0
        for piece in self.pieces:
            target = np.flatnonzero((source >= start) & (source < start + piece.shape[1]))
            _place(X, target, take_columns(piece, source[target] - start))
            start += piece.shape[1]
        return narrowed(X)

    def _is_thin(self) -> bool:
        cells = self.height * len(self.names)
        return len(self.names) >= WIDE and sum(map(np.count_nonzero, self.pieces)) <= THIN * cells


def _place(X: np.ndarray, target: np.ndarray, piece: np.ndarray) -> None:
    """`X[:, target] = piece`, by slices, which are many times quicker."""
    for run in np.split(np.arange(len(target)), np.flatnonzero(np.diff(target) != 1) + 1):
        if len(run):
            X[:, target[run[0]] : target[run[-1]] + 1] = piece[:, run[0] : run[-1] + 1]


def as_numbers(column: pl.Series, where: Callable[[int], str]) -> pl.Series:
    """A column that must be numeric."""
    numbers, bad = to_numbers(column)
    if bad.any():
        raise stray_text(column, bad, where)
    return numbers


def dressed_count(column: pl.Series, bad: pl.Series) -> int:
    """How many of the cells that are no numbers look meant as numbers."""
    return int(to_text(column).filter(bad).str.contains(_DRESSED).sum())


def stray_text(column: pl.Series, bad: pl.Series, where: Callable[[int], str]) -> InputError:
    at = bad.arg_true()[0]
    text = to_text(column.slice(at, 1))[0]
    return InputError(
        f"{where(at)}, has {text[:60]!r} in the numeric column {column.name!r}. Write a plain number "
        "such as 1234.5 there, or leave the cell empty if the value is missing."
    )


def to_frame(X: Matrix, names: Sequence[str], categories: Mapping[str, Sequence[str]]) -> pl.DataFrame:
    """`X` as a frame, each text column back in the place of its first indicator feature.

    A text cell is null where it was empty, or where none of its indicators is set.
    """
    cells = X.toarray(order="F") if sparse.issparse(X) else X
    owner = {
        indicator(column, value): (column, value) for column, values in categories.items() for value in values
    }
    places: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        places.setdefault(owner[name][0] if name in owner else name, []).append(at)
    columns = []
    for name, group in places.items():
        if names[group[0]] not in owner:
            columns.append(pl.Series(name, cells[:, group[0]]))
            continue
        values = pl.Series(name, [*(owner[names[at]][1] or None for at in group), None], pl.String)
        hot = cells[:, group] > 0.5
        columns.append(values.gather(np.where(hot.any(axis=1), hot.argmax(axis=1), len(group))))
    return pl.DataFrame(columns)
