"""The callback through which long jobs report progress."""

from collections.abc import Callable
from typing import TypeAlias

# Called with the name of a stage, the steps done and the steps in all.
Progress: TypeAlias = Callable[[str, int, int], None]


def no_progress(stage: str, done: int, total: int) -> None:
    """Report nothing."""
