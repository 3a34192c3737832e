"""The flow formats that Redan recognises by their columns."""

from collections.abc import Callable
from dataclasses import dataclass

from redan.data import roles
from redan.data.flows import argus, cicflowmeter, zeek
from redan.data.raw_table import RawTable


@dataclass(frozen=True)
class Layout:
    name: str
    matches: Callable[[RawTable], bool]
    # Types the records' columns and adds the derived ones; gives the columns that are features, in order.
    prepare: Callable[[RawTable], tuple[RawTable, tuple[str, ...]]]
    # The features that are text.
    text: tuple[str, ...] = ()
    # The class that a label belongs to.
    family: Callable[[str], str] = str


LAYOUTS = (
    Layout("argus", argus.matches, argus.prepare, family=argus.family),
    Layout("cicflowmeter", cicflowmeter.matches, cicflowmeter.prepare),
    Layout("zeek", zeek.matches, zeek.prepare, text=zeek.TEXT),
)


def in_own_spelling(sheet: RawTable) -> RawTable:
    """Argus or Zeek records under that tool's own names, where a file has them recased or respaced."""
    for tool in (argus, zeek) if len(sheet.columns) < 100 else ():
        own = {roles.key(name): name for name in tool.FIELDS if name not in sheet.columns}
        new = {name: own.pop(roles.key(name)) for name in sheet.columns if roles.key(name) in own}
        if new and tool.matches(renamed := sheet.renamed(new)):
            return renamed
    return sheet


def recognise(sheet: RawTable) -> Layout | None:
    if not sheet.named or sheet.open_ended:
        return None
    return next((layout for layout in LAYOUTS if layout.matches(sheet)), None)
