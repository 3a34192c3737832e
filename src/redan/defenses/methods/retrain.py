"""Adversarial retraining: an ordinary detector is fitted in rounds, with the evasions of those before."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from redan.core.arrays import Ints, Matrix
from redan.core.errors import InputError
from redan.core.spool import join_rows
from redan.core.stats import threshold_at_fpr
from redan.defenses import certified
from redan.defenses.attacker import RandomEditSampler, evasions, margins
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Lowered
from redan.training import fit as training
from redan.training.splits import labels_of

ROUNDS = 12
TRIAL_ROUNDS = 3
# Malicious rows attacked in one round, and the effort of the search. Numeric rows take longer to search.
ATTACKED_BINARY = 1_000
ATTACKED_NUMERIC = 250
EFFORT = 0.02
# On numeric data, training starts with up to this many random edits of malicious rows.
RANDOM_EDITS = 10_000
_TITLES = {
    "xgboost": "XGBoost retrained on evasions",
    "lightgbm": "LightGBM retrained on evasions",
    "mlp": "MLP trained against the attacker",
    "forest": "forest retrained on evasions",
}


def fit(kind: str, task: Task, /, **settings: object) -> Fit:
    """Retrain a model of this `kind`. `settings` go to the library's classifier.

    A network on numeric columns keeps small gaps around whatever evasions it is shown, so it is trained on
    bounds instead.
    """
    if kind == "mlp" and "binary" not in task.kinds:
        return certified.fit(task, cast(Sequence[int], settings.get("hidden_layer_sizes", certified.HIDDEN)))
    table = task.table
    y = labels_of(table)
    rng = np.random.default_rng(task.seed)
    malicious, benign = (rng.permutation(np.flatnonzero(y == label)) for label in (1, 0))
    # The attacker aims at the threshold that the model will have, which only unseen benign rows show.
    calibration = benign[: len(benign) // 5]
    fitting = np.setdiff1d(np.arange(len(table)), calibration)
    examples: list[Matrix] = []
    if not task.binary:
        sampler = RandomEditSampler.of(task)
        rows = rng.choice(malicious, min(2 * len(malicious), RANDOM_EDITS))
        examples.append(sampler.apply(table.X, rows, sampler.moves(len(rows), rng)))

    def learn(rows: Ints) -> Lowered:
        """A model of these rows and of the adversarial examples so far."""
        X = task.visible(join_rows([table.X[rows], *examples]))
        labels = np.concatenate([y[rows], np.ones(X.shape[0] - len(rows), np.int8)])
        augmented = replace(table, X=X, y=labels, rows=np.arange(len(labels)), side=None)
        weights = np.concatenate([task.detection_weights[rows], np.ones(len(labels) - len(rows))])
        try:
            return training.fit(augmented, kind, settings, seed=task.seed, weights=weights).lowered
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

    rounds = TRIAL_ROUNDS if task.trial else ROUNDS
    for done in range(rounds):
        task.progress("Training", done, rounds)
        lowered = learn(fitting)
        cut = threshold_at_fpr(margins(lowered, table.X[calibration]), task.fpr)
        # The rows of most weight are the likeliest to be attacked, and the budgets take turns.
        by_luck = np.argsort(rng.exponential(size=len(malicious)) / task.weights[malicious])
        attacked = malicious[by_luck[: ATTACKED_BINARY if task.binary else ATTACKED_NUMERIC]]
        attacker = replace(task, budget=task.budgets[done % len(task.budgets)])
        examples.append(evasions(attacker, lowered, table.X[attacked], cut, effort=EFFORT))
    return Fit(learn(np.arange(len(table))))


METHODS = [
    Method(kind, title, partial(fit, kind), rank=2, takes_emphasis=True, trees=kind != "mlp")
    for kind, title in _TITLES.items()
]
