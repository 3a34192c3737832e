"""Iterative deepening on cost: for each row a greedy evasion, then exhaustive passes up to rising costs.

Each completed pass proves that no evasion costs that little, except the best one known. So a row that runs
out of steps still has the lower bound of its last completed pass.
"""

from typing import NamedTuple

import numpy as np

from redan.core import jit
from redan.core.arrays import Bools, Floats, Ints
from redan.search.flips.branch import (
    BARELY_POSITIVE,
    COST_ROUNDING,
    BranchStack,
    exhaust,
    just_below,
    keep_if_cheaper,
)
from redan.search.flips.constraints import LinearConstraints
from redan.search.flips.greedy import greedy
from redan.search.flips.hooks import OPTIONS, FlipNode, FlipRules, FormState, begin, compiled, margin

# Wider than the referee's rounding of costs, so that no cost which rounds to the budget is left out.
BUDGET_ROUNDING = 2e-9
_MAX_PASSES = 16
# The flips scored in each round of the first greedy search, and of a second one for a row left undecided.
_QUICK_TRIES, _THOROUGH_TRIES = 4, 64
# Once a row is proven, its exact cost is worth only this fraction of its steps.
_BEYOND_BUDGET_DIVISOR = 500


@jit.by_reference
class FlipBatch(NamedTuple):
    """Rows to search, with what differs from row to row, and arrays for the results."""

    # The rows, as a CSR matrix.
    start: Ints
    column: Ints
    value: Floats
    # The stored cells that may not be flipped in their row.
    locked: Bools
    # Rows by inequalities; see `constraints`.
    headroom: Floats
    budget: Floats
    # A row counts as passed at a margin of at most `cut`. Beyond the budget, more flips mean more rounding
    # error, and `far_cut` takes its place.
    cut: Floats
    far_cut: Floats
    # Results: a cost below which no evasion exists; the best evasion, flips[row, :size[row]], with a size
    # of -1 where there is none; and its margin.
    lower: Floats
    size: Ints
    flips: Ints
    margin: Floats


def _solve_rows(
    state: FormState,
    node: FlipNode,
    rules: FlipRules,
    constraints: LinearConstraints,
    stack: BranchStack,
    batch: FlipBatch,
    unit: float,
    cheapest: float,
    max_steps: float,
) -> None:
    """Fill in the batch's results. Prices are multiples of `unit`, unless it is 0, and at least `cheapest`.

    Between rows, `node` holds the row of zeros. So a row is loaded and cleared by its stored cells alone.
    """
    for column in range(len(node.row)):
        node.row[column] = 0.0
        node.is_open[column] = rules.add[column]
    for row in range(len(batch.lower)):
        first, end = batch.start[row], batch.start[row + 1]
        for k in range(first, end):
            column, value = batch.column[k], batch.value[k]
            node.row[column] = value
            node.nonzero[k - first] = column
            allowed = rules.remove[column] if value == 1 else value == 0 and rules.add[column]
            node.is_open[column] = allowed and not batch.locked[k]
        node.nonzero_count[0] = end - first
        node.steps[0] = 0
        stack.best_size[0], stack.best_cost[0] = -1, np.inf
        begin(state, node)
        batch.lower[row] = _solve_row(state, node, constraints, stack, batch, row, unit, cheapest, max_steps)

        batch.size[row] = size = stack.best_size[0]
        for k in range(size):
            batch.flips[row, k] = node.path[k] = column = stack.best[k]
            node.row[column] = 1.0 - node.row[column]
        batch.margin[row] = margin(state, node, max(size, 0))
        for k in range(size):
            node.row[stack.best[k]] = 0.0
        for k in range(first, end):
            node.row[batch.column[k]] = 0.0
            node.is_open[batch.column[k]] = rules.add[batch.column[k]]


solve_rows = jit.kernel(_solve_rows, **OPTIONS)
# For a form whose `PreparedForm.allocates` is set.
solve_rows_allocating = jit.kernel(_solve_rows, **OPTIONS | {"allocates": True})


@compiled
def _solve_row(
    state: FormState,
    node: FlipNode,
    constraints: LinearConstraints,
    stack: BranchStack,
    batch: FlipBatch,
    row: int,
    unit: float,
    cheapest: float,
    max_steps: float,
) -> float:
    """Leave the best evasion in `stack`, and return a cost below which there is none."""
    headroom, cut, budget = batch.headroom[row], batch.cut[row], batch.budget[row]
    if np.isnan(margin(state, node, 0)) or np.isnan(cut):
        return 0.0
    size = greedy(state, node, constraints, headroom, cut, _QUICK_TRIES, max_steps / 2)
    if size >= 0:
        keep_if_cheaper(node, stack, size)

    lower = 0.0
    # The cost that the latest pass aimed at. It is negative before the first.
    target = -1.0
    beyond_budget = False
    stride = max(min(cheapest, budget), min(stack.best_cost[0], budget) / _MAX_PASSES)
    while lower < stack.best_cost[0] * (1 - COST_ROUNDING) and not beyond_budget:
        beyond_budget = target >= budget
        if beyond_budget:
            # The row is proven. One short pass more may show that the known evasion is the cheapest.
            if stack.best_size[0] < 0:
                break
            cut = batch.far_cut[row]
            target = stack.best_cost[0]
            max_steps = min(max_steps, node.steps[0] + max_steps / _BEYOND_BUDGET_DIVISOR)
        else:
            target = min(max(target, 0.0) + stride, budget)
        covered = target * (1 + BUDGET_ROUNDING)
        if unit > 0:
            covered = np.floor(covered / unit) * unit
        max_cost = min(covered * (1 + COST_ROUNDING), just_below(stack.best_cost[0], unit))
        if not exhaust(state, node, constraints, headroom, stack, cut, max_cost, unit, cheapest, max_steps):
            if lower == 0 and margin(state, node, 0) > cut:
                # It takes at least one flip.
                lower = min(cheapest, stack.best_cost[0], budget + 1)
            break
        next_cost = covered + unit
        if next_cost <= 0:
            # The pass covered only what is free.
            next_cost = min(cheapest, 1.0) if cheapest > 0 else BARELY_POSITIVE
        lower = min(stack.best_cost[0], next_cost)

    if lower < min(stack.best_cost[0], budget) * (1 - COST_ROUNDING):
        more_steps = node.steps[0] + max_steps / 4
        size = greedy(state, node, constraints, headroom, batch.cut[row], _THOROUGH_TRIES, more_steps)
        if size >= 0:
            keep_if_cheaper(node, stack, size)
    return lower
