"""Lower bounds for a weighted sum of members' scores, by a linear relaxation of each member's link.

A member's own bound says how far a set of flips can lower its margin. Its link, from margin to score, never
falls. Over the range of margins that the remaining budget can reach, a line under the link turns credits of
margin into credits of score, and those add up over the members.
"""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints, Matrix
from redan.models.forms import Blend, Dense, Linear
from redan.models.forms.base import Form
from redan.search.flips.hooks import (
    MAX_CREDIT,
    OPTIONS,
    FlipNode,
    FlipRules,
    FormState,
    PreparedForm,
    begin,
    compiled,
    implement,
    lower_bound,
    margin,
)
from redan.search.flips.knapsack import ROUND_UP, fractional_knapsack

_STEP_KINDS = ("affine", "sigmoid", "exp", "softplus", "odds", "above", "table")
_AFFINE, _SIGMOID, _EXP, _SOFTPLUS, _ODDS, _ABOVE, _TABLE = range(len(_STEP_KINDS))
# The hook that `_for_each_member` calls.
_BEGIN, _MARGIN, _LOWER_BOUND = range(3)
# A link is sampled at the ends of this many intervals. The line under it loses one interval's worth.
_INTERVALS = 64
# Scores are clipped here, so that their products stay finite.
_MAX_SCORE = 1e150
# An estimate also looks this many flips ahead, past the level stretches of a link.
_LOOKAHEAD = 8


@dataclass(frozen=True)
class DirectedRounding:
    """A blend with every rounding error settled in one direction, so that it has no slack."""

    blend: Blend
    # -1 for the least that the library may answer, 1 for the most.
    direction: int
    # The slack of each member's margin.
    slacks: Floats

    @property
    def width(self) -> int:
        return self.blend.width

    @cached_property
    def used(self) -> Ints:
        every = np.arange(self.width)
        by_member = [getattr(member.form, "used", every) for member in self.blend.members]
        return np.unique(np.concatenate(by_member))

    def margin(self, X: Matrix) -> Floats:
        shifted = zip(self.blend.members, self.direction * self.slacks, strict=True)
        scores = np.array([each.link(each.form.margin(X) + shift, self.direction) for each, shift in shifted])
        return self.blend.weights @ (scores + self.direction * self.blend.rounding * np.abs(scores))

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        return np.zeros(X.shape[0])

    def remap(self, source: Ints, width: int) -> Self:
        return replace(self, blend=self.blend.remap(source, width))


class MemberLinks(NamedTuple):
    """The members' weights and links as arrays. Every allowance for rounding has its direction's sign."""

    # By member: its weight, its margin's slack, and its link's relative error.
    weight: Floats
    slack: Floats
    link_error: Floats
    sum_error: float
    # Member m has the steps first_step[m] to first_step[m + 1], with the fields of `Step`.
    first_step: Ints
    kind: Ints
    scale: Floats
    shift: Floats
    # Step s has the points first_point[s] to first_point[s + 1] of `xs` and `ys`.
    first_point: Ints
    xs: Floats
    ys: Floats
    cheapest: float
    # Scratch: each column's credit, which is 0 between calls; one member's knapsack; its link's samples.
    credit: Floats
    gain: Floats
    price: Floats
    samples: Floats


class BlendState(NamedTuple):
    # One typed list of members' states for each kind of form, so that any number of members compile alike.
    groups: tuple[Sequence[FormState], ...]
    links: MemberLinks


