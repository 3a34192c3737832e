"""Dual decomposition: a bound on a sum of trees that makes them agree about the columns.

Each tree's lowest leaf may be in the box while no row reaches them all. So a tree pays a toll for each edge
that it takes, and the edge's column refunds that toll if its value lies on the edge's side of the threshold.
The trees and the columns are then minimised separately. Subgradient steps raise the tolls where the two
disagree, and the bound tends to that of the linear program in Mišić, "Optimization of Tree Ensembles".

The bound is sound for any tolls that are not negative, since a row is refunded all that its trees pay. Where
costs add up, the columns also pay a multiplier times their cost, and get back that times the spare cost.
"""

from typing import NamedTuple

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.registers import INF, Records, helper, record_type

# A fork is a tree's `node` whose two sides the box reaches. Fork i has the edge 2i, which the reference point
# takes, and 2i + 1. It hangs from the edge `parent`, and `weight` scales its steps. Fork 0 is a stand-in:
# every tree hangs from its edge 0, and its edge 1 holds the sum of the trees that have no fork.
FORK = record_type(floats="weight", ints="node parent crossing")
# `leaf` is the value of the leaf that ends the edge, or 0. `least` is the lowest sum of tolls and leaf under
# it, and `most` the highest leaf. `taken` is 1 if its tree takes it, and `step` is its mean subgradient.
EDGE = record_type(floats="leaf least most toll step taken")
# A crossing is a column's move from the reference point over a threshold, to `value`. A move's key is twice
# its register, plus 1 if it rises. Crossings are in order of key and then of distance, after a stand-in for
# the forks that have no tolls. `refund` is what the crossing gains, `made` is 1 if the column makes it, and
# `share` is the running mean of that.
CROSSING = record_type(floats="value cost refund made share weight", ints="move_key node")
# Covers the rounding of the sums of tolls.
_SUM_ERROR = 1e-9
# With more forks than this, one box would take much of a row's work.
_MOST_FORKS = 1 << 15
# The share of a running mean that each turn keeps: for the subgradients, and for the crossings made.
_MOMENTUM = 0.7
_MEMORY = 0.85
# The share of Polyak's step to take at first, and what is left of it after a turn that does not help.
_STEP_SHARE = 0.1
_STEP_DECAY = 0.93
# A point is tried every few turns. The steps end if these closed less than a share of the gap.
_TURNS = 60
_TURNS_A_POINT = 5
_LEAST_PROGRESS = 0.3
# The columns may spend many times the spare cost, which counts as no more than this.
_MOST_OVERSPENT = 3.0
_ROUNDING_HALVINGS = 6


@jit.by_reference
class Decomposition(NamedTuple):
    """The part of a forest that a box reaches, and its tolls."""

    forks: Records
    edges: Records
    crossings: Records
    # Each node's crossing when falling and when rising; whether each crossing is in use; a list of those.
    crossing_of: Ints
    in_use: Ints
    used: Ints
    # Each node's last tolls, left and right, and the last multiplier. The next box starts from them.
    tolls: Floats
    multiplier: Floats


def new_decomposition(program: FormulaProgram, nodes: Records) -> Decomposition:
    """Room for the forks among these nodes."""
    inner = np.flatnonzero((nodes["register"] >= 0) & (nodes["register"] < program.n_moving))
    register, threshold = nodes["register"][inner], nodes["threshold"][inner]
    whole = program.rules["integer"][register] & (register < program.n_free)
    falling = np.where(whole, np.floor(threshold), threshold)
    rising = np.where(whole, falling + 1, np.nextafter(threshold, INF))
    # Complex numbers sort by their real part first.
    keys = np.zeros((len(inner), 2), complex)
    keys.real, keys.imag = 2 * register[:, None] + [0, 1], np.stack([-falling, rising], axis=1)
    distinct, position = np.unique(keys.ravel(), return_inverse=True)
    crossings = np.zeros(1 + len(distinct), CROSSING)
    crossings["move_key"][1:] = distinct.real
    crossings["value"][1:] = np.where(distinct.real % 2, distinct.imag, -distinct.imag)
    crossing_of = np.zeros((len(nodes), 2), np.int32)
    crossing_of[inner] = 1 + position.reshape(-1, 2)
    n_forks = 2 + min(len(inner), _MOST_FORKS)
    return Decomposition(
        forks=np.zeros(n_forks, FORK),
        edges=np.zeros(2 * n_forks, EDGE),
        crossings=crossings,
        crossing_of=crossing_of,
        in_use=np.zeros(len(crossings), np.int8),
        used=np.zeros(len(crossings), np.int32),
        tolls=np.zeros((len(nodes), 2)),
        multiplier=np.zeros(1),
    )


