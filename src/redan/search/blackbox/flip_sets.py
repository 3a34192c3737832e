"""The 0/1 flips open to one row, and operations on sets of them.

A flip sets one cell to 0 or 1, and flips are numbered from cheapest to dearest. A set is a sorted row of flip
numbers, padded with `FlipSets.count`. A matrix holds many sets.
"""

import heapq
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from redan.core import jit
from redan.core.arrays import Bools, Floats, Ints
from redan.rules.edits import Proposals
from redan.rules.threat import Threat

# How many further flips may be spent on repairing the constraints that a set breaks.
REPAIRS = 3
# What `broken_rule` gives for a valid set, and for one that gives a cell two values.
_VALID = -1
_CONFLICTING = -2
# Given each column's cells, whether a rule holds.
RuleCheck = Callable[[Callable[[int], Floats]], Bools]


class FlipSets:
    """The `count` flips that `threat` allows in `row`. Their arrays end with an entry for the padding."""

    def __init__(self, threat: Threat, row: Floats) -> None:
        self.threat = threat
        self.row = row
        # A comparison with NaN is false, so a missing cell can be set either way.
        up = np.flatnonzero(threat.binary & threat.increase & ~(row >= 1) & ~(threat.high < 1))
        down = np.flatnonzero(threat.binary & threat.decrease & ~(row <= 0) & ~(threat.low > 0))
        column = np.concatenate([up, down])
        order = np.lexsort((column, threat.price[column]))
        self.count = len(order)
        self.column = np.append(column[order], -1)
        self.value = np.append(order < len(up), 0).astype(np.float64)
        self.price = np.append(threat.price[column[order]], 0.0)
        # A missing cell may have two flips, which exclude each other.
        self._has_rivals = bool(len(np.intersect1d(up, down, assume_unique=True)))
        # Each rule that an edit can break, with the flips that bear on it.
        rules: list[tuple[RuleCheck, set[int]]] = [
            (constraint.holds, constraint.columns())
            for constraint in threat.constraints
            if constraint.holds(lambda column: row[column : column + 1]).all()
        ]
        rules += [(partial(self._in_range, column), {column}) for column, _ in threat.derived]
        self._binding = [
            (holds, np.flatnonzero(np.isin(self.column, list(self._inputs(columns)))))
            for holds, columns in rules
        ]

    def _in_range(self, column: int, cells: Callable[[int], Floats]) -> Bools:
        """Whether a derived column is unchanged or within its bounds."""
        value = cells(column)
        return (value == self.row[column]) | ~(
            (value < self.threat.low[column]) | (value > self.threat.high[column])
        )

    def _inputs(self, columns: set[int]) -> set[int]:
        """These columns, and those whose change recomputes one of them."""
        for column, formula in reversed(self.threat.derived):
            if column in columns:
                columns = columns | formula.columns()
        return columns

    def cost(self, sets: Ints) -> Floats:
        """The cost of each set."""
        prices = self.price[sets]
        return prices.sum(axis=-1) if self.threat.combine == "sum" else prices.max(axis=-1, initial=0)

    def proposals(self, row: int, sets: Ints) -> Proposals:
        """The sets as candidate edits of the batch's row number `row`."""
        used = sets < self.count
        start = np.append(0, np.cumsum(used.sum(axis=1)))
        return Proposals(np.full(len(sets), row), start, self.column[sets[used]], self.value[sets[used]])

    def toggled(self, sets: Ints, extra: Ints) -> Ints:
        """Each set with the flips in its row of `extra` added, or dropped where it has them already."""
        merged = np.sort(np.hstack([sets, extra]), axis=1)
        twice = merged[:, 1:] == merged[:, :-1]
        merged[:, 1:][twice] = merged[:, :-1][twice] = self.count
        return self.normalised(merged)

    def normalised(self, sets: Ints) -> Ints:
        """The sets sorted, without columns that hold only padding."""
        sets = np.sort(sets, axis=1)
        return sets[:, : max(1, np.count_nonzero(sets.min(axis=0, initial=self.count) < self.count))]

    def stack(self, parts: list[Ints]) -> Ints:
        """Matrices of sets as one, padded to the same width."""
        width = max(part.shape[1] for part in parts)
        pad = [np.full((len(part), width - part.shape[1]), self.count) for part in parts]
        return np.vstack([np.hstack(pair) for pair in zip(parts, pad, strict=True)])

    def cells(self, sets: Ints) -> Callable[[int], Floats]:
        """A function from a column to its cell under each set, derived columns included."""
        columns = self.column[sets]
        values = self.value[sets]
        formulas = dict(self.threat.derived)
        edited = set(np.unique(columns).tolist())

        @cache
        def cell(column: int) -> Floats:
            before = np.full(len(sets), self.row[column])
            if column in formulas:
                moved = np.zeros(len(sets), bool)
                for source in formulas[column].columns():
                    now = cell(source)
                    was = self.row[source]
                    moved |= (now != was) & ~(np.isnan(now) & np.isnan(was))
                result = formulas[column].evaluate(cell)
                return np.where(moved, self.threat.as_recorded(column, result), before)
            if column in edited:
                which, place = np.nonzero(columns == column)
                before[which] = values[which, place]
            return before

        return cell

    def broken_rule(self, sets: Ints) -> Ints:
        """For each set, the number of a binding rule that it breaks, or _VALID, or _CONFLICTING."""
        fault = np.full(len(sets), _VALID)
        if self._binding:
            cells = self.cells(sets)
            used = np.zeros(self.count + 1, bool)
            used[sets] = True
            for number, (holds, related) in enumerate(self._binding):
                if used[related].any():
                    fault[~holds(cells)] = number
        if self._has_rivals:
            columns = np.sort(self.column[sets], axis=1)
            fault[((columns[:, 1:] == columns[:, :-1]) & (columns[:, 1:] >= 0)).any(axis=1)] = _CONFLICTING
        return fault

    def valid(self, sets: Ints) -> Bools:
        """Whether the rules allow each set."""
        return self.broken_rule(sets) == _VALID

    def repaired(self, sets: Ints, rng: np.random.Generator) -> Ints:
        """The valid sets, and valid ones near the others: a one-hot group, say, changes in pairs."""
        if not self._binding and not self._has_rivals:
            return sets
        most = 4 * len(sets) + 64
        parts = []
        for depth in range(REPAIRS + 1):
            fault = self.broken_rule(sets)
            parts.append(sets[fault == _VALID])
            if depth == REPAIRS or not (fault >= 0).any():
                break
            owners = []
            extras = []
            for number in np.unique(fault[fault >= 0]):
                faulty = np.flatnonzero(fault == number)
                related = self._binding[number][1]
                if len(faulty) * len(related) > most:
                    # Too many to try: undo or redo the cells that the row or the set has on, and a few more.
                    on = np.isin(related, sets[faulty[0]]) | (self.value[related] == 0)
                    related = related[on | (rng.random(len(related)) < most / len(faulty) / len(related))]
                owners.append(np.repeat(faulty, len(related)))
                extras.append(np.tile(related, len(faulty)))
            owner = np.concatenate(owners)
            extra = np.concatenate(extras)
            kept = rng.permutation(len(owner))[: 4 * most]
            sets = np.unique(self.toggled(sets[owner[kept]], extra[kept, None]), axis=0)
        return self.stack(parts)

    def cheapest_sets(self, candidates: Ints, below: float, most: int) -> tuple[Ints, Floats, float]:
        """Up to `most` sets of the sorted `candidates` that cost less than `below`, cheapest first.

        Returns the sets, their costs, and the cost of the cheapest set left out.
        """
        sets, costs, rest = _cheapest(
            self.price[candidates], self.threat.combine == "sum", float(below), most
        )
        return np.append(candidates, self.count)[sets], costs, rest


