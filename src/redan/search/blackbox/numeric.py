"""The black-box search of numeric features, by random sampling: for kernels, neighbours and functions.

Every round asks the model about a batch of edits of each row. Until one passes, they are spread over the
budget and around the lowest score so far; afterwards, they are cheaper variants of the best evasion.
Where many columns move, some rounds are followed by a step along the gradient (`slopes`).

Sampling proves nothing. A row with few enough whole-number edits has them all scored, which does. Any other
row's bound is the cost of the smallest edit that the rules allow.
"""

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, blocks
from redan.rules.edits import Proposals
from redan.rules.ranges import worst_scores
from redan.rules.threat import COST_MARGIN, settle
from redan.search.blackbox.edit_space import EditSpace
from redan.search.blackbox.slopes import Descent
from redan.search.problem import Findings, Problem, score_noise

# The rounds of sampling at effort 1, and the edits of each row in a round.
ROUNDS = 24
EDITS_PER_ROUND = 96
# With more columns than this, sampling alone falls behind gradient attacks, so half the rounds take a step.
_FEW_COLUMNS = 3
# A discrete space of at most this many edits is tried whole, which proves the answer.
MOST_ENUMERATED = 4096
_MOST_SCALING_ROUNDS = 64
# The share of its cost that an evasion may give up for short decimals.
_ROUNDING_ALLOWANCE = 5e-4
# An edit is worth refining if it costs at most this share of the best evasion.
_WORTH_REFINING = 0.9
# The values of its ranges at which each edit is scored. The referee tries more.
_RANGE_DRAWS = 4


class SamplingSearch:
    """`upper` comes from sampling and shrinking; `lower` from enumeration, or else the cheapest step."""

    name = "sample-search"
    batch = 32
    elastic = False

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.rounds = max(1, round(ROUNDS * problem.effort))

    def __call__(self, X: Matrix) -> Findings:
        """Search each of the flagged rows `X`."""
        problem = self.problem
        spaces = EditSpace.of(problem.threat, X, problem.budget)
        samplers = [_RowSampler(space, problem.threshold, problem.seed) for space in spaces]
        lower = np.array([space.cheapest_step() for space in spaces])
        every = {
            row: space.enumerate_edits(MOST_ENUMERATED * problem.effort) for row, space in enumerate(spaces)
        }
        listed = {row: edits for row, edits in every.items() if edits is not None}
        self._ask(X, samplers, listed)
        if listed and not problem.threat.ranged and self._is_repeatable(X):
            for row in listed:
                lower[row] = samplers[row].unsure_cost
        sampled = [row for row in every if row not in listed]
        descents = {
            row: Descent(spaces[row], samplers[row].rng)
            for row in sampled
            if len(spaces[row].old) > _FEW_COLUMNS
        }
        for turn in range(self.rounds):
            if turn % 2 == 0:
                descents = self._descend(X, samplers, descents)
            self._ask(X, samplers, {row: samplers[row].draw(turn) for row in sampled})
        for _ in range(_MOST_SCALING_ROUNDS):
            asked = {
                row: sampler.scaled_back() for row, sampler in enumerate(samplers) if sampler.can_scale_back
            }
            if not asked:
                break
            self._ask(X, samplers, asked)
        rounded = {row: sampler.roundings() for row, sampler in enumerate(samplers) if sampler.found}
        self._ask(X, samplers, rounded, allowance=_ROUNDING_ALLOWANCE)
        found = [
            sampler.space.proposals(row, sampler.best[None])
            for row, sampler in enumerate(samplers)
            if sampler.found
        ]
        # Nothing is known of edits beyond the budget.
        lower = settle(np.minimum(lower, problem.budget * COST_MARGIN + 1e-300))
        return Findings(lower, Proposals.joined(Proposals.none(), *found))

    def _is_repeatable(self, X: Matrix) -> bool:
        """A model that gives one row two scores is random, and enumeration proves nothing of it."""
        scores, again = self.problem.score(X), self.problem.score(X)
        noise = score_noise(self.problem.threshold, scores)
        return bool(np.allclose(scores, again, rtol=0, atol=noise, equal_nan=True))

    def _descend(
        self, X: Matrix, samplers: list["_RowSampler"], descents: dict[int, Descent]
    ) -> dict[int, Descent]:
        """Take one step for each of these rows. Returns those whose score has a slope."""
        caps = {row: min(samplers[row].cost, self.problem.budget) for row in descents}
        probes = {row: descent.probes(samplers[row].centre, caps[row]) for row, descent in descents.items()}
        steps = {
            row: descents[row].steps(scores, costs < np.inf, caps[row], samplers[row].found)
            for row, (scores, costs) in self._ask(X, samplers, probes).items()
        }
        steps = {row: edits for row, edits in steps.items() if len(edits)}
        self._ask(X, samplers, steps)
        return {row: descents[row] for row in steps}

    def _ask(
        self, X: Matrix, samplers: list["_RowSampler"], asked: dict[int, Floats], allowance: float = 0.0
    ) -> dict[int, tuple[Floats, Floats]]:
        """Score each row's edits, in calls of bounded size. Its sampler gets the scores and costs too."""
        if not asked:
            return {}
        every = Proposals.joined(*(samplers[row].space.proposals(row, edits) for row, edits in asked.items()))
        scores, costs = np.empty((2, len(every.row)))
        for block in blocks(len(every.row), 4 * X.shape[1]):
            part = every.take(np.arange(block.start, block.stop))
            applied, scores[block] = worst_scores(
                self.problem.threat, X, part, self.problem.score, draws=_RANGE_DRAWS
            )
            costs[block] = np.where(applied.valid, applied.cost, np.inf)
        ends: Ints = np.cumsum([len(edits) for edits in asked.values()])
        answers = {}
        for (row, edits), end in zip(asked.items(), ends, strict=True):
            own = slice(end - len(edits), end)
            answers[row] = scores[own], costs[own]
            samplers[row].learn(edits, *answers[row], allowance)
        return answers


