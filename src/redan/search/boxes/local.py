"""Local searches for evasions, for rows that branch and bound cannot finish.

They prove nothing: each only offers points to `record_point`, which may lower the best cost. Each stops after
`steps` of work. Their random numbers start from the same seed in every row.
"""

import numpy as np

from redan.search.boxes.bounds import lower_bound
from redan.search.boxes.branch import branch_and_bound, cap_below, record_point, set_reference, take_argmin
from redan.search.boxes.costs import affordable_change, as_cost, as_term, edit_cost, min_cost, spare_within
from redan.search.boxes.crown import input_gradient
from redan.search.boxes.linear_bounds import back_substitute, minimise_linear
from redan.search.boxes.packing import PackedModel
from redan.search.boxes.points import INVALID, PASSES, classify_point, copy_point, point_cost, repair_point
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.propagate import narrow, restrict_to_edits
from redan.search.boxes.reach import reset_box
from redan.search.boxes.registers import (
    INF,
    Record,
    copy_intervals,
    helper,
    nearest,
    same_value,
    set_interval,
    set_value,
)
from redan.search.boxes.unit_ranges import CrownBuffers, fill_missing
from redan.search.boxes.workspace import Workspace

RNG_MODULUS = 2**31 - 1
# Each search looks for an evasion that is cheaper than the best by this share.
_LEAST_IMPROVEMENT = 0.01
# The share of attempts that start from the unedited row, and not from the best evasion.
_RESTART_SHARE = 0.3
# A neighbourhood search shares its work among this many neighbourhoods.
_NEIGHBOURHOODS = 40
# A gradient attempt ends after this many steps, or once its trust region is this share of the cost.
_GRADIENT_STEPS = 30
_SMALLEST_RADIUS = 4e-3
# A column at no price is tried up to this many times its own size away.
_UNPRICED_RADIUS = 100
# Ranges are held at their middles, and costs a rounding error under the cap.
_MIDDLE = 0.5
_JUST_UNDER = 1 - 1e-9


@helper
def _random(state: Record) -> float:
    """A uniform number in (0, 1), from Park and Miller's minimal standard generator."""
    state.rng_state = state.rng_state * 16807 % RNG_MODULUS
    return state.rng_state / RNG_MODULUS


@helper
def _affordable_change(rule: Record, old: float, cost: float) -> float:
    """How far `cost` can move a column, within reason."""
    change = affordable_change(rule, cost)
    return change if change < INF else _UNPRICED_RADIUS * max(abs(old), 1.0)


@helper
def neighbourhood_search(program: FormulaProgram, model: PackedModel, ws: Workspace, steps: float) -> None:
    """Large neighbourhood search: fix a random part of the best evasion, and branch on the rest."""
    state = ws.state[0]
    box = ws.box
    limit = state.work + steps
    beyond = 1.0
    while state.work < limit:
        reset_box(program, box)
        cap = cap_below(ws, state.best_cost, _LEAST_IMPROVEMENT)
        moved = 0
        if state.best_cost == INF:
            # An evasion over the budget is something to start from.
            beyond *= 1.5
            cap = state.horizon * beyond
        for j in range(program.n_free):
            if not same_value(ws.best_point[j], box[j].old):
                moved += 1
        share = 0.1 + 0.5 * _random(state)
        for j in range(program.n_free if state.best_cost < INF else 0):
            rule = program.rules[j]
            value = ws.best_point[j]
            if program.costs_add:
                kept = not same_value(value, box[j].old) and _random(state) > max(share, 1 / moved)
            else:
                kept = _random(state) > share and edit_cost(rule, box[j].old, value) <= cap
            if kept:
                set_value(box[j], value)
        if cap < 0 or beyond > 20:
            return
        branch_and_bound(program, model, ws, cap, _LEAST_IMPROVEMENT, steps / _NEIGHBOURHOODS, _MIDDLE)


@helper
def _gradient_step(
    program: FormulaProgram, model: PackedModel, ws: Workspace, radius: float, noise: float
) -> bool:
    """One Frank-Wolfe step: set `ws.point` to the point near `ws.current_point` that the gradient favours.

    `radius` is the trust region, as a share of what the cap can pay for, and `noise` scatters the gradient.
    Returns False if the region holds no valid row.
    """
    state = ws.state[0]
    box = ws.box
    copy_intervals(ws.unedited, box, program.n_columns)
    reset_box(program, box)
    for j in range(program.n_free):
        rule = program.rules[j]
        reg = box[j]
        affordable = _affordable_change(rule, reg.old, state.cap)
        restrict_to_edits(rule, reg, INF if np.isnan(reg.old) else affordable)
        centre = nearest(reg, ws.current_point[j])
        step = radius * affordable
        if rule.integer and step < 1 and _random(state) < radius:
            step = 1.0
        if not np.isnan(centre):
            set_interval(reg, max(reg.lo, centre - step), min(reg.hi, centre + step), False)
    state.work += 30 * len(program.steps) + 20 * program.n_columns
    if not narrow(program, box, ws.binding, state.cap, _MIDDLE):
        return False
    set_reference(program, ws, _MIDDLE)
    if not fill_missing(program, model.networks, box):
        return False
    for j in range(len(box)):
        box[j].slope = 0.0
        if j < program.n_moving:
            box[j].slope = ws.at_point[j].slope * np.exp(noise * (_random(state) - 0.5))
    back_substitute(program, box, ws.unedited)
    minimise_linear(program, box, max(spare_within(program, state.cap, min_cost(program, box)), 0.0))
    take_argmin(program, ws)
    return True


