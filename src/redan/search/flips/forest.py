"""Lower bounds for a sum of decision trees, by covering every reachable leaf with credits.

In each tree, a leaf that lowers the output by g and needs the further flips S must be *covered*: the
credits of S in that tree add up to at least g. Any affordable set of flips leads to one leaf and includes
that leaf's S, so its credits are at least the tree's drop. A column's credit is the sum over trees.

Single flips are credited first. What a deeper leaf still lacks goes to its least credited flip, where it is
least likely to count. In this file `at` is a place in the trees, and `node` is the node of the search.
"""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Bools, Floats, Ints
from redan.models.forms import Forest
from redan.search.flips.hooks import FlipNode, FlipRules, PreparedForm, compiled, implement

_MAX_STEPS = 1e9
# Indices are unsigned throughout, which spares Numba's check for negative ones.
_LEAF = np.uint32(2**32 - 1)
# The fields of `splits`. The child that a bit leads to is field _IF_0 + bit, and the other is _IF_1 - bit.
_COLUMN, _IF_0, _IF_1 = np.uint64(0), np.uint64(1), np.uint64(2)
# The fields of `children`.
_LEFT, _RIGHT, _AT_ZERO = range(3)


class ForestState(NamedTuple):
    roots: Ints
    # For each place: its column (_LEAF at a leaf), and its child where that column's bit is 0 and 1.
    splits: Ints
    # For each place, the lowest leaf under it.
    lowest: Floats
    bias: float
    cheapest: float
    # A cell that is neither 0 nor 1 cannot be flipped. It gets the bit 0, and `_begin` redirects the splits
    # on its column, by_column[column_start[column] : column_start[column + 1]], to the child that it takes.
    by_column: Ints
    column_start: Ints
    threshold: Floats
    missing_left: Bools
    children: Ints
    # The columns that are redirected. The last element counts them.
    redirected: Ints
    # The row as bits, and each tree's output for it.
    bit: Ints
    output: Floats
    # Each column's credit in all trees, and in the current one. Both are 0 between calls.
    total_credit: Floats
    tree_credit: Floats
    # The columns to reset after the current tree.
    touched: Ints
    # Each tree's single flips and their gains, from single_start[tree] to single_start[tree + 1].
    single_start: Ints
    single_column: Ints
    single_gain: Floats
    # For each flip on the way to a leaf: its column, where to go on without it, and the budget before it.
    flipped: Ints
    resume_at: Ints
    unspent: Floats


def build(form: Forest, rules: FlipRules) -> PreparedForm:
    at_zero, at_one = (np.where(form.threshold >= cell, form.left, form.right) for cell in (0, 1))
    splits = np.column_stack([form.feature, at_zero, at_one]).astype(np.uint32)
    children = np.column_stack([form.left, form.right, at_zero]).astype(np.uint32)
    by_column = np.argsort(form.feature, kind="stable")
    column_start = np.searchsorted(form.feature[by_column], np.arange(form.width + 1))
    width, trees = form.width, len(form.roots)
    # A single flip belongs to a split on the row's own path through a tree.
    max_singles = min(trees * width, len(splits) * (1 if _trees_are_disjoint(form) else trees)) + 1

    def new_state() -> ForestState:
        return ForestState(
            roots=form.roots.astype(np.uint32),
            splits=splits.copy(),
            lowest=form.span[0],
            bias=float(form.bias),
            cheapest=rules.cheapest(),
            by_column=by_column,
            column_start=column_start,
            threshold=np.array(form.threshold, np.float64),
            missing_left=np.array(form.missing_left, bool),
            children=children,
            redirected=np.zeros(width + 1, np.int64),
            bit=np.zeros(width, np.uint8),
            output=np.zeros(trees),
            total_credit=np.zeros(width),
            tree_credit=np.zeros(width),
            touched=np.zeros(width, np.uint32),
            single_start=np.zeros(trees + 1, np.int64),
            single_column=np.empty(max_singles, np.uint32),
            single_gain=np.empty(max_singles),
            flipped=np.zeros(width + 1, np.uint32),
            resume_at=np.zeros(width + 1, np.uint32),
            unspent=np.zeros(width + 1),
        )

    return PreparedForm(new_state, form.slack, _MAX_STEPS)


def _trees_are_disjoint(form: Forest) -> bool:
    """Whether each tree keeps to its own stretch of the arrays, and so shares no split with another."""
    inner = np.flatnonzero(form.feature >= 0)
    tree = np.cumsum(np.bincount(form.roots, minlength=len(form.feature)))
    same_tree = [tree[child[inner]] == tree[inner] for child in (form.left, form.right)]
    return bool(np.all(same_tree)) and len(np.unique(form.roots)) == len(form.roots)


@compiled
def _begin(state: ForestState, node: FlipNode) -> None:
    """Undo the last row's redirections, and make this row's."""
    for k in range(state.redirected[-1]):
        column = state.redirected[k]
        for at in state.by_column[state.column_start[column] : state.column_start[column + 1]]:
            state.splits[at, _IF_0] = state.children[at, _AT_ZERO]
    count = 0
    for column in node.nonzero[: node.nonzero_count[0]]:
        cell = node.row[column]
        if cell != 0 and cell != 1:
            state.redirected[count] = column
            count += 1
            for at in state.by_column[state.column_start[column] : state.column_start[column + 1]]:
                goes_left = state.missing_left[at] if np.isnan(cell) else cell <= state.threshold[at]
                state.splits[at, _IF_0] = state.children[at, _LEFT if goes_left else _RIGHT]
    state.redirected[-1] = count


