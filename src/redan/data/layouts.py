"""The flow formats that Redan recognises by their columns."""

from collections.abc import Callable
from dataclasses import dataclass

from redan.data.sheet import Sheet


@dataclass(frozen=True)
class Layout:
    name: str
    matches: Callable[[tuple[str, ...]], bool]
    # Types the records' columns and adds the derived ones; gives the columns that are features, in order.
    prepare: Callable[[Sheet], tuple[Sheet, tuple[str, ...]]]
    # The features that are text.
    text: tuple[str, ...] = ()
    # The class that a label belongs to.
    family: Callable[[str], str] = str


LAYOUTS: tuple[Layout, ...] = ()


def recognise(columns: tuple[str, ...]) -> Layout | None:
    return next((layout for layout in LAYOUTS if layout.matches(columns)), None)
