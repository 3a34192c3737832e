"""Boosted trees for numeric rows, trained on the whole box that each malicious row can reach.

Each column that can move is given twice, as the low and the high end of a range, and the trees may only rise
with the first and fall with the second. Their score for a box is then a floor under their score for every
point in it, so ordinary boosting trains a proof. The finished model reads a row as a box of no size.
Training on sampled or exact evasions does not get there: trees keep a pinhole around each benign flow.
"""

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, blocks, take_columns, to_dense
from redan.defenses.learners import monotone_trees, telling
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Lowered
from redan.models.forms.base import filled
from redan.training.prepare import fill_values

# The most rows of each class, columns and cells to learn from.
MALICIOUS, BENIGN, COLUMNS, CELLS = 20_000, 100_000, 256, 2**24


def fit(task: Task, clean: float, reach: float = 1.0) -> Fit:
    """`clean` weighs catching a malicious row as it is against holding its whole box.

    `reach` shrinks the boxes. Where costs add up, no attacker can afford a box's far corner.
    """
    X, y, rng = task.table.X, np.asarray(task.table.y), np.random.default_rng(task.seed)
    fill = fill_values(X, task.table.zero_one, apart=True)
    kept = telling(task, np.ones(len(fill), bool), COLUMNS)
    moving = ~task.threat.frozen[kept]
    room = CELLS // (len(kept) + moving.sum())
    good = X[rng.permutation(np.flatnonzero(y == 0))[: min(BENIGN, room // 2)]]
    bad = X[rng.permutation(np.flatnonzero(y == 1))[: min(MALICIOUS, room // 6)]]
    # Rows, the share of the budget that their boxes take, and their weight in all.
    parts = [(good, 0, 3), (bad, 0, clean), (bad, 0.4 * reach, clean / 2), (bad, reach, 1)]
    ends = [_ends(task, rows, share, fill, kept) for rows, share, _ in parts]
    sizes = np.array([len(low) for low, _ in ends])
    weights = np.repeat([weight for *_, weight in parts] / sizes * sizes[1], sizes)
    cells = np.vstack([np.hstack([low, high[:, moving]]) for low, high in ends])
    directions = np.concatenate([moving.astype(int), np.full(moving.sum(), -1)])
    forest = monotone_trees(task, cells, np.repeat([0, 1, 1, 1], sizes), directions, 150, 16, weights)
    return Fit(Lowered(forest.remap(np.concatenate([kept, kept[moving]]), len(fill)), fill=fill))


def _ends(task: Task, X: Matrix, share: float, fill: Floats, kept: Ints) -> Floats:
    """The least and the most that the model can read in the columns `kept`, for this share of the budget."""
    from redan.search.boxes.reach import reach

    if not share:
        return np.stack([to_dense(take_columns(filled(X, fill), kept))] * 2)
    parts = []
    for block in blocks(*X.shape):
        box = reach(task.threat, X[block], share * task.budget)
        low = np.where(box.missing, np.minimum(box.low, fill), box.low)
        high = np.where(box.missing, np.maximum(box.high, fill), box.high)
        parts.append(np.stack([low[:, kept], high[:, kept]]))
    return np.concatenate(parts, axis=1)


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
