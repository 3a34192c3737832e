"""Lower bounds for a kernel machine, by expanding its margin in the flips to second order.

The margin is a sum of one term for each support point. The terms are large and mostly cancel, so a bound
taken point by point says little. What single flips and pairs gain is therefore added up over the points
exactly, and only what three or more flips gain together is bounded point by point. Each joint gain is then
shared out among its flips, so that the credits of any affordable set cover all that the set gains.

For the RBF kernel, flip f multiplies every term by common_factor[f] <= 1, and point i's by a further
1 + effect[f, i], with no effect negative. One more point, whose term never changes, makes the terms add
up to 0. The margin then falls by the product of the common factors times a polynomial in the flips, whose
higher terms help the attacker only at points with a negative weight. For the polynomial and sigmoid
kernels, Taylor's theorem bounds the higher terms.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats
from redan.models.forms import Kernel
from redan.search.flips.hooks import MAX_CREDIT, FlipNode, FlipRules, PreparedForm, compiled, implement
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
# In place of a polynomial's degree, these mark the RBF and the sigmoid kernel.
_EXP, _TANH = -1, -2
# The table of pairs is quadratic in the free columns. With more, pairs are bounded point by point too.
MAX_PAIRED_COLUMNS = 1024
# Effects within this ratio of each other count as alike. Any ratio is sound.
_ALIKE = 1.25
# A bound on the third derivative of tanh.
_TANH_THIRD_DERIVATIVE = 2.0


class KernelMachineState(NamedTuple):
    points: StoredPoints
    effects: FlipEffects
    # Each point's weight.
    dual: Floats
    bias: float
    # A degree, _EXP or _TANH.
    curve: int
    cheapest: float
    # By rank: the common factors of adding and of removing; and the weight by which two flips share a gain.
    common_factor: Floats
    pair_weight: Floats
    # Scratch: each point's term, each rank's gain, and the gain of each pair of ranks (lower rank first).
    term: Floats
    gain: Floats
    pair_gain: Floats
    scratch: Floats


def build(form: Kernel, rules: FlipRules) -> PreparedForm:
    points = stored_points(form.likeness)
    pull = form.likeness.pull
    if form.curve == "exp":
        shared = points.linear + points.square
        # The added point's pull cancels the shared part, so that its term never changes.
        pull = sparse.hstack([pull, sparse.csr_array(-shared[:, None])], format="csr")
        low, high = pull_range(pull)
        effects = flip_effects(pull, rules, low, high)
        with np.errstate(over="ignore"):
            effects = effects._replace(
                add=np.expm1(effects.add), remove=np.expm1(effects.remove), span=np.expm1(effects.span)
            )
        common_factor = np.exp([shared + low, -shared - high])[:, effects.column]
    else:
        effects = flip_effects(pull, rules, np.zeros(form.width), np.zeros(form.width))
        common_factor = np.ones((2, len(effects.column)))
    free = len(effects.column)
    paired_columns = free if free <= MAX_PAIRED_COLUMNS else 0

    def new_state() -> KernelMachineState:
        return KernelMachineState(
            points=points.with_own_scratch(),
            effects=effects.with_own_scratch(),
            dual=np.array(form.dual),
            bias=float(form.bias),
            curve={"exp": _EXP, "tanh": _TANH, "power": form.degree}[form.curve],
            cheapest=rules.cheapest(),
            common_factor=np.ascontiguousarray(common_factor),
            # Any positive, finite weights are sound.
            pair_weight=np.clip(effects.span, 1e-100, 1e100),
            term=np.zeros(len(form.dual) + 1),
            gain=np.zeros(free),
            pair_gain=np.zeros((paired_columns, paired_columns)),
            scratch=np.zeros(free + 2),
        )

    return PreparedForm(new_state, form.slack, _MAX_STEPS)


@compiled
def _apply_curve(curve: int, similarity: float) -> float:
    if curve == _EXP:
        return np.exp(similarity)
    return np.tanh(similarity) if curve == _TANH else similarity**curve


@compiled
def _begin(state: KernelMachineState, node: FlipNode) -> None:
    start_row(state.points, node)


@compiled
def _margin(state: KernelMachineState, node: FlipNode, depth: int) -> float:
    """It leaves `term` for the bound."""
    update_similarity(state.points, node, depth)
    total = 0.0
    for i in range(len(state.dual)):
        state.term[i] = state.dual[i] * _apply_curve(state.curve, state.points.similarity[i])
        total += state.term[i]
    state.term[-1] = -total
    node.steps[0] += 8 * len(state.dual)
    return total + state.bias


@compiled
def _lower_bound(
    state: KernelMachineState, node: FlipNode, depth: int, budget_left: float
) -> tuple[float, int]:
    base = _margin(state, node, depth)
    effects, gain = state.effects, state.gain
    is_rbf = state.curve == _EXP
    # The most other flips that the budget buys together with any one.
    if budget_left < 2 * state.cheapest:
        partners = 0
    elif budget_left >= len(gain) * state.cheapest:
        partners = len(gain)
    else:
        partners = int(budget_left / state.cheapest * (1 + 1e-9)) - 1
    exact_pairs = partners > 0 and len(state.pair_gain) > 0
    gain[:] = 0.0
    if exact_pairs:
        state.pair_gain[:] = 0.0
    list_removable(effects, node)
    for i in range(len(state.term) if is_rbf else len(state.dual)):
        count = list_effects(effects, node, i)
        if is_rbf:
            curvature = state.term[i]
            _add_rbf_gains(state, count, curvature, partners, exact_pairs)
        else:
            curvature = _add_taylor_gains(state, count, i, partners, exact_pairs)
        node.steps[0] += count * ((6 if partners > 0 else 2) + (0 if is_rbf else 12))
        if exact_pairs:
            node.steps[0] += count * (count // 2)
            for a in range(count):
                pairs_of_a = state.pair_gain[effects.listed[a]]
                factor = curvature * effects.effect[a]
                for b in range(a + 1, count):
                    pairs_of_a[effects.listed[b]] -= factor * effects.effect[b]

    count = 0
    for rank in range(len(gain)):
        column = effects.column[rank]
        if node.is_open[column]:
            credit = gain[rank] + (_share_of_pairs(state, node, rank, partners) if exact_pairs else 0.0)
            credit *= state.common_factor[int(node.row[column]), rank]
            # Written so that NaN, from an overflow, is listed too.
            if not credit <= 0:
                node.credited[count] = column
                node.credit[count] = credit if credit < MAX_CREDIT else MAX_CREDIT
                count += 1
    return base, count


@compiled
def _add_rbf_gains(
    state: KernelMachineState, count: int, term: float, partners: int, exact_pairs: bool
) -> None:
    """Credit the listed flips with the fall of term * product(1 + effect), less any pairs counted exactly."""
    listed, effect, gain = state.effects.listed, state.effects.effect, state.gain
    for a in range(count):
        gain[listed[a]] -= term * effect[a]
    # Sets of up to this many flips are accounted for.
    exact_order = 2 if exact_pairs else 1
    if term > 0 or partners < exact_order or count <= exact_order:
        return
    largest_from = state.scratch
    largest_from[count] = 0.0
    smallest = np.inf
    for a in range(count - 1, -1, -1):
        largest_from[a] = max(largest_from[a + 1], effect[a])
        smallest = min(smallest, effect[a])
    # Flips with effects that are alike share what they gain together. Otherwise it all goes to the first.
    alike = largest_from[0] < _ALIKE * smallest
    # `higher_terms` is computed again only when these two change.
    last_largest, last_joining = -1.0, -1
    higher_terms = 0.0
    for a in range(count):
        largest = largest_from[0] if alike else largest_from[a + 1]
        joining = min(partners, count - 1 if alike else count - 1 - a)
        if largest != last_largest or joining != last_joining:
            last_largest, last_joining = largest, joining
            higher_terms = np.expm1(joining * np.log1p(largest)) - (exact_order - 1) * joining * largest
            higher_terms = max(higher_terms, 0.0) / (exact_order + 1 if alike else 1)
        gain[listed[a]] -= term * effect[a] * higher_terms


@compiled
def _add_taylor_gains(
    state: KernelMachineState, count: int, point: int, partners: int, exact_pairs: bool
) -> float:
    """As `_add_rbf_gains`, by Taylor's theorem. Returns the second derivative of the point's term."""
    listed, effect, curve = state.effects.listed, state.effects.effect, state.curve
    dual, similarity = state.dual[point], state.points.similarity[point]
    largest = total = 0.0
    for a in range(count):
        state.gain[listed[a]] += state.term[point] - dual * _apply_curve(curve, similarity + effect[a])
        largest = max(largest, abs(effect[a]))
        total += abs(effect[a])
    if partners == 0 or 0 <= curve < 2:
        return 0.0
    # The curve's second derivative here, and a bound on its third wherever the flips can lead.
    if curve == _TANH:
        second = -2 * np.tanh(similarity) * (1 - np.tanh(similarity) ** 2)
        third = _TANH_THIRD_DERIVATIVE
    else:
        farthest = abs(similarity) + min(total, (partners + 1) * largest)
        second = curve * (curve - 1) * similarity ** (curve - 2)
        third = curve * (curve - 1) * (curve - 2) * farthest ** max(curve - 3, 0)
    for a in range(count):
        own = abs(effect[a])
        others = max(0.0, min(total - own, partners * largest))
        remainder = third / 6 * (2 * own + others) + (0.0 if exact_pairs else abs(second) / 2)
        state.gain[listed[a]] += abs(dual) * own * others * remainder
    return dual * second


@compiled
def _share_of_pairs(state: KernelMachineState, node: FlipNode, rank: int, partners: int) -> float:
    """A flip's share of the gains of its best pairs, as many as it can have `partners`."""
    best, weight = state.scratch, state.pair_weight
    kept = 0
    for other in range(len(weight)):
        pair_gain = state.pair_gain[min(rank, other), max(rank, other)]
        if np.isnan(pair_gain):
            return np.inf
        share = pair_gain * weight[rank] / (weight[rank] + weight[other])
        if share > 0 and (kept < partners or share > best[kept - 1]):
            kept = min(kept + 1, partners)
            at = kept - 1
            while at > 0 and best[at - 1] < share:
                best[at] = best[at - 1]
                at -= 1
            best[at] = share
    total = 0.0
    for at in range(kept):
        total += best[at]
    node.steps[0] += 4 * len(weight)
    return total


implement(KernelMachineState, on_begin=_begin, on_margin=_margin, on_lower_bound=_lower_bound)
