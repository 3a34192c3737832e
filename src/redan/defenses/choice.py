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
from redan.core.stats import fewest_benign, threshold_at_fpr
from redan.defenses.attacker import margins, search
from redan.defenses.pools.cuts import recut
from redan.defenses.record import MethodTrial
from redan.defenses.task import Method, Task
from redan.models.forms import Link, Lowered, Step
from redan.training.splits import labels_of, split

VALIDATION_SHARE = 0.3
# The most malicious validation rows on which candidates are compared, and the effort of the search on them.
COMPARED_ROWS = 400
TRIAL_EFFORT = 0.1
# What a less preferred candidate must gain in detected plus proven share, beyond twice the standard error.
# A few benign rows place each trial's threshold, and luck there moves both shares.
MIN_GAIN = 0.02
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
    # 1 or 0 for each malicious validation row.
    detected: Floats
    proven: Floats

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
    parts = split(task.visible_table, VALIDATION_SHARE, task.seed)
    small = replace(task, table=task.table.take(parts.train), trial=True, jobs=1, progress=no_progress)
    X, y = task.table.X[parts.test], labels_of(task.table)[parts.test]
    malicious = X[np.random.default_rng(task.seed).permutation(np.flatnonzero(y))[:COMPARED_ROWS]]

    def validate(candidate: Candidate) -> ValidationResult | None:
        try:
            lowered = candidate.method.fit(small, **candidate.settings).lowered
        except InputError:
            if candidate is candidates[0]:
                raise
            return None
        cut = _clear_of_ties(threshold_at_fpr(margins(lowered, X[y == 0]), task.fpr))
        flagged, bounds = search(small, lowered, malicious, cut, effort=TRIAL_EFFORT)
        detected, proven = np.zeros((2, malicious.shape[0]))
        detected[flagged] = 1
        proven[flagged] = bounds.lower > task.budget
        return ValidationResult(candidate, detected, proven)

    results: list[ValidationResult] = []
    task.progress("Comparing methods", 0, len(candidates))
    with ThreadPoolExecutor(task.jobs) as threads:
        for done, result in enumerate(threads.map(validate, candidates), 1):
            if result is not None:
                results.append(result)
            task.progress("Comparing methods", done, len(candidates))
    best = results[0]
    for result in results[1:]:
        gain = result.detected + result.proven - best.detected - best.proven
        if gain.mean() > MIN_GAIN + 2 * gain.std() / math.sqrt(len(gain)):
            best = result
    return best.candidate, results


def build(task: Task, candidate: Candidate) -> Lowered:
    """The fitted model, with scores from 0 to 1 and its threshold at 0.5."""
    if candidate.method.cross_fits:
        fit = candidate.method.fit(task, **candidate.settings)
        unseen = np.asarray(fit.unseen)  # Out-of-fold margins.
    else:
        fitting, calibration = reserve(task)
        fit = candidate.method.fit(replace(task, table=task.table.take(fitting)), **candidate.settings)
        if candidate.method.pooled:
            return recut(fit.lowered, task.table.X[calibration], task.fpr)
        unseen = margins(fit.lowered, task.table.X[calibration])
    cut = threshold_for(task, unseen, partial(margins, fit.lowered))
    return replace(fit.lowered, link=Link((Step("sigmoid", scale=1.0, shift=-_clear_of_ties(cut)),)))


def threshold_for(task: Task, unseen: Floats, score: Callable[[Matrix], Floats]) -> float:
    """Keeps the FPR on new benign rows, and on `traffic`: known ones with their repeats."""
    cut = conformal_threshold(unseen, task.fpr)
    return cut if task.traffic is None else max(cut, threshold_at_fpr(score(task.traffic), task.fpr))


def reserve(task: Task) -> tuple[Ints, Ints]:
    """The rows to fit on, and benign calibration rows for the threshold: the latest, if rows have times."""
    y = labels_of(task.table)
    fewest = fewest_benign(task.fpr)
    # Enough for about five rows above the threshold, within a fifth to a half of the benign rows.
    share = float(np.clip(5 * fewest / (y == 0).sum(), 0.2, 0.5))
    held = split(task.visible_table, share, task.seed + 1).test
    calibration = held[y[held] == 0]
    if len(calibration) < fewest:
        calibration = np.sort(np.random.default_rng(task.seed).permutation(np.flatnonzero(y == 0))[:fewest])
    return np.setdiff1d(np.arange(len(y)), calibration), calibration


def conformal_threshold(unseen: Floats, fpr: float) -> float:
    """The split-conformal threshold: the lowest that a new benign row exceeds with a chance of at most `fpr`.

    `unseen` are the scores of n benign rows that the model was not fitted on. A new row from the same source
    is as likely to take any rank among them, so it beats the k-th highest with a chance of k / (n + 1).
    """
    rank = max(1, math.floor(fpr * (len(unseen) + 1) + _ROUNDING))
    return float(np.sort(np.nan_to_num(unseen, nan=-np.inf))[-min(rank, len(unseen))])


def _clear_of_ties(margin: float) -> float:
    """Just above `margin`, which many rows can share. No rounding in an export may tip them over."""
    return margin + 1e-4 * max(1.0, abs(margin))
