"""Numeric edits against a model that only gives scores: kernels, neighbours, functions.

Every round asks the model about a batch of edits of each row. Until one passes, they are spread over the
budget and around the lowest score so far; afterwards, they are cheaper variants of the best evasion.
"""

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, blocks
from redan.rules.edits import Proposals
from redan.rules.ranges import worst_scores
from redan.rules.threat import COST_MARGIN, settle
from redan.search.boxes.moves import Space
from redan.search.problem import Findings, Problem

ROUNDS, WIDTH = 24, 96
# A discrete space of at most this many edits is tried whole, which proves the answer.
ENUMERATED = 4096


class SamplingSearch:
    """`upper` comes from sampling and shrinking; `lower` from enumeration, or else the cheapest step."""

    name = "sample-search"
    batch = 32
    elastic = False

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.rounds = max(1, round(ROUNDS * problem.effort))

    def __call__(self, X: Matrix) -> Findings:
        problem = self.problem
        spaces = Space.of(problem.threat, X, problem.budget)
        hunts = [_Hunt(space, problem.threshold, problem.seed) for space in spaces]
        lower = np.array([space.cheapest_step() for space in spaces])
        every = {row: space.every_edit(ENUMERATED * problem.effort) for row, space in enumerate(spaces)}
        listed = {row: edits for row, edits in every.items() if edits is not None}
        self._ask(X, hunts, listed)
        for row in listed:
            if not problem.threat.ranged:
                lower[row] = min(hunts[row].cost, hunts[row].unscored_cost)
        sampled = [row for row in every if row not in listed]
        for turn in range(self.rounds):
            self._ask(X, hunts, {row: hunts[row].draw(turn) for row in sampled})
        for _ in range(64):
            asked = {row: hunt.trims() for row, hunt in enumerate(hunts) if hunt.trimming}
            if not asked:
                break
            self._ask(X, hunts, asked)
        self._ask(X, hunts, {row: hunt.roundings() for row, hunt in enumerate(hunts) if hunt.found}, 5e-4)
        found = [hunt.space.proposals(row, hunt.best[None]) for row, hunt in enumerate(hunts) if hunt.found]
        # Nothing is known of edits beyond the budget.
        lower = settle(np.minimum(lower, problem.budget * COST_MARGIN + 1e-300))
        return Findings(lower, Proposals.joined(Proposals.none(), *found))

    def _ask(self, X: Matrix, hunts: list["_Hunt"], asked: dict[int, Floats], leeway: float = 0.0) -> None:
        """Score each row's edits, in calls of bounded size, and tell its hunt."""
        if not asked:
            return
        every = Proposals.joined(*(hunts[row].space.proposals(row, edits) for row, edits in asked.items()))
        scores, costs = np.empty((2, len(every.row)))
        for block in blocks(len(every.row), 4 * X.shape[1]):
            part = every.take(np.arange(block.start, block.stop))
            applied, scores[block] = worst_scores(self.problem.threat, X, part, self.problem.score, draws=4)
            costs[block] = np.where(applied.valid, applied.cost, np.inf)
        ends: Ints = np.cumsum([len(edits) for edits in asked.values()])
        for (row, edits), end in zip(asked.items(), ends, strict=True):
            own = slice(end - len(edits), end)
            hunts[row].learn(edits, scores[own], costs[own], leeway)


class _Hunt:
    """One row's search. Edits are rows of new values for the free columns."""

    def __init__(self, space: Space, threshold: float, seed: int) -> None:
        self.space, self.threshold = space, threshold
        self.rng = np.random.default_rng(seed % 2**64)
        self.best = self.guide = space.old
        self.cost = self.lowest = np.inf
        # The cheapest valid edit that the model gave no score. It is no evasion, but it ends any proof.
        self.unscored_cost = np.inf
        self.trimming = self._sampling = False

    @property
    def found(self) -> bool:
        return self.cost < np.inf

    def learn(self, edits: Floats, scores: Floats, costs: Floats, leeway: float) -> None:
        within = costs <= self.space.budget
        self.unscored_cost = costs[np.isnan(scores)].min(initial=self.unscored_cost)
        passed = np.flatnonzero(within & (scores <= self.threshold))
        self.trimming = False
        if leeway and len(near := passed[costs[passed] <= self.cost * (1 + leeway)]):
            self.best = edits[near[0]]
        elif len(passed) and not leeway:
            sizes = self.space.size(edits[passed])
            first = np.lexsort((sizes, costs[passed]))[0]
            cost = costs[passed[first]]
            if (cost, sizes[first]) < (self.cost, self.space.size(self.best) * (1 - 1e-6)):
                self.best, self.cost, self.trimming = edits[passed[first]], cost, True
        # The guide is the lowest score among edits that would be an improvement, if only they passed.
        if self.space.price(self.guide) > 0.9 * self.cost:
            self.lowest = np.inf
        hopeful = np.flatnonzero(within & (costs <= 0.9 * self.cost) & (scores < self.lowest))
        if len(hopeful):
            first = hopeful[np.argmin(scores[hopeful])]
            self.guide, self.lowest = edits[first], scores[first]
        self.trimming = self.trimming or (self.found and self._sampling)
        self._sampling = False

    def draw(self, turn: int) -> Floats:
        space, rng, self._sampling = self.space, self.rng, True
        cap = min(self.cost, space.budget)
        if turn == 0:
            return np.concatenate([space.axes(), space.scattered(rng, WIDTH, cap)])
        parts = [
            space.scattered(rng, WIDTH // 3, cap),
            space.around(rng, self.guide, WIDTH // 3, cap * 0.9, cap),
        ]
        if self.found:
            parts += [space.around(rng, self.best, WIDTH // 3, cap * 0.7, cap * 0.999), self.trims()]
        return np.concatenate(parts)

    def trims(self) -> Floats:
        """The best evasion with all its changes, or any one, scaled back."""
        moved = np.flatnonzero(self.space.changes(self.best))
        shares = np.array([0, 0.5, 0.8, 0.95, 0.99, 0.998])
        single = np.ones((len(moved), len(shares), len(self.best)))
        single[np.arange(len(moved)), :, moved] = shares
        change = self.space.changes(self.best)
        levels = self.space.limited(np.tile(change, (len(shares), 1)), shares * self.cost)
        return self.space.edited(np.concatenate([single.reshape(-1, len(change)) * change, levels]))

    def roundings(self) -> Floats:
        """The best evasion with its changes rounded up to 2, 3, ... digits."""
        change = self.space.changes(self.best)
        size = np.where(change == 0, 1, np.abs(change))
        unit = 10 ** (np.floor(np.log10(size)) - np.arange(1, 6)[:, None])
        short = np.where(self.space.integer, change, np.sign(change) * np.ceil(size / unit) * unit)
        edits = self.space.edited(short)
        return np.where(edits == self.space.old, edits, np.vectorize(lambda x: float(f"{x:.14g}"))(edits))
