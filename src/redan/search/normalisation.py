"""Clearing the denominators of a ReLU network with layer normalisation, before it is bounded.

Normalisation divides every unit by one spread s > 0, and a product's linear bounds are loose. But ReLU layers
are positively homogeneous: with s as one more unit, and s * bias for each bias, they compute s times their
values. The next normalisation cancels s, and the last unit is s * (margin - cut), whose sign is the verdict.
Rounding errors are proportional to the sizes of terms, so they scale by s too, and their bounds still hold.
"""

from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats
from redan.models.forms import Dense, Layer, Link, Lowered, Step
from redan.models.forms.activations import Activation
from redan.search.problem import Problem

_HOMOGENEOUS = {"identity", "relu", "abs", "square"}


def without_denominators(problem: Problem) -> Problem:
    """The problem with a form that gives the same verdicts and does not divide, or else as it is."""
    lowered = problem.lowered
    if lowered is None or not isinstance(lowered.form, Dense) or lowered.form.plain:
        return problem
    low, high = lowered.link.cuts(problem.threshold)
    if not np.isfinite([low, high]).all():
        return problem
    *layers, last = lowered.form.layers
    # The library's link may put the cut anywhere between the two, so that much counts as rounding.
    doubt = (high - low) / lowered.form.precision
    layers.append(replace(last, bias=last.bias - low, gross_bias=last.bias_sizes + abs(low) + doubt))
    if not (cleared := _cleared(layers)):
        return problem
    link = Link((Step("affine", shift=problem.threshold),))
    return replace(problem, lowered=Lowered(Dense(cleared, lowered.form.precision), link, lowered.fill))


def _cleared(layers: list[Layer]) -> tuple[Layer, ...]:
    """The rewritten layers. Empty if none normalises, or if a later one is not homogeneous."""
    done: list[Layer] = []
    is_scaled = False
    while layers:
        layer, *layers = layers
        after = _after_division(layer, layers)
        if after is not None:
            layers = [after, *layers[2:]]
            layer = replace(layer, activation=(*layer.names[:-1], "sqrt"))
        if is_scaled:
            own = np.array(layer.names)
            # An input carries s ** 2 if it is a square, and otherwise s. Only a root may read the former.
            is_square = np.array(done[-1].names[: len(layer.weights)]) == "square"
            mixes = layer.sizes[is_square[:, None] != (own == "sqrt")].any()
            lacks_square = after is not None and not is_square.any()
            if mixes or lacks_square or not set(layer.names[: -1 if after else None]) <= _HOMOGENEOUS:
                return ()
            layer = with_scaled_biases(layer, len(done[-1].bias), passes_on=bool(layers) and after is None)
        done.append(layer)
        is_scaled |= after is not None
    return tuple(done) if is_scaled else ()


def _after_division(layer: Layer, following: list[Layer]) -> Layer | None:
    """If `layer` is (c, rsqrt(v)) and the next multiplies those by squares, the one after that, reading c."""
    count = len(layer.bias) - 1
    if not count or layer.names != (*("identity",) * count, "rsqrt") or following[0].activation != "square":
        return None
    squares, after = following[:2]
    sums = np.vstack([np.tile(np.eye(count), 2), np.repeat([1, -1], count)])
    if not np.array_equal(squares.weights, sums) or squares.bias_sizes.any() or squares.sizes.max() > 1:
        return None
    if not np.array_equal(after.weights[:count], -after.weights[count:]):
        return None
    gross = 2 * (after.sizes[:count] + after.sizes[count:])
    return replace(
        after, weights=4 * after.weights[:count], gross=gross, roundings=after.roundings + squares.roundings
    )


def with_scaled_biases(layer: Layer, inputs: int, *, passes_on: bool) -> Layer:
    """The layer with its biases as weights on s, and for a root on s ** 2. Those follow its other inputs."""
    is_root = np.array(layer.names) == "sqrt"
    powers: tuple[Activation, ...] = ("identity", "square") if "square" in layer.names else ("identity",)
    added = powers if passes_on else ()

    def extended(weights: Floats, bias: Floats) -> Floats:
        own = np.vstack([weights, bias * ~is_root, bias * is_root])[:inputs]
        return np.hstack([own, np.tile(np.eye(inputs, 1, -len(weights)), len(added))])

    return replace(
        layer,
        weights=extended(layer.weights, layer.bias),
        gross=extended(layer.sizes, layer.bias_sizes),
        bias=np.zeros(len(layer.bias) + len(added)),
        gross_bias=None,
        activation=(*layer.names, *added),
    )
