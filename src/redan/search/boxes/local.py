"""Local searches for rows that branching cannot finish. They only ever lower `upper`."""

import numpy as np

from redan.search.boxes.bounds import Desk, floor
from redan.search.boxes.branch import aim, claim, explore, refer, under
from redan.search.boxes.cells import INF, Record, copy, kernel, nearest, part, pin, put, same
from redan.search.boxes.crown import gradient, view
from redan.search.boxes.packing import Model
from redan.search.boxes.points import INVALID, PASSES, assign, complete, cost_of, verdict
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.propagate import least_cost, narrow, price, snap
from redan.search.boxes.reach import widen
from redan.search.boxes.slopes import descend, substitute

_GAIN = 0.01
_NEIGHBOURHOODS = 40
_STRIDES = 30


@kernel
def _random(state: Record) -> float:
    """Park and Miller's generator. Every row starts it afresh."""
    state.random = state.random * 16807 % 2147483647
    return state.random / 2147483647


@part
def rebuild(tape: FormulaProgram, model: Model, desk: Desk, steps: float) -> None:
    """Keep part of the best evasion, and branch on the rest, which is a far smaller problem."""
    state, box = desk.state[0], desk.box
    limit, beyond = state.work + steps, 1.0
    while state.work < limit:
        widen(tape, box)
        cap, moved = under(desk, state.upper, _GAIN), 0
        if state.upper == INF:
            # An evasion over the budget is something to start from.
            beyond *= 1.5
            cap = state.budget * beyond
        for j in range(tape.free):
            moved += not same(desk.best[j], box[j].old)
        share = 0.1 + 0.5 * _random(state)
        for j in range(tape.free if state.upper < INF else 0):
            rule, value = tape.rules[j], desk.best[j]
            if tape.summed:
                kept = not same(value, box[j].old) and _random(state) > max(share, 1 / moved)
            else:
                kept = _random(state) > share and price(rule, box[j].old, value) <= cap
            if kept:
                pin(box[j], value)
        if cap < 0 or beyond > 20:
            return
        explore(tape, model, desk, cap, _GAIN, steps / _NEIGHBOURHOODS, 0.5)


@part
def _stride(tape: FormulaProgram, model: Model, desk: Desk, radius: float, noise: float) -> bool:
    """Take in hand the point, within `radius` of `desk.walker`, that the last gradient favours."""
    state, box = desk.state[0], desk.box
    copy(desk.unedited, box, tape.width)
    widen(tape, box)
    for j in range(tape.free):
        rule, cell = tape.rules[j], box[j]
        reach = state.cap / rule.price if rule.price > 0 else 100 * max(abs(cell.old), 1.0)
        snap(rule, cell, reach if cell.old == cell.old else INF)
        centre, step = nearest(cell, desk.walker[j]), radius * reach
        if rule.integer and step < 1 and _random(state) < radius:
            step = 1.0
        if centre == centre:
            put(cell, max(cell.lo, centre - step), min(cell.hi, centre + step), False)
    state.work += 30 * len(tape.steps) + 20 * tape.width
    if not narrow(tape, box, desk.binds, state.cap, 0.5):
        return False
    refer(tape, desk, 0.5)
    if not view(tape, model.networks, box):
        return False
    for j in range(len(box)):
        box[j].slope = desk.spot[j].slope * np.exp(noise * (_random(state) - 0.5)) if j < tape.moving else 0.0
    substitute(tape, box, desk.unedited)
    descend(tape, box, max(state.cap - least_cost(tape, box), 0.0))
    aim(tape, desk)
    return True


