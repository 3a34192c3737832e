"""A linear model under linear constraints, as programs for HiGHS.

The solver only suggests. Its dual values become the multipliers of the bound in `dual`, which is sound for
any, and its points are checked like every other. Its work is limited by counts, never by the clock.
"""

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats
from redan.search.units.workspace import Graph, UnitWorkspace

_MOST_ITERATIONS = 20_000
_MOST_NODES = 300


def suits(graph: Graph, ws: UnitWorkspace) -> bool:
    """Whether the row's problem is a mixed-integer linear program in the inputs alone."""
    return graph.outputs == graph.n_inputs and graph.exponent < 2 and not ws.nodes["flat_price"].any()


class LinearProgram:
    """The variables are each input's increase, each input's decrease, the cost, and the margin."""

    def __init__(self, graph: Graph, ws: UnitWorkspace, limits: Floats) -> None:
        self.graph, self.ws = graph, ws
        n = graph.n_inputs
        self._inputs = inputs = ws.nodes[:n]
        outputs, constraints = ws.nodes[n : graph.constraints], ws.nodes[graph.constraints :]
        starts = np.append(constraints["start"], len(ws.entries))
        terms = sparse.csr_array(
            (ws.entries["coefficient"], ws.entries["input"], starts), shape=(len(constraints), n)
        )
        sums = sparse.vstack([sparse.csr_array(graph.weights.reshape(len(outputs), n)), terms])
        unedited = sums @ inputs["old"] + ws.nodes["bias"][n:]
        prices = (
            sparse.csr_array(inputs["price"][None]) if graph.exponent else sparse.diags_array(inputs["price"])
        )
        is_output = (np.arange(sums.shape[0]) < len(outputs))[:, None] * 1.0
        blocks = [[sums, -sums, None, -is_output], [prices, prices, -np.ones((prices.shape[0], 1)), None]]
        rows = sparse.block_array(blocks, format="csr")
        ends = np.vstack([[(-np.inf, 0.0)] * len(outputs), limits]) - unedited[:, None]
        ends = np.vstack([ends, [(-np.inf, 0.0)] * prices.shape[0]])
        # Each finite end is an inequality of its own. `_signs` maps those back to the rows.
        signs = sparse.vstack([sparse.eye_array(len(ends)), -sparse.eye_array(len(ends))], format="csr")
        most = np.concatenate([ends[:, 1], -ends[:, 0]])
        self._signs, self._most = signs[most < np.inf], most[most < np.inf]
        self._rows = self._signs @ rows

    def _bounds(self, cap: float, margin: float) -> Floats:
        inputs = self._inputs
        room = np.maximum(
            np.concatenate([inputs["most"] - inputs["old"], inputs["old"] - inputs["least"]]), 0
        )
        return np.column_stack([np.append(np.zeros(len(room) + 1), -np.inf), np.append(room, [cap, margin])])

    def set_multipliers(self) -> None:
        """Give the whole problem, just put on the stack, the best multipliers for its linear relaxation."""
        from scipy.optimize import linprog

        graph, progress, spans = self.graph, self.ws.progress[0], self.ws.stack[0]
        bounds = self._bounds(progress["cap"], np.inf)
        # The spans have whole ends where the inputs are whole numbers.
        inputs, old = spans[: graph.n_inputs], self._inputs["old"]
        bounds[:-2, 1] = np.maximum(np.concatenate([inputs["high"] - old, old - inputs["low"]]), 0)
        margin = np.append(np.zeros(len(bounds) - 1), 1.0)
        answer = linprog(margin, self._rows, self._most, bounds=bounds, options={"maxiter": _MOST_ITERATIONS})
        if answer.success:
            duals = (-answer.ineqlin.marginals @ self._signs)[: len(spans) - graph.n_inputs]
            top = int(np.argmax(duals[: graph.constraints - graph.n_inputs]))
            duals = duals / duals[top]
            duals[top] = 0
            sums = spans[graph.n_inputs :]
            sums["high"][: graph.constraints - graph.n_inputs] = progress["flag_margin"]
            sums["multiplier"] = np.where(
                np.isfinite(np.where(duals > 0, sums["high"], sums["low"])), duals, 0
            )
            progress["objective"] = graph.n_inputs + top

    def cheapest_point(self, cap: float, margin: float) -> Floats | None:
        """The cheapest point found that costs at most `cap` and has at most this margin."""
        from scipy.optimize import linprog

        inputs = self._inputs
        whole = np.append(np.tile(inputs["integer"], 2), [False, False])
        cost = np.append(np.zeros(len(whole) - 2), [1.0, 0.0])
        bounds = self._bounds(cap, margin)
        options = {"mip_max_nodes": _MOST_NODES, "maxiter": _MOST_ITERATIONS}
        found = linprog(cost, self._rows, self._most, bounds=bounds, integrality=whole, options=options).x
        if found is None:
            return None
        up, down = found[:-2].reshape(2, -1)
        point = np.where(inputs["integer"], np.rint(inputs["old"] + up - down), inputs["old"] + up - down)
        return np.where(
            np.abs(up - down) > 1e-9, np.clip(point, inputs["least"], inputs["most"]), inputs["old"]
        )
