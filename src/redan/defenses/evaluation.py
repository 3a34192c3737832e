"""A detector's figures on held-out rows, by the same audit that `redan audit` runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from redan.auditor.audit import audit_table
from redan.auditor.settings import AuditSettings
from redan.core.arrays import Bools, Floats, Ints, Matrix, blocks, to_csr
from redan.core.limits import UNLIMITED
from redan.core.progress import no_progress
from redan.core.stats import threshold_at_fpr, wilson
from redan.core.text import percent
from redan.data.table import Table
from redan.defenses.learners import signed_log
from redan.defenses.pools.cuts import at_fpr, flag_chance
from redan.defenses.record import PROTECTED_ROWS, Count, FamilyShares, HeldOutFigures
from redan.defenses.task import Task
from redan.models.detector import Detector, Options
from redan.rules.schema import Rules
from redan.rules.threat import settle
from redan.training.kinds import WIDE_COLUMNS
from redan.training.traffic import Traffic

# The most malicious rows that are audited, and the most training rows that they are compared with.
AUDITED_ROWS = 2_000
NEIGHBOUR_ROWS = 200_000
# The costs at which proofs are counted, as multiples of the lowest budget, beside those asked and no limit.
BUDGET_MULTIPLES = (0.2, 0.4, 1, 2, 5, 10)
# The search's effort at costs that the detector was not trained for, and which only show the curve's shape.
CURVE_EFFORT = 0.25
# Each cost first gets this share of its effort. Most of the rest would go on pricing rows already evaded.
FIRST_EFFORT = 0.01
# Other costs than those asked get, beyond twice the lowest, at most this many rows of the sample.
CURVE_ROWS = 400
# A row with more than this share of the malicious traffic is always audited.
ALWAYS_AUDITED = 0.002


class Assessment(NamedTuple):
    """A detector's figures, and by family its detected and proven shares at equal false positives."""

    figures: HeldOutFigures
    detected: Floats
    proven: Floats
    # By the training rows' families: the detected share of their repeats.
    repeats_detected: Floats


