"""One row's black-box search over sets of 0/1 flips: greedy descent, enumeration, then local search.

Only the enumeration proves anything. It scores every valid set in order of cost, so `lower` is the cost of
the first set that it did not see clearly flagged. It assumes that the model gives a row the same score each
time, and checks that on the unedited row.

Methods that need scores are generators: they yield a matrix of sets and are sent the sets' scores, so that
many rows can share each call of the model.
"""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

import numpy as np

from redan.core.arrays import Bools, Floats, Ints
from redan.rules.threat import COST_DIGITS
from redan.search.blackbox.flip_sets import FlipSets
from redan.search.problem import Problem, score_noise

T = TypeVar("T")
Queries: TypeAlias = Generator[Ints, Floats, T]

# Costs this near each other are equal.
COST_TOLERANCE = 1e-12
# The least work that a round of queries counts for, which bounds the rounds.
ROUND_WORK = 24
# The most flips in a random probe, and the probes in a round.
PROBE_SIZE = 512
PROBES = 48
# Levels are rounded to this many bits of the gap between the row's score and the threshold.
_LEVEL_BITS = 18
# The level of a row that the model gave no score.
_UNSCORED = 1e100
# Keeps the gain for each unit of cost finite where a flip is free.
_TINY_COST = 1e-12
# An evasion with more flips than this is first pruned by dropping random parts of it.
_LARGE_SET = 12


