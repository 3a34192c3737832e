"""The 154 features of a connection: 44 of its own, and 22 for each of its source's five windows.

A window of W seconds holds the source's records in (ts - W, ts], up to and with this one. Counts, sizes
and times go through log1p. Training, simulation and `redan watch` all use `Windows`.
"""

import copy
from typing import Self

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.scan.records import AMOUNTS, Proto, Records, Service, State

WINDOWS = (3, 5, 10, 30, 60)
_PORT_CLASSES = ("system", "registered", "dynamic")
_OWN = (
    *AMOUNTS,
    *(f"proto={proto.name.lower()}" for proto in list(Proto)[:3]),
    *(f"state={state.name}" for state in State),
    *(f"service={service.name.lower()}" for service in Service),
    *(f"{end}={kind}" for end in ("source_port", "port") for kind in _PORT_CLASSES),
    *("orig_bytes_per_pkt", "resp_bytes_per_pkt", "orig_byte_share", "gap"),
)
_WINDOWED = (
    *("flows", "hosts", "ports", "host_ports", "source_ports", "port_entropy"),
    *(f"share_{state.name}" for state in list(State)[:8]),
    *("share_unanswered", "gap_mean", "gap_deviation"),
    *(f"mean_{name}" for name in ("duration", *AMOUNTS[4:])),
)
NAMES = (*_OWN, *(f"{name}_{seconds}s" for seconds in WINDOWS for name in _WINDOWED))
WIDTH = len(NAMES)

# Past any of these the oldest records leave the windows early, so that memory is bounded.
MOST_RECORDS, MOST_KEYS, MOST_SOURCES = 2**17, 2**18, 2**15

# A window's totals stand in the order of its features. They are integers, so what is taken away
# is exactly what was added, however long the log.
_ENTROPY, _STATES, _UNANSWERED, _GAPS, _SQUARES, _MEANS = 5, 6, 14, 15, 16, 17
_FIXED = 2.0**32
# Above these bits a key says its kind, so that two of a record's keys never share an entry.
_HASH = 2**60 - 1
_SPANS = tuple(seconds * 10**6 for seconds in WINDOWS)
_LONGEST = len(WINDOWS) - 1
# Records stand in a ring, each with its source, its four keys, and the gap to its source's next record.
_RING = np.dtype(
    [("time", "i8"), ("amounts", "i8", 5), ("ids", "i4", 5), ("gap", "i4"), ("state", "i4")], align=True
)
# A source, or one of its hosts, ports, pairs or source ports, and how many records of each window have it.
# Entry i also heads the i-th chain of the hash table, and holds the i-th place of the stack of free ones.
_ENTRY = np.dtype([("key", "i8"), ("head", "i4"), ("next", "i4"), ("free", "i4"), ("counts", "i4", 5)])
# Places in `marks`, after each window's oldest record.
_END, _CLOCK, _SOURCES, _KEYS, _CROWDED = 5, 6, 7, 8, 9


class Windows:
    """The sliding windows of every source. A record earlier than the latest counts as of that time."""

    def __init__(self, secret: int = 0) -> None:
        # It keys the hash tables, so that nobody can choose addresses that share a chain.
        self._secret = secret
        self._marks = np.zeros(10, np.int64)
        self._ring = np.zeros(32, _RING)
        self._sources, self._keys = _entries(8), _entries(128)
        # For each source, a row of totals for each window, and then its latest record's place in the ring.
        self._totals = np.zeros((8, len(WINDOWS) * len(_WINDOWED) + 1), np.int64)

    @property
    def crowded(self) -> int:
        """How many records left the windows early for want of room."""
        return int(self._marks[_CROWDED])

    def copy(self) -> Self:
        twin = copy.copy(self)
        vars(twin).update({name: copied(part) for name, part in vars(self).items() if name != "_secret"})
        return twin

    def push(self, records: Records) -> Floats:
        """Take in the records, and give a row of features for each."""
        rows, done = np.zeros((len(records), WIDTH)), 0
        while True:
            tables = (self._ring, self._sources, self._keys, self._totals)
            done = _push(records, done, rows, self._marks, *tables, self._secret, _limits())
            if done == len(records):
                return rows
            self._grow()

    def _grow(self) -> None:
        marks = self._marks
        if marks[_END] - marks[_LONGEST] == len(self._ring) < MOST_RECORDS:
            # Each record's place is its number modulo the size, in the doubled ring too.
            self._ring = twice(self._ring)
        if marks[_SOURCES] == len(self._sources) < MOST_SOURCES:
            self._sources = _entries(2 * len(self._sources), self._sources)
            self._totals = np.concatenate([self._totals, np.zeros_like(self._totals)])
        if marks[_KEYS] + 4 > len(self._keys) < MOST_KEYS:
            self._keys = _entries(2 * len(self._keys), self._keys)


