"""Carrying intervals through formulas.

The intervals enclose what float64 arithmetic gives, not the real numbers. IEEE operations are monotone,
so rounding each end as the formula itself would is exact, and a single point stays a single point.
Only logarithms, on which libraries differ, are widened.
"""

import numpy as np

from redan.search.boxes import program as op
from redan.search.boxes.cells import HUGE, INF, TINY, Record, Records, empty, holds, kernel, pin, put, single
from redan.search.boxes.program import FormulaProgram

_LOG_ERROR = 2.0**-49


@kernel
def _corners(w: float, x: float, y: float, z: float) -> tuple[float, float, bool]:
    if w != w or x != x or y != y or z != z:
        everything = w == w or x == x or y == y or z == z
        return (-INF, INF, True) if everything else (INF, -INF, True)
    return min(min(w, x), min(y, z)), max(max(w, x), max(y, z)), False


@kernel
def _quotients(a: Record, low: float, high: float) -> tuple[float, float, bool]:
    if low > high:
        return INF, -INF, False
    if (a.lo == -INF or a.hi == INF) and (low == -INF or high == INF):
        return -INF, INF, True
    return _corners(a.lo / low, a.lo / high, a.hi / low, a.hi / high)


@kernel
def _divide(a: Record, b: Record) -> tuple[float, float, bool]:
    """a / b over the values of b other than 0."""
    lo, hi, nan = _quotients(a, max(b.lo, TINY), b.hi)
    low, high, other = _quotients(a, b.lo, min(b.hi, -TINY))
    return min(lo, low), max(hi, high), nan or other


@kernel
def _binary(code: int, a: Record, b: Record) -> tuple[float, float, bool]:
    """The operation over the numbers in two cells that both hold some."""
    if code == op.ADD:
        return _corners(a.lo + b.lo, a.lo + b.hi, a.hi + b.lo, a.hi + b.hi)
    if code == op.SUBTRACT:
        return _corners(a.lo - b.lo, a.lo - b.hi, a.hi - b.lo, a.hi - b.hi)
    if code == op.MULTIPLY:
        endless = a.lo == -INF or a.hi == INF or b.lo == -INF or b.hi == INF
        if endless and (a.lo <= 0 <= a.hi or b.lo <= 0 <= b.hi):
            return -INF, INF, True
        return _corners(a.lo * b.lo, a.lo * b.hi, a.hi * b.lo, a.hi * b.hi)
    if code == op.MIN:
        return min(a.lo, b.lo), min(a.hi, b.hi), False
    if code == op.MAX:
        return max(a.lo, b.lo), max(a.hi, b.hi), False
    if code == op.BETWEEN:
        return min(a.lo, b.lo), max(a.hi, b.hi), False
    lo, hi, nan = _divide(a, b)
    if code == op.DIVIDE and b.lo <= 0 <= b.hi:
        if a.hi > 0:
            hi = INF
        if a.lo < 0:
            lo = -INF
        nan = nan or a.lo <= 0 <= a.hi
    return lo, hi, nan


@kernel
def _unary(code: int, a: Record) -> tuple[float, float, bool]:
    if code == op.ABS:
        return max(max(a.lo, -a.hi), 0.0), max(-a.lo, a.hi), False
    if code == op.FLOOR:
        return np.floor(a.lo), np.floor(a.hi), False
    start = -1.0 if code == op.LOG1P else 0.0
    if a.hi < start:
        return INF, -INF, True
    lo, hi = max(a.lo, start), a.hi
    if code == op.SQRT:
        return np.sqrt(lo), np.sqrt(hi), a.lo < start
    lo, hi = (np.log(lo), np.log(hi)) if code == op.LOG else (np.log1p(lo), np.log1p(hi))
    return lo * (1 - np.sign(lo) * _LOG_ERROR), hi * (1 + np.sign(hi) * _LOG_ERROR), a.lo < start


@kernel
def changes(tape: FormulaProgram, cells: Records, step: Record) -> tuple[bool, bool]:
    """Whether a derived column may be recomputed, and whether it may keep its recorded value."""
    recomputed, kept = False, True
    for k in range(step.b, step.c):
        cell = cells[tape.inputs[k]]
        stays = holds(cell, cell.old)
        kept = kept and stays
        recomputed = recomputed or not (stays and single(cell))
    return recomputed, kept


