"""Branch and bound over boxes, as a Search: for forests, linear models, networks and blends of them."""

from copy import deepcopy
from dataclasses import replace
from functools import cached_property

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.core.limits import UNLIMITED
from redan.models.forms import Forest, Form, Linear
from redan.rules.edits import Proposals
from redan.search.blackbox.numeric import SamplingSearch
from redan.search.boxes import packing, stages
from redan.search.boxes.local import RNG_MODULUS
from redan.search.boxes.program import CompiledRules
from redan.search.boxes.reach import reachable_intervals
from redan.search.boxes.schedule import Schedule, classify_edits, search_rows
from redan.search.boxes.workspace import new_workspace
from redan.search.problem import Findings, Problem, reported_bounds

# The work that a row may take at effort 1. A step takes about as long as visiting a tree's node.
STEPS = 1e7
# The share of `upper` by which `lower` may stay short of it.
GAP = 0.01
# With fewer free columns than this, splitting the box is quicker than dual decomposition or `stages`.
_MANY_COLUMNS = 8
# On fewer, a row that trees leave open is searched again, with decomposition and this many times the work.
_SECOND_EFFORT = 4
# Bisections of the cost: for a linear model, whose bound is exact, and to find where a cell goes missing.
_LINEAR_BISECTIONS = 40
_MISSING_BISECTIONS = 30


