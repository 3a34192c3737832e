"""Two searches in turn: the second takes the rows that the first leaves open, or with bounds far apart."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from redan.core.arrays import Bools, Matrix
from redan.rules.edits import Proposals, apply
from redan.search.problem import Findings, Problem, Search

# Bounds within this factor of each other are close enough.
_CLOSE_ENOUGH = 1.05


class SearchSequence:
    """Keeps the higher bound and all the proposals. The second search is built only if some row needs it.

    With `only_unbounded`, it gets just the rows of which the first proves nothing.
    """

    def __init__(
        self,
        problem: Problem,
        first: Search,
        second: Callable[[Problem], Search],
        only_unbounded: bool = False,
    ) -> None:
        self.problem = problem
        self.first = first
        self.name, self.batch, self.elastic = first.name, first.batch, first.elastic
        self._build_second = second
        self._only_unbounded = only_unbounded

    @cached_property
    def second(self) -> Search:
        return self._build_second(self.problem)

    def __call__(self, X: Matrix) -> Findings:
        findings = self.first(X)
        rows = np.flatnonzero(
            findings.lower == 0 if self._only_unbounded else findings.lower <= self.problem.budget
        )
        if len(rows):
            rows = rows[~self._closed(X, findings)[rows]]
        if not len(rows):
            return findings
        more = self.second(X[rows])
        lower = findings.lower.copy()
        lower[rows] = np.maximum(lower[rows], more.lower)
        return Findings(lower, Proposals.joined(findings.proposals, more.proposals_for(rows)))

    def _closed(self, X: Matrix, findings: Findings) -> Bools:
        """Which rows have an evasion near their bound. The form judges, as a library's rounding varies."""
        problem = self.problem
        assert problem.lowered is not None
        applied = apply(problem.threat, X, findings.proposals)
        rows = findings.proposals.row
        near = applied.valid & (
            applied.cost <= np.minimum(_CLOSE_ENOUGH * findings.lower[rows], problem.budget)
        )
        near = np.flatnonzero(near)
        passes = problem.lowered.score_range(applied.X[near])[0] <= problem.threshold
        return np.isin(np.arange(X.shape[0]), rows[near[passes]])
