"""Progressive bit search: again and again, find the one bit whose flip does the most damage."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.faults.engines.base import Pass, Stakes
from redan.faults.subject import Errors, Subject
from redan.faults.words import Memory

Aim = Literal["accuracy", "quiet"]
# Engines add up one integer a row. It holds the change in missed rows times this, plus that in false alarms.
_SHIFT = 2**32
_NEVER = np.iinfo(np.int64).min // 2
# Ties are broken by how a flip moves this many rows nearest to the threshold.
_PULLED = 400
# After this many candidates whose plain evaluation differs from their estimate, the best of them is taken.
_DOUBTS = 16
# The candidates of most drift that a step of looking ahead evaluates plainly.
_GUESSES = 2
# An accuracy this close to a constant guess's counts as chance.
NEAR_CHANCE = 0.01


class Flip(NamedTuple):
    at: int
    index: int  # type: ignore[assignment]
    bit: int


@dataclass(frozen=True)
class State:
    """A model after some flips, evaluated plainly."""

    memory: Memory
    flips: tuple[Flip, ...]
    # Before any flip, and after each.
    errors: tuple[Errors, ...]
    now: Pass

    @property
    def key(self) -> frozenset[Flip]:
        """The bits that differ from the start."""
        return frozenset(flip for flip in self.flips if self.flips.count(flip) % 2)


@dataclass(frozen=True)
class Paths:
    # The paper's search: the most damage at each step. It has no rule for ties, so this takes the first bit.
    greedy: State
    # The better of that, and of the same search with ties broken by drift.
    best: State
    # For each number of flips from 1, the most damaging set of at most so many, and the margins after it.
    frontier: Sequence[tuple[tuple[Flip, ...], Floats]]
    # The length of the first of those that reaches the aim, if any does.
    fewest: int | None
    # For each tensor searched, the errors after its worst single flip.
    singles: dict[int, Errors]

    @property
    def strongest(self) -> tuple[Flip, ...]:
        """The fewest flips that reach the aim, or else the most damaging."""
        return self.frontier[(self.fewest or 0) - 1][0]


@dataclass(frozen=True)
class Search:
    subject: Subject
    memory: Memory
    # The tensors to search, and how many of each word's lowest bits.
    tensors: Sequence[int]
    bits: int
    aim: Aim = "accuracy"
    # Like `map`, perhaps on several threads.
    spread: Callable[..., Iterator[Any]] = field(default=map)

    @property
    def starts(self) -> Ints:
        """Where each searched tensor's candidates start in a table, and then the table's length."""
        return np.cumsum(
            [0, *(self.subject.engine.tensors[at].values.size * self.bits for at in self.tensors)]
        )

    def start(self) -> State:
        now = self.subject.run(self.memory)
        return State(self.memory, (), (self.subject.errors(now.margin),), now)

    def after(self, state: State, flip: Flip) -> State:
        memory = [
            words.flipped(flip.index, flip.bit) if words and at == flip.at else words
            for at, words in enumerate(state.memory)
        ]
        now = self.subject.run(memory, state.now)
        return State(memory, (*state.flips, flip), (*state.errors, self.subject.errors(now.margin)), now)

    def damage(self, errors: Any, start: Errors) -> Any:
        """Of one (missed, false alarms), or of two arrays. No miss makes up for a loud false alarm."""
        missed, false_alarms = errors
        if self.aim == "accuracy":
            return missed + false_alarms
        return missed - (self.subject.totals[0] + 1) * np.maximum(false_alarms - start.false_alarms, 0)

    def harm(self, state: State) -> int:
        return int(self.damage(state.errors[-1], state.errors[0]))

    def reached(self, state: State) -> bool:
        """Whether the aim is met, from a start where it was not: chance, or half the detections lost."""
        start, end = state.errors[0], state.errors[-1]
        if self.aim == "quiet":
            caught = self.subject.totals[0] - start.missed
            return 2 * (self.harm(state) - start.missed) >= caught > 0
        chance = self.subject.constant_guess + NEAR_CHANCE
        return self.subject.accuracy(end) <= chance < self.subject.accuracy(start)

    def table(self, state: State, stakes: Stakes | None = None) -> tuple[Ints, Floats]:
        """For every candidate bit, the damage after its flip, and its drift."""
        stakes = stakes or self._stakes(state)

        def scan(at: int) -> tuple[Ints, Floats]:
            words = state.memory[at]
            assert words is not None
            with np.errstate(all="ignore"):
                changes = words.changes(self.bits)
                effects = self.subject.engine.scan(state.now, at, changes, stakes)
            damage = stakes.damage(effects.turned)
            # What an infinite weight or a NaN does is up to the library, so no figure should rest on one.
            damage[~np.isfinite(changes.new)] = _NEVER
            effects.drift[damage == _NEVER] = 0
            return damage.ravel(), effects.drift.ravel()

        damages, drifts = zip(*self.spread(scan, self.tensors), strict=True)
        damage, drift = np.concatenate(damages), np.concatenate(drifts)
        drift[~np.isfinite(drift)] = 0
        # Undoing a flip is a candidate like any other, but loses every tie.
        starts = dict(zip(self.tensors, self.starts.tolist(), strict=False))
        drift[[starts[at] + index * self.bits + bit for at, index, bit in state.key]] = -np.inf
        return damage, drift

    def _stakes(self, state: State) -> Stakes:
        def damage(turned: Ints) -> Ints:
            more, (missed, false_alarms) = (turned + _SHIFT // 2) >> 32, state.errors[-1]
            return self.damage((missed + more, false_alarms + turned - more * _SHIFT), state.errors[0])

        subject, gap = self.subject, state.now.margin - self.subject.cut
        flagged = gap > 0
        worth = np.where(flagged, 1, -1) * (subject.malicious.astype(np.int64) * _SHIFT - subject.benign)
        # Rows that are still right are pulled across, the nearest hardest.
        right = np.where(flagged, -subject.malicious, subject.benign * (self.aim == "accuracy"))
        near = np.flatnonzero((right != 0) & np.isfinite(gap))
        if len(near) > _PULLED:
            near = near[np.argpartition(np.abs(gap[near]), _PULLED)[:_PULLED]]
        pull, distance = np.zeros(len(gap)), np.abs(gap[near])
        if len(near):
            pull[near] = right[near] * np.exp(-distance / (distance.mean() + 1e-300))
        return Stakes(np.full(len(gap), subject.cut), worth, pull, damage)

    def flip_at(self, position: int) -> Flip:
        starts = self.starts
        slot = int(np.searchsorted(starts, position, "right")) - 1
        return Flip(self.tensors[slot], *divmod(int(position - starts[slot]), self.bits))

    def pushed(self, state: State, sign: int) -> State | None:
        """After the flip that moves benign rows up most, or with `sign` -1 malicious rows down.

        Counting verdicts is short-sighted on a model with wide margins: the flips that add up to a collapse
        turn none at first.
        """
        counts = self.subject.benign if sign > 0 else self.subject.malicious
        short = sign * (self.subject.cut - state.now.margin)
        right = np.flatnonzero((counts > 0) & (short >= 0) & np.isfinite(short))
        if not len(right):
            return None
        scale = np.median(short[right]) + 1e-300
        sample, pull = right[:: -(-len(right) // _PULLED)], np.zeros(len(short))
        pull[sample] = sign * counts[sample] * np.exp(-short[sample] / scale)
        _, drift = self.table(state, replace(self._stakes(state), worth=np.zeros_like(counts), pull=pull))
        leaders = np.argpartition(-drift, min(_GUESSES, len(drift) - 1))[:_GUESSES]
        tried = [self.after(state, self.flip_at(position)) for position in leaders if drift[position] > 0]

        def nearness(after: State) -> float:
            with np.errstate(all="ignore"):
                distance = np.nan_to_num(sign * (self.subject.cut - after.now.margin) / scale, nan=np.inf)
                return float(counts @ np.exp(-np.maximum(distance, 0)))

        return max(tried, key=nearness, default=None)

    def run(self, flips: int, beam: int = 1, tick: Callable[[], None] = lambda: None) -> Paths:
        """Follow two greedy paths. Until the aim is met, also look ahead, and keep a `beam` of states."""
        greedy = steered = strongest = self.start()
        ahead = dict.fromkeys((1, -1) if self.aim == "accuracy" else (-1,), greedy)
        kept, frontier, fewest = [greedy] * (beam > 1), [], None
        singles: dict[int, Errors] = {}
        for step in range(flips):
            # States that hold the same bits share one table.
            states = {state.key: state for state in (greedy, steered, *kept)}
            choices = {key: _Choice(self, state) for key, state in states.items()}
            singles = singles or choices[greedy.key].singles()
            greedy = choices[greedy.key].take(greedy, False)
            steered = choices[steered.key].take(steered, True)
            ahead = {sign: after for sign, state in ahead.items() if (after := self.pushed(state, sign))}
            if kept:
                kept = [*self._widened([choices[state.key] for state in kept], beam), *ahead.values()]
            leader = max((steered, greedy, *ahead.values(), *kept), key=self._merit)
            if not step or self.harm(leader) > self.harm(strongest):
                strongest = leader
            frontier.append((strongest.flips, strongest.now.margin))
            if fewest is None and self.reached(strongest):
                fewest, ahead, kept = step + 1, {}, []
            tick()
        return Paths(greedy, max((steered, greedy), key=self._merit), frontier, fewest, singles)

    def continued(self, flips: Sequence[Flip], count: int) -> State:
        """After these flips, and then step by step until there are `count`."""
        state = reduce(self.after, flips, self.start())
        for _ in range(count - len(flips)):
            state = _Choice(self, state).take(state, True)
        return state

    def _widened(self, choices: Sequence["_Choice"], beam: int) -> list[State]:
        offers = [(offer, choice) for choice in choices for offer in choice.leaders(beam)]
        widened: dict[frozenset[Flip], State] = {}
        for (_, _, position), choice in sorted(offers, key=lambda pair: pair[0], reverse=True):
            if len(widened) < beam and (key := choice.state.key ^ {self.flip_at(position)}) not in widened:
                widened[key] = choice.after(position)
        return list(widened.values())

    def _merit(self, state: State) -> tuple[int, int]:
        """The damage at the end, and then how early it came."""
        return self.harm(state), int(sum(self.damage(errors, state.errors[0]) for errors in state.errors))


class _Choice:
    """One state's table of candidates. Tables propose; only a plain evaluation is believed."""

    def __init__(self, search: Search, state: State) -> None:
        self.search, self.state = search, state
        self.damage, self.drift = search.table(state)
        self.tried: dict[int, State] = {}

    def after(self, position: int) -> State:
        if position not in self.tried:
            self.tried[position] = self.search.after(self.state, self.search.flip_at(position))
            self.damage[position] = self.search.harm(self.tried[position])
        return self.tried[position]

    def take(self, state: State, steer: bool) -> State:
        """`state`, which holds these bits, after the best flip."""
        for _ in range(_DOUBTS):
            ties = np.flatnonzero(self.damage == (promised := self.damage.max()))
            position = int(ties[self.drift[ties].argmax() if steer else 0])
            if self.search.harm(after := self.after(position)) >= promised:
                break
        else:
            after = max(self.tried.values(), key=self.search.harm)
        return State(
            after.memory, (*state.flips, after.flips[-1]), (*state.errors, after.errors[-1]), after.now
        )

    def leaders(self, count: int) -> list[tuple[int, float, int]]:
        """The damage, drift and position of the best candidates that undo nothing."""
        free = np.flatnonzero((self.drift > -np.inf) & (self.damage > _NEVER))
        if len(free) > count:
            free = free[self.damage[free] >= np.partition(self.damage[free], -count)[-count]]
        best = free[np.lexsort((self.drift[free], self.damage[free]))[-count:]]
        return [(int(self.damage[k]), float(self.drift[k]), int(k)) for k in best]

    def singles(self) -> dict[int, Errors]:
        starts = self.search.starts
        return {
            at: self.after(int(first + self.damage[first:last].argmax())).errors[-1]
            for at, first, last in zip(self.search.tensors, starts, starts[1:], strict=False)
        }
