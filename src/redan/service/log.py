"""One JSON object a line on standard output. A reader that stalls loses lines, and delays no verdict."""

import json
import os
import queue
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

_BACKLOG = 10_000


class Log:
    def __init__(self, worker: int | None = None) -> None:
        self._common = {} if worker is None else {"worker": worker}
        self._lines: queue.Queue[dict[str, Any] | None] = queue.Queue(_BACKLOG)
        self._lost = 0
        self._writer = threading.Thread(target=self._write, args=(sys.stdout.fileno(),), daemon=True)
        self._writer.start()

    def __call__(self, event: str, level: str = "info", **fields: Any) -> None:
        ts = datetime.now(UTC).isoformat(timespec="milliseconds")
        lost = {"lines_lost": self._lost} if self._lost else {}
        try:
            self._lines.put_nowait({"ts": ts, "level": level, "event": event} | self._common | lost | fields)
            self._lost = 0
        except queue.Full:
            self._lost += 1

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put(None, timeout=1)
            self._writer.join(1)

    def _write(self, output: int) -> None:
        # One write a line, so that the lines of several workers do not mix.
        for line in iter(self._lines.get, None):
            with suppress(OSError):
                os.write(output, json.dumps(line, default=str).encode() + b"\n")
