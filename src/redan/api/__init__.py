"""Redan from Python: every command as a function."""

import importlib
from typing import TYPE_CHECKING

from redan.api.keywords import keywords_in_errors

if TYPE_CHECKING:
    from redan.api.auditing import audit
    from redan.api.demonstration import demo
    from redan.api.drafting import draft_rules
    from redan.api.faults import bitflip, protect
    from redan.api.hardening import flow_filter, harden
    from redan.api.loading import load
    from redan.api.predicting import predict
    from redan.api.reports import compare, evasions_csv, report
    from redan.api.scans import scan_audit, scan_harden, scan_lab, scan_train
    from redan.api.serving import guard, serve
    from redan.api.studies import reproduce
    from redan.api.training import train
    from redan.api.watching import watch
    from redan.auditor.result import Result

__all__ = [
    "Result",
    "audit",
    "bitflip",
    "compare",
    "demo",
    "draft_rules",
    "evasions_csv",
    "flow_filter",
    "guard",
    "harden",
    "load",
    "predict",
    "protect",
    "report",
    "reproduce",
    "scan_audit",
    "scan_harden",
    "scan_lab",
    "scan_train",
    "serve",
    "train",
    "watch",
]

# Each module is imported on first use, so that a command does not wait for the code of the others.
_NAMES_BY_MODULE = {
    "redan.api.auditing": ("audit",),
    "redan.api.demonstration": ("demo",),
    "redan.api.drafting": ("draft_rules",),
    "redan.api.faults": ("bitflip", "protect"),
    "redan.api.hardening": ("flow_filter", "harden"),
    "redan.api.loading": ("load",),
    "redan.api.predicting": ("predict",),
    "redan.api.reports": ("compare", "evasions_csv", "report"),
    "redan.api.scans": ("scan_audit", "scan_harden", "scan_lab", "scan_train"),
    "redan.api.serving": ("guard", "serve"),
    "redan.api.studies": ("reproduce",),
    "redan.api.training": ("train",),
    "redan.api.watching": ("watch",),
    "redan.auditor.result": ("Result",),
}


def __getattr__(name: str) -> object:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            found = getattr(importlib.import_module(module), name)
            globals()[name] = found if isinstance(found, type) else keywords_in_errors(found)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
