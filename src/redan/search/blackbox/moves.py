"""The edits open to one row, and sets of them.

A set is a sorted row of move numbers, padded with `Moves.count`; a matrix holds many sets.
"""

import heapq
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from redan.core import jit
from redan.core.arrays import Bools, Floats, Ints
from redan.rules.edits import Proposals
from redan.rules.threat import Threat

# How many further edits may be spent on mending the constraints that an edit breaks.
REPAIRS = 3
Rule = Callable[[Callable[[int], Floats]], Bools]


class Moves:
    """Each move sets one 0/1 cell. Cheaper moves come first, and arrays end with the padding's entry."""

    def __init__(self, threat: Threat, row: Floats) -> None:
        self.threat, self.row = threat, row
        up = np.flatnonzero(threat.binary & threat.increase & ~(row >= 1) & ~(threat.high < 1))
        down = np.flatnonzero(threat.binary & threat.decrease & ~(row <= 0) & ~(threat.low > 0))
        column = np.concatenate([up, down])
        order = np.lexsort((column, threat.price[column]))
        self.count = len(order)
        self.column = np.append(column[order], -1)
        self.value = np.append(order < len(up), 0).astype(np.float64)
        self.price = np.append(threat.price[column[order]], 0.0)
        # A missing cell may have two moves, which exclude each other.
        self._rivals = bool(len(np.intersect1d(up, down, assume_unique=True)))
        # Each rule that an edit can break, with the moves that bear on it.
        rules: list[tuple[Rule, set[int]]] = [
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
        value = cells(column)
        return (value == self.row[column]) | ~(
            (value < self.threat.low[column]) | (value > self.threat.high[column])
        )

    def _inputs(self, columns: set[int]) -> set[int]:
        for column, formula in reversed(self.threat.derived):
            if column in columns:
                columns = columns | formula.columns()
        return columns

    def cost(self, sets: Ints) -> Floats:
        prices = self.price[sets]
        return prices.sum(axis=-1) if self.threat.combine == "sum" else prices.max(axis=-1, initial=0)

    def proposals(self, row: int, sets: Ints) -> Proposals:
        used = sets < self.count
        start = np.append(0, np.cumsum(used.sum(axis=1)))
        return Proposals(np.full(len(sets), row), start, self.column[sets[used]], self.value[sets[used]])

    def toggled(self, sets: Ints, extra: Ints) -> Ints:
        """Each set with the moves in its row of `extra` added, or dropped where it has them already."""
        merged = np.sort(np.hstack([sets, extra]), axis=1)
        twice = merged[:, 1:] == merged[:, :-1]
        merged[:, 1:][twice] = merged[:, :-1][twice] = self.count
        return self.tidy(merged)

    def tidy(self, sets: Ints) -> Ints:
        sets = np.sort(sets, axis=1)
        return sets[:, : max(1, np.count_nonzero(sets.min(axis=0, initial=self.count) < self.count))]

    def stack(self, parts: list[Ints]) -> Ints:
        width = max(part.shape[1] for part in parts)
        pad = [np.full((len(part), width - part.shape[1]), self.count) for part in parts]
        return np.vstack([np.hstack(pair) for pair in zip(parts, pad, strict=True)])

    def cells(self, sets: Ints) -> Callable[[int], Floats]:
        """A function from a column to its cell under each set, derived columns included."""
        columns, values, formulas = self.column[sets], self.value[sets], dict(self.threat.derived)
        edited = set(np.unique(columns).tolist())

        @cache
        def cell(column: int) -> Floats:
            before = np.full(len(sets), self.row[column])
            if column in formulas:
                moved = np.zeros(len(sets), bool)
                for source in formulas[column].columns():
                    now, was = cell(source), self.row[source]
                    moved |= (now != was) & ~(np.isnan(now) & np.isnan(was))
                result = formulas[column].evaluate(cell)
                return np.where(moved, np.where(np.isfinite(result), result, np.nan), before)
            if column in edited:
                which, place = np.nonzero(columns == column)
                before[which] = values[which, place]
            return before

        return cell

    def broken(self, sets: Ints) -> Ints:
        """For each set, a binding constraint that it breaks; -1 if it is valid, -2 if past mending."""
        fault = np.full(len(sets), -1)
        if self._binding:
            cells, used = self.cells(sets), np.zeros(self.count + 1, bool)
            used[sets] = True
            for number, (holds, related) in enumerate(self._binding):
                if used[related].any():
                    fault[~holds(cells)] = number
        if self._rivals:
            columns = np.sort(self.column[sets], axis=1)
            fault[((columns[:, 1:] == columns[:, :-1]) & (columns[:, 1:] >= 0)).any(axis=1)] = -2
        return fault

    def valid(self, sets: Ints) -> Bools:
        return self.broken(sets) == -1

    def mended(self, sets: Ints, rng: np.random.Generator) -> Ints:
        """The valid sets, and valid ones near the others: a one-hot group, say, changes in pairs."""
        if not self._binding and not self._rivals:
            return sets
        most, parts = 4 * len(sets) + 64, []
        for depth in range(REPAIRS + 1):
            fault = self.broken(sets)
            parts.append(sets[fault == -1])
            if depth == REPAIRS or not (fault >= 0).any():
                break
            owners, extras = [], []
            for number in np.unique(fault[fault >= 0]):
                faulty, related = np.flatnonzero(fault == number), self._binding[number][1]
                if len(faulty) * len(related) > most:
                    # Too many to try: undo or redo the cells that the row or the set has on, and a few more.
                    on = np.isin(related, sets[faulty[0]]) | (self.value[related] == 0)
                    related = related[on | (rng.random(len(related)) < most / len(faulty) / len(related))]
                owners.append(np.repeat(faulty, len(related)))
                extras.append(np.tile(related, len(faulty)))
            owner, extra = np.concatenate(owners), np.concatenate(extras)
            kept = rng.permutation(len(owner))[: 4 * most]
            sets = np.unique(self.toggled(sets[owner[kept]], extra[kept, None]), axis=0)
        return self.stack(parts)

    def cheapest_sets(self, pool: Ints, below: float, most: int) -> tuple[Ints, Floats, float]:
        """Up to `most` sets of the sorted moves `pool` that cost less than `below`, cheapest first.

        Returns the sets, their costs and the cost of the cheapest set left out.
        """
        sets, costs, rest = _cheapest(self.price[pool], self.threat.combine == "sum", float(below), most)
        return np.append(pool, self.count)[sets], costs, rest


@jit.kernel
def _cheapest(price: Floats, add: bool, below: float, most: int) -> tuple[Ints, Floats, float]:
    # A set is an earlier set plus a last move. Replacing that move by the next, or adding the next,
    # reaches every set exactly once and never lowers the cost, because prices are sorted.
    moves = len(price)
    prefix, last, size = (
        np.zeros(most + 1, np.int64),
        np.zeros(most + 1, np.int64),
        np.zeros(most + 1, np.int64),
    )
    costs = np.zeros(most + 1)
    heap = [(price[0] if moves else np.inf, 1, 0, 0)]
    count = 0
    while count < most and heap[0][0] < below:
        cost, length, move, before = heapq.heappop(heap)
        count += 1
        prefix[count], last[count], size[count], costs[count] = before, move, length, cost
        if move + 1 < moves:
            step = price[move + 1]
            heapq.heappush(heap, (costs[before] + step if add else step, length, move + 1, before))
            heapq.heappush(heap, (cost + step if add else step, length + 1, move + 1, count))
        elif len(heap) == 0:
            heap.append((np.inf, 0, 0, 0))
    width = 1
    for entry in range(1, count + 1):
        width = max(width, size[entry])
    sets = np.full((count, width), moves, np.int64)
    for entry in range(1, count + 1):
        link = entry
        while link > 0:
            sets[entry - 1, size[link] - 1] = last[link]
            link = prefix[link]
    return sets, costs[1 : count + 1], heap[0][0]
