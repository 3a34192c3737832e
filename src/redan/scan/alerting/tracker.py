"""The open scans: each gets an alert at its first alarm, and its extent is counted until it is quiet.

Events are given in order of the log's time, so the blocks in which records come do not change them.
"""

import json
import math
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from redan.scan.alerting import alerts
from redan.scan.alerting.alerts import DigestEntry, ScanAlert, ScanExtent
from redan.scan.alerting.settings import WatchSettings
from redan.scan.detection.verdicts import QUIET_SECONDS, Reason
from redan.scan.records import BENIGN, CONNECTION, SCAN, Records, address_text, as_bytes

# The bounds on memory: the latest probes of all sources, in which a new scan's start is looked up; the open
# scans; and the words of all their sets of hosts and ports.
RECENT_PROBES = 2**16
_MAX_OPEN_SCANS = 2**13
_MAX_WORDS = 2**17
# A set of integers is a bitmap, of which only the words in use are kept: a /24 or 256 ports each.
_WORD_BITS = 256
# An update lists so many hosts whose ports were scanned, and fills a shorter list up with others.
_MAX_SCANNED, _LISTED_TARGETS = 256, 16
# This keeps a digest's line under 128 KiB.
_DIGEST_ENTRIES = 400
# A scan ends just after the detector forgets it, so that the next alarm is the detector's first again.
_CLOSING_SECONDS = QUIET_SECONDS + 0.001
_PORT_SCANS = (int(Reason.PORTS), int(Reason.TARGET))
_PROBE_FIELDS = ("ts", "target_high", "target", "proto", "port")

# The halves of an address. A whole IPv6 /64 has no low half.
ScannerKey = tuple[int, int | None]


@dataclass(slots=True)
class _OpenScan:
    alert: ScanAlert
    first: float
    last: float
    last_alarm: float
    complete: bool
    connections: int = 0
    # Its connections when a digest last listed it.
    digested: int = 0
    hosts: dict[int, int] = field(default_factory=dict)
    ports: dict[int, int] = field(default_factory=dict)
    # The hosts that raised an alarm by their ports alone. A dict keeps their order.
    scanned: dict[int, int] = field(default_factory=dict)

    def extent(self) -> ScanExtent:
        return ScanExtent(
            first=self.first,
            last=self.last,
            connections=self.connections,
            hosts=sum(map(int.bit_count, self.hosts.values())),
            ports=sum(map(int.bit_count, self.ports.values())),
            complete=self.complete,
        )

    def targets(self) -> list[str]:
        hosts = (
            word * _WORD_BITS + bit
            for word, bits in self.hosts.items()
            for bit in range(_WORD_BITS)
            if bits >> bit & 1
        )
        listed = dict.fromkeys([*self.scanned, *islice(hosts, _LISTED_TARGETS)])
        return [address_text(host, host >> 64) for host in listed]


