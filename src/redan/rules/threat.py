"""The Threat: rules resolved against a table's columns, in the form that every search and attack reads."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from redan.core.arrays import Bools, Floats, Ints
from redan.core.errors import InputError
from redan.core.limits import UNLIMITED
from redan.rules.costs import Combine, CostModel
from redan.rules.expressions import Constraint, Expression

# Costs are rounded to this many significant digits. One that rounds to the budget is within it, so searches
# look this little further.
COST_DIGITS = 10
COST_MARGIN = 1 + 2e-9
# (column, formula) for each derived column, after those of its inputs.
Formulas: TypeAlias = tuple[tuple[int, Expression], ...]


def settle(cost: ArrayLike) -> Floats:
    """Round costs to COST_DIGITS significant digits, so that three edits at 0.1 fit a budget of 0.3."""
    distinct, inverse = np.unique(np.asarray(cost, np.float64), return_inverse=True)
    return np.array([float(f"{value:.{COST_DIGITS}g}") for value in distinct])[inverse]


class NonFinite(NamedTuple):
    """What a derived column records where its formula gives NaN, +inf or -inf. By default, a missing cell."""

    nan: float = np.nan
    posinf: float = np.nan
    neginf: float = np.nan


@dataclass(frozen=True)
class Threat:
    """What may change, and at what price. Every array has one entry for each column.

    A column is free (the attacker sets it), derived (a formula gives it) or frozen.
    """

    names: tuple[str, ...]
    # How the free columns' costs make a row's. A column that changes costs price * |change| + flat_price.
    combine: Combine
    # The directions in which the attacker may change the column.
    increase: Bools
    decrease: Bools
    # Per unit of change, never negative. Filling a missing 0/1 cell is one unit.
    price: Floats
    # An edit sets the column to 0 or 1; to a whole number.
    binary: Bools
    integer: Bools
    # An edit must land in [low, high]. A cell that starts outside may stay where it is.
    low: Floats
    high: Floats
    # Paid once if the column changes at all. A 0/1 column's is part of its `price`. By default, none.
    flat_price: Floats = field(default_factory=lambda: np.empty(0))
    # A derived column is recomputed when one of its inputs changes.
    derived: Formulas = ()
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

    # `check.check_rules` learns the rest from the table.
    non_finite: Mapping[int, NonFinite] = field(default_factory=dict)
    # The last decimal place of each column in a formula that unedited rows must satisfy.
    decimal_units: Mapping[int, float] = field(default_factory=dict)
    # The derived columns whose formula a row must satisfy for a proof about it to stand.
    relied_on: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        if not len(self.flat_price):
            object.__setattr__(self, "flat_price", np.zeros(len(self.price)))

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

    @property
    def movable(self) -> Bools:
        """The columns that an edit can change: the free ones, and those derived from them."""
        movable = self.free
        for column, formula in self.derived:
            movable[column] = movable[list(formula.columns())].any()
        return movable

    def costs(self, columns: Ints | Bools) -> CostModel:
        """What it costs to change these columns."""
        return CostModel(self.combine, self.price[columns], self.flat_price[columns])

    @property
    def exponent(self) -> int:
        """The power to which the columns' costs are raised before they are added up or compared."""
        return 2 if self.combine == "l2" else 1

    def with_additive_prices(self) -> "Threat":
        """For 0/1 edits: the same rules without `l2`, under which every cost is raised to `exponent`."""
        return replace(self, combine="sum", price=self.price**2) if self.combine == "l2" else self

    def with_inputs(self, columns: Iterable[int]) -> set[int]:
        """These columns, and all that their formulas read, directly or through other formulas."""
        found = set(columns)
        for column, formula in reversed(self.derived):
            if column in found:
                found |= formula.columns() | formula.recalled()
        return found

    def as_recorded(self, column: int, computed: Floats) -> Floats:
        """A formula's results as its column records them, which differs only where they are not finite."""
        return np.nan_to_num(computed, **self.non_finite.get(column, NonFinite())._asdict())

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
        return float(settle(min(budget, UNLIMITED)))
