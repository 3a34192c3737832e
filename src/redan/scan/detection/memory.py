"""Threshold Random Walk and leaky buckets: the hardened detector's memory of failed first contacts.

A *first contact* is a source's first connection to a host and port, as in Jung et al., "Fast Portscan
Detection Using Sequential Hypothesis Testing". Retries and polls therefore count once. Each failed one adds
weight to several *tallies*: of its source on that host, anywhere, on that port, and in that subnet. A tally
leaks at a steady rate, and raises an alarm once it passes its limit.

Contacts and tallies live in two set-associative hash tables of bounded size. A tally's weight is stored as
the time at which it will have leaked away, so an entry needs no upkeep, and is free again once it `expires`.
"""

import copy
import math
from dataclasses import astuple, dataclass, fields
from enum import IntEnum
from typing import Self

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.scan.features import hash_pair
from redan.scan.records import ConnState, Proto, Records, copy_table, history_bits, repeat_table

# Why a record raised an alarm: its score alone, or the tally that `AlarmLimits` has under the same name.
Reason = IntEnum("Reason", "NONE SCORE PORTS WALK SWEEP SUBNET TARGET", start=0)


@dataclass(frozen=True)
class AlarmLimits:
    """When failed first contacts make an alarm. A limit of 0 is switched off.

    A failure weighs 1, plus `boost` times the classifier's score. The field names are part of the file
    format.
    """

    # One source on one host. No success takes any away, so cover traffic is of no use.
    ports: float = 10.0
    # One source anywhere, less `credit` for each first contact that succeeds: Threshold Random Walk,
    # started again at each benign verdict.
    walk: float = 24.0
    # The same walk for one source and one port.
    sweep: float = 12.0
    # The ports that failed on one host, whoever tried them. Past it, half of `ports` is enough.
    target: float = 24.0
    boost: float = 1.0
    credit: float = 1.0
    # Each source's limits are lowered by a secret share of at most this.
    jitter: float = 0.2
    # The weight that is forgotten in an hour.
    leak: float = 1.0
    # One source on the hosts of one /24. Like `ports`, no cover takes any away. It leaks faster.
    subnet: float = 32.0

    def __post_init__(self) -> None:
        if not all(math.isfinite(value) and value >= 0 for value in astuple(self)) or self.jitter >= 1:
            raise ValueError("a limit is negative or not finite, or the jitter is not below 1")


# What the detector says of one record.
VERDICT = np.dtype(
    [
        ("score", "f8"),  # The classifier's.
        ("pressure", "f8"),  # The fullest tally that the record added to, as a share of its limit.
        ("since", "f8"),  # That tally's first failure,
        ("trail", "i8"),  # its last four ports, 16 bits each,
        ("failures", "i4"),  # and its number of failures.
        ("minute", "i4", 3),  # The source's flows, hosts and ports in the last 60 s.
        ("reason", "u1"),
        ("alarm", "?"),
        ("first", "?"),  # Whether the alarm opens a scan: its source had none for QUIET_SECONDS.
    ],
    align=True,
)
# A scan is over, and a failed contact forgotten, after this long without another.
QUIET_SECONDS = 3600.0
# A contact that succeeded is remembered for a day.
_SUCCESS_SECONDS = 86_400.0
MAX_BUCKETS = 2**16
_ENTRIES_PER_BUCKET = 8
# `alarm` is the `Reason` of a tally that has passed its limit, and otherwise 0.
_CONTACT = np.dtype([("key", "i8"), ("expires", "f8"), ("count", "i4"), ("alarm", "i4")])
_TALLY = np.dtype([*_CONTACT.descr, ("since", "f8"), ("trail", "i8")])
_MAX_COUNT = 2**30
# A scan that has had its alert is kept as firmly as a tally of this count, or a flood would reopen it.
_OPEN_SCAN_COUNT = 16
# The subnet's tally leaks this much faster: a busy client comes back to the same few dead hosts of a popular
# network, hour after hour.
_SUBNET_LEAK = 8

