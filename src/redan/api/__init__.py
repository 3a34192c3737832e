"""Redan from Python: every command as a function."""

from redan.api.auditing import audit, compare
from redan.api.demonstration import demo
from redan.api.faults import bitflip
from redan.api.hardening import flow_filter, harden
from redan.api.loading import load
from redan.api.predicting import predict
from redan.api.scans import scan_audit, scan_harden, scan_lab, scan_train, watch
from redan.api.serving import guard, serve
from redan.api.training import train
from redan.auditor.result import Result

__all__ = [
    "Result",
    "audit",
    "bitflip",
    "compare",
    "demo",
    "flow_filter",
    "guard",
    "harden",
    "load",
    "predict",
    "scan_audit",
    "scan_harden",
    "scan_lab",
    "scan_train",
    "serve",
    "train",
    "watch",
]
