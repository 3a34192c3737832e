"""Linear functions of the cells: their least value over a box, and carrying them back through formulas.

Derived columns move together with the free ones. Treating them as independent loses an amount
proportional to the box's width; replacing each formula by a line and its error loses only the square.
"""

from redan.search.boxes import program as op
from redan.search.boxes.cells import INF, Record, Records, finite, kernel
from redan.search.boxes.intervals import changes
from redan.search.boxes.program import FormulaProgram

# Covers the rounding of the formulas themselves, and of the sums here.
_ERROR = 1e-12


@kernel
def priced(tape: FormulaProgram, cells: Records, j: int) -> bool:
    """Whether moving cell j from the reference point uses up a cost that it shares with others."""
    return tape.summed and j < tape.free and tape.rules[j].price > 0 and not cells[j].nan


@kernel
def descend(tape: FormulaProgram, cells: Records, spare: float) -> float:
    """The least of the sum of slope * (value - mid) within the cost `spare`. Sets each `aim` there."""
    total, asked = 0.0, 0.0
    for j in range(tape.moving):
        cell = cells[j]
        cell.aim = cell.mid if cell.slope == 0 else cell.least if cell.slope > 0 else cell.most
        if cell.aim != cell.mid and priced(tape, cells, j):
            asked += abs(cell.aim - cell.mid) * tape.rules[j].price
    if asked > spare:
        for j in range(tape.free):
            if priced(tape, cells, j):
                cells[j].aim = cells[j].mid
    # A fractional knapsack: the steepest cell for its price goes first.
    while asked > spare > 0:
        best, steepest = -1, 0.0
        for j in range(tape.free):
            cell = cells[j]
            end = cell.least if cell.slope > 0 else cell.most
            if (
                cell.aim != end
                and priced(tape, cells, j)
                and abs(cell.slope) / tape.rules[j].price > steepest
            ):
                best, steepest = j, abs(cell.slope) / tape.rules[j].price
        if best < 0:
            break
        cell, price = cells[best], tape.rules[best].price
        cell.aim = cell.least if cell.slope > 0 else cell.most
        cost = abs(cell.aim - cell.mid) * price
        if cost >= spare:
            cell.aim = cell.mid + (-spare if cell.slope > 0 else spare) / price
            break
        spare -= cost
    for j in range(tape.moving):
        if cells[j].slope != 0:
            total += cells[j].slope * (cells[j].aim - cells[j].mid)
    return total


@kernel
def _size(cell: Record) -> float:
    return max(-cell.lo, cell.hi)


@kernel
def _line(step: Record, cells: Records) -> tuple[float, float, float, float]:
    """(p, q, lo, hi) such that the step's result, less p * a + q * b, is within [lo, hi]."""
    code, out, a, b = step.code, cells[step.out], cells[step.a], cells[step.b]
    if code == op.WHEN:
        test = cells[step.c]
        if test.lo > 0 and not test.nan and finite(a):
            return 1.0, 0.0, 0.0, 0.0
        if test.hi <= 0 and finite(b):
            return 0.0, 1.0, 0.0, 0.0
    elif finite(out) and finite(a) and finite(b) and out.lo < out.hi:
        if max(_size(out), max(_size(a), _size(b))) > 1e100:
            return 0.0, 0.0, out.lo, out.hi
        am, bm, om = (a.lo + a.hi) / 2, (b.lo + b.hi) / 2, (out.lo + out.hi) / 2
        if code == op.ADD or code == op.SUBTRACT:
            return 1.0, 1.0 if code == op.ADD else -1.0, 0.0, 0.0
        if code == op.MULTIPLY:
            error = (a.hi - a.lo) * (b.hi - b.lo) / 4
            return bm, am, -am * bm - error, -am * bm + error
        if (code == op.DIVIDE or code == op.RATIO) and (b.lo > 0 or b.hi < 0):
            error = (out.hi - out.lo) * (b.hi - b.lo) / 4 / abs(bm)
            return 1 / bm, -om / bm, om - error, om + error
        if (code == op.MIN or code == op.MAX) and (a.hi <= b.lo or b.hi <= a.lo):
            first = (a.hi <= b.lo) == (code == op.MIN)
            return 1.0 if first else 0.0, 0.0 if first else 1.0, 0.0, 0.0
        if code == op.SQRT and a.lo >= 0 and a.lo < a.hi:
            low, high = a.lo**0.5, a.hi**0.5
            slope = 1 / (low + high)
            return slope, 0.0, low * high * slope, (low + high) / 4
    return 0.0, 0.0, out.lo, out.hi


