"""Hardening a scan detector: adversarial retraining, the memory of failed contacts, and an ablation study."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from redan.core.arrays import Ints
from redan.core.progress import Progress, no_progress
from redan.report.folder import FORMAT
from redan.scan.detection.verdicts import AlarmLimits
from redan.scan.detector import ScanDetector
from redan.scan.evaluation.audit import BENIGN_DAYS, ScanSettings, unbounded_attacks
from redan.scan.evaluation.harden_view import AFTER, BEFORE
from redan.scan.evaluation.record import DetectorVariant, ScanHardeningRecord
from redan.scan.moves import KNOWING_MOVES
from redan.scan.records import BENIGN, UNLABELLED, Records, join_records
from redan.scan.scanners import attackers
from redan.scan.scans import MOVE_LESSON_SEEDS, SCANNER_LESSON_SEEDS, Job, run, steady_scanner
from redan.scan.training import ScanCorpus, false_alerts, fit

# Each part of the memory, and the limits that switch it off.
_ABLATIONS = {
    "memory per source and host": AlarmLimits(ports=0, daily=0),
    "memory per source and subnet": AlarmLimits(subnet=0),
    "memory per target": AlarmLimits(target=0),
    "Threshold Random Walk": AlarmLimits(walk=0, sweep=0),
    "the randomised threshold": AlarmLimits(jitter=0),
    "the classifier": AlarmLimits(boost=0),
}
# A lesson is a short scan that the classifier is retrained on. It has so many ports for each source, up to
# so many sources, and each trained scanner gives so many lessons a round.
_LESSON_PORTS = 32
_LESSON_SOURCES = 8
_LESSONS_PER_SCANNER = 8


def harden(
    corpus: ScanCorpus,
    kind: str,
    settings: ScanSettings,
    rounds: int = 3,
    jobs: int = 1,
    progress: Progress = no_progress,
) -> tuple[ScanDetector, ScanHardeningRecord]:
    """The hardened detector, and the result as JSON. No scanner that it learnt from judges it.

    Of the `rounds` of retraining, the last that adds no false alert on the training traffic is kept.
    `redan.scan_harden` fills in "out" and "command".
    """
    by_round = retrain(corpus, kind, settings, rounds, jobs, progress)
    with threadpool_limits(1):
        hardened = [replace(detector, limits=AlarmLimits()) for detector in by_round]
        # Scans that slow down look like any failed connection, so retraining can raise false alarms.
        seen = np.concatenate([corpus.parts.train, corpus.parts.validation])
        alerts = [_benign_alerts(detector, corpus, seen) for detector in hardened]
        kept = max(number for number, count in enumerate(alerts) if count <= alerts[0])
        best = replace(hardened[kept], recipe=hardened[kept].recipe | {"rounds": kept})

        variants = {BEFORE: by_round[0]}
        for number in range(1, rounds + 1):
            variants[f"Retraining alone, round {number}"] = by_round[number]
        variants[AFTER] = best
        if kept > 0:
            variants["Hardened without retraining"] = hardened[0]
        if kept < rounds:
            variants[f"Hardened with round {rounds}"] = hardened[-1]
        for part, limits in _ABLATIONS.items():
            variants[f"Hardened without {part}"] = replace(best, limits=limits)

        rows: list[DetectorVariant] = []
        for done, (name, detector) in enumerate(variants.items()):
            progress("Judging with fresh attackers", done, len(variants))
            episodes = settings.agent_episodes if name in (BEFORE, AFTER) else 0
            rows.append(
                {
                    "name": name,
                    "attacks": list(_fresh_attacks(detector, settings, episodes)),
                    "false_alarms": false_alerts(detector, BENIGN_DAYS),
                    "held_out_alerts": _benign_alerts(detector, corpus, corpus.parts.held_out),
                }
            )
        record: ScanHardeningRecord = {
            "format": FORMAT,
            "kind": "scan-hardening",
            **settings.record(best),
            "data": corpus.origin,
            "rounds": rounds,
            "kept": kept,
            "variants": rows,
            "unbounded": unbounded_attacks(best, settings),
            "out": "MODEL",
            "command": [],
        }
    record["notes"] += corpus.notes
    return best, record


def retrain(
    corpus: ScanCorpus,
    kind: str,
    settings: ScanSettings,
    rounds: int,
    jobs: int = 1,
    progress: Progress = no_progress,
) -> list[ScanDetector]:
    """A plain detector, and then one for each round, fitted to all that got past those before it."""
    progress("Training", 0, rounds + 1)
    detectors = [fit(corpus, kind, hardened=False, seed=settings.seed, jobs=jobs)]
    lessons: list[Records] = []
    for number in range(1, rounds + 1):
        progress("Training", number, rounds + 1)
        with threadpool_limits(1):
            for records in _lessons(detectors[-1], settings, seed=(settings.seed + number) % 2**32):
                # Sources of its own give each scan its own windows. Its whole connections teach nothing.
                records["source"] += len(lessons) * max(settings.sources)
                records["label"][records["label"] == BENIGN] = UNLABELLED
                lessons.append(records)
        detectors.append(
            fit(corpus, kind, hardened=False, extra=join_records(lessons), seed=settings.seed, jobs=jobs)
        )
    return detectors


def _lessons(detector: ScanDetector, settings: ScanSettings, seed: int) -> Iterator[Records]:
    """The scans of trained scanners, and of every move that resolves half of a short scan's ports."""
    for job in settings.jobs:
        trained = [attackers.planner(detector, job, seed), attackers.paper_planner(detector, job, seed)]
        # An agent that only gives lessons trains for a quarter as long as one that judges.
        if episodes := settings.agent_episodes // 4:
            trained.append(attackers.paper_agent(detector, job, seed, episodes))
        lesson = replace(job, ports=_LESSON_PORTS * min(job.sources, _LESSON_SOURCES))
        for number, attacker in enumerate(trained * _LESSONS_PER_SCANNER):
            scan = run(detector, attacker.scanner, lesson, [seed, SCANNER_LESSON_SEEDS, number], whole=True)
            yield join_records(scan.records)
    for number, move in enumerate(KNOWING_MOVES):
        scan = run(detector, steady_scanner(move), Job(_LESSON_PORTS), [seed, MOVE_LESSON_SEEDS, number])
        if scan.resolved >= _LESSON_PORTS / 2:
            yield join_records(scan.records)


def _fresh_attacks(
    detector: ScanDetector, settings: ScanSettings, episodes: int
) -> Iterator[attackers.ScanAttack]:
    """The results of scanners that are made anew against this detector."""
    seed = settings.seed
    for job in settings.jobs:
        yield attackers.planner(detector, job, seed).against(detector, seed)
        if not detector.limits:
            yield attackers.paper_planner(detector, job, seed).against(detector, seed)
        if episodes:
            yield attackers.knowing_agent(detector, job, seed, episodes).against(detector, seed)


def _benign_alerts(detector: ScanDetector, corpus: ScanCorpus, among: Ints) -> int:
    """The alerts that the benign ones `among` the corpus's records open."""
    opens_alert = detector.monitor().observe(corpus.records)["first"]
    return int((opens_alert & (corpus.records["label"] == BENIGN))[among].sum())
