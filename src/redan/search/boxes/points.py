"""Single edits: judging one, making it cheaper, and making it easy to read."""

import numpy as np

from redan.core.arrays import Floats
from redan.search.boxes import program as op
from redan.search.boxes.bounds import Desk, roof
from redan.search.boxes.cells import INF, Record, copy, kernel, nearest, part, pin, same, single
from redan.search.boxes.intervals import changes, forward, release
from redan.search.boxes.packing import Model
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.propagate import narrow, price, satisfied, snap

INVALID, FLAGGED, DOUBTFUL, PASSES = range(4)
# The share of its cost that an evasion may give up for short decimals.
_TIDY = 5e-4
# An edit cheaper than this share of the budget is as good as free.
NEGLIGIBLE = 1e-7
# Libraries that work in float32 refuse or garble larger values.
_SCORABLE = 1e36
_PAIRS = 16


@kernel
def assign(target: Floats, source: Floats) -> None:
    for j in range(len(target)):
        target[j] = source[j]


@kernel
def cost_of(tape: FormulaProgram, desk: Desk, point: Floats) -> float:
    total = 0.0
    for j in range(tape.free):
        cost = price(tape.rules[j], desk.spot[j].old, point[j])
        total = total + cost if tape.summed else max(total, cost)
    return total


@kernel
def place(tape: FormulaProgram, desk: Desk, luck: float) -> bool:
    """Apply the point in hand to `desk.spot`. False if the rules forbid it."""
    cells, valid = desk.spot, True
    desk.state[0].work += 4 * len(tape.steps) + tape.width + 10
    for j in range(tape.free):
        pin(cells[j], desk.point[j])
        if not same(desk.point[j], cells[j].old):
            snap(tape.rules[j], cells[j], INF)
            valid = valid and cells[j].lo == desk.point[j]
    release(tape, cells)
    if not forward(tape, cells, luck):
        return False
    for k in range(len(desk.binds)):
        valid = valid and (satisfied(tape.checks[k], cells) or not desk.binds[k])
    return valid


@kernel
def verdict(tape: FormulaProgram, model: Model, desk: Desk) -> int:
    """What the detector makes of the point in hand. It PASSES only if it does for all its ranged values."""
    cells, state = desk.spot, desk.state[0]
    state.margin = INF
    if not place(tape, desk, np.nan):
        return INVALID
    exact = True
    for j in range(tape.width):
        cell = cells[j]
        cell.at = nearest(cell, cell.old)
        if not single(cell) and cell.nan:
            return FLAGGED
        exact = exact and not cell.hi - cell.lo > 1e-13 * abs(cell.lo)
        if max(-cell.lo, cell.hi) > _SCORABLE and not same(cell.at, cell.old):
            return FLAGGED
    for step in tape.steps:
        if (
            step.code == op.DERIVE
            and cells[step.out].lo < cells[step.out].hi
            and changes(tape, cells, step)[0]
        ):
            formula, rule = cells[step.a], tape.rules[step.out]
            if formula.lo < rule.low or formula.hi > rule.high:
                return INVALID
    most, least = roof(tape, model, desk, cells, exact)
    state.margin = most
    return PASSES if most <= state.sure else DOUBTFUL if least <= state.doubt else FLAGGED


@kernel
def complete(tape: FormulaProgram, desk: Desk, luck: float) -> bool:
    """Move the point in hand to a consistent one nearby in `desk.box`, fixing one column after another."""
    cells, state = desk.trial, desk.state[0]
    copy(desk.box, cells, tape.width)
    for turn in range(2 * tape.free):
        j = turn % tape.free
        rule, cell = tape.rules[j], cells[j]
        if rule.integer != (turn < tape.free):
            continue
        value = nearest(cell, desk.point[j])
        if not rule.integer and cell.lo < cell.hi and not same(value, cell.old):
            # The ends of a narrowed interval lie just outside what the formulas allow.
            least = NEGLIGIBLE * state.budget / rule.price if rule.price > 0 else NEGLIGIBLE
            inward = min(max(1e-9 * abs(value), least), (cell.hi - cell.lo) / 2)
            value = min(max(value, cell.lo + inward), cell.hi - inward)
        desk.point[j] = value
        if not single(cell):
            pin(cell, value)
            if rule.feeds:
                state.work += 20 * len(tape.steps) + 4 * tape.free
                if not narrow(tape, cells, desk.binds, state.cap, luck):
                    return False
    return True


