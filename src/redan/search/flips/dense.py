"""The floor under a network.

An activation is its tangent at the row plus a bend, which is convex in the unit's change or lies
under something that is. An edit takes the share price / room of the cost that is left, so by Jensen's
inequality the bend of a sum of changes is at most the sum of share * bend(change / share). An edit's
credit is therefore its effect along the tangents, plus its own part of each bend that helps the
attacker. Unlike lines drawn round each unit's whole range, this is exact at the row itself.

An edit may take a cheaper credit instead, from the range of the gradient over all inputs.
"""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.models.forms import Dense, Layer
from redan.search.flips.first_layer import (
    FirstLayer,
    add_scaled,
    dot,
    first_layer,
    fresh,
    gather,
    list_credits,
    start_row,
    update,
)
from redan.search.flips.greedy import TINY
from redan.search.flips.hooks import Moves, Plugin, Walk, implement, inner

WORK = 1e8
TANH = -1.0
# Half the largest second derivative of tanh, rounded up.
CURVE = 0.385


class DenseState(NamedTuple):
    first: FirstLayer
    # Hidden layer k has units[k] units and ReLU's leak[k], or TANH. The weights out of it start at start[k].
    units: Ints
    leak: Floats
    start: Ints
    weights: Floats
    bias: Floats
    # The leading units of each layer whose bends can matter.
    bending: Ints
    # The least and the most of the margin's gradient in the first layer's sums, and its greatest length.
    steepest: Floats
    length: float
    # By layer and unit, as the row stands: the sum, the activation's slope, the gradient in the activation.
    sums: Floats
    slope: Floats
    gradient: Floats
    # Scratch. For two layers in turn, one edit's change of each sum, and how far above and below that.
    change: Floats
    vectors: Floats
    live: Ints


def plain_layers(form: Dense) -> list[Layer]:
    """The same network with only ReLU and tanh layers before its last, and at least one of them."""
    layers: list[Layer] = []
    before: Layer | None = None
    halved = False
    for layer in form.layers:
        weights, bias = layer.weights, layer.bias
        if halved:
            weights, bias = weights / 2, bias + weights.sum(axis=0) / 2
        if before is not None:
            weights, bias = before.weights @ weights, before.bias @ weights + bias
        # sigmoid(z) = (1 + tanh(z / 2)) / 2
        halved = layer.activation == "sigmoid"
        merged = (
            Layer(weights / 2, bias / 2, "tanh")
            if halved
            else Layer(weights, bias, layer.activation, layer.leak)
        )
        before = merged if layer.activation == "identity" else None
        if before is None:
            layers.append(merged)
    if layers:
        return [*layers, merged]
    return [Layer(merged.weights, merged.bias, "relu", 1.0), Layer(np.ones((1, 1)), np.zeros(1))]


def build(form: Dense, moves: Moves) -> Plugin:
    *layers, hidden, last = plain_layers(form)
    # A last ReLU bends upwards, which helps the attacker only through a negative weight. Those go first.
    order = np.argsort(last.weights[:, 0], kind="stable")
    layers += [Layer(hidden.weights[:, order], hidden.bias[order], hidden.activation, hidden.leak)]
    layers += [Layer(last.weights[order], last.bias)]
    units = np.array([len(layer.bias) for layer in layers])
    bending, most = units.copy(), int(units.max())
    if hidden.activation == "relu":
        bending[-2] = np.count_nonzero(last.weights < 0)
    first = first_layer(layers[0], moves)
    leak = np.array([TANH if layer.activation == "tanh" else layer.leak for layer in layers[:-1]], np.float64)
    start = np.cumsum([0, *(layer.weights.size for layer in layers[1:])])
    weights = np.concatenate([layer.weights.ravel() for layer in layers[1:]], dtype=np.float64)
    bias = np.array([np.pad(layer.bias, (0, most - len(layer.bias))) for layer in layers], np.float64)
    low = high = np.ones(1)
    for layer, flattest in zip(layers[:0:-1], np.maximum(leak, 0)[::-1], strict=True):
        up, down = np.maximum(layer.weights, 0), np.minimum(layer.weights, 0)
        low, high = up @ low + down @ high, up @ high + down @ low
        low, high = np.minimum(low, flattest * low), np.maximum(high, flattest * high)
    steepest, length = np.array([low, high]), float(np.linalg.norm(np.maximum(-low, high)))

    def state() -> DenseState:
        sums, slope, gradient = np.zeros((3, len(layers), most))
        scratch = np.zeros((2, 3, most)), np.zeros((3, most)), np.zeros((len(layers), most + 1), np.int64)
        fixed = units, leak, start, weights, bias, bending, steepest, length
        return DenseState(fresh(first), *fixed, sums, slope, gradient, *scratch)

    return Plugin(state, form.slack, WORK)


