"""A row's likeness to stored points as it is edited, for kernel machines and nearest neighbours."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.models.forms import Likeness
from redan.search.flips.hooks import Moves, Walk, inner

_MOST_PICKS = 24


class Points(NamedTuple):
    # The form's `pull` by column, and its other terms.
    start: Ints
    point: Ints
    pull: Floats
    bias: Floats
    linear: Floats
    square: Floats
    # Each point's likeness to the unedited row, and to the row as it stands.
    root: Floats
    now: Floats


class Effects(NamedTuple):
    """What each edit does to each point. Columns are known by rank: the one that can do most is first."""

    column: Ints
    rank: Ints
    # Point i has the entries start[i] to start[i + 1], in order of rank: the effect of adding that column,
    # and of removing it. Without an entry, adding has no effect, and removing has the effect `absent`.
    start: Ints
    entry: Ints
    add: Floats
    remove: Floats
    absent: Floats
    # Scratch: the ranks that may be removed, in order, and one point's ranks and effects.
    removable: Ints
    listed: Ints
    effect: Floats


def points(likeness: Likeness) -> Points:
    pull, count = likeness.pull, len(likeness.bias)
    terms = (pull.data, likeness.bias, likeness.linear, likeness.square)
    indices = pull.indptr.astype(np.int64), pull.indices.astype(np.int64)
    return Points(*indices, *(np.array(term, np.float64) for term in terms), *np.zeros((2, count)))


def effects(pull: Matrix, moves: Moves, low: Floats, high: Floats) -> Effects:
    """Adding a column has the effect pull - low on a point, and removing it has high - pull."""
    free = np.flatnonzero(moves.add | moves.remove)
    column = free[np.argsort(low[free] - high[free], kind="stable")]
    rank = np.full(len(low), -1)
    rank[column] = np.arange(len(column))
    lowest = sparse.csr_array(low[column, None]) @ sparse.csr_array(np.ones((1, pull.shape[1])))
    table = sparse.csr_array((pull[column] - lowest).T).sorted_indices()
    span = (high - low)[column]
    indices = table.indptr.astype(np.int64), table.indices.astype(np.int64)
    scratch = *np.zeros((2, len(column) + 1), np.int64), np.zeros(len(column) + 1)
    changes = table.data, span[table.indices] - table.data, span
    return Effects(column, rank, *indices, *changes, *scratch)  # type: ignore[arg-type]


def extremes(pull: Matrix) -> tuple[Floats, Floats]:
    """The `low` and `high` with which no effect is negative, and most are zero."""
    return np.minimum(pull.min(axis=1).toarray().ravel(), 0), np.maximum(
        pull.max(axis=1).toarray().ravel(), 0
    )


def fresh(held: Points, table: Effects) -> tuple[Points, Effects]:
    """Copies with scratch arrays of their own."""
    scratch = {name: getattr(table, name).copy() for name in ("removable", "listed", "effect")}
    return held._replace(root=held.root.copy(), now=held.now.copy()), table._replace(**scratch)


@inner
def start_row(held: Points, walk: Walk) -> None:
    root, shared = held.root, 0.0
    for i in range(len(root)):
        root[i] = held.bias[i]
    for column in walk.active[: walk.active_count[0]]:
        cell = walk.x[column]
        shared += cell * held.linear[column] + cell * cell * held.square[column]
        for k in range(held.start[column], held.start[column + 1]):
            root[held.point[k]] += cell * held.pull[k]
    for i in range(len(root)):
        root[i] += shared


@inner
def update(held: Points, walk: Walk, depth: int) -> None:
    """Work `now` out from the unedited row, so that rounding errors do not build up over the search."""
    now, root, shared = held.now, held.root, 0.0
    for column in walk.path[:depth]:
        shared += (2 * walk.x[column] - 1) * (held.linear[column] + held.square[column])
    for i in range(len(now)):
        now[i] = root[i] + shared
    for column in walk.path[:depth]:
        sign = 2 * walk.x[column] - 1
        for k in range(held.start[column], held.start[column + 1]):
            now[held.point[k]] += sign * held.pull[k]
        walk.work[0] += held.start[column + 1] - held.start[column]
    walk.work[0] += len(now)


@inner
def list_removable(table: Effects, walk: Walk) -> int:
    """Fill `removable`, ending it with a rank that no column has. Returns its length without that."""
    count = 0
    for column in walk.active[: walk.active_count[0]]:
        if walk.open[column] and walk.x[column] == 1:
            at = count
            while at > 0 and table.removable[at - 1] > table.rank[column]:
                table.removable[at] = table.removable[at - 1]
                at -= 1
            table.removable[at] = table.rank[column]
            count += 1
    table.removable[count] = len(table.column)
    return count


@inner
def list_effects(table: Effects, walk: Walk, point: int) -> int:
    """List, in order of rank, the open edits that have an effect on one point."""
    listed, effect, removable, is_open = table.listed, table.effect, table.removable, walk.open
    count = at = 0
    end = table.start[point + 1]
    for k in range(table.start[point], end + 1):
        rank = table.entry[k] if k < end else len(table.column)
        while removable[at] < rank:
            listed[count], effect[count] = removable[at], table.absent[removable[at]]
            count += effect[count] != 0
            at += 1
        if k < end and is_open[table.column[rank]]:
            removing = removable[at] == rank
            listed[count], effect[count] = rank, table.remove[k] if removing else table.add[k]
            count += effect[count] != 0
            at += removing
    walk.work[0] += 4 * (end - table.start[point] + at + 4)
    return count


@inner
def afford(gain: Floats, price: Floats, count: int, room: float) -> float:
    """The most gain that `room` buys, in fractions too. Overwrites the first `count` of both arrays."""
    total = 0.0
    for pick in range(count):
        best = pick
        for k in range(pick + 1, count):
            if gain[k] * price[best] > gain[best] * price[k]:
                best = k
        if price[best] > room or (pick >= _MOST_PICKS and price[best] > 0):
            return total + min(gain[best] * room / price[best], gain[pick:count].sum())
        total, room = total + gain[best], room - price[best]
        gain[best], price[best] = gain[pick], price[pick]
    return total
