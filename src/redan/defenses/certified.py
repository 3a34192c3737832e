"""Certified training of a ReLU network on numeric rows, by interval bound propagation (IBP).

The loss on a malicious row is taken at a lower bound on its margin over all that the attacker can reach, so
the network learns weights that are easy to prove. After "On the Effectiveness of Interval Bound Propagation
for Training Verifiably Robust Models". Nothing here is a proof: the network is audited like any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from redan.core.arrays import Floats, Ints, Matrix
from redan.defenses.adam import F32, Singles, adam_step, bias_corrected
from redan.defenses.learners import box_ends, select_features, weighted_sample
from redan.defenses.task import Fit, Task
from redan.models.forms import Dense, Layer, Lowered
from redan.training.prepare import LARGEST, AffineScaling, PiecewiseScaling, fill_values
from redan.training.splits import labels_of
from redan.training.traffic import rows_by_weight

HIDDEN = (128, 64)
COLUMNS = 256
# The most rows of each class.
MAX_ROWS = 20_000
# A step has this many malicious rows, each as it is and as a box, and twice as many benign ones.
BATCH = 48
STEPS = 4_000
LEARNING_RATE = 0.005
WEIGHT_DECAY = 0.02
# The share of training over which the boxes grow to their full size.
WARM_UP = 0.5
# The weights of the benign rows and of the unedited malicious ones, where that of the boxes is 1.
BENIGN_WEIGHT = 4.0
CLEAN_WEIGHT = 0.5
# The exponent of the generalised cross-entropy, by which a box that cannot be held is given up.
GIVE_UP = 0.2
# Scaled cells are cut to this size, so that an edit without a limit has finite bounds.
MAX_SCALED = 1e3
# The dual of a sum of costs is the largest term, which this norm bounds from above and has a gradient.
SUM_DUAL = 4


class Reach(NamedTuple):
    """Rows by columns, in scaled units: how far each cell can fall and rise."""

    down: Singles
    up: Singles


@dataclass(frozen=True)
class NormBall:
    """Where costs add up: how far the whole budget takes each column, and the dual norm's exponent.

    The radius is 0 in a column that is derived or has no price, which only its box bounds.
    """

    radius: Singles
    dual: int


def fit(task: Task, hidden: Sequence[int] = HIDDEN) -> Fit:
    """Train a network with these hidden layers by Adam. The budgets take turns."""
    threat, X, y = task.threat, task.table.X, labels_of(task.table)
    rng = np.random.default_rng(task.seed)
    fill = fill_values(X, task.table.zero_one, apart=False)
    kept = select_features(task, np.ones(len(fill), bool), COLUMNS)
    (benign, benign_weights), (malicious, weights) = (
        weighted_sample(task, y == k, MAX_ROWS, rng) for k in (0, 1)
    )
    emphasis = (task.detection_weights / task.weights)[malicious]
    raw = box_ends(task, X[np.r_[benign, malicious]], 0, fill, kept)[0].clip(-LARGEST, LARGEST)
    # A ball stays one only under an affine scaling.
    scaling = (PiecewiseScaling if threat.combine == "max" else AffineScaling).of(
        raw, task.table.zero_one[kept]
    )

    def scaled(cells: Floats) -> Singles:
        return scaling(cells.clip(-LARGEST, LARGEST)).clip(-MAX_SCALED, MAX_SCALED).astype(F32)

    benign_rows, rows = np.split(scaled(raw), [len(benign)])
    attackers = []
    for budget in task.budgets:
        low, high = map(scaled, box_ends(task, X[malicious], budget, fill, kept))
        farthest = np.where(threat.free[kept], threat.costs(kept).reach(budget), 0)
        radius = np.abs(scaling(np.nan_to_num(farthest, posinf=0)[None]) - scaling(0 * fill[kept][None]))[0]
        radius = np.where(radius < MAX_SCALED, radius, 0).astype(F32)
        ball = (
            None if threat.combine == "max" else NormBall(radius, 2 if threat.combine == "l2" else SUM_DUAL)
        )
        attackers.append((Reach(np.maximum(rows - low, 0), np.maximum(high - rows, 0)), ball))

    # Small weights keep the first bounds tight. The last row of each matrix is its bias.
    matrices = [
        np.vstack([rng.normal(0, inputs**-0.75, (inputs, units)), np.zeros(units)]).astype(F32)
        for inputs, units in pairwise((len(kept), *np.ravel(hidden).tolist(), 1))
    ]
    moments = [np.zeros((2, matrix.size), F32) for matrix in matrices]
    steps = STEPS // 3 if task.trial else STEPS

    def batches(weights: Floats, size: int) -> Ints:
        return rng.permutation(rows_by_weight(weights, steps * size, rng)).reshape(steps, size)

    plan = zip(
        batches(benign_weights, 2 * BATCH),
        batches(weights * emphasis, BATCH),
        batches(weights, BATCH),
        strict=True,
    )
    sign = np.repeat([1, -1, -1], [2 * BATCH, BATCH, BATCH]).astype(F32)
    share = (
        np.repeat([BENIGN_WEIGHT / 2, CLEAN_WEIGHT * emphasis.mean(), 1], [2 * BATCH, BATCH, BATCH]) / BATCH
    )
    for step, (harmless, clean, boxed) in enumerate(plan):
        elapsed = (step + 0.5) / steps
        reach, ball = attackers[step % len(attackers)]
        size = F32(min(1, elapsed / WARM_UP) ** 2)
        batch = np.vstack([benign_rows[harmless], rows[clean], rows[boxed]])
        bounds = IntervalBounds(matrices, batch, Reach(reach.down[boxed], reach.up[boxed]), ball, size)
        own_class = expit(-sign * bounds.margin)
        slopes = sign * share * (1 - own_class) * own_class ** (GIVE_UP * (np.arange(len(sign)) >= 3 * BATCH))
        # The rate falls to zero over the second half.
        rate = bias_corrected(LEARNING_RATE * min(1, 2 * (1 - elapsed)), step)
        for matrix, gradient, (mean, square) in zip(
            matrices, bounds.gradients(slopes.astype(F32)), moments, strict=True
        ):
            adam_step(matrix.ravel(), gradient.ravel(), mean, square, F32(rate), F32(1 - WEIGHT_DECAY * rate))
        task.progress("Training", step + 1, steps)
    form = scaling.fold(Dense(as_layers([matrix.astype(float) for matrix in matrices])))
    return Fit(Lowered(form.remap(kept, len(fill)), fill=fill))


def as_layers(matrices: Sequence[Matrix]) -> tuple[Layer, ...]:
    """ReLU layers that are views of these matrices, whose last rows are the biases."""
    *hidden, last = matrices
    return (*(Layer(matrix[:-1], matrix[-1], "relu") for matrix in hidden), Layer(last[:-1], last[-1]))


class IntervalBounds:
    """A lower bound on each row's margin, and its gradient. The last rows are boxes, and the others points.

    Each layer's sums have a low end for every row, and a high end for the boxes, stacked in that order.
    """

    def __init__(
        self, matrices: list[Singles], X: Singles, reach: Reach, ball: NormBall | None, size: np.float32
    ) -> None:
        """`size` scales the boxes and the ball."""
        self._matrices, self._X, self._size = matrices, X, size
        self._boxes = boxes = len(reach.down)
        first = matrices[0][:-1]
        self._falls = _Drop(first, reach, ball)
        self._rises = _Drop(-first, reach, ball)
        sums = X @ first + matrices[0][-1]
        sums = np.vstack(
            [sums[:-boxes], sums[-boxes:] - size * self._falls.most, sums[-boxes:] + size * self._rises.most]
        )
        # The input of each later layer.
        self._inputs = []
        for matrix in matrices[1:]:
            self._inputs.append(values := np.maximum(sums, 0))
            sums = values @ matrix[:-1] + matrix[-1]
            # A negative weight takes its input's other end.
            crossed = (values[-boxes:] - values[-2 * boxes : -boxes]) @ np.minimum(matrix[:-1], 0)
            sums[-2 * boxes : -boxes] += crossed
            sums[-boxes:] -= crossed
        self.margin = sums[:-boxes, 0]

    def gradients(self, slopes: Singles) -> list[Singles]:
        """The gradient of `slopes @ margin` by each matrix."""
        boxes = self._boxes
        low, high = slice(-2 * boxes, -boxes), slice(-boxes, None)
        error = np.concatenate([slopes, np.zeros(boxes, F32)])[:, None]
        gradients = []
        for matrix, values in zip(self._matrices[:0:-1], self._inputs[::-1], strict=True):
            crossed = error[low] - error[high]
            by_weight = values.T @ error + (values[high] - values[low]).T @ crossed * (matrix[:-1] < 0)
            gradients.append(np.vstack([by_weight, error.sum(axis=0)]))
            error = error @ matrix[:-1].T
            crossed = crossed @ np.minimum(matrix[:-1], 0).T
            error[high] += crossed
            error[low] -= crossed
            error *= values > 0
        by_weight = self._X.T @ error[:-boxes] + self._X[high].T @ error[high]
        by_weight -= self._size * (self._falls.gradient(error[low]) + self._rises.gradient(error[high]))
        return [np.vstack([by_weight, error.sum(axis=0)]), *gradients[::-1]]


class _Drop:
    """The `most` that edits lower each of `X @ weights`: the lesser of the box's bound and the ball's."""

    def __init__(self, weights: Singles, reach: Reach, ball: NormBall | None) -> None:
        # A positive weight loses as its cell falls, and a negative one as it rises.
        self._sizes = np.vstack([np.maximum(weights, 0), np.maximum(-weights, 0)])
        self._steps = np.hstack(reach)
        self._ball = ball
        self.most = self._steps @ self._sizes
        if ball is not None:
            radius = np.tile(ball.radius, 2)
            self._unpriced = self._steps * (radius == 0)
            self._powers = ((self._steps > 0) * radius) ** ball.dual
            self._norm = (self._powers @ self._sizes**ball.dual + F32(1e-20)) ** (1 / ball.dual)
            in_ball = self._norm + self._unpriced @ self._sizes
            self._by_ball = in_ball < self.most
            self.most = np.minimum(self.most, in_ball)

    def gradient(self, error: Singles) -> Singles:
        """The gradient of `(error * most).sum()` by the weights."""
        if self._ball is None:
            by_size = self._steps.T @ error
        else:
            own, power = error * self._by_ball, self._ball.dual - 1
            by_size = self._steps.T @ (error - own) + self._unpriced.T @ own
            by_size += self._powers.T @ (own / self._norm**power) * self._sizes**power
        positive, negative = np.split(by_size * (self._sizes > 0), 2)
        return positive - negative
