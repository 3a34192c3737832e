"""Bit faults in tree ensembles: a flipped leaf moves its rows, and a flipped threshold reroutes some."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from redan.core import jit, limits
from redan.core.arrays import Floats, Ints, Matrix, take_columns, to_dense
from redan.faults.engines.base import Changes, Effects, ForwardPass, Objective, Tensor, unchanged_tensors
from redan.faults.engines.linear import InputMatrix
from redan.models.parameters import StoredTrees
from redan.models.trees import float32_at_most, just_below

# The columns of the node table: a split's column or -1, the node's index in its tensor, and its children.
_COLUMN, _INDEX, _LEFT, _RIGHT, _MISSING = range(5)
# Rows that descend a tree side by side, so that none waits for memory.
_BLOCK = 128
# The roots, the node table, the splits' cuts and the leaves' values.
_Trees = tuple[Ints, Ints, Floats, Floats]


class TreeEngine:
    def __init__(self, ensemble: StoredTrees, X: Matrix, column: str) -> None:
        self.ensemble, self.column = ensemble, column
        nodes = ensemble.nodes
        self.leaves, self.splits = np.flatnonzero(nodes.left < 0), np.flatnonzero(nodes.left >= 0)
        used, slots = np.unique(nodes.feature[self.splits], return_inverse=True)
        limits.FAULT_CELLS.check(X.shape[0] * max(len(used), len(nodes.roots)), "The data, with this model,")
        self.rows = np.array(to_dense(take_columns(X, used)))
        if ensemble.zeros_missing:
            self.rows[self.rows == 0] = np.nan
        self.table = np.full((len(nodes.left), 5), -1, np.int32)
        self.table[self.splits, _COLUMN] = slots
        for kind in (self.leaves, self.splits):
            self.table[kind, _INDEX] = np.arange(len(kind))
        self.table[:, _LEFT], self.table[:, _RIGHT] = nodes.left, nodes.right
        self.table[:, _MISSING] = np.where(nodes.missing_left, nodes.left, nodes.right)
        self.roots = nodes.roots.astype(np.int64)
        distinct = [np.unique(cells[~np.isnan(cells)]) for cells in self.rows.T]
        columns = np.repeat(np.arange(len(distinct)), [len(cells) for cells in distinct])
        self.cell_keys = _sort_keys(columns, np.concatenate([np.empty(0), *distinct]))
        self.tree_of_split = np.searchsorted(self.roots, self.splits, "right") - 1
        self.tensors = (
            Tensor("leaves", nodes.value[self.leaves], "leaves"),
            Tensor("thresholds", nodes.threshold[self.splits], "thresholds"),
        )

    def _cuts(self, thresholds: Floats) -> Floats:
        """Each split's cut: the largest cell that goes left."""
        in_float32 = self.ensemble.casts_to_float32
        if self.ensemble.ties_go_right:
            thresholds = just_below(thresholds.astype(np.float32) if in_float32 else thresholds)
        cuts = float32_at_most(thresholds) if in_float32 else thresholds
        return np.where(np.isnan(cuts), -np.inf, cuts)

    def _affected_trees(self, old: Floats, new: Floats) -> Ints:
        """The trees in which some cell that occurs lies between an old cut and its new one."""
        moved = np.flatnonzero(old != new)
        column = self.table[self.splits[moved], _COLUMN]
        ranks = (self.cell_keys.searchsorted(_sort_keys(column, cuts[moved]), "right") for cuts in (old, new))
        return np.unique(self.tree_of_split[moved[np.not_equal(*ranks)]])

    def run(self, values: Sequence[Floats], previous: ForwardPass | None = None) -> ForwardPass:
        """The cache holds the leaves that each row reaches, as a 0/1 matrix, and the cuts."""
        count = len(self.roots)
        if previous:
            cells, old_cuts = previous.cache
            cuts = old_cuts if unchanged_tensors(values, previous)[1] else self._cuts(values[1])
            trees = self._affected_trees(old_cuts, cuts)
        else:
            cells = None
            cuts = self._cuts(values[1])
            trees = np.arange(count)
        if len(trees) or not cells:
            reached = cells.matrix.indices.copy() if cells else np.empty(len(self.rows) * count, np.int32)
            _find_leaves(self.rows, self.roots, trees, self.table, cuts, reached)
            starts = np.arange(len(self.rows) + 1, dtype=np.int32) * count
            shape = (len(self.rows), len(self.leaves))
            cells = InputMatrix(sparse.csr_array((np.ones(len(reached)), reached, starts), shape=shape))
        margin = cells.matrix @ values[0] * self.ensemble.gain / self.ensemble.divisor + self.ensemble.bias
        return ForwardPass(values, margin, (cells, cuts))

    def scan(self, forward: ForwardPass, tensor_id: int, changes: Changes, objective: Objective) -> Effects:
        cells, cuts = forward.cache
        gap = forward.margin - objective.cutoff
        factor = self.ensemble.gain / self.ensemble.divisor
        if self.tensors[tensor_id].role == "leaves":
            return cells.effects(factor * changes.step, gap, objective.payoff, objective.grad)
        new_cuts = self._cuts(np.where(changes.step == 0, forward.values[1][:, None], changes.new))
        cut_range = np.column_stack([new_cuts.min(axis=1), new_cuts.max(axis=1)])
        leaves = factor * forward.values[0]
        # A row farther from its cutoff than any two leaves are from each other is safe.
        payoff = objective.payoff * (np.abs(gap) <= np.ptp(leaves))
        affected = np.union1d(*(self._affected_trees(cuts, end) for end in cut_range.T))
        trees = (self.roots[affected], self.table, cuts, leaves)
        by_row = (gap, payoff, objective.grad)
        return Effects(*_scan_thresholds(self.rows, trees, new_cuts, cut_range, by_row))

    def place(self, tensor_id: int, index: int) -> dict[str, int]:
        is_split = self.tensors[tensor_id].role == "thresholds"
        node = int((self.splits if is_split else self.leaves)[index])
        tree = int(np.searchsorted(self.roots, node, "right")) - 1
        if is_split:
            feature = int(self.ensemble.nodes.feature[node])
            return {self.column: feature, "tree": tree, "node": node - int(self.roots[tree])}
        if self.ensemble.leaves_apart:
            return {"tree": tree, "leaf": index - int(np.searchsorted(self.leaves, self.roots[tree]))}
        return {"tree": tree, "node": node - int(self.roots[tree])}


