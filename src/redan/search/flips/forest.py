"""The floor under a sum of trees.

In each tree, a leaf that lowers the output by g and needs the further edits S must be covered:
the credits of S in that tree add up to at least g. Single edits are credited first. What a deeper
leaf still lacks goes to its least credited edit, where it is least likely to count. A column's
credit is the sum over trees.
"""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Bools, Floats, Ints
from redan.models.forms import Forest
from redan.search.flips.hooks import Moves, Plugin, Walk, implement, inner

WORK = 1e9


class ForestState(NamedTuple):
    roots: Ints
    # For each node: its column (LEAF at a leaf), and its child where the cell is 0 and where it is 1.
    nodes: Ints
    # The lowest leaf under each node.
    low: Floats
    bias: float
    cheapest: float
    # For splits on cells that are neither 0 nor 1, which `begin` settles once for the row.
    by_column: Ints
    column_start: Ints
    threshold: Floats
    children: Ints
    missing_left: Bools
    settled: Ints
    # The row as 0 and 1; each tree's output for it; each column's credit in all trees, and in one.
    bit: Ints
    output: Floats
    total: Floats
    local: Floats
    # Columns with a credit in one tree, and each tree's single-edit credits.
    touched: Ints
    single_start: Ints
    single_column: Ints
    single_gain: Floats
    # For each edit on the way to a leaf: the column, the next node to visit, the cost left.
    edit: Ints
    resume: Ints
    left: Floats


LEAF = np.uint32(2**32 - 1)


def build(form: Forest, moves: Moves) -> Plugin:
    children = np.stack(
        [form.left, form.right, *(np.where(form.threshold >= v, form.left, form.right) for v in (0, 1))], 1
    )
    nodes = np.column_stack([form.feature, children[:, 2:]]).astype(np.uint32)
    by_column = np.argsort(form.feature, kind="stable")
    start = np.searchsorted(form.feature[by_column], np.arange(form.width + 1))
    cheapest = float(moves.price[moves.add | moves.remove].min(initial=np.inf))
    width, trees = form.width, len(form.roots)
    # A single edit's credit belongs to a split on the row's own path, and paths may share nodes.
    singles = min(trees * width, len(nodes) * (1 if _apart(form) else trees)) + 1

    def state() -> ForestState:
        return ForestState(
            form.roots.astype(np.uint32),
            nodes.copy(),
            form.span[0],
            float(form.bias),
            cheapest,
            by_column,
            start,
            np.array(form.threshold, np.float64),
            children.astype(np.uint32),
            np.array(form.missing_left, bool),
            np.zeros(width + 1, np.int64),
            np.zeros(width, np.uint8),
            np.zeros(trees),
            np.zeros(width),
            np.zeros(width),
            np.zeros(width, np.uint32),
            np.zeros(trees + 1, np.int64),
            np.empty(singles, np.uint32),
            np.empty(singles),
            np.zeros(width + 1, np.uint32),
            np.zeros(width + 1, np.uint32),
            np.zeros(width + 1),
        )

    return Plugin(state, form.slack, WORK)


def _apart(form: Forest) -> bool:
    """Whether each tree keeps to its own stretch of the node arrays."""
    inner_nodes = np.flatnonzero(form.feature >= 0)
    tree = np.cumsum(np.bincount(form.roots, minlength=len(form.feature)))
    same = [tree[side[inner_nodes]] == tree[inner_nodes] for side in (form.left, form.right)]
    return bool(np.all(same)) and len(np.unique(form.roots)) == len(form.roots)


@inner
def _begin(state: ForestState, walk: Walk) -> None:
    for k in range(state.settled[-1]):
        column = state.settled[k]
        for node in state.by_column[state.column_start[column] : state.column_start[column + 1]]:
            state.nodes[node, 1] = state.children[node, 2]
    count = 0
    for column in walk.active[: walk.active_count[0]]:
        cell = walk.x[column]
        if cell != 0 and cell != 1:
            state.settled[count] = column
            count += 1
            for node in state.by_column[state.column_start[column] : state.column_start[column + 1]]:
                goes_left = state.missing_left[node] if np.isnan(cell) else cell <= state.threshold[node]
                state.nodes[node, 1] = state.children[node, 0 if goes_left else 1]
    state.settled[-1] = count


@inner
def _margin(state: ForestState, walk: Walk, depth: int) -> float:
    nodes, bit, x = state.nodes, state.bit, walk.x
    for column in range(len(bit)):
        bit[column] = x[column] == 1
    total, steps = state.bias, 0
    for tree in range(len(state.roots)):
        node = state.roots[tree]
        while nodes[node, 0] != LEAF:
            node = nodes[node, np.uint64(1) + bit[nodes[node, 0]]]
            steps += 1
        state.output[tree] = state.low[node]
        total += state.low[node]
    walk.work[0] += 2 * steps + len(bit) // 4
    return total


