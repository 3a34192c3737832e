"""Depth-first branch and bound over the boxes within one cost."""

import numpy as np

from redan.search.boxes.bounds import Desk, floor
from redan.search.boxes.cells import INF, Record, copy, holds, kernel, nearest, part, put, same, single
from redan.search.boxes.packing import Model
from redan.search.boxes.points import (
    DOUBTFUL,
    INVALID,
    NEGLIGIBLE,
    PASSES,
    assign,
    complete,
    cost_of,
    place,
    shrink,
    verdict,
)
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.propagate import COST_ERROR, least_cost, narrow, satisfied
from redan.search.boxes.reach import SETTLING
from redan.search.boxes.slopes import spread
from redan.search.boxes.trees import goes_left

# A free column is not split finer than this share of its value.
_FINEST = 1e-11
# The gap at which bounds are equal, once rounded.
EXACT = 1e-12


@kernel
def refer(tape: FormulaProgram, desk: Desk, luck: float) -> bool:
    """Set `at` to the box's cheapest corner. True if that corner is valid and in the box."""
    box, spot = desk.box, desk.spot
    for j in range(tape.free):
        desk.point[j] = box[j].at = nearest(box[j], box[j].old)
    inside = place(tape, desk, luck)
    for j in range(tape.free, tape.moving):
        box[j].at = nearest(box[j], nearest(spot[j], spot[j].old))
        inside = inside and holds(spot[j], box[j].at)
    return inside


@kernel
def aim(tape: FormulaProgram, desk: Desk) -> None:
    """Take in hand the point where a network's bound is lowest, without leaving the cost."""
    for j in range(tape.free):
        cell = desk.box[j]
        value = cell.aim
        if tape.rules[j].integer and value != cell.old:
            value = np.floor(value) if value > cell.at else np.ceil(value)
        elif cell.at == cell.at:
            value = cell.at + (value - cell.at) * (1 - 1e-9)
        desk.point[j] = cell.at if cell.aim == cell.mid or not abs(value) < INF else nearest(cell, value)


@kernel
def claim(tape: FormulaProgram, model: Model, desk: Desk, proving: bool) -> int:
    """Judge the point in hand, and keep it if it is the best of its kind."""
    state = desk.state[0]
    found = verdict(tape, model, desk)
    if found == PASSES or (found == DOUBTFUL and proving):
        shrink(tape, model, desk, found, np.int64(9))
        cost = cost_of(tape, desk, desk.point)
        if found == PASSES and cost < state.upper:
            state.upper = cost
            assign(desk.best, desk.point)
        elif found == DOUBTFUL and cost < state.maybe:
            state.maybe = cost
            assign(desk.doubtful, desk.point)
    return found


@kernel
def _accuse(tape: FormulaProgram, desk: Desk, amount: float) -> bool:
    """Blame the constraints that the point last placed breaks. True if there are any."""
    broken = False
    for k in range(len(desk.binds)):
        check = tape.checks[k]
        if desk.binds[k] and not satisfied(check, desk.spot):
            desk.box[check.left].blame += amount
            desk.box[check.right].blame += amount
            broken = True
    return broken


@kernel
def _middle(rule: Record, cell: Record, drifts: bool) -> float:
    """Where to cut a free column: the left part ends there. NaN if it is not worth cutting."""
    lo, hi, old = cell.lo, cell.hi, cell.old
    if single(cell):
        return np.nan
    if cell.nan:
        return -INF
    outside = not rule.low <= old <= rule.high
    if lo <= old <= hi and (outside or (rule.feeds and (drifts or old == 0))):
        # Unedited, the column behaves unlike its neighbouring values.
        return old if old < hi else np.nextafter(old, -INF)
    if not rule.integer and hi - lo <= _FINEST * max(-lo, hi):
        return np.nan
    start = min(max(old, lo), hi) if old == old else lo
    scale = max(abs(start), 1.0)
    if max(hi - start, start - lo) > 1e6 * scale:
        return start + np.sqrt(scale) * (
            np.sqrt(hi - start) if hi - start > start - lo else -np.sqrt(start - lo)
        )
    if rule.feeds and not rule.integer and 0 < 100 * lo < hi:
        # Rates and logarithms change most near 0.
        return max(np.sqrt(lo) * np.sqrt(hi), hi / 1000)
    middle = lo / 2 + hi / 2
    return middle if middle < hi else lo


@part
def _choose(tape: FormulaProgram, desk: Desk, networks: bool) -> tuple[int, float]:
    """The free column to halve, and where; -1 if there is none."""
    box, state = desk.box, desk.state[0]
    spread(tape, box)
    best, top, cut = -1, -1.0, 0.0
    for j in range(tape.free):
        rule, cell = tape.rules[j], box[j]
        middle = _middle(rule, cell, state.drifts)
        width = 1.0 if cell.nan else min(cell.hi - cell.lo, 1e100)
        if middle != middle or (
            0 < width * rule.price < 1e-3 * NEGLIGIBLE * state.budget and not rule.integer
        ):
            continue
        score = cell.blame
        if networks:
            score += 1e-3 * abs(cell.slope) * width
            if rule.integer and cell.aim != np.floor(cell.aim) and cell.lo < cell.aim < cell.hi:
                score += abs(cell.slope)
                middle = cell.aim if abs(cell.slope) > cell.blame else middle
        score = (score if score < INF else 1e100) + 1e-30 * width * max(rule.price, 1e-30)
        if score > top:
            best, top, cut = j, score, middle
    return best, cut


