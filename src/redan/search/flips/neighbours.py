"""The floor under a vote of nearest neighbours.

At least j of k neighbours are malicious when the j-th nearest malicious point leads the
(k + 1 - j)-th nearest benign one. To evade, that many benign points must each get level with all but
j - 1 malicious ones. A benign point that cannot is out of the race. Each of the others that is still
behind needs a whole unit of progress, and an edit is credited with the most that it gives any set of
them which would be enough.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.models.forms import Neighbours
from redan.search.flips.hooks import Moves, Plugin, Walk, implement, inner
from redan.search.flips.points import (
    Effects,
    Points,
    afford,
    effects,
    extremes,
    fresh,
    list_effects,
    list_removable,
    points,
    start_row,
    update,
)

WORK = 4e8
# The malicious points, beyond the j-th, that a benign one is matched against.
RIVALS = 8
# Progress is counted in units that dwarf any likeness.
UNIT = 1e30


@dataclass(frozen=True)
class Race:
    """The margin is the lead of the `place`-th malicious point, less `handicap`. It is exact as it stands."""

    vote: Neighbours
    place: int
    handicap: float = 0.0

    @property
    def width(self) -> int:
        return self.vote.width

    def margin(self, X: Matrix) -> Floats:
        return self.vote.leads(X)[:, self.place - 1] - self.handicap

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        return np.zeros(X.shape[0])

    def remap(self, source: Ints, width: int) -> Self:
        return replace(self, vote=self.vote.remap(source, width))


class RaceState(NamedTuple):
    points: Points
    effects: Effects
    malicious: Bools
    place: int
    # How many benign points must get level.
    needed: int
    handicap: float
    # The nearest benign points and the nearest malicious ones, and their likeness; -1 where there is none.
    nearest: Ints
    likeness: Floats
    # By rank: each rival's effects, and the best progress that the edit gives benign points.
    rival: Floats
    best: Floats
    # Scratch for one benign point: the progress, gain and price of its edits, and the rivals it may pass.
    scratch: Floats
    passable: Ints


def build(form: Race, moves: Moves) -> Plugin:
    vote = form.vote
    held, table = points(vote.likeness), effects(vote.likeness.pull, moves, *extremes(vote.likeness.pull))
    needed, free, kept = vote.count + 1 - form.place, len(table.column), vote.count + RIVALS

    def state() -> RaceState:
        return RaceState(
            *fresh(held, table),
            np.array(vote.malicious),
            form.place,
            needed,
            float(form.handicap),
            np.zeros((2, kept), np.int64),
            np.zeros((2, kept)),
            np.zeros((form.place + RIVALS, free)),
            np.zeros((free, needed)),
            np.zeros((3, free + 1)),
            np.zeros(kept, np.int64),
        )

    return Plugin(state, form.slack, WORK)


@inner
def _begin(state: RaceState, walk: Walk) -> None:
    start_row(state.points, walk)


@inner
def _margin(state: RaceState, walk: Walk, depth: int) -> float:
    update(state.points, walk, depth)
    nearest, likeness, now = state.nearest, state.likeness, state.points.now
    nearest[:], likeness[:], last = -1, -1e300, likeness.shape[1] - 1
    for i in range(len(now)):
        side = np.int64(state.malicious[i])
        if now[i] > likeness[side, last]:
            at = last
            while at > 0 and likeness[side, at - 1] < now[i]:
                nearest[side, at], likeness[side, at] = nearest[side, at - 1], likeness[side, at - 1]
                at -= 1
            nearest[side, at], likeness[side, at] = i, now[i]
    walk.work[0] += 2 * len(now)
    # A missing cell leaves every likeness undefined.
    return likeness[1, state.place - 1] - likeness[0, state.needed - 1] - state.handicap + 0 * now[0]


@inner
def _floor(state: RaceState, walk: Walk, depth: int, room: float) -> tuple[float, int]:
    """A floor in sign only: it is above 0 wherever the margin must be."""
    margin, table, rival = _margin(state, walk, depth), state.effects, state.rival
    list_removable(table, walk)
    if room < 0 or room == np.inf:
        return margin, _guess(state, walk)
    if not margin > 0 or state.nearest[0, state.needed - 1] < 0:
        return margin, 0
    rival[:], state.best[:] = 0.0, 0.0
    for j in range(len(rival)):
        for a in range(list_effects(table, walk, state.nearest[1, j]) if state.nearest[1, j] >= 0 else 0):
            rival[j, table.listed[a]] = table.effect[a]
    count = 0
    for rank in range(len(table.column)):
        if walk.open[table.column[rank]] and table.absent[rank] > 0:
            state.scratch[1, count], state.scratch[2, count] = (
                table.absent[rank],
                walk.price[table.column[rank]],
            )
            count += 1
    level = state.likeness[1, state.place - 1] - state.handicap
    hopeless = level - afford(state.scratch[1], state.scratch[2], count, room) * (1 + 1e-9)
    walk.work[0] += rival.size + 8 * count + len(state.malicious)

    lacking, running = state.needed, 0
    for i in range(len(state.malicious)):
        if not state.malicious[i] and state.points.now[i] >= hopeless:
            if state.points.now[i] >= level:
                lacking -= 1
            else:
                running += _run(state, walk, i, room)
    if lacking <= 0 or running < lacking:
        return (0.0 if lacking <= 0 else UNIT), 0
    count = 0
    for rank in range(len(table.column)):
        if state.best[rank, 0] > 0:
            walk.column[count] = table.column[rank]
            walk.credit[count] = state.best[rank, :lacking].sum() * UNIT * (1 + 1e-6)
            count += 1
    return lacking * UNIT, count


@inner
def _run(state: RaceState, walk: Walk, point: int, room: float) -> bool:
    """Whether a benign point that is behind might get level. If so, enter its progress in `best`."""
    table, rival, (progress, gain, price) = state.effects, state.rival, _rows(state.scratch)
    count, own = list_effects(table, walk, point), state.points.now[point] + state.handicap
    # It may stay behind place - 1 rivals, and must stay behind those that it cannot reach.
    spare, passable = state.place - 1, 0
    for j in range(len(rival)):
        gap, helpful = state.likeness[1, j] - own, 0
        if gap <= 0:
            break
        for a in range(count):
            ahead = table.effect[a] - rival[j, table.listed[a]]
            if ahead > 0:
                gain[helpful], price[helpful] = ahead, walk.price[table.column[table.listed[a]]]
                helpful += 1
        walk.work[0] += 2 * count + 8 * helpful
        if afford(gain, price, helpful, room) * (1 + 1e-9) >= gap:
            state.passable[passable] = j
            passable += 1
        elif spare == 0:
            return False
        else:
            spare -= 1
    # Of any spare + 1 of the others, it must pass one. The nearest ask the most.
    for a in range(count):
        progress[a] = 0.0 if passable > spare else 1.0
    for j in state.passable[: min(passable, spare + 1)]:
        gap = state.likeness[1, j] - own
        for a in range(count):
            progress[a] = max(progress[a], (table.effect[a] - rival[j, table.listed[a]]) / gap)
    for a in range(count):
        best, value = state.best[table.listed[a]], min(progress[a], 1.0)
        for at in range(len(best)):
            if value > best[at]:
                value, best[at] = best[at], value
    walk.work[0] += 8 * count
    return True


@inner
def _rows(scratch: Floats) -> tuple[Floats, Floats, Floats]:
    return scratch[0], scratch[1], scratch[2]


@inner
def _guess(state: RaceState, walk: Walk) -> int:
    """Credit the edits that lead towards the nearest benign points and away from the nearest malicious."""
    table, total = state.effects, state.scratch[0]
    total[:] = 0.0
    for side in range(2):
        deciding = state.place if side else state.needed
        for j in range(state.nearest.shape[1]):
            weight = (-0.5 if side else 1.0) / deciding * 0.6 ** max(0, j + 1 - deciding)
            for a in range(
                list_effects(table, walk, state.nearest[side, j]) if state.nearest[side, j] >= 0 else 0
            ):
                total[table.listed[a]] += weight * table.effect[a]
    count = 0
    for rank in range(len(table.column)):
        if total[rank] > 0:
            walk.column[count], walk.credit[count] = table.column[rank], total[rank]
            count += 1
    return count


implement(RaceState, _begin, _margin, _floor)
