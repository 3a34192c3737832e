"""Model selection on validation rows, and the split-conformal threshold that keeps a false-positive rate."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix
from redan.core.errors import InputError
from redan.core.progress import no_progress
from redan.core.stats import threshold_at_fpr
from redan.data import TIME
from redan.defenses.attacker import margins, search
from redan.defenses.pools.cuts import recut
from redan.defenses.record import MethodTrial
from redan.defenses.task import HEAVY_PART, HEAVY_SHARE, RESERVED_SHARES, Fit, Method, Task
from redan.models.forms import Link, Lowered, Step
from redan.training.splits import labels_of, split
from redan.training.traffic import weighted_threshold

VALIDATION_SHARE = 0.3
# The most malicious validation rows on which candidates are compared, and the effort of the search on them.
COMPARED_ROWS = 400
TRIAL_EFFORT = 0.1
# What a less preferred candidate must gain in detected plus proven share, beyond twice the standard error.
MIN_GAIN = 0.02
# A few benign rows place each trial's threshold. Bootstrap samples of them measure the luck in that.
BOOTSTRAP_SAMPLES = 100
# Where benign rows are few, a quick method learns them all, and this many more fits set its threshold.
FOLDS = 4
# Keeps a product such as 0.01 * 300 from rounding to the wrong side of a whole number.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Candidate:
    """A method with one of its settings."""

    method: Method
    settings: Mapping[str, object]

    def __str__(self) -> str:
        return ", ".join([self.method.name, *(f"{name} {value}" for name, value in self.settings.items())])


@dataclass(frozen=True)
class ValidationResult:
    """How a small fit of a candidate did, at the wanted false-positive rate on the benign validation rows."""

    candidate: Candidate
    # For each malicious validation row: whether it is detected, and the share of budgets where it is proven.
    detected: Floats
    proven: Floats
    # The share detected with the threshold of each bootstrap sample, which is the same for all candidates.
    resampled: Floats
    # The fit itself.
    lowered: Lowered

    def beats(self, other: "ValidationResult", weights: Floats) -> bool:
        """Whether it detects and proves more than chance would explain."""
        gain = (self.detected + self.proven - other.detected - other.proven) * weights / weights.mean()
        # A threshold moves both shares. Within one method a wrong choice costs little, so that is ignored.
        is_other_method = self.candidate.method is not other.candidate.method
        by_threshold = 2 * (self.resampled - other.resampled).std() * is_other_method
        error = math.hypot(gain.std() / math.sqrt(len(gain)), by_threshold)
        return bool(gain.mean() > MIN_GAIN + 2 * error)

    def record(self) -> MethodTrial:
        """As a hardening report holds it."""
        return {
            "method": self.candidate.method.name,
            "settings": dict(self.candidate.settings),
            "detected": float(self.detected.mean()),
            "proven": float(self.proven.mean()),
        }


def choose(task: Task, candidates: list[Candidate]) -> tuple[Candidate, list[ValidationResult]]:
    """The candidate that detects and proves most in a small fit, and how each one did.

    The candidates come most preferred first. A later one that cannot be fitted on this task is passed over.
    """
    if len(candidates) == 1:
        return candidates[0], []
    small, validation = trial_of(task)
    X, y = task.table.X[validation], labels_of(task.table)[validation]
    compared = np.random.default_rng(task.seed).permutation(np.flatnonzero(y))[:COMPARED_ROWS]
    malicious, weights = X[compared], task.weights[validation][compared]

    def validate(candidate: Candidate) -> ValidationResult | None:
        try:
            lowered = candidate.method.fit(small, **candidate.settings).lowered
        except InputError:
            if candidate is candidates[0]:
                raise
            return None
        benign, scores = margins(lowered, X[y == 0]), margins(lowered, malicious)
        cut = _clear_of_ties(threshold_at_fpr(benign, task.fpr))
        rng = np.random.default_rng(task.seed)
        cuts = [threshold_at_fpr(rng.choice(benign, len(benign)), task.fpr) for _ in range(BOOTSTRAP_SAMPLES)]
        resampled = np.average(scores > np.array(cuts)[:, None], axis=1, weights=weights)
        detected, proven = np.zeros((2, len(compared)))
        standing = np.flatnonzero(scores > cut)
        detected[standing] = 1
        for budget in task.budgets:
            attacker = replace(small, budget=budget)
            flagged, bounds = search(attacker, lowered, malicious[standing], cut, effort=TRIAL_EFFORT)
            standing = standing[flagged[bounds.lower > budget]]
            proven[standing] += 1 / len(task.budgets)
        return ValidationResult(candidate, detected, proven, resampled, lowered)

    results: list[ValidationResult] = []
    task.progress("Comparing methods", 0, len(candidates))
    with ThreadPoolExecutor(task.jobs) as threads:
        for done, result in enumerate(threads.map(validate, candidates), 1):
            if result is not None:
                results.append(result)
            task.progress("Comparing methods", done, len(candidates))
    best = results[0]
    for result in results[1:]:
        if result.beats(best, weights):
            best = result
    return best.candidate, results


def trial_of(task: Task) -> tuple[Task, Ints]:
    """The task for a small fit, and the validation rows that it leaves out."""
    parts = split(task.visible_table, VALIDATION_SHARE, task.seed)
    validation = parts.test[~task.is_heavy(HEAVY_SHARE)[parts.test]]
    if len(np.unique(labels_of(task.table)[validation])) < 2:
        validation = parts.test
    small = task.take(np.setdiff1d(np.arange(len(task.table)), validation))
    return replace(small, trial=True, jobs=1, progress=no_progress), validation


def build(task: Task, candidate: Candidate) -> Lowered:
    """The fitted model, with scores from 0 to 1 and its threshold at 0.5."""
    method, calibration = candidate.method, calibration_rows(task, candidate.method)

    def fit_without(rows: Ints) -> Fit:
        return method.fit(task.take(np.setdiff1d(np.arange(len(task.table)), rows)), **candidate.settings)

    if method.cross_fits:
        fit = method.fit(task, **candidate.settings)
        unseen = np.asarray(fit.unseen)  # Out-of-fold margins.
    elif _uses_folds(task, method):
        fit, unseen = method.fit(task, **candidate.settings), np.empty(len(calibration))
        for fold in range(FOLDS):
            rows = calibration[fold::FOLDS]
            unseen[fold::FOLDS] = margins(fit_without(rows).lowered, task.table.X[rows])
    else:
        fit = fit_without(calibration)
        if method.pooled:
            return recut(fit.lowered, task.table.X[calibration], task.fpr)
        unseen = margins(fit.lowered, task.table.X[calibration])
    cut = threshold_for(task, calibration, unseen, partial(margins, fit.lowered))
    return replace(fit.lowered, link=Link((Step("sigmoid", scale=1.0, shift=-_clear_of_ties(cut)),)))


def calibration_rows(task: Task, method: Method) -> Ints:
    """The benign rows that set the threshold of a method's model."""
    benign = labels_of(task.table) == 0
    if method.cross_fits:
        return np.flatnonzero(benign)
    if _uses_folds(task, method):
        return np.flatnonzero(benign & ~task.is_heavy(HEAVY_PART * task.fpr))
    return task.reserved[1]


