"""Boosted trees for numeric rows, trained on the whole box that each malicious row can reach.

Each column that can move is given twice, as the low and the high end of a range, and the trees may only rise
with the first and fall with the second. Their score for a box is then a floor under their score for every
point in it, so ordinary boosting trains a proof. The finished model reads a row as a box of no size.
Training on sampled or exact evasions does not get there: trees keep a pinhole around each benign flow.
"""

from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, blocks, take_columns, to_dense
from redan.core.errors import InputError
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Forest, Lowered
from redan.models.forms.base import filled
from redan.models.load import as_detector
from redan.models.trees import float32_at_most
from redan.training.prepare import LARGEST, fill_values, informative

# The most rows of each class, and the most cells, to learn from.
MALICIOUS, BENIGN, CELLS = 20_000, 100_000, 2**24
TREES = 150


def fit(task: Task, clean: float, reach: float = 1.0) -> Fit:
    """`clean` weighs catching a malicious row as it is against holding its whole box.

    `reach` shrinks the boxes. Where costs add up, no attacker can afford a box's far corner.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier

    X, y, rng = task.table.X, np.asarray(task.table.y), np.random.default_rng(task.seed)
    fill = fill_values(X, task.table.zero_one, apart=True)
    kept = informative(filled(task.visible(X), fill), 1)
    if not len(kept):
        raise InputError(f"{task.table.source} has no feature that tells rows apart. Check its columns.")
    moving = ~task.threat.frozen[kept]
    room = max(200, CELLS // (len(kept) + moving.sum()))
    good = X[rng.permutation(np.flatnonzero(y == 0))[: min(BENIGN, room // 2)]]
    bad = X[rng.permutation(np.flatnonzero(y == 1))[: min(MALICIOUS, room // 6)]]
    # Rows, the share of the budget that their boxes take, and their weight in all.
    parts = [(good, 0, 3), (bad, 0, clean), (bad, 0.4 * reach, clean / 2), (bad, reach, 1)]
    ends = [_ends(task, rows, share, fill, kept) for rows, share, _ in parts]
    sizes = [len(low) for low, _ in ends]
    learner = HistGradientBoostingClassifier(
        learning_rate=0.15,
        max_iter=TREES // 2 if task.trial else TREES,
        max_leaf_nodes=16,
        min_samples_leaf=5,
        l2_regularization=1.0,
        monotonic_cst=np.concatenate([moving.astype(int), np.full(moving.sum(), -1)]),
        early_stopping=False,
        random_state=task.seed,
    )
    task.progress("Training", 0, 1)
    learner.fit(
        np.vstack([np.hstack([low, high[:, moving]]) for low, high in ends]),
        np.repeat([0, 1, 1, 1], sizes),
        np.repeat([weight * sizes[1] / size for (*_, weight), size in zip(parts, sizes, strict=True)], sizes),
    )
    forest = as_detector(learner).lower().form.remap(np.concatenate([kept, kept[moving]]), len(fill))
    assert isinstance(forest, Forest)
    # The splits compare in float32, as an export to XGBoost must.
    return Fit(Lowered(replace(forest, threshold=float32_at_most(forest.threshold)), fill=fill))


def _ends(task: Task, X: Matrix, share: float, fill: Floats, kept: Ints) -> tuple[Floats, Floats]:
    """The least and the most that the model can read in the columns `kept`, for this share of the budget."""
    from redan.search.boxes.reach import reach

    if share:
        parts = []
        for block in blocks(*X.shape):
            box = reach(task.threat, X[block], share * task.budget)
            low = np.where(box.missing, np.minimum(box.low, fill), box.low)
            high = np.where(box.missing, np.maximum(box.high, fill), box.high)
            parts.append(np.stack([low[:, kept], high[:, kept]]))
        ends = np.concatenate(parts, axis=1)
    else:
        ends = np.stack([to_dense(take_columns(filled(X, fill), kept))] * 2)
    low, high = np.clip(ends, -LARGEST, LARGEST).astype(np.float32).astype(float)
    return low, high


METHODS = [
    Method(
        "boosting",
        "trees boosted on reachable boxes",
        fit,
        ({"clean": 0.5}, {"clean": 0.1}, {"clean": 0.5, "reach": 0.5}),
        suits=("numeric",),
        competes=("numeric",),
        rank=0,
        trees=True,
    )
]