@kernel
def _save(tape: FormulaProgram, desk: Desk, top: int) -> None:
    copy(desk.box, desk.stack[top], tape.moving)
    for k in range(len(tape.tests)):
        desk.sides[top, k] = desk.box[tape.tests[k]].side


@kernel
def _push(
    tape: FormulaProgram, desk: Desk, top: int, j: int, cut: float, missing_left: bool, left_first: bool
) -> None:
    """Stack the two halves of the box at `top` and above it."""
    left, right = desk.stack[top + left_first], desk.stack[top + (not left_first)]
    cell = desk.box[j]
    _save(tape, desk, top)
    _save(tape, desk, top + 1)
    put(left[j], cell.lo, min(cell.hi, cut), cell.nan and missing_left)
    put(right[j], max(cell.lo, np.nextafter(cut, INF)), cell.hi, cell.nan and not missing_left)


@part
def _split(tape: FormulaProgram, model: Model, desk: Desk, top: int, by_trees: bool) -> bool:
    box = desk.box
    if top + 2 > len(desk.stack):
        return False
    if by_trees:
        j = 0
        for k in range(tape.moving):
            j = k if box[k].gain > 0 and (box[k].blame > box[j].blame or box[j].gain == 0) else j
        if box[j].gain > 0:
            node = model.trees.nodes[box[j].cut]
            _push(tape, desk, top, j, node.threshold, node.missing_left, not goes_left(node, box[j].at))
            return True
    networks = len(model.networks.layers) > 0
    j, cut = _choose(tape, desk, networks)
    # Halving a column never gets rid of the jump in a `when`, so the box is split on its test.
    test, most = -1, box[j].blame / 3 if j >= 0 else 0.0
    for k in range(len(tape.tests)):
        if box[tape.tests[k]].gain > most:
            test, most = k, box[tape.tests[k]].gain
    if test >= 0:
        for half in range(2):
            _save(tape, desk, top + half)
            desk.sides[top + half, test] = 1.0 - 2 * half
        return True
    if j >= 0:
        _push(tape, desk, top, j, cut, j >= 0, not (box[j].aim if networks else box[j].at) > cut)
    return j >= 0


@kernel
def under(desk: Desk, cost: float, gap: float) -> float:
    """The highest cost still worth searching, once something costs `cost`; negative if none is."""
    budget = desk.state[0].budget
    if cost > budget:
        # No gap may leave the budget itself undecided.
        return max(cost * (1 - gap), min(budget * SETTLING + 1e-300, cost * (1 - EXACT)))
    return cost * (1 - gap) if cost > 10 * NEGLIGIBLE * budget else -1.0


@kernel
def explore(
    tape: FormulaProgram, model: Model, desk: Desk, cap: float, gap: float, steps: float, luck: float
) -> bool:
    """Search `desk.box` up to the cost `cap`, lowering `state.cap` to `gap` under each find. True if done.

    With `luck` NaN this is a proof: once finished, no valid edit that costs at most `state.cap` can pass.
    A box that can be neither refuted nor split lowers the cap as an evasion would. Otherwise ranges are
    held at `luck`, and only sure evasions count.
    """
    state, box = desk.state[0], desk.box
    proving, networks, trees = luck != luck, len(model.networks.layers) > 0, len(model.trees.roots) > 0
    limit, state.cap, state.thrifty = state.work + steps, cap, not proving
    _save(tape, desk, np.int64(0))
    top, visited = 0, 0
    while top >= 0 and state.cap >= 0:
        if state.work > limit:
            return False
        visited += 1
        copy(desk.unedited, box, tape.width)
        copy(desk.stack[top], box, tape.moving)
        for k in range(len(tape.tests)):
            box[tape.tests[k]].side = desk.sides[top, k]
        top -= 1
        state.work += 20 * len(tape.steps) + 6 * tape.width + 40
        if not narrow(tape, box, desk.binds, state.cap, luck):
            continue
        cost = least_cost(tape, box)
        inside = refer(tape, desk, luck)
        least, here = floor(tape, model, desk, box, max(state.cap * (1 + 2 * COST_ERROR) - cost, 0.0))
        cut = state.doubt if proving else state.sure
        if least > cut:
            continue

        before, stuck = state.cap, False
        if here <= cut:
            if networks:
                aim(tape, desk)
                inside = place(tape, desk, luck)
                _accuse(tape, desk, min(cut - least, 1e100))
            elif not inside:
                for j in range(tape.moving):
                    box[j].blame = 0.0 if j < tape.free or holds(desk.spot[j], box[j].at) else 1.0
                _accuse(tape, desk, 1.0)
            found = claim(tape, model, desk, proving) if inside else INVALID
            if found < DOUBTFUL and not (networks and inside) and complete(tape, desk, luck):
                found = claim(tape, model, desk, proving)
            state.cap = min(state.cap, under(desk, min(state.upper, state.maybe if proving else INF), gap))
            # The reference point passes, but only if its ranged columns are lucky.
            stuck = inside and not networks
        if state.cap < before:
            top += 1
        elif not stuck and _split(
            tape, model, desk, top + 1, trees and (visited % 2 == 1 if networks else here > cut)
        ):
            top += 2
        elif proving:
            state.cap = min(state.cap, under(desk, cost, gap))
    return True


@kernel
def drifts(tape: FormulaProgram, desk: Desk) -> bool:
    """Whether some derived column's recorded value is not what its formula gives."""
    for step in tape.steps:
        if step.out < tape.moving:
            formula, old = desk.unedited[step.a], desk.unedited[step.out].old
            if not (same(formula.lo, old) or abs(nearest(formula, old) - old) <= 1e-9 * abs(old)):
                return True
    return False
