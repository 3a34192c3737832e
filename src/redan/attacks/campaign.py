"""Redan's attack on a target that it can only ask.

All rows advance together, one query each a round, so that the target sees large batches and every
answer informs every row. A tactic picks the queries. This module keeps each row's cheapest evasion,
and watches for a target that answers at random.
"""

from typing import Protocol

import numpy as np

from redan.attacks.meter import Answers, Claims, Grant, Meter
from redan.core.arrays import Bools, Floats, Ints
from redan.rules.edits import Proposals

# The first round in which some rows repeat their evasion, to see if the verdict holds; and how many do.
FIRST_CHECK, CHECKED_ROWS = 5, 24
# Against a random target, an edit is trusted once its passes outnumber its failures by this many.
LEAD = 4
# A row stops after this many rounds in a row with nothing worth asking.
PATIENCE = 6


class Tactic(Protocol):
    """Holds what the attacker has learnt. Rows are positions in the cohort; an edit is `width` numbers."""

    width: int
    # The most rows that advance together.
    cohort: int

    def begin(self, rows: Ints) -> None:
        """Turn to these rows of the meter's."""

    def choose(self, rows: Ints, best: Floats, cost: Floats, noisy: bool) -> tuple[Floats, Bools]:
        """For rows whose evasions so far are `best`, at `cost`: an edit each, and whether to ask about it."""

    def proposals(self, rows: Ints, edits: Floats) -> Proposals: ...

    def learn(self, rows: Ints, edits: Floats, answers: Answers) -> None: ...


def adaptive_attack(meter: Meter, grant: Grant) -> Claims:
    """Ever cheaper evasions of each row, from labels or from scores, as far as the meter allows."""
    from redan.attacks.flipping import Flipping
    from redan.attacks.stretching import Stretching

    if not meter.open.any():
        return Claims.joined()
    kind = Flipping if grant.threat.binary[grant.threat.free].all() else Stretching
    tactic: Tactic = kind(meter, grant)
    campaign, count = Campaign(meter, tactic, grant.seed), meter.X.shape[0]
    for cohort in np.array_split(np.arange(count), -(-count // tactic.cohort)):
        campaign.run(cohort)
    return Claims.joined(*campaign.claims)


class Campaign:
    def __init__(self, meter: Meter, tactic: Tactic, seed: int) -> None:
        self.meter, self.tactic, self.rng = meter, tactic, np.random.default_rng([seed, 1])
        self.claims: list[Claims] = []
        # Whether one edit has had two different verdicts.
        self.noisy = False

    def run(self, cohort: Ints) -> None:
        self.tactic.begin(cohort)
        count = len(cohort)
        self.best, self.trial = np.zeros((2, count, self.tactic.width))
        self.cost, self.trial_cost = np.full((2, count), np.inf)
        # Above 0 while a row is repeating its `trial`.
        self.lead = np.zeros(count, np.int64)
        idle, turn, check = np.zeros(count, np.int64), 0, FIRST_CHECK
        while len(rows := np.flatnonzero(self.meter.open[cohort] & (idle < PATIENCE))):
            turn += 1
            if turn == check and not self.noisy:
                check *= 2
                self._check(cohort, rows)
                rows = rows[self.meter.open[cohort[rows]]]
            edits, worth = self.trial[rows], self.lead[rows] > 0
            if len(free := np.flatnonzero(~worth)):
                own = rows[free]
                edits[free], worth[free] = self.tactic.choose(own, self.best[own], self.cost[own], self.noisy)
            idle[rows] += 1
            if worth.any():
                answers = self._ask(rows[worth], edits[worth])
                idle[rows[worth][answers.valid]] = 0
                self._record(rows[worth], edits[worth], answers)
        # Out of queries, an edit that has passed more often than not is still worth a claim.
        self._claim(np.flatnonzero(self.lead > 0), self.trial)

    def _ask(self, rows: Ints, edits: Floats) -> Answers:
        answers = self.meter.ask(self.tactic.proposals(rows, edits))
        self.tactic.learn(rows, edits, answers)
        return answers

    def _record(self, rows: Ints, edits: Floats, answers: Answers) -> None:
        self.trial[rows], self.trial_cost[rows] = edits, answers.cost
        self.lead[rows] = np.maximum(self.lead[rows] + np.where(answers.passed, 1, -1), 0)
        trusted = rows[self.lead[rows] >= (LEAD if self.noisy else 1)]
        self.best[trusted], self.cost[trusted] = self.trial[trusted], self.trial_cost[trusted]
        self.lead[trusted] = 0
        self._claim(trusted, self.best)

    def _claim(self, rows: Ints, edits: Floats) -> None:
        self.claims.append(self.meter.claim(self.tactic.proposals(rows, edits[rows])))

    def _check(self, cohort: Ints, rows: Ints) -> None:
        """Repeat some evasions. If one fails, every row has to earn its evasion again."""
        held = self.rng.permutation(rows[np.isfinite(self.cost[rows])])[:CHECKED_ROWS]
        if len(held) and not self._ask(held, self.best[held]).passed.all():
            self.noisy, self.lead = True, np.isfinite(self.cost).astype(np.int64)
            self.trial, self.best = self.best, np.zeros(self.best.shape)
            self.cost = np.full(len(cohort), np.inf)
