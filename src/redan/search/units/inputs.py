"""The input step: the minimum of a linear function over the edits within a cost.

Under `max` each input takes the better end of its range. Under `sum` and `l2` the cap gets a Lagrange
multiplier, which leaves a problem in one variable for each input. Those are solved exactly, with whole
numbers and flat prices. Any multiplier gives a sound bound, and cutting planes find the best.
"""

import numpy as np

from redan.search.boxes.costs import COST_ERROR
from redan.search.boxes.registers import INF, Record, Records
from redan.search.units.workspace import Graph, UnitWorkspace, helper

_MOST_TRIALS = 40
# The first step from the last multiplier, as a factor. Each further one is the square of the last.
_FIRST_FACTOR = 1.1


@helper
def input_cost(node: Record, value: float, exponent: int) -> float:
    """An input's term in the cost, if it is set to `value` and pays its flat price."""
    cost = node.price * abs(value - node.old) + node.flat_price
    return cost * cost if exponent == 2 else cost


@helper
def restrict_to_cap(graph: Graph, ws: UnitWorkspace, spans: Records) -> bool:
    """Keep for each input what the cap can pay for. False if that leaves one of them no value."""
    for j in range(graph.n_inputs):
        node, span = ws.nodes[j], spans[j]
        spare = ws.progress[0].cap * (1 + COST_ERROR) - node.flat_price
        radius = -INF if spare < 0 else spare / node.price if node.price > 0 else INF
        span.low, span.high = max(span.low, node.old - radius), min(span.high, node.old + radius)
        if node.integer:
            span.low, span.high = np.ceil(span.low), np.floor(span.high)
        if span.low > span.high and not span.stays:
            return False
    return True


@helper
def _best_between(
    node: Record, low: float, high: float, slope: float, curvature: float, multiplier: float, exponent: int
) -> tuple[float, float, float]:
    """The edit in [low, high] that minimises slope * change + curvature * change^2 / 2 + multiplier * cost.

    Returns its value, its cost and the first two terms. The function is convex, so its best whole number is
    next to its best number.
    """
    marginal = multiplier * node.price
    pull = abs(slope) - (2 * marginal * node.flat_price if exponent == 2 else marginal)
    move = pull / (curvature + (2 * marginal * node.price if exponent == 2 else 0.0)) if pull > 0 else 0.0
    ideal = min(max(node.old - move if slope > 0 else node.old + move, low), high)
    value = np.floor(ideal) if node.integer else ideal
    cost = input_cost(node, value, exponent)
    term = (slope + curvature * (value - node.old) / 2) * (value - node.old)
    if value < ideal:
        next_cost = input_cost(node, value + 1, exponent)
        next_term = (slope + curvature * (value + 1 - node.old) / 2) * (value + 1 - node.old)
        if next_term + multiplier * next_cost < term + multiplier * cost:
            return value + 1, next_cost, next_term
    return value, cost, term


@helper
def _best_on_pieces(
    node: Record, span: Record, lines: Records, rates: tuple[float, float], multiplier: float, exponent: int
) -> tuple[float, float, float]:
    """As `best_value`, for an input that has curves, or other `rates` above its old value than below."""
    best, least = (node.old, 0.0, 0.0), 0.0 if span.stays else INF
    halves = 1 if rates[0] == rates[1] else 2
    for line in lines[: max(node.count, 1)]:
        for half in range(halves):
            low, high = max(line.low, span.low), min(line.high, span.high)
            if halves == 2:
                low, high = (low, min(high, node.old)) if half else (max(low, node.old), high)
            if node.integer:
                low, high = np.ceil(low), np.floor(high)
            if low <= high:
                slope, curvature = rates[half] + line.rate, node.curvature + line.curvature
                value, cost, term = _best_between(node, low, high, slope, curvature, multiplier, exponent)
                if term + line.offset + multiplier * cost < least:
                    best, least = (value, cost, term + line.offset), term + line.offset + multiplier * cost
    return best


@helper
def best_value(
    graph: Graph, ws: UnitWorkspace, span: Record, j: int, multiplier: float
) -> tuple[float, float, float]:
    """The value of input j that minimises its term plus multiplier * cost; and that cost and term."""
    node = ws.nodes[j]
    above, below = ws.slopes[j] + ws.bends[2 * j], ws.slopes[j] - ws.bends[2 * j + 1]
    too_dear = max(-above, below) <= (0.0 if graph.exponent == 2 else multiplier * node.price)
    if span.low > span.high or (span.stays and too_dear and not node.count):
        return node.old, 0.0, 0.0
    if node.count or above != below:
        return _best_on_pieces(node, span, ws.lines[j], (above, below), multiplier, graph.exponent)
    value, cost, term = _best_between(
        node, span.low, span.high, above, node.curvature, multiplier, graph.exponent
    )
    return (node.old, 0.0, 0.0) if span.stays and term + multiplier * cost >= 0 else (value, cost, term)


@helper
def curve_at(ws: UnitWorkspace, u: int, value: float) -> tuple[float, float]:
    """How far the curve u is from its bias where its input has this value, and the error of that."""
    node = ws.nodes[u]
    source = ws.nodes[node.source]
    if value == source.old:
        return 0.0, 0.0
    piece = 0
    for k in range(source.count):
        piece = k if ws.lines[node.source, k].low <= value else piece
    line = ws.pieces[node.table, piece]
    return line.offset + line.rate * (value - source.old), line.error


