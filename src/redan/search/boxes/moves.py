"""The edits open to one row, and ways of drawing them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, take_columns, to_dense
from redan.rules.edits import Proposals
from redan.rules.threat import COST_MARGIN, Threat

# A free column at no price is tried up to this many times its own size away.
_FREE_REACH = 1e6
_AXIS_SHARES = np.array([1, 0.3, 0.1, 0.02, 0.003])
_MOST_AXES = 256


@dataclass(frozen=True)
class Space:
    """Arrays have one entry for each free column that the row can edit. A missing 0/1 cell stands at 0.5."""

    columns: Ints
    old: Floats
    # The values that an edit can set within the budget; `low` > `high` never occurs.
    low: Floats
    high: Floats
    prices: Floats
    integer: Bools
    missing: Bools
    # Groups of 0/1 columns of which one is set, as positions in `columns`.
    groups: tuple[Ints, ...]
    summed: bool
    budget: float
    # False if a column at no price can go further than `low` and `high`.
    whole: bool

    @classmethod
    def of(cls, threat: Threat, X: Matrix, budget: float) -> list[Self]:
        free = np.flatnonzero(threat.free)
        groups = one_hot(threat)
        spaces = []
        for old in to_dense(take_columns(X, free)):
            missing = np.isnan(old) & threat.binary[free]
            old, prices = np.where(missing, 0.5, old), threat.price[free] * np.where(missing, 2, 1)
            with np.errstate(divide="ignore", invalid="ignore"):
                unpriced = _FREE_REACH * np.maximum(np.abs(old), 1)
                reach = np.where(prices > 0, budget * COST_MARGIN / prices, unpriced)
                low = np.maximum(threat.low[free], np.where(threat.decrease[free], old - reach, old))
                high = np.minimum(threat.high[free], np.where(threat.increase[free], old + reach, old))
                whole = not ((prices == 0) & ((low == old - reach) | (high == old + reach))).any()
            integer = threat.integer[free]
            low, high = np.where(integer, np.ceil(low), low), np.where(integer, np.floor(high), high)
            kept = np.isfinite(old) & (low <= high) & ((low != old) | (high != old))
            own = tuple(np.flatnonzero(np.isin(free[kept], group)) for group in groups)
            arrays = (part[kept] for part in (free, old, low, high, prices, integer, missing))
            spaces.append(cls(*arrays, own, threat.combine == "sum", budget, whole))  # type: ignore[call-arg]
        return spaces

    def changes(self, edits: Floats) -> Floats:
        return edits - self.old

    def price(self, edits: Floats) -> Floats:
        spent = np.abs(self.changes(edits)) * self.prices
        return spent.sum(axis=-1) if self.summed else spent.max(axis=-1, initial=0)

    def size(self, edits: Floats) -> Floats:
        """Breaks ties in cost, in favour of fewer and smaller changes."""
        return (np.abs(self.changes(edits)) * np.where(self.prices > 0, self.prices, 1e-6)).sum(axis=-1)

    def edited(self, changes: Floats) -> Floats:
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

    def limited(self, changes: Floats, caps: Floats) -> Floats:
        """The changes, cut back so that each row of them costs at most its cap."""
        spent = np.abs(changes) * self.prices
        spent = spent.sum(axis=1, keepdims=True) if self.summed else spent
        return changes * np.minimum(
            1, np.divide(caps[:, None], spent, out=np.ones_like(spent), where=spent > 0)
        )

    def proposals(self, row: int, edits: Floats) -> Proposals:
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
        return float((self._nearest_steps() * self.prices).min(initial=np.inf)) if self.whole else 0.0

    def every_edit(self, most: float) -> Floats | None:
        """Every edit within the budget, if there are at most `most`."""
        if not (self.whole and self.integer.all() and (self.high - self.low < most).all()):
            return None
        edits = self.old[None]
        for j in range(len(self.old)):
            values = np.union1d(np.arange(self.low[j], self.high[j] + 1), self.old[j])
            if len(edits) * len(values) * len(self.old) > 2**24:
                return None
            edits = np.repeat(edits, len(values), axis=0)
            edits[:, j] = np.resize(values, len(edits))
            edits = edits[self.price(edits) <= self.budget * COST_MARGIN]
            if len(edits) > most:
                return None
        return edits

    def axes(self) -> Floats:
        """Single columns moved by several amounts, each way."""
        count = min(len(self.old), _MOST_AXES)
        ends = np.concatenate(
            [np.eye(count, len(self.old)) * (end - self.old) for end in (self.low, self.high)]
        )
        edits = self.edited((_AXIS_SHARES[:, None, None] * ends).reshape(-1, len(self.old)))
        return np.unique(edits, axis=0)

    def _directions(self, rng: np.random.Generator, count: int, caps: Floats) -> Floats:
        """Changes of one, a few or all columns, half of them as far as the cap allows."""
        shape = (count, len(self.old))
        keys = rng.random(shape)
        density = shape[1] ** -rng.random((count, 1))
        chosen = (keys < density) | (keys == keys.min(axis=1, keepdims=True))
        up = (self.low >= self.old) | ((self.high > self.old) & (rng.random(shape) < 0.5))
        ends = np.where(up, self.high, self.low) - self.old
        with np.errstate(divide="ignore", invalid="ignore"):
            far = np.fmin(np.abs(ends), caps[:, None] / self.prices)
        depth = np.where(self.prices > 0, 2, 9) * rng.random(shape) ** 2
        sizes = np.maximum(far * np.where(rng.random(shape) < 0.5, 1, 10**-depth), self._nearest_steps())
        return np.sign(ends) * sizes * chosen

    def scattered(self, rng: np.random.Generator, count: int, cap: float) -> Floats:
        caps = cap * 10 ** (-2.5 * rng.random(count) ** 3)
        return self.edited(self.limited(self._directions(rng, count, caps), caps))

    def around(
        self, rng: np.random.Generator, centre: Floats, count: int, least: float, most: float
    ) -> Floats:
        """Variants of an edit, held to costs between `least` and `most`."""
        change, caps = self.changes(centre), rng.uniform(least, most, count)
        spread = 10 ** (-2 * rng.random((count, 1)))
        scaled = change * np.exp(spread * rng.normal(size=(count, len(change))))
        scaled = np.where(self.integer & (rng.random(scaled.shape) < 0.5), change, scaled)
        scaled *= rng.random(scaled.shape) > 0.3 / max(1, int(np.count_nonzero(change)))
        moved = scaled + self._directions(rng, count, caps * spread[:, 0]) * (rng.random((count, 1)) < 0.7)
        return self.edited(self.limited(moved, caps))


def one_hot(threat: Threat) -> list[Ints]:
    """The groups of 0/1 columns that the constraints hold to a sum of at least 1 and at most 1."""
    sides: dict[tuple[int, ...], set[bool]] = {}
    for rule in threat.constraints:
        for total, one, upper in ((rule.left, rule.right, True), (rule.right, rule.left, False)):
            terms = total.linear() if one.linear() == {-1: 1.0} and rule.comparison != "<" else None
            if (
                terms
                and -1 not in terms
                and set(terms.values()) == {1.0}
                and threat.binary[list(terms)].all()
            ):
                sides.setdefault(tuple(sorted(terms)), set()).update(
                    {upper, upper != (rule.comparison == "==")}
                )
    return [np.array(group) for group, found in sides.items() if len(found) == 2]
