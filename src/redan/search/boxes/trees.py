"""Bounding a sum of trees over a box."""

from typing import NamedTuple

import numpy as np

from redan.search.boxes.cells import INF, Record, Records, kernel, record
from redan.search.boxes.credits import BINS, Ledger, close_tree, ledger, most_gain, reset, share
from redan.search.boxes.packing import Trees
from redan.search.boxes.program import FormulaProgram

# A branch that the reference point does not take. Reaching it is move number `count` on the path, and
# costs `spent` in all; the path leaves the reference point's at the node `fork`.
DETOUR = record("cost spent", "node way count fork")
# `way` is twice the cell, plus 1 if it rises.
MOVE = record("cost", "way")
# Trees with shared children can have more paths than any search could walk.
_MOST_VISITS = 1 << 16
# With fewer free columns than this, splitting the box is quicker than crediting them.
_CREDITED = 8
# A search for evasions ranks splits by their gain over this plus their share of the spare cost.
_THRIFT = 0.1


class Trail(NamedTuple):
    """Working space: the branches still to walk, and the moves on the current path."""

    detours: Records
    moves: Records
    ledger: Ledger


def trail(tape: FormulaProgram, trees: Trees) -> Trail:
    level, depth = trees.roots, 0
    while len(inner := trees.nodes[level][trees.nodes["cell"][level] >= 0]):
        level, depth = np.unique(np.concatenate([inner["left"], inner["right"]])), depth + 1
    credited = tape.summed and tape.free >= _CREDITED and depth > 0
    return Trail(np.zeros(depth + 1, DETOUR), np.zeros(depth + 1, MOVE), ledger(tape.free * credited))


@kernel
def goes_left(node: Record, value: float) -> bool:
    return node.missing_left if value != value else value <= node.threshold


@kernel
def leaf_sum(trees: Trees, start: int, stop: int, cells: Records) -> tuple[float, int]:
    """The trees' sum at the reference point, and the nodes visited."""
    total, visits = 0.0, 0
    for tree in range(start, stop):
        node = trees.nodes[trees.roots[tree]]
        while node.cell >= 0:
            node = trees.nodes[node.left if goes_left(node, cells[node.cell].at) else node.right]
            visits += 1
        total += node.low
    return total, visits


@kernel
def _floor(node: Record, sign: float) -> float:
    return node.low if sign > 0 else -node.high


@kernel
def _paid(moves: Records, count: int, way: int) -> float:
    paid = 0.0
    for k in range(count):
        if moves[k].way == way:
            paid = max(paid, moves[k].cost)
    return paid


@kernel
def forest_floor(
    tape: FormulaProgram,
    trees: Trees,
    member: Record,
    cells: Records,
    spare: float,
    sign: float,
    thrifty: bool,
    trail: Trail,
) -> tuple[float, float, int]:
    """The least of sign * (sum of leaves) over the box, that sum at the reference point, and the work done.

    Where costs add up, a leaf counts only if its own path costs at most `spare` more than the reference
    point, which must be the box's cheapest corner. Each tree blames the first split between the two.
    """
    nodes, detours, moves = trees.nodes, trail.detours, trail.moves
    crediting = len(trail.ledger.written) > 0 and 0 < spare < INF and not thrifty
    if crediting:
        reset(trail.ledger)
    total, reference, unpaid, work = 0.0, 0.0, 0.0, 0
    for tree in range(member.start, member.stop):
        index, best, here, first_fork, paying = trees.roots[tree], INF, INF, -1, 0.0
        pending, count, spent, fork, visits, written = 0, 0, 0.0, -1, 0, 0
        # Only leaves under the bar matter. It is the best so far or, when crediting, the best at no cost.
        bar = INF
        while True:
            node = nodes[index]
            while node.cell >= 0 and _floor(node, sign) < bar:
                visits += 1
                cell = cells[node.cell]
                rising = goes_left(node, cell.at)
                if rising:
                    near, far = node.left, node.right
                    open_ = cell.hi > node.threshold or (cell.nan and not node.missing_left)
                else:
                    near, far = node.right, node.left
                    open_ = cell.hi >= cell.lo <= node.threshold or (cell.nan and node.missing_left)
                if open_ and far != near and _floor(nodes[far], sign) < bar:
                    cost, extra, way = 0.0, 0.0, 2 * node.cell + rising
                    if tape.summed and node.cell < tape.free and abs(cell.at) < INF:
                        rule = tape.rules[node.cell]
                        edge = np.floor(node.threshold) + rising if rule.integer else node.threshold
                        cost = rule.price * abs(edge - cell.at)
                        extra = max(cost - _paid(moves, count, way), 0.0)
                    if not spent + extra > spare:
                        detour = detours[pending]
                        detour.node, detour.way, detour.cost, detour.count = far, way, cost, count
                        detour.spent, detour.fork = spent + extra, index if fork < 0 else fork
                        pending += 1
                index = near
                node = nodes[index]
            value = _floor(node, sign)
            if node.cell < 0 and value < bar:
                here = value if fork < 0 else here
                if value < best:
                    best, first_fork, paying = value, fork, spent
                if not (crediting and spent > 0):
                    bar = value
                else:
                    visits += 2 * count
                    for k in range(count):
                        way, cost = moves[k].way, moves[k].cost
                        if cost > 0 and cost >= _paid(moves, count, way):
                            written = share(
                                trail.ledger, written, way, cost, spare, (bar - value) * cost / spent
                            )
            if pending == 0:
                break
            if visits > _MOST_VISITS:
                best = bar = _floor(nodes[trees.roots[tree]], sign)
                first_fork = detours[0].fork
                break
            pending -= 1
            detour = detours[pending]
            index, count, spent, fork = detour.node, detour.count + 1, detour.spent, detour.fork
            moves[count - 1].way, moves[count - 1].cost = detour.way, detour.cost
        close_tree(trail.ledger, written)
        total, reference, unpaid = total + best, reference + here, unpaid + bar
        work += visits + 2 + 2 * written
        if first_fork >= 0:
            cell, gain = cells[nodes[first_fork].cell], member.weight * (here - best)
            if thrifty and tape.summed and spare > 0:
                gain /= _THRIFT + paying / spare
            cell.blame += gain
            if gain > cell.gain:
                cell.gain, cell.cut = gain, first_fork
    if crediting and unpaid > total:
        total = max(total, unpaid - most_gain(trail.ledger, spare, unpaid - total))
        work += 4 * BINS * trail.ledger.cells[-1]
    return total, reference, work
