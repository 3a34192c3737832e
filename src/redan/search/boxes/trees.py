"""Bounding a sum of trees over a box."""

from redan.search.boxes.cells import INF, Record, Records, kernel, record
from redan.search.boxes.packing import Trees
from redan.search.boxes.tape import Tape

# A branch that the reference point does not take. Reaching it is move number `count` on the path, costs
# `cost` on `cell` and `spent` in all, and starts at the node `fork`. `made_*` list the current path's moves.
DETOUR = record("cost spent made_cost", "node cell count fork made_cell")
# Trees with shared children can have more paths than any search could walk.
_MOST_VISITS = 1 << 16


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
def forest_floor(
    tape: Tape, trees: Trees, member: Record, cells: Records, spare: float, sign: float, detours: Records
) -> tuple[float, float, int]:
    """The least of sign * (sum of leaves) over the box, that sum at the reference point, and the work done.

    Where costs add up, a leaf counts only if its own path costs at most `spare` more than the reference
    point, which must be the box's cheapest corner. Each tree blames the first split between the two.
    """
    nodes = trees.nodes
    total, reference, work = 0.0, 0.0, 0
    for tree in range(member.start, member.stop):
        index, best, here, first_fork = trees.roots[tree], INF, INF, -1
        pending, count, spent, fork, visits = 0, 0, 0.0, -1, 0
        while True:
            node = nodes[index]
            while node.cell >= 0 and _floor(node, sign) < best:
                visits += 1
                cell = cells[node.cell]
                if goes_left(node, cell.at):
                    near, far = node.left, node.right
                    open_ = cell.hi > node.threshold or (cell.nan and not node.missing_left)
                else:
                    near, far = node.right, node.left
                    open_ = cell.hi >= cell.lo <= node.threshold or (cell.nan and node.missing_left)
                if open_ and far != near and _floor(nodes[far], sign) < best:
                    cost = paid = 0.0
                    if tape.summed and node.cell < tape.free and cell.at == cell.at:
                        cost = tape.rules[node.cell].price * abs(node.threshold - cell.at)
                        for k in range(count):
                            if detours[k].made_cell == node.cell:
                                paid = max(paid, detours[k].made_cost)
                    if not spent + cost - paid > spare:
                        detour = detours[pending]
                        detour.node, detour.cell, detour.cost, detour.count = far, node.cell, cost, count
                        detour.spent = spent + cost - paid if cost > paid else spent
                        detour.fork = index if fork < 0 else fork
                        pending += 1
                index = near
                node = nodes[index]
            if node.cell < 0 and _floor(node, sign) < best:
                best, first_fork = _floor(node, sign), fork
                if fork < 0:
                    here = best
            if pending == 0:
                break
            if visits > _MOST_VISITS:
                best, first_fork = _floor(nodes[trees.roots[tree]], sign), detours[0].fork
                break
            pending -= 1
            detour = detours[pending]
            index, count, spent, fork = detour.node, detour.count + 1, detour.spent, detour.fork
            detours[count - 1].made_cell, detours[count - 1].made_cost = detour.cell, detour.cost
        total, reference, work = total + best, reference + here, work + visits + 2
        if first_fork >= 0:
            cell, gain = cells[nodes[first_fork].cell], member.weight * (here - best)
            cell.blame += gain
            if gain > cell.gain:
                cell.gain, cell.cut = gain, first_fork
    return total, reference, work