def _sort_keys(columns: Ints, values: Floats) -> NDArray[np.complex128]:
    """Complex numbers sort by their real part and then their imaginary one: here, by column and value."""
    return np.column_stack([columns, values]).astype(np.float64).view(np.complex128)[:, 0]


@jit.kernel(inline=True)
def _child(rows: Floats, row: int, node: int, table: Ints, cuts: Floats) -> int:
    cell = rows[row, table[node, _COLUMN]]
    # Without a branch: 1 further for _RIGHT, and 2 for _MISSING.
    return table[node, _LEFT + (cell > cuts[table[node, _INDEX]]) + 2 * (cell != cell)]


@jit.kernel(inline=True)
def _leaf(rows: Floats, row: int, node: int, table: Ints, cuts: Floats) -> int:
    while table[node, _COLUMN] >= 0:
        node = _child(rows, row, node, table, cuts)
    return table[node, _INDEX]


@jit.kernel
def _find_leaves(rows: Floats, roots: Ints, trees: Ints, table: Ints, cuts: Floats, reached: Ints) -> None:
    """Write the leaves of `trees` to `reached`. It is rows by all trees, flat."""
    walking, nodes = np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.int64)
    for first in range(0, len(rows), _BLOCK):
        for tree in trees:
            count = min(_BLOCK, len(rows) - first)
            for k in range(count):
                walking[k], nodes[k] = first + k, roots[tree]
                reached[(first + k) * len(roots) + tree] = table[roots[tree], _INDEX]
            while count and table[roots[tree], _COLUMN] >= 0:
                left = 0
                for k in range(count):
                    row = walking[k]
                    node = _child(rows, row, nodes[k], table, cuts)
                    reached[row * len(roots) + tree] = table[node, _INDEX]
                    walking[left], nodes[left] = row, node
                    left += table[node, _COLUMN] >= 0
                count = left


@jit.kernel
def _scan_thresholds(
    rows: Floats, trees: _Trees, new_cuts: Floats, cut_range: Floats, objective: tuple[Floats, Ints, Floats]
) -> tuple[Ints, Floats]:
    """At each split on a row's path, find what the other branch would give, and the flips that lead there."""
    roots, table, cuts, leaves = trees
    gap, payoff, grad = objective
    totals, soft_gain = np.zeros(new_cuts.shape, np.int64), np.zeros(new_cuts.shape)
    for root in roots:
        for row in range(len(rows)):
            if payoff[row] == 0 and grad[row] == 0:
                continue
            value = leaves[_leaf(rows, row, root, table, cuts)]
            node = root
            while table[node, _COLUMN] >= 0:
                split, cell = table[node, _INDEX], rows[row, table[node, _COLUMN]]
                left = cell <= cuts[split]
                if cell > cut_range[split, 0] if left else cell <= cut_range[split, 1]:
                    other = np.int64(table[node, _RIGHT if left else _LEFT])
                    change = leaves[_leaf(rows, row, other, table, cuts)] - value
                    earned = payoff[row] * ((gap[row] + change > 0) != (gap[row] > 0))
                    if earned != 0 or grad[row] != 0:
                        for bit in range(new_cuts.shape[1]):
                            if (cell <= new_cuts[split, bit]) != left:
                                totals[split, bit] += earned
                                soft_gain[split, bit] += grad[row] * change
                node = _child(rows, row, node, table, cuts)
    return totals, soft_gain