@kernel
def substitute(tape: FormulaProgram, cells: Records, unedited: Records) -> float:
    """Move the slopes from derived columns to free ones, and blame each step for its error.

    Returns c such that the old sum of slope * (value - mid) is at least c plus the new one.
    """
    total = 0.0
    for j in range(tape.width):
        if cells[j].slope != 0:
            total -= cells[j].slope * cells[j].mid + _ERROR * abs(cells[j].slope * cells[j].mid)
    for k in range(len(tape.steps) - 1, -1, -1):
        step = tape.steps[k]
        out, a = cells[step.out], cells[step.a]
        slope = out.slope
        if slope == 0:
            continue
        out.slope = 0.0
        if step.code == op.DERIVE:
            p, q, lo, hi = 0.0, 0.0, out.least, out.most
            if finite(out) and finite(a) and out.lo < out.hi:
                formula = unedited[step.a]
                if not changes(tape, cells, step)[1]:
                    p, lo, hi = 1.0, 0.0, 0.0
                elif finite(formula) and abs(out.old) < INF:
                    # Where nothing is edited, the recorded value stands in for the formula's.
                    low, high = min(out.old - formula.hi, 0.0), max(out.old - formula.lo, 0.0)
                    if high - low < hi - lo:
                        p, lo, hi = 1.0, low, high
        else:
            p, q, lo, hi = _line(step, cells)
        size = max(-lo, hi)
        if p != 0:
            a.slope += slope * p
            size += abs(p) * _size(a)
        if q != 0:
            cells[step.b].slope += slope * q
            size += abs(q) * _size(cells[step.b])
        total += min(slope * lo, slope * hi) - _ERROR * abs(slope) * size
        out.blame += abs(slope) * (hi - lo)
    for j in range(tape.width):
        if cells[j].slope != 0:
            total += cells[j].slope * cells[j].mid - _ERROR * abs(cells[j].slope * cells[j].mid)
    return total


@kernel
def _width(cell: Record) -> float:
    return (min(cell.hi - cell.lo, 1e100) if cell.lo < cell.hi else 0.0) + (cell.nan and cell.lo <= cell.hi)


@kernel
def spread(tape: FormulaProgram, cells: Records) -> None:
    """Pass each formula's blame on to its operands, by their shares in its width.

    The part that is due to a range is dropped, since no free column can narrow that.
    """
    for k in range(len(tape.steps) - 1, -1, -1):
        step = tape.steps[k]
        code, out, a = step.code, cells[step.out], cells[step.a]
        blame = min(out.blame, 1e100)
        out.blame = 0.0
        if not blame > 0 or code == op.NUMBER or code == op.OLD:
            continue
        if code == op.DERIVE:
            a.blame += blame
            continue
        b = cells[step.b]
        p, q = _width(a), _width(b)
        if code == op.WHEN:
            test = cells[step.c]
            if test.hi > 0 and (test.lo <= 0 or test.nan):
                test.blame += blame
                test.gain += blame if step.c >= tape.width else 0.0
                continue
            p, q = (p, 0.0) if test.hi > 0 else (0.0, q)
        elif op.MULTIPLY <= code <= op.RATIO:
            p, q = p / (min(abs(_size(a)), 1e100) + 1e-300), q / (min(abs(_size(b)), 1e100) + 1e-300)
        elif code == op.BETWEEN and _width(out) > p + q:
            blame *= (p + q) / _width(out)
        if p + q > 0:
            a.blame += blame * (p / (p + q))
            b.blame += blame * (q / (p + q))
