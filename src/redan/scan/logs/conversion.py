"""Connection records and their labels, from the columns of a log."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core.arrays import Bools
from redan.core.errors import InputError, listing, suggestion
from redan.data import roles
from redan.data.cells import to_text
from redan.data.flows.argus import EXPORT_COMMAND
from redan.data.flows.sensors import (
    ETHERNET_HEADER,
    FLAGS,
    SECONDS,
    SIDES,
    TCP_HEADERS,
    TON_IOT,
    UDP_HEADERS,
    SensorFormat,
)
from redan.data.flows.times import TimeReader
from redan.data.flows.zeek import LABEL_JOINT
from redan.data.labels import Labels, fold
from redan.data.values import MISSING
from redan.scan.logs import argus, cells
from redan.scan.records import (
    AMOUNTS,
    BENIGN,
    CONNECTION,
    SCAN,
    UNLABELLED,
    ConnState,
    Proto,
    Records,
    Service,
    history_bits,
)

# Each field under the names that Zeek, TON_IoT and Argus give it. Case and punctuation do not count.
FIELDS = {
    "ts": ("ts", "StartTime"),
    "uid": ("uid",),
    "source": ("id.orig_h", "src_ip", "SrcAddr"),
    "target": ("id.resp_h", "dst_ip", "DstAddr"),
    "source_port": ("id.orig_p", "src_port", "Sport"),
    "port": ("id.resp_p", "dst_port", "Dport"),
    "proto": ("proto",),
    "state": ("conn_state",),
    "service": ("service",),
    "history": ("history",),
    "duration": ("duration", "Dur"),
    "missed_bytes": ("missed_bytes",),
    **{name: (name, ton_iot) for name, ton_iot in TON_IOT.items()},
}
# Argus counts whole frames, under names that TON_IoT uses for payload.
_ARGUS_FIELDS = FIELDS | {
    "flags": ("State",),
    "packets": ("TotPkts",),
    "frame_bytes": ("TotBytes",),
    "orig_frame_bytes": ("SrcBytes",),
    "orig_bytes": ("SAppBytes",),
    "resp_bytes": ("DAppBytes",),
}
_ARGUS_TOTALS = ("packets", "frame_bytes", "orig_frame_bytes")
_REQUIRED = ("ts", "source", "target", "source_port", "port", "proto")
# Argus names some protocols that run over UDP.
_PROTOCOLS = {
    **dict.fromkeys(("tcp", "6"), Proto.TCP),
    **dict.fromkeys(("udp", "17", "rtp", "rtcp", "udt"), Proto.UDP),
    **dict.fromkeys(("icmp", "1", "ipv6-icmp", "icmp6", "58"), Proto.ICMP),
}
_SCAN_WORDS = re.compile(r"scan|recon")
_BENIGN_WORDS = re.compile(r"^(0|false|benign|normal)$|from-normal")
# The year 2255. Up to it, a time in microseconds is exact as a float.
_LATEST_TIME = 9e9
# For a log with no history, the letters that each state implies. OTH is mostly midstream traffic.
_HISTORY_OF_STATE = np.array(
    [
        history_bits({"OTH": "A", "SH": "", "SHR": "h", "RSTRH": ""}.get(state.name, "S"))
        for state in ConnState
    ]
)


def columns_by_field(header: Iterable[str], source: str) -> dict[str, str]:
    """The column of each field that the header has. A header that lacks a required field is refused."""
    present = {roles.key(column): column for column in header}
    is_argus = roles.key("SrcAddr") in present
    spellings = _ARGUS_FIELDS if is_argus else FIELDS
    found = {
        field: present[key]
        for field in spellings
        for key in map(roles.key, spellings[field])
        if key in present
    }
    if is_argus:
        absent = [
            spellings[field][-1] for field in (*_REQUIRED, "flags", *_ARGUS_TOTALS) if field not in found
        ]
        remedy = f"Export Argus's flows with: {EXPORT_COMMAND}"
    else:
        absent = [spellings[field][0] for field in (*_REQUIRED, "state", "resp_pkts") if field not in found]
        remedy = "Give a log of Zeek, Argus, Suricata, nfdump, NFStream or a VPC, or map it with --columns."
    if absent:
        raise InputError(f"{source} is not a connection log: it lacks {listing(absent)}. {remedy}")
    return found


def sensor_in(header: Iterable[str], sensor: SensorFormat, source: str) -> SensorFormat:
    """The sensor in the header's spelling. A header that lacks a required field is refused."""
    found = sensor.in_spelling_of(header)
    # A user's mapping has no column to spare.
    needed = [*_REQUIRED, *(sensor.columns if sensor.is_mapping else ())]
    if absent := dict.fromkeys(
        sensor.columns.get(name, name) for name in needed if name not in found.columns
    ):
        raise InputError(
            f"{source}, read as {sensor.name}, lacks {listing(absent)}. Finding scans takes times, "
            "addresses, ports and protocols: export those, or name their columns with --columns."
        )
    return found


