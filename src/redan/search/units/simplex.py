"""Upper bounds on units under a `sum` cost, from Jensen's inequality over the simplex of edits.

An edit within the cap is a weighted mean of its box's cheapest point, the *origin*, and of the *vertices*,
each of which spends all the spare cost on one input's increase or decrease. Between two functions that are
linear in those weights, the largest value of a convex function is convex. So it is at most the same mean of
its values at the origin and the vertices. That is the unit's *plane*. Unlike a line over each unit's whole
range, planes do not let all the units be at their extremes at once.
"""

from redan.core.arrays import Floats
from redan.models.forms.activations import LEAST_INPUT, SHAPE_TABLE
from redan.search import relaxations
from redan.search.boxes.costs import COST_ERROR
from redan.search.boxes.registers import INF, Record, Records
from redan.search.units.workspace import Graph, UnitWorkspace, helper

# A plane starts unused if its vertices lie this many times farther than the unit's sum can rise.
_MOST_OVERSHOOT = 1.5


@helper
def _cheapest(node: Record, span: Record) -> float:
    return node.old if span.stays else min(max(node.old, span.low), span.high)


@helper
def _spare_cost(graph: Graph, ws: UnitWorkspace, spans: Records) -> float:
    """What is left of the cap at the cheapest point of the spans, or a little more."""
    spare = ws.progress[0].cap * (1 + COST_ERROR)
    for j in range(graph.n_inputs):
        spare -= ws.nodes[j].price * abs(_cheapest(ws.nodes[j], spans[j]) - ws.nodes[j].old)
    return max(spare, 0.0) + COST_ERROR * ws.progress[0].cap


@helper
def note_vertices(graph: Graph, ws: UnitWorkspace, spans: Records, changes: Floats) -> None:
    """Set `changes` to a function under the last backward pass's: at each vertex, and then at the origin."""
    spare = _spare_cost(graph, ws, spans)
    base = ws.progress[0].constant
    size = abs(base)
    for j in range(graph.n_inputs):
        node, span = ws.nodes[j], spans[j]
        # The input's term is at least `level`, plus its distance from the origin times a secant's slope.
        origin = _cheapest(node, span) - node.old
        level, up, down = 0.0 if span.stays else INF, INF, INF
        for turn in range(2):
            for line in ws.lines[j, : max(node.count, 1)]:
                low, high = max(line.low, span.low) - node.old, min(line.high, span.high) - node.old
                for change in (low, min(max(origin, low), high), high):
                    bend = ws.bends[2 * j + (change < 0)] * abs(change)
                    term = line.offset + (ws.slopes[j] + line.rate) * change + bend
                    if low <= high and turn == 0 and (change == origin or node.price == 0):
                        level = min(level, term)
                    elif low <= high and turn == 1 and change != origin and node.price > 0:
                        secant = (term - level) / abs(change - origin)
                        up, down = (min(up, secant), down) if change > origin else (up, min(down, secant))
        base += level
        size += abs(level)
        changes[2 * j] = up * spare / node.price if up < INF else 0.0
        changes[2 * j + 1] = down * spare / node.price if down < INF else 0.0
    changes[-1] = 0.0
    for k in range(len(changes)):
        changes[k] += base - graph.rounding * (size + abs(changes[k]))


@helper
def set_plane(graph: Graph, ws: UnitWorkspace, spans: Records, u: int) -> None:
    """Give the unit a plane, if it has one, from the least of its sum and of minus that at the vertices."""
    node, plane = ws.nodes[u], ws.planes[u]
    size = 0.0
    for k in range(len(plane)):
        plane[k] = -INF
        for z in (ws.vertices[0, k], -ws.vertices[1, k]):
            at_z = relaxations.convex_part(node.kind, z, relaxations.value(node.kind, node.leak, z), 0.0)[0]
            size += abs(at_z) if z >= SHAPE_TABLE[node.kind, LEAST_INPUT] else INF
            plane[k] = max(plane[k], at_z)
    spare, level = _spare_cost(graph, ws, spans), plane[-1]
    for k in range(len(plane) - 1):
        source = ws.nodes[k // 2]
        origin = _cheapest(source, spans[k // 2]) - source.old
        plane[k] = (plane[k] - level) * source.price / spare
        offset = plane[k] * max(-origin if k % 2 else origin, 0.0)
        plane[-1] -= offset
        size += abs(offset)
    node.plane_size = size if size < INF else 0.0
    ws.progress[0].work += 4 * len(plane)


@helper
def start_at_origin(ws: UnitWorkspace, span: Record) -> float:
    """After `set_plane`, choose the plane's first share. Returns the sum at which the lines start."""
    origin = min(max((ws.vertices[0, -1] - ws.vertices[1, -1]) / 2, span.low), span.high)
    span.plane_share = 1.0
    for minus_most in ws.vertices[1]:
        if -minus_most - origin > _MOST_OVERSHOOT * (span.high - origin):
            span.plane_share = 0.0
    return origin
