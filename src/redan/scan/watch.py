"""From a connection log to one alert for each scan."""

import json
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from heapq import nlargest
from os import PathLike
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

from redan.core.text import counted
from redan.scan import following
from redan.scan.detector import ScanDetector, open_detector
from redan.scan.logs import Paths, Tally, oldest_first, pieces
from redan.scan.memory import QUIET, Reason
from redan.scan.records import Proto, Records, State, address_text, in_order, joined

Alert = dict[str, Any]
# A sensor logs a connection when it ends. This many records are held back to be put in order of their start,
# and judged BLOCK at a time. Both count records, so that the pieces in which a log is read do not show.
HELD, BLOCK = 2**17, 2**15
# The seconds that a followed log's records wait for earlier ones, and between looks at the file.
HOLD, POLL = 2.0, 0.1
# A leap of the log's clock by more seconds than this is believed once _WITNESSES of the last _RECENT records
# have made it. Believing one wrong date would empty the memory, and stop the clock until that date.
_LEAP, _WITNESSES, _RECENT = 120.0, 4, 64
# The log has gone back in time when BEHIND records in a row ended _SETBACK seconds before its clock.
# That is well past a sensor's time-outs, so neither long connections nor an unanswered flood can do it.
BEHIND, _SETBACK = 256, 900.0
_MOST_WRITTEN = 50_000


class Watcher:
    """Puts records in order, and turns a monitor's alarms into alerts. Its memory is bounded."""

    def __init__(self, model: ScanDetector | str | PathLike[str]) -> None:
        self.detector = model if isinstance(model, ScanDetector) else open_detector(model)
        self.tally = Tally()
        self.alerts = 0
        # Records that came after later ones had been judged.
        self.late = 0
        self._monitor = self.detector.monitor()
        self._held: list[Records] = []
        # The latest time judged, and when that was by this machine's clock.
        self._clock, self._moved = 0.0, time.monotonic()
        self._behind = 0

    def feed(self, records: Records) -> Iterator[Alert]:
        """Take records, and give the alerts among those that need wait no longer."""
        self._held.append(records)
        while sum(map(len, self._held)) >= HELD + BLOCK:
            last = self._held.pop()
            room = HELD + BLOCK - sum(map(len, self._held))
            self._held = [joined([*self._held, last[:room]])]
            ordered = in_order(self._held.pop())
            self._held = [ordered[BLOCK:], last[room:]]
            yield from self._judge(ordered[:BLOCK])
            del ordered

    def flush(self, until: float = np.inf) -> Iterator[Alert]:
        """Judge the held records up to this time."""
        ordered = in_order(*self._held)
        due = np.searchsorted(ordered["ts"], until, "right")
        self._held = [ordered[due:]]
        for start in range(0, due, BLOCK):
            yield from self._judge(ordered[start : min(start + BLOCK, due)])

    def read(self, logs: Paths) -> Iterator[Alert]:
        """The alerts of finished logs."""
        for records in pieces(oldest_first(logs), self.tally):
            yield from self.feed(records)
        yield from self.flush()

    def follow(
        self, log: str | PathLike[str], stop: Event | None = None, hold: float = HOLD
    ) -> Iterator[Alert]:
        """The alerts of a growing log, until `stop` is set."""
        stop = stop or Event()
        # When to judge, and up to which time.
        waiting: deque[tuple[float, float]] = deque()
        recent: deque[float] = deque(maxlen=_RECENT)
        for records in following.follow(Path(log), self.tally):
            if records is not None:
                recent.extend(records["ts"][-_RECENT:].tolist())
                yield from self.feed(records)
            elif not any(map(len, self._held)):
                waiting.clear()
            else:
                waiting.append((time.monotonic() + hold, self._horizon(min(nlargest(_WITNESSES, recent)))))
                due = []
                while waiting and waiting[0][0] <= time.monotonic():
                    due.append(waiting.popleft()[1])
                if due:
                    yield from self.flush(max(due))
            if stop.wait(POLL if records is None else 0):
                break
        yield from self.flush()

    def _horizon(self, witnessed: float) -> float:
        """The latest time that the log has surely reached. Later records wait, as in a finished log."""
        sure = max(self._clock, witnessed)
        times = np.append(
            sure, np.sort(np.concatenate([part["ts"][part["ts"] > sure] for part in self._held]))
        )
        # On a quiet network, a gap in the log is time that has really passed.
        leaps = np.diff(times, append=np.inf) > _LEAP + time.monotonic() - self._moved
        return float(times[leaps.argmax()])

    def notes(self) -> list[str]:
        """What the user should know about the records so far."""
        told = (
            (self.late, "came too late to be put in order, and counted as of their arrival"),
            (self._monitor.windows.crowded, "left the 60 s window early, to bound the memory"),
        )
        return [
            *self.tally.notes(),
            *(f"{counted(count, 'record')} {what}." for count, what in told if count),
        ]

    def _judge(self, records: Records) -> Iterator[Alert]:
        stale = (records["ts"] + records["duration"]).max() < self._clock - _SETBACK
        self._behind = (self._behind + len(records)) * bool(stale)
        if self._behind >= BEHIND:
            self._monitor.reset()
            self._clock, self._behind = 0.0, 0
        self.late += int(np.searchsorted(records["ts"], self._clock))
        if records["ts"][-1] > self._clock:
            self._clock, self._moved = records["ts"][-1], time.monotonic()
        verdicts = self._monitor.observe(records)
        for at in np.flatnonzero(verdicts["first"]):
            self.alerts += 1
            yield _alert(records[at], verdicts[at])


