"""A lower bound on a sum of trees over a box: each tree's lowest leaf that the box can reach.

Invariant of the walk: every affordable row of the box ends in a leaf that has been counted, that lies under a
stacked branch, or that is no lower than one counted. The sum of the trees' minima is therefore under the sum
at any one row. The walk can also list the forks that it passes, from which `decomposition` tightens it.
"""

from typing import NamedTuple

import numpy as np

from redan.core import jit
from redan.search.boxes.costs import as_term, edit_cost
from redan.search.boxes.decomposition import Decomposition, new_decomposition
from redan.search.boxes.packing import PackedTrees
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.registers import INF, Record, Records, helper, record_type

# A move is a free column's step across a threshold. `move_key` is twice its register, plus 1 if it rises.
MOVE = record_type(floats="cost", ints="move_key")
# A subtree still to visit. The path to its `node` makes `count` earlier moves and then this one, costs
# `spent` in all, and leaves the reference point's own path at the node `fork`. It hangs from `edge`.
BRANCH = record_type(floats="cost spent", ints="node move_key count fork edge")
# Trees with shared children can have more paths than any search could walk.
_MOST_VISITS = 1 << 16
# A search for evasions ranks splits by their gain over this plus their share of the spare cost.
_BASE_COST_SHARE = 0.1
# Where the forks are listed, the decomposition ranks the splits, and the walk only breaks its ties.
_TIE_BREAK = 1e-6


@jit.by_reference
class TreeWalk(NamedTuple):
    """Scratch arrays: the stack of branches, the moves on the current path, and the forks passed."""

    branches: Records
    moves: Records
    parts: Decomposition


def new_tree_walk(program: FormulaProgram, trees: PackedTrees, decompose: bool) -> TreeWalk:
    """Scratch arrays that are deep enough for these trees, with room for their forks if `decompose`."""
    level = trees.roots
    depth = 0
    while len(inner := trees.nodes[level][trees.nodes["register"][level] >= 0]):
        level = np.unique(np.concatenate([inner["left"], inner["right"]]))
        depth += 1
    return TreeWalk(
        branches=np.zeros(depth + 1, BRANCH),
        moves=np.zeros(depth + 1, MOVE),
        parts=new_decomposition(program, trees.nodes if decompose else trees.nodes[:0]),
    )


@helper
def goes_left(node: Record, value: float) -> bool:
    """Whether a row with this value, which may be NaN, takes the node's left branch."""
    return node.missing_left if np.isnan(value) else value <= node.threshold


@helper
def leaf_sum(trees: PackedTrees, start: int, stop: int, registers: Records) -> tuple[float, int]:
    """The trees' sum at the reference point, and the nodes visited."""
    total = 0.0
    visits = 0
    for tree in range(start, stop):
        node = trees.nodes[trees.roots[tree]]
        while node.register >= 0:
            node = trees.nodes[node.left if goes_left(node, registers[node.register].ref) else node.right]
            visits += 1
        total += node.low
    return total, visits


@helper
def _lowest_leaf(node: Record, sign: float) -> float:
    """The least of sign * leaf under the node."""
    return node.low if sign > 0 else -node.high


@helper
def _paid(moves: Records, count: int, move_key: int) -> float:
    """What the first `count` moves of the path have already paid to move this column this way."""
    paid = 0.0
    for k in range(count):
        if moves[k].move_key == move_key:
            paid = max(paid, moves[k].cost)
    return paid


@helper
def _add_fork(parts: Decomposition, n_forks: int, index: int, edge: int, crossing: int, cost: float) -> None:
    """List the node `index` as a fork that hangs from `edge`."""
    fork = parts.forks[n_forks]
    fork.node = index
    fork.parent = edge
    fork.crossing = crossing
    parts.crossings[crossing].cost = cost
    parts.edges[edge].leaf = 0.0


