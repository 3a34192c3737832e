"""Linear relaxations of activations, and the rounding noise of a layer, as compiled helpers.

An activation is given by its `kind` and `leak` (see `forms.activations`). Where [low, high] leaves its
domain, no line bounds it, and offsets are infinite. The rounding of these helpers, a few float64 steps at the
size of the values, is within the allowance that `Dense.error_rates` and `Dense.slack` make for Redan's own
arithmetic.
"""

import math
from collections.abc import Callable

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats
from redan.models.forms import activations
from redan.models.forms.activations import (
    CONVEX_FROM,
    CONVEX_TO,
    FLOOR,
    INPUT_SHARE,
    LEAST_INPUT,
    RELU,
    SHAPE_TABLE,
)

_OPTIONS = jit.CompileOptions(ieee_division=True, allocates=False)
_compiled = jit.jitable(**_OPTIONS)
BELOW, ABOVE = 1.0, -1.0
# Each halves the interval that holds a tangent point, and so quarters the line's distance from the curve.
_BISECTIONS = 6
# On a shorter interval, relative to its ends, rounding spoils the slope of a chord.
_SHORT = 1e-9
# Near float32's largest number, a library may answer anything.
_LARGEST_SIZE = 1e34


@jit.overload(activations.normal_cdf, **_OPTIONS)
def _normal_cdf(z: float) -> Callable[[float], float]:
    return lambda z: 0.5 * math.erfc(-z * 0.5**0.5)


value = _compiled(activations.value)
slope = _compiled(activations.slope)


def _tangent(kind: int, z: Floats) -> tuple[Floats, Floats]:
    with np.errstate(all="ignore"):
        return value(kind, 0.0, z) - slope(kind, 0.0, z) * z, slope(kind, 0.0, z)


# For each kind, and each end of the stretch where it is convex: the offset and the slope of its tangent
# there.
_TANGENTS = np.array(
    [np.transpose(_tangent(kind, shape[[CONVEX_FROM, CONVEX_TO]])) for kind, shape in enumerate(SHAPE_TABLE)]
)


@_compiled
def support(kind: int, leak: float, low: float, high: float, rate: float, side: float) -> tuple[float, float]:
    """The offset of the nearest line of slope `rate` on that `side` of the activation, and where it touches.

    That is the minimum of g(z) = side * (f(z) - rate * z) on [low, high]. Where g is concave, it is at an
    end. On each convex stretch it is above both tangents at the ends of an interval that holds it.
    """
    if not low >= SHAPE_TABLE[kind, LEAST_INPUT]:
        return -side * np.inf, low
    start = min(max(SHAPE_TABLE[kind, CONVEX_FROM], low), high)
    stop = min(max(SHAPE_TABLE[kind, CONVEX_TO], low), high)
    least, touch = np.inf, low
    for stretch in range(3):
        a = low if stretch == 0 else start if stretch == 1 else stop
        b = start if stretch == 0 else stop if stretch == 1 else high
        if a == b and not (low == high and stretch == 0):
            continue
        at_a, at_b = side * (value(kind, leak, a) - rate * a), side * (value(kind, leak, b) - rate * b)
        if not abs(at_a) + abs(at_b) < np.inf:
            return -side * np.inf, low
        bound, z = (at_a, a) if at_a < at_b else (at_b, b)
        if a < b and (stretch == 1) == (side == BELOW):
            fall, rise = side * (slope(kind, leak, a) - rate), side * (slope(kind, leak, b) - rate)
            if fall < 0 < rise:
                for _ in range(_BISECTIONS):
                    z = (a + b) / 2
                    tilt = side * (slope(kind, leak, z) - rate)
                    if tilt <= 0:
                        a, fall = z, tilt
                    if tilt >= 0:
                        b, rise = z, tilt
                    if tilt == 0:
                        break
                at_a, at_b = (
                    side * (value(kind, leak, a) - rate * a),
                    side * (value(kind, leak, b) - rate * b),
                )
                # Where the tangents cross. Whatever rounding does to it, one of them is no higher there.
                z = min(max(a + (at_a - at_b + rise * (b - a)) / (rise - fall), a), b) if a < b else a
                bound = min(at_a + fall * (z - a), at_b + rise * (z - b))
        if np.isnan(bound):
            return -side * np.inf, low
        if bound < least:
            least, touch = bound, z
    return side * least, touch


