"""Lower bounds for a linear model, and for the maximum of several linear functions, its *pieces*.

A linear model is its own bound: a flip's credit is its weight. Each piece is a lower bound of the maximum,
so any one is sound. The one taken is that which stays highest under the best affordable flips.
"""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.models.forms import Linear
from redan.search.flips.first_layer import (
    FirstLayer,
    first_layer,
    list_credits,
    list_head,
    start_row,
    update_sums,
)
from redan.search.flips.hooks import MIN_PRICE, FlipNode, FlipRules, PreparedForm, compiled, implement

_MAX_STEPS = 1e8
# The most flips whose rates `_bound_drops` keeps in order.
_MAX_RANKS = 16
# Stands in for an infinite budget, which would give NaN times a rate of 0.
_HUGE_BUDGET = 1e30


class LinearState(NamedTuple):
    first: FirstLayer
    # With one piece: the additions that lower it, in groups of one price, best first. The columns that
    # constraints mention make up a group of their own.
    additions: Ints
    group_end: Ints
    # With several: for each piece, the most that a column of the tail lowers it, over its price.
    tail_rate: Floats
    typical_price: float
    # Scratch: one number for each piece; and ranks by pieces, with one spare rank.
    per_piece: Floats
    top_rates: Floats


def build(form: Linear, rules: FlipRules) -> PreparedForm:
    first = first_layer(form.layer, rules)
    weights = first.weights[:, 0]
    helpful = np.flatnonzero(rules.add & (weights < 0))
    group = np.where(rules.constrained[helpful], -1.0, rules.price[helpful])
    additions = helpful[np.lexsort((weights[helpful], group))]
    group_end = np.cumsum(np.unique(group, return_counts=True)[1])

    tail = first.ranked[first.head_size :]
    tail_rate = -(first.weights[tail] / np.maximum(rules.price[tail, None], MIN_PRICE)).min(axis=0, initial=0)
    prices = rules.allowed_prices()
    typical_price = float(np.percentile(prices[prices > 0], 25)) if (prices > 0).any() else 1.0

    def new_state() -> LinearState:
        return LinearState(
            first=first.with_own_scratch(),
            additions=additions,
            group_end=group_end,
            tail_rate=tail_rate,
            typical_price=typical_price,
            per_piece=np.zeros(len(tail_rate)),
            top_rates=np.zeros((_MAX_RANKS + 1, len(tail_rate))),
        )

    return PreparedForm(new_state, form.slack, _MAX_STEPS)


@compiled
def _begin(state: LinearState, node: FlipNode) -> None:
    start_row(state.first, node)


@compiled
def _margin(state: LinearState, node: FlipNode, depth: int) -> float:
    update_sums(state.first, node, depth)
    highest = state.first.sums[0]
    for value in state.first.sums:
        highest = value if value > highest else highest
    return highest


@compiled
def _lower_bound(state: LinearState, node: FlipNode, depth: int, budget_left: float) -> tuple[float, int]:
    highest = _margin(state, node, depth)
    sums = state.first.sums
    if len(sums) == 1:
        return highest, _list_best_flips(state, node, budget_left)
    slopes = state.per_piece
    if budget_left < 0:
        # The estimate follows the gradient of a soft maximum.
        for piece in range(len(sums)):
            slopes[piece] = np.exp(sums[piece] - highest)
        return highest, list_credits(state.first, node, slopes, True)
    drops = state.per_piece
    _bound_drops(state, node, min(budget_left, _HUGE_BUDGET), drops)
    best = 0
    for piece in range(len(sums)):
        if sums[piece] - drops[piece] > sums[best] - drops[best]:
            best = piece
    for piece in range(len(sums)):
        slopes[piece] = 1.0 if piece == best else 0.0
    return sums[best], list_credits(state.first, node, slopes, False)


@compiled
def _bound_drops(state: LinearState, node: FlipNode, budget_left: float, drops: Floats) -> None:
    """Set `drops` to a bound on how far affordable flips can lower each piece: the knapsack's dual bound.

    For any rate r no less than the tail's, the drop is at most r * budget_left plus each flip's excess over
    r * price. The best r is that of the last flip that fits, so r is taken at about that rank.
    """
    first, top_rates = state.first, state.top_rates
    listed = first.listed[: list_head(first, node, budget_left)]
    ranks = max(int(min(budget_left / state.typical_price, _MAX_RANKS) + 1e-6), 1)
    for rank in range(ranks):
        for piece in range(len(drops)):
            top_rates[rank, piece] = state.tail_rate[piece]
    # An insertion sort of each column's rates into the top ranks, for all pieces at once.
    carried = top_rates[_MAX_RANKS]
    for column in listed:
        if node.price[column] > 0:
            weights = first.weights[column]
            factor = (2.0 * node.row[column] - 1.0) / node.price[column]
            for piece in range(len(drops)):
                carried[piece] = factor * weights[piece]
            for rank in range(ranks):
                held = top_rates[rank]
                for piece in range(len(drops)):
                    a, b = held[piece], carried[piece]
                    held[piece], carried[piece] = (a if a > b else b), (b if a > b else a)
    rate = top_rates[ranks - 1]
    for piece in range(len(drops)):
        drops[piece] = rate[piece] * budget_left
    for column in listed:
        weights, price = first.weights[column], node.price[column]
        sign = 2.0 * node.row[column] - 1.0
        for piece in range(len(drops)):
            excess = sign * weights[piece] - rate[piece] * price
            drops[piece] += excess if excess > 0 else 0.0
    node.steps[0] += len(listed) * (ranks + 2) * (4 + len(drops) // 8)


@compiled
def _list_best_flips(state: LinearState, node: FlipNode, budget_left: float) -> int:
    """List the removals that help and, of the additions at each price, only the best that the budget buys.

    Leaving the others out is sound by an exchange argument: an evasion that makes a weaker addition can
    make a listed one in its place. Columns in constraints cannot be exchanged so, and are all listed.
    """
    weights = state.first.weights
    count = 0
    for column in node.nonzero[: node.nonzero_count[0]]:
        if node.is_open[column] and node.row[column] == 1 and weights[column, 0] > 0:
            node.credited[count], node.credit[count] = column, weights[column, 0]
            count += 1
    start = 0
    for end in state.group_end:
        unspent = budget_left
        for column in state.additions[start:end]:
            if node.is_open[column] and node.row[column] == 0:
                node.credited[count], node.credit[count] = column, -weights[column, 0]
                count += 1
                unspent -= node.price[column]
                if unspent < 0 and not node.constrained[column]:
                    break
        start = end
    node.steps[0] += 4 * (count + node.nonzero_count[0])
    return count


implement(LinearState, on_begin=_begin, on_margin=_margin, on_lower_bound=_lower_bound)
