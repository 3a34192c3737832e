"""A detector's figures on held-out rows, by the same audit that `redan audit` runs."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from redan.auditor.audit import audit_table
from redan.auditor.settings import AuditSettings
from redan.core.arrays import Bools, Floats, Ints, Matrix, blocks, to_csr
from redan.core.progress import no_progress
from redan.core.stats import wilson
from redan.core.text import percent
from redan.data.table import Table
from redan.defenses.learners import signed_log
from redan.defenses.pools.cuts import at_fpr, flag_chance
from redan.defenses.record import Count, HeldOutFigures
from redan.defenses.task import Task
from redan.models.detector import Detector, Options
from redan.rules.schema import Rules
from redan.rules.threat import settle
from redan.training.kinds import WIDE_COLUMNS

# The most malicious rows that are audited, and the most training rows that they are compared with.
AUDITED_ROWS = 2_000
NEIGHBOUR_ROWS = 200_000
# The costs at which proofs are counted, as multiples of the budget.
BUDGET_MULTIPLES = (0.2, 0.4, 1, 2)


@dataclass(frozen=True)
class HeldOutEvaluation:
    """The held-out rows on which the models before and after hardening are compared."""

    task: Task
    rules: Rules
    test: Table
    # The positions in `test` of the malicious rows to audit.
    audited: Ints
    # Which of those are the quarter that lie farthest from every training row, as a new family would.
    far: Bools
    # The fewest 0/1 features in which a far row differs from a training row; None on numeric rows.
    distance: int | None

    @classmethod
    def of(cls, task: Task, rules: Rules, test: Table) -> Self:
        """The evaluation on `test` of models that were fitted on the task's rows."""
        rng = np.random.default_rng(task.seed)
        audited = np.sort(rng.permutation(np.flatnonzero(test.y == 1))[:AUDITED_ROWS])
        known = task.table.X[np.sort(rng.permutation(len(task.table))[:NEIGHBOUR_ROWS])]
        distances = _nearest_distances(
            task.visible(test.X[audited]), task.visible(known), task.table.zero_one
        )
        if task.binary:
            least = np.quantile(distances, 0.75, method="higher")
            return cls(task, rules, test, audited, far=distances >= least, distance=round(least))
        ranks = np.argsort(np.argsort(distances, kind="stable"))
        return cls(task, rules, test, audited, far=ranks >= 3 * len(distances) // 4, distance=None)

    @property
    def budgets(self) -> list[float]:
        """The costs at which proofs are counted. Where edits have one price, they buy whole edits."""
        budget, threat = self.task.budget, self.task.threat
        costs = np.array(BUDGET_MULTIPLES) * budget
        prices = np.unique(threat.price[threat.free])
        if self.task.binary and len(prices) == 1 and prices[0] > 0:
            costs[:2] = np.floor(costs[:2] / prices[0] + 1e-9) * prices[0]
        return [float(cost) for cost in np.unique(settle(costs)) if cost > 0 or cost == budget]

    def figures(self, detector: Detector, threshold: float, stage: str) -> HeldOutFigures:
        """Audit the detector at its threshold, and at the one that the held-out benign rows would set."""
        task = self.task
        benign = self.test.X[np.flatnonzero(self.test.y == 0)]
        task.progress(stage, 0, 3)
        rows = self._audit(detector, self.audited, threshold, task.budget)
        status = rows["status"].to_numpy()
        lower = rows["lower"].to_numpy().copy()
        task.progress(stage, 1, 3)
        proven = status == "proven"
        if proven.any() and task.budget > 0:
            further = self._audit(
                detector, self.audited[proven], threshold, BUDGET_MULTIPLES[-1] * task.budget
            )
            lower[proven] = np.maximum(lower[proven], further["lower"].to_numpy())
        task.progress(stage, 2, 3)
        moved, moved_threshold = at_fpr(detector, benign, task.fpr)
        status_at_fpr = self._audit(moved, self.audited, moved_threshold, task.budget)["status"].to_numpy()
        task.progress(stage, 3, 3)
        detected = detector.score(self.test.X[self.audited]) > threshold
        return {
            "description": detector.description,
            "false_positives": _count(flag_chance(detector, benign, threshold)),
            "detected": _count(detected),
            "proven": [_count(lower > cost) for cost in self.budgets],
            "open": _count(status == "open"),
            "far": {"detected": _count(detected[self.far]), "proven": _count(proven[self.far])},
            "at_fpr": {
                "detected": _count(status_at_fpr != "missed"),
                "proven": _count(status_at_fpr == "proven"),
            },
        }

    def shortfall(self, detector: Detector, threshold: float, figures: HeldOutFigures) -> str | None:
        """A phrase for how a detector falls below the 95% intervals of another's `figures`, if it does."""
        status = self._audit(detector, self.audited, threshold, self.task.budget)["status"].to_numpy()
        proven = figures["proven"][self.budgets.index(self.task.budget)]
        for verb, marks, expected in (
            ("detected", status != "missed", figures["detected"]),
            ("proved", status == "proven", proven),
        ):
            if marks.mean() < wilson(*expected)[0]:
                return f"{verb} only {percent(*_count(marks))}"
        return None

    def _audit(self, detector: Detector, malicious: Ints, threshold: float, budget: float) -> pl.DataFrame:
        """The audit's result for each of these rows."""
        table = self.test.take(np.union1d(malicious, np.flatnonzero(self.test.y == 0)))
        # The detector has been opened over the table's columns, which its own interface does not take.
        detector = replace(detector, ambiguities=(), public=None, training_rows=None)
        settings = AuditSettings(budget=budget, threshold=threshold, seed=self.task.seed)
        return audit_table(
            detector, table, self.rules, settings, Options(jobs=self.task.jobs), no_progress
        ).rows


def _count(marks: Bools | Floats) -> Count:
    return [round(float(marks.sum())), len(marks)]


def _nearest_distances(rows: Matrix, known: Matrix, zero_one: Bools) -> Floats:
    """Each row's squared distance to the nearest known one. Numeric columns count by their logarithm."""
    as_sparse = sparse.issparse(rows) or (zero_one.all() and len(zero_one) > WIDE_COLUMNS)
    rows, known = (signed_log(to_csr(X) if as_sparse else X) for X in (rows, known))
    # |a - b|^2 is |a|^2 + |b|^2 - 2 a.b, and the first term does not affect which b is nearest.
    nearest = np.full(rows.shape[0], np.inf)
    for block in blocks(known.shape[0], rows.shape[0]):
        products = rows @ known[block].T
        rest = (known[block] * known[block]).sum(axis=1) - 2 * (products.toarray() if as_sparse else products)
        nearest = np.minimum(nearest, rest.min(axis=1))
    return np.round((rows * rows).sum(axis=1) + nearest, 9)
