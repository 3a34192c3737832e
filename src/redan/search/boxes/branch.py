"""Depth-first branch and bound over the boxes within a cost.

Invariant of a proof: every valid edit that costs at most `state.cap` and may pass lies in a box on the stack.
A box leaves the stack only if propagation empties it, if the model's lower bound over it is still flagged, if
it is replaced by two halves that cover it, or if the cap falls below its cheapest corner. So an empty stack
proves that nothing within the final cap passes. How a split is chosen affects only speed.
"""

import numpy as np

from redan.rules.threat import COST_MARGIN
from redan.search.boxes.bounds import lower_bound
from redan.search.boxes.costs import COST_ERROR, min_cost, spare_within
from redan.search.boxes.linear_bounds import pass_looseness_back
from redan.search.boxes.packing import PackedModel
from redan.search.boxes.points import (
    BORDERLINE,
    INVALID,
    NEGLIGIBLE,
    PASSES,
    apply_point,
    classify_point,
    copy_point,
    point_cost,
    reduce_cost,
    repair_point,
)
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.propagate import narrow, satisfied
from redan.search.boxes.registers import (
    INF,
    Record,
    contains,
    copy_intervals,
    helper,
    is_single,
    nearest,
    same_value,
    set_interval,
)
from redan.search.boxes.trees import goes_left
from redan.search.boxes.workspace import Workspace

# A free column is not split finer than this share of its value.
_FINEST = 1e-11
# The gap at which bounds are equal, once rounded.
NO_GAP = 1e-12
# Bisections by which a find is made cheaper during the search.
_QUICK_HALVINGS = 9
# Stands for an infinite width or looseness in the scores that choose a split.
_LARGE = 1e100
# An interval that reaches this many times its starting value's size is cut at the geometric mean.
_VAST = 1e6


@helper
def set_reference(program: FormulaProgram, ws: Workspace, range_share: float) -> bool:
    """Set each register's `ref` to the box's cheapest corner. True if that corner is valid and in the box."""
    box = ws.box
    at_point = ws.at_point
    for j in range(program.n_free):
        ws.point[j] = box[j].ref = nearest(box[j], box[j].old)
    inside = apply_point(program, ws, range_share)
    for j in range(program.n_free, program.n_moving):
        box[j].ref = nearest(box[j], nearest(at_point[j], at_point[j].old))
        inside = inside and contains(at_point[j], box[j].ref)
    return inside


@helper
def take_argmin(program: FormulaProgram, ws: Workspace) -> None:
    """Set `ws.point` to where the networks' linear bound is lowest, rounded so as not to cost more."""
    for j in range(program.n_free):
        reg = ws.box[j]
        value = reg.argmin
        if program.rules[j].integer and value != reg.old:
            value = np.floor(value) if value > reg.ref else np.ceil(value)
        elif not np.isnan(reg.ref):
            value = reg.ref + (value - reg.ref) * (1 - 1e-9)
        ws.point[j] = reg.ref if reg.argmin == reg.net_ref or not abs(value) < INF else nearest(reg, value)


@helper
def record_point(program: FormulaProgram, model: PackedModel, ws: Workspace, proving: bool) -> int:
    """Classify `ws.point`, keep it if it is the cheapest of its class, and return that class."""
    state = ws.state[0]
    found = classify_point(program, model, ws)
    if found == PASSES or (found == BORDERLINE and proving):
        reduce_cost(program, model, ws, found, _QUICK_HALVINGS)
        cost = point_cost(program, ws, ws.point)
        if found == PASSES and cost < state.best_cost:
            state.best_cost = cost
            copy_point(ws.best_point, ws.point)
        elif found == BORDERLINE and cost < state.borderline_cost:
            state.borderline_cost = cost
            copy_point(ws.borderline_point, ws.point)
    return found


@helper
def _mark_broken(program: FormulaProgram, ws: Workspace, amount: float) -> None:
    """Add to the `looseness` of each constraint that the point last applied breaks, so that it is split."""
    for k in range(len(ws.binding)):
        constraint = program.constraints[k]
        if ws.binding[k] and not satisfied(constraint, ws.at_point):
            ws.box[constraint.left].looseness += amount
            ws.box[constraint.right].looseness += amount


