"""The verdict of a classifier with more than two classes: whether its top class is a malicious one."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix
from redan.models.forms.base import Lowered


@dataclass(frozen=True)
class Argmax:
    """The margin is the best malicious class's value less the best benign class's.

    A *lead* is one malicious class's value less one benign class's. `leads[b]` holds those over benign
    class b, so the margin is the minimum over b of the maximum of `leads[b]`. No lead has a `fill`.
    """

    leads: tuple[tuple[Lowered, ...], ...]

    def __post_init__(self) -> None:
        if not self.leads or not all(self.leads):
            raise ValueError("an argmax needs a lead over each benign class")
        for lead in self.members:
            if isinstance(lead.form, Argmax) or lead.fill is not None or lead.form.width != self.width:
                raise ValueError("the leads of an argmax must be simpler forms over the same columns")

    @property
    def members(self) -> tuple[Lowered, ...]:
        """All the leads, in one sequence."""
        return tuple(lead for group in self.leads for lead in group)

    @property
    def width(self) -> int:
        return self.leads[0][0].form.width

    def combine(self, scores: Floats) -> Floats:
        """The margin, from one row of `scores` for each of the `members`."""
        ends = np.cumsum([len(group) for group in self.leads])
        return np.min([group.max(axis=0) for group in np.split(scores, ends[:-1])], axis=0)

    def margin(self, X: Matrix) -> Floats:
        return self.combine(np.array([lead.score(X) for lead in self.members]))

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        """The error at these rows only. A search bounds each lead with its own slack and link."""
        low, high = np.array([lead.score_range(X) for lead in self.members]).transpose(1, 0, 2)
        return self.combine(high) - self.combine(low)

    def remap(self, source: Ints, width: int) -> Self:
        leads = tuple(tuple(lead.remap(source, width) for lead in group) for group in self.leads)
        return replace(self, leads=leads)