class Written:
    """The alerts in an earlier run's output, so that a restart does not repeat them."""

    def __init__(self, lines: Iterable[bytes] = ()) -> None:
        self._times: dict[str, list[float]] = {}
        for line in deque(lines, _MOST_WRITTEN):
            with suppress(ValueError, TypeError, KeyError, RecursionError, OverflowError):
                alert = json.loads(line)
                self._times.setdefault(alert["source"], []).append(float(alert["ts"]))

    def __contains__(self, alert: Alert) -> bool:
        return any(abs(alert["ts"] - ts) < QUIET for ts in self._times.get(alert["source"], ()))


def watch(
    model: ScanDetector | str | PathLike[str], log: Any, *, follow: bool = False, stop: Event | None = None
) -> Iterator[Alert]:
    """The alerts that `redan watch` writes. Without `follow`, `log` may be several files or folders."""
    watcher = Watcher(model)
    return watcher.follow(log, stop) if follow else watcher.read(log)


def _alert(record: np.void, verdict: np.void) -> Alert:
    source = address_text(record["source"], record["source_high"])
    target = address_text(record["target"], record["target_high"])
    ts, port, failures = float(record["ts"]), int(record["port"]), int(verdict["failures"])
    reason = Reason(verdict["reason"])
    evidence: dict[str, Any] = {"state": State(record["state"]).name, "score": float(verdict["score"])}
    evidence["last_minute"] = dict(zip(("flows", "hosts", "ports"), verdict["minute"].tolist(), strict=True))
    if failures:
        ports = [int(verdict["trail"]) >> 16 * back & 0xFFFF for back in reversed(range(min(failures, 4)))]
        evidence |= {"failures": failures, "since": float(verdict["since"]), "last_ports": ports}
    told = {
        Reason.SCORE: f"made a connection to {target} that the classifier takes for a probe",
        Reason.PORTS: f"tried {failures} ports of {target} in vain",
        Reason.WALK: f"failed at {failures} first contacts, with few successes between",
        Reason.SWEEP: f"tried port {port} of {failures} hosts in vain",
        Reason.SUBNET: f"tried {failures} ports in vain on hosts in the subnet of {target}",
        Reason.TARGET: f"tried {failures} ports of {target} in vain, and other sources tried more",
    }
    return {
        "ts": ts,
        "time": datetime.fromtimestamp(ts, UTC).isoformat(timespec="microseconds"),
        "source": source,
        "target": target,
        "port": port,
        "proto": Proto(record["proto"]).name.lower(),
        "reason": reason.name.lower(),
        "summary": f"{source} {told[reason]}.",
        "evidence": evidence,
    }