@_compiled
def value_range(kind: int, leak: float, low: float, high: float) -> tuple[float, float]:
    """Bounds on the activation over [low, high]."""
    if kind <= RELU:
        return value(kind, leak, low), value(kind, leak, high)
    return support(kind, leak, low, high, 0.0, BELOW)[0], support(kind, leak, low, high, 0.0, ABOVE)[0]


@_compiled
def chord(kind: int, leak: float, low: float, high: float) -> float:
    """The slope of the line through the activation's values at `low` and `high`."""
    if high - low <= _SHORT * (abs(low) + abs(high)):
        return slope(kind, leak, low)
    return (value(kind, leak, high) - value(kind, leak, low)) / (high - low)


@_compiled
def line(kind: int, leak: float, low: float, high: float, side: float) -> tuple[float, float]:
    """The slope and offset of a line on that `side` of the activation, chosen to leave little area.

    It is parallel to the chord or to the tangent at the middle, whichever is nearer at the middle.
    """
    middle = (low + high) / 2
    along_chord, along_tangent = chord(kind, leak, low, high), slope(kind, leak, middle)
    chord_offset = support(kind, leak, low, high, along_chord, side)[0]
    tangent_offset = support(kind, leak, low, high, along_tangent, side)[0]
    if side * (tangent_offset - chord_offset + (along_tangent - along_chord) * middle) > 0:
        return along_tangent, tangent_offset
    return along_chord, chord_offset


@_compiled
def convex_part(kind: int, z: float, at_z: float, slope_at_z: float) -> tuple[float, float]:
    """The value and the slope at z of the activation, continued by its tangents where it is not convex."""
    if z < SHAPE_TABLE[kind, CONVEX_FROM]:
        end = 0
    elif z > SHAPE_TABLE[kind, CONVEX_TO]:
        end = 1
    else:
        return at_z, slope_at_z
    return _TANGENTS[kind, end, 0] + _TANGENTS[kind, end, 1] * z, _TANGENTS[kind, end, 1]


@_compiled
def add_input(
    kind: int,
    leak: float,
    low: float,
    high: float,
    weights: Floats,
    errors: Floats,
    sums: tuple[Floats, Floats, Floats],
) -> bool:
    """Interval arithmetic with rounding: add one input, an activation over [low, high], to a layer's sums.

    `weights` and `errors` are the input's rows of `Layer.weights` and `Dense.error_rates`. `sums` are each
    unit's least value, most value and noise, which start from its bias less and plus its error, and that
    error. The library's sum then lies between the first two, and within its noise of the exact sum of the
    exact activations of the library's sums before. The first two count each error at the end where it arises,
    so a sum that cannot be negative is not taken to be. False if the input has no bound.
    """
    least, most = value_range(kind, leak, low, high)
    floor = SHAPE_TABLE[kind, FLOOR] + SHAPE_TABLE[kind, INPUT_SHARE] * max(-low, high)
    least_size, most_size = abs(least) + floor, abs(most) + floor
    size = max(least_size, most_size)
    if not least_size + most_size < _LARGEST_SIZE:
        return False
    lower, upper, noise = sums
    for u in range(len(weights)):
        at_least, at_most = weights[u] * least, weights[u] * most
        lower[u] += min(at_least - errors[u] * least_size, at_most - errors[u] * most_size)
        upper[u] += max(at_least + errors[u] * least_size, at_most + errors[u] * most_size)
        noise[u] += errors[u] * size
    return True
