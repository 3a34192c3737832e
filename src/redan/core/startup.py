"""A quicker start: some libraries load others that Redan has no use for, only because they are installed."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from redan.core.errors import require

_unused_by_boosters: list[str] = []


def own_process(trains: bool) -> None:
    """Tune the process for one command. One that has NumPy already is another program's, and is let be."""
    if "numpy" in sys.modules:
        return
    # Imports make many objects and little garbage.
    gc.set_threshold(100_000)
    _unused_by_boosters[:] = () if trains else ("sklearn", "pandas")


def booster_library(module: str, purpose: str) -> ModuleType:
    """As `require`, for XGBoost or LightGBM. In a command that trains nothing, it lacks its wrappers."""
    with without(*_unused_by_boosters):
        return require(module, purpose)


class _Hider(threading.local):
    names: tuple[str, ...] = ()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self.names:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


_hider = _Hider()


@contextmanager
def without(*names: str) -> Iterator[None]:
    """Within it, and for this thread alone, these libraries seem not installed, unless already loaded."""
    # It stays: taking it out could make another thread's import skip a finder.
    if names and _hider not in sys.meta_path:
        sys.meta_path.insert(0, _hider)
    outer, _hider.names = _hider.names, (*_hider.names, *names)
    try:
        yield
    finally:
        _hider.names = outer
