"""A detector's figures on held-out rows, by the same audit that `redan audit` runs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from redan.auditor.audit import audit_table
from redan.auditor.settings import AuditSettings
from redan.core.arrays import Bools, Floats, Ints, Matrix, blocks, to_csr
from redan.core.progress import silent
from redan.core.stats import wilson
from redan.core.text import percent
from redan.data.table import Table
from redan.defenses.learners import logarithms
from redan.defenses.pools.cuts import at_fpr, flag_chance
from redan.defenses.task import Task
from redan.models.detector import Detector, Options
from redan.rules.schema import Rules
from redan.rules.threat import settle

# The most malicious rows that are audited, and the most training rows that they are compared with.
AUDITED, NEIGHBOURS = 2_000, 200_000


@dataclass(frozen=True)
class HeldOutEvaluation:
    task: Task
    rules: Rules
    # The held-out rows, and of the malicious ones those to audit and which of these are far from training.
    test: Table
    audited: Ints
    far: Bools
    # The fewest 0/1 features in which a far row differs from a training row; None on numeric rows.
    distance: int | None

    @classmethod
    def of(cls, task: Task, rules: Rules, test: Table) -> "HeldOutEvaluation":
        rng = np.random.default_rng(task.seed)
        audited = np.sort(rng.permutation(np.flatnonzero(np.asarray(test.y)))[:AUDITED])
        known = task.table.X[np.sort(rng.permutation(len(task.table))[:NEIGHBOURS])]
        distances = _nearest(task.visible(test.X[audited]), task.visible(known), task.table.zero_one)
        least = np.quantile(distances, 0.75, method="higher")
        if task.binary:
            return cls(task, rules, test, audited, distances >= least, round(least))
        far = np.argsort(np.argsort(distances, kind="stable")) >= 3 * len(distances) // 4
        return cls(task, rules, test, audited, far, None)

    @property
    def budgets(self) -> list[float]:
        budget, prices = self.task.budget, np.unique(self.task.threat.price[self.task.threat.free])
        steps = np.array([0.2, 0.4, 1, 2]) * budget
        if self.task.binary and len(prices) == 1 and prices[0] > 0:
            steps[:2] = np.floor(steps[:2] / prices[0] + 1e-9) * prices[0]
        return [float(step) for step in np.unique(settle(steps)) if step > 0 or step == budget]

    def figures(self, detector: Detector, threshold: float, stage: str) -> dict[str, Any]:
        """Counts as [hits, rows]. `at_fpr` has the threshold that `redan audit --fpr` would take here."""
        task, budget = self.task, self.task.budget
        benign = self.test.X[np.flatnonzero(np.asarray(self.test.y) == 0)]
        task.progress(stage, 0, 3)
        lower, status = self._audit(detector, self.audited, threshold, budget)
        task.progress(stage, 1, 3)
        held = np.flatnonzero(status == "proven")
        if len(held) and budget > 0:
            further = self._audit(detector, self.audited[held], threshold, 2 * budget)[0]
            lower[held] = np.maximum(lower[held], further)
        task.progress(stage, 2, 3)
        moved, level = at_fpr(detector, benign, task.fpr)
        matched = self._audit(moved, self.audited, level, budget)[1]
        task.progress(stage, 3, 3)
        caught = detector.score(self.test.X[self.audited]) > threshold
        return {
            "description": detector.description,
            "false_positives": _count(flag_chance(detector, benign, threshold)),
            "detected": _count(caught),
            "proven": [_count(lower > step) for step in self.budgets],
            "open": _count(status == "open"),
            "far": {"detected": _count(caught[self.far]), "proven": _count(status[self.far] == "proven")},
            "at_fpr": {"detected": _count(matched != "missed"), "proven": _count(matched == "proven")},
        }

    def shortfall(self, detector: Detector, figures: dict[str, Any]) -> str | None:
        """How a detector with the threshold 0.5 falls below the intervals of these figures, if it does."""
        status = self._audit(detector, self.audited, 0.5, self.task.budget)[1]
        proven = figures["proven"][self.budgets.index(self.task.budget)]
        for verb, marks, shown in (
            ("detected", status != "missed", figures["detected"]),
            ("proved", status == "proven", proven),
        ):
            if marks.mean() < wilson(*shown)[0]:
                return f"{verb} only {percent(*_count(marks))}"
        return None

    def _audit(self, detector: Detector, rows: Ints, threshold: float, budget: float) -> tuple[Any, Any]:
        settings, options = (
            AuditSettings(budget, threshold, seed=self.task.seed),
            Options(jobs=self.task.jobs),
        )
        rows = np.union1d(rows, np.flatnonzero(np.asarray(self.test.y) == 0))
        found = audit_table(detector, self.test.take(rows), self.rules, settings, options, silent).rows
        return found["lower"].to_numpy().copy(), found["status"].to_numpy()


def _count(marks: Bools | Floats) -> list[int]:
    return [round(float(marks.sum())), len(marks)]


def _nearest(rows: Matrix, known: Matrix, zero_one: Bools) -> Any:
    """Each row's squared distance to the nearest known one. Numeric columns count by their logarithm."""
    thin = sparse.issparse(rows) or (zero_one.all() and len(zero_one) > 1_000)
    rows, known = (logarithms(to_csr(X) if thin else X) for X in (rows, known))
    own, nearest = (rows * rows).sum(axis=1), np.full(rows.shape[0], np.inf)
    for block in blocks(known.shape[0], rows.shape[0]):
        shared = rows @ known[block].T
        apart = (known[block] * known[block]).sum(axis=1) - 2 * (shared.toarray() if thin else shared)
        nearest = np.minimum(nearest, apart.min(axis=1))
    return np.round(own + nearest, 9)
