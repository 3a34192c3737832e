"""The floor under a linear model, which is the model itself, and under the maximum of several."""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.models.forms import Linear
from redan.search.flips.first_layer import (
    FirstLayer,
    first_layer,
    fresh,
    gather,
    list_credits,
    start_row,
    update,
)
from redan.search.flips.greedy import TINY
from redan.search.flips.hooks import Moves, Plugin, Walk, implement, inner

WORK = 1e8
MOST_RANKS = 16


class LinearState(NamedTuple):
    first: FirstLayer
    # With one piece: the helpful additions in groups of one price, best first.
    additions: Ints
    group_end: Ints
    # With several: the most that adding a column beyond the head lowers each, over price; a typical price.
    tail: Floats
    usual_price: float
    # Scratch.
    slopes: Floats
    ranks: Floats


def build(form: Linear, moves: Moves) -> Plugin:
    first = first_layer(form.layer, moves)
    weights = first.weights[:, 0]
    helpful = np.flatnonzero(moves.add & (weights < 0))
    group = np.where(moves.tied[helpful], -1.0, moves.price[helpful])
    order = np.lexsort((weights[helpful], group))
    group_end = np.cumsum(np.unique(group, return_counts=True)[1])
    rest = first.heavy[first.head :]
    tail = -(first.weights[rest] / np.maximum(moves.price[rest, None], TINY)).min(axis=0, initial=0)
    paid = moves.price[(moves.add | moves.remove) & (moves.price > 0)]
    usual = float(np.percentile(paid, 25)) if len(paid) else 1.0

    def state() -> LinearState:
        scratch = np.zeros(len(tail)), np.zeros((MOST_RANKS + 1, len(tail)))
        return LinearState(fresh(first), helpful[order], group_end, tail, usual, *scratch)

    return Plugin(state, form.slack, WORK)


@inner
def _begin(state: LinearState, walk: Walk) -> None:
    start_row(state.first, walk)


@inner
def _margin(state: LinearState, walk: Walk, depth: int) -> float:
    update(state.first, walk, depth)
    highest = state.first.sums[0]
    for value in state.first.sums:
        highest = value if value > highest else highest
    return highest


@inner
def _floor(state: LinearState, walk: Walk, depth: int, room: float) -> tuple[float, int]:
    first, slopes = state.first, state.slopes
    highest = _margin(state, walk, depth)
    if len(slopes) == 1:
        return highest, _shortlist(state, walk, room)
    if room < 0:
        for piece in range(len(slopes)):
            slopes[piece] = np.exp(first.sums[piece] - highest)
        return highest, list_credits(first, walk, slopes, True)
    # Every piece is a floor under the maximum. Take the one that stays highest.
    _bound_falls(state, walk, min(room, 1e30), slopes)
    best = 0
    for piece in range(len(slopes)):
        if first.sums[piece] - slopes[piece] > first.sums[best] - slopes[best]:
            best = piece
    for piece in range(len(slopes)):
        slopes[piece] = piece == best
    return first.sums[best], list_credits(first, walk, slopes, False)


@inner
def _bound_falls(state: LinearState, walk: Walk, room: float, most: Floats) -> None:
    """Bound how far edits within `room` can lower each piece.

    For any rate r no less than the tail's, the fall is at most r * room plus each edit's excess over
    r * price. The best r is that of the last edit that fits, so r is taken at about that rank.
    """
    first, top, carried = state.first, state.ranks, state.ranks[MOST_RANKS]
    listed = first.listed[: gather(first, walk, room)]
    ranks = max(int(min(room / state.usual_price, MOST_RANKS) + 1e-6), 1)
    for rank in range(ranks):
        for piece in range(len(most)):
            top[rank, piece] = state.tail[piece]
    for column in listed:
        if walk.price[column] > 0:
            weights, factor = first.weights[column], (2.0 * walk.x[column] - 1.0) / walk.price[column]
            for piece in range(len(most)):
                carried[piece] = factor * weights[piece]
            for rank in range(ranks):
                held = top[rank]
                for piece in range(len(most)):
                    a, b = held[piece], carried[piece]
                    held[piece], carried[piece] = (a if a > b else b), (b if a > b else a)
    rate = top[ranks - 1]
    for piece in range(len(most)):
        most[piece] = rate[piece] * room
    for column in listed:
        weights, price, sign = first.weights[column], walk.price[column], 2.0 * walk.x[column] - 1.0
        for piece in range(len(most)):
            excess = sign * weights[piece] - rate[piece] * price
            most[piece] += excess if excess > 0 else 0.0
    walk.work[0] += len(listed) * (ranks + 2) * (4 + len(most) // 8)


@inner
def _shortlist(state: LinearState, walk: Walk, room: float) -> int:
    """List the removals that help and, of the additions at each price, only as many as `room` buys.

    That falls short of a floor, but serves as one: an evasion that makes a weaker addition can make
    a listed one in its place. Columns in constraints cannot be swapped so, and are all listed.
    """
    weights, count, start = state.first.weights, 0, 0
    for column in walk.active[: walk.active_count[0]]:
        if walk.open[column] and walk.x[column] == 1 and weights[column, 0] > 0:
            walk.column[count], walk.credit[count] = column, weights[column, 0]
            count += 1
    for end in state.group_end:
        left = room
        for column in state.additions[start:end]:
            if walk.open[column] and walk.x[column] == 0:
                walk.column[count], walk.credit[count] = column, -weights[column, 0]
                count += 1
                left -= walk.price[column]
                if left < 0 and not walk.tied[column]:
                    break
        start = end
    walk.work[0] += 4 * (count + walk.active_count[0])
    return count


implement(LinearState, _begin, _margin, _floor)
