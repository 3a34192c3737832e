"""The floor under a linear model, which is the model itself, and under the maximum of several."""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.models.forms import Linear
from redan.search.flips.engine import solver
from redan.search.flips.first_layer import (
    FirstLayer,
    first_layer,
    fresh,
    gather,
    list_credits,
    reach,
    start_row,
    update,
)
from redan.search.flips.hooks import Moves, Plugin, Walk, implement, inner

WORK = 1e8
solve = solver("linear", "first_layer")


class LinearState(NamedTuple):
    first: FirstLayer
    # With one piece: the helpful additions in groups of one price, best first.
    additions: Ints
    group_end: Ints
    slopes: Floats


def build(form: Linear, moves: Moves) -> Plugin:
    """`moves.tied` must mark every column if the floor is to be one term of a larger sum."""
    first = first_layer(form.layer, moves, len(form.layer.bias))
    weights = first.weights[:, 0]
    helpful = np.flatnonzero(moves.add & (weights < 0))
    group = np.where(moves.tied[helpful], -1.0, moves.price[helpful])
    order = np.lexsort((weights[helpful], group))
    group_end = np.cumsum(np.unique(group, return_counts=True)[1])
    return Plugin(
        solve,
        lambda: LinearState(fresh(first), helpful[order], group_end, first.bias.copy()),
        form.slack,
        WORK,
    )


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
    for piece in range(len(slopes)):
        slopes[piece] = first.tail[0, piece]
    room = min(room, 1e30)
    reach(first, walk, gather(first, walk, room), first.weights, True, -1.0, room, slopes)
    best = 0
    for piece in range(len(slopes)):
        if first.sums[piece] - slopes[piece] > first.sums[best] - slopes[best]:
            best = piece
    for piece in range(len(slopes)):
        slopes[piece] = piece == best
    return first.sums[best], list_credits(first, walk, slopes, False)


@inner
def _shortlist(state: LinearState, walk: Walk, room: float) -> int:
    """List the removals that help and, of the additions at each price, only as many as `room` buys.

    That falls short of a floor, but serves as one: an evasion that makes a weaker addition can make
    a listed one in its place. Columns in constraints cannot be swapped so, and are all listed.
    """
    weights, count, start = state.first.weights, 0, 0
    for column in walk.active[: walk.count[0]]:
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
    walk.work[0] += 4 * (count + walk.count[0])
    return count


implement(LinearState, _begin, _margin, _floor)
