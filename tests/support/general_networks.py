"""Small random networks whose units have activations of every kind."""

import numpy as np

from redan.models.forms import SINGLE, Dense, Layer, Lowered
from redan.models.forms.activations import NAMES, SHAPES

TOTAL = tuple(name for name in NAMES if SHAPES[name].least_input == -np.inf and name != "code")


def mixed_network(rng, sample, names=TOTAL, units=8, precision=SINGLE):
    """Two hidden layers, whose units draw their activations from `names`. `sample` sets the inputs' scale."""

    def drawn():
        return tuple(map(str, rng.choice(names, units)))

    weights = rng.normal(size=(sample.shape[1], units)) / (sample.std(axis=0)[:, None] + 0.1) / 4
    first = Layer(weights, rng.normal(size=units) / 2 - sample.mean(axis=0) @ weights, drawn(), 0.1)
    second = Layer(rng.normal(size=(units, units)) / 3, rng.normal(size=units) / 2, drawn())
    return Lowered(Dense((first, second, Layer(rng.normal(size=(units, 1)), np.zeros(1))), precision))


def in_float32(form, X):
    """The margin as a library would compute it."""
    values = X.astype(np.float32)
    for layer in form.layers:
        sums = values @ layer.weights.astype(np.float32) + layer.bias.astype(np.float32)
        values = layer.activate(sums).astype(np.float32)
    return values[:, 0].astype(np.float64)
