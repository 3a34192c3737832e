"""A multiple-choice knapsack bound on how far a sum of trees can fall, where costs add up over columns.

Each tree's lowest leaf may be affordable while no edit affords them all. So a leaf's gain is shared among the
columns that must move to reach it, in proportion to their costs. A column's credit at some distance is the
sum over trees of its largest share within that distance. A knapsack then picks one distance for each column,
within the spare cost.

The bound is sound because an edit reaches one leaf in each tree and moves every column on that leaf's path
far enough, so its columns' credits add up to at least its gain. The knapsack's Lagrangian relaxation is at
least its optimum.
"""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Bools, Ints
from redan.search.boxes.registers import INF, Records, helper, record_type

# A column's credits are kept by cost, in this many equal parts of the spare cost.
BINS = 12
# Bisections of the Lagrange multiplier. Any multiplier gives a sound bound.
_HALVINGS = 6
# Covers the rounding of the sums of credits.
_SUM_ERROR = 1e-9
# `own` is the current tree's credit, `total` that of all trees, and `cost` the least that earns either.
CREDIT = record_type(floats="own total cost")


class KnapsackTable(NamedTuple):
    """The credits of one bound."""

    # By move key and bin. A move key is twice the column's register, plus 1 if it rises.
    credits: Records
    # The move keys that the current tree has credited.
    written: Ints
    # Whether each column has any credit; and a list of those that have, with its length as the last entry.
    listed: Bools
    columns: Ints


def new_knapsack(n_free: int) -> KnapsackTable:
    """An empty table for this many free columns."""
    credits = np.zeros((2 * n_free, BINS), CREDIT)
    credits["cost"] = INF
    return KnapsackTable(
        credits=credits,
        written=np.zeros(2 * n_free, np.int64),
        listed=np.zeros(n_free, bool),
        columns=np.zeros(n_free + 1, np.int64),
    )


@helper
def clear_credits(table: KnapsackTable) -> None:
    """Empty the table, touching only the columns that have credits."""
    for j in table.columns[: table.columns[-1]]:
        table.listed[j] = False
        for move_key in range(2 * j, 2 * j + 2):
            for credit in table.credits[move_key]:
                credit.total = 0.0
                credit.cost = INF
    table.columns[-1] = 0


@helper
def add_credit(
    table: KnapsackTable, count: int, move_key: int, cost: float, spare_cost: float, amount: float
) -> int:
    """Credit `amount` to a move of this `cost`. Returns the new `count` of the current tree's move keys."""
    credit = table.credits[move_key, min(int(cost / spare_cost * BINS), BINS - 1)]
    credit.own = max(credit.own, amount)
    credit.cost = min(credit.cost, cost)
    if not table.listed[move_key // 2]:
        table.listed[move_key // 2] = True
        table.columns[table.columns[-1]] = move_key // 2
        table.columns[-1] += 1
    for k in range(count):
        if table.written[k] == move_key:
            return count
    table.written[count] = move_key
    return count + 1


@helper
def finish_tree(table: KnapsackTable, count: int) -> None:
    """Add the current tree's credits to the totals. A longer move earns what any shorter one does."""
    for k in range(count):
        best = 0.0
        for credit in table.credits[table.written[k]]:
            best = max(best, credit.own)
            credit.own = 0.0
            credit.total += best


@helper
def max_gain(table: KnapsackTable, spare_cost: float, gain: float) -> float:
    """The most that any edit within `spare_cost` can gain, given that none gains more than `gain`."""
    low = 0.0
    high = gain / spare_cost
    bound = INF
    for _ in range(_HALVINGS):
        multiplier = (low + high) / 2
        total = multiplier * spare_cost
        spent = 0.0
        for j in table.columns[: table.columns[-1]]:
            best = cost = 0.0
            for move_key in range(2 * j, 2 * j + 2):
                for credit in table.credits[move_key]:
                    if credit.total - multiplier * credit.cost > best:
                        best = credit.total - multiplier * credit.cost
                        cost = credit.cost
            total += best
            spent += cost
        bound = min(bound, total)
        if spent > spare_cost:
            low = multiplier
        else:
            high = multiplier
    return bound * (1 + _SUM_ERROR)
