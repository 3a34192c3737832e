"""Fitting scikit-learn's classifiers and those with its interface, and converting its networks."""

import inspect
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix, to_csr
from redan.models.forms import Dense, Layer
from redan.training.traffic import rows_by_weight

if TYPE_CHECKING:
    from sklearn.neural_network import MLPClassifier


class Estimator(Protocol):
    def fit(self, X: Matrix, y: Ints) -> object: ...


EstimatorT = TypeVar("EstimatorT", bound=Estimator)


def fit_estimator(estimator: EstimatorT, X: Matrix, y: Ints, weights: Floats | None = None) -> EstimatorT:
    """Fit and return the estimator. Ctrl-C is raised: scikit-learn's networks would only stop early.

    One that takes no `weights` gets as many rows, drawn by weight.
    """
    weighted = {}
    if weights is not None and np.ptp(weights) > 0:
        if "sample_weight" in inspect.signature(estimator.fit).parameters:
            weighted["sample_weight"] = weights / weights.mean()
        else:
            # One row of each class stays, however light.
            firsts = np.unique(y, return_index=True)[1]
            rows = np.r_[firsts, rows_by_weight(weights, len(y), np.random.default_rng(0))]
            X, y = X[rows], y[rows]
    # The limits on iterations are deliberate, and the held-out figures say whether they were enough.
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "Training interrupted")
        try:
            estimator.fit(X, y, **weighted)
        except UserWarning:
            raise KeyboardInterrupt from None
    return estimator


def library_csr(X: Matrix, dtype: DTypeLike) -> Matrix:
    """CSR with the 32-bit indices that scikit-learn's trees insist on."""
    X = to_csr(X, dtype)
    return sparse.csr_matrix((X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), shape=X.shape)


def new_network(
    hidden: Sequence[int], seed: int | np.random.RandomState, **settings: object
) -> "MLPClassifier":
    """A ReLU network that is not yet fitted. `settings` are further parameters of `MLPClassifier`."""
    from sklearn.neural_network import MLPClassifier

    return MLPClassifier(tuple(hidden), random_state=seed, **settings)


def train_steps(
    network: "MLPClassifier", X: Matrix, y: Ints, *, steps: int, batch_size: int, min_epochs: int = 1
) -> "MLPClassifier":
    """Fit the network in place for about `steps` updates, in whole epochs, and return it."""
    batch_size = min(batch_size, len(y))
    network.set_params(
        batch_size=batch_size, max_iter=max(min_epochs, math.ceil(steps * batch_size / len(y)))
    )
    return fit_estimator(network, X, y)


def dense_form(network: "MLPClassifier") -> Dense:
    """A copy of a fitted two-class ReLU network as a form, whose margin is the logit of class 1."""
    *hidden, output = (
        (weights.astype(np.float64), bias.astype(np.float64))
        for weights, bias in zip(network.coefs_, network.intercepts_, strict=True)
    )
    return Dense((*(Layer(weights, bias, "relu") for weights, bias in hidden), Layer(*output)))