class RowSearch:
    """The state of one row's search, which may take `work` evaluations of the model."""

    def __init__(self, problem: Problem, flips: FlipSets, work: int, rng: np.random.Generator) -> None:
        self.flips = flips
        self.threshold = problem.threshold
        self.rng = rng
        self.work = work
        self.budget = problem.budget * (1 + 10.0 ** (1 - COST_DIGITS)) + 1e-300
        self.costs_add = problem.threat.combine == "sum"
        # The cost below which every valid set was seen to stay flagged.
        self.lower = 0.0
        # Evasions, each cheaper than the one before. The first ones may exceed the budget.
        self.found: list[Ints] = []
        self.upper = np.inf
        # The most that each flip was seen to lower the level.
        self.best_gain = np.zeros(flips.count + 1)
        # The set with no flip, as a matrix of one row.
        self.empty = np.full((1, 1), flips.count)
        self.unedited_score = 0.0
        self.resolution = 2.0**-500
        # Zobrist hashing: a set is known by the XOR of its flips' random keys.
        self._key = np.append(rng.integers(1, 2**63, flips.count), 0)
        self._seen: dict[int, float] = {}

    @property
    def limit(self) -> float:
        """Only a set that costs less than this is worth finding."""
        return min(self.budget, self.upper * (1 - COST_TOLERANCE))

    @property
    def should_continue(self) -> bool:
        """Whether work is left, and a cheaper evasion may still exist."""
        return self.work > 0 and self.lower < self.limit

    def _has_room(self, costs: Floats) -> Bools:
        """Whether sets of these costs can take one more flip and still be worth finding."""
        return costs + (self.flips.price[0] if self.costs_add else 0.0) < self.limit

    def run(self) -> Queries[None]:
        """The whole search. Its results are `lower` and `found`."""
        self.unedited_score, again = yield np.vstack([self.empty, self.empty])
        self._seen[0] = self.unedited_score
        # Levels are rounded, so that flips of equal worth are not ranked by a batch's rounding errors.
        gap = np.ptp(self.level(np.array([self.unedited_score, self.threshold])))
        self.resolution = 2.0 ** (np.frexp(min(gap, 1e30))[1] - _LEVEL_BITS)
        noise = score_noise(self.threshold, np.array([self.unedited_score]))
        deterministic = self.is_repeatable(again, noise)
        if deterministic:
            self.lower = self.flips.price[0] if self.flips.count else np.inf
        if not self.flips.count or self.lower >= self.limit:
            return
        # Half of the work is kept back from the greedy descent, for the proof.
        reserved = self.work // 2
        self.work -= reserved
        yield from self.beam_search(self.empty, 1, self.candidates())
        self.work = max(self.work, 0) + reserved
        if deterministic:
            yield from self.prove(reserved + self.flips.count, noise)
        turn = 0
        while self.should_continue:
            yield from self.search_further(turn)
            # Later turns mostly repeat queries, which cost time even when the answers are remembered.
            turn += 1
            self.work -= ROUND_WORK * turn

    def ask(self, sets: Ints) -> Queries[Floats]:
        """The scores of valid sets. Each set goes to the model once, and the best evasion is kept."""
        keys = np.bitwise_xor.reduce(self._key[sets], axis=1).tolist()
        fresh = {key: place for place, key in enumerate(keys) if key not in self._seen}
        self.work -= max(len(fresh), ROUND_WORK)
        if fresh:
            answers = yield sets[list(fresh.values())]
            self._seen.update(zip(fresh, answers.tolist(), strict=True))
        scores = np.array([self._seen[key] for key in keys])
        evading = sets[scores <= self.threshold]
        if len(evading):
            costs = self.flips.cost(evading)
            best = np.lexsort(((evading < self.flips.count).sum(axis=1), costs))[0]
            if costs[best] < self.upper * (1 - COST_TOLERANCE):
                self.upper = costs[best]
                self.found.append(self.flips.normalised(evading[best : best + 1]))
        return scores

    def level(self, scores: Floats) -> Floats:
        """Scores on a scale where flips roughly add up: log-odds, if they look like probabilities."""
        if 0 < self.threshold < 1 and 0 <= self.unedited_score <= 1:
            scores = np.clip(scores, 1e-16, 1 - 1e-16)
            scores = np.log(scores / (1 - scores))
        levels = np.clip(np.where(np.isnan(scores), np.inf, scores), -_UNSCORED, _UNSCORED)
        return np.round(levels / self.resolution) * self.resolution

    def candidates(self, most: int | None = None) -> Ints:
        """The flips that could be part of a cheaper evasion, or the `most` promising of them."""
        candidates = np.flatnonzero(self.flips.price[:-1] < self.limit)
        if most is None or most >= len(candidates):
            return candidates
        worth = self.best_gain[candidates] / (
            self.flips.price[candidates] + _TINY_COST if self.costs_add else 1
        )
        return np.sort(candidates[np.lexsort((self.rng.random(len(candidates)), -worth))[:most]])

    def prove(self, most: int, noise: float) -> Queries[None]:
        """Score every valid set, cheapest first, as far as `most` sets can raise `lower`."""
        sets, costs, proven_below = self.flips.cheapest_sets(np.arange(self.flips.count), self.limit, most)
        useful = np.flatnonzero(costs < proven_below * (1 - COST_TOLERANCE))
        start = 0
        while start < len(useful) and costs[start] < self.limit:
            part = useful[start : 2 * start + 256]
            start += len(part)
            part = part[self.flips.valid(sets[part])]
            scores = yield from self.ask(sets[part])
            proven_below = min(
                proven_below, costs[part[~(scores > self.threshold + noise)]].min(initial=np.inf)
            )
        (again,) = yield self.empty
        self.lower = min(proven_below, self.upper) if self.is_repeatable(again, noise) else 0.0

    def is_repeatable(self, again: float, noise: float) -> bool:
        """A model that gives one row two scores is random, or looks at its batch, and proves nothing."""
        return self.unedited_score == again or abs(self.unedited_score - again) <= noise

    def neighbours(self, beam: Ints, candidates: Ints) -> Queries[tuple[Ints, Floats]]:
        """The affordable sets that add one of `candidates` to a set of `beam`, with their levels."""
        flips = self.flips
        parent = np.repeat(np.arange(len(beam)), len(candidates))
        extra = np.tile(candidates, len(beam))
        sets = np.column_stack([beam[parent], extra])
        kept = np.flatnonzero((flips.cost(sets) < self.limit) & (sets[:, :-1] != sets[:, -1:]).all(axis=1))
        kept = kept[: max(self.work, ROUND_WORK)]
        sets = flips.normalised(sets[kept])
        parent = parent[kept]
        extra = extra[kept]
        valid = flips.valid(sets)
        if not valid.all():
            repaired = flips.repaired(sets[~valid], self.rng)
            repaired = repaired[flips.cost(repaired) < self.limit][: max(self.work, ROUND_WORK)]
            sets = flips.stack([sets[valid], repaired])
            parent = parent[valid]
            extra = extra[valid]
        levels = self.level((yield from self.ask(flips.stack([beam, sets]))))
        before = levels[: len(beam)]
        levels = levels[len(beam) :]
        known = before[parent] < _UNSCORED / 10
        np.maximum.at(self.best_gain, extra[known], (before[parent] - levels[: len(parent)])[known])
        return sets, levels

    def beam_search(self, beam: Ints, width: int, candidates: Ints) -> Queries[None]:
        """Grow the `width` most promising sets by a flip at a time, while that lowers the score."""
        start = self.level(np.array([self.unedited_score]))[0]
        record = np.inf
        stalls = 0
        visited = set()
        while len(beam) and self.should_continue and stalls < 2:
            upper = self.upper
            sets, levels = yield from self.neighbours(beam, candidates)
            if self.upper < upper:
                yield from self.prune(self.found[-1])
            costs = self.flips.cost(sets)
            gain = start - levels
            worth = np.where(gain > 0, gain / (costs + _TINY_COST), gain) if self.costs_add else gain
            room = self._has_room(costs)
            # On a wide table, later steps look only at the flips that the first one favoured.
            if len(candidates) * width > self.work // 2:
                candidates = self.candidates(max(32, self.work // (4 * width)))
            chosen = []
            for place in np.flatnonzero(room)[np.argsort(-worth[room], kind="stable")]:
                key = int(np.bitwise_xor.reduce(self._key[sets[place]]))
                if key not in visited and not self._seen[key] <= self.threshold:
                    visited.add(key)
                    chosen.append(place)
                    if len(chosen) == width:
                        break
            lowest = levels[chosen].min(initial=np.inf)
            # A greedy descent stops at its first step without progress, and a wider beam at its second.
            stalls = 0 if lowest < min(record, start) else stalls + (2 if width == 1 else 1)
            beam = self.flips.normalised(sets[chosen])
            record = min(record, lowest)

    def prune(self, edits: Ints) -> Queries[None]:
        """Drop flips from an evasion until none can go."""
        flips = self.flips
        while (size := int(np.count_nonzero(edits < flips.count))) > 1 and self.work > -8 * PROBE_SIZE:
            own = edits[0]
            if size > _LARGE_SET:
                # Random parts of every size shrink a large probe for fewer queries than it has flips.
                dropped = self.rng.random((32, size)) < np.geomspace(1 / size, 0.75, 32)[:, None]
                sets = flips.repaired(flips.normalised(np.where(dropped, flips.count, own)), self.rng)
                smaller = yield from self.cheapest_evasion(sets, edits)
                if smaller is not None:
                    edits = smaller
                    continue
            # Try dropping each flip alone, and then runs of those that help least for their price.
            singles = flips.normalised(np.where(np.eye(size, dtype=bool), flips.count, own))
            valid = flips.valid(singles)
            levels = self.level((yield from self.ask(flips.stack([edits, singles[valid]]))))
            loss = np.zeros(size)
            loss[valid] = np.where(levels[1:] < _UNSCORED / 10, levels[1:] - levels[0], 0)
            self.best_gain[own] = np.maximum(self.best_gain[own], loss)
            rank = np.argsort(np.lexsort((-flips.price[own], loss / (flips.price[own] + _TINY_COST))))
            runs = np.where(rank < np.arange(2, size)[:, None], flips.count, own)
            sets = flips.repaired(flips.normalised(flips.stack([singles, runs])), self.rng)
            smaller = yield from self.cheapest_evasion(sets, edits)
            if smaller is None:
                return
            edits = smaller

    def cheapest_evasion(self, sets: Ints, than: Ints) -> Queries[Ints | None]:
        """The best of the sets that evades, if it is cheaper than `than` or as cheap and smaller."""
        flips = self.flips
        sets = flips.stack([than, sets[(yield from self.ask(sets)) <= self.threshold]])
        best = np.lexsort(((sets < flips.count).sum(axis=1), flips.cost(sets)))[0]
        return flips.normalised(sets[best : best + 1]) if best else None

    def search_further(self, turn: int) -> Queries[None]:
        """One turn of local search: a wider beam, swaps in the best evasion, and random probes."""
        flips = self.flips
        if self.best_gain.any():
            yield from self.beam_search(self.empty, min(64, 4 + 4 * turn), self.candidates(16 + 8 * turn))
        if self.should_continue and self.found and turn % 2 == 0:
            # Swaps: take two or three flips out of the best evasion, and look everywhere for fewer.
            best = self.found[-1]
            order = self.rng.random((8, best.shape[1])).argsort(axis=1)
            parts = flips.normalised(np.where(order < self.rng.integers(1, 4, (8, 1)), flips.count, best))
            parts = np.unique(flips.repaired(parts, self.rng), axis=0)
            parts = parts[self._has_room(flips.cost(parts))]
            levels = self.level((yield from self.ask(parts)))
            if len(parts):
                yield from self.beam_search(parts[np.argsort(levels)[:1]], 1, self.candidates())
        if self.should_continue:
            yield from self.probe()

    def probe(self) -> Queries[None]:
        """Make many flips at once, to get off a plateau, then work back from where the score fell."""
        flips = self.flips
        rng = self.rng
        candidates = self.candidates()
        if not len(candidates):
            self.work = 0
            return
        sizes = np.geomspace(2, max(2, min(2 * len(candidates), PROBE_SIZE)), PROBES).astype(np.int64)
        drawn = candidates[rng.integers(0, len(candidates), (PROBES, sizes[-1]))]
        drawn[np.arange(sizes[-1]) >= sizes[:, None]] = flips.count
        # Flips that have helped, and flips that hide what the row has, are likelier to help than others.
        favoured = [
            self.candidates(12),
            rng.permutation(candidates[flips.value[candidates] == 0])[:PROBE_SIZE],
        ]
        for group in favoured:
            taken = rng.random((PROBES, len(group))) < rng.random((PROBES, 1))
            drawn = np.hstack([drawn, np.where(taken, group, flips.count)])
        drawn.sort(axis=1)
        drawn[:, 1:][drawn[:, 1:] == drawn[:, :-1]] = flips.count
        sets = flips.repaired(flips.normalised(drawn), rng)
        sets = sets[rng.permutation(len(sets))[: 2 * PROBES]]
        scores = yield from self.ask(sets)
        evading = sets[scores <= self.threshold]
        if len(evading):
            yield from self.prune(flips.normalised(evading[[np.argmin(flips.price[evading].sum(axis=1))]]))
        elif len(sets) and self.should_continue:
            lowest = sets[np.argmin(self.level(scores))]
            lowest = lowest[lowest < flips.count]
            start = flips.repaired(
                flips.normalised(rng.permutation(np.append(lowest, flips.count))[None, :2]), rng
            )
            yield from self.beam_search(start[:1], 1, np.union1d(lowest, self.candidates(32)))
