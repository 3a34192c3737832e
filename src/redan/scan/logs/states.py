"""Zeek's view of a connection, worked out from the TCP flags and the sizes that other sensors record.

Until `complete` is called, a record's "history" holds those flags: the originator's in the low byte.
"""

from collections.abc import Iterable
from functools import cache

import numpy as np

from redan.data.flows.sensors import (
    ACK,
    PSH,
    RST,
    SIDES,
    SYN,
    TCP_HEADERS,
    UDP_HEADERS,
    SensorFormat,
    letters_of_bits,
)
from redan.scan.records import ConnState, Proto, Records, history_bits

# Bytes of IPv4 and transport headers: with TCP's timestamps, and with the usual options of a SYN.
_ACK_HEADERS, SYN_HEADERS = 52, 60
_IPV6_EXTRA = 20
# Ethernet pads a shorter packet to this size.
_SMALLEST_IN_FRAME = 46
# The fewest packets from each side of a connection that is opened and closed. A probe takes fewer from one.
_CONVERSATION_PACKETS = [[3], [2]]


def history_of(flags: str) -> str:
    """Zeek's history letters for TCP flags written as `SR_SA`: all that each side ever set."""
    originator, _, responder = flags.partition("_")
    # An originator that only ever sent a SYN-ACK was answering a SYN that the sensor did not see.
    is_answering = "S" not in responder and set(originator) <= set("SAEC")
    return _side_history(originator, is_answering) + _side_history(responder, is_answering=True).lower()


def _side_history(flags: str, is_answering: bool) -> str:
    letters = ""
    if "S" in flags:
        letters += "H" if "A" in flags and is_answering else "S"
    # A reset and a SYN-ACK carry an ACK of their own, which Zeek does not count as one.
    if "A" in flags and not set(flags) <= set("RASEC" if is_answering else "RA"):
        letters += "A"
    # An Xmas probe sets PSH and URG with no data.
    if "P" in flags and "U" not in flags:
        letters += "D"
    return letters + "".join(flag for flag in "FR" if flag in flags)


def tcp_state(history: str) -> ConnState:
    """The state that Zeek gives a connection with these packets, as its `conn_state` function decides it."""
    seen = set(history)
    answered = bool(seen & set("sh"))
    if seen >= set("Ff"):
        return ConnState.SF
    if "r" in seen:
        refused = seen & set("SH") and not answered and not seen & set("Dd") and "F" not in seen
        if refused or ("R" in seen and not seen & set("Dd")):
            return ConnState.REJ
        return ConnState.RSTR if seen & set("SHFR") else ConnState.RSTRH
    if "R" in seen:
        return (
            ConnState.RSTO if answered or "f" in seen else ConnState.RSTOS0 if "S" in seen else ConnState.OTH
        )
    if "F" in seen:
        return ConnState.S2 if answered else ConnState.SH
    if "f" in seen:
        return ConnState.S3 if "S" in seen else ConnState.SHR
    if "S" in seen and (answered or not seen & set("ad")):
        return ConnState.S1 if answered else ConnState.S0
    return ConnState.OTH


@cache
def _history_and_state(flags: int) -> tuple[int, int]:
    history = history_of(f"{letters_of_bits(flags % 256)}_{letters_of_bits(flags >> 8)}")
    return history_bits(history), tcp_state(history)


def complete(records: Records, without_payload: Iterable[str]) -> None:
    """Fill in, in place, the history, the state, and the payload of the sides that are `without_payload`."""
    is_tcp, is_udp = records["proto"] == Proto.TCP, records["proto"] == Proto.UDP
    distinct, which = np.unique(records["history"], return_inverse=True)
    found = np.array([_history_and_state(flags) for flags in distinct.tolist()], int).reshape(-1, 2)
    history = np.where(is_tcp, found[which, 0], 0)
    for side, data_bit in zip(SIDES, map(history_bits, "Dd"), strict=True):
        packets = records[f"{side}_pkts"]
        history |= np.where(is_udp & (packets > 0), data_bit, 0)
        if side in without_payload:
            payload = records[f"{side}_ip_bytes"] - np.where(is_tcp, TCP_HEADERS, UDP_HEADERS) * packets
            records[f"{side}_bytes"] = np.where(history & data_bit, np.maximum(payload, 1), 0)
    records["history"] = history
    udp_states = np.where(records["resp_pkts"] > 0, ConnState.SF, ConnState.S0)
    udp_states[records["orig_pkts"] == 0] = ConnState.SHR
    records["state"] = np.select([is_tcp, is_udp], [found[which, 1], udp_states], ConnState.OTH)


def infer_flags(records: Records, sensor: SensorFormat) -> None:
    """Add, in place, the flags that the sensor does not record, as far as the packets' sizes show them."""
    packets = np.array([records[f"{side}_pkts"] for side in SIDES])
    sizes = np.array([records[f"{side}_ip_bytes"] for side in SIDES])
    sizes -= _IPV6_EXTRA * (records["source_high"] != 0) * packets
    flags = np.array([records["history"] % 256, records["history"] >> 8], int)
    plain = _SMALLEST_IN_FRAME if sensor.sizes == "frames" else TCP_HEADERS
    refuses = (sizes[1] <= plain * packets[1]) & (packets[0] <= packets[1])
    talks = (sizes > SYN_HEADERS * packets).any(axis=0)
    talks |= (packets >= _CONVERSATION_PACKETS).all(axis=0) & ~refuses
    # The retries of a SYN are all of one size, and one side of a conversation is not.
    talks |= (packets[1] == 0) & (packets[0] > 2) & (sizes[0] % np.maximum(packets[0], 1) > 0)
    has_data = sizes > _ACK_HEADERS * packets + (SYN_HEADERS - _ACK_HEADERS)
    in_conversation = talks * (ACK | PSH * has_data)
    if sensor.columns.keys().isdisjoint({"orig_flags", "orig_syn"}):
        flags[0] = SYN | RST * (~talks & (packets[0] > packets[1]) & (packets[1] > 0))
    elif sensor.omits_ack:
        flags |= ACK * (flags & (SYN | RST) == 0)
    # Suricata, too, writes no flags for a connection that it picks up midstream.
    flags |= in_conversation * (sensor.omits_ack | (flags[0] & ~SYN == 0))
    if sensor.columns.keys().isdisjoint({"resp_flags", "resp_syn"}):
        is_unknown = flags[1] & ~(ACK | PSH) == 0
        # An open port answers with SYN and ACK, and a closed one with a reset.
        answer = np.where(refuses & ~talks, RST | ACK, SYN | in_conversation[1] | ACK)
        flags[1] = np.where(is_unknown & (flags[0] & SYN != 0), answer, flags[1])
    flags *= packets > 0
    records["history"] = flags[0] | flags[1] << 8
