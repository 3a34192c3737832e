"""Lower bounds on the margin of a subproblem, by ascent on a Lagrangian dual.

This is the bound of Wang et al., "Beta-CROWN: Efficient Bound Propagation with Per-neuron Split Constraints".
A backward pass replaces each activation by a line below or above it, and adds a multiplier times each sum's
distance from the end of its range. That leaves a linear function of the inputs, for `inputs.input_step`.

The bound is sound for any slopes and multipliers. Each line's offset is computed for its slope, and no
multiplier's term is positive within its range. The library's rounding is *noise* on each sum, and the bound
gives up that noise times the sum's coefficient. The gradient is a forward pass from the minimiser.
"""

import numpy as np

from redan.core.arrays import Floats
from redan.models.forms.activations import (
    ABS,
    CONVEX_FROM,
    CONVEX_TO,
    FLOOR,
    IDENTITY,
    INPUT_SHARE,
    RELU,
    SHAPE_TABLE,
    SQUARE,
)
from redan.search import relaxations
from redan.search.boxes.registers import INF, Record, Records
from redan.search.relaxations import ABOVE, BELOW
from redan.search.units.inputs import input_step
from redan.search.units.workspace import Graph, UnitWorkspace, helper

# Multiply-adds in one step of work, and the steps that the line of a curved activation takes.
OPERATIONS_PER_STEP = 32
_CURVED_STEPS = 30
# The units that a pass for a range can skip in one step, since they do not bear on it.
_SKIPS_PER_STEP = 8
# Adam's first step, as a share of the spread of a unit's slopes and of a multiplier's scale. The steps shrink
# to about two fifths of that. Its memory is short, since a subproblem gets only a few steps.
_SLOPE_RATE = 0.08
_MULTIPLIER_RATE = 0.3
_SHARE_RATE = 0.15
_DECAY = 0.9
_MEAN_MEMORY = 0.4
_SQUARE_MEMORY = 0.9
# The share that the input step may lose of a bound on the margin, and of a unit's range.
_PRECISION = 3e-4
_RANGE_PRECISION = 1e-2


@helper
def weighted_sum(weights: Floats, node: Record, values: Floats) -> float:
    """The values that a unit reads, times its entries in `weights`."""
    row, read = weights[node.start : node.start + node.count], values[node.first : node.first + node.count]
    total = 0.0
    for i in range(len(row)):
        total += row[i] * read[i]
    return total


@helper
def pass_back(weights: Floats, node: Record, weight: float, slopes: Floats) -> None:
    """Add `weight` times a unit's sum to the slopes of the nodes that it reads."""
    row, read = weights[node.start : node.start + node.count], slopes[node.first : node.first + node.count]
    for i in range(len(row)):
        read[i] += weight * row[i]


@helper
def constraint_sum(entries: Records, node: Record, values: Floats) -> tuple[float, float]:
    """A constraint's sum at these values of the inputs, and the size of its terms."""
    total, size = node.bias, abs(node.bias)
    for entry in entries[node.start : node.start + node.count]:
        term = entry.coefficient * values[entry.input]
        total += term
        size += abs(term)
    return total, size


@helper
def pass_constraint_back(entries: Records, node: Record, weight: float, slopes: Floats) -> None:
    """As `pass_back`, for a constraint."""
    for entry in entries[node.start : node.start + node.count]:
        slopes[entry.input] += weight * entry.coefficient


@helper
def output_size(node: Record, low: float, high: float, most_value: float) -> float:
    """`Layer.output_sizes` for a unit whose sum is in [low, high], and whose value is at most this large."""
    return most_value + SHAPE_TABLE[node.kind, FLOOR] + SHAPE_TABLE[node.kind, INPUT_SHARE] * max(-low, high)


@helper
def is_bent(node: Record, span: Record) -> bool:
    """Whether the unit's activation is not one line over its range."""
    if node.kind == RELU or node.kind == ABS:
        return span.low < 0 < span.high
    return node.kind != IDENTITY and span.high - span.low > 1e-9 * (abs(span.low) + abs(span.high))


