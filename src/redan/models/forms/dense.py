"""Feed-forward networks, with a forward error analysis of their floating-point rounding."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix, blocks, selector
from redan.models.forms import activations
from redan.models.forms.activations import Activation
from redan.models.forms.link import DOUBLE

_PLAIN_ACTIVATIONS = ("identity", "relu", "tanh", "sigmoid")


@dataclass(frozen=True)
class Layer:
    """activation(x @ weights + bias). `relu` has the slope `leak`, in [0, 1], below zero."""

    weights: Floats
    bias: Floats
    # One for all the units, or one for each. Units that are all alike are stored the first way.
    activation: Activation | tuple[Activation, ...] = "identity"
    leak: float = 0.0
    # For a layer made by multiplying or subtracting the library's own: the same sums over absolute
    # values, since rounding errors do not cancel as weights do, and the further roundings in each sum.
    gross: Floats | None = None
    gross_bias: Floats | None = None
    roundings: int = 0

    def __post_init__(self) -> None:
        if self.weights.ndim != 2 or self.bias.shape != self.weights.shape[1:]:
            raise ValueError("a layer's weights and bias do not fit together")
        if not (np.isfinite(self.weights).all() and np.isfinite(self.bias).all() and 0 <= self.leak <= 1):
            raise ValueError("a layer has a weight that is not finite, or a leak outside [0, 1]")
        if isinstance(self.activation, tuple):
            if len(self.activation) != len(self.bias):
                raise ValueError("a layer's activations and units do not fit together")
            if len(set(self.activation)) == 1:
                object.__setattr__(self, "activation", self.activation[0])

    @property
    def names(self) -> tuple[Activation, ...]:
        """Each unit's activation."""
        return self.activation if isinstance(self.activation, tuple) else (self.activation,) * len(self.bias)

    @cached_property
    def kinds(self) -> Ints:
        """Each unit's activation, as its position in `activations.NAMES`."""
        return np.array([activations.NAMES.index(name) for name in self.names], np.int64)

    @property
    def plain(self) -> bool:
        """Whether the units share one activation, which is the identity, a ReLU, tanh or a sigmoid."""
        return self.activation in _PLAIN_ACTIVATIONS

    def activate(self, z: Floats) -> Floats:
        return self._by_kind(activations.value, z)

    def slopes(self, z: Floats) -> Floats:
        """The derivative of `activate`."""
        return self._by_kind(activations.slope, z)

    def _by_kind(self, function: Callable[[int, float, Floats], Floats], z: Floats) -> Floats:
        with np.errstate(all="ignore"):
            if isinstance(self.activation, str):
                return function(activations.NAMES.index(self.activation), self.leak, z)
            result = np.empty_like(z)
            for kind in np.unique(self.kinds):
                units = self.kinds == kind
                result[..., units] = function(kind, self.leak, z[..., units])
            return result

    def output_sizes(self, z: Floats) -> Floats:
        """The sizes to which a library's errors in `activate` are proportional."""
        floor, share = _shapes(self, activations.FLOOR, activations.INPUT_SHARE)
        return np.abs(self.activate(z)) + floor + share * np.abs(z)

    @cached_property
    def sizes(self) -> Floats:
        """What each input's size is multiplied by in the error bound."""
        return np.abs(self.weights) if self.gross is None else self.gross

    @cached_property
    def bias_sizes(self) -> Floats:
        return np.abs(self.bias) if self.gross_bias is None else self.gross_bias

    @cached_property
    def terms(self) -> Ints:
        """The number of inputs in each unit's sum."""
        return np.count_nonzero(self.sizes, axis=0)

    @cached_property
    def largest(self) -> Floats:
        """For each unit, the most that one 0/1 cell adds to the size of its sum."""
        return self.sizes.max(axis=0, initial=0)


def affine_slack(
    layer: Layer, X: Matrix, flips: int, precision: float, centre: Floats | None
) -> tuple[Floats, Floats]:
    """Bounds on the size of a first layer's sums, and on their rounding error in any order of adding.

    Zeros add exactly, so only non-zero cells count as terms. With a `centre`, the library works on
    shifted columns, of which none need be zero.
    """
    size = abs(X.astype(np.float64)) @ layer.sizes + flips * layer.largest + layer.bias_sizes
    terms = (np.diff(X.indptr) if sparse.issparse(X) else np.count_nonzero(X, axis=1)) + flips
    if centre is not None:
        size += 2 * np.abs(centre) @ layer.sizes
        terms = terms + np.count_nonzero(centre)
    return size, _rounding(terms[:, None] + layer.roundings, precision) * size


def _rounding(terms: Ints | int, precision: float) -> Floats:
    """The relative error of a sum of this many terms, in any order: (1 + precision) ** terms - 1."""
    # Eight more roundings cover the casts and a scaler's steps; the second term is Redan's own arithmetic.
    return np.expm1((terms + 8) * precision) + 64 * (terms + 8) * DOUBLE


