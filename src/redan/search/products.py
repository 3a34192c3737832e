"""Restating a model behind a norm or products of pairs as one network, for edits of many numeric columns.

As formulas, such a stage has an interval for each output, as if each could spend the whole budget. The units
of a network share it. The library's rounding becomes the network's own: see `Dense.error_rates`.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from redan.core.arrays import Floats, selector, to_dense
from redan.models.forms import (
    DOUBLE,
    SINGLE,
    Argument,
    Dense,
    Form,
    Layer,
    Linear,
    Link,
    Lowered,
    Preprocessed,
    Stage,
    Step,
)
from redan.models.forms.activations import Activation
from redan.search.normalisation import with_scaled_biases
from redan.search.problem import Problem

# With fewer free columns, boxes do better. With more features or squares, the layers would be too large.
_MANY_COLUMNS, _MOST_FEATURES, _MOST_SQUARES = 7, 512, 8192
# For each norm: what is summed over the cells, and what is made of the sum.
_NORMS: dict[str | None, tuple[Activation, Activation]] = {
    "l1": ("abs", "identity"),
    "l2": ("square", "sqrt"),
}
# A larger relative error comes from float32.
_DOUBLE_ERROR = 1e-10


def without_products(problem: Problem) -> Problem | None:
    """The problem with the last stage inside the model, with the same verdicts. None if it cannot be."""
    lowered = problem.lowered
    if lowered is None or not isinstance(form := lowered.form, Preprocessed) or lowered.fill is not None:
        return None
    stage, inner, count = form.stages[-1], form.inner, int(form.starts[-2])
    if not isinstance(inner, Linear | Dense) or inner.centre is not None:
        return None
    layers = inner.layers if isinstance(inner, Dense) else (inner.layer,)
    is_exact = not (stage.tables or stage.absolute_error.any()) and np.isnan(stage.fill).all()
    suits = problem.threat.free.sum() >= _MANY_COLUMNS and count <= _MOST_FEATURES
    if not (is_exact and suits and len(layers[-1].bias) == 1):
        return None
    # The first layer, over all the features.
    spread = selector(form.inputs, count + stage.width)
    first = replace(layers[0], weights=spread @ layers[0].weights, gross=spread @ layers[0].sizes)
    cuts = lowered.link.cuts(problem.threshold)
    is_homogeneous = not first.sizes[:count].any() and all(each.activation == "relu" for each in layers[:-1])
    if stage.formula == "x * y" and not stage.norm and count * len(first.bias) <= _MOST_SQUARES:
        network, link = _as_squares(stage, (first, *layers[1:]), inner.precision), lowered.link
    elif stage.formula == "x" and stage.norm in _NORMS and is_homogeneous and np.isfinite(cuts).all():
        network = _times_norm(stage, (first, *layers[1:]), inner.precision, cuts)
        link = Link((Step("affine", shift=problem.threshold),))
    else:
        return None
    return replace(problem, lowered=Lowered(_behind_earlier_stages(form, network), link))


def _behind_earlier_stages(form: Preprocessed, network: Dense) -> Form:
    if len(form.stages) == 1:
        return network.remap(form.source, form.width)
    is_read = network.layers[0].sizes.any(axis=1)
    inner = network.remap(np.where(is_read, np.cumsum(is_read) - 1, -1), int(is_read.sum()))
    return replace(form, stages=form.stages[:-1], inputs=np.flatnonzero(is_read), inner=inner)


def _names(*runs: tuple[Activation, int]) -> tuple[Activation, ...]:
    return tuple(name for name, count in runs for _ in range(count))


def _affine(weights: Floats, sizes: Floats, names: tuple[Activation, ...], roundings: int) -> Layer:
    """The layer whose biases are the last row of `weights`."""
    return Layer(
        weights[:-1], weights[-1], names, gross=sizes[:-1], gross_bias=sizes[-1], roundings=roundings
    )


def _with_shift(argument: Argument, error: float) -> tuple[Floats, Floats]:
    """The weights and then the shift, and their sizes. The library errs by less than `error` times those."""
    weights = np.vstack([to_dense(argument.weights), argument.shift])
    sizes = np.abs(weights)
    sizes[-1] += argument.shift_error / error
    return weights, sizes


def _times_norm(
    stage: Stage, layers: tuple[Layer, ...], precision: float, cuts: tuple[float, float]
) -> Dense:
    """N * (margin - cut), for the norm N. ReLU layers are homogeneous, so N only multiplies their biases."""
    first, count = layers[0], len(stage.fill)
    error = stage.arguments[0].error + 4 * stage.error + 8 * DOUBLE
    precision = max(precision, SINGLE if error > _DOUBLE_ERROR else DOUBLE)
    roundings = int(2 * error / precision) + stage.width + first.roundings + 1
    cells, sizes = _with_shift(stage.arguments[0], error)
    cells = np.hstack([cells @ first.weights[count:], cells])
    sizes = np.hstack([sizes @ first.sizes[count:], sizes])
    term, root = _NORMS[stage.norm]
    units = len(first.bias)
    names = _names(("identity", units), (term, stage.width))
    total = np.eye(units + stage.width, units + 1)
    total[units:, units] = 1
    result = [
        _affine(cells, sizes, names, roundings),
        Layer(total, np.zeros(units + 1), _names(("identity", units), (root, 1)), roundings=roundings),
    ]
    *hidden, last = replace(first, weights=np.eye(units), gross=None, roundings=roundings), *layers[1:]
    # The library's link may put the cut anywhere between the two, so that much counts as rounding.
    doubt = abs(cuts[0]) + (cuts[1] - cuts[0]) / precision
    last = replace(last, bias=last.bias - cuts[0], gross_bias=last.bias_sizes + doubt)
    gain = first.sizes.sum(axis=0)
    for layer in (*hidden, last):
        gain = gain @ layer.sizes + layer.bias_sizes
        result.append(with_scaled_biases(layer, len(layer.weights) + 1, passes_on=layer is not last))
    # The library leaves a row of a tiny norm as it is. This network is within its rounding of 0 there.
    return Dense(
        (*result[:-1], replace(result[-1], gross_bias=stage.least_norm * gain / precision)), precision
    )


def _as_squares(stage: Stage, layers: tuple[Layer, ...], precision: float) -> Dense:
    """Each first unit is a quadratic form: a sum of squares along its eigenvectors, and a linear part."""
    first, count = layers[0], len(stage.fill)
    roundings = len(first.weights) + first.roundings + 8
    error = sum(each.error for each in stage.arguments) + stage.error + roundings * precision
    error += 64 * (roundings + count**2) * DOUBLE
    (left, left_sizes), (right, right_sizes) = (_with_shift(each, error) for each in stage.arguments)
    # The forms are taken in the units of the stage's arguments, in which the features are of like size.
    scale = np.maximum(left_sizes, right_sizes)[:-1].max(axis=1)
    read = np.flatnonzero(scale)
    scale = np.append(np.where(scale > 0, scale, 1), 1)
    area = np.outer(scale, scale)
    weights, sizes, values, extra = [], [], [], []
    for unit, (own, own_sizes) in enumerate(zip(first.weights.T, first.sizes.T, strict=True)):
        pairs = (left * own[count:]) @ right.T
        pairs = (pairs + pairs.T) / 2
        eigenvalues, vectors = np.linalg.eigh((pairs / area)[np.ix_(read, read)])
        directions = selector(read, count + 1) @ vectors * scale[:, None]
        linear = np.append(2 * pairs[:-1, -1], pairs[-1, -1])
        weights += [directions, linear + np.append(own[:count], first.bias[unit])]
        sizes += [abs(directions), abs(linear) + np.append(own_sizes[:count], first.bias_sizes[unit])]
        values.append(np.append(eigenvalues, 1.0)[:, None])
        # The vectors are orthonormal, so the products err by at most this times 1 plus the squares' sum.
        gross = (left_sizes * own_sizes[count:]) @ right_sizes.T / area
        extra.append(((1 + error) ** 4 - 1) * np.linalg.norm(gross, 2) / (len(read) + 1) / precision)
    names = _names(("square", len(read)), ("identity", 1)) * len(values)
    squares = _affine(np.column_stack(weights), np.column_stack(sizes), names, roundings)
    is_square = np.arange(len(read) + 1)[:, None] < len(read)
    gross = block_diag(*(abs(each) + more * is_square for each, more in zip(values, extra, strict=True)))
    totals = Layer(
        block_diag(*values), np.zeros(len(values)), first.activation, first.leak, gross, np.array(extra)
    )
    return Dense((squares, totals, *layers[1:]), precision)
