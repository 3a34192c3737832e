"""Threshold Random Walk and leaky buckets: the kernel that adds up failed first contacts.

A *first contact* is a source's first connection to a host and port, as in Jung et al., "Fast Portscan
Detection Using Sequential Hypothesis Testing". Retries and polls count once. Each failed one adds
weight to several *tallies*: of its source on that host, anywhere, on that port, and in that subnet. A tally
leaks at a steady rate, and raises an alarm once it passes its limit.

Contacts and tallies live in two set-associative hash tables of bounded size. A tally's weight is stored as
the time at which it will have leaked away, so an entry needs no upkeep, and is free again once it `expires`.
"""

from dataclasses import fields

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.scan.detection.verdicts import QUIET_SECONDS, AlarmLimits, Reason
from redan.scan.features import hash_pair
from redan.scan.records import ConnState, Proto, Records, history_bits

ENTRIES_PER_BUCKET = 8
# A contact's `mark` is 1 if it has succeeded. A tally's is its `Reason` once it has passed its limit.
CONTACT = np.dtype([("key", "i8"), ("expires", "f8"), ("count", "i4"), ("mark", "i4"), ("since", "f8")])
TALLY = np.dtype([*CONTACT.descr, ("trail", "i8")])
_DAY = 86_400.0
_MAX_COUNT = 2**30
# A scan that has had its alert is kept as firmly as a tally of this count, or a flood would reopen it.
_OPEN_SCAN_COUNT = 16
# The subnet's tally leaks this much faster: a busy client comes back to the same few dead hosts of a popular
# network, hour after hour.
_SUBNET_LEAK = 8

# Positions in `counters`: the entries made in each table, and the latest time in microseconds.
_CONTACTS_MADE, _TALLIES_MADE, _CLOCK = range(3)
# Positions in `limits`, which holds the fields of `AlarmLimits`.
_POSITION = {field.name: position for position, field in enumerate(fields(AlarmLimits))}
_TARGET_LIMIT, _BOOST, _CREDIT, _JITTER, _LEAK = (
    _POSITION[name] for name in ("target", "boost", "credit", "jitter", "leak")
)
# A source's tallies, and then two of its IPv6 /64, in which one machine can take any number of addresses.
_HOST_TALLY, _WALK_TALLY, _SWEEP_TALLY, _SUBNET_TALLY, _DAILY_TALLY, _ANSWERED_TALLY = range(6)
_PREFIX_HOST_TALLY, _PREFIX_SWEEP_TALLY = 6, 7
_LIMIT_NAMES = ("ports", "walk", "sweep", "subnet", "daily", "answered", "ports", "sweep")
_LIMIT_OF = tuple(_POSITION[name] for name in _LIMIT_NAMES)
_REASON_OF = tuple(int(Reason.PORTS if name == "daily" else Reason[name.upper()]) for name in _LIMIT_NAMES)
_WEB_PORTS = (80, 443)

# What a record says about its first contact. An echo is a SYN-ACK that answers nothing; floods that forge
# addresses spray those over whole networks. A one-sided connection is a handshake of which the sensor saw
# only the client's half. The last four are often harmless, and count on one host only.
_NEUTRAL, _SUCCESS, _FAILURE, _ECHO, _ONE_SIDED, _DOUBTFUL, _FAINT = range(7)
# By outcome: its weight, and a bit for each tally that it always goes into.
_WEIGHTS = (0.0, 1.0, 1.0, 1.0, 1 / 2, 1 / 2, 1 / 12)
_TALLIES_OF = (0, 0, (1 << _ANSWERED_TALLY) - 1, *[1 << _HOST_TALLY] * 4)
# In a sweep, a success outweighs four one-sided connections: some sensors miss the replies of half the flows.
_FORGED_WEIGHT = 1 / 4

# Plain integers, for the kernels.
_TCP, _UDP = int(Proto.TCP), int(Proto.UDP)
_SCORE, _TARGET = int(Reason.SCORE), int(Reason.TARGET)
_ESTABLISHED_STATES = sum(1 << ConnState[name] for name in ("SF", "S1", "S2", "S3"))
_RESET_STATES = 1 << ConnState.RSTO | 1 << ConnState.RSTR
_SYN, _SYN_ACK, _ACK, _RST, _REFUSAL = map(history_bits, "SHARr")
_HANDSHAKE, _REPLIES = history_bits("hA"), history_bits("hadf")


