"""The columns that a step of a pipeline sees, as functions of the table's raw features.

Each column is described twice. For trees, it is one raw feature passed through non-decreasing steps, so that
a threshold can be taken back to raw units. For sums, it is a linear function of all the features, so that
it can be multiplied into a first layer. A step that allows no such description makes its outputs new
features, which follow the raw ones (see `stages`).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from scipy.sparse import csc_array, hstack

from redan.core.arrays import Bools, Floats, Ints, Matrix, last_float, selector
from redan.models.forms import Stage

Objects = NDArray[np.object_]
# What a step makes of each value, given the step's column that the value is in. It never decreases.
MonotoneStep = Callable[[Ints, Floats], Floats]
# The fields of `Columns` that are arrays with an entry for each column.
_PER_COLUMN = ("names", "source", "coded", "shift", "nonlinear", "gross_shift", "dtypes")
# A call of a library's step takes as long as about this many cells do, so few bounds share their calls.
_CELLS_A_CALL, _MOST_HALVINGS = 4096, 6
LARGEST = np.finfo(np.float64).max


class TextColumn(NamedTuple):
    """It holds `values[k]` where the 0/1 feature `features[k]` is set, and otherwise the last value."""

    features: Ints
    values: Objects


class Lookup(NamedTuple):
    """A column that is `values[k]` where `feature` is from `keys[k]` to `ends[k]`, or else `default`.

    For a text column, `feature` is -1 and each key is the 0/1 feature that must be set.
    """

    feature: int
    keys: Floats | Ints
    ends: Floats | Ints
    values: Floats
    default: float
    # Its value where its raw feature is missing.
    missing: float


class FeatureList:
    """The raw features' types, and the stages that derive more. All the `Columns` of a model share one."""

    def __init__(self, types: Sequence[np.dtype]) -> None:
        self.types = types
        self.count = len(types)
        # The raw features that some booster hashes as categories.
        self.hashed: set[int] = set()
        # How to build each stage, by its first feature.
        self._stages: dict[int, Callable[[], Stage]] = {}

    def type_of(self, feature: int) -> np.dtype:
        """The type to which an edited cell is rounded."""
        is_float = feature < len(self.types) and self.types[feature].kind == "f"
        return self.types[feature] if is_float else np.dtype(np.float64)

    def add(self, width: int, build: Callable[[], Stage]) -> Ints:
        """The features of a new stage."""
        self._stages[self.count] = cache(build)
        self.count += width
        return np.arange(self.count - width, self.count)

    def stages_behind(self, features: Ints) -> dict[int, Stage]:
        """The stages on which these features depend, in order, by their first features."""
        found = {}
        for first, build in reversed(self._stages.items()):
            if (features >= first).any():
                found[first] = stage = build()
                features = np.r_[
                    features[features < first], *(a.weights.tocoo().row for a in stage.arguments)
                ]
        return dict(reversed(found.items()))


