"""The search of a pool of detectors, with lower bounds from its members' own searches.

Each member holds tickets, and a row passes the pool when the members that pass it hold enough of them.
Passing a set of members costs at least as much as passing the dearest of them. So the weighted quantile of
the members' lower bounds is a lower bound for the pool. Rows that this leaves undecided are searched against
all members at once.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, Matrix
from redan.models.forms import Lowered, Pool
from redan.search.problem import EvasionCollector, Findings, Problem, Search

# The random 0/1 rows, from empty to half full, on which the spread of each member's margin is measured.
_SCALE_ROWS = 32


class PoolSearch:
    """An evasion passes the vote, or passes at least half the time where a random member answers.

    For such a moving pool the lower bound is that of its weakest member, so a proof covers every draw.
    """

    name = "pool-search"
    batch = 64
    elastic = False

    def __init__(self, problem: Problem, pool: Pool, plan: Callable[[Problem], Search]) -> None:
        assert problem.lowered is not None
        fill = problem.lowered.fill
        self.problem = problem
        self.pool = pool

        def search_of(lowered: Lowered, threshold: float) -> Search:
            return plan(replace(problem, score=lowered.score, lowered=lowered, threshold=threshold))

        self._members = [Lowered(member, fill=fill) for member in pool.members]
        self._member_searches = list(map(search_of, self._members, pool.cuts.tolist()))
        # The most tickets that may flag a row which passes, and so the fewest that must pass it.
        may_flag = np.count_nonzero(pool.level(np.arange(pool.total + 1.0)) <= problem.threshold) - 1
        self._needed_tickets = int(np.clip(pool.total - may_flag, 1, pool.total))

        # Where any one member is enough, the members' own searches settle every row.
        self._joint_searches: tuple[Search, Search] | None = None
        if self._needed_tickets > pool.tickets.min():
            densities = np.linspace(0, 0.5, _SCALE_ROWS)[:, None]
            rows = np.random.default_rng(0).random((_SCALE_ROWS, pool.width)) < densities
            self._margin_scale = np.maximum(pool.margins(rows.astype(np.float64)).std(axis=1), 1e-9)
            self._joint_searches = (
                search_of(Lowered(pool.tally, fill=fill), may_flag + 0.5),
                plan(replace(problem, score=self._deciding_margin, lowered=None, threshold=0.0)),
            )

    def __call__(self, X: Matrix) -> Findings:
        budget = self.problem.budget
        evasions = EvasionCollector(self.problem, X)
        by_member = np.zeros((len(self._members), X.shape[0]))
        for place, member in enumerate(self._members):
            flagged = np.flatnonzero(member.score(X) > self.pool.cuts[place])
            by_member[place, flagged] = evasions.run(self._member_searches[place], flagged)
        if self.problem.threat.ranged:
            # Where columns are left to chance, different members may pass each outcome.
            by_member[:] = 0
        lower = self._ticket_quantile(by_member)
        if self._joint_searches:
            exact, by_margins = self._joint_searches
            undecided = np.flatnonzero((lower < evasions.upper) & (lower <= budget))
            lower[undecided] = np.maximum(lower[undecided], evasions.run(exact, undecided))
            # Verdicts alone give a search little to climb on, so margins guide one more try.
            evasions.run(by_margins, np.flatnonzero((lower <= budget) & (evasions.upper > budget)))
        return Findings(by_member.min(axis=0) if self.pool.moves else lower, evasions.proposals())

    def _ticket_quantile(self, values: Floats) -> Floats:
        """Of members by rows, each row's least value up to which members hold the tickets needed to pass."""
        order = np.argsort(values, axis=0, kind="stable")
        place = (np.cumsum(self.pool.tickets[order], axis=0) < self._needed_tickets).sum(axis=0)
        return np.take_along_axis(values, order, axis=0)[place, np.arange(values.shape[1])]

    def _deciding_margin(self, X: Matrix) -> Floats:
        """A score that is above 0 exactly where the pool's is above its threshold."""
        above_cuts = self.pool.margins(self._members[0].filled(X)) - self.pool.cuts[:, None]
        return self._ticket_quantile(above_cuts / self._margin_scale[:, None])
