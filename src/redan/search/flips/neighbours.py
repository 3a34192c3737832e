"""Lower bounds for a vote of k nearest neighbours, by counting the benign points that can come near enough.

At least j of k neighbours are malicious when the j-th nearest malicious point is nearer than the
(k + 1 - j)-th nearest benign one. To evade, that many benign points must each draw level with all but
j - 1 malicious ones, their *rivals*. A benign point that cannot do so within the budget is discarded. Each
of the others that is still behind needs a whole unit of *progress*: the share of its gap that flips close.
A flip is credited with the most progress that it gives any set of them which would be enough.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.models.forms import Neighbours
from redan.search.flips.hooks import FlipNode, FlipRules, PreparedForm, compiled, implement
from redan.search.flips.knapsack import ROUND_UP, fractional_knapsack
from redan.search.flips.points import (
    FlipEffects,
    StoredPoints,
    flip_effects,
    list_effects,
    list_removable,
    pull_range,
    start_row,
    stored_points,
    update_similarity,
)

_MAX_STEPS = 4e8
# The malicious points, beyond the j-th, that a benign one is matched against. More would tighten the bound.
_EXTRA_RIVALS = 8
# One unit of progress, as a margin. It dwarfs any similarity, so only the bound's sign has a meaning.
_UNIT = 1e30
_PROGRESS_ROUNDING = 1e-6
# The similarity of a neighbour that does not exist.
_FARTHEST = -1e300
# In an estimate, each neighbour past the deciding one counts this much less.
_ESTIMATE_DECAY = 0.6
_BENIGN, _MALICIOUS = 0, 1


@dataclass(frozen=True)
class NeighbourRankMargin:
    """A form whose margin is above 0 where at least `place` neighbours are malicious.

    The margin is the lead in similarity of the `place`-th malicious point, less `handicap`. Rounding is
    allowed for in the handicap, so it has no slack.
    """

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


class NeighboursState(NamedTuple):
    points: StoredPoints
    effects: FlipEffects
    malicious: Bools
    place: int
    # How many benign points must draw level.
    needed: int
    handicap: float
    # By class: the nearest points in order, with -1 where there is none, and their similarity.
    nearest: Ints
    nearest_similarity: Floats
    # Rivals by ranks: each flip's effect on each rival.
    rival_effect: Floats
    # Ranks by `needed`: the most progress that each flip gives any benign points, in falling order.
    best_progress: Floats
    # Scratch for one benign point: its flips' progress, gain and price, and the rivals that it may overtake.
    progress: Floats
    gain: Floats
    price: Floats
    reachable: Ints


def build(form: NeighbourRankMargin, rules: FlipRules) -> PreparedForm:
    vote = form.vote
    points = stored_points(vote.likeness)
    effects = flip_effects(vote.likeness.pull, rules, *pull_range(vote.likeness.pull))
    needed = vote.count + 1 - form.place
    free = len(effects.column)
    kept = vote.count + _EXTRA_RIVALS

    def new_state() -> NeighboursState:
        return NeighboursState(
            points=points.with_own_scratch(),
            effects=effects.with_own_scratch(),
            malicious=np.array(vote.malicious),
            place=form.place,
            needed=needed,
            handicap=float(form.handicap),
            nearest=np.zeros((2, kept), np.int64),
            nearest_similarity=np.zeros((2, kept)),
            rival_effect=np.zeros((form.place + _EXTRA_RIVALS, free)),
            best_progress=np.zeros((free, needed)),
            progress=np.zeros(free + 1),
            gain=np.zeros(free + 1),
            price=np.zeros(free + 1),
            reachable=np.zeros(kept, np.int64),
        )

    return PreparedForm(new_state, form.slack, _MAX_STEPS)


@compiled
def _begin(state: NeighboursState, node: FlipNode) -> None:
    start_row(state.points, node)


@compiled
def _margin(state: NeighboursState, node: FlipNode, depth: int) -> float:
    """It leaves `nearest` and `nearest_similarity` for the bound."""
    update_similarity(state.points, node, depth)
    nearest, top, similarity = state.nearest, state.nearest_similarity, state.points.similarity
    nearest[:] = -1
    top[:] = _FARTHEST
    last = top.shape[1] - 1
    for i in range(len(similarity)):
        side = np.int64(state.malicious[i])
        if similarity[i] > top[side, last]:
            at = last
            while at > 0 and top[side, at - 1] < similarity[i]:
                nearest[side, at], top[side, at] = nearest[side, at - 1], top[side, at - 1]
                at -= 1
            nearest[side, at], top[side, at] = i, similarity[i]
    node.steps[0] += 2 * len(similarity)
    # A missing cell leaves every similarity undefined, and the last term then makes the margin NaN.
    lead = top[_MALICIOUS, state.place - 1] - top[_BENIGN, state.needed - 1]
    return lead - state.handicap + 0 * similarity[0]


@compiled
def _lower_bound(state: NeighboursState, node: FlipNode, depth: int, budget_left: float) -> tuple[float, int]:
    """A bound in sign only: wherever it is above 0, so is the margin."""
    margin = _margin(state, node, depth)
    effects, rival_effect = state.effects, state.rival_effect
    list_removable(effects, node)
    if budget_left < 0 or budget_left == np.inf:
        return margin, _estimate_credits(state, node)
    if not margin > 0 or state.nearest[_BENIGN, state.needed - 1] < 0:
        return margin, 0
    rival_effect[:] = 0.0
    state.best_progress[:] = 0.0
    for j in range(len(rival_effect)):
        if state.nearest[_MALICIOUS, j] >= 0:
            for a in range(list_effects(effects, node, state.nearest[_MALICIOUS, j])):
                rival_effect[j, effects.listed[a]] = effects.effect[a]

    # No effect is negative or above its flip's span, so a point that is too far behind cannot draw level.
    count = 0
    for rank in range(len(effects.column)):
        if node.is_open[effects.column[rank]] and effects.span[rank] > 0:
            state.gain[count], state.price[count] = effects.span[rank], node.price[effects.column[rank]]
            count += 1
    level = state.nearest_similarity[_MALICIOUS, state.place - 1] - state.handicap
    too_far = level - fractional_knapsack(state.gain, state.price, count, budget_left) * ROUND_UP
    node.steps[0] += rival_effect.size + 8 * count + len(state.malicious)

    lacking = state.needed
    contenders = 0
    for i in range(len(state.malicious)):
        if not state.malicious[i] and state.points.similarity[i] >= too_far:
            if state.points.similarity[i] >= level:
                lacking -= 1
            elif _enter_contender(state, node, i, budget_left):
                contenders += 1
    if lacking <= 0:
        return 0.0, 0
    if contenders < lacking:
        return _UNIT, 0
    count = 0
    for rank in range(len(effects.column)):
        if state.best_progress[rank, 0] > 0:
            node.credited[count] = effects.column[rank]
            node.credit[count] = state.best_progress[rank, :lacking].sum() * _UNIT * (1 + _PROGRESS_ROUNDING)
            count += 1
    return lacking * _UNIT, count


@compiled
def _enter_contender(state: NeighboursState, node: FlipNode, point: int, budget_left: float) -> bool:
    """Whether a benign point that is behind might draw level. If so, enter it in `best_progress`."""
    effects, rival_effect = state.effects, state.rival_effect
    progress, gain, price = state.progress, state.gain, state.price
    count = list_effects(effects, node, point)
    own_similarity = state.points.similarity[point] + state.handicap
    # It may stay behind place - 1 rivals. Each that it cannot reach uses up one of those.
    may_trail = state.place - 1
    reachable = 0
    for j in range(len(rival_effect)):
        gap = state.nearest_similarity[_MALICIOUS, j] - own_similarity
        if gap <= 0:
            break
        helpful = 0
        for a in range(count):
            advantage = effects.effect[a] - rival_effect[j, effects.listed[a]]
            if advantage > 0:
                gain[helpful], price[helpful] = advantage, node.price[effects.column[effects.listed[a]]]
                helpful += 1
        node.steps[0] += 2 * count + 8 * helpful
        if fractional_knapsack(gain, price, helpful, budget_left) * ROUND_UP >= gap:
            state.reachable[reachable] = j
            reachable += 1
        elif may_trail == 0:
            return False
        else:
            may_trail -= 1
    # Of any may_trail + 1 reachable rivals, it must overtake one. The nearest have the widest gaps.
    for a in range(count):
        progress[a] = 0.0 if reachable > may_trail else 1.0
    for j in state.reachable[: min(reachable, may_trail + 1)]:
        gap = state.nearest_similarity[_MALICIOUS, j] - own_similarity
        for a in range(count):
            progress[a] = max(progress[a], (effects.effect[a] - rival_effect[j, effects.listed[a]]) / gap)
    for a in range(count):
        best = state.best_progress[effects.listed[a]]
        carried = min(progress[a], 1.0)
        for at in range(len(best)):
            if carried > best[at]:
                carried, best[at] = best[at], carried
    node.steps[0] += 8 * count
    return True


@compiled
def _estimate_credits(state: NeighboursState, node: FlipNode) -> int:
    """Credit the flips that lead towards the nearest benign points and away from the nearest malicious."""
    effects, total = state.effects, state.progress
    total[:] = 0.0
    for side in range(2):
        deciding = state.place if side == _MALICIOUS else state.needed
        direction = -0.5 if side == _MALICIOUS else 1.0
        for j in range(state.nearest.shape[1]):
            if state.nearest[side, j] >= 0:
                weight = direction / deciding * _ESTIMATE_DECAY ** max(0, j + 1 - deciding)
                for a in range(list_effects(effects, node, state.nearest[side, j])):
                    total[effects.listed[a]] += weight * effects.effect[a]
    count = 0
    for rank in range(len(effects.column)):
        if total[rank] > 0:
            node.credited[count], node.credit[count] = effects.column[rank], total[rank]
            count += 1
    return count


implement(NeighboursState, on_begin=_begin, on_margin=_margin, on_lower_bound=_lower_bound)
