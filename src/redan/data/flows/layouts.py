"""The flow layouts that Redan recognises by their columns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from redan.core.errors import InputError
from redan.core.text import plural
from redan.data import roles
from redan.data.flows import argus, cicflowmeter, sensor_logs, zeek
from redan.data.flows.records import PreparedFlows
from redan.data.flows.times import WRITE_YEAR_FIRST, DateOrder
from redan.data.raw_table import RawTable

# Respelling is tried only on tables with fewer columns than this, which spares wide tables the work.
_MAX_FLOW_COLUMNS = 100


@dataclass(frozen=True)
class Layout:
    """The columns of one flow meter."""

    # Also the name of its rules preset.
    name: str
    # For the user.
    description: str
    matches: Callable[[RawTable], bool]
    # Chooses a chunk's features and adds the derived ones, given whether the chunk comes from a file.
    # It changes no cell of a chunk that does not.
    read: Callable[[RawTable, bool], PreparedFlows]
    # The features that are text.
    text: tuple[str, ...] = ()
    # The class that a label belongs to.
    family: Callable[[str], str] = str


LAYOUTS = (
    Layout(
        name="argus",
        description="Argus flows: the features are duration, packets, bytes and their rates. "
        "A flow of no duration has no rate per second, unless the input gives one.",
        matches=argus.matches,
        read=argus.prepare,
        family=argus.family,
    ),
    Layout(
        name="cicflowmeter",
        description="CICFlowMeter flows.",
        matches=cicflowmeter.matches,
        read=cicflowmeter.prepare,
    ),
    Layout(
        name="zeek",
        description="Zeek connections: the features are duration, bytes, packets, protocol and state.",
        matches=zeek.matches,
        read=zeek.prepare,
        text=zeek.TEXT,
    ),
    *(
        Layout(
            name=name,
            description=f"{records}: the features are their counts, protocol and TCP flags.",
            matches=partial(sensor_logs.matches, name),
            read=sensor_logs.prepare,
            text=sensor_logs.TEXT,
        )
        for name, records in (
            ("suricata", "Suricata's flow events"),
            ("nfdump", "nfdump's records, one a row"),
            ("vpc", "VPC flow records, one a row"),
            ("nfstream", "NFStream's flows"),
        )
    ),
)


@dataclass
class FlowSummary:
    """What a layout found, over all the chunks of one input."""

    layout: Layout
    # As in `PreparedFlows`.
    untimed: str | None = None
    date_order: DateOrder | None = None
    unset_rows: int = 0
    assumed_afternoon: bool = False

    def add(self, flows: PreparedFlows) -> None:
        """Count in one more chunk."""
        self.untimed = self.untimed or flows.untimed
        self.date_order = self.date_order or flows.date_order
        if flows.date_order not in (None, self.date_order):
            raise InputError(
                f"{flows.raw.source} seems to mix day-first and month-first dates. {WRITE_YEAR_FIRST}"
            )
        self.unset_rows += flows.unset_rows
        self.assumed_afternoon |= flows.assumed_afternoon

    def notes(self) -> list[str]:
        """The summary as sentences for the user."""
        notes = [self.layout.description]
        if self.unset_rows:
            notes.append(
                "An unset duration or byte count is missing to a model that takes it so, and otherwise "
                f"reads as 0: {plural(self.unset_rows, 'row')}."
            )
        if self.assumed_afternoon:
            notes.append("Times are on a 12-hour clock with no AM or PM; those before 8:00 are taken as PM.")
        if self.untimed:
            notes.append(f"Times are not used: {self.untimed}. {WRITE_YEAR_FIRST}")
        elif self.date_order:
            notes.append(f"Dates are read with the {self.date_order} first.")
        return notes


def in_own_spelling(raw: RawTable) -> RawTable:
    """Argus or Zeek records under that meter's own names, where a file has them recased or respaced."""
    if len(raw.columns) >= _MAX_FLOW_COLUMNS:
        return raw
    for meter in (argus, zeek):
        absent = {roles.key(name): name for name in meter.FIELDS if name not in raw.columns}
        new_names = {name: absent.pop(roles.key(name)) for name in raw.columns if roles.key(name) in absent}
        if new_names and meter.matches(renamed := raw.renamed(new_names)):
            return renamed
    return raw


def recognise(raw: RawTable) -> Layout | None:
    """The layout that the table's columns show, if any."""
    if not raw.named or raw.implicit_zeros:
        return None
    return next((layout for layout in LAYOUTS if layout.matches(raw)), None)
