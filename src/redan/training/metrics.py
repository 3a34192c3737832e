"""Detection rate, false-positive rate and ROC AUC. No heavy imports, so any command can afford it."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from redan.core.arrays import Floats
from redan.core.stats import wilson
from redan.core.text import percent
from redan.report.document import ColumnLayout, TextTable

# The most families in a table.
SHOWN_FAMILIES = 20
_LAYOUT = (ColumnLayout(width=16), ColumnLayout(gap=0, width=7, right=True), ColumnLayout(gap=3))


def auc(y: ArrayLike, scores: Floats) -> float:
    """The chance that a malicious row outscores a benign one, ties counting half; NaN with one class."""
    scores = np.where(np.isnan(scores), -np.inf, scores)
    malicious = scores[np.asarray(y) == 1]
    benign = np.sort(scores[np.asarray(y) != 1])
    # Twice the Mann-Whitney U statistic.
    twice = sum(int(np.searchsorted(benign, malicious, side).sum()) for side in ("left", "right"))
    return _share(twice, 2 * len(malicious) * len(benign))


@dataclass(frozen=True)
class Metrics:
    """Counts of verdicts, and the rates that follow. A rate with no denominator is NaN."""

    malicious: int
    caught: int
    benign: int
    false_alarms: int
    auc: float

    @classmethod
    def of(cls, y: ArrayLike, scores: Floats, threshold: float) -> Self:
        """The counts for rows with the labels `y`, where a score above `threshold` is flagged."""
        malicious = np.asarray(y) == 1
        flagged = scores > threshold
        return cls(
            malicious=int(malicious.sum()),
            caught=int((malicious & flagged).sum()),
            benign=int((~malicious).sum()),
            false_alarms=int((~malicious & flagged).sum()),
            auc=auc(y, scores),
        )

    @property
    def detection(self) -> float:
        """Also called recall."""
        return _share(self.caught, self.malicious)

    @property
    def false_positives(self) -> float:
        return _share(self.false_alarms, self.benign)

    @property
    def precision(self) -> float:
        return _share(self.caught, self.caught + self.false_alarms)

    @property
    def f1(self) -> float:
        return _share(2 * self.caught, self.malicious + self.caught + self.false_alarms)

    def table(self, *, headed: bool = True) -> TextTable:
        """The rates that are defined, with their counts and intervals."""
        rows = []
        for name, hits, total, kind in (
            ("detection", self.caught, self.malicious, "malicious"),
            ("false positives", self.false_alarms, self.benign, "benign"),
        ):
            if total:
                low, high = map(percent, wilson(hits, total))
                counts = f"{hits:,} of {total:,} {kind} rows; 95% interval {low} to {high}"
                rows.append((name, percent(hits, total), counts))
        if not math.isnan(self.auc):
            rows.append(("AUC", f"{self.auc:.4f}", ""))
        return TextTable(("measure", "value", "counts") if headed else (), rows, layout=_LAYOUT)


def _share(part: int, whole: int) -> float:
    return part / whole if whole else math.nan