@jit.kernel
def _cheapest(price: Floats, add: bool, below: float, most: int) -> tuple[Ints, Floats, float]:
    """Best-first enumeration of subsets, as in `FlipSets.cheapest_sets`. `add` says that prices add up.

    A set is an earlier set plus a last flip. Replacing that flip by the next, or adding the next, reaches
    every set exactly once and never lowers the cost, because prices are sorted.
    """
    flips = len(price)
    prefix = np.zeros(most + 1, np.int64)
    last = np.zeros(most + 1, np.int64)
    size = np.zeros(most + 1, np.int64)
    costs = np.zeros(most + 1)
    heap = [(price[0] if flips else np.inf, 1, 0, 0)]
    count = 0
    while count < most and heap[0][0] < below:
        cost, length, flip, before = heapq.heappop(heap)
        count += 1
        prefix[count] = before
        last[count] = flip
        size[count] = length
        costs[count] = cost
        if flip + 1 < flips:
            step = price[flip + 1]
            heapq.heappush(heap, (costs[before] + step if add else step, length, flip + 1, before))
            heapq.heappush(heap, (cost + step if add else step, length + 1, flip + 1, count))
        elif len(heap) == 0:
            heap.append((np.inf, 0, 0, 0))
    width = 1
    for entry in range(1, count + 1):
        width = max(width, size[entry])
    sets = np.full((count, width), flips, np.int64)
    for entry in range(1, count + 1):
        link = entry
        while link > 0:
            sets[entry - 1, size[link] - 1] = last[link]
            link = prefix[link]
    return sets, costs[1 : count + 1], heap[0][0]
