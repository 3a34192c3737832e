"""Depth-first branch and bound over every set of flips up to a given cost.

The form's lower bound says that an evasion below a node must gather a certain credit. The node is pruned
when even the fractional knapsack, which is never less than any affordable set, gathers too little. Every
rounding allowance here favours the attacker, so no evasion is pruned.
"""

from typing import NamedTuple

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.search.flips.constraints import LinearConstraints, first_violated, flip, list_repairs
from redan.search.flips.hooks import MIN_PRICE, FlipNode, FormState, compiled, lower_bound, margin

# Sums of prices that differ by less than this, relatively, are one cost added up in different orders.
COST_ROUNDING = 1e-12
# The relative allowance for rounding in a sum of credits.
_CREDIT_ROUNDING = 1e-11
# A positive number that stands for "some": it is below any real amount.
BARELY_POSITIVE = 1e-300
# The pool holds this many candidates, or this many nodes' worth if that is more. Past it, a pass gives up.
_POOL_CANDIDATES = 2**21
_POOL_NODES = 16


@jit.by_reference
class BranchStack(NamedTuple):
    """The candidate flips of each node on the path, and the best evasion so far.

    A node's candidates lie in a pool, from first[depth] to first[depth + 1]. They start as a heap by
    rate, and are heap-sorted only as far as they are needed: the k-th best is k-th from the end.
    """

    # The pool: each candidate's column, credit, and credit over price.
    column: Ints
    credit: Floats
    rate: Floats
    # By depth: where the node's candidates start, how many are sorted, and how many have been branched on.
    first: Ints
    ranked: Ints
    tried: Ints
    # By depth: what the node's flips have cost, and the credit that further ones must gather.
    spent: Floats
    needed: Floats
    # The columns that each node has closed: ruled_out[ruled_out_start[depth] : ruled_out_start[depth + 1]].
    ruled_out: Ints
    ruled_out_start: Ints
    # The best evasion is best[:best_size[0]], at best_cost[0]. Its size is -1 while there is none.
    best: Ints
    best_size: Ints
    best_cost: Floats


def new_stack(width: int, max_flips: int) -> BranchStack:
    """A stack for `width` columns, and paths of up to `max_flips` flips."""
    pool = min(width * (max_flips + 1), max(_POOL_CANDIDATES, _POOL_NODES * width))
    depths = max_flips + 2
    return BranchStack(
        column=np.empty(pool, np.int64),
        credit=np.empty(pool),
        rate=np.empty(pool),
        first=np.zeros(depths, np.int64),
        ranked=np.zeros(depths, np.int64),
        tried=np.zeros(depths, np.int64),
        spent=np.zeros(depths),
        needed=np.zeros(depths),
        ruled_out=np.empty(width, np.int64),
        ruled_out_start=np.zeros(depths, np.int64),
        best=np.zeros(max_flips, np.int64),
        best_size=np.zeros(1, np.int64),
        best_cost=np.zeros(1),
    )


@compiled
def keep_if_cheaper(node: FlipNode, stack: BranchStack, depth: int) -> None:
    """Record `node.path[:depth]`, an evasion, as the best one if it is."""
    cost = 0.0
    for k in range(depth):
        cost += node.price[node.path[k]]
    if cost < stack.best_cost[0]:
        stack.best_size[0], stack.best_cost[0] = depth, cost
        for k in range(depth):
            stack.best[k] = node.path[k]


@compiled
def just_below(cost: float, unit: float) -> float:
    """The highest cost that is less than `cost`. Costs are multiples of `unit`, unless that is 0."""
    if cost == 0:
        return -1.0
    if unit > 0:
        return (np.rint(cost / unit) - 1) * unit * (1 + COST_ROUNDING)
    return cost * (1 - COST_ROUNDING)