@dataclass(frozen=True)
class HeldOutEvaluation:
    """The held-out rows on which the models before and after hardening are compared."""

    task: Task
    rules: Rules
    test: Table
    traffic: Traffic
    # The positions in `test` of the malicious rows to audit: a random sample, and the heaviest rows.
    audited: Ints
    # Which of those are the heaviest; the sample, which stands for the distinct rows; and its CURVE_ROWS.
    heavy: Bools
    sampled: Bools
    on_curve: Bools
    # Which of the sample are the quarter that lie farthest from every training row, as a new family would.
    far: Bools
    # The fewest 0/1 features in which a far row differs from a training row; None on numeric rows.
    distance: int | None

    @classmethod
    def of(cls, task: Task, rules: Rules, test: Table, traffic: Traffic) -> Self:
        """The evaluation on `test` of models that were fitted on the task's rows."""
        rng = np.random.default_rng(task.seed)
        malicious = np.flatnonzero(test.y == 1)
        shuffled = rng.permutation(malicious)
        sample = np.sort(shuffled[:AUDITED_ROWS])
        weights = traffic.weights[malicious]
        is_heavy = weights > max(ALWAYS_AUDITED * weights.sum(), weights.min())
        audited = np.union1d(sample, malicious[is_heavy])
        known = task.table.X[np.sort(rng.permutation(len(task.table))[:NEIGHBOUR_ROWS])]
        distances = _nearest_distances(task.visible(test.X[sample]), task.visible(known), task.table.zero_one)
        least = np.quantile(distances, 0.75, method="higher")
        ranks = np.argsort(np.argsort(distances, kind="stable"))
        return cls(
            task,
            rules,
            # Both detectors are open already, so no audit needs to read the file again.
            replace(test, reread=None),
            traffic,
            audited,
            heavy=np.isin(audited, malicious[is_heavy]),
            sampled=np.isin(audited, sample),
            on_curve=np.isin(audited, shuffled[:CURVE_ROWS]),
            far=distances >= least if task.binary else ranks >= 3 * len(distances) // 4,
            distance=round(least) if task.binary else None,
        )

    @property
    def budgets(self) -> list[float]:
        """The costs at which proofs are counted. Where edits have one price, they buy whole edits."""
        task, threat = self.task, self.task.threat
        prices = np.unique(threat.price[threat.free])
        # With no limit alone, the curve starts at ten of the dearest edits.
        base = (
            task.budget
            if task.budget < UNLIMITED
            else threat.budget or 10 * max(prices[prices > 0], default=1)
        )
        costs = np.array(BUDGET_MULTIPLES) * base
        if task.binary and len(prices) == 1 and prices[0] > 0 and threat.combine == "sum":
            costs[:2] = np.floor(costs[:2] / prices[0] + 1e-9) * prices[0]
        costs = settle(costs[(costs > 0) & (costs < UNLIMITED)])
        return sorted({*costs.tolist(), *task.budgets, UNLIMITED})

    def judge(self, detector: Detector, threshold: float, stage: str) -> Assessment:
        """Audit the detector at its threshold, and at the one that the held-out benign rows would set."""
        task, test, sampled = self.task, self.test, self.sampled
        benign = np.flatnonzero(test.y == 0)
        task.progress(stage, 0, 2)
        lower, upper = self._bounds(detector, threshold, self.budgets)
        task.progress(stage, 1, 2)
        moved, moved_threshold = at_fpr(detector, test.X[benign], task.fpr)
        # A proof still holds at a lower threshold, and an evasion at a higher one.
        settled = {"lower": lower} if moved_threshold <= threshold else {"upper": upper}
        lower_at_fpr = self._bounds(
            moved, moved_threshold, task.budgets, **settled if moved is detector else {}
        )[0]
        task.progress(stage, 2, 2)

        scores, sample = detector.score(test.X), self.audited[sampled]
        detected, detected_at_fpr = scores > threshold, moved.score(test.X) > moved_threshold
        alarms = flag_chance(detector, test.X[benign], threshold)
        samples = [(cost, self._sample_at(cost)) for cost in self.budgets]
        undecided = [_count(((lower <= cost) & (upper > cost))[rows]) for cost, rows in samples]
        proven_at_fpr = [_count(lower_at_fpr[sampled] > cost) for cost in task.budgets]
        figures: HeldOutFigures = {
            "description": detector.description,
            "false_positives": _count(alarms),
            "detected": _count(detected[sample]),
            "proven": [_count(lower[rows] > cost) for cost, rows in samples],
            "open": undecided[self.budgets.index(task.budget)],
            "undecided": undecided,
            "far": {
                "detected": _count(detected[sample][self.far]),
                "proven": _count(lower[sampled][self.far] > task.budget),
            },
            "at_fpr": {
                "detected": _count(detected_at_fpr[sample]),
                "proven": proven_at_fpr[0],
                "proven_at": proven_at_fpr,
            },
        }
        if moved is detector:
            rates = wilson(round(task.fpr * len(benign)), len(benign))
            cuts = (threshold_at_fpr(scores[benign], min(rate, 1 - 1e-9)) for rate in rates)
            figures["at_fpr"]["detected_range"] = [float((scores[sample] > cut).mean()) for cut in cuts]
        weights, audited = self.traffic.weights, self.traffic.take(self.audited)
        assert task.traffic is not None
        # The scores of the malicious training rows, if any row repeats.
        known = np.zeros(len(task.table))
        if not (self.traffic.is_even and task.traffic.is_even):
            fitted = np.flatnonzero(task.table.y == 1)
            known[fitted] = detector.score(task.table.X[fitted])
            figures["as_they_occur"] = {
                "false_positives": _share(alarms, weights[benign]),
                "detected": _share(detected, weights * (test.y == 1)),
                "proven": [
                    _share(lower > c, audited.weights * self._stands_for(rows)) for c, rows in samples
                ],
                "detected_in_training": _share(known > threshold, task.occurrences * (task.table.y == 1)),
            }
        return Assessment(
            figures,
            detected=self.traffic.family_shares(detected_at_fpr),
            proven=audited.family_shares(lower_at_fpr > task.budget, self._stands_for(sampled)),
            repeats_detected=task.traffic.family_shares(known > threshold, task.traffic.repeated),
        )

    def families(self, before: Assessment, after: Assessment, sizes: Mapping[str, int]) -> list[FamilyShares]:
        """Each family's figures, the largest first. `sizes` are their rows in all the data."""
        known = self.task.traffic
        assert known is not None
        families = {name: FamilyShares(name=name, rows=rows, held_out=0) for name, rows in sizes.items()}
        held_out = (self.traffic.by_family > 0).sum(axis=1)
        for at in np.flatnonzero(held_out):
            family = families[self.traffic.families[at]]
            family["held_out"] = int(held_out[at])
            family["detected"] = [float(side.detected[at]) for side in (before, after)]
            if not np.isnan(after.proven[at]):
                family["proven"] = [float(side.proven[at]) for side in (before, after)]
        for at in np.flatnonzero(known.by_family @ known.repeated >= PROTECTED_ROWS * known.weights.min()):
            shares = [float(side.repeats_detected[at]) for side in (before, after)]
            families[known.families[at]]["repeats_detected"] = shares
        return sorted(families.values(), key=lambda family: -family["rows"])

    def shortfall(self, detector: Detector, threshold: float, figures: HeldOutFigures) -> str | None:
        """A phrase for how a detector falls below the 95% intervals of another's `figures`, if it does."""
        detected = detector.score(self.test.X[self.audited]) > threshold
        lower = self._bounds(detector, threshold, self.task.budgets)[0]
        checks = [("detected", detected, figures["detected"])]
        for cost in self.task.budgets:
            checks.append(("proved", lower > cost, figures["proven"][self.budgets.index(cost)]))
        for verb, marks, expected in checks:
            if marks[self.sampled].mean() < wilson(*expected)[0]:
                return f"{verb} only {percent(*_count(marks[self.sampled]))}"
        return None

    def _sample_at(self, cost: float) -> Bools:
        """The audited rows that stand for the distinct ones at this cost."""
        return self.sampled if cost in self.task.budgets or cost <= 2 * self.task.budget else self.on_curve

    def _stands_for(self, sample: Bools) -> Floats:
        """The factor on each audited row's weight by which a sample and the heavy rows stand for all."""
        weights, light = self.traffic.weights[self.audited], sample & ~self.heavy
        rest = self.traffic.weights[self.test.y == 1].sum() - weights[self.heavy].sum()
        return self.heavy + light * rest / (weights[light].sum() or 1)

    def _bounds(
        self,
        detector: Detector,
        threshold: float,
        budgets: Sequence[float],
        lower: Floats | float = 0.0,
        upper: Floats | float = np.inf,
    ) -> tuple[Floats, Floats]:
        """Bounds on each audited row's cost. Each budget in turn gets the rows still open."""
        # The detector has been opened over the table's columns, which its own interface does not take.
        detector = replace(detector, ambiguities=(), public=None, training_rows=None)
        benign = np.flatnonzero(self.test.y == 0)
        lower, upper = np.full(len(self.audited), lower), np.full(len(self.audited), upper)
        # No limit comes first, then the budgets asked. A search prices the rows that it evades, which settles
        # most of them at lower costs.
        order = sorted(budgets, key=lambda cost: (cost < UNLIMITED, cost not in self.task.budgets, -cost))
        for budget, share in product(order, (FIRST_EFFORT, 1)):
            wanted = self._sample_at(budget) | self.heavy
            if not len(rows := np.flatnonzero(wanted & (lower <= budget) & (upper > budget))):
                continue
            effort = share * (1.0 if budget in self.task.budgets else CURVE_EFFORT)
            settings = AuditSettings(budget=budget, threshold=threshold, effort=effort, seed=self.task.seed)
            table = self.test.take(np.union1d(self.audited[rows], benign))
            # No limit allows the same edits however costs combine, and `max` is the quickest to search.
            rules = self.rules.model_copy(update={"combine": "max"}) if budget >= UNLIMITED else self.rules
            found = audit_table(detector, table, rules, settings, Options(jobs=self.task.jobs), no_progress)
            least, most = (found.rows[end].to_numpy() for end in ("lower", "upper"))
            if rules.combine != self.rules.combine:
                # Its verdicts hold under the true rules, but not its prices.
                least, most = np.where(least > budget, least, 0), np.where(most <= budget, budget, np.inf)
            lower[rows], upper[rows] = np.fmax(lower[rows], least), np.fmin(upper[rows], most)
        return lower, upper


def _share(marks: Bools | Floats, weights: Floats) -> float:
    return float(np.average(marks, weights=weights))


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
