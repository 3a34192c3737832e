"""Depth-first branch and bound over the ranges of a network's units and inputs.

Invariant of a proof: every valid edit that costs at most `progress.cap` and may pass lies in a subproblem on
the stack. A subproblem leaves the stack only if its bound is flagged, or if it is replaced by two that cover
it. A range shrinks only by values at which the bound is flagged. So an empty stack proves that nothing within
the final cap passes. How a split is chosen affects only speed.
"""

import numpy as np

from redan.core.arrays import Floats
from redan.models.forms.activations import ABS, IDENTITY, RELU
from redan.search import relaxations
from redan.search.boxes.registers import INF, Record, Records
from redan.search.relaxations import ABOVE, BELOW
from redan.search.units.dual import ascend, backward_pass, is_bent, output_size, weighted_sum
from redan.search.units.inputs import curve_at, input_cost, restrict_to_cap
from redan.search.units.points import nearest_value, offer_point
from redan.search.units.simplex import note_vertices, set_plane, start_at_origin
from redan.search.units.workspace import Graph, UnitWorkspace, helper, kernel

# Why `branch_and_bound` returned.
FINISHED, FOUND, STUCK, PAUSED = range(4)
# Near float32's largest number, a library may answer anything.
_LARGEST_SIZE = 1e34
# The steps of ascent for a subproblem, which starts from its parent's slopes and multipliers.
_STEPS = 4
_STEPS_AFTER_TIGHTENING = 6
# Ranges are tightened at the root and after this many splits, while the shortfall falls to this share.
_SPLITS_BETWEEN_TIGHTENINGS = 3
_LEAST_PROGRESS = 0.92
# A probe covers this share of the way from an end of the range to the mean minimiser. Its multiplier is this
# many times the shortfall over the width of the range.
_PROBE_SHARE = 0.8
_PROBE_MULTIPLIER = 4.0
# A unit's loss is taken where it is worst, and an input's at the minimiser, where part of it is chance.
_INPUT_WEIGHT = 0.2


@helper
def _interval_sum(graph: Graph, ws: UnitWorkspace, node: Record) -> tuple[float, float]:
    """A sum's range by interval arithmetic, as in `relaxations.add_input`. It keeps a variance positive."""
    if node.first < graph.n_inputs:
        return -INF, INF
    low, high = node.bias - node.base_noise, node.bias + node.base_noise
    for i in range(node.count):
        read = ws.nodes[node.first + i]
        weight, rate = graph.weights[node.start + i], graph.error_rates[node.start + i]
        floor = ws.sizes[node.first + i] - max(-read.least, read.most)
        at_least, at_most = rate * (abs(read.least) + floor), rate * (abs(read.most) + floor)
        low += min(weight * read.least - at_least, weight * read.most - at_most)
        high += max(weight * read.least + at_least, weight * read.most + at_most)
    return low, high


@helper
def _set_scales(graph: Graph, ws: UnitWorkspace, spans: Records) -> None:
    """Set the typical size of each multiplier. A unit's adds up its paths to the outputs in squares."""
    for u in range(graph.constraints - 1, graph.n_inputs - 1, -1):
        node, span = ws.nodes[u], spans[u]
        steepness = (node.most - node.least) / (span.high - span.low + 1e-300)
        node.scale = (
            1.0
            if u >= graph.outputs
            else np.sqrt(node.scale) * (np.sign(steepness) if node.kind <= RELU else steepness)
        )
        for i in range(node.count):
            ws.nodes[node.first + i].scale += (node.scale * graph.weights[node.start + i]) ** 2
    # A constraint's is where it competes with the slopes of its inputs, or with an average input's.
    backward_pass(graph, ws, spans, ws.progress[0].objective, BELOW, graph.outputs)
    average = 0.0
    for j in range(graph.n_inputs):
        ws.nodes[j].scratch = max(spans[j].high - spans[j].low, 0.0)
        average += abs(ws.slopes[j]) * ws.nodes[j].scratch / graph.n_inputs
    for node in ws.nodes[graph.constraints :]:
        along = length = 1e-300
        for entry in ws.entries[node.start : node.start + node.count]:
            width = ws.nodes[entry.input].scratch
            along += abs(entry.coefficient) * width * (abs(ws.slopes[entry.input]) * width + average) / 2
            length += (entry.coefficient * width) ** 2
        node.scale = along / length


@helper
def _set_range(graph: Graph, ws: UnitWorkspace, spans: Records, u: int) -> None:
    """Narrow the unit's range by CROWN and give it a plane, unless it is known to be straight there."""
    node, span = ws.nodes[u], spans[u]
    is_known = span.high - span.low < INF
    low, high = _interval_sum(graph, ws, node) if node.source < 0 else (-INF, INF)
    span.low, span.high = max(span.low, low), min(span.high, high)
    if is_known and node.source < 0 and not is_bent(node, span):
        return
    stop = max(node.first + node.count, graph.n_inputs)
    wants_plane = ws.progress[0].has_planes and node.kind != IDENTITY
    span.low = max(span.low, backward_pass(graph, ws, spans, u, BELOW, stop))
    if wants_plane:
        note_vertices(graph, ws, spans, ws.vertices[0])
    span.high = min(span.high, -backward_pass(graph, ws, spans, u, ABOVE, stop))
    if wants_plane and is_bent(node, span):
        note_vertices(graph, ws, spans, ws.vertices[1])
        set_plane(graph, ws, spans, u)


