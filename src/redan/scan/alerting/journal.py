"""The files that a followed watch appends to, which tell a restart what it must not repeat."""

import json
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from redan.core.errors import InputError
from redan.scan.alerting.alerts import ScanAlert
from redan.scan.detection.verdicts import QUIET_SECONDS

# How a line starts in either format, as a regular expression. Zeek's own JSON has no space and no "time".
LINE_START = rb'\{"ts": [\d.e+]+, "time": "|\{"@timestamp": "[^"]+", "ecs": [^\n]+"redan\.watch"'
# Only so many of the latest lines of a history are remembered, which bounds the memory.
_MAX_HISTORY = 50_000


class AppendedFile:
    """Lines of JSON that one process appends to by name, so that the file can be rotated under it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = self._open()

    def lines(self) -> Iterator[bytes]:
        """The lines that it has."""
        with self._errors(), self.path.open("rb") as file:
            yield from file

    def append(self, line: object) -> None:
        """Write one line, to a new file if the last was moved away."""
        with self._errors():
            if not (self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self._file.fileno()))):
                self.close()
                self._file = self._open()
            self._file.write(json.dumps(line).encode() + b"\n")
            self._file.flush()

    def sync(self) -> None:
        """Wait until the lines are on the disk."""
        with self._errors():
            os.fsync(self._file.fileno())

    def clear(self) -> None:
        with self._errors():
            self._file.truncate(0)

    def close(self) -> None:
        with self._errors():
            self._file.close()

    def _open(self) -> BinaryIO:
        with self._errors():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            file = self.path.open("a+b")
            if not _lock(file):
                file.close()
                raise InputError(
                    f"Another `redan watch` is writing {self.path}. Stop it, or give this one its own "
                    "--out and --state."
                )
            # A crash may have cut the last line short.
            file.seek(max(file.tell() - 1, 0))
            if file.read() not in (b"", b"\n"):
                file.write(b"\n")
            return file

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write {self.path}: {error.strerror}. Choose a writable place with free space."
            ) from error


def _lock(file: BinaryIO) -> bool:
    """Whether no other process holds the file. The system lets it go when this one ends, even by a kill."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def receipt(alert: ScanAlert) -> dict[str, object]:
    """The part of an alert that `AlertHistory` reads."""
    return {"ts": alert["ts"], "id": alert["id"], "status": alert["status"], "source": alert["source"]}


class AlertHistory:
    """The lines that earlier runs wrote."""

    def __init__(self, lines: Iterable[bytes] = ()) -> None:
        self._written: set[tuple[str, str]] = set()
        self._opened: dict[str | None, list[tuple[float, str]]] = {}
        for ts, source, alert_id, status in deque(_parse(lines), _MAX_HISTORY):
            self._written.add((alert_id, status))
            if status == "open":
                self._opened.setdefault(source, []).append((ts, alert_id))

    def earlier_id(self, alert: ScanAlert) -> str | None:
        """The id under which this was written before, if it was.

        Records that were logged late can move an alert when the log is read again, and so change its id.
        """
        if alert["status"] == "open":
            for ts, alert_id in self._opened.get(alert["source"], ()):
                if abs(alert["ts"] - ts) < QUIET_SECONDS:
                    return alert_id or alert["id"]
        return alert["id"] if (alert["id"], alert["status"]) in self._written else None


def _parse(lines: Iterable[bytes]) -> Iterator[tuple[float, str, str, str]]:
    for line in lines:
        # A crash may have cut a line short. Release 0.2.0 wrote no id and no status.
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
            alert = json.loads(line)
            alert = alert.get("redan", alert)
            names = (alert["source"], alert.get("id", ""), alert.get("status", "open"))
            yield float(alert["ts"]), str(names[0]), str(names[1]), str(names[2])
