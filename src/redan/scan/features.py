"""The 154 features of a connection: 44 of its own, and 22 for each of five sliding windows of its source.

A window of W seconds holds the source's records in (ts - W, ts], up to and with this one. Counts, sizes and
times go through log1p. Training, simulation and `redan watch` all use `SlidingWindows`.

The records of the last minute stand in one ring buffer. Each source has running totals for each window, to
which a record is added as it arrives and from which it is taken as it leaves. Distinct hosts and ports are
counted through a hash table of *keys*: one entry for each value that a source has used.
"""

import copy
from typing import NamedTuple, Self

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.scan.records import AMOUNTS, ConnState, Proto, Records, Service, copy_table, repeat_table

# In seconds.
WINDOWS = (3, 5, 10, 30, 60)
_PORT_CLASSES = ("system", "registered", "dynamic")
_OWN = (
    *AMOUNTS,
    *(f"proto={proto.name.lower()}" for proto in list(Proto)[:3]),
    *(f"state={state.name}" for state in ConnState),
    *(f"service={service.name.lower()}" for service in Service),
    *(f"{end}={kind}" for end in ("source_port", "port") for kind in _PORT_CLASSES),
    *("orig_bytes_per_pkt", "resp_bytes_per_pkt", "orig_byte_share", "gap"),
)
_WINDOWED = (
    *("flows", "hosts", "ports", "host_ports", "source_ports", "port_entropy"),
    *(f"share_{state.name}" for state in list(ConnState)[:8]),
    *("share_unanswered", "gap_mean", "gap_deviation"),
    *(f"mean_{name}" for name in ("duration", *AMOUNTS[4:])),
)
NAMES = (*_OWN, *(f"{name}_{seconds}s" for seconds in WINDOWS for name in _WINDOWED))
WIDTH = len(NAMES)

# Positions among a record's own features.
_PROTO, _STATE, _SERVICE, _SOURCE_PORT, _PORT = map(
    _OWN.index, ("proto=tcp", "state=S0", "service=none", "source_port=system", "port=system")
)
_SENT_PER_PACKET, _RECEIVED_PER_PACKET, _SENT_SHARE, _GAP = range(len(_OWN) - 4, len(_OWN))
# Positions among a window's features, and among its totals, which stand in the same order.
_ENTROPY, _STATE_SHARES, _UNANSWERED, _GAP_SUM, _GAP_SQUARES, _MEANS = map(
    _WINDOWED.index,
    ("port_entropy", "share_S0", "share_unanswered", "gap_mean", "gap_deviation", "mean_duration"),
)
# Plain integers, for the kernels.
_OWN_WIDTH, _WINDOW_WIDTH, _WINDOW_COUNT = len(_OWN), len(_WINDOWED), len(WINDOWS)
_AMOUNT_COUNT, _LAST_STATE, _LAST_SERVICE = len(AMOUNTS), len(ConnState) - 1, len(Service) - 1
_OTHER_PROTO = int(Proto.OTHER)
_WINDOW_MICROSECONDS = tuple(seconds * 10**6 for seconds in WINDOWS)
_LONGEST = _WINDOW_COUNT - 1
# The first registered port and the first dynamic one (RFC 6335).
_REGISTERED, _DYNAMIC = 1024, 49152

# Totals are integers, so that what is taken away is exactly what was added, however long the log. The
# entropy's sum is scaled by this for that purpose, and amounts are cut so that no sum can overflow.
_FIXED_POINT = 2.0**32
_MAX_AMOUNT = 1e13
# A record has four keys: its host, its port, the pair of those, and its source port. The top bits of a key's
# hash say which it is, so that two of them never share an entry.
_KEY_COUNT = 4
_PORT_KEY = 1
_HASH_BITS = 60
# The amounts whose means are features: duration, packets each way, and IP bytes each way.
_MEAN_COUNT = 5
_REPLY_PACKETS = 2
# A record in the ring. `ids` are the entries of its source and its keys, and `gap` is the time to its
# source's next record.
_RING_ITEM = np.dtype(
    [
        ("time", "i8"),
        ("amounts", "i8", _MEAN_COUNT),
        ("ids", "i4", 1 + _KEY_COUNT),
        ("gap", "i4"),
        ("state", "i4"),
    ],
    align=True,
)
# A source or a key in a chained hash table, and how many records of each window have it. Entry i also heads
# the i-th chain, and holds the i-th place of the stack of free entries.
_ENTRY = np.dtype(
    [("key", "i8"), ("head", "i4"), ("next", "i4"), ("free", "i4"), ("counts", "i4", _WINDOW_COUNT)]
)
# `counters` starts with the number of each window's oldest record. Then come the next record's number, the
# latest time in microseconds, the entries in use in each table, and the records evicted.
_END, _CLOCK, _SOURCES_USED, _KEYS_USED, _EVICTED = range(_WINDOW_COUNT, _WINDOW_COUNT + 5)


