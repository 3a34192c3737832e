"""The labelled records that a scan detector learns from, simulated or read from logs, and their split."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from redan.core.arrays import Bools, Ints
from redan.core.errors import InputError, listing
from redan.core.text import plural
from redan.data.flows.sensors import SensorFormat
from redan.data.labels import AUTOMATIC, Labels
from redan.scan import traffic
from redan.scan.detection.memory import FailureMemory
from redan.scan.detection.verdicts import AlarmLimits
from redan.scan.features import WIDTH, SlidingWindows
from redan.scan.logs import Paths, ReadCounts, log_files, read_log
from redan.scan.records import BENIGN, SCAN, UNLABELLED, Proto, Records, in_order
from redan.scan.training.learners import FeatureRows

Split = Literal["time", "random"]
# The most rows of each class that a classifier is fitted to, or validated on.
_MAX_CLASS_ROWS = 40_000
# The shares of each class for fitting and for early stopping. The rest is held out.
_TRAIN_SHARE = 0.6
_VALIDATION_SHARE = 0.15
# Fewer records of a class cannot be split three ways to any purpose.
_MIN_CLASS_RECORDS = 20
# With fewer benign records than this, the user is told to expect false alarms.
_FEW_BENIGN_RECORDS = 5_000
_SCANS_PER_HOUR = 6
# A source that fails at more than this share of its connections is not taken for benign.
_FAILING_SHARE = 0.5
# Features are worked out for this many records at a time, of which only the chosen ones are kept.
_BLOCK_RECORDS = 4096


class SplitIndices(NamedTuple):
    """Positions of records, sorted."""

    train: Ints
    validation: Ints
    held_out: Ints


class SplitFeatures(NamedTuple):
    """The rows for fitting a classifier, and those for stopping it early."""

    train: FeatureRows
    validation: FeatureRows


class OwnLog(NamedTuple):
    """A user's records with nothing simulated among them, and which of them are probes."""

    records: Records
    is_probe: Bools


@dataclass(frozen=True)
class ScanCorpus:
    """Labelled records in order of time, split once for any number of detectors."""

    records: Records
    # For people: where they came from.
    origin: str
    split: Split = "time"
    seed: int = 0
    # Sentences for the user: what was simulated, assumed or left out.
    notes: tuple[str, ...] = ()
    own: OwnLog | None = None

    @cached_property
    def parts(self) -> SplitIndices:
        """The split. Each class is cut at its own times, so that every part has both."""
        rng = np.random.default_rng(self.seed)
        by_class = []
        for label, name in ((BENIGN, "benign"), (SCAN, "scan")):
            index = np.flatnonzero(self.records["label"] == label)
            if len(index) < _MIN_CLASS_RECORDS:
                raise InputError(
                    f"{self.origin} has only {len(index)} {name} records. "
                    f"Give a log with at least {_MIN_CLASS_RECORDS}."
                )
            if self.split == "random":
                index = rng.permutation(index)
            cuts = [int(len(index) * share) for share in (_TRAIN_SHARE, _TRAIN_SHARE + _VALIDATION_SHARE)]
            by_class.append(np.split(index, cuts))
        return SplitIndices(*(np.sort(np.concatenate(pair)) for pair in zip(*by_class, strict=True)))

    @cached_property
    def rows(self) -> SplitFeatures:
        """The features of the training and validation records: of a sample, where there are very many."""
        rng = np.random.default_rng(self.seed)
        labels = self.records["label"]

        def sample(part: Ints) -> Ints:
            shuffled = (rng.permutation(part[labels[part] == label]) for label in (BENIGN, SCAN))
            return np.concatenate([index[:_MAX_CLASS_ROWS] for index in shuffled])

        samples = [sample(self.parts.train), sample(self.parts.validation)]
        wanted = np.unique(np.concatenate(samples))
        # Every record passes through the windows, since a row's features depend on the records before it.
        windows = SlidingWindows()
        X = np.empty((len(wanted), WIDTH), np.float32)
        for start in range(0, wanted[-1] + 1, _BLOCK_RECORDS):
            end = start + _BLOCK_RECORDS
            inside = slice(*np.searchsorted(wanted, [start, end]))
            X[inside] = windows.push(self.records[start:end])[wanted[inside] - start]
        return SplitFeatures(
            *(FeatureRows(X[np.searchsorted(wanted, index)], labels[index].astype(int)) for index in samples)
        )


