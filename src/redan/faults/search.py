"""Progressive bit search: again and again, flip the one bit that does the most damage.

An engine estimates the damage of every candidate at once. The best is believed only after a forward pass.
The paper is "On the Effect of Bit-Level Parameter Perturbations".
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.faults.engines.base import ForwardPass, Objective
from redan.faults.quantization import Memory
from redan.faults.record import Aim
from redan.faults.target import ErrorCounts, FaultTarget

Item = TypeVar("Item")
Mapped = TypeVar("Mapped")
Count = TypeVar("Count", int, Ints)
# A payoff packs two counts into one integer: the change in missed rows times this, plus that in false alarms.
_MISS = 2**32
# The damage of a candidate that must not be chosen.
_EXCLUDED = np.iinfo(np.int64).min // 2
# The most rows in the smooth objective, which is only a guide.
_SMOOTH_ROWS = 400
# After this many candidates that do less damage than their estimate, the best of them is taken.
_MAX_CHECKS = 16
# The candidates of most soft gain that a step of looking ahead evaluates.
_LOOKAHEAD_CHECKS = 2
# An accuracy this close to a constant guess's counts as chance.
NEAR_CHANCE = 0.01


class ParallelMap(Protocol):
    """`map`, perhaps on several threads."""

    def __call__(self, function: Callable[[Item], Mapped], items: Iterable[Item], /) -> Iterator[Mapped]: ...


class Flip(NamedTuple):
    tensor_id: int
    index: int  # type: ignore[assignment]
    bit: int


@dataclass(frozen=True)
class FlipState:
    """The model after some flips. `errors` has an item for the start, and one for each flip."""

    memory: Memory
    flips: tuple[Flip, ...]
    errors: tuple[ErrorCounts, ...]
    forward: ForwardPass

    @property
    def flipped(self) -> frozenset[Flip]:
        """The bits that differ from the start."""
        return frozenset(flip for flip in self.flips if self.flips.count(flip) % 2)


@dataclass(frozen=True)
class FlipPaths:
    # The paper's search: the most damage at each step. It has no rule for ties, so this takes the first bit.
    greedy: FlipState
    # The better of that, and of the same search with ties broken by soft gain.
    best: FlipState
    # For each number of flips from 1, the most damaging set of at most so many, and the margins after it.
    frontier: Sequence[tuple[tuple[Flip, ...], Floats]]
    # The length of the first of those that meets the aim, if any does.
    fewest: int | None
    # For each tensor searched, the errors after its worst single flip.
    singles: dict[int, ErrorCounts]

    @property
    def strongest(self) -> tuple[Flip, ...]:
        """The fewest flips that meet the aim, or else the most damaging."""
        return self.frontier[-1 if self.fewest is None else self.fewest - 1][0]


@dataclass(frozen=True)
class BitSearch:
    """A candidate's `position` counts the searched bits: by tensor, then by parameter, then by bit."""

    target: FaultTarget
    memory: Memory
    # The tensors to search, and how many of each word's lowest bits.
    tensor_ids: Sequence[int]
    bits: int
    aim: Aim = "accuracy"
    parallel_map: ParallelMap = field(default=map)

    @property
    def offsets(self) -> Ints:
        """The position of each searched tensor's first candidate, and then the number of candidates."""
        sizes = [self.target.engine.tensors[k].values.size * self.bits for k in self.tensor_ids]
        return np.cumsum([0, *sizes])

    def flip_at(self, position: int) -> Flip:
        k = int(np.searchsorted(self.offsets, position, "right")) - 1
        return Flip(self.tensor_ids[k], *divmod(int(position - self.offsets[k]), self.bits))

    def start(self) -> FlipState:
        forward = self.target.run(self.memory)
        return FlipState(self.memory, (), (self.target.errors(forward.margin),), forward)

    def after(self, state: FlipState, flip: Flip) -> FlipState:
        memory = [
            words.flipped(flip.index, flip.bit) if words and k == flip.tensor_id else words
            for k, words in enumerate(state.memory)
        ]
        forward = self.target.run(memory, state.forward)
        errors = self.target.errors(forward.margin)
        return FlipState(memory, (*state.flips, flip), (*state.errors, errors), forward)

    def damage(self, missed: Count, false_alarms: Count, start: ErrorCounts) -> Count:
        """What the search maximises. Under the quiet aim, no misses make up for one more false alarm."""
        if self.aim == "accuracy":
            return missed + false_alarms
        return missed - (self.target.class_sizes[0] + 1) * np.maximum(false_alarms - start.false_alarms, 0)

    def final_damage(self, state: FlipState) -> int:
        return int(self.damage(*state.errors[-1], state.errors[0]))

    def meets_aim(self, state: FlipState) -> bool:
        """Whether accuracy has fallen to chance or, under the quiet aim, half of the detections are lost."""
        start, end = state.errors[0], state.errors[-1]
        if self.aim == "quiet":
            caught = self.target.class_sizes[0] - start.missed
            return 2 * (self.final_damage(state) - start.missed) >= caught > 0
        chance = self.target.constant_guess + NEAR_CHANCE
        return self.target.accuracy(end) <= chance < self.target.accuracy(start)

    def estimates(self, state: FlipState, objective: Objective | None = None) -> tuple[Ints, Floats]:
        """For every candidate, the damage after its flip, and its soft gain."""
        objective = objective or self._objective(state)

        def scan(tensor_id: int) -> tuple[Ints, Floats]:
            words = state.memory[tensor_id]
            assert words is not None
            with np.errstate(all="ignore"):
                changes = words.changes(self.bits)
                effects = self.target.engine.scan(state.forward, tensor_id, changes, objective)
            damage = objective.damage(effects.totals)
            # What an infinite weight or a NaN does is up to the library, so no figure should rest on one.
            damage[~np.isfinite(changes.new)] = _EXCLUDED
            return damage.ravel(), effects.soft_gain.ravel()

        damage, soft_gain = map(np.concatenate, zip(*self.parallel_map(scan, self.tensor_ids), strict=True))
        soft_gain[~np.isfinite(soft_gain) | (damage == _EXCLUDED)] = 0
        # Undoing a flip is a candidate like any other, but loses every tie.
        offset = dict(zip(self.tensor_ids, self.offsets.tolist(), strict=False))
        soft_gain[[offset[k] + index * self.bits + bit for k, index, bit in state.flipped]] = -np.inf
        return damage, soft_gain

    def _objective(self, state: FlipState) -> Objective:
        def damage(totals: Ints) -> Ints:
            more_missed = (totals + _MISS // 2) // _MISS
            missed, false_alarms = state.errors[-1]
            return self.damage(
                missed + more_missed, false_alarms + totals - more_missed * _MISS, state.errors[0]
            )

        target = self.target
        gap = state.forward.margin - target.cutoff
        payoff = np.where(gap > 0, 1, -1) * (target.malicious.astype(np.int64) * _MISS - target.benign)
        # The smooth objective moves rows that are still right towards the cutoff, the nearest hardest.
        direction = np.where(gap > 0, -target.malicious, target.benign if self.aim == "accuracy" else 0)
        rows = np.flatnonzero((direction != 0) & np.isfinite(gap))
        if len(rows) > _SMOOTH_ROWS:
            rows = rows[np.argpartition(np.abs(gap[rows]), _SMOOTH_ROWS)[:_SMOOTH_ROWS]]
        grad = np.zeros(len(gap))
        distance = np.abs(gap[rows])
        if len(rows):
            grad[rows] = direction[rows] * np.exp(-distance / (distance.mean() + 1e-300))
        return Objective(np.full(len(gap), target.cutoff), payoff, grad, damage)

    def _look_ahead(self, state: FlipState, sign: int) -> FlipState | None:
        """After the flip that moves benign rows up most, or with `sign` -1 malicious rows down.

        Counting verdicts is short-sighted where margins are wide: the first flips of a collapse change none.
        """
        counts = self.target.benign if sign > 0 else self.target.malicious
        distance = sign * (self.target.cutoff - state.forward.margin)
        right = np.flatnonzero((counts > 0) & (distance >= 0) & np.isfinite(distance))
        if not len(right):
            return None
        scale = np.median(distance[right]) + 1e-300
        rows = right[:: math.ceil(len(right) / _SMOOTH_ROWS)]
        grad = np.zeros(len(distance))
        grad[rows] = sign * counts[rows] * np.exp(-distance[rows] / scale)
        _, gain = self.estimates(
            state, replace(self._objective(state), payoff=np.zeros_like(counts), grad=grad)
        )
        best = np.argpartition(-gain, min(_LOOKAHEAD_CHECKS, len(gain) - 1))[:_LOOKAHEAD_CHECKS]

        def nearness(after: FlipState) -> float:
            with np.errstate(all="ignore"):
                left = np.nan_to_num(sign * (self.target.cutoff - after.forward.margin) / scale, nan=np.inf)
                return float(counts @ np.exp(-np.maximum(left, 0)))

        tried = [self.after(state, self.flip_at(position)) for position in best if gain[position] > 0]
        return max(tried, key=nearness, default=None)

    def run(self, flips: int, beam: int = 1, on_step: Callable[[], None] = lambda: None) -> FlipPaths:
        """Follow two greedy paths. Until the aim is met, also look ahead, and keep a `beam` of states."""
        greedy = steered = strongest = self.start()
        ahead = dict.fromkeys((1, -1) if self.aim == "accuracy" else (-1,), greedy)
        in_beam = [greedy] if beam > 1 else []
        frontier = []
        fewest = None
        for step in range(flips):
            # States that hold the same bits share their estimates.
            states = {state.flipped: state for state in (greedy, steered, *in_beam)}
            choices = {flipped: _NextFlip(self, state) for flipped, state in states.items()}
            if step == 0:
                singles = choices[greedy.flipped].best_by_tensor()
            greedy = choices[greedy.flipped].extend(greedy, by_soft_gain=False)
            steered = choices[steered.flipped].extend(steered, by_soft_gain=True)
            ahead = {sign: after for sign, state in ahead.items() if (after := self._look_ahead(state, sign))}
            if in_beam:
                in_beam = [
                    *self._next_beam([choices[state.flipped] for state in in_beam], beam),
                    *ahead.values(),
                ]
            leader = max((steered, greedy, *ahead.values(), *in_beam), key=self._rank)
            if step == 0 or self.final_damage(leader) > self.final_damage(strongest):
                strongest = leader
            frontier.append((strongest.flips, strongest.forward.margin))
            if fewest is None and self.meets_aim(strongest):
                fewest = step + 1
                ahead, in_beam = {}, []
            on_step()
        return FlipPaths(greedy, max((steered, greedy), key=self._rank), frontier, fewest, singles)

    def continued(self, flips: Sequence[Flip], count: int) -> FlipState:
        """After these flips, and then greedily until there are `count`."""
        state = reduce(self.after, flips, self.start())
        for _ in range(count - len(flips)):
            state = _NextFlip(self, state).extend(state, by_soft_gain=True)
        return state

    def _next_beam(self, choices: Sequence["_NextFlip"], beam: int) -> list[FlipState]:
        offers = [(offer, choice) for choice in choices for offer in choice.top(beam)]
        states: dict[frozenset[Flip], FlipState] = {}
        for (_, _, position), choice in sorted(offers, key=lambda pair: pair[0], reverse=True):
            flipped = choice.state.flipped ^ {self.flip_at(position)}
            if len(states) < beam and flipped not in states:
                states[flipped] = choice.evaluate(position)
        return list(states.values())

    def _rank(self, state: FlipState) -> tuple[int, int]:
        """The damage at the end, and then how early it came."""
        total = sum(self.damage(*errors, state.errors[0]) for errors in state.errors)
        return self.final_damage(state), int(total)


class _NextFlip:
    """The estimates for one state's candidates. Each is replaced by the true damage once it is evaluated."""

    def __init__(self, search: BitSearch, state: FlipState) -> None:
        self.search, self.state = search, state
        self.damage, self.soft_gain = search.estimates(state)
        self.evaluated: dict[int, FlipState] = {}

    def evaluate(self, position: int) -> FlipState:
        if position not in self.evaluated:
            self.evaluated[position] = self.search.after(self.state, self.search.flip_at(position))
            self.damage[position] = self.search.final_damage(self.evaluated[position])
        return self.evaluated[position]

    def extend(self, path: FlipState, by_soft_gain: bool) -> FlipState:
        """`path`, which has flipped the same bits as this state, after the best flip."""
        for _ in range(_MAX_CHECKS):
            estimate = self.damage.max()
            ties = np.flatnonzero(self.damage == estimate)
            after = self.evaluate(int(ties[self.soft_gain[ties].argmax() if by_soft_gain else 0]))
            if self.search.final_damage(after) >= estimate:
                break
        else:
            after = max(self.evaluated.values(), key=self.search.final_damage)
        return replace(after, flips=(*path.flips, after.flips[-1]), errors=(*path.errors, after.errors[-1]))

    def top(self, count: int) -> list[tuple[int, float, int]]:
        """The damage, soft gain and position of the best candidates that undo nothing."""
        free = np.flatnonzero((self.soft_gain > -np.inf) & (self.damage > _EXCLUDED))
        if len(free) > count:
            free = free[self.damage[free] >= np.partition(self.damage[free], -count)[-count]]
        best = free[np.lexsort((self.soft_gain[free], self.damage[free]))[-count:]]
        return [(int(self.damage[k]), float(self.soft_gain[k]), int(k)) for k in best]

    def best_by_tensor(self) -> dict[int, ErrorCounts]:
        offsets = self.search.offsets
        return {
            tensor_id: self.evaluate(int(first + self.damage[first:end].argmax())).errors[-1]
            for tensor_id, first, end in zip(self.search.tensor_ids, offsets, offsets[1:], strict=False)
        }
