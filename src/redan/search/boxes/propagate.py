"""Constraint propagation: narrowing a box to the rows that the rules allow within a cost.

This is forward-backward propagation (HC4). Intervals go forward through the formulas, constraints and the
cost cut them, and the cuts go backward to the free columns.

Invariant: no valid edit within the cost is ever cut off. Each step removes only values that break a rule
whatever the other registers hold, and every inverse operation is rounded outward.
"""

import numpy as np

from redan.core.arrays import Bools
from redan.rules.expressions import TOLERANCE
from redan.search.boxes import program as op
from redan.search.boxes.costs import (
    COST_ERROR,
    affordable_change,
    as_cost,
    as_term,
    corner_cost,
    min_cost,
    spare_within,
)
from redan.search.boxes.intervals import derived_cases, propagate_forward, rounded_up, surely_holds
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.registers import (
    INF,
    TINY,
    Record,
    Records,
    contains,
    helper,
    is_empty,
    is_finite,
    set_interval,
)

# Relative errors: of one float64 operation with room to spare, and of undoing a logarithm or a power.
_ONE_ROUNDING = 4e-16
_EXP_ERROR = 1e-11
# Undoing a lower power than this would magnify its rounding beyond _EXP_ERROR.
_LEAST_EXPONENT = 0.1
# Propagation stops after this many rounds, or once a round leaves more than this share of the box.
_ROUNDS = 3
_LEAST_SHRINKAGE = 0.9


@helper
def restrict_to_edits(rule: Record, reg: Record, radius: float) -> None:
    """Keep the recorded value, and the values at most `radius` from it that an edit can set."""
    old = reg.old
    stays = contains(reg, old)
    lo, hi = max(reg.lo, rule.low), min(reg.hi, rule.high)
    if abs(old) < INF:
        lo = max(lo, old - radius if rule.decrease else old)
        hi = min(hi, old + radius if rule.increase else old)
    elif np.isnan(old) and rule.binary and not radius < 1:
        # Filling a missing 0/1 cell with 0 is a decrease, and with 1 an increase.
        lo = lo if rule.decrease else max(lo, 1.0)
        hi = hi if rule.increase else min(hi, 0.0)
    else:
        # Any other cell that is missing or infinite cannot be edited.
        hi = -INF
    if rule.integer:
        lo, hi = np.ceil(lo), np.floor(hi)
    set_interval(reg, lo, hi, stays and np.isnan(old))
    if stays and not np.isnan(old):
        set_interval(reg, min(reg.lo, old), max(reg.hi, old), False)


@helper
def _restrict_to_cost(program: FormulaProgram, registers: Records, cap: float) -> bool:
    """Keep for each free column what `cap` can pay for, given the least that the others cost."""
    cap *= 1 + COST_ERROR
    spare_cost = spare_within(program, cap, min_cost(program, registers))
    if not spare_cost >= 0:
        return False
    for j in range(program.n_free):
        rule = program.rules[j]
        reg = registers[j]
        room = cap
        if program.costs_add:
            room = as_cost(program, spare_cost + as_term(program, corner_cost(rule, reg)))
        restrict_to_edits(rule, reg, affordable_change(rule, room))
        if is_empty(reg):
            return False
    return True


@helper
def _nudge_down(x: float, error: float) -> float:
    """x lowered by a relative `error`. -INF if x is not finite, which bounds nothing."""
    return x - (abs(x) * error + 1e-300) if abs(x) < INF else -INF


@helper
def _nudge_up(x: float, error: float) -> float:
    """x raised by a relative `error`. INF if x is not finite, which bounds nothing."""
    return x + (abs(x) * error + 1e-300) if abs(x) < INF else INF


@helper
def _intersect(reg: Record, lo: float, hi: float) -> None:
    """Keep the numbers within one rounding of [lo, hi]."""
    set_interval(
        reg, max(reg.lo, _nudge_down(lo, _ONE_ROUNDING)), min(reg.hi, _nudge_up(hi, _ONE_ROUNDING)), False
    )


