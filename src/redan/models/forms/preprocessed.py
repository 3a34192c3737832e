"""A model behind preprocessing that is not linear: stages that derive features, and a form that reads them.

The *features* are some of the raw columns, followed by each stage's outputs in turn.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix, blocks, moved_columns, take_columns, to_csr, to_dense
from redan.core.errors import InputError
from redan.models.forms.base import Form, Lowered, filled
from redan.models.forms.link import DOUBLE
from redan.rules.expressions import Expression, Polyline, parse_formula

# What a stage's formula calls its arguments.
ARGUMENT_NAMES = "xyzabcdefghijklmnopq"
# The slack is this many times the largest effect of these patterns of errors, and of their opposites.
_ERROR_PATTERNS, _SLACK_FACTOR = 3, 16
# The searches undo a relative error by doubling it, which takes one well below 1.
MOST_ERROR = 0.25


@dataclass(frozen=True)
class Argument:
    """features @ weights + shift. The library's is off by `error` times each term, and `shift_error`."""

    weights: Matrix
    shift: Floats
    error: float
    shift_error: Floats


@dataclass(frozen=True)
class Stage:
    """Each output is `formula` of its own entry in each argument, through its table if there are tables.

    With a `norm`, the outputs are then divided by theirs, unless it is at most `least_norm`.
    """

    arguments: tuple[Argument, ...]
    # The value that each earlier feature takes here if it is missing, or NaN.
    fill: Floats
    # The library's outputs are off by `error` times their size, and `absolute_error`.
    error: float
    absolute_error: Floats
    formula: str = "x"
    # One for each output, or one for all.
    tables: tuple[Polyline, ...] = ()
    norm: Literal["l1", "l2", "max"] | None = None
    least_norm: float = 0.0

    def __post_init__(self) -> None:
        width = (self.width,)
        fits = len(self.tables) in (0, 1, self.width) and all(
            each.weights.shape == self.fill.shape + width
            and each.shift.shape == each.shift_error.shape == width
            for each in self.arguments
        )
        errors = [self.error, *(each.error for each in self.arguments)]
        if not (fits and self.arguments and max(errors) <= MOST_ERROR and not self.expression.recalled()):
            raise ValueError("a stage's arrays do not fit together")
        if not (np.r_[self.absolute_error, *(each.shift_error for each in self.arguments)] >= 0).all():
            raise ValueError("a stage has an error that is not a size")

    @property
    def width(self) -> int:
        return len(self.absolute_error)

    @cached_property
    def expression(self) -> Expression:
        """The formula, in which column k is argument k."""
        try:
            return parse_formula(
                self.formula, dict(zip(ARGUMENT_NAMES, range(len(self.arguments)), strict=False))
            )
        except InputError as error:
            raise ValueError("a stage's formula cannot be read") from error

    @property
    def keeps_zeros(self) -> bool:
        """Whether it does no more than scale rows, so that sparse ones stay sparse."""
        first = self.arguments[0]
        return self.formula == "x" and not (self.tables or first.shift_error.any() or first.shift.any())

    def outputs(self, features: Matrix, signs: Floats | None) -> Matrix:
        """With `signs`, each error is made in full, in the direction of the sign at its position."""
        features = filled(features, self.fill)
        stays_sparse = sparse.issparse(features) and self.keeps_zeros
        cells = []
        for each in self.arguments:
            value, constant = features @ each.weights, each.shift
            if signs is not None:
                value = value + (abs(features) @ abs(each.weights)) * (each.error * signs[: self.width])
                constant = constant + each.shift_error * signs[: self.width]
            cells.append(to_csr(value) if stays_sparse else to_dense(value) + constant)
        values = self.expression.evaluate(cells.__getitem__)
        if self.tables:
            tables = self.tables * (self.width // len(self.tables))
            values = np.column_stack([table(column) for table, column in zip(tables, values.T, strict=True)])
        if self.norm:
            power = 2 if self.norm == "l2" else 1
            sizes = abs(values) ** power
            norm = to_dense(sizes.max(axis=1) if self.norm == "max" else sizes.sum(axis=1)) ** (1 / power)
            values = values * (1 / np.where(norm <= self.least_norm, 1.0, norm)).reshape(-1, 1)
        if signs is None:
            return values
        values = values * (1 + self.error * signs[-self.width :])
        return values if stays_sparse else values + self.absolute_error * signs[-self.width :]


@dataclass(frozen=True)
class Preprocessed:
    """The margin is `inner`'s on the features `inputs`. The first features are the columns `source`.

    The searches turn the stages into derived columns, and bound their rounding there. So no proof rests on
    `slack`, which is only the tolerance of checks against the library.
    """

    width: int
    source: Ints
    stages: tuple[Stage, ...]
    inputs: Ints
    inner: Form

    def __post_init__(self) -> None:
        starts = self.starts
        fits = [len(stage.fill) for stage in self.stages] == starts[:-1].tolist()
        in_range = np.isin(self.inputs, np.arange(starts[-1])).all() and (self.source < self.width).all()
        if not (fits and in_range and self.source.ndim == 1 and self.inputs.shape == (self.inner.width,)):
            raise ValueError("the stages and their model do not fit together")

    @property
    def starts(self) -> Ints:
        """The first feature of each stage, and then the number of features."""
        return np.cumsum([len(self.source), *(stage.width for stage in self.stages)])

    @property
    def precision(self) -> float:
        return getattr(self.inner, "precision", DOUBLE)

    def _blocks(self, X: Matrix) -> list[Matrix]:
        if sparse.issparse(X) and all(stage.keeps_zeros for stage in self.stages):
            return [X]
        return [X[block] for block in blocks(X.shape[0], int(self.starts[-1]))]

    def features(self, X: Matrix, signs: Floats | None = None) -> Matrix:
        """All the features of these rows. `signs` is as in `Stage.outputs`."""
        features = take_columns(X, self.source).astype(np.float64)
        with np.errstate(all="ignore"):
            for stage in self.stages:
                parts = [features, stage.outputs(features, signs)]
                features = (
                    sparse.hstack(list(map(to_csr, parts)), "csr") if sparse.issparse(X) else np.hstack(parts)
                )
        return features

    def margin(self, X: Matrix, signs: Floats | None = None) -> Floats:
        inputs = (take_columns(self.features(rows, signs), self.inputs) for rows in self._blocks(X))
        return np.concatenate([np.empty(0), *map(self.inner.margin, inputs)])

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        """An estimate for these very rows: the inner form's slack, and the effect of the stages' errors."""
        inputs = (take_columns(self.features(rows), self.inputs) for rows in self._blocks(X))
        low, high = np.hstack([np.empty((2, 0)), *map(Lowered(self.inner).score_range, inputs)])
        patterns = np.random.default_rng(0).choice([-1.0, 1.0], (_ERROR_PATTERNS, int(self.starts[-1])))
        moved = np.array([self.margin(X, signs) for signs in (*patterns, *-patterns)])
        with np.errstate(invalid="ignore"):
            return (high - low) / 2 + _SLACK_FACTOR * np.abs(moved - (low + high) / 2).max(axis=0)

    def remap(self, source: Ints, width: int) -> Self:
        return replace(self, width=width, source=moved_columns(self.source, source))