# Positions in `counters`: the entries made in each table, and the latest time in microseconds.
_CONTACTS_MADE, _TALLIES_MADE, _CLOCK = range(3)
# Positions in `limits`, which holds the fields of `AlarmLimits`. The first three are limits of tallies.
_TARGET_LIMIT, _BOOST, _CREDIT, _JITTER, _LEAK, _SUBNET_LIMIT = (
    [field.name for field in fields(AlarmLimits)].index(name)
    for name in ("target", "boost", "credit", "jitter", "leak", "subnet")
)
# A source's tallies, in the order of their `Reason`s.
_HOST_TALLY, _WALK_TALLY, _SWEEP_TALLY, _SUBNET_TALLY = range(4)

# What a record says about its first contact. An echo is a SYN-ACK that answers nothing; floods that forge
# addresses spray those over whole networks. The last three are often harmless, and count on one host only.
_NEUTRAL, _SUCCESS, _FAILURE, _ECHO, _DOUBTFUL, _FAINT = range(6)
_DOUBTFUL_WEIGHT = 1 / 2
_FAINT_WEIGHT = 1 / 12

# Plain integers, for the kernels.
_TCP, _UDP = int(Proto.TCP), int(Proto.UDP)
_SCORE, _PORTS, _TARGET = int(Reason.SCORE), int(Reason.PORTS), int(Reason.TARGET)
_ESTABLISHED_STATES = sum(1 << ConnState[name] for name in ("SF", "S1", "S2", "S3"))
_RESET_STATES = 1 << ConnState.RSTO | 1 << ConnState.RSTR
_SYN, _SYN_ACK, _ACK, _RST, _REFUSAL = map(history_bits, "SHARr")
_HANDSHAKE, _REPLIES = history_bits("hA"), history_bits("hadf")


class FailureMemory:
    """Turns scores into verdicts. Without limits, a score above the threshold is an alarm.

    `secret` keys the hash tables and each source's jitter. When a table is full, the entry with the lowest
    count makes way. So a flood of sources that fail once each displaces no scanner that has failed twice.
    """

    def __init__(
        self, limits: AlarmLimits | None, threshold: float, secret: int, max_buckets: int = MAX_BUCKETS
    ) -> None:
        self._limits = np.array(astuple(limits) if limits else (), np.float64)
        self._threshold = threshold
        self._secret = secret
        self._max_buckets = max_buckets
        self._tables = [np.zeros((16, _ENTRIES_PER_BUCKET), entry) for entry in (_CONTACT, _TALLY)]
        self._counters = np.zeros(3, np.int64)

    def copy(self) -> Self:
        """An independent memory that knows the same."""
        clone = copy.copy(self)
        clone._tables = [copy_table(table) for table in self._tables]
        clone._counters = self._counters.copy()
        return clone

    def judge(self, records: Records, scores: Floats) -> Records:
        """A `VERDICT` for each of `records`, which are in order of time and have these `scores`."""
        verdicts = np.zeros(len(records), VERDICT)
        settings = (self._limits, self._threshold, self._secret, self._max_buckets)
        done = 0
        while True:
            done = _judge(records, scores, done, verdicts, self._counters, *self._tables, *settings)
            if done == len(records):
                return verdicts
            for number, table in enumerate(self._tables):
                if _must_grow(len(table), self._counters[number], self._max_buckets):
                    self._tables[number] = _double_table(table)


def last_ports(verdict: np.void) -> list[int]:
    """The ports of a verdict's last failures, at most four, the latest last."""
    ages = reversed(range(min(int(verdict["failures"]), 4)))
    return [int(verdict["trail"]) >> 16 * age & 0xFFFF for age in ages]


def _double_table(table: Records) -> Records:
    """The table at twice the size. One more bit of each key now says in which half it belongs."""
    larger = repeat_table(table)
    in_upper_half = table["key"] & len(table) != 0
    larger["expires"][: len(table)][in_upper_half] = 0
    larger["expires"][len(table) :][~in_upper_half] = 0
    return larger


@jit.jitable
def _must_grow(buckets: int, entries_made: int, max_buckets: int) -> bool:
    return entries_made > buckets and buckets < max_buckets


@jit.helper
def _uniform(key: int, value: int) -> float:
    """A number in [0, 1) that follows from the two integers."""
    return (hash_pair(key, value) & 0xFFFF) / 0x10000


