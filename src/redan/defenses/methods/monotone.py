"""Boosted trees whose score no permitted edit can lower, at any budget.

The price is every column that the attacker can move both ways, and all the evidence that a row is benign.
"""

from dataclasses import replace

import numpy as np

from redan.core.arrays import take_columns, to_dense
from redan.core.errors import InputError
from redan.defenses.bits import Bits
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Lowered
from redan.models.forms.base import filled
from redan.models.load import as_detector
from redan.training.prepare import bounded, fill_values

COLUMNS = 512
CELLS = 2**25


def fit(task: Task) -> Fit:
    from sklearn.ensemble import HistGradientBoostingClassifier

    table, threat = task.table, task.threat
    one_way = np.intersect1d(np.flatnonzero((threat.increase ^ threat.decrease) | threat.frozen), task.inputs)
    if not len(one_way):
        raise InputError(
            f"Under {threat.source} every column can move both ways or is derived, so no monotone model "
            "exists. Choose another --method."
        )
    kept = Bits.of(replace(task, inputs=one_way), COLUMNS).kept if task.binary else one_way
    fill = fill_values(table.X, table.zero_one, apart=False)
    rows = np.sort(np.random.default_rng(task.seed).permutation(len(table))[: CELLS // len(kept)])
    learner = HistGradientBoostingClassifier(
        learning_rate=0.3 if task.trial else 0.15,
        max_iter=40 if task.trial else 100,
        min_samples_leaf=5,
        l2_regularization=1.0,
        monotonic_cst=threat.increase[kept].astype(int) - threat.decrease[kept],
        early_stopping=False,
        random_state=task.seed,
    )
    learner.fit(to_dense(bounded(take_columns(filled(table.X[rows], fill), kept))), np.asarray(table.y)[rows])
    return Fit(Lowered(as_detector(learner).lower().form.remap(kept, len(fill)), fill=fill))


METHODS = [Method("monotone", "monotone trees", fit, competes=("binary",), trees=True)]