@helper
def _relax_curved(node: Record, span: Record, side: float) -> None:
    """As `_relax`, for any other activation. A line that still holds is kept."""
    kind, leak, low, high = node.kind, node.leak, span.low, span.high
    wanted = span.below if side == BELOW else span.above
    if node.line_low != low or node.line_high != high:
        node.line_low, node.line_high, node.line_side = low, high, 0.0
        node.least_slope, node.most_slope = INF, -INF
        for share in (1e-6, 0.25, 0.5, 0.75, 1 - 1e-6):
            slope = relaxations.slope(kind, leak, low + share * (high - low))
            node.least_slope, node.most_slope = min(node.least_slope, slope), max(node.most_slope, slope)
    wanted = min(max(wanted, node.least_slope), node.most_slope)
    if node.line_side == side and (wanted == node.slope or np.isnan(node.touch)):
        return
    start, stop = SHAPE_TABLE[kind, CONVEX_FROM], SHAPE_TABLE[kind, CONVEX_TO]
    straight = (high <= start or stop <= low) if side == BELOW else (start <= low and high <= stop)
    node.slope = relaxations.chord(kind, leak, low, high) if straight else wanted
    node.offset, touch = relaxations.support(kind, leak, low, high, node.slope, side)
    node.line_side, node.touch = side, np.nan if straight else touch


@helper
def _relax(node: Record, span: Record, weight: float) -> None:
    """Set the line that stands for a ReLU or the identity: below it for a positive `weight`, else above."""
    low, high = span.low, span.high
    node.touch = np.nan
    node.offset = 0.0
    if node.kind < RELU or low >= 0:
        node.slope = 1.0
    elif high <= 0:
        node.slope = node.leak
    elif weight >= 0:
        node.slope = min(max(span.below, node.leak), 1.0)
        node.touch = 0.0
    else:
        node.slope = (high - node.leak * low) / (high - low)
        node.offset = (node.leak - node.slope) * low


@helper
def backward_pass(
    graph: Graph, ws: UnitWorkspace, spans: Records, objective: int, sign: float, stop: int
) -> float:
    """A lower bound on `sign` times the sum of the unit `objective`, given the spans before `stop`."""
    for u in range(max(stop, objective)):
        ws.slopes[u] = 0.0
    for k in range(len(ws.bends)):
        ws.bends[k] = 0.0
    for u in graph.curves:
        ws.nodes[u].sum_weight = sign if u == objective else 0.0
    pass_back(graph.weights, ws.nodes[objective], sign, ws.slopes)
    total = sign * ws.nodes[objective].bias - ws.nodes[objective].noise
    size = abs(total)
    work = 20.0 + stop / _SKIPS_PER_STEP
    for u in range(stop - 1, graph.n_inputs - 1, -1):
        node, span = ws.nodes[u], spans[u]
        weight = ws.slopes[u]
        if weight == 0 and stop < len(spans):
            continue
        work += 1
        if node.kind <= RELU:
            _relax(node, span, weight)
        else:
            _relax_curved(node, span, BELOW if weight >= 0 else ABOVE)
        if weight < 0 < node.plane_size and span.plane_share > 0 and is_bent(node, span):
            part, plane = weight * span.plane_share, ws.planes[u]
            for k in range(len(plane)):
                ws.bends[k] += part * plane[k]
            size -= weight * node.plane_size
            weight -= part
            work += len(plane) / OPERATIONS_PER_STEP
        node.sum_weight = span.multiplier
        if weight != 0:
            node.sum_weight += weight * node.slope
            total += weight * node.offset
            size += abs(weight) * (abs(node.offset) + abs(node.slope) * max(-span.low, span.high))
        if span.multiplier != 0:
            term = span.multiplier * (span.high if span.multiplier > 0 else span.low)
            total -= term
            size += abs(term)
        if node.sum_weight != 0:
            total += node.sum_weight * node.bias - abs(node.sum_weight) * node.noise
            size += abs(node.sum_weight * node.bias)
            if u < graph.constraints:
                pass_back(graph.weights, node, node.sum_weight, ws.slopes)
            else:
                pass_constraint_back(ws.entries, node, node.sum_weight, ws.slopes)
            work += 1 + node.count / OPERATIONS_PER_STEP
    ws.progress[0].work += work
    for j in range(graph.n_inputs):
        total += ws.slopes[j] * ws.nodes[j].old
        size += abs(ws.slopes[j] * ws.nodes[j].old)
    ws.progress[0].constant = bound = total + ws.bends[-1] - graph.rounding * size
    bound += input_step(graph, ws, spans, BELOW, _PRECISION if stop == len(spans) else _RANGE_PRECISION)
    return bound if size < INF and bound < INF else -INF


