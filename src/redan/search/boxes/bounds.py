"""Bounding a whole model's margin over a box, from the bounds of its members.

The bounds are sound because each member's own bound is (`trees`, `decomposition`, `crown`), each is widened
by the most that the library's rounding can move it anywhere in the box, links never fall, and weights are
positive. Rows in which a network's input is missing and has no fill are left out; `search.BoxSearch` covers
those.

A helper that takes `walk` or `crown` returns at once if that is None, so that the rest is not compiled.
"""

import numpy as np

from redan.search.boxes import packing
from redan.search.boxes.crown import backward_pass
from redan.search.boxes.decomposition import decomposed_bound
from redan.search.boxes.packing import PackedModel
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.registers import INF, Record, Records, helper
from redan.search.boxes.trees import TreeWalk, forest_lower_bound, leaf_sum
from redan.search.boxes.unit_ranges import CrownBuffers, fill_missing, forward_pass, output_range
from redan.search.boxes.workspace import Workspace

# A slack this large means sums near the end of float32's range, where a library may answer anything.
_OVERFLOW = 1e28
# Covers the rounding of one step of a link as it is computed here.
_LINK_ERROR = 1e-14


@helper
def _member_score(model: PackedModel, member: Record, value: float, rounding_sign: float) -> float:
    """A member's weighted score at the margin `value`, rounded down (`rounding_sign` -1) or up (1)."""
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
        value += rounding_sign * (member.error + _LINK_ERROR) * max(1.0, abs(value))
    return (
        member.weight * (value + rounding_sign * model.rounding * abs(value)) if abs(value) < INF else value
    )


@helper
def _slack(program: FormulaProgram, model: PackedModel, k: int, registers: Records) -> float:
    """The most that rounding can move member k's margin anywhere in the box."""
    slack = model.members[k].slack
    if not model.members[k].forest:
        for j in range(program.n_columns):
            if model.networks.read[j]:
                slack += model.growth[k, j] * max(-registers[j].net_lo, registers[j].net_hi)
    return slack if slack < _OVERFLOW else INF


@helper
def _forest_bound(
    program: FormulaProgram,
    model: PackedModel,
    ws: Workspace,
    member: Record,
    registers: Records,
    spare_cost: float,
    walk: TreeWalk | None,
) -> tuple[float, float, int]:
    """The least sum of a member's leaves in the box, their sum at the reference point, and the work done."""
    if walk is None:
        return -INF, -INF, 0
    state = ws.state[0]
    least, at_ref, work, n_forks = forest_lower_bound(
        program, model.trees, member, registers, spare_cost, 1.0, state.heuristic, walk, state.decomposing
    )
    # A sum above this is flagged. In a blend that depends on the other members.
    enough = INF
    if len(model.members) == 1 and member.link == member.link_stop:
        enough = (state.pass_margin if state.heuristic else state.flag_margin) - member.bias + member.slack
    if n_forks > 1 and least <= enough and (at_ref > enough or enough == INF):
        shared = spare_cost if program.costs_add else 0.0
        bound, lowest, more = decomposed_bound(
            walk.parts, n_forks, registers, shared, enough, member.weight, ws.lowest_point
        )
        least = max(least, bound)
        state.guided = lowest <= enough < INF
        work += more
    return least, at_ref, work


@helper
def _network_bound(
    program: FormulaProgram,
    model: PackedModel,
    unedited: Records,
    member: Record,
    registers: Records,
    spare_cost: float,
    crown: CrownBuffers | None,
) -> tuple[float, int]:
    """The least margin of a network in the box, and the work done."""
    if crown is None:
        return -INF, 0
    count, work = forward_pass(program, model.networks, member, registers, spare_cost, crown)
    if count < 0:
        return -INF, work
    return backward_pass(program, model.networks, member, registers, unedited, spare_cost, crown, count), work


@helper
def _forest_most(
    program: FormulaProgram,
    model: PackedModel,
    state: Record,
    member: Record,
    registers: Records,
    exact: bool,
    walk: TreeWalk | None,
) -> tuple[float, int]:
    """The most that a member's leaves add up to for one edit, and the work done."""
    if walk is None:
        return INF, 0
    if exact:
        return leaf_sum(model.trees, member.start, member.stop, registers)
    negated, _, work, _ = forest_lower_bound(
        program, model.trees, member, registers, 0.0, -1.0, state.heuristic, walk, False
    )
    return -negated, work


@helper
def _network_range(
    program: FormulaProgram,
    model: PackedModel,
    member: Record,
    registers: Records,
    crown: CrownBuffers | None,
) -> tuple[float, float, int]:
    """The least and the most margin of a network for one edit, and the work done."""
    if crown is None:
        return -INF, INF, 0
    count, work = forward_pass(program, model.networks, member, registers, 0.0, crown)
    least, most = output_range(model.networks, member, crown) if count >= 0 else (-INF, INF)
    return least, most, work


@helper
def lower_bound(
    program: FormulaProgram, model: PackedModel, ws: Workspace, registers: Records, spare_cost: float
) -> tuple[float, float]:
    """The least margin that the library can give in the box, and the same with the trees held at `ref`.

    Only edits that cost at most `spare_cost` more than the reference point count. Each register's `looseness`
    is set to its share in the bound's gap.
    """
    state = ws.state[0]
    state.guided = False
    for reg in registers:
        reg.looseness = reg.split_gain = 0.0
    if len(model.networks.layers) and not fill_missing(program, model.networks, registers):
        return INF, INF
    total = reference = 0.0
    for k in range(len(model.members)):
        member = model.members[k]
        if member.forest:
            least, at_ref, work = _forest_bound(
                program, model, ws, member, registers, spare_cost, ws.tree_walk
            )
        else:
            least, work = _network_bound(program, model, ws.unedited, member, registers, spare_cost, ws.crown)
            at_ref = least
        state.work += work
        slack = _slack(program, model, k, registers)
        least = least + member.bias - slack
        at_ref = at_ref + member.bias - slack
        total += _member_score(model, member, least if not np.isnan(least) else -INF, -1.0)
        reference += _member_score(model, member, at_ref if not np.isnan(at_ref) else -INF, -1.0)
    return total, reference


@helper
def point_bounds(
    program: FormulaProgram, model: PackedModel, ws: Workspace, registers: Records, exact: bool
) -> tuple[float, float]:
    """The most and the least margin that the library can give for one edit, wherever its ranges fall.

    `exact` says that no column has a range. Without that, the second result is INF.
    """
    state = ws.state[0]
    if len(model.networks.layers) and not fill_missing(program, model.networks, registers):
        return INF, INF
    most = least = 0.0
    for k in range(len(model.members)):
        member = model.members[k]
        if member.forest:
            value, work = _forest_most(program, model, state, member, registers, exact, ws.tree_walk)
            lowest = value
        else:
            lowest, value, work = _network_range(program, model, member, registers, ws.crown)
        state.work += work
        slack = _slack(program, model, k, registers)
        if not (value < INF and slack < INF):
            # Where a network has no bound, as for the logarithm of 0, the library may answer anything.
            return INF, -INF if exact and lowest == -INF else INF
        most += _member_score(model, member, value + member.bias + slack, 1.0)
        least += _member_score(model, member, lowest + member.bias - slack, -1.0)
    return most, least if exact else INF
