"""The floor under a weighted sum of scores.

Each member's floor says how far a set of edits can lower its margin. Over the range that the remaining
cost can reach, a line under the member's link turns that into credits of score, and those add up.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints, Matrix
from redan.models.forms import Blend, Dense, Linear
from redan.search.flips.hooks import OPTIONS, Moves, Plugin, Walk, begin, floor, implement, inner, margin
from redan.search.flips.points import afford

KINDS = ("affine", "sigmoid", "exp", "softplus", "odds", "above", "table")
AFFINE, SIGMOID, EXP, SOFTPLUS, ODDS, ABOVE, TABLE = range(len(KINDS))
BEGIN, MARGIN, FLOOR = range(3)
# A link is sampled in this many cells. The line under it loses one cell's worth.
CELLS = 64
# Lists of members need the reference counts that other kernels do without.
COUNTED = OPTIONS | {"allocates": True}


@dataclass(frozen=True)
class Leaning:
    """A blend with every rounding error settled one way, so that it is exact as it stands."""

    blend: Blend
    # -1 for the least that the library may answer, 1 for the most.
    lean: int
    # The slack of each member's margin.
    slacks: Floats

    @property
    def width(self) -> int:
        return self.blend.width

    @cached_property
    def used(self) -> Ints:
        every = np.arange(self.width)
        return np.unique(
            np.concatenate([getattr(member.form, "used", every) for member in self.blend.members])
        )

    def margin(self, X: Matrix) -> Floats:
        members = zip(self.blend.members, self.lean * self.slacks, strict=True)
        scores = np.array(
            [member.link(member.form.margin(X) + shift, self.lean) for member, shift in members]
        )
        return self.blend.weights @ (scores + self.lean * self.blend.rounding * np.abs(scores))

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        return np.zeros(X.shape[0])

    def remap(self, source: Ints, width: int) -> Self:
        return replace(self, blend=self.blend.remap(source, width))


class Sum(NamedTuple):
    # By member: its weight, and with their signs its slack and its link's error.
    weight: Floats
    shift: Floats
    error: Floats
    rounding: float
    # Member m has the steps first[m] to first[m + 1]; step s has the points table[s] to table[s + 1].
    first: Ints
    kind: Ints
    scale: Floats
    offset: Floats
    table: Ints
    xs: Floats
    ys: Floats
    cheapest: float
    # Scratch: each column's credit, one member's credits and prices, and its link's samples.
    credit: Floats
    gain: Floats
    price: Floats
    samples: Floats


class BlendState(NamedTuple):
    # One list of members' states for each kind of form, so that any number of members compile alike.
    groups: tuple[Any, ...]
    sum: Sum


def build(form: Leaning, moves: Moves, builders: Mapping[type, Callable[[Any, Moves], Plugin]]) -> Plugin:
    forms = [_plain(member.form) for member in form.blend.members]
    order = sorted(range(len(forms)), key=lambda k: type(forms[k]).__name__)
    plugins = [builders[type(forms[k])](forms[k], moves) for k in order]
    links = [form.blend.members[k].link for k in order]
    steps = [step for link in links for step in link.steps]
    fixed = (
        form.blend.weights[order],
        form.lean * form.slacks[order],
        form.lean * np.array([link.error for link in links], np.float64),
        form.lean * form.blend.rounding,
        np.cumsum([0, *(len(link.steps) for link in links)]),
        np.array([KINDS.index(step.kind) for step in steps], np.int64),
        *(np.array([getattr(step, name) for step in steps], np.float64) for name in ("scale", "shift")),
        np.cumsum([0, *(len(step.xs) for step in steps)]),
        *(np.array([x for step in steps for x in getattr(step, name)], np.float64) for name in ("xs", "ys")),
        float(moves.price[moves.add | moves.remove].min(initial=np.inf)),
    )

    def state() -> BlendState:
        groups: dict[type, Any] = {}
        for member in (each.state() for each in plugins):
            if type(member) in groups:
                _append(groups[type(member)], member)
            else:
                groups[type(member)] = _listed(member)
        scratch = *np.zeros((3, form.width)), np.zeros(CELLS + 1)
        return BlendState(tuple(groups.values()), Sum(*fixed, *scratch))  # type: ignore[arg-type]

    return Plugin(state, form.slack, max(each.work for each in plugins), allocates=True)


def _plain(form: Any) -> Any:
    """A lone line's search lists only its best edits, which is no floor in a sum. A network's lists all."""
    if isinstance(form, Linear) and len(form.layer.bias) == 1:
        return Dense((form.layer,), form.precision, form.centre)
    return form


# A list's own methods would be compiled anew in every process.
@jit.kernel
def _listed(member: Any) -> Any:
    members = jit.TypedList()
    members.append(member)
    return members


@jit.kernel
def _append(members: Any, member: Any) -> None:
    members.append(member)


def _visit(groups: Any, task: int, at: int, parts: Sum, walk: Walk, depth: int, room: float) -> float:
    """Do a task for every member, of which the first is member `at`, and add up the results."""
    raise NotImplementedError


@jit.overload(_visit, **COUNTED)
def _visit_groups(groups: Any, *_: Any) -> Any:
    def none(groups: Any, task: int, at: int, parts: Sum, walk: Walk, depth: int, room: float) -> float:
        return 0.0

    def some(groups: Any, task: int, at: int, parts: Sum, walk: Walk, depth: int, room: float) -> float:
        total = 0.0
        for member in groups[0]:
            if task == BEGIN:
                begin(member, walk)
            elif task == MARGIN:
                total += _score(parts, at, margin(member, walk, depth))
            else:
                base, count = floor(member, walk, depth, room)
                total += _add_credits(parts, at, walk, base, count, room)
            walk.work[0] += 200
            at += 1
        return total + _visit(groups[1:], task, at, parts, walk, depth, room)

    return some if len(groups) else none


@inner
def _score(parts: Sum, member: int, value: float) -> float:
    """One member's term of the sum, given its margin. It follows `Link`."""
    value += parts.shift[member]
    if value != value:
        return value
    for step in range(parts.first[member], parts.first[member + 1]):
        kind, z = parts.kind[step], parts.scale[step] * value + parts.offset[step]
        if kind == ABOVE:
            value = 1.0 if value > parts.offset[step] else 0.0
            continue
        if kind == TABLE:
            value = _look_up(parts.xs, parts.ys, parts.table[step], parts.table[step + 1] - 1, value)
        elif kind == ODDS:
            value = 1 / (1 + 1 / value) if value > 0 else 0.0
        elif kind == SOFTPLUS:
            value = max(z, 0.0) + np.log1p(np.exp(-abs(z)))
        else:
            value = z if kind == AFFINE else np.exp(z) if kind == EXP else 1 / (1 + np.exp(-z))
        value = min(max(value, -1e150), 1e150)
        value += parts.error[member] * max(1.0, abs(value))
    return parts.weight[member] * (value + parts.rounding * abs(value))


