"""Connection records: the one schema, whether a sensor logged them or Redan simulated them.

Fields and states mean what they do in Zeek's conn.log. An unset duration or count is 0.
"""

import ipaddress
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# A structured array, of `CONNECTION` unless its user says otherwise.
Records: TypeAlias = NDArray[np.void]
# A number that holds for every record, or an array with one for each.
OneOrEach: TypeAlias = Any

# The values of a record's "label".
SCAN, BENIGN, UNLABELLED = 1, 0, -1

AMOUNTS = (
    "duration",
    "missed_bytes",
    "orig_bytes",
    "resp_bytes",
    "orig_pkts",
    "resp_pkts",
    "orig_ip_bytes",
    "resp_ip_bytes",
)
CONNECTION = np.dtype(
    [
        ("ts", "f8"),  # The first packet, in seconds since 1970.
        # The low and the high half of an IPv6 address. For IPv4, `address` gives the one and the other is 0.
        ("source", "i8"),
        ("source_high", "i8"),
        ("target", "i8"),
        ("target_high", "i8"),
        *((name, "f4") for name in AMOUNTS),
        ("score", "f4"),  # A flow model's, where one has judged the record.
        ("source_port", "u2"),
        ("port", "u2"),
        ("history", "u2"),  # See `history_bits`.
        ("proto", "u1"),
        ("state", "u1"),
        ("service", "u1"),
        ("label", "i1"),  # No detector reads it.
        ("uid", "S24"),  # The sensor's own id of the record, if it has one.
    ],
    align=True,
)

Proto = IntEnum("Proto", "TCP UDP ICMP OTHER", start=0)
# Zeek's conn_state. The order is that of the features, and so is fixed.
ConnState = IntEnum("ConnState", "S0 REJ SF RSTO RSTR RSTRH SH OTH S1 S2 S3 RSTOS0 SHR", start=0)
# NONE is a connection whose protocol the sensor did not recognise.
Service = IntEnum("Service", "NONE DNS HTTP SSL SSH SMTP FTP DHCP NTP OTHER", start=0)
# Zeek's history: SYN, SYN-ACK, ACK, data, FIN and RST, in capitals from the originator.
_HISTORY_LETTERS = "SHADFRshadfr"
# IPv4 addresses are held as IPv6 maps them.
IPV4 = 0xFFFF << 32


def address(text: str) -> int:
    """An IPv4 address as `source` and `target` hold it. Adding 1 gives the next address."""
    return IPV4 + int(ipaddress.IPv4Address(text))


def address_text(low: int, high: int = 0) -> str:
    """An address as it is written, from its two halves."""
    found = ipaddress.IPv6Address((int(high) % 2**64) << 64 | int(low) % 2**64)
    return str(found.ipv4_mapped or found)


def history_bits(history: str) -> int:
    """Which kinds of packet each side sent, from Zeek's history. Order and repeats are dropped."""
    return sum(1 << bit for bit, letter in enumerate(_HISTORY_LETTERS) if letter in history)


def history_text(bits: int) -> str:
    """The letters that `history_bits` kept, the originator's first."""
    return "".join(letter for bit, letter in enumerate(_HISTORY_LETTERS) if bits >> bit & 1)


def as_bytes(records: Records) -> Records:
    """A view with no fields, which is copied many times quicker than field by field."""
    return records.view(np.dtype((np.void, CONNECTION.itemsize)))


def join_records(parts: Iterable[Records]) -> Records:
    """The parts as one array."""
    return np.concatenate([as_bytes(part) for part in (np.empty(0, CONNECTION), *parts)]).view(CONNECTION)


def copy_table(table: Records) -> Records:
    """A copy made as plain bytes. NumPy copies a structured array field by field, which is slow."""
    return table.view(np.uint8).copy().view(table.dtype)


def repeat_table(table: Records) -> Records:
    """The table followed by itself, copied as in `copy_table`."""
    return np.concatenate([table.view(np.uint8)] * 2).view(table.dtype)


def in_order(*parts: Records) -> Records:
    """The records by time. Ties go by their addresses and ports, so the order they came in never shows."""
    records = parts[0] if len(parts) == 1 else join_records(parts)
    return records.take(np.argsort(sort_keys(records), kind="stable"))


def sort_keys(records: Records) -> NDArray[np.complex128]:
    """The keys of `in_order`, whose real part is the time."""
    addresses = records["source"] * 31 + records["target"]
    checksum = (addresses * 64 + records["state"] * 4 + records["proto"]) % 1_000_003
    # Complex numbers sort by their real part and then by their imaginary one, far quicker than `np.lexsort`.
    key = np.empty(len(records), np.complex128)
    key.real = records["ts"]
    key.imag = (checksum * 2**16 + records["port"]) * 2**16 + records["source_port"]
    return key
