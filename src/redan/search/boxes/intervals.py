"""Interval arithmetic: carrying a box of the free columns forward through the rules' formulas.

Invariant: for every row in the box, each register's interval holds the value that the referee computes for
that row, in float64. It need not hold the real-number value. IEEE operations are monotone, so rounding each
end as the formula itself would is exact, and a single point stays a single point. Only logarithms and powers,
on which libraries differ, are widened.

A helper that returns (lo, hi, maybe_nan) returns such an interval.
"""

import numpy as np

from redan.core.arrays import Floats
from redan.rules.expressions import TOLERANCE
from redan.search.boxes import program as op
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.registers import (
    HUGE,
    INF,
    TINY,
    Record,
    Records,
    contains,
    helper,
    is_empty,
    is_single,
    set_interval,
    set_value,
)

# The relative error allowed to a logarithm or a power: 8 units in the last place.
_LOG_ERROR = 2.0**-49
# A relative error above the first is that of float32, whose largest number is a little above the second.
_LEAST_SINGLE_ERROR, _LARGEST_SINGLE = 1e-8, 3e38
# A rising table is bounded from at most this many runs of its points.
_TABLE_RUNS = 64


@helper
def _corners(w: float, x: float, y: float, z: float) -> tuple[float, float, bool]:
    """The hull of an operation's results at the four corners of its operands."""
    if np.isnan(w) and np.isnan(x) and np.isnan(y) and np.isnan(z):
        return INF, -INF, True
    if np.isnan(w) or np.isnan(x) or np.isnan(y) or np.isnan(z):
        return -INF, INF, True
    return min(min(w, x), min(y, z)), max(max(w, x), max(y, z)), False


@helper
def _quotients(a: Record, low: float, high: float) -> tuple[float, float, bool]:
    """a / b for b in [low, high], which lies on one side of 0."""
    if low > high:
        return INF, -INF, False
    if (a.lo == -INF or a.hi == INF) and (low == -INF or high == INF):
        return -INF, INF, True
    return _corners(a.lo / low, a.lo / high, a.hi / low, a.hi / high)


@helper
def _divide(a: Record, b: Record) -> tuple[float, float, bool]:
    """a / b over the values of b other than 0."""
    lo, hi, maybe_nan = _quotients(a, max(b.lo, TINY), b.hi)
    low, high, other = _quotients(a, b.lo, min(b.hi, -TINY))
    return min(lo, low), max(hi, high), maybe_nan or other


@helper
def _widened(lo: float, hi: float) -> tuple[float, float]:
    """[lo, hi] with room for another library's logarithm or power."""
    return lo * (1 - np.sign(lo) * _LOG_ERROR), hi * (1 + np.sign(hi) * _LOG_ERROR)


@helper
def _magnitude_powers(low: float, high: float, b: Record) -> tuple[float, float]:
    """a ** b for a in [low, high], at or above 0. There it is monotone in each operand."""
    low, high = abs(low), abs(high)
    lo, hi, _ = _corners(low**b.lo, low**b.hi, high**b.lo, high**b.hi)
    return _widened(lo, hi)


@helper
def _power(a: Record, b: Record) -> tuple[float, float, bool]:
    """a ** b. For a negative base it is a number only where the exponent is whole."""
    lo, hi = _magnitude_powers(max(a.lo, 0.0), a.hi, b) if a.hi >= 0 else (INF, -INF)
    if a.lo >= 0:
        return lo, hi, False
    low, high = _magnitude_powers(min(a.hi, -TINY), a.lo, b)
    if b.lo < b.hi or abs(b.lo) == INF or (a.lo == -INF and b.lo % 1 != 0):
        return -high, max(hi, high), True
    if b.lo % 1 != 0:
        return lo, hi, True
    if b.lo % 2 != 0:
        low, high = -high, -low
    return min(lo, low), max(hi, high), False


@helper
def surely_holds(comparison: int, left: Record, right: Record) -> bool:
    """Whether a comparison holds for every value of its sides, as `Constraint.holds` judges it."""
    if left.maybe_nan or right.maybe_nan:
        return False
    if comparison == op.BELOW:
        return left.hi < right.lo
    if not (left.hi <= right.lo or left.hi - right.lo <= TOLERANCE * abs(right.lo) < INF):
        return False
    reverse = right.hi <= left.lo or right.hi - left.lo <= TOLERANCE * abs(right.hi) < INF
    return comparison == op.AT_MOST or reverse


@helper
def _surely_fails(comparison: int, left: Record, right: Record) -> bool:
    """Whether a comparison holds for no value of its sides."""
    if left.lo > left.hi or right.lo > right.hi:
        return True
    if comparison == op.BELOW:
        return left.lo >= right.hi
    if left.lo - right.hi > 1.001 * TOLERANCE * abs(right.hi):
        return True
    return comparison == op.EQUAL and right.lo - left.hi > 1.001 * TOLERANCE * abs(right.lo)