@compiled
def exhaust(
    state: FormState,
    node: FlipNode,
    constraints: LinearConstraints,
    headroom: Floats,
    stack: BranchStack,
    cut: float,
    max_cost: float,
    unit: float,
    cheapest: float,
    max_steps: float,
) -> bool:
    """Keep the cheapest valid row with a margin of at most `cut` that costs at most `max_cost`.

    Returns whether the pass was completed, which alone proves that no cheaper one exists.

    Invariant: a node stands for its own flips together with any set of the columns still open. Its
    children split those sets by the first candidate used, so each candidate stays closed once tried.
    """
    depth = 0
    complete = entering = True
    stack.first[0] = 0
    stack.spent[0] = 0.0
    while depth >= 0:
        if entering:
            stack.first[depth + 1] = stack.first[depth]
            stack.ranked[depth] = stack.tried[depth] = 0
            stack.ruled_out_start[depth + 1] = stack.ruled_out_start[depth]
            budget_left = max_cost - stack.spent[depth]
            violated = first_violated(node, headroom)
            node.steps[0] += 50
            if violated < 0 and margin(state, node, depth) <= cut:
                keep_if_cheaper(node, stack, depth)
                max_cost = min(max_cost, just_below(stack.best_cost[0], unit))
            elif budget_left >= cheapest:
                complete = node.steps[0] <= max_steps and _expand(
                    state, node, constraints, stack, depth, budget_left, cheapest, cut, violated
                )
        entering = False
        budget_left = max_cost - stack.spent[depth]
        tried = stack.tried[depth]
        last = stack.first[depth + 1] - 1
        if complete and budget_left >= cheapest and _shortfall(node, stack, depth, tried, budget_left) <= 0:
            # Branch on the next candidate.
            column = stack.column[last - tried]
            stack.tried[depth] += 1
            node.is_open[column] = False
            if node.price[column] <= budget_left:
                node.path[depth] = column
                flip(node, constraints, headroom, column)
                stack.spent[depth + 1] = stack.spent[depth] + node.price[column]
                depth += 1
                entering = True
        else:
            # Backtrack: reopen what this node closed, and undo the flip that led to it.
            for k in range(tried):
                node.is_open[stack.column[last - k]] = True
            for k in range(stack.ruled_out_start[depth], stack.ruled_out_start[depth + 1]):
                node.is_open[stack.ruled_out[k]] = True
            depth -= 1
            if depth >= 0:
                flip(node, constraints, headroom, node.path[depth])
    return complete


@compiled
def _expand(
    state: FormState,
    node: FlipNode,
    constraints: LinearConstraints,
    stack: BranchStack,
    depth: int,
    budget_left: float,
    cheapest: float,
    cut: float,
    violated: int,
) -> bool:
    """Put a node's candidates on the stack. False if they do not fit, or if the form cannot bound it."""
    if stack.first[depth] + len(node.row) > len(stack.column):
        return False
    base, count = lower_bound(state, node, depth, budget_left)
    stack.needed[depth] = needed = base - cut - _CREDIT_ROUNDING * abs(base)
    if np.isnan(base):
        return False
    if needed <= 0 and violated < 0:
        # The bound is already under the cut, so even a flip with no credit might get there: list them all.
        for k in range(count):
            node.is_open[node.credited[k]] = False
        with_credit = count
        for column in range(len(node.row)):
            if node.is_open[column]:
                node.credited[count], node.credit[count] = column, 0.0
                count += 1
        for k in range(with_credit):
            node.is_open[node.credited[k]] = True
    _set_candidates(node, stack, depth, count, budget_left)
    if needed > 0 and _shortfall(node, stack, depth, 0, budget_left) > 0:
        _set_candidates(node, stack, depth, 0, budget_left)
        return True
    if needed > 0 and budget_left >= 2 * cheapest:
        # Each flip of an evasion must make up what the others lack, and they have only this much to spend.
        for_others = (budget_left - cheapest) * (1 + COST_ROUNDING)
        least_credit = min(_shortfall(node, stack, depth, 0, for_others), needed)
        if least_credit > 0:
            _set_candidates(
                node, stack, depth, _rule_out(node, stack, depth, count, least_credit), budget_left
            )
    if violated >= 0:
        # Every valid row below this node makes a repair, so branch on those, whatever their credit.
        stack.needed[depth] = 0.0
        _set_candidates(node, stack, depth, list_repairs(node, constraints, violated), budget_left)
    return depth < len(node.path) or stack.first[depth + 1] == stack.first[depth]


