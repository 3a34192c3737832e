"""Rewriting a network so that the units of each layer share one activation, as the search of flips needs."""

import numpy as np

from redan.models.forms import Dense, Layer
from redan.models.forms.activations import Activation

SMOOTH: tuple[Activation, ...] = ("gelu", "gelu_tanh", "silu", "elu", "softplus")
# Activations with f(z) - f(-z) = (1 + leak) * z, so that two units can pass a value on.
_PASS_ON: tuple[Activation, ...] = ("relu", "gelu", "gelu_tanh", "silu", "softplus")


def _shared_activation(layer: Layer) -> Activation | None:
    """The activation of which all the layer's units can be made, if the search knows one."""
    if layer.plain or layer.activation in SMOOTH:
        return layer.names[0]
    names = {"relu" if name == "abs" else name for name in layer.names} - {"identity"}
    leaks_into_abs = layer.leak > 0 and "abs" in layer.names
    return next((name for name in _PASS_ON if names == {name} and not leaks_into_abs), None)


def can_rewrite(form: Dense) -> bool:
    return all(map(_shared_activation, form.layers))


def uniform_layers(form: Dense) -> list[Layer]:
    """The same function. An identity unit becomes f(z) - f(-z), and |z| becomes relu(z) + relu(-z)."""
    if form.plain:
        return list(form.layers)
    layers = []
    # For each new unit of the layer before: the unit that it is a part of, and its factor.
    sources, factors = np.arange(form.width), np.ones(form.width)
    for layer in form.layers:
        activation = _shared_activation(layer)
        if activation is None:
            raise ValueError("the network has an activation whose remainder has no bound")
        leak = layer.leak if activation == "relu" else 0.0
        names = np.array(layer.names)
        doubled = np.flatnonzero(names != activation)
        weights = layer.weights[sources] * factors[:, None]
        weights = np.hstack([weights, -weights[:, doubled]])
        bias = np.append(layer.bias, -layer.bias[doubled])
        layers.append(Layer(weights, bias, activation, leak))
        sources = np.append(np.arange(len(names)), doubled)
        factors = np.append(np.ones(len(names)), np.where(names[doubled] == "abs", 1.0, -1.0))
        factors[np.isin(sources, doubled)] /= 1 + leak
    return layers