@jit.helper
def _outcome(record: np.void) -> int:
    """What a record says about its first contact: one of the codes from `_NEUTRAL` to `_FAINT`."""
    history = record["history"]
    if record["proto"] == _UDP and record["resp_pkts"] == 0:
        # Calls, games and traceroute go unanswered on high ports all day.
        return _DOUBTFUL if record["port"] < 1024 else _FAINT
    if record["proto"] != _TCP or (record["orig_pkts"] == 0 and record["resp_pkts"] > 0):
        return _NEUTRAL
    if _ESTABLISHED_STATES >> record["state"] & 1:
        return _SUCCESS
    if history & _SYN:
        was_reset = _RESET_STATES >> record["state"] & 1
        talked = record["resp_bytes"] > 0 or history & _HANDSHAKE == _HANDSHAKE
        return _SUCCESS if was_reset and talked else _FAILURE
    # Without a SYN, it may be the middle or the end of a connection that the sensor joined late.
    if history & _REPLIES or (history & _RST and not history & _REFUSAL):
        return _NEUTRAL
    if history & _SYN_ACK:
        return _ECHO
    return _DOUBTFUL if history & _ACK else _FAILURE


@jit.helper
def _entry(table: Records, key: int, counters: Ints, made: int) -> np.void:
    """The key's entry. A new one has a count of 0, expires now, and is counted in `counters[made]`."""
    bucket = table[key & (len(table) - 1)]
    now = counters[_CLOCK] / 1e6
    for slot in range(_ENTRIES_PER_BUCKET):
        if bucket[slot]["key"] == key and bucket[slot]["expires"] > now:
            return bucket[slot]
    victim = 0
    lowest = np.inf
    for slot in range(_ENTRIES_PER_BUCKET):
        if bucket[slot]["expires"] <= now:
            victim = slot
            break
        # Ties are broken at random, so that a slow scanner has a chance however fast the flood.
        priority = bucket[slot]["count"] + _uniform(key, bucket[slot]["key"])
        if priority < lowest:
            victim = slot
            lowest = priority
    counters[made] += 1
    entry = bucket[victim]
    entry["key"] = key
    entry["expires"] = now
    entry["count"] = 0
    entry["alarm"] = 0
    return entry


@jit.helper
def _is_first_contact(contacts: Records, key: int, seconds: float, counters: Ints) -> bool:
    """Whether the contact is new. It is remembered from now on for at least `seconds`."""
    contact = _entry(contacts, key, counters, _CONTACTS_MADE)
    contact["expires"] = max(contact["expires"], counters[_CLOCK] / 1e6 + seconds)
    contact["count"] = min(contact["count"] + 1, 2)
    return contact["count"] == 1


@jit.kernel
def _judge(
    records: Records,
    scores: Floats,
    start: int,
    verdicts: Records,
    counters: Ints,
    contacts: Records,
    tallies: Records,
    limits: Floats,
    threshold: float,
    secret: int,
    max_buckets: int,
) -> int:
    """Fill `verdicts` from `start` on. Returns the row at which a table must grow, or else the row count."""
    for row in range(start, len(records)):
        if _must_grow(len(contacts), counters[_CONTACTS_MADE], max_buckets):
            return row
        if _must_grow(len(tallies), counters[_TALLIES_MADE], max_buckets):
            return row
        record, verdict = records[row], verdicts[row]
        counters[_CLOCK] = max(counters[_CLOCK], np.int64(np.rint(record["ts"] * 1e6)))
        source = hash_pair(hash_pair(secret, record["source_high"]), record["source"])
        verdict["score"] = scores[row]
        if len(limits):
            _update_tallies(record, verdict, source, counters, contacts, tallies, limits, secret)
        elif scores[row] > threshold:
            verdict["reason"] = _SCORE
        if verdict["reason"]:
            open_scan = _entry(tallies, source + 1, counters, _TALLIES_MADE)
            verdict["alarm"] = True
            verdict["first"] = open_scan["count"] == 0
            open_scan["expires"] = counters[_CLOCK] / 1e6 + QUIET_SECONDS
            open_scan["count"] = _OPEN_SCAN_COUNT
    return len(records)


