"""Boosted trees for numeric rows, each malicious row scored at the worst point that it can reach.

Every such row keeps a pool of reachable points, which evolves against the trees as they grow. The loss is
bounded, so a row that can reach the heart of benign traffic is given up and costs no false positives.
"""

from typing import Any

import numpy as np

from redan.core.arrays import Floats, Matrix, take_columns, to_dense
from redan.defenses.attacker import Wanderer, evasions
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Forest, Lowered
from redan.models.forms.base import filled
from redan.models.trees import Nodes, Tree, float32_at_most
from redan.training.metrics import threshold_at_fpr
from redan.training.prepare import LARGEST, fill_values, informative

POOL = 8
# Trees between two generations of the pools.
GENERATION = 3
RATE = 0.25
# The most rows of each class, and of cells in all, to learn from.
MALICIOUS, BENIGN, CELLS = 3_000, 50_000, 2**24
# Points that one tree is fitted on, drawn by the size of their gradient.
DRAWN = 4_000
PATIENCE = 0.2


def fit(task: Task, clean: float, depth: int = 6, trees: int = 150) -> Fit:
    """`clean` weighs catching a malicious row as it is against holding it at its worst."""
    grower = _Grower(task, clean, depth)
    trees = trees // 3 if task.trial else trees
    for done in range(trees):
        if done % GENERATION == 0:
            grower.evolve()
        if not task.trial and done in (trees * 6 // 10, trees * 8 // 10):
            grower.learn_evasions()
        grower.grow()
        task.progress("Training", done + 1, trees)
    return Fit(grower.lowered())


class _Grower:
    def __init__(self, task: Task, clean: float, depth: int) -> None:
        self.task, self.clean, self.depth, self.rng = task, clean, depth, np.random.default_rng(task.seed)
        X, y = task.table.X, np.asarray(task.table.y)
        self.fill = fill_values(X, task.table.zero_one, apart=True)
        self.kept = informative(filled(task.visible(X), self.fill), 1)
        room = max(100, CELLS // max(len(self.kept), 1))
        malicious = self.rng.permutation(np.flatnonzero(y == 1))[
            : min(MALICIOUS, max(100, room // POOL // 4))
        ]
        self.rows = X[malicious]
        self.benign = self._cells(X[self.rng.permutation(np.flatnonzero(y == 0))[: min(BENIGN, room)]])
        self.trees: list[Tree] = []
        self.wanderer = Wanderer.of(task)
        # Place 0 of a pool is the row itself, and place 1 its last exact evasion.
        self.moves = np.zeros((len(malicious), POOL, len(self.wanderer.free)))
        self.points = np.repeat(self._cells(self.rows)[:, None], POOL, axis=1)
        self.margin, self.benign_margin = np.zeros(self.points.shape[:2]), np.zeros(len(self.benign))

    def _cells(self, X: Matrix) -> Any:
        cells = to_dense(take_columns(filled(X, self.fill), self.kept))
        return np.clip(cells, -LARGEST, LARGEST).astype(np.float32)

    def _forest(self) -> Forest:
        return Nodes.of(self.trees).forest(len(self.kept))

    def lowered(self) -> Lowered:
        return Lowered(self._forest().remap(self.kept, len(self.fill)), fill=self.fill)

    def evolve(self) -> None:
        """Cross each pool's moves with random ones, and keep the lowest points of old and new."""
        count, places = len(self.moves), POOL - 2
        old = self.moves[:, 2:]
        fresh = self.wanderer.moves(count * places, self.rng).reshape(old.shape)
        moves = np.where(self.rng.random(old.shape) < self.rng.random((count, places, 1)), fresh, old)
        rows = np.repeat(np.arange(count), places)
        cells = self._cells(self.wanderer.apply(self.rows, rows, moves.reshape(len(rows), -1)))
        margin = self._forest().margin(cells) if self.trees else np.full(len(rows), -1.0)
        # Each place competes only with its own child, which keeps the pool diverse.
        lower = margin.reshape(count, places) <= self.margin[:, 2:]
        self.moves[:, 2:][lower] = moves[lower]
        self.points[:, 2:][lower] = cells[lower.ravel()]
        self.margin[:, 2:][lower] = margin[lower.ravel()] if self.trees else 0

    def learn_evasions(self) -> None:
        """Let the exact search find what the pools missed, on some of the rows that they take for safe."""
        cut = max(threshold_at_fpr(self.benign_margin, self.task.fpr), 0.0)
        safe = self.rng.permutation(np.flatnonzero(self.margin.min(axis=1) > cut))[:300]
        rows, edited = evasions(self.task, self.lowered(), self.rows[safe], cut, effort=0.1)
        self.points[safe[rows], 1] = self._cells(edited)
        self.margin[safe[rows], 1] = self._forest().margin(self.points[safe[rows], 1])

    def _slopes(self) -> tuple[Floats, Floats]:
        """The loss's gradient, negated, and its curvature: for every point of the pools, then benign rows."""
        lowest = self.margin.min(axis=1, keepdims=True)
        share = np.exp(2 * (lowest - self.margin))
        pull, bend = (part * share / share.sum(axis=1, keepdims=True) for part in _loss(lowest, PATIENCE))
        for total, part in zip((pull, bend), _loss(self.margin[:, 0], 0), strict=True):
            total[:, 0] += self.clean * part
        push, benign_bend = np.multiply(_loss(-self.benign_margin, 0), len(pull) / len(self.benign) * 3)
        return np.concatenate([pull.ravel(), -push]), np.concatenate([bend.ravel(), benign_bend])

    def grow(self) -> None:
        """Add one tree, by a Newton step."""
        from sklearn.tree import DecisionTreeRegressor

        points, (pull, bend) = self.points.reshape(-1, len(self.kept)), self._slopes()
        chance = np.minimum(1, DRAWN * np.abs(pull) / np.abs(pull).sum())
        drawn = np.flatnonzero(self.rng.random(len(pull)) < chance)
        cells = np.vstack(
            [points[drawn[drawn < len(points)]], self.benign[drawn[drawn >= len(points)] - len(points)]]
        )
        learner = DecisionTreeRegressor(
            max_depth=self.depth,
            min_weight_fraction_leaf=0.002,
            max_features=min(len(self.kept), max(8, len(self.kept) // 4), 32),
            random_state=int(self.rng.integers(2**31)),
        )
        nodes = learner.fit(cells, pull[drawn] / bend[drawn], bend[drawn] / chance[drawn]).tree_
        leaf = np.concatenate([nodes.apply(points), nodes.apply(self.benign)])
        pulled, bent = (np.bincount(leaf, part, nodes.node_count) for part in (pull, bend))
        value = (RATE * np.clip(pulled / (bent + 1), -3, 3)).astype(np.float32).astype(float)
        self.margin += value[leaf[: len(points)]].reshape(self.margin.shape)
        self.benign_margin += value[leaf[len(points) :]]
        cuts, absent = float32_at_most(nodes.threshold), np.zeros(nodes.node_count, bool)
        self.trees.append(Tree(nodes.feature, cuts, absent, nodes.children_left, nodes.children_right, value))


def _loss(margin: Floats, patience: float) -> tuple[Floats, Floats]:
    """For rows that should have a high margin: the pull upwards, and a positive stand-in for curvature."""
    right = 1 / (1 + np.exp(-np.clip(margin, -30, 30)))
    pull = (1 - right) * right**patience
    return pull, pull * np.maximum(right, 0.25)


METHODS = [
    Method(
        "boosting",
        "trees boosted on worst cases",
        fit,
        ({"clean": 0.5}, {"clean": 0.1}, {"clean": 2.0}),
        suits=("numeric",),
        competes=("numeric",),
        rank=0,
        trees=True,
    )
]
