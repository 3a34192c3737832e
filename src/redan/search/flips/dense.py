"""Lower bounds for a feed-forward network, from its first-order Taylor expansion and Jensen's inequality.

An activation is its tangent at the row plus a *remainder*, which is convex in the unit's change or lies
under something that is. A flip takes the share price / budget_left of what is left, and the shares of an
affordable set add up to at most 1. So by Jensen's inequality the remainder of a sum of changes is at most
the sum of share * remainder(change / share). A flip's credit is therefore its effect along the tangents,
plus its own part of each remainder that helps the attacker. Unlike a linear relaxation over each unit's
whole range, this is exact at the row itself.

A flip may take a Lipschitz credit instead, from the range of the gradient over all inputs. That is looser
but far quicker, and serves for flips that are far from the best.
"""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.models.forms import Dense, Form, Layer
from redan.models.forms.activations import LEAST_SLOPE, MOST_SLOPE, SHAPE_TABLE
from redan.models.forms.composite import simple_forms
from redan.search import relaxations
from redan.search.flips.first_layer import (
    FirstLayer,
    add_scaled,
    dot,
    first_layer,
    list_credits,
    list_head,
    start_row,
    update_sums,
)
from redan.search.flips.hooks import MIN_PRICE, FlipNode, FlipRules, PreparedForm, compiled, implement
from redan.search.flips.uniform import SMOOTH, can_rewrite, uniform_layers

_MAX_STEPS = 1e8
# In place of a ReLU's leak, marks a tanh layer, or one of another smooth activation.
_TANH, _SMOOTH = -1.0, -2.0
# Half the largest second derivative of tanh, rounded up.
_TANH_CURVATURE = 0.385
# A credit is tightened only while its rate is above this share of the best: in the head, and in the tail.
_TIGHTEN_HEAD, _TIGHTEN_TAIL = 0.3, 0.6


class DenseState(NamedTuple):
    first: FirstLayer
    # Layer k has units[k] units and bias[k]. A hidden one has the activation kind[k] with leak[k], and the
    # weights out of it start at weights[start[k]], unit by unit.
    units: Ints
    kind: Ints
    leak: Floats
    start: Ints
    weights: Floats
    bias: Floats
    # For each layer, the number of leading units whose remainders can help the attacker.
    relevant_units: Ints
    # Over all inputs: the least and the most of the margin's gradient in the first layer's sums, and a
    # bound on its norm.
    gradient_range: Floats
    lipschitz: float
    # Layers by units, at the node's row: the sum, the activation's slope, and the margin's gradient in the
    # activation.
    sums: Floats
    slope: Floats
    gradient: Floats
    # Three such arrays for a smooth activation: its value, and the value and the slope of its convex part.
    smooth: Floats
    # For each layer, the units whose slope is not 0. The last element counts them.
    live: Ints
    # Scratch. For two layers in turn: one flip's change of each sum along the tangents, and how far above
    # and below that the remainders can take it. Then three vectors as long as the widest layer.
    change: Floats
    vectors: Floats


def _relu_and_tanh_layers(form: Dense) -> list[Layer]:
    """The same network with no identity or sigmoid layer before its last, and at least one hidden layer.

    An identity layer is multiplied into the next, and sigmoid(z) becomes (1 + tanh(z / 2)) / 2.
    """
    layers: list[Layer] = []
    identity_before: Layer | None = None
    after_sigmoid = False
    for layer in uniform_layers(form):
        weights, bias = layer.weights, layer.bias
        if after_sigmoid:
            weights, bias = weights / 2, bias + weights.sum(axis=0) / 2
        if identity_before is not None:
            weights, bias = identity_before.weights @ weights, identity_before.bias @ weights + bias
        after_sigmoid = layer.activation == "sigmoid"
        if after_sigmoid:
            merged = Layer(weights / 2, bias / 2, "tanh")
        else:
            merged = Layer(weights, bias, layer.activation, layer.leak)
        identity_before = merged if layer.activation == "identity" else None
        if identity_before is None:
            layers.append(merged)
    if layers:
        return [*layers, merged]
    # A ReLU with a leak of 1 is the identity.
    return [Layer(merged.weights, merged.bias, "relu", 1.0), Layer(np.ones((1, 1)), np.zeros(1))]


