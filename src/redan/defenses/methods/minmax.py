"""Min-max adversarial training of a ReLU network: a gradient attack edits every batch's malicious rows.

After "Adversarial Deep Learning for Robust Detection of Binary Encoded Malware", with a budget.
"""

import math
from itertools import pairwise

import numpy as np

from redan.defenses.adam import F32, Singles, adam_step, bias_corrected
from redan.defenses.bits import Bits
from redan.defenses.certified import as_layers
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Dense, Layer
from redan.models.forms.backprop import backward, forward, input_gradient

COLUMNS = 768
BATCH = 128
STEPS = 2_500
LEARNING_RATE = 0.003
WEIGHT_DECAY = 0.1
# The share of training over which the attacker's budget grows to the full one.
WARM_UP = 0.3
# The most gradients that one attack takes. Its edits are shared among them.
MAX_GRADIENTS = 10


def fit(task: Task, hidden: tuple[int, ...] = (128, 64)) -> Fit:
    """Train a network with these hidden layers by Adam, on the logistic loss."""
    bits = Bits.of(task, COLUMNS)
    attackers = [bits.against(task.threat, budget) for budget in task.budgets]
    rng = np.random.default_rng(task.seed)
    # He initialisation.
    matrices = [
        np.vstack([rng.normal(0, np.sqrt(2 / inputs), (inputs, units)), np.zeros(units)]).astype(F32)
        for inputs, units in pairwise((len(bits.kept), *hidden, 1))
    ]
    layers = as_layers(matrices)
    moments = [np.zeros((2, matrix.size), F32) for matrix in matrices]
    steps = STEPS // 3 if task.trial else STEPS
    for step, rows in enumerate(bits.batches(steps, BATCH, rng)):
        elapsed = (step + 0.5) / steps
        X, y = bits.X[rows].toarray(), bits.y[rows]
        attacker = attackers[step % len(attackers)]
        X = np.vstack([X, _adversarial_rows(layers, X[y == 1], attacker, share=min(1, elapsed / WARM_UP))])
        y = np.concatenate([y, y[y == 1]])

        activations = forward(layers, X)
        # The sigmoid, in a form that cannot overflow.
        probability = 0.5 + 0.5 * np.tanh(activations[-1] / 2)
        errors = backward(layers, activations, ((probability - y[:, None]) / len(y)).astype(F32))
        # The rate falls to zero over the second half.
        rate = bias_corrected(LEARNING_RATE * min(1, 2 * (1 - elapsed)), step)
        for matrix, inputs, error, (mean, square) in zip(
            matrices, activations[:-1], errors, moments, strict=True
        ):
            gradient = np.vstack([inputs.T @ error, error.sum(axis=0)])
            adam_step(matrix.ravel(), gradient.ravel(), mean, square, F32(rate), F32(1 - WEIGHT_DECAY * rate))
        task.progress("Training", step + 1, steps)
    return Fit(bits.widened(Dense(as_layers([matrix.astype(float) for matrix in matrices]))))


def _adversarial_rows(layers: tuple[Layer, ...], X: Singles, bits: Bits, share: float) -> Singles:
    """The rows after `share` of the budget has gone greedily on the flips of most gain per unit of price."""
    price = np.where(X == 0, bits.add, bits.remove).astype(F32)
    costless = price == 0
    budget_left = np.full(len(X), share * bits.budget + 1e-6)
    edits = max(bits.edits, 1)
    for edit in range(edits):
        if edit % math.ceil(edits / MAX_GRADIENTS) == 0:
            # How far each flip would lower the margin.
            gain = input_gradient(layers, X) * (2 * X - 1)
            X = np.where(costless & (gain > 0), 1 - X, X)
        affordable = (price <= budget_left[:, None]) & ~costless
        worth = np.where(affordable, gain / np.maximum(price, 1e-30), 0)
        rows = np.flatnonzero(worth.max(axis=1) > 0)
        columns = worth[rows].argmax(axis=1)
        budget_left[rows] -= price[rows, columns]
        X[rows, columns] = 1 - X[rows, columns]
        price[rows, columns] = np.inf
    return X


METHODS = [Method("min-max", "network with min-max training", fit, suits=("binary",), rank=2)]