@jit.jitable
def must_grow(buckets: int, entries_made: int, max_buckets: int) -> bool:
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
    # With no packet of the originator's, the sensor missed them or dropped them for their checksums.
    is_unseen = record["orig_pkts"] == 0 and (record["resp_pkts"] > 0 or not history)
    if record["proto"] != _TCP or is_unseen:
        return _NEUTRAL
    if _ESTABLISHED_STATES >> record["state"] & 1:
        return _SUCCESS
    if history & _SYN and history & _ACK and record["resp_pkts"] == 0:
        return _ONE_SIDED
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
    for slot in range(ENTRIES_PER_BUCKET):
        if bucket[slot]["key"] == key and bucket[slot]["expires"] > now:
            return bucket[slot]
    victim = 0
    lowest = np.inf
    for slot in range(ENTRIES_PER_BUCKET):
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
    entry["mark"] = 0
    return entry


@jit.helper
def _last_counted(contacts: Records, key: int, succeeded: bool, counters: Ints) -> float:
    """Remember a contact for a day, and say when it last counted: -1 if never, infinity if it must not now.

    A retry within the hour does not count, and neither does a contact that once succeeded.
    """
    now = counters[_CLOCK] / 1e6
    contact = _entry(contacts, key, counters, _CONTACTS_MADE)
    last_counted = contact["since"] if contact["count"] else -1.0
    if contact["count"] and (contact["mark"] or contact["expires"] - _DAY > now - QUIET_SECONDS):
        last_counted = np.inf
    else:
        contact["since"] = now
    contact["expires"] = now + _DAY
    contact["count"] = min(contact["count"] + 1, 2)
    contact["mark"] |= succeeded
    return last_counted


