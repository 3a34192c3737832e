"""Noticing that a model answers at random, and measuring how often it passes a row.

Against such a model, one lucky verdict is no evasion.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, blocks, to_csr
from redan.core.stats import Z95, wilson

# A row is sent this often, and then twice as often until its pass rate is clearly to one side of a half.
FIRST_DRAWS = 32
MOST_DRAWS = 512
# "Clearly", in standard errors. It is generous because the test is made several times.
CLEAR = 3.0
# Scores that are this close, relatively, may differ only because they were computed in different batches.
ROUNDING = 1e-4
# A search by scores alone has this share of its queries sent twice.
SPOT_CHECK = 1 / 64


class UnsteadyError(Exception):
    """The model gave one row two different scores, so nothing can be proven from its answers."""


def rounding_slack(scores: Floats) -> float:
    """How far rounding may move a score near 0, for a model that gives the unedited rows these `scores`.

    A margin near 0 is what is left of larger terms and keeps their rounding, and attacks end up there.
    """
    known = scores[np.isfinite(scores)]
    are_margins = ((known < 0) | (known > 1)).any()
    typical = float(np.median(np.abs(known))) if are_margins else 0.0
    return ROUNDING / 10 * max(0.1, typical)


def differ(first: Floats | float, second: Floats | float, slack: float) -> Bools:
    """Where two scores are further apart than rounding explains."""
    return ~np.isclose(first, second, rtol=ROUNDING, atol=slack, equal_nan=True)


def spot_checked(score: Callable[[Matrix], Floats], slack: float) -> Callable[[Matrix], Floats]:
    """`score`, which asks again about a spread of each batch and its lowest rows. Raises UnsteadyError."""

    def checked(X: Matrix) -> Floats:
        scores = score(X)
        count = min(len(scores), 2 + int(SPOT_CHECK / 2 * len(scores)))
        again = np.union1d(np.argsort(scores)[:count], np.linspace(0, len(scores) - 1, count).astype(int))
        if count and differ(scores[again], score(X[again]), slack).any():
            raise UnsteadyError
        return scores

    return checked


def row_keys(X: Matrix) -> list[int]:
    """A hash of each row, the same whether it is dense or sparse."""
    rows = to_csr(X)
    spans = map(slice, rows.indptr[:-1].tolist(), rows.indptr[1:].tolist())
    columns = rows.indices.astype(np.int64)
    return [hash(columns[span].tobytes() + rows.data[span].tobytes()) for span in spans]


class NondeterminismCheck:
    """Sets `random` once it has observed two different scores for one row. It sends no query itself."""

    def __init__(self, random: bool, slack: float) -> None:
        self.random = random
        self.slack = slack
        self._first_scores: dict[int, float] = {}

    def observe(self, X: Matrix, scores: Floats, remember: Bools | bool = True) -> None:
        """Compare these scores with the rows' earlier ones, and keep those marked in `remember`."""
        if self.random:
            return
        first = scores.copy()
        kept = np.broadcast_to(remember, len(scores)).tolist()
        for index, key in enumerate(row_keys(X)):
            first[index] = self._first_scores.get(key, scores[index])
            if kept[index]:
                self._first_scores[key] = first[index]
        self.random = bool(differ(first, scores, self.slack).any())


@dataclass(frozen=True)
class PassRates:
    """For each row, its chance of passing, and the draws behind it: 0 where it is known exactly."""

    chance: Floats
    draws: Ints

    @classmethod
    def exactly(cls, chance: Floats) -> Self:
        return cls(chance, np.zeros(len(chance), np.int64))

    def take(self, rows: Ints) -> "PassRates":
        return PassRates(self.chance[rows], self.draws[rows])

    def with_first_verdicts(self, passed: Bools) -> "PassRates":
        """These rates; or if no row's draws varied, the verdicts `passed` of the table's own call.

        Such a model is not random. It rounds a row differently in another batch, and repeating that one batch
        is no evidence against the first.
        """
        if not np.isin(self.chance, (0, 1)).all():
            return self
        return PassRates(passed.astype(np.float64), np.where(self.chance == passed, self.draws, 1))

    def intervals(self) -> Floats:
        """The 95% Wilson interval of each."""
        pairs = zip(self.chance.tolist(), self.draws.tolist(), strict=True)
        return np.array([wilson(round(p * n), n) if n else (p, p) for p, n in pairs]).reshape(-1, 2)

    def mean_interval(self) -> list[float]:
        """The 95% interval of the mean chance over these rows, by the normal approximation."""
        mean = float(self.chance.mean())
        draws = np.maximum(self.draws, 1)
        # Agresti-Coull: two passes and two failures are added, so a row that always passed keeps some doubt.
        smoothed = (self.chance * draws + 2) / (draws + 4)
        variance = (smoothed * (1 - smoothed) / draws)[self.draws > 0].sum()
        half_width = Z95 * float(np.sqrt(variance)) / len(draws)
        return [max(0.0, mean - half_width), min(1.0, mean + half_width)]


def measure_pass_rates(score: Callable[[Matrix], Floats], threshold: float, X: Matrix) -> PassRates:
    """A sequential test: repeat each row until it is clear whether it passes at least half the time."""
    passes, draws = np.zeros((2, X.shape[0]), np.int64)
    undecided = np.arange(X.shape[0])
    done = 0
    while len(undecided) and done < MOST_DRAWS:
        more = max(done, FIRST_DRAWS)
        # One draw of a row in each call, since a target may draw once for a whole batch.
        for block in blocks(len(undecided), X.shape[1]):
            batch = X[undecided[block]]
            passes[undecided[block]] += sum(score(batch) <= threshold for _ in range(more))
        done += more
        draws[undecided] = done
        undecided = undecided[np.abs(2 * passes[undecided] - done) < CLEAR * np.sqrt(done)]
    return PassRates(passes / np.maximum(draws, 1), draws)
