"""The flow formats that Redan recognises by their columns."""

from collections.abc import Callable
from dataclasses import dataclass

from redan.data import argus, cicflowmeter, zeek
from redan.data.sheet import Sheet


@dataclass(frozen=True)
class Layout:
    name: str
    matches: Callable[[Sheet], bool]
    # Types the records' columns and adds the derived ones; gives the columns that are features, in order.
    prepare: Callable[[Sheet], tuple[Sheet, tuple[str, ...]]]
    # The features that are text.
    text: tuple[str, ...] = ()
    # The class that a label belongs to.
    family: Callable[[str], str] = str


LAYOUTS = (
    Layout("argus", argus.matches, argus.prepare, family=argus.family),
    Layout("cicflowmeter", cicflowmeter.matches, cicflowmeter.prepare),
    Layout("zeek", zeek.matches, zeek.prepare, text=zeek.TEXT),
)


def recognise(sheet: Sheet) -> Layout | None:
    if not sheet.named or sheet.open_ended:
        return None
    return next((layout for layout in LAYOUTS if layout.matches(sheet)), None)
