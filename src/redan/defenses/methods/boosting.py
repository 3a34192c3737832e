"""Certified training of boosted trees for numeric rows, on the whole box that each malicious row can reach.

Each column that can move is given twice, as the low and the high end of a range, and the trees may only rise
with the first and fall with the second. Their score for a box is then a lower bound on their score for every
point in it, so ordinary boosting trains a proof. The finished model reads a row as a box of no size.
Training on sampled or exact evasions does not get there: trees keep a small gap around each benign flow.
"""

import numpy as np

from redan.defenses.exemptions import find_exemptions, with_exemptions
from redan.defenses.learners import box_ends, monotone_trees, select_features, weighted_sample
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Lowered
from redan.training.prepare import fill_values
from redan.training.splits import labels_of

# The most rows of each class, columns and cells to learn from.
MAX_MALICIOUS = 15_000
MAX_BENIGN = 100_000
COLUMNS = 256
MAX_CELLS = 2**24
# The weight of all benign rows, where that of all unedited malicious rows is 1.
BENIGN_WEIGHT = 10
# With fewer benign rows, all weights shrink, to a tenth at least, so that the penalty on leaves counts for
# more. Otherwise a new benign row can score as high as any, and a few such rows set the threshold.
AMPLE_BENIGN = 10_000
TREES = 160
# A tree has one leaf for so many malicious rows, within these limits. More would fit single rows.
ROWS_PER_LEAF = 20
LEAVES = (8, 32)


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
    benign, benign_weights = weighted_sample(task, y == 0, min(MAX_BENIGN, max_rows // 2), rng)
    most = min(MAX_MALICIOUS // (3 if task.trial else 1), max_rows // (2 + 2 * len(task.budgets)))
    malicious, weights = weighted_sample(task, y == 1, most, rng)
    points = box_ends(task, X[benign], 0, fill, kept)
    boxes = [box_ends(task, X[malicious], reach * cost, fill, kept) for cost in (0, *task.budgets)]
    exemptions = find_exemptions(task, points[0], X[malicious], boxes[-1], fill, kept)
    learnt = np.ones(len(benign), bool)
    for exemption in exemptions:
        learnt[exemption.rows] = False
    if not learnt.any():
        learnt[:] = True

    # Weight on a family alone does not win back the false positives that the boxes take. So half of the
    # emphasis, on a log scale, goes to the family, and half comes off all boxes.
    emphasis = np.sqrt(task.detection_weights / task.weights)[malicious]
    share = 1 / (clean * emphasis.max() * len(task.budgets))
    box_weights = [emphasis * weights, *[share * weights] * len(task.budgets)]
    benign_weights = BENIGN_WEIGHT * len(malicious) / len(benign) * benign_weights
    scale = np.clip(len(benign) / AMPLE_BENIGN, 0.1, 1)
    forest = monotone_trees(
        task,
        cells=np.vstack([np.hstack([low, high[:, moving]]) for low, high in (points[:, learnt], *boxes)]),
        y=np.repeat([0, 1], [learnt.sum(), len(boxes) * len(malicious)]),
        directions=np.concatenate([moving.astype(int), np.full(moving.sum(), -1)]),
        trees=TREES,
        leaves=int(np.clip(len(malicious) // ROWS_PER_LEAF, *LEAVES)),
        weights=scale * np.concatenate([benign_weights[learnt], *box_weights]),
    )
    # Both ends of a range become the column itself.
    lowered = Lowered(forest.remap(np.concatenate([kept, kept[moving]]), len(fill)), fill=fill)
    return Fit(with_exemptions(lowered, exemptions, X[benign]) if exemptions else lowered)


METHODS = [
    Method(
        "boosting",
        "trees boosted on reachable boxes",
        fit,
        settings=({"clean": 2}, {"clean": 0.3}, {"clean": 0.3, "reach": 0.6}),
        suits=("numeric",),
        competes=("numeric",),
        rank=0,
        is_quick=True,
        takes_emphasis=True,
        trees=True,
    )
]