@compiled
def _rule_out(node: FlipNode, stack: BranchStack, depth: int, count: int, least_credit: float) -> int:
    """Close, for the node's whole subtree, every column with too little credit. Returns how many stay."""
    kept = 0
    for k in range(count):
        if not node.credit[k] * (1 + _CREDIT_ROUNDING) < least_credit:
            node.credited[kept], node.credit[kept] = node.credited[k], node.credit[k]
            # Closed only for now, so that the next loop passes over it.
            node.is_open[node.credited[kept]] = False
            kept += 1
    end = stack.ruled_out_start[depth]
    for column in range(len(node.is_open)):
        if node.is_open[column]:
            node.is_open[column] = False
            stack.ruled_out[end] = column
            end += 1
    for k in range(kept):
        node.is_open[node.credited[k]] = True
    stack.ruled_out_start[depth + 1] = end
    node.steps[0] += count + len(node.is_open)
    return kept


@compiled
def _set_candidates(node: FlipNode, stack: BranchStack, depth: int, count: int, budget_left: float) -> None:
    """Make a heap of the affordable ones among the first `count` columns that the node lists."""
    first = end = stack.first[depth]
    for k in range(count):
        price = node.price[node.credited[k]]
        if price <= budget_left:
            stack.column[end], stack.credit[end] = node.credited[k], node.credit[k]
            stack.rate[end] = node.credit[k] / max(price, MIN_PRICE)
            end += 1
    stack.first[depth + 1] = end
    stack.ranked[depth] = 0
    for k in range((end - first) // 2 - 1, -1, -1):
        _sift_down(stack.column, stack.credit, stack.rate, first, end - first, k)
    node.steps[0] += 8 * count


@compiled
def _shortfall(node: FlipNode, stack: BranchStack, depth: int, rank: int, budget: float) -> float:
    """The credit that a node lacks after a fractional knapsack over its candidates from `rank` on.

    It is 0 where `budget` buys enough, and positive where no candidate is left.
    """
    first = stack.first[depth]
    count = stack.first[depth + 1] - first
    gathered = 0.0
    unspent = budget
    while rank < count:
        at = first + count - 1 - rank
        if rank == stack.ranked[depth]:
            # One step of heapsort.
            _swap(stack.column, stack.credit, stack.rate, first, at)
            _sift_down(stack.column, stack.credit, stack.rate, first, count - 1 - rank, 0)
            stack.ranked[depth] += 1
        price = node.price[stack.column[at]]
        node.steps[0] += 4
        if price <= budget:
            gathered += stack.credit[at] if price <= unspent else stack.credit[at] * unspent / price
            if not gathered * (1 + _CREDIT_ROUNDING) < stack.needed[depth]:
                return 0.0
            unspent -= price
            if unspent < 0:
                break
        rank += 1
    return max(stack.needed[depth] - gathered * (1 + _CREDIT_ROUNDING), BARELY_POSITIVE)


@compiled
def _swap(column: Ints, credit: Floats, rate: Floats, a: int, b: int) -> None:
    column[a], column[b] = column[b], column[a]
    credit[a], credit[b] = credit[b], credit[a]
    rate[a], rate[b] = rate[b], rate[a]


@compiled
def _sift_down(column: Ints, credit: Floats, rate: Floats, first: int, count: int, k: int) -> None:
    """Restore the order of the max-heap of `count` candidates that starts at `first`, from its k-th down."""
    while 2 * k + 1 < count:
        child = 2 * k + 1
        if child + 1 < count and rate[first + child + 1] > rate[first + child]:
            child += 1
        if not rate[first + child] > rate[first + k]:
            break
        _swap(column, credit, rate, first + k, first + child)
        k = child
