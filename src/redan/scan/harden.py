"""`redan scan harden`: retraining against scanners, long memory on top, and what each part buys."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from redan.core.progress import Progress, silent
from redan.scan import attackers
from redan.scan.audit import DAYS, Trial, unbounded
from redan.scan.detector import ScanDetector
from redan.scan.harden_view import AFTER, BEFORE
from redan.scan.memory import Limits
from redan.scan.moves import KNOWING
from redan.scan.records import Records, joined
from redan.scan.scans import Job, run, steady
from redan.scan.training import Corpus, false_alerts, fit

# Each part of the memory, and the limits that switch it off.
PARTS: dict[str, dict[str, float]] = {
    "memory per source and host": {"ports": 0},
    "memory per source and subnet": {"subnet": 0},
    "memory per target": {"target": 0},
    "Threshold Random Walk": {"walk": 0, "sweep": 0},
    "the randomised threshold": {"jitter": 0},
    "the classifier": {"boost": 0},
}
# The ports of a scan that is learnt from, and the scans of each trained attacker.
_LESSON, _REPEATS = 32, 8


def harden(
    corpus: Corpus, kind: str, trial: Trial, rounds: int = 3, jobs: int = 1, progress: Progress = silent
) -> tuple[ScanDetector, dict[str, Any]]:
    """The hardened detector, and the result as JSON. No attacker that it learnt from judges it."""
    models = retrain(corpus, kind, trial, rounds, jobs, progress)
    with threadpool_limits(1):
        hardened = [replace(model, limits=Limits()) for model in models]
        # Scans that slow down look like any failed connection, so retraining can raise false alarms.
        known = np.concatenate(corpus.parts[:2])
        alerts = [_alerts(model, corpus, known) for model in hardened]
        kept = max(at for at, count in enumerate(alerts) if count <= alerts[0])
        best = replace(hardened[kept], recipe=hardened[kept].recipe | {"rounds": kept})
        variants = {BEFORE: models[0]}
        variants |= {f"Retraining alone, round {at}": models[at] for at in range(1, rounds + 1)}
        variants |= {AFTER: best}
        variants |= {"Hardened without retraining": hardened[0]} if kept else {}
        variants |= {f"Hardened with round {rounds}": hardened[-1]} if kept < rounds else {}
        for part, off in PARTS.items():
            variants[f"Hardened without {part}"] = replace(best, limits=Limits(**off))
        rows = []
        for done, (name, model) in enumerate(variants.items()):
            progress("Judging with fresh attackers", done, len(variants))
            episodes = trial.training * (name in (BEFORE, AFTER))
            rows.append(
                {
                    "name": name,
                    "attacks": list(_judged(model, trial, episodes)),
                    "false_alarms": false_alerts(model, DAYS),
                    "held_out_alerts": _alerts(model, corpus, corpus.parts[2]),
                }
            )
        record = trial.record("scan-hardening", best)
        record["notes"] += corpus.notes
        about = {"data": corpus.origin, "rounds": rounds, "kept": kept}
        return best, record | about | {"variants": rows, "unbounded": unbounded(best, trial)}


def retrain(
    corpus: Corpus, kind: str, trial: Trial, rounds: int, jobs: int = 1, progress: Progress = silent
) -> list[ScanDetector]:
    """The paper's detector, and after it one for each round, fitted to all that got past those before."""
    progress("Training", 0, rounds + 1)
    models = [fit(corpus, kind, hardened=False, seed=trial.seed, jobs=jobs)]
    lessons: list[Records] = []
    for done in range(1, rounds + 1):
        progress("Training", done, rounds + 1)
        with threadpool_limits(1):
            for records in _evasions(models[-1], trial, (trial.seed + done) % 2**32):
                # Sources of its own give each scan its own windows. Its whole connections teach nothing.
                records["source"] += len(lessons) * max(trial.sources)
                records["label"][records["label"] == 0] = -1
                lessons.append(records)
        models.append(fit(corpus, kind, hardened=False, extra=joined(lessons), seed=trial.seed, jobs=jobs))
    return models


def _evasions(detector: ScanDetector, trial: Trial, seed: int) -> Iterator[Records]:
    """The scans of trained attackers, and of every move that resolves half of a short scan's ports."""
    for job in trial.jobs:
        found = [attackers.planner(detector, job, seed), attackers.paper_planner(detector, job, seed)]
        if episodes := trial.training // 4:
            found.append(attackers.paper_agent(detector, job, seed, episodes))
        short = replace(job, ports=_LESSON * min(job.sources, 8))
        for number, one in enumerate(found * _REPEATS):
            yield joined(run(detector, one.scanner, short, [seed, 3, number], whole=True).records)
    for number, move in enumerate(KNOWING):
        scan = run(detector, steady(move), Job(_LESSON), [seed, 4, number])
        if 2 * scan.resolved >= _LESSON:
            yield joined(scan.records)


def _judged(detector: ScanDetector, trial: Trial, episodes: int) -> Iterator[dict[str, Any]]:
    for job in trial.jobs:
        yield attackers.planner(detector, job, trial.seed).against(detector, trial.seed)
        if not detector.limits:
            yield attackers.paper_planner(detector, job, trial.seed).against(detector, trial.seed)
        if episodes:
            yield attackers.knowing_agent(detector, job, trial.seed, episodes).against(detector, trial.seed)


def _alerts(detector: ScanDetector, corpus: Corpus, among: np.ndarray) -> int:
    """The alerts that some of the corpus's benign records open."""
    first = detector.monitor().observe(corpus.records)["first"]
    return int((first & (corpus.records["label"] == 0))[among].sum())
