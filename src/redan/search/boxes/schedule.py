"""The box search's entry points, and how a row's work is shared out.

A row is first searched up to the budget. If that does not finish, rounds of growing length bisect the cost
and run local searches. The proven bound rises only when a branch and bound finishes, so running out of work
weakens it and never makes it wrong.
"""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Bools, Floats
from redan.core.limits import UNLIMITED
from redan.rules.threat import COST_MARGIN
from redan.search.boxes.branch import NO_GAP, branch_and_bound, cap_below, has_stale_values
from redan.search.boxes.costs import edit_cost
from redan.search.boxes.intervals import load_row
from redan.search.boxes.local import coordinate_search, gradient_search, neighbourhood_search
from redan.search.boxes.packing import PackedModel
from redan.search.boxes.points import BORDERLINE, PASSES, classify_point, copy_point, simplify_point
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.reach import reset_box, start_row
from redan.search.boxes.registers import INF, helper, kernel
from redan.search.boxes.trees import TreeWalk
from redan.search.boxes.workspace import Workspace

# Each round of a hard row gets three times the work of the last, and this many rounds fit the whole.
_ROUNDS = 3
# The short searches at lower costs in each round.
_PROBES = 5
# The share of a row's work in which the trees' own minima may decide it, before decomposition takes over.
_PLAIN_SHARE = 1 / 200
# Without a budget, each probe that proves its cost is followed by one this many times higher.
_GROWTH = 8
# Where ranges are held in the searches after the proof, and what divides the work for each of those.
_RANGE_SHARES = (0.5, 1.0, 0.0)
_HEURISTIC_DIVISOR = 6
# A borderline edit is proposed only if it is cheaper than the sure one by this share.
_WORTH_PROPOSING = 1e-3


class Schedule(NamedTuple):
    """The settings of every row's search."""

    # The work that a row may take.
    steps: float
    # The share of the best cost by which the proven bound may stay short of it.
    gap: float
    # Whether to try for no gap at all afterwards.
    exact: bool
    # The probes in a round, if more than _PROBES.
    bisections: int
    # Whether rows that the trees' own minima do not soon decide go on to dual decomposition.
    decompose: bool
    # From 1 to RNG_MODULUS - 1.
    seed: int


@helper
def _start_decomposing(ws: Workspace, walk: TreeWalk | None) -> None:
    """Start from no tolls, so that no row depends on the one before."""
    ws.state[0].decomposing = True
    ws.lowest_point.fill(0.0)
    if walk is not None:
        walk.parts.tolls.fill(0.0)
        walk.parts.multiplier.fill(0.0)


@helper
def _search_within_budget(
    program: FormulaProgram,
    model: PackedModel,
    ws: Workspace,
    schedule: Schedule,
    work: float,
    range_share: float,
) -> float:
    """Search one row with this much `work`. Returns a cost up to which nothing passes, or -1.

    That cost is proven only if `range_share` is NaN, as in `branch_and_bound`.
    """
    state = ws.state[0]
    lower = -1.0
    gap = schedule.gap
    undecided_up_to = min(state.budget * COST_MARGIN + 1e-300, cap_below(ws, state.best_cost, gap))
    limit = state.work + work
    steps = work / 4 / 3 ** (_ROUNDS - 1)
    start = state.work
    state.decomposing = False
    # The decomposition sees the whole problem if that is one forest on independent columns.
    sees_all = len(model.members) == 1 and len(program.steps) + len(program.constraints) == 0
    while state.work < limit and undecided_up_to > lower:
        # A hard row is bisected with cheap probes: low ones prove something, high ones find something.
        low, high = max(lower, 0.0), undecided_up_to
        at_top = True
        for _ in range(1 + max(_PROBES, schedule.bisections)):
            cap = undecided_up_to if at_top else low + (high - low) / (2 if low > 0 else 3)
            if not at_top and high > _GROWTH * max(low, state.scale):
                cap = max(_GROWTH * low, state.scale)
            allowed = min(steps if at_top else steps / _PROBES, limit - state.work)
            if schedule.decompose and gap > NO_GAP and not state.decomposing:
                allowed = work * _PLAIN_SHARE
            reset_box(program, ws.box)
            finished = branch_and_bound(program, model, ws, cap, gap, allowed, range_share)
            if state.cap < cap:
                undecided_up_to = min(undecided_up_to, state.cap)
            if finished:
                lower = max(lower, state.cap)
                low = max(lower, 0.0)
            high = min(undecided_up_to, high if finished else cap)
            at_top = False
            if schedule.decompose and not (finished or state.decomposing):
                _start_decomposing(ws, ws.tree_walk)
                at_top = state.best_cost > state.budget
            if undecided_up_to <= lower or low >= (1 - gap) * high:
                break
        if undecided_up_to > lower:
            # Once there is an evasion, the decomposition improves it better than local searches do.
            helped = state.decomposing and sees_all and state.best_cost <= state.budget
            if gap > NO_GAP and state.work < limit and not helped:
                state.horizon = min(state.budget, max(_GROWTH * lower, state.scale))
                coordinate_search(program, model, ws, steps)
                if len(model.trees.roots):
                    neighbourhood_search(program, model, ws, steps)
                else:
                    gradient_search(program, model, ws, steps, ws.crown)
                undecided_up_to = min(undecided_up_to, cap_below(ws, state.best_cost, gap))
            steps *= 3
        elif (
            gap > NO_GAP
            and schedule.exact
            and min(state.best_cost, state.borderline_cost) <= state.budget
            and np.isnan(range_share)
        ):
            # The row is decided. A little more work may close the gap altogether.
            gap = NO_GAP
            undecided_up_to = cap_below(ws, min(state.best_cost, state.borderline_cost), NO_GAP)
            steps = min((state.work - start) / 2 + work / 1000, work / 20)
            limit = state.work + 2 * steps
    return lower


