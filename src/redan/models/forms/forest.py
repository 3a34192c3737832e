"""Tree ensembles: a sum of decision trees, stored as flat node arrays."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from redan.core import jit
from redan.core.arrays import BLOCK_CELLS, Bools, Floats, Ints, Matrix, blocks, take_columns
from redan.models.forms.link import DOUBLE

# The rows that go down a tree together, so few that a column of theirs stays in the fastest cache.
_MOST_ROWS = 1024


@dataclass(frozen=True)
class Forest:
    """The margin is `bias` plus one leaf value from each tree. All trees share these node arrays.

    A row goes left when its cell, as float64, is at most `threshold`; a missing cell goes left when
    `missing_left`. Converters move a library's casts and strict comparisons into the thresholds.
    Children come after their parent, and several parents of one tree may share a child: that is
    how a split on a set of values, or on zero as missing, is written with thresholds alone.
    """

    width: int
    roots: Ints  # int32, as are the other indices
    feature: Ints  # -1 at a leaf
    threshold: Floats
    missing_left: Bools
    left: Ints
    right: Ints
    value: Floats  # read at leaves only
    bias: float = 0.0
    # The relative error of one rounding in the library's sum: SINGLE or DOUBLE.
    precision: float = DOUBLE
    # Error that the leaf values do not show, such as a bias that is the difference of two large ones.
    extra_slack: float = 0.0

    def __post_init__(self) -> None:
        """Kernels index these arrays unchecked, so a malformed forest must not exist."""
        nodes = len(self.feature)
        columns = (self.feature, self.threshold, self.missing_left, self.left, self.right, self.value)
        if any(column.shape != (nodes,) for column in columns) or self.roots.ndim != 1:
            raise ValueError("the node arrays differ in length")
        inner = np.flatnonzero(self.feature >= 0)
        children = np.stack([self.left[inner], self.right[inner]])
        if not (
            (self.feature < self.width).all()
            and ((children > inner) & (children < nodes)).all()
            and ((self.roots >= 0) & (self.roots < nodes)).all()
        ):
            raise ValueError("a node points outside the forest")
        if np.isnan(self.threshold[inner]).any() or not np.isfinite(self.value[self.feature < 0]).all():
            raise ValueError("a threshold or a leaf is not a number")

    @cached_property
    def used(self) -> Ints:
        """The columns that some split reads, in order."""
        return np.unique(self.feature[self.feature >= 0])

    @cached_property
    def slot(self) -> Ints:
        """Each node's feature as a position in `used`; -1 at a leaf."""
        return np.where(self.feature < 0, -1, np.searchsorted(self.used, self.feature)).astype(np.int32)

    @cached_property
    def span(self) -> tuple[Floats, Floats]:
        """The lowest and the highest leaf under each node."""
        return _span(self.feature, self.left, self.right, self.value)

    def margin(self, X: Matrix) -> Floats:
        total = np.full(X.shape[0], float(self.bias))
        nodes = (self.slot, self.threshold, self.missing_left, self.left, self.right, self.value)
        for block in blocks(X.shape[0], max(16 * len(self.used), BLOCK_CELLS // _MOST_ROWS)):
            if sparse.issparse(X):
                columns = take_columns(X[block], self.used).toarray(order="F").T
            else:
                columns = X[block].T[self.used]
            _add_leaves(np.ascontiguousarray(columns, np.float64), self.roots, *nodes, total[block])
        return total

    def dense_margin(self, rows: Floats) -> Floats:
        """`margin` for contiguous float64 rows, which it spares a copy: it counts when they come singly."""
        if rows.shape[1] != self.width:
            raise ValueError("the rows are not as wide as the forest")
        total = np.full(len(rows), float(self.bias))
        nodes = (self.feature, self.threshold, self.missing_left, self.left, self.right, self.value)
        _add_leaves(np.ascontiguousarray(rows.T), self.roots, *nodes, total)
        return total

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        # No partial sum is larger than `size`, and each tree adds one rounding.
        low, high = self.span
        size = abs(self.bias) + np.maximum(-low[self.roots], high[self.roots]).sum()
        error = (len(self.roots) + 8) * (self.precision + 8 * DOUBLE) * size
        return np.full(X.shape[0], error + self.extra_slack)

    def remap(self, source: Ints, width: int) -> Self:
        inner = self.feature >= 0
        column = np.where(inner, source[np.maximum(self.feature, 0)], -1)
        # A split on a column that is always 0 keeps its place, with both branches going zero's way.
        fixed = inner & (column < 0)
        taken = np.where(self.threshold >= 0, self.left, self.right)
        return replace(
            self,
            width=width,
            feature=np.where(fixed, 0, column).astype(np.int32),
            left=np.where(fixed, taken, self.left),
            right=np.where(fixed, taken, self.right),
        )


@jit.kernel
def _span(feature: Ints, left: Ints, right: Ints, value: Floats) -> tuple[Floats, Floats]:
    """Children come after their parents, so one backward pass does."""
    low, high = value.copy(), value.copy()
    for node in range(len(feature) - 1, -1, -1):
        if feature[node] >= 0:
            low[node] = min(low[left[node]], low[right[node]])
            high[node] = max(high[left[node]], high[right[node]])
    return low, high


@jit.kernel
def _add_leaves(
    columns: Floats,
    roots: Ints,
    slot: Ints,
    threshold: Floats,
    missing_left: Bools,
    left: Ints,
    right: Ints,
    value: Floats,
    total: Floats,
) -> None:
    """Add each tree's leaf to `total`. A flipped bit in an index gives NaN, never a crash or a loop.

    The rows go down a tree in groups, which each split partitions without a branch that could be
    mispredicted. A group is `order[side, start:end]`, and its parts take the same range on the other side.
    The groups that wait are not empty and do not overlap, so there are never more than rows.
    """
    # Unsigned indices need one comparison to check, and a leaf's -1 fails it.
    nodes, width = np.uint64(len(slot)), np.uint64(len(columns))
    order = np.empty((2, len(total)), np.uint32)
    waiting = np.empty((len(total), 4), np.uint64)
    zero, one = np.uint64(0), np.uint64(1)
    for root in roots:
        for row in range(len(total)):
            order[0, row] = row
        node, side, start, end = np.uint64(root), zero, zero, np.uint64(len(total))
        n_waiting = 0
        while True:
            if node >= nodes or np.uint64(slot[node]) >= width:
                leaf = value[node] if node < nodes and slot[node] < 0 else np.nan
                for at in range(start, end):
                    total[order[side, at]] += leaf
                if not n_waiting:
                    break
                n_waiting -= 1
                node, side = waiting[n_waiting, 0], waiting[n_waiting, 1]
                start, end = waiting[n_waiting, 2], waiting[n_waiting, 3]
                continue
            column, cut, if_missing = np.uint64(slot[node]), threshold[node], missing_left[node]
            middle, last = start, end - one
            for at in range(start, end):
                row = order[side, at]
                cell = columns[column, row]
                goes_left = np.uint64(not cell > cut if if_missing else cell <= cut)
                # The row is written at both ends, and stays at the one that moves on.
                order[one - side, middle] = order[one - side, last] = row
                middle += goes_left
                last -= one - goes_left
            side = one - side
            lower = np.uint64(left[node]) if np.uint64(left[node]) > node else nodes
            upper = np.uint64(right[node]) if np.uint64(right[node]) > node else nodes
            if middle == start:
                node = upper
                continue
            if middle < end:
                waiting[n_waiting, 0], waiting[n_waiting, 1] = upper, side
                waiting[n_waiting, 2], waiting[n_waiting, 3] = middle, end
                n_waiting += 1
            node, end = lower, middle
