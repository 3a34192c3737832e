"""One exhaustive pass: every set of edits up to a cost, but for those that a floor rules out."""

from typing import Any, NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.search.flips.greedy import TINY
from redan.search.flips.hooks import Walk, floor, inlined, inner, margin
from redan.search.flips.ties import Ties, first_broken, flip, list_repairs

# Sums of prices that differ by less than this, relatively, are one cost added up in different orders.
SAME = 1e-12


class Stack(NamedTuple):
    """The candidates of each node on the path, and the best evasion so far.

    A node's candidates lie in a pool, from first[depth] to first[depth + 1]. They start as a heap by
    credit over price, and are sorted only as far as they are needed: the k-th best is k-th from the end.
    """

    column: Ints
    credit: Floats
    rate: Floats
    first: Ints
    ranked: Ints
    tried: Ints
    # What the node's edits have cost, and the credit that further ones must gather to reach the threshold.
    spent: Floats
    need: Floats
    # The columns that each node has ruled out: ruled_out[ruled[depth] : ruled[depth + 1]].
    ruled_out: Ints
    ruled: Ints
    # The best evasion is best[:size[0]] at cost[0]; size[0] is -1 while there is none.
    best: Ints
    size: Ints
    cost: Floats


def new_stack(width: int, most_edits: int) -> Stack:
    pool, levels = min(width * (most_edits + 1), max(2**21, 16 * width)), most_edits + 2
    return Stack(
        np.empty(pool, np.int64),
        np.empty(pool),
        np.empty(pool),
        np.zeros(levels, np.int64),
        np.zeros(levels, np.int64),
        np.zeros(levels, np.int64),
        np.zeros(levels),
        np.zeros(levels),
        np.empty(width, np.int64),
        np.zeros(levels, np.int64),
        np.zeros(most_edits, np.int64),
        np.zeros(1, np.int64),
        np.zeros(1),
    )


@inner
def keep(walk: Walk, stack: Stack, depth: int) -> None:
    """Record the path as the best evasion, if it is."""
    cost = 0.0
    for k in range(depth):
        cost += walk.price[walk.path[k]]
    if cost < stack.cost[0]:
        stack.size[0], stack.cost[0] = depth, cost
        for k in range(depth):
            stack.best[k] = walk.path[k]


@inner
def just_below(cost: float, unit: float) -> float:
    """The most that edits can cost while costing less than `cost`. Costs are multiples of `unit`."""
    if cost == 0:
        return -1.0
    return (np.rint(cost / unit) - 1) * unit * (1 + SAME) if unit > 0 else cost * (1 - SAME)


@inlined
def exhaust(
    state: Any,
    walk: Walk,
    ties: Ties,
    spare: Floats,
    stack: Stack,
    cut: float,
    cap: float,
    unit: float,
    cheapest: float,
    work: float,
) -> bool:
    """Keep the cheapest evasion that costs at most `cap`. True if the pass ended within `work`.

    Invariant: a node stands for its own edits together with any set of the columns still open. Its
    children split that by the first candidate used, so each candidate stays closed once tried.
    """
    depth, finished, entering = 0, True, True
    stack.first[0], stack.spent[0] = 0, 0.0
    while depth >= 0:
        if entering:
            stack.first[depth + 1], stack.ranked[depth], stack.tried[depth] = stack.first[depth], 0, 0
            stack.ruled[depth + 1] = stack.ruled[depth]
            room, tie = cap - stack.spent[depth], first_broken(walk, spare)
            walk.work[0] += 50
            if tie < 0 and margin(state, walk, depth) <= cut:
                keep(walk, stack, depth)
                cap = min(cap, just_below(stack.cost[0], unit))
            elif room >= cheapest:
                finished = walk.work[0] <= work and _expand(
                    state, walk, ties, stack, depth, room, cheapest, cut, tie
                )
        room, k, last = cap - stack.spent[depth], stack.tried[depth], stack.first[depth + 1] - 1
        entering = False
        if finished and room >= cheapest and _shortfall(walk, stack, depth, k, room) <= 0:
            column = stack.column[last - k]
            stack.tried[depth] += 1
            walk.open[column] = False
            if walk.price[column] <= room:
                walk.path[depth] = column
                flip(walk, ties, spare, column)
                stack.spent[depth + 1] = stack.spent[depth] + walk.price[column]
                depth += 1
                entering = True
        else:
            for j in range(k):
                walk.open[stack.column[last - j]] = True
            for j in range(stack.ruled[depth], stack.ruled[depth + 1]):
                walk.open[stack.ruled_out[j]] = True
            depth -= 1
            if depth >= 0:
                flip(walk, ties, spare, walk.path[depth])
    return finished