@jit.helper
def _update_tallies(
    record: np.void,
    verdict: np.void,
    source: int,
    counters: Ints,
    contacts: Records,
    tallies: Records,
    limits: Floats,
    secret: int,
) -> None:
    """Enter a record in its tallies, and describe the fullest of them in `verdict`."""
    outcome = _outcome(record)
    if outcome == _NEUTRAL:
        return
    now = counters[_CLOCK] / 1e6
    # The seconds in which a weight of 1 leaks away.
    leak_seconds = 3600 / max(limits[_LEAK], 1e-3)
    port = np.int64(record["port"]) + (np.int64(record["proto"]) << 16)
    host = hash_pair(hash_pair(secret + 1, record["target_high"]), record["target"])
    subnet = hash_pair(record["target_high"], record["target"] >> 8)
    # By tally. The small offsets keep keys of different kinds apart.
    keys = (hash_pair(source, host), source, hash_pair(source + 2, port), hash_pair(source + 3, subnet))
    # A cheap first contact must not make the real probe after it look like a retry, so it has its own key.
    contact = hash_pair(keys[_HOST_TALLY] + max(outcome - _FAILURE, 0), port)
    remembered = _SUCCESS_SECONDS if outcome == _SUCCESS else QUIET_SECONDS
    if not _is_first_contact(contacts, contact, remembered, counters):
        return
    if outcome == _SUCCESS:
        for key in (keys[_WALK_TALLY], keys[_SWEEP_TALLY]):
            for entry in tallies[key & (len(tallies) - 1)]:
                if entry["key"] == key and not entry["alarm"]:
                    entry["expires"] -= limits[_CREDIT] * leak_seconds
        return

    target_limit = limits[_TARGET_LIMIT]
    target = _entry(tallies, host, counters, _TALLIES_MADE)
    if outcome != _FAINT and _is_first_contact(contacts, hash_pair(host, port), QUIET_SECONDS, counters):
        # Capped, so that a host's clients are not held to the lower limit for days after one scan.
        target["expires"] = min(target["expires"] + leak_seconds, now + (target_limit + 2) * leak_seconds)
        target["count"] = min(target["count"] + 1, _MAX_COUNT)
    target_is_scanned = outcome != _FAINT and 0 < target_limit < (target["expires"] - now) / leak_seconds

    if outcome == _FAINT:
        weight = _FAINT_WEIGHT
    elif outcome == _DOUBTFUL:
        weight = _DOUBTFUL_WEIGHT
    else:
        weight = 1 + limits[_BOOST] * verdict["score"]
    jitter = 1 - limits[_JITTER] * _uniform(source, secret)
    for kind in range(len(keys) if outcome == _FAILURE else 1):
        limit = limits[_SUBNET_LIMIT if kind == _SUBNET_TALLY else kind]
        if limit == 0:
            continue
        unit = leak_seconds / _SUBNET_LEAK if kind == _SUBNET_TALLY else leak_seconds
        tally = _entry(tallies, keys[kind], counters, _TALLIES_MADE)
        _add_failure(tally, record, weight * unit)
        pressure = (tally["expires"] - now) / unit / (limit * jitter)
        reason = _PORTS + kind
        if tally["alarm"]:
            pressure = 2.0
            reason = tally["alarm"]
        elif kind == _HOST_TALLY and target_is_scanned:
            reason = reason if pressure > 1 else _TARGET
            pressure *= 2
        if pressure > 1:
            # It stays over its limit while the scan lasts, and then starts afresh.
            tally["alarm"] = reason
            tally["expires"] = now + QUIET_SECONDS
        if pressure > verdict["pressure"]:
            verdict["pressure"] = pressure
            verdict["reason"] = tally["alarm"]
            verdict["failures"] = tally["count"]
            verdict["since"] = tally["since"]
            verdict["trail"] = tally["trail"]


@jit.helper
def _add_failure(tally: np.void, record: np.void, seconds: float) -> None:
    """Add a failure whose weight leaks away in `seconds`."""
    if tally["count"]:
        tally["since"] = min(tally["since"], record["ts"])
        tally["trail"] = tally["trail"] << 16 | record["port"]
    else:
        tally["since"] = record["ts"]
        tally["trail"] = record["port"]
    tally["expires"] += seconds
    tally["count"] = min(tally["count"] + 1, _MAX_COUNT)