def _uses_folds(task: Task, method: Method) -> bool:
    """Whether benign rows are too few to spare. Where they have times, only the latest show drift."""
    has_times = task.table.side is not None and TIME in task.table.side.columns
    return method.is_quick and task.reserved_share > RESERVED_SHARES[0] and not has_times


def threshold_for(task: Task, calibration: Ints, unseen: Floats, score: Callable[[Matrix], Floats]) -> float:
    """Keeps the FPR on new benign rows, distinct and as they occur, and on the known ones as they occur.

    `unseen` are the scores of the benign rows `calibration`, from a model that was not fitted on them.
    """
    cuts = [conformal_threshold(unseen, task.fpr)]
    if task.traffic is not None:
        benign, weights = np.flatnonzero(labels_of(task.table) == 0), task.traffic.weights
        cuts.append(weighted_threshold(score(task.table.X[benign]), weights[benign], task.fpr))
        if (light := ~task.is_heavy(HEAVY_PART * task.fpr)[calibration]).any():
            cuts.append(weighted_threshold(unseen[light], weights[calibration[light]], task.fpr))
    return max(cuts)


def conformal_threshold(unseen: Floats, fpr: float) -> float:
    """The split-conformal threshold: the lowest that a new benign row exceeds with a chance of at most `fpr`.

    `unseen` are the scores of n benign rows that the model was not fitted on. A new row from the same source
    is as likely to take any rank among them, so it beats the k-th highest with a chance of k / (n + 1).
    """
    return float(np.sort(np.nan_to_num(unseen, nan=-np.inf))[-_conformal_rank(len(unseen), fpr)])


def fpr_interval(count: int, fpr: float) -> list[float]:
    """The 95% interval of the true rate under that threshold, which is Beta(k, n + 1 - k) for `count` = n."""
    from scipy.special import betaincinv

    rank = _conformal_rank(count, fpr)
    return betaincinv(rank, count + 1 - rank, [0.025, 0.975]).tolist()


def _conformal_rank(count: int, fpr: float) -> int:
    return min(max(1, math.floor(fpr * (count + 1) + _ROUNDING)), count)


def _clear_of_ties(margin: float) -> float:
    """Just above `margin`, which many rows can share. No rounding in an export may tip them over."""
    return margin + 1e-4 * max(1.0, abs(margin))
