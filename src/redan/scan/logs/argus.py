"""Packets, bytes and TCP flags each way, worked out from Argus's totals and state."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from redan.core.arrays import Floats
from redan.core.errors import InputError
from redan.data.cells import to_text
from redan.data.flows.argus import EXPORT_COMMAND
from redan.data.flows.sensors import ETHERNET_HEADER, SIDES, bits_of_letters
from redan.scan.logs import states
from redan.scan.logs.cells import encode
from redan.scan.records import Proto, Records

# What `ra` prints for a TCP connection's state unless it is asked for the flags.
_STATE_SUMMARIES = {"CON", "EST", "FIN", "RST", "REQ", "ACC", "CLO"}
# In bytes. Argus counts whole Ethernet frames.
_SMALLEST_FRAME, _LARGEST_FRAME = 42, 1514


def complete_records(records: Records, flags: pl.Series, totals: Mapping[str, Floats], source: str) -> None:
    """Fill in, in place, the fields that Argus does not give as Zeek does.

    `flags` is its State column. Packets and payload each way are estimated unless `totals` has them.
    """
    is_tcp = records["proto"] == Proto.TCP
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
    for side, frame_bytes in (("orig", sent), ("resp", received)):
        records[f"{side}_ip_bytes"] = np.maximum(frame_bytes - ETHERNET_HEADER * records[f"{side}_pkts"], 0)
    records["history"] = encode(flags, _flag_bits)
    states.complete(records, without_payload=[side for side in SIDES if f"{side}_bytes" not in totals])
    # Zeek leaves the payload's size unset where no time elapsed.
    records["orig_bytes"][records["duration"] == 0] = 0


def _flag_bits(flags: str) -> int:
    originator, _, responder = flags.partition("_")
    return bits_of_letters(originator) | bits_of_letters(responder) << 8


def _estimate_packets_sent(packets: Floats, sent: Floats, received: Floats) -> Floats:
    """The originator's share of the packets: half, as far as the bytes each way and the frame sizes allow."""
    fewest = packets - received // _SMALLEST_FRAME
    most = packets - np.ceil(received / _LARGEST_FRAME)
    half = np.clip(np.ceil(packets / 2), fewest, most)
    return np.clip(np.minimum(half, sent // _SMALLEST_FRAME), sent > 0, packets - (received > 0))
