"""The activation functions of a network's units: their values, their slopes and their shapes.

A new one takes a name, a row of `SHAPES`, and a case in `value` and in `slope`. Those two work on arrays, and
`search.relaxations` compiles them for single numbers, and derives every bound from them and the shapes.
"""

from typing import Literal, NamedTuple, get_args

import numpy as np

from redan.core.arrays import Floats

Activation = Literal[
    "identity", "relu", "tanh", "sigmoid", "abs", "square", "gelu", "gelu_tanh", "silu", "elu", "softplus",
    "exp", "log", "sqrt", "rsqrt", "reciprocal", "decay", "normal_cdf", "code", "cube",
]  # fmt: skip
# An activation's *kind* is its position here.
NAMES: tuple[Activation, ...] = get_args(Activation)
IDENTITY, RELU, TANH, SIGMOID, ABS, SQUARE, GELU, GELU_TANH, SILU, ELU, SOFTPLUS = range(11)
EXP, LOG, SQRT, RSQRT, RECIPROCAL, DECAY, NORMAL_CDF, CODE, CUBE = range(11, 20)
# Libraries approximate an activation to within this many roundings of its size. See `CurveShape`.
ROUNDINGS = 16
_TINY = 1e-100
# The constants of GELU's approximation by tanh.
_SCALE = (2 / np.pi) ** 0.5
_CUBIC = 0.044715


class CurveShape(NamedTuple):
    """What the bounds need to know of an activation f, beyond its values and slopes."""

    # It is convex between these two inputs, and concave outside them.
    convex_from: float = -np.inf
    convex_to: float = np.inf
    # The least and the most of its slope.
    least_slope: float = -np.inf
    most_slope: float = np.inf
    # Below this input it has no value, or none that Redan bounds.
    least_input: float = -np.inf
    # Its *size* at z, to which a library's error is proportional, is |f(z)| + floor + input_share * |z|.
    floor: float = 0.0
    input_share: float = 0.0


SHAPES: dict[Activation, CurveShape] = {
    "identity": CurveShape(least_slope=1, most_slope=1),
    "relu": CurveShape(least_slope=0, most_slope=1),
    "tanh": CurveShape(convex_to=0, least_slope=0, most_slope=1, floor=1),
    "sigmoid": CurveShape(convex_to=0, least_slope=0, most_slope=0.25, floor=1),
    "abs": CurveShape(least_slope=-1, most_slope=1),
    "square": CurveShape(),
    "gelu": CurveShape(-(2**0.5), 2**0.5, least_slope=-0.129, most_slope=1.129, input_share=1),
    "gelu_tanh": CurveShape(
        -1.4185040087908, 1.4185040087908, least_slope=-0.129, most_slope=1.129, input_share=1
    ),
    "silu": CurveShape(-2.3993572805155, 2.3993572805155, least_slope=-0.1, most_slope=1.1, input_share=1),
    "elu": CurveShape(least_slope=0, most_slope=1, floor=1),
    "softplus": CurveShape(least_slope=0, most_slope=1, floor=1),
    "exp": CurveShape(least_slope=0, floor=_TINY),
    "log": CurveShape(convex_from=np.inf, least_slope=0, least_input=_TINY, floor=1),
    "sqrt": CurveShape(convex_from=np.inf, least_slope=0, least_input=0),
    "rsqrt": CurveShape(most_slope=0, least_input=_TINY),
    "reciprocal": CurveShape(most_slope=0, least_input=_TINY),
    # exp(-z), level below 0: a radial kernel of the squared distance z.
    "decay": CurveShape(convex_from=0, least_slope=-1, most_slope=0, floor=_TINY),
    "normal_cdf": CurveShape(convex_to=0, least_slope=0, most_slope=0.4, floor=1),
    # abs, in a first layer that is right only where z is a whole number. See `models.codes`.
    "code": CurveShape(least_slope=-1, most_slope=1),
    "cube": CurveShape(convex_from=0, least_slope=0),
}
# The same by kind, with a column for each field of `CurveShape`.
SHAPE_TABLE = np.array([SHAPES[name] for name in NAMES], np.float64)
CONVEX_FROM, CONVEX_TO, LEAST_SLOPE, MOST_SLOPE, LEAST_INPUT, FLOOR, INPUT_SHARE = range(SHAPE_TABLE.shape[1])


def normal_cdf(z: Floats) -> Floats:
    from scipy.special import ndtr

    return ndtr(z)


def value(kind: int, leak: float, z: Floats) -> Floats:
    """The activation at z. `leak` is a ReLU's slope below zero."""
    if kind == IDENTITY:
        return z
    if kind == RELU:
        return np.maximum(z, leak * z)
    if kind == TANH:
        return np.tanh(z)
    if kind == SIGMOID:
        return 0.5 + 0.5 * np.tanh(z / 2)
    if kind == NORMAL_CDF:
        return normal_cdf(z)
    if kind in (ABS, CODE):
        return np.abs(z)
    if kind == SQUARE:
        return z * z
    if kind == CUBE:
        return z * z * z
    if kind == GELU:
        return z * normal_cdf(z)
    if kind == GELU_TANH:
        return z / (1 + np.exp(-2 * _SCALE * (z + _CUBIC * z * z * z)))
    if kind == SILU:
        return z / (1 + np.exp(-z))
    if kind == ELU:
        return np.maximum(z, 0.0) + np.expm1(np.minimum(z, 0.0))
    if kind == SOFTPLUS:
        return np.maximum(z, 0.0) + np.log1p(np.exp(-np.abs(z)))
    if kind == EXP:
        return np.exp(z)
    if kind == LOG:
        return np.log(z)
    if kind == SQRT:
        return np.sqrt(z)
    if kind == DECAY:
        return np.exp(-np.maximum(z, 0.0))
    return 1 / np.sqrt(z) if kind == RSQRT else 1 / z


def slope(kind: int, leak: float, z: Floats) -> Floats:
    """The activation's derivative at z. At a kink, a slope between those on its two sides."""
    if kind == IDENTITY:
        return 0 * z + 1
    if kind == RELU:
        return leak + (1 - leak) * (z > 0)
    if kind == TANH:
        return 1 - np.tanh(z) ** 2
    if kind == SIGMOID:
        return (1 - np.tanh(z / 2) ** 2) / 4
    if kind == NORMAL_CDF:
        return np.exp(-z * z / 2) * (_SCALE / 2)
    if kind in (ABS, CODE):
        return np.sign(z)
    if kind == SQUARE:
        return 2 * z
    if kind == CUBE:
        return 3 * z * z
    if kind == GELU:
        return normal_cdf(z) + z * np.exp(-z * z / 2) * (_SCALE / 2)
    if kind == GELU_TANH:
        gate = 1 / (1 + np.exp(-2 * _SCALE * (z + _CUBIC * z * z * z)))
        return gate + gate * (1 - gate) * 2 * _SCALE * z * (1 + 3 * _CUBIC * z * z)
    if kind == SILU:
        gate = 1 / (1 + np.exp(-z))
        return gate + gate * (1 - gate) * z
    if kind == ELU:
        return np.exp(np.minimum(z, 0.0))
    if kind == SOFTPLUS:
        return 1 / (1 + np.exp(-z))
    if kind == EXP:
        return np.exp(z)
    if kind == LOG:
        return 1 / z
    if kind == SQRT:
        return 0.5 / np.maximum(np.sqrt(z), _TINY)
    if kind == DECAY:
        return -np.exp(-np.maximum(z, 0.0)) * (z >= 0)
    return -0.5 / (z * np.sqrt(z)) if kind == RSQRT else -1 / (z * z)
