"""What it costs to get past a machine-learning security detector, with proof."""

import importlib
from typing import TYPE_CHECKING, Any

from redan.core.errors import InputError, ProofError

if TYPE_CHECKING:
    from redan.api import (
        Result,
        audit,
        bitflip,
        compare,
        draft_rules,
        guard,
        harden,
        load,
        predict,
        protect,
        reproduce,
        scan_audit,
        scan_harden,
        scan_lab,
        scan_train,
        serve,
        train,
        watch,
    )

__all__ = [
    "InputError",
    "ProofError",
    "Result",
    "audit",
    "bitflip",
    "compare",
    "draft_rules",
    "guard",
    "harden",
    "load",
    "predict",
    "protect",
    "reproduce",
    "scan_audit",
    "scan_harden",
    "scan_lab",
    "scan_train",
    "serve",
    "train",
    "watch",
]


def __getattr__(name: str) -> Any:
    # The numerical libraries load on first use, so that `redan --help` does not wait for them.
    if name in __all__:
        return getattr(importlib.import_module("redan.api"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("redan")
    raise AttributeError(f"module 'redan' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
