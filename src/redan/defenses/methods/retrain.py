"""An ordinary detector, fitted again and again with the exact evasions of the one before."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redan.core.arrays import Matrix
from redan.core.errors import InputError
from redan.core.spool import join_rows
from redan.core.stats import threshold_at_fpr
from redan.defenses.attacker import Wanderer, evasions, margins
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Lowered
from redan.training import fit as training

ROUNDS = 12
# Malicious rows attacked in one round.
ATTACKED = 1_000


def fit(kind: str, task: Task, /, **settings: Any) -> Fit:
    """`settings` go to the library's classifier."""
    table, rng = task.table, np.random.default_rng(task.seed)
    malicious, benign = (rng.permutation(np.flatnonzero(table.y == label)) for label in (1, 0))
    # The attacker aims at the threshold that the model will have, which only unseen benign rows show.
    watched = benign[: len(benign) // 5]
    fitted = np.setdiff1d(np.arange(len(table)), watched)
    found: list[Matrix] = []
    if not task.binary:
        wanderer, rows = Wanderer.of(task), rng.choice(malicious, 2 * min(len(malicious), 5_000))
        found.append(wanderer.apply(table.X, rows, wanderer.moves(len(rows), rng)))

    def learn(rows: Any) -> Lowered:
        X = task.visible(join_rows([table.X[rows], *found]))
        y = np.concatenate([np.asarray(table.y)[rows], np.ones(X.shape[0] - len(rows), np.int8)])
        grown = replace(table, X=X, y=y, rows=np.arange(len(y)), side=None)
        try:
            return training.fit(grown, kind, settings, seed=task.seed).lowered
        except InputError:
            raise
        except Exception as error:
            # Each library has its own error for settings that it dislikes.
            if not settings:
                raise
            raise InputError(
                f"Cannot fit {kind} with the settings of the --like model ({str(error)[:200]}). "
                f"Give --method {kind} without --like."
            ) from error

    rounds = 3 if task.trial else ROUNDS
    for done in range(rounds):
        task.progress("Training", done, rounds)
        lowered = learn(fitted)
        cut = threshold_at_fpr(margins(lowered, table.X[watched]), task.fpr)
        rows = table.X[rng.permutation(malicious)[: ATTACKED if task.binary else ATTACKED // 4]]
        found.append(evasions(task, lowered, rows, cut, effort=0.02)[1])
    return Fit(learn(np.arange(len(table))))


METHODS = [
    Method(kind, f"{title} retrained on evasions", partial(fit, kind), rank=2, trees=kind != "mlp")
    for kind, title in {
        "xgboost": "XGBoost",
        "lightgbm": "LightGBM",
        "mlp": "MLP",
        "forest": "forest",
    }.items()
]
