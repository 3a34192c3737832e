"""What the hardened detector remembers for hours: first contacts that failed, by source and by target.

A first contact is a source's first connection to a host and port, as in Threshold Random Walk (Jung et al.,
"Fast Portscan Detection Using Sequential Hypothesis Testing"). Retries and polls therefore count once.
"""

import copy
import math
from dataclasses import astuple, dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.scan.features import copied, mixed, twice
from redan.scan.records import Proto, Records, State, history_bits

# Why a record raised an alarm.
Reason = IntEnum("Reason", "NONE SCORE PORTS WALK SWEEP SUBNET TARGET", start=0)


@dataclass(frozen=True)
class Limits:
    """When failed first contacts make an alarm. A limit of 0 is switched off.

    A failure weighs 1, plus `boost` times the classifier's score.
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


VERDICT = np.dtype(
    [
        ("score", "f8"),  # The classifier's.
        ("pressure", "f8"),  # The fullest tally that the record added to, as a share of its limit.
        ("since", "f8"),  # That tally's first failure,
        ("trail", "i8"),  # the last four ports, 16 bits each,
        ("failures", "i4"),  # and their number.
        ("minute", "i4", 3),  # The source's flows, hosts and ports in the last 60 s.
        ("reason", "u1"),
        ("alarm", "?"),
        ("first", "?"),  # Whether the alarm opens a scan: its source had none for QUIET seconds.
    ],
    align=True,
)
# A scan is over, and a failed contact forgotten, after QUIET seconds without another.
QUIET, SUCCESS_SECONDS = 3600.0, 86_400.0
# Each of the two tables has at most this many buckets of _WAYS entries.
MOST_BUCKETS, _WAYS = 2**16, 8
# An entry is free again once it `ends`. `over` is the reason of a tally that has passed its limit.
_CONTACT = np.dtype([("key", "i8"), ("ends", "f8"), ("count", "i4"), ("over", "i4")])
_TALLY = np.dtype([*_CONTACT.descr, ("since", "f8"), ("trail", "i8")])
# A scan that has had its alert is kept as firmly as a tally of _SCAN_COUNT, or a flood would reopen it.
_MOST_COUNT, _SCAN_COUNT = 2**30, 16
# A busy client comes back to the same few dead hosts of a popular network, hour after hour.
_SUBNET_LEAK = 8
# Places in `marks`: the entries made in each table, and the latest time in microseconds.
_CONTACTS, _TALLIES, _CLOCK = range(3)
_TCP, _UDP = int(Proto.TCP), int(Proto.UDP)
_ESTABLISHED = sum(1 << State[name] for name in ("SF", "S1", "S2", "S3"))
_RESET = 1 << State.RSTO | 1 << State.RSTR
_SYN, _SYN_ACK, _ACK, _RST, _HANDSHAKE, _REPLIES = map(history_bits, ("S", "H", "A", "R", "hA", "hadf"))
_REFUSAL = history_bits("r")
# An ECHO is a SYN-ACK that answers nothing. Floods that forge addresses spray those over whole networks, so
# it counts on one host only. So do failures that are often harmless: DOUBTFUL ones weigh 1/2, FAINT 1/12.
NEUTRAL, SUCCESS, FAILURE, ECHO, DOUBTFUL, FAINT = range(6)
_SCORE, _PORTS, _TARGET = int(Reason.SCORE), int(Reason.PORTS), int(Reason.TARGET)


class Memory:
    """Turns scores into verdicts. Without limits, a score above the threshold is an alarm, as in the paper.

    When a table is full, the entry with the lowest count makes way. So a flood of sources that fail once each
    displaces its own kind, and not a scanner that has failed twice.
    """

    def __init__(self, limits: Limits | None, threshold: float, secret: int) -> None:
        self._limits = np.array(astuple(limits) if limits else (), np.float64)
        self._threshold, self._secret = threshold, secret
        self._tables = [np.zeros((16, _WAYS), _CONTACT), np.zeros((16, _WAYS), _TALLY)]
        self._marks = np.zeros(3, np.int64)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._tables, twin._marks = [copied(table) for table in self._tables], self._marks.copy()
        return twin

    def judge(self, records: Records, scores: Floats) -> Records:
        """A VERDICT for each record."""
        verdicts, done = np.zeros(len(records), VERDICT), 0
        settings = (self._limits, self._threshold, self._secret, MOST_BUCKETS)
        while True:
            done = _judge(records, scores, done, verdicts, self._marks, *self._tables, *settings)
            if done == len(records):
                return verdicts
            for at, table in enumerate(self._tables):
                if self._marks[at] > len(table) < MOST_BUCKETS:
                    self._tables[at] = _doubled(table)


def _doubled(table: Records) -> Records:
    """One more bit of each key now says in which half it belongs."""
    larger, upper = twice(table), table["key"] & len(table) != 0
    larger["ends"][: len(table)][upper] = larger["ends"][len(table) :][~upper] = 0
    return larger


@jit.kernel
def outcome(record: np.void) -> int:
    """What a record says about its first contact: one of the codes above."""
    history, tcp = record["history"], record["proto"] == _TCP
    if record["proto"] == _UDP and record["resp_pkts"] == 0:
        # Calls, games and traceroute go unanswered on high ports all day.
        return DOUBTFUL if record["port"] < 1024 else FAINT
    if not tcp or record["orig_pkts"] == 0 < record["resp_pkts"]:
        return NEUTRAL
    if _ESTABLISHED >> record["state"] & 1:
        return SUCCESS
    if history & _SYN:
        if not _RESET >> record["state"] & 1:
            return FAILURE
        talked = record["resp_bytes"] > 0 or history & _HANDSHAKE == _HANDSHAKE
        return SUCCESS if talked else FAILURE
    # Without a SYN, it may be the middle or the end of a connection that the sensor joined late.
    if history & _REPLIES or (history & _RST and not history & _REFUSAL):
        return NEUTRAL
    return ECHO if history & _SYN_ACK else DOUBTFUL if history & _ACK else FAILURE


@jit.kernel
def _entry(table: Records, key: int, marks: Ints, made: int) -> np.void:
    """The key's entry. A new one has a count of 0, and ends now unless the caller gives it longer."""
    bucket, now = table[key & (len(table) - 1)], marks[_CLOCK] / 1e6
    for way in range(_WAYS):
        if bucket[way]["key"] == key and bucket[way]["ends"] > now:
            return bucket[way]
    weakest, least = 0, np.inf
    for way in range(_WAYS):
        if bucket[way]["ends"] <= now:
            weakest = way
            break
        # Lots are drawn among equals, so that a slow scanner has a chance however fast the flood.
        worth = bucket[way]["count"] + (mixed(key, bucket[way]["key"]) & 0xFFFF) / 0x10000
        if worth < least:
            weakest, least = way, worth
    marks[made] += 1
    entry = bucket[weakest]
    entry["key"], entry["ends"], entry["count"], entry["over"] = key, now, 0, 0
    return entry


