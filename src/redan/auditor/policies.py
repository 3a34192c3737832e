"""The referee's policies for targets that are reached only by queries, and may be random or stateful."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from redan.auditor.randomness import NondeterminismCheck, PassRates, row_keys
from redan.auditor.referee import cheapest_per_row
from redan.core.arrays import Bools, Floats, Matrix
from redan.rules.edits import Applied, Proposals, apply
from redan.search.problem import Problem

# How often the referee repeats a row's query while all answers agree.
REPEATS = 2


@dataclass(frozen=True)
class RepeatedQueries:
    """The policy for a target that has seemed steady: each row's cheapest claim must pass `REPEATS` times.

    A row with no claim is repeated unedited, so that `check` can notice a random target there too.
    The answer means nothing once it has.
    """

    problem: Problem
    ask: Callable[[Matrix], Floats]
    check: NondeterminismCheck

    def passes(self, X: Matrix, proposals: Proposals, applied: Applied) -> Bools:
        finals = proposals.take(cheapest_per_row(applied, np.flatnonzero(applied.valid)))
        unclaimed = np.setdiff1d(np.arange(X.shape[0]), finals.row)
        passed = np.ones(len(finals.row), bool)
        for repeat in range(REPEATS):
            if self.check.random:
                break
            # Where an edit leaves some columns to chance, the repeats are spent on other values of them.
            edited = apply(self.problem.threat, X, finals, np.random.default_rng(repeat).random)
            passed &= edited.valid & (self.ask(edited.X) <= self.problem.threshold)
            self.ask(X[unclaimed])
        return np.isin(proposals.row, finals.row[passed])


@dataclass
class RandomTarget:
    """The policy for a target that answers at random: a claim must pass at the rate `needed`, or more."""

    measure: Callable[[Matrix], PassRates]
    needed: float
    # The pass rates of the proposals last asked about.
    rates: PassRates = field(init=False)

    def passes(self, X: Matrix, proposals: Proposals, applied: Applied) -> Bools:
        self.rates = self.measure(applied.X)
        return self.rates.chance >= self.needed


@dataclass(frozen=True)
class StatefulTarget:
    """The policy for a target that each query changes: a claim stands if it passed when the attacker sent it.

    Nothing is sent twice. A row's cheapest claim that was never sent is sent now.
    """

    ask: Callable[[Matrix], Floats]
    threshold: float
    _passed: dict[int, bool] = field(default_factory=dict)

    def record(self, X: Matrix, passed: Bools) -> None:
        """Remember the verdicts that the attacker received."""
        for key, verdict in zip(row_keys(X), passed.tolist(), strict=True):
            self._passed[key] = verdict or self._passed.get(key, False)

    def passes(self, X: Matrix, proposals: Proposals, applied: Applied) -> Bools:
        keys = row_keys(applied.X)
        sent = np.array([key in self._passed for key in keys], bool)
        passed = np.array([self._passed.get(key, False) for key in keys], bool)
        unsent = cheapest_per_row(applied, np.flatnonzero(applied.valid & ~sent))
        passed[unsent] = self.ask(applied.X[unsent]) <= self.threshold
        return passed
