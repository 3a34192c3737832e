"""The floor under a network: lines round each unit's activation, passed back to the edits (CROWN).

Each hidden layer's sums are bounded in turn, the first directly and the others through parallel
lines round the layers before, which bound both sides with one product of matrices.
"""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.models.forms import Dense, Layer
from redan.search.flips.engine import solver
from redan.search.flips.first_layer import (
    FirstLayer,
    add_scaled,
    dot,
    first_layer,
    fresh,
    gather,
    list_credits,
    reach,
    start_row,
    update,
)
from redan.search.flips.hooks import Moves, Plugin, Walk, implement, inner

WORK = 2e7
TANH = -1.0
solve = solver("dense", "first_layer")


class DenseState(NamedTuple):
    first: FirstLayer
    # Hidden layer k has units[k] units and ReLU's leak[k], or TANH. The weights out of it start at start[k].
    units: Ints
    leak: Floats
    start: Ints
    weights: Floats
    bias: Floats
    # By layer and unit: the sum as the row stands, its bounds, and the lines round its activation:
    # slope * z + below <= activation(z) <= slope * z + above.
    sums: Floats
    low: Floats
    high: Floats
    slope: Floats
    below: Floats
    above: Floats
    # Scratch: two matrices for passing back, the edits' effects, some vectors and the units in use.
    passed: Floats
    effects: Floats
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
    layers = plain_layers(form)
    units = np.array([len(layer.bias) for layer in layers])
    most = int(units.max())
    first = first_layer(layers[0], moves, most)
    leak = np.array([TANH if layer.activation == "tanh" else layer.leak for layer in layers[:-1]], np.float64)
    start = np.cumsum([0, *(layer.weights.size for layer in layers[1:])])
    weights = np.concatenate([layer.weights.ravel() for layer in layers[1:]], dtype=np.float64)
    bias = np.array([np.pad(layer.bias, (0, most - len(layer.bias))) for layer in layers], np.float64)

    def state() -> DenseState:
        return DenseState(
            fresh(first),
            units,
            leak,
            start,
            weights,
            bias,
            *np.zeros((6, len(layers), most)),
            np.empty((2, most * int(units[1:].max()))),
            np.empty(min(form.width + 4, 8192) * int(units[1:].max())),
            np.zeros((4, most)),
            np.zeros(most + 4, np.int64),
        )

    return Plugin(solve, state, form.slack, WORK)


@inner
def _out_of(state: DenseState, layer: int, unit: int) -> Floats:
    """The weights from one hidden unit to the next layer."""
    size = state.units[layer + 1]
    at = state.start[layer] + unit * size
    return state.weights[at : at + size]


@inner
def _activate(leak: float, z: float) -> float:
    return np.tanh(z) if leak == TANH else z if z > 0 else leak * z


@inner
def _begin(state: DenseState, walk: Walk) -> None:
    start_row(state.first, walk)


@inner
def _margin(state: DenseState, walk: Walk, depth: int) -> float:
    update(state.first, walk, depth)
    sums, weights = state.sums, state.weights
    for unit in range(state.units[0]):
        sums[0, unit] = state.first.sums[unit]
    for layer in range(len(state.leak)):
        size, leak, steps = state.units[layer + 1], state.leak[layer], 0
        total = sums[layer + 1, :size]
        for unit in range(size):
            total[unit] = state.bias[layer + 1, unit]
        for unit in range(state.units[layer]):
            value = _activate(leak, sums[layer, unit])
            if value != 0:
                at = state.start[layer] + unit * size
                add_scaled(total, value, weights[at : at + size])
                steps += 4 + size // 8
        walk.work[0] += steps
    return sums[-1, 0]


@inner
def _floor(state: DenseState, walk: Walk, depth: int, room: float) -> tuple[float, int]:
    _margin(state, walk, depth)
    first = state.first
    guess = room < 0 or room == np.inf
    count = 0 if guess else gather(first, walk, room)
    for layer in range(len(state.leak)):
        size = state.units[layer]
        low, high = state.low[layer, :size], state.high[layer, :size]
        if guess:
            for unit in range(size):
                # With no limit on cost, lines over a wide range see past units that are off.
                spread = 1e-6 if room < 0 else 1 + 2 * abs(state.sums[layer, unit])
                low[unit], high[unit] = state.sums[layer, unit] - spread, state.sums[layer, unit] + spread
        elif layer == 0:
            for unit in range(size):
                low[unit], high[unit] = first.tail[0, unit], first.tail[1, unit]
            reach(first, walk, count, first.weights, True, -1.0, room, low)
            reach(first, walk, count, first.weights, True, 1.0, room, high)
            for unit in range(size):
                low[unit], high[unit] = first.sums[unit] - low[unit], first.sums[unit] + high[unit]
        else:
            _bound_layer(state, walk, layer, count, room)
        _draw_lines(state, layer)
    base = _pass_back(state, walk, room == np.inf)
    return base, list_credits(first, walk, state.vectors[0, : state.units[0]], guess)


@inner
def _draw_lines(state: DenseState, layer: int) -> None:
    leak = state.leak[layer]
    for unit in range(state.units[layer]):
        low, high = state.low[layer, unit], state.high[layer, unit]
        below = above = 0.0
        if leak == TANH:
            slope = min(max((np.tanh(high) - np.tanh(low)) / (high - low), 0.0), 1.0) if high > low else 0.0
            # tanh(z) - slope * z is extreme at the ends, or where tanh's own slope is the same.
            turn = np.arctanh(np.sqrt(1 - slope)) if slope > 1e-15 else 40.0
            below = above = np.tanh(low) - slope * low
            for z in (high, min(max(turn, low), high), min(max(-turn, low), high)):
                gap = np.tanh(z) - slope * z
                below, above = min(below, gap - 1e-13), max(above, gap + 1e-13)
        elif low >= 0:
            slope = 1.0
        elif high <= 0:
            slope = leak
        else:
            slope = (high - leak * low) / (high - low)
            above = (leak - slope) * low
        state.slope[layer, unit], state.below[layer, unit], state.above[layer, unit] = slope, below, above