@jit.kernel
def judge(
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
        if must_grow(len(contacts), counters[_CONTACTS_MADE], max_buckets):
            return row
        if must_grow(len(tallies), counters[_TALLIES_MADE], max_buckets):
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
            scanner = hash_pair(secret, record["source_high"]) if verdict["shared"] else source
            open_scan = _entry(tallies, scanner + 1, counters, _TALLIES_MADE)
            verdict["alarm"] = True
            verdict["first"] = open_scan["count"] == 0
            open_scan["expires"] = counters[_CLOCK] / 1e6 + QUIET_SECONDS
            open_scan["count"] = _OPEN_SCAN_COUNT
    return len(records)


@jit.helper
def _is_sweepable(record: np.void) -> bool:
    """Whether reaching many hosts of a /24 on this port is unusual. Browsers do it to content networks."""
    is_near = (
        record["source_high"] == record["target_high"] and not (record["source"] ^ record["target"]) >> 16
    )
    return is_near or record["port"] not in _WEB_PORTS


@jit.helper
def _is_forged(record: np.void, outcome: int, path: int, contacts: Records, counters: Ints) -> bool:
    """Whether a connection is one-sided although the sensor sees replies on its `path`: source, port and /16.

    A scanner can follow each SYN with an ACK of its own, but it finds a host only by such a reply.
    """
    if outcome == _ONE_SIDED:
        own = _entry(contacts, path, counters, _CONTACTS_MADE)
        own["expires"] = counters[_CLOCK] / 1e6 + _DAY
        own["count"] = 2
        return bool(own["mark"])
    if record["resp_pkts"] > 0:
        for entry in contacts[path & (len(contacts) - 1)]:
            if entry["key"] == path:
                entry["mark"] = 1
    return False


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
    verdict["failed"] = outcome != _SUCCESS
    now = counters[_CLOCK] / 1e6
    # The seconds in which a weight of 1 leaks away.
    leak_seconds = 3600 / max(limits[_LEAK], 1e-3)
    port = np.int64(record["port"]) + (np.int64(record["proto"]) << 16)
    host = hash_pair(hash_pair(secret + 1, record["target_high"]), record["target"])
    subnet = hash_pair(source + 3, hash_pair(record["target_high"], record["target"] >> 8))
    pair = hash_pair(source, host)
    prefix = hash_pair(secret, record["source_high"])
    # By tally. The small offsets keep keys of different kinds apart.
    keys = (
        pair, source, hash_pair(source + 2, port), subnet, pair + 1, hash_pair(subnet, port),
        hash_pair(prefix + 2, host), hash_pair(prefix + 3, port),
    )  # fmt: skip
    path = hash_pair(keys[_SWEEP_TALLY], hash_pair(record["target_high"], record["target"] >> 16))
    is_forged = _is_forged(record, outcome, path, contacts, counters)
    # A cheap first contact must not make the real probe after it look like a retry, so it has its own key.
    contact = hash_pair(pair + max(outcome - _FAILURE, 0), port)
    last_counted = _last_counted(contacts, contact, outcome == _SUCCESS, counters)
    if last_counted > now:
        return

    weight = 1 + limits[_BOOST] * verdict["score"] if outcome in (_FAILURE, _ECHO) else _WEIGHTS[outcome]
    kinds = _TALLIES_OF[outcome] | is_forged << _SWEEP_TALLY
    verdict["answered"] = outcome in (_SUCCESS, _ONE_SIDED) and _is_sweepable(record)
    if verdict["answered"]:
        kinds |= 1 << _ANSWERED_TALLY
    target_is_scanned = False
    if outcome == _SUCCESS:
        for kind in (_WALK_TALLY, _SWEEP_TALLY, _PREFIX_SWEEP_TALLY):
            if kind != _PREFIX_SWEEP_TALLY or record["source_high"]:
                _credit(tallies, keys[kind], limits[_CREDIT] * leak_seconds)
    elif outcome != _FAINT:
        target = _entry(tallies, host, counters, _TALLIES_MADE)
        if _is_new(target, _last_counted(contacts, hash_pair(host, port), False, counters), now):
            _add_contact(target, record, leak_seconds)
            # Capped, so that a host's clients are not held to the lower limit for days after one scan.
            target["expires"] = min(target["expires"], now + (limits[_TARGET_LIMIT] + 2) * leak_seconds)
        target_is_scanned = 0 < limits[_TARGET_LIMIT] < (target["expires"] - now) / leak_seconds

    jitter = 1 - limits[_JITTER] * _uniform(source, secret)
    for kind in range(len(keys)):
        limit = limits[_LIMIT_OF[kind]]
        shared = kind >= _PREFIX_HOST_TALLY
        if limit == 0 or not kinds >> kind & 1 or (shared and verdict["reason"]):
            continue
        unit = leak_seconds / _SUBNET_LEAK if kind in (_SUBNET_TALLY, _ANSWERED_TALLY) else leak_seconds
        tally = _entry(tallies, keys[kind], counters, _TALLIES_MADE)
        if not _is_new(tally, last_counted, now):
            continue
        if shared:
            # Many clients may fail at one dead service, which is one contact of their prefix.
            if not _is_new(
                tally, _last_counted(contacts, hash_pair(keys[kind] + host, port), False, counters), now
            ):
                continue
            jitter = 1 - limits[_JITTER] * _uniform(prefix, secret)
        own_weight = _FORGED_WEIGHT if is_forged and kind == _SWEEP_TALLY else weight
        _add_contact(tally, record, unit if kind == _ANSWERED_TALLY else own_weight * unit)
        pressure = (tally["expires"] - now) / unit / (limit * jitter)
        reason = _REASON_OF[kind]
        if kind == _DAILY_TALLY:
            tally["expires"] = now + _DAY
            pressure = tally["count"] / (limit - 0.5)
        if tally["mark"]:
            pressure = 2.0
            reason = tally["mark"]
        elif kind == _HOST_TALLY and target_is_scanned:
            reason = reason if pressure > 1 else _TARGET
            pressure *= 2
        # An address that changes with every few probes is known by its first failure on each host.
        if kind == _HOST_TALLY and tally["count"] == 1 and outcome == _FAILURE and record["source_high"]:
            kinds |= 1 << _PREFIX_HOST_TALLY | 1 << _PREFIX_SWEEP_TALLY
        if pressure > 1:
            # It stays over its limit while the scan lasts, and then starts afresh.
            tally["mark"] = reason
            tally["expires"] = now + QUIET_SECONDS
        if pressure > verdict["pressure"]:
            verdict["pressure"] = pressure
            verdict["reason"] = tally["mark"]
            verdict["failures"] = tally["count"]
            verdict["since"] = tally["since"]
            verdict["trail"] = tally["trail"]
            verdict["shared"] = shared


@jit.helper
def _is_new(tally: np.void, last_counted: float, now: float) -> bool:
    """Whether the tally lacks a contact. It has any that counted in its life, so a slow poll adds nothing."""
    return last_counted <= now and (tally["count"] == 0 or last_counted < tally["since"])


@jit.helper
def _credit(tallies: Records, key: int, seconds: float) -> None:
    """Take a weight from the key's tally, if there is one and it is below its limit."""
    for entry in tallies[key & (len(tallies) - 1)]:
        if entry["key"] == key and not entry["mark"]:
            entry["expires"] -= seconds


@jit.helper
def _add_contact(tally: np.void, record: np.void, seconds: float) -> None:
    """Add a contact whose weight leaks away in `seconds`."""
    if tally["count"]:
        tally["since"] = min(tally["since"], record["ts"])
        tally["trail"] = tally["trail"] << 16 | record["port"]
    else:
        tally["since"] = record["ts"]
        tally["trail"] = record["port"]
    tally["expires"] += seconds
    tally["count"] = min(tally["count"] + 1, _MAX_COUNT)
