"""A minimum-cost gradient attack that keeps to whole numbers and linear constraints.

Each step minimises the margin's linear model plus a proximal term within a radius, by `inputs.input_step`,
and is projected on the constraints by coordinate ascent on their multipliers. The radius follows Newton's
rule for the cost at which the margin meets the threshold, much as in Pintor et al., "Fast Minimum-norm
Adversarial Attacks through Adaptive Norm Constraints". The steps shrink, so coarse columns settle first.
"""

import numpy as np

from redan.search.boxes.registers import INF, Records
from redan.search.relaxations import ABOVE
from redan.search.units.dual import constraint_sum, pass_constraint_back
from redan.search.units.inputs import best_value, input_step
from redan.search.units.points import evaluate, nearest_value, offer_point, point_cost, reset_inputs
from redan.search.units.workspace import Graph, UnitWorkspace, helper, kernel

# The last step's length, as a share of the radius.
_LAST_LENGTH = 0.03
# The attack aims past the threshold by this share of what its edit gains, times the step's length.
_OVERSHOOT = 0.01
# Libraries that work in float32 refuse or garble much larger values.
_LARGEST_CHANGE = 1e30
_PRECISION = 1e-4
_PROJECTION_SWEEPS = 2
_LINE_SEARCH_TRIALS = 16
# The changes that `trim` tries to take back.
_MOST_TRIMS = 64


@helper
def _project(graph: Graph, ws: UnitWorkspace, spans: Records) -> None:
    """Set each constraint's multiplier so that the inputs' best values meet it, and move the point there."""
    progress = ws.progress[0]
    for turn in range(_PROJECTION_SWEEPS * (len(spans) - graph.constraints)):
        u = graph.constraints + turn % (len(spans) - graph.constraints)
        node, span = ws.nodes[u], spans[u]
        total = constraint_sum(ws.entries, node, ws.point)[0]
        side = np.sign(
            span.multiplier if span.multiplier != 0 else total - min(max(total, node.least), node.most)
        )
        if side == 0 or (node.first >= 0 and ws.point[node.first] == 0 and span.multiplier == 0):
            continue
        limit = node.most if side > 0 else node.least
        step = 1e-300
        entries = ws.entries[node.start : node.start + node.count]
        for entry in entries:
            step += entry.coefficient**2 / ws.nodes[entry.input].curvature
        step = (total - limit) / step
        # The step grows until it passes the root, and is then bisected.
        growth = 4.0
        for _ in range(_LINE_SEARCH_TRIALS):
            step = side * max(side * step, -abs(span.multiplier))
            if step == 0:
                break
            span.multiplier += step
            pass_constraint_back(ws.entries, node, step, ws.slopes)
            for entry in entries:
                j = entry.input
                ws.point[j] = best_value(graph, ws, spans[j], j, progress.cost_multiplier)[0]
            progress.work += 3 * node.count
            beyond = constraint_sum(ws.entries, node, ws.point)[0] - limit
            if abs(beyond) <= 0.02 * abs(total - limit):
                break
            growth = 0.5 if beyond * step < 0 else growth
            step = np.sign(beyond) * abs(step) * growth


