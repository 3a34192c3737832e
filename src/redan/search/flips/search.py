"""The search of 0/1 flips as a `Search`: it packs rows for the compiled engine, and unpacks its results.

The library's margin may differ from the engine's by rounding. So the engine first counts every doubtful
margin as passing, which makes its lower bound a proof. Where the model itself then flags the evasion that
was found, the row is searched again for one that surely passes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from redan.core.arrays import Bools, Floats, Matrix, take_columns, to_csr
from redan.models.forms import Dense, Forest, Kernel, Linear, Lowered
from redan.models.forms.base import Form
from redan.rules.edits import Proposals
from redan.search.flips import blend, dense, forest, kernel_machine, linear, neighbours
from redan.search.flips.branch import new_stack
from redan.search.flips.constraints import Inequalities
from redan.search.flips.engine import BUDGET_ROUNDING, FlipBatch, solve_rows, solve_rows_allocating
from redan.search.flips.hooks import FlipRules, PreparedForm, new_node
from redan.search.flips.missing import FilledRows, fill_missing
from redan.search.problem import Findings, Problem, common_unit

# An evasion beyond the budget is followed up to this many flips.
_FAR_FLIPS = 128


def prepare(form: Form, rules: FlipRules) -> PreparedForm:
    """Make any form in `BUILDERS` ready for the search."""
    return BUILDERS[type(form)](form, rules)


BUILDERS: dict[type, Callable[..., PreparedForm]] = {
    Dense: dense.build,
    Forest: forest.build,
    Linear: linear.build,
    Kernel: kernel_machine.build,
    neighbours.NeighbourRankMargin: neighbours.build,
    blend.DirectedRounding: lambda form, rules: blend.build(form, rules, prepare),
}


@dataclass(frozen=True)
class _PriceStage:
    """One run of the engine. Where costs are summed there is only one.

    Where the dearest flip sets the cost, paying one price buys every flip that is no dearer. Each price is
    then a stage, in which those flips are free and the others are forbidden.
    """

    paid: float
    rules: FlipRules
    form: PreparedForm


class FlipSearch:
    """The cheapest evasion and its proof, where every free column is 0/1 and none is derived."""

    batch = 1024
    elastic = True

    def __init__(
        self, problem: Problem, lowered: Lowered, build: Callable[[Form, FlipRules], PreparedForm] = prepare
    ) -> None:
        threat = problem.threat
        form = lowered.form
        self.problem = problem
        self._build = build
        self.name = f"{type(form).__name__.lower()}-search"
        self._inequalities = Inequalities(threat)
        constrained = np.isin(np.arange(form.width), self._inequalities.matrix.indices)
        # The engine's work grows with its columns, so it gets only those that matter, and at least one.
        used = getattr(form, "used", np.arange(form.width))
        self._columns = columns = np.union1d(used, [0, *np.flatnonzero(constrained)])
        if len(columns) < form.width:
            source = np.full(form.width, -1)
            source[columns] = np.arange(len(columns))
            lowered = lowered.remap(source, len(columns))
        self._lowered = lowered
        self._constraints = self._inequalities.over(columns)
        self._surely_passed, self._surely_flagged = lowered.link.cuts(problem.threshold)
        self._max_cost = problem.budget * (1 + BUDGET_ROUNDING)
        rules = FlipRules(
            add=np.array(threat.increase[columns], bool),
            remove=np.array(threat.decrease[columns], bool),
            price=np.array(threat.price[columns], float),
            constrained=constrained[columns],
        )
        self._stages = list(self._price_stages(rules))

    def _price_stages(self, rules: FlipRules) -> Iterator[_PriceStage]:
        threat = self.problem.threat
        if threat.combine == "sum":
            yield _PriceStage(0.0, rules, self._build(self._lowered.form, rules))
            return
        prices = threat.price[threat.free]
        for paid in np.union1d(prices[prices <= self._max_cost], [0.0]):
            bought = rules.price <= paid
            free = rules._replace(
                add=rules.add & bought, remove=rules.remove & bought, price=np.zeros(len(bought))
            )
            yield _PriceStage(float(paid), free, self._build(self._lowered.form, free))

    def __call__(self, X: Matrix) -> Findings:
        X = to_csr(X)
        rows = fill_missing(self.problem.threat, X, self._columns)
        search = self._search_sum if self.problem.threat.combine == "sum" else self._search_max
        lower_when_filled, proposals = search(X, rows)
        lower = rows.unexplored.copy()
        np.minimum.at(lower, rows.origin, lower_when_filled)
        return Findings(lower, proposals)

    def _search_sum(self, X: Matrix, rows: FilledRows) -> tuple[Floats, Proposals]:
        budgets = np.maximum(self.problem.budget - rows.cost, 0)
        lower, _, proposals = self._search_stage(X, rows, budgets, self._stages[0])
        return rows.cost + lower, proposals

    def _search_max(self, X: Matrix, rows: FilledRows) -> tuple[Floats, Proposals]:
        """A row's bound is the first price at which it is not proven, or else the first beyond the budget."""
        prices = self.problem.threat.price[self.problem.threat.free]
        beyond_budget = float(prices[prices > self._max_cost].min(initial=2 * self.problem.budget + 1))
        lower = np.full(len(rows.cost), beyond_budget)
        evaded = np.zeros(len(rows.cost), bool)
        found = [Proposals.none()]
        for stage in self._stages:
            index = np.flatnonzero(~evaded & (rows.cost <= stage.paid))
            least, evaded[index], proposals = self._search_stage(
                X, rows.take(index), np.zeros(len(index)), stage
            )
            lower[index] = np.minimum(lower[index], np.where(least > 0, np.inf, stage.paid))
            found.append(proposals)
        return lower, Proposals.joined(*found)

    def _search_stage(
        self, X: Matrix, rows: FilledRows, budgets: Floats, stage: _PriceStage
    ) -> tuple[Floats, Bools, Proposals]:
        """Each row's lower bound, whether it was evaded, and the evasions."""
        batch, proposals, surely_passed = self._run_engine(X, rows, budgets, stage, doubt_passes=True)
        evaded = batch.size >= 0
        found = np.flatnonzero(evaded)
        doubtful = np.flatnonzero(~(batch.margin[found] <= surely_passed[found]))
        refuted = found[doubtful[~self.problem.passes(X, proposals.take(doubtful))]]
        if len(refuted):
            retry, more, _ = self._run_engine(
                X, rows.take(refuted), budgets[refuted], stage, doubt_passes=False
            )
            evaded[refuted] = retry.size >= 0
            proposals = Proposals.joined(proposals, more)
        return batch.lower, evaded, proposals

    def _run_engine(
        self, X: Matrix, rows: FilledRows, budgets: Floats, stage: _PriceStage, *, doubt_passes: bool
    ) -> tuple[FlipBatch, Proposals, Floats]:
        """Also returns, for each row, the margin at or under which it surely passes."""
        rules = stage.rules
        form = stage.form
        count = len(rows.cost)
        prices = rules.allowed_prices()
        affordable_flips = int(np.count_nonzero(np.cumsum(np.sort(prices)) <= self._max_cost))
        max_flips = max(1, min(len(prices), max(affordable_flips, _FAR_FLIPS)))
        cells = self._lowered.filled(take_columns(rows.X, self._columns))
        cells, locked = _store_locked_cells(cells, take_columns(rows.locked, self._columns))
        slack, far_slack = form.slack(cells, affordable_flips), form.slack(cells, len(prices))
        surely_passed = self._surely_passed - slack
        batch = FlipBatch(
            start=cells.indptr.astype(np.int64),
            column=cells.indices.astype(np.int64),
            value=np.array(cells.data, np.float64),
            locked=locked,
            headroom=self._inequalities.headroom(X[rows.origin], rows.X),
            budget=budgets,
            cut=self._surely_flagged + slack if doubt_passes else surely_passed,
            far_cut=self._surely_flagged + far_slack if doubt_passes else surely_passed,
            lower=np.zeros(count),
            size=np.zeros(count, np.int64),
            flips=np.zeros((count, max_flips), np.int64),
            margin=np.zeros(count),
        )
        solve = solve_rows_allocating if form.allocates else solve_rows
        solve(
            state=form.new_state(),
            node=new_node(rules, max_flips),
            rules=rules,
            constraints=self._constraints,
            stack=new_stack(len(self._columns), max_flips),
            batch=batch,
            unit=common_unit(prices),
            cheapest=rules.cheapest(),
            max_steps=float(form.max_steps * self.problem.effort),
        )

        found = np.flatnonzero(batch.size >= 0)
        owner, place = np.nonzero(np.arange(max_flips) < batch.size[found, None])
        column = self._columns[batch.flips[found[owner], place]]
        value = 1 - rows.X[found[owner], column] if len(owner) else np.empty(0)
        return batch, rows.proposals(found, owner, column, value), surely_passed


def _store_locked_cells(cells: Matrix, locked: Matrix) -> tuple[Matrix, Bools]:
    """`cells` with every locked cell stored, zero or not, and which of its stored cells are locked."""
    if not locked.nnz:
        return cells, np.zeros(cells.nnz, bool)
    # A complex sum gives the union of the two patterns, and keeps their values apart.
    both = (cells.astype(np.complex128) + 1j * locked).sorted_indices()
    values = sparse.csr_array((both.data.real.copy(), both.indices, both.indptr), both.shape)
    return values, both.data.imag > 0