@helper
def _start(parts: Decomposition, n_forks: int) -> int:
    """Load the last tolls, and weigh each fork by the range of its leaves. Counts the crossings in use."""
    edges = parts.edges
    parts.in_use.fill(0)
    for i in range(n_forks - 1, 0, -1):
        fork = parts.forks[i]
        crossing = parts.crossings[fork.crossing]
        near, far, parent = edges[2 * i], edges[2 * i + 1], edges[fork.parent]
        parent.least, parent.most = min(near.least, far.least), max(near.most, far.most)
        tolled = fork.crossing > 0
        rising = crossing.move_key % 2
        fork.weight = tolled * (parent.most - parent.least)
        near.toll = tolled * parts.tolls[fork.node, 1 - rising]
        far.toll = tolled * parts.tolls[fork.node, rising]
        near.step = far.step = 0.0
        crossing.weight = fork.weight + (crossing.weight if parts.in_use[fork.crossing] else 0.0)
        crossing.node = fork.node
        crossing.refund = crossing.share = 0.0
        parts.in_use[fork.crossing] = 1
    count = 0
    for k in range(1, len(parts.in_use)):
        parts.used[count] = k
        count += parts.in_use[k]
    return count


@helper
def _minimise_trees(parts: Decomposition, n_forks: int, rate: float) -> tuple[float, float]:
    """Step the tolls, and find each tree's cheapest path.

    Returns the sum of those paths less the reference point's refunds, and the sum of all tolls.
    """
    edges = parts.edges
    total = edges[1].leaf
    size = 0.0
    for i in range(n_forks - 1, 0, -1):
        fork = parts.forks[i]
        near, far = edges[2 * i], edges[2 * i + 1]
        near.toll = max(near.toll + rate * fork.weight * near.step, 0.0)
        far.toll = max(far.toll + rate * fork.weight * far.step, 0.0)
        least = min(near.least + near.toll, far.least + far.toll)
        edges[fork.parent].least = least
        parts.crossings[fork.crossing].refund += far.toll - near.toll
        total += least * (fork.parent == 0) - near.toll
        size += near.toll + far.toll
    return total, size


@helper
def _minimise_columns(
    crossings: Records, used: Ints, multiplier: float, memory: float
) -> tuple[float, float]:
    """Move each column to where it gains most. Returns the gain, net of the multiplier, and the cost."""
    total = spent = 0.0
    first = 0
    while first < len(used):
        register = crossings[used[first]].move_key // 2
        stop = first
        start = best_start = best_stop = first
        refund = gain = cost = 0.0
        while stop < len(used) and crossings[used[stop]].move_key // 2 == register:
            crossing = crossings[used[stop]]
            if crossing.move_key != crossings[used[start]].move_key:
                start, refund = stop, 0.0
            stop += 1
            # A move makes every shorter crossing in its direction too.
            refund += crossing.refund
            if refund - multiplier * crossing.cost > gain:
                gain, cost = refund - multiplier * crossing.cost, crossing.cost
                best_start, best_stop = start, stop
        for k in range(first, stop):
            crossing = crossings[used[k]]
            crossing.made = 1.0 * (best_start <= k < best_stop)
            crossing.share = memory * crossing.share + (1 - memory) * crossing.made
            crossing.refund = 0.0
        total += gain
        spent += cost
        first = stop
    return total, spent


@helper
def _update_steps(parts: Decomposition, n_forks: int) -> float:
    """Add the disagreement between trees and columns to each `step`. Returns their weighted square norm."""
    edges = parts.edges
    norm = 0.0
    for i in range(1, n_forks):
        fork = parts.forks[i]
        near, far = edges[2 * i], edges[2 * i + 1]
        made = parts.crossings[fork.crossing].made
        far.taken = edges[fork.parent].taken * (far.least + far.toll < near.least + near.toll)
        near.taken = edges[fork.parent].taken - far.taken
        near_step = _MOMENTUM * near.step + (1 - _MOMENTUM) * (near.taken + made - 1)
        far_step = _MOMENTUM * far.step + (1 - _MOMENTUM) * (far.taken - made)
        # A toll of 0 cannot fall.
        near.step = max(near_step, -1.0 * (near.toll > 0))
        far.step = max(far_step, -1.0 * (far.toll > 0))
        norm += fork.weight * (near.step**2 + far.step**2)
    return norm