@helper
def _binary(code: int, a: Record, b: Record) -> tuple[float, float, bool]:
    """The operation over the numbers in two registers that both hold some."""
    if code == op.ADD:
        return _corners(a.lo + b.lo, a.lo + b.hi, a.hi + b.lo, a.hi + b.hi)
    if code == op.SUBTRACT:
        return _corners(a.lo - b.lo, a.lo - b.hi, a.hi - b.lo, a.hi - b.hi)
    if code == op.MULTIPLY:
        unbounded = a.lo == -INF or a.hi == INF or b.lo == -INF or b.hi == INF
        if unbounded and (a.lo <= 0 <= a.hi or b.lo <= 0 <= b.hi):
            return -INF, INF, True
        return _corners(a.lo * b.lo, a.lo * b.hi, a.hi * b.lo, a.hi * b.hi)
    if code == op.MIN:
        return min(a.lo, b.lo), min(a.hi, b.hi), False
    if code == op.MAX:
        return max(a.lo, b.lo), max(a.hi, b.hi), False
    if code == op.BETWEEN:
        return min(a.lo, b.lo), max(a.hi, b.hi), False
    if code == op.POWER:
        return _power(a, b)
    lo, hi, maybe_nan = _divide(a, b)
    if code == op.DIVIDE and b.lo <= 0 <= b.hi:
        if a.hi > 0:
            hi = INF
        if a.lo < 0:
            lo = -INF
        maybe_nan = maybe_nan or a.lo <= 0 <= a.hi
    return lo, hi, maybe_nan


@helper
def curve(code: int, x: float, exponent: float) -> float:
    """POWER, EXP, LOG or LOG1P at one value."""
    if code == op.POWER:
        return x**exponent
    if code == op.EXP:
        return np.exp(x)
    return np.log(x) if code == op.LOG else np.log1p(x)


@helper
def _unary(code: int, a: Record) -> tuple[float, float, bool]:
    """The operation over the numbers in a register that holds some."""
    if code == op.ABS:
        return max(max(a.lo, -a.hi), 0.0), max(-a.lo, a.hi), False
    if code == op.FLOOR:
        return np.floor(a.lo), np.floor(a.hi), False
    start = -INF if code == op.EXP else -1.0 if code == op.LOG1P else 0.0
    if a.hi < start:
        return INF, -INF, True
    lo, hi = max(a.lo, start), a.hi
    if code == op.SQRT:
        return np.sqrt(lo), np.sqrt(hi), a.lo < start
    lo, hi = _widened(curve(code, lo, 0.0), curve(code, hi, 0.0))
    return lo, hi, a.lo < start


@helper
def rounded_up(x: float, relative: float, absolute: float) -> float:
    """The most that a library makes of x, given its errors. One that works in float32 overflows early."""
    if relative > _LEAST_SINGLE_ERROR and x > _LARGEST_SINGLE:
        return INF
    return x + relative * abs(x) + absolute if abs(x) < INF else x


@helper
def _interpolate_table(xs: Floats, ys: Floats, x: float) -> tuple[int, float]:
    """The number of a table's points at or below x, and its value at x."""
    count, most = 0, len(xs)
    while count < most:
        middle = (count + most) // 2
        count, most = (middle + 1, most) if xs[middle] <= x else (count, middle)
    k = max(count - 1, 0)
    if 0 < count < len(xs):
        return count, ys[k] + (ys[count] - ys[k]) * ((x - xs[k]) / (xs[count] - xs[k]))
    return count, ys[k]


@helper
def table_range(tables: Floats, step: Record, a: Record, slope: float) -> tuple[float, float]:
    """Bounds on table(x) - slope * x for x in the register. `slope` is at least 0 if the table rises.

    The extremes lie at the ends or at points of the table. A rising table's points are taken in runs: none
    is above its run's last, or left of its first.
    """
    stop = step.c + int(step.number)
    xs, ys = tables[0, step.c : stop], tables[1, step.c : stop]
    first, start = _interpolate_table(xs, ys, a.lo)
    last, end = _interpolate_table(xs, ys, a.hi)
    if slope != 0:
        start, end = start - slope * a.lo, end - slope * a.hi
    lo, hi = min(start, end), max(start, end)
    rises = step.code == op.RISING_TABLE
    if slope != 0 or not rises:
        run = 1 + (last - first) // _TABLE_RUNS if rises else 1
        for k in range(first, last, run):
            right = min(k + run, last) - 1
            lo, hi = min(lo, ys[k] - slope * xs[right]), max(hi, ys[right] - slope * xs[k])
    return lo, hi


@helper
def derived_cases(program: FormulaProgram, registers: Records, step: Record) -> tuple[bool, bool]:
    """For a DERIVE step: whether some row of the box recomputes the column, and whether some keeps it."""
    if step.number:
        return True, False
    recomputed = False
    kept = True
    for k in range(step.b, step.c):
        reg = registers[program.inputs[k]]
        stays = contains(reg, reg.old)
        kept = kept and stays
        recomputed = recomputed or not (stays and is_single(reg))
    return recomputed, kept


