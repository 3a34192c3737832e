"""The floor under a kernel machine.

The points' terms are large and mostly cancel, so a bound taken point by point says little. The effects
of single edits and of pairs are therefore added up over the points exactly, and only what three or
more edits do together is bounded point by point.

For the RBF kernel, edit f multiplies every term by shrink[f] <= 1, and point i's by a further
1 + effect[f, i], with no effect negative. One more point, whose term never changes, makes the terms add
up to 0. The margin then falls by the product of the shrinks times a polynomial in the edits, whose
higher terms help the attacker only at points with a negative weight.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats
from redan.models.forms import Kernel
from redan.search.flips.hooks import Moves, Plugin, Walk, implement, inner
from redan.search.flips.points import (
    Effects,
    Points,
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
EXP, TANH = -1, -2
# With more free columns than this, pairs are bounded point by point too.
MOST_PAIRED = 1024


class KernelState(NamedTuple):
    points: Points
    effects: Effects
    dual: Floats
    bias: float
    # A degree, EXP or TANH.
    curve: int
    cheapest: float
    # By rank: the shrink of adding and of removing; and the stake, by which two edits share a pair's gain.
    shrink: Floats
    stake: Floats
    # Scratch: each point's term, each rank's gain, and the gain of each pair of ranks (lower rank first).
    term: Floats
    gain: Floats
    pairs: Floats
    # Scratch: for one point, the largest effect from each on; for one edit, its best partners' gains.
    after: Floats


def build(form: Kernel, moves: Moves) -> Plugin:
    held, pull, zeros = points(form.likeness), form.likeness.pull, np.zeros(form.width)
    if form.curve == "exp":
        shared = held.linear + held.square
        pull = sparse.hstack([pull, sparse.csr_array(-shared[:, None])], format="csr")
        low, high = extremes(pull)
        table = effects(pull, moves, low, high)
        with np.errstate(over="ignore"):
            table = table._replace(
                **{name: np.expm1(getattr(table, name)) for name in ("add", "remove", "absent")}
            )
        shrink = np.exp([shared + low, -shared - high])[:, table.column]
    else:
        table = effects(pull, moves, zeros, zeros)
        shrink = np.ones((2, len(table.column)))
    free = len(table.column)
    stake = np.clip(table.absent, 1e-100, 1e100)
    curve = {"exp": EXP, "tanh": TANH, "power": form.degree}[form.curve]
    cheapest = float(moves.price[table.column].min(initial=np.inf))
    side = free if free <= MOST_PAIRED else 0

    def state() -> KernelState:
        fixed = np.array(form.dual), float(form.bias), curve, cheapest, np.ascontiguousarray(shrink), stake
        scratch = np.zeros(len(form.dual) + 1), np.zeros(free), np.zeros((side, side)), np.zeros(free + 2)
        return KernelState(*fresh(held, table), *fixed, *scratch)  # type: ignore[arg-type]

    return Plugin(state, form.slack, WORK)


@inner
def _curve(curve: int, t: float) -> float:
    return np.exp(t) if curve == EXP else np.tanh(t) if curve == TANH else t**curve


@inner
def _begin(state: KernelState, walk: Walk) -> None:
    start_row(state.points, walk)


@inner
def _margin(state: KernelState, walk: Walk, depth: int) -> float:
    update(state.points, walk, depth)
    total = 0.0
    for i in range(len(state.dual)):
        state.term[i] = state.dual[i] * _curve(state.curve, state.points.now[i])
        total += state.term[i]
    state.term[-1] = -total
    walk.work[0] += 8 * len(state.dual)
    return total + state.bias


@inner
def _floor(state: KernelState, walk: Walk, depth: int, room: float) -> tuple[float, int]:
    base, table, gain = _margin(state, walk, depth), state.effects, state.gain
    # How many other edits can go with one.
    others = 0
    if room >= 2 * state.cheapest:
        others = (
            len(gain) if room >= len(gain) * state.cheapest else int(room / state.cheapest * (1 + 1e-9)) - 1
        )
    paired = others > 0 and len(state.pairs) > 0
    gain[:] = 0.0
    if paired:
        state.pairs[:] = 0.0
    list_removable(table, walk)
    for i in range(len(state.dual) + (state.curve == EXP)):
        count = list_effects(table, walk, i)
        if state.curve == EXP:
            bend = state.term[i]
            _add_product(state, count, bend, others, paired)
        else:
            bend = _add_series(state, count, i, others, paired)
        walk.work[0] += count * (2 + 4 * (others > 0) + 12 * (state.curve != EXP) + paired * count // 2)
        for a in range(count if paired else 0):
            row, first = state.pairs[table.listed[a]], bend * table.effect[a]
            for b in range(a + 1, count):
                row[table.listed[b]] -= first * table.effect[b]

    count = 0
    for rank in range(len(gain)):
        column = table.column[rank]
        if walk.open[column]:
            credit = gain[rank] + (_partners(state, walk, rank, others) if paired else 0.0)
            credit *= state.shrink[int(walk.x[column]), rank]
            # A credit that has overflowed bounds nothing.
            if not credit <= 0:
                walk.column[count], walk.credit[count] = column, credit if credit < 1e200 else 1e200
                count += 1
    return base, count


@inner
def _add_product(state: KernelState, count: int, term: float, others: int, paired: bool) -> None:
    """Credit the listed edits with one point's term times the product of 1 + effect, but for its pairs."""
    listed, effect, after, gain = state.effects.listed, state.effects.effect, state.after, state.gain
    for a in range(count):
        gain[listed[a]] -= term * effect[a]
    if term > 0 or others <= paired or count <= 1 + paired:
        return
    after[count], least = 0.0, np.inf
    for a in range(count - 1, -1, -1):
        after[a], least = max(after[a + 1], effect[a]), min(least, effect[a])
    # Edits of much the same effect share what they do together. Otherwise it all goes to the strongest.
    even = after[0] < 1.25 * least
    known, joined, rest = -1.0, -1, 0.0
    for a in range(count):
        largest = after[0] if even else after[a + 1]
        partners = min(others, count - 1 if even else count - 1 - a)
        if largest != known or partners != joined:
            known, joined = largest, partners
            rest = np.expm1(partners * np.log1p(largest)) - paired * partners * largest
            rest = max(rest, 0.0) / (2 + paired if even else 1)
        gain[listed[a]] -= term * effect[a] * rest


