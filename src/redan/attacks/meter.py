"""The threat model of limited access: the attacker's knowledge (`Grant`), and a query oracle (`Meter`)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.core.deadline import NEVER, Deadline
from redan.core.errors import InputError
from redan.core.progress import Progress, no_progress
from redan.rules.edits import Proposals, apply
from redan.rules.threat import Threat

# Where in its range a derived column is put, if the rules know only that range: midway, low and high.
RANGE_POINTS = (0.5, 0.0, 1.0)


@dataclass(frozen=True)
class Attack:
    """An attack that --attack can name."""

    name: str
    access: Literal["full", "scores", "labels", "transfer"]
    # From a Meter and a Grant to Claims; with full access, from a Problem and a Table to a Search.
    run: Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Grant:
    """What the attacker knows and may spend, beside the rows that it attacks."""

    threat: Threat
    budget: float
    benign: Matrix
    # Further malicious rows, which only the published attacks read. None leaves them the rows under attack.
    malicious: Matrix | None = None
    seed: int = 0

    @property
    def only_flips(self) -> bool:
        """Whether every free column is a 0/1 feature."""
        return bool(self.threat.binary[self.threat.free].all())

    def need_benign(self, attack: str) -> None:
        if not self.benign.shape[0]:
            raise InputError(
                f"The attack {attack} learns from benign rows, and the data has none. "
                "Add some, or use --access labels without --attack."
            )

    def need_flips(self, attack: str) -> None:
        if not self.only_flips:
            raise InputError(
                f"The attack {attack} flips 0/1 features, and {self.threat.source} frees numeric columns. "
                "Use --access labels or --access transfer without --attack."
            )


@dataclass(frozen=True)
class Answers:
    """One entry for each candidate. One that breaks the rules was not sent, and did not pass."""

    valid: Bools
    cost: Floats
    passed: Bools
    # NaN where the attacker sees labels only.
    score: Floats


@dataclass(frozen=True)
class Claims:
    """Edits that the attacker holds to be evasions. Only the referee can accept one."""

    proposals: Proposals
    # The queries that the row had taken when the claim was made.
    spent: Ints

    @classmethod
    def joined(cls, *parts: "Claims") -> Self:
        spent = np.concatenate([np.empty(0, np.int64), *(part.spent for part in parts)])
        return cls(Proposals.joined(Proposals.none(), *(part.proposals for part in parts)), spent)


class TooFewLabelsError(InputError):
    """The rows that a substitute would learn from are all of one class."""


class OverLimitError(RuntimeError):
    """An attack asked for more than it was allowed, which is a bug in that attack."""


class Meter:
    """The only way to the target. Every row that it sends is charged to one of the attacker's rows, `X`."""

    def __init__(
        self,
        target: Callable[[Matrix], Floats],
        threshold: float,
        threat: Threat,
        X: Matrix,
        limit: int,
        scores: bool = False,
        progress: Progress = no_progress,
        deadline: Deadline = NEVER,
    ) -> None:
        self._target = target
        self._threshold = threshold
        self._threat = threat
        self._progress = progress
        self._deadline = deadline
        self.X = X
        self.limit = limit
        self.spent = np.zeros(X.shape[0], np.int64)
        # None where the attacker sees labels only.
        self.threshold = threshold if scores else None
        # An edit passes only if it does at each of these, and each takes a query.
        self._points = RANGE_POINTS[: max(1, limit) if threat.ranged else 1]

    @property
    def open(self) -> Bools:
        """The rows that can afford another candidate, while there is time."""
        return (self.spent + len(self._points) <= self.limit) & (not self._deadline.passed)

    def ask(self, candidates: Proposals) -> Answers:
        """Send each candidate that keeps to the rules, in order."""
        midway = apply(self._threat, self.X, candidates)
        score = np.full(len(midway.valid), np.nan)
        passed = midway.valid.copy()
        for point in self._points:
            applied = (
                midway if point == 0.5 else apply(self._threat, self.X, candidates, partial(float, point))
            )
            passed &= applied.valid
            sent = np.flatnonzero(passed)
            answer = self._send(applied.X[sent], candidates.row[sent])
            score[sent] = np.fmax(score[sent], answer)
            passed[sent] = answer <= self._threshold
        if self.threshold is None:
            score[:] = np.nan
        return Answers(midway.valid, midway.cost, passed, score)

    def spare(self, kept: int = 0) -> int:
        """The queries left over all rows, if each keeps `kept` back."""
        return int(np.maximum(self.limit - kept - self.spent, 0).sum())

    def flagged(self, rows: Matrix) -> Bools:
        """The verdicts on rows of the attacker's choice, charged evenly to the rows that it attacks."""
        payers = np.empty(0, np.int64)
        spent = self.spent.copy()
        while len(spent) and len(payers) < rows.shape[0]:
            least_spent = np.flatnonzero(spent == spent.min())[: rows.shape[0] - len(payers)]
            payers = np.concatenate([payers, least_spent])
            spent[least_spent] += 1
        return ~(self._send(rows, payers) <= self._threshold)

    def claim(self, proposals: Proposals) -> Claims:
        return Claims(proposals, self.spent[proposals.row])

    def _send(self, rows: Matrix, payers: Ints) -> Floats:
        spent = self.spent + np.bincount(payers, minlength=len(self.spent))
        if len(payers) != rows.shape[0] or (spent > self.limit).any():
            raise OverLimitError(f"An attack asked for more than {self.limit} queries a row.")
        self.spent = spent
        self._progress("Querying", int(spent.sum()), self.limit * len(spent))
        return np.asarray(self._target(rows), np.float64) if len(payers) else np.empty(0)


def sample_rows(X: Matrix, count: int, rng: np.random.Generator) -> Matrix:
    """At most `count` random rows, in their order."""
    return X[np.sort(rng.permutation(X.shape[0])[:count])]
