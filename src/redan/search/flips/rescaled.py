"""Restating `l2` costs and an unlimited budget as the sums and budgets that the searches of flips take."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from redan.core.arrays import Matrix
from redan.core.limits import UNLIMITED
from redan.rules.threat import COST_MARGIN
from redan.search.problem import Findings, Problem, Search


class RescaledSearch:
    """Under `l2`, flips' squared prices add up. An unlimited budget buys no more than every flip at once."""

    def __init__(self, problem: Problem, build: Callable[[Problem], Search]) -> None:
        threat = problem.threat.with_additive_prices()
        self._exponent = problem.threat.exponent
        # No edit costs this much, with room for rounding.
        self._unreachable = 1.001 * float(threat.price[threat.free].sum()) + 1e-9
        self._unlimited = problem.budget >= UNLIMITED
        budget = self._unreachable if self._unlimited else (problem.budget * COST_MARGIN) ** self._exponent
        self._search = build(replace(problem, threat=threat, budget=budget))
        self.name, self.batch, self.elastic = self._search.name, self._search.batch, self._search.elastic

    def __call__(self, X: Matrix) -> Findings:
        findings = self._search(X)
        lower = findings.lower ** (1 / self._exponent)
        if self._unlimited:
            lower = np.where(findings.lower >= self._unreachable, 2 * UNLIMITED, lower)
        return replace(findings, lower=lower)


def needs_rescaling(problem: Problem) -> bool:
    """Whether the searches of flips cannot take the problem as it is."""
    return problem.threat.combine == "l2" or problem.budget >= UNLIMITED