@inlined
def _expand(
    state: Any,
    walk: Walk,
    ties: Ties,
    stack: Stack,
    depth: int,
    room: float,
    cheapest: float,
    cut: float,
    tie: int,
) -> bool:
    """List a node's candidates. False if they do not fit, or if the form cannot bound this node."""
    if stack.first[depth] + len(walk.x) > len(stack.column):
        return False
    base, count = floor(state, walk, depth, room)
    # The allowance covers the rounding in adding credits up.
    stack.need[depth] = need = base - cut - 1e-11 * abs(base)
    if base != base:
        return False
    if need <= 0 and tie < 0:
        # The floor is already under the threshold, so even an edit with no credit might get there.
        for k in range(count):
            walk.open[walk.column[k]] = False
        listed = count
        for column in range(len(walk.x)):
            if walk.open[column]:
                walk.column[count], walk.credit[count] = column, 0.0
                count += 1
        for k in range(listed):
            walk.open[walk.column[k]] = True
    _push(walk, stack, depth, count, room)
    if need > 0 and _shortfall(walk, stack, depth, 0, room) > 0:
        _push(walk, stack, depth, 0, room)
        return True
    if need > 0 and room >= 2 * cheapest:
        # Whatever edit an evasion makes, the rest have at most this much room.
        least = min(_shortfall(walk, stack, depth, 0, (room - cheapest) * (1 + SAME)), need)
        if least > 0:
            _push(walk, stack, depth, _rule_out(walk, stack, depth, count, least), room)
    if tie >= 0:
        stack.need[depth] = 0.0
        _push(walk, stack, depth, list_repairs(walk, ties, tie), room)
    return depth < len(walk.path) or stack.first[depth + 1] == stack.first[depth]


@inner
def _rule_out(walk: Walk, stack: Stack, depth: int, count: int, least: float) -> int:
    """Close, for the whole node, every column with less credit than `least`. Returns how many stay listed."""
    kept, end = 0, stack.ruled[depth]
    for k in range(count):
        if not walk.credit[k] * (1 + 1e-11) < least:
            walk.column[kept], walk.credit[kept] = walk.column[k], walk.credit[k]
            walk.open[walk.column[kept]] = False
            kept += 1
    for column in range(len(walk.open)):
        if walk.open[column]:
            stack.ruled_out[end], walk.open[column] = column, False
            end += 1
    for k in range(kept):
        walk.open[walk.column[k]] = True
    stack.ruled[depth + 1] = end
    walk.work[0] += count + len(walk.open)
    return kept


@inner
def _push(walk: Walk, stack: Stack, depth: int, count: int, room: float) -> None:
    first = end = stack.first[depth]
    for k in range(count):
        price = walk.price[walk.column[k]]
        if price <= room:
            stack.column[end], stack.credit[end] = walk.column[k], walk.credit[k]
            stack.rate[end] = walk.credit[k] / max(price, TINY)
            end += 1
    stack.first[depth + 1], stack.ranked[depth] = end, 0
    for k in range((end - first) // 2 - 1, -1, -1):
        _sift(stack.column, stack.credit, stack.rate, first, end - first, k)
    walk.work[0] += 8 * count


@inner
def _shortfall(walk: Walk, stack: Stack, depth: int, k: int, room: float) -> float:
    """The credit that a node lacks once `room` is spent, in fractions too, from its k-th candidate on.

    It is 0 where that is enough, and positive where no candidate is left.
    """
    first, count = stack.first[depth], stack.first[depth + 1] - stack.first[depth]
    gain, left = 0.0, room
    while k < count:
        at = first + count - 1 - k
        if k == stack.ranked[depth]:
            _swap(stack.column, stack.credit, stack.rate, first, at)
            _sift(stack.column, stack.credit, stack.rate, first, count - 1 - k, 0)
            stack.ranked[depth] += 1
        price = walk.price[stack.column[at]]
        walk.work[0] += 4
        if price <= room:
            gain += stack.credit[at] if price <= left else stack.credit[at] * left / price
            if not gain * (1 + 1e-11) < stack.need[depth]:
                return 0.0
            left -= price
            if left < 0:
                break
        k += 1
    return max(stack.need[depth] - gain * (1 + 1e-11), 1e-300)


@inner
def _swap(column: Ints, credit: Floats, rate: Floats, a: int, b: int) -> None:
    column[a], column[b] = column[b], column[a]
    credit[a], credit[b] = credit[b], credit[a]
    rate[a], rate[b] = rate[b], rate[a]


@inner
def _sift(column: Ints, credit: Floats, rate: Floats, first: int, count: int, k: int) -> None:
    while 2 * k + 1 < count:
        child = 2 * k + 1
        if child + 1 < count and rate[first + child + 1] > rate[first + child]:
            child += 1
        if not rate[first + child] > rate[first + k]:
            break
        _swap(column, credit, rate, first + k, first + child)
        k = child
