"""Linear bounds: their minimum over a box, and their back-substitution through the rules' formulas.

A linear bound is the sum over registers of slope * (value - net_ref). Derived columns move together with the
free ones. Treating them as independent loses an amount proportional to the box's width. Replacing each
formula by a line and an error interval (a first-order Taylor model) loses only the square.

Both steps are sound: the minimum is over a superset of the valid edits, and each substitution adds the worst
case of its error interval, and an allowance for rounding.
"""

import numpy as np

from redan.search.boxes import program as op
from redan.search.boxes.costs import edit_cost
from redan.search.boxes.intervals import curve, derived_cases, table_range
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.registers import INF, Record, Records, helper, is_finite

# Covers the rounding of the formulas themselves, and of the sums here.
_ERROR = 1e-12
# Products of larger numbers could overflow.
_LARGE = 1e100
# A table gets no slope over an interval of less than this relative width: it would be lost to rounding.
_STEEPEST_TABLE = 1e-6
# Bisections of the Lagrange multiplier of a Euclidean cost. Any multiplier gives a sound bound.
_HALVINGS = 24


@helper
def shared_price(program: FormulaProgram, registers: Records, j: int, distance: float) -> float:
    """The least that each unit of register j's move from the reference point takes from a shared cost.

    A flat price that is still to pay is spread over the `distance` that the column can go.
    """
    reg = registers[j]
    if not program.costs_add or j >= program.n_free or reg.maybe_nan or np.isnan(reg.old):
        return 0.0
    rule = program.rules[j]
    return rule.price + (rule.flat_price / distance if reg.net_ref == reg.old and distance > 0 else 0.0)


@helper
def _lowest_end(reg: Record) -> float:
    """The register's value at which its part of the linear bound is lowest."""
    return reg.net_ref if reg.slope == 0 else reg.net_lo if reg.slope > 0 else reg.net_hi


@helper
def _price_to_end(program: FormulaProgram, registers: Records, j: int) -> float:
    """The `shared_price` of register j's move to its lowest end; 0 if it is there."""
    distance = abs(_lowest_end(registers[j]) - registers[j].net_ref)
    return shared_price(program, registers, j, distance) if distance > 0 else 0.0


@helper
def _spend_sum(program: FormulaProgram, registers: Records, spare_cost: float) -> None:
    """Move each shared `argmin` by a fractional knapsack: the steepest column for its price goes first."""
    while spare_cost > 0:
        best = -1
        steepest = 0.0
        for j in range(program.n_free):
            reg = registers[j]
            if reg.argmin != _lowest_end(reg):
                steepness = abs(reg.slope) / _price_to_end(program, registers, j)
                if steepness > steepest:
                    best = j
                    steepest = steepness
        if best < 0:
            return
        reg = registers[best]
        price = _price_to_end(program, registers, best)
        reg.argmin = _lowest_end(reg)
        cost = abs(reg.argmin - reg.net_ref) * price
        if cost >= spare_cost:
            reg.argmin = reg.net_ref + (-spare_cost if reg.slope > 0 else spare_cost) / price
        spare_cost -= cost


@helper
def _spend_squares(program: FormulaProgram, registers: Records, spare_cost: float, gain: float) -> float:
    """The most that the shared columns can gain under a Euclidean cost, by its Lagrangian relaxation.

    `gain` is what they would gain at their lowest ends. Each `argmin` is left within the cost.
    """
    low = 0.0
    high = gain / spare_cost
    for turn in range(_HALVINGS + 1):
        multiplier = (low + high) / 2 if turn < _HALVINGS else high
        total = spent = 0.0
        for j in range(program.n_free):
            if _price_to_end(program, registers, j) > 0:
                rule = program.rules[j]
                reg = registers[j]
                paid = edit_cost(rule, reg.old, reg.net_ref)
                start = max(paid, rule.flat_price)
                distance = abs(_lowest_end(reg) - reg.net_ref)
                if rule.price > 0:
                    unlimited = (abs(reg.slope) / (2 * multiplier * rule.price) - start) / rule.price
                    distance = min(distance, max(unlimited, 0.0))
                extra = start - paid + rule.price * distance
                term = extra * (extra + 2 * paid)
                reg.argmin = reg.net_ref
                if abs(reg.slope) * distance > multiplier * term:
                    reg.argmin -= np.sign(reg.slope) * distance
                    total += abs(reg.slope) * distance - multiplier * term
                    spent += term
        gain = min(gain, (total + multiplier * spare_cost) * (1 + _ERROR))
        if spent > spare_cost:
            low = multiplier
        else:
            high = multiplier
    return gain