@helper
def forest_lower_bound(
    program: FormulaProgram,
    trees: PackedTrees,
    member: Record,
    registers: Records,
    spare_cost: float,
    sign: float,
    heuristic: bool,
    walk: TreeWalk,
    listing: bool,
) -> tuple[float, float, int, int]:
    """Bound one member's sum of leaves over the box: from below if `sign` is 1, and its negative if -1.

    Where costs add up, a leaf counts only if its own path costs at most `spare_cost` more than the reference
    point, which must be the box's cheapest corner. Each tree adds its gap to the `looseness` of the column at
    which its lowest leaf's path leaves the reference point's. If `heuristic`, cheap splits rank higher.

    Returns the least of sign * (sum of leaves), that quantity at the reference point, the work done, and the
    number of forks. That is 0 unless `listing` asks for them in `walk.parts`, and all of them fit there.
    """
    nodes = trees.nodes
    branches = walk.branches
    moves = walk.moves
    parts = walk.parts
    n_forks = int(listing)
    # The leaves of the trees without a fork add up here.
    parts.edges[1].leaf = 0.0
    total = 0.0
    reference = 0.0
    work = 0
    for tree in range(member.start, member.stop):
        index = trees.roots[tree]
        best = INF
        at_ref = INF
        first_fork = -1
        best_spent = 0.0
        pending = 0
        count = 0
        spent = 0.0
        fork = -1
        visits = 0
        edge = 0
        # Only leaves under this matter: the best so far, unless every fork is to be listed.
        cutoff = INF
        while True:
            # Follow the reference point down to a leaf, and stack the other branches that the box reaches.
            node = nodes[index]
            while node.register >= 0 and _lowest_leaf(node, sign) < cutoff:
                visits += 1
                reg = registers[node.register]
                rising = goes_left(node, reg.ref)
                if rising:
                    near, far = node.left, node.right
                    reachable = reg.hi > node.threshold or (reg.maybe_nan and not node.missing_left)
                else:
                    near, far = node.right, node.left
                    has_lower = reg.lo <= reg.hi and reg.lo <= node.threshold
                    reachable = has_lower or (reg.maybe_nan and node.missing_left)
                if reachable and far != near and _lowest_leaf(nodes[far], sign) < cutoff:
                    cost = 0.0
                    extra = 0.0
                    move_key = 2 * node.register + rising
                    if program.costs_add and node.register < program.n_free and abs(reg.old) < INF:
                        rule = program.rules[node.register]
                        value = np.floor(node.threshold) + rising if rule.integer else node.threshold
                        cost = as_term(program, rule.flat_price + rule.price * abs(value - reg.old))
                        cost = max(cost - as_term(program, edit_cost(rule, reg.old, reg.ref)), 0.0)
                        extra = max(cost - _paid(moves, count, move_key), 0.0)
                    if not spent + extra > spare_cost:
                        branch = branches[pending]
                        branch.node = far
                        branch.move_key = move_key
                        branch.cost = cost
                        branch.count = count
                        branch.spent = spent + extra
                        branch.fork = index if fork < 0 else fork
                        pending += 1
                        n_forks = n_forks if n_forks < len(parts.forks) else 0
                        if n_forks:
                            crossing = 0 if reg.maybe_nan else parts.crossing_of[index, int(rising)]
                            _add_fork(parts, n_forks, index, edge, crossing, cost)
                            edge = 2 * n_forks
                            branch.edge = edge + 1
                            n_forks += 1
                index = near
                node = nodes[index]
            value = _lowest_leaf(node, sign)
            if node.register < 0 and value < cutoff:
                at_ref = value if fork < 0 else at_ref
                if value < best:
                    best = value
                    first_fork = fork
                    best_spent = spent
                if not n_forks:
                    cutoff = value
                elif edge:
                    parts.edges[edge].leaf = parts.edges[edge].least = parts.edges[edge].most = value
                else:
                    parts.edges[1].leaf += value
            if pending == 0:
                break
            if visits > _MOST_VISITS:
                # The tree's lowest leaf is a bound whatever the box.
                best = _lowest_leaf(nodes[trees.roots[tree]], sign)
                n_forks = 0
                first_fork = branches[0].fork
                break
            pending -= 1
            branch = branches[pending]
            index = branch.node
            count = branch.count + 1
            spent = branch.spent
            fork = branch.fork
            edge = branch.edge
            moves[count - 1].move_key = branch.move_key
            moves[count - 1].cost = branch.cost
        total += best
        reference += at_ref
        work += visits + 2
        if first_fork >= 0:
            reg = registers[nodes[first_fork].register]
            gain = member.weight * (at_ref - best) * (_TIE_BREAK if listing else 1.0)
            if heuristic and program.costs_add and spare_cost > 0:
                gain /= _BASE_COST_SHARE + best_spent / spare_cost
            reg.looseness += gain
            if gain > reg.split_gain:
                reg.split_gain = gain
                reg.split_node = first_fork
    return total, reference, work, n_forks
