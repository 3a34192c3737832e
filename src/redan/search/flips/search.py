"""From a Problem to the engine's arrays, and from its answers to Findings."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from redan.core.arrays import Bools, Floats, Matrix, take_columns, to_csr
from redan.models.forms import Dense, Forest, Kernel, Linear, Lowered
from redan.rules.edits import Proposals, apply
from redan.search.flips import blend, dense, forest, kernel, linear, neighbours
from redan.search.flips.branch import new_stack
from redan.search.flips.engine import BEYOND, Batch, solve_rows, solve_rows_allocating
from redan.search.flips.hooks import Moves, Plugin, Walk
from redan.search.flips.missing import Variants, variants
from redan.search.flips.ties import Inequalities
from redan.search.problem import Findings, Problem

BUILDERS: dict[type, Callable[[Any, Moves], Plugin]] = {
    Dense: dense.build,
    Forest: forest.build,
    Linear: linear.build,
    Kernel: kernel.build,
    neighbours.Race: neighbours.build,
    blend.Leaning: lambda form, moves: blend.build(form, moves, BUILDERS),
}
# An evasion beyond the budget is followed up to this many edits.
FAR_EDITS = 128


class FlipSearch:
    """The cheapest evasion and its proof, where every free column is 0/1 and none is derived."""

    batch = 1024
    elastic = True

    def __init__(self, problem: Problem, lowered: Lowered) -> None:
        threat, form = problem.threat, lowered.form
        inequalities = Inequalities(threat)
        self.problem, self.inequalities = problem, inequalities
        self.name = f"{type(form).__name__.lower()}-search"
        tied = np.isin(np.arange(form.width), inequalities.matrix.indices)
        # The engine's work grows with its columns, so it gets only those that matter.
        self.columns = np.union1d(getattr(form, "used", np.arange(form.width)), [0, *np.flatnonzero(tied)])
        if len(self.columns) < form.width:
            source = np.full(form.width, -1)
            source[self.columns] = np.arange(len(self.columns))
            lowered = lowered.remap(source, len(self.columns))
        self.lowered, self.ties = lowered, inequalities.over(self.columns)
        self.cuts = lowered.link.cuts(problem.threshold)
        up, down, price = (each[self.columns] for each in (threat.increase, threat.decrease, threat.price))
        moves = Moves(np.array(up, bool), np.array(down, bool), np.array(price, float), tied[self.columns])
        if threat.combine == "sum":
            self.stages = [(0.0, problem.budget, moves, BUILDERS[type(form)](lowered.form, moves))]
        else:
            self.stages = list(self._by_price(moves))

    def _by_price(self, moves: Moves) -> Any:
        """Under `max`, paying for one edit buys every edit that is no dearer. Each price is a stage."""
        prices = np.unique(self.problem.threat.price[self.problem.threat.free])
        for price in np.union1d(prices[prices <= self.problem.budget * (1 + BEYOND)], [0.0]):
            bought = moves.price <= price
            stage = Moves(moves.add & bought, moves.remove & bought, np.zeros(len(bought)), moves.tied)
            yield float(price), 0.0, stage, BUILDERS[type(self.lowered.form)](self.lowered.form, stage)

    def __call__(self, X: Matrix) -> Findings:
        threat, budget = self.problem.threat, self.problem.budget
        X = to_csr(X)
        rows = variants(threat, X, self.columns)
        lower, parts = rows.unexplored.copy(), [Proposals.none()]
        prices = threat.price[threat.free]
        beyond = float(prices[prices > budget * (1 + BEYOND)].min(initial=2 * budget + 1))
        bound = np.full(len(rows.row), np.inf if threat.combine == "sum" else beyond)
        waiting = np.ones(len(rows.row), bool)
        for paid, room, moves, plugin in self.stages:
            index = np.flatnonzero(waiting & ((rows.cost <= paid) | (threat.combine == "sum")))
            spent = rows.cost[index] if threat.combine == "sum" else np.zeros(len(index))
            least, found, proposals = self._stage(
                X, rows.take(index), np.maximum(room - spent, 0), moves, plugin
            )
            stands = spent + least if threat.combine == "sum" else np.where(least > 0, np.inf, paid)
            bound[index] = np.minimum(bound[index], stands)
            waiting[index[found]] = False
            parts.append(proposals)
        np.minimum.at(lower, rows.row, bound)
        return Findings(lower, Proposals.joined(*parts))

    def _stage(
        self, X: Matrix, rows: Variants, budget: Floats, moves: Moves, plugin: Plugin
    ) -> tuple[Floats, Bools, Proposals]:
        """Search with every rounding doubt counted for the attacker, and ask the model about close calls."""
        batch, proposals, sure = self._run(X, rows, budget, moves, plugin, strict=False)
        found = np.flatnonzero(batch.size >= 0)
        close = np.flatnonzero(~(batch.margin[found] <= sure[found]))
        if len(close):
            scores = self.problem.score(apply(self.problem.threat, X, proposals.take(close)).X)
            again = found[close[~(scores <= self.problem.threshold)]]
            if len(again):
                retried, more, _ = self._run(X, rows.take(again), budget[again], moves, plugin, strict=True)
                batch.size[again], proposals = retried.size, Proposals.joined(proposals, more)
        return batch.lower, batch.size >= 0, proposals

    def _run(
        self, X: Matrix, rows: Variants, budget: Floats, moves: Moves, plugin: Plugin, strict: bool
    ) -> tuple[Batch, Proposals, Floats]:
        """One call of the engine. Also returns the margins at or under which a row surely passes."""
        count, width = len(rows.row), len(self.columns)
        prices = moves.price[moves.add | moves.remove]
        within = int(np.count_nonzero(np.cumsum(np.sort(prices)) <= self.problem.budget * (1 + BEYOND)))
        most_edits = max(1, min(len(prices), max(within, FAR_EDITS)))
        cells = self.lowered.filled(take_columns(rows.X, self.columns))
        cells, locked = _with_locks(cells, take_columns(rows.locked, self.columns))
        near, far = plugin.slack(cells, within), plugin.slack(cells, len(prices))
        sure = self.cuts[0] - near
        batch = Batch(
            cells.indptr.astype(np.int64),
            cells.indices.astype(np.int64),
            np.array(cells.data, np.float64),
            locked,
            self.inequalities.spare(X[rows.row], rows.X),
            budget,
            sure if strict else self.cuts[1] + near,
            sure if strict else self.cuts[1] + far,
            np.zeros(count),
            np.zeros(count, np.int64),
            np.zeros((count, most_edits), np.int64),
            np.zeros(count),
        )
        walk = Walk(
            np.zeros(width),
            np.zeros(width, bool),
            moves.price,
            moves.tied,
            np.zeros(most_edits, np.int64),
            np.zeros(width, np.int64),
            np.zeros(1, np.int64),
            np.zeros(width, np.int64),
            np.zeros(width),
            np.zeros(1, np.int64),
        )
        stack, work = new_stack(width, most_edits), float(plugin.work * self.problem.effort)
        solve = solve_rows_allocating if plugin.allocates else solve_rows
        solve(plugin.state(), walk, moves, self.ties, stack, batch, _unit(prices), work)

        found = np.flatnonzero(batch.size >= 0)
        owner, place = np.nonzero(np.arange(most_edits) < batch.size[found, None])
        column = self.columns[batch.edits[found[owner], place]]
        value = 1 - rows.X[found[owner], column] if len(owner) else np.empty(0)
        return batch, rows.proposals(found, owner, column, value), sure


def _with_locks(cells: Matrix, locked: Matrix) -> tuple[Matrix, Bools]:
    """`cells` with every locked cell stored, zero or not, and which of its stored cells are locked."""
    if not locked.nnz:
        return cells, np.zeros(cells.nnz, bool)
    both = (cells.astype(np.complex128) + 1j * locked).sorted_indices()
    return sparse.csr_array(
        (both.data.real.copy(), both.indices, both.indptr), both.shape
    ), both.data.imag > 0


def _unit(prices: Floats) -> float:
    """The largest amount of which every price is a multiple, or 0 if there is no handy one."""
    distinct = np.unique(prices[prices > 0])
    if not len(distinct):
        return 0.0
    ratios = distinct / distinct[0]
    for parts in itertools.takewhile(lambda parts: parts * ratios[-1] < 1e6, (1, 2520, 2520 * 100)):
        scaled = ratios * parts
        if np.allclose(scaled, np.rint(scaled), rtol=1e-14, atol=0):
            return float(distinct[0] * math.gcd(*np.rint(scaled).astype(int).tolist()) / parts)
    return 0.0
