"""A row's similarity to stored points as its columns are flipped, for kernel machines and nearest neighbours.

The similarity is the form's `Likeness`: a dot product, or minus a squared distance. On 0/1 columns it is
linear in the flips. A flip's change splits into a part that all points share, and an *effect* on each point.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.models.forms import Likeness
from redan.search.flips.hooks import FlipNode, FlipRules, compiled


class StoredPoints(NamedTuple):
    # The fields of `Likeness`, with `pull` as a CSR matrix of columns by points.
    start: Ints
    point: Ints
    pull: Floats
    bias: Floats
    linear: Floats
    square: Floats
    # Scratch: each point's similarity to the unedited row, and to the node's row.
    unedited_similarity: Floats
    similarity: Floats

    def with_own_scratch(self) -> Self:
        return self._replace(
            unedited_similarity=self.unedited_similarity.copy(), similarity=self.similarity.copy()
        )


class FlipEffects(NamedTuple):
    """The effect of each flip on each point. Free columns go by rank, from the widest range of effects."""

    # The column of each rank, and the rank of each column, or -1.
    column: Ints
    rank: Ints
    # Point i has the entries start[i] to start[i + 1], in order of rank: the effects of adding that column,
    # and of removing it. Without an entry, adding has no effect, and removing has the rank's `span`.
    start: Ints
    entry_rank: Ints
    add: Floats
    remove: Floats
    span: Floats
    # Scratch: the result of `list_removable`, and the ranks and effects of `list_effects`.
    removable: Ints
    listed: Ints
    effect: Floats

    def with_own_scratch(self) -> Self:
        return self._replace(
            removable=self.removable.copy(), listed=self.listed.copy(), effect=self.effect.copy()
        )


def stored_points(likeness: Likeness) -> StoredPoints:
    return StoredPoints(
        start=likeness.pull.indptr.astype(np.int64),
        point=likeness.pull.indices.astype(np.int64),
        pull=np.array(likeness.pull.data, np.float64),
        bias=np.array(likeness.bias, np.float64),
        linear=np.array(likeness.linear, np.float64),
        square=np.array(likeness.square, np.float64),
        unedited_similarity=np.zeros(len(likeness.bias)),
        similarity=np.zeros(len(likeness.bias)),
    )


def flip_effects(pull: Matrix, rules: FlipRules, low: Floats, high: Floats) -> FlipEffects:
    """Adding a column has the effect pull - low on a point, and removing it has high - pull."""
    free = np.flatnonzero(rules.add | rules.remove)
    column = free[np.argsort(low[free] - high[free], kind="stable")]
    rank = np.full(len(low), -1)
    rank[column] = np.arange(len(column))
    low_for_each_point = sparse.csr_array(low[column, None]) @ sparse.csr_array(np.ones((1, pull.shape[1])))
    by_point = sparse.csr_array((pull[column] - low_for_each_point).T).sorted_indices()
    span = (high - low)[column]
    return FlipEffects(
        column=column,
        rank=rank,
        start=by_point.indptr.astype(np.int64),
        entry_rank=by_point.indices.astype(np.int64),
        add=by_point.data,
        remove=span[by_point.indices] - by_point.data,
        span=span,
        removable=np.zeros(len(column) + 1, np.int64),
        listed=np.zeros(len(column) + 1, np.int64),
        effect=np.zeros(len(column) + 1),
    )


def pull_range(pull: Matrix) -> tuple[Floats, Floats]:
    """Each column's `low` and `high` with which no effect is negative, and most are zero."""
    low = np.minimum(pull.min(axis=1).toarray().ravel(), 0)
    high = np.maximum(pull.max(axis=1).toarray().ravel(), 0)
    return low, high


@compiled
def start_row(points: StoredPoints, node: FlipNode) -> None:
    """Compute `unedited_similarity`."""
    unedited = points.unedited_similarity
    for i in range(len(unedited)):
        unedited[i] = points.bias[i]
    shared = 0.0
    for column in node.nonzero[: node.nonzero_count[0]]:
        cell = node.row[column]
        shared += cell * points.linear[column] + cell * cell * points.square[column]
        for k in range(points.start[column], points.start[column + 1]):
            unedited[points.point[k]] += cell * points.pull[k]
    for i in range(len(unedited)):
        unedited[i] += shared


@compiled
def update_similarity(points: StoredPoints, node: FlipNode, depth: int) -> None:
    """Compute `similarity`. It starts from the unedited row each time, so no rounding error builds up."""
    similarity, unedited = points.similarity, points.unedited_similarity
    shared = 0.0
    for column in node.path[:depth]:
        shared += (2 * node.row[column] - 1) * (points.linear[column] + points.square[column])
    for i in range(len(similarity)):
        similarity[i] = unedited[i] + shared
    for column in node.path[:depth]:
        sign = 2 * node.row[column] - 1
        for k in range(points.start[column], points.start[column + 1]):
            similarity[points.point[k]] += sign * points.pull[k]
        node.steps[0] += points.start[column + 1] - points.start[column]
    node.steps[0] += len(similarity)


@compiled
def list_removable(effects: FlipEffects, node: FlipNode) -> None:
    """Sort the ranks of the open columns that are 1 into `removable`. A rank past all others ends it."""
    count = 0
    for column in node.nonzero[: node.nonzero_count[0]]:
        if node.is_open[column] and node.row[column] == 1:
            at = count
            while at > 0 and effects.removable[at - 1] > effects.rank[column]:
                effects.removable[at] = effects.removable[at - 1]
                at -= 1
            effects.removable[at] = effects.rank[column]
            count += 1
    effects.removable[count] = len(effects.column)


@compiled
def list_effects(effects: FlipEffects, node: FlipNode, point: int) -> int:
    """List, in order of rank, the open flips that have an effect on one point, and count them.

    It merges the point's entries with `removable`, which must be up to date.
    """
    listed, effect, removable, is_open = effects.listed, effects.effect, effects.removable, node.is_open
    count = at = 0
    end = effects.start[point + 1]
    for k in range(effects.start[point], end + 1):
        rank = effects.entry_rank[k] if k < end else len(effects.column)
        while removable[at] < rank:
            listed[count], effect[count] = removable[at], effects.span[removable[at]]
            count += effect[count] != 0
            at += 1
        if k < end and is_open[effects.column[rank]]:
            removing = removable[at] == rank
            listed[count], effect[count] = rank, effects.remove[k] if removing else effects.add[k]
            count += effect[count] != 0
            at += removing
    node.steps[0] += 4 * (end - effects.start[point] + at + 4)
    return count