class WindowCapacity(NamedTuple):
    """The most that the windows hold, each a power of two. Past any, the oldest records leave early."""

    records: int = 2**17
    sources: int = 2**15
    keys: int = 2**18


class SlidingWindows:
    """The sliding windows of every source. A record earlier than the latest counts as of that time.

    `secret` keys the hash tables, so that nobody can choose addresses that share a chain.
    """

    def __init__(self, secret: int = 0, capacity: WindowCapacity | None = None) -> None:
        self._secret = secret
        self._capacity = capacity or WindowCapacity()
        self._counters = np.zeros(_EVICTED + 1, np.int64)
        self._ring = np.zeros(32, _RING_ITEM)
        self._sources = _hash_table(8)
        self._keys = _hash_table(128)
        # For each source: the totals of each window, and then the number of its latest record.
        self._totals = np.zeros((len(self._sources), _WINDOW_COUNT * _WINDOW_WIDTH + 1), np.int64)

    @property
    def evicted(self) -> int:
        """How many records left the windows early for want of room."""
        return int(self._counters[_EVICTED])

    @property
    def arrays(self) -> list[np.ndarray]:
        """All that they hold. Setting them restores windows that have the same secret."""
        return [self._counters, self._ring, self._sources, self._keys, self._totals]

    @arrays.setter
    def arrays(self, arrays: list[np.ndarray]) -> None:
        self._counters, self._ring, self._sources, self._keys, self._totals = arrays

    def copy(self) -> Self:
        """Independent windows that hold the same records."""
        clone = copy.copy(self)
        clone.arrays = list(map(copy_table, self.arrays))
        return clone

    def push(self, records: Records) -> Floats:
        """Take in `records`, and give a row of features for each."""
        rows = np.zeros((len(records), WIDTH))
        done = 0
        while True:
            tables = (self._ring, self._sources, self._keys, self._totals)
            done = _push(records, done, rows, self._counters, *tables, self._secret, tuple(self._capacity))
            if done == len(records):
                return rows
            self._grow()

    def _grow(self) -> None:
        """Double each table that has no room for one more record."""
        records, sources, keys = _room_needed(self._counters)
        if records > len(self._ring):
            # Each record's place is its number modulo the size, in the doubled ring too.
            self._ring = repeat_table(self._ring)
        if sources > len(self._sources):
            self._sources = _hash_table(2 * len(self._sources), self._sources)
            self._totals = np.pad(self._totals, ((0, len(self._totals)), (0, 0)))
        if keys > len(self._keys):
            self._keys = _hash_table(2 * len(self._keys), self._keys)


def features(records: Records) -> Floats:
    """The features of `records`, which are in order of time."""
    return SlidingWindows().push(records)


def _hash_table(size: int, old: Records | None = None) -> Records:
    """A table of `_ENTRY`, in which the entries of `old` keep their positions."""
    table = np.zeros(size, _ENTRY)
    table["free"] = np.arange(size)
    if old is not None:
        table[: len(old)].view(np.uint8)[:] = old.view(np.uint8)
    table["head"] = -1
    if old is not None:
        _rebuild_chains(table)
    return table


@jit.helper
def hash_pair(key: int, value: int) -> int:
    """A hash of two 64-bit integers, by SplitMix64's finaliser."""
    x = (np.uint64(key) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(value)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x ^ (x >> np.uint64(31)))  # type: ignore[return-value]


@jit.kernel
def _rebuild_chains(table: Records) -> None:
    for entry in range(len(table)):
        if table[entry]["counts"][_LONGEST]:
            chain = table[table[entry]["key"] & (len(table) - 1)]
            table[entry]["next"] = chain["head"]
            chain["head"] = entry


@jit.helper
def _find_or_insert(table: Records, key: int, counters: Ints, used: int) -> int:
    """The position of the key's entry. `counters[used]` is the number of entries in use."""
    chain = table[key & (len(table) - 1)]
    entry = chain["head"]
    while entry >= 0 and table[entry]["key"] != key:
        entry = table[entry]["next"]
    if entry < 0:
        entry = table[counters[used]]["free"]
        counters[used] += 1
        table[entry]["key"] = key
        table[entry]["next"] = chain["head"]
        chain["head"] = entry
    return entry


@jit.helper
def _remove(table: Records, entry: int, counters: Ints, used: int) -> None:
    chain = table[table[entry]["key"] & (len(table) - 1)]
    previous = chain["head"]
    if previous == entry:
        chain["head"] = table[entry]["next"]
    else:
        while table[previous]["next"] != entry:
            previous = table[previous]["next"]
        table[previous]["next"] = table[entry]["next"]
    counters[used] -= 1
    table[counters[used]]["free"] = entry


