"""Adversarial examples for training: from the auditor's own search, and from random edits of numeric rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from redan.auditor.referee import Bounds, as_proposals
from redan.auditor.runner import run
from redan.core.arrays import Floats, Ints, Matrix, take_columns, to_dense
from redan.core.progress import no_progress
from redan.defenses.task import Task
from redan.models.forms import Lowered
from redan.rules.edits import Proposals, apply
from redan.search.plan import plan
from redan.search.problem import Problem

# The rows from which each column's range is estimated.
RANGE_ROWS = 10_000
# Where costs add up, a random move changes about this many columns.
MOVED_COLUMNS = 4


def margins(lowered: Lowered, X: Matrix) -> Floats:
    """The model's margins: its scores before the link."""
    return lowered.form.margin(lowered.filled(X))


def search(task: Task, lowered: Lowered, X: Matrix, cut: float, effort: float) -> tuple[Ints, Bounds]:
    """The rows whose margin is above `cut`, and the auditor's verdicts on bringing it down to there."""
    bare = Lowered(lowered.form, fill=lowered.fill)
    flagged = np.flatnonzero(bare.score(X) > cut)
    problem = Problem(task.threat, bare.score, bare, cut, task.budget, effort, task.seed)
    return flagged, run(problem, plan(problem), X[flagged], task.jobs, no_progress)


def evasions(task: Task, lowered: Lowered, X: Matrix, cut: float, effort: float) -> Matrix:
    """The rows whose margin can be brought down to `cut` within the budget, so edited."""
    flagged, verdicts = search(task, lowered, X, cut, effort)
    return apply(task.threat, X[flagged], as_proposals(task.threat, verdicts.within(task.budget))).X


@dataclass(frozen=True)
class RandomEditSampler:
    """Random valid edits within the budget. A *move* is a share of each column's `max_step`, -1 to 1."""

    task: Task
    # The columns that the attacker can change.
    free: Ints
    # How far the whole budget takes each free column.
    max_step: Floats

    @classmethod
    def of(cls, task: Task) -> Self:
        """The sampler for a task's rules and budget."""
        threat = task.threat
        free = np.flatnonzero(threat.free)
        cells = np.nan_to_num(to_dense(take_columns(task.table.X[:RANGE_ROWS], free)), posinf=0, neginf=0)
        # Beyond the data's range no tree has a split.
        span = np.maximum(2 * np.ptp(cells, axis=0), 1)
        return cls(task, free, np.minimum(threat.costs(free).reach(task.budget), span))

    def moves(self, count: int, rng: np.random.Generator) -> Floats:
        """Random moves. Corners and faces are the likeliest worst cases, so they are drawn often."""
        threat = self.task.threat
        shape = (count, len(self.free))
        # Each column stays, goes all the way, goes any distance, or goes a short one.
        size = np.choose(rng.integers(4, size=shape), [0, 1, rng.random(shape), rng.random(shape) ** 4])
        if threat.combine != "max":
            size = size * (rng.random(shape) < MOVED_COLUMNS / max(len(self.free), 1))
        either = threat.increase[self.free] & threat.decrease[self.free]
        only_way = np.where(threat.increase[self.free], 1, -1)
        return size * np.where(either, rng.choice([-1, 1], shape), only_way)

    def apply(self, X: Matrix, rows: Ints, moves: Floats) -> Matrix:
        """Each of `rows` after its move, or as it was where the rules forbid that move."""
        threat, budget = self.task.threat, self.task.budget
        free = self.free
        change = moves * self.max_step
        if threat.combine != "max":
            change *= threat.costs(free).affordable_share(change, budget)
        whole = (threat.integer | threat.binary)[free]
        change = np.where(whole, np.trunc(change + 1e-9 * np.sign(change)), change)
        old = to_dense(take_columns(X[rows], free))
        new = np.clip(old + change, np.fmin(threat.low[free], old), np.fmax(threat.high[free], old))
        owner, column = np.nonzero(np.isfinite(new) & (new != old))

        def proposals(kept: Ints | slice) -> Proposals:
            """The edits `kept`, of those that `owner` and `column` list."""
            start = np.searchsorted(owner[kept], np.arange(len(rows) + 1))
            return Proposals(rows, start, free[column[kept]], new[owner[kept], column[kept]])

        result = apply(threat, X, proposals(slice(None)))
        fits = result.valid & (result.cost <= budget)
        return result.X if fits.all() else apply(threat, X, proposals(np.flatnonzero(fits[owner]))).X