@kernel
def descend(graph: Graph, ws: UnitWorkspace, steps: int, length: float, limit: float) -> None:
    """Attack from `ws.point`, within the cost `limit`. The first step is `length` times the radius."""
    progress = ws.progress[0]
    spans = ws.stack[len(ws.stack) - 1]
    cap = progress.cap
    for u in range(graph.constraints, len(spans)):
        spans[u].multiplier = 0.0
    for k in range(len(ws.bends)):
        ws.bends[k] = 0.0
    shrink = (_LAST_LENGTH / length) ** (1 / steps)
    radius = point_cost(graph, ws)
    for step in range(steps):
        margin = offer_point(graph, ws)
        # `gain` is what the edit does to the margin, and `rate` the most that a unit of cost can do.
        gain = rate = distance = 0.0
        moved = 0
        for u in range(graph.outputs):
            ws.nodes[u].momentum += (ws.slopes[u] - ws.nodes[u].momentum) * (0.5 if step else 1.0)
            ws.nodes[u].scratch = 0.0
        for u in graph.curves:
            node = ws.nodes[u]
            ws.nodes[node.source].scratch += node.momentum * (ws.values[u] - node.bias)
            distance += node.influence * (ws.values[u] - node.bias) ** 2
        for j in range(graph.n_inputs):
            node = ws.nodes[j]
            gain += abs(node.momentum * (ws.point[j] - node.old) + node.scratch)
            moved += ws.point[j] != node.old
            distance += node.influence * (ws.point[j] - node.old) ** 2 if progress.by_influence else 0.0
            rate = max(rate, abs(node.momentum) / node.price if node.price > 0 else 0.0)
        if not gain + abs(margin) < INF:
            break
        short = margin - progress.pass_margin + 2 * progress.noise
        if radius == 0:
            radius = short / rate if short > 0 and rate > 0 else min(cap, 1.0)
        else:
            change = short / gain + _OVERSHOOT * min(length, 1.0) if gain > 0 else INF
            radius *= 1 + min(max(change, -0.5), 3.0 if progress.sure_cost == INF else 0.3)
        radius = progress.cap = min(radius, limit, progress.sure_cost)
        reset_inputs(graph, ws, spans)
        for j in range(graph.n_inputs):
            node, span = ws.nodes[j], spans[j]
            span.low, span.high = max(span.low, -_LARGEST_CHANGE), min(span.high, _LARGEST_CHANGE)
            width = (
                radius / node.price
                if node.price > 0
                else min(span.high - span.low, abs(node.old) + abs(ws.point[j]) + 1)
            )
            stiffness = gain / (1 if graph.exponent else moved) if gain > 0 else 1e-2 * abs(short)
            node.curvature = stiffness / (length * width * width) + 1e-300 if width > 0 else 1e300
            if progress.by_influence and distance > 0 and gain > 0:
                node.curvature = gain * node.influence / (length * distance) + 1e-3 * node.curvature
            ws.slopes[j] = node.momentum - node.curvature * (ws.point[j] - node.old)
        for u in graph.curves:
            node = ws.nodes[u]
            node.curvature = gain * node.influence / (length * distance) if distance > 0 else 0.0
            node.sum_weight = node.momentum - node.curvature * (ws.values[u] - node.bias)
        for u in range(graph.constraints, len(spans)):
            pass_constraint_back(ws.entries, ws.nodes[u], spans[u].multiplier, ws.slopes)
        input_step(graph, ws, spans, ABOVE, _PRECISION)
        for j in range(graph.n_inputs):
            ws.point[j] = nearest_value(ws.nodes[j], spans[j], ws.values[j])
        _project(graph, ws, spans)
        length *= shrink
    offer_point(graph, ws)
    progress.cap = cap
    for node in ws.nodes:
        node.curvature = 0.0


@kernel
def trim(graph: Graph, ws: UnitWorkspace) -> None:
    """Take back what the best sure evasion does not need, the changes that do least for their cost first."""
    progress = ws.progress[0]
    for j in range(graph.n_inputs):
        ws.point[j] = ws.best[0, j]
    margin = evaluate(graph, ws)
    for j in range(graph.n_inputs):
        node = ws.nodes[j]
        node.momentum = -ws.slopes[j] * (ws.point[j] - node.old)
    for u in graph.curves:
        ws.nodes[ws.nodes[u].source].momentum -= ws.slopes[u] * (ws.values[u] - ws.nodes[u].bias)
    for j in range(graph.n_inputs):
        node = ws.nodes[j]
        change = ws.point[j] - node.old
        cost = (node.price * abs(change) + node.flat_price) ** graph.exponent
        node.mean_slope = node.momentum / (cost + 1e-300) if change != 0 else INF
    for _ in range(_MOST_TRIMS):
        j = 0
        for i in range(graph.n_inputs):
            ws.point[i] = ws.best[0, i]
            j = i if ws.nodes[i].mean_slope < ws.nodes[j].mean_slope else j
        node = ws.nodes[j]
        if node.mean_slope == INF:
            break
        node.mean_slope = INF
        spare = progress.pass_margin - margin - 1.01 * progress.noise
        share = min(spare / node.momentum, 1.0) if node.momentum > 0 else 1.0
        value = ws.point[j] + share * (node.old - ws.point[j])
        if node.integer:
            value = np.ceil(value) if value > node.old else np.floor(value)
        value = node.old if share == 1 else min(max(value, node.least), node.most)
        if value != ws.point[j] and share > 1e-6 and (share == 1 or graph.exponent):
            ws.point[j] = value
            trimmed = offer_point(graph, ws)
            margin = trimmed if ws.best[0, j] == value else margin
