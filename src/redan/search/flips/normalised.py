"""A linear model or a ReLU network on normalised 0/1 rows, such as TF-IDF vectors, as a plain ReLU network.

Both are positively homogeneous: N * model(u / N) is the same model on u, with each bias multiplied by N. So
the verdict is the sign of a network that also carries the norm N. A power of the norm is a sum over the set
bits, plus a term for each pair of bits that share a column, as hashed tokens may. Its root is taken by
ReLUs along chords. The chords' error and the library's rounding are taken off the margin, so that every
evasion of the model is one of this network.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Matrix, selector, to_csr, to_dense
from redan.models.forms import Dense, Forest, Layer, Linear, Lowered, Preprocessed
from redan.search.problem import Problem

# The chords may move the margin by this much, unless their ends' logarithms would be closer than this.
_TOLERANCE, _LEAST_SPACING = 2e-3, 0.03
# Pairs of bits that share a column need a dense layer, of at most this many weights.
_MOST_PAIR_WEIGHTS = 2**24


def normalised_cells(lowered: Lowered) -> Matrix | None:
    """The matrix that takes a 0/1 row to the cells to normalise, if the model reads nothing but those.

    Trees may also read whole sums of bits, such as hashed counts, under no norm. All features are then cells.
    """
    form = lowered.form
    if not isinstance(form, Preprocessed) or lowered.fill is not None:
        return None
    stage, inner, read = form.stages[-1], form.inner, form.inputs
    if isinstance(inner, Forest):
        # A split on a bucket that no token fills has one child.
        read = read[inner.feature[(inner.feature >= 0) & (inner.left != inner.right)]]
    reads_only_norm = stage.norm in ("l1", "l2") and (read >= form.starts[-2]).all()
    is_plain = stage.keeps_zeros and not stage.absolute_error.any()
    if is_plain and isinstance(inner, Forest) and len(form.stages) == 1 and not stage.norm:
        bits = to_csr(selector(form.source, form.width))
        cells = sparse.hstack([bits, bits @ stage.arguments[0].weights], "csr")
        return cells if (np.abs(cells.data) == 1).all() else None
    cells = _cells_of_bits(form) if reads_only_norm and is_plain else None
    # Only a square has a term for each pair of bits that share a column.
    return None if cells is None or (stage.norm == "l1" and (cells != 0).sum(axis=0).max() > 1) else cells


def times_norm(problem: Problem, cells: Matrix) -> Problem | None:
    """The problem for the plain network. None for any other model."""
    assert problem.lowered is not None
    form = problem.lowered.form
    if not isinstance(form, Preprocessed) or not isinstance(form.inner, Linear | Dense):
        return None
    layers = form.inner.layers if isinstance(form.inner, Dense) else (form.inner.layer,)
    stage = form.stages[-1]
    is_homogeneous = all(layer.activation == "relu" for layer in layers[:-1]) and len(layers[-1].bias) == 1
    cut = problem.lowered.link.cuts(problem.threshold)[1]
    pairs = sparse.triu(cells @ cells.T, 1).tocoo()
    if not (is_homogeneous and np.isfinite(cut)) or pairs.nnz * form.width > _MOST_PAIR_WEIGHTS:
        return None
    # No normalised input is larger than 1.
    rounding = form.inner.slack(np.ones((1, form.inner.width)))[0]
    rounding += 4 * (stage.error + stage.arguments[0].error) * _gain(layers, np.ones(form.inner.width), 0.0)
    first = replace(
        layers[0], weights=cells[:, form.inputs - form.starts[-2]] @ layers[0].weights, gross=None
    )
    *hidden, last = first, *layers[1:]
    shifted = (*hidden, replace(last, bias=last.bias - cut - rounding))
    network = _network(shifted, cells, pairs, power=2 if stage.norm == "l2" else 1)
    return replace(
        problem, lowered=Lowered(network), score=lambda X: problem.score(X) - problem.threshold, threshold=0.0
    )


def _cells_of_bits(form: Preprocessed) -> Matrix | None:
    """The matrix that takes a 0/1 row to the cells to normalise, if earlier stages leave bits alone."""
    features = to_csr(selector(form.source, form.width))
    ends = form.features(np.outer([0.0, 1.0], np.ones(form.width)))
    for stage, start in zip(form.stages[:-1], form.starts, strict=False):
        outputs = to_csr(sum(abs(features) @ abs(each.weights) for each in stage.arguments) > 0)
        is_bit = outputs.sum(axis=0)
        if (
            stage.norm
            or (is_bit > 1).any()
            or (ends[:, start : start + stage.width] != [0 * is_bit, is_bit]).any()
        ):
            return None
        features = sparse.hstack([features, outputs], "csr")
    cells = to_csr(features @ form.stages[-1].arguments[0].weights)
    # A cell that is not 0 must be at least as large as one of its terms.
    sizes = abs(cells).tocsc()
    is_even = np.array_equal(
        sizes.data, np.repeat(to_dense(sizes.max(axis=0)).ravel(), np.diff(sizes.indptr))
    )
    return cells if cells.nnz and is_even and sizes.data.min() > 2 * form.stages[-1].least_norm else None


def _gain(layers: tuple[Layer, ...], inputs: Floats, biases: float) -> float:
    """The most that the margin moves if its inputs move this much, and each bias by that share of itself."""
    for layer in layers:
        inputs = inputs @ np.abs(layer.weights) + biases * np.abs(layer.bias)
    return float(inputs[0])


def _network(layers: tuple[Layer, ...], cells: Matrix, pairs: Matrix, power: int) -> Dense:
    """`layers`, with each bias multiplied by the norm of `row @ cells`."""
    first = layers[0]
    sums = (abs(cells) ** power).sum(axis=1)
    bias_gain = _gain(layers, np.zeros(len(sums)), 1.0)
    # Between knots whose logarithms are d apart, a chord is under the square root by less than d**2 / 31.
    spacing = float(np.clip(np.sqrt(31 * _TOLERANCE / max(bias_gain, 1e-9)), _LEAST_SPACING, 0.5))
    least, most = np.abs(cells.data).min() ** power, sums.sum() + 2 * np.abs(pairs.data).sum()
    knots = least * np.exp(spacing * np.arange(np.log(most / least) / spacing + 2 if power == 2 else 2))
    # The row of zeros gets the least norm: any positive one gives its verdict.
    slopes = np.r_[0.0, np.diff(knots ** (1 / power)) / np.diff(knots)]
    hinges = knots[:-1]

    # The first layer's sums pass through ReLUs lifted above 0, beside the norm's power.
    lift = np.maximum(-first.weights, 0).sum(axis=0)
    weights, bias = np.column_stack([first.weights, sums]), np.r_[lift, 0.0]
    count = len(lift)
    result = []
    if pairs.nnz:
        both = to_dense(selector(pairs.row, len(sums)) + selector(pairs.col, len(sums)))
        result.append(Layer(np.hstack([weights, both]), np.r_[bias, -np.ones(pairs.nnz)], "relu"))
        weights = np.vstack([np.eye(count + 1), np.outer(2 * pairs.data, np.arange(count + 1) == count)])
        bias = np.zeros(count + 1)
    weights = np.hstack([weights, -np.repeat(weights[:, -1:], len(hinges), axis=1)])
    result.append(Layer(weights, np.r_[bias, hinges], "relu"))

    # In terms of the last layer's units: the norm, and the next layer's sums without their biases.
    norm = np.r_[np.zeros(count), slopes[-1], np.diff(slopes)]
    norm_shift = knots[-1] ** (1 / power) - slopes[-1] * knots[-1]
    weights, shift = np.eye(len(norm), count), -lift
    for layer, following in pairwise(layers):
        bias = np.r_[layer.bias, 1.0]
        weights = np.pad(weights, ((0, 0), (0, 1))) + np.outer(norm, bias)
        result.append(Layer(weights, np.r_[shift, 0.0] + norm_shift * bias, "relu", layer.leak))
        weights, shift = np.pad(following.weights, ((0, 1), (0, 0))), np.zeros(len(following.bias))
        norm, norm_shift = 1.0 * (np.arange(len(bias)) == len(bias) - 1), 0.0
    bias = layers[-1].bias - (power - 1) * bias_gain * spacing**2 / 31
    return Dense((*result, Layer(weights + np.outer(norm, bias), shift + norm_shift * bias)))