@inner
def _floor(state: ForestState, walk: Walk, depth: int, room: float) -> tuple[float, int]:
    base = _margin(state, walk, depth)
    several = room >= 2 * state.cheapest
    _credit_singles(state, walk, room if room >= 0 else np.inf, several)
    if several:
        _credit_deeper(state, walk, room)
    count = 0
    for column in range(len(state.total)):
        if state.total[column] > 0:
            walk.column[count], walk.credit[count] = column, state.total[column]
            count += 1
        state.total[column] = 0.0
    walk.work[0] += len(state.total)
    return base, count


@inner
def _credit_singles(state: ForestState, walk: Walk, room: float, several: bool) -> None:
    """Add up what each edit gains alone. Losses count too, unless a further edit might undo them."""
    nodes, bit, low, total, is_open = state.nodes, state.bit, state.low, state.total, walk.open
    one, count, steps = np.uint64(1), 0, 0
    for tree in range(len(state.roots)):
        node, output, closed = state.roots[tree], state.output[tree], 0
        while nodes[node, 0] != LEAF and not (several and low[node] >= output):
            column = nodes[node, 0]
            other, node = nodes[node, np.uint64(2) - bit[column]], nodes[node, one + bit[column]]
            steps += 1
            if is_open[column] and other != node and walk.price[column] <= room:
                # A path may split on a column twice. Only the first time can an edit leave it.
                is_open[column], state.touched[closed] = False, column
                closed += 1
                if several and low[other] >= output:
                    continue
                bit[column] ^= 1
                while nodes[other, 0] != LEAF:
                    other = nodes[other, one + bit[nodes[other, 0]]]
                    steps += 1
                bit[column] ^= 1
                gain = output - low[other]
                if gain > 0 or not several:
                    total[column] += gain
                    state.single_column[count], state.single_gain[count] = column, gain
                    count += 1
        for k in range(closed):
            is_open[state.touched[k]] = True
        state.single_start[tree + 1] = count
    walk.work[0] += 4 * steps


@inner
def _credit_deeper(state: ForestState, walk: Walk, room: float) -> None:
    nodes, bit, low, total, local = state.nodes, state.bit, state.low, state.total, state.local
    edit, resume, left, touched = state.edit, state.resume, state.left, state.touched
    is_open, price, cheapest = walk.open, walk.price, state.cheapest
    one, steps = np.uint64(1), 0
    for tree in range(len(state.roots)):
        output, credited = state.output[tree], 0
        for k in range(state.single_start[tree], state.single_start[tree + 1]):
            local[state.single_column[k]], touched[credited] = state.single_gain[k], state.single_column[k]
            credited += 1
        # Leaves at or above `covered` are paid for by the credits of edit[:level].
        level, node, covered = 0, state.roots[tree], output
        left[0] = room
        while True:
            steps += 1
            column = nodes[node, 0]
            if low[node] < covered and column != LEAF:
                other, node = nodes[node, np.uint64(2) - bit[column]], nodes[node, one + bit[column]]
                if not (is_open[column] and low[other] < covered - local[column]):
                    continue
                if other == node or price[column] > left[level]:
                    continue
                edit[level], resume[level], left[level + 1] = column, node, left[level] - price[column]
                level += 1
                bit[column] ^= 1
                is_open[column] = False
                covered -= local[column]
                leaf = node = other
                while nodes[leaf, 0] != LEAF:
                    leaf = nodes[leaf, one + bit[nodes[leaf, 0]]]
                    steps += 1
                if low[leaf] < covered:
                    least = column
                    for k in range(level - 1):
                        if total[edit[k]] * price[least] < total[least] * price[edit[k]]:
                            least = edit[k]
                    if local[least] == 0:
                        touched[credited] = least
                        credited += 1
                    local[least] += covered - low[leaf]
                    total[least] += covered - low[leaf]
                    covered = low[leaf]
                if left[level] >= cheapest:
                    continue
            if level == 0:
                break
            level -= 1
            column, node, covered = edit[level], resume[level], output
            bit[column] ^= 1
            is_open[column] = True
            for k in range(level):
                covered -= local[edit[k]]
        for k in range(credited):
            local[touched[k]] = 0.0
    walk.work[0] += 5 * steps


implement(ForestState, _begin, _margin, _floor)
