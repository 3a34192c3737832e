"""Surrogates of a target's margin, in logits: Bayesian logistic regression over all rows.

Each row also has a Gaussian posterior, which is updated by assumed-density filtering.
"""

import numpy as np
from scipy import sparse
from scipy.special import expit, log_ndtr

from redan.core.arrays import Bools, Floats, Ints, Matrix

# Prior standard deviations: of a feature's weight, and of one row's own offset.
WEIGHT_STD, OFFSET_STD = 1.0, 1.5
# A fit uses this many of the latest answers. It starts from the last fit, so few iterations suffice.
MAX_ANSWERS = 40_000
ITERATIONS = 40
# An edit that saves less than this share of the cost is not worth a query.
MIN_SAVING = 1e-3


class GlobalSurrogate:
    """Logistic regression, with an offset for each row, on the benign rows, the attacker's, and its answers.

    A vector of parameters holds the features' weights, the bias, and then the offsets.
    """

    def __init__(self, benign: Matrix, attacked: Matrix, prior_weights: Floats) -> None:
        self._rows = sparse.csr_array(sparse.vstack([benign, attacked]))
        self._benign_count = benign.shape[0]
        self.weights, self.bias = prior_weights, 0.0
        self.weight_std = np.full(len(prior_weights), WEIGHT_STD)
        self._parameters = self._prior_mean = np.r_[prior_weights, np.zeros(1 + self._rows.shape[0])]
        self._answers: list[tuple[Ints, Matrix, Floats]] = []

    def margins(self) -> Floats:
        """Of the attacker's rows, unedited."""
        return self._rows[self._benign_count :] @ self.weights + self.bias

    def add(self, rows: Ints, changes: Matrix, flagged: Floats) -> None:
        """Record, for some of the attacker's rows with these changes, the chance that each is flagged."""
        self._answers.append((self._benign_count + rows, changes, flagged))
        while sum(len(answer[0]) for answer in self._answers[1:]) >= MAX_ANSWERS:
            del self._answers[0]

    def fit(self) -> None:
        """Find the most probable parameters by L-BFGS, and a diagonal Laplace estimate of `weight_std`."""
        from scipy.optimize import minimize

        count, width = self._rows.shape
        unedited = (
            np.arange(count),
            sparse.csr_array((count, width)),
            np.arange(count) >= self._benign_count,
        )
        owners, parts, labels = zip(unedited, *self._answers, strict=True)
        row, flagged = np.concatenate(owners), np.concatenate(labels)
        changes = sparse.csr_array(sparse.vstack(parts))
        precision = np.r_[np.full(width + 1, WEIGHT_STD), np.full(count, OFFSET_STD)] ** -2.0
        rows_t, changes_t = self._rows.T, changes.T

        def margins(parameters: Floats) -> Floats:
            weights, bias, offsets = parameters[:width], parameters[width], parameters[width + 1 :]
            return (self._rows @ weights + bias + offsets)[row] + changes @ weights

        def margins_transposed(by_answer: Floats) -> Floats:
            by_row = np.bincount(row, by_answer, count)
            return np.r_[rows_t @ by_row + changes_t @ by_answer, by_row.sum(), by_row]

        # In units of each parameter's curvature, the optimiser needs far fewer steps.
        chance = expit(margins(self._parameters))
        unit = (margins_transposed(chance * (1 - chance)) + precision) ** -0.5

        def loss(scaled: Floats) -> tuple[float, Floats]:
            margin = margins(scaled * unit)
            deviation = scaled * unit - self._prior_mean
            value = np.logaddexp(0, margin).sum() - flagged @ margin + precision @ deviation**2 / 2
            return value, unit * (margins_transposed(expit(margin) - flagged) + precision * deviation)

        fit = minimize(
            loss, self._parameters / unit, jac=True, method="L-BFGS-B", options={"maxiter": ITERATIONS}
        )
        self._parameters = fit.x * unit
        self.weights, self.bias = self._parameters[:width], float(self._parameters[width])
        # Only edits that were tried show a feature's effect apart from that of the features it comes with.
        chance = expit(margins(self._parameters))
        self.weight_std = (abs(changes_t) @ (chance * (1 - chance)) + WEIGHT_STD**-2) ** -0.5


class RowPosterior:
    """For each row, a Gaussian over its unedited margin and over what each of its moves adds to that.

    A set of moves is a 0/1 vector, whose margin is their sum plus Gaussian `noise`. It passes below 0.
    """

    def __init__(self, margin: Floats, gain: Floats, gain_std: Floats) -> None:
        self.mean = np.column_stack([margin, -gain]).astype(np.float32)
        variance = np.column_stack([np.full(len(margin), OFFSET_STD), gain_std]) ** 2
        self.covariance = np.zeros((*variance.shape, variance.shape[1]), np.float32)
        np.einsum("rkk->rk", self.covariance)[:] = variance

    def gains(self, rows: Ints) -> tuple[Floats, Floats]:
        """How far each move is expected to lower the margin, and the standard deviation of that."""
        variance = np.einsum("rkk->rk", self.covariance)[rows, 1:]
        return np.negative(self.mean[rows, 1:]), np.sqrt(np.maximum(variance, 0))

    def pass_chance(self, rows: Ints, sets: Bools, noise: float) -> Floats:
        """Rows by sets: the chance that the set passes."""
        _, mean, variance = self._predict(rows, sets, noise)
        return np.exp(log_ndtr(-mean / np.sqrt(variance)))

    def observe(self, rows: Ints, sets: Bools, passed: Bools, margin: Floats, noise: float) -> None:
        """One answer a row: a Kalman update by its margin or, if that is NaN, a probit one by its verdict."""
        cross_covariance, mean, variance = (part[:, 0] for part in self._predict(rows, sets[:, None], noise))
        sign = np.where(passed, -1, 1)
        z = sign * mean / np.sqrt(variance)
        inverse_mills = np.exp(-(z**2) / 2 - np.log(2 * np.pi) / 2 - log_ndtr(z))
        exact = ~np.isnan(margin)
        shift = np.where(exact, (margin - mean) / variance, sign * inverse_mills / np.sqrt(variance))
        shrink = np.where(exact, 1, np.clip(inverse_mills * (inverse_mills + z), 0, 1)) / variance
        self.mean[rows] += cross_covariance * shift[:, None]
        scaled = (cross_covariance * np.sqrt(shrink)[:, None]).astype(np.float32)
        self.covariance[rows] -= scaled[:, :, None] * scaled[:, None]

    def _predict(self, rows: Ints, sets: Bools, noise: float) -> tuple[Floats, Floats, Floats]:
        """Of each set's margin: its covariance with the row's parameters, its mean and its variance."""
        design = np.ones((*sets.shape[:2], sets.shape[2] + 1), np.float32)
        design[..., 1:] = sets
        cross_covariance = design @ self.covariance[rows]
        variance = np.maximum(np.einsum("rck,rck->rc", cross_covariance, design, dtype=float), 0) + noise**2
        return cross_covariance, np.einsum("rck,rk->rc", design, self.mean[rows], dtype=float), variance


def improvement(cost: Floats, best: Floats, budget: float, max_cost: float) -> Floats:
    """The share of a row's `best` cost that an evasion at `cost` saves, plus 1 for first meeting `budget`."""
    reference = np.minimum(best, max_cost)
    saving = np.maximum(reference - cost, 0) / np.maximum(reference, 1e-300)
    return np.where(saving > MIN_SAVING, saving, 0) + ((cost <= budget * (1 + 1e-9)) & (best > budget))
