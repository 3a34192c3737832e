"""The columns that a step of a pipeline sees, as functions of the table's raw features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from redan.core.arrays import Floats, Ints, selector

# What a step makes of each value, given the step's column that the value is in. It never falls.
Rising = Callable[[Ints, Floats], Floats]


class Text(NamedTuple):
    """A text column: it holds `values[k]` where the 0/1 feature `features[k]` is set, else the last value."""

    features: Ints
    values: NDArray[Any]


class Lookup(NamedTuple):
    """A column that is `values[k]` where raw feature `feature` equals `keys[k]`, and otherwise `default`.

    For a text column, `feature` is -1 and each key is the 0/1 feature that must be set.
    """

    feature: int
    keys: NDArray[Any]
    values: Floats
    default: float
    # Its value where its raw feature is missing.
    missing: float


@dataclass(frozen=True)
class Columns:
    """Two accounts of the same columns, one for trees and one for sums. Arrays have an entry a column."""

    # The raw column that each came from, for messages.
    names: NDArray[Any]
    # For trees: raw feature `source`, or else a `Lookup` in `coded`, passed through `steps`. Each step
    # comes with every column's position in it, or -1. A column with neither mixes several features.
    source: Ints
    coded: NDArray[Any]
    steps: tuple[tuple[Rising, Ints], ...]
    # For sums: row @ weights + shift, unless `bent` names a step that is not linear.
    weights: Any
    shift: Floats
    bent: NDArray[Any]
    # For each raw feature, the value that an imputer in effect gives a missing cell: see `agreed_fill`.
    fill: Floats
    # The weights and shift over absolute values, and the roundings so far: as in `Layer`.
    gross: Any
    gross_shift: Floats
    roundings: int = 0
    # The type that the columns have (None where they differ), and whether any step worked in float32.
    dtype: Any = np.float64
    single: bool = False
    # Whether the raw rows are rounded to float32 before the first step.
    rounded: bool = False
    # Whether they come as a sparse matrix although the raw rows are dense.
    packed: bool = False

    @classmethod
    def raw(cls, names: Sequence[str], source: Ints, width: int, dtype: Any) -> Self:
        """Columns that are these raw features, or 0 where `source` is -1."""
        weights = sparse.csc_array(selector(source, width), dtype=np.float64)
        zeros, nothing = np.zeros(len(source)), np.full(len(source), None)
        trees = (source, nothing, ())
        sums = (weights, zeros, nothing, np.full(width, np.nan), weights, zeros)
        return cls(
            np.array(names, object),
            *trees,
            *sums,
            dtype=np.dtype(dtype),
            rounded=np.dtype(dtype) == np.float32,
        )

    def __len__(self) -> int:
        return len(self.source)

    @property
    def width(self) -> int:
        """The number of raw features."""
        return int(self.weights.shape[0])

    def take(self, index: Any) -> Self:
        index = np.asarray(index, np.int64)
        return replace(
            self,
            **{name: getattr(self, name)[index] for name in _ARRAYS},
            weights=self.weights[:, index],
            gross=self.gross[:, index],
            steps=tuple((step, position[index]) for step, position in self.steps),
        )

    @classmethod
    def joined(cls, parts: Sequence["Columns"]) -> Self:
        """Side by side."""
        ends = np.cumsum([len(part) for part in parts])
        steps = tuple(
            (step, np.pad(position, (end - len(part), ends[-1] - end), constant_values=-1))
            for part, end in zip(parts, ends, strict=True)
            for step, position in part.steps
        )
        types = [part.dtype for part in parts]
        return cls(
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS},
            steps=steps,
            weights=sparse.hstack([part.weights for part in parts], format="csc"),
            gross=sparse.hstack([part.gross for part in parts], format="csc"),
            fill=agreed_fill([part.fill for part in parts]),
            roundings=max(part.roundings for part in parts),
            dtype=None if any(one is None for one in types) else np.result_type(*types),
            single=any(part.single for part in parts),
            rounded=parts[0].rounded,
            packed=any(part.packed for part in parts),
        )

    def through(self, step: Rising) -> Self:
        return replace(self, steps=(*self.steps, (step, np.arange(len(self)))))

    def mapped(self, matrix: Any, shift: Any = 0.0, gross_shift: Any = 0.0, roundings: int = 4) -> Self:
        """The account for sums, after `columns @ matrix + shift`."""
        matrix = sparse.csc_array(matrix, dtype=np.float64)
        return replace(
            self,
            weights=sparse.csc_array(self.weights @ matrix),
            shift=self.shift @ matrix + shift,
            gross=sparse.csc_array(self.gross @ abs(matrix)),
            gross_shift=self.gross_shift @ abs(matrix) + gross_shift,
            roundings=self.roundings + roundings,
        )

    def cast(self, raw: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return raw.astype(np.float32).astype(np.float64) if self.rounded else raw

    def values(self, column: Ints, start: Any) -> Floats:
        """What the steps make of a raw or looked-up value in each of these columns."""
        values = np.array(np.broadcast_to(start, column.shape), np.float64)
        for step, position in self.steps:
            if len(inside := np.flatnonzero(position[column] >= 0)):
                values[inside] = step(position[column[inside]], values[inside])
        return values

    def missing(self) -> Floats:
        """What each column holds where its raw feature is missing."""
        return self.values(np.arange(len(self)), np.nan)

    def text(self) -> list[int]:
        """The columns that hold text."""
        return [
            column
            for column in np.flatnonzero(self.source < 0).tolist()
            if isinstance(self.coded[column], Text)
        ]


_ARRAYS = ("names", "source", "coded", "shift", "bent", "gross_shift")


def agreed_fill(fills: Sequence[Floats]) -> Floats:
    """For each feature, the one value that these give it: NaN if none does, infinite if they differ."""
    low, high = np.fmin.reduce(fills), np.fmax.reduce(fills)
    return np.where(low < high, np.inf, low)
