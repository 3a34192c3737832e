"""Fitting a scan detector to a corpus, and measuring its detection, false alerts and speed."""

import hashlib
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from redan.scan import traffic
from redan.scan.detection.verdicts import AlarmLimits
from redan.scan.detector import ScanDetector
from redan.scan.features import features
from redan.scan.records import BENIGN, UNLABELLED, Records, in_order
from redan.scan.training.corpus import OwnLog, ScanCorpus
from redan.scan.training.learners import FeatureRows, learner
from redan.training.metrics import Metrics

# The fresh simulated scans on which live detection is measured.
_TEST_SCANS = 60


def fit(
    corpus: ScanCorpus,
    kind: str = "trees",
    *,
    hardened: bool = True,
    extra: Records | None = None,
    seed: int = 0,
    jobs: int = 1,
) -> ScanDetector:
    """A detector with a classifier of `learners.KINDS`: plain, or `hardened` with the default limits.

    `extra` is more labelled records to fit to, such as an attacker's. They share windows with each other
    only, so give each scan its own sources or a minute's distance.
    """
    train, validation = corpus.rows
    if extra is not None and len(extra):
        extra = in_order(extra)
        labelled = extra["label"] != UNLABELLED
        X = features(extra)[labelled].astype(np.float32)
        train = FeatureRows(np.vstack([train.X, X]), np.append(train.y, extra["label"][labelled]))
    learn = learner(kind)
    with threadpool_limits(jobs):
        fitted = learn(train, validation, seed % 2**31)
    # The secret depends on the data too, so that knowing the seed is not enough to work it out.
    digest = hashlib.sha256(f"{seed}".encode() + train.X[:1000].tobytes()).digest()
    return ScanDetector(
        classifier=fitted.classifier,
        limits=AlarmLimits() if hardened else None,
        description=fitted.description,
        secret=int.from_bytes(digest[:7]),
        recipe={
            "kind": kind,
            "seed": seed,
            "data": corpus.origin,
            "split": corpus.split,
            "gains": fitted.gains,
        },
    )


class OwnLogMetrics(NamedTuple):
    """How a detector does in the latest quarter of a user's log, with nothing simulated."""

    # Its scanning sources, their probes, and how many of each raise an alarm.
    scanners: int
    scanners_caught: int
    probes: int
    probes_caught: int
    # The benign sources with an alarm.
    false_alerts: int


@dataclass(frozen=True, kw_only=True)
class DetectorMetrics:
    """How a scan detector does on records that it never saw."""

    # The classifier's verdicts on held-out records.
    held_out: Metrics
    # Of fresh simulated scans: the share of probes that raise an alarm, and the scans that raise any.
    live_detection: float
    scans_caught: int
    scans: int
    # Sources with an alarm on a benign held-out record, and all the sources of such records.
    false_alerts: int
    benign_sources: int
    # Features, classifier and memory together, by the processor's clock.
    flows_per_second: float
    # Of its file, in bytes.
    size: int
    own: OwnLogMetrics | None = None

    def is_worse_than(self, other: "DetectorMetrics") -> bool:
        """Whether it catches less than `other`, in the log or in simulation, or has more false alarms."""
        if self.scans_caught < other.scans_caught or self.false_alerts > other.false_alerts:
            return True
        if self.own is None or other.own is None:
            return False
        return (
            self.own.scanners_caught < other.own.scanners_caught
            or self.own.probes_caught < other.own.probes_caught
            or self.own.false_alerts > other.own.false_alerts
        )


def judge(detector: ScanDetector, corpus: ScanCorpus) -> DetectorMetrics:
    """Measure `detector` on the held-out records of `corpus`, and on fresh simulated scans."""
    probes = traffic.plain_scans(_TEST_SCANS, hours=24, seed=corpus.seed + 1)
    alarms = detector.monitor().observe(probes)["alarm"]
    began = time.thread_time()
    verdicts = detector.monitor().observe(corpus.records)
    seconds = max(time.thread_time() - began, 1e-9)
    records, verdicts = corpus.records[corpus.parts.held_out], verdicts[corpus.parts.held_out]
    benign = records["label"] == BENIGN
    return DetectorMetrics(
        held_out=Metrics.of(records["label"], verdicts["score"], detector.threshold),
        live_detection=float(alarms.mean()),
        scans_caught=len(np.unique(probes["source"][alarms])),
        scans=len(np.unique(probes["source"])),
        false_alerts=len(np.unique(records["source"][benign & verdicts["alarm"]])),
        benign_sources=len(np.unique(records["source"][benign])),
        flows_per_second=len(corpus.records) / seconds,
        size=len(detector.pack()),
        own=corpus.own and _judge_on_own_log(detector, corpus.own),
    )


def _judge_on_own_log(detector: ScanDetector, log: OwnLog) -> OwnLogMetrics:
    alarms = detector.monitor().observe(log.records)["alarm"]
    sources = log.records["source"]
    # The latest quarter of each class, as in the split by time.
    probes, benign = (
        rows[len(rows) * 3 // 4 :]
        for rows in map(np.flatnonzero, (log.is_probe, log.records["label"] == BENIGN))
    )
    scanners = np.unique(sources[probes])
    return OwnLogMetrics(
        scanners=len(scanners),
        scanners_caught=int(np.isin(scanners, sources[alarms]).sum()),
        probes=len(probes),
        probes_caught=int(alarms[probes].sum()),
        false_alerts=len(np.unique(sources[benign][alarms[benign]])),
    )


def false_alerts(detector: ScanDetector, days: int = 3, seed: int = 1_000) -> float:
    """The detector's alerts for each host and day, in so many `days` of fresh simulated benign traffic."""
    records = traffic.benign_records(24 * days, seed=seed)
    return float(detector.monitor().observe(records)["first"].sum() / traffic.HOSTS / days)
