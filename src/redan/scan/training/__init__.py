"""Fitting a scan detector to labelled connection records, and measuring it on records that it never saw."""

from redan.scan.training.corpus import ScanCorpus, Split, from_logs, simulated
from redan.scan.training.fitting import DetectorMetrics, false_alerts, fit, judge

__all__ = ["DetectorMetrics", "ScanCorpus", "Split", "false_alerts", "fit", "from_logs", "judge", "simulated"]
