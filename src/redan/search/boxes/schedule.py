"""How a row's work is spent: first on deciding it against the budget, then on closing the gap."""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Bools, Floats
from redan.search.boxes.bounds import Desk
from redan.search.boxes.branch import EXACT, drifts, explore, under
from redan.search.boxes.cells import INF, entry, kernel, part
from redan.search.boxes.intervals import load
from redan.search.boxes.local import climb, glide, rebuild
from redan.search.boxes.packing import Model
from redan.search.boxes.points import DOUBTFUL, PASSES, assign, tidy, verdict
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.reach import SETTLING, begin, widen

_ROUNDS = 3
_PROBES = 5
_LUCKS = (0.5, 1.0, 0.0)


class Plan(NamedTuple):
    steps: float
    # The share of `upper` by which `lower` may stay short of it.
    gap: float
    # Whether to try for no gap at all afterwards, with this many bisections of the cost first.
    exact: bool
    bisections: int
    # From 1 to 2^31 - 2.
    seed: int


@part
def _close(tape: FormulaProgram, model: Model, desk: Desk, plan: Plan, luck: float) -> float:
    """Search within the budget. Returns a cost up to which nothing passes, or -1."""
    state = desk.state[0]
    lower, gap = -1.0, plan.gap
    top = min(state.budget * SETTLING + 1e-300, under(desk, state.upper, gap))
    limit, steps = state.work + plan.steps, plan.steps / 4 / 3 ** (_ROUNDS - 1)
    start = state.work
    while state.work < limit and top > lower:
        # A hard row is bisected with cheap probes: low ones prove something, high ones find something.
        low, high = max(lower, 0.0), top
        for probe in range(1 + max(_PROBES, plan.bisections)):
            cap = top if probe == 0 else low + (high - low) / (2 if low > 0 else 3)
            allowed = min(steps if probe == 0 else steps / _PROBES, limit - state.work)
            widen(tape, desk.box)
            finished = explore(tape, model, desk, cap, gap, allowed, luck)
            if state.cap < cap:
                top = min(top, state.cap)
            if finished:
                lower = max(lower, state.cap)
                low = max(lower, 0.0)
            high = min(top, high if finished else cap)
            if top <= lower or high - low <= gap * high:
                break
        if top > lower:
            if gap > EXACT and state.work < limit:
                climb(tape, model, desk, steps)
                if len(model.trees.roots):
                    rebuild(tape, model, desk, steps)
                else:
                    glide(tape, model, desk, steps)
                top = min(top, under(desk, state.upper, gap))
            steps *= 3
        elif gap > EXACT and plan.exact and min(state.upper, state.maybe) <= state.budget and luck != luck:
            gap, top = EXACT, under(desk, min(state.upper, state.maybe), EXACT)
            steps = min((state.work - start) / 2 + plan.steps / 1000, plan.steps / 20)
            limit = state.work + 2 * steps
    return lower


@kernel
def _open(tape: FormulaProgram, desk: Desk, row: Floats) -> None:
    begin(tape, desk.unedited, desk.binds, row)
    for cells in (desk.box, desk.spot, desk.trial):
        load(tape, cells, row)
    for j in range(tape.width):
        desk.box[j].at = row[j]


@entry
def judge_edits(
    tape: FormulaProgram, model: Model, desk: Desk, rows: Floats, edits: Floats, passes: Bools
) -> None:
    """For each row, whether its edit can pass wherever its ranged columns fall."""
    for i in range(len(rows)):
        _open(tape, desk, rows[i])
        assign(desk.point, edits[i])
        passes[i] = verdict(tape, model, desk) >= DOUBTFUL


@entry
def search_rows(
    tape: FormulaProgram, model: Model, desk: Desk, plan: Plan, rows: Floats, lower: Floats, found: Floats
) -> None:
    """For each row, a cost up to which nothing passes (or -1), and up to two edits of the free cells.

    The first edit surely passes. The second is cheaper, but within the library's rounding of the threshold.
    """
    state = desk.state[0]
    for i in range(len(rows)):
        _open(tape, desk, rows[i])
        state.upper = state.maybe = INF
        state.work, state.random, state.drifts = 0.0, plan.seed, drifts(tape, desk)
        for turn in range(1 + len(_LUCKS)):
            share = Plan(plan.steps / (6 if turn else 1), plan.gap, plan.exact, plan.bisections, plan.seed)
            cost = _close(tape, model, desk, share, _LUCKS[turn - 1] if turn else np.nan)
            if turn == 0:
                lower[i] = cost
            # A proof that ends at something other than a sure evasion leaves one still to be found.
            if lower[i] >= min(under(desk, state.upper, 3 * plan.gap), state.budget):
                break
        for kind in range(2):
            if (state.upper if kind == 0 else state.maybe) < (INF if kind == 0 else state.upper * (1 - 1e-3)):
                assign(desk.point, desk.best if kind == 0 else desk.doubtful)
                tidy(tape, model, desk, PASSES if kind == 0 else DOUBTFUL)
                assign(found[i, kind], desk.point)
