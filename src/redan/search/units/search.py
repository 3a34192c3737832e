"""Branch and bound over units, as a Search: for networks and linear models."""

import numpy as np

from redan.core.arrays import Floats, Matrix
from redan.models.forms import Dense, Linear
from redan.rules.edits import Proposals
from redan.search.problem import Findings, Problem, reported_bounds
from redan.search.units.graph import PackedGraph
from redan.search.units.row_search import UnitRowSearch
from redan.search.units.tangents import tangent_points
from redan.search.units.workspace import new_workspace


class UnitSearch:
    """Proves a lower bound for each row and proposes the cheapest evasion found."""

    name = "unit-search"
    batch = 128
    elastic = True

    def __init__(self, problem: Problem) -> None:
        if problem.lowered is None or not isinstance(problem.lowered.form, Dense | Linear):
            raise ValueError("the model is neither a network nor linear")
        self.problem = problem
        self.packed = PackedGraph(problem, problem.lowered.form)
        # Whether every rule is part of the graph. Any other is left out of the proofs.
        self.covers_rules = not self.packed.rules.tangents

    def __call__(self, X: Matrix) -> Findings:
        """Search each of the flagged rows `X`."""
        packed = self.packed
        lower = np.zeros(X.shape[0])
        found = [Proposals.none()]
        # Each call has a workspace of its own, since several threads call at once.
        ws = new_workspace(packed.graph, packed.nodes, packed.entries)
        for i, row in enumerate(packed.rows(X) if packed.graph.n_inputs else ()):
            if (limits := packed.load(row, ws)) is not None:
                search = UnitRowSearch(self.problem, packed, ws, row, limits)
                lower[i] = search.run()
                points = search.points()
                if packed.rules.tangents and lower[i] <= self.problem.budget:
                    limit = min(search.cover_budget(), self.problem.budget)
                    points += tangent_points(packed, ws, row, limit)
                    ws.entries[:] = packed.entries
                found += [self._proposal(i, point, search.inputs["old"]) for point in points]
        return Findings(reported_bounds(lower, self.problem.budget), Proposals.joined(*found))

    def _proposal(self, row: int, point: Floats, old: Floats) -> Proposals:
        changed = np.flatnonzero((point != old) & self.packed.free)
        return Proposals(
            np.array([row]), np.array([0, len(changed)]), self.packed.columns[changed], point[changed]
        )
