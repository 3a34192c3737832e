"""The k-nearest-neighbours vote, with bounds that cover every way of breaking a tie."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, to_csr
from redan.models.forms.kernel import Likeness
from redan.models.forms.link import DOUBLE


@dataclass(frozen=True)
class Neighbours:
    """The margin is the share of malicious points among the `count` that a row is most like.

    Which of several equally near points a library takes depends on its index and its threads. Where that
    matters, the margin is half-way between the extremes, and the slack reaches both.
    """

    likeness: Likeness
    malicious: Bools
    count: int
    # Whether the library's distance ranks points as `likeness` does only for rows of 0 and 1.
    binary: bool = False

    def __post_init__(self) -> None:
        if self.malicious.shape != self.likeness.bias.shape or not 0 < self.count <= len(self.malicious):
            raise ValueError("each point needs one label, and the vote needs enough points")

    @property
    def width(self) -> int:
        return int(self.likeness.pull.shape[0])

    @property
    def rounding(self) -> float:
        """The error in the library's share, given the neighbours."""
        return (self.count + 8) * DOUBLE

    def doubt(self, X: Matrix, flips: int = 0) -> Floats:
        """The lead of one point over another that rounding could undo; NaN where there is no ranking."""
        doubt = 2 * self.likeness.error * self.likeness.size(X, flips)
        if not self.binary:
            return doubt
        cells = to_csr(X).copy()
        cells.data = (cells.data != 0) & (cells.data != 1)
        return np.where(cells @ self.likeness.reach > 0, np.nan, doubt)

    def leads(self, X: Matrix) -> Floats:
        """Rows by j: how far the j-th malicious point leads the (count + 1 - j)-th benign one, j from 1.

        Where it leads, at least j of the neighbours are malicious.
        """
        leads = [
            self._best(t[:, self.malicious]) - self._best(t[:, ~self.malicious])[:, ::-1]
            for t in self.likeness.of(X)
        ]
        return np.vstack([np.empty((0, self.count)), *leads])

    def shares(self, X: Matrix) -> tuple[Floats, Floats]:
        """The least and the greatest share that the library may find."""
        lead, doubt = self.leads(X), self.doubt(X)[:, None]
        unknown = np.where(np.isfinite(doubt[:, 0]), 0, np.nan)
        return (lead > doubt).mean(axis=1) + unknown, (lead >= -doubt).mean(axis=1) + unknown

    def _best(self, likeness: Floats) -> Floats:
        """Each row's `count` highest values, highest first."""
        padded = np.pad(-likeness, ((0, 0), (0, self.count)), constant_values=1e300)
        return -np.sort(np.partition(padded, self.count - 1)[:, : self.count])

    def margin(self, X: Matrix) -> Floats:
        low, high = self.shares(X)
        return (low + high) / 2

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        """The error at these rows only. A search works on the leads, with `doubt` for their slack."""
        low, high = self.shares(X)
        return (high - low) / 2 + self.rounding

    def remap(self, source: Ints, width: int) -> Self:
        return replace(self, likeness=self.likeness.remap(source, width))
