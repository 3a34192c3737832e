"""Imputing and scaling columns for a learner, in ways that can be folded into its first layer.

The saved model therefore reads raw columns, and rules and edits stay in the user's units.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from scipy import sparse

from redan.core.arrays import Bools, Floats, Ints, Matrix, stored_cells, to_csr
from redan.models.forms import Dense, Form, Kernel, Layer, Likeness, Linear, Lstm, Neighbours

# Libraries that learn in float32 refuse larger cells.
LARGEST = 1e30
# A column is heavy-tailed when its farthest cell is this many typical distances from its median.
HEAVY_TAIL = 50
# Piecewise scaling costs a dense layer of columns by knots, which is too much on wider tables.
MAX_PIECEWISE_COLUMNS = 512


class Scaling(Protocol):
    """A function of each column, fitted to the training rows."""

    def __call__(self, X: Matrix) -> Matrix:
        """Filled rows as the learner sees them."""

    def fold(self, form: Form) -> Form:
        """A form over the scaled columns as the same function of the raw ones."""


def fill_values(X: Matrix, zero_one: Bools, apart: bool) -> Floats:
    """What stands for a missing cell: 0 in 0/1 and sparse columns, otherwise the median.

    With `apart`, a column that has missing cells gets a value below all others, so that trees can
    tell those rows from the rest.
    """
    fill = np.zeros(X.shape[1])
    if not sparse.issparse(X):
        for column, cells in _finite_columns(X, ~zero_one):
            if apart and np.isnan(X[:, column]).any():
                fill[column] = cells.min() - max(1, abs(cells.min()))
            else:
                fill[column] = np.median(cells)
    return fill


def clip_huge_cells(X: Matrix) -> Matrix:
    """Training rows with each cell beyond LARGEST moved to the end of the rest of its column's range."""
    if X.dtype.kind != "f" or np.abs(stored_cells(X)).max(initial=0) <= LARGEST:
        return X
    X = X.copy()
    wild = np.abs(stored_cells(X)) > LARGEST
    positive = stored_cells(X)[wild] > 0
    stored_cells(X)[wild] = 0
    low, high = (np.ravel(end.toarray() if sparse.issparse(X) else end) for end in (X.min(0), X.max(0)))
    columns = X.indices[wild] if sparse.issparse(X) else np.nonzero(wild)[1]
    stored_cells(X)[wild] = np.where(positive, high[columns], low[columns])
    return X


def informative_columns(X: Matrix, min_nonzero: int) -> Ints:
    """The columns that vary, and are non-zero in at least `min_nonzero` rows.

    The others get no weight at all. An untrained weight would be an edit that moves the score for nothing.
    """
    varies = X.max(axis=0) != X.min(axis=0)
    if not sparse.issparse(X):
        return np.flatnonzero(varies & (np.count_nonzero(X, axis=0) >= min_nonzero))
    counts = np.bincount(X.indices[X.data != 0], minlength=X.shape[1])
    return np.flatnonzero(varies.toarray().ravel() & (counts >= min_nonzero))


def _finite_columns(X: Matrix, wanted: Bools) -> Iterator[tuple[int, Floats]]:
    """Each wanted column of a dense matrix that has ordinary numbers, with those numbers."""
    for column in np.flatnonzero(wanted):
        cells = X[:, column].astype(np.float64)
        if len(cells := cells[np.abs(cells) <= LARGEST]):
            yield int(column), cells


def _distances(cells: Floats, centre: float) -> Floats:
    """The distances from `centre` that are not zero."""
    return np.abs(cells[cells != centre] - centre)


@dataclass(frozen=True)
class NoScaling:
    """No scaling, for trees and for 0/1 tables."""

    @classmethod
    def of(cls, X: Matrix, zero_one: Bools) -> Self:
        return cls()

    def __call__(self, X: Matrix) -> Matrix:
        return X

    def fold(self, form: Form) -> Form:
        return form


