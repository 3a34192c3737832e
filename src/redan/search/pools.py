"""The search of a whole pool at once, with bounds from its members' own searches."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix
from redan.models.forms import Lowered, Pool
from redan.rules.edits import Proposals, apply
from redan.search.problem import Findings, Problem, Search


class PoolSearch:
    """`upper` is the cost of passing the vote, or of passing a pool that moves at least half the time.

    Where the pool moves, `lower` is the least that any one member costs, so a proof covers every draw.
    """

    name = "pool-search"
    batch = 64
    elastic = False

    def __init__(self, problem: Problem, pool: Pool, plan: Callable[[Problem], Search]) -> None:
        assert problem.lowered is not None
        self.problem, self.pool, self.fill = problem, pool, problem.lowered.fill

        def search(lowered: Lowered, cut: float) -> Search:
            return plan(replace(problem, score=lowered.score, lowered=lowered, threshold=cut))

        self.members = [Lowered(member, fill=self.fill) for member in pool.members]
        self.alone = [search(*pair) for pair in zip(self.members, pool.cuts.tolist(), strict=True)]
        # The most tickets that may flag a row which passes.
        spare = np.count_nonzero(pool.level(np.arange(pool.total + 1.0)) <= problem.threshold) - 1
        self.needed = int(np.clip(pool.total - spare, 1, pool.total))
        self.together = []
        if self.needed > pool.tickets.min():
            # Members' margins have their own units, which rows of zeros and ones bring to one scale.
            shares = np.linspace(0, 0.5, 32)[:, None]
            probes = np.random.default_rng(0).random((len(shares), pool.width)) < shares
            self.spread = np.maximum(pool.margins(probes.astype(np.float64)).std(axis=1), 1e-9)
            self.together = [
                search(Lowered(pool.tally, fill=self.fill), spare + 0.5),
                plan(replace(problem, score=self._deciding_margin, lowered=None, threshold=0.0)),
            ]

    def __call__(self, X: Matrix) -> Findings:
        count, budget = X.shape[0], self.problem.budget
        each, upper, parts = np.zeros((len(self.alone), count)), np.full(count, np.inf), [Proposals.none()]

        def run(search: Search, rows: Ints) -> Floats:
            if not len(rows):
                return np.empty(0)
            found = search(X[rows])
            proposals = replace(found.proposals, row=rows[found.proposals.row])
            if len(proposals.row):
                applied = apply(self.problem.threat, X, proposals)
                passed = applied.valid & (self.problem.score(applied.X) <= self.problem.threshold)
                np.minimum.at(upper, proposals.row[passed], applied.cost[passed])
                parts.append(proposals.take(np.flatnonzero(passed)))
            return found.lower

        for place, member in enumerate(self.members):
            flagged = np.flatnonzero(member.score(X) > self.pool.cuts[place])
            each[place, flagged] = run(self.alone[place], flagged)
        if self.problem.threat.ranged:
            # Where columns are left to chance, different members may pass each outcome.
            each[:] = 0
        lower = self._deciding(each)
        if self.together:
            exact, guided = self.together
            rows = np.flatnonzero((lower < upper) & (lower <= budget))
            lower[rows] = np.maximum(lower[rows], run(exact, rows))
            # Verdicts alone give a search little to climb on, so margins guide one more try.
            run(guided, np.flatnonzero((lower <= budget) & (upper > budget)))
        return Findings(each.min(axis=0) if self.pool.moves else lower, Proposals.joined(*parts))

    def _deciding(self, values: Floats) -> Floats:
        """Of members by rows, each row's least value up to which members hold the tickets needed to pass."""
        order = np.argsort(values, axis=0, kind="stable")
        place = (np.cumsum(self.pool.tickets[order], axis=0) < self.needed).sum(axis=0)
        return np.take_along_axis(values, order, axis=0)[place, np.arange(values.shape[1])]

    def _deciding_margin(self, X: Matrix) -> Floats:
        """A score that is above 0 exactly where the pool's is above its threshold."""
        over = self.pool.margins(self.members[0].filled(X)) - self.pool.cuts[:, None]
        return self._deciding(over / self.spread[:, None])
