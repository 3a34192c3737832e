"""Certified training of boosted trees for numeric rows, on the whole box that each malicious row can reach.

Each column that can move is given twice, as the low and the high end of a range, and the trees may only rise
with the first and fall with the second. Their score for a box is then a lower bound on their score for every
point in it, so ordinary boosting trains a proof. The finished model reads a row as a box of no size.
Training on sampled or exact evasions does not get there: trees keep a small gap around each benign flow.
"""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Floats, Matrix
from redan.defenses.learners import box_ends, monotone_trees, select_features, weighted_sample
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Lowered
from redan.training.prepare import fill_values
from redan.training.splits import labels_of

# The most rows of each class, columns and cells to learn from.
MAX_MALICIOUS = 20_000
MAX_BENIGN = 100_000
COLUMNS = 256
MAX_CELLS = 2**24
# The weight of all benign rows, where that of all malicious rows at the full budget is 1.
BENIGN_WEIGHT = 3


class _BoxGroup(NamedTuple):
    """Training rows that are turned into boxes alike."""

    rows: Matrix
    label: int
    # The cost that their boxes take, and the weight of each row.
    cost: float
    weights: Floats


def fit(task: Task, clean: float, reach: float = 1.0) -> Fit:
    """`clean` weighs detecting a malicious row as it is against detecting its whole box.

    `reach` is the share of each budget that the boxes take. Where costs add up, no attacker can afford a full
    box's far corner.
    """
    X, y = task.table.X, labels_of(task.table)
    rng = np.random.default_rng(task.seed)
    fill = fill_values(X, task.table.zero_one, apart=True)
    kept = select_features(task, np.ones(len(fill), bool), COLUMNS)
    moving = ~task.threat.frozen[kept]
    max_rows = MAX_CELLS // (len(kept) + moving.sum())
    benign = weighted_sample(task, y == 0, min(MAX_BENIGN, max_rows // 2), rng)
    malicious = weighted_sample(
        task, y == 1, min(MAX_MALICIOUS, max_rows // (4 + 2 * len(task.budgets))), rng
    )
    (benign_rows, benign_weights), (rows, weights) = benign, malicious
    emphasis = (task.detection_weights / task.weights)[rows]
    groups = [
        _BoxGroup(
            X[benign_rows],
            label=0,
            cost=0,
            weights=BENIGN_WEIGHT * len(rows) / len(benign_rows) * benign_weights,
        ),
        _BoxGroup(X[rows], label=1, cost=0, weights=clean * weights * emphasis),
        _BoxGroup(X[rows], label=1, cost=0.4 * reach * task.budget, weights=clean / 2 * weights),
        *(
            _BoxGroup(X[rows], label=1, cost=reach * budget, weights=weights / len(task.budgets))
            for budget in task.budgets
        ),
    ]
    boxes = [box_ends(task, group.rows, group.cost, fill, kept) for group in groups]
    forest = monotone_trees(
        task,
        cells=np.vstack([np.hstack([low, high[:, moving]]) for low, high in boxes]),
        y=np.concatenate([np.full(len(group.weights), group.label) for group in groups]),
        directions=np.concatenate([moving.astype(int), np.full(moving.sum(), -1)]),
        trees=150,
        leaves=16,
        weights=np.concatenate([group.weights for group in groups]),
    )
    # Both ends of a range become the column itself.
    return Fit(Lowered(forest.remap(np.concatenate([kept, kept[moving]]), len(fill)), fill=fill))


METHODS = [
    Method(
        "boosting",
        "trees boosted on reachable boxes",
        fit,
        settings=({"clean": 0.5}, {"clean": 0.1}, {"clean": 0.5, "reach": 0.5}),
        suits=("numeric",),
        competes=("numeric",),
        rank=0,
        takes_emphasis=True,
        trees=True,
    )
]
