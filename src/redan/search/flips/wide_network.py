"""Proofs for ReLU networks on thousands of 0/1 features: CROWN, tightened by its own output.

CROWN makes the margin at least `base - sum of credits` over the flips made, so an evasion must gather a
certain credit. That rules out most columns. As a Lagrangian constraint it also narrows each unit's range,
which leaves fewer units unstable and makes the next round's bound tighter. Each round holds for every
evasion within the cost, so a round that leaves none proves that there is none. The rules' constraints are
ignored, which only frees the attacker.

As in `first_layer`, the additions of largest weights for their price are the *head*. The others, the *tail*,
are bounded together.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, to_csr
from redan.models.forms import Dense, Lowered
from redan.rules.edits import Proposals, apply
from redan.rules.threat import COST_MARGIN
from redan.search.flips.first_layer import HEAD_COLUMNS
from redan.search.flips.search import FlipSearch
from redan.search.problem import Findings, Problem, common_unit

# The share of a row's effort that looks for an evasion in the head, before the bound is tried.
_FIRST_EFFORT = 0.01
# Where the larger head holds every addition, that search takes them all, and this many times the effort.
# It then settles most rows, in a tenth of the bound's time.
_NARROW_EFFORT = 10
# A row whose tail outweighs a small head is tried again with a larger one.
_HEAD_SIZES = (HEAD_COLUMNS, 8 * HEAD_COLUMNS)
_ROUNDS = 6
# The Lagrange multipliers tried, in units that give a gain and the credit the same size.
_MULTIPLIERS = np.array([0.25, 1.0, 4.0])
# Each bound is widened by this share of the largest sum in its layer, far more than float64 can lose.
_ROUNDING = 1e-10


def suits(problem: Problem, form: Dense) -> bool:
    """Whether `WideNetworkSearch` takes the problem. On few columns, branch and bound alone is quicker."""
    threat = problem.threat
    return (
        threat.combine == "sum"
        and int(threat.increase.sum()) > 2 * HEAD_COLUMNS
        and bool(threat.price[threat.free].all())
        and len(form.layers) > 1
        and all(layer.activation == "relu" and layer.leak == 0 for layer in form.layers[:-1])
    )


class _Additions(NamedTuple):
    """The head's columns, and what a unit of cost in the tail adds to the first sums: a norm and a range."""

    head: Ints
    tail_norm: float
    tail_least: Floats
    tail_most: Floats


class WideNetworkSearch:
    """An evasion from the head, then the bound just below its cost, then branch and bound if that fails."""

    name = "dense-search"
    batch = 1024
    elastic = True

    def __init__(self, problem: Problem, lowered: Lowered, form: Dense) -> None:
        threat, weights = problem.threat, form.layers[0].weights
        self.problem = problem
        self.lowered = lowered
        self.form = form
        self.cut = lowered.link.cuts(problem.threshold)[1]
        prices = threat.price[threat.free]
        self.unit, self.cheapest = common_unit(prices), float(prices.min())
        self.most_flips = int(np.count_nonzero(np.cumsum(np.sort(prices)) <= problem.budget * COST_MARGIN**2))

        additions = np.flatnonzero(threat.increase)
        rates = weights[additions] / threat.price[additions, None]
        norms = np.sqrt(np.einsum("ij,ij->i", rates, rates))
        ranked = np.argsort(-norms, kind="stable")
        self.splits = []
        for size in _HEAD_SIZES:
            rates[ranked[:size]] = 0
            tail_norm = norms[ranked[size:]].max(initial=0)
            self.splits.append(
                _Additions(additions[ranked[:size]], tail_norm, rates.min(axis=0), rates.max(axis=0))
            )
        self._first_sees_all = len(additions) <= _HEAD_SIZES[-1]
        first = replace(problem, effort=problem.effort * _FIRST_EFFORT)
        if self._first_sees_all:
            first = replace(first, effort=first.effort * _NARROW_EFFORT)
        else:
            in_head = np.isin(np.arange(len(weights)), self.splits[0].head)
            first = replace(first, threat=replace(threat, increase=in_head))
        self._first = FlipSearch(first, lowered)

    @cached_property
    def _in_all(self) -> FlipSearch:
        return FlipSearch(self.problem, self.lowered)

    def __call__(self, X: Matrix) -> Findings:
        X, problem = to_csr(X), self.problem
        first = self._first(X)
        proposals = first.proposals
        upper = np.full(X.shape[0], np.inf)
        np.minimum.at(upper, proposals.row, apply(problem.threat, X, proposals).cost)
        # The most that an evasion may cost, and be both affordable and better than the one in hand.
        costs = np.minimum(problem.budget, upper - self.unit) * COST_MARGIN
        if self.unit:
            costs = np.floor(costs / self.unit) * self.unit
        cuts = self.cut + self.form.slack(X, self.most_flips)
        settled = self._first_sees_all & (first.lower >= np.minimum(upper, problem.budget * COST_MARGIN))
        proven = settled.copy()
        for row in np.flatnonzero(~settled & np.isfinite(cuts) & (costs >= 0)):
            cells = X[row : row + 1].toarray()[0].astype(np.float64)
            bounds = (_RowBound(self, split, cells, costs[row] * COST_MARGIN) for split in self.splits)
            proven[row] = any(bound.rules_out(cuts[row]) for bound in bounds)
        lower = np.select([settled, proven], [first.lower, costs + self.unit])
        if len(rows := np.flatnonzero(~proven)):
            findings = self._in_all(X[rows])
            lower[rows] = findings.lower
            proposals = Proposals.joined(proposals, findings.proposals_for(rows))
        return Findings(lower, proposals)


