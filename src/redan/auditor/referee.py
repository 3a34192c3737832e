"""Attacks propose; this decides. Nothing else sets `upper`."""

from dataclasses import dataclass

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.core.errors import ProofError
from redan.models.parity import compare
from redan.rules.edits import Applied, Proposals, apply
from redan.rules.ranges import worst_scores
from redan.rules.threat import settle
from redan.search.problem import Findings, Problem


@dataclass(frozen=True)
class Verdicts:
    lower: Floats
    # Infinite where no evasion was confirmed.
    upper: Floats
    # The cheapest confirmed evasion of each row that has one, derived columns included.
    edits: Proposals

    def within(self, budget: float) -> Proposals:
        """The evasions that the budget buys."""
        return self.edits.take(np.flatnonzero(self.upper[self.edits.row] <= budget))


def judge(problem: Problem, X: Matrix, findings: Findings) -> Verdicts:
    """Apply each proposal to its original row, check the rules, price it, and ask the model itself.

    Raises NotLowerable if the model's answers show that its lowered form is not faithful after all.
    """
    applied = apply(problem.threat, X, findings.proposals)
    valid = np.flatnonzero(applied.valid)
    edited = applied.X if applied.valid.all() else applied.X[valid]
    scores = problem.score(edited)
    if problem.lowered is not None:
        compare(problem.lowered, edited, scores, "edited")
    passed = valid[scores <= problem.threshold]
    if problem.threat.ranged:
        passed = passed[_without_luck(problem, X, findings.proposals.take(passed))]

    best = cheapest(applied, passed)
    upper = np.full(X.shape[0], np.inf)
    upper[applied.changes.row[best]] = applied.cost[best]

    lower = settle(findings.lower)
    # A sum of prices that lies on the edge between two roundings may land on either.
    if (wrong := np.flatnonzero(~(lower <= upper * (1 + 1.5e-9)))).size:
        raise ProofError(
            f"An evasion of cost {upper[wrong[0]]:g} was confirmed for a row proven to need "
            f"{lower[wrong[0]]:g}. This is a bug in Redan, unless the model answers one row in different "
            "ways. No result was written."
        )
    return Verdicts(np.minimum(lower, upper), upper, applied.changes.take(best))


def cheapest(applied: Applied, among: Ints) -> Ints:
    """Of these candidates, the cheapest of each row, in the rows' order. Fewer changes break a tie."""
    row = applied.changes.row[among]
    order = np.lexsort((np.diff(applied.changes.start)[among], applied.cost[among], row))
    return among[order[np.unique(row[order], return_index=True)[1]]]


def _without_luck(problem: Problem, X: Matrix, proposals: Proposals) -> Bools:
    """Which edits pass wherever their ranged columns fall: by the model's scores, and by its form's bound."""
    from redan.search.boxes import packing, search

    passes = worst_scores(problem.threat, X, proposals, problem.score)[1] <= problem.threshold
    if packing.supported(problem.lowered):
        passes &= search.BoxSearch(problem).confirms(X, proposals)
    return passes
