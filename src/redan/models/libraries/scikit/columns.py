"""The columns that a step of a pipeline sees, as functions of the table's raw features.

Each column is described twice. For trees, it is one raw feature passed through non-decreasing steps, so that
a threshold can be taken back to raw units. For sums, it is a linear function of all the raw features, so that
it can be multiplied into a first layer. A column may have either description, both or neither.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from scipy.sparse import csc_array, hstack

from redan.core.arrays import Floats, Ints, Matrix, selector

Objects = NDArray[np.object_]
# What a step makes of each value, given the step's column that the value is in. It never decreases.
MonotoneStep = Callable[[Ints, Floats], Floats]
# The fields of `Columns` that are arrays with an entry for each column.
_PER_COLUMN = ("names", "source", "coded", "shift", "nonlinear", "gross_shift", "dtypes")


class TextColumn(NamedTuple):
    """It holds `values[k]` where the 0/1 feature `features[k]` is set, and otherwise the last value."""

    features: Ints
    values: Objects


class Lookup(NamedTuple):
    """A column that is `values[k]` where raw feature `feature` equals `keys[k]`, and otherwise `default`.

    For a text column, `feature` is -1 and each key is the 0/1 feature that must be set.
    """

    feature: int
    keys: Floats | Ints
    values: Floats
    default: float
    # Its value where its raw feature is missing.
    missing: float


@dataclass(frozen=True, kw_only=True)
class Columns:
    # The raw column that each came from, for messages.
    names: Objects

    # For trees: the raw feature, or -1. Then `coded` may hold a `TextColumn` or a `Lookup`.
    source: Ints
    coded: Objects
    # The steps since, each with every column's position in it, or -1 for a column that it did not see.
    steps: tuple[tuple[MonotoneStep, Ints], ...] = ()

    # For sums: row @ weights + shift, unless `nonlinear` names a step that rules that out.
    weights: Matrix
    shift: Floats
    nonlinear: Objects
    # For each raw feature, the value that an imputer in effect gives a missing cell: see `agreed_fill`.
    fill: Floats
    # The weights and shift over absolute values, and the roundings so far: as in `Layer`.
    gross: Matrix
    gross_shift: Floats
    roundings: int = 0
    # Whether any cell has been rounded to float32.
    single: bool = False

    # Each column's type. They differ only in a frame.
    dtypes: Objects
    # Whether the columns are in a sparse matrix, or in a Polars frame.
    sparse: bool = False
    polars: bool = False

    @classmethod
    def raw(cls, names: Sequence[str], source: Ints, width: int, dtype: DTypeLike) -> Self:
        """Columns that are these of `width` raw features, or 0 where `source` is -1."""
        weights = csc_array(selector(source, width), dtype=np.float64)
        count = len(source)
        return cls(
            names=np.array(names, object),
            source=source,
            coded=np.full(count, None),
            weights=weights,
            shift=np.zeros(count),
            nonlinear=np.full(count, None),
            fill=np.full(width, np.nan),
            gross=weights,
            gross_shift=np.zeros(count),
            single=np.dtype(dtype) == np.float32,
            dtypes=np.array([np.dtype(dtype)] * count, object),
        )

    def __len__(self) -> int:
        return len(self.source)

    @property
    def width(self) -> int:
        """The number of raw features."""
        return int(self.weights.shape[0])

    @property
    def dtype(self) -> np.dtype:
        """The type of an array of all the columns."""
        return np.result_type(*set(self.dtypes)) if len(self) else np.dtype(np.float64)

    @property
    def float_dtype(self) -> np.dtype:
        """The type in which a transformer computes. It does not see the types of a Polars frame."""
        return self.dtype if self.dtype.kind == "f" and not self.polars else np.dtype(np.float64)

    def as_array(self, dtype: DTypeLike | None = None) -> Self:
        """The columns in one array, of this type or of their common one."""
        common = self.dtype if dtype is None else np.dtype(dtype)
        return replace(self, dtypes=np.array([common] * len(self), object), polars=False)

    def take(self, index: ArrayLike) -> Self:
        index = np.asarray(index, np.int64)
        return replace(
            self,
            **{name: getattr(self, name)[index] for name in _PER_COLUMN},
            weights=self.weights[:, index],
            gross=self.gross[:, index],
            steps=tuple((step, position[index]) for step, position in self.steps),
        )

    @classmethod
    def joined(cls, parts: Sequence["Columns"]) -> Self:
        """The parts' columns side by side."""
        ends = np.cumsum([len(part) for part in parts])
        steps = tuple(
            (step, np.pad(position, (end - len(part), ends[-1] - end), constant_values=-1))
            for part, end in zip(parts, ends, strict=True)
            for step, position in part.steps
        )
        return cls(
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in _PER_COLUMN},
            steps=steps,
            weights=hstack([part.weights for part in parts], format="csc"),
            gross=hstack([part.gross for part in parts], format="csc"),
            fill=agreed_fill([part.fill for part in parts]),
            roundings=max(part.roundings for part in parts),
            single=any(part.single for part in parts),
            sparse=any(part.sparse for part in parts),
            polars=False,
        )

    def through(self, step: MonotoneStep) -> Self:
        """The description for trees, after one more step."""
        return replace(self, steps=(*self.steps, (step, np.arange(len(self)))))

    def mapped(self, matrix: Matrix, shift: Floats, gross_shift: Floats, roundings: int) -> Self:
        """The description for sums, after `columns @ matrix + shift`, which takes so many roundings."""
        matrix = csc_array(matrix, dtype=np.float64)
        return replace(
            self,
            weights=csc_array(self.weights @ matrix),
            shift=self.shift @ matrix + shift,
            gross=csc_array(self.gross @ abs(matrix)),
            gross_shift=self.gross_shift @ abs(matrix) + gross_shift,
            roundings=self.roundings + roundings,
        )

    def values(self, column: Ints, start: ArrayLike) -> Floats:
        """What the steps make of a raw or looked-up value in each of these columns."""
        values = np.array(np.broadcast_to(start, column.shape), np.float64)
        for step, position in self.steps:
            seen = np.flatnonzero(position[column] >= 0)
            if len(seen):
                values[seen] = step(position[column[seen]], values[seen])
        return values

    def missing(self) -> Floats:
        """What each column holds where its raw feature is missing."""
        return self.values(np.arange(len(self)), np.nan)

    def text(self) -> list[int]:
        """The columns that hold text."""
        not_raw = np.flatnonzero(self.source < 0).tolist()
        return [column for column in not_raw if isinstance(self.coded[column], TextColumn)]


def agreed_fill(fills: Sequence[Floats]) -> Floats:
    """For each feature, the one value that these give it: NaN if none does, infinite if they differ."""
    low, high = np.fmin.reduce(fills), np.fmax.reduce(fills)
    return np.where(low < high, np.inf, low)
