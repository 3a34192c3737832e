"""The arrays that the unit search's kernels read and write.

The graph's *nodes* are its inputs, then its units, of which the outputs come last, then its constraints.
A unit or a constraint is a weighted sum of earlier nodes.
"""

from typing import NamedTuple

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.search.boxes.registers import Records, record_type

# The bounds allow for sums in any order, and for fused multiply-adds.
_OPTIONS = jit.CompileOptions(fastmath={"reassoc", "contract"}, ieee_division=True, allocates=False)
kernel = jit.kernel(**_OPTIONS)
helper = jit.helper(**_OPTIONS)

# What is known of a node.
#   price, flat_price, integer, old   an input's rules, and its unedited value
#   least, most    where an edit may set an input; a unit's extreme values; an evasion's limits on a sum
#   kind, leak     a unit's activation
#   start, count   a sum's place in `Graph.weights` or `ws.entries`; `count` is also an input's pieces
#   first          the first node that a unit reads; an input that turns a constraint off while it is 0, or -1
#   source, table  for a curve, its input (-1 for any other node), and its row in `ws.pieces`
#   influence      for a curve, the sum of its squared weights in the next layer
#   bias           the constant in a sum, with the frozen columns
#   link_bias, link_noise   for a unit of a chain, the `bias` and `base_noise` of its own sum
#   base_noise     the most that rounding moves that constant, and `noise` the whole sum within the cap
#   slope, offset, touch   the line that stands for a unit's activation, and where it touches it; NaN if
#                  the slope has no choice
#   line_low, line_high, line_side, least_slope, most_slope   for a curved activation, the range and the side
#                  for which that line was drawn, and about the extreme slopes there
#   plane_size     a bound on the terms of a unit's plane, or 0 if it has none (`simplex`)
#   sum_weight     the coefficient of a sum in the last backward pass, and `scale` its typical size
#   mean_value     the running mean of an input or a sum over the bound's minimisers
#   mean_cost, mean_slope  the same for an input's term in the cost, and for the size of its slope
#   curvature      the weight of the attack's proximal term, which is 0 in every bound
#   momentum       the attack's smoothed gradient
#   scratch        for any one helper's own use
NODE = record_type(
    floats="price flat_price old least most leak influence bias base_noise noise slope offset touch "
    "link_bias link_noise plane_size sum_weight line_low line_high line_side least_slope most_slope "
    "scale mean_value mean_cost mean_slope curvature momentum scratch",
    ints="kind start count first source table",
    bools="integer",
)
# A term of a constraint. `tolerance` is its noise for each unit of the input's size.
ENTRY = record_type(floats="coefficient tolerance", ints="input")
# A node's part of a subproblem. An input's value, or a sum, is in [low, high]; an input that `stays` may also
# keep its old value. `below` and `above` are the slopes of a unit's two lines. `multiplier` belongs to `high`
# if it is positive, and to `low` if it is negative. `plane_share` of a unit is bounded by its plane.
SPAN = record_type(floats="low high below above multiplier plane_share", bools="stays")
# On one piece of its input, a curve is within `error` of its bias + offset + rate * the input's change.
PIECE = record_type(floats="rate offset error")
# A piece [low, high] of an input, and the input step's objective there, as a quadratic in the input's change.
LINE = record_type(floats="low high offset rate curvature")
# An input's value in a trial of the input step, with its terms in the cost and in the objective.
TRIAL = record_type(floats="value cost term")
# Adam's running means of a parameter's gradient and of its square.
MOMENTS = record_type(floats="mean square")
# The scalars of one row's search.
#   pass_margin, flag_margin   as in the box search
#   cap              the search looks at costs up to this
#   cost_multiplier  the Lagrange multiplier of the cap, at the last input step
#   sure_cost        the cost of the cheapest point that surely passes, and `cheapest` of any that may
#   noise            how far rounding may move the margin at the last point that passed
#   work             the steps taken, each about as long as visiting a tree's node
#   shortfall        how far the bound was from the threshold before the last tightening, or INF
#   last_shortfall   the same for the last subproblem
#   has_planes       whether `start_search` gives the units planes
#   by_influence     whether the attack measures its steps by their effect on the first layer, not their cost
#   constant         the constant of the last backward pass's function of the inputs' changes
#   objective        the output that is bounded; the others join it through their multipliers
#   top              the last subproblem on the stack, or -1
PROGRESS = record_type(
    floats="pass_margin flag_margin cap cost_multiplier sure_cost cheapest noise work shortfall "
    "last_shortfall constant",
    ints="objective top",
    bools="has_planes by_influence",
)
# The stack has room for about this many spans, within these depths.
_STACK_SPANS = 1 << 18
_STACK_DEPTHS = (48, 256)


