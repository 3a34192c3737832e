"""The referee's part against a target that may answer at random: one lucky verdict is no evasion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, blocks, to_csr
from redan.core.stats import Z95, wilson

# A row is drawn this often, and then twice as often until it is clearly to one side of a half.
FIRST_DRAWS, MOST_DRAWS = 32, 512
# "Clearly", in standard errors. It is generous because the test is made several times.
CLEAR = 3.0
# Scores that are this close, relatively, differ by the rounding of another batch.
ROUNDING = 1e-4
# A search at full access has this share of its questions put twice.
SPOT_CHECK = 1 / 64


class UnsteadyError(Exception):
    """The model gave one row two different scores, so nothing can be proven from its answers."""


def slack_of(scores: Floats) -> float:
    """How far rounding may move a score near 0, for a model that gives the unedited rows these `scores`.

    A margin near 0 is what is left of larger terms and keeps their rounding, and attacks end up there.
    """
    known = scores[np.isfinite(scores)]
    margins = ((known < 0) | (known > 1)).any()
    return ROUNDING / 10 * max(0.1, float(np.median(np.abs(known))) if margins else 0)


def differ(first: Floats, second: Floats, slack: float) -> Bools:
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
    parts = map(slice, rows.indptr[:-1].tolist(), rows.indptr[1:].tolist())
    columns = rows.indices.astype(np.int64)
    return [hash(columns[own].tobytes() + rows.data[own].tobytes()) for own in parts]


class Witness:
    """Notices when one row gets two different scores. It asks nothing itself."""

    def __init__(self, random: bool, slack: float) -> None:
        self.random, self.slack = random, slack
        self._first: dict[int, float] = {}

    def hear(self, X: Matrix, scores: Floats, remember: Bools | bool = True) -> None:
        if self.random:
            return
        keys, first = row_keys(X), scores.copy()
        for at, kept in enumerate(np.broadcast_to(remember, len(scores)).tolist()):
            first[at] = (self._first.setdefault if kept else self._first.get)(keys[at], scores[at])
        self.random = bool(differ(first, scores, self.slack).any())


@dataclass(frozen=True)
class Chances:
    """For each row, its chance of passing, and the draws behind it: 0 where it is known exactly."""

    chance: Floats
    draws: Ints

    @classmethod
    def exactly(cls, chance: Floats) -> Self:
        return cls(chance, np.zeros(len(chance), np.int64))

    def intervals(self) -> Floats:
        """The 95% interval of each."""
        pairs = zip(self.chance.tolist(), self.draws.tolist(), strict=True)
        return np.array([wilson(round(p * n), n) if n else (p, p) for p, n in pairs]).reshape(-1, 2)

    def mean_interval(self) -> list[float]:
        """The 95% interval of the mean chance over these rows."""
        mean, draws = float(self.chance.mean()), np.maximum(self.draws, 1)
        # Two passes and two failures are added, so that a row that always passed keeps some doubt.
        smooth = (self.chance * draws + 2) / (draws + 4)
        half = Z95 * float(np.sqrt((smooth * (1 - smooth) / draws)[self.draws > 0].sum())) / len(draws)
        return [max(0.0, mean - half), min(1.0, mean + half)]


def sampled(score: Callable[[Matrix], Floats], threshold: float, X: Matrix) -> Chances:
    """Repeat each row until it is clear whether it passes at least half the time."""
    passes, draws = np.zeros((2, X.shape[0]), np.int64)
    rows, done = np.arange(X.shape[0]), 0
    while len(rows) and done < MOST_DRAWS:
        more = max(done, FIRST_DRAWS)
        # One draw of a row in each call, since a target may draw once for a whole batch.
        for block in blocks(len(rows), X.shape[1]):
            batch = X[rows[block]]
            passes[rows[block]] += sum(score(batch) <= threshold for _ in range(more))
        done += more
        draws[rows] = done
        rows = rows[np.abs(2 * passes[rows] - done) < CLEAR * np.sqrt(done)]
    return Chances(passes / np.maximum(draws, 1), draws)