def features(records: Records) -> Floats:
    """The features of records that are in order of time."""
    return Windows().push(records)


def copied(array: np.ndarray) -> np.ndarray:
    """A copy made as plain bytes: NumPy copies records field by field."""
    return array.view(np.uint8).copy().view(array.dtype)


def twice(array: np.ndarray) -> np.ndarray:
    """The array followed by itself, copied as in `copied`."""
    return np.concatenate([array.view(np.uint8)] * 2).view(array.dtype)


def _limits() -> tuple[int, int, int]:
    return MOST_RECORDS, MOST_SOURCES, MOST_KEYS


def _entries(size: int, old: Records | None = None) -> Records:
    table = np.zeros(size, _ENTRY)
    table["free"], table["head"] = np.arange(size), -1
    if old is not None:
        table[: len(old)].view(np.uint8)[:] = old.view(np.uint8)
        table["head"] = -1
        _rechain(table)
    return table


@jit.kernel
def mixed(key: int, value: int) -> int:
    """A hash of two integers (SplitMix64's finaliser)."""
    x = (np.uint64(key) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(value)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x ^ (x >> np.uint64(31)))  # type: ignore[return-value]


@jit.kernel
def _rechain(table: Records) -> None:
    for at in range(len(table)):
        if table[at]["counts"][_LONGEST]:
            chain = table[table[at]["key"] & (len(table) - 1)]
            table[at]["next"], chain["head"] = chain["head"], at


@jit.kernel
def _claim(table: Records, key: int, marks: Ints, used: int) -> int:
    """The key's entry, made if there is none."""
    chain = table[key & (len(table) - 1)]
    at = chain["head"]
    while at >= 0 and table[at]["key"] != key:
        at = table[at]["next"]
    if at < 0:
        at = table[marks[used]]["free"]
        marks[used] += 1
        table[at]["key"], table[at]["next"], chain["head"] = key, chain["head"], at
    return at


@jit.kernel
def _release(table: Records, at: int, marks: Ints, used: int) -> None:
    chain = table[table[at]["key"] & (len(table) - 1)]
    before = chain["head"]
    if before == at:
        chain["head"] = table[at]["next"]
    else:
        while table[before]["next"] != at:
            before = table[before]["next"]
        table[before]["next"] = table[at]["next"]
    marks[used] -= 1
    table[marks[used]]["free"] = at


@jit.kernel
def _weight(count: int) -> int:
    return int(count * np.log2(count) * _FIXED) if count > 1 else 0


@jit.kernel(inline=True)
def _count(
    item: np.void, window: int, sign: int, gap: int, sources: Records, keys: Records, totals: Ints
) -> None:
    """Add a record of the ring to a window, or with a sign of -1 take it away."""
    source, base = item["ids"][0], window * 22
    sources[source]["counts"][window] += sign
    totals[source, base] += sign
    for kind in range(1, 5):
        entry = keys[item["ids"][kind]]
        before = np.int64(entry["counts"][window])
        entry["counts"][window] = before + sign
        totals[source, base + kind] += int(before + sign > 0) - int(before > 0)
        if kind == 2:
            totals[source, base + _ENTROPY] += _weight(before + sign) - _weight(before)
    if item["state"] < 8:
        totals[source, base + _STATES + item["state"]] += sign
    totals[source, base + _UNANSWERED] += sign * (item["amounts"][2] == 0)
    totals[source, base + _GAPS] += sign * gap
    totals[source, base + _SQUARES] += sign * gap * gap
    for at in range(5):
        totals[source, base + _MEANS + at] += sign * item["amounts"][at]


