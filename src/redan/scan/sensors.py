"""Connection records from the columns of Zeek, TON_IoT and Argus."""

import socket
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core import jit
from redan.core.arrays import Bools, Floats, Ints
from redan.core.errors import InputError, listing
from redan.data import roles
from redan.data.cells import MISSING, to_text
from redan.data.flows.records import seconds
from redan.scan.records import AMOUNTS, CONNECTION, IPV4, Proto, Records, Service, State, history_bits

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
_ARGUS = {
    "flags": ("State",),
    "packets": ("TotPkts",),
    "frames": ("TotBytes",),
    "orig_frames": ("SrcBytes",),
    "orig_bytes": ("SAppBytes",),
    "resp_bytes": ("DAppBytes",),
}
_NEEDED = ("ts", "source", "target", "source_port", "port", "proto")
_PROTOS = {
    "tcp": 0,
    "udp": 1,
    "icmp": 2,
    "ipv6-icmp": 2,
    "rtp": 1,
    "rtcp": 1,
    "udt": 1,
    "6": 0,
    "17": 1,
    "1": 2,
}
_SUMMARIES = {"CON", "EST", "FIN", "RST", "REQ", "ACC", "CLO"}
_ETHERNET, _LARGEST = 14, 1e15
# Years 1970 to 2255: microseconds in this range are exact as floats.
_LATEST = 9e9


def fields_in(columns: Iterable[str], source: str) -> dict[str, str]:
    """For each field that is there, its column."""
    present = {roles.key(column): column for column in columns}
    argus = roles.key("SrcAddr") in present
    names = FIELDS | _ARGUS if argus else FIELDS
    found = {field: present[key] for field in names for key in map(roles.key, names[field]) if key in present}
    needed = (*_NEEDED, *(list(_ARGUS)[:4] if argus else ("state", "resp_pkts")))
    if lacking := [names[field][-argus] for field in needed if field not in found]:
        raise InputError(
            f"{source} is not a connection log: it lacks {listing(lacking)}. "
            "Give Zeek's conn.log, Argus flows or a TON_IoT network table."
        )
    return found


def converted(columns: Mapping[str, pl.Series], source: str) -> tuple[Records, Bools]:
    """A record for each row of the fields' columns, and which of them could be read."""
    records = np.zeros(len(columns["ts"]), CONNECTION)
    ts = records["ts"] = seconds(columns["ts"]).to_numpy()
    readable = (ts >= 0) & (ts < _LATEST)
    for end in ("source", "target"):
        records[f"{end}_high"], records[end], known = _addresses(columns[end])
        readable &= known
    records["proto"] = _coded(columns["proto"], lambda text: _PROTOS.get(text.lower(), Proto.OTHER))
    for name in ("source_port", "port"):
        port = _numbers(columns[name])
        known = (port >= 0) & (port < 2**16) & (port == np.floor(port))
        records[name] = np.where(known, port, 0)
        readable &= known | (records["proto"] > Proto.UDP)
    amounts = {}
    for name in columns.keys() & {*AMOUNTS, "packets", "frames", "orig_frames"}:
        amounts[name], known = _amounts(columns[name], whole=name != "duration")
        readable &= known
        if name in AMOUNTS:
            records[name] = amounts[name]
    if "flags" in columns:
        _complete_argus(records, columns["flags"], amounts, source)
    else:
        state = _coded(columns["state"], lambda text: State.__members__.get(text.upper(), -1))
        records["state"], readable = np.maximum(state, 0), readable & (state >= 0)
        if "history" in columns:
            records["history"] = _coded(columns["history"], history_bits)
        else:
            records["history"] = _USUAL[records["state"]] * (records["proto"] == Proto.TCP)
        if "service" in columns:
            records["service"] = _coded(columns["service"], _service)
    records["label"] = -1
    return records, readable


# Where a log has no history: whether the state says that a SYN was seen. OTH is mostly midstream traffic.
_USUAL = np.array(
    [history_bits({"OTH": "A", "SH": "", "SHR": "h", "RSTRH": ""}.get(state.name, "S")) for state in State]
)


def argus_history(flags: str) -> str:
    """Zeek's history letters for Argus's TCP flags, such as `SR_SA`: all that each side ever set."""
    ours, _, theirs = flags.partition("_")
    letters = []
    for own, answering in ((ours, "S" not in theirs and set(ours) <= set("SAEC")), (theirs, True)):
        syn = ("H" if "A" in own and answering else "S") if "S" in own else ""
        # An Xmas probe sets PSH and URG with no data, and a reset or a SYN-ACK carries its own ACK.
        data, ack = (
            "P" in own and "U" not in own,
            "A" in own and not set(own) <= set("RA" + "SEC" * answering),
        )
        letters.append(syn + "A" * ack + "D" * data + "F" * ("F" in own) + "R" * ("R" in own))
    return letters[0] + letters[1].lower()


def tcp_state(history: str) -> State:
    """The state that Zeek gives a connection with these packets, as its `conn_state` function decides it."""
    seen = set(history)
    answered = bool(seen & set("sh"))
    if seen >= set("Ff"):
        return State.SF
    if "r" in seen:
        refused = seen & set("SH") and not answered and not seen & set("Dd") and "F" not in seen
        if refused or ("R" in seen and not seen & set("Dd")):
            return State.REJ
        return State.RSTR if seen & set("SHFR") else State.RSTRH
    if "R" in seen:
        return State.RSTO if answered or "f" in seen else State.RSTOS0 if "S" in seen else State.OTH
    if "F" in seen:
        return State.S2 if answered else State.SH
    if "f" in seen:
        return State.S3 if "S" in seen else State.SHR
    if "S" in seen and (answered or not seen & set("ad")):
        return State.S1 if answered else State.S0
    return State.OTH