@kernel
def start_search(graph: Graph, ws: UnitWorkspace, limits: Floats, known: Records) -> bool:
    """Put the problem with the `known` spans on the stack, with narrower ranges. False if one has no bound.

    `limits` has the least and the most of each constraint's sum.
    """
    progress = ws.progress[0]
    spans = ws.stack[0]
    progress.top, progress.objective, progress.shortfall = 0, graph.outputs, INF
    ws.splits[0] = _SPLITS_BETWEEN_TIGHTENINGS
    for u in range(len(spans)):
        spans[u] = known[u]
    if not restrict_to_cap(graph, ws, spans):
        progress.top = -1
        return True
    for j in range(graph.n_inputs):
        moves = spans[j].low <= spans[j].high
        ws.sizes[j] = max(abs(ws.nodes[j].old), max(-spans[j].low, spans[j].high) if moves else 0.0)
        if not ws.sizes[j] < _LARGEST_SIZE:
            return False
    for u in range(graph.n_inputs, graph.constraints):
        node, span = ws.nodes[u], spans[u]
        node.noise = node.base_noise + weighted_sum(graph.error_rates, node, ws.sizes)
        span.multiplier = node.scale = node.plane_size = 0.0
        if u >= graph.outputs:
            span.low, span.high = -INF, INF
        _set_range(graph, ws, spans, u)
        if span.low > span.high:
            progress.top = -1
            return True
        node.least, node.most = relaxations.value_range(node.kind, node.leak, span.low, span.high)
        ws.sizes[u] = output_size(node, span.low, span.high, max(-node.least, node.most))
        if not ws.sizes[u] + abs(span.low) + abs(span.high) < _LARGEST_SIZE:
            return False
        start = start_at_origin(ws, span) if node.plane_size else (span.low + span.high) / 2
        span.below = span.above = relaxations.slope(node.kind, node.leak, start)
        if u >= graph.outputs and span.low > spans[progress.objective].low:
            progress.objective = u
    _set_scales(graph, ws, spans)
    for u in range(graph.outputs, graph.constraints):
        spans[u].low, spans[u].high = (
            -_LARGEST_SIZE,
            progress.flag_margin if u != progress.objective else _LARGEST_SIZE,
        )
    for u in range(graph.constraints, len(spans)):
        node, span = ws.nodes[u], spans[u]
        span.low, span.high, span.multiplier = (
            limits[u - graph.constraints, 0],
            limits[u - graph.constraints, 1],
            0.0,
        )
        node.noise = node.base_noise
        for entry in ws.entries[node.start : node.start + node.count]:
            node.noise += entry.tolerance * ws.sizes[entry.input]
    return True


@helper
def _tighten(graph: Graph, ws: UnitWorkspace, spans: Records) -> None:
    """Shrink the range of each bent unit, by bounding the margin over its two outer parts.

    If the bound falls short by d, and the inner end of the part has the multiplier m, then only the values
    within d / m of that end can pass.
    """
    progress = ws.progress[0]
    for turn in range(2 * graph.n_inputs, 2 * graph.outputs):
        u, side = turn // 2, BELOW if turn % 2 else ABOVE
        node, span = ws.nodes[u], spans[u]
        if not is_bent(node, span) or node.scale == 0:
            continue
        low, high, multiplier = span.low, span.high, span.multiplier
        end = low if side == BELOW else high
        end += _PROBE_SHARE * (min(max(node.mean_value, low), high) - end)
        span.low, span.high = (low, end) if side == BELOW else (end, high)
        span.multiplier = side * _PROBE_MULTIPLIER * progress.shortfall / (high - low)
        shortfall = progress.flag_margin - backward_pass(
            graph, ws, spans, progress.objective, BELOW, len(spans)
        )
        if not shortfall < 0:
            end -= shortfall / span.multiplier * (1 + 1e-9) + side * 1e-15 * abs(end)
        span.low = end if side == BELOW and end > low else low
        span.high = end if side == ABOVE and end < high else high
        span.multiplier = multiplier