@helper
def _derive(program: FormulaProgram, registers: Records, step: Record) -> tuple[float, float, bool]:
    """For a DERIVE step, the column's values: its formula's within its bounds, and its recorded one."""
    formula = registers[step.a]
    rule = program.rules[step.out]
    old = registers[step.out].old
    recomputed, kept = derived_cases(program, registers, step)
    lo, hi, maybe_nan = INF, -INF, False
    if recomputed:
        if max(formula.lo, rule.low) <= min(formula.hi, rule.high):
            lo, hi = max(formula.lo, rule.low), min(formula.hi, rule.high)
        for possible, recorded in (
            (formula.maybe_nan, rule.if_nan),
            (formula.hi == INF, rule.if_posinf),
            (formula.lo == -INF, rule.if_neginf),
        ):
            if possible and not np.isnan(recorded):
                lo, hi = min(lo, recorded), max(hi, recorded)
            maybe_nan = maybe_nan or (possible and np.isnan(recorded))
        # A value outside the column's bounds is allowed where it is the recorded one.
        kept = kept or (abs(old) <= HUGE and contains(formula, old))
    if kept and not np.isnan(old):
        lo, hi = min(lo, old), max(hi, old)
    return lo, hi, maybe_nan or (kept and np.isnan(old))


@helper
def propagate_forward(program: FormulaProgram, registers: Records, range_share: float) -> bool:
    """Compute every formula from the free columns. False if no consistent row is left.

    A derived column keeps only the values that it held before, so `reset_derived` must come first unless it
    is meant to be confined. A `between` stands for all its values if `range_share` is NaN, and otherwise for
    the one at that share of its width.
    """
    for step in program.steps:
        code = step.code
        out = registers[step.out]
        a = registers[step.a]
        # Only an operation on two operands has a register in `step.b`.
        b = registers[step.b if code < op.ABS else 0]
        if code == op.NUMBER:
            set_value(out, step.number)
        elif code == op.OLD:
            set_value(out, a.old)
        elif code == op.DERIVE:
            lo, hi, maybe_nan = _derive(program, registers, step)
            set_interval(out, max(lo, out.lo), min(hi, out.hi), maybe_nan and out.maybe_nan)
            if is_empty(out):
                return False
        elif code == op.WHEN:
            test = registers[step.c]
            if test.sign > 0:
                set_interval(test, max(test.lo, TINY), test.hi, False)
            elif test.sign < 0:
                set_interval(test, test.lo, min(test.hi, 0.0), test.maybe_nan)
            if is_empty(test):
                return False
            set_interval(out, INF, -INF, False)
            if test.hi > 0:
                set_interval(out, a.lo, a.hi, a.maybe_nan)
            if test.lo <= 0 or test.maybe_nan:
                set_interval(out, min(out.lo, b.lo), max(out.hi, b.hi), out.maybe_nan or b.maybe_nan)
        elif op.AT_MOST <= code <= op.EQUAL:
            set_interval(out, 1.0 * surely_holds(code, a, b), 1.0 - _surely_fails(code, a, b), False)
        elif code == op.ROUNDED:
            lo, hi = -rounded_up(-a.lo, step.number, b.hi), rounded_up(a.hi, step.number, b.hi)
            set_interval(out, lo, hi, a.maybe_nan)
        elif code >= op.TABLE:
            lo, hi = table_range(program.tables, step, a, 0.0) if a.lo <= a.hi else (INF, -INF)
            set_interval(out, lo, hi, a.maybe_nan)
        elif code >= op.ABS:
            lo, hi, maybe_nan = _unary(code, a) if a.lo <= a.hi else (INF, -INF, True)
            set_interval(out, lo, hi, maybe_nan or a.maybe_nan)
        else:
            lo, hi, maybe_nan = _binary(code, a, b) if a.lo <= a.hi and b.lo <= b.hi else (INF, -INF, False)
            if code == op.BETWEEN and not np.isnan(range_share) and -INF < lo <= hi < INF:
                lo, hi = a.lo + range_share * (b.lo - a.lo), a.hi + range_share * (b.hi - a.hi)
                lo, hi = min(lo, hi), max(lo, hi)
            missing = a.maybe_nan or b.maybe_nan
            if code == op.RATIO and b.lo <= 0 <= b.hi:
                lo, hi, missing = min(lo, 0.0), max(hi, 0.0), b.maybe_nan or (a.maybe_nan and b.lo < b.hi)
            set_interval(out, lo, hi, maybe_nan or missing)
    return True


@helper
def reset_derived(program: FormulaProgram, registers: Records) -> None:
    """Let the derived columns take any value."""
    for j in range(program.n_free, program.n_moving):
        set_interval(registers[j], -INF, INF, True)


@helper
def load_row(program: FormulaProgram, registers: Records, row: Floats) -> None:
    """Set the registers to an unedited row, and compute its formulas."""
    for j in range(program.n_columns):
        registers[j].old = row[j]
        set_value(registers[j], row[j])
    for j in program.conditions:
        registers[j].sign = 0.0
    propagate_forward(program, registers, np.nan)
