"""The adaptive moving target: a hardened model of each family, one of them drawn for each row.

The file is an ordinary pool, so its proofs cover every draw. Behind a guard the draws are keyed and every
member has a veto near flagged rows, which only adds flags: the proofs hold there too.
"""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from redan.defenses.methods import minmax, pieces, retrain
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Lowered, Pool

# The linear pieces hold best, so they answer most. No member goes without, or the pool would not move.
TICKETS = (4, 1, 1)


def fit(task: Task) -> Fit:
    trees = "xgboost" if find_spec("xgboost") else "forest"
    fits = (pieces.fit(task, mixing=0.2), minmax.fit(task), retrain.fit(trees, replace(task, trial=True)))
    pool = Pool(tuple(each.lowered.form for each in fits), np.zeros(len(fits)), np.array(TICKETS), "draw")
    return Fit(Lowered(pool, fill=np.zeros(pool.width)))


METHODS = [Method("adaptive", "adaptive moving target", fit, suits=("binary",), rank=3, pooled=True)]