class ScanTracker:
    """Turns verdicts into alerts, closing updates and digests, as `settings` say."""

    def __init__(self, settings: WatchSettings) -> None:
        self._settings = settings
        # The scans so far, by severity.
        self.found = Counter[str]()
        # The latest probes, whose label is SCAN if they failed. It is the start of `_store`.
        self._store: Records = np.empty(RECENT_PROBES, CONNECTION)
        self.recent = self._store[:0]
        self._dropped_until = -1.0
        # In order of their last alarms.
        self._open: OrderedDict[ScannerKey, _OpenScan] = OrderedDict()
        self._words = 0
        self._clock = 0.0
        self._digest: list[DigestEntry] = []
        self._digest_due = 0.0
        self._digest_parts = 0

    def __len__(self) -> int:
        return len(self._open)

    def dump(self) -> str:
        """As JSON, all that it knows but `recent`."""
        scans = [
            [key, *(getattr(scan, name) for name in _OpenScan.__slots__)] for key, scan in self._open.items()
        ]
        digest = [self._digest, self._digest_due, self._digest_parts]
        return json.dumps([scans, digest, self._clock, self._dropped_until])

    def restore(self, text: str, recent: Records) -> None:
        """The inverse of `dump`."""
        self._remember(recent)
        scans, digest, self._clock, self._dropped_until = json.loads(text)
        self._digest, self._digest_due, self._digest_parts = digest
        for (high, low), *values in scans:
            scan = self._open[high, low] = _OpenScan(*values)
            scan.hosts, scan.ports, scan.scanned = (
                {int(key): value for key, value in each.items()}
                for each in (scan.hosts, scan.ports, scan.scanned)
            )
            self._words += len(scan.hosts) + len(scan.ports)

    def observe(self, records: Records, verdicts: Records) -> Iterator[ScanAlert]:
        """Take in `records`, in order of time and at most half of `RECENT_PROBES`, with their `verdicts`."""
        rows = np.flatnonzero(verdicts["failed"] | verdicts["answered"] | verdicts["alarm"])
        probes, verdicts = records.take(rows), verdicts.take(rows)
        probes["label"] = np.where(verdicts["failed"], SCAN, BENIGN)
        self._remember(probes)
        earlier = len(self.recent) - len(probes)

        rows = np.flatnonzero(self._may_be_scanning(probes, verdicts))
        columns = [probes[name][rows].tolist() for name in ("source_high", "source", *_PROBE_FIELDS)]
        columns += [verdicts[name][rows].tolist() for name in ("reason", "failed", "first")]
        due = 0.0
        for row, high, low, *probe, reason, failed, first in zip(rows.tolist(), *columns, strict=True):
            now = max(probe[0], self._clock)
            if now > due:
                yield from self.advance(now)
                due = min(self._next_closing(), self._digest_due, now + _CLOSING_SECONDS)
            key: ScannerKey = (high, low) if (high, low) in self._open else (high, None)
            if (scan := self._open.get(key)) is None:
                if first:
                    key = (high, None if verdicts[row]["shared"] else low)
                    yield from self._begin(key, earlier + row, verdicts[row], now)
                continue
            if failed or reason:
                self._count(scan, probe, reason)
            if reason:
                scan.last_alarm = now
                self._open.move_to_end(key)

        self._clock = max(self._clock, float(records["ts"][-1]))
        yield from self.advance(self._clock)

    def advance(self, now: float) -> Iterator[ScanAlert]:
        """The updates and digests that are due before the log's time `now`."""
        while min(self._next_closing(), self._digest_due) < now:
            if self._next_closing() <= self._digest_due:
                yield from self._close_oldest()
                continue
            yield from self._write_digest(self._digest_due)
            period = 3600 * self._settings.digest_hours
            # With no digest it is still looked at now and then, since the settings may change at a restart.
            period = max(period, 1.0) if period else QUIET_SECONDS
            self._digest_due = (math.floor(now / period) + 1) * period
            self._digest_parts = 0

    def close(self) -> Iterator[ScanAlert]:
        """End every scan, as at the end of the log, and forget its time."""
        while self._open:
            yield from self._close_oldest()
        yield from self._write_digest(self._clock)
        self.recent = self.recent[:0]
        self._clock = self._digest_due = 0.0
        self._dropped_until = -1.0

    def _remember(self, probes: Records) -> None:
        """Add to `recent`, in place. When it is full, at least its older quarter is dropped."""
        kept = len(self.recent)
        if kept + len(probes) > RECENT_PROBES:
            dropped = max(kept + len(probes) - RECENT_PROBES, RECENT_PROBES // 4)
            self._dropped_until = max(self._dropped_until, float(self.recent["ts"][:dropped].max()))
            kept -= dropped
            as_bytes(self._store)[:kept] = as_bytes(self.recent)[dropped:]
        self.recent = self._store[: kept + len(probes)]
        as_bytes(self.recent)[kept:] = as_bytes(probes)

    def _may_be_scanning(self, probes: Records, verdicts: Records) -> np.ndarray:
        """A quick test that passes every probe of a scan that is open, or opens among `probes`."""
        lows = np.array([low for _, low in self._open if low is not None], np.int64)
        highs = np.array([high for high, low in self._open if low is None], np.int64)
        lows = np.append(lows, probes["source"][verdicts["alarm"]])
        highs = np.append(highs, probes["source_high"][verdicts["shared"] & verdicts["alarm"]])
        return np.isin(probes["source"], lows) | np.isin(probes["source_high"], highs)

    def _next_closing(self) -> float:
        return next((scan.last_alarm + _CLOSING_SECONDS for scan in self._open.values()), math.inf)

    def _begin(self, key: ScannerKey, row: int, verdict: np.void, now: float) -> Iterator[ScanAlert]:
        """Open the scan whose first alarm is on `recent[row]`."""
        rows = np.array([row])
        if verdict["failures"]:
            before = self.recent[:row]
            high, low = key
            own = np.flatnonzero(before["source_high"] == high if low is None else before["source"] == low)
            before = before.take(own)
            counts = (before["label"] == SCAN) | (verdict["reason"] == Reason.ANSWERED)
            # Other tallies of the source may have begun a little before the one that raised the alarm.
            counts &= (before["source_high"] == high) & (before["ts"] >= verdict["since"] - QUIET_SECONDS)
            rows = np.append(own[counts], row)
        probes = self.recent.take(rows)
        alert = alerts.opening_alert(probes, verdict, self._settings)
        complete = not verdict["failures"] or bool(verdict["since"] > self._dropped_until)
        scan = self._open[key] = _OpenScan(alert, alert["ts"], alert["ts"], now, complete)
        *earlier, last = probes[list(_PROBE_FIELDS)].tolist()
        for probe in earlier:
            self._count(scan, probe, reason=0)
        self._count(scan, last, reason=int(verdict["reason"]))
        self.found[alert["severity"]] += 1
        if self._is_announced(scan):
            yield alert
        if len(self._open) > _MAX_OPEN_SCANS:
            next(iter(self._open.values())).complete = False
            yield from self._close_oldest()

    def _count(self, scan: _OpenScan, probe: Sequence[Any], reason: int) -> None:
        """Add a probe, which has the `_PROBE_FIELDS`, to the scan's extent."""
        ts, high, low, proto, port = probe
        scan.connections += 1
        scan.first = min(scan.first, ts)
        scan.last = max(scan.last, ts)
        host = high << 64 | low % 2**64
        if reason in _PORT_SCANS and len(scan.scanned) < _MAX_SCANNED:
            scan.scanned[host] = 1
        for bitmap, value in ((scan.hosts, host), (scan.ports, proto << 16 | port)):
            word, bit = divmod(value, _WORD_BITS)
            if word in bitmap:
                bitmap[word] |= 1 << bit
            elif self._words < _MAX_WORDS or not bitmap:
                bitmap[word] = 1 << bit
                self._words += 1
            else:
                scan.complete = False

    def _is_announced(self, scan: _OpenScan) -> bool:
        """Whether the scan gets lines of its own. If not, it goes into the digest, if there is one."""
        severity = scan.alert["severity"]
        return severity != "info" and not (severity == "low" and self._settings.digest_hours)

    def _close_oldest(self) -> Iterator[ScanAlert]:
        _, scan = self._open.popitem(last=False)
        self._words -= len(scan.hosts) + len(scan.ports)
        if not self._is_announced(scan):
            yield from self._add_to_digest(scan, scan.last)
        elif self._settings.updates or len(scan.scanned) > 1:
            yield alerts.closing_update(scan.alert, scan.extent(), scan.targets())

    def _add_to_digest(self, scan: _OpenScan, now: float) -> Iterator[ScanAlert]:
        if self._settings.digest_hours and scan.connections > scan.digested:
            scan.digested = scan.connections
            alert = scan.alert
            source, target, severity = str(alert["source"]), alert["target"], alert["severity"]
            self._digest.append({"source": source, "target": target, "severity": severity, **scan.extent()})
            if len(self._digest) >= _DIGEST_ENTRIES:
                yield self._take_digest(now)

    def _write_digest(self, now: float) -> Iterator[ScanAlert]:
        """The digest of the scans that have ended since the last one, and of those that have grown."""
        for scan in self._open.values():
            if not self._is_announced(scan):
                yield from self._add_to_digest(scan, now)
        if self._digest:
            yield self._take_digest(now)

    def _take_digest(self, now: float) -> ScanAlert:
        scans, self._digest = self._digest, []
        self._digest_parts += 1
        return alerts.digest(now, self._digest_due, self._digest_parts, scans)
