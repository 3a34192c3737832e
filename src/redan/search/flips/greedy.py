"""Greedy search for an evasion. Its cost is the first upper bound of the branch and bound."""

import numpy as np

from redan.core.arrays import Floats
from redan.search.flips.constraints import LinearConstraints, first_violated, flip, list_repairs
from redan.search.flips.hooks import ESTIMATE, MIN_PRICE, FlipNode, FormState, compiled, lower_bound, margin

# Repairs come unranked, so this many times as many of them are scored.
_REPAIR_TRIES = 8


@compiled
def greedy(
    state: FormState,
    node: FlipNode,
    constraints: LinearConstraints,
    headroom: Floats,
    cut: float,
    tries: int,
    max_steps: float,
) -> int:
    """Make the flip with the best gain for its price until the margin is at most `cut`; drop needless ones.

    Each round scores the `tries` flips with the best estimates. Returns the number of flips, which are left
    in `node.path`, or -1 if the row did not pass. The row is restored either way.
    """
    depth = 0
    current = margin(state, node, 0)
    passed = False
    while True:
        violated = first_violated(node, headroom)
        passed = violated < 0 and current <= cut
        if passed or depth == len(node.path) or node.steps[0] > max_steps:
            break
        if violated >= 0:
            count = list_repairs(node, constraints, violated)
            to_score = _REPAIR_TRIES * tries
        else:
            count = lower_bound(state, node, depth, ESTIMATE)[1]
            to_score = tries
            if count == 0:
                # No single flip helps, so follow the credits of flips that help only together.
                count = lower_bound(state, node, depth, np.inf)[1]
                to_score = 1
        best, best_rate = -1, -np.inf
        for _ in range(min(count, to_score)):
            column = _pop_best(node, count)
            count -= 1
            node.path[depth] = column
            flip(node, constraints, headroom, column)
            after = margin(state, node, depth + 1)
            flip(node, constraints, headroom, column)
            rate = (current - max(after, cut)) / max(node.price[column], MIN_PRICE)
            if best < 0 or rate > best_rate:
                best, best_rate = column, rate
        if best < 0:
            break
        node.path[depth] = best
        node.is_open[best] = False
        flip(node, constraints, headroom, best)
        depth += 1
        current = margin(state, node, depth)

    if passed:
        # The last flip is the one that made the row pass. Any other may have become needless.
        for k in range(depth - 2, -1, -1):
            column = node.path[k]
            node.path[k], node.path[depth - 1] = node.path[depth - 1], column
            flip(node, constraints, headroom, column)
            if first_violated(node, headroom) < 0 and margin(state, node, depth - 1) <= cut:
                node.is_open[column] = True
                depth -= 1
            else:
                flip(node, constraints, headroom, column)
    for k in range(depth):
        flip(node, constraints, headroom, node.path[k])
        node.is_open[node.path[k]] = True
    return depth if passed else -1


@compiled
def _pop_best(node: FlipNode, count: int) -> int:
    """Take the column with the most credit for its price off the node's list of `count` columns."""
    best, best_rate = 0, -1.0
    for k in range(count):
        rate = node.credit[k] / max(node.price[node.credited[k]], MIN_PRICE)
        if rate > best_rate:
            best, best_rate = k, rate
    column = node.credited[best]
    node.credited[best], node.credit[best] = node.credited[count - 1], node.credit[count - 1]
    node.steps[0] += count
    return column