@dataclass(frozen=True)
class Dense:
    """Layers applied in order. The last has one unit and no activation: the margin."""

    layers: tuple[Layer, ...]
    # The relative error of one rounding in the library: SINGLE or DOUBLE.
    precision: float = DOUBLE
    # What a scaler, folded into the first layer, subtracts from each column. It widens the slack.
    centre: Floats | None = None

    def __post_init__(self) -> None:
        sizes = [layer.weights.shape for layer in self.layers]
        if [units for _, units in sizes] != [*(inputs for inputs, _ in sizes[1:]), 1]:
            raise ValueError("the layers do not fit together")
        if self.layers[-1].activation != "identity":
            raise ValueError("the last layer's activation belongs in the link")
        if self.centre is not None and not self.plain:
            raise ValueError("only a plain network has a centre")

    @property
    def plain(self) -> bool:
        """Whether all its layers are. `slack` suits such a network, and `error_rates` any other."""
        return all(layer.plain for layer in self.layers)

    @cached_property
    def error_rates(self) -> tuple[tuple[Floats, Floats], ...]:
        """For each layer, (E, e) such that rounding moves its sums by at most `input_sizes @ E + e`.

        That covers the error of the activations before it, whose sizes are `Layer.output_sizes`. So the
        library computes this network exactly, but with such *noise* added to each sum. A search that carries
        the noise through its own bound needs no `slack`, and is far tighter where slopes are steep or layers
        many.
        """
        rates = []
        for depth, layer in enumerate(self.layers):
            terms = layer.terms + layer.roundings
            rate = _rounding(terms + (activations.ROUNDINGS if depth else 0), self.precision)
            rates.append((layer.sizes * rate, layer.bias_sizes * rate))
        return tuple(rates)

    @property
    def width(self) -> int:
        return len(self.layers[0].weights)

    def blocks(self, X: Matrix) -> list[Matrix]:
        """The rows in blocks whose units fit in memory."""
        units = max(len(layer.bias) for layer in self.layers)
        return [X[block] for block in blocks(X.shape[0], units if sparse.issparse(X) else units + self.width)]

    def margin(self, X: Matrix) -> Floats:
        margins = [np.empty(0)]
        for values in self.blocks(X):
            for layer in self.layers:
                with np.errstate(invalid="ignore", over="ignore"):
                    values = layer.activate(values @ layer.weights + layer.bias)
            margins.append(values[:, 0])
        return np.concatenate(margins)

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        """As `Form.slack`. It is infinite if the slope of some activation has no limit."""
        if not all(np.isfinite(_steepest(layer)).all() for layer in self.layers if not layer.plain):
            return np.full(X.shape[0], np.inf)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.concatenate([np.empty(0), *(self._slack(part, flips) for part in self.blocks(X))])

    def _slack(self, X: Matrix, flips: int) -> Floats:
        size, error = affine_slack(self.layers[0], X, flips, self.precision, self.centre)
        for before, layer in zip(self.layers, self.layers[1:], strict=False):
            # No plain activation is steeper than 1. Libraries approximate curves to a few roundings.
            if before.activation in ("tanh", "sigmoid"):
                size = np.ones_like(size)
                error = error + activations.ROUNDINGS * self.precision
            elif not before.plain:
                steepest = _steepest(before)
                size = steepest * size + np.abs(before.activate(np.zeros(len(steepest))))
                floor, share = _shapes(before, activations.FLOOR, activations.INPUT_SHARE)
                # Units with neither, such as ReLUs, are exact but for one rounding.
                approximated = (floor + share > 0) * (floor + (1 + share) * (size + steepest * error))
                error = steepest * error + activations.ROUNDINGS * self.precision * approximated
            size = (size + error) @ layer.sizes + layer.bias_sizes
            terms = (len(layer.weights) if self.plain else layer.terms) + layer.roundings
            error = error @ layer.sizes + _rounding(terms, self.precision) * size
        return error[:, 0]

    def remap(self, source: Ints, width: int) -> Self:
        first, centre = remap_layer(self.layers[0], self.centre, source, width)
        return replace(self, layers=(first, *self.layers[1:]), centre=centre)


def _shapes(layer: Layer, *fields: int) -> Floats:
    """These fields of `activations.SHAPE_TABLE`, by the layer's units."""
    return activations.SHAPE_TABLE[layer.kinds].T[list(fields)]


def _steepest(layer: Layer) -> Floats:
    return np.abs(_shapes(layer, activations.LEAST_SLOPE, activations.MOST_SLOPE)).max(axis=0)


def remap_layer(layer: Layer, centre: Floats | None, source: Ints, width: int) -> tuple[Layer, Floats | None]:
    """A first layer and its centre over other columns, as `Form.remap` defines them."""
    gather = selector(source, width)
    gross = None if layer.gross is None else gather @ layer.gross
    moved = replace(layer, weights=gather @ layer.weights, gross=gross)
    return moved, None if centre is None else gather @ np.abs(centre)
