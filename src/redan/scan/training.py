"""Fitting a scan detector, and judging it on records that it never saw."""

import hashlib
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from threadpoolctl import threadpool_limits

from redan.core.arrays import Ints
from redan.core.errors import InputError, listing
from redan.core.text import counted
from redan.data.labels import AUTOMATIC, Labels
from redan.scan import traffic
from redan.scan.detector import ScanDetector
from redan.scan.features import WIDTH, Windows, features
from redan.scan.learners import Rows, learner
from redan.scan.logs import Paths, Tally, log_files, read_log
from redan.scan.memory import Limits, Memory
from redan.scan.records import Records, in_order
from redan.training.metrics import Metrics

# The most rows of each class that a classifier is fitted to, or checked on.
MOST_ROWS = 40_000
# The shares for fitting and for early stopping. The rest is held out.
_FIT, _CHECK = 0.6, 0.15
_FEWEST = 20


@dataclass(frozen=True)
class Corpus:
    """Labelled records in order of time, split once for any number of detectors."""

    records: Records
    # For people: where they came from.
    origin: str
    split: Literal["time", "random"] = "time"
    seed: int = 0
    # Sentences for the user: what was simulated, assumed or left out.
    notes: tuple[str, ...] = ()

    @cached_property
    def parts(self) -> tuple[Ints, ...]:
        """The records for fitting, for early stopping and for judging. Each class is cut at its own times."""
        rng, pieces = np.random.default_rng(self.seed), []
        for label, name in enumerate(("benign", "scan")):
            index = np.flatnonzero(self.records["label"] == label)
            if len(index) < _FEWEST:
                raise InputError(
                    f"{self.origin} has only {len(index)} {name} records. Give a log with at least {_FEWEST}."
                )
            index = rng.permutation(index) if self.split == "random" else index
            pieces.append(np.split(index, [int(len(index) * share) for share in (_FIT, _FIT + _CHECK)]))
        return tuple(np.sort(np.concatenate(pair)) for pair in zip(*pieces, strict=True))

    @cached_property
    def rows(self) -> tuple[Rows, ...]:
        """The features for fitting and for early stopping: a sample, where there are very many."""
        rng, labels = np.random.default_rng(self.seed), self.records["label"]
        chosen = [
            np.concatenate([rng.permutation(part[labels[part] == label])[:MOST_ROWS] for label in (0, 1)])
            for part in self.parts[:2]
        ]
        wanted = np.unique(np.concatenate(chosen))
        X, windows = np.empty((len(wanted), WIDTH), np.float32), Windows()
        for start in range(0, wanted[-1] + 1, 4096):
            inside = slice(*np.searchsorted(wanted, [start, start + 4096]))
            X[inside] = windows.push(self.records[start : start + 4096])[wanted[inside] - start]
        return tuple(Rows(X[np.searchsorted(wanted, index)], labels[index].astype(int)) for index in chosen)


def simulated(hours: float = 24, seed: int = 0, split: Literal["time", "random"] = "time") -> Corpus:
    """The simulated office, with six plain scans an hour."""
    scans = traffic.plain_scans(max(round(6 * hours), 24), hours, seed)
    records = in_order(traffic.benign(hours, seed=seed), scans)
    note = "No log was given, so all traffic is simulated, and these figures describe no real network."
    return Corpus(records, "simulated traffic", split, seed, (note,))