@helper
def _intersect_hull(reg: Record, w: float, x: float, y: float, z: float) -> None:
    """Keep the numbers between the least and the greatest of four, unless one is NaN."""
    if not (np.isnan(w) or np.isnan(x) or np.isnan(y) or np.isnan(z)):
        _intersect(reg, min(min(w, x), min(y, z)), max(max(w, x), max(y, z)))


@helper
def _narrow_operands(code: int, out: Record, a: Record, b: Record) -> None:
    """Narrow two finite operands to the values that can give their finite result."""
    lo, hi = _nudge_down(out.lo, _ONE_ROUNDING), _nudge_up(out.hi, _ONE_ROUNDING)
    a_lo, a_hi, b_lo, b_hi = a.lo, a.hi, b.lo, b.hi
    if code == op.ADD:
        _intersect(a, lo - b_hi, hi - b_lo)
        _intersect(b, lo - a_hi, hi - a_lo)
    elif code == op.SUBTRACT:
        _intersect(a, lo + b_lo, hi + b_hi)
        _intersect(b, a_lo - hi, a_hi - lo)
        # A difference's sign is exact, so the two sides of a test such as when(x - 2, ...) do not overlap.
        least, most = np.nextafter(b_lo, INF) if out.lo > 0 else -INF, b_hi if out.hi <= 0 else INF
        set_interval(a, max(a.lo, least), min(a.hi, most), False)
    elif code == op.MULTIPLY:
        if b_lo > 0 or b_hi < 0:
            _intersect_hull(a, lo / b_lo, lo / b_hi, hi / b_lo, hi / b_hi)
        if a_lo > 0 or a_hi < 0:
            _intersect_hull(b, lo / a_lo, lo / a_hi, hi / a_lo, hi / a_hi)
    elif code == op.DIVIDE or code == op.RATIO:
        if code == op.DIVIDE or lo > 0 or hi < 0 or b_lo > 0 or b_hi < 0:
            _intersect_hull(a, lo * b_lo, lo * b_hi, hi * b_lo, hi * b_hi)
        if lo > 0 or hi < 0:
            _intersect_hull(b, a_lo / lo, a_lo / hi, a_hi / lo, a_hi / hi)
    elif code == op.MIN:
        _intersect(a, lo, hi if b_lo > hi else INF)
        _intersect(b, lo, hi if a_lo > hi else INF)
    elif code == op.MAX:
        _intersect(a, lo if b_hi < lo else -INF, hi)
        _intersect(b, lo if a_hi < lo else -INF, hi)
    elif code == op.ABS:
        _intersect(a, lo if a_lo > -lo else -hi, -lo if a_hi < lo else hi)
    elif code == op.FLOOR:
        _intersect(a, np.ceil(out.lo), np.floor(out.hi) + 1)
    elif code == op.SQRT:
        _intersect(a, max(lo, 0.0) ** 2, hi**2)
    elif code == op.POWER and b_lo == b_hi >= _LEAST_EXPONENT:
        most = _nudge_up(max(-lo, hi) ** (1 / b_lo), _EXP_ERROR)
        _intersect(a, _nudge_down(max(lo, 0.0) ** (1 / b_lo), _EXP_ERROR) if a_lo >= 0 else -most, most)
    elif code == op.EXP:
        _intersect(a, np.log(max(lo, 0.0)) - _EXP_ERROR, np.log(hi) + _EXP_ERROR)
    elif code == op.LOG:
        _intersect(a, _nudge_down(np.exp(lo), _EXP_ERROR), _nudge_up(np.exp(hi), _EXP_ERROR))
    elif code == op.LOG1P:
        _intersect(a, _nudge_down(np.expm1(lo), _EXP_ERROR), _nudge_up(np.expm1(hi), _EXP_ERROR))