@inner
def _begin(state: DenseState, walk: Walk) -> None:
    start_row(state.first, walk)


@inner
def _margin(state: DenseState, walk: Walk, depth: int) -> float:
    update(state.first, walk, depth)
    sums, values = state.sums, state.vectors[0]
    for unit in range(state.units[0]):
        sums[0, unit] = state.first.sums[unit]
    for layer in range(len(state.leak)):
        size, leak, live, count = state.units[layer + 1], state.leak[layer], state.live[layer], 0
        for unit in range(state.units[layer]):
            z = sums[layer, unit]
            values[unit] = np.tanh(z) if leak == TANH else z if z > 0 else leak * z
            state.slope[layer, unit] = 1 - values[unit] ** 2 if leak == TANH else 1.0 if z > 0 else leak
            live[count] = unit
            count += (z > 0) | (leak != 0) | (z != z)
        live[-1] = count
        total = sums[layer + 1, :size]
        _combine(total, values, live, state.weights[state.start[layer] :], size)
        add_scaled(total, 1.0, state.bias[layer + 1])
        walk.work[0] += count * (2 + size // 8) + 2 * state.units[layer]
    return sums[-1, 0]


@inner
def _combine(total: Floats, factors: Floats, live: Ints, weights: Floats, stride: int) -> None:
    """total = the sum over the live[-1] units in `live` of their factor times their row of weights."""
    count = live[-1]
    for k in range(len(total)):
        total[k] = 0.0
    for at in range(0, count - 3, 4):
        a, b, c, d = live[at], live[at + 1], live[at + 2], live[at + 3]
        fa, fb, fc, fd = factors[a], factors[b], factors[c], factors[d]
        wa, wb, wc, wd = (
            np.uint64(a * stride),
            np.uint64(b * stride),
            np.uint64(c * stride),
            np.uint64(d * stride),
        )
        for k in range(np.uint64(len(total))):
            total[k] += (
                fa * weights[wa + k] + fb * weights[wb + k] + fc * weights[wc + k] + fd * weights[wd + k]
            )
    for at in range(count - count % 4, count):
        add_scaled(total, factors[live[at]], weights[live[at] * stride :])


@inner
def _floor(state: DenseState, walk: Walk, depth: int, room: float) -> tuple[float, int]:
    base, first = _margin(state, walk, depth), state.first
    slopes = state.vectors[2]
    slopes[0] = 1.0
    for layer in range(len(state.leak) - 1, -1, -1):
        size = state.units[layer + 1]
        for unit in range(state.units[layer]):
            state.gradient[layer, unit] = dot(
                slopes[:size], state.weights[state.start[layer] + unit * size :]
            )
        for unit in range(state.units[layer]):
            slopes[unit] = state.gradient[layer, unit] * state.slope[layer, unit]
        walk.work[0] += state.units[layer] * (6 + size // 8)
    if room < 0:
        return base, list_credits(first, walk, slopes[: state.units[0]], True)

    listed, count, best = gather(first, walk, room), 0, 0.0
    for k in range(listed + len(first.heavy) - first.head):
        at = first.head + k - listed
        column = first.listed[k] if k < listed else first.heavy[at]
        price, credit = walk.price[column], np.inf
        if k >= listed:
            if not (walk.open[column] and walk.x[column] == 0 and price <= room):
                continue
            credit = state.length * first.weight[at] * price
        # Far below the best, a credit is not worth sharpening.
        worth = best * price * (0.3 if k < listed else 0.6)
        if credit > worth:
            credit = _steep_credit(state.steepest, first.weights[column], 2.0 * walk.x[column] - 1.0)
            walk.work[0] += 10 + state.units[0] // 6
        if credit > worth:
            credit = min(credit, _credit(state, walk, column, price / room if price > 0 else 0.0))
        if credit > 0:
            walk.column[count], walk.credit[count] = column, credit
            best = max(best, credit / max(price, TINY))
            count += 1
    walk.work[0] += len(first.heavy)
    return base, count


@inner
def _steep_credit(steepest: Floats, weights: Floats, sign: float) -> float:
    credit = 0.0
    for unit in range(len(weights)):
        a, b = sign * weights[unit] * steepest[0, unit], sign * weights[unit] * steepest[1, unit]
        credit += a if a > b else b
    return credit


@inner
def _credit(state: DenseState, walk: Walk, column: int, share: float) -> float:
    """Carry one edit through the layers."""
    weights, sign = state.first.weights[column], 1.0 - 2.0 * walk.x[column]
    credit = -sign * dot(weights, state.vectors[2])
    rises, falls = state.vectors[0], state.vectors[1]
    for unit in range(state.bending[0]):
        state.change[0, 0, unit], state.change[0, 1, unit], state.change[0, 2, unit] = (
            sign * weights[unit],
            0,
            0,
        )
    for layer in range(len(state.leak)):
        now, after = state.change[layer % 2], state.change[1 - layer % 2]
        along, above, below = now[0], now[1], now[2]
        sums, gradient, slope = state.sums[layer], state.gradient[layer], state.slope[layer]
        leak, units = state.leak[layer], state.bending[layer]
        if leak == TANH:
            for unit in range(units):
                size = max(along[unit] + above[unit], below[unit] - along[unit])
                bend = CURVE * size**2 / share if 2 * CURVE * size < share else size - share / (4 * CURVE)
                rises[unit] = falls[unit] = bend
                credit += bend * abs(gradient[unit])
        else:
            for unit in range(units):
                z, up, down = sums[unit], along[unit] + above[unit], below[unit] - along[unit]
                past = (down if z > 0 else up) - share * abs(z)
                rises[unit], falls[unit] = (1 - leak) * past if past > 0 else 0.0, 0.0
                credit -= rises[unit] * (gradient[unit] if gradient[unit] < 0 else 0.0)
        walk.work[0] += 20 + units // 2
        if layer + 1 == len(state.leak):
            break
        size, stride, out = (
            state.bending[layer + 1],
            state.units[layer + 1],
            state.weights[state.start[layer] :],
        )
        for unit in range(units):
            along[unit] *= slope[unit]
            rises[unit] += slope[unit] * above[unit]
            falls[unit] += slope[unit] * below[unit]
        _combine(after[0, :size], along, state.live[layer], out, stride)
        above, below, steps = after[1], after[2], state.live[layer, -1]
        for k in range(size):
            above[k] = below[k] = 0.0
        for unit in range(units):
            rise, fall = rises[unit], falls[unit]
            if rise + fall > 0:
                row = out[unit * stride :]
                for k in range(size):
                    weight = row[k]
                    above[k] += weight * (rise if weight > 0 else -fall)
                    below[k] += weight * (fall if weight > 0 else -rise)
                steps += 4
        walk.work[0] += units + steps * (1 + size // 12)
    return credit


implement(DenseState, _begin, _margin, _floor)
