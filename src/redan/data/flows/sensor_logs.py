"""The logs of Suricata, nfdump, VPCs and NFStream as tables, with a row for each record as it was written."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import polars as pl

from redan.core.errors import InputError
from redan.data import roles
from redan.data.flows.parser import EVE_NUMBERS, LogParser
from redan.data.flows.records import PreparedFlows, with_text_as_numbers
from redan.data.flows.sensors import SensorFormat, sensor_of
from redan.data.raw_table import RawTable

# The features that may be text. Hexadecimal flags are so even where they look like numbers.
_HEXADECIMAL = ("tcp.tcp_flags_ts", "tcp.tcp_flags_tc")
TEXT = ("proto", "pr", "action", "flg", "flags", *_HEXADECIMAL)


def read_events(source: str, chunks: Iterable[bytes]) -> Iterator[RawTable]:
    """The flow events of Suricata's eve.json."""
    parser = LogParser(source, strict=False)
    for batch in (batch for chunk in chunks for batch in parser.feed(chunk)):
        is_flow = batch.cells["event_type"].eq_missing("flow")
        if broken := batch.without_fillers((~is_flow).arg_true().to_list()):
            raise InputError(
                f"{source}, line {batch.lines[broken[0]]}, is not an event in JSON. Complete or delete it."
            )
        frame = batch.cells.filter(is_flow).with_columns(pl.col(EVE_NUMBERS).cast(pl.Float64, strict=False))
        yield replace(RawTable.of_frame(source, frame), lines=batch.lines[is_flow.to_numpy()])


def without_fillers(sensor: SensorFormat | None, chunks: Iterable[bytes]) -> Iterable[bytes]:
    """The text with an empty line for each that the sensor writes among its flows."""
    if sensor is None or (filler := sensor.filler) is None:
        return chunks
    return (b"\n".join(b"" if filler.search(line) else line for line in text.split(b"\n")) for text in chunks)


def matches(name: str, raw: RawTable) -> bool:
    """Whether these are the records of the sensor of this name."""
    sensor = sensor_of(raw.columns)
    return sensor is not None and sensor.name == name


def prepare(raw: RawTable, from_file: bool) -> PreparedFlows:
    """Choose the features, which keep the input's order, and read the flows' times."""
    sensor = sensor_of(raw.columns)
    assert sensor is not None
    keys = set(map(roles.key, sensor.features))
    features = tuple(name for name in raw.columns if roles.key(name) in keys)
    raw = with_text_as_numbers(raw, (name for name in features if name.lower() not in TEXT)).spill(
        _HEXADECIMAL
    )
    return PreparedFlows(raw, features).with_origin(sensor.columns.get("ts"), sensor.columns.get("source"))