@inner
def _bound_layer(state: DenseState, walk: Walk, layer: int, count: int, room: float) -> None:
    """Bound a later layer's sums by intervals, and more tightly as linear functions of the edits."""
    first, size = state.first, state.units[layer]
    low, high = state.low[layer, :size], state.high[layer, :size]
    least, most = state.vectors[0, :size], state.vectors[1, :size]
    for unit in range(size):
        low[unit] = high[unit] = least[unit] = most[unit] = state.bias[layer, unit]
    # `factors` gives this layer's sums from an earlier layer's activations, then from its sums.
    factors = state.passed[0]
    for earlier in range(layer - 1, -1, -1):
        after, factors = factors, state.passed[earlier % 2]
        for unit in range(state.units[earlier]):
            row, out = factors[unit * size : (unit + 1) * size], _out_of(state, earlier, unit)
            if earlier == layer - 1:
                for k in range(size):
                    row[k] = out[k]
                a = _activate(state.leak[earlier], state.low[earlier, unit])
                _add_range(low, high, row, a, _activate(state.leak[earlier], state.high[earlier, unit]))
            else:
                for k in range(size):
                    row[k] = 0.0
                for k in range(len(out)):
                    add_scaled(row, out[k], after[k * size : (k + 1) * size])
                walk.work[0] += len(out) * (2 + size // 8)
            slope = state.slope[earlier, unit]
            fixed = slope * (first.sums[unit] if earlier == 0 else state.bias[earlier, unit])
            _add_range(
                least, most, row, fixed + state.below[earlier, unit], fixed + state.above[earlier, unit]
            )
            for k in range(size):
                row[k] *= slope
        walk.work[0] += state.units[earlier] * (16 + size // 2)
    if (count + 4) * size > len(state.effects):
        return

    live = 0
    down, up = state.vectors[2, :size], state.vectors[3, :size]
    for k in range(size):
        up[k] = 0.0
    for unit in range(state.units[0]):
        if state.slope[0, unit] != 0:
            state.live[live] = unit
            live += 1
            for k in range(size):
                up[k] += factors[unit * size + k] ** 2
    for k in range(size):
        down[k] = up[k] = np.sqrt(up[k]) * first.weight[first.head] if first.head < len(first.heavy) else 0.0
    effects = state.effects[: (count + 4) * size].reshape((count + 4, size))
    _multiply(first.weights, first.listed[:count], state.live[:live], factors, effects)
    walk.work[0] += count * live * (1 + size // 16)
    reach(first, walk, count, effects, False, -1.0, room, down)
    reach(first, walk, count, effects, False, 1.0, room, up)
    for unit in range(size):
        low[unit], high[unit] = (
            max(low[unit], least[unit] - down[unit]),
            min(high[unit], most[unit] + up[unit]),
        )


@inner
def _add_range(low: Floats, high: Floats, factors: Floats, least: float, most: float) -> None:
    for k in range(len(low)):
        a, b = factors[k] * least, factors[k] * most
        low[k] += a if a < b else b
        high[k] += b if a < b else a


@inner
def _multiply(weights: Floats, columns: Ints, live: Ints, factors: Floats, effects: Floats) -> None:
    """effects[k] = the sum over live units of weights[columns[k], unit] * that unit's row of factors."""
    size, count = effects.shape[1], len(live)
    for k in range(len(columns)):
        weight, total = weights[columns[k]], effects[k]
        for j in range(size):
            total[j] = 0.0
        for at in range(0, count - 3, 4):
            a, b, c, d = live[at], live[at + 1], live[at + 2], live[at + 3]
            wa, wb, wc, wd = weight[a], weight[b], weight[c], weight[d]
            fa, fb, fc, fd = (
                factors[a * size :],
                factors[b * size :],
                factors[c * size :],
                factors[d * size :],
            )
            for j in range(size):
                total[j] += wa * fa[j] + wb * fb[j] + wc * fc[j] + wd * fd[j]
        for unit in live[count - count % 4 :]:
            add_scaled(total, weight[unit], factors[unit * size :])


@inner
def _pass_back(state: DenseState, walk: Walk, parallel: bool) -> float:
    """Leave in vectors[0] the floor's slopes in the first layer's sums, and return its value at the row."""
    layers = len(state.leak)
    after = state.vectors[layers % 2]
    after[0], base = 1.0, state.bias[layers, 0]
    for layer in range(layers - 1, -1, -1):
        slopes, leak = state.vectors[layer % 2], state.leak[layer]
        for unit in range(state.units[layer]):
            factor, slope = dot(_out_of(state, layer, unit), after), state.slope[layer, unit]
            if factor < 0:
                base += factor * state.above[layer, unit]
            elif leak == TANH or parallel:
                base += factor * state.below[layer, unit]
            elif state.low[layer, unit] < 0 < state.high[layer, unit]:
                slope = 1.0 if state.high[layer, unit] > -state.low[layer, unit] else leak
            slopes[unit] = factor * slope
            base += slopes[unit] * (state.first.sums[unit] if layer == 0 else state.bias[layer, unit])
        walk.work[0] += state.units[layer] * (12 + state.units[layer + 1] // 8)
        after = slopes
    return base


implement(DenseState, _begin, _margin, _floor)