@jit.jitable
def _room_needed(counters: Ints) -> tuple[int, int, int]:
    """The most records, sources and keys that there can be after one more record."""
    records = counters[_END] - counters[_LONGEST]
    return records + 1, counters[_SOURCES_USED] + 1, counters[_KEYS_USED] + _KEY_COUNT


@jit.helper
def _n_log_n(count: int) -> int:
    """In fixed point. The entropy of counts c that add up to n is (n log n - sum of c log c) / n."""
    return int(count * np.log2(count) * _FIXED_POINT) if count > 1 else 0


@jit.inlined
def _update_totals(
    item: np.void, window: int, sign: int, gap: int, sources: Records, keys: Records, totals: Ints
) -> None:
    """Add a record of the ring to a window, or with a `sign` of -1 take it away."""
    source = item["ids"][0]
    base = window * _WINDOW_WIDTH
    sources[source]["counts"][window] += sign
    totals[source, base] += sign
    for kind in range(_KEY_COUNT):
        entry = keys[item["ids"][1 + kind]]
        before = np.int64(entry["counts"][window])
        entry["counts"][window] = before + sign
        totals[source, base + 1 + kind] += int(before + sign > 0) - int(before > 0)
        if kind == _PORT_KEY:
            totals[source, base + _ENTROPY] += _n_log_n(before + sign) - _n_log_n(before)
    if _STATE_SHARES + item["state"] < _UNANSWERED:
        totals[source, base + _STATE_SHARES + item["state"]] += sign
    if item["amounts"][_REPLY_PACKETS] == 0:
        totals[source, base + _UNANSWERED] += sign
    totals[source, base + _GAP_SUM] += sign * gap
    totals[source, base + _GAP_SQUARES] += sign * gap * gap
    for amount in range(_MEAN_COUNT):
        totals[source, base + _MEANS + amount] += sign * item["amounts"][amount]


@jit.inlined
def _expire(
    first_kept: int, counters: Ints, ring: Records, sources: Records, keys: Records, totals: Ints
) -> None:
    """Take from each window the records that are too old for it, and those numbered below `first_kept`."""
    for window in range(_WINDOW_COUNT):
        while counters[window] < counters[_END]:
            item = ring[counters[window] & (len(ring) - 1)]
            if (
                item["time"] > counters[_CLOCK] - _WINDOW_MICROSECONDS[window]
                and counters[window] >= first_kept
            ):
                break
            _update_totals(item, window, -1, np.int64(item["gap"]), sources, keys, totals)
            counters[window] += 1
            if window == _LONGEST:
                if not sources[item["ids"][0]]["counts"][window]:
                    _remove(sources, item["ids"][0], counters, _SOURCES_USED)
                for kind in range(_KEY_COUNT):
                    if not keys[item["ids"][1 + kind]]["counts"][window]:
                        _remove(keys, item["ids"][1 + kind], counters, _KEYS_USED)


@jit.inlined
def _store(
    record: np.void, item: np.void, counters: Ints, sources: Records, keys: Records, secret: int
) -> None:
    """Write a record into its item of the ring, making entries for a new source and new keys."""
    source = hash_pair(hash_pair(secret, record["source_high"]), record["source"])
    host = hash_pair(hash_pair(source, record["target_high"]), record["target"])
    port = np.int64(record["port"])
    source_port = np.int64(record["source_port"])
    hashes = (host, hash_pair(source + 1, port), hash_pair(host, port), hash_pair(source + 2, source_port))
    item["ids"][0] = _find_or_insert(sources, source, counters, _SOURCES_USED)
    for kind in range(_KEY_COUNT):
        key = hashes[kind] & ((1 << _HASH_BITS) - 1) | kind << _HASH_BITS
        item["ids"][1 + kind] = _find_or_insert(keys, key, counters, _KEYS_USED)
    item["time"] = counters[_CLOCK]
    item["gap"] = 0
    item["state"] = record["state"]
    item["amounts"][0] = np.rint(min(record["duration"] * 1e6, _MAX_AMOUNT))
    counts = (record["orig_pkts"], record["resp_pkts"], record["orig_ip_bytes"], record["resp_ip_bytes"])
    for amount in range(len(counts)):
        item["amounts"][1 + amount] = min(counts[amount], _MAX_AMOUNT)


