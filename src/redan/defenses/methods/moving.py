"""The methods that build pools: the published moving-target and voting defenses, and Redan's adaptive one."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np

from redan.defenses.methods import minmax, pieces, retrain
from redan.defenses.pools.members import MemberTrainer
from redan.defenses.pools.recipes import RECIPES
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Lowered, Pool

# The relative chances that the adaptive pool's pieces, network and trees answer a row. The pieces hold best.
TICKETS = (4, 1, 1)


def fit_published(name: str, task: Task) -> Fit:
    """Build the defense of this name."""
    trainer = MemberTrainer(task, task.fpr)
    return Fit(trainer.bits.widened(RECIPES[name][1](trainer)))


def fit_adaptive(task: Task) -> Fit:
    """A hardened model of each family, one of them drawn for each row. Its proofs cover every draw.

    Behind a guard every member also has a veto near flagged rows. That only adds flags, so the proofs hold.
    """
    trees = "xgboost" if find_spec("xgboost") else "forest"
    fits = (pieces.fit(task, mixing=0.15), minmax.fit(task), retrain.fit(trees, replace(task, trial=True)))
    members = tuple(each.lowered.form for each in fits)
    pool = Pool(members, cuts=np.zeros(len(members)), tickets=np.array(TICKETS), policy="draw")
    return Fit(Lowered(pool, fill=np.zeros(pool.width)))


METHODS = [
    Method(name, title, partial(fit_published, name), suits=("binary",), rank=3, pooled=name != "nn-at")
    for name, (title, _) in RECIPES.items()
] + [Method("adaptive", "adaptive moving target", fit_adaptive, suits=("binary",), rank=3, pooled=True)]
