"""What hardening methods share: feature selection, sampling, reachable boxes and monotone boosting."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from redan.core.arrays import (
    Bools,
    Floats,
    Ints,
    Matrix,
    blocks,
    stored_cells,
    take_columns,
    to_csr,
    to_dense,
)
from redan.core.errors import InputError
from redan.defenses.task import Task
from redan.models.forms import Forest
from redan.models.forms.base import filled
from redan.models.load import as_detector
from redan.models.trees import float32_at_most
from redan.training.prepare import LARGEST, informative_columns

# The most bins that scikit-learn takes for a column.
BINS = 255


def signed_log(X: Matrix) -> Matrix:
    """sign(x) log2(1 + |x|), which tames heavy tails and keeps 0 and 1. A missing cell becomes 0."""
    X = X.astype(float)
    cells = np.nan_to_num(stored_cells(X), copy=False, posinf=LARGEST, neginf=-LARGEST)
    cells[:] = np.sign(cells) * np.log2(1 + np.abs(cells))
    return X


def select_features(task: Task, usable: Bools, most: int) -> Ints:
    """Of the task's inputs that are `usable` and vary, the `most` that correlate best with the label."""
    X = signed_log(to_csr(task.table.X))
    y = np.asarray(task.table.y, float)
    kept = np.intersect1d(informative_columns(X, 1), task.inputs[usable[task.inputs]])
    if not len(kept):
        raise InputError(
            f"{task.table.source} has no feature that tells rows apart and that the attacker cannot set at "
            f"will. Check its columns, the prices in {task.threat.source} and the budget."
        )
    # Pearson's correlation squared, up to a factor that all columns share.
    variance = (X * X).sum(axis=0) - np.square(X.sum(axis=0)) / len(y)
    strength = np.square(X.T @ (y - y.mean()))[kept] / np.maximum(variance[kept], 1e-12)
    return np.sort(kept[np.argsort(-strength, kind="stable")[:most]])


def weighted_sample(task: Task, among: Bools, most: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
    """Priority sampling: at most `most` of the rows `among`, with weights of mean 1 that stand for them all.

    Rows with much weight or emphasis are sure to be drawn.
    """
    rows = np.flatnonzero(among)
    priority = task.detection_weights[rows] / (1 - rng.random(len(rows)))
    order = np.argsort(-priority)
    least = priority[order[most]] if len(rows) > most else 0
    rows = rows[order[:most]]
    weights = task.weights[rows] * np.maximum(1, least / task.detection_weights[rows])
    return rows, weights / weights.mean()


def box_ends(task: Task, X: Matrix, cost: float, fill: Floats, kept: Ints) -> Floats:
    """The least and the most that a model can read in the columns `kept` for a cost, as stacked matrices."""
    from redan.search.boxes.reach import reach

    if not cost:
        return np.stack([to_dense(take_columns(filled(X, fill), kept))] * 2)
    parts = []
    for block in blocks(*X.shape):
        box = reach(task.threat, X[block], cost)
        low = np.where(box.missing, np.minimum(box.low, fill), box.low)
        high = np.where(box.missing, np.maximum(box.high, fill), box.high)
        parts.append(np.stack([low[:, kept], high[:, kept]]))
    return np.concatenate(parts, axis=1)


def monotone_trees(
    task: Task,
    cells: Floats,
    y: Ints,
    directions: Ints,
    *,
    trees: int,
    leaves: int,
    weights: Floats | None = None,
) -> Forest:
    """Boosted trees that rise with the columns of direction 1, and fall with those of direction -1.

    A trial takes a third of the trees, at twice the learning rate.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier

    learner = HistGradientBoostingClassifier(
        learning_rate=0.3 if task.trial else 0.15,
        max_iter=trees // 3 if task.trial else trees,
        max_leaf_nodes=leaves,
        min_samples_leaf=5,
        l2_regularization=1.0,
        monotonic_cst=directions,
        early_stopping=False,
        random_state=task.seed,
    )
    task.progress("Training", 0, 1)
    columns = np.clip(cells, -LARGEST, LARGEST).astype(np.float32).T
    edges = np.array([_bin_edges(column) for column in columns])
    with threadpool_limits(1, "openmp"):
        learner.fit(np.array([*map(np.searchsorted, edges, columns)], np.uint8).T, y, weights)
        forest = as_detector(learner).lower().form
    task.progress("Training", 1, 1)
    assert isinstance(forest, Forest)
    # A split between two bins is one at the edge between them.
    splits, threshold = forest.feature >= 0, np.zeros(len(forest.feature))
    threshold[splits] = edges[forest.feature[splits], forest.threshold[splits].astype(int)]
    return replace(forest, threshold=threshold)


def _bin_edges(column: NDArray[np.float32]) -> Floats:
    """The upper ends of BINS bins, for cells that are compared in float32, as an export to XGBoost must.

    The learner's own weighted quantiles take longer than its boosting. Here a value counts by the square root
    of its rows, so that a common one does not use up the bins.
    """
    values, counts = np.unique(column, return_counts=True)
    last = np.arange(len(values) - 1)
    if len(values) > BINS:
        mass = np.cumsum(np.sqrt(counts))
        last = np.intersect1d(last, np.searchsorted(mass, np.arange(1, BINS) / BINS * mass[-1]))
    edges = float32_at_most(values[last].astype(float) / 2 + values[last + 1].astype(float) / 2)
    return np.pad(edges.astype(float), (0, BINS - len(edges)), constant_values=np.inf)
