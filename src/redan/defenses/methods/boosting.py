"""Certified training of boosted trees for numeric rows, on the whole box that each malicious row can reach.

Each column that can move is given twice, as the low and the high end of a range, and the trees may only rise
with the first and fall with the second. Their score for a box is then a lower bound on their score for every
point in it, so ordinary boosting trains a proof. The finished model reads a row as a box of no size.
Training on sampled or exact evasions does not get there: trees keep a small gap around each benign flow.
"""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, blocks, take_columns, to_dense
from redan.defenses.learners import monotone_trees, select_features
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Lowered
from redan.models.forms.base import filled
from redan.training.prepare import fill_values
from redan.training.splits import labels_of

# The most rows of each class, columns and cells to learn from.
MAX_MALICIOUS = 20_000
MAX_BENIGN = 100_000
COLUMNS = 256
MAX_CELLS = 2**24


class _BoxGroup(NamedTuple):
    """Training rows that are turned into boxes alike."""

    rows: Matrix
    label: int
    # The share of the budget that their boxes take, and their weight in all.
    budget_share: float
    weight: float


def fit(task: Task, clean: float, reach: float = 1.0) -> Fit:
    """`clean` weighs detecting a malicious row as it is against detecting its whole box.

    `reach` is the share of the budget that the boxes take. Where costs add up, no attacker can afford a full
    box's far corner.
    """
    X, y = task.table.X, labels_of(task.table)
    rng = np.random.default_rng(task.seed)
    fill = fill_values(X, task.table.zero_one, apart=True)
    kept = select_features(task, np.ones(len(fill), bool), COLUMNS)
    moving = ~task.threat.frozen[kept]
    max_rows = MAX_CELLS // (len(kept) + moving.sum())
    benign = X[rng.permutation(np.flatnonzero(y == 0))[: min(MAX_BENIGN, max_rows // 2)]]
    malicious = X[rng.permutation(np.flatnonzero(y == 1))[: min(MAX_MALICIOUS, max_rows // 6)]]
    groups = [
        _BoxGroup(benign, label=0, budget_share=0, weight=3),
        _BoxGroup(malicious, label=1, budget_share=0, weight=clean),
        _BoxGroup(malicious, label=1, budget_share=0.4 * reach, weight=clean / 2),
        _BoxGroup(malicious, label=1, budget_share=reach, weight=1),
    ]
    boxes = [_box_ends(task, group.rows, group.budget_share, fill, kept) for group in groups]
    sizes = np.array([group.rows.shape[0] for group in groups])
    forest = monotone_trees(
        task,
        cells=np.vstack([np.hstack([low, high[:, moving]]) for low, high in boxes]),
        y=np.repeat([group.label for group in groups], sizes),
        directions=np.concatenate([moving.astype(int), np.full(moving.sum(), -1)]),
        trees=150,
        leaves=16,
        weights=np.repeat([group.weight for group in groups] / sizes * malicious.shape[0], sizes),
    )
    # Both ends of a range become the column itself.
    return Fit(Lowered(forest.remap(np.concatenate([kept, kept[moving]]), len(fill)), fill=fill))


def _box_ends(task: Task, X: Matrix, budget_share: float, fill: Floats, kept: Ints) -> Floats:
    """The least and the most that the model can read in the columns `kept`, as two stacked matrices."""
    from redan.search.boxes.reach import reach

    if not budget_share:
        return np.stack([to_dense(take_columns(filled(X, fill), kept))] * 2)
    parts = []
    for block in blocks(*X.shape):
        box = reach(task.threat, X[block], budget_share * task.budget)
        low = np.where(box.missing, np.minimum(box.low, fill), box.low)
        high = np.where(box.missing, np.maximum(box.high, fill), box.high)
        parts.append(np.stack([low[:, kept], high[:, kept]]))
    return np.concatenate(parts, axis=1)


METHODS = [
    Method(
        "boosting",
        "trees boosted on reachable boxes",
        fit,
        settings=({"clean": 0.5}, {"clean": 0.1}, {"clean": 0.5, "reach": 0.5}),
        suits=("numeric",),
        competes=("numeric",),
        rank=0,
        trees=True,
    )
]
