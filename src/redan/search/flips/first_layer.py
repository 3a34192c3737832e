"""A layer that reads the row: an edit adds one row of its weights to its sums."""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Bools, Floats, Ints
from redan.models.forms import Layer
from redan.search.flips.greedy import TINY
from redan.search.flips.hooks import Moves, Walk, inner

# In wider tables only this many of the heaviest columns, and the row's own, are bounded one by one.
HEAD = 512


class FirstLayer(NamedTuple):
    weights: Floats
    bias: Floats
    # The columns that can be added, by falling length of their weights over price; and that ratio.
    heavy: Ints
    weight: Floats
    in_head: Bools
    head: int
    # The sums for the unedited row, and as it stands.
    unedited: Floats
    sums: Floats
    # The open columns of the head and of the row, from `gather`.
    listed: Ints


def first_layer(layer: Layer, moves: Moves) -> FirstLayer:
    """The constant part. `fresh` adds the scratch arrays."""
    weights, price = np.array(layer.weights, np.float64, order="C"), np.maximum(moves.price, TINY)
    weight = np.sqrt(np.einsum("ij,ij->i", weights, weights)) / price
    heavy = np.flatnonzero(moves.add)
    heavy = heavy[np.argsort(-weight[heavy], kind="stable")]
    head = min(len(heavy), max(HEAD, int(np.count_nonzero(moves.price[heavy] == 0))))
    units = np.zeros(len(layer.bias))
    return FirstLayer(
        weights,
        np.array(layer.bias, np.float64),
        heavy,
        weight[heavy],
        np.isin(np.arange(len(weights)), heavy[:head]),
        head,
        units,
        units,
        np.zeros(len(weights), np.int64),
    )


def fresh(first: FirstLayer) -> FirstLayer:
    return first._replace(**{key: getattr(first, key).copy() for key in ("unedited", "sums", "listed")})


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
    for column in walk.active[: walk.active_count[0]]:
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
    for column in walk.active[: walk.active_count[0]]:
        if walk.open[column] and walk.price[column] <= room and not first.in_head[column]:
            first.listed[count] = column
            count += 1
    return count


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
