"""Raw flow records in a request, completed as a data file's reader would."""

import math
from collections.abc import Collection
from typing import NamedTuple, TypeAlias

from redan.data.cells import SPARSE_FROM_COLUMNS
from redan.data.flows import argus, cicflowmeter, zeek
from redan.data.flows.sensor_logs import TEXT
from redan.data.flows.sensors import SENSORS, SIDES, SURICATA
from redan.data.values import number_from_text

# A value of a row in a request.
Cell: TypeAlias = float | bool | str | None


class FlowFormat(NamedTuple):
    """The flow meter whose records a model reads."""

    meter: str | None = None
    # The fields that a record may have although the model does not read them.
    fields: frozenset[str] = frozenset()
    # The model's columns that are counts, sizes or times.
    numbers: frozenset[str] = frozenset()
    # Whether the sensor's settings and release decide its fields, so that a record may have any others.
    is_open: bool = False


def flow_format(columns: Collection[str]) -> FlowFormat:
    """The format that has all of a model's `columns`, or one with no meter."""
    own = frozenset(columns)
    if not 1 < len(own) < SPARSE_FROM_COLUMNS:
        return FlowFormat()
    if own <= set(argus.FIELDS):
        return FlowFormat("argus", frozenset(argus.FIELDS), own.intersection(argus.FEATURES))
    if own <= set(zeek.FIELDS):
        return FlowFormat("zeek", frozenset(zeek.FIELDS), own.intersection(zeek.NUMBERS))
    if all(map(cicflowmeter.canonical_key, own)):
        return FlowFormat("cicflowmeter", frozenset(cicflowmeter.IDENTIFIERS), own)
    for sensor in SENSORS:
        if own <= set(sensor.features) and sensor.columns["orig_pkts"] in own:
            return FlowFormat(
                sensor.name, numbers=own.difference(TEXT, [sensor.columns.get("orig_flags")]), is_open=True
            )
    return FlowFormat()


def with_unset_fields(record: dict[str, Cell], unset_value: float | None) -> dict[str, Cell]:
    """A Zeek `record` whose unset duration and byte counts are `unset_value`: 0, or None for missing."""
    return record | {name: unset_value for name in zeek.UNSET_IS_ZERO if _number(record.get(name)) is None}


def with_unset_flags(record: dict[str, Cell]) -> dict[str, Cell]:
    """A Suricata `record` with empty TCP flags, which other protocols leave out."""
    return {SURICATA.columns[f"{side}_flags"]: None for side in SIDES} | record


def with_derived_fields(record: dict[str, Cell], unset_value: float | None) -> dict[str, Cell]:
    """An Argus `record` with the rates and the destination's bytes, where it lacks them."""
    known = {name: number for name, cell in record.items() if (number := _number(cell)) is not None}
    derived: dict[str, Cell] = {
        name: known[numerator] / known[denominator] if known[denominator] else unset_value
        for name, (numerator, denominator) in argus.RATIOS.items()
        if numerator in known and denominator in known
    }
    if "TotBytes" in known and "SrcBytes" in known:
        derived["DstBytes"] = known["TotBytes"] - known["SrcBytes"]
    return derived | record


def _number(cell: Cell) -> float | None:
    """The cell as a number, or None if it is missing. Other text counts as 0, and is refused later."""
    if isinstance(cell, str):
        number = number_from_text(cell) or 0.0
        return None if math.isnan(number) else number
    return cell
