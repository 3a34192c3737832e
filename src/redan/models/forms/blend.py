"""Weighted sums of other models' scores: votes, calibrated ensembles and many-class heads."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix
from redan.models.forms.base import Lowered
from redan.models.forms.link import DOUBLE


@dataclass(frozen=True)
class Blend:
    """The margin is the sum of weight * member.score(row), with positive weights.

    Members' links rise with their margins, so lower bounds on the members give one on the sum.
    A softmax with one benign class b is the members exp(z_k - z_b), under the link `odds`.
    No member is itself a blend, and none has a `fill` of its own.
    """

    members: tuple[Lowered, ...]
    weights: Floats
    # The relative error of one rounding in the library's sum.
    precision: float = DOUBLE

    def __post_init__(self) -> None:
        if not self.members or self.weights.shape != (len(self.members),) or not (self.weights > 0).all():
            raise ValueError("a blend needs one positive weight for each member")
        for member in self.members:
            if isinstance(member.form, Blend) or member.fill is not None or member.form.width != self.width:
                raise ValueError("a blend's members must be plain forms over the same columns")

    @property
    def width(self) -> int:
        return self.members[0].form.width

    @property
    def rounding(self) -> float:
        """The relative error of the sum, given its terms."""
        return (len(self.members) + 4) * (self.precision + 8 * DOUBLE)

    def combine(self, scores: Floats) -> Floats:
        """The margin, from one row of `scores` for each member."""
        return self.weights @ scores

    def margin(self, X: Matrix) -> Floats:
        return self.combine(np.array([member.score(X) for member in self.members]))

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        """The error at these rows only. A search bounds each member with its own slack and link."""
        low, high = np.array([member.score_range(X) for member in self.members]).transpose(1, 0, 2)
        return self.weights @ (high - low + self.rounding * np.maximum(-low, high))

    def remap(self, source: Ints, width: int) -> Self:
        return replace(self, members=tuple(member.remap(source, width) for member in self.members))
