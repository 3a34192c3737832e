"""Zeek's view of a connection, worked out from Argus's: history, state, and packets and bytes each way."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from redan.core.arrays import Floats
from redan.core.errors import InputError
from redan.data.cells import to_text
from redan.data.flows.argus import EXPORT_COMMAND
from redan.scan.logs.cells import encode
from redan.scan.records import ConnState, Proto, Records, history_bits

# What `ra` prints for a TCP connection's state unless it is asked for the flags.
_STATE_SUMMARIES = {"CON", "EST", "FIN", "RST", "REQ", "ACC", "CLO"}
# In bytes. Argus counts whole Ethernet frames.
_ETHERNET_HEADER, _SMALLEST_FRAME, _LARGEST_FRAME = 14, 42, 1514
_TCP_HEADERS, _UDP_HEADERS = 40, 28


def argus_history(flags: str) -> str:
    """Zeek's history letters for Argus's TCP flags, such as `SR_SA`: all that each side ever set."""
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


def complete_records(records: Records, flags: pl.Series, totals: Mapping[str, Floats], source: str) -> None:
    """Fill in, in place, the fields that Argus does not give as Zeek does.

    `flags` is its State column. Packets and payload each way are estimated unless `totals` has them.
    """
    is_tcp, is_udp = records["proto"] == Proto.TCP, records["proto"] == Proto.UDP
    if summaries := _STATE_SUMMARIES.intersection(to_text(flags).filter(is_tcp).unique().str.strip_chars()):
        raise InputError(
            f"{source} gives TCP states such as {min(summaries)!r}, which hide who reset or answered. "
            f"Export the flags with: {EXPORT_COMMAND}"
        )
    sent = totals["orig_frame_bytes"]
    received = np.maximum(totals["frame_bytes"] - sent, 0)
    if "orig_pkts" not in totals:
        records["orig_pkts"] = _estimate_packets_sent(totals["packets"], sent, received)
    records["resp_pkts"] = np.maximum(totals["packets"] - records["orig_pkts"], 0)

    history = np.where(is_tcp, encode(flags, lambda text: history_bits(argus_history(text))), 0)
    for side, frame_bytes, data_letter in (("orig", sent, "D"), ("resp", received, "d")):
        packets = records[f"{side}_pkts"]
        data_bit = history_bits(data_letter)
        ip_bytes = records[f"{side}_ip_bytes"] = np.maximum(frame_bytes - _ETHERNET_HEADER * packets, 0)
        history |= np.where(is_udp & (packets > 0), data_bit, 0)
        if f"{side}_bytes" not in totals:
            payload = np.maximum(ip_bytes - np.where(is_tcp, _TCP_HEADERS, _UDP_HEADERS) * packets, 1)
            records[f"{side}_bytes"] = np.where(history & data_bit, payload, 0)
    # Zeek leaves the payload's size unset where no time elapsed.
    records["orig_bytes"][records["duration"] == 0] = 0
    records["history"] = history

    tcp_states = encode(flags, lambda text: tcp_state(argus_history(text)))
    udp_states = np.select([sent == 0, received > 0], [ConnState.SHR, ConnState.SF], ConnState.S0)
    records["state"] = np.select([is_tcp, is_udp], [tcp_states, udp_states], ConnState.OTH)


def _estimate_packets_sent(packets: Floats, sent: Floats, received: Floats) -> Floats:
    """The originator's share of the packets: half, as far as the bytes each way and the frame sizes allow."""
    fewest = packets - received // _SMALLEST_FRAME
    most = packets - np.ceil(received / _LARGEST_FRAME)
    half = np.clip(np.ceil(packets / 2), fewest, most)
    return np.clip(np.minimum(half, sent // _SMALLEST_FRAME), sent > 0, packets - (received > 0))
