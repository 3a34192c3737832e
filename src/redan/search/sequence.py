"""Two searches in turn: the second takes the rows that the first leaves open, or with bounds far apart."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from redan.core.arrays import Ints, Matrix
from redan.rules.edits import apply
from redan.search.problem import Findings, Problem, Search

# Bounds within this factor of each other are close enough.
_CLOSE_ENOUGH = 1.05


class SearchSequence:
    """Keeps the higher bound and all the proposals. The second search is built only if some row needs it.

    With `only_failures`, it gets just the rows for which the first proves nothing or breaks a rule.
    """

    def __init__(
        self,
        problem: Problem,
        first: Search,
        second: Callable[[Problem], Search],
        only_failures: bool = False,
    ) -> None:
        self.problem = problem
        self.first = first
        self.name, self.batch, self.elastic = first.name, first.batch, first.elastic
        self._build_second = second
        self._only_failures = only_failures

    @cached_property
    def second(self) -> Search:
        return self._build_second(self.problem)

    def __call__(self, X: Matrix) -> Findings:
        findings = self.first(X)
        rows = self._left_over(X, findings)
        return findings.improved(rows, self.second(X[rows])) if len(rows) else findings

    def _left_over(self, X: Matrix, findings: Findings) -> Ints:
        """The rows for the second search. The form judges evasions, since a library's rounding may vary."""
        problem, lower, rows = self.problem, findings.lower, findings.proposals.row
        assert problem.lowered is not None
        applied = apply(problem.threat, X, findings.proposals)
        wanted = lower == 0 if self._only_failures else lower <= problem.budget
        wanted[rows[~applied.valid]] = True
        near = applied.cost <= np.minimum(_CLOSE_ENOUGH * lower[rows], problem.budget)
        tried = np.flatnonzero(near & applied.valid & wanted[rows])
        if len(tried):
            passes = problem.lowered.score_range(applied.X[tried])[0] <= problem.threshold
            wanted[rows[tried[passes]]] = False
        return np.flatnonzero(wanted)