def _gradient_range(layers: list[Layer], kind: Ints) -> tuple[Floats, Floats]:
    """Interval backpropagation, with each activation's least and most slope."""
    low = high = np.ones(1)
    for layer, before, shape in zip(layers[:0:-1], layers[-2::-1], SHAPE_TABLE[kind[::-1]], strict=True):
        positive, negative = np.maximum(layer.weights, 0), np.minimum(layer.weights, 0)
        low, high = positive @ low + negative @ high, positive @ high + negative @ low
        least = before.leak if before.activation == "relu" else shape[LEAST_SLOPE]
        corners = [slope * end for slope in (least, shape[MOST_SLOPE]) for end in (low, high)]
        low, high = np.min(corners, axis=0), np.max(corners, axis=0)
    return low, high


def supports(form: Form) -> bool:
    """Whether `build` takes each network in this form."""
    return all(can_rewrite(part) for part in simple_forms(form) if isinstance(part, Dense))


def build(form: Dense, rules: FlipRules) -> PreparedForm:
    *layers, hidden, last = _relu_and_tanh_layers(form)
    # A ReLU's remainder is never negative, so in the last hidden layer it helps the attacker only through
    # a negative weight. Those units go first.
    order = np.argsort(last.weights[:, 0], kind="stable")
    layers.append(Layer(hidden.weights[:, order], hidden.bias[order], hidden.activation, hidden.leak))
    layers.append(Layer(last.weights[order], last.bias))
    units = np.array([len(layer.bias) for layer in layers])
    relevant_units = units.copy()
    if hidden.activation == "relu":
        relevant_units[-2] = np.count_nonzero(last.weights < 0)

    widest = int(units.max())
    first = first_layer(layers[0], rules)
    kind = np.array([layer.kinds[0] for layer in layers[:-1]])
    marks = {"tanh": _TANH} | dict.fromkeys(SMOOTH, _SMOOTH)
    leak = np.array([marks.get(layer.names[0], layer.leak) for layer in layers[:-1]], float)
    start = np.cumsum([0, *(layer.weights.size for layer in layers[1:])])
    weights = np.concatenate([layer.weights.ravel() for layer in layers[1:]], dtype=np.float64)
    bias = np.array([np.pad(layer.bias, (0, widest - len(layer.bias))) for layer in layers], np.float64)
    low, high = _gradient_range(layers, kind)

    def new_state() -> DenseState:
        return DenseState(
            first=first.with_own_scratch(),
            units=units,
            kind=kind,
            leak=leak,
            start=start,
            weights=weights,
            bias=bias,
            relevant_units=relevant_units,
            gradient_range=np.array([low, high]),
            lipschitz=float(np.linalg.norm(np.maximum(-low, high))),
            sums=np.zeros_like(bias),
            slope=np.zeros_like(bias),
            gradient=np.zeros_like(bias),
            smooth=np.zeros((3, *bias.shape)),
            live=np.zeros((len(layers), widest + 1), np.int64),
            change=np.zeros((2, 3, widest)),
            vectors=np.zeros((3, widest)),
        )

    return PreparedForm(new_state, form.slack, _MAX_STEPS)


@compiled
def _begin(state: DenseState, node: FlipNode) -> None:
    start_row(state.first, node)


