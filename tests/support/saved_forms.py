"""One small model of each lowered form, over the columns a, b and c."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from redan.models.forms import (
    Argmax,
    Blend,
    Chain,
    Dense,
    Forest,
    Hmm,
    Kernel,
    Layer,
    Likeness,
    Linear,
    Link,
    Lowered,
    Lstm,
    Neighbours,
    Pool,
    Step,
)
from redan.models.forms.preprocessed import Argument, Preprocessed, Stage
from redan.models.saved import Model
from redan.rules.expressions import Polyline

NAMES = ("a", "b", "c")
SIGMOID = Link((Step("sigmoid"),))
ROWS = np.array([[0, 0, 0], [1, 0, 1], [0, 1, 0], [1, 1, 1], [2.5, -1, 0.25]])


def small_models():
    layer = Layer(np.array([[1.0, -2.0], [-1.5, 1.0], [0.5, 0.25]]), np.array([-0.25, 0.125]))
    relu = Layer(layer.weights, layer.bias, "relu", 0.125)
    dense = Dense((relu, Layer(np.array([[1.0], [-2.0]]), np.array([0.5]))), centre=np.ones(3))
    forest = Forest(
        width=3,
        roots=np.array([0, 3], np.int32),
        feature=np.array([0, -1, -1, 2, -1, -1], np.int32),
        threshold=np.array([0.5, 0, 0, 0.5, 0, 0]),
        missing_left=np.array([True, False, False, False, False, False]),
        left=np.array([1, -1, -1, 4, -1, -1], np.int32),
        right=np.array([2, -1, -1, 5, -1, -1], np.int32),
        value=np.array([0, -1.0, 2.0, 0, -0.5, 0.75]),
        bias=0.25,
    )
    table = Link((Step("table", xs=(-1.0, 0.0, 4.0), ys=(0.0, 0.5, 1.0)),))
    blend = Blend((Lowered(forest, SIGMOID), Lowered(dense, table)), np.array([0.25, 0.75]))
    points = np.array([[0.0, 0, 0], [1, 0, 1], [0, 1, 0], [1, 1, 0.5]])
    sizes = (np.ones(3), 2.0, 1e-13)
    near = Likeness(
        sparse.csr_array(2 * points.T), -(points**2).sum(axis=1), np.zeros(3), -np.ones(3), *sizes
    )
    moves, emits = np.array([[0.75, 0.25], [0.5, 0.5]]), np.array([[0.5, 0.25, 0.25], [0.125, 0.125, 0.75]])
    chains = Chain(moves[0], moves, emits), Chain(moves[1], moves[::-1], emits[:, [1, 2, 0]])
    gates = np.linspace(-1, 1, 32).reshape(4, 8)
    steps = np.array([[2], [0], [1]]), np.ones((3, 1)), np.zeros((3, 1))
    lstm = Lstm(2 * gates[:1], gates[1:3], gates[3], np.array([3.0, -1.0]), -0.75, *steps, 3)
    same = Argument(sparse.csr_array(np.eye(3)), np.zeros(3), 1e-15, np.zeros(3))
    curve = Polyline(np.array([0.0, 0.5, 2.0]), np.array([0.0, 0.75, 1.0]))
    stage = Stage((same,), np.zeros(3), 1e-15, np.zeros(3), "log1p(abs(x))", (curve,))
    forms = {
        "preprocessed": Lowered(Preprocessed(3, np.arange(3), (stage,), np.arange(3, 6), dense), SIGMOID),
        "hmm": Lowered(Hmm(*chains, np.arange(3), 3), SIGMOID),
        "lstm": Lowered(lstm, SIGMOID),
        "kernel": Lowered(Kernel(near, np.array([-1.0, 2.0, -1.0, 0.5]), 0.125), SIGMOID),
        "neighbours": Lowered(Neighbours(replace(near, square=np.zeros(3)), points[:, 0] > 0, 3)),
        "linear": Lowered(Linear(layer), SIGMOID, fill=np.array([0.0, 1.0, 0.5])),
        "forest": Lowered(forest, SIGMOID),
        "dense": Lowered(dense, SIGMOID),
        "blend": Lowered(blend),
        "argmax": Lowered(Argmax(((Lowered(forest), Lowered(dense)), (Lowered(Linear(layer)),))), SIGMOID),
        "pool": Lowered(Pool((forest, dense), np.array([0.0, 0.25]), np.array([1, 3]), "vote", quorum=2)),
    }
    return {name: Model(form, NAMES, 0.5, f"a small {name}", {"kind": name}) for name, form in forms.items()}