@helper
def gradient_search(
    program: FormulaProgram, model: PackedModel, ws: Workspace, steps: float, crown: CrownBuffers | None
) -> None:
    """Trust-region descent on the networks' margin at just under the best cost, with random restarts."""
    if crown is None:
        return
    state = ws.state[0]
    limit = state.work + steps
    noise = 0.0
    while state.work < limit and cap_below(ws, state.best_cost, _LEAST_IMPROVEMENT) > 0:
        state.cap = min(state.horizon, cap_below(ws, state.best_cost, _LEAST_IMPROVEMENT))
        restart = state.best_cost == INF or _random(state) < _RESTART_SHARE
        for j in range(program.n_free):
            ws.point[j] = ws.at_point[j].old if restart else ws.best_point[j]
        radius = 1.0 if restart else 0.5 ** (4 * _random(state))
        lowest = INF
        for step in range(_GRADIENT_STEPS):
            found = classify_point(program, model, ws)
            if found == INVALID and step > 0 and repair_point(program, ws, _MIDDLE):
                found = classify_point(program, model, ws)
            if found == PASSES and step > 0:
                record_point(program, model, ws, False)
                break
            if step == 0 or state.margin < lowest:
                lowest = state.margin if step > 0 else INF
                copy_point(ws.current_point, ws.point)
                lower_bound(program, model, ws, ws.at_point, 0.0)
                input_gradient(program, model, ws.at_point, crown)
            else:
                radius /= 2
            if radius < _SMALLEST_RADIUS or not _gradient_step(
                program, model, ws, radius, noise if step == 0 else 0.0
            ):
                break
        noise = 8 * _random(state)


@helper
def _edited_value(rule: Record, reg: Record, change: float) -> float:
    """The value nearest to the recorded one plus `change` that an edit can set, going no further."""
    set_interval(reg, -INF, INF, True)
    restrict_to_edits(rule, reg, abs(change))
    return nearest(reg, change if np.isnan(reg.old) else reg.old + change)


@helper
def _fit_cost(program: FormulaProgram, ws: Workspace, fixed: int, donor: int) -> None:
    """Bring `ws.point` within `state.cap`, taking from column `donor` first and never from `fixed`."""
    point = ws.point
    registers = ws.scratch
    cap = ws.state[0].cap * _JUST_UNDER
    for donor_only in (True, False):
        total = point_cost(program, ws, point)
        if total <= cap:
            return
        others = as_term(program, total)
        excess = others - as_term(program, cap)
        if fixed >= 0:
            others -= as_term(program, edit_cost(program.rules[fixed], registers[fixed].old, point[fixed]))
        for j in range(program.n_free):
            rule = program.rules[j]
            old = registers[j].old
            cost = edit_cost(rule, old, point[j])
            if j == fixed or cost == 0 or (donor_only and j != donor):
                continue
            # The share of its cost that the column can keep.
            share = cap / cost
            if program.costs_add:
                given_up = excess / (as_term(program, cost) if donor_only else others)
                share = as_cost(program, max(1 - given_up, 0.0))
            change = affordable_change(rule, share * cost)
            if share < 1 and 0 < change < INF and not np.isnan(old):
                point[j] = _edited_value(rule, registers[j], change if point[j] > old else -change)
            elif share < 1:
                point[j] = old


@helper
def coordinate_search(program: FormulaProgram, model: PackedModel, ws: Workspace, steps: float) -> None:
    """Random coordinate descent at just under the best cost, keeping what does not raise the margin."""
    state = ws.state[0]
    point = ws.point
    limit = state.work + steps
    while state.work < limit and cap_below(ws, state.best_cost, _LEAST_IMPROVEMENT) > 0:
        restart = state.best_cost == INF or _random(state) < _RESTART_SHARE
        ambition = 0.3 * _random(state) if restart else 0.02
        state.cap = min(state.horizon, state.best_cost * (1 - _LEAST_IMPROVEMENT - ambition))
        for j in range(program.n_free):
            point[j] = ws.at_point[j].old if restart else ws.best_point[j]
        _fit_cost(program, ws, -1, -1)
        lowest = INF
        idle = 0
        while state.work < limit and idle < 20 + 6 * program.n_free:
            if classify_point(program, model, ws) == PASSES:
                record_point(program, model, ws, False)
                break
            idle = 0 if state.margin < lowest else idle + 1
            if state.margin <= lowest:
                lowest = state.margin
                copy_point(ws.current_point, point)
            copy_point(point, ws.current_point)
            # Move a random column by a random amount, at the expense of one that has already changed.
            j = int(_random(state) * program.n_free)
            donor = int(_random(state) * program.n_free)
            for _ in range(program.n_free):
                if same_value(point[donor], ws.at_point[donor].old):
                    donor = (donor + 1) % program.n_free
            rule = program.rules[j]
            old = ws.at_point[j].old
            radius = _affordable_change(rule, old, state.cap * _JUST_UNDER)
            if program.costs_add or _random(state) < 0.5:
                radius *= 0.03 ** _random(state) ** 2
            up = not rule.decrease or (rule.increase and _random(state) < 0.5)
            point[j] = _edited_value(rule, ws.scratch[j], radius if up else -radius)
            if _random(state) < 0.1:
                point[donor] = ws.at_point[donor].old
            _fit_cost(program, ws, j, donor)
            state.work += 3 * program.n_free