@compiled
def _margin(state: DenseState, node: FlipNode, depth: int) -> float:
    """The forward pass. It leaves `sums`, `slope` and `live` for the bound."""
    update_sums(state.first, node, depth)
    sums, activations = state.sums, state.vectors[0]
    for unit in range(state.units[0]):
        sums[0, unit] = state.first.sums[unit]
    for layer in range(len(state.leak)):
        leak, live = state.leak[layer], state.live[layer]
        count = 0
        for unit in range(state.units[layer]):
            z = sums[layer, unit]
            if leak == _TANH:
                activations[unit] = np.tanh(z)
                state.slope[layer, unit] = 1 - activations[unit] ** 2
            elif leak == _SMOOTH:
                activations[unit] = _smooth_unit(state, layer, unit)
                node.steps[0] += 60
            else:
                activations[unit] = z if z > 0 else leak * z
                state.slope[layer, unit] = 1.0 if z > 0 else leak
            # Appended without a branch, which would be mispredicted. NaN must reach the margin.
            live[count] = unit
            count += (z > 0) | (leak != 0) | np.isnan(z)
        live[-1] = count
        next_units = state.units[layer + 1]
        next_sums = sums[layer + 1, :next_units]
        _multiply_live(next_sums, activations, live, state.weights[state.start[layer] :], next_units)
        add_scaled(next_sums, 1.0, state.bias[layer + 1])
        node.steps[0] += count * (2 + next_units // 8) + 2 * state.units[layer]
    return sums[-1, 0]


@compiled
def _multiply_live(total: Floats, factors: Floats, live: Ints, weights: Floats, stride: int) -> None:
    """total = factors @ weights, over the live units only. A unit's weights start at unit * stride."""
    count = live[-1]
    for k in range(len(total)):
        total[k] = 0.0
    # Four units at a time. Unsigned indices spare the check for negative ones, so the loop is vectorised.
    for at in range(0, count - 3, 4):
        a, b, c, d = live[at], live[at + 1], live[at + 2], live[at + 3]
        factor_a, factor_b, factor_c, factor_d = factors[a], factors[b], factors[c], factors[d]
        start_a, start_b = np.uint64(a * stride), np.uint64(b * stride)
        start_c, start_d = np.uint64(c * stride), np.uint64(d * stride)
        for k in range(np.uint64(len(total))):
            total[k] += (
                factor_a * weights[start_a + k]
                + factor_b * weights[start_b + k]
                + factor_c * weights[start_c + k]
                + factor_d * weights[start_d + k]
            )
    for at in range(count - count % 4, count):
        add_scaled(total, factors[live[at]], weights[live[at] * stride :])


@compiled
def _lower_bound(state: DenseState, node: FlipNode, depth: int, budget_left: float) -> tuple[float, int]:
    base = _margin(state, node, depth)
    first = state.first
    # Backpropagation. It leaves in `slopes` the margin's gradient in the first layer's sums.
    slopes = state.vectors[2]
    slopes[0] = 1.0
    for layer in range(len(state.leak) - 1, -1, -1):
        next_units = state.units[layer + 1]
        for unit in range(state.units[layer]):
            outgoing = state.weights[state.start[layer] + unit * next_units :]
            state.gradient[layer, unit] = dot(slopes[:next_units], outgoing)
        for unit in range(state.units[layer]):
            slopes[unit] = state.gradient[layer, unit] * state.slope[layer, unit]
        node.steps[0] += state.units[layer] * (6 + next_units // 8)
    if budget_left < 0:
        return base, list_credits(first, node, slopes[: state.units[0]], True)

    listed = list_head(first, node, budget_left)
    count = 0
    best_rate = 0.0
    # The head, then the tail. Each column gets up to three credits, each slower and tighter than the last.
    for k in range(listed + len(first.ranked) - first.head_size):
        in_tail = k >= listed
        rank = first.head_size + k - listed
        column = first.ranked[rank] if in_tail else first.listed[k]
        price = node.price[column]
        credit = np.inf
        if in_tail:
            if not (node.is_open[column] and node.row[column] == 0 and price <= budget_left):
                continue
            credit = state.lipschitz * first.norm_per_price[rank] * price
        negligible = best_rate * price * (_TIGHTEN_TAIL if in_tail else _TIGHTEN_HEAD)
        if credit > negligible:
            credit = _lipschitz_credit(
                state.gradient_range, first.weights[column], 2.0 * node.row[column] - 1.0
            )
            node.steps[0] += 10 + state.units[0] // 6
        if credit > negligible:
            share = price / budget_left if price > 0 else 0.0
            credit = min(credit, _taylor_credit(state, node, column, share))
        if credit > 0:
            node.credited[count], node.credit[count] = column, credit
            best_rate = max(best_rate, credit / max(price, MIN_PRICE))
            count += 1
    node.steps[0] += len(first.ranked)
    return base, count


@compiled
def _lipschitz_credit(gradient_range: Floats, weights: Floats, sign: float) -> float:
    """The most that taking sign * weights from the first layer's sums lowers the margin, at any input."""
    credit = 0.0
    for unit in range(len(weights)):
        at_low = sign * weights[unit] * gradient_range[0, unit]
        at_high = sign * weights[unit] * gradient_range[1, unit]
        credit += at_low if at_low > at_high else at_high
    return credit


@compiled
def _smooth_unit(state: DenseState, layer: int, unit: int) -> float:
    """A smooth unit's value. It also sets the unit's `slope` and `smooth`."""
    kind, z = state.kind[layer], state.sums[layer, unit]
    value, slope = relaxations.value(kind, 0.0, z), relaxations.slope(kind, 0.0, z)
    state.slope[layer, unit], state.smooth[0, layer, unit] = slope, value
    state.smooth[1, layer, unit], state.smooth[2, layer, unit] = relaxations.convex_part(
        kind, z, value, slope
    )
    return value


@compiled
def _smooth_remainders(state: DenseState, layer: int, change: Floats, share: float) -> None:
    """Set the flip's part of how far each activation rises above its tangent, and falls below it.

    The activation is its convex part less another convex function, and each of those has a convex remainder.
    So their largest values are at the ends of the range of the change.
    """
    kind = state.kind[layer]
    for unit in range(state.relevant_units[layer]):
        z, along = state.sums[layer, unit], change[0, unit]
        low, high = along - change[2, unit], along + change[1, unit]
        rise = fall = (SHAPE_TABLE[kind, MOST_SLOPE] - SHAPE_TABLE[kind, LEAST_SLOPE]) * max(-low, high)
        if share > 0:
            slope, value = state.slope[layer, unit], state.smooth[0, layer, unit]
            convex, convex_slope = state.smooth[1, layer, unit], state.smooth[2, layer, unit]
            rise = fall = 0.0
            for end in range(1 + (low < high)):
                step = (high if end else low) / share
                moved = relaxations.value(kind, 0.0, z + step)
                above = relaxations.convex_part(kind, z + step, moved, 0.0)[0] - convex - convex_slope * step
                rise = max(rise, share * above)
                fall = max(fall, share * (above - (moved - value - slope * step)))
        state.vectors[0, unit], state.vectors[1, unit] = rise, fall


@compiled
def _taylor_credit(state: DenseState, node: FlipNode, column: int, share: float) -> float:
    """Carry one flip through the layers, adding its part of each remainder to its first-order effect.

    Invariant: the flip's part of a sum's change lies between `along - below` and `along + above`.
    """
    weights = state.first.weights[column]
    sign = 1.0 - 2.0 * node.row[column]
    credit = -sign * dot(weights, state.vectors[2])
    # How far above and below the tangents each activation can be.
    rises, falls = state.vectors[0], state.vectors[1]
    for unit in range(state.relevant_units[0]):
        state.change[0, 0, unit] = sign * weights[unit]
        state.change[0, 1, unit] = state.change[0, 2, unit] = 0.0
    for layer in range(len(state.leak)):
        current, following = state.change[layer % 2], state.change[1 - layer % 2]
        along, above, below = current[0], current[1], current[2]
        sums, gradient, slope = state.sums[layer], state.gradient[layer], state.slope[layer]
        leak, units = state.leak[layer], state.relevant_units[layer]
        if leak == _TANH:
            # Either way, the remainder is under a Huber function: a parabola, until its slope reaches 1.
            for unit in range(units):
                size = max(along[unit] + above[unit], below[unit] - along[unit])
                if 2 * _TANH_CURVATURE * size < share:
                    remainder = _TANH_CURVATURE * size**2 / share
                else:
                    remainder = size - share / (4 * _TANH_CURVATURE)
                rises[unit] = falls[unit] = remainder
                credit += remainder * abs(gradient[unit])
        elif leak == _SMOOTH:
            _smooth_remainders(state, layer, current, share)
            for unit in range(units):
                credit += gradient[unit] * (falls[unit] if gradient[unit] > 0 else -rises[unit])
            node.steps[0] += units * (80 if layer else 40)
        else:
            # The remainder is 0 until the sum crosses the kink, and then rises.
            for unit in range(units):
                z = sums[unit]
                up, down = along[unit] + above[unit], below[unit] - along[unit]
                past_kink = (down if z > 0 else up) - share * abs(z)
                rises[unit] = (1 - leak) * past_kink if past_kink > 0 else 0.0
                falls[unit] = 0.0
                credit -= rises[unit] * (gradient[unit] if gradient[unit] < 0 else 0.0)
        node.steps[0] += 20 + units // 2
        if layer + 1 == len(state.leak):
            break

        next_units, stride = state.relevant_units[layer + 1], state.units[layer + 1]
        outgoing = state.weights[state.start[layer] :]
        for unit in range(units):
            along[unit] *= slope[unit]
            rises[unit] += max(slope[unit] * above[unit], -slope[unit] * below[unit])
            falls[unit] += max(slope[unit] * below[unit], -slope[unit] * above[unit])
        _multiply_live(following[0, :next_units], along, state.live[layer], outgoing, stride)
        above, below = following[1], following[2]
        for k in range(next_units):
            above[k] = below[k] = 0.0
        row_passes = state.live[layer, -1]
        for unit in range(units):
            rise, fall = rises[unit], falls[unit]
            if rise + fall > 0:
                unit_weights = outgoing[unit * stride :]
                for k in range(next_units):
                    weight = unit_weights[k]
                    above[k] += weight * (rise if weight > 0 else -fall)
                    below[k] += weight * (fall if weight > 0 else -rise)
                row_passes += 4
        node.steps[0] += units + row_passes * (1 + next_units // 12)
    return credit


implement(DenseState, on_begin=_begin, on_margin=_margin, on_lower_bound=_lower_bound)
