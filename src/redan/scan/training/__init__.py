"""Fitting a scan detector to labelled connection records, and measuring it on records that it never saw."""

from redan.scan.training.corpus import ScanCorpus, from_logs, simulate
from redan.scan.training.fitting import DetectorMetrics, false_alerts, fit, judge

__all__ = ["DetectorMetrics", "ScanCorpus", "false_alerts", "fit", "from_logs", "judge", "simulate"]
