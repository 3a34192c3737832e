"""The record that a sensor writes for one probe, given a standard TCP stack and a filter that drops."""

from enum import IntEnum
from typing import Any

import numpy as np

from redan.scan.records import CONNECTION, Records, Service, State, address, history_bits

Probe = IntEnum("Probe", "SYN SYN_ACK FIN NULL XMAS", start=0)
Port = IntEnum("Port", "OPEN CLOSED FILTERED", start=0)
PAYLOADS = (0, 64, 256, 512, 1024)
# The shares of open, closed and filtered ports on a simulated target.
PORT_SHARES = (0.1, 0.7, 0.2)
SCANNER, TARGET = address("203.0.113.10"), address("10.0.0.10")
HEADERS = 40

# For an open, a closed and a filtered port: the state, the history, and the packets each way.
_FIN = (("SH", "F", 1, 0), ("RSTR", "Fr", 1, 1), ("SH", "F", 1, 0))
OUTCOMES = {
    Probe.SYN: (("RSTO", "ShR", 2, 1), ("REJ", "Sr", 1, 1), ("S0", "S", 1, 0)),
    Probe.SYN_ACK: (("REJ", "Hr", 1, 1), ("REJ", "Hr", 1, 1), ("OTH", "H", 1, 0)),
    Probe.FIN: _FIN,
    Probe.NULL: (("OTH", "", 1, 0), ("RSTRH", "r", 1, 1), ("OTH", "", 1, 0)),
    Probe.XMAS: _FIN,
}


def _templates() -> Records:
    table = np.zeros((len(Probe), len(Port)), CONNECTION)
    for kind, outcomes in OUTCOMES.items():
        for record, (state, history, sent, received) in zip(table[kind], outcomes, strict=True):
            record["state"], record["history"] = State[state], history_bits(history)
            record["orig_pkts"], record["orig_ip_bytes"] = sent, HEADERS * sent
            # A SYN-ACK carries four bytes of options.
            record["resp_pkts"], record["resp_ip_bytes"] = received, HEADERS * received + 4 * ("h" in history)
    table["label"] = 1
    return table.ravel()


_TEMPLATES = _templates()
_DATA = np.uint16(history_bits("D"))


def probe(
    kind: Any,
    port_state: Any,
    payload: Any = 0,
    *,
    ts: Any,
    port: Any,
    source: Any = SCANNER,
    target: Any = TARGET,
    source_port: Any = 40_000,
    rtt: Any = 0.0005,
) -> Records:
    """Records labelled as scans, one for each `ts`. Every other argument is one value, or one for each."""
    records = _TEMPLATES.take(np.full(np.size(ts), kind * len(Port) + port_state))
    records["ts"], records["source"], records["target"] = ts, source, target
    records["port"], records["source_port"] = port, source_port
    # With no answer no time elapses, and Zeek then leaves the payload's size unset.
    records["duration"], records["orig_bytes"] = rtt * records["resp_pkts"], payload * records["resp_pkts"]
    records["orig_ip_bytes"] += payload
    records["history"] |= _DATA * ((kind == int(Probe.NULL)) & (payload > 0))
    return records


def connection(
    *,
    ts: Any,
    port: Any,
    source: Any = SCANNER,
    target: Any = TARGET,
    source_port: Any = 40_000,
    sent: Any = 300,
    received: Any = 2_000,
    duration: Any = 0.05,
    service: Any = Service.NONE,
) -> Records:
    """Whole TCP connections to an open port, labelled benign: ordinary traffic, or a scanner's cover."""
    records = np.zeros(np.size(ts), CONNECTION)
    records["ts"], records["source"], records["target"] = ts, source, target
    records["port"], records["source_port"] = port, source_port
    records["duration"], records["service"], records["state"] = duration, service, State.SF
    records["history"] = history_bits("ShAaFf") + _DATA * (sent > 0) + history_bits("d") * (received > 0)
    for side, own, other, bare in (("orig", sent, received, 4), ("resp", received, sent, 2)):
        packets = bare + np.ceil(own / 1448) + other // 2896
        records[f"{side}_bytes"], records[f"{side}_pkts"] = own, packets
        records[f"{side}_ip_bytes"] = own + 52 * packets + 8
    return records