def from_logs(
    paths: Paths, labels: Labels = AUTOMATIC, seed: int = 0, split: Literal["time", "random"] = "time"
) -> Corpus:
    """The user's records. Where they have no labelled scans, simulated ones are mixed in."""
    tally = Tally()
    records = read_log(paths, labels, tally)
    origin, notes = listing((file.name for file in log_files(paths)), 3), tally.notes()
    scans = int((records["label"] == 1).sum())
    if labels.malicious and not scans:
        raise InputError(f"{origin}: no record has the label {listing(labels.malicious)}. Check --malicious.")
    if tally.labels:
        others = counted(int((records["label"] < 0).sum()), "record")
        notes.append(f"Labels are in {listing(tally.labels)}. Not learnt from, as neither class: {others}.")
    else:
        notes.append("The log has no labels, so it is taken as benign.")
        # A real log has real scans in it, which must not be learnt as benign.
        alarms = Memory(Limits(), 1.0, seed).judge(records, np.zeros(len(records)))["alarm"]
        if len(suspects := np.unique(records["source"][alarms])):
            records["label"][np.isin(records["source"], suspects)] = -1
            notes.append(f"Not learnt from, as plainly scanning: {counted(len(suspects), 'source')}.")
    if scans < _FEWEST <= len(records):
        first, last = np.quantile(records["ts"], [0.01, 0.99])
        records = in_order(records, traffic.plain_scans(144, (last - first) / 3600, seed, first))
        notes.append("Simulated scans are mixed in, so detection is measured on simulated scans.")
    if (records["label"] == 0).sum() < 5_000:
        notes.append("That is little benign traffic to learn from. A day of it gives fewer false alarms.")
    return Corpus(records, origin, split, seed, tuple(notes))


def fit(
    corpus: Corpus,
    kind: str = "trees",
    *,
    hardened: bool = True,
    extra: Records | None = None,
    seed: int = 0,
    jobs: int = 1,
) -> ScanDetector:
    """A detector with a classifier of `learners.KINDS`: the paper's, or hardened with the default limits.

    `extra` is more labelled records to fit to, such as an attacker's. Their windows are their own, so give
    each scan its own sources or a minute's distance.
    """
    train, check = corpus.rows
    if extra is not None and len(extra):
        extra = in_order(extra)
        known = extra["label"] >= 0
        X = features(extra)[known].astype(np.float32)
        train = Rows(np.vstack([train.X, X]), np.append(train.y, extra["label"][known]))
    learn = learner(kind)
    with threadpool_limits(jobs):
        learnt = learn(train, check, seed % 2**31)
    digest = hashlib.sha256(f"{seed}".encode() + train.X[:1000].tobytes()).digest()
    recipe = {"kind": kind, "seed": seed, "data": corpus.origin, "split": corpus.split, "gains": learnt.gains}
    limits = Limits() if hardened else None
    return ScanDetector(
        learnt.classifier, limits, learnt.description, 0.5, int.from_bytes(digest[:7]), recipe
    )


@dataclass(frozen=True)
class Figures:
    # The classifier's verdicts on held-out records.
    held_out: Metrics
    # Fresh simulated scans through the monitor: the share of probes flagged, and the scans that were caught.
    live_detection: float
    scans_caught: int
    scans: int
    # Sources with an alert on a benign held-out record, and all the sources of such records.
    false_alerts: int
    benign_sources: int
    # Features, classifier and memory together, by the processor's clock.
    flows_per_second: float
    size: int


def judge(detector: ScanDetector, corpus: Corpus) -> Figures:
    """The figures of `redan scan train`."""
    scans = traffic.plain_scans(60, 24, corpus.seed + 1)
    alarms = detector.monitor().observe(scans)["alarm"]
    began = time.thread_time()
    verdicts = detector.monitor().observe(corpus.records)
    seconds = max(time.thread_time() - began, 1e-9)
    records, verdicts = corpus.records[corpus.parts[2]], verdicts[corpus.parts[2]]
    benign = records["label"] == 0
    return Figures(
        Metrics.of(records["label"], verdicts["score"], detector.threshold),
        float(alarms.mean()),
        len(np.unique(scans["source"][alarms])),
        len(np.unique(scans["source"])),
        len(np.unique(records["source"][benign & verdicts["alarm"]])),
        len(np.unique(records["source"][benign])),
        len(corpus.records) / seconds,
        len(detector.pack()),
    )


def false_alerts(detector: ScanDetector, days: int = 3, seed: int = 1_000) -> float:
    """Alerts for each host and day of fresh simulated benign traffic."""
    records = traffic.benign(24 * days, seed=seed)
    return float(detector.monitor().observe(records)["first"].sum() / traffic.HOSTS / days)