@helper
def minimise_linear(program: FormulaProgram, registers: Records, spare_cost: float) -> float:
    """The least of the linear bound within `spare_cost` of the reference point. Sets each `argmin` there."""
    total = gain = full_cost = 0.0
    for j in range(program.n_moving):
        reg = registers[j]
        reg.argmin = _lowest_end(reg)
        price = _price_to_end(program, registers, j)
        if price > 0:
            gain += reg.slope * (reg.net_ref - reg.argmin)
            full_cost += price * abs(reg.argmin - reg.net_ref)
        elif reg.slope != 0:
            total += reg.slope * (reg.argmin - reg.net_ref)
    if program.squared and 0 < gain < INF and spare_cost > 0:
        return total - _spend_squares(program, registers, spare_cost, gain)
    if program.squared or full_cost <= spare_cost:
        return total - gain
    for j in range(program.n_free):
        if _price_to_end(program, registers, j) > 0:
            registers[j].argmin = registers[j].net_ref
    _spend_sum(program, registers, spare_cost)
    total = 0.0
    for j in range(program.n_moving):
        if registers[j].slope != 0:
            total += registers[j].slope * (registers[j].argmin - registers[j].net_ref)
    return total


@helper
def _magnitude(reg: Record) -> float:
    """The largest absolute value in the register."""
    return max(-reg.lo, reg.hi)


@helper
def _linearise(
    program: FormulaProgram, step: Record, registers: Records
) -> tuple[float, float, float, float]:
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
        if code == op.ROUNDED:
            error = step.number * _magnitude(a) + b.hi
            return 1.0, 0.0, -error, error
        if op.TABLE <= code <= op.RISING_TABLE and a.hi - a.lo > _STEEPEST_TABLE * _magnitude(a):
            slope = (out.hi - out.lo) / (a.hi - a.lo) if code == op.RISING_TABLE else 0.0
            low, high = table_range(program.tables, step, a, slope)
            if high - low < out.hi - out.lo:
                return slope, 0.0, low, high
        if code == op.MULTIPLY:
            error = (a.hi - a.lo) * (b.hi - b.lo) / 4
            return b_mid, a_mid, -a_mid * b_mid - error, -a_mid * b_mid + error
        if (code == op.DIVIDE or code == op.RATIO) and (b.lo > 0 or b.hi < 0):
            error = (out.hi - out.lo) * (b.hi - b.lo) / 4 / abs(b_mid)
            return 1 / b_mid, -out_mid / b_mid, out_mid - error, out_mid + error
        if (code == op.MIN or code == op.MAX) and (a.hi <= b.lo or b.hi <= a.lo):
            first = (a.hi <= b.lo) == (code == op.MIN)
            return 1.0 if first else 0.0, 0.0 if first else 1.0, 0.0, 0.0
        if (code == op.MIN or code == op.MAX) and b.lo == b.hi:
            # Clipping: the chord, and the corner at the constant.
            slope = (out.hi - out.lo) / (a.hi - a.lo)
            chord, corner = out.lo - slope * a.lo, b.lo - slope * b.lo
            return slope, 0.0, min(chord, corner), max(chord, corner)
        if code == op.SQRT and a.lo >= 0 and a.lo < a.hi:
            low, high = a.lo**0.5, a.hi**0.5
            slope = 1 / (low + high)
            return slope, 0.0, low * high * slope, (low + high) / 4
        power = code == op.POWER and b.lo == b.hi and (a.lo >= 0 or (b.lo > 0 and b.lo % 2 == 0))
        if (power or op.EXP <= code <= op.LOG1P) and a.lo < a.hi:
            # A convex or concave curve strays from its chord by at most twice as much as in the middle.
            start, end = curve(code, a.lo, b.lo), curve(code, a.hi, b.lo)
            slope = (end - start) / (a.hi - a.lo)
            low, high = start - slope * a.lo, end - slope * a.hi
            low, high = min(low, high), max(low, high)
            middle = 2 * (curve(code, a_mid, b.lo) - slope * a_mid)
            if abs(slope) < _LARGE:
                return slope, 0.0, min(low, middle - high), max(high, middle - low)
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
            p, q, lo, hi = _linearise(program, step, registers)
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
        if code == op.DERIVE or code == op.ROUNDED:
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
            if p + q == 0:
                # Only the test can be at fault: the box assumes its sign.
                test.looseness += looseness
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