def _complete_argus(records: Records, flags: pl.Series, amounts: Mapping[str, Floats], source: str) -> None:
    tcp, udp = records["proto"] == Proto.TCP, records["proto"] == Proto.UDP
    if odd := _SUMMARIES.intersection(to_text(flags).filter(tcp).unique().str.strip_chars()):
        raise InputError(
            f"{source} gives TCP states such as {min(odd)!r}, which hide who reset or answered. "
            "Export the flags with: ra -n -Z b"
        )
    total, sent = amounts["packets"], amounts["orig_frames"]
    received = np.maximum(amounts["frames"] - sent, 0)
    if "orig_pkts" not in amounts:
        # Packets are shared evenly, as far as the smallest and the largest frame allow.
        half = np.clip(np.ceil(total / 2), total - received // 42, total - np.ceil(received / 1514))
        records["orig_pkts"] = np.clip(np.minimum(half, sent // 42), sent > 0, total - (received > 0))
    records["resp_pkts"] = np.maximum(total - records["orig_pkts"], 0)
    history = _coded(flags, lambda text: history_bits(argus_history(text)))
    for side, frames, letter in (("orig", sent, "D"), ("resp", received, "d")):
        packets, bit = records[f"{side}_pkts"], history_bits(letter)
        size = records[f"{side}_ip_bytes"] = np.maximum(frames - _ETHERNET * packets, 0)
        history = np.where(
            tcp, history, history & ~history_bits("SHAFRshafr") & ~bit | bit * udp * (packets > 0)
        )
        if f"{side}_bytes" not in amounts:
            payload = np.maximum(size - np.where(tcp, 40, 28) * packets, 1)
            records[f"{side}_bytes"] = payload * (history & bit != 0)
    # Zeek leaves the payload's size unset where no time elapsed.
    records["orig_bytes"] *= records["duration"] > 0
    records["history"] = history
    states = _coded(flags, lambda text: tcp_state(argus_history(text)))
    answered = np.where(sent == 0, State.SHR, np.where(received > 0, State.SF, State.S0))
    records["state"] = np.where(tcp, states, np.where(udp, answered, State.OTH))


def _service(text: str) -> int:
    named = (Service.__members__.get(name, Service.OTHER) for name in text.upper().split(","))
    return Service.NONE if text.lower() in MISSING else min(named)


def _coded(column: pl.Series, code: Callable[[str], int]) -> NDArray[Any]:
    """Each cell's code, worked out once for each distinct text. An unset cell is the empty text."""
    column = to_text(column).fill_null("")
    distinct = column.unique()
    codes = [int(code("" if text.strip() in ("-", "(empty)") else text.strip())) for text in distinct]
    return column.replace_strict(distinct, codes, return_dtype=pl.Int32).to_numpy()


def _numbers(column: pl.Series) -> Floats:
    """NaN where a cell is no number."""
    numbers = column.cast(pl.Float64, strict=False)
    if column.dtype == pl.String and numbers.has_nulls():
        numbers = numbers.fill_null(column.str.strip_chars().cast(pl.Float64, strict=False))
    return numbers.to_numpy()


def _amounts(column: pl.Series, whole: bool) -> tuple[Floats, Bools]:
    """The amounts, 0 where unset, and which cells are amounts or unset."""
    numbers = _numbers(column)
    # To the microsecond, as Zeek's TSV has it and its JSON has not.
    amounts = np.minimum(np.fmax(numbers, 0), _LARGEST).round(6)
    known = amounts == np.floor(amounts) if whole else np.ones(len(amounts), bool)
    if column.dtype == pl.String and (unread := np.isnan(numbers)).any():
        known[unread] = _coded(column.filter(unread), lambda text: text.lower() in MISSING)
    return amounts, known


def _addresses(column: pl.Series) -> tuple[Ints, Ints, Bools]:
    """The high and the low halves, and which cells are addresses."""
    texts = to_text(column).fill_null("").str.strip_chars()
    joined = np.frombuffer(texts.str.join("").item().encode(), np.uint8)
    low = _dotted(joined, np.cumsum(texts.str.len_bytes().to_numpy(), dtype=np.int64))
    high, known = np.zeros_like(low), low >= 0
    low += IPV4
    if len(others := np.flatnonzero(~known)):
        packed = list(map(_ipv6, texts.gather(others)))
        known[others] = list(map(bool, packed))
        halves = np.frombuffer(b"".join(packed), ">i8")
        high[others[known[others]]], low[others[known[others]]] = halves[::2], halves[1::2]
    return high, low, known


def _ipv6(text: str) -> bytes:
    try:
        return socket.inet_pton(socket.AF_INET6, text)
    except (OSError, ValueError):
        return b""


@jit.kernel
def _dotted(text: NDArray[np.uint8], ends: Ints) -> Ints:
    """The IPv4 addresses that are written end to end in `text`; -1 for a cell that is something else."""
    values = np.empty(len(ends), np.int64)
    for row in range(len(ends)):
        value, part, dots = 0, -1, 0
        for at in range(ends[row - 1] if row else 0, ends[row]):
            if 48 <= text[at] <= 57 and part <= 25:
                part = 10 * max(part, 0) + text[at] - 48
            elif text[at] == 46 and 0 <= part <= 255:
                value, part, dots = value * 256 + part, -1, dots + 1
            else:
                dots = 4
        values[row] = value * 256 + part if dots == 3 and 0 <= part <= 255 else -1
    return values