@dataclass(frozen=True, kw_only=True)
class Columns:
    # The raw column that each came from, for messages.
    names: Objects
    features: FeatureList

    # For trees: the feature, or -1. Then `coded` may hold a `TextColumn` or a `Lookup`.
    source: Ints
    coded: Objects
    # The steps since, each with every column's position in it, or -1 for a column that it did not see.
    steps: tuple[tuple[MonotoneStep, Ints], ...] = ()

    # For sums: row @ weights + shift, unless `nonlinear` names a step that rules that out.
    weights: Matrix
    shift: Floats
    nonlinear: Objects
    # For each feature, the value that an imputer in effect gives a missing cell: see `agreed_fill`.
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
    def raw(cls, names: Sequence[str], source: Ints, features: FeatureList | int, dtype: DTypeLike) -> Self:
        """Columns that are these features, or 0 where `source` is -1. A number counts raw features."""
        if not isinstance(features, FeatureList):
            features = FeatureList([np.dtype(dtype)] * features)
        width = features.count
        weights = csc_array(selector(source, width), dtype=np.float64)
        count = len(source)
        return cls(
            names=np.array(names, object),
            features=features,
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

    def of_features(self, names: Sequence[str] | Objects, source: Ints) -> Self:
        """As `raw`, for the outputs of a step that these columns go into."""
        outputs = self.raw(list(names), source, self.features, np.float64)
        return replace(outputs, roundings=1, single=self.single, sparse=self.sparse)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def width(self) -> int:
        """The number of features, raw and derived."""
        return int(self.weights.shape[0])

    @property
    def term(self) -> Ints:
        """For sums: the one feature that each column is made of, or -1."""
        starts = self.gross.indptr
        return np.where(np.diff(starts) == 1, np.append(self.gross.indices, -1)[starts[:-1]], -1)

    @property
    def is_affine(self) -> Bools:
        """Whether each column is an affine function of its `source`."""
        return (self.source >= 0) & (self.term == self.source) & ~self.nonlinear.astype(bool)

    @property
    def is_ordered(self) -> Bools:
        """Whether each column is a non-decreasing function of its `source`, at every number."""
        return (self.source >= 0) & ~self._through_steps(np.arange(len(self)), -LARGEST)[1]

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
        parts = [part._with_all_features() for part in parts]
        ends = np.cumsum([len(part) for part in parts])
        steps = tuple(
            (step, np.pad(position, (end - len(part), ends[-1] - end), constant_values=-1))
            for part, end in zip(parts, ends, strict=True)
            for step, position in part.steps
        )
        return cls(
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in _PER_COLUMN},
            features=parts[0].features,
            steps=steps,
            weights=hstack([part.weights for part in parts], format="csc"),
            gross=hstack([part.gross for part in parts], format="csc"),
            fill=agreed_fill([part.fill for part in parts]),
            roundings=max(part.roundings for part in parts),
            single=any(part.single for part in parts),
            sparse=any(part.sparse for part in parts),
            polars=False,
        )

    def _with_all_features(self) -> Self:
        """The same columns, over the features that other branches have derived since."""
        weights, gross = (
            csc_array((each.data, each.indices, each.indptr), (self.features.count, len(self)))
            for each in (self.weights, self.gross)
        )
        fill = np.pad(self.fill, (0, self.features.count - self.width), constant_values=np.nan)
        return replace(self, weights=weights, gross=gross, fill=fill)

    def replaced(self, index: Ints, new: "Columns") -> Self:
        """These columns, with `new` in the places `index`."""
        others = np.setdiff1d(np.arange(len(self)), index)
        joined = self.joined([new, self.take(others)]).take(np.argsort(np.r_[index, others]))
        return replace(joined, polars=self.polars)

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

    def mixed(self, matrix: Matrix, shift: Floats, gross_shift: Floats, roundings: int) -> Self:
        """As `mapped`, for outputs that are no function of one column each."""
        count = len(shift)
        return replace(
            self.mapped(matrix, shift, gross_shift, roundings),
            names=np.full(count, "a sum of columns", object),
            source=np.full(count, -1),
            coded=np.full(count, None),
            steps=(),
            nonlinear=np.full(count, next(filter(None, self.nonlinear), None)),
            dtypes=np.array([self.dtype] * count, object),
        )

    def values(self, column: Ints, start: ArrayLike) -> Floats:
        """What the steps make of a raw or looked-up value in each of these columns."""
        return self._through_steps(column, start)[0]

    def _through_steps(self, column: Ints, start: ArrayLike) -> tuple[Floats, Bools]:
        """The `values`, and which of them were missing after some step."""
        values = np.array(np.broadcast_to(start, column.shape), np.float64)
        undefined = np.zeros(len(values), bool)
        for step, position in self.steps:
            seen = np.flatnonzero(position[column] >= 0)
            if len(seen):
                values[seen] = step(position[column[seen]], values[seen])
                undefined |= np.isnan(values)
        return values, undefined

    def last_undefined(self, column: Ints) -> Floats:
        """For each of these columns, the largest source value below a step's domain, as of a logarithm."""
        return last_float(lambda cells: self._through_steps(column, cells)[1], len(column))

    def last_at_most(self, column: Ints, bound: Floats) -> Floats:
        """For each of these columns, the largest source value that the steps take to at most its bound.

        It bisects the floats through the library's own arithmetic, so it is exact under its rounding.
        """
        if not self.steps:
            return bound
        # Complex numbers make the distinct (column, bound) pairs quick to find.
        pairs, pair_of = np.unique(column + 1j * np.clip(bound, -LARGEST, LARGEST), return_inverse=True)
        halvings = int(np.clip(np.log2(_CELLS_A_CALL / max(len(pairs), 1)), 1, _MOST_HALVINGS))
        tried = np.tile(pairs, 2**halvings - 1)

        def passes(cells: Floats) -> Bools:
            values, undefined = self._through_steps(tried.real.astype(np.int64), cells)
            return undefined | (values <= tried.imag)

        return last_float(passes, len(pairs), halvings)[pair_of]

    def ranges_of(self, levels: Sequence[Floats]) -> list[Floats]:
        """For each column, two rows: the source values just below and at the end of each of its `levels`."""
        sizes = list(map(len, levels))
        column, level = np.repeat(np.arange(len(self)), sizes), np.concatenate(levels)
        cuts = self.last_at_most(np.tile(column, 2), np.r_[np.nextafter(level, -np.inf), level])
        return np.split(cuts.reshape(2, -1), np.cumsum(sizes)[:-1], axis=1)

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
