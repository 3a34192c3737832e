"""Filling and scaling columns for a learner, in ways that fold back into its lowered form.

The saved model therefore reads raw columns, and rules and edits stay in the user's units.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from scipy import sparse

from redan.core.arrays import Bools, Floats, Ints, Matrix, stored, to_csr
from redan.models.forms import Dense, Kernel, Layer, Likeness, Linear, Lstm, Neighbours

# Libraries that learn in float32 refuse larger cells.
LARGEST = 1e30
# A column is heavy-tailed when its farthest cell is this many typical distances from its median.
HEAVY = 50
# Ramps cost a dense layer of columns by knots, which is too much on wider tables.
RAMPED_COLUMNS = 512


class Scaling(Protocol):
    def __call__(self, X: Matrix) -> Matrix:
        """Filled rows as the learner sees them."""

    def fold(self, form: Any) -> Any:
        """A form over the scaled columns as the same function of the raw ones."""


def fill_values(X: Matrix, zero_one: Bools, apart: bool) -> Floats:
    """What stands for a missing cell: 0 in 0/1 and sparse columns, otherwise the median.

    With `apart`, a column that has missing cells gets a value below all others, so that trees can
    tell those rows from the rest.
    """
    fill = np.zeros(X.shape[1])
    if not sparse.issparse(X):
        for column, cells in _finite_columns(X, ~zero_one):
            below = apart and np.isnan(X[:, column]).any()
            fill[column] = cells.min() - max(1, abs(cells.min())) if below else np.median(cells)
    return fill


def bounded(X: Matrix) -> Matrix:
    """Training rows with each infinite cell moved to the end of its column's finite range."""
    if X.dtype.kind != "f" or np.abs(stored(X)).max(initial=0) <= LARGEST:
        return X
    X = X.copy()
    wild = np.abs(stored(X)) > LARGEST
    stored(X)[wild], signs = 0, stored(X)[wild] > 0
    low, high = (np.ravel(end.toarray() if sparse.issparse(X) else end) for end in (X.min(0), X.max(0)))
    columns = X.indices[wild] if sparse.issparse(X) else np.nonzero(wild)[1]
    stored(X)[wild] = np.where(signs, high[columns], low[columns])
    return X


def informative(X: Matrix, fewest: int) -> Ints:
    """The columns that vary, and are non-zero in at least `fewest` rows.

    The others get no weight at all. An untrained weight would be an edit that moves the score for nothing.
    """
    varies = X.max(axis=0) != X.min(axis=0)
    if not sparse.issparse(X):
        return np.flatnonzero(varies & (np.count_nonzero(X, axis=0) >= fewest))
    counts = np.bincount(X.indices[X.data != 0], minlength=X.shape[1])
    return np.flatnonzero(varies.toarray().ravel() & (counts >= fewest))


def _finite_columns(X: Matrix, wanted: Bools) -> Iterator[tuple[int, Floats]]:
    for column in np.flatnonzero(wanted):
        cells = X[:, column].astype(np.float64)
        if len(cells := cells[np.abs(cells) <= LARGEST]):
            yield int(column), cells


def _distances(cells: Floats, centre: float) -> Floats:
    return np.abs(cells[cells != centre] - centre)


@dataclass(frozen=True)
class Raw:
    """No scaling, for trees and for 0/1 tables."""

    @classmethod
    def of(cls, X: Matrix, zero_one: Bools) -> Self:
        return cls()

    def __call__(self, X: Matrix) -> Matrix:
        return X

    def fold(self, form: Any) -> Any:
        return form


@dataclass(frozen=True)
class Affine:
    """(x - centre) / spread. The spread is a quantile, which a few huge flows cannot move."""

    centre: Floats
    spread: Floats

    @classmethod
    def of(cls, X: Matrix, zero_one: Bools) -> Scaling:
        if zero_one.all():
            return Raw()
        centre, spread = np.zeros(X.shape[1]), np.ones(X.shape[1])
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

    def fold(self, form: Any) -> Any:
        if isinstance(form, Neighbours | Kernel):
            return replace(form, likeness=self._fold_likeness(form.likeness))
        if isinstance(form, Lstm):
            scale = np.where(form.columns >= 0, form.scale / self.spread[form.columns], 0)
            return replace(form, scale=scale, shift=form.shift - scale * self.centre[form.columns])
        first = form.layer if isinstance(form, Linear) else form.layers[0]
        weights = first.weights / self.spread[:, None]
        first = replace(first, weights=weights, bias=first.bias - self.centre @ weights)
        if isinstance(form, Linear):
            return replace(form, layer=first, centre=self.centre)
        return replace(form, layers=(first, *form.layers[1:]), centre=self.centre)

    def _fold_likeness(self, likeness: Likeness) -> Likeness:
        pull, reach = (
            to_csr(sparse.diags_array(1 / self.spread) @ likeness.pull),
            likeness.reach / self.spread,
        )
        radius = likeness.radius + float(np.abs(self.centre) @ reach)
        linear, square = likeness.linear / self.spread, likeness.square / self.spread / self.spread
        bias = likeness.bias - self.centre @ pull + self.centre @ (square * self.centre - linear)
        return Likeness(
            pull, bias, linear - 2 * square * self.centre, square, reach, radius, 2 * likeness.error
        )


@dataclass(frozen=True)
class Ramps:
    """Each column through a broken line: a straight one, or a logarithm's outline if it is heavy-tailed.

    A logarithm would not fold into a network. A broken line does, as one more layer of ReLU units
    max(0, knot - x). Above the last knot the line is level.
    """

    # For each column, the knots and the line's height at them.
    points: tuple[tuple[Floats, Floats], ...]
    # Whether the line is level below the first knot too, which takes one more unit.
    floored: tuple[bool, ...]

    @classmethod
    def of(cls, X: Matrix, zero_one: Bools) -> Scaling:
        if sparse.issparse(X) or X.shape[1] > RAMPED_COLUMNS or zero_one.all():
            return Affine.of(X, zero_one)
        points, floored, heavy = [], [], False
        for column, cells in _finite_columns(X, np.ones(X.shape[1], bool)):
            knots, distances = np.array([cells.min(), cells.max()]), _distances(cells, np.median(cells))
            if distances.max() > HEAVY * np.median(distances):
                knots, heavy = _geometric_knots(cells), True
            heights = np.arange(len(knots), dtype=np.float64)
            scaled = np.interp(cells, knots, heights)
            if not zero_one[column]:
                heights = (heights - scaled.mean()) / max(scaled.std(), 0.1)
            points.append((knots, heights))
            floored.append(bool(knots[0] > cells.min()))
        return cls(tuple(points), tuple(floored)) if heavy else Affine.of(X, zero_one)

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

    def fold(self, form: Dense) -> Dense:
        columns, offsets, bends = [], [], []
        for column, (knots, heights) in enumerate(self.points):
            slopes = np.concatenate([[0], np.diff(heights) / np.diff(knots), [0]])
            kept = slice(0 if self.floored[column] else 1, None)
            columns += [column] * len(knots[kept])
            offsets += knots[kept].tolist()
            bends += np.diff(slopes)[kept].tolist()
        first, tops = form.layers[0], np.array([heights[-1] for _, heights in self.points])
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
        if len(distances) and (len(distances) >= len(cells) / 100 or not (sign * cells < sign * base).any()):
            near, far = np.quantile(distances, [0.1, 0.995])
            knots.append(base + sign * (np.geomspace(near, far, 3) if far > 4 * near else np.array([far])))
    every = np.unique(np.concatenate(knots))
    return every if len(every) > 1 else np.array([cells.min(), cells.max()])