def build(
    form: DirectedRounding, rules: FlipRules, build_member: Callable[[Form, FlipRules], PreparedForm]
) -> PreparedForm:
    forms = [_with_full_credits(member.form) for member in form.blend.members]
    order = sorted(range(len(forms)), key=lambda k: type(forms[k]).__name__)
    members = [build_member(forms[k], rules) for k in order]
    links = [form.blend.members[k].link for k in order]
    steps = [step for link in links for step in link.steps]

    def new_state() -> BlendState:
        groups: dict[type, Sequence[FormState]] = {}
        for state in (member.new_state() for member in members):
            if type(state) in groups:
                _append(groups[type(state)], state)
            else:
                groups[type(state)] = _new_list(state)
        member_links = MemberLinks(
            weight=form.blend.weights[order],
            slack=form.direction * form.slacks[order],
            link_error=form.direction * np.array([link.error for link in links], np.float64),
            sum_error=form.direction * form.blend.rounding,
            first_step=np.cumsum([0, *(len(link.steps) for link in links)]),
            kind=np.array([_STEP_KINDS.index(step.kind) for step in steps], np.int64),
            scale=np.array([step.scale for step in steps], np.float64),
            shift=np.array([step.shift for step in steps], np.float64),
            first_point=np.cumsum([0, *(len(step.xs) for step in steps)]),
            xs=np.array([x for step in steps for x in step.xs], np.float64),
            ys=np.array([y for step in steps for y in step.ys], np.float64),
            cheapest=rules.cheapest(),
            credit=np.zeros(form.width),
            gain=np.zeros(form.width),
            price=np.zeros(form.width),
            samples=np.zeros(_INTERVALS + 1),
        )
        return BlendState(tuple(groups.values()), member_links)

    return PreparedForm(new_state, form.slack, max(member.max_steps for member in members), allocates=True)


def _with_full_credits(form: Form) -> Form:
    """A linear model lists only its best flips, which is unsound in a sum. As a network, it lists all."""
    if isinstance(form, Linear) and len(form.layer.bias) == 1:
        return Dense((form.layer,), form.precision, form.centre)
    return form


# These two are cached. A typed list's own methods would be compiled anew in every process.
@jit.kernel
def _new_list(state: FormState) -> Sequence[FormState]:
    states = jit.TypedList()
    states.append(state)
    return states


@jit.kernel
def _append(states: list[FormState], state: FormState) -> None:
    states.append(state)


def _for_each_member(*arguments: object) -> float:
    """Call one hook for every member in `groups`, of which the first is `member`, and add up the results."""
    raise NotImplementedError


@jit.overload(_for_each_member, **OPTIONS | {"allocates": True})
def _unroll_groups(group_types: Sized, *_: object) -> jit.Compiled:
    """Numba cannot loop over a tuple of unlike lists. So this takes the first, and recurses on the rest."""

    def no_group(*arguments: object) -> float:
        return 0.0

    def first_group_and_rest(
        groups: Sequence[Sequence[FormState]],
        hook: int,
        member: int,
        links: MemberLinks,
        node: FlipNode,
        depth: int,
        budget_left: float,
    ) -> float:
        total = 0.0
        for state in groups[0]:
            if hook == _BEGIN:
                begin(state, node)
            elif hook == _MARGIN:
                total += _weighted_score(links, member, margin(state, node, depth))
            else:
                base, count = lower_bound(state, node, depth, budget_left)
                total += _add_credits(links, member, node, base, count, budget_left)
            node.steps[0] += 200
            member += 1
        return total + _for_each_member(groups[1:], hook, member, links, node, depth, budget_left)

    return first_group_and_rest if len(group_types) else no_group


@compiled
def _weighted_score(links: MemberLinks, member: int, member_margin: float) -> float:
    """One member's term of the sum. It is the compiled twin of `Link.__call__`."""
    value = member_margin + links.slack[member]
    if np.isnan(value):
        return value
    for step in range(links.first_step[member], links.first_step[member + 1]):
        kind = links.kind[step]
        z = links.scale[step] * value + links.shift[step]
        if kind == _ABOVE:
            value = 1.0 if value > links.shift[step] else 0.0
            continue
        if kind == _TABLE:
            first, last = links.first_point[step], links.first_point[step + 1] - 1
            value = _interpolate(links.xs, links.ys, first, last, value)
        elif kind == _ODDS:
            value = 1 / (1 + 1 / value) if value > 0 else 0.0
        elif kind == _SOFTPLUS:
            value = max(z, 0.0) + np.log1p(np.exp(-abs(z)))
        elif kind == _SIGMOID:
            value = 1 / (1 + np.exp(-z))
        else:
            value = np.exp(z) if kind == _EXP else z
        value = min(max(value, -_MAX_SCORE), _MAX_SCORE)
        value += links.link_error[member] * max(1.0, abs(value))
    return links.weight[member] * (value + links.sum_error * abs(value))


@compiled
def _interpolate(xs: Floats, ys: Floats, low: int, high: int, x: float) -> float:
    """As `np.interp`, over the points `low` to `high` inclusive."""
    if x >= xs[high] or x < xs[low]:
        return ys[high] if x >= xs[high] else ys[low]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if xs[middle] <= x else (low, middle)
    return ys[low] + (ys[high] - ys[low]) * ((x - xs[low]) / (xs[high] - xs[low]))


