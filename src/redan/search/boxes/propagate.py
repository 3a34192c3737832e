"""Shrinking a box to the rows in it that the rules allow within a cost. Nothing valid is ever cut off."""

import numpy as np

from redan.core.arrays import Bools
from redan.rules.expressions import TOLERANCE
from redan.search.boxes import program as op
from redan.search.boxes.cells import (
    INF,
    Record,
    Records,
    empty,
    finite,
    holds,
    kernel,
    nearest,
    part,
    put,
    same,
)
from redan.search.boxes.intervals import changes, forward
from redan.search.boxes.program import FormulaProgram

# Covers the rounding of a cost, in whichever order its terms are added.
COST_ERROR = 2e-13
_ROUNDS = 3


@kernel
def snap(rule: Record, cell: Record, reach: float) -> None:
    """Keep the recorded value, and the values at most `reach` from it that an edit can set."""
    old = cell.old
    stays = holds(cell, old)
    lo, hi = max(cell.lo, rule.low), min(cell.hi, rule.high)
    if abs(old) < INF:
        lo = max(lo, old - reach if rule.decrease else old)
        hi = min(hi, old + reach if rule.increase else old)
    elif old == old or not rule.binary or reach < 1:
        hi = -INF
    else:
        lo, hi = lo if rule.decrease else max(lo, 1.0), hi if rule.increase else min(hi, 0.0)
    if rule.integer:
        lo, hi = np.ceil(lo), np.floor(hi)
    put(cell, lo, hi, stays and old != old)
    if stays and old == old:
        put(cell, min(cell.lo, old), max(cell.hi, old), False)


@kernel
def price(rule: Record, old: float, value: float) -> float:
    if same(old, value):
        return 0.0
    return rule.price * (abs(value - old) if old == old else 1.0)


@kernel
def least_cost(tape: FormulaProgram, cells: Records) -> float:
    """The cost of the box's cheapest corner."""
    total = 0.0
    for j in range(tape.free):
        cost = price(tape.rules[j], cells[j].old, nearest(cells[j], cells[j].old))
        total = total + cost if tape.summed else max(total, cost)
    return total


@kernel
def _afford(tape: FormulaProgram, cells: Records, cap: float) -> bool:
    cap *= 1 + COST_ERROR
    spare = cap - least_cost(tape, cells)
    if not spare >= 0:
        return False
    for j in range(tape.free):
        rule, cell = tape.rules[j], cells[j]
        room = spare + price(rule, cell.old, nearest(cell, cell.old)) if tape.summed else cap
        snap(rule, cell, room / rule.price if rule.price > 0 else INF)
        if empty(cell):
            return False
    return True


@kernel
def _below(x: float, error: float) -> float:
    return x - (abs(x) * error + 1e-300) if abs(x) < INF else -INF


@kernel
def _above(x: float, error: float) -> float:
    return x + (abs(x) * error + 1e-300) if abs(x) < INF else INF


@kernel
def _confine(cell: Record, lo: float, hi: float) -> None:
    """The cell is a number within one rounding of [lo, hi]."""
    put(cell, max(cell.lo, _below(lo, 4e-16)), min(cell.hi, _above(hi, 4e-16)), False)


@kernel
def _confine_to(cell: Record, w: float, x: float, y: float, z: float) -> None:
    if w == w and x == x and y == y and z == z:
        _confine(cell, min(min(w, x), min(y, z)), max(max(w, x), max(y, z)))


@part
def _invert(code: int, out: Record, a: Record, b: Record) -> None:
    """Confine two finite operands, given their finite result."""
    lo, hi = _below(out.lo, 4e-16), _above(out.hi, 4e-16)
    a_lo, a_hi, b_lo, b_hi = a.lo, a.hi, b.lo, b.hi
    if code == op.ADD:
        _confine(a, lo - b_hi, hi - b_lo)
        _confine(b, lo - a_hi, hi - a_lo)
    elif code == op.SUBTRACT:
        _confine(a, lo + b_lo, hi + b_hi)
        _confine(b, a_lo - hi, a_hi - lo)
    elif code == op.MULTIPLY:
        if b_lo > 0 or b_hi < 0:
            _confine_to(a, lo / b_lo, lo / b_hi, hi / b_lo, hi / b_hi)
        if a_lo > 0 or a_hi < 0:
            _confine_to(b, lo / a_lo, lo / a_hi, hi / a_lo, hi / a_hi)
    elif code == op.DIVIDE or code == op.RATIO:
        if code == op.DIVIDE or lo > 0 or hi < 0 or b_lo > 0 or b_hi < 0:
            _confine_to(a, lo * b_lo, lo * b_hi, hi * b_lo, hi * b_hi)
        if lo > 0 or hi < 0:
            _confine_to(b, a_lo / lo, a_lo / hi, a_hi / lo, a_hi / hi)
    elif code == op.MIN:
        _confine(a, lo, hi if b_lo > hi else INF)
        _confine(b, lo, hi if a_lo > hi else INF)
    elif code == op.MAX:
        _confine(a, lo if b_hi < lo else -INF, hi)
        _confine(b, lo if a_hi < lo else -INF, hi)
    elif code == op.ABS:
        _confine(a, lo if a_lo > -lo else -hi, -lo if a_hi < lo else hi)
    elif code == op.FLOOR:
        _confine(a, np.ceil(out.lo), np.floor(out.hi) + 1)
    elif code == op.SQRT:
        _confine(a, max(lo, 0.0) ** 2, hi**2)
    elif code == op.LOG:
        _confine(a, _below(np.exp(lo), 1e-11), _above(np.exp(hi), 1e-11))
    elif code == op.LOG1P:
        _confine(a, _below(np.expm1(lo), 1e-11), _above(np.expm1(hi), 1e-11))


