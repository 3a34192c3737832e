"""The sensors and published tables whose records are counts each way: which column holds which field."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from redan.data import roles

SIDES = ("orig", "resp")
# TCP's flags, from the lowest bit.
FLAGS = ("fin", "syn", "rst", "psh", "ack", "urg", "ece", "cwr")
FIN, SYN, RST, PSH, ACK = 1, 2, 4, 8, 16
_FLAG_LETTERS = "FSRPAUEC"
# A side's flags are either all that it set, or a count of its packets for each flag.
_OF_A_SIDE = ("pkts", "bytes", "flags", *FLAGS)
FIELDS = (
    *("ts", "end", "duration", "uid", "source", "target", "source_port", "port", "proto"),
    *(f"{side}_{name}" for side in SIDES for name in _OF_A_SIDE),
)
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6}
# In bytes, for IPv4 with no options. The last two include the IP header.
ETHERNET_HEADER, IP_HEADER, UDP_HEADERS, TCP_HEADERS = 14, 20, 28, 40


@dataclass(frozen=True, kw_only=True)
class SensorFormat:
    """How one sensor writes a flow."""

    # Also the name of its rules preset.
    name: str
    # The column of each of `FIELDS` that it has. Case and punctuation do not count.
    columns: Mapping[str, str]
    # What its counts of bytes include.
    sizes: Literal["payload", "ip", "frames"] = "ip"
    # The unit of its duration.
    time_unit: Literal["s", "ms", "us"] = "s"
    # Whether each direction of a connection has a record of its own.
    one_way: bool = False
    hexadecimal_flags: bool = False
    # Whether its flags leave out PSH, and ACK but for that of a SYN-ACK.
    omits_ack: bool = False
    # The lines that it writes among its flows.
    filler: re.Pattern[bytes] | None = None
    # A table's features. With none, its columns are chosen as those of any other table are.
    features: tuple[str, ...] = ()
    # Whether the user wrote it.
    is_mapping: bool = False

    def in_spelling_of(self, header: Iterable[str]) -> Self:
        """The sensor with only the columns that the header has, as it spells them."""
        present = {roles.key(name): name for name in header}
        keys = {name: roles.key(column) for name, column in self.columns.items()}
        return replace(self, columns={name: present[key] for name, key in keys.items() if key in present})

    def flag_bits(self, text: str) -> int:
        """TCP flags that are written as a number or as letters, such as `...AP.SF`."""
        try:
            is_hexadecimal = self.hexadecimal_flags or text.startswith("0x")
            return int(text.removesuffix(".0"), 16 if is_hexadecimal else 10) % 256
        except ValueError:
            return bits_of_letters(text.upper())


def bits_of_letters(letters: str) -> int:
    """TCP flags as bits, from their initials."""
    return sum(1 << bit for bit, letter in enumerate(_FLAG_LETTERS) if letter in letters)


def letters_of_bits(bits: int) -> str:
    """The initials of TCP flags."""
    return "".join(letter for bit, letter in enumerate(_FLAG_LETTERS) if bits >> bit & 1)


def _ends(source: str, source_port: str, target: str, port: str, proto: str) -> dict[str, str]:
    return {"source": source, "source_port": source_port, "target": target, "port": port, "proto": proto}


def _each_way(name: str, orig: str, resp: str) -> dict[str, str]:
    return {f"orig_{name}": orig, f"resp_{name}": resp}


SURICATA = SensorFormat(
    name="suricata",
    columns={"ts": "flow.start", "end": "flow.end", "duration": "flow.age", "uid": "flow_id"}
    | _ends("src_ip", "src_port", "dest_ip", "dest_port", "proto")
    | _each_way("pkts", "flow.pkts_toserver", "flow.pkts_toclient")
    | _each_way("bytes", "flow.bytes_toserver", "flow.bytes_toclient")
    | _each_way("flags", "tcp.tcp_flags_ts", "tcp.tcp_flags_tc"),
    sizes="frames",
    hexadecimal_flags=True,
    filler=re.compile(rb'"event_type": ?"(?!flow")\w+"'),
    features=(
        *("flow.age", "flow.pkts_toserver", "flow.pkts_toclient", "flow.bytes_toserver"),
        *("flow.bytes_toclient", "proto", "tcp.tcp_flags_ts", "tcp.tcp_flags_tc"),
    ),
)
NFDUMP = SensorFormat(
    name="nfdump",
    columns={"ts": "ts", "duration": "td", "orig_flags": "flg"}
    | _ends("sa", "sp", "da", "dp", "pr")
    | _each_way("pkts", "ipkt", "opkt")
    | _each_way("bytes", "ibyt", "obyt"),
    one_way=True,
    filler=re.compile(rb'^"?(Summary|No matching flows|flows\W+bytes\W|(\d+[", ;\t]+){5}\d+[^.:]*$)'),
    features=("td", "ipkt", "ibyt", "opkt", "obyt", "pr", "flg"),
)
# Later releases of nfdump 1.7 write fewer columns, under longer names.
NFDUMP_SHORT = replace(
    NFDUMP,
    columns={"ts": "firstSeen", "duration": "duration", "orig_flags": "flags"}
    | _ends("srcAddr", "srcPort", "dstAddr", "dstPort", "proto")
    | {"orig_pkts": "packets", "orig_bytes": "bytes"},
    features=("duration", "packets", "bytes", "proto", "flags"),
)
VPC = SensorFormat(
    name="vpc",
    columns={"ts": "start", "end": "end", "orig_flags": "tcp-flags"}
    | _ends("srcaddr", "srcport", "dstaddr", "dstport", "protocol")
    | {"orig_pkts": "packets", "orig_bytes": "bytes"},
    one_way=True,
    omits_ack=True,
    filler=re.compile(rb"NODATA|SKIPDATA"),
    features=("packets", "bytes", "protocol", "action", "tcp-flags"),
)
NFSTREAM_SCOPES = ("bidirectional", "src2dst", "dst2src")
_NFSTREAM_COUNTS = (
    *("duration_ms", "packets", "bytes", *(f"{flag}_packets" for flag in FLAGS)),
    *(f"{name}_{series}" for series in ("ps", "piat_ms") for name in ("min", "mean", "stddev", "max")),
)
NFSTREAM = SensorFormat(
    name="nfstream",
    columns={"ts": "bidirectional_first_seen_ms", "duration": "bidirectional_duration_ms", "uid": "id"}
    | _ends("src_ip", "src_port", "dst_ip", "dst_port", "protocol")
    | _each_way("pkts", "src2dst_packets", "dst2src_packets")
    | _each_way("bytes", "src2dst_bytes", "dst2src_bytes")
    | {f"orig_{flag}": f"src2dst_{flag}_packets" for flag in FLAGS}
    | {f"resp_{flag}": f"dst2src_{flag}_packets" for flag in FLAGS},
    sizes="frames",
    time_unit="ms",
    features=("protocol", *(f"{scope}_{name}" for scope in NFSTREAM_SCOPES for name in _NFSTREAM_COUNTS)),
)
NF_V2 = SensorFormat(
    name="nf-v2",
    # Only the third version of these tables has times.
    columns={"ts": "FLOW_START_MILLISECONDS", "end": "FLOW_END_MILLISECONDS"}
    | _ends("IPV4_SRC_ADDR", "L4_SRC_PORT", "IPV4_DST_ADDR", "L4_DST_PORT", "PROTOCOL")
    | _each_way("pkts", "IN_PKTS", "OUT_PKTS")
    | _each_way("bytes", "IN_BYTES", "OUT_BYTES")
    | _each_way("flags", "CLIENT_TCP_FLAGS", "SERVER_TCP_FLAGS"),
    time_unit="ms",
)
UNSW_NB15 = SensorFormat(
    name="unsw-nb15",
    columns={"ts": "Stime", "duration": "dur"}
    | _ends("srcip", "sport", "dstip", "dsport", "proto")
    | _each_way("pkts", "spkts", "dpkts")
    | _each_way("bytes", "sbytes", "dbytes"),
)
SENSORS = (SURICATA, NFDUMP, NFDUMP_SHORT, VPC, NFSTREAM, NF_V2, UNSW_NB15)
# The names that TON_IoT gives to Zeek's counts.
TON_IOT = {
    f"{side}_{count}": f"{end}_{count}"
    for side, end in zip(SIDES, ("src", "dst"), strict=True)
    for count in ("pkts", "bytes", "ip_bytes")
}
# No sensor writes so many columns, and wider tables are spared the search.
_MAX_COLUMNS = 200


def sensor_of(header: Iterable[str]) -> SensorFormat | None:
    """The sensor that writes these columns, in their spelling."""
    header = list(header)
    for sensor in SENSORS if len(header) <= _MAX_COLUMNS else ():
        # Any table may count `packets` and `bytes`, so one-way records must show more.
        signs = ("ts", "source", "target") if sensor.one_way else ("resp_pkts", "resp_bytes")
        found = sensor.in_spelling_of(header)
        if found.columns.keys() >= {"orig_pkts", "orig_bytes", *signs}:
            return found
    return None
