"""`redan.api.watch`: finding port scans in connection logs, and writing their alerts."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import BinaryIO

from redan.api.arguments import PathLike, paths_in
from redan.core.errors import InputError
from redan.core.output_kinds import ALERTS, starts_with
from redan.core.outputs import Output, OutputKind, atomic_write, check_outputs
from redan.data.streams import read_errors
from redan.scan.detection.alerts import LINE_START, AlertHistory, ScanAlert
from redan.scan.detector import ScanDetector
from redan.scan.logs import Paths, log_files
from redan.scan.watch import Watcher


@dataclass(frozen=True)
class WatchResult:
    """The result of `watch`."""

    # The alerts, if neither `out` nor `on_alert` took them.
    alerts: Sequence[ScanAlert]
    # All the alerts raised, and those of them that `out` already had.
    alert_count: int
    repeats: int
    connections: int
    # Sentences for the user about lines that were passed over, or records that came late.
    notes: Sequence[str]


def watch(
    model: ScanDetector | PathLike,
    logs: Paths,
    *,
    follow: bool = False,
    out: PathLike | None = None,
    on_alert: Callable[[ScanAlert], object] | None = None,
    on_note: Callable[[str], object] | None = None,
    stop: Event | None = None,
) -> WatchResult:
    """Find the port scans in connection logs: one alert for each.

    Args:
        model: A scan detector, or the path of its file.
        logs: Logs of Zeek, Argus or TON_IoT, or folders of them.
        follow: Keep reading one log as it grows and rotates, until `stop` is set.
        out: A file for the alerts, as lines of JSON. With `follow` they are appended, unless it has them
            already. Otherwise it replaces only the output of an earlier watch that was not followed.
        on_alert: Called with each new alert.
        on_note: Called at the start with each sentence about the model's file, such as a repair.
        stop: Ends a watch that follows its log.
    """
    paths = paths_in(logs)
    if not paths:
        raise InputError("No log was given. Name a file or a folder, or give a list of them.")
    if follow and len(paths) > 1:
        raise InputError(f"--follow takes one log, not {len(paths)}. Name the live conn.log.")
    output = None
    if out is not None:
        output = Output(
            Path(out), OutputKind("a file of alerts", starts_with(LINE_START)) if follow else ALERTS
        )
        check_outputs(output, inputs=[*paths_in(model), *log_files(paths)])
    watcher = Watcher(model)
    if on_note:
        for note in watcher.detector.notes:
            on_note(note)
    history = _history_in(output.path) if follow and output else AlertHistory()
    kept: list[ScanAlert] = []
    if on_alert is None and output is None:
        on_alert = kept.append
    repeats = 0
    with _alert_file(output, append=follow) as file:
        for alert in watcher.follow(paths[0], stop) if follow else watcher.read(paths):
            if alert in history:
                repeats += 1
                continue
            if file:
                file.write(json.dumps(alert).encode() + b"\n")
                if follow:
                    file.flush()
            if on_alert:
                on_alert(alert)
    return WatchResult(
        alerts=kept,
        alert_count=watcher.alerts,
        repeats=repeats,
        connections=watcher.counts.records,
        notes=watcher.notes(),
    )


def _history_in(path: Path) -> AlertHistory:
    if not path.exists():
        return AlertHistory()
    with read_errors(path), path.open("rb") as lines:
        return AlertHistory(lines)


@contextmanager
def _alert_file(output: Output | None, append: bool) -> Iterator[BinaryIO | None]:
    """The open file for the alerts, if there is to be one."""
    if output is None:
        yield None
    elif not append:
        with atomic_write(output) as (file,):
            yield file
    else:
        try:
            output.path.parent.mkdir(parents=True, exist_ok=True)
            with output.path.open("a+b") as file:
                # A crash may have cut the last line short.
                file.seek(max(file.tell() - 1, 0))
                if file.read() not in (b"", b"\n"):
                    file.write(b"\n")
                yield file
        except OSError as error:
            raise InputError(
                f"Cannot write {output.path}: {error.strerror}. Choose a writable place."
            ) from error
