"""Small synthetic models of every form, and the slow twin of the bit search."""

import numpy as np

from redan.faults.search import Flip
from redan.faults.target import fault_target
from redan.models.forms import Blend, Chain, Dense, Forest, Hmm, Layer, Linear, Link, Lowered, Lstm, Step
from redan.models.saved import Model

WIDTH = 6


def rows(seed=0, count=150, binary=True, width=WIDTH):
    rng = np.random.default_rng(seed)
    X = (rng.random((count, width)) < 0.4) * (1.0 if binary else rng.normal(size=(count, width)))
    sums = X @ rng.normal(size=width) + X[:, 0] * X[:, 1] + 0.3 * rng.normal(size=count)
    return X, (sums > np.median(sums)).astype(np.int8)


def _layer(rng, inputs, units, *activation):
    return Layer(
        rng.normal(size=(inputs, units)) / inputs**0.5, 0.5 + 0.3 * rng.normal(size=units), *activation
    )


def _forest(rng, trees=4):
    """Full trees of depth 2."""
    node = np.arange(7 * trees)
    inner, first = node % 7 < 3, node - node % 7
    left = np.where(inner, first + 2 * (node % 7) + 1, -1).astype(np.int32)
    feature = np.where(inner, rng.integers(WIDTH, size=len(node)), -1).astype(np.int32)
    threshold, value = rng.uniform(0.05, 0.9, len(node)), rng.normal(size=len(node))
    roots = np.arange(trees, dtype=np.int32) * 7
    return Forest(
        WIDTH, roots, feature, threshold, node % 2 == 0, left, np.where(inner, left + 1, left), value, 0.013
    )


def _chain(rng, states=3):
    # Many probabilities are near 0, as in trained models.
    def chances(*shape):
        drawn = np.maximum(rng.dirichlet(np.full(shape[-1], 0.4), shape[:-1]), 1e-10)
        return drawn / drawn.sum(axis=-1, keepdims=True)

    return Chain(chances(states), chances(states, states), chances(states, WIDTH))


def form_of(kind, seed=0):
    rng = np.random.default_rng(seed)
    if kind in ("linear", "pieces"):
        return Linear(_layer(rng, WIDTH, 1 if kind == "linear" else 3))
    if kind == "relu":
        return Dense((_layer(rng, WIDTH, 4, "relu"), _layer(rng, 4, 3, "relu"), _layer(rng, 3, 1)))
    if kind == "curved":
        hidden = _layer(rng, WIDTH, 3, "tanh"), _layer(rng, 3, 3, "relu", 0.1), _layer(rng, 3, 2, "sigmoid")
        return Dense((*hidden, _layer(rng, 2, 1)))
    if kind == "kernel":
        from sklearn.svm import SVC

        from redan.models.load import as_detector

        return as_detector(SVC().fit(*rows(seed, 20, binary=False))).lower().form
    if kind == "forest":
        return _forest(rng)
    if kind == "hmm":
        return Hmm(_chain(rng), _chain(rng), np.arange(WIDTH), WIDTH)
    if kind == "lstm":
        weights = (rng.normal(size=shape) for shape in ((1, 12), (3, 12), 12, 3))
        return Lstm(
            *weights, 0.1, np.arange(WIDTH)[:, None], np.ones((WIDTH, 1)), np.zeros((WIDTH, 1)), WIDTH
        )
    members = (Lowered(form_of(own, seed), Link((Step("sigmoid"),))) for own in ("linear", "forest"))
    return Blend(tuple(members), np.array([0.6, 0.4]))


def world(kind, seed=0, binary=True):
    """A model, rows, and labels that it gets mostly right."""
    form, X = form_of(kind, seed), rows(seed, binary=binary)[0]
    margins = form.margin(X)
    distinct = np.unique(margins)
    threshold = float(distinct[len(distinct) // 2 - 1 : len(distinct) // 2 + 1] @ [0.37, 0.63])
    y = (margins > threshold) ^ (np.random.default_rng(seed).random(len(X)) < 0.1)
    return Model(Lowered(form), None, threshold, kind, probability=False), X, y.astype(np.int8)


def subject(kind, seed=0, binary=True):
    model, X, y = world(kind, seed, binary)
    return fault_target(model.detector(), X, y, [f"f{k}" for k in range(WIDTH)], model.threshold)


def brute_force(search, state):
    """The damage of every candidate, each by a fresh evaluation; None where it is not finite."""
    found = []
    for at in search.tensor_ids:
        for index in range(state.memory[at].bits.size):
            for bit in range(search.bits):
                memory = list(state.memory)
                memory[at] = memory[at].flipped(index, bit)
                errors = search.target.errors(search.target.run(memory).margin)
                finite = np.isfinite(memory[at].values).all()
                found.append(
                    (Flip(at, index, bit), int(search.damage(*errors, state.errors[0])) if finite else None)
                )
    return found
