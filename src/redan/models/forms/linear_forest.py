"""Trees whose leaves are linear models."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix, blocks, to_dense
from redan.models.forms.dense import affine_slack
from redan.models.forms.forest import Forest
from redan.models.forms.linear import Linear
from redan.models.forms.link import DOUBLE


@dataclass(frozen=True)
class LinearForest:
    """The margin is the sum of one leaf from each tree, and each leaf is a unit of `leaves`.

    The leaves of `trees` hold the numbers of those units. A leaf that reads a missing cell is `if_missing`.
    """

    trees: Forest
    leaves: Linear
    if_missing: Floats

    def __post_init__(self) -> None:
        if not (isinstance(self.trees, Forest) and isinstance(self.leaves, Linear)):
            raise ValueError("linear leaves are not followed through a step that is not linear")

    @property
    def width(self) -> int:
        return self.trees.width

    @cached_property
    def reads(self) -> Matrix:
        """Leaves by columns: 1 where the leaf reads the column."""
        return sparse.csr_array(self.leaves.layer.sizes.T > 0, dtype=np.float64)

    def leaf_errors(self, X: Matrix) -> Floats:
        """Rows by leaves: the most that rounding, of the leaf or of the total, adds for each leaf."""
        size, error = affine_slack(self.leaves.layer, X, 0, self.leaves.precision, None)
        return error + 8 * (len(self.trees.roots) + 8) * DOUBLE * (size + np.abs(self.if_missing))

    def _reached(self, rows: Floats) -> Ints:
        """Rows by trees: the leaf that the row reaches."""
        trees = self.trees
        node = np.tile(trees.roots, (len(rows), 1))
        while (inner := trees.feature[node] >= 0).any():
            cell = np.take_along_axis(rows, trees.feature[node], axis=1)
            goes_left = np.where(np.isnan(cell), trees.missing_left[node], cell <= trees.threshold[node])
            node = np.where(inner, np.where(goes_left, trees.left[node], trees.right[node]), node)
        return trees.value[node].astype(np.int64)

    def _sums(self, X: Matrix) -> Floats:
        """The margins, and their errors."""
        layer, sums = self.leaves.layer, [np.empty((2, 0))]
        for block in blocks(X.shape[0], 4 * len(self.if_missing) + self.width):
            rows = to_dense(X[block])
            reached = self._reached(rows)
            known = np.where(np.isfinite(rows), rows, 0.0)
            values = np.where(np.isinf(rows) @ self.reads.T, np.nan, known @ layer.weights + layer.bias)
            values = np.where(np.isnan(rows) @ self.reads.T, self.if_missing, values)
            terms = (np.take_along_axis(each, reached, axis=1) for each in (values, self.leaf_errors(known)))
            sums.append(np.array([each.sum(axis=1) for each in terms]))
        return np.hstack(sums)

    def margin(self, X: Matrix) -> Floats:
        return self._sums(X)[0]

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        """The error at these rows only. A search bounds each leaf with its own."""
        return self._sums(X)[1]

    def remap(self, source: Ints, width: int) -> Self:
        return replace(self, trees=self.trees.remap(source, width), leaves=self.leaves.remap(source, width))