@inner
def _look_up(xs: Floats, ys: Floats, low: int, high: int, x: float) -> float:
    if x >= xs[high] or x < xs[low]:
        return ys[high] if x >= xs[high] else ys[low]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if xs[middle] <= x else (low, middle)
    return ys[low] + (ys[high] - ys[low]) * ((x - xs[low]) / (xs[high] - xs[low]))


@inner
def _add_credits(parts: Sum, member: int, walk: Walk, base: float, count: int, room: float) -> float:
    """Add the credits that a member has just listed to the blend's. Returns its share of the base."""
    top, listed, largest = _score(parts, member, base), 0, 0.0
    for k in range(count):
        if room < 0 or walk.price[walk.column[k]] <= room:
            walk.column[listed], walk.credit[listed] = walk.column[k], walk.credit[k]
            parts.gain[listed], parts.price[listed] = walk.credit[k], walk.price[walk.column[k]]
            largest = max(largest, walk.credit[k])
            listed += 1
    walk.work[0] += 24 * listed
    if listed == 0:
        return top
    guess = room < 0 or room == np.inf
    if guess or room < 2 * parts.cheapest:
        # A guess also looks several edits ahead, past the level stretches of a link.
        ahead = (top - _score(parts, member, base - 8 * largest)) / 16 + 1e-9 if guess else 0.0
        for k in range(listed):
            credit = walk.credit[k]
            parts.credit[walk.column[k]] += (
                top - _score(parts, member, base - credit) + ahead * credit / largest
            )
        return top
    reach = afford(parts.gain, parts.price, listed, room) * (1 + 1e-9)
    start, slope = _line(parts, member, base, reach)
    for k in range(listed):
        parts.credit[walk.column[k]] += slope * walk.credit[k]
    walk.work[0] += 16 * CELLS
    return start


@inner
def _line(parts: Sum, member: int, base: float, reach: float) -> tuple[float, float]:
    """A line start - slope * c under the member's term at base - c, for c from 0 to `reach`."""
    samples, cell = parts.samples, reach / CELLS
    for j in range(CELLS + 1):
        samples[j] = _score(parts, member, base - j * cell)
    if not 0 < cell < 1e100:
        return _score(parts, member, -1e300) if cell != 0 else samples[0], 0.0
    # The attacker aims for the far end, so the line is to be tight there, or where the link turns level.
    end = CELLS
    while end > 0 and samples[end - 1] == samples[CELLS]:
        end -= 1
    if end <= CELLS // 2:
        return samples[CELLS], 0.0
    slope = np.inf
    for j in range(end):
        slope = min(slope, max(samples[j] - samples[end], 0.0) / ((end - j) * cell))
    # Within a cell, all that is known of a link is that it does not fall.
    start = np.inf
    for j in range(CELLS):
        start = min(start, samples[j + 1] + slope * j * cell)
    return start - 1e-12 * abs(start), slope


@inner
def _begin(state: BlendState, walk: Walk) -> None:
    _visit(state.groups, BEGIN, 0, state.sum, walk, 0, 0.0)


@inner
def _margin(state: BlendState, walk: Walk, depth: int) -> float:
    return _visit(state.groups, MARGIN, 0, state.sum, walk, depth, 0.0)


@inner
def _floor(state: BlendState, walk: Walk, depth: int, room: float) -> tuple[float, int]:
    base, credit, count = _visit(state.groups, FLOOR, 0, state.sum, walk, depth, room), state.sum.credit, 0
    for column in range(len(credit)):
        if not credit[column] <= 0:
            walk.column[count], walk.credit[count] = (
                column,
                credit[column] if credit[column] < 1e200 else 1e200,
            )
            count += 1
        credit[column] = 0.0
    walk.work[0] += len(credit)
    return base, count


implement(BlendState, _begin, _margin, _floor)
