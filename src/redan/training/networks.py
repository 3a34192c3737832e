"""Multilayer perceptrons: scikit-learn trains them with Adam, and `dense_form` converts them."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from redan.core.arrays import Ints, Matrix
from redan.models.forms import Dense, Layer
from redan.training.estimators import fitted

if TYPE_CHECKING:
    from sklearn.neural_network import MLPClassifier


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
    return fitted(network, X, y)


def dense_form(network: "MLPClassifier") -> Dense:
    """A copy of a fitted two-class ReLU network as a form, whose margin is the logit of class 1."""
    *hidden, output = (
        (weights.astype(np.float64), bias.astype(np.float64))
        for weights, bias in zip(network.coefs_, network.intercepts_, strict=True)
    )
    return Dense((*(Layer(weights, bias, "relu") for weights, bias in hidden), Layer(*output)))