@inner
def _add_series(state: KernelState, count: int, point: int, others: int, paired: bool) -> float:
    """As `_add_product`, by Taylor's theorem. Returns the second derivative of the point's term."""
    listed, effect, curve = state.effects.listed, state.effects.effect, state.curve
    dual, t, largest, total = state.dual[point], state.points.now[point], 0.0, 0.0
    for a in range(count):
        state.gain[listed[a]] += state.term[point] - dual * _curve(curve, t + effect[a])
        largest, total = max(largest, abs(effect[a])), total + abs(effect[a])
    if others == 0 or 0 <= curve < 2:
        return 0.0
    if curve == TANH:
        bend, twist = -2 * np.tanh(t) * (1 - np.tanh(t) ** 2), 2.0
    else:
        far = abs(t) + min(total, (others + 1) * largest)
        bend = curve * (curve - 1) * t ** (curve - 2)
        twist = curve * (curve - 1) * (curve - 2) * far ** max(curve - 3, 0)
    for a in range(count):
        own = abs(effect[a])
        rest = max(0.0, min(total - own, others * largest))
        doubt = twist / 6 * (2 * own + rest) + (0.0 if paired else abs(bend) / 2)
        state.gain[listed[a]] += abs(dual) * own * rest * doubt
    return dual * bend


@inner
def _partners(state: KernelState, walk: Walk, rank: int, others: int) -> float:
    """An edit's share of the gains of its best `others` pairs."""
    best, stake, kept, total = state.after, state.stake, 0, 0.0
    for other in range(len(stake)):
        pair = state.pairs[min(rank, other), max(rank, other)]
        if pair != pair:
            return np.inf
        share = pair * stake[rank] / (stake[rank] + stake[other])
        if share > 0 and (kept < others or share > best[kept - 1]):
            kept = min(kept + 1, others)
            at = kept - 1
            while at > 0 and best[at - 1] < share:
                best[at] = best[at - 1]
                at -= 1
            best[at] = share
    for at in range(kept):
        total += best[at]
    walk.work[0] += 4 * len(stake)
    return total


implement(KernelState, _begin, _margin, _floor)