@compiled
def _add_credits(
    links: MemberLinks, member: int, node: FlipNode, base: float, count: int, budget_left: float
) -> float:
    """Add the `count` credits that a member has just listed to the blend's. Returns its part of the base."""
    at_base = _weighted_score(links, member, base)
    affordable = 0
    largest = 0.0
    for k in range(count):
        column, credit = node.credited[k], node.credit[k]
        if budget_left < 0 or node.price[column] <= budget_left:
            node.credited[affordable], node.credit[affordable] = column, credit
            links.gain[affordable], links.price[affordable] = credit, node.price[column]
            largest = max(largest, credit)
            affordable += 1
    node.steps[0] += 24 * affordable
    if affordable == 0:
        return at_base
    estimate = budget_left < 0 or budget_left == np.inf
    if estimate or budget_left < 2 * links.cheapest:
        # With one flip at most, each credit can go through the link itself.
        bonus = 0.0
        if estimate:
            drop_ahead = at_base - _weighted_score(links, member, base - _LOOKAHEAD * largest)
            bonus = drop_ahead / (2 * _LOOKAHEAD) + 1e-9
        for k in range(affordable):
            credit = node.credit[k]
            drop = at_base - _weighted_score(links, member, base - credit)
            links.credit[node.credited[k]] += drop + bonus * credit / largest
        return at_base
    max_drop = fractional_knapsack(links.gain, links.price, affordable, budget_left) * ROUND_UP
    intercept, slope = _line_under_link(links, member, base, max_drop)
    for k in range(affordable):
        links.credit[node.credited[k]] += slope * node.credit[k]
    node.steps[0] += 16 * _INTERVALS
    return intercept


@compiled
def _line_under_link(links: MemberLinks, member: int, base: float, max_drop: float) -> tuple[float, float]:
    """A line, intercept - slope * drop, under the member's term at base - drop, for drops to `max_drop`."""
    samples = links.samples
    spacing = max_drop / _INTERVALS
    for j in range(_INTERVALS + 1):
        samples[j] = _weighted_score(links, member, base - j * spacing)
    if spacing == 0:
        return samples[0], 0.0
    if not 0 < spacing < 1e100:
        # The member's bound says nothing, so take the least score that its link can give.
        return _weighted_score(links, member, -1e300), 0.0
    # The attacker aims for the far end, so the line is to be tight there, or where the link turns level.
    end = _INTERVALS
    while end > 0 and samples[end - 1] == samples[_INTERVALS]:
        end -= 1
    if end <= _INTERVALS // 2:
        return samples[_INTERVALS], 0.0
    slope = np.inf
    for j in range(end):
        slope = min(slope, max(samples[j] - samples[end], 0.0) / ((end - j) * spacing))
    # Any slope is sound with this intercept: within an interval, the term is at least its lower sample.
    intercept = np.inf
    for j in range(_INTERVALS):
        intercept = min(intercept, samples[j + 1] + slope * j * spacing)
    return intercept - 1e-12 * abs(intercept), slope


@compiled
def _begin(state: BlendState, node: FlipNode) -> None:
    _for_each_member(state.groups, _BEGIN, 0, state.links, node, 0, 0.0)


@compiled
def _margin(state: BlendState, node: FlipNode, depth: int) -> float:
    return _for_each_member(state.groups, _MARGIN, 0, state.links, node, depth, 0.0)


@compiled
def _lower_bound(state: BlendState, node: FlipNode, depth: int, budget_left: float) -> tuple[float, int]:
    base = _for_each_member(state.groups, _LOWER_BOUND, 0, state.links, node, depth, budget_left)
    credit = state.links.credit
    count = 0
    for column in range(len(credit)):
        # Written so that NaN, from an overflow, is listed too.
        if not credit[column] <= 0:
            node.credited[count] = column
            node.credit[count] = credit[column] if credit[column] < MAX_CREDIT else MAX_CREDIT
            count += 1
        credit[column] = 0.0
    node.steps[0] += len(credit)
    return base, count


implement(BlendState, on_begin=_begin, on_margin=_margin, on_lower_bound=_lower_bound)