@jit.kernel
def _push(
    records: Records,
    start: int,
    rows: Floats,
    counters: Ints,
    ring: Records,
    sources: Records,
    keys: Records,
    totals: Ints,
    secret: int,
    capacity: tuple[int, int, int],
) -> int:
    """Fill `rows` from `start` on. Returns the row at which a table must grow, or else the row count."""
    for row in range(start, len(records)):
        record = records[row]
        counters[_CLOCK] = max(counters[_CLOCK], np.int64(np.rint(record["ts"] * 1e6)))
        first_kept = counters[_LONGEST]
        while True:
            _expire(first_kept, counters, ring, sources, keys, totals)
            needed = _room_needed(counters)
            if needed[0] <= capacity[0] and needed[1] <= capacity[1] and needed[2] <= capacity[2]:
                break
            first_kept = counters[_LONGEST] + 1
            counters[_EVICTED] += 1
        if needed[0] > len(ring) or needed[1] > len(sources) or needed[2] > len(keys):
            return row

        item = ring[counters[_END] & (len(ring) - 1)]
        _store(record, item, counters, sources, keys, secret)
        source = item["ids"][0]
        gap = _WINDOW_MICROSECONDS[_LONGEST]
        if sources[source]["counts"][_LONGEST]:
            previous = ring[totals[source, -1] & (len(ring) - 1)]
            gap = previous["gap"] = item["time"] - previous["time"]
        totals[source, -1] = counters[_END]
        counters[_END] += 1
        for window in range(_WINDOW_COUNT):
            gap_in_window = gap if sources[source]["counts"][window] else 0
            _update_totals(item, window, 1, gap_in_window, sources, keys, totals)
        _write_own_features(record, gap, rows[row])
        _write_window_features(totals[source], rows[row])
    return len(records)


@jit.helper
def _port_class(port: int) -> int:
    """The position in `_PORT_CLASSES`."""
    return int(port >= _REGISTERED) + int(port >= _DYNAMIC)


@jit.helper
def _write_own_features(record: np.void, gap: int, row: Floats) -> None:
    """Fill the start of `row`, which holds zeros. `gap` is in microseconds, since the last record."""
    amounts = (
        record["duration"], record["missed_bytes"], record["orig_bytes"], record["resp_bytes"],
        record["orig_pkts"], record["resp_pkts"], record["orig_ip_bytes"], record["resp_ip_bytes"],
    )  # fmt: skip
    for amount in range(_AMOUNT_COUNT):
        row[amount] = np.log(1 + np.float64(amounts[amount]))
    if record["proto"] < _OTHER_PROTO:
        row[_PROTO + record["proto"]] = 1
    row[_STATE + min(record["state"], _LAST_STATE)] = 1
    row[_SERVICE + min(record["service"], _LAST_SERVICE)] = 1
    row[_SOURCE_PORT + _port_class(record["source_port"])] = 1
    row[_PORT + _port_class(record["port"])] = 1
    sent, received = np.float64(record["orig_ip_bytes"]), np.float64(record["resp_ip_bytes"])
    row[_SENT_PER_PACKET] = np.log1p(sent / max(np.float64(record["orig_pkts"]), 1))
    row[_RECEIVED_PER_PACKET] = np.log1p(received / max(np.float64(record["resp_pkts"]), 1))
    row[_SENT_SHARE] = sent / max(sent + received, 1)
    row[_GAP] = np.log1p(gap / 1e6)


@jit.helper
def _write_window_features(totals: Ints, row: Floats) -> None:
    """Fill the rest of `row` from the totals of one source."""
    for base in range(0, _WINDOW_COUNT * _WINDOW_WIDTH, _WINDOW_WIDTH):
        out = _OWN_WIDTH + base
        flows = totals[base]
        if base and flows == totals[base - _WINDOW_WIDTH]:
            # It holds the same records as the next shorter window.
            for column in range(out, out + _WINDOW_WIDTH):
                row[column] = row[column - _WINDOW_WIDTH]
            continue
        for column in range(_ENTROPY):
            row[out + column] = np.log(1.0 + totals[base + column])
        row[out + _ENTROPY] = (_n_log_n(flows) - totals[base + _ENTROPY]) / _FIXED_POINT / flows
        for column in range(_STATE_SHARES, _GAP_SUM):
            row[out + column] = totals[base + column] / flows
        if flows > 1:
            mean = totals[base + _GAP_SUM] / (flows - 1)
            variance = max(totals[base + _GAP_SQUARES] / (flows - 1) - mean * mean, 0.0)
            row[out + _GAP_SUM] = np.log(1 + mean / 1e6)
            row[out + _GAP_SQUARES] = np.log(1 + np.sqrt(variance) / 1e6)
        row[out + _MEANS] = np.log(1 + totals[base + _MEANS] / flows / 1e6)
        for column in range(_MEANS + 1, _WINDOW_WIDTH):
            row[out + column] = np.log(1 + totals[base + column] / flows)