@helper
def _add_up_curves(graph: Graph, ws: UnitWorkspace, side: float) -> None:
    """Set each input's lines to its curves times their `sum_weight`, with their errors on that `side`."""
    for u in graph.curves:
        for line in ws.lines[ws.nodes[u].source]:
            line.offset = line.rate = line.curvature = 0.0
    for u in graph.curves:
        node = ws.nodes[u]
        for k in range(ws.nodes[node.source].count):
            line, piece = ws.lines[node.source, k], ws.pieces[node.table, k]
            line.offset += (node.sum_weight + node.curvature * piece.offset / 2) * piece.offset
            line.offset -= side * abs(node.sum_weight) * piece.error
            line.rate += (node.sum_weight + node.curvature * piece.offset) * piece.rate
            line.curvature += node.curvature * piece.rate * piece.rate
        ws.progress[0].work += 2 + ws.nodes[node.source].count


@helper
def input_step(graph: Graph, ws: UnitWorkspace, spans: Records, side: float, precision: float) -> float:
    """A lower bound on the sum of `ws.slopes` times the inputs' changes, and of the curves', within the cap.

    Sets `ws.values` to the minimiser of the convex relaxation, and `ws.trials[0]` to its costs. The
    curves' errors count against a proof if `side` is BELOW, and against an attack if it is ABOVE.
    """
    _add_up_curves(graph, ws, side)
    progress = ws.progress[0]
    allowed = (progress.cap * (1 + COST_ERROR)) ** graph.exponent
    multiplier = progress.cost_multiplier if graph.exponent else 0.0
    # The best trials within the cap and over it: their rows in `ws.trials`, multipliers, totals and costs.
    within, within_multiplier, within_total, within_cost = -1, 0.0, 0.0, 0.0
    over, over_multiplier, over_total, over_cost = -1, 0.0, 0.0, 0.0
    factor = _FIRST_FACTOR
    bound = -INF
    for _ in range(_MOST_TRIALS):
        row = 0
        while row in (within, over):
            row += 1
        total = size = cost = work = 0.0
        for j in range(graph.n_inputs):
            trial = ws.trials[row, j]
            # The best value's cost never rises with the multiplier, so it may be settled already.
            if over >= 0 and ws.trials[over, j].cost == (ws.trials[within, j].cost if within >= 0 else 0):
                trial.value, trial.cost, trial.term = (
                    ws.trials[over, j].value,
                    ws.trials[over, j].cost,
                    ws.trials[over, j].term,
                )
            else:
                trial.value, trial.cost, trial.term = best_value(graph, ws, spans[j], j, multiplier)
                work += 1 + ws.nodes[j].count
            total += trial.term
            size += abs(trial.term)
            cost += trial.cost
        progress.work += work
        progress.cost_multiplier = multiplier
        lagrangian = total + multiplier * (cost - allowed)
        bound = max(bound, lagrangian - graph.rounding * (size + multiplier * (cost + allowed)))
        if cost <= allowed or graph.exponent == 0:
            within, within_multiplier, within_total, within_cost = row, multiplier, total, cost
        else:
            over, over_multiplier, over_total, over_cost = row, multiplier, total, cost
        if within >= 0 and over >= 0:
            # Each trial is a line above the dual function, which is no higher than where these two cross.
            crossing = (within_total - over_total) / (over_cost - within_cost)
            multiplier = min(max(crossing, over_multiplier), within_multiplier)
            if over_total + multiplier * (over_cost - allowed) - bound <= precision * abs(bound):
                break
        elif within >= 0:
            if multiplier == 0:
                break
            multiplier = multiplier / factor if factor < 100 else 0.0
        elif multiplier == 0:
            multiplier = (size + 1e-30) / cost
        elif factor < 1e30:
            multiplier *= factor
        else:
            # Even the cheapest values cost too much, and the bound is vast.
            progress.cost_multiplier = 0.0
            break
        factor *= factor
    share = 0.0 if over < 0 or within < 0 else (allowed - within_cost) / (over_cost - within_cost)
    within, over = within if within >= 0 else over, over if over >= 0 else within
    for u in graph.curves:
        node = ws.nodes[u]
        ws.values[u] = node.bias
        for row, part in ((within, 1 - share), (over, share)):
            change, error = curve_at(ws, u, ws.trials[row, node.source].value)
            ws.values[u] += part * (change - side * np.sign(node.sum_weight) * error)
    for j in range(graph.n_inputs):
        cheap, dear = ws.trials[within, j], ws.trials[over, j]
        ws.values[j] = cheap.value + share * (dear.value - cheap.value)
        ws.trials[0, j].cost = cheap.cost + share * (dear.cost - cheap.cost)
        if progress.has_planes:
            old = ws.nodes[j].old
            ws.moves[2 * j] = (1 - share) * max(cheap.value - old, 0.0) + share * max(dear.value - old, 0.0)
            ws.moves[2 * j + 1] = ws.moves[2 * j] - (ws.values[j] - old)
    return bound