class _RowSampler:
    """One row's sampling: its best evasion so far, and its lowest-scoring edit. See `EditSpace` for edits."""

    def __init__(self, space: EditSpace, threshold: float, seed: int) -> None:
        self.space = space
        self.threshold = threshold
        self.rng = np.random.default_rng(seed % 2**64)
        self.best = self.lowest_edit = space.old
        self.cost = self.lowest_score = np.inf
        # The cheapest valid edit that was not clearly flagged. Even if it is no evasion, it ends any proof.
        self.unsure_cost = np.inf
        self.can_scale_back = self._sampling = False

    @property
    def found(self) -> bool:
        """Whether `best` is an evasion."""
        return self.cost < np.inf

    @property
    def centre(self) -> Floats:
        """Where the gradient is taken."""
        return self.best if self.found else self.lowest_edit

    def learn(self, edits: Floats, scores: Floats, costs: Floats, allowance: float) -> None:
        """Take in a round's scores and costs. An invalid edit costs infinity.

        With an `allowance`, the first edit that passes within that share of the best cost replaces the best.
        """
        within = costs <= self.space.budget
        is_clear = scores > self.threshold + score_noise(self.threshold, scores)
        self.unsure_cost = costs[~is_clear].min(initial=self.unsure_cost)
        passed = np.flatnonzero(within & (scores <= self.threshold))
        self.can_scale_back = False
        if allowance and len(near := passed[costs[passed] <= self.cost * (1 + allowance)]):
            self.best = edits[near[0]]
        elif len(passed) and not allowance:
            sizes = self.space.size(edits[passed])
            first = np.lexsort((sizes, costs[passed]))[0]
            cost = costs[passed[first]]
            if (cost, sizes[first]) < (self.cost, self.space.size(self.best) * (1 - 1e-6)):
                self.best = edits[passed[first]]
                self.cost = cost
                self.can_scale_back = True
        # Keep the lowest score among edits that would be an improvement, if only they passed.
        if self.space.cost(self.lowest_edit) > _WORTH_REFINING * self.cost:
            self.lowest_score = np.inf
        hopeful = np.flatnonzero(
            within & (costs <= _WORTH_REFINING * self.cost) & (scores < self.lowest_score)
        )
        if len(hopeful):
            first = hopeful[np.argmin(scores[hopeful])]
            self.lowest_edit = edits[first]
            self.lowest_score = scores[first]
        self.can_scale_back = self.can_scale_back or (self.found and self._sampling)
        self._sampling = False

    def draw(self, turn: int) -> Floats:
        """The edits to score in round number `turn`."""
        space = self.space
        rng = self.rng
        self._sampling = True
        cap = min(self.cost, space.budget)
        if turn == 0:
            return np.concatenate(
                [space.single_column_edits(), space.random_edits(rng, EDITS_PER_ROUND, cap)]
            )
        parts = [
            space.random_edits(rng, EDITS_PER_ROUND // 3, cap),
            space.edits_near(rng, self.lowest_edit, EDITS_PER_ROUND // 3, cap * 0.9, cap),
        ]
        if self.found:
            parts += [
                space.edits_near(rng, self.best, EDITS_PER_ROUND // 3, cap * 0.7, cap * 0.999),
                self.scaled_back(),
            ]
        return np.concatenate(parts)

    def scaled_back(self) -> Floats:
        """The best evasion with all its changes, or any one, scaled back."""
        moved = np.flatnonzero(self.space.changes(self.best))
        shares = np.array([0, 0.5, 0.8, 0.95, 0.99, 0.998])
        single = np.ones((len(moved), len(shares), len(self.best)))
        single[np.arange(len(moved)), :, moved] = shares
        change = self.space.changes(self.best)
        levels = self.space.within_costs(np.tile(change, (len(shares), 1)), shares * self.cost)
        return self.space.nearest_edits(np.concatenate([single.reshape(-1, len(change)) * change, levels]))

    def roundings(self) -> Floats:
        """The best evasion with its changes rounded up to 2, 3, ... digits."""
        change = self.space.changes(self.best)
        size = np.where(change == 0, 1, np.abs(change))
        unit = 10 ** (np.floor(np.log10(size)) - np.arange(1, 6)[:, None])
        short = np.where(self.space.integer, change, np.sign(change) * np.ceil(size / unit) * unit)
        edits = self.space.nearest_edits(short)
        return np.where(edits == self.space.old, edits, np.vectorize(lambda x: float(f"{x:.14g}"))(edits))