@part
def glide(tape: FormulaProgram, model: Model, desk: Desk, steps: float) -> None:
    """Follow a network's gradient at just under the best cost, within a trust region; then start again."""
    state = desk.state[0]
    limit, noise = state.work + steps, 0.0
    while state.work < limit and under(desk, state.upper, _GAIN) > 0:
        state.cap = min(state.budget, under(desk, state.upper, _GAIN))
        afresh = state.upper == INF or _random(state) < 0.3
        for j in range(tape.free):
            desk.point[j] = desk.spot[j].old if afresh else desk.best[j]
        radius, lowest = 1.0 if afresh else 0.5 ** (4 * _random(state)), INF
        for stride in range(_STRIDES):
            found = verdict(tape, model, desk)
            if found == INVALID and stride > 0 and complete(tape, desk, 0.5):
                found = verdict(tape, model, desk)
            if found == PASSES and stride > 0:
                claim(tape, model, desk, found < 0)
                break
            if stride == 0 or state.margin < lowest:
                lowest = state.margin if stride > 0 else INF
                assign(desk.walker, desk.point)
                floor(tape, model, desk, desk.spot, 0.0)
                gradient(tape, model, desk.spot, desk.sheet)
            else:
                radius /= 2
            if radius < 4e-3 or not _stride(tape, model, desk, radius, noise if stride == 0 else 0.0):
                break
        noise = 8 * _random(state)


@kernel
def _set(rule: Record, cell: Record, change: float) -> float:
    """The value nearest to the recorded one plus `change` that an edit can set, going no further."""
    put(cell, -INF, INF, True)
    snap(rule, cell, abs(change))
    return nearest(cell, cell.old + change) if cell.old == cell.old else nearest(cell, change)


@kernel
def _fit(tape: FormulaProgram, desk: Desk, fixed: int, giver: int) -> None:
    """Bring the point in hand within `state.cap`: at the expense of `giver` first, and never of `fixed`."""
    point, cells, cap = desk.point, desk.trial, desk.state[0].cap * (1 - 1e-9)
    for turn in range(2):
        total = cost_of(tape, desk, point)
        if total <= cap:
            return
        others = total - (price(tape.rules[fixed], cells[fixed].old, point[fixed]) if fixed >= 0 else 0.0)
        for j in range(tape.free):
            rule, old = tape.rules[j], cells[j].old
            cost = price(rule, old, point[j])
            if j == fixed or cost == 0 or (turn == 0 and j != giver):
                continue
            share = 1 - (total - cap) / (others if turn else cost) if tape.summed else cap / cost
            if share < 1:
                point[j] = _set(rule, cells[j], (point[j] - old) * share) if share > 0 and old == old else old


@part
def climb(tape: FormulaProgram, model: Model, desk: Desk, steps: float) -> None:
    """Change one column at a time at just under the best cost, keeping what does not raise the margin."""
    state, point = desk.state[0], desk.point
    limit = state.work + steps
    while state.work < limit and under(desk, state.upper, _GAIN) > 0:
        afresh = state.upper == INF or _random(state) < 0.3
        state.cap = min(state.budget, state.upper * (1 - _GAIN - (0.3 * _random(state) if afresh else 0.02)))
        for j in range(tape.free):
            point[j] = desk.spot[j].old if afresh else desk.best[j]
        _fit(tape, desk, np.int64(-1), np.int64(-1))
        lowest, idle = INF, 0
        while state.work < limit and idle < 20 + 6 * tape.free:
            if verdict(tape, model, desk) == PASSES:
                claim(tape, model, desk, idle < 0)
                break
            idle = 0 if state.margin < lowest else idle + 1
            if state.margin <= lowest:
                lowest = state.margin
                assign(desk.walker, point)
            assign(point, desk.walker)
            j, giver = int(_random(state) * tape.free), int(_random(state) * tape.free)
            for _ in range(tape.free):
                giver = (giver + 1) % tape.free if same(point[giver], desk.spot[giver].old) else giver
            rule, old = tape.rules[j], desk.spot[j].old
            reach = state.cap * (1 - 1e-9) / rule.price if rule.price > 0 else 100 * max(abs(old), 1.0)
            if tape.summed or _random(state) < 0.5:
                reach *= 0.03 ** _random(state) ** 2
            up = not rule.decrease or (rule.increase and _random(state) < 0.5)
            point[j] = _set(rule, desk.trial[j], reach if up else -reach)
            if _random(state) < 0.1:
                point[giver] = desk.spot[giver].old
            _fit(tape, desk, j, giver)
            state.work += 3 * tape.free