class _RowBound:
    """The rounds for the edits of one row that cost at most `cost`.

    Invariant: every evasion among them uses only the listed flips and, while `has_tail`, the tail. It keeps
    each hidden layer's sums within `ranges`.
    """

    def __init__(self, search: WideNetworkSearch, additions: _Additions, cells: Floats, cost: float) -> None:
        threat = search.problem.threat
        self.additions = additions
        self.cheapest = search.cheapest
        self.layers = search.form.layers
        self.cost = cost
        weights = self.layers[0].weights
        stored = np.flatnonzero(cells)
        self.sums = cells[stored] @ weights[stored] + self.layers[0].bias
        removals = stored[(cells[stored] == 1) & threat.decrease[stored]]
        columns = np.concatenate([additions.head[cells[additions.head] == 0], removals])
        # Each listed flip's price, and what it takes from the first sums for each unit of that.
        self.price = threat.price[columns]
        self.drop = weights[columns] * ((2 * cells[columns] - 1) / self.price)[:, None]
        self.has_tail = True
        self.ranges = [np.full((2, len(layer.bias)), [[-np.inf], [np.inf]]) for layer in self.layers[:-1]]
        rates = np.abs(self.drop).max(axis=0, initial=0)
        sizes = [np.abs(self.sums) + cost * np.maximum(rates, additions.tail_norm)]
        for layer in self.layers[1:]:
            sizes.append(sizes[-1] @ np.abs(layer.weights) + np.abs(layer.bias))
        self.allowances = [_ROUNDING * size.max() for size in sizes]

    def rules_out(self, cut: float) -> bool:
        """Whether no edit brings the margin down to `cut`."""
        slopes, needed = np.zeros_like(self.sums), 0.0
        for _ in range(_ROUNDS):
            if not self._tighten(slopes, needed):
                return True
            (base,), (slopes,) = self._linear_bound(len(self.layers) - 1, np.ones((1, 1)))
            needed = base - cut - self.allowances[-1]
            rate, tail_rate = self.drop @ slopes, self._tail_rate(slopes[None])
            (most,), (marginal,) = self._knapsack(rate[None].copy(), tail_rate)
            if most < needed:
                return True
            # Reduced-cost fixing: a flip takes off `most` what its rate lacks of the marginal one.
            kept = ~(most - (marginal - rate) * self.price < needed)
            self.drop, self.price = self.drop[kept], self.price[kept]
            self.has_tail &= not most - (marginal - tail_rate[0]) * self.cheapest < needed
        return False

    def _tighten(self, margin_slopes: Floats, needed: float) -> bool:
        """Narrow the unstable units' ranges to the edits that gather the credit. False if none does."""
        credit_rate = self.drop @ margin_slopes
        for layer, (low, high) in enumerate(self.ranges):
            units = np.flatnonzero((low < 0) & (high > 0))
            picked = np.eye(len(low))[units]
            base, slopes = self._linear_bound(layer, np.concatenate([picked, -picked]))
            rate = slopes @ self.drop.T
            multipliers = np.zeros((1, len(base), 1))
            if credit_rate.any():
                multipliers = _MULTIPLIERS[:, None, None] * np.abs(rate).sum(axis=1, keepdims=True)
                multipliers /= np.abs(credit_rate).sum()
            falls = []
            for multiplier in multipliers:
                tail_rate = self._tail_rate(slopes + multiplier * margin_slopes)
                most, _ = self._knapsack(rate + multiplier * credit_rate, tail_rate)
                falls.append(most - multiplier[:, 0] * needed)
            bound = base - np.min(falls, axis=0) - self.allowances[layer]
            low[units] = np.fmax(low[units], bound[: len(units)])
            high[units] = np.fmin(high[units], -bound[len(units) :])
            if (low > high).any():
                return False
        return True

    def _linear_bound(self, layer: int, factors: Floats) -> tuple[Floats, Floats]:
        """CROWN: `factors @ sums` in a layer is at least `base + slopes @ change in the first sums`."""
        base = np.zeros(len(factors))
        for below in range(layer - 1, -1, -1):
            base += factors @ self.layers[below + 1].bias
            factors = factors @ self.layers[below + 1].weights.T
            low, high = self.ranges[below]
            # Above a ReLU lies its chord, and below it both 0 and the identity.
            unstable = (low < 0) & (high > 0)
            chord = np.divide(high, high - low, out=(low >= 0).astype(float), where=unstable)
            base -= np.minimum(factors, 0) @ (chord * low * unstable)
            factors = factors * np.where(factors > 0, high > -low, chord)
        return base + factors @ self.sums, factors

    def _tail_rate(self, slopes: Floats) -> Floats:
        """For each row of `slopes`, the most that a unit of cost in the tail lowers `slopes @ first sums`."""
        _, norm, least, most = self.additions
        by_range = -np.maximum(slopes, 0) @ least - np.minimum(slopes, 0) @ most
        return self.has_tail * np.minimum(by_range, np.linalg.norm(slopes, axis=1) * norm)

    def _knapsack(self, rate: Floats, tail_rate: Floats) -> tuple[Floats, Floats]:
        """For each row of `rate`, which it overwrites, at least what the cost buys, and the marginal rate.

        It is the fractional knapsack's dual, in which any rate from the tail's upwards gives a true bound.
        """
        marginal = tail_rate
        # The money runs out at about this rank, and exactly there if the prices are equal.
        rank = int(self.cost * len(self.price) / max(self.price.sum(), self.cheapest))
        if rank < len(self.price):
            marginal = np.maximum(marginal, np.partition(rate, -1 - rank, axis=1)[:, -1 - rank])
        rate -= marginal[:, None]
        return marginal * self.cost + np.maximum(rate, 0, out=rate) @ self.price, marginal
