"""Running a scan detector on a connection log: a reorder buffer, the detector, and one alert for each scan.

A sensor logs a connection when it ends, and the detector needs connections in the order of their start.
Records therefore wait in a buffer, and are sorted before they are judged.
"""

import hashlib
import json
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from heapq import nlargest
from itertools import chain
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

import numpy as np

from redan.core.errors import InputError
from redan.core.text import plural
from redan.data.flows.sensors import SensorFormat
from redan.scan.alerting.alerts import ScanAlert
from redan.scan.alerting.settings import WatchSettings
from redan.scan.alerting.state import StateFolder
from redan.scan.alerting.tracker import ScanTracker
from redan.scan.detector import Monitor, ScanDetector, open_detector
from redan.scan.logs import Paths, ReadCounts, following, oldest_first, read_pieces
from redan.scan.logs.following import LogPosition
from redan.scan.logs.joining import JOIN_SECONDS
from redan.scan.logs.reading import ConnectionReader, FlowBatch
from redan.scan.records import CONNECTION, Records
from redan.scan.reorder import ReorderBuffer

if TYPE_CHECKING:
    from redan.scan.flow_model import FlowModel

# The records that wait to be sorted, and those that are judged at a time. Both count records, so that the
# pieces in which a log is read do not change the alerts.
BUFFER_RECORDS = 2**17
BLOCK_RECORDS = 2**15
# How long a followed log's records wait for earlier ones, and the pause between looks at the file.
HOLD_SECONDS = 2.0
POLL_SECONDS = 0.1
# After a kill, about so much of the log is read again.
CHECKPOINT_SECONDS = 60.0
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
        model: A scan detector or the path of its `.redan` file, or a flow model.
        settings: By default every source is alike, and a scan of one host gets no closing update.
        sensor: The meaning of the logs' columns, where they are not recognised.

    Attributes:
        counts: What has been read from logs.
        late: The number of records that came after later ones had been judged.
        clock: The latest time judged.
    """

    def __init__(
        self,
        model: "ScanDetector | FlowModel | str | os.PathLike[str]",
        settings: WatchSettings | None = None,
        sensor: SensorFormat | None = None,
    ) -> None:
        self._sensor = sensor
        self.detector = open_detector(model) if isinstance(model, str | os.PathLike) else model
        self.settings = settings or WatchSettings(updates=False)
        self.counts = ReadCounts()
        self.tracker = ScanTracker(self.settings)
        self.late = 0
        self.clock = 0.0
        self._monitor = _monitor_for(self.detector, self.settings.sensitivity)
        self._buffer = ReorderBuffer(BUFFER_RECORDS + BLOCK_RECORDS)
        # When `clock` last moved, by this machine's clock.
        self._clock_moved_at = time.monotonic()
        self._records_set_back = 0
        self._recent_times: deque[float] = deque(maxlen=_RECENT_RECORDS)

    @property
    def evicted(self) -> int:
        """The number of records that left the 60 s window early."""
        return self._monitor.windows.evicted if isinstance(self._monitor, Monitor) else 0

    @property
    def passed_over(self) -> int:
        """The number of lines that could not be read, as a connection or by a flow model."""
        return self.counts.unreadable + (0 if isinstance(self._monitor, Monitor) else self._monitor.refused)

    def feed(self, records: Records) -> Iterator[ScanAlert]:
        """Take `records`, and give the alerts among those that need wait no longer."""
        while len(records):
            room = self._buffer.room
            self._buffer.add(records[:room])
            records = records[room:]
            if not self._buffer.room:
                yield from self._judge(self._buffer.take_earliest(BLOCK_RECORDS))

    def flush(self, until: float = np.inf) -> Iterator[ScanAlert]:
        """Judge the waiting records up to the time `until`, and give their alerts."""
        due = int(np.count_nonzero(self._buffer.times <= until))
        for left in range(due, 0, -BLOCK_RECORDS):
            yield from self._judge(self._buffer.take_earliest(min(left, BLOCK_RECORDS)))

    def read(self, logs: Paths) -> Iterator[ScanAlert]:
        """The alerts of finished `logs`: files, or folders of them."""
        files = oldest_first(logs, self._sensor)
        for flows in read_pieces(files, self.counts, keep_cells=self._needs_cells, sensor=self._sensor):
            yield from self._take(flows)
        yield from self.flush()
        yield from self.tracker.close()

    def follow(
        self,
        log: str | os.PathLike[str],
        stop: Event | None = None,
        hold: float = HOLD_SECONDS,
        state: StateFolder | None = None,
    ) -> Iterator[ScanAlert]:
        """The alerts of a growing log.

        Args:
            log: The file, which is followed by name.
            stop: Ends the watch when it is set.
            hold: The seconds that a record waits for earlier ones.
            state: Where to resume from, and to save checkpoints. Deliver each alert before taking the next.
        """
        stop = stop or Event()
        reader = ConnectionReader(str(log), self.counts, keep_cells=self._needs_cells, sensor=self._sensor)
        position = self._restore(state.load(), reader) if state else LogPosition()
        # When to flush, by this machine's clock, and up to which time of the log.
        flushes: deque[tuple[float, float]] = deque()
        checkpoint_due = 0.0
        has_paused = False
        last_read = time.monotonic()
        for batches in following.follow(Path(log), reader, position):
            last_read = last_read if batches is None else time.monotonic()
            # One-way records wait for their replies, but a flow model judges each line alone.
            waits = time.monotonic() - last_read < JOIN_SECONDS and not self._needs_cells
            for flows in chain(batches or (), () if waits else reader.finish()):
                self._recent_times.extend(flows.records["ts"][-_RECENT_RECORDS:].tolist())
                yield from self._take(flows)
            if batches is None:
                yield from self._flush_held(flushes, hold)
            if state and time.monotonic() >= checkpoint_due:
                state.save(self._snapshot(position, reader), caught_up=has_paused)
                checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
            has_paused |= batches is None
            if stop.wait(POLL_SECONDS if batches is None else 0):
                break
        if state:
            yield from self.flush(self._watermark())
            state.save(self._snapshot(position, reader), caught_up=has_paused)
        else:
            for flows in reader.finish():
                yield from self._take(flows)
            yield from self.flush()
            yield from self.tracker.close()

    def notes(self) -> list[str]:
        """What the user should know about the records so far."""
        notes = self.counts.notes()
        if self.late:
            late = plural(self.late, "record")
            notes.append(f"{late} came too late to be put in order, and counted as of their arrival.")
        if self.evicted:
            notes.append(f"{plural(self.evicted, 'record')} left the 60 s window early, to bound the memory.")
        if allowed := self.tracker.found["info"]:
            notes.append(f"Allowed sources made {plural(allowed, 'scan')}.")
        return notes if isinstance(self._monitor, Monitor) else notes + self._monitor.notes()

    @property
    def _needs_cells(self) -> bool:
        return not isinstance(self._monitor, Monitor)

    def _take(self, flows: FlowBatch) -> Iterator[ScanAlert]:
        if flows.cells is not None and not isinstance(self._monitor, Monitor):
            self._monitor.mark(flows.records, flows.cells)
        return self.feed(flows.records)

    def _flush_held(self, flushes: deque[tuple[float, float]], hold: float) -> Iterator[ScanAlert]:
        """In a pause of the log: judge the records that have waited for `hold` seconds."""
        now = time.monotonic()
        if len(self._buffer):
            flushes.append((now + hold, self._watermark()))
        else:
            flushes.clear()
            # On a quiet network, scans end and digests fall due with no record to say so.
            yield from self.tracker.advance(self.clock + now - self._clock_moved_at)
        due = []
        while flushes and flushes[0][0] <= now:
            due.append(flushes.popleft()[1])
        if due:
            yield from self.flush(max(due))

    def _snapshot(self, position: LogPosition, reader: ConnectionReader) -> Iterator[tuple[str, np.ndarray]]:
        """All that a later run needs in order to go on from `position`."""
        facts = {
            "position": asdict(position) | {"tail": position.tail.hex(), "head": position.head.hex()},
            "clock": self.clock,
            "recent_times": list(self._recent_times),
            "tracker": self.tracker.dump(),
            "detector": self._identity(),
        }
        yield "facts", np.frombuffer(json.dumps(facts).encode(), np.uint8)
        yield "recent", self.tracker.recent
        yield "unjoined", reader.joiner.waiting
        for number, records in enumerate(self._buffer.waiting(BLOCK_RECORDS)):
            yield f"buffer{number}", records
        for number, array in enumerate(self._monitor.arrays if isinstance(self._monitor, Monitor) else ()):
            yield f"memory{number}", array

    def _restore(self, saved: Mapping[str, np.ndarray], reader: ConnectionReader) -> LogPosition:
        """The inverse of `_snapshot`. Another detector keeps the place and the open scans, but no tallies."""
        if not saved:
            return LogPosition()
        facts = json.loads(saved["facts"].tobytes())
        self.clock = facts["clock"]
        reader.joiner.waiting = saved["unjoined"].view(CONNECTION)
        self._recent_times.extend(facts["recent_times"])
        for name in saved:
            if name.startswith("buffer"):
                self._buffer.add(saved[name].view(CONNECTION))
        self.tracker.restore(facts["tracker"], saved["recent"].view(CONNECTION))
        if isinstance(self._monitor, Monitor) and facts["detector"] == self._identity():
            self._monitor.arrays = [
                saved[f"memory{number}"].view(fresh.dtype)
                for number, fresh in enumerate(self._monitor.arrays)
            ]
        place = facts["position"]
        return LogPosition(**place | {name: bytes.fromhex(place[name]) for name in ("tail", "head")})

    def _identity(self) -> str:
        """Equal for detectors whose tables have the same keys. It does not give their secret away."""
        secret = self.detector.secret if isinstance(self.detector, ScanDetector) else None
        return hashlib.sha256(f"watch {secret}".encode()).hexdigest()

    def _watermark(self) -> float:
        """The latest time that the log has surely reached: the last before a leap that is not confirmed."""
        reached = max(self.clock, min(nlargest(_LEAP_RECORDS, self._recent_times), default=0.0))
        times = np.append(reached, np.sort(self._buffer.times[self._buffer.times > reached]))
        # On a quiet network, a gap in the log is time that has really passed.
        idle_seconds = time.monotonic() - self._clock_moved_at
        leaps = np.diff(times, append=np.inf) > _LEAP_SECONDS + idle_seconds
        return float(times[leaps.argmax()])

    def _judge(self, records: Records) -> Iterator[ScanAlert]:
        is_set_back = (records["ts"] + records["duration"]).max() < self.clock - _SETBACK_SECONDS
        self._records_set_back = self._records_set_back + len(records) if is_set_back else 0
        if self._records_set_back >= SETBACK_RECORDS:
            yield from self.tracker.close()
            if isinstance(self._monitor, Monitor):
                self._monitor.reset()
            self.clock = 0.0
            self._records_set_back = 0
        self.late += int(np.searchsorted(records["ts"], self.clock))
        if records["ts"][-1] > self.clock:
            self.clock = float(records["ts"][-1])
            self._clock_moved_at = time.monotonic()
        yield from self.tracker.observe(records, self._monitor.observe(records))


def _monitor_for(model: "ScanDetector | FlowModel", sensitivity: float) -> "Monitor | FlowModel":
    if sensitivity != 1:
        if not isinstance(model, ScanDetector) or model.limits is None:
            raise InputError(
                "The sensitivity scales the limits of a hardened scan detector, and this model has none. "
                "Leave it out of the settings; a flow model takes --threshold."
            )
        model = replace(model, limits=model.limits.scaled(1 / sensitivity))
    return model.monitor() if isinstance(model, ScanDetector) else model