class BoxSearch:
    """Proves a lower bound for each row and proposes the cheapest evasion found."""

    name = "box-search"
    batch = 128
    elastic = True

    def __init__(self, problem: Problem, *, decompose: bool = False, retry: bool = False) -> None:
        """With `retry`, open rows get a second and longer search, as those of trees do anyway."""
        lowered = problem.lowered
        if lowered is None or not packing.can_bound(lowered):
            raise ValueError("the model has no form that boxes can bound")
        self.problem = problem
        self.lowered = lowered
        self.rules = CompiledRules(problem.threat, packing.columns_read(lowered))
        self.program = self.rules.program
        self.model = packing.pack(lowered, self.rules)
        self.schedule = self._schedule(lowered.form, decompose)
        self._retry = retry or (len(self.model.trees.roots) > 0 and not self.schedule.decompose)
        # Each call works on a copy of its own, since several threads call at once.
        self._workspace = new_workspace(self.rules, self.model, self.schedule.decompose)
        state = self._workspace.state
        state["pass_margin"], state["flag_margin"] = lowered.link.cuts(problem.threshold)
        state["budget"] = problem.budget
        self._hubs = stages.find_hubs(problem.threat)
        self._without_hubs = None
        others = ~self._hubs[self.rules.columns[: self.program.n_free]]
        if self._hubs.any() and others.sum() >= _MANY_COLUMNS:
            self._without_hubs = BoxSearch(replace(problem, threat=stages.freeze(problem.threat, self._hubs)))

    def _schedule(self, form: Form, decompose: bool) -> Schedule:
        program = self.program
        linear = isinstance(form, Linear) and len(form.layer.bias) == 1 and program.n_moving == program.n_free
        discrete = isinstance(form, Forest) or bool(program.rules["integer"][: program.n_free].all())
        return Schedule(
            steps=float(STEPS * self.problem.effort),
            gap=GAP,
            exact=linear or discrete,
            bisections=_LINEAR_BISECTIONS if linear else 0,
            decompose=len(self.model.trees.roots) > 0 and (decompose or program.n_free >= _MANY_COLUMNS),
            seed=1 + (12345 + self.problem.seed) % (RNG_MODULUS - 1),
        )

    @cached_property
    def _second(self) -> "BoxSearch | None":
        """The search of open rows. None under rules with ranges, which keep rows open whatever the work."""
        problem = self.problem
        if not self._retry or problem.threat.ranged:
            return None
        return BoxSearch(replace(problem, effort=_SECOND_EFFORT * problem.effort), decompose=True)

    def __call__(self, X: Matrix) -> Findings:
        """Search each of the flagged rows `X`."""
        findings, upper = self._search(X)
        rest = self._without_hubs
        budget = self.problem.budget
        still_open = np.flatnonzero((findings.lower <= budget) & (upper > budget))
        if len(still_open) and self._second:
            return findings.improved(still_open, self._second(X[still_open]))
        unclosed = np.flatnonzero((findings.lower <= budget) & (findings.lower < (1 - 2 * GAP) * upper))
        if rest is None or not len(unclosed):
            return findings
        second, second_upper = rest._search(X[unclosed])
        found = [findings.proposals, second.proposals_for(unclosed)]
        unevaded = unclosed[np.minimum(upper[unclosed], second_upper) > budget]
        if len(unevaded) and budget < UNLIMITED:
            third = stages.search_from_samples(self.problem, self.lowered, self._hubs, rest, X[unevaded])
            found.append(replace(third, row=unevaded[third.row]))
        return Findings(findings.lower, Proposals.joined(*found))

    def _search(self, X: Matrix) -> tuple[Findings, Floats]:
        """The branch and bound's findings, and the cost of each row's sure evasion."""
        budget = self.problem.budget
        rows = self.rules.rows(X)
        upper = np.full(len(rows), np.inf)
        if self.program.n_free == 0:
            # Nothing can change, so any finite cost above the budget is a true bound.
            return Findings(np.full(len(rows), 2 * budget + 1.0), Proposals.none()), upper
        lower = np.zeros(len(rows))
        edits = np.repeat(rows[:, None, : self.program.n_free], 2, axis=1)
        search_rows(
            self.program, self.model, deepcopy(self._workspace), self.schedule, rows, lower, upper, edits
        )
        proposals = self._proposals(rows, edits)

        unfilled = self.model.networks.read & np.isnan(self.model.networks.fill)
        # The form cannot score such a row even unedited, so it says nothing about the model there.
        lower[(np.isnan(rows) & unfilled).any(axis=1)] = 0
        if len(capped := self._cap_at_missing(rows, lower, unfilled)):
            sampled = SamplingSearch(self.problem)(X[capped]).proposals
            proposals = Proposals.joined(proposals, replace(sampled, row=capped[sampled.row]))

        return Findings(reported_bounds(lower, budget), proposals), upper

    def confirms(self, X: Matrix, edits: Proposals) -> Bools:
        """For each edit of a row of `X`, whether the form passes it for every value of its ranges."""
        n_free = self.program.n_free
        rows = self.rules.rows(X[edits.row])
        points = rows[:, :n_free].copy()
        registers = self.rules.register[edits.column]
        free = (registers >= 0) & (registers < n_free)
        points[edits.owner[free], registers[free]] = edits.value[free]
        passes = np.zeros(len(rows), bool)
        classify_edits(self.program, self.model, deepcopy(self._workspace), rows, points, passes)
        return passes

    def _proposals(self, rows: Floats, edits: Floats) -> Proposals:
        """Candidates from `edits`, which is rows by candidates by free columns. Empty ones are dropped."""
        owners = np.repeat(np.arange(len(rows)), edits.shape[1])
        values = edits.reshape(len(owners), self.program.n_free)
        changed = (values != rows[owners, : self.program.n_free]) & ~np.isnan(values)
        kept = changed.any(axis=1)
        return Proposals(
            row=owners[kept],
            start=np.concatenate([[0], np.cumsum(changed[kept].sum(axis=1))]),
            column=self.rules.columns[np.nonzero(changed)[1]],
            value=values[changed],
        )

    def _cap_at_missing(self, rows: Floats, lower: Floats, unfilled: Bools) -> Ints:
        """Cut `lower` down to a cost within which no derived column among `unfilled` can go missing.

        The kernels skip such edits, as after a division by zero, since the form has no value for them.
        The model itself may have one, and a score of NaN passes a test of `score > threshold` too.

        Returns the rows whose bound was cut.
        """
        derived = np.arange(self.program.n_free, self.program.n_moving)
        watched = derived[unfilled[derived]]
        if not len(watched):
            return np.empty(0, np.int64)

        def may_go_missing(rows: Floats, cost: Floats) -> Bools:
            return reachable_intervals(self.rules, rows, cost)["maybe_nan"][:, watched].any(axis=1)

        capped = np.flatnonzero((lower > 0) & may_go_missing(rows, np.maximum(lower, 0)))
        safe = np.zeros(len(capped))
        unsafe = lower[capped]
        for _ in range(_MISSING_BISECTIONS):
            middle = (safe + unsafe) / 2
            missing = may_go_missing(rows[capped], middle)
            safe = np.where(missing, safe, middle)
            unsafe = np.where(missing, middle, unsafe)
        lower[capped] = safe
        return capped
