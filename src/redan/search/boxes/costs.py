"""The cost of an edit, as the box kernels compute it.

A column's cost is price * |change|, plus its flat price if it changes at all. Unless the row's cost is their
maximum, it follows from a sum of *terms*: the columns' costs, or for the Euclidean norm their squares. A
`spare_cost` is always in such terms, so that one additive bound serves both.
"""

import numpy as np

from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.registers import INF, Record, Records, helper, nearest, same_value

# Covers the rounding of a cost, in whichever order its terms are added.
COST_ERROR = 2e-13


@helper
def edit_cost(rule: Record, old: float, value: float) -> float:
    """The cost of changing a free column from `old` to `value`. Filling a missing 0/1 cell is one unit."""
    if same_value(old, value):
        return 0.0
    return rule.flat_price + rule.price * (abs(value - old) if not np.isnan(old) else 1.0)


@helper
def affordable_change(rule: Record, cost: float) -> float:
    """How far `cost` can move a column."""
    if cost < rule.flat_price:
        return 0.0
    return (cost - rule.flat_price) / rule.price if rule.price > 0 else INF


@helper
def as_term(program: FormulaProgram, cost: float) -> float:
    """A cost in the form in which costs are combined."""
    return cost * cost if program.squared else cost


@helper
def as_cost(program: FormulaProgram, term: float) -> float:
    """The inverse of `as_term`."""
    return np.sqrt(term) if program.squared else term


@helper
def with_term(program: FormulaProgram, total: float, cost: float) -> float:
    """The terms so far, combined with one more column's cost."""
    return total + as_term(program, cost) if program.costs_add else max(total, cost)


@helper
def corner_cost(rule: Record, reg: Record) -> float:
    """The least that a free column costs anywhere in its interval."""
    return edit_cost(rule, reg.old, nearest(reg, reg.old))


@helper
def min_cost(program: FormulaProgram, registers: Records) -> float:
    """The cost of the box's cheapest corner."""
    total = 0.0
    for j in range(program.n_free):
        total = with_term(program, total, corner_cost(program.rules[j], registers[j]))
    return as_cost(program, total)


@helper
def spare_within(program: FormulaProgram, cap: float, cost: float) -> float:
    """The `spare_cost` that `cap` leaves once `cost` is spent. Negative if `cost` is above it."""
    allowed = as_term(program, cap)
    return allowed - as_term(program, cost) if allowed < INF else INF