@helper
def _split_value(rule: Record, reg: Record, has_stale: bool) -> float:
    """Where to cut a free column: the left part ends there. NaN if it is not worth cutting."""
    lo = reg.lo
    hi = reg.hi
    old = reg.old
    if is_single(reg):
        return np.nan
    if reg.maybe_nan:
        # The missing value goes left, and every number right.
        return -INF
    outside = not rule.low <= old <= rule.high
    if lo <= old <= hi and (outside or rule.flat_price > 0 or (rule.is_input and (has_stale or old == 0))):
        # Unedited, the column behaves unlike its neighbouring values.
        return old if old < hi else np.nextafter(old, -INF)
    if not rule.integer and hi - lo <= _FINEST * max(-lo, hi):
        return np.nan
    start = min(max(old, lo), hi) if not np.isnan(old) else lo
    scale = max(abs(start), 1.0)
    if max(hi - start, start - lo) > _VAST * scale:
        if hi - start > start - lo:
            return start + np.sqrt(scale) * np.sqrt(hi - start)
        return start - np.sqrt(scale) * np.sqrt(start - lo)
    if rule.is_input and not rule.integer and 0 < 100 * lo < hi:
        # Rates and logarithms change most near 0.
        return max(np.sqrt(lo) * np.sqrt(hi), hi / 1000)
    middle = lo / 2 + hi / 2
    return middle if middle < hi else lo


@helper
def _choose_column(program: FormulaProgram, ws: Workspace, has_networks: bool) -> tuple[int, float]:
    """The free column to halve, and where; -1 if there is none."""
    box = ws.box
    state = ws.state[0]
    pass_looseness_back(program, box)
    best = -1
    best_score = -1.0
    cut = 0.0
    for j in range(program.n_free):
        rule = program.rules[j]
        reg = box[j]
        middle = _split_value(rule, reg, state.has_stale)
        width = 1.0 if reg.maybe_nan else min(reg.hi - reg.lo, _LARGE)
        unpaid = rule.flat_price > 0 and reg.ref == reg.old
        negligible = 0 < width * rule.price < 1e-3 * NEGLIGIBLE * state.scale
        if np.isnan(middle) or (negligible and not (rule.integer or unpaid)):
            continue
        score = reg.looseness
        if has_networks:
            score += 1e-3 * abs(reg.slope) * width
            if unpaid and reg.argmin != reg.ref:
                # The bound paid only a part of the flat price, unless it went all the way.
                partial = program.squared or reg.lo < reg.argmin < reg.hi
                score += abs(reg.slope * (reg.argmin - reg.ref)) * (1.0 if partial else 1e-2)
            elif rule.integer and reg.argmin != np.floor(reg.argmin) and reg.lo < reg.argmin < reg.hi:
                score += abs(reg.slope)
                middle = reg.argmin if abs(reg.slope) > reg.looseness else middle
        # Among columns that are not loose at all, the widest in cost goes first.
        score = (score if score < INF else _LARGE) + 1e-30 * width * max(rule.price, 1e-30)
        if score > best_score:
            best = j
            best_score = score
            cut = middle
    return best, cut


@helper
def _save_box(program: FormulaProgram, ws: Workspace, top: int) -> None:
    """Write `ws.box` to the stack at `top`."""
    copy_intervals(ws.box, ws.stack[top], program.n_moving)
    for k in range(len(program.conditions)):
        ws.stack_signs[top, k] = ws.box[program.conditions[k]].sign


@helper
def _push_halves(
    program: FormulaProgram, ws: Workspace, top: int, j: int, cut: float, missing_left: bool, left_first: bool
) -> None:
    """Stack the two halves of the box at `top` and above it, cut in register j."""
    left = ws.stack[top + 1 if left_first else top]
    right = ws.stack[top if left_first else top + 1]
    reg = ws.box[j]
    _save_box(program, ws, top)
    _save_box(program, ws, top + 1)
    set_interval(left[j], reg.lo, min(reg.hi, cut), reg.maybe_nan and missing_left)
    set_interval(right[j], max(reg.lo, np.nextafter(cut, INF)), reg.hi, reg.maybe_nan and not missing_left)


@helper
def _split(program: FormulaProgram, model: PackedModel, ws: Workspace, top: int, by_trees: bool) -> bool:
    """Stack two halves of the box at `top`. False if the stack is full or nothing is left to split.

    The cut is at a tree's node if `by_trees`, and otherwise at the sign of a condition or in a free column.
    """
    box = ws.box
    if top + 2 > len(ws.stack):
        return False
    if by_trees:
        j = 0
        for k in range(program.n_moving):
            if box[k].split_gain > 0 and (box[k].looseness > box[j].looseness or box[j].split_gain == 0):
                j = k
        if box[j].split_gain > 0:
            node = model.trees.nodes[box[j].split_node]
            # The half without the reference point goes first: it is where the trees fall.
            left_first = not goes_left(node, box[j].ref)
            if ws.state[0].decomposing:
                left_first = goes_left(node, ws.lowest_point[j])
            _push_halves(program, ws, top, j, node.threshold, node.missing_left, left_first)
            return True
    has_networks = len(model.networks.layers) > 0
    j, cut = _choose_column(program, ws, has_networks)
    # Halving a column never gets rid of the jump in a `when`, so the box is split on its test.
    test = -1
    most = box[j].looseness / 3 if j >= 0 else 0.0
    for k in range(len(program.conditions)):
        if box[program.conditions[k]].split_gain > most:
            test = k
            most = box[program.conditions[k]].split_gain
    if test >= 0:
        for half in range(2):
            _save_box(program, ws, top + half)
            ws.stack_signs[top + half, test] = 1.0 - 2 * half
        return True
    if j < 0:
        return False
    favoured = box[j].argmin if has_networks else box[j].ref
    _push_halves(program, ws, top, j, cut, True, not favoured > cut)
    return True