@kernel
def _toward(rule: Record, old: float, value: float, share: float) -> float:
    """The value `share` of the way from old to `value`, as an edit can set it."""
    if share >= 1 or old != old or same(old, value):
        return value
    between = old + share * (value - old)
    if rule.integer:
        between = np.floor(between) if value > old else np.ceil(between)
    return old if (between - old) * (value - old) <= 0 else between


@part
def _retreat(tape: FormulaProgram, model: Model, desk: Desk, column: int, goal: int, halvings: int) -> None:
    """Bisect one column back toward the row or, with `column` -1, all that cost more than some level."""
    point, held = desk.point, desk.held
    assign(held, point)
    top = cost_of(tape, desk, point)
    low, high = 0.0, 1.0
    # Most changes can either go altogether or hardly shrink, so those two are tried first.
    for turn in range(halvings + 3):
        share = high if turn == halvings + 2 else 0.0 if turn == 0 else (low + high) / 2
        if turn == 1 and high == 1:
            share = 1 - 0.5**halvings
        moved = False
        for j in range(tape.free) if column < 0 else range(column, column + 1):
            rule, old = tape.rules[j], desk.spot[j].old
            own = share if column >= 0 or tape.summed else share * top / price(rule, old, held[j])
            value = old if share == 0 else _toward(rule, old, held[j], own if own == own else 1.0)
            moved = moved or not same(value, held[j])
            point[j] = value
        if turn == halvings + 2:
            break
        if high - low > 0.5**halvings:
            if not moved or verdict(tape, model, desk) >= goal:
                high = share
            else:
                low = share


@kernel
def shrink(tape: FormulaProgram, model: Model, desk: Desk, goal: int, halvings: int) -> None:
    """Make the point in hand cheaper, keeping its verdict at `goal` or better."""
    point, cells = desk.point, desk.trial
    for j in range(tape.free):
        cells[j].aim = (
            price(tape.rules[j], cells[j].old, point[j]) if not same(point[j], cells[j].old) else -1
        )
    column = -1
    while True:
        if column >= 0 or not tape.summed:
            _retreat(tape, model, desk, column, goal, halvings)
        # The dearest change goes first.
        column = 0
        for j in range(tape.free):
            column = j if cells[j].aim > cells[column].aim else column
        if cells[column].aim < 0:
            return
        cells[column].aim = -1.0


@part
def _undo_pairs(tape: FormulaProgram, model: Model, desk: Desk, goal: int) -> None:
    """Drop needless changes that a constraint ties together, such as the two of a one-hot group."""
    point, cells, tries = desk.point, desk.spot, _PAIRS**2
    for j in range(tape.free):
        for k in range(j if tape.rules[j].feeds else 0):
            if tries > 0 and not (same(point[j], cells[j].old) or same(point[k], cells[k].old)):
                tries -= 1
                before = point[j], point[k]
                point[j], point[k] = cells[j].old, cells[k].old
                if verdict(tape, model, desk) < goal:
                    point[j], point[k] = before


@part
def tidy(tape: FormulaProgram, model: Model, desk: Desk, goal: int) -> None:
    """Drop what the point in hand does not need, and round its changes where that costs next to nothing."""
    point, budget = desk.point, desk.state[0].budget
    if len(desk.binds):
        _undo_pairs(tape, model, desk, goal)
    shrink(tape, model, desk, goal, np.int64(20))
    cost = cost_of(tape, desk, point)
    allowed = max(min(cost * (1 + _TIDY) + 10 * NEGLIGIBLE * budget, budget), cost)
    for j in range(tape.free):
        old, value = desk.spot[j].old, point[j]
        if tape.rules[j].integer or same(old, value):
            continue
        change = abs(value - old)
        digits = min(-np.floor(np.log10(change)), 6.0)
        for extra in range(9):
            scale = 10.0 ** abs(digits + extra)
            if digits + extra >= 0:
                short = np.ceil(change * scale * (1 - 1e-12)) / scale
            else:
                short = np.ceil(change / scale) * scale
            point[j] = old + short if value > old else old - short
            if abs(point[j]) < 1e6 and abs(np.rint(point[j] * 1e9) / 1e9 - point[j]) < 1e-14 * abs(point[j]):
                point[j] = np.rint(point[j] * 1e9) / 1e9
            modest = short <= 1.1 * change or change < 1e-6
            if modest and cost_of(tape, desk, point) <= allowed and verdict(tape, model, desk) >= goal:
                break
            point[j] = value
