"""Evasions under non-linear rules, by sequential linearisation.

Each non-linear constraint, and each formula of several free columns, is a constraint of the graph that no
proof uses. Here it becomes the rule's tangent at a point, by finite differences. The attack runs on the
tangents, and Newton's method brings its point back on the rules. Alternatives that hold unedited are kept.
"""

from collections.abc import Iterator

import numpy as np

from redan.core.arrays import Floats
from redan.search.units.attack import descend
from redan.search.units.graph import STRICTLY, PackedGraph, Row
from redan.search.units.workspace import UnitWorkspace

# For each round, how far past the threshold it aims, as a share of the unedited row's distance from it.
_OVERSHOOTS = (0.0, 0.0, 0.003, 0.01, 0.03, 0.1)
_ATTACK_STEPS = 20
_NEWTON_STEPS = 2
# The step of a finite difference, as a share of the input's size.
_STEP = 1e-6


def _linearise(packed: PackedGraph, ws: UnitWorkspace, row: Row) -> None:
    """Set the tangents at `ws.point`, and the point's derived inputs to their true values."""
    threat, graph, point = packed.threat, packed.graph, ws.point
    inputs = ws.nodes[: graph.n_inputs]
    tangents = ws.nodes[len(ws.nodes) - len(packed.rules.tangents) :]
    moved = np.unique(ws.entries["input"][tangents["start"][0] :])
    steps = _STEP * (np.abs(point) + np.abs(inputs["old"]) + 1e-3) * np.where(point < inputs["most"], 1, -1)
    steps = steps[moved]
    # Inputs by trials: the point, and then a step in each input that some tangent reads.
    trials = np.repeat(point[:, None], len(moved) + 1, axis=1)
    trials[moved, 1 + np.arange(len(moved))] += steps
    cells = dict(zip(packed.columns[packed.free].tolist(), trials[packed.free], strict=True))

    def unedited(column: int) -> Floats:
        return np.full(len(steps) + 1, row.cells[column])

    def edited(column: int) -> Floats:
        return cells[column] if column in cells else unedited(column)

    for column, formula in threat.derived:
        if not cells.keys().isdisjoint(formula.columns()):
            cells[column] = threat.as_recorded(column, formula.evaluate(edited, unedited))
    for node, tangent in zip(tangents, packed.rules.tangents, strict=True):
        rule = tangent.rule
        if tangent.column >= 0:
            values = np.where(
                np.isnan(edited(tangent.column)), packed.fill[tangent.column], edited(tangent.column)
            )
            own = int(np.searchsorted(packed.columns, tangent.column))
            point[own] = values[0] if np.isfinite(values[0]) else inputs["old"][own]
        elif row.binding[tangent.source] and rule.holds(unedited).all():
            values, own = rule.left.evaluate(edited, unedited) - rule.right.evaluate(edited, unedited), -1
        else:
            continue
        entries = ws.entries[node["start"] : node["start"] + node["count"]]
        slopes = np.nan_to_num((values[1:] - values[0]) / steps, nan=0, posinf=0, neginf=0)
        slopes = slopes[np.searchsorted(moved, entries["input"])]
        entries["coefficient"] = np.where(entries["input"] == own, -1, slopes)
        at_point = values[0] if own < 0 and np.isfinite(values[0]) else 0
        node["bias"] = at_point - entries["coefficient"] @ point[entries["input"]]
        node["least"] = 0 if rule.comparison == "==" else -np.inf
        node["most"] = -STRICTLY if rule.comparison == "<" else 0


def tangent_points(packed: PackedGraph, ws: UnitWorkspace, row: Row, limit: float) -> Iterator[Floats]:
    """Points within the cost `limit` that may pass and keep the rules. It leaves `ws` unfit for a proof."""
    graph, progress = packed.graph, ws.progress[0]
    ws.point[:] = ws.nodes["old"][: graph.n_inputs]
    progress["cap"], progress["by_influence"] = limit, False
    descend(graph, ws, 0, 1.0, limit)
    threshold = progress["pass_margin"]
    distance = ws.values[graph.outputs : graph.constraints].max() - threshold
    with np.errstate(all="ignore"):
        _linearise(packed, ws, row)
    for turn, overshoot in enumerate(_OVERSHOOTS):
        progress["sure_cost"] = progress["cheapest"] = np.inf
        progress["pass_margin"] = threshold - overshoot * distance
        descend(graph, ws, _ATTACK_STEPS, 3.0 / (1 + turn) ** 2, limit)
        if progress["sure_cost"] < np.inf:
            ws.point[:] = ws.best[0]
        for _ in range(_NEWTON_STEPS):
            with np.errstate(all="ignore"):
                _linearise(packed, ws, row)
            descend(graph, ws, 0, 1.0, limit)
        if ws.values[graph.outputs : graph.constraints].max() <= threshold:
            yield ws.point.copy()
