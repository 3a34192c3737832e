"""The guard's baseline, after "MalProtect: Stateful Defense Against Adversarial Query Attacks in ML-based
Malware Detection": six indicators of each query against the history, and a small network that weighs them.

It is for 0/1 features, and needs the training rows. The paper's code was not at hand, so the indicators'
scaling and the networks' sizes are ours.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from redan.attacks.meter import Grant, Meter
from redan.attacks.query import query_attack
from redan.core.arrays import Bools, Floats, Matrix, to_dense
from redan.core.stats import threshold_at_fpr
from redan.training.estimators import fit_estimator

HISTORY = 10_000
# The training rows that the autoencoder and the means are taken from, and those attacked in simulation.
SAMPLED, ATTACKED = 2_000, 100


class MalProtect:
    """`flags` is the bare model. `traffic` holds its training rows with their repeats, in random order."""

    def __init__(self, flags: Callable[[Matrix], Bools], traffic: Matrix, grant: Grant) -> None:
        from sklearn.neural_network import MLPClassifier, MLPRegressor
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        self._flags, X = flags, to_dense(traffic[:SAMPLED], np.float32)
        self._coder = fit_estimator(
            MLPRegressor(hidden_layer_sizes=(64, 16, 64), max_iter=30, random_state=grant.seed), X, X
        )
        shared, self._active = float((X @ X.T).mean()), float(X.sum(axis=1).mean())
        self._shared, self._distance, self._loss = shared, 2 * (self._active - shared), self._losses(X).max()
        self.forget()

        normal, attacks = [], []

        def target(rows: Matrix) -> Floats:
            attacks.append(self.indicators(rows))
            return flags(rows).astype(np.float64)

        malware = traffic[np.flatnonzero(flags(traffic))]
        for half in (0, 1):
            normal.append(self.indicators(traffic[half::2]))
            victims = malware[half * ATTACKED : (half + 1) * ATTACKED]
            query_attack(Meter(target, 0.5, grant.threat, victims, 500), grant, gray=bool(half))
            self.forget()
        seen = np.vstack([*normal, *attacks])
        network = make_pipeline(
            StandardScaler(), MLPClassifier((32, 16), max_iter=60, random_state=grant.seed)
        )
        self._judge = fit_estimator(network, seen, np.arange(len(seen)) >= traffic.shape[0])
        passed = ~np.concatenate([flags(traffic[half::2]) for half in (0, 1)])
        self._ordinary = self._judge.predict_proba(np.vstack(normal)[passed])[:, 1]
        self.threshold = 0.5

    def held_to(self, fpr: float) -> "MalProtect":
        """A copy whose threshold flagged this share of the simulated traffic that the model passed."""
        twin = self.copy()
        twin.threshold = threshold_at_fpr(self._ordinary, fpr)
        return twin

    def copy(self) -> "MalProtect":
        twin = copy.copy(self)
        twin._codes, twin._past = self._codes.copy(), self._past.copy()
        return twin

    def forget(self) -> None:
        # For each of the last queries: its packed cells, and its number of features and its loss.
        self._codes = np.zeros((-(-self._coder.n_features_in_ // 64), HISTORY), np.uint64)
        self._past, self._count = np.zeros((2, HISTORY)), 0

    def flagged(self, X: Matrix) -> Bools:
        return self._flags(X) | (self._judge.predict_proba(self.indicators(X))[:, 1] > self.threshold)

    def indicators(self, X: Matrix) -> Floats:
        """The six for each row, which then joins the history."""
        X = to_dense(X, np.float32)
        codes = np.packbits(np.pad(X == 1, ((0, 0), (0, -X.shape[1] % 64))), axis=1).view(np.uint64)
        own, found = np.column_stack([X.sum(axis=1), self._losses(X)]), np.zeros((len(X), 6))
        for row, code in enumerate(codes):
            if held := min(self._count, HISTORY):
                past = self._past[:, :held]
                shared = np.bitwise_count(self._codes[:, :held] & code[:, None]).sum(axis=0, dtype=np.int32)
                found[row, 0] = 1 - (own[row, 0] + (past[0] - 2 * shared).min()) / self._distance
                found[row, 1] = _excess(shared.max(), self._shared)
                found[row, 4:] = _excess(own[row], past.mean(axis=1) + 3 * past.std(axis=1))
            self._codes[:, self._count % HISTORY], self._past[:, self._count % HISTORY] = code, own[row]
            self._count += 1
        found[:, 2:4] = _excess(own, np.array([self._active, self._loss]))
        return np.clip(found, 0, 1)

    def _losses(self, X: Any) -> Floats:
        return ((self._coder.predict(X) - X) ** 2).mean(axis=1)


def _excess(value: Any, reference: Any) -> Any:
    return (value - reference) / np.maximum(reference, 1e-12)
