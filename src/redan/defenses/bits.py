"""A hardening task's 0/1 columns that are worth learning from, with the price of each flip."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from redan.core.arrays import Floats, Ints, Matrix, take_columns, to_csr
from redan.core.limits import UNLIMITED
from redan.defenses.learners import select_features
from redan.defenses.task import Task
from redan.models.forms import Form, Lowered
from redan.rules.threat import Threat, settle
from redan.training.traffic import rows_by_weight

# Keeps a budget that buys a whole number of edits from rounding down to one fewer.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Bits:
    """What the methods for 0/1 data train on. It ignores constraints, which only overstates the attacker."""

    # CSR in float32, a missing cell read as 0.
    X: Matrix
    y: NDArray[np.int8]
    # Where these columns stand among the table's `width`.
    kept: Ints
    width: int
    # The price of adding and of removing each feature: infinite where the budget cannot buy it, and 0
    # where it takes nothing from the budget.
    add: Floats
    remove: Floats
    # Under `l2`, the prices and the budget are squared, so that they add up.
    budget: float
    # The weight of each row in training. None where they are all the same.
    weights: Floats | None = None

    @classmethod
    def of(cls, task: Task, most: int) -> Self:
        """The task at its lowest budget, on the `most` 0/1 columns that say most about the label."""
        table, threat = task.table, task.threat
        add, remove = _flip_prices(threat, task.budget)
        # No price can be put on a derived column, and one that costs nothing both ways says nothing.
        usable = table.zero_one & (threat.free | threat.frozen) & ((add > 0) | (remove > 0))
        kept = select_features(task, usable, most)
        return cls(
            X=to_csr(take_columns(table.X, kept) == 1, np.float32),
            y=np.asarray(table.y, np.int8),
            kept=kept,
            width=len(table.names),
            add=add[kept],
            remove=remove[kept],
            budget=0.0,
            weights=task.weights if np.ptp(task.weights) else None,
        ).against(threat, task.budget)

    def against(self, threat: Threat, budget: float) -> Self:
        """The same rows and columns, with the prices for this budget."""
        add, remove = (price[self.kept] for price in _flip_prices(threat, budget))
        budget = budget**threat.exponent
        prices = np.setdiff1d(np.concatenate([add, remove]), [0, np.inf])
        if len(prices) == 1:
            # With one price, a remainder of the budget buys nothing.
            budget = float(prices[0] * np.floor(budget / prices[0] + _ROUNDING))
        return replace(self, add=add, remove=remove, budget=budget if len(prices) else 0.0)

    def take(self, rows: Ints) -> Self:
        """The rows at these positions."""
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, X=self.X[rows], y=self.y[rows], weights=weights)

    @property
    def edits(self) -> int:
        """The most priced edits that the budget buys."""
        prices = np.minimum(*(np.where(price > 0, price, np.inf) for price in (self.add, self.remove)))
        return int((np.cumsum(np.sort(prices)) <= self.budget * (1 + _ROUNDING)).sum())

    def limits(self, bound: float = np.inf) -> tuple[Floats, Floats]:
        """The range of each linear weight, within `bound`, in which edits that cost nothing gain nothing."""
        return np.where(self.add == 0, 0.0, -bound), np.where(self.remove == 0, 0.0, bound)

    def batches(self, steps: int, size: int, rng: np.random.Generator) -> Ints:
        """`size` rows for each step, by weight, a quarter of them malicious whatever the table's balance."""
        parts = []
        for label, count in enumerate((size - size // 4, size // 4)):
            rows = np.flatnonzero(self.y == label)
            epochs = [
                rng.permutation(
                    rows if self.weights is None else rows[rows_by_weight(self.weights[rows], len(rows), rng)]
                )
                for _ in range(steps * count // len(rows) + 1)
            ]
            parts.append(np.concatenate(epochs)[: steps * count].reshape(steps, count))
        return np.hstack(parts)

    def widened(self, form: Form) -> Lowered:
        """A form over the kept columns as a model of the whole table."""
        return Lowered(form.remap(self.kept, self.width), fill=np.zeros(self.width))


def _flip_prices(threat: Threat, budget: float) -> tuple[Floats, Floats]:
    """`Bits.add` and `Bits.remove`, for all of the threat's columns."""
    price = np.where(threat.free & (settle(threat.price) <= budget), threat.price**threat.exponent, np.inf)
    affordable = np.isfinite(price)
    # Where only the dearest edit is paid for, or the budget has no limit, all can be had together.
    if threat.combine == "max" or budget >= UNLIMITED:
        price = np.where(affordable, 0.0, np.inf)
    return np.where(threat.increase, price, np.inf), np.where(threat.decrease, price, np.inf)
