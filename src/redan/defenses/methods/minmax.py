"""Min-max adversarial training: a network that meets a fresh gradient attack in every batch.

After "Adversarial Deep Learning for Robust Detection of Binary Encoded Malware", with a budget.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from redan.defenses.bits import Bits
from redan.defenses.descent import F, adam
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Dense, Layer

COLUMNS = 768
BATCH = 128
STEPS = 2_500
# The attack takes a new gradient at most this often.
GRADIENTS = 10


def fit(task: Task, hidden: tuple[int, ...] = (128, 64)) -> Fit:
    bits, rng = Bits.of(task, COLUMNS), np.random.default_rng(task.seed)
    # Each layer's last row is its bias.
    layers = [
        np.vstack([rng.normal(0, np.sqrt(2 / inputs), (inputs, units)), np.zeros(units)]).astype(F)
        for inputs, units in pairwise((len(bits.kept), *hidden, 1))
    ]
    averages = [np.zeros((2, layer.size), F) for layer in layers]
    steps = STEPS // 3 if task.trial else STEPS
    for step, rows in enumerate(bits.batches(steps, BATCH, rng)):
        X, y, time = bits.X[rows].toarray(), bits.y[rows], (step + 0.5) / steps
        X = np.vstack([X, _attacked(layers, X[y == 1], bits, min(1, time / 0.3))])
        y = np.concatenate([y, y[y == 1]])
        values = _forward(layers, X)
        errors = _backward(
            layers, values, ((0.5 + 0.5 * np.tanh(values[-1] / 2) - y[:, None]) / len(y)).astype(F)
        )
        rate = 0.003 * min(1, 2 * (1 - time)) * np.sqrt(1 - 0.995 ** (step + 1)) / (1 - 0.9 ** (step + 1))
        for layer, inputs, error, (mean, square) in zip(layers, values, errors, averages, strict=False):
            slope = np.vstack([inputs.T @ error, error.sum(axis=0)])
            adam(layer.ravel(), slope.ravel(), mean, square, F(rate), F(1 - 0.1 * rate))
        task.progress("Training", step + 1, steps)
    *inner, last = (layer.astype(float) for layer in layers)
    form = Dense((*(Layer(layer[:-1], layer[-1], "relu") for layer in inner), Layer(last[:-1], last[-1])))
    return Fit(bits.widened(form))


def _forward(layers: list[Any], X: Any) -> list[Any]:
    """The input of each layer, then the margin."""
    values = [X]
    for layer in layers:
        sums = values[-1] @ layer[:-1] + layer[-1]
        values.append(sums if layer is layers[-1] else np.maximum(sums, 0))
    return values


def _backward(layers: list[Any], values: list[Any], error: Any) -> list[Any]:
    """The gradient at each layer's sums, given that at the margin."""
    errors = [error]
    for layer, inputs in zip(layers[:0:-1], values[-2:0:-1], strict=True):
        errors.insert(0, errors[0] @ layer[:-1].T * (inputs > 0))
    return errors


def _attacked(layers: list[Any], X: Any, bits: Bits, share: float) -> Any:
    """The rows after `share` of the budget has gone on the edits that the gradient favours."""
    price = np.where(X == 0, bits.add, bits.remove).astype(F)
    rows, left, costless = np.arange(len(X)), np.full(len(X), share * bits.budget + 1e-6), price == 0
    for edit in range(max(bits.edits, 1)):
        if edit % -(-max(bits.edits, 1) // GRADIENTS) == 0:
            values = _forward(layers, X)
            gain = _backward(layers, values, np.ones_like(values[-1]))[0] @ layers[0][:-1].T * (2 * X - 1)
            X = np.where(costless & (gain > 0), 1 - X, X)
        worth = np.where((price <= left[:, None]) & ~costless, gain / np.maximum(price, 1e-30), 0)
        best = worth.argmax(axis=1)
        at = rows[worth[rows, best] > 0], best[worth[rows, best] > 0]
        left[at[0]] -= price[at]
        X[at], price[at] = 1 - X[at], np.inf
    return X


METHODS = [Method("min-max", "network with min-max training", fit, suits=("binary",), rank=2)]
