"""Choosing a method on validation rows, and fitting it with a threshold that holds on new rows."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix
from redan.core.errors import InputError
from redan.core.progress import silent
from redan.core.stats import threshold_at_fpr
from redan.defenses.attacker import margins, search
from redan.defenses.pools.cuts import recut
from redan.defenses.task import Method, Task
from redan.models.forms import Link, Lowered, Step
from redan.training.splits import split

# Malicious validation rows on which candidates are compared.
COMPARED = 400
# What a less trusted candidate must gain in detected plus proven share, beyond twice the standard error.
# A few benign rows place each trial's threshold, and luck there moves both shares.
LEAD = 0.02


@dataclass(frozen=True)
class Candidate:
    method: Method
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    # For each malicious validation row, at the wanted false-positive rate on the benign ones.
    detected: Floats
    proven: Floats


def choose(task: Task, candidates: list[Candidate]) -> tuple[Candidate, list[Trial]]:
    """The candidate that detects and proves most in a small fit, and how each one did."""
    if len(candidates) == 1:
        return candidates[0], []
    parts = split(task.table, 0.3, task.seed)
    small = replace(task, table=task.table.take(parts.train), trial=True, jobs=1, progress=silent)
    X, y = task.table.X[parts.test], np.asarray(task.table.y)[parts.test]
    malicious = X[np.random.default_rng(task.seed).permutation(np.flatnonzero(y))[:COMPARED]]

    def tried(candidate: Candidate) -> Trial | None:
        try:
            lowered = candidate.method.fit(small, **candidate.settings).lowered
        except InputError:
            if candidate is candidates[0]:
                raise
            return None
        cut = _clear_of(threshold_at_fpr(margins(lowered, X[y == 0]), task.fpr))
        flagged, verdicts = search(small, lowered, malicious, cut, effort=0.1)
        detected, proven = np.zeros((2, malicious.shape[0]))
        detected[flagged], proven[flagged] = 1, verdicts.lower > task.budget
        return Trial(candidate, detected, proven)

    trials: list[Trial] = []
    task.progress("Comparing methods", 0, len(candidates))
    with ThreadPoolExecutor(task.jobs) as pool:
        for done, trial in enumerate(pool.map(tried, candidates), 1):
            trials += [trial] if trial else []
            task.progress("Comparing methods", done, len(candidates))
    best = trials[0]
    for trial in trials[1:]:
        gain = trial.detected + trial.proven - best.detected - best.proven
        if gain.mean() > LEAD + 2 * gain.std() / math.sqrt(len(gain)):
            best = trial
    return best.candidate, trials


def build(task: Task, candidate: Candidate) -> Lowered:
    """The fitted model, with scores from 0 to 1 and its threshold at 0.5."""
    if candidate.method.cross_fits:
        fit = candidate.method.fit(task, **candidate.settings)
        unseen = np.asarray(fit.unseen)
    else:
        rest, reserved = reserve(task)
        fit = candidate.method.fit(replace(task, table=task.table.take(rest)), **candidate.settings)
        if candidate.method.pooled:
            return recut(fit.lowered, task.table.X[reserved], task.fpr)
        unseen = margins(fit.lowered, task.table.X[reserved])
    cut = threshold_for(task, unseen, partial(margins, fit.lowered))
    return replace(fit.lowered, link=Link((Step("sigmoid", 1.0, -_clear_of(cut)),)))


def threshold_for(task: Task, unseen: Floats, score: Callable[[Matrix], Floats]) -> float:
    """A threshold for new benign rows and for repeats of known ones, one of which can be half the traffic."""
    cut = lasting_threshold(unseen, task.fpr)
    return cut if task.traffic is None else max(cut, threshold_at_fpr(score(task.traffic), task.fpr))


def reserve(task: Task) -> tuple[Ints, Ints]:
    """The rows to fit on, and the benign rows kept back for the threshold: the latest, if rows have times."""
    y, fewest = np.asarray(task.table.y), fewest_benign(task.fpr)
    benign = int((y == 0).sum())
    share = float(np.clip(5 * fewest / benign, 0.2, 0.5))
    reserved = split(task.table, share, task.seed + 1).test
    reserved = reserved[y[reserved] == 0]
    if len(reserved) < fewest:
        reserved = np.sort(np.random.default_rng(task.seed).permutation(np.flatnonzero(y == 0))[:fewest])
    return np.setdiff1d(np.arange(len(y)), reserved), reserved


def fewest_benign(fpr: float) -> int:
    """The fewest unseen benign rows whose highest score a new one passes with a chance of at most `fpr`."""
    return max(1, math.ceil(1 / fpr - 1 - 1e-9))


def lasting_threshold(unseen: Floats, fpr: float) -> float:
    """The lowest threshold that a new benign row passes with a chance of at most `fpr`.

    A new row is as likely to take any rank among n others, so it beats the k-th highest k times in n + 1.
    """
    rank = max(1, math.floor(fpr * (len(unseen) + 1) + 1e-9))
    return float(np.sort(np.nan_to_num(unseen, nan=-np.inf))[-min(rank, len(unseen))])


def _clear_of(margin: float) -> float:
    # Many rows can share the margin at the threshold, and no rounding in an export may tip them over.
    return margin + 1e-4 * max(1.0, abs(margin))
