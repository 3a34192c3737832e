"""Ensembles for moving-target defense: several detectors, and a policy for which of them answer a query."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix
from redan.models.forms.base import Form, Lowered, filled
from redan.models.forms.blend import Blend
from redan.models.forms.dense import Dense
from redan.models.forms.forest import Forest
from redan.models.forms.linear import Linear
from redan.models.forms.link import Link, Step

MOST_TICKETS = 1_000_000


@dataclass(frozen=True)
class Pool:
    """Member i flags a row when its margin is above `cuts[i]`, and has the weight `tickets[i]`.

    vote: all members answer, and `quorum` tickets flag the row.
    draw: one ticket is drawn for each query, and its holder answers.
    turns: one member answers `period` queries for each of its tickets, and then the next takes over.

    The margin is the score, with its threshold at 0.5. Where the pool moves, it is the chance that the row
    is flagged. Tickets are whole numbers, so that a tie is a tie whatever the order of adding.
    """

    members: tuple[Form, ...]
    cuts: Floats
    tickets: Ints
    policy: Literal["vote", "draw", "turns"]
    quorum: int = 1
    period: int = 1

    def __post_init__(self) -> None:
        if not self.members or not self.cuts.shape == self.tickets.shape == (len(self.members),):
            raise ValueError("a pool needs one cut and one number of tickets for each member")
        if any(not isinstance(m, Linear | Dense | Forest) or m.width != self.width for m in self.members):
            raise ValueError("a pool's members must be linear models, networks or trees of the same columns")
        counted = 1 <= self.tickets.min() <= self.tickets.max() <= MOST_TICKETS
        if not (counted and 1 <= self.quorum <= self.total <= MOST_TICKETS and self.period >= 1):
            raise ValueError("a pool's tickets, quorum or period are out of range")
        if not np.isfinite(self.cuts).all():
            raise ValueError("a pool has a cut that is not finite")

    @property
    def width(self) -> int:
        return self.members[0].width

    @property
    def total(self) -> int:
        return int(self.tickets.sum())

    @property
    def moves(self) -> bool:
        """Whether one row can get different answers."""
        return self.policy != "vote" and len(self.members) > 1

    @cached_property
    def tally(self) -> Blend:
        """The number of tickets whose holders flag a row."""
        pairs = zip(self.members, self.cuts.tolist(), strict=True)
        verdicts = tuple(Lowered(member, Link((Step("above", shift=cut),))) for member, cut in pairs)
        return Blend(verdicts, self.tickets.astype(np.float64))

    def level(self, tally: Floats) -> Floats:
        """The score of a row that this many tickets flag."""
        if self.policy == "vote":
            return np.interp(tally, [0, self.quorum - 0.5, self.total], [0, 0.5, 1])
        return tally / self.total

    def margins(self, X: Matrix) -> Floats:
        """Members by rows."""
        return np.array([member.margin(X) for member in self.members])

    def margin(self, X: Matrix) -> Floats:
        return self.level(self.tally.margin(X))

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        """As in `Blend`, the error at these rows only. No ticket moves the score by more than 1."""
        return self.tally.slack(X)

    def remap(self, source: Ints, width: int) -> Self:
        return replace(self, members=tuple(member.remap(source, width) for member in self.members))


class Session:
    """A live instance of a pool that moves. It answers rows in order: 1 for flagged, otherwise 0."""

    def __init__(self, pool: Pool, fill: Floats | None, seed: int | None) -> None:
        self.pool = pool
        self.fill = fill
        self.rng = np.random.default_rng(seed)
        # It opens at the start of a random turn, so that over seeds each member answers its share.
        self.clock = int(self.rng.integers(pool.total)) * pool.period

    def __call__(self, X: Matrix) -> Floats:
        pool = self.pool
        count = X.shape[0]
        X = filled(X, self.fill)
        if pool.policy == "draw":
            ticket = np.floor(self.rng.random(count) * pool.total)
        else:
            ticket = (self.clock + np.arange(count)) // pool.period % pool.total
        self.clock += count
        holder = np.searchsorted(np.cumsum(pool.tickets), ticket, "right")
        answers = np.empty(count)
        for member in np.unique(holder):
            rows = np.flatnonzero(holder == member)
            answers[rows] = pool.tally.members[member].score(X[rows])
        return answers
