"""The service's log: one JSON object a line on standard output, written by a thread of its own.

A reader that stalls loses lines, and delays no verdict.
"""

import json
import os
import queue
import threading
from contextlib import suppress
from datetime import UTC, datetime
from typing import Protocol

_MAX_WAITING_LINES = 10_000
# The descriptor itself, since `sys.stdout` may have been replaced by an object that has none.
_STANDARD_OUTPUT = 1


class Log(Protocol):
    """Whatever takes the service's events."""

    def __call__(self, event: str, level: str = "info", /, **fields: object) -> None: ...


class JsonLog:
    """A `Log` on standard output. Each line names the `worker`, if one is given."""

    def __init__(self, worker: int | None = None) -> None:
        self._worker = worker
        # None tells the writer to stop.
        self._lines: queue.Queue[dict[str, object] | None] = queue.Queue(_MAX_WAITING_LINES)
        self._lost = 0
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def __call__(self, event: str, level: str = "info", /, **fields: object) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        line: dict[str, object] = {"ts": now, "level": level, "event": event}
        if self._worker is not None:
            line["worker"] = self._worker
        if self._lost:
            line["lines_lost"] = self._lost
        try:
            self._lines.put_nowait(line | fields)
            self._lost = 0
        except queue.Full:
            self._lost += 1

    def close(self) -> None:
        """Give the waiting lines a second to be written."""
        with suppress(queue.Full):
            self._lines.put(None, timeout=1)
            self._writer.join(1)

    def _write(self) -> None:
        # One write a line, so that the lines of several workers do not mix.
        for line in iter(self._lines.get, None):
            with suppress(OSError):
                os.write(_STANDARD_OUTPUT, json.dumps(line, default=str).encode() + b"\n")