@helper
def _load_workspace(program: FormulaProgram, ws: Workspace, row: Floats) -> None:
    """Set every set of registers to the unedited `row`."""
    start_row(program, ws.unedited, ws.binding, row)
    for registers in (ws.box, ws.at_point, ws.scratch):
        load_row(program, registers, row)
    for j in range(program.n_columns):
        ws.box[j].ref = row[j]


@helper
def _typical_cost(program: FormulaProgram, row: Floats) -> float:
    """The least that it costs to move a priced column by its own size, or by 1 if that is more."""
    least = INF
    for j in range(program.n_free):
        cost = edit_cost(program.rules[j], 0.0, max(abs(row[j]), 1.0))
        if 0 < cost < least:
            least = cost
    return least if least < INF else 1.0


@kernel
def classify_edits(
    program: FormulaProgram, model: PackedModel, ws: Workspace, rows: Floats, edits: Floats, passes: Bools
) -> None:
    """Set `passes` to whether each row's edit may pass wherever its ranged columns fall."""
    for i in range(len(rows)):
        _load_workspace(program, ws, rows[i])
        copy_point(ws.point, edits[i])
        passes[i] = classify_point(program, model, ws) >= BORDERLINE


@kernel
def search_rows(
    program: FormulaProgram,
    model: PackedModel,
    ws: Workspace,
    schedule: Schedule,
    rows: Floats,
    lower: Floats,
    upper: Floats,
    found: Floats,
) -> None:
    """Search each row. Sets `lower` to a cost up to which nothing passes, or to -1.

    `upper` gets the cost of the cheapest sure evasion. `found[i]` gets up to two points. The first is that
    evasion. The second is cheaper, but within the library's rounding of the threshold, so that only the model
    itself can decide it.
    """
    state = ws.state[0]
    for i in range(len(rows)):
        _load_workspace(program, ws, rows[i])
        state.best_cost = state.borderline_cost = INF
        state.work = 0.0
        state.scale = state.budget if state.budget < UNLIMITED else _typical_cost(program, rows[i])
        state.rng_state = schedule.seed
        state.has_stale = has_stale_values(program, ws)
        # The first turn is the proof. One loop serves all turns, so that the search is compiled once.
        for turn in range(1 + len(_RANGE_SHARES)):
            proving = turn == 0
            work = schedule.steps if proving else schedule.steps / _HEURISTIC_DIVISOR
            range_share = np.nan if proving else _RANGE_SHARES[turn - 1]
            cost = _search_within_budget(program, model, ws, schedule, work, range_share)
            if proving:
                lower[i] = cost
            # A proof that ends at something other than a sure evasion leaves one still to be found.
            if lower[i] >= min(cap_below(ws, state.best_cost, 3 * schedule.gap), state.budget):
                break
        upper[i] = state.best_cost
        for slot in range(2):
            sure = slot == 0
            cost = state.best_cost if sure else state.borderline_cost
            if cost < (INF if sure else state.best_cost * (1 - _WORTH_PROPOSING)):
                copy_point(ws.point, ws.best_point if sure else ws.borderline_point)
                simplify_point(program, model, ws, PASSES if sure else BORDERLINE)
                copy_point(found[i, slot], ws.point)
