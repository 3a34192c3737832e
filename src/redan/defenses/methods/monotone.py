"""Monotone classification: boosted trees whose score no permitted edit can lower, at any budget.

They give up every column that the attacker can move both ways, and all the evidence that a row is benign.
"""

import numpy as np

from redan.core.arrays import take_columns, to_dense
from redan.core.errors import InputError
from redan.defenses.learners import monotone_trees, select_features
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Lowered
from redan.models.forms.base import filled
from redan.training.prepare import fill_values

# The most columns and cells to learn from.
COLUMNS = 512
MAX_CELLS = 2**25


def fit(task: Task) -> Fit:
    """Train on the columns that are frozen or move one way only, rising in the way that each moves."""
    table, threat = task.table, task.threat
    one_way = (threat.increase ^ threat.decrease) | threat.frozen
    if not one_way[task.inputs].any():
        raise InputError(
            f"Under {threat.source} every column can move both ways or is derived, so no monotone model "
            "exists. Choose another --method."
        )
    kept = select_features(task, one_way, COLUMNS)
    directions = threat.increase.astype(int) - threat.decrease
    fill = fill_values(table.X, table.zero_one, apart=False)
    rows = np.sort(np.random.default_rng(task.seed).permutation(len(table))[: MAX_CELLS // len(kept)])
    cells = to_dense(take_columns(filled(table.X[rows], fill), kept))
    y, weights = np.asarray(table.y)[rows], task.detection_weights[rows]
    forest = monotone_trees(task, cells, y, directions[kept], trees=100, leaves=31, weights=weights)
    return Fit(Lowered(forest.remap(kept, len(fill)), fill=fill))


METHODS = [Method("monotone", "monotone trees", fit, competes=("binary",), trees=True)]
