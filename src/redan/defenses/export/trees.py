"""A forest's shared nodes unrolled into the plain trees that other formats hold."""

import numpy as np

from redan.core.arrays import Bools
from redan.models.forms import Forest, Lowered
from redan.models.trees import Tree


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
