"""Distinct rows with the weight that each has in the traffic, by family."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from redan.core.arrays import Bools, Floats, Ints
from redan.core.stats import rank_at_fpr


@dataclass(frozen=True)
class Traffic:
    """How often each of some distinct rows occurs: its repeats, each times its `--weight`."""

    weights: Floats
    # The families of the malicious rows, and families by rows: the part of a row's weight that is in each.
    families: tuple[str, ...]
    by_family: sparse.csr_array

    @classmethod
    def of(
        cls, groups: Ints, y: NDArray[np.int8], weights: Floats, families: NDArray[np.object_]
    ) -> tuple[Ints, Self]:
        """Merge the rows of one group and label. Gives the first of each that has weight, and its traffic."""
        _, first, merged = np.unique(2 * groups + y, return_index=True, return_inverse=True)
        malicious = y == 1
        names, family = np.unique(families[malicious].astype(str), return_inverse=True)
        by_family = sparse.csr_array(
            (weights[malicious], (family, merged[malicious])), shape=(len(names), len(first))
        )
        traffic = cls(np.bincount(merged, weights).astype(float), tuple(names.tolist()), by_family)
        order = np.argsort(first)
        order = order[traffic.weights[order] > 0]
        return first[order], traffic.take(order)

    def take(self, rows: Ints) -> Self:
        """The traffic of the rows at these positions."""
        return replace(self, weights=self.weights[rows], by_family=self.by_family[:, rows])

    @property
    def is_even(self) -> bool:
        """Whether all rows weigh the same, so that shares of the traffic are shares of the distinct rows."""
        return bool(np.ptp(self.weights) == 0)

    @property
    def repeated(self) -> Floats:
        """The share of each row's weight beyond its first occurrence."""
        return 1 - self.weights.min() / self.weights

    def family_shares(self, marks: Bools | Floats, counted: Bools | Floats | float = 1.0) -> Floats:
        """The mean of `marks` over each family's traffic, each row's `counted` times. NaN for none."""
        counted = counted * np.ones(len(marks))
        with np.errstate(invalid="ignore"):
            return (self.by_family @ (marks * counted)) / (self.by_family @ counted)


def weighted_threshold(scores: Floats, weights: Floats, fpr: float) -> float:
    """The lowest threshold that at most the share `fpr` of the weight exceeds. NaN exceeds none."""
    scores = np.where(np.isnan(scores), -np.inf, scores)
    order = np.argsort(scores)
    if np.ptp(weights) == 0:
        return float(scores[order[rank_at_fpr(len(scores), fpr)]])
    return float(scores[order[np.searchsorted(np.cumsum(weights[order]), (1 - fpr) * weights.sum())]])


def rows_by_weight(weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Systematic resampling: `count` positions in order, each as often as its weight asks to within one."""
    ends = np.cumsum(weights)
    return np.searchsorted(ends, (np.arange(count) + rng.random()) / count * ends[-1])
