"""Backpropagation through the layers of a `Dense` form, in the floating-point type of its arrays."""

from collections.abc import Sequence

import numpy as np

from redan.core.arrays import Floats, Matrix
from redan.models.forms.dense import Dense, Layer


def forward(layers: Sequence[Layer], X: Matrix) -> list[Floats]:
    """The input of each layer, and then the last layer's output."""
    activations = [X]
    for layer in layers:
        activations.append(layer.activate(activations[-1] @ layer.weights + layer.bias))
    return activations


def backward(layers: Sequence[Layer], activations: Sequence[Floats], at_output: Floats) -> list[Floats]:
    """The gradient at each layer's sums, from the result of `forward` and the gradient at the output."""
    gradients: list[Floats] = []
    for k, layer in reversed(list(enumerate(layers))):
        gradient = gradients[-1] @ layers[k + 1].weights.T if gradients else at_output
        if layer.plain:
            gradients.append(through_activation(layer, activations[k + 1], gradient))
        else:
            gradients.append(gradient * layer.slopes(activations[k] @ layer.weights + layer.bias))
    return gradients[::-1]


def input_gradient(layers: Sequence[Layer], X: Matrix) -> Floats:
    """The gradient of the network's one output at each row."""
    activations = forward(layers, X)
    return backward(layers, activations, np.ones_like(activations[-1]))[0] @ layers[0].weights.T


def rounding_error(form: Dense, X: Matrix) -> Floats:
    """How far the library's margin can be from the exact one at these very rows, to first order, doubled.

    It is the tolerance of checks against the library. No proof uses it.
    """
    parts = [np.empty(0)]
    with np.errstate(all="ignore"):
        for rows in form.blocks(X):
            inputs = forward(form.layers, rows)
            gradients = backward(form.layers, inputs, np.ones_like(inputs[-1]))
            sizes, error = abs(rows.astype(np.float64)), np.zeros(rows.shape[0])
            for k, (layer, (rates, bias_rates)) in enumerate(zip(form.layers, form.error_rates, strict=True)):
                error += 2 * (np.abs(gradients[k]) * (sizes @ rates + bias_rates)).sum(axis=1)
                sizes = layer.output_sizes(inputs[k] @ layer.weights + layer.bias)
            parts.append(error)
    return np.concatenate(parts)


def through_activation(layer: Layer, output: Floats, gradient: Floats) -> Floats:
    """The gradient before a plain layer's activation, from that after it."""
    if layer.activation == "identity":
        return gradient
    if layer.activation == "relu":
        return gradient * (np.where(output > 0, 1, layer.leak) if layer.leak else output > 0)
    return gradient * (1 - output**2 if layer.activation == "tanh" else output * (1 - output))