@jit.kernel
def _push(
    records: Records,
    start: int,
    rows: Floats,
    marks: Ints,
    ring: Records,
    sources: Records,
    keys: Records,
    totals: Ints,
    secret: int,
    most: tuple[int, int, int],
) -> int:
    """Fill `rows` from `start` on. Gives the record at which a table must grow, or else their number."""
    mask = len(ring) - 1
    for at in range(start, len(records)):
        record = records[at]
        now = marks[_CLOCK] = max(marks[_CLOCK], np.int64(np.rint(record["ts"] * 1e6)))
        dropped = marks[_LONGEST]
        while True:
            for window in range(5):
                while marks[window] < marks[_END]:
                    item = ring[marks[window] & mask]
                    if item["time"] > now - _SPANS[window] and marks[window] >= dropped:
                        break
                    _count(item, window, -1, np.int64(item["gap"]), sources, keys, totals)
                    marks[window] += 1
                    if window == _LONGEST:
                        if not sources[item["ids"][0]]["counts"][window]:
                            _release(sources, item["ids"][0], marks, _SOURCES)
                        for kind in range(1, 5):
                            if not keys[item["ids"][kind]]["counts"][window]:
                                _release(keys, item["ids"][kind], marks, _KEYS)
            needs = (marks[_END] - marks[_LONGEST] + 1, marks[_SOURCES] + 1, marks[_KEYS] + 4)
            if needs[0] <= most[0] and needs[1] <= most[1] and needs[2] <= most[2]:
                break
            dropped = marks[_LONGEST] + 1
            marks[_CROWDED] += 1
        if needs[0] > len(ring) or needs[1] > len(sources) or needs[2] > len(keys):
            return at

        item = ring[marks[_END] & mask]
        own = mixed(mixed(secret, record["source_high"]), record["source"])
        host = mixed(mixed(own, record["target_high"]), record["target"])
        port = np.int64(record["port"])
        source = item["ids"][0] = _claim(sources, own, marks, _SOURCES)
        named = (
            host,
            mixed(own + 1, port),
            mixed(host, port),
            mixed(own + 2, np.int64(record["source_port"])),
        )
        for kind in range(4):
            item["ids"][kind + 1] = _claim(keys, named[kind] & _HASH | kind << 60, marks, _KEYS)
        item["time"], item["gap"], item["state"] = now, 0, record["state"]
        means = (record["orig_pkts"], record["resp_pkts"], record["orig_ip_bytes"], record["resp_ip_bytes"])
        item["amounts"][0] = np.rint(min(record["duration"] * 1e6, 1e13))
        for kind in range(4):
            item["amounts"][kind + 1] = min(means[kind], 1e13)
        gap = _SPANS[_LONGEST]
        if sources[source]["counts"][_LONGEST]:
            previous = ring[totals[source, -1] & mask]
            gap = previous["gap"] = now - previous["time"]
        totals[source, -1] = marks[_END]
        marks[_END] += 1
        for window in range(5):
            _count(item, window, 1, gap if sources[source]["counts"][window] else 0, sources, keys, totals)
        _describe(record, gap, rows[at])
        _summarise(totals[source], rows[at])
    return len(records)


@jit.kernel
def _describe(record: np.void, gap: int, row: Floats) -> None:
    sent, received = np.float64(record["orig_ip_bytes"]), np.float64(record["resp_ip_bytes"])
    row[0], row[1] = record["duration"], record["missed_bytes"]
    row[2], row[3] = record["orig_bytes"], record["resp_bytes"]
    row[4], row[5], row[6], row[7] = record["orig_pkts"], record["resp_pkts"], sent, received
    row[40], row[41] = np.log1p(sent / max(row[4], 1)), np.log1p(received / max(row[5], 1))
    row[42], row[43] = sent / max(sent + received, 1), np.log1p(gap / 1e6)
    for at in range(8):
        row[at] = np.log(1 + row[at])
    if record["proto"] < 3:
        row[8 + record["proto"]] = 1
    row[11 + min(record["state"], 12)] = 1
    row[24 + min(record["service"], 9)] = 1
    row[34 + (record["source_port"] >= 1024) + (record["source_port"] >= 49152)] = 1
    row[37 + (record["port"] >= 1024) + (record["port"] >= 49152)] = 1


@jit.kernel
def _summarise(totals: Ints, row: Floats) -> None:
    for base in range(0, 110, 22):
        out, flows = 44 + base, totals[base]
        if base and flows == totals[base - 22]:
            for at in range(out, out + 22):
                row[at] = row[at - 22]
            continue
        for at in range(_ENTROPY):
            row[out + at] = np.log(1.0 + totals[base + at])
        row[out + _ENTROPY] = (_weight(flows) - totals[base + _ENTROPY]) / _FIXED / flows
        for at in range(_STATES, _GAPS):
            row[out + at] = totals[base + at] / flows
        if flows > 1:
            mean = totals[base + _GAPS] / (flows - 1)
            variance = max(totals[base + _SQUARES] / (flows - 1) - mean * mean, 0.0)
            row[out + _GAPS], row[out + _SQUARES] = (
                np.log(1 + mean / 1e6),
                np.log(1 + np.sqrt(variance) / 1e6),
            )
        row[out + _MEANS] = np.log(1 + totals[base + _MEANS] / flows / 1e6)
        for at in range(_MEANS + 1, 22):
            row[out + at] = np.log(1 + totals[base + at] / flows)
