"""Redan from Python: every command as a function."""

from redan.api.auditing import audit, compare
from redan.api.faults import bitflip
from redan.api.hardening import harden
from redan.api.loading import load
from redan.api.serving import guard
from redan.auditor.result import Result

__all__ = ["Result", "audit", "bitflip", "compare", "guard", "harden", "load"]
