"""The search of a batch of rows: a greedy evasion, then passes of rising cost until one meets it."""

from typing import Any, NamedTuple

import numpy as np

from redan.core import jit
from redan.core.arrays import Bools, Floats, Ints
from redan.search.flips.branch import SAME, Stack, exhaust, just_below, keep
from redan.search.flips.greedy import greedy
from redan.search.flips.hooks import OPTIONS, Moves, Walk, begin, inlined, margin
from redan.search.flips.ties import Ties

# Wider than the rounding of costs, so that no cost which rounds to the budget is left out.
BEYOND = 2e-9
MOST_PASSES = 16


class Batch(NamedTuple):
    """Rows in CSR form, with what differs from row to row. The last four arrays receive the results."""

    start: Ints
    column: Ints
    value: Floats
    # Stored cells that may not be edited in their row.
    locked: Bools
    spare: Floats
    budget: Floats
    # A margin above `cut` is surely flagged within the budget; above `far_cut`, at any cost.
    cut: Floats
    far_cut: Floats
    lower: Floats
    size: Ints
    edits: Ints
    margin: Floats


def _solve_rows(
    state: Any, walk: Walk, moves: Moves, ties: Ties, stack: Stack, batch: Batch, unit: float, work: float
) -> None:
    cheapest = np.inf
    for column in range(len(walk.x)):
        walk.x[column], walk.open[column] = 0.0, moves.add[column]
        if moves.add[column] or moves.remove[column]:
            cheapest = min(cheapest, moves.price[column])
    for row in range(len(batch.lower)):
        first, end = batch.start[row], batch.start[row + 1]
        for k in range(first, end):
            column, value = batch.column[k], batch.value[k]
            walk.x[column], walk.active[k - first] = value, column
            may = moves.remove[column] if value == 1 else value == 0 and moves.add[column]
            walk.open[column] = may and not batch.locked[k]
        walk.active_count[0], walk.work[0] = end - first, 0
        stack.size[0], stack.cost[0] = -1, np.inf
        begin(state, walk)
        batch.lower[row] = _solve_row(state, walk, ties, stack, batch, row, unit, cheapest, work)

        batch.size[row] = size = stack.size[0]
        for k in range(size):
            batch.edits[row, k] = walk.path[k] = column = stack.best[k]
            walk.x[column] = 1.0 - walk.x[column]
        batch.margin[row] = margin(state, walk, max(size, 0))
        for k in range(size):
            walk.x[stack.best[k]] = 0.0
        for k in range(first, end):
            walk.x[batch.column[k]], walk.open[batch.column[k]] = 0.0, moves.add[batch.column[k]]


solve_rows = jit.kernel(_solve_rows, **OPTIONS)
solve_rows_allocating = jit.kernel(_solve_rows, **OPTIONS | {"allocates": True})


@inlined
def _solve_row(
    state: Any,
    walk: Walk,
    ties: Ties,
    stack: Stack,
    batch: Batch,
    row: int,
    unit: float,
    cheapest: float,
    work: float,
) -> float:
    """Leave the best evasion in `stack`, and return a cost below which there is none."""
    spare, cut, budget = batch.spare[row], batch.cut[row], batch.budget[row]
    if np.isnan(margin(state, walk, 0)) or np.isnan(cut):
        return 0.0
    size = greedy(state, walk, ties, spare, cut, 4, work / 2)
    if size >= 0:
        keep(walk, stack, size)

    lower, level, far = 0.0, -1.0, False
    stride = max(min(cheapest, budget), min(stack.cost[0], budget) / MOST_PASSES)
    while lower < stack.cost[0] * (1 - SAME) and not far:
        far = level >= budget
        if far:
            # The row is proven. Its exact cost is worth only a little more work.
            if stack.size[0] < 0:
                break
            cut, level, work = batch.far_cut[row], stack.cost[0], min(work, walk.work[0] + work / 500)
        else:
            level = min(max(level, 0.0) + stride, budget)
        top = level * (1 + BEYOND)
        if unit > 0:
            top = np.floor(top / unit) * unit
        cap = min(top * (1 + SAME), just_below(stack.cost[0], unit))
        if not exhaust(state, walk, ties, spare, stack, cut, cap, unit, cheapest, work):
            if lower == 0 and margin(state, walk, 0) > cut:
                lower = min(cheapest, stack.cost[0], budget + 1)
            break
        lower = min(stack.cost[0], top + unit if top + unit > 0 else min(cheapest, 1.0) or 1e-300)
    if lower < min(stack.cost[0], budget) * (1 - SAME):
        size = greedy(state, walk, ties, spare, batch.cut[row], 64, walk.work[0] + work / 4)
        if size >= 0:
            keep(walk, stack, size)
    return lower
