"""Single edits in the unit search: repairing one, scoring it, and keeping the cheapest that pass.

A point is a value for each input, in `ws.point`. Nothing here bears on a proof, and what it keeps goes to the
referee.
"""

import numpy as np

from redan.core.arrays import Floats
from redan.search import relaxations
from redan.search.boxes.registers import INF, Record, Records
from redan.search.units.dual import OPERATIONS_PER_STEP, constraint_sum, output_size, pass_back, weighted_sum
from redan.search.units.inputs import curve_at, input_cost, restrict_to_cap
from redan.search.units.workspace import Graph, UnitWorkspace, helper

# A constraint holds if it is off by at most this share of its terms, well within the referee's tolerance.
_HOLDS = 2e-14
_REPAIR_SWEEPS = 8


@helper
def reset_inputs(graph: Graph, ws: UnitWorkspace, spans: Records) -> None:
    """Give each input every value that the rules allow within the cap."""
    for j in range(graph.n_inputs):
        spans[j].low, spans[j].high, spans[j].stays = ws.nodes[j].least, ws.nodes[j].most, True
    restrict_to_cap(graph, ws, spans)


@helper
def nearest_value(node: Record, span: Record, value: float) -> float:
    """The value in an input's span that is nearest to `value`."""
    valid = min(max(np.rint(value) if node.integer else value, span.low), span.high)
    if span.low > span.high or (span.stays and abs(value - node.old) <= abs(value - valid)):
        return node.old
    return valid


@helper
def point_cost(graph: Graph, ws: UnitWorkspace) -> float:
    """The cost of the edit."""
    total = 0.0
    for j in range(graph.n_inputs):
        if ws.point[j] != ws.nodes[j].old:
            cost = input_cost(ws.nodes[j], ws.point[j], graph.exponent)
            total = total + cost if graph.exponent else max(total, cost)
    return np.sqrt(total) if graph.exponent == 2 else total


@helper
def _excess(entries: Records, node: Record, point: Floats) -> float:
    """How far a constraint's sum is above its range, or below it if negative."""
    total, size = constraint_sum(entries, node, point)
    beyond = total - min(max(total, node.least), node.most)
    return 0.0 if abs(beyond) <= _HOLDS * size or (node.first >= 0 and point[node.first] == 0) else beyond


@helper
def _shifted(node: Record, value: float, move: float, exactly: bool, cap: float) -> float:
    """An input's `value` plus `move`, or the next whole number, as far as the rules and `cap` allow."""
    radius = max((cap - node.flat_price) / node.price, 0.0) if node.price > 0 else INF
    low, high = max(node.least, node.old - radius), min(node.most, node.old + radius)
    moved = value + move
    if node.integer:
        low, high = np.ceil(low), np.floor(high)
        moved = np.rint(moved) if exactly else np.ceil(moved) if move > 0 else np.floor(moved)
    moved = min(max(moved, low), high)
    return moved if low <= high and move * (moved - value) > 0 else value


@helper
def _repair(graph: Graph, ws: UnitWorkspace) -> bool:
    """Shift inputs until the constraints hold, the cheapest first and none back. False if that fails."""
    for j in range(graph.n_inputs):
        ws.nodes[j].scratch = 0.0
    for _ in range(_REPAIR_SWEEPS):
        valid = True
        ws.progress[0].work += len(ws.entries)
        for constraint in ws.nodes[graph.constraints :]:
            excess = _excess(ws.entries, constraint, ws.point)
            valid = valid and excess == 0
            # The first pass keeps each input within the cap, and the second goes wherever it must.
            for k in range(2 * constraint.count):
                if excess == 0:
                    break
                entry = ws.entries[constraint.start + k % constraint.count]
                node, value = ws.nodes[entry.input], ws.point[entry.input]
                move = -excess / entry.coefficient
                if abs(move) < INF and move * node.scratch >= 0:
                    cap = ws.progress[0].cap if k < constraint.count else INF
                    ws.point[entry.input] = _shifted(
                        node, value, move, constraint.least == constraint.most, cap
                    )
                    if ws.point[entry.input] != value:
                        node.scratch = move
                        excess = _excess(ws.entries, constraint, ws.point)
        if valid:
            return True
    return False


@helper
def evaluate(graph: Graph, ws: UnitWorkspace) -> float:
    """The margin at the point. Sets `ws.slopes` to its gradient."""
    for j in range(graph.n_inputs):
        ws.values[j] = ws.point[j]
        ws.slopes[j] = 0.0
    top = graph.outputs
    for u in range(graph.n_inputs, graph.constraints):
        node = ws.nodes[u]
        node.scratch = node.bias + weighted_sum(graph.weights, node, ws.values)
        if node.source >= 0:
            change, node.offset = curve_at(ws, u, ws.point[node.source])
            node.scratch += change
        ws.values[u] = relaxations.value(node.kind, node.leak, node.scratch)
        ws.slopes[u] = 0.0
        ws.progress[0].work += 2 + node.count / OPERATIONS_PER_STEP
        if u > graph.outputs and ws.values[u] > ws.values[top]:
            top = u
    ws.slopes[top] = 1.0
    for u in range(top, graph.n_inputs - 1, -1):
        node = ws.nodes[u]
        node.sum_weight = ws.slopes[u] * relaxations.slope(node.kind, node.leak, node.scratch)
        if node.sum_weight != 0:
            pass_back(graph.weights, node, node.sum_weight, ws.slopes)
    return ws.values[top] if not np.isnan(ws.values[top]) else INF


@helper
def _margin_noise(graph: Graph, ws: UnitWorkspace) -> float:
    """After `evaluate`, how far rounding may move the margin, to first order."""
    total = 0.0
    for u in range(graph.constraints):
        node = ws.nodes[u]
        ws.sizes[u] = abs(ws.values[u])
        if u >= graph.n_inputs:
            ws.sizes[u] = output_size(node, node.scratch, node.scratch, ws.sizes[u])
            if ws.slopes[u] != 0:
                total += abs(node.sum_weight) * (
                    node.base_noise + weighted_sum(graph.error_rates, node, ws.sizes)
                )
                total += abs(node.sum_weight) * node.offset if node.source >= 0 else 0.0
    return total


@helper
def offer_point(graph: Graph, ws: UnitWorkspace) -> float:
    """Repair the point, `evaluate` it, and keep it if it is the cheapest that surely passes, or that may."""
    progress = ws.progress[0]
    valid = _repair(graph, ws)
    margin = evaluate(graph, ws)
    cost = point_cost(graph, ws)
    if valid and margin <= progress.flag_margin and cost <= progress.sure_cost:
        progress.noise = _margin_noise(graph, ws)
        sure = margin + progress.noise <= progress.pass_margin
        if sure or cost < progress.cheapest:
            progress.cheapest = min(progress.cheapest, cost)
            progress.sure_cost = cost if sure else progress.sure_cost
            for j in range(graph.n_inputs):
                ws.best[0 if sure else 1, j] = ws.point[j]
    return margin