@jit.by_reference
class Graph(NamedTuple):
    """The part of the graph that is the same for every row."""

    # The number of inputs, and the positions of the first output and of the first constraint.
    n_inputs: int
    outputs: int
    constraints: int
    # A cost is the sum of the inputs' costs to this power, or their maximum if it is 0.
    exponent: int
    # The relative rounding error of the kernels' longest sum.
    rounding: float
    # Unit by unit, the weights, and the noise for each unit of an input's size (`Dense.error_rates`).
    weights: Floats
    error_rates: Floats
    # The units that are curves, and the most pieces that one has.
    curves: Ints
    n_pieces: int


@jit.by_reference
class UnitWorkspace(NamedTuple):
    """Everything that the search of a row writes to. The kernels call it `ws`."""

    # One PROGRESS.
    progress: Records
    nodes: Records
    # Each constraint's ENTRYs. The input that is cheapest to move comes first.
    entries: Records
    # For each node: its value, its coefficient in the last backward pass, and its size.
    values: Floats
    slopes: Floats
    sizes: Floats
    # Three rows of TRIALs.
    trials: Records
    # The PIECEs of each curve, and the LINEs of each input.
    pieces: Records
    lines: Records
    # Over each input's increase and decrease, and then a constant: each unit's plane, the coefficients that
    # the last backward pass took from the planes, its minimiser, and two rows of values at the vertices.
    planes: Floats
    bends: Floats
    moves: Floats
    vertices: Floats
    # For each node, the MOMENTS of its slope, its multiplier and its plane's share.
    moments: Records
    # The subproblems still to search, a SPAN for each node. The last row is scratch.
    stack: Records
    # For each of them, the splits since it was last tightened.
    splits: Ints
    # The attack's current point. The cheapest that surely passes, and the cheapest that may.
    point: Floats
    best: Floats


def whole_problem(graph: Graph, ws: UnitWorkspace) -> Records:
    """A SPAN for each node, in which the inputs may take every value that the rules allow."""
    spans, inputs = np.zeros(len(ws.nodes), SPAN), ws.nodes[: graph.n_inputs]
    spans["low"], spans["high"], spans["stays"] = -np.inf, np.inf, True
    spans["low"][: len(inputs)], spans["high"][: len(inputs)] = inputs["least"], inputs["most"]
    return spans


def new_workspace(graph: Graph, nodes: Records, entries: Records) -> UnitWorkspace:
    """A blank workspace, with its own copy of the `nodes` and `entries`."""
    size = len(nodes)
    depth = int(np.clip(_STACK_SPANS // size, *_STACK_DEPTHS))
    lines = np.zeros((graph.n_inputs, max(graph.n_pieces, 1)), LINE)
    lines["low"], lines["high"] = -np.inf, np.inf
    terms = 2 * graph.n_inputs + 1
    return UnitWorkspace(
        progress=np.zeros(1, PROGRESS),
        nodes=nodes.copy(),
        entries=entries.copy(),
        values=np.zeros(size),
        slopes=np.zeros(size),
        sizes=np.zeros(size),
        trials=np.zeros((3, graph.n_inputs), TRIAL),
        pieces=np.zeros((len(graph.curves), graph.n_pieces), PIECE),
        lines=lines,
        planes=np.zeros((graph.outputs, terms)),
        bends=np.zeros(terms),
        moves=np.ones(terms),
        vertices=np.zeros((2, terms)),
        moments=np.zeros((size, 3), MOMENTS),
        stack=np.zeros((depth, size), SPAN),
        splits=np.zeros(depth, np.int64),
        point=np.zeros(graph.n_inputs),
        best=np.zeros((2, graph.n_inputs)),
    )