@part
def _backward(tape: FormulaProgram, cells: Records) -> bool:
    for k in range(len(tape.steps) - 1, -1, -1):
        step = tape.steps[k]
        out, a = cells[step.out], cells[step.a]
        if empty(out):
            return False
        if not finite(out) or step.code == op.NUMBER or step.code == op.OLD:
            continue
        if step.code == op.DERIVE:
            rule = tape.rules[step.out]
            stands_in = holds(out, rule.if_nan) or holds(out, rule.if_posinf) or holds(out, rule.if_neginf)
            if not stands_in and not (holds(out, out.old) and changes(tape, cells, step)[1]):
                put(a, max(a.lo, out.lo), min(a.hi, out.hi), False)
        elif step.code == op.WHEN:
            test, b = cells[step.c], cells[step.b]
            if test.hi <= 0:
                _confine(b, out.lo, out.hi)
            elif test.lo > 0 and not test.nan:
                _confine(a, out.lo, out.hi)
        elif finite(a) and finite(cells[step.b]):
            _invert(step.code, out, a, cells[step.b])
    for j in range(tape.width):  # noqa: SIM110
        if empty(cells[j]):
            return False
    return True


@kernel
def satisfied(check: Record, cells: Records) -> bool:
    """Whether a constraint holds for every value of its sides, as `Constraint.holds` judges it."""
    left, right = cells[check.left], cells[check.right]
    if left.nan or right.nan:
        return False
    if check.comparison == op.BELOW:
        return left.hi < right.lo
    if not (left.hi <= right.lo or left.hi - right.lo <= TOLERANCE * abs(right.lo) < INF):
        return False
    reverse = right.hi <= left.lo or right.hi - left.lo <= TOLERANCE * abs(right.hi) < INF
    return check.comparison == op.AT_MOST or reverse


@kernel
def _impose(check: Record, cells: Records) -> bool:
    left, right = cells[check.left], cells[check.right]
    if left.lo > left.hi or right.lo > right.hi:
        return False
    if check.comparison == op.BELOW and left.lo >= right.hi:
        return False
    error = 0.0 if check.comparison == op.BELOW else 1.001 * TOLERANCE
    lo, hi = _below(left.lo, error), _above(left.hi, error)
    low, high = _below(right.lo, error), _above(right.hi, error)
    if check.comparison != op.EQUAL:
        low, hi = -INF, INF
    put(left, max(left.lo, low), min(left.hi, high), False)
    put(right, max(right.lo, lo), min(right.hi, hi), False)
    return not (empty(left) or empty(right))


@kernel
def _extent(tape: FormulaProgram, cells: Records) -> float:
    total = 0.0
    for j in range(tape.free):
        if cells[j].lo < cells[j].hi:
            total += (cells[j].hi - cells[j].lo) * tape.rules[j].price
    return total


@kernel
def narrow(tape: FormulaProgram, cells: Records, binds: Bools, cap: float, luck: float) -> bool:
    """Shrink the box under the cost `cap`, the formulas and the constraints that bind. False if empty."""
    before = INF
    for turn in range(_ROUNDS):
        if not (_afford(tape, cells, cap) and forward(tape, cells, luck)):
            return False
        for k in range(len(binds)):
            if binds[k] and not _impose(tape.checks[k], cells):
                return False
        if len(tape.steps) == 0 and len(binds) == 0:
            break
        extent = _extent(tape, cells)
        if turn == _ROUNDS - 1 or extent > 0.9 * before:
            break
        if not _backward(tape, cells):
            return False
        before = extent
    # A constraint may have left a free column at a value that no edit can set.
    return len(binds) == 0 or _afford(tape, cells, cap)