@helper
def cap_below(ws: Workspace, cost: float, gap: float) -> float:
    """The highest cost still worth searching, once something costs `cost`; negative if none is."""
    budget = ws.state[0].budget
    if cost > budget:
        # No gap may leave the budget itself undecided.
        return max(cost * (1 - gap), min(budget * COST_MARGIN + 1e-300, cost * (1 - NO_GAP)))
    return cost * (1 - gap) if cost > 10 * NEGLIGIBLE * ws.state[0].scale else -1.0


@helper
def branch_and_bound(
    program: FormulaProgram,
    model: PackedModel,
    ws: Workspace,
    cap: float,
    gap: float,
    steps: float,
    range_share: float,
) -> bool:
    """Search `ws.box` up to the cost `cap`, lowering `state.cap` to `gap` under each find.

    With `range_share` NaN this is a proof, which covers every value of every range. Otherwise ranges are held
    at that share of their width, and only sure evasions count. Returns whether it finished within `steps`.
    """
    state = ws.state[0]
    box = ws.box
    proving = np.isnan(range_share)
    has_networks = len(model.networks.layers) > 0
    has_trees = len(model.trees.roots) > 0
    limit = state.work + steps
    state.cap = cap
    state.heuristic = not proving
    _save_box(program, ws, 0)
    top = 0
    visited = 0
    while top >= 0 and state.cap >= 0:
        if state.work > limit:
            return False
        visited += 1
        copy_intervals(ws.unedited, box, program.n_columns)
        copy_intervals(ws.stack[top], box, program.n_moving)
        for k in range(len(program.conditions)):
            box[program.conditions[k]].sign = ws.stack_signs[top, k]
        top -= 1
        state.work += 20 * len(program.steps) + 6 * program.n_columns + 40
        if not narrow(program, box, ws.binding, state.cap, range_share):
            continue
        cost = min_cost(program, box)
        inside = set_reference(program, ws, range_share)
        spare_cost = max(spare_within(program, state.cap * (1 + 2 * COST_ERROR), cost), 0.0)
        least, at_ref = lower_bound(program, model, ws, box, spare_cost)
        flagged_above = state.flag_margin if proving else state.pass_margin
        if least > flagged_above:
            continue

        before = state.cap
        stuck = False
        if at_ref <= flagged_above or state.guided:
            if state.guided:
                copy_point(ws.point, ws.lowest_point)
                inside = apply_point(program, ws, range_share)
            elif has_networks:
                take_argmin(program, ws)
                inside = apply_point(program, ws, range_share)
                _mark_broken(program, ws, min(flagged_above - least, _LARGE))
            elif not inside:
                for j in range(program.n_moving):
                    consistent = j < program.n_free or contains(ws.at_point[j], box[j].ref)
                    box[j].looseness = 0.0 if consistent else 1.0
                _mark_broken(program, ws, 1.0)
            found = record_point(program, model, ws, proving) if inside else INVALID
            if (
                found < BORDERLINE
                and not (has_networks and inside)
                and repair_point(program, ws, range_share)
            ):
                found = record_point(program, model, ws, proving)
            cheapest = min(state.best_cost, state.borderline_cost if proving else INF)
            state.cap = min(state.cap, cap_below(ws, cheapest, gap))
            # The trees pass the reference point for some value of its ranges, and no split will change that.
            stuck = inside and not (has_networks or state.guided)
        # A blend of both kinds takes turns. Trees alone are split at their nodes until they pass at `ref`.
        by_trees = has_trees and (visited % 2 == 1 if has_networks else at_ref > flagged_above)
        if state.cap < before and state.decomposing and gap > NO_GAP:
            # A find costs about as much as the cap allows, so the caller does better to bisect.
            return False
        if state.cap < before:
            # The box is still on the stack, and is searched again under the lower cap.
            top += 1
        elif not stuck and _split(program, model, ws, top + 1, by_trees):
            top += 2
        elif proving:
            # The box can be neither discarded nor split, so the proof stops short of its cheapest corner.
            state.cap = min(state.cap, cap_below(ws, cost, gap))
    return True


@helper
def has_stale_values(program: FormulaProgram, ws: Workspace) -> bool:
    """Whether some derived column's recorded value is not what its formula gives."""
    for step in program.steps:
        if step.out < program.n_moving:
            formula = ws.unedited[step.a]
            old = ws.unedited[step.out].old
            if not (same_value(formula.lo, old) or abs(nearest(formula, old) - old) <= 1e-9 * abs(old)):
                return True
    return False
