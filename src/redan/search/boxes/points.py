"""Single edits in the box search: classifying one, repairing it, making it cheaper and rounding it.

A point is a value for each free column. Every helper here works on `ws.point`. None bears on a proof except
`classify_point`, and what that accepts goes to the referee, who asks the model itself.
"""

import numpy as np

from redan.core.arrays import Floats
from redan.search.boxes import program as op
from redan.search.boxes.bounds import point_bounds
from redan.search.boxes.costs import as_cost, edit_cost, with_term
from redan.search.boxes.intervals import derived_cases, propagate_forward, reset_derived
from redan.search.boxes.packing import PackedModel
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.propagate import narrow, restrict_to_edits, satisfied
from redan.search.boxes.registers import (
    INF,
    Record,
    copy_intervals,
    helper,
    is_single,
    nearest,
    same_value,
    set_value,
)
from redan.search.boxes.workspace import Workspace

# What a point is, from worst to best for the attacker. BORDERLINE is within rounding of the threshold.
INVALID, FLAGGED, BORDERLINE, PASSES = range(4)
# The share of its cost that an evasion may give up for short decimals.
_ROUNDING_ALLOWANCE = 5e-4
# An edit cheaper than this share of `state.scale` is as good as free.
NEGLIGIBLE = 1e-7
# Libraries that work in float32 refuse or garble larger values.
_LARGEST_SCORABLE = 1e36
# An interval of less than this relative width is a single value, widened by a logarithm's rounding.
_POINT_WIDTH = 1e-13
_MOST_PAIRS = 256
_FINAL_HALVINGS = 20


@helper
def copy_point(target: Floats, source: Floats) -> None:
    """target[:] = source, without allocating."""
    for j in range(len(target)):
        target[j] = source[j]


@helper
def point_cost(program: FormulaProgram, ws: Workspace, point: Floats) -> float:
    """The cost of editing the current row to `point`."""
    total = 0.0
    for j in range(program.n_free):
        total = with_term(program, total, edit_cost(program.rules[j], ws.at_point[j].old, point[j]))
    return as_cost(program, total)


@helper
def apply_point(program: FormulaProgram, ws: Workspace, range_share: float) -> bool:
    """Compute the edited row for `ws.point` in `ws.at_point`. False if the rules forbid that edit."""
    registers = ws.at_point
    valid = True
    ws.state[0].work += 4 * len(program.steps) + program.n_columns + 10
    for j in range(program.n_free):
        set_value(registers[j], ws.point[j])
        if not same_value(ws.point[j], registers[j].old):
            restrict_to_edits(program.rules[j], registers[j], INF)
            valid = valid and registers[j].lo == ws.point[j]
    reset_derived(program, registers)
    if not propagate_forward(program, registers, range_share):
        return False
    for k in range(len(ws.binding)):
        valid = valid and (satisfied(program.constraints[k], registers) or not ws.binding[k])
    return valid


@helper
def classify_point(program: FormulaProgram, model: PackedModel, ws: Workspace) -> int:
    """INVALID, FLAGGED, BORDERLINE or PASSES, for `ws.point`. It PASSES only wherever its ranges fall."""
    registers = ws.at_point
    state = ws.state[0]
    state.margin = INF
    if not apply_point(program, ws, np.nan):
        return INVALID
    exact = True
    for j in range(program.n_columns):
        reg = registers[j]
        reg.ref = nearest(reg, reg.old)
        if not is_single(reg) and reg.maybe_nan:
            return FLAGGED
        exact = exact and not reg.hi - reg.lo > _POINT_WIDTH * abs(reg.lo)
        if max(-reg.lo, reg.hi) > _LARGEST_SCORABLE and not same_value(reg.ref, reg.old):
            return FLAGGED
    # A ranged column must keep within its bounds wherever it falls.
    for step in program.steps:
        if (
            step.code == op.DERIVE
            and registers[step.out].lo < registers[step.out].hi
            and derived_cases(program, registers, step)[0]
        ):
            formula = registers[step.a]
            rule = program.rules[step.out]
            if formula.lo < rule.low or formula.hi > rule.high:
                return INVALID
    most, least = point_bounds(program, model, ws, registers, exact)
    state.margin = most
    if most <= state.pass_margin:
        return PASSES
    return BORDERLINE if least <= state.flag_margin else FLAGGED


@helper
def repair_point(program: FormulaProgram, ws: Workspace, range_share: float) -> bool:
    """Move `ws.point` to a consistent point nearby in `ws.box`. False if that fails.

    Columns are fixed one after another, with constraint propagation after each.
    """
    registers = ws.scratch
    state = ws.state[0]
    copy_intervals(ws.box, registers, program.n_columns)
    # Whole-number columns are fixed in a first pass, and the others in a second.
    for turn in range(2 * program.n_free):
        j = turn % program.n_free
        rule = program.rules[j]
        reg = registers[j]
        if rule.integer != (turn < program.n_free):
            continue
        value = nearest(reg, ws.point[j])
        if not rule.integer and reg.lo < reg.hi and not same_value(value, reg.old):
            # The ends of a narrowed interval lie just outside what the formulas allow.
            least = NEGLIGIBLE * state.scale / rule.price if rule.price > 0 else NEGLIGIBLE
            inward = min(max(1e-9 * abs(value), least), (reg.hi - reg.lo) / 2)
            value = min(max(value, reg.lo + inward), reg.hi - inward)
        ws.point[j] = value
        if not is_single(reg):
            set_value(reg, value)
            if rule.is_input:
                state.work += 20 * len(program.steps) + 4 * program.n_free
                if not narrow(program, registers, ws.binding, state.cap, range_share):
                    return False
    return True