@helper
def _input_split(graph: Graph, ws: UnitWorkspace, j: int, span: Record) -> tuple[float, float]:
    """What the bound loses by relaxing an input's whole numbers, flat price or curves; and where to cut."""
    node = ws.nodes[j]
    loss = node.mean_slope * abs(nearest_value(node, span, node.mean_value) - node.mean_value)
    if node.flat_price > 0 and span.stays and node.mean_cost > 0:
        unpaid = input_cost(node, node.mean_value, graph.exponent) - node.mean_cost
        loss += ws.progress[0].cost_multiplier * min(unpaid, node.mean_cost)
    cut, distance = node.mean_value, INF
    pieces = node.count if node.scratch > loss else 0
    loss = max(loss, abs(node.scratch)) if node.integer and node.mean_value % 1 != 0 else loss
    for line in ws.lines[j, :pieces]:
        if span.low < line.high < span.high and abs(line.high - node.mean_value) < distance:
            loss, cut, distance = node.scratch, line.high, abs(line.high - node.mean_value)
    return loss, cut


@helper
def _choose_split(graph: Graph, ws: UnitWorkspace, spans: Records) -> tuple[int, float]:
    """The node whose relaxation costs the bound most, or -1; and where to split it."""
    best, most, best_cut = -1, 0.0, 0.0
    for j in range(graph.n_inputs):
        ws.nodes[j].scratch = 0.0
    for u in range(graph.outputs - 1, -1, -1):
        node, span = ws.nodes[u], spans[u]
        loss = cut = 0.0
        if u < graph.n_inputs:
            if span.low < span.high or (span.low == span.high and span.stays and span.low != node.old):
                loss, cut = _input_split(graph, ws, u, span)
                loss *= _INPUT_WEIGHT
        elif node.source >= 0:
            source = ws.nodes[node.source]
            change, error = curve_at(ws, u, nearest_value(source, spans[node.source], source.mean_value))
            source.scratch += (
                node.sum_weight * (node.bias + change - node.mean_value) - abs(node.sum_weight) * error
            )
        elif is_bent(node, span):
            if node.kind != RELU and node.kind != ABS:
                cut = (span.low + span.high + 2 * min(max(node.mean_value, span.low), span.high)) / 4
            gap = relaxations.value(node.kind, node.leak, cut) - node.slope * cut - node.offset
            loss = abs(ws.slopes[u] * gap) + 1e-300
        if loss > most:
            best, most, best_cut = u, loss, cut
    return best, best_cut


@helper
def _split(graph: Graph, ws: UnitWorkspace, u: int, cut: float) -> None:
    """Replace the last subproblem by two. The one with the mean minimiser goes on top."""
    progress = ws.progress[0]
    node = ws.nodes[u]
    for v in range(len(ws.nodes)):
        ws.stack[progress.top + 1, v] = ws.stack[progress.top, v]
    later, first = ws.stack[progress.top, u], ws.stack[progress.top + 1, u]
    ws.splits[progress.top + 1] = ws.splits[progress.top] = ws.splits[progress.top] + 1
    progress.top += 1
    if u < graph.n_inputs and first.stays:
        inside = first.low <= node.old <= first.high and (not node.integer or node.old == np.floor(node.old))
        if node.flat_price > 0 or not inside:
            later.low, later.high = INF, -INF
            first.stays = False
            return
    cut = (
        min(max(np.floor(cut), first.low), first.high - 1)
        if node.integer
        else min(max(cut, first.low), first.high)
    )
    left, right = (first, later) if node.mean_value <= cut + 0.5 * node.integer else (later, first)
    left.high, right.low = cut, cut + node.integer
    left.stays, right.stays = left.stays and node.old <= cut, right.stays and node.old > cut


@kernel
def branch_and_bound(graph: Graph, ws: UnitWorkspace, work: float, steps: int, length: float) -> int:
    """Go on with the stack until `progress.work` reaches `work`, or until it finds an evasion within the cap.

    The first subproblem gets these `steps` of ascent, of this `length`. STUCK means that the last one can be
    neither discarded nor split. `ws.point` is left near the last mean minimiser.
    """
    progress = ws.progress[0]
    while progress.top >= 0:
        spans = ws.stack[progress.top]
        bound = ascend(graph, ws, spans, steps, length) if restrict_to_cap(graph, ws, spans) else INF
        steps, length = _STEPS, 1.0
        shortfall = progress.last_shortfall = progress.flag_margin - bound
        if shortfall < 0:
            progress.top -= 1
            progress.shortfall = INF
            continue
        for j in range(graph.n_inputs):
            ws.point[j] = nearest_value(ws.nodes[j], spans[j], ws.nodes[j].mean_value)
        u, cut = _choose_split(graph, ws, spans)
        offer_point(graph, ws)
        if progress.cheapest <= progress.cap:
            return FOUND
        if progress.work > work:
            return PAUSED
        if ws.splits[progress.top] >= _SPLITS_BETWEEN_TIGHTENINGS:
            if shortfall < _LEAST_PROGRESS * progress.shortfall:
                progress.shortfall = shortfall
                _tighten(graph, ws, spans)
                steps = _STEPS_AFTER_TIGHTENING
                continue
            ws.splits[progress.top], progress.shortfall = 0, INF
        if u < 0 or progress.top + 3 > len(ws.stack) or not shortfall < INF:
            return STUCK
        _split(graph, ws, u, cut)
    return FINISHED
