"""Linear bounds: their minimum over a box, and their back-substitution through the rules' formulas.

A linear bound is the sum over registers of slope * (value - net_ref). Derived columns move together with the
free ones. Treating them as independent loses an amount proportional to the box's width. Replacing each
formula by a line and an error interval (a first-order Taylor model) loses only the square.

Both steps are sound: the minimum is over a superset of the valid edits, and each substitution adds the worst
case of its error interval, and an allowance for rounding.
"""

from redan.search.boxes import program as op
from redan.search.boxes.intervals import derived_cases
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.registers import INF, Record, Records, helper, is_finite

# Covers the rounding of the formulas themselves, and of the sums here.
_ERROR = 1e-12
# Products of larger numbers could overflow.
_LARGE = 1e100


@helper
def shares_budget(program: FormulaProgram, registers: Records, j: int) -> bool:
    """Whether moving register j from the reference point uses up a cost that it shares with others."""
    return (
        program.costs_add and j < program.n_free and program.rules[j].price > 0 and not registers[j].maybe_nan
    )


@helper
def minimise_linear(program: FormulaProgram, registers: Records, spare_cost: float) -> float:
    """The least of the linear bound within `spare_cost` of the reference point. Sets each `argmin` there."""
    total = 0.0
    full_cost = 0.0
    for j in range(program.n_moving):
        reg = registers[j]
        reg.argmin = reg.net_ref if reg.slope == 0 else reg.net_lo if reg.slope > 0 else reg.net_hi
        if reg.argmin != reg.net_ref and shares_budget(program, registers, j):
            full_cost += abs(reg.argmin - reg.net_ref) * program.rules[j].price
    if full_cost > spare_cost:
        for j in range(program.n_free):
            if shares_budget(program, registers, j):
                registers[j].argmin = registers[j].net_ref
    # A fractional knapsack: the steepest cell for its price goes first.
    while full_cost > spare_cost > 0:
        best = -1
        steepest = 0.0
        for j in range(program.n_free):
            reg = registers[j]
            end = reg.net_lo if reg.slope > 0 else reg.net_hi
            if (
                reg.argmin != end
                and shares_budget(program, registers, j)
                and abs(reg.slope) / program.rules[j].price > steepest
            ):
                best = j
                steepest = abs(reg.slope) / program.rules[j].price
        if best < 0:
            break
        reg = registers[best]
        price = program.rules[best].price
        reg.argmin = reg.net_lo if reg.slope > 0 else reg.net_hi
        cost = abs(reg.argmin - reg.net_ref) * price
        if cost >= spare_cost:
            reg.argmin = reg.net_ref + (-spare_cost if reg.slope > 0 else spare_cost) / price
            break
        spare_cost -= cost
    for j in range(program.n_moving):
        if registers[j].slope != 0:
            total += registers[j].slope * (registers[j].argmin - registers[j].net_ref)
    return total


@helper
def _magnitude(reg: Record) -> float:
    """The largest absolute value in the register."""
    return max(-reg.lo, reg.hi)


@helper
def _linearise(step: Record, registers: Records) -> tuple[float, float, float, float]:
    """(p, q, lo, hi) such that the step's result, less p * a + q * b, is within [lo, hi] over the box."""
    code = step.code
    out = registers[step.out]
    a = registers[step.a]
    b = registers[step.b]
    if code == op.WHEN:
        test = registers[step.c]
        if test.lo > 0 and not test.maybe_nan and is_finite(a):
            return 1.0, 0.0, 0.0, 0.0
        if test.hi <= 0 and is_finite(b):
            return 0.0, 1.0, 0.0, 0.0
    elif is_finite(out) and is_finite(a) and is_finite(b) and out.lo < out.hi:
        if max(_magnitude(out), max(_magnitude(a), _magnitude(b))) > _LARGE:
            return 0.0, 0.0, out.lo, out.hi
        a_mid = (a.lo + a.hi) / 2
        b_mid = (b.lo + b.hi) / 2
        out_mid = (out.lo + out.hi) / 2
        if code == op.ADD or code == op.SUBTRACT:
            return 1.0, 1.0 if code == op.ADD else -1.0, 0.0, 0.0
        if code == op.MULTIPLY:
            error = (a.hi - a.lo) * (b.hi - b.lo) / 4
            return b_mid, a_mid, -a_mid * b_mid - error, -a_mid * b_mid + error
        if (code == op.DIVIDE or code == op.RATIO) and (b.lo > 0 or b.hi < 0):
            error = (out.hi - out.lo) * (b.hi - b.lo) / 4 / abs(b_mid)
            return 1 / b_mid, -out_mid / b_mid, out_mid - error, out_mid + error
        if (code == op.MIN or code == op.MAX) and (a.hi <= b.lo or b.hi <= a.lo):
            first = (a.hi <= b.lo) == (code == op.MIN)
            return 1.0 if first else 0.0, 0.0 if first else 1.0, 0.0, 0.0
        if code == op.SQRT and a.lo >= 0 and a.lo < a.hi:
            low, high = a.lo**0.5, a.hi**0.5
            slope = 1 / (low + high)
            return slope, 0.0, low * high * slope, (low + high) / 4
    return 0.0, 0.0, out.lo, out.hi