@helper
def _propagate_backward(program: FormulaProgram, registers: Records) -> bool:
    """Narrow each step's operands by its result, last step first. False if a register becomes empty."""
    for k in range(len(program.steps) - 1, -1, -1):
        step = program.steps[k]
        out = registers[step.out]
        a = registers[step.a]
        if is_empty(out):
            return False
        if not is_finite(out) or step.code == op.NUMBER or step.code == op.OLD:
            continue
        if step.code == op.DERIVE:
            # The column equals its formula, unless it keeps its recorded value or stands in for an x / 0.
            rule = program.rules[step.out]
            stands_in = (
                contains(out, rule.if_nan) or contains(out, rule.if_posinf) or contains(out, rule.if_neginf)
            )
            if not stands_in and not (contains(out, out.old) and derived_cases(program, registers, step)[1]):
                set_interval(a, max(a.lo, out.lo), min(a.hi, out.hi), False)
        elif step.code == op.ROUNDED:
            # Twice the errors, measured from the result, cover those measured from the operand.
            relative, absolute = 2 * step.number, 2 * registers[step.b].hi
            lo, hi = -rounded_up(-out.lo, relative, absolute), rounded_up(out.hi, relative, absolute)
            set_interval(a, max(a.lo, lo), min(a.hi, hi), False)
        elif step.code == op.WHEN:
            test = registers[step.c]
            b = registers[step.b]
            if test.hi <= 0:
                _intersect(b, out.lo, out.hi)
            elif test.lo > 0 and not test.maybe_nan:
                _intersect(a, out.lo, out.hi)
            elif b.hi < out.lo or b.lo > out.hi:
                # Only the first branch can give the result.
                set_interval(test, max(test.lo, TINY), test.hi, False)
                _intersect(a, out.lo, out.hi)
        elif op.AT_MOST <= step.code <= op.EQUAL:
            if out.lo > 0 and not _narrow_sides(step.code, a, registers[step.b]):
                return False
        elif is_finite(a) and is_finite(registers[step.b]):
            _narrow_operands(step.code, out, a, registers[step.b])
    for j in range(program.n_columns):  # noqa: SIM110
        if is_empty(registers[j]):
            return False
    return True


@helper
def satisfied(constraint: Record, registers: Records) -> bool:
    """Whether a constraint holds for every value of its sides, as `Constraint.holds` judges it."""
    return surely_holds(constraint.comparison, registers[constraint.left], registers[constraint.right])


@helper
def _narrow_sides(comparison: int, left: Record, right: Record) -> bool:
    """Narrow each side of a comparison by the other. False if it cannot hold."""
    if left.lo > left.hi or right.lo > right.hi:
        return False
    if comparison == op.BELOW and left.lo >= right.hi:
        return False
    error = 0.0 if comparison == op.BELOW else 1.001 * TOLERANCE
    lo, hi = _nudge_down(left.lo, error), _nudge_up(left.hi, error)
    low, high = _nudge_down(right.lo, error), _nudge_up(right.hi, error)
    if comparison != op.EQUAL:
        low = -INF
        hi = INF
    set_interval(left, max(left.lo, low), min(left.hi, high), False)
    set_interval(right, max(right.lo, lo), min(right.hi, hi), False)
    return not (is_empty(left) or is_empty(right))


@helper
def _priced_width(program: FormulaProgram, registers: Records) -> float:
    """The size of the box in units of cost, by which progress is measured."""
    total = 0.0
    for j in range(program.n_free):
        if registers[j].lo < registers[j].hi:
            total += (registers[j].hi - registers[j].lo) * program.rules[j].price
    return total


@helper
def narrow(
    program: FormulaProgram, registers: Records, binding: Bools, cap: float, range_share: float
) -> bool:
    """Narrow the box by the cost `cap`, the formulas and the `binding` constraints. False if it is empty.

    `range_share` is as in `propagate_forward`.
    """
    before = INF
    for turn in range(_ROUNDS):
        if not (
            _restrict_to_cost(program, registers, cap) and propagate_forward(program, registers, range_share)
        ):
            return False
        for k in range(len(binding)):
            constraint = program.constraints[k]
            left, right = registers[constraint.left], registers[constraint.right]
            if binding[k] and not _narrow_sides(constraint.comparison, left, right):
                return False
        if len(program.steps) == 0 and len(binding) == 0:
            break
        extent = _priced_width(program, registers)
        if turn == _ROUNDS - 1 or extent > _LEAST_SHRINKAGE * before:
            break
        if not _propagate_backward(program, registers):
            return False
        before = extent
    # A constraint may have left a free column at a value that no edit can set.
    return len(binding) == 0 or _restrict_to_cost(program, registers, cap)