@jit.kernel
def _is_first(contacts: Records, key: int, seconds: float, marks: Ints) -> bool:
    """Whether the contact is new. It is remembered from now on for at least this long."""
    contact = _entry(contacts, key, marks, _CONTACTS)
    contact["ends"] = max(contact["ends"], marks[_CLOCK] / 1e6 + seconds)
    contact["count"] = min(contact["count"] + 1, 2)
    return contact["count"] == 1


@jit.kernel
def _judge(
    records: Records,
    scores: Floats,
    start: int,
    verdicts: Records,
    marks: Ints,
    contacts: Records,
    tallies: Records,
    limits: Floats,
    threshold: float,
    secret: int,
    most: int,
) -> int:
    """Fill `verdicts` from `start` on. Gives the record at which a table must grow, or else their number."""
    for at in range(start, len(records)):
        if marks[_CONTACTS] > len(contacts) < most or marks[_TALLIES] > len(tallies) < most:
            return at
        record, verdict = records[at], verdicts[at]
        marks[_CLOCK] = max(marks[_CLOCK], np.int64(np.rint(record["ts"] * 1e6)))
        source = mixed(mixed(secret, record["source_high"]), record["source"])
        verdict["score"] = scores[at]
        if len(limits):
            _weigh(record, verdict, source, marks, contacts, tallies, limits, secret)
        elif scores[at] > threshold:
            verdict["reason"] = _SCORE
        if verdict["reason"]:
            scan = _entry(tallies, source + 1, marks, _TALLIES)
            verdict["alarm"], verdict["first"] = True, scan["count"] == 0
            scan["ends"], scan["count"] = marks[_CLOCK] / 1e6 + QUIET, _SCAN_COUNT
    return len(records)


