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

# The relative chances that the pieces, the network and the trees answer a row. The pieces hold best.
TICKETS = (4, 1, 1)


def fit(task: Task) -> Fit:
    """Train the three members. Their cuts are set afterwards, on unseen benign rows."""
    trees = "xgboost" if find_spec("xgboost") else "forest"
    fits = (pieces.fit(task, mixing=0.2), minmax.fit(task), retrain.fit(trees, replace(task, trial=True)))
    members = tuple(each.lowered.form for each in fits)
    pool = Pool(members, cuts=np.zeros(len(members)), tickets=np.array(TICKETS), policy="draw")
    return Fit(Lowered(pool, fill=np.zeros(pool.width)))


METHODS = [Method("adaptive", "adaptive moving target", fit, suits=("binary",), rank=3, pooled=True)]
