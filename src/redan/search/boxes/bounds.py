"""Bounding a whole model over a box: its members, their rounding and their links."""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Bools, Floats
from redan.search.boxes import packing
from redan.search.boxes.cells import INF, SPAN, Record, Records, kernel, part, record
from redan.search.boxes.crown import Sheet, ceiling, network_floor, sheet, sweep, view
from redan.search.boxes.packing import Model
from redan.search.boxes.program import FormulaProgram, Program
from redan.search.boxes.trees import Trail, forest_floor, leaf_sum, trail

# sure, doubt   a margin at most `sure` passes, and one above `doubt` is flagged
# upper, maybe  the costs of the cheapest edit that surely passes, and of one that might
# cap           the search looks at costs up to this
# work          steps taken, each about as long as visiting a tree's node
# margin        the most that it can be at the point last judged
# drifts        the row's recorded values disagree with the formulas
# thrifty       the search is after evasions, not a proof
STATE = record("sure doubt budget upper maybe cap work margin random", bools="drifts thrifty")
_STACK_CELLS = 1 << 21
# A slack this large means sums near the end of float32's range, where a library may answer anything.
_OVERFLOW = 1e28


class Desk(NamedTuple):
    """One thread's working space. `box`, `spot`, `trial` and `unedited` each hold all of a tape's cells."""

    state: Records
    box: Records
    spot: Records
    trial: Records
    unedited: Records
    binds: Bools
    # Values of the free columns: the point in hand, two spare ones, and those of `upper` and `maybe`.
    point: Floats
    held: Floats
    walker: Floats
    best: Floats
    doubtful: Floats
    # The boxes still to search: their moving cells, and the sides of their tests.
    stack: Records
    sides: Floats
    trail: Trail
    sheet: Sheet


def desk(program: Program, model: Model) -> Desk:
    tape = program.tape
    boxes = min(max(_STACK_CELLS // max(tape.moving, 1), 32), 512)
    return Desk(
        state=np.zeros(1, STATE),
        binds=np.zeros(len(tape.checks), bool),
        stack=np.zeros((boxes, tape.moving), SPAN),
        sides=np.zeros((boxes, len(tape.tests))),
        trail=trail(tape, model.trees),
        sheet=sheet(tape, model.networks),
        **{name: program.cells() for name in ("box", "spot", "trial", "unedited")},
        **{name: np.zeros(tape.free) for name in ("point", "held", "walker", "best", "doubtful")},
    )


@kernel
def _linked(model: Model, member: Record, value: float, lean: float) -> float:
    """A member's score as `Link` gives it, leaning a little further for the arithmetic here."""
    for k in range(member.link, member.link_stop):
        step = model.links[k]
        z = step.scale * value + step.shift
        if step.kind == packing.ABOVE:
            value = 1.0 if value > step.shift else 0.0
            continue
        if step.kind == packing.TABLE:
            xs, ys = model.table[0, step.start : step.stop], model.table[1, step.start : step.stop]
            i = 0
            while i < len(xs) and xs[i] <= value:
                i += 1
            z = ys[max(i - 1, 0)]
            if 0 < i < len(xs):
                z += (ys[i] - z) * ((value - xs[i - 1]) / (xs[i] - xs[i - 1]))
        elif step.kind == packing.ODDS:
            z = 1 / (1 + 1 / value) if value > 0 else 0.0
        elif step.kind == packing.LOGISTIC:
            z = 1 / (1 + np.exp(-z))
        elif step.kind == packing.SOFTPLUS:
            z = max(z, 0.0) + np.log1p(np.exp(-abs(z)))
        elif step.kind == packing.EXP:
            z = np.exp(z)
        value = min(max(z, -1e300), 1e300)
        value += lean * (member.error + 1e-14) * max(1.0, abs(value))
    return member.weight * (value + lean * model.rounding * abs(value)) if abs(value) < INF else value


@kernel
def _slack(tape: FormulaProgram, model: Model, k: int, cells: Records) -> float:
    """The most that rounding can move member k's margin anywhere in the box."""
    slack = model.members[k].slack
    if not model.members[k].forest:
        for j in range(tape.width):
            if model.networks.read[j]:
                slack += model.growth[k, j] * max(-cells[j].least, cells[j].most)
    return slack if slack < _OVERFLOW else INF


@kernel
def floor(
    tape: FormulaProgram, model: Model, desk: Desk, cells: Records, spare: float
) -> tuple[float, float]:
    """The least margin that the library can give in the box, and the same with trees held at `at`.

    `spare` is the cost left beyond the reference point. Blames the cells for the bound's looseness.
    """
    state = desk.state[0]
    for cell in cells:
        cell.blame = cell.gain = 0.0
    if len(model.networks.layers) and not view(tape, model.networks, cells):
        return INF, INF
    total = reference = 0.0
    for k in range(len(model.members)):
        member = model.members[k]
        if member.forest:
            least, here, work = forest_floor(
                tape, model.trees, member, cells, spare, 1.0, state.thrifty, desk.trail
            )
        else:
            count, work = sweep(tape, model.networks, member, cells, spare, desk.sheet)
            least = -INF
            if count >= 0:
                least = network_floor(
                    tape, model.networks, member, cells, desk.unedited, spare, desk.sheet, count
                )
            here = least
        state.work += work
        slack = _slack(tape, model, k, cells)
        least, here = least + member.bias - slack, here + member.bias - slack
        total += _linked(model, member, least if least == least else -INF, -1.0)
        reference += _linked(model, member, here if here == here else -INF, -1.0)
    return total, reference


@part
def roof(tape: FormulaProgram, model: Model, desk: Desk, cells: Records, exact: bool) -> tuple[float, float]:
    """The most margin that the library can give for one edit, whose ranged columns may take any value.

    If `exact`, no column has a range, and the second result is the least margin; otherwise it is infinite.
    """
    state = desk.state[0]
    if len(model.networks.layers) and not view(tape, model.networks, cells):
        return INF, INF
    most = least = 0.0
    for k in range(len(model.members)):
        member = model.members[k]
        if not member.forest:
            count, work = sweep(tape, model.networks, member, cells, 0.0, desk.sheet)
            value = ceiling(model.networks, member, desk.sheet) if count >= 0 else INF
        elif exact:
            value, work = leaf_sum(model.trees, member.start, member.stop, cells)
        else:
            value, _, work = forest_floor(
                tape, model.trees, member, cells, 0.0, -1.0, state.thrifty, desk.trail
            )
            value = -value
        state.work += work
        slack = _slack(tape, model, k, cells)
        if not (value < INF and slack < INF):
            return INF, INF
        most += _linked(model, member, value + member.bias + slack, 1.0)
        least += _linked(model, member, value + member.bias - slack, -1.0)
    return most, least if exact else INF