def to_records(
    columns: Mapping[str, pl.Series], source: str, times: TimeReader, sensor: SensorFormat | None
) -> tuple[Records, Bools]:
    """A record for each row of `columns`, which are by field, and which of the rows could be read.

    The records of a `sensor` have its flags for their history, and still need `states.complete`.
    """
    records = np.zeros(len(columns["ts"]), CONNECTION)
    records["label"] = UNLABELLED
    ts = records["ts"] = times.seconds(columns["ts"]).to_numpy()
    readable = (ts >= 0) & (ts < _LATEST_TIME)
    for end in ("source", "target"):
        records[f"{end}_high"], records[end], valid = cells.addresses(columns[end])
        readable &= valid
    records["proto"] = cells.encode(columns["proto"], _protocol)
    if "uid" in columns:
        records["uid"] = to_text(columns["uid"]).fill_null("").cast(pl.Binary).to_numpy()
    has_no_ports = records["proto"] > Proto.UDP
    for field in ("source_port", "port"):
        port = cells.numbers(columns[field])
        valid = (port >= 0) & (port < 2**16) & (port == np.floor(port))
        records[field] = np.where(valid, port, 0)
        readable &= valid | has_no_ports
    amounts = {}
    for field in columns.keys() & {*AMOUNTS, *_ARGUS_TOTALS}:
        amounts[field], valid = cells.amounts(columns[field], whole=field != "duration")
        readable &= valid
        if field in AMOUNTS:
            records[field] = amounts[field]
    if sensor is not None:
        _fill_from_sensor(records, columns, sensor)
        if "end" in columns:
            records["duration"] = (times.seconds(columns["end"]).to_numpy() - ts).round(6)
        # A line that was cut short lacks a count, or ends before it starts.
        for field in columns.keys() & {*AMOUNTS}:
            readable &= columns[field].is_not_null().to_numpy()
        return records, readable & (records["duration"] >= 0)
    if "flags" in columns:
        argus.complete_records(records, columns["flags"], amounts, source)
        return records, readable

    state = cells.encode(columns["state"], lambda text: ConnState.__members__.get(text.upper(), -1))
    records["state"] = np.maximum(state, 0)
    readable &= state >= 0
    if "history" in columns:
        records["history"] = cells.encode(columns["history"], history_bits)
    else:
        records["history"] = np.where(records["proto"] == Proto.TCP, _HISTORY_OF_STATE[records["state"]], 0)
    if "service" in columns:
        records["service"] = cells.encode(columns["service"], _service)
    return records, readable


def _fill_from_sensor(records: Records, columns: Mapping[str, pl.Series], sensor: SensorFormat) -> None:
    """Put a sensor's duration in seconds, its sizes as those of IP packets, and its flags in the history."""
    records["duration"] *= SECONDS[sensor.time_unit]
    headers = np.where(records["proto"] == Proto.TCP, TCP_HEADERS, UDP_HEADERS)
    to_add = {"payload": headers, "ip": 0, "frames": -ETHERNET_HEADER}[sensor.sizes]
    for shift, side in zip((0, 8), SIDES, strict=True):
        records[f"{side}_ip_bytes"] = np.maximum(
            records[f"{side}_bytes"] + to_add * records[f"{side}_pkts"], 0
        )
        if f"{side}_flags" in columns:
            records["history"] |= (
                cells.encode(columns[f"{side}_flags"], sensor.flag_bits).astype("u2") << shift
            )
        for bit, flag in enumerate(FLAGS, shift):
            if f"{side}_{flag}" in columns:
                records["history"] |= (cells.numbers(columns[f"{side}_{flag}"]) > 0).astype("u2") << bit


def _protocol(text: str) -> Proto:
    return _PROTOCOLS.get(text.lower().removesuffix(".0"), Proto.OTHER)


def _service(text: str) -> Service:
    """The service for Zeek's list of those that it recognised. Of several, the first in `Service` counts."""
    if text.lower() in MISSING:
        return Service.NONE
    return min(Service.__members__.get(name, Service.OTHER) for name in text.upper().split(","))


@dataclass(frozen=True)
class LogLabelColumns:
    """Where a log keeps its labels."""

    # The labels' own names, and the columns that hold them. IoT-23 has two labels in one column.
    names: tuple[str, ...]
    columns: tuple[str, ...]
    labels: Labels

    @classmethod
    def find(cls, header: Sequence[str], labels: Labels, source: str) -> Self:
        """The column that `labels` names, or else all whose names suggest a label."""
        column_of = {name: column for column in header for name in re.split(LABEL_JOINT, column)}
        if labels.column is None:
            names = [name for name in column_of if roles.names_label(name) or name == "type"]
        elif labels.column in column_of:
            names = [labels.column]
        else:
            hint = suggestion(labels.column, column_of) or f" It has {listing(column_of)}."
            raise InputError(f"{source} has no column {labels.column!r}.{hint}")
        return cls(tuple(names), tuple(dict.fromkeys(column_of[name] for name in names)), labels)

    def classes(self, frame: pl.DataFrame) -> NDArray[np.int8]:
        """The class of each row. With no label columns, every row is benign."""
        if not self.columns:
            return np.full(frame.height, BENIGN, np.int8)
        texts = pl.DataFrame([to_text(frame[column]).fill_null("") for column in self.columns])
        joined = texts.select(pl.concat_str(pl.all(), separator="  ")).to_series()
        distinct = joined.unique()
        classes = [self._class_of([fold(part) for part in re.split(LABEL_JOINT, text)]) for text in distinct]
        return joined.replace_strict(distinct, classes, return_dtype=pl.Int8).to_numpy()

    def _class_of(self, values: list[str]) -> int:
        """The class of a row with these labels. Other attacks are neither scans nor benign."""
        if self.labels.malicious:
            is_scan = any(fold(name) in values for name in self.labels.malicious)
        else:
            is_scan = any(map(_SCAN_WORDS.search, values)) or values in (["1"], ["true"], ["malicious"])
        if is_scan:
            return SCAN
        if self.labels.benign:
            is_benign = any(fold(name) in values for name in self.labels.benign)
        else:
            is_benign = any(map(_BENIGN_WORDS.search, values))
        return BENIGN if is_benign else UNLABELLED
