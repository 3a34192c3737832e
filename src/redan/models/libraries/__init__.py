"""The libraries whose models Redan reads. A new one is a module here with a list named LIBRARIES.

Every module here is imported whenever a model is opened, so each imports its library only inside functions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from redan.core.discovery import declared
from redan.models.detector import Detector, Options


@dataclass(frozen=True)
class Library:
    # The top-level module of its models' classes.
    module: str
    # Reads a fitted object.
    adapt: Callable[[Any, Options], Detector]
    # For people, the files that it can be read from: "LightGBM (text)".
    files: str = ""
    # A pattern for how its files start once decompressed, and what reads all their bytes. They are untrusted.
    start: bytes = b""
    open_bytes: Callable[[bytes, Options], Detector] | None = None


def libraries() -> dict[str, Library]:
    """Every library, by its module's name."""
    return {library.module: library for library in declared(__name__, "LIBRARIES")}
