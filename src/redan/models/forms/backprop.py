"""Backpropagation through the layers of a `Dense` form, in the floating-point type of its arrays."""

from collections.abc import Sequence

import numpy as np

from redan.core.arrays import Floats, Matrix
from redan.models.forms.dense import Layer


def forward(layers: Sequence[Layer], X: Matrix) -> list[Floats]:
    """The input of each layer, and then the last layer's output."""
    activations = [X]
    for layer in layers:
        activations.append(layer.activate(activations[-1] @ layer.weights + layer.bias))
    return activations


def backward(layers: Sequence[Layer], activations: Sequence[Floats], at_output: Floats) -> list[Floats]:
    """The gradient at each layer's sums, from the result of `forward` and the gradient at the output."""
    gradients = [through_activation(layers[-1], activations[-1], at_output)]
    for k in range(len(layers) - 1, 0, -1):
        gradients.append(
            through_activation(layers[k - 1], activations[k], gradients[-1] @ layers[k].weights.T)
        )
    return gradients[::-1]


def input_gradient(layers: Sequence[Layer], X: Matrix) -> Floats:
    """The gradient of the network's one output at each row."""
    activations = forward(layers, X)
    return backward(layers, activations, np.ones_like(activations[-1]))[0] @ layers[0].weights.T


def through_activation(layer: Layer, output: Floats, gradient: Floats) -> Floats:
    """The gradient before the layer's activation, from that after it."""
    if layer.activation == "identity":
        return gradient
    if layer.activation == "relu":
        return gradient * (np.where(output > 0, 1, layer.leak) if layer.leak else output > 0)
    return gradient * (1 - output**2 if layer.activation == "tanh" else output * (1 - output))