def simulate(hours: float = 24, seed: int = 0, split: Split = "time") -> ScanCorpus:
    """So many `hours` of the simulated office, with six plain scans an hour and at least 24."""
    scans = traffic.plain_scans(max(round(_SCANS_PER_HOUR * hours), 24), hours, seed)
    records = in_order(traffic.benign_records(hours, seed=seed), scans)
    note = "No log was given, so all traffic is simulated, and these figures describe no real network."
    return ScanCorpus(records, origin="simulated traffic", split=split, seed=seed, notes=(note,))


def from_logs(
    paths: Paths,
    labels: Labels = AUTOMATIC,
    seed: int = 0,
    split: Split = "time",
    sensor: SensorFormat | None = None,
) -> ScanCorpus:
    """The user's records. Where they have no labelled scans, a day's worth of simulated ones is mixed in."""
    counts = ReadCounts()
    records = read_log(paths, labels, counts, sensor)
    origin = listing((file.name for file in log_files(paths)), 3)
    notes = counts.notes()
    own_probes = records["label"] == SCAN
    probes = np.count_nonzero(own_probes)
    if labels.malicious and not probes:
        raise InputError(f"{origin}: no record has the label {listing(labels.malicious)}. Check --malicious.")
    if counts.label_columns:
        others = plural(int(np.count_nonzero(records["label"] == UNLABELLED)), "record")
        notes.append(
            f"Labels are in {listing(counts.label_columns)}. Not learnt from, as neither class: {others}."
        )
    else:
        notes.append("The log has no labels, so it is taken as benign.")
        own_probes = _set_scanners_aside(records, seed, notes)
    own = OwnLog(records, own_probes)
    if probes < _MIN_CLASS_RECORDS <= len(records):
        # Quantiles, so that a few wrong dates do not stretch the period.
        start, end = np.quantile(records["ts"], [0.01, 0.99])
        scans = traffic.plain_scans(24 * _SCANS_PER_HOUR, hours=(end - start) / 3600, seed=seed, start=start)
        records = in_order(records, scans)
        notes.append("Simulated scans are mixed in, so detection is measured on simulated scans.")
    if np.count_nonzero(records["label"] == BENIGN) < _FEW_BENIGN_RECORDS:
        notes.append("That is little benign traffic to learn from. A day of it gives fewer false alarms.")
    return ScanCorpus(records, origin=origin, split=split, seed=seed, notes=tuple(notes), own=own)


def _set_scanners_aside(records: Records, seed: int, notes: list[str]) -> Bools:
    """Unlabel, in place, the sources that may be scanning. Gives the probes of those that plainly do.

    Most of the Internet's scanners try too few ports for an alarm. Learnt as benign, they would teach the
    classifier that a probe is harmless, so a source is set aside too if most of its connections fail.
    """
    memory = FailureMemory(AlarmLimits(), threshold=1.0, secret=seed)
    verdicts = memory.judge(records, np.zeros(len(records)))
    _, source = np.unique(records["source"], return_inverse=True)
    failures = np.bincount(source, verdicts["failed"])
    judged = np.bincount(source, records["proto"] <= Proto.UDP)
    scans = np.bincount(source, verdicts["alarm"]) > 0
    fails = ~scans & (failures > _FAILING_SHARE * judged)
    records["label"][(scans | fails)[source]] = UNLABELLED
    if scans.any():
        notes.append(f"Not learnt from, as plainly scanning: {plural(int(scans.sum()), 'source')}.")
    if fails.any():
        notes.append(f"Not learnt from, as mostly failing: {plural(int(fails.sum()), 'source')}.")
    return scans[source] & verdicts["failed"]
