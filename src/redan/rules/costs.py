"""The cost of an edit: what each column's change costs, and how those costs combine."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from redan.core.arrays import Floats

# The sum of the columns' costs, the largest of them, or their Euclidean norm.
Combine: TypeAlias = Literal["sum", "max", "l2"]
_BISECTIONS = 30


@dataclass(frozen=True)
class CostModel:
    """The prices of some columns. A matrix of changes has one of these columns along its last axis."""

    combine: Combine
    price: Floats
    flat_price: Floats

    def of_columns(self, changes: Floats) -> Floats:
        """What each change costs by itself."""
        return self.price * np.abs(changes) + self.flat_price * (changes != 0)

    def of_edits(self, changes: Floats) -> Floats:
        """What each row of changes costs."""
        return total(self.combine, self.of_columns(changes))

    def reach(self, cost: Floats | float) -> Floats:
        """How far each column can move by itself for `cost`: without end, where a unit has no price."""
        left = cost - self.flat_price
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(left < 0, 0.0, np.where(self.price > 0, left / self.price, np.inf))

    def affordable_share(self, changes: Floats, caps: Floats | float) -> Floats:
        """The share of each change that keeps its edit's cost within its cap. `caps` ends in an axis of 1."""
        if self.combine == "max":
            reach, size = self.reach(caps), np.abs(changes)
            return np.divide(reach, size, out=np.ones_like(size), where=size > reach)
        spent = self.of_edits(changes)[..., None]
        if not self.flat_price.any():
            return np.divide(caps, spent, out=np.ones_like(spent), where=spent > caps)
        # Scaling saves no flat price, so the changes that are smallest for theirs are given up first.
        flat = self.flat_price * (changes != 0)
        order = np.argsort(flat / (self.price * np.abs(changes) + flat + 1e-300), axis=-1, kind="stable")
        kept = np.empty(changes.shape, bool)
        power = 2 if self.combine == "l2" else 1
        fits = np.cumsum(np.take_along_axis(flat, order, -1) ** power, axis=-1) <= caps**power
        np.put_along_axis(kept, order, fits, -1)
        low, high = np.zeros_like(spent), np.ones_like(spent)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            within = self.of_edits(changes * kept * middle)[..., None] <= caps
            low, high = np.where(within, middle, low), np.where(within, high, middle)
        whole = self.of_edits(changes * kept)[..., None] <= caps
        return kept * np.where(whole | (self.price == 0), 1.0, low)


def total(combine: Combine, costs: Floats) -> Floats:
    """The columns' costs, which lie along the last axis, combined."""
    if combine == "max":
        return costs.max(axis=-1, initial=0)
    return costs.sum(axis=-1) if combine == "sum" else np.sqrt(np.square(costs).sum(axis=-1))