@helper
def back_substitute(program: FormulaProgram, registers: Records, unedited: Records) -> float:
    """Move the slopes from derived columns to free ones, and add each step's error to its `looseness`.

    Returns a constant c such that the old linear bound is at least c plus the new one.
    """
    total = 0.0
    for j in range(program.n_columns):
        if registers[j].slope != 0:
            term = registers[j].slope * registers[j].net_ref
            total -= term + _ERROR * abs(term)
    for k in range(len(program.steps) - 1, -1, -1):
        step = program.steps[k]
        out = registers[step.out]
        a = registers[step.a]
        slope = out.slope
        if slope == 0:
            continue
        out.slope = 0.0
        if step.code == op.DERIVE:
            p, q, lo, hi = 0.0, 0.0, out.net_lo, out.net_hi
            if is_finite(out) and is_finite(a) and out.lo < out.hi:
                formula = unedited[step.a]
                if not derived_cases(program, registers, step)[1]:
                    p, lo, hi = 1.0, 0.0, 0.0
                elif is_finite(formula) and abs(out.old) < INF:
                    # Where nothing is edited, the recorded value stands in for the formula's.
                    low, high = min(out.old - formula.hi, 0.0), max(out.old - formula.lo, 0.0)
                    if high - low < hi - lo:
                        p, lo, hi = 1.0, low, high
        else:
            p, q, lo, hi = _linearise(step, registers)
        size = max(-lo, hi)
        if p != 0:
            a.slope += slope * p
            size += abs(p) * _magnitude(a)
        if q != 0:
            registers[step.b].slope += slope * q
            size += abs(q) * _magnitude(registers[step.b])
        total += min(slope * lo, slope * hi) - _ERROR * abs(slope) * size
        out.looseness += abs(slope) * (hi - lo)
    for j in range(program.n_columns):
        if registers[j].slope != 0:
            term = registers[j].slope * registers[j].net_ref
            total += term - _ERROR * abs(term)
    return total


@helper
def _width(reg: Record) -> float:
    """The length of the register's interval. The choice between a number and NaN adds 1."""
    length = min(reg.hi - reg.lo, _LARGE) if reg.lo < reg.hi else 0.0
    return length + 1 if reg.maybe_nan and reg.lo <= reg.hi else length


@helper
def pass_looseness_back(program: FormulaProgram, registers: Records) -> None:
    """Pass each formula's `looseness` on to its operands, by their shares in its width.

    The part that is due to a `between` is dropped, since no free column can narrow that.
    """
    for k in range(len(program.steps) - 1, -1, -1):
        step = program.steps[k]
        code = step.code
        out = registers[step.out]
        a = registers[step.a]
        looseness = min(out.looseness, _LARGE)
        out.looseness = 0.0
        if not looseness > 0 or code == op.NUMBER or code == op.OLD:
            continue
        if code == op.DERIVE:
            a.looseness += looseness
            continue
        b = registers[step.b]
        p, q = _width(a), _width(b)
        if code == op.WHEN:
            test = registers[step.c]
            if test.hi > 0 and (test.lo <= 0 or test.maybe_nan):
                test.looseness += looseness
                test.split_gain += looseness if step.c >= program.n_columns else 0.0
                continue
            p, q = (p, 0.0) if test.hi > 0 else (0.0, q)
        elif op.MULTIPLY <= code <= op.RATIO:
            p, q = (
                p / (min(abs(_magnitude(a)), _LARGE) + 1e-300),
                q / (min(abs(_magnitude(b)), _LARGE) + 1e-300),
            )
        elif code == op.BETWEEN and _width(out) > p + q:
            looseness *= (p + q) / _width(out)
        if p + q > 0:
            a.looseness += looseness * (p / (p + q))
            b.looseness += looseness * (q / (p + q))