@compiled
def _margin(state: ForestState, node: FlipNode, depth: int) -> float:
    """It leaves `bit` and `output` for the bound."""
    splits, bit, row = state.splits, state.bit, node.row
    for column in range(len(bit)):
        bit[column] = row[column] == 1
    total = state.bias
    visited = 0
    for tree in range(len(state.roots)):
        at = state.roots[tree]
        while splits[at, _COLUMN] != _LEAF:
            at = splits[at, _IF_0 + bit[splits[at, _COLUMN]]]
            visited += 1
        state.output[tree] = state.lowest[at]
        total += state.lowest[at]
    node.steps[0] += 2 * visited + len(bit) // 4
    return total


@compiled
def _lower_bound(state: ForestState, node: FlipNode, depth: int, budget_left: float) -> tuple[float, int]:
    base = _margin(state, node, depth)
    several_flips = budget_left >= 2 * state.cheapest
    _credit_single_flips(state, node, budget_left if budget_left >= 0 else np.inf, several_flips)
    if several_flips:
        _cover_deeper_leaves(state, node, budget_left)
    count = 0
    for column in range(len(state.total_credit)):
        if state.total_credit[column] > 0:
            node.credited[count], node.credit[count] = column, state.total_credit[column]
            count += 1
        state.total_credit[column] = 0.0
    node.steps[0] += len(state.total_credit)
    return base, count


@compiled
def _credit_single_flips(state: ForestState, node: FlipNode, budget_left: float, several_flips: bool) -> None:
    """Add up what each flip gains alone. Losses count too, unless a further flip might undo them."""
    splits, bit, lowest = state.splits, state.bit, state.lowest
    total_credit, is_open = state.total_credit, node.is_open
    count = visited = 0
    for tree in range(len(state.roots)):
        at, output = state.roots[tree], state.output[tree]
        closed = 0
        while splits[at, _COLUMN] != _LEAF and not (several_flips and lowest[at] >= output):
            column = splits[at, _COLUMN]
            other = splits[at, _IF_1 - bit[column]]
            at = splits[at, _IF_0 + bit[column]]
            visited += 1
            if is_open[column] and other != at and node.price[column] <= budget_left:
                # A path may split on a column twice. Only the first time can a flip leave it.
                is_open[column] = False
                state.touched[closed] = column
                closed += 1
                if several_flips and lowest[other] >= output:
                    continue
                bit[column] ^= 1
                while splits[other, _COLUMN] != _LEAF:
                    other = splits[other, _IF_0 + bit[splits[other, _COLUMN]]]
                    visited += 1
                bit[column] ^= 1
                gain = output - lowest[other]
                if gain > 0 or not several_flips:
                    total_credit[column] += gain
                    state.single_column[count], state.single_gain[count] = column, gain
                    count += 1
        for k in range(closed):
            is_open[state.touched[k]] = True
        state.single_start[tree + 1] = count
    node.steps[0] += 4 * visited


@compiled
def _cover_deeper_leaves(state: ForestState, node: FlipNode, budget_left: float) -> None:
    """Search each tree depth first for affordable leaves that are not yet covered, and cover them.

    Invariant: `covered` is the tree's output less the credits of flipped[:flips]. Credits only grow, so a
    subtree with no leaf below that stays covered, and is skipped.
    """
    splits, bit, lowest, touched = state.splits, state.bit, state.lowest, state.touched
    total_credit, tree_credit = state.total_credit, state.tree_credit
    flipped, resume_at, unspent = state.flipped, state.resume_at, state.unspent
    is_open, price, cheapest = node.is_open, node.price, state.cheapest
    visited = 0
    for tree in range(len(state.roots)):
        credited = 0
        for k in range(state.single_start[tree], state.single_start[tree + 1]):
            tree_credit[state.single_column[k]] = state.single_gain[k]
            touched[credited] = state.single_column[k]
            credited += 1
        at = state.roots[tree]
        covered = output = state.output[tree]
        flips = 0
        unspent[0] = budget_left
        while True:
            visited += 1
            column = splits[at, _COLUMN]
            if lowest[at] < covered and column != _LEAF:
                other = splits[at, _IF_1 - bit[column]]
                at = splits[at, _IF_0 + bit[column]]
                if not (is_open[column] and lowest[other] < covered - tree_credit[column]):
                    continue
                if other == at or price[column] > unspent[flips]:
                    continue
                # Flip the column, and find the leaf that the row then reaches.
                flipped[flips], resume_at[flips] = column, at
                unspent[flips + 1] = unspent[flips] - price[column]
                flips += 1
                bit[column] ^= 1
                is_open[column] = False
                covered -= tree_credit[column]
                leaf = at = other
                while splits[leaf, _COLUMN] != _LEAF:
                    leaf = splits[leaf, _IF_0 + bit[splits[leaf, _COLUMN]]]
                    visited += 1
                if lowest[leaf] < covered:
                    # The flip with the least credit for its price takes what is lacking.
                    least = column
                    for k in range(flips - 1):
                        if total_credit[flipped[k]] * price[least] < total_credit[least] * price[flipped[k]]:
                            least = flipped[k]
                    if tree_credit[least] == 0:
                        touched[credited] = least
                        credited += 1
                    tree_credit[least] += covered - lowest[leaf]
                    total_credit[least] += covered - lowest[leaf]
                    covered = lowest[leaf]
                if unspent[flips] >= cheapest:
                    continue
            if flips == 0:
                break
            # Undo the latest flip, and go on without it.
            flips -= 1
            column, at = flipped[flips], resume_at[flips]
            bit[column] ^= 1
            is_open[column] = True
            covered = output
            for k in range(flips):
                covered -= tree_credit[flipped[k]]
        for k in range(credited):
            tree_credit[touched[k]] = 0.0
    node.steps[0] += 5 * visited


implement(ForestState, on_begin=_begin, on_margin=_margin, on_lower_bound=_lower_bound)
