"""What an attacker believes of a target's margin, in logits: one linear model for all rows, and for each
row a Gaussian over how far that model is off there.
"""

import numpy as np
from scipy import sparse
from scipy.special import expit, log_ndtr

from redan.core.arrays import Bools, Floats, Ints, Matrix

# Standard deviations before any answer: of a feature's weight, and of one row's own offset.
WEIGHT, OFFSET = 1.0, 1.5
# The shared model is fitted on the latest answers, up to this many.
REMEMBERED = 40_000
STEPS = 40


class Shared:
    """Logistic regression on the benign rows, the attacker's rows and the answers to its edits.

    `expected` are the weights before any of that: a first guess, or what earlier rows taught.
    """

    def __init__(self, benign: Matrix, own: Matrix, expected: Floats) -> None:
        self.rows, self.benign = sparse.csr_array(sparse.vstack([benign, own])), benign.shape[0]
        count, width = self.rows.shape
        self.weights, self.bias = expected, 0.0
        self.doubt = np.full(width, WEIGHT)
        self._found = self._expected = np.r_[expected, np.zeros(1 + count)]
        self._answers: list[tuple[Ints, Matrix, Floats]] = []

    def margins(self) -> Floats:
        """Of the attacker's rows, unedited."""
        return self.rows[self.benign :] @ self.weights + self.bias

    def add(self, own: Ints, changes: Matrix, flagged: Floats) -> None:
        """Answers for the attacker's rows `own` with these changes: the chance that each is flagged."""
        self._answers.append((self.benign + own, changes, flagged))
        while sum(len(part[0]) for part in self._answers[1:]) >= REMEMBERED:
            del self._answers[0]

    def fit(self) -> None:
        from scipy.optimize import minimize

        count, width = self.rows.shape
        unedited = (np.arange(count), sparse.csr_array((count, width)), np.arange(count) >= self.benign)
        owners, parts, labels = zip(unedited, *self._answers, strict=True)
        row, flagged = np.concatenate(owners), np.concatenate(labels)
        changes = sparse.csr_array(sparse.vstack(parts))
        prior = np.r_[np.full(width + 1, WEIGHT), np.full(count, OFFSET)] ** -2.0
        back, changes_back = self.rows.T, changes.T

        def margins(found: Floats) -> Floats:
            return (self.rows @ found[:width] + found[width] + found[width + 1 :])[row] + changes @ found[
                :width
            ]

        def gathered(values: Floats, through: Matrix) -> Floats:
            own = np.bincount(row, values, count)
            return np.r_[back @ own + through @ values, own.sum(), own]

        def curvature(found: Floats) -> Floats:
            chance = expit(margins(found))
            return gathered(chance * (1 - chance), changes_back) + prior

        # In units of each coordinate's curvature, the optimiser needs far fewer steps.
        unit = curvature(self._found) ** -0.5

        def loss(scaled: Floats) -> tuple[float, Floats]:
            found = scaled * unit
            margin, off = margins(found), found - self._expected
            value = np.logaddexp(0, margin).sum() - flagged @ margin + prior @ off**2 / 2
            return value, unit * (gathered(expit(margin) - flagged, changes_back) + prior * off)

        fitted = minimize(loss, self._found / unit, jac=True, method="L-BFGS-B", options={"maxiter": STEPS})
        self._found = fitted.x * unit
        self.weights, self.bias = self._found[:width], float(self._found[width])
        # Only edits that were tried show a feature's effect apart from that of the features it comes with.
        chance = expit(margins(self._found))
        self.doubt = (abs(changes_back) @ (chance * (1 - chance)) + WEIGHT**-2) ** -0.5


class Local:
    """For each row, a Gaussian over its margin and over what each of its moves takes off it.

    A set of moves is a 0/1 vector. Verdicts are folded in by assumed-density filtering.
    """

    def __init__(self, margin: Floats, gain: Floats, doubt: Floats) -> None:
        self.mean = np.column_stack([margin, -gain]).astype(np.float32)
        variance = np.column_stack([np.full(len(margin), OFFSET), doubt]) ** 2
        self.covariance = np.zeros((*variance.shape, variance.shape[1]), np.float32)
        np.einsum("rkk->rk", self.covariance)[:] = variance

    def moves(self, rows: Ints) -> tuple[Floats, Floats]:
        """Each move's expected gain, and its standard deviation."""
        variance = np.einsum("rkk->rk", self.covariance)[rows, 1:]
        return np.negative(self.mean[rows, 1:]), np.sqrt(np.maximum(variance, 0))

    def log_passing(self, rows: Ints, sets: Bools, noise: float) -> Floats:
        """Rows by sets: the logarithm of the chance that the set passes."""
        _, mean, variance = self._predict(rows, sets, noise)
        return log_ndtr(-mean / np.sqrt(variance))

    def observe(self, rows: Ints, sets: Bools, passed: Bools, margin: Floats, noise: float) -> None:
        """Fold in one answer for each row: its margin, or where that is NaN its verdict."""
        shared, mean, variance = (part[:, 0] for part in self._predict(rows, sets[:, None], noise))
        sign = np.where(passed, -1, 1)
        z = sign * mean / np.sqrt(variance)
        ratio = np.exp(-(z**2) / 2 - np.log(2 * np.pi) / 2 - log_ndtr(z))
        exact = ~np.isnan(margin)
        shift = np.where(exact, (margin - mean) / variance, sign * ratio / np.sqrt(variance))
        shrink = np.where(exact, 1, np.clip(ratio * (ratio + z), 0, 1)) / variance
        self.mean[rows] += shared * shift[:, None]
        scaled = (shared * np.sqrt(shrink)[:, None]).astype(np.float32)
        self.covariance[rows] -= scaled[:, :, None] * scaled[:, None]

    def _predict(self, rows: Ints, sets: Bools, noise: float) -> tuple[Floats, Floats, Floats]:
        design = np.ones((*sets.shape[:2], sets.shape[2] + 1), np.float32)
        design[..., 1:] = sets
        shared = design @ self.covariance[rows]
        variance = np.maximum(np.einsum("rck,rck->rc", shared, design, dtype=float), 0) + noise**2
        return shared, np.einsum("rck,rk->rc", design, self.mean[rows], dtype=float), variance


def worth(cost: Floats, best: Floats, budget: float, ceiling: float) -> Floats:
    """What an evasion at `cost` would gain a row whose cheapest so far costs `best`.

    Getting within the budget counts for as much again. No row looks at edits dearer than `ceiling`.
    """
    reference = np.minimum(best, ceiling)
    saving = np.maximum(reference - cost, 0) / np.maximum(reference, 1e-300)
    return np.where(saving > 1e-3, saving, 0) + ((cost <= budget * (1 + 1e-9)) & (best > budget))
