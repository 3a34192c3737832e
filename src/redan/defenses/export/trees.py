"""A forest's shared nodes unrolled into the plain trees that other formats hold."""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, take_columns, to_dense
from redan.models.forms import Forest, Lowered
from redan.models.trees import Tree


class MeasuredTree(NamedTuple):
    """A tree, with what a booster's importances and SHAP values read of each node."""

    # The value of an inner node is the mean of the leaves below it.
    tree: Tree
    # The rows that reach the node, and by how much its split lowers the squared error of the tree's output.
    cover: Ints
    gain: Floats


def measured_trees(lowered: Lowered, zero_one: Bools, rows: Matrix) -> list[MeasuredTree]:
    """Trees whose sum is above 0 for a flagged row, measured on `rows`. The link must be one sigmoid."""
    forest = lowered.form
    assert isinstance(forest, Forest)
    # One more tree, a single leaf, moves the threshold to a margin of 0.
    leaf = (0, 0.0, False, -1, -1, forest.bias + lowered.link.steps[0].shift)
    trees = [*plain_trees(lowered, zero_one), Tree(*(np.array([field]) for field in leaf))]
    cells = to_dense(take_columns(lowered.filled(rows), forest.used))
    return [_measured(tree, cells, forest.used) for tree in trees]


def _measured(tree: Tree, cells: Floats, used: Ints) -> MeasuredTree:
    """`cells` are the rows over the columns `used`."""
    column = np.searchsorted(used, np.asarray(tree.feature, np.int64))
    node = np.zeros(len(cells), np.int64)
    while len(moving := np.flatnonzero(tree.left[node] >= 0)):
        at = node[moving]
        node[moving] = np.where(
            cells[moving, column[at]] <= tree.threshold[at], tree.left[at], tree.right[at]
        )
    cover = np.bincount(node, minlength=len(tree.left))
    # SHAP divides by covers, so a leaf that only edited rows reach takes one row from the fullest.
    empty = (tree.left < 0) & (cover == 0)
    fullest = cover.argmax()
    cover[fullest] = max(1, cover[fullest] - empty.sum())
    cover[empty] = 1
    value, gain = tree.value.astype(float), np.zeros(len(cover))
    for at in np.flatnonzero(tree.left >= 0)[::-1]:
        children = [tree.left[at], tree.right[at]]
        cover[at] = cover[children].sum()
        value[at] = cover[children] @ value[children] / cover[at]
        gain[at] = cover[children] @ np.square(value[children] - value[at])
    return MeasuredTree(tree._replace(value=value), cover, gain)


def plain_trees(lowered: Lowered, zero_one: Bools) -> list[Tree]:
    """Trees of the same function, where the columns `zero_one` hold only 0 and 1.

    Splits that can go only one way are dropped. A missing cell goes where its `fill` does.
    """
    forest = lowered.form
    assert isinstance(forest, Forest)
    return [_unroll_tree(forest, lowered, zero_one, int(root)) for root in forest.roots]


def _unroll_tree(forest: Forest, lowered: Lowered, zero_one: Bools, root: int) -> Tree:
    # Each row is one node, with the fields of `Tree`.
    rows = []
    # Breadth first, with each node's ranges of the columns that were split above it.
    queue: list[tuple[int, dict[int, tuple[float, float]]]] = [(root, {})]
    for node, ranges in queue:
        # Skip the splits that these ranges decide.
        while (column := int(forest.feature[node])) >= 0:
            cut = float(forest.threshold[node])
            low, high = ranges.get(column, (0.0, 1.0) if zero_one[column] else (-np.inf, np.inf))
            if low <= cut < high:
                break
            node = int(forest.left[node] if cut >= high else forest.right[node])
        if column < 0:
            rows.append((0, 0.0, False, -1, -1, forest.value[node]))
            continue
        # The highest value that goes left, and the lowest that goes right.
        below, above = (0.0, 1.0) if zero_one[column] else (cut, np.nextafter(cut, np.inf))
        if zero_one[column]:
            cut = 0.5
        missing_left = forest.missing_left[node] if lowered.fill is None else lowered.fill[column] <= cut
        rows.append((column, cut, missing_left, len(queue), len(queue) + 1, 0.0))
        queue.append((int(forest.left[node]), ranges | {column: (low, below)}))
        queue.append((int(forest.right[node]), ranges | {column: (above, high)}))
    return Tree(*map(np.array, zip(*rows, strict=True)))
