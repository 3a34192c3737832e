"""Sums of trees. A flipped leaf moves the rows in it; a flipped threshold sends rows the other way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from redan.core import jit, limits
from redan.core.arrays import Floats, Ints, Matrix, take_columns, to_dense
from redan.faults.engines.base import Changes, Effects, Pass, Stakes, Tensor, shared
from redan.faults.engines.sums import Cells
from redan.models.trees import Nodes, below, float32_at_most


@dataclass(frozen=True)
class Ensemble:
    """Trees with their nodes, leaves and thresholds as their owner holds them.

    The margin is `bias` plus the sum of the leaves, times `gain`, over `parts`.
    """

    nodes: Nodes
    gain: float = 1.0
    parts: int = 1
    bias: float = 0.0
    # Whether a cell equal to the threshold goes right, whether cells are cast to float32 first, and
    # whether a zero counts as missing.
    strict: bool = False
    single: bool = False
    zeros_missing: bool = False
    # Whether a tree numbers its leaves apart from its splits, which then come first.
    leaves_apart: bool = False


class Trees:
    def __init__(self, ensemble: Ensemble, X: Matrix, column: str) -> None:
        self.ensemble, self.column, nodes = ensemble, column, ensemble.nodes
        self.leaves, self.splits = np.flatnonzero(nodes.left < 0), np.flatnonzero(nodes.left >= 0)
        used, slots = np.unique(nodes.feature[self.splits], return_inverse=True)
        limits.FAULT_CELLS.check(X.shape[0] * max(len(used), len(nodes.roots)), "The data, with this model,")
        self.rows = np.array(to_dense(take_columns(X, used)))
        if ensemble.zeros_missing:
            self.rows[self.rows == 0] = np.nan
        # For each node: its column, or -1; its place in its tensor; its children; where a missing cell goes.
        self.table = np.full((len(nodes.left), 5), -1, np.int32)
        self.table[self.splits, 0] = slots
        for kind in (self.leaves, self.splits):
            self.table[kind, 1] = np.arange(len(kind))
        self.table[:, 2], self.table[:, 3] = nodes.left, nodes.right
        self.table[:, 4] = np.where(nodes.missing_left, nodes.left, nodes.right)
        self.roots = nodes.roots.astype(np.int64)
        # The cells that occur, ordered by column and then by value, as complex numbers are.
        distinct = [np.unique(cells[~np.isnan(cells)]) for cells in self.rows.T]
        columns = np.repeat(np.arange(len(distinct)), [len(cells) for cells in distinct])
        self.cells = _paired(columns, np.concatenate([np.empty(0), *distinct]))
        self.owner = np.searchsorted(self.roots, self.splits, "right") - 1
        self.tensors = (
            Tensor("leaves", nodes.value[self.leaves], "leaves"),
            Tensor("thresholds", nodes.threshold[self.splits], "thresholds"),
        )

    def _cuts(self, thresholds: Floats) -> Floats:
        """The largest cell that goes left."""
        if self.ensemble.strict:
            thresholds = below(thresholds.astype(np.float32) if self.ensemble.single else thresholds)
        cuts = float32_at_most(thresholds) if self.ensemble.single else thresholds
        return np.where(np.isnan(cuts), -np.inf, cuts)

    def _moved(self, old: Floats, new: Floats) -> Ints:
        """The trees in which some cell that occurs lies between an old cut and its new one."""
        at = np.flatnonzero(old != new)
        column = self.table[self.splits[at], 0]
        ranks = (np.searchsorted(self.cells, _paired(column, cuts[at]), "right") for cuts in (old, new))
        return np.unique(self.owner[at[np.not_equal(*ranks)]])

    def run(self, values: Sequence[Floats], near: Pass | None = None) -> Pass:
        own, count = self.ensemble, len(self.roots)
        cuts = near.kept[1] if near and shared(values, near)[1] else self._cuts(values[1])
        trees = self._moved(near.kept[1], cuts) if near else np.arange(count)
        if near and not len(trees):
            cells = near.kept[0]
        else:
            reached = (
                near.kept[0].matrix.indices.copy() if near else np.empty(len(self.rows) * count, np.int32)
            )
            _reach(self.rows, self.roots, trees, self.table, cuts, reached)
            starts = np.arange(len(self.rows) + 1, dtype=np.int32) * count
            shape = (len(self.rows), len(self.leaves))
            cells = Cells(sparse.csr_array((np.ones(len(reached)), reached, starts), shape=shape))
        return Pass(values, cells.matrix @ values[0] * own.gain / own.parts + own.bias, (cells, cuts))

    def scan(self, now: Pass, at: int, changes: Changes, stakes: Stakes) -> Effects:
        (cells, cuts), gap = now.kept, now.margin - stakes.cut
        factor = self.ensemble.gain / self.ensemble.parts
        if at == 0:
            return cells.effects(factor * changes.step, gap, stakes.worth, stakes.pull)
        moved = self._cuts(np.where(changes.step == 0, now.values[1][:, None], changes.new))
        ends = np.column_stack([moved.min(axis=1), moved.max(axis=1)])
        effects, leaves = Effects.none(changes), factor * now.values[0]
        # A row farther from the threshold than any two leaves are from each other is safe.
        worth = stakes.worth * (np.abs(gap) <= np.ptp(leaves))
        live = np.union1d(*(self._moved(cuts, end) for end in ends.T))
        trees = (self.roots[live], self.table, cuts, leaves)
        _divert(self.rows, trees, moved, ends, gap, worth, stakes.pull, effects.turned, effects.drift)
        return effects

    def place(self, at: int, index: int) -> dict[str, int]:
        node = int((self.splits if at else self.leaves)[index])
        tree = int(np.searchsorted(self.roots, node, "right")) - 1
        if at:
            feature = int(self.ensemble.nodes.feature[node])
            return {self.column: feature, "tree": tree, "node": node - int(self.roots[tree])}
        if self.ensemble.leaves_apart:
            return {"tree": tree, "leaf": index - int(np.searchsorted(self.leaves, self.roots[tree]))}
        return {"tree": tree, "node": node - int(self.roots[tree])}


def _paired(columns: Ints, values: Floats) -> Any:
    return np.column_stack([columns, values]).astype(np.float64).view(np.complex128)[:, 0]


@jit.kernel(inline=True)
def _child(rows: Floats, row: int, node: int, table: Ints, cuts: Floats) -> int:
    cell = rows[row, table[node, 0]]
    return table[node, 2 + (cell > cuts[table[node, 1]]) + 2 * (cell != cell)]


@jit.kernel(inline=True)
def _leaf(rows: Floats, row: int, node: int, table: Ints, cuts: Floats) -> int:
    while table[node, 0] >= 0:
        node = _child(rows, row, node, table, cuts)
    return table[node, 1]


@jit.kernel
def _reach(rows: Floats, roots: Ints, trees: Ints, table: Ints, cuts: Floats, reached: Ints) -> None:
    """Write the leaves of `trees` to `reached`. Rows descend side by side, so that none waits for memory."""
    walking, nodes = np.empty(128, np.int64), np.empty(128, np.int64)
    for first in range(0, len(rows), 128):
        for tree in trees:
            count = min(128, len(rows) - first)
            for k in range(count):
                walking[k], nodes[k] = first + k, roots[tree]
                reached[(first + k) * len(roots) + tree] = table[roots[tree], 1]
            while count and table[roots[tree], 0] >= 0:
                left = 0
                for k in range(count):
                    row = walking[k]
                    node = _child(rows, row, nodes[k], table, cuts)
                    reached[row * len(roots) + tree] = table[node, 1]
                    walking[left], nodes[left] = row, node
                    left += table[node, 0] >= 0
                count = left


@jit.kernel
def _divert(
    rows: Floats,
    trees: Any,
    moved: Floats,
    ends: Floats,
    gap: Floats,
    worth: Ints,
    pull: Floats,
    turned: Ints,
    drift: Floats,
) -> None:
    """At each split on a row's path, find what the other branch would give, and the flips that lead there."""
    roots, table, cuts, leaves = trees
    for root in roots:
        for row in range(len(rows)):
            if worth[row] == 0 and pull[row] == 0:
                continue
            node, own = root, leaves[_leaf(rows, row, root, table, cuts)]
            while table[node, 0] >= 0:
                split, cell = table[node, 1], rows[row, table[node, 0]]
                left = cell <= cuts[split]
                if cell > ends[split, 0] if left else cell <= ends[split, 1]:
                    change = leaves[_leaf(rows, row, np.int64(table[node, 2 + left]), table, cuts)] - own
                    prize = worth[row] * ((gap[row] + change > 0) != (gap[row] > 0))
                    if prize != 0 or pull[row] != 0:
                        for bit in range(moved.shape[1]):
                            if (cell <= moved[split, bit]) != left:
                                turned[split, bit] += prize
                                drift[split, bit] += pull[row] * change
                node = _child(rows, row, node, table, cuts)
