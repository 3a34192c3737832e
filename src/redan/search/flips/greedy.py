"""A quick evasion, which gives the branch and bound a cost to beat."""

from typing import Any

import numpy as np

from redan.core.arrays import Floats
from redan.search.flips.hooks import GUESS, Walk, floor, inner, margin
from redan.search.flips.ties import Ties, first_broken, flip, list_repairs

# Stands in for a price of 0 when edits are ranked by gain over price.
TINY = 1e-100


@inner
def greedy(state: Any, walk: Walk, ties: Ties, spare: Floats, cut: float, tries: int, work: float) -> int:
    """Make the most rewarding edit until the row passes, then drop the edits that it can do without.

    Each step scores the `tries` most promising edits. Returns the number of edits, which are left in
    `walk.path`, or -1. The row is restored.
    """
    depth, now, passed = 0, margin(state, walk, 0), False
    while True:
        tie = first_broken(walk, spare)
        passed = tie < 0 and now <= cut
        if passed or depth == len(walk.path) or walk.work[0] > work:
            break
        count = list_repairs(walk, ties, tie) if tie >= 0 else floor(state, walk, depth, GUESS)[1]
        level = count == 0 and tie < 0
        if level:
            # No single edit helps, so follow the credits of edits that help only together.
            count = floor(state, walk, depth, np.inf)[1]
        best, best_rate = -1, -np.inf
        for _ in range(min(count, 1 if level else tries if tie < 0 else 8 * tries)):
            column = _pop_best(walk, count)
            count -= 1
            walk.path[depth] = column
            flip(walk, ties, spare, column)
            after = margin(state, walk, depth + 1)
            flip(walk, ties, spare, column)
            rate = (now - max(after, cut)) / max(walk.price[column], TINY)
            if best < 0 or rate > best_rate:
                best, best_rate = column, rate
        if best < 0:
            break
        walk.path[depth], walk.open[best] = best, False
        flip(walk, ties, spare, best)
        depth += 1
        now = margin(state, walk, depth)

    # The last edit is the one that made the row pass; any other may have become needless.
    for k in range(depth - 2 if passed else -1, -1, -1):
        column = walk.path[k]
        walk.path[k], walk.path[depth - 1] = walk.path[depth - 1], column
        flip(walk, ties, spare, column)
        if first_broken(walk, spare) < 0 and margin(state, walk, depth - 1) <= cut:
            walk.open[column] = True
            depth -= 1
        else:
            flip(walk, ties, spare, column)
    for k in range(depth):
        flip(walk, ties, spare, walk.path[k])
        walk.open[walk.path[k]] = True
    return depth if passed else -1


@inner
def _pop_best(walk: Walk, count: int) -> int:
    best, best_rate = 0, -1.0
    for k in range(count):
        rate = walk.credit[k] / max(walk.price[walk.column[k]], TINY)
        if rate > best_rate:
            best, best_rate = k, rate
    column = walk.column[best]
    walk.column[best], walk.credit[best] = walk.column[count - 1], walk.credit[count - 1]
    walk.work[0] += count
    return column
