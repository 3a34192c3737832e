"""The search for forests, linear models, networks and blends of them."""

from copy import deepcopy
from dataclasses import replace

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.models.forms import Forest, Linear
from redan.rules.edits import Proposals
from redan.rules.threat import settle
from redan.search.blackbox.numeric import SamplingSearch
from redan.search.boxes import packing
from redan.search.boxes.bounds import desk
from redan.search.boxes.program import Program
from redan.search.boxes.reach import SETTLING, reachable
from redan.search.boxes.schedule import Plan, judge_edits, search_rows
from redan.search.problem import Findings, Problem

STEPS = 1e7
GAP = 0.01
_BISECTIONS = 30


class BoxSearch:
    """Proves a lower bound for each row and proposes the cheapest evasion found."""

    name = "box-search"
    batch = 128
    elastic = True

    def __init__(self, problem: Problem) -> None:
        lowered = problem.lowered
        if lowered is None or not packing.supported(lowered):
            raise ValueError("the model has no form that boxes can bound")
        self.problem = problem
        self.program = Program(problem.threat, packing.columns_read(lowered))
        self.model = packing.pack(lowered, self.program)
        self._blank = desk(self.program, self.model)
        self._blank.state[["sure", "doubt", "budget"]] = (
            *lowered.link.cuts(problem.threshold),
            problem.budget,
        )
        tape, form = self.program.tape, lowered.form
        plain = isinstance(form, Linear) and len(form.layer.bias) == 1 and tape.moving == tape.free
        exact = plain or isinstance(form, Forest) or bool(tape.rules["integer"][: tape.free].all())
        self.plan = Plan(
            float(STEPS * problem.effort),
            GAP,
            exact,
            40 if plain else 0,
            1 + (12345 + problem.seed) % (2**31 - 2),
        )

    def confirms(self, X: Matrix, edits: Proposals) -> Bools:
        """For each candidate, whether the form passes it for every value of its ranged columns."""
        tape, rows = self.program.tape, self.program.rows(X[edits.row])
        values, cells = rows[:, : tape.free].copy(), self.program.cell[edits.column]
        own = (cells >= 0) & (cells < tape.free)
        values[edits.owner[own], cells[own]] = edits.value[own]
        passes = np.zeros(len(rows), bool)
        judge_edits(tape, self.model, deepcopy(self._blank), rows, values, passes)
        return passes

    def __call__(self, X: Matrix) -> Findings:
        tape, budget = self.program.tape, self.problem.budget
        rows = self.program.rows(X)
        if tape.free == 0:
            return Findings(np.full(len(rows), 2 * budget + 1.0), Proposals.none())
        lower = np.zeros(len(rows))
        found = np.repeat(rows[:, None, : tape.free], 2, axis=1)
        search_rows(tape, self.model, deepcopy(self._blank), self.plan, rows, lower, found)
        # A network that cannot score the row as it stands is not the model that flagged it.
        networks = self.model.networks
        lower[(np.isnan(rows) & networks.read & np.isnan(networks.fill)).any(axis=1)] = 0
        unbounded = self._cap_at_missing(rows, lower)
        beyond = lower >= budget * SETTLING
        lower = np.where(
            beyond, max(float(settle(budget * SETTLING).item()), 1e-300), settle(np.maximum(lower, 0))
        )
        owners = np.repeat(np.arange(len(rows)), 2)
        edits = proposals(self.program, rows, owners, found.reshape(-1, tape.free))
        if len(unbounded):
            sampled = SamplingSearch(self.problem)(X[unbounded]).proposals
            edits = Proposals.joined(edits, replace(sampled, row=unbounded[sampled.row]))
        return Findings(lower, edits)

    def _cap_at_missing(self, rows: Floats, lower: Floats) -> Ints:
        """Cut `lower` down to a cost within which no input of a network can go missing. Returns the rows cut.

        The kernels skip such edits, as after a division by zero, since the form has no value for them.
        The model itself may have one, and a score of NaN passes a test of `score > threshold` too.
        """
        networks, tape = self.model.networks, self.program.tape
        unfilled = networks.read & np.isnan(networks.fill)
        unfilled[: tape.free] = unfilled[tape.moving :] = False
        if not unfilled.any():
            return np.empty(0, np.int64)

        def may_go_missing(rows: Floats, cost: Floats) -> Bools:
            return reachable(self.program, rows, cost)["nan"][:, unfilled].any(axis=1)

        cut = np.flatnonzero((lower > 0) & may_go_missing(rows, np.maximum(lower, 0)))
        safe, unsafe = np.zeros(len(cut)), lower[cut]
        for _ in range(_BISECTIONS if len(cut) else 0):
            middle = (safe + unsafe) / 2
            missing = may_go_missing(rows[cut], middle)
            safe, unsafe = np.where(missing, safe, middle), np.where(missing, middle, unsafe)
        lower[cut] = safe
        return cut


def proposals(program: Program, rows: Floats, owners: Ints, values: Floats) -> Proposals:
    """Edits given as values of the free cells, one for each entry of `owners`. Empty ones are dropped."""
    old = rows[owners, : program.tape.free]
    changed = (values != old) & ~np.isnan(values)
    kept = changed.any(axis=1)
    start = np.concatenate([[0], np.cumsum(changed[kept].sum(axis=1))])
    return Proposals(owners[kept], start, program.columns[np.nonzero(changed)[1]], values[changed])
