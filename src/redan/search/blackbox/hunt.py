"""One row's search. It yields sets of moves and is sent their scores, so that rows can share model calls."""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.rules.threat import COST_DIGITS
from redan.search.blackbox.moves import Moves
from redan.search.problem import Problem

T = TypeVar("T")
Asking: TypeAlias = Generator[Ints, Floats, T]

# A library's score for one row varies with the batch, as its sums change order. A score this near
# the threshold, relative to the scores' size, proves nothing.
DOUBT = 1e-4
# Costs this near each other are equal.
TIE = 1e-12
# The least work that a round of questions counts for, which bounds the rounds.
ROUND = 24
# The most moves in a random probe, and the probes in a round.
PROBE_SIZE, PROBES = 512, 48


class Hunt:
    """Greedy descent, then enumeration for the proof, then beams, swaps and random probes."""

    def __init__(self, problem: Problem, moves: Moves, work: int, rng: np.random.Generator) -> None:
        self.moves, self.threshold, self.rng, self.work = moves, problem.threshold, rng, work
        self.budget = problem.budget * (1 + 10.0 ** (1 - COST_DIGITS)) + 1e-300
        self.summed = problem.threat.combine == "sum"
        # The cost below which every valid set was seen to stay flagged.
        self.lower = 0.0
        # Evasions, each cheaper than the one before. The first ones may exceed the budget.
        self.found: list[Ints] = []
        self.upper = np.inf
        # The most that each move was seen to lower the level.
        self.merit = np.zeros(moves.count + 1)
        self.empty = np.full((1, 1), moves.count)
        self.base, self.grain = 0.0, 2.0**-500
        self._key = np.append(rng.integers(1, 2**63, moves.count), 0)
        self._seen: dict[int, float] = {}

    @property
    def limit(self) -> float:
        """Only a set that costs less than this is worth finding."""
        return min(self.budget, self.upper * (1 - TIE))

    @property
    def busy(self) -> bool:
        return self.work > 0 and self.lower < self.limit

    def run(self) -> Asking[None]:
        self.base, again = yield np.vstack([self.empty, self.empty])
        self._seen[0] = self.base
        # Levels are rounded, so that moves of equal worth are not ranked by a batch's rounding errors.
        gap = np.ptp(self.level(np.array([self.base, self.threshold])))
        self.grain = 2.0 ** (np.frexp(min(gap, 1e30))[1] - 18)
        doubt = DOUBT * max(1, abs(self.threshold), abs(np.nan_to_num(self.base, posinf=0, neginf=0)))
        steady = self.unchanged(again, doubt)
        if steady:
            self.lower = self.moves.price[0] if self.moves.count else np.inf
        if not self.moves.count or self.lower >= self.limit:
            return
        reserved = self.work // 2
        self.work -= reserved
        yield from self.descend(self.empty, 1, self.pool())
        self.work = max(self.work, 0) + reserved
        if steady:
            yield from self.prove(reserved + self.moves.count, doubt)
        turn = 0
        while self.busy:
            yield from self.improve(turn)
            # Later turns mostly repeat questions, which cost time even when the answers are remembered.
            turn += 1
            self.work -= ROUND * turn

    def ask(self, sets: Ints) -> Asking[Floats]:
        """The scores of valid sets. Each set goes to the model once, and the best evasion is kept."""
        keys = np.bitwise_xor.reduce(self._key[sets], axis=1).tolist()
        fresh = {key: place for place, key in enumerate(keys) if key not in self._seen}
        self.work -= max(len(fresh), ROUND)
        if fresh:
            answers = yield sets[list(fresh.values())]
            self._seen.update(zip(fresh, answers.tolist(), strict=True))
        scores = np.array([self._seen[key] for key in keys])
        evading = sets[scores <= self.threshold]
        if len(evading):
            costs = self.moves.cost(evading)
            best = np.lexsort(((evading < self.moves.count).sum(axis=1), costs))[0]
            if costs[best] < self.upper * (1 - TIE):
                self.upper = costs[best]
                self.found.append(self.moves.tidy(evading[best : best + 1]))
        return scores

    def level(self, scores: Floats) -> Floats:
        """Scores on a scale where edits roughly add up: log-odds, if they look like probabilities."""
        if 0 < self.threshold < 1 and 0 <= self.base <= 1:
            scores = np.clip(scores, 1e-16, 1 - 1e-16)
            scores = np.log(scores / (1 - scores))
        levels = np.clip(np.where(np.isnan(scores), np.inf, scores), -1e100, 1e100)
        return np.round(levels / self.grain) * self.grain

    def pool(self, most: int | None = None) -> Ints:
        """The moves that could be part of a cheaper evasion, or the most promising of them."""
        pool = np.flatnonzero(self.moves.price[:-1] < self.limit)
        if most is None or most >= len(pool):
            return pool
        worth = self.merit[pool] / (self.moves.price[pool] + 1e-12 if self.summed else 1)
        return np.sort(pool[np.lexsort((self.rng.random(len(pool)), -worth))[:most]])

    def prove(self, most: int, doubt: float) -> Asking[None]:
        """Score every valid set, cheapest first, as far as `most` sets can raise `lower`."""
        sets, costs, reach = self.moves.cheapest_sets(np.arange(self.moves.count), self.limit, most)
        useful = np.flatnonzero(costs < reach * (1 - TIE))
        start = 0
        while start < len(useful) and costs[start] < self.limit:
            part = useful[start : 2 * start + 256]
            start += len(part)
            part = part[self.moves.valid(sets[part])]
            scores = yield from self.ask(sets[part])
            reach = min(reach, costs[part[~(scores > self.threshold + doubt)]].min(initial=np.inf))
        (again,) = yield self.empty
        self.lower = min(reach, self.upper) if self.unchanged(again, doubt) else 0.0

    def unchanged(self, again: float, doubt: float) -> bool:
        """A model that gives one row two scores is random, or looks at its batch, and proves nothing."""
        return self.base == again or abs(self.base - again) <= doubt

    def neighbours(self, beam: Ints, pool: Ints) -> Asking[tuple[Ints, Floats]]:
        """The affordable sets that add a move of `pool` to one of `beam`, with their levels."""
        moves = self.moves
        parent, extra = np.repeat(np.arange(len(beam)), len(pool)), np.tile(pool, len(beam))
        sets = np.column_stack([beam[parent], extra])
        kept = np.flatnonzero((moves.cost(sets) < self.limit) & (sets[:, :-1] != sets[:, -1:]).all(axis=1))
        kept = kept[: max(self.work, ROUND)]
        sets, parent, extra = moves.tidy(sets[kept]), parent[kept], extra[kept]
        valid = moves.valid(sets)
        if not valid.all():
            mended = moves.mended(sets[~valid], self.rng)
            mended = mended[moves.cost(mended) < self.limit][: max(self.work, ROUND)]
            sets, parent, extra = moves.stack([sets[valid], mended]), parent[valid], extra[valid]
        levels = self.level((yield from self.ask(moves.stack([beam, sets]))))
        before, levels = levels[: len(beam)], levels[len(beam) :]
        known = before[parent] < 1e99
        np.maximum.at(self.merit, extra[known], (before[parent] - levels[: len(parent)])[known])
        return sets, levels

    def descend(self, beam: Ints, width: int, pool: Ints) -> Asking[None]:
        """Grow the `width` most promising sets by a move at a time, while that lowers the score."""
        start, record = self.level(np.array([self.base]))[0], np.inf
        stalls, visited = 0, set()
        while len(beam) and self.busy and stalls < 2:
            upper = self.upper
            sets, levels = yield from self.neighbours(beam, pool)
            if self.upper < upper:
                yield from self.prune(self.found[-1])
            costs = self.moves.cost(sets)
            gain = start - levels
            worth = np.where(gain > 0, gain / (costs + 1e-12), gain) if self.summed else gain
            room = costs + self.moves.price[0] * self.summed < self.limit
            # On a wide table, later steps look only at the moves that the first one favoured.
            if len(pool) * width > self.work // 2:
                pool = self.pool(max(32, self.work // (4 * width)))
            chosen = []
            for place in np.flatnonzero(room)[np.argsort(-worth[room], kind="stable")]:
                key = int(np.bitwise_xor.reduce(self._key[sets[place]]))
                if key not in visited and not self._seen[key] <= self.threshold:
                    visited.add(key)
                    chosen.append(place)
                    if len(chosen) == width:
                        break
            lowest = levels[chosen].min(initial=np.inf)
            stalls = 0 if lowest < min(record, start) else stalls + (2 if width == 1 else 1)
            beam, record = self.moves.tidy(sets[chosen]), min(record, lowest)

    def prune(self, edits: Ints) -> Asking[None]:
        """Drop moves from an evasion until none can go."""
        moves = self.moves
        while (size := int(np.count_nonzero(edits < moves.count))) > 1 and self.work > -8 * PROBE_SIZE:
            own = edits[0]
            if size > 12:
                # Random parts of every size shrink a large probe for fewer questions than its moves.
                dropped = self.rng.random((32, size)) < np.geomspace(1 / size, 0.75, 32)[:, None]
                sets = moves.mended(moves.tidy(np.where(dropped, moves.count, own)), self.rng)
                smaller = yield from self.cheapest_evasion(sets, edits)
                if smaller is not None:
                    edits = smaller
                    continue
            singles = moves.tidy(np.where(np.eye(size, dtype=bool), moves.count, own))
            valid = moves.valid(singles)
            levels = self.level((yield from self.ask(moves.stack([edits, singles[valid]]))))
            loss = np.zeros(size)
            loss[valid] = np.where(levels[1:] < 1e99, levels[1:] - levels[0], 0)
            self.merit[own] = np.maximum(self.merit[own], loss)
            rank = np.argsort(np.lexsort((-moves.price[own], loss / (moves.price[own] + 1e-12))))
            runs = np.where(rank < np.arange(2, size)[:, None], moves.count, own)
            sets = moves.mended(moves.tidy(moves.stack([singles, runs])), self.rng)
            smaller = yield from self.cheapest_evasion(sets, edits)
            if smaller is None:
                return
            edits = smaller

    def cheapest_evasion(self, sets: Ints, than: Ints) -> Asking[Ints | None]:
        """The best of the sets that evades, if it is cheaper than `than` or as cheap and smaller."""
        moves = self.moves
        sets = moves.stack([than, sets[(yield from self.ask(sets)) <= self.threshold]])
        best = np.lexsort(((sets < moves.count).sum(axis=1), moves.cost(sets)))[0]
        return moves.tidy(sets[best : best + 1]) if best else None

    def improve(self, turn: int) -> Asking[None]:
        moves = self.moves
        if self.merit.any():
            yield from self.descend(self.empty, min(64, 4 + 4 * turn), self.pool(16 + 8 * turn))
        if self.busy and self.found and turn % 2 == 0:
            # Swaps: take two or three moves out of the best evasion, and look everywhere for fewer.
            best = self.found[-1]
            order = self.rng.random((8, best.shape[1])).argsort(axis=1)
            parts = moves.tidy(np.where(order < self.rng.integers(1, 4, (8, 1)), moves.count, best))
            parts = np.unique(moves.mended(parts, self.rng), axis=0)
            parts = parts[moves.cost(parts) + moves.price[0] * self.summed < self.limit]
            levels = self.level((yield from self.ask(parts)))
            if len(parts):
                yield from self.descend(parts[np.argsort(levels)[:1]], 1, self.pool())
        if self.busy:
            yield from self.probe()

    def probe(self) -> Asking[None]:
        """Jump many edits at once, to get off a plateau, then work back from where the score fell."""
        moves, rng = self.moves, self.rng
        pool = self.pool()
        if not len(pool):
            self.work = 0
            return
        sizes = np.geomspace(2, max(2, min(2 * len(pool), PROBE_SIZE)), PROBES).astype(np.int64)
        drawn = pool[rng.integers(0, len(pool), (PROBES, sizes[-1]))]
        drawn[np.arange(sizes[-1]) >= sizes[:, None]] = moves.count
        # Moves that have helped, and moves that hide what the row has, are likelier to help than others.
        favoured = [self.pool(12), rng.permutation(pool[moves.value[pool] == 0])[:PROBE_SIZE]]
        for group in favoured:
            taken = rng.random((PROBES, len(group))) < rng.random((PROBES, 1))
            drawn = np.hstack([drawn, np.where(taken, group, moves.count)])
        drawn.sort(axis=1)
        drawn[:, 1:][drawn[:, 1:] == drawn[:, :-1]] = moves.count
        sets = moves.mended(moves.tidy(drawn), rng)
        sets = sets[rng.permutation(len(sets))[: 2 * PROBES]]
        scores = yield from self.ask(sets)
        evading = sets[scores <= self.threshold]
        if len(evading):
            yield from self.prune(moves.tidy(evading[[np.argmin(moves.price[evading].sum(axis=1))]]))
        elif len(sets) and self.busy:
            lowest = sets[np.argmin(self.level(scores))]
            lowest = lowest[lowest < moves.count]
            start = moves.mended(moves.tidy(rng.permutation(np.append(lowest, moves.count))[None, :2]), rng)
            yield from self.descend(start[:1], 1, np.union1d(lowest, self.pool(32)))