@kernel
def _derive(tape: FormulaProgram, cells: Records, step: Record) -> tuple[float, float, bool]:
    formula, rule, old = cells[step.a], tape.rules[step.out], cells[step.out].old
    recomputed, kept = changes(tape, cells, step)
    lo, hi, nan = INF, -INF, False
    if recomputed:
        if max(formula.lo, rule.low) <= min(formula.hi, rule.high):
            lo, hi = max(formula.lo, rule.low), min(formula.hi, rule.high)
        for possible, recorded in (
            (formula.nan, rule.if_nan),
            (formula.hi == INF, rule.if_posinf),
            (formula.lo == -INF, rule.if_neginf),
        ):
            if possible and recorded == recorded:
                lo, hi = min(lo, recorded), max(hi, recorded)
            nan = nan or (possible and recorded != recorded)
        # A value outside the column's bounds is allowed where it is the recorded one.
        kept = kept or (abs(old) <= HUGE and holds(formula, old))
    if kept and old == old:
        lo, hi = min(lo, old), max(hi, old)
    return lo, hi, nan or (kept and old != old)


@kernel
def forward(tape: FormulaProgram, cells: Records, luck: float) -> bool:
    """Compute every formula from the free columns. False if no consistent row is left.

    A derived column keeps only the values that it held before, so `release` must come first unless it
    is meant to be confined. A range stands for all its values if `luck` is NaN, and otherwise for the
    one at that share of its width.
    """
    for step in tape.steps:
        code, out, a, b = (
            step.code,
            cells[step.out],
            cells[step.a],
            cells[step.b if step.code < op.ABS else 0],
        )
        if code == op.NUMBER:
            pin(out, step.number)
        elif code == op.OLD:
            pin(out, a.old)
        elif code == op.DERIVE:
            lo, hi, nan = _derive(tape, cells, step)
            put(out, max(lo, out.lo), min(hi, out.hi), nan and out.nan)
            if empty(out):
                return False
        elif code == op.WHEN:
            test = cells[step.c]
            if test.side > 0:
                put(test, max(test.lo, TINY), test.hi, False)
            elif test.side < 0:
                put(test, test.lo, min(test.hi, 0.0), test.nan)
            if empty(test):
                return False
            put(out, INF, -INF, False)
            if test.hi > 0:
                put(out, a.lo, a.hi, a.nan)
            if test.lo <= 0 or test.nan:
                put(out, min(out.lo, b.lo), max(out.hi, b.hi), out.nan or b.nan)
        elif code >= op.ABS:
            lo, hi, nan = _unary(code, a) if a.lo <= a.hi else (INF, -INF, True)
            put(out, lo, hi, nan or a.nan)
        else:
            lo, hi, nan = _binary(code, a, b) if a.lo <= a.hi and b.lo <= b.hi else (INF, -INF, False)
            if code == op.BETWEEN and luck == luck and -INF < lo <= hi < INF:
                lo, hi = a.lo + luck * (b.lo - a.lo), a.hi + luck * (b.hi - a.hi)
                lo, hi = min(lo, hi), max(lo, hi)
            missing = a.nan or b.nan
            if code == op.RATIO and b.lo <= 0 <= b.hi:
                lo, hi, missing = min(lo, 0.0), max(hi, 0.0), b.nan or (a.nan and b.lo < b.hi)
            put(out, lo, hi, nan or missing)
    return True


@kernel
def release(tape: FormulaProgram, cells: Records) -> None:
    """Let the derived columns take any value."""
    for j in range(tape.free, tape.moving):
        put(cells[j], -INF, INF, True)


@kernel
def load(tape: FormulaProgram, cells: Records, row: np.ndarray) -> None:
    """Set the cells to an unedited row."""
    for j in range(tape.width):
        cells[j].old = row[j]
        pin(cells[j], row[j])
    for j in tape.tests:
        cells[j].side = 0.0
    forward(tape, cells, np.nan)