@jit.kernel
def _weigh(
    record: np.void,
    verdict: np.void,
    source: int,
    marks: Ints,
    contacts: Records,
    tallies: Records,
    limits: Floats,
    secret: int,
) -> None:
    """Enter a record in the tallies. A weight is kept as the time at which it will have leaked away."""
    result, now = outcome(record), marks[_CLOCK] / 1e6
    if result == NEUTRAL:
        return
    crowd, boost, credit, jitter, lasts = (
        limits[3],
        limits[4],
        limits[5],
        limits[6],
        3600 / max(limits[7], 1e-3),
    )
    port = np.int64(record["port"]) + (np.int64(record["proto"]) << 16)
    host = mixed(mixed(secret + 1, record["target_high"]), record["target"])
    subnet = mixed(record["target_high"], record["target"] >> 8)
    keys = (mixed(source, host), source, mixed(source + 2, port), mixed(source + 3, subnet))
    # A cheap first contact must not make the real probe after it look like a retry.
    contact = mixed(keys[0] + max(result - FAILURE, 0), port)
    if not _is_first(contacts, contact, SUCCESS_SECONDS if result == SUCCESS else QUIET, marks):
        return
    if result == SUCCESS:
        for key in keys[1:3]:
            for entry in tallies[key & (len(tallies) - 1)]:
                if entry["key"] == key and not entry["over"]:
                    entry["ends"] -= credit * lasts
        return

    target = _entry(tallies, host, marks, _TALLIES)
    if result != FAINT and _is_first(contacts, mixed(host, port), QUIET, marks):
        # Capped, so that a host's clients are not held to the lower limit for days after one scan.
        target["ends"] = min(target["ends"] + lasts, now + (crowd + 2) * lasts)
        target["count"] = min(target["count"] + 1, _MOST_COUNT)
    shared = result != FAINT and 0 < crowd < (target["ends"] - now) / lasts
    step = 1 / 12 if result == FAINT else 0.5 if result == DOUBTFUL else 1 + boost * verdict["score"]
    scale = 1 - jitter * (mixed(source, secret) & 0xFFFF) / 0x10000
    for kind in range(4 if result == FAILURE else 1):
        limit, unit = (limits[kind], lasts) if kind < 3 else (limits[8], lasts / _SUBNET_LEAK)
        if limit == 0:
            continue
        tally = _entry(tallies, keys[kind], marks, _TALLIES)
        tally["since"] = min(tally["since"], record["ts"]) if tally["count"] else record["ts"]
        tally["trail"] = (tally["trail"] << 16 if tally["count"] else 0) | record["port"]
        tally["ends"], tally["count"] = tally["ends"] + step * unit, min(tally["count"] + 1, _MOST_COUNT)
        pressure, reason = (tally["ends"] - now) / unit / (limit * scale), _PORTS + kind
        if tally["over"]:
            pressure, reason = 2.0, tally["over"]
        elif kind == 0 and shared:
            pressure, reason = 2 * pressure, reason if pressure > 1 else _TARGET
        if pressure > 1:
            # It stays over its limit while the scan lasts, and then starts afresh.
            tally["over"], tally["ends"] = reason, now + QUIET
        if pressure > verdict["pressure"]:
            verdict["pressure"], verdict["reason"], verdict["failures"] = (
                pressure,
                tally["over"],
                tally["count"],
            )
            verdict["since"], verdict["trail"] = tally["since"], tally["trail"]
