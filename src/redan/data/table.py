"""Rows of features, with what is known about where they came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core.arrays import Bools, Ints, Matrix, stored, take_columns, zero_one

# Columns that a flow layout adds to `Table.side` where the records allow: the flow's start in
# seconds since 1970 (Float64; a time with no zone is taken as UTC), and its source address.
TIME = "redan.time"
HOST = "redan.host"


def indicator(column: str, value: str) -> str:
    """The name of the 0/1 feature which says that a text column holds `value`."""
    return f"{column}={value}"


@lru_cache(maxsize=4)
def numbered(width: int) -> tuple[str, ...]:
    """The names of columns that came without any."""
    return tuple(f"f{column}" for column in range(width))


@dataclass(frozen=True)
class Table:
    """Features and labels. Nothing in it is ever written to: `X` may be the caller's own array."""

    names: tuple[str, ...]
    # uint8 where every cell is 0 or 1, float32 only where the caller's data was, otherwise float64.
    # NaN is a missing cell.
    X: Matrix
    # 1 malicious, 0 benign; None where the input has no labels.
    y: NDArray[np.int8] | None
    # Each row's position in the input, from 0, skipped rows included.
    rows: Ints
    # What to call the input in messages.
    source: str = "the data"
    # False where the input gave no names, so that they are f0, f1, ...
    named: bool = True
    # Text columns and their values. Each value is one feature, named by `indicator`; "" is an empty cell.
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The columns that are not features (labels as written, identifiers, times, addresses), row for row.
    side: pl.DataFrame | None = None
    # The column of `side` that `y` came from.
    label: str | None = None
    # A recognised layout, which is also the name of its rules preset.
    layout: str | None = None
    # Sentences for the user: what was recognised, assumed or left out.
    notes: tuple[str, ...] = ()
    # Rows of the input that are not here, counted by reason.
    skipped: Mapping[str, int] = field(default_factory=dict)
    # The input's own columns, features or not, in its order. Empty where they are just `names`.
    columns: tuple[str, ...] = ()
    # True where the input lists only what a row has, so that any feature it never names is 0.
    open_ended: bool = False
    # True where the input held its numbers as float32, which `X` does not show if they are all 0 or 1.
    single: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def dtype(self) -> type[np.floating[Any]]:
        """The type in which a model is to be handed these rows."""
        single = self.X.dtype == np.float32 or (self.single and self.X.dtype == np.uint8)
        return np.float32 if single else np.float64

    @cached_property
    def position(self) -> dict[str, int]:
        """The column of each feature name."""
        return {name: column for column, name in enumerate(self.names)}

    @cached_property
    def zero_one(self) -> Bools:
        """For each column, whether all its cells are 0, 1 or missing."""
        return zero_one(self.X)

    @cached_property
    def gaps(self) -> frozenset[str]:
        """The features that have missing cells."""
        if self.X.dtype.kind != "f" or not len(self):
            return frozenset()
        if stored(self.X) is self.X:
            columns = np.flatnonzero(np.isnan(self.X.min(axis=0)))
        else:
            columns = np.unique(self.X.indices[np.isnan(self.X.data)])
        return frozenset(self.names[column] for column in columns)

    def take(self, index: Ints) -> Self:
        """The rows at these positions of the table."""
        return replace(
            self,
            X=self.X[index],
            y=None if self.y is None else self.y[index],
            rows=self.rows[index],
            side=None if self.side is None else self.side[index],
        )

    def keep(self, names: tuple[str, ...]) -> Self:
        """These features, in this order. One that the table lacks is 0 in every row."""
        source = np.array([self.position.get(name, -1) for name in names], np.int64)
        kept = set(names)
        categories = {
            column: left
            for column, values in self.categories.items()
            if (left := tuple(value for value in values if indicator(column, value) in kept))
        }
        return replace(self, names=names, X=take_columns(self.X, source), categories=categories)