@helper
def _adam(moments: Record, gradient: float) -> float:
    """Update a parameter's moments, and return its direction of ascent."""
    moments.mean += (1 - _MEAN_MEMORY) * (gradient - moments.mean)
    moments.square += (1 - _SQUARE_MEMORY) * (gradient * gradient - moments.square)
    return moments.mean / np.sqrt(moments.square) if moments.square > 0 else 0.0


@helper
def _forward_pass(graph: Graph, ws: UnitWorkspace, spans: Records, share: float, length: float) -> None:
    """Follow the lines from the minimiser, which gets this `share` in the means, and take Adam's step."""
    for j in range(graph.n_inputs):
        node = ws.nodes[j]
        node.mean_value += share * (ws.values[j] - node.mean_value)
        node.mean_cost += share * (ws.trials[0, j].cost - node.mean_cost)
        node.mean_slope += share * (abs(ws.slopes[j]) - node.mean_slope)
    work = square_slopes = squares = 0.0
    for node in ws.nodes[graph.n_inputs : graph.outputs]:
        if node.kind == SQUARE:
            square_slopes, squares = square_slopes + abs(node.slope), squares + 1
    for u in range(graph.n_inputs, len(spans)):
        node, span = ws.nodes[u], spans[u]
        if node.source >= 0:
            z = ws.values[u]
        elif node.scale == 0:
            # The unit is constant, or nothing depends on it.
            ws.values[u] = node.least
            continue
        elif u < graph.constraints:
            z = node.bias + weighted_sum(graph.weights, node, ws.values)
        else:
            z = constraint_sum(ws.entries, node, ws.values)[0]
        ws.values[u] = node.slope * z + node.offset
        node.mean_value += share * (z - node.mean_value)
        work += 2 + node.count / OPERATIONS_PER_STEP
        work += _CURVED_STEPS if node.kind > RELU else 0
        if ws.slopes[u] < 0 < node.plane_size and is_bent(node, span):
            height, plane = 0.0, ws.planes[u]
            for k in range(len(plane)):
                height += plane[k] * ws.moves[k]
            rise = height - ws.values[u]
            ws.values[u] += span.plane_share * rise
            moved = span.plane_share + _SHARE_RATE * length * _adam(ws.moments[u, 2], ws.slopes[u] * rise)
            span.plane_share = min(max(moved, 0.0), 1.0)
            work += len(plane) / OPERATIONS_PER_STEP
        if not np.isnan(node.touch):
            spread = node.most_slope - node.least_slope if node.kind > RELU else 1.0
            if node.kind == SQUARE:
                # Its range may be far wider than where the margin is low, so steps follow the slopes' sizes.
                spread = min(spread, abs(node.slope) + square_slopes / squares)
            slope = node.slope + _SLOPE_RATE * length * spread * _adam(
                ws.moments[u, 0], ws.slopes[u] * (z - node.touch)
            )
            span.below, span.above = (slope, span.above) if ws.slopes[u] >= 0 else (span.below, slope)
        side = span.multiplier if span.multiplier != 0 else z - min(max(z, span.low), span.high)
        if side != 0:
            direction = _adam(ws.moments[u, 1], z - (span.high if side > 0 else span.low))
            moved = span.multiplier + _MULTIPLIER_RATE * length * node.scale * direction
            span.multiplier = moved if moved * side > 0 else 0.0
    ws.progress[0].work += work


@helper
def ascend(graph: Graph, ws: UnitWorkspace, spans: Records, steps: int, length: float) -> float:
    """Raise the bound on the margin for this many steps, or until it shows that the subproblem stays flagged.

    Returns the bound for the slopes and multipliers that it leaves in `spans`.
    """
    progress = ws.progress[0]
    for u in range(graph.n_inputs, len(spans)):
        for moments in ws.moments[u]:
            moments.mean = moments.square = 0.0
    bound = -INF
    for step in range(steps + 1):
        bound = backward_pass(graph, ws, spans, progress.objective, BELOW, len(spans))
        if step == steps or not -INF < bound <= progress.flag_margin:
            break
        _forward_pass(graph, ws, spans, 2 / (step + 2), length)
        length *= 1 - _DECAY / steps
    return bound
