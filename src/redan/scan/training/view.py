"""The result of `redan scan train`: a table of the fitted detectors, and a warning if the best is weak."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from redan.core.text import percent, plural
from redan.report.displayable import Displayable
from redan.report.document import Document, TextTable
from redan.scan.detector import ScanDetector
from redan.scan.records import BENIGN, SCAN
from redan.scan.training.corpus import ScanCorpus
from redan.scan.training.fitting import DetectorMetrics

_LEGEND = (
    "F1 is the classifier's, on held-out records. Live detection is the share of probes that raise an",
    "alarm in fresh simulated scans. None of those scans adapts.",
)


@dataclass(frozen=True, repr=False)
class ScanTraining(Displayable):
    # The detector with the least validation loss, and how it does on records that it never saw.
    detector: ScanDetector
    metrics: DetectorMetrics
    # The same for each kind of classifier that was tried.
    candidates: Sequence[tuple[ScanDetector, DetectorMetrics]]
    corpus: ScanCorpus
    # Beside detectors that learnt from a log: the one from simulated traffic, judged on that log.
    default: tuple[ScanDetector, DetectorMetrics] | None = None

    def document(self) -> Document:
        labels = self.corpus.records["label"]
        benign, probes = (int(np.count_nonzero(labels == label)) for label in (BENIGN, SCAN))
        held_out = (
            "The latest quarter"
            if self.corpus.split == "time"
            else "A random quarter, whose windows overlap the rest's,"
        )
        head = ("model", "F1", "live detection", "scans caught", "benign sources alarmed", "flows/s", "size")
        rows = [
            (
                name,
                f"{metrics.held_out.f1:.4f}",
                percent(metrics.live_detection),
                f"{metrics.scans_caught} of {metrics.scans}",
                f"{metrics.false_alerts:,} of {metrics.benign_sources:,}",
                f"{round(metrics.flows_per_second, -3):,.0f}",
                f"{metrics.size / 1000:,.0f} kB",
            )
            for name, metrics in self._named()
        ]
        table = TextTable(head, rows)
        verdict = f"{plural(benign, 'benign record')} and {plural(probes, 'probe')}. "
        verdict += f"{held_out} of each is held out."
        warnings = [*self._comparison(), *_warnings(self.detector, self.metrics)]
        return Document(
            subject=self.detector.title,
            verdict=verdict,
            lead=[table, " ".join(_LEGEND), *warnings, *self.corpus.notes],
            terminal=[[*self.corpus.notes, verdict], table, [*_LEGEND, *warnings]],
        )

    def _named(self) -> list[tuple[str, DetectorMetrics]]:
        named = [(detector.description, metrics) for detector, metrics in self.candidates]
        return [*named, ("The default", self.default[1])] if self.default else named

    def _comparison(self) -> list[str]:
        """How each detector does on the log's own later scans, and which one is kept."""
        lines = [
            f"{name}: in the log's own latest scans it catches {own.scanners_caught:,} of "
            f"{plural(own.scanners, 'source')}, with an alarm on {percent(own.probes_caught, own.probes)} of "
            "the probes."
            for name, metrics in self._named()
            if (own := metrics.own) and own.probes
        ]
        if self.default and self.detector is self.default[0]:
            lines.append(
                "The default, from simulated traffic, is kept: learning from this log gave fewer detections "
                "or more false alarms."
            )
        return lines


def _warnings(detector: ScanDetector, metrics: DetectorMetrics) -> list[str]:
    """A warning for a detector that misses half of the probes or of the scans. It is saved all the same."""
    held_out = metrics.held_out
    if held_out.caught >= held_out.malicious / 2 and metrics.scans_caught >= metrics.scans / 2:
        return []
    # Only a hardened detector has `limits`, on its memory of failed contacts.
    advice = "Its long memory still works" if detector.limits else "Do not rely on this detector"
    probes = plural(held_out.malicious, "held-out probe")
    return [
        f"Warning: the classifier flags {held_out.caught:,} of {probes}. "
        f"{advice}: it catches {metrics.scans_caught} of {metrics.scans} simulated scans.",
        "The log's scans may be too few or too alike, or some may be labelled benign. Check the labels.",
    ]