@dataclass(frozen=True)
class AffineScaling:
    """Robust scaling: (x - centre) / spread. The spread is a quantile, which a few huge flows cannot move."""

    centre: Floats
    spread: Floats

    @classmethod
    def of(cls, X: Matrix, zero_one: Bools) -> Scaling:
        if zero_one.all():
            return NoScaling()
        centre = np.zeros(X.shape[1])
        spread = np.ones(X.shape[1])
        if sparse.issparse(X):
            # Sparse columns keep their zeros, and take the mean size of their other cells as 1.
            sizes = np.bincount(X.indices, np.abs(X.data), X.shape[1])
            np.divide(sizes, np.bincount(X.indices, minlength=X.shape[1]), out=spread, where=sizes > 0)
        else:
            for column, cells in _finite_columns(X, ~zero_one):
                centre[column] = np.median(cells)
                spread[column] = np.quantile(_distances(cells, centre[column]), 0.9)
        return cls(centre, spread)

    def __call__(self, X: Matrix) -> Matrix:
        if not sparse.issparse(X):
            return (X - self.centre) / self.spread
        cells = X.data / self.spread[X.indices]
        scaled = sparse.csr_array((cells, X.indices, X.indptr), shape=X.shape)
        return self(X.toarray()) if self.centre.any() else scaled

    def fold(self, form: Form) -> Form:
        if isinstance(form, Neighbours | Kernel):
            return replace(form, likeness=self._fold_likeness(form.likeness))
        if isinstance(form, Lstm):
            scale = np.where(form.columns >= 0, form.scale / self.spread[form.columns], 0)
            return replace(form, scale=scale, shift=form.shift - scale * self.centre[form.columns])
        assert isinstance(form, Linear | Dense)
        first = form.layer if isinstance(form, Linear) else form.layers[0]
        weights = first.weights / self.spread[:, None]
        first = replace(first, weights=weights, bias=first.bias - self.centre @ weights)
        if isinstance(form, Linear):
            return replace(form, layer=first, centre=self.centre)
        return replace(form, layers=(first, *form.layers[1:]), centre=self.centre)

    def _fold_likeness(self, likeness: Likeness) -> Likeness:
        """Substitute the scaling into the quadratic by which rows are compared with stored points."""
        pull = to_csr(sparse.diags_array(1 / self.spread) @ likeness.pull)
        column_scales = likeness.reach / self.spread
        radius = likeness.radius + float(np.abs(self.centre) @ column_scales)
        linear = likeness.linear / self.spread
        square = likeness.square / self.spread / self.spread
        bias = likeness.bias - self.centre @ pull + self.centre @ (square * self.centre - linear)
        linear = linear - 2 * square * self.centre
        return Likeness(pull, bias, linear, square, column_scales, radius, error=2 * likeness.error)


@dataclass(frozen=True)
class PiecewiseScaling:
    """A piecewise-linear function of each column, which follows a logarithm if it is heavy-tailed.

    A logarithm would not fold into a network. This does, as one more layer of ReLU units
    max(0, knot - x). Above the last knot the function is constant.
    """

    # For each column, the knots and the function's height at them.
    points: tuple[tuple[Floats, Floats], ...]
    # Whether the function is constant below the first knot too, which takes one more unit.
    floored: tuple[bool, ...]

    @classmethod
    def of(cls, X: Matrix, zero_one: Bools) -> Scaling:
        if sparse.issparse(X) or X.shape[1] > MAX_PIECEWISE_COLUMNS or zero_one.all():
            return AffineScaling.of(X, zero_one)
        points = []
        floored = []
        any_heavy = False
        for column, cells in _finite_columns(X, np.ones(X.shape[1], bool)):
            knots = np.array([cells.min(), cells.max()])
            distances = _distances(cells, np.median(cells))
            if distances.max() > HEAVY_TAIL * np.median(distances):
                knots = _geometric_knots(cells)
                any_heavy = True
            heights = np.arange(len(knots), dtype=np.float64)
            scaled = np.interp(cells, knots, heights)
            if not zero_one[column]:
                heights = (heights - scaled.mean()) / max(scaled.std(), 0.1)
            points.append((knots, heights))
            floored.append(bool(knots[0] > cells.min()))
        return cls(tuple(points), tuple(floored)) if any_heavy else AffineScaling.of(X, zero_one)

    def __call__(self, X: Matrix) -> Matrix:
        X = X.toarray() if sparse.issparse(X) else X
        scaled = np.empty(X.shape)
        for column, (knots, heights) in enumerate(self.points):
            cells = X[:, column].astype(np.float64)
            scaled[:, column] = np.interp(cells, knots, heights)
            if not self.floored[column]:
                slope = (heights[1] - heights[0]) / (knots[1] - knots[0])
                scaled[:, column] += slope * np.minimum(cells - knots[0], 0)
        return scaled

    def fold(self, form: Form) -> Form:
        assert isinstance(form, Dense)
        # One unit for each knot: its column, its place, and the change of slope there.
        columns: list[int] = []
        offsets: list[float] = []
        bends: list[float] = []
        for column, (knots, heights) in enumerate(self.points):
            slopes = np.concatenate([[0], np.diff(heights) / np.diff(knots), [0]])
            kept = slice(0 if self.floored[column] else 1, None)
            columns += [column] * len(knots[kept])
            offsets += knots[kept].tolist()
            bends += np.diff(slopes)[kept].tolist()
        first = form.layers[0]
        tops = np.array([heights[-1] for _, heights in self.points])
        ramps = Layer(-np.eye(len(self.points))[:, columns].copy(), np.array(offsets), "relu")
        weights = np.array(bends)[:, None] * first.weights[columns]
        second = replace(first, weights=weights, bias=first.bias + tops @ first.weights)
        return replace(form, layers=(ramps, second, *form.layers[1:]))


def _geometric_knots(cells: Floats) -> Floats:
    """Zero, or the end of the range nearest it, and three knots in equal ratios on each side."""
    base = np.clip(0, cells.min(), cells.max())
    knots = [np.array([base])]
    for sign in (-1, 1):
        distances = _distances(cells[sign * cells >= sign * base], base)
        only_side = not (sign * cells < sign * base).any()
        # Under 1% of the cells, such as a few negative durations, get no knots of their own.
        if len(distances) and (only_side or len(distances) >= len(cells) / 100):
            near, far = np.quantile(distances, [0.1, 0.995])
            knots.append(base + sign * (np.geomspace(near, far, 3) if far > 4 * near else np.array([far])))
    every = np.unique(np.concatenate(knots))
    return every if len(every) > 1 else np.array([cells.min(), cells.max()])
