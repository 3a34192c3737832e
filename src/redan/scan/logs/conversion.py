"""Connection records from the columns of a log of Zeek, TON_IoT or Argus."""

from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from redan.core.arrays import Bools
from redan.core.errors import InputError, listing
from redan.data import roles
from redan.data.cells import MISSING
from redan.data.flows.argus import EXPORT_COMMAND
from redan.data.flows.records import seconds
from redan.scan.logs import argus, cells
from redan.scan.records import (
    AMOUNTS,
    CONNECTION,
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
    "orig_bytes": ("orig_bytes", "src_bytes"),
    "resp_bytes": ("resp_bytes", "dst_bytes"),
    "orig_pkts": ("orig_pkts", "src_pkts"),
    "resp_pkts": ("resp_pkts", "dst_pkts"),
    "orig_ip_bytes": ("orig_ip_bytes", "src_ip_bytes"),
    "resp_ip_bytes": ("resp_ip_bytes", "dst_ip_bytes"),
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
    **dict.fromkeys(("icmp", "1", "ipv6-icmp"), Proto.ICMP),
}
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
        remedy = "Give Zeek's conn.log, Argus flows or a TON_IoT network table."
    if absent:
        raise InputError(f"{source} is not a connection log: it lacks {listing(absent)}. {remedy}")
    return found


def to_records(columns: Mapping[str, pl.Series], source: str) -> tuple[Records, Bools]:
    """A record for each row of `columns`, which are by field, and which of the rows could be read."""
    records = np.zeros(len(columns["ts"]), CONNECTION)
    records["label"] = UNLABELLED
    ts = records["ts"] = seconds(columns["ts"]).to_numpy()
    readable = (ts >= 0) & (ts < _LATEST_TIME)
    for end in ("source", "target"):
        records[f"{end}_high"], records[end], valid = cells.addresses(columns[end])
        readable &= valid
    records["proto"] = cells.encode(columns["proto"], lambda text: _PROTOCOLS.get(text.lower(), Proto.OTHER))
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


def _service(text: str) -> Service:
    """The service for Zeek's list of those that it recognised. Of several, the first in `Service` counts."""
    if text.lower() in MISSING:
        return Service.NONE
    return min(Service.__members__.get(name, Service.OTHER) for name in text.upper().split(","))
