"""The record that a sensor writes for one probe, given a standard TCP stack and a filter that drops."""

from enum import IntEnum

import numpy as np

from redan.scan.records import CONNECTION, SCAN, ConnState, OneOrEach, Records, Service, address, history_bits

# The kinds of probe, named for their TCP flags, and the states of a target's port.
Probe = IntEnum("Probe", "SYN SYN_ACK FIN NULL XMAS", start=0)
Port = IntEnum("Port", "OPEN CLOSED FILTERED", start=0)
# The payloads of the scanner in "Adversarial RL for Port-Scan Evasion", in bytes.
PAYLOADS = (0, 64, 256, 512, 1024)
# The shares of open, closed and filtered ports on a simulated target.
PORT_SHARES = (0.1, 0.7, 0.2)
SCANNER = address("203.0.113.10")
TARGET = address("10.0.0.10")
# In bytes: IP and TCP headers without options, and with the timestamps that ordinary connections carry.
_BARE_HEADERS = 40
_USUAL_HEADERS = 52
_SEGMENT_BYTES = 1448
# For an open, a closed and a filtered port: Zeek's state and history, and the packets sent and received.
_FIN_OUTCOMES = (("SH", "F", 1, 0), ("RSTR", "Fr", 1, 1), ("SH", "F", 1, 0))
OUTCOMES = {
    Probe.SYN: (("RSTO", "ShR", 2, 1), ("REJ", "Sr", 1, 1), ("S0", "S", 1, 0)),
    Probe.SYN_ACK: (("REJ", "Hr", 1, 1), ("REJ", "Hr", 1, 1), ("OTH", "H", 1, 0)),
    Probe.FIN: _FIN_OUTCOMES,
    Probe.NULL: (("OTH", "", 1, 0), ("RSTRH", "r", 1, 1), ("OTH", "", 1, 0)),
    Probe.XMAS: _FIN_OUTCOMES,
}


def _templates() -> Records:
    """A record for each kind of probe and state of port, at position `kind * len(Port) + state`."""
    table = np.zeros((len(Probe), len(Port)), CONNECTION)
    for kind, outcomes in OUTCOMES.items():
        for record, (state, history, sent, received) in zip(table[kind], outcomes, strict=True):
            syn_ack_options = 4 if "h" in history else 0
            record["state"] = ConnState[state]
            record["history"] = history_bits(history)
            record["orig_pkts"] = sent
            record["resp_pkts"] = received
            record["orig_ip_bytes"] = _BARE_HEADERS * sent
            record["resp_ip_bytes"] = _BARE_HEADERS * received + syn_ack_options
    table["label"] = SCAN
    return table.ravel()


_TEMPLATES = _templates()
_DATA_SENT = np.uint16(history_bits("D"))
_DATA_RECEIVED = np.uint16(history_bits("d"))


def probe(
    kind: OneOrEach,
    port_state: OneOrEach,
    payload: OneOrEach = 0,
    *,
    ts: OneOrEach,
    port: OneOrEach,
    source: OneOrEach = SCANNER,
    target: OneOrEach = TARGET,
    source_port: OneOrEach = 40_000,
    rtt: OneOrEach = 0.0005,
) -> Records:
    """The records of probes of a `Probe` kind on ports in a `Port` state: one for each `ts`."""
    records = _TEMPLATES.take(np.full(np.size(ts), kind * len(Port) + port_state))
    records["ts"] = ts
    records["source"], records["source_port"] = source, source_port
    records["target"], records["port"] = target, port
    # With no reply no time elapses, and Zeek then leaves the payload's size unset.
    replies = records["resp_pkts"]
    records["duration"] = rtt * replies
    records["orig_bytes"] = payload * replies
    records["orig_ip_bytes"] += payload
    records["history"] |= _DATA_SENT * ((kind == int(Probe.NULL)) & (payload > 0))
    return records


def connection(
    *,
    ts: OneOrEach,
    port: OneOrEach,
    source: OneOrEach = SCANNER,
    target: OneOrEach = TARGET,
    source_port: OneOrEach = 40_000,
    sent: OneOrEach = 300,
    received: OneOrEach = 2_000,
    duration: OneOrEach = 0.05,
    service: OneOrEach = Service.NONE,
) -> Records:
    """The records of whole TCP connections, labelled benign. `sent` and `received` are bytes of payload."""
    records = np.zeros(np.size(ts), CONNECTION)
    records["ts"] = ts
    records["source"], records["source_port"] = source, source_port
    records["target"], records["port"] = target, port
    records["duration"] = duration
    records["service"] = service
    records["state"] = ConnState.SF
    records["history"] = history_bits("ShAaFf") + _DATA_SENT * (sent > 0) + _DATA_RECEIVED * (received > 0)
    # Each side sends its packets of opening and closing, its data, and an ACK for every two segments it gets.
    for side, own_bytes, other_bytes, control in (("orig", sent, received, 4), ("resp", received, sent, 2)):
        packets = control + np.ceil(own_bytes / _SEGMENT_BYTES) + other_bytes // (2 * _SEGMENT_BYTES)
        records[f"{side}_bytes"] = own_bytes
        records[f"{side}_pkts"] = packets
        # A SYN has 8 more bytes of options.
        records[f"{side}_ip_bytes"] = own_bytes + _USUAL_HEADERS * packets + 8
    return records
