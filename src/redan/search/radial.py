"""Proofs for an RBF kernel machine, by branch and bound on its second-order Taylor expansion.

Bounds on each support vector's term do not cancel as the terms do, while derivatives of their sum are exact.
In units where the kernel is exp(-|y - q| ** 2 / 2), no third derivative along a line exceeds sqrt(15) times
the machine's norm in the kernel's Hilbert space, by Cauchy-Schwarz. That bounds the remainder on any box.
"""

import numpy as np
from scipy.spatial.distance import cdist

from redan.core.arrays import Floats, Matrix, blocks, take_columns, to_dense
from redan.models.forms import Kernel, Lowered
from redan.rules.edits import Proposals
from redan.rules.threat import COST_MARGIN
from redan.search.boxes.reach import reach
from redan.search.problem import Findings, Problem

# The multiplications that a row may take at effort 1, and as many as a point's own term is worth.
_WORK, _WORK_PER_TERM = 4e9, 200
# The norm takes time quadratic in the points, and each box in the columns.
_MOST_POINTS, _MOST_COLUMNS = 20_000, 200
# The terms that are held at once.
_MOST_TERMS = 2**25
# Far above the rounding of sums here, as a share of the sum of the sizes of the points' weights.
_ROUNDING = 1e-9


def suits(lowered: Lowered | None) -> bool:
    form = lowered and lowered.form
    if not (isinstance(form, Kernel) and form.curve == "exp" and len(form.dual) <= _MOST_POINTS):
        return False
    is_read = abs(form.likeness.pull).sum(axis=1) + abs(form.likeness.linear) + abs(form.likeness.square) > 0
    return bool(0 < is_read.sum() <= _MOST_COLUMNS and (form.likeness.square[is_read] < 0).all())


class RadialSearch:
    """Proves a row if no point that its budget can reach passes. It proposes no evasions."""

    name = "kernel-search"
    batch = 16
    elastic = True

    def __init__(self, problem: Problem) -> None:
        assert problem.lowered is not None and isinstance(problem.lowered.form, Kernel)
        self._problem, self._form = problem, problem.lowered.form
        self._flag_margin = problem.lowered.link.cuts(problem.threshold)[1]
        likeness = self._form.likeness
        self._read = np.flatnonzero(likeness.square)
        self._scale = np.sqrt(-2 * likeness.square[self._read])
        self._points = (to_dense(likeness.pull[self._read]).T + likeness.linear[self._read]) / self._scale
        self._weights = self._form.dual * np.exp(likeness.bias + (self._points**2).sum(axis=1) / 2)
        # Any other column may move anywhere in the reachable box.
        threat = problem.threat
        is_priced = threat.free & ~threat.binary & (threat.combine == "sum")
        self._price = np.where(is_priced, threat.price, 0.0)[self._read] / self._scale
        total = np.abs(self._weights).sum()
        self._rounding = _ROUNDING * total
        square = sum(
            self._weights[block] @ _kernel(self._points[block], self._points) @ self._weights
            for block in blocks(len(self._weights), len(self._weights))
        )
        self._remainder = np.sqrt(15 * (square + self._rounding * total)) / 6

    def __call__(self, X: Matrix) -> Findings:
        budget = self._problem.budget
        box = reach(self._problem.threat, X, budget)
        # The library's error, and as much again for this restatement of its likenesses.
        needed = self._flag_margin + 2 * self._form.slack(box.size) - self._form.bias
        low, high = box.low[:, self._read] * self._scale, box.high[:, self._read] * self._scale
        own = to_dense(take_columns(X, self._read)) * self._scale
        lower = np.zeros(X.shape[0])
        has_numbers = np.isfinite(needed + own.sum(axis=1)) & ~box.missing[:, self._read].any(axis=1)
        for row in np.flatnonzero(has_numbers):
            if self._stays_above(needed[row], own[row], low[row], high[row]):
                lower[row] = max(budget * COST_MARGIN, 1e-300)
        return Findings(lower, Proposals.none())

    def _stays_above(self, needed: float, own: Floats, low: Floats, high: Floats) -> bool:
        """Invariant: every affordable point that is not above `needed` is in one of the boxes."""
        moves = low < high
        offsets = self._points - np.where(moves, own, low)
        weights = self._weights * np.exp(-(offsets[:, ~moves] ** 2).sum(axis=1) / 2)
        offsets, price, count = offsets[:, moves], self._price[moves], moves.sum()
        low, high = (low - own)[None, moves], (high - own)[None, moves]
        needed += self._rounding * (1 + (low**2 + high**2).sum())
        # The derivatives at any point follow from the support vectors' moments of order 0, 1 and 2.
        products = (offsets[:, :, None] * offsets[:, None, :]).reshape(len(offsets), count**2)
        work = 0
        while len(low):
            work += len(low) * (products.size + _WORK_PER_TERM * len(offsets))
            if work > _WORK * self._problem.effort or len(low) * len(offsets) > _MOST_TERMS:
                return False
            # Each box is expanded at its cheapest point, from which every move adds its own price.
            at = np.where(price > 0, np.clip(0, low, high), (low + high) / 2)
            spare = np.maximum(self._problem.budget * COST_MARGIN - np.abs(at) @ price, 0)[:, None]
            most = np.divide(spare, price, out=np.full(at.shape, np.inf), where=price > 0)
            low, high = np.maximum(low, at - most), np.minimum(high, at + most)
            radii = np.maximum(high - at, at - low)
            terms = _kernel(at, offsets) * weights
            value = terms.sum(axis=1)
            if not (value > needed).all():
                return False
            slope = terms @ offsets - value[:, None] * at
            crossed = (slope + value[:, None] * at / 2)[:, :, None] * at[:, None, :]
            curvature = (terms @ products).reshape(crossed.shape) - crossed - crossed.transpose(0, 2, 1)
            curvature = np.abs(curvature - value[:, None, None] * np.eye(count))
            bending = _knapsack(curvature, radii[:, None], price, spare[:, None])
            fall = _knapsack(np.abs(slope), np.where(slope < 0, high - at, at - low), price, spare)
            fall += _knapsack(bending, radii, price, spare) / 2
            fall += self._remainder * _knapsack(radii, radii, price, spare) ** 1.5
            undecided = ~(value - fall > needed)
            if not undecided.any():
                break
            low, high, radii = low[undecided], high[undecided], radii[undecided]
            cut, middle = np.arange(count) == radii.argmax(axis=1)[:, None], (low + high) / 2
            low = np.vstack([low, np.where(cut, middle, low)])
            high = np.vstack([np.where(cut, middle, high), high])
        return True


def _knapsack(gain: Floats, limit: Floats, price: Floats, spare: Floats) -> Floats:
    """The most of gain @ x along the last axis, for 0 <= x <= limit and price @ x <= spare."""
    order = np.argsort(-gain / np.where(price > 0, price, np.inf), axis=-1)
    gain, limit, price = (
        np.take_along_axis(np.broadcast_to(each, order.shape), order, -1) for each in (gain, limit, price)
    )
    left = np.maximum(spare - np.cumsum(limit * price, axis=-1) + limit * price, 0)
    taken = np.minimum(limit, np.divide(left, price, out=np.full(left.shape, np.inf), where=price > 0))
    return (gain * taken).sum(axis=-1)


def _kernel(first: Floats, second: Floats) -> Floats:
    return np.exp(-cdist(first, second, "sqeuclidean") / 2)
