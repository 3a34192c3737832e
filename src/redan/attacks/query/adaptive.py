"""Redan's adaptive query attack: Bayesian optimisation of each row's edit, by expected improvement in cost.

All rows advance together, one query each a round, so that the target sees large batches and every
answer informs every row. A `QueryStrategy` picks the queries. This module keeps each row's cheapest
evasion, and watches for a target that answers at random.
"""

import math
from typing import Protocol

import numpy as np

from redan.attacks.meter import Answers, Claims, Grant, Meter
from redan.attacks.query.binary import BinaryStrategy
from redan.attacks.query.numeric import NumericStrategy
from redan.core.arrays import Bools, Floats, Ints
from redan.rules.edits import Proposals

# In this round, and then at each doubling, so many rows repeat their evasion to see if its verdict holds.
FIRST_CHECK = 5
CHECKED_ROWS = 24
# Against a random target, an edit is trusted once its passes outnumber its failures by this many.
NET_PASSES = 4
# A row stops after this many consecutive rounds with nothing worth asking.
PATIENCE = 6


class QueryStrategy(Protocol):
    """Holds what the attacker has learnt. Rows are positions in the batch; an edit is `width` numbers."""

    width: int
    # The most rows that advance together.
    batch_size: int

    def begin(self, rows: Ints) -> None:
        """Start on a batch of the meter's rows."""

    def choose(self, rows: Ints, best: Floats, cost: Floats, noisy: bool) -> tuple[Floats, Bools]:
        """For rows whose evasions so far are `best`, at `cost`: an edit each, and whether to ask about it."""

    def proposals(self, rows: Ints, edits: Floats) -> Proposals: ...

    def learn(self, rows: Ints, edits: Floats, answers: Answers) -> None: ...


def adaptive_attack(meter: Meter, grant: Grant) -> Claims:
    """Ever cheaper evasions of each row, from labels or from scores, as far as the meter allows."""
    if not meter.open.any():
        return Claims.joined()
    strategy: QueryStrategy = (BinaryStrategy if grant.only_flips else NumericStrategy)(meter, grant)
    attack = AdaptiveAttack(meter, strategy, grant.seed)
    count = meter.X.shape[0]
    for batch in np.array_split(np.arange(count), math.ceil(count / strategy.batch_size)):
        attack.run(batch)
    return Claims.joined(*attack.claims)


class AdaptiveAttack:
    def __init__(self, meter: Meter, strategy: QueryStrategy, seed: int) -> None:
        self.meter = meter
        self.strategy = strategy
        self.rng = np.random.default_rng([seed, 1])
        self.claims: list[Claims] = []
        # Whether one edit has had two different verdicts.
        self.noisy = False

    def run(self, batch: Ints) -> None:
        self.strategy.begin(batch)
        # Each row's cheapest trusted evasion and its latest query, which it repeats while `net_passes` > 0.
        self.best, self.trial = np.zeros((2, len(batch), self.strategy.width))
        self.cost, self.trial_cost = np.full((2, len(batch)), np.inf)
        self.net_passes, idle_rounds = np.zeros((2, len(batch)), np.int64)
        round_number = 0
        next_check = FIRST_CHECK
        while len(rows := np.flatnonzero(self.meter.open[batch] & (idle_rounds < PATIENCE))):
            round_number += 1
            if round_number == next_check and not self.noisy:
                next_check *= 2
                self._check_for_noise(rows)
                rows = rows[self.meter.open[batch[rows]]]
            edits = self.trial[rows]
            asking = self.net_passes[rows] > 0
            if len(free := np.flatnonzero(~asking)):
                best, cost = self.best[rows[free]], self.cost[rows[free]]
                edits[free], asking[free] = self.strategy.choose(rows[free], best, cost, self.noisy)
            idle_rounds[rows] += 1
            if asking.any():
                answers = self._ask(rows[asking], edits[asking])
                idle_rounds[rows[asking][answers.valid]] = 0
                self._record(rows[asking], edits[asking], answers)
        # Out of queries, an edit that has passed more often than not is still worth a claim.
        self._claim(np.flatnonzero(self.net_passes > 0), self.trial)

    def _ask(self, rows: Ints, edits: Floats) -> Answers:
        answers = self.meter.ask(self.strategy.proposals(rows, edits))
        self.strategy.learn(rows, edits, answers)
        return answers

    def _record(self, rows: Ints, edits: Floats, answers: Answers) -> None:
        self.trial[rows], self.trial_cost[rows] = edits, answers.cost
        self.net_passes[rows] = np.maximum(self.net_passes[rows] + np.where(answers.passed, 1, -1), 0)
        trusted = rows[self.net_passes[rows] >= (NET_PASSES if self.noisy else 1)]
        self.best[trusted], self.cost[trusted] = self.trial[trusted], self.trial_cost[trusted]
        self.net_passes[trusted] = 0
        self._claim(trusted, self.best)

    def _claim(self, rows: Ints, edits: Floats) -> None:
        self.claims.append(self.meter.claim(self.strategy.proposals(rows, edits[rows])))

    def _check_for_noise(self, rows: Ints) -> None:
        """Repeat some evasions. If one fails, every row has to earn its evasion again."""
        evaded = self.rng.permutation(rows[np.isfinite(self.cost[rows])])[:CHECKED_ROWS]
        if len(evaded) and not self._ask(evaded, self.best[evaded]).passed.all():
            self.noisy = True
            self.net_passes = np.isfinite(self.cost).astype(np.int64)
            self.trial, self.best = self.best, np.zeros(self.best.shape)
            self.cost = np.full(len(self.cost), np.inf)
