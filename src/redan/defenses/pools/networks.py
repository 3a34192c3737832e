"""The networks of the moving-target defenses: teachers, noisy students, and Morphence's committee of four."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import block_diag

from redan.core.arrays import Floats, Ints, Matrix
from redan.models.forms import Dense, Layer
from redan.training.estimators import new_network, train_steps

if TYPE_CHECKING:
    from sklearn.neural_network import MLPClassifier

BATCH = 128
# A fit takes about this many steps, and a student's retraining up to ROUNDS rounds of a tenth of them.
STEPS = 400
ROUNDS = 5
# A student has recovered once it is this close to its teacher's accuracy.
RECOVERED = 0.005


def train_network(X: Matrix, y: Ints, hidden: tuple[int, ...], seed: int) -> "MLPClassifier":
    """A fitted network that never stops early, and that later fits carry on from."""
    network = new_network(hidden, seed, learning_rate_init=0.003, n_iter_no_change=10**6, warm_start=True)
    return train_steps(network, X, y, steps=STEPS, batch_size=BATCH, min_epochs=3)


def student(
    teacher: "MLPClassifier",
    noise: Callable[[Floats], Floats],
    training: tuple[Matrix, Ints],
    validation: tuple[Matrix, Ints],
    seed: int,
) -> "MLPClassifier":
    """A copy with `noise` on its parameters, retrained until its validation accuracy recovers or stalls."""
    network = copy.deepcopy(teacher).set_params(random_state=seed)
    for values in (*network.coefs_, *network.intercepts_):
        values += noise(values)
    goal = teacher.score(*validation) - RECOVERED
    previous = -1.0
    for _ in range(ROUNDS):
        accuracy = train_steps(network, *training, steps=STEPS // 10, batch_size=BATCH).score(*validation)
        if accuracy >= goal or accuracy <= previous:
            break
        previous = accuracy
    return network


def most_confident(networks: Sequence[Dense]) -> Dense:
    """One network with the verdict of whichever of four, all of one depth, has the largest logit in size.

    That logit is positive exactly when the highest and the lowest add up to more than 0. Both are ReLU
    functions of the four, so the committee is searched and proven as any network is.
    """
    # The four networks side by side, as one with four outputs.
    levels = list(zip(*(network.layers for network in networks), strict=True))
    weights = [np.hstack([layer.weights for layer in levels[0]])]
    weights += [block_diag(*(layer.weights for layer in level)) for level in levels[1:]]
    biases = [np.concatenate([layer.bias for layer in level]) for level in levels]
    hidden = [Layer(own, bias, "relu") for own, bias in zip(weights[:-1], biases[:-1], strict=True)]

    # A tournament: logits 0 and 2 meet, and 1 and 3; then the two winners, and the two losers.
    logits = np.eye(4)
    first_round, winners, losers = _max_and_min(logits[:2], logits[2:])
    second_round, maxima, minima = _max_and_min(
        np.array([winners[0], losers[0]]), np.array([winners[1], losers[1]])
    )
    highest, lowest = maxima[0], minima[1]
    return Dense(
        (
            *hidden,
            Layer(weights[-1] @ first_round, biases[-1] @ first_round, "relu"),
            Layer(second_round, np.zeros(second_round.shape[1]), "relu"),
            Layer((highest + lowest)[:, None], np.zeros(1)),
        )
    )


def _max_and_min(a: Floats, b: Floats) -> tuple[Floats, Floats, Floats]:
    """A ReLU layer, and the weights on its units that give the maximum and minimum of each a[k] and b[k].

    a[k] and b[k] are linear functions. Their maximum is (a + b + |a - b|) / 2.
    """
    units = np.vstack([a + b, -a - b, a - b, b - a]).T
    maximum, minimum = (np.kron([1, -1, sign, sign], np.eye(len(a))) / 2 for sign in (1, -1))
    return units, maximum, minimum
