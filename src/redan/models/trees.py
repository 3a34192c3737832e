"""Building a `Forest` from any library's node arrays, with its comparisons made exact."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from redan.core import jit, limits
from redan.core.arrays import Bools, Floats, Ints
from redan.models.forms import DOUBLE, Forest

# An array or a list of any numeric type, which `Nodes` converts to that in `_COLUMNS`.
Array = Any
_COLUMNS: dict[str, type] = {
    "feature": np.int64,
    "threshold": np.float64,
    "missing_left": np.bool_,
    "left": np.int64,
    "right": np.int64,
    "value": np.float64,
}


def need(holds: object, part: str) -> None:
    """Raise ValueError unless this part of a saved model is sound."""
    if not holds:
        raise ValueError(f"something is wrong with its {part}")


def just_below(value: ArrayLike) -> Floats:
    """The threshold t for which `x <= t` means `x < value`."""
    return np.nextafter(np.asarray(value, np.float64), -np.inf)


def rounded_at_most(threshold: ArrayLike, dtype: DTypeLike) -> Floats:
    """The threshold t for which `x <= t` means `dtype(x) <= threshold`, for every float64 x."""
    exact = np.asarray(threshold, np.float64)
    infinity = np.array(np.inf, dtype)
    # Rounding overflows half-way to the first power of two that the type cannot hold.
    overflow = 2.0 ** np.finfo(infinity.dtype).maxexp
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = exact.astype(dtype)
        last_left = np.where(nearest > exact, np.nextafter(nearest, -infinity), nearest)
        first_right = np.nextafter(last_left, infinity)
        middle = np.clip(np.array([last_left, first_right], np.float64), -overflow, overflow).mean(axis=0)
        # The middle itself rounds to whichever of the two is even.
        boundary = np.where(middle.astype(dtype) > last_left, just_below(middle), middle)
    return np.where(last_left == np.inf, np.inf, boundary)


def float32_at_most(threshold: ArrayLike) -> Floats:
    """The threshold t for which `x <= t` means `float32(x) <= threshold`, for every float64 x."""
    return rounded_at_most(threshold, np.float32)


def float32_below(threshold: ArrayLike) -> Floats:
    """The threshold t for which `x <= t` means `float32(x) < threshold`, for every finite float64 x."""
    exact = np.asarray(threshold, np.float64)
    return np.where(exact == -np.inf, -np.inf, float32_at_most(just_below(exact)))


class Tree(NamedTuple):
    """One tree's arrays, read as in `Forest`. Node 0 is the root, and a leaf has `left` < 0."""

    feature: Array
    threshold: Array
    missing_left: Array
    left: Array
    right: Array
    value: Array

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[int, float, bool, int, int, float]]) -> "Tree":
        """From one tuple of the six fields for each node."""
        return cls(*np.array(rows, np.float64).reshape(-1, len(_COLUMNS)).T)


def step_tree(column: int, cuts: Floats, values: Floats) -> Tree:
    """A balanced tree that gives `values[k]` between `cuts[k - 1]` and `cuts[k]`."""
    rises = np.flatnonzero(np.diff(values))
    cuts, values = cuts[rises], values[np.append(0, rises + 1)]
    spans = [(0, len(cuts))]
    rows = []
    for first, last in spans:
        if first == last:
            rows.append((column, 0.0, False, -1, -1, values[first]))
            continue
        middle = (first + last) // 2
        rows.append((column, cuts[middle], False, len(spans), len(spans) + 1, 0.0))
        spans += [(first, middle), (middle + 1, last)]
    return Tree.from_rows(rows)


