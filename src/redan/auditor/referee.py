"""The referee: attacks and searches propose edits, and only this module turns one into an evasion.

It applies the edits to the original row, checks them against the rules, prices them, and asks the user's own
model. How the model is asked depends on its nature, and is the job of a `Policy`. `SteadyModel` and
`EveryReading` are here. The policies for random and stateful targets are in `redan.auditor.policies`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.core.errors import ProofError
from redan.models.parity import compare, unscorable
from redan.rules.edits import Applied, Proposals, apply
from redan.rules.formulas import contradicted
from redan.rules.ranges import worst_scores
from redan.rules.threat import Threat, settle
from redan.search.problem import Findings, Problem

# Costs are rounded to ten digits. A sum of prices on the edge between two roundings may land on either.
COST_ROUNDING = 1.5e-9


@dataclass(frozen=True)
class Bounds:
    """The bounds on each row's cheapest evasion."""

    lower: Floats
    # Infinite where no evasion was confirmed.
    upper: Floats
    # The cheapest confirmed evasion of each row that has one, derived columns included.
    edits: Proposals

    def within(self, budget: float) -> Proposals:
        """The evasions that the budget buys."""
        return self.edits.take(np.flatnonzero(self.upper[self.edits.row] <= budget))

    def undecided(self, budget: float) -> Ints:
        """The rows that are neither evaded nor proven."""
        return np.flatnonzero((self.lower <= budget) & (self.upper > budget))

    def improved(self, rows: Ints, more: "Bounds") -> "Bounds":
        """The tighter of these bounds and of `more`, which are those of the ascending `rows`."""
        lower, upper = self.lower.copy(), self.upper.copy()
        lower[rows], upper[rows] = np.maximum(lower[rows], more.lower), np.minimum(upper[rows], more.upper)
        _require_consistent(lower, upper)
        cheaper = more.edits.take(np.flatnonzero((more.upper < self.upper[rows])[more.edits.row]))
        both = Proposals.joined(replace(cheaper, row=rows[cheaper.row]), self.edits)
        return Bounds(np.minimum(lower, upper), upper, both.take(np.unique(both.row, return_index=True)[1]))


@dataclass(frozen=True)
class Ruling:
    """The referee's decision on a set of proposals."""

    # One entry for each proposal: the edited row, and whether it is valid and passes.
    applied: Applied
    confirmed: Bools
    # The cheapest confirmed proposal of each row that has one.
    best: Ints
    # One entry for each row: the cost of that proposal, or infinity.
    upper: Floats

    @property
    def edits(self) -> Proposals:
        """The changes that the `best` proposals make."""
        return self.applied.changes.take(self.best)


class Policy(Protocol):
    """How the referee asks a model whether edited rows pass."""

    def passes(self, X: Matrix, proposals: Proposals, applied: Applied) -> Bools:
        """For each proposal, whether its edited row in `applied` passes. Invalid ones need not be asked."""


@dataclass(frozen=True)
class SteadyModel:
    """The policy for a model that always gives a row the same score: one query settles a proposal.

    Raises NotLowerable if the model's answers show that its converted form is not faithful after all.
    """

    problem: Problem

    def passes(self, X: Matrix, proposals: Proposals, applied: Applied) -> Bools:
        problem = self.problem
        valid = np.flatnonzero(applied.valid)
        edited = applied.X if applied.valid.all() else applied.X[valid]
        scores = problem.score(edited)
        if problem.lowered is not None:
            compare(problem.lowered, edited, scores, "edited")
        passed = valid[scores <= problem.threshold]
        if problem.threat.ranged:
            passed = passed[self._passes_across_ranges(X, proposals.take(passed))]
        return np.isin(np.arange(len(applied.valid)), passed)

    def _passes_across_ranges(self, X: Matrix, proposals: Proposals) -> Bools:
        """Which edits pass wherever their ranged columns fall, by the model's scores and its form's bound."""
        from redan.search.boxes import packing, search

        problem = self.problem
        passes = worst_scores(problem.threat, X, proposals, problem.score)[1] <= problem.threshold
        if packing.can_bound(problem.lowered):
            passes &= search.BoxSearch(problem).confirms(X, proposals)
        return passes


@dataclass(frozen=True)
class EveryReading:
    """The policy for a model that can be read in several ways: a proposal must pass under each."""

    policies: Sequence[Policy]

    def passes(self, X: Matrix, proposals: Proposals, applied: Applied) -> Bools:
        return np.all([policy.passes(X, proposals, applied) for policy in self.policies], axis=0)


def rule_on(threat: Threat, X: Matrix, proposals: Proposals, policy: Policy) -> Ruling:
    """Apply each proposal to its row of `X`, check the rules, price it, and ask the model by `policy`."""
    applied = apply(threat, X, proposals)
    confirmed = applied.valid & policy.passes(X, proposals, applied)
    best = cheapest_per_row(applied, np.flatnonzero(confirmed))
    upper = np.full(X.shape[0], np.inf)
    upper[applied.changes.row[best]] = applied.cost[best]
    return Ruling(applied, confirmed, best, upper)


def judge(problem: Problem, X: Matrix, findings: Findings, policy: Policy | None = None) -> Bounds:
    """Rule on a search's proposals for the rows `X`, and check its bounds against the confirmed evasions."""
    ruling = rule_on(problem.threat, X, findings.proposals, policy or SteadyModel(problem))
    lower, upper = settle(findings.lower), ruling.upper
    _require_consistent(lower, upper)
    # The rules do not describe a row whose own cells contradict a formula, so nothing is proven of it.
    lower = np.where(contradicted(problem.threat, X), 0.0, lower)
    if problem.lowered is not None:
        lower = np.where(unscorable(problem.lowered, X), 0.0, lower)
    return Bounds(np.minimum(lower, upper), upper, ruling.edits)


def _require_consistent(lower: Floats, upper: Floats) -> None:
    if (wrong := np.flatnonzero(~(lower <= upper * (1 + COST_ROUNDING)))).size:
        raise ProofError(
            f"An evasion of cost {upper[wrong[0]]:g} was confirmed for a row proven to need "
            f"{lower[wrong[0]]:g}. This is a bug in Redan, unless the model answers one row in different "
            "ways. No result was written."
        )


def cheapest_per_row(applied: Applied, among: Ints) -> Ints:
    """Of these proposals, the cheapest of each row, in the rows' order. Fewer changes break a tie."""
    row = applied.changes.row[among]
    order = np.lexsort((np.diff(applied.changes.start)[among], applied.cost[among], row))
    return among[order[np.unique(row[order], return_index=True)[1]]]


def as_proposals(threat: Threat, edits: Proposals) -> Proposals:
    """Confirmed edits without their derived columns, so that they can be proposed again."""
    free = threat.free[edits.column]
    start = np.concatenate([[0], np.cumsum(free)])[edits.start]
    return Proposals(edits.row, start, edits.column[free], edits.value[free])
