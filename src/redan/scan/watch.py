"""Running a scan detector on a connection log: a reorder buffer, the detector, and one alert for each scan.

A sensor logs a connection when it ends, and the detector needs connections in the order of their start.
Records therefore wait in a buffer, and are sorted before they are judged.
"""

import os
import time
from collections import deque
from collections.abc import Iterator
from heapq import nlargest
from pathlib import Path
from threading import Event

import numpy as np

from redan.core.text import plural
from redan.scan.detection.alerts import ScanAlert, alert_for
from redan.scan.detector import ScanDetector, open_detector
from redan.scan.logs import Paths, ReadCounts, following, oldest_first, read_pieces
from redan.scan.records import Records, in_order, join_records

# The records that wait to be sorted, and those that are judged at a time. Both count records, so that the
# pieces in which a log is read do not change the alerts.
BUFFER_RECORDS = 2**17
BLOCK_RECORDS = 2**15
# How long a followed log's records wait for earlier ones, and the pause between looks at the file.
HOLD_SECONDS = 2.0
POLL_SECONDS = 0.1
# A leap of the log's clock is believed once _LEAP_RECORDS of the last _RECENT_RECORDS have made it. Believing
# one wrong date would empty the detector's memory, and stop its clock until that date.
_LEAP_SECONDS = 120.0
_LEAP_RECORDS = 4
_RECENT_RECORDS = 64
# The log has gone back in time when this many records in a row ended _SETBACK_SECONDS before its clock.
# That is well past a sensor's time-outs, so neither long connections nor an unanswered flood can do it.
SETBACK_RECORDS = 256
_SETBACK_SECONDS = 900.0


class Watcher:
    """Turns connection records into alerts, in bounded memory.

    Args:
        model: A scan detector, or the path of its `.redan` file.

    Attributes:
        counts: What has been read from logs.
        alerts: The number of alerts so far.
        late: The number of records that came after later ones had been judged.
    """

    def __init__(self, model: ScanDetector | str | os.PathLike[str]) -> None:
        self.detector = model if isinstance(model, ScanDetector) else open_detector(model)
        self.counts = ReadCounts()
        self.alerts = 0
        self.late = 0
        self._monitor = self.detector.monitor()
        self._buffer: list[Records] = []
        # The latest time judged, and when that was by this machine's clock.
        self._clock = 0.0
        self._clock_moved_at = time.monotonic()
        self._records_set_back = 0

    def feed(self, records: Records) -> Iterator[ScanAlert]:
        """Take `records`, and give the alerts among those that need wait no longer."""
        self._buffer.append(records)
        capacity = BUFFER_RECORDS + BLOCK_RECORDS
        while sum(map(len, self._buffer)) >= capacity:
            newest = self._buffer.pop()
            room = capacity - sum(map(len, self._buffer))
            # Each array is let go before the next is made, so that at most two copies exist.
            self._buffer = [join_records([*self._buffer, newest[:room]])]
            ordered = in_order(self._buffer.pop())
            self._buffer = [ordered[BLOCK_RECORDS:], newest[room:]]
            yield from self._judge(ordered[:BLOCK_RECORDS])
            del ordered

    def flush(self, until: float = np.inf) -> Iterator[ScanAlert]:
        """Judge the waiting records up to the time `until`, and give their alerts."""
        ordered = in_order(*self._buffer)
        due = np.searchsorted(ordered["ts"], until, "right")
        self._buffer = [ordered[due:]]
        for start in range(0, due, BLOCK_RECORDS):
            yield from self._judge(ordered[start : min(start + BLOCK_RECORDS, due)])

    def read(self, logs: Paths) -> Iterator[ScanAlert]:
        """The alerts of finished `logs`: files, or folders of them."""
        for records, _ in read_pieces(oldest_first(logs), self.counts):
            yield from self.feed(records)
        yield from self.flush()

    def follow(
        self, log: str | os.PathLike[str], stop: Event | None = None, hold: float = HOLD_SECONDS
    ) -> Iterator[ScanAlert]:
        """The alerts of a growing log.

        Args:
            log: The file, which is followed by name.
            stop: Ends the watch when it is set.
            hold: The seconds that a record waits for earlier ones.
        """
        stop = stop or Event()
        # When to flush, by this machine's clock, and up to which time of the log.
        flushes: deque[tuple[float, float]] = deque()
        recent_times: deque[float] = deque(maxlen=_RECENT_RECORDS)
        for records in following.follow(Path(log), self.counts):
            if records is not None:
                recent_times.extend(records["ts"][-_RECENT_RECORDS:].tolist())
                yield from self.feed(records)
            elif not any(map(len, self._buffer)):
                flushes.clear()
            else:
                confirmed_time = min(nlargest(_LEAP_RECORDS, recent_times))
                flushes.append((time.monotonic() + hold, self._watermark(confirmed_time)))
                due = []
                while flushes and flushes[0][0] <= time.monotonic():
                    due.append(flushes.popleft()[1])
                if due:
                    yield from self.flush(max(due))
            if stop.wait(POLL_SECONDS if records is None else 0):
                break
        yield from self.flush()

    def notes(self) -> list[str]:
        """What the user should know about the records so far."""
        notes = self.counts.notes()
        if self.late:
            late = plural(self.late, "record")
            notes.append(f"{late} came too late to be put in order, and counted as of their arrival.")
        if evicted := self._monitor.windows.evicted:
            notes.append(f"{plural(evicted, 'record')} left the 60 s window early, to bound the memory.")
        return notes

    def _watermark(self, confirmed_time: float) -> float:
        """The latest time that the log has surely reached: the last before a leap that is not confirmed."""
        reached = max(self._clock, confirmed_time)
        later = np.concatenate([part["ts"][part["ts"] > reached] for part in self._buffer])
        times = np.append(reached, np.sort(later))
        # On a quiet network, a gap in the log is time that has really passed.
        idle_seconds = time.monotonic() - self._clock_moved_at
        leaps = np.diff(times, append=np.inf) > _LEAP_SECONDS + idle_seconds
        return float(times[leaps.argmax()])

    def _judge(self, records: Records) -> Iterator[ScanAlert]:
        is_set_back = (records["ts"] + records["duration"]).max() < self._clock - _SETBACK_SECONDS
        self._records_set_back = self._records_set_back + len(records) if is_set_back else 0
        if self._records_set_back >= SETBACK_RECORDS:
            self._monitor.reset()
            self._clock = 0.0
            self._records_set_back = 0
        self.late += int(np.searchsorted(records["ts"], self._clock))
        if records["ts"][-1] > self._clock:
            self._clock = records["ts"][-1]
            self._clock_moved_at = time.monotonic()
        verdicts = self._monitor.observe(records)
        for row in np.flatnonzero(verdicts["first"]):
            self.alerts += 1
            yield alert_for(records[row], verdicts[row])