@dataclass(frozen=True)
class Nodes:
    """A forest under construction: as `Forest`, but in any order, and a leaf has `left` < 0."""

    roots: Ints
    feature: Ints
    threshold: Floats
    missing_left: Bools
    left: Ints
    right: Ints
    value: Floats

    @classmethod
    def of(cls, trees: Iterable[Tree]) -> Self:
        every = list(trees)
        if any(len(column) != len(tree.left) for tree in every for column in tree):
            raise ValueError("a tree's node arrays differ in length")
        columns = [np.concatenate([tree[k] for tree in every] or [[]]) for k in range(len(_COLUMNS))]
        return cls.flat([len(tree.left) for tree in every], Tree(*columns))

    @classmethod
    def flat(cls, sizes: Array, joined: Tree) -> Self:
        """Trees of these sizes whose arrays stand end to end, children still counted within each tree."""
        limits.TREES.check(len(sizes), "The model")
        sizes = np.asarray(sizes, np.int64)
        arrays: dict[str, Array] = {
            name: np.asarray(getattr(joined, name), kind) for name, kind in _COLUMNS.items()
        }
        if (sizes < 1).any() or any(array.shape != (sizes.sum(),) for array in arrays.values()):
            raise ValueError("a tree is empty, or its node arrays differ in length")
        roots = np.cumsum(sizes) - sizes
        inner = arrays["left"] >= 0
        start, size = np.repeat(roots, sizes), np.repeat(sizes, sizes)
        for side in ("left", "right"):
            if (inner & ((arrays[side] < 0) | (arrays[side] >= size))).any():
                raise ValueError("a node points outside its tree")
            arrays[side] = np.where(inner, arrays[side] + start, -1)
        return cls(roots, **arrays)

    @classmethod
    def from_forest(cls, forest: Forest) -> Self:
        """A copy of a finished forest's nodes."""
        left = np.where(forest.feature < 0, -1, forest.left)
        arrays = (forest.feature, forest.threshold, forest.missing_left, left, forest.right, forest.value)
        return cls(forest.roots, *arrays).copy()

    @classmethod
    def joined(cls, parts: Sequence["Nodes"]) -> Self:
        """The trees of all the parts."""
        sizes = [len(part.left) for part in parts]
        arrays = (np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS)
        nodes = cls.flat(sizes, Tree(*arrays))
        roots = [start + part.roots for start, part in zip(nodes.roots, parts, strict=True)]
        return replace(nodes, roots=np.concatenate(roots))

    def copy(self) -> Self:
        """A copy that is free to be written to."""
        return replace(self, **{name: getattr(self, name).copy() for name in _COLUMNS})

    def extended(self, added: Tree) -> Self:
        """A copy, free to be written to, with more nodes at its end."""
        columns = {
            name: np.concatenate([getattr(self, name), np.asarray(getattr(added, name), kind)])
            for name, kind in _COLUMNS.items()
        }
        return replace(self, **columns)

    def as_missing(self, low: float = 0.0, high: float = 0.0, where: Bools | bool = True) -> Self:
        """At the splits `where`, send cells from `low` to `high` inclusive the way that missing ones go."""
        under = float(just_below(low))
        # Only a split that sends some of those cells the other way needs a change.
        astray = np.where(self.missing_left, self.threshold < high, self.threshold > under)
        at = np.flatnonzero((self.left >= 0) & astray & where)
        feature, threshold, missing_left, left, right, value = (getattr(self, name)[at] for name in _COLUMNS)
        # Each such split asks "at most high?", then "under low?", and only then its own question.
        band, own = len(self.left) + np.arange(2 * len(at)).reshape(2, -1)
        new = self.extended(
            Tree(
                np.tile(feature, 2),
                np.concatenate([np.full(len(at), under), threshold]),
                np.zeros(2 * len(at), bool),
                np.concatenate([np.where(threshold < under, own, left), left]),
                np.concatenate([np.where(missing_left, left, right), right]),
                np.tile(value, 2),
            )
        )
        new.threshold[at], new.missing_left[at] = high, True
        new.left[at], new.right[at] = band, np.where(threshold > high, own, right)
        return new

    def on_sets(self, sets: Mapping[int, tuple[Array, Array]]) -> Self:
        """Make each node of `sets` go left exactly on its ranges (lows, highs), both ends included.

        The ranges of a node are disjoint. A missing cell still goes as `missing_left` says.
        """
        rows: list[tuple[int, float, bool, int, int, float]] = []

        def choose(node: int, cuts: Sequence[float], first: int, last: int) -> int:
            """A balanced search among the gaps `first` to `last` between cuts; odd gaps are inside."""
            if first == last:
                return int(self.left[node] if first % 2 else self.right[node])
            cut = (first + last) // 2
            sides = choose(node, cuts, first, cut), choose(node, cuts, cut + 1, last)
            # A missing cell heads for gap 1, which is inside, or for gap 0, which is not.
            missing_gap = 1 if self.missing_left[node] else 0
            rows.append((int(self.feature[node]), cuts[cut], missing_gap <= cut, *sides, 0.0))
            return len(self.left) + len(rows) - 1

        tops = {}
        for node, (lows, highs) in sets.items():
            cuts = np.sort(np.concatenate([just_below(lows), np.asarray(highs, np.float64)]))
            # Where two ranges touch, the cut between them comes twice and separates nothing.
            distinct, count = np.unique(cuts, return_counts=True)
            kept = distinct[count == 1].tolist() or [-np.inf, -np.inf]
            choose(node, kept, 0, len(kept))
            tops[node] = rows.pop()
        new = self.extended(Tree.from_rows(rows))
        for node, top in tops.items():
            _, new.threshold[node], new.missing_left[node], new.left[node], new.right[node], _ = top
        return new

    def vet(self, width: int) -> None:
        """Raise ValueError unless a library can walk these trees unchecked, and by recursion."""
        inner = self.left >= 0
        if ((self.feature[inner] < 0) | (self.feature[inner] >= width)).any():
            raise ValueError("a split reads a column that the model does not have")
        entries = np.bincount(np.concatenate([self.roots, self.left[inner], self.right[inner]]), minlength=1)
        if entries.max() > 1:
            raise ValueError("a tree loops back on itself")
        level = self.roots
        depth = 0
        while len(level := level[inner[level]]):
            level = np.concatenate([self.left[level], self.right[level]])
            depth += 1
            limits.TREE_DEPTH.check(depth, "The model")

    def order(self, roots: Ints | None = None) -> tuple[Ints, Ints]:
        """The reachable nodes, tree by tree and parents first, and how many each tree has."""
        roots = np.array(self.roots if roots is None else roots, np.int64)
        left, right = np.array(self.left, np.int64), np.array(self.right, np.int64)
        reached = np.concatenate([roots, left[left >= 0], right[left >= 0]])
        if left.shape != right.shape or ((reached < 0) | (reached >= len(left))).any():
            raise ValueError("a node points outside the forest")
        order, sizes = np.empty(len(left), np.int64), np.empty(len(roots), np.int64)
        if not _sort(roots, left, right, order, sizes):
            raise ValueError("a tree loops back on itself, or runs into another")
        return order[: sizes.sum()], sizes

    def forest(
        self,
        width: int,
        bias: float = 0.0,
        precision: float = DOUBLE,
        extra_slack: float = 0.0,
        weights: Array = 1.0,
    ) -> Forest:
        """The finished forest, each tree multiplied by its weight. One of weight 0 is dropped."""
        limits.TREES.check(len(self.roots), "The model")
        weights = np.broadcast_to(np.asarray(weights, np.float64), self.roots.shape)
        roots, weights = self.roots[weights != 0], weights[weights != 0]
        order, sizes = self.order(roots)
        place = np.zeros(len(self.left), np.int32)
        place[order] = np.arange(len(order))
        inner = self.left[order] >= 0
        feature = np.where(inner, self.feature[order], -1)
        if (inner & ((feature < 0) | (feature >= width))).any():
            raise ValueError("a split reads a column that the model does not have")
        return Forest(
            width=width,
            roots=place[roots],
            feature=feature.astype(np.int32),
            threshold=np.where(inner, self.threshold[order], 0.0),
            missing_left=self.missing_left[order] & inner,
            left=np.where(inner, place[np.where(inner, self.left[order], 0)], np.int32(-1)),
            right=np.where(inner, place[np.where(inner, self.right[order], 0)], np.int32(-1)),
            value=np.where(inner, 0.0, self.value[order]) * np.repeat(weights, sizes),
            bias=float(bias),
            precision=precision,
            extra_slack=float(extra_slack),
        )


@jit.kernel
def _sort(roots: Ints, left: Ints, right: Ints, order: Ints, sizes: Ints) -> bool:
    """A topological sort by depth-first search. False on a cycle, or on a node that two trees share."""
    owner = np.full(len(left), -1)
    finished = np.zeros(len(left), np.bool_)
    path = np.empty(len(left), np.int64)
    count = 0
    for tree in range(len(roots)):
        if owner[roots[tree]] >= 0:
            return False
        first, depth = count, 0
        path[0] = roots[tree]
        while depth >= 0:
            node = path[depth]
            owner[node] = tree
            child = -1
            if left[node] >= 0:
                for side in (left[node], right[node]):
                    if owner[side] < 0:
                        child = side
                    elif owner[side] != tree or not finished[side]:
                        return False
            if child >= 0:
                depth += 1
                path[depth] = child
            else:
                finished[node] = True
                order[count] = node
                count += 1
                depth -= 1
        sizes[tree] = count - first
        for k in range(sizes[tree] // 2):
            order[first + k], order[count - 1 - k] = order[count - 1 - k], order[first + k]
    return True