@helper
def _round(parts: Decomposition, used: Ints, n_forks: int, spare_cost: float) -> float:
    """Make the crossings with the highest shares that `spare_cost` pays for. Returns the forks' sum there."""
    crossings = parts.crossings
    low, high = 0.0, 1.0
    for turn in range(_ROUNDING_HALVINGS + 1):
        level = (low + high) / 2 if turn < _ROUNDING_HALVINGS else high
        spent = paid = 0.0
        move_key = register = -1
        for k in used:
            crossing = crossings[k]
            paid = paid if crossing.move_key == move_key else 0.0
            other_way = crossing.move_key != move_key and crossing.move_key // 2 == register
            crossing.made = 1.0 * (crossing.share > level and not other_way)
            if crossing.made:
                spent += crossing.cost - paid
                paid, move_key, register = crossing.cost, crossing.move_key, crossing.move_key // 2
        if spent > spare_cost:
            low = level
        elif turn == 0:
            break
        else:
            high = level
    edges = parts.edges
    total = edges[1].leaf
    for i in range(1, n_forks):
        fork = parts.forks[i]
        near, far = edges[2 * i], edges[2 * i + 1]
        far.taken = edges[fork.parent].taken * crossings[fork.crossing].made
        near.taken = edges[fork.parent].taken - far.taken
        total += near.taken * near.leaf + far.taken * far.leaf
    return total


@helper
def _finish(parts: Decomposition, used: Ints, n_forks: int, registers: Records, weight: float) -> None:
    """Keep the tolls for the next box, and rank the splits by how undecided their crossings are."""
    for i in range(1, n_forks):
        fork = parts.forks[i]
        rising = parts.crossings[fork.crossing].move_key % 2
        parts.tolls[fork.node, 1 - rising] = parts.edges[2 * i].toll
        parts.tolls[fork.node, rising] = parts.edges[2 * i + 1].toll
    for k in used:
        crossing = parts.crossings[k]
        reg = registers[crossing.move_key // 2]
        doubt = weight * crossing.weight * crossing.share * (1 - crossing.share)
        reg.looseness += doubt
        if doubt > reg.split_gain:
            reg.split_gain = doubt
            reg.split_node = crossing.node


@helper
def decomposed_bound(
    parts: Decomposition,
    n_forks: int,
    registers: Records,
    spare_cost: float,
    enough: float,
    weight: float,
    point: Floats,
) -> tuple[float, float, int]:
    """Bound the sum of the forks' leaves from below, stopping once it is known to be above `enough` or not.

    `spare_cost` is 0 if no cost is shared. Looseness counts `weight` times.
    Returns the bound, the sum at the lowest `point` found, and the work done.
    """
    crossings = parts.crossings
    used = parts.used[: _start(parts, n_forks)]
    parts.edges[0].taken = 1.0
    # The multiplier times the spare cost is one more toll, which weighs half as much as all the forks.
    cost_weight = 0.0
    for k in used:
        cost_weight += crossings[k].weight / 2
    multiplier = parts.multiplier[0] if spare_cost > 0 else 0.0
    bound = earlier = -INF
    lowest = INF
    rate = overspent = 0.0
    step_share = _STEP_SHARE
    for turn in range(_TURNS):
        total, size = _minimise_trees(parts, n_forks, rate)
        gain, spent = _minimise_columns(crossings, used, multiplier, min(turn / (turn + 1), _MEMORY))
        allowance = multiplier * spare_cost
        total -= gain + allowance + _SUM_ERROR * (size + allowance)
        if total > bound:
            bound = total
        else:
            step_share *= _STEP_DECAY
        if bound > enough:
            break
        norm = _update_steps(parts, n_forks)
        if spare_cost > 0:
            overspent = _MOMENTUM * overspent + (1 - _MOMENTUM) * min(spent / spare_cost - 1, _MOST_OVERSPENT)
            overspent = overspent if multiplier > 0 else max(overspent, 0.0)
            norm += cost_weight * overspent**2
        if turn % _TURNS_A_POINT == 0 or norm == 0:
            value = _round(parts, used, n_forks, spare_cost)
            if value < lowest:
                lowest = value
                for j in range(len(point)):
                    point[j] = registers[j].ref
                for k in used:
                    if crossings[k].made:
                        point[crossings[k].move_key // 2] = crossings[k].value
            stalled = bound - earlier < _LEAST_PROGRESS * (min(lowest, enough) - bound)
            if lowest <= enough < INF or norm == 0 or stalled:
                break
            earlier = bound
        # Polyak's step, aimed at the lowest sum seen.
        rate = step_share * max(lowest - total, 0.0) / norm
        if spare_cost > 0:
            multiplier = max(multiplier + rate * cost_weight * overspent / spare_cost, 0.0)
    parts.multiplier[0] = multiplier
    _finish(parts, used, n_forks, registers, weight)
    return bound, lowest, (turn + 3) * (n_forks + len(used)) + len(crossings) // 8
