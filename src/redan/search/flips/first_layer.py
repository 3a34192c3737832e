"""A layer that reads the row: an edit adds one row of its weights to its sums."""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Bools, Floats, Ints
from redan.models.forms import Layer
from redan.search.flips.greedy import TINY
from redan.search.flips.hooks import Moves, Walk, inner

# In wider tables only this many of the heaviest columns, and the row's own, are bounded one by one.
HEAD = 512
MOST_RANKS = 16


class FirstLayer(NamedTuple):
    weights: Floats
    bias: Floats
    # The columns that can be added, by falling length of their weights over price; and that ratio.
    heavy: Ints
    weight: Floats
    in_head: Bools
    head: int
    # For each unit, the most that adding a column beyond the head can lower it and raise it, over price.
    tail: Floats
    usual_price: float
    # The sums for the unedited row, and as it stands.
    unedited: Floats
    sums: Floats
    # The open columns of the head and of the row, from `gather`.
    listed: Ints
    ranks: Floats


def first_layer(layer: Layer, moves: Moves, most_units: int) -> FirstLayer:
    """The constant part. `fresh` adds the scratch arrays."""
    weights, price = np.array(layer.weights, np.float64, order="C"), np.maximum(moves.price, TINY)
    weight = np.sqrt(np.einsum("ij,ij->i", weights, weights)) / price
    heavy = np.flatnonzero(moves.add)
    heavy = heavy[np.argsort(-weight[heavy], kind="stable")]
    head = min(len(heavy), max(HEAD, np.count_nonzero(moves.price[heavy] == 0)))
    rest = weights[heavy[head:]] / price[heavy[head:], None]
    tail = np.array([-rest.min(axis=0, initial=0), rest.max(axis=0, initial=0)])
    paid = moves.price[(moves.add | moves.remove) & (moves.price > 0)]
    units = np.zeros(len(layer.bias))
    return FirstLayer(
        weights,
        np.array(layer.bias, np.float64),
        heavy,
        weight[heavy],
        np.isin(np.arange(len(weights)), heavy[:head]),
        int(head),
        tail,
        float(np.percentile(paid, 25)) if len(paid) else 1.0,
        units,
        units,
        np.zeros(len(weights), np.int64),
        np.zeros((MOST_RANKS + 1, most_units)),
    )


def fresh(first: FirstLayer) -> FirstLayer:
    return first._replace(
        **{key: getattr(first, key).copy() for key in ("unedited", "sums", "listed", "ranks")}
    )


@inner
def add_scaled(total: Floats, factor: float, part: Floats) -> None:
    for k in range(len(total)):
        total[k] += factor * part[k]


@inner
def dot(a: Floats, b: Floats) -> float:
    total = 0.0
    for k in range(len(a)):
        total += a[k] * b[k]
    return total


@inner
def start_row(first: FirstLayer, walk: Walk) -> None:
    for unit in range(len(first.bias)):
        first.unedited[unit] = first.bias[unit]
    for column in walk.active[: walk.count[0]]:
        add_scaled(first.unedited, walk.x[column], first.weights[column])


@inner
def update(first: FirstLayer, walk: Walk, depth: int) -> None:
    """Bring `sums` up to the path. They start afresh each time, so that no rounding builds up."""
    for unit in range(len(first.bias)):
        first.sums[unit] = first.unedited[unit]
    for column in walk.path[:depth]:
        add_scaled(first.sums, 2.0 * walk.x[column] - 1.0, first.weights[column])
    walk.work[0] += (depth + 1) * (8 + len(first.bias) // 4)


@inner
def gather(first: FirstLayer, walk: Walk, room: float) -> int:
    """List the affordable open columns of the head and of the row. Any other edit is in the tail."""
    count = 0
    for column in first.heavy[: first.head]:
        if walk.open[column] and walk.price[column] <= room:
            first.listed[count] = column
            count += 1
    for column in walk.active[: walk.count[0]]:
        if walk.open[column] and walk.price[column] <= room and not first.in_head[column]:
            first.listed[count] = column
            count += 1
    return count


@inner
def reach(
    first: FirstLayer,
    walk: Walk,
    count: int,
    effects: Floats,
    by_column: bool,
    sign: float,
    room: float,
    most: Floats,
) -> None:
    """Bound from above how far edits within `room` can move each unit in the direction `sign`.

    Adding the k-th listed column moves the units by a row of `effects`: row k, or the column's own if
    `by_column`. On entry `most` holds the tail's rate. For any rate r at least that, the movement
    is at most r * room plus each edit's excess over r * price; the best r is that of the last edit
    that fits, so r is taken at about that rank.
    """
    units, ranks = len(most), min(max(int(min(room / first.usual_price, MOST_RANKS) + 1e-6), 1), MOST_RANKS)
    top, carried = first.ranks, first.ranks[MOST_RANKS]
    for rank in range(ranks):
        for unit in range(units):
            top[rank, unit] = most[unit]
    for k in range(count):
        column = first.listed[k]
        if walk.price[column] > 0:
            effect = effects[column if by_column else k]
            factor = sign * (1.0 - 2.0 * walk.x[column]) / walk.price[column]
            for unit in range(units):
                carried[unit] = factor * effect[unit]
            for rank in range(ranks):
                held = top[rank]
                for unit in range(units):
                    a, b = held[unit], carried[unit]
                    held[unit], carried[unit] = (a if a > b else b), (b if a > b else a)
    rate = top[ranks - 1]
    for unit in range(units):
        most[unit] = rate[unit] * room
    for k in range(count):
        column = first.listed[k]
        effect, price = effects[column if by_column else k], walk.price[column]
        factor = sign * (1.0 - 2.0 * walk.x[column])
        for unit in range(units):
            excess = factor * effect[unit] - rate[unit] * price
            most[unit] += excess if excess > 0 else 0.0
    walk.work[0] += count * (ranks + 2) * (4 + units // 8)


@inner
def list_credits(first: FirstLayer, walk: Walk, slopes: Floats, guess: bool) -> int:
    """List each open column's credit under the linear function `slopes` of the sums.

    Beyond the head, a column too light to come near the best credit gets a bound on its own.
    """
    count, listed, best = 0, gather(first, walk, np.inf), 0.0
    for column in first.listed[:listed]:
        credit = (2.0 * walk.x[column] - 1.0) * dot(slopes, first.weights[column])
        if credit > 0:
            walk.column[count], walk.credit[count] = column, credit
            best = max(best, credit / max(walk.price[column], TINY))
            count += 1
    length = np.sqrt(dot(slopes, slopes))
    for k in range(first.head, len(first.heavy)):
        column, rate = first.heavy[k], first.weight[k] * length
        if guess and rate < best:
            break
        if walk.open[column] and walk.x[column] == 0:
            credit = rate * walk.price[column]
            if rate > best / 2:
                credit = -dot(slopes, first.weights[column])
                listed += 1
            if credit > 0:
                walk.column[count], walk.credit[count] = column, credit
                count += 1
    walk.work[0] += listed * (6 + len(slopes) // 8) + 3 * count
    return count
