"""The numeric edits open to one row, and ways of sampling and enumerating them.

An edit is a row of new values for the free columns, and a change is an edit less the recorded values. Methods
take and return matrices of either.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, take_columns, to_dense
from redan.core.limits import UNLIMITED
from redan.rules.costs import CostModel
from redan.rules.edits import Proposals
from redan.rules.expressions import CONSTANT
from redan.rules.threat import COST_MARGIN, Threat

# A column that no budget holds back is tried up to this many times its own size away.
_UNPRICED_RADIUS = 1e6
# Each of the first columns is moved alone by these shares of the most that it can move.
_SINGLE_COLUMN_SHARES = np.array([1, 0.3, 0.1, 0.02, 0.003])
_MOST_SINGLE_COLUMNS = 256
# An enumeration gives up rather than hold more numbers than this.
_MOST_CELLS = 2**24


@dataclass(frozen=True)
class EditSpace:
    """What one row's free columns can become within a budget. Constraints are left to the referee.

    Arrays have one entry for each free column that the row can edit. A missing 0/1 cell stands at 0.5 with
    twice its price, so that either value costs one price.
    """

    columns: Ints
    old: Floats
    # The values that an edit can set within the budget; `low` > `high` never occurs.
    low: Floats
    high: Floats
    costs: CostModel
    integer: Bools
    missing: Bools
    # Groups of 0/1 columns of which one is set, as positions in `columns`.
    groups: tuple[Ints, ...]
    budget: float
    # False if a column can go further than `low` and `high`.
    complete: bool

    @classmethod
    def of(cls, threat: Threat, X: Matrix, budget: float) -> list[Self]:
        """The space of each row of `X`."""
        free = np.flatnonzero(threat.free)
        groups = one_hot_groups(threat)
        integer = threat.integer[free]
        flat_prices = threat.flat_price[free]
        spaces = []
        for recorded in to_dense(take_columns(X, free)):
            missing = np.isnan(recorded) & threat.binary[free]
            old = np.where(missing, 0.5, recorded)
            prices = threat.price[free] * np.where(missing, 2, 1)
            with np.errstate(divide="ignore", invalid="ignore"):
                unpriced = _UNPRICED_RADIUS * np.maximum(np.abs(old), 1)
                radius = CostModel(threat.combine, prices, flat_prices).reach(budget * COST_MARGIN)
                unbounded = np.isinf(radius) | (budget >= UNLIMITED)
                radius = np.where(unbounded, unpriced, radius)
                low = np.maximum(threat.low[free], np.where(threat.decrease[free], old - radius, old))
                high = np.minimum(threat.high[free], np.where(threat.increase[free], old + radius, old))
                cut_short = unbounded & ((low == old - radius) | (high == old + radius))
            low = np.where(integer, np.ceil(low), low)
            high = np.where(integer, np.floor(high), high)
            kept = np.isfinite(old) & (low <= high) & ((low != old) | (high != old))
            space = cls(
                columns=free[kept],
                old=old[kept],
                low=low[kept],
                high=high[kept],
                costs=CostModel(threat.combine, prices[kept], flat_prices[kept]),
                integer=integer[kept],
                missing=missing[kept],
                groups=tuple(np.flatnonzero(np.isin(free[kept], group)) for group in groups),
                budget=budget,
                complete=not cut_short.any(),
            )
            spaces.append(space)
        return spaces

    def changes(self, edits: Floats) -> Floats:
        """The change that each edit makes."""
        return edits - self.old

    def cost(self, edits: Floats) -> Floats:
        """The cost of each edit."""
        return self.costs.of_edits(self.changes(edits))

    def size(self, edits: Floats) -> Floats:
        """Breaks ties in cost, in favour of fewer and smaller changes."""
        prices = self.costs.price
        return (np.abs(self.changes(edits)) * np.where(prices > 0, prices, 1e-6)).sum(axis=-1)

    def nearest_edits(self, changes: Floats) -> Floats:
        """The nearest edits that the columns allow, rounding toward no change."""
        values = self.old + changes
        whole = np.where(changes > 0, np.floor(values + 1e-9), np.ceil(values - 1e-9))
        values = np.where(self.integer, whole, values)
        still = (values - self.old) * changes <= 0
        values = np.clip(values, self.low, self.high)
        values = np.where(still | ((values - self.old) * changes <= 0), self.old, values)
        for group in self.groups:
            # Setting one member clears the others.
            chosen = values[:, group] > self.old[group]
            rows = np.flatnonzero(chosen.any(axis=1))
            values[:, group] = self.old[group]
            if len(rows):
                values[rows[:, None], group] = np.eye(len(group))[chosen[rows].argmax(axis=1)]
        return values

    def within_costs(self, changes: Floats, caps: Floats) -> Floats:
        """The changes, cut back so that each row of them costs at most its cap."""
        return changes * self.costs.affordable_share(changes, caps[:, None])

    def proposals(self, row: int, edits: Floats) -> Proposals:
        """The edits as candidates for the batch's row number `row`."""
        changed = edits != self.old
        start = np.concatenate([[0], np.cumsum(changed.sum(axis=1))])
        return Proposals(
            np.full(len(edits), row), start, self.columns[np.nonzero(changed)[1]], edits[changed]
        )

    def _nearest_steps(self) -> Floats:
        """The least that each column can move."""
        up = np.where(self.integer, np.floor(self.old) + 1, self.old).clip(self.low)
        down = np.where(self.integer, np.ceil(self.old) - 1, self.old).clip(None, self.high)
        rise = np.where(self.high > self.old, up - self.old, np.inf)
        return np.minimum(rise, np.where(self.low < self.old, self.old - down, np.inf))

    def cheapest_step(self) -> float:
        """A lower bound on the cost of any edit at all."""
        least = self._nearest_steps() * self.costs.price + self.costs.flat_price
        return float(least.min(initial=np.inf)) if self.complete else 0.0

    def enumerate_edits(self, most: float) -> Floats | None:
        """Every edit within the budget, if there are at most `most`."""
        if not (self.complete and self.integer.all() and (self.high - self.low < most).all()):
            return None
        edits = self.old[None]
        for j in range(len(self.old)):
            values = np.union1d(np.arange(self.low[j], self.high[j] + 1), self.old[j])
            if len(edits) * len(values) * len(self.old) > _MOST_CELLS:
                return None
            edits = np.repeat(edits, len(values), axis=0)
            edits[:, j] = np.resize(values, len(edits))
            edits = edits[self.cost(edits) <= self.budget * COST_MARGIN]
            if len(edits) > most:
                return None
        return edits

    def single_column_edits(self) -> Floats:
        """Single columns moved by several amounts, each way."""
        count = min(len(self.old), _MOST_SINGLE_COLUMNS)
        ends = np.concatenate(
            [np.eye(count, len(self.old)) * (end - self.old) for end in (self.low, self.high)]
        )
        edits = self.nearest_edits((_SINGLE_COLUMN_SHARES[:, None, None] * ends).reshape(-1, len(self.old)))
        return np.unique(edits, axis=0)

    def _directions(self, rng: np.random.Generator, count: int, caps: Floats) -> Floats:
        """Changes of one, a few or all columns, half of them as far as the cap allows."""
        shape = (count, len(self.old))
        keys = rng.random(shape)
        density = shape[1] ** -rng.random((count, 1))
        chosen = (keys < density) | (keys == keys.min(axis=1, keepdims=True))
        up = (self.low >= self.old) | ((self.high > self.old) & (rng.random(shape) < 0.5))
        ends = np.where(up, self.high, self.low) - self.old
        far = np.fmin(np.abs(ends), self.costs.reach(caps[:, None]))
        depth = (
            np.where((self.costs.price > 0) & (caps[:, None] < UNLIMITED**0.5), 2, 9) * rng.random(shape) ** 2
        )
        sizes = np.maximum(far * np.where(rng.random(shape) < 0.5, 1, 10**-depth), self._nearest_steps())
        return np.sign(ends) * sizes * chosen

    def random_edits(self, rng: np.random.Generator, count: int, cap: float) -> Floats:
        """Random edits that cost up to `cap`, most of them nearly that."""
        caps = cap * 10 ** (-2.5 * rng.random(count) ** 3)
        return self.nearest_edits(self.within_costs(self._directions(rng, count, caps), caps))

    def edits_near(
        self, rng: np.random.Generator, centre: Floats, count: int, least: float, most: float
    ) -> Floats:
        """Random variants of the edit `centre`, each held to a cost between `least` and `most`."""
        change = self.changes(centre)
        caps = rng.uniform(least, most, count)
        spread = 10 ** (-2 * rng.random((count, 1)))
        scaled = change * np.exp(spread * rng.normal(size=(count, len(change))))
        scaled = np.where(self.integer & (rng.random(scaled.shape) < 0.5), change, scaled)
        scaled *= rng.random(scaled.shape) > 0.3 / max(1, int(np.count_nonzero(change)))
        moved = scaled + self._directions(rng, count, caps * spread[:, 0]) * (rng.random((count, 1)) < 0.7)
        return self.nearest_edits(self.within_costs(moved, caps))


def one_hot_groups(threat: Threat) -> list[Ints]:
    """The groups of 0/1 columns that the constraints hold to a sum of at least 1 and at most 1."""
    # For each sum of 0/1 columns that is compared with 1, the ways in which it is.
    comparisons: dict[tuple[int, ...], set[str]] = {}
    for rule in threat.constraints:
        for total, other, way in ((rule.left, rule.right, "<="), (rule.right, rule.left, ">=")):
            if rule.comparison == "<" or other.linear() != {CONSTANT: 1.0}:
                continue
            terms = total.linear()
            if not terms or CONSTANT in terms or set(terms.values()) != {1.0}:
                continue
            if threat.binary[list(terms)].all():
                ways = {"<=", ">="} if rule.comparison == "==" else {way}
                comparisons.setdefault(tuple(sorted(terms)), set()).update(ways)
    return [np.array(group) for group, ways in comparisons.items() if len(ways) == 2]
