"""`redan watch`: finding port scans in a connection log."""

import json
import signal
import sys
from pathlib import Path
from threading import Event
from typing import Annotated

from typer import Argument, Option

from redan import api
from redan.core.text import escape_controls, plural


def watch(
    model: Annotated[Path, Argument(metavar="MODEL", help="A detector from `redan scan train`.")],
    logs: Annotated[
        list[Path], Argument(metavar="LOG", help="Zeek's conn.log, Argus or TON_IoT flows, or a folder.")
    ],
    follow: Annotated[
        bool, Option("--follow", "-f", help="Keep reading as the log grows and rotates, until stopped.")
    ] = False,
    out: Annotated[
        Path | None,
        Option(metavar="FILE.jsonl", help="Write the alerts here. With --follow they are appended."),
    ] = None,
) -> None:
    """Find port scans in a connection log, as JSON alerts."""
    stop = Event()
    if follow:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())

    def print_alert(alert: object) -> None:
        print(json.dumps(alert), flush=follow)

    on_alert = print_alert if out is None else None
    result = api.watch(model, logs, follow=follow, out=out, on_alert=on_alert, on_note=_remark, stop=stop)
    for note in result.notes:
        _remark(note)
    total = f"{plural(result.alert_count, 'alert')} in {plural(result.connections, 'connection')}."
    _remark(f"{total} {out} already had {result.repeats:,} of them." if result.repeats else total)


def _remark(text: str) -> None:
    """Print to standard error, since standard output is for the alerts."""
    print(escape_controls(text), file=sys.stderr)
