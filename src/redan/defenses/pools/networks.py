"""Small networks, their perturbed students, and one network that answers as the most confident of four."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from redan.core.arrays import Floats, Matrix
from redan.models.forms import Dense, Layer
from redan.training.fit import fitted

BATCH = 128
# A fit takes about this many steps, and a student's retraining up to ROUNDS rounds of a tenth of them.
STEPS, ROUNDS = 400, 5
# A student has recovered once it is this close to its teacher's accuracy.
RECOVERED = 0.005


def trained(X: Matrix, y: Any, hidden: tuple[int, ...], seed: int) -> Any:
    """A fitted `MLPClassifier` that later fits carry on from."""
    from sklearn.neural_network import MLPClassifier

    network = MLPClassifier(
        hidden, learning_rate_init=0.003, n_iter_no_change=10**6, warm_start=True, random_state=seed
    )
    return carried_on(network, X, y, STEPS, epochs=3)


def carried_on(network: Any, X: Matrix, y: Any, steps: int, epochs: int = 1) -> Any:
    """The network itself, after about `steps` more steps and at least `epochs` passes."""
    batch = min(BATCH, len(y))
    network.set_params(batch_size=batch, max_iter=max(epochs, math.ceil(steps * batch / len(y))))
    return fitted(network, X, y)


def student(
    teacher: Any, noise: Callable[[Floats], Floats], X: Matrix, y: Any, check: tuple[Matrix, Any], seed: int
) -> Any:
    """A copy with noise on its parameters, retrained until its accuracy on `check` recovers or stalls."""
    pupil = copy.deepcopy(teacher).set_params(random_state=seed)
    for values in (*pupil.coefs_, *pupil.intercepts_):
        values += noise(values)
    goal, before = _accuracy(teacher, *check) - RECOVERED, -1.0
    for _ in range(ROUNDS):
        now = _accuracy(carried_on(pupil, X, y, STEPS // 10), *check)
        if now >= goal or now <= before:
            break
        before = now
    return pupil


def _accuracy(network: Any, X: Matrix, y: Any) -> float:
    return float(np.mean(network.predict(X) == y))


def form_of(network: Any) -> Dense:
    """Its margin is the logit of malicious."""
    pairs = zip(network.coefs_, network.intercepts_, strict=True)
    *inner, last = ((weights.astype(np.float64), bias.astype(np.float64)) for weights, bias in pairs)
    return Dense((*(Layer(*pair, "relu") for pair in inner), Layer(*last)))


def most_confident(networks: Sequence[Dense]) -> Dense:
    """One network with the verdict of whichever of four, all of one depth, has the largest logit in size.

    That logit is positive exactly when the highest and the lowest add up to more than 0. Both are ReLU
    functions of the four, so the committee is searched and proven as any network is.
    """
    first, *rest = zip(*(network.layers for network in networks), strict=True)
    joined = [(np.hstack([layer.weights for layer in first]), first)]
    joined += [(block_diag(*(layer.weights for layer in level)), level) for level in rest]
    *inner, (weights, bias) = ((w, np.concatenate([layer.bias for layer in level])) for w, level in joined)
    pairs, (high, low) = _ordering(*np.eye(4).reshape(2, 2, 4))
    finals, (highest, lowest) = _ordering(np.array([high[0], low[0]]), np.array([high[1], low[1]]))
    return Dense(
        (
            *(Layer(*pair, "relu") for pair in inner),
            Layer(weights @ pairs, bias @ pairs, "relu"),
            Layer(finals, np.zeros(finals.shape[1]), "relu"),
            Layer((highest[0] + lowest[1])[:, None], np.zeros(1)),
        )
    )


def _ordering(a: Floats, b: Floats) -> tuple[Floats, tuple[Floats, Floats]]:
    """For linear functions a[k] and b[k], a ReLU layer, and how to read each pair's maximum and minimum."""
    units = np.vstack([a + b, -a - b, a - b, b - a]).T
    high, low = (np.kron([1, -1, sign, sign], np.eye(len(a))) / 2 for sign in (1, -1))
    return units, (high, low)
