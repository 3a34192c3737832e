"""Tuning of the `redan` command's own process. A program that imports Redan is left as it is.

Its standard streams fail cleanly on a closed pipe or a full disk. And some libraries import others that
Redan has no use for, only because they are installed: hiding those saves up to seconds at each start.
"""

import gc
import io
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from redan.core.cache import private_folders
from redan.core.errors import InputError, require

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

# Imports make many objects and little garbage, so the collector should run rarely.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


class _ImportBlocker(threading.local):
    """A finder for `sys.meta_path` that makes the modules in `names` seem absent, to one thread."""

    names: tuple[str, ...] = ()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self.names:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


_blocker = _ImportBlocker()
_unused_by_boosters: list[str] = []


def tune_process(*, trains: bool) -> None:
    """Tune the process for one command. If NumPy is loaded, another program owns it: do nothing.

    `trains` says whether the command may fit XGBoost or LightGBM, through their scikit-learn wrappers.
    """
    if "numpy" in sys.modules:
        return
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    sys.meta_path.insert(0, _blocker)
    _unused_by_boosters[:] = () if trains else ("sklearn", "pandas")
    _give_matplotlib_a_folder()


def _give_matplotlib_a_folder() -> None:
    """Under a read-only home, Matplotlib would warn, and list the system's fonts again in every run."""
    if os.environ.get("MPLCONFIGDIR"):
        return
    with suppress(RuntimeError):  # The user has no home.
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        if _can_make(config / "matplotlib") and _can_make(cache / "matplotlib"):
            return
    if folder := next(filter(_can_make, private_folders("matplotlib")), None):
        os.environ["MPLCONFIGDIR"] = str(folder)


def _can_make(folder: Path) -> bool:
    nearest = next((path for path in (folder, *folder.parents) if os.path.exists(path)), folder)
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK)


@contextmanager
def blocking_imports(*names: str) -> Iterator[None]:
    """Within the block, this thread cannot newly import these modules. It acts only after `tune_process`."""
    outer = _blocker.names
    _blocker.names = (*outer, *names)
    try:
        yield
    finally:
        _blocker.names = outer


class ReaderGone(BrokenPipeError):
    """Standard output's reader has closed the pipe. It has no errno, or Typer would exit with status 1."""


class _StandardStream(io.FileIO):
    """After a write fails, the stream leads to the null device, so that the failure is met only once."""

    is_output = False

    def write(self, data: "ReadableBuffer") -> int:
        try:
            return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if not self.is_output:
                # Progress that cannot be shown is no reason to stop.
                return super().write(data)
            if isinstance(error, BrokenPipeError):
                raise ReaderGone from None
            raise InputError(
                f"Cannot write to standard output: {error.strerror}. Send it to a place with free space."
            ) from None


def guard_standard_streams() -> None:
    """Guard the streams that are redirected, and make standard output take any text."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__") and not stream.isatty():
            stream.flush()
            raw = _StandardStream(stream.fileno(), "w", closefd=False)
            raw.is_output = name == "stdout"
            by_line = stream.line_buffering or stream.write_through
            guarded = io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, stream.errors, None, by_line)
            setattr(sys, name, guarded)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A column's name need not fit the locale's encoding, and a rules file is UTF-8 whatever that is.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")


def booster_library(module: str, purpose: str) -> ModuleType:
    """Import XGBoost or LightGBM. A command that trains nothing gets it without its scikit-learn API."""
    with blocking_imports(*_unused_by_boosters):
        return require(module, purpose)
