"""Branch and bound over boxes of inputs, with every unit's range and plane taken afresh in each box.

Splitting a unit leaves the other ranges as they were. Where a few inputs can move far, as under a `sum` cost,
splitting one of those narrows them all. Invariant: every valid edit within the cap that may pass is in a box
on the stack. A box leaves it only if the search over units finishes there, or for two boxes that cover it.
"""

from collections.abc import Callable

import numpy as np

from redan.core.arrays import Floats
from redan.search.boxes.costs import COST_ERROR
from redan.search.boxes.registers import Records
from redan.search.units.branch import FINISHED, FOUND, PAUSED, branch_and_bound, start_search
from redan.search.units.workspace import Graph, UnitWorkspace, whole_problem

# The work of handling a box outside the kernels, and the depth at which a search is hopeless.
_STEPS_PER_BOX = 2e4
_MOST_DEPTH = 150
# The steps of ascent for a box.
_ASCENT_STEPS = 30
# The search over units then gets this many times the work that the box's ranges took. It is tried only where
# the bound falls short by less than where it last failed, a limit that grows by this factor with each box.
_UNIT_WORK = 3
_RECOVERY = 1.05
# A cut leaves this share of an input's reach with the origin, since the far part has less cost to spare.
_CUT = 0.35
# An input that the bound's minimiser moves all the way counts this many times more than one that it leaves.
_MOVED_WEIGHT = 5
# The attack starts from the minimiser in the first boxes, and then in one of every so many.
_BOXES_BETWEEN_ATTACKS = 8


def split_inputs(
    graph: Graph, ws: UnitWorkspace, limits: Floats, work: float, attack: Callable[[], None]
) -> bool:
    """Whether nothing within the cap passes. It stops at an evasion, or once `progress.work` is `work`."""
    progress, inputs = ws.progress[0], ws.nodes[: graph.n_inputs]
    stack, count, worth_trying = [whole_problem(graph, ws)], 0, np.inf
    while stack and progress["work"] < work and progress["cheapest"] > progress["cap"]:
        progress["work"] += _STEPS_PER_BOX
        spans, before = stack.pop(), progress["work"]
        if graph.exponent == 1 and not _restrict_to_spare(inputs, spans[: len(inputs)], progress["cap"]):
            continue
        # How much a move up and a move down of each input loosens the bound, and where that is lowest.
        rates, lowest = np.sqrt(inputs["influence"]), inputs["old"]
        if start_search(graph, ws, limits, spans):
            spans = ws.stack[0].copy()
            allowed = _UNIT_WORK * (progress["work"] - before)
            outcome = branch_and_bound(graph, ws, 0.0, _ASCENT_STEPS, 1.0)
            lowest, shortfall = inputs["mean_value"].copy(), progress["last_shortfall"]
            if ws.bends.any():
                rates = np.abs(ws.bends[:-1].reshape(-1, 2).T)
            if outcome == PAUSED and shortfall < worth_trying:
                outcome = branch_and_bound(graph, ws, progress["work"] + allowed, 1, 1.0)
                worth_trying = max(worth_trying, 2 * shortfall) if outcome == FINISHED else shortfall / 2
            worth_trying *= _RECOVERY
            if outcome == FINISHED:
                continue
            if outcome == FOUND:
                return False
            if count < _BOXES_BETWEEN_ATTACKS or count % _BOXES_BETWEEN_ATTACKS == 0:
                attack()
            count += 1
        if len(stack) > _MOST_DEPTH or not (halves := _halves(inputs, spans, rates, lowest)):
            return False
        stack += halves
    return not stack


def _cheapest(inputs: Records, box: Records) -> Floats:
    return np.where(box["stays"], inputs["old"], np.clip(inputs["old"], box["low"], box["high"]))


def _restrict_to_spare(inputs: Records, box: Records, cap: float) -> bool:
    """Keep of each input what a sum can pay for beside the box's cheapest point. False if not even that."""
    origin, price = _cheapest(inputs, box), inputs["price"]
    spare = cap * (1 + 2 * COST_ERROR) - np.abs(origin - inputs["old"]) @ price
    radius = np.divide(spare, price, out=np.full(len(price), np.inf), where=price > 0)
    box["low"], box["high"] = (
        np.maximum(box["low"], origin - radius),
        np.minimum(box["high"], origin + radius),
    )
    return bool(spare >= 0)


def _halves(inputs: Records, spans: Records, rates: Floats, lowest: Floats) -> list[Records]:
    """Two boxes that cover this one, with `lowest` in the second. None if no input can be split."""
    box = spans[: len(inputs)]
    origin = _cheapest(inputs, box)
    reach = np.array([box["high"] - origin, origin - box["low"]])
    reach = np.where((box["low"] <= box["high"]) & (reach > 0), reach, 0.0)
    if not 0 < reach.max() < np.inf:
        return []
    moved = np.clip([lowest - origin, origin - lowest], 0, reach)
    losses = (rates + 1e-12 * inputs["price"] + 1e-100) * (reach + _MOVED_WEIGHT * moved)
    is_down, j = np.unravel_index(losses.argmax(), losses.shape)
    cut = origin[j] + reach[is_down, j] * (-1 if is_down else 1) * _CUT
    step = int(inputs["integer"][j])
    if step:
        cut = np.ceil(cut) - 1 if is_down else np.floor(cut)
    below, above = spans.copy(), spans.copy()
    below["high"][j], above["low"][j] = min(cut, box["high"][j]), max(cut + step, box["low"][j])
    (below if is_down else above)["stays"][j] = False
    return [below, above] if lowest[j] > cut + step / 2 else [above, below]
