"""A second bound on a sum of trees, for costs that add up over many columns.

Each tree's cheapest leaf may be affordable while no edit affords them all. So a leaf's gain is shared
among the columns that must move to reach it, in proportion to their costs. A column's credit at some
distance is the sum over trees of its largest share within that distance, and a knapsack over the columns
bounds what any one edit can gain.
"""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Bools, Ints
from redan.search.boxes.cells import INF, Records, kernel, record

BINS = 12
_HALVINGS = 6
# `own` is the current tree's credit, `total` that of all trees, and `cost` the least that earns either.
CREDIT = record("own total cost")


class Ledger(NamedTuple):
    """credits[2 * j + rising, bin] for each free cell j, and the rows of it that the current tree wrote.

    `listed` says which cells have any credit, and `cells` lists them, with their number last.
    """

    credits: Records
    written: Ints
    listed: Bools
    cells: Ints


def ledger(free: int) -> Ledger:
    credits = np.zeros((2 * free, BINS), CREDIT)
    credits["cost"] = INF
    return Ledger(credits, np.zeros(2 * free, np.int64), np.zeros(free, bool), np.zeros(free + 1, np.int64))


@kernel
def reset(ledger: Ledger) -> None:
    for j in ledger.cells[: ledger.cells[-1]]:
        ledger.listed[j] = False
        for way in range(2 * j, 2 * j + 2):
            for credit in ledger.credits[way]:
                credit.total, credit.cost = 0.0, INF
    ledger.cells[-1] = 0


@kernel
def share(ledger: Ledger, count: int, way: int, cost: float, spare: float, amount: float) -> int:
    """Credit one move of a leaf. Returns the new number of rows written."""
    credit = ledger.credits[way, min(int(cost / spare * BINS), BINS - 1)]
    credit.own, credit.cost = max(credit.own, amount), min(credit.cost, cost)
    if not ledger.listed[way // 2]:
        ledger.listed[way // 2], ledger.cells[ledger.cells[-1]] = True, way // 2
        ledger.cells[-1] += 1
    for k in range(count):
        if ledger.written[k] == way:
            return count
    ledger.written[count] = way
    return count + 1


@kernel
def close_tree(ledger: Ledger, count: int) -> None:
    for k in range(count):
        best = 0.0
        for credit in ledger.credits[ledger.written[k]]:
            best = max(best, credit.own)
            credit.own = 0.0
            credit.total += best


@kernel
def most_gain(ledger: Ledger, spare: float, gain: float) -> float:
    """The knapsack's Lagrangian bound, at a price for cost that is bisected from 0 to `gain` / `spare`."""
    low, high, bound = 0.0, gain / spare, INF
    for _ in range(_HALVINGS):
        rate = (low + high) / 2
        total, spent = rate * spare, 0.0
        for j in ledger.cells[: ledger.cells[-1]]:
            best = cost = 0.0
            for way in range(2 * j, 2 * j + 2):
                for credit in ledger.credits[way]:
                    if credit.total - rate * credit.cost > best:
                        best, cost = credit.total - rate * credit.cost, credit.cost
            total, spent = total + best, spent + cost
        bound = min(bound, total)
        low, high = (rate, high) if spent > spare else (low, rate)
    return bound * (1 + 1e-9)