@helper
def _interpolate(rule: Record, old: float, value: float, share: float) -> float:
    """The value `share` of the way from old to `value`, as an edit can set it."""
    if share >= 1 or np.isnan(old) or same_value(old, value):
        return value
    between = old + share * (value - old)
    if rule.integer:
        between = np.floor(between) if value > old else np.ceil(between)
    return old if (between - old) * (value - old) <= 0 else between


@helper
def _bisect_back(
    program: FormulaProgram, model: PackedModel, ws: Workspace, column: int, goal: int, halvings: int
) -> None:
    """Bisect one column's change back toward the row, or all of them together if `column` is -1."""
    copy_point(ws.saved_point, ws.point)
    full_cost = point_cost(program, ws, ws.point)
    low, high = 0.0, 1.0
    for turn in range(halvings + 2):
        if high - low <= 0.5**halvings:
            break
        # Most changes can either go altogether or hardly shrink, so those two are tried first.
        if turn == 0:
            share = 0.0
        elif turn == 1 and high == 1:
            share = 1 - 0.5**halvings
        else:
            share = (low + high) / 2
        moved = _scale_back(program, ws, column, share, full_cost)
        if not moved or classify_point(program, model, ws) >= goal:
            high = share
        else:
            low = share
    _scale_back(program, ws, column, high, full_cost)


@helper
def _scale_back(program: FormulaProgram, ws: Workspace, column: int, share: float, full_cost: float) -> bool:
    """Set `ws.point` to a `share` of the change in `ws.saved_point`. Returns whether the two differ."""
    moved = False
    for j in range(program.n_free) if column < 0 else range(column, column + 1):
        rule = program.rules[j]
        old = ws.at_point[j].old
        saved = ws.saved_point[j]
        own_share = share
        if column < 0 and not program.costs_add:
            # The cost is the dearest column's, so each column need only come down to that level.
            own_share = share * full_cost / edit_cost(rule, old, saved)
        if share == 0:
            ws.point[j] = old
        else:
            ws.point[j] = _interpolate(rule, old, saved, 1.0 if np.isnan(own_share) else own_share)
        moved = moved or not same_value(ws.point[j], saved)
    return moved


@helper
def reduce_cost(program: FormulaProgram, model: PackedModel, ws: Workspace, goal: int, halvings: int) -> None:
    """Make `ws.point` cheaper, dearest change first, keeping its class at `goal` or better."""
    # The scratch registers' `argmin` holds the cost of each change still to bisect, and -1 for the rest.
    pending = ws.scratch
    for j in range(program.n_free):
        unchanged = same_value(ws.point[j], pending[j].old)
        pending[j].argmin = -1.0 if unchanged else edit_cost(program.rules[j], pending[j].old, ws.point[j])
    # Unless the cost is a plain sum, all columns first come down together.
    column = -1
    while True:
        if column >= 0 or program.squared or not program.costs_add:
            _bisect_back(program, model, ws, column, goal, halvings)
        column = 0
        for j in range(program.n_free):
            if pending[j].argmin > pending[column].argmin:
                column = j
        if pending[column].argmin < 0:
            return
        pending[column].argmin = -1.0


@helper
def _undo_pairs(program: FormulaProgram, model: PackedModel, ws: Workspace, goal: int) -> None:
    """Drop needless changes that a constraint ties together, such as the two of a one-hot group."""
    point = ws.point
    registers = ws.at_point
    tries = _MOST_PAIRS
    for j in range(program.n_free):
        for k in range(j if program.rules[j].is_input else 0):
            if tries > 0 and not (
                same_value(point[j], registers[j].old) or same_value(point[k], registers[k].old)
            ):
                tries -= 1
                before = point[j], point[k]
                point[j], point[k] = registers[j].old, registers[k].old
                if classify_point(program, model, ws) < goal:
                    point[j], point[k] = before


@helper
def _round_up(change: float, decimals: float) -> float:
    """A positive number rounded up to this many decimals, which may be negative."""
    scale = 10.0 ** abs(decimals)
    if decimals >= 0:
        return np.ceil(change * scale * (1 - 1e-12)) / scale
    return np.ceil(change / scale) * scale


@helper
def _without_float_noise(value: float) -> float:
    """0.3 for 0.30000000000000004: the value at nine decimals, if only rounding parts it from that."""
    short = np.rint(value * 1e9) / 1e9
    return short if abs(value) < 1e6 and abs(short - value) < 1e-14 * abs(value) else value


@helper
def simplify_point(program: FormulaProgram, model: PackedModel, ws: Workspace, goal: int) -> None:
    """Drop what `ws.point` does not need, and round its changes where that costs next to nothing."""
    point = ws.point
    state = ws.state[0]
    if len(ws.binding):
        _undo_pairs(program, model, ws, goal)
    reduce_cost(program, model, ws, goal, _FINAL_HALVINGS)
    cost = point_cost(program, ws, point)
    allowed = max(min(cost * (1 + _ROUNDING_ALLOWANCE) + 10 * NEGLIGIBLE * state.scale, state.budget), cost)
    for j in range(program.n_free):
        old = ws.at_point[j].old
        value = point[j]
        if program.rules[j].integer or same_value(old, value):
            continue
        change = abs(value - old)
        digits = min(-np.floor(np.log10(change)), 6.0)
        # The change is rounded up to one significant digit, then two, and so on, until one will do.
        for extra in range(9):
            short = _round_up(change, digits + extra)
            point[j] = _without_float_noise(old + short if value > old else old - short)
            modest = short <= 1.1 * change or change < 1e-6
            if (
                modest
                and point_cost(program, ws, point) <= allowed
                and classify_point(program, model, ws) >= goal
            ):
                break
            point[j] = value
