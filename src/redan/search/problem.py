"""The interface of every search: its problem, and the bounds and proposals that it returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Protocol

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.models.forms import Lowered
from redan.rules.edits import Proposals, apply
from redan.rules.threat import COST_MARGIN, Threat, settle

# Beyond this many units in one price, rounding could hide that it is no whole number of them.
_MAX_UNITS = 10**6
# A library's score for one row varies with the batch by less than this share, as its sums change order.
_SCORE_NOISE = 1e-4


@dataclass(frozen=True)
class Problem:
    """Find, for each row, the cheapest edits that `threat` allows and that score at most `threshold`."""

    threat: Threat
    # The model's own scores, over the threat's columns.
    score: Callable[[Matrix], Floats]
    # The same model as arrays, if it has a form that passed the parity check.
    lowered: Lowered | None
    threshold: float
    # A row is proven once no evasion can cost this much or less.
    budget: float
    # Multiplies the work that a row may take. Work is counted in steps, never in time.
    effort: float = 1.0
    seed: int = 0

    def passes(self, X: Matrix, proposals: Proposals) -> Bools:
        """Whether the model itself passes each proposal for the rows `X`, valid or not."""
        if not len(proposals.row):
            return np.zeros(0, bool)
        return self.score(apply(self.threat, X, proposals).X) <= self.threshold


@dataclass(frozen=True)
class Findings:
    """What a search returns for a batch of rows. Only the referee can accept a proposal as an evasion."""

    # For each row, a finite cost below which no valid evasion exists.
    lower: Floats
    proposals: Proposals

    def proposals_for(self, rows: Ints) -> Proposals:
        """The proposals, renumbered for a larger batch of which these `rows` were searched."""
        return replace(self.proposals, row=rows[self.proposals.row])

    def improved(self, rows: Ints, more: "Findings") -> "Findings":
        """The higher bounds and all the proposals, of these findings and of `more`, which are of `rows`."""
        lower = self.lower.copy()
        lower[rows] = np.maximum(lower[rows], more.lower)
        return Findings(lower, Proposals.joined(self.proposals, more.proposals_for(rows)))


def reported_bounds(proven: Floats, budget: float) -> Floats:
    """`Findings.lower`, from costs up to which nothing passes. Those may be negative, or past the budget."""
    beyond_budget = max(float(settle(budget * COST_MARGIN).item()), 1e-300)
    return np.where(proven >= budget * COST_MARGIN, beyond_budget, settle(np.maximum(proven, 0)))


def common_unit(prices: Floats) -> float:
    """The greatest common divisor of the prices, or 0 if none is found. Every cost is a multiple of it."""
    distinct = np.unique(prices[prices > 0]).tolist()
    if not distinct or distinct[-1] >= _MAX_UNITS * distinct[0]:
        return 0.0
    parts = 1
    for ratio in (price / distinct[0] for price in distinct):
        fraction = Fraction(ratio).limit_denominator(_MAX_UNITS)
        parts = math.lcm(parts, fraction.denominator)
        if parts * ratio >= _MAX_UNITS or not math.isclose(fraction, ratio, rel_tol=1e-14):
            return 0.0
    return float(distinct[0] / parts)


class Search(Protocol):
    """Built once from a Problem, then called on batches of flagged rows, from several threads at once.

    A row's findings depend on that row and the problem alone, never on the rest of its batch.
    """

    # Shown as `attack` in the results.
    name: str
    # Rows a call, enough to hide the call's overhead.
    batch: int
    # Whether the runner may size batches by the clock. Not for a search that steers by the model's own
    # scores, since a library may round a row differently in another batch.
    elastic: bool

    def __call__(self, X: Matrix) -> Findings: ...


class EvasionCollector:
    """Runs searches of parts of a model on the rows `X`, and keeps the proposals that evade all of it.

    `also_passes(X, proposals)` is a further test that a proposal must meet.
    """

    def __init__(
        self, problem: Problem, X: Matrix, also_passes: Callable[[Matrix, Proposals], Bools] | None = None
    ) -> None:
        # For each row, the cost of its cheapest evasion so far.
        self.upper = np.full(X.shape[0], np.inf)
        self._problem = problem
        self._X = X
        self._also_passes = also_passes
        self._evasions = [Proposals.none()]

    def run(self, search: Search, rows: Ints) -> Floats:
        """Search these rows, and return that search's lower bounds."""
        if not len(rows):
            return np.empty(0)
        findings = search(self._X[rows])
        proposals = findings.proposals_for(rows)
        if len(proposals.row):
            applied = apply(self._problem.threat, self._X, proposals)
            passed = applied.valid & (self._problem.score(applied.X) <= self._problem.threshold)
            if self._also_passes is not None:
                passed &= self._also_passes(self._X, proposals)
            np.minimum.at(self.upper, proposals.row[passed], applied.cost[passed])
            self._evasions.append(proposals.take(np.flatnonzero(passed)))
        return findings.lower

    def proposals(self) -> Proposals:
        return Proposals.joined(*self._evasions)


def score_noise(threshold: float, scores: Floats) -> float:
    """How far above the threshold a score must be for enumeration to trust it, beside scores of this size."""
    return _SCORE_NOISE * float(np.abs(scores[np.isfinite(scores)]).max(initial=max(1.0, abs(threshold))))
