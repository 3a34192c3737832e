"""Rules resolved against a table's columns: what may change, and at what price."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from redan.core.arrays import Bools, Floats
from redan.core.errors import InputError
from redan.rules.expressions import Constraint, Expression

COST_DIGITS = 10


def settle(cost: Any) -> Floats:
    """Round costs to COST_DIGITS significant digits, so that three edits at 0.1 fit a budget of 0.3."""
    values, back = np.unique(np.asarray(cost, np.float64), return_inverse=True)
    return np.array([float(f"{value:.{COST_DIGITS}g}") for value in values])[back]


@dataclass(frozen=True)
class Threat:
    """One entry per column in every array."""

    names: tuple[str, ...]
    combine: Literal["sum", "max"]
    increase: Bools
    decrease: Bools
    # Per unit of change, never negative. Filling a missing 0/1 cell is one unit.
    price: Floats
    binary: Bools
    integer: Bools
    # An edit must land in [low, high]. A cell that starts outside may stay where it is.
    low: Floats
    high: Floats
    # (column, formula), inputs first. A derived column is recomputed when one of its inputs changes.
    derived: tuple[tuple[int, Expression], ...] = ()
    # One-hot groups are here too, as sums. A constraint that a row breaks unedited does not bind that row.
    constraints: tuple[Constraint, ...] = ()
    # The budget to use when the user gives none.
    budget: float | None = None
    # Where the rules came from, for messages.
    source: str = "the rules"
    # For some columns, how an increase reads and how a decrease does.
    phrases: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    # The last columns are this many actions: 0 in every row, and read by no model.
    actions: int = 0

    @property
    def free(self) -> Bools:
        """The columns that the attacker sets directly."""
        return self.increase | self.decrease

    @property
    def frozen(self) -> Bools:
        """The columns that never change."""
        frozen = ~self.free
        frozen[[column for column, _ in self.derived]] = False
        return frozen

    @cached_property
    def ranged(self) -> bool:
        """Whether some derived column is known only to lie in a range."""
        return any(formula.ranged for _, formula in self.derived)

    def budget_for(self, given: float | None) -> float:
        """The user's budget, or else the rules' own, rounded as costs are."""
        budget = self.budget if given is None else given
        if budget is None:
            raise InputError(
                f"{self.source} sets no budget for these numeric columns. Give one with --budget."
            )
        return float(settle(budget))
