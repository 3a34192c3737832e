"""Joining the one-way records of NetFlow and VPC flow logs into connections."""

import numpy as np
import polars as pl

from redan.core.arrays import Ints
from redan.data.flows.sensors import ACK, FIN, PSH, RST, SIDES, SYN, TCP_HEADERS
from redan.scan.logs.states import SYN_HEADERS
from redan.scan.records import Proto, Records, join_records

# The two directions of a connection start within this many seconds. AWS gives its times to about a minute.
JOIN_SECONDS = 60
# No record waits for its reply for more lines than this, which bounds the work and the memory.
MAX_WAITING = 2**13
# Clients' own ports start here.
_FIRST_CLIENT_PORT = 1024
_COUNTS = ("pkts", "bytes", "ip_bytes")
_ENDS = (("source", "target"), ("source_high", "target_high"), ("source_port", "port"))
# Odd multipliers that spread an endpoint's fields over 64 bits.
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F)


class Joiner:
    """Holds the latest records of a log until their replies have had time to come.

    Records come and go with their TCP flags in "history": the originator's in the low byte.
    """

    def __init__(self) -> None:
        self.waiting = join_records([])
        self._cells: pl.DataFrame | None = None

    def add(self, records: Records, cells: pl.DataFrame | None) -> None:
        """Take the next records, and their cells if those are kept."""
        _orient(records)
        if cells is not None and self._cells is not None:
            cells = pl.concat([self._cells, cells], how="diagonal_relaxed")
        self.waiting, self._cells = join_records([self.waiting, records]), cells

    def take(self, *, everything: bool) -> tuple[Records, pl.DataFrame | None]:
        """The connections that have waited long enough, in the log's order.

        With cells, the other lines of a connection stay too, as records in which no packet was sent.
        """
        records, cells = self.waiting, self._cells
        if not len(records):
            return records, cells
        ends = records["ts"] + records["duration"]
        waiting = int(np.argmax(ends > ends[-1] - JOIN_SECONDS))
        settled = len(records) if everything else max(waiting, len(records) - MAX_WAITING)
        order, starts = _groups(records)
        group = np.empty(len(records), np.int64)
        group[order] = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(records)))
        is_ready = (np.minimum.reduceat(order, starts) < settled)[group]
        self.waiting = records.take(np.flatnonzero(~is_ready))
        self._cells = None if cells is None else cells.filter(~is_ready)
        first = _originators(records, order, starts, group)
        is_first = first[group] == np.arange(len(records))
        _merge(records, order, starts, first, group)
        if cells is None:
            return records.take(np.flatnonzero(is_ready & is_first)), None
        for name in ("history", "orig_pkts", "resp_pkts"):
            records[name][~is_first] = 0
        return records.take(np.flatnonzero(is_ready)), cells.filter(is_ready)


def turn_lone_replies(records: Records) -> None:
    """Turn round, in place, what a server sent in a connection whose other direction is not recorded.

    A router that exports only incoming traffic would otherwise show each server scanning its clients' ports.
    """
    flags = records["history"]
    has_unequal_packets = records["orig_ip_bytes"] % np.maximum(records["orig_pkts"], 1) > 0
    talks = (flags & (PSH | FIN | RST) != 0) | has_unequal_packets
    is_reply = (records["proto"] == Proto.TCP) & (flags & ACK != 0) & talks
    is_reply |= (records["proto"] == Proto.UDP) & (records["source_port"] < _FIRST_CLIENT_PORT)
    is_reply &= (records["port"] >= _FIRST_CLIENT_PORT) & (records["source_port"] < records["port"])
    rows = np.flatnonzero(is_reply & (records["resp_pkts"] == 0))
    _swap_ends(records, rows)
    flags[rows] <<= 8


def _swap_ends(records: Records, rows: Ints) -> None:
    for one, other in (*_ENDS, *((f"orig_{count}", f"resp_{count}") for count in _COUNTS)):
        records[one][rows], records[other][rows] = records[other][rows], records[one][rows]


def _orient(records: Records) -> None:
    """Mend, in place, the probes that `nfdump -b` has joined. It may keep the answer's flags and ends."""
    flags = records["history"]
    is_answer = (records["resp_pkts"] > 0) & ((flags & ~np.uint16(ACK) == RST) | (flags == SYN | ACK))
    is_answer &= records["orig_ip_bytes"] <= SYN_HEADERS * records["orig_pkts"]
    _swap_ends(records, np.flatnonzero(is_answer & (records["source_port"] < records["port"])))
    withdraws = (flags == SYN | ACK) & (records["orig_pkts"] > records["resp_pkts"])
    flags[is_answer] = (flags << 8 | SYN | RST * withdraws)[is_answer]


def _groups(records: Records) -> tuple[Ints, Ints]:
    """An order in which each connection's records are adjacent, and where each connection starts in it."""
    sender, receiver = (
        sum(records[pair[end]].astype(np.int64) * mixer for pair, mixer in zip(_ENDS, _MIXERS, strict=True))
        for end in (0, 1)
    )
    key = np.minimum(sender, receiver) * _MIXERS[1] + np.maximum(sender, receiver) + records["proto"]
    order = np.lexsort((records["ts"], key))
    continues = (np.diff(key[order]) == 0) & (np.diff(records["ts"][order]) <= JOIN_SECONDS)
    return order, np.flatnonzero(np.r_[True, ~continues])


def _originators(records: Records, order: Ints, starts: Ints, group: Ints) -> Ints:
    """A record of each connection's originator. Times are too coarse to show it, so flags and ports do."""
    flags = records["history"].astype(np.int64)
    opens, only_resets = flags & (SYN | ACK) == SYN, flags & (SYN | RST) == RST
    # Where no flags are recorded: a reset has plain headers, and answers one SYN. Some scanners' SYNs are
    # plain too, but then the other side's are not, or the scanner also resets and so sends more.
    packets = records["orig_pkts"]
    options = records["orig_ip_bytes"] - TCP_HEADERS * packets
    excess = 2 * packets - np.bincount(group, packets)[group]
    is_all_plain = np.bincount(group, options)[group] == 0
    only_resets |= (flags == 0) & (options == 0) & np.where(is_all_plain, excess <= 0, excess == 0)
    rank = (2 * opens + ~only_resets) * 2**16 + records["source_port"]
    return np.maximum.reduceat((rank * len(records) + np.arange(len(records)))[order], starts) % len(records)


def _merge(records: Records, order: Ints, starts: Ints, first: Ints, group: Ints) -> None:
    """Put each connection's totals, in place, in its record `first`."""
    is_reply = np.logical_or.reduce([records[name] != records[name][first][group] for name, _ in _ENDS])
    for count in _COUNTS:
        sent, received = (records[f"{side}_{count}"] for side in SIDES)
        totals = np.where(is_reply, [received, sent], [sent, received])
        sent[first], received[first] = np.add.reduceat(totals[:, order], starts, axis=1)
    flags = np.where(is_reply, records["history"].byteswap(), records["history"])
    records["history"][first] = np.bitwise_or.reduceat(flags[order], starts)
    start = np.minimum.reduceat(records["ts"][order], starts)
    end = np.maximum.reduceat((records["ts"] + records["duration"])[order], starts)
    records["ts"][first], records["duration"][first] = start, (end - start).round(6)
