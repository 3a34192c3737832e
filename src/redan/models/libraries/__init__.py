"""The registry of libraries whose models Redan reads. A new one is a module here with a list LIBRARIES.

Every module here is imported whenever a model is opened, so each imports its library only inside functions.
The subpackages are not: they are built-in adapters, which `standard` registers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from redan.core.discovery import discover
from redan.core.errors import require
from redan.models.detector import Detector, Options


@dataclass(frozen=True)
class Library:
    """How to recognise and read one library's objects and files. Files are untrusted."""

    # The top-level module of its models' classes.
    module: str
    # Reads a fitted object.
    adapt: Callable[[Any, Options], Detector]
    # For people, the files that it can be read from: "LightGBM (text)".
    files: str = ""
    # A regular expression for the first bytes of its files.
    start: bytes = b""
    # Reads all the bytes of a file, which may have been compressed. `start` applies to these bytes.
    open_bytes: Callable[[bytes, Options], Detector] | None = None
    # Reads a file by its path instead. `start` applies to the file as it is.
    open_file: Callable[[Path, Options], Detector] | None = None
    # For each kind of ZIP archive that `open_file` reads, the names of the members that identify it.
    archives: tuple[set[str], ...] = ()


def libraries() -> dict[str, Library]:
    """Every library, by its module's name."""
    return {library.module: library for library in discover(__name__, "LIBRARIES", subpackages=False)}


def require_missing(error: Exception, path: Path) -> None:
    """Fail with the install command if `error`, met in reading `path`, is about a registered library.

    A file can name any module, so Redan suggests installing no others.
    """
    library = str(getattr(error, "name", "")).partition(".")[0]
    if library in libraries():
        require(library, str(path))
