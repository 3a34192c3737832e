"""`redan watch`: finding port scans in a connection log."""

import json
import signal
import sys
from pathlib import Path
from threading import Event
from typing import Annotated

from typer import Argument, Option

from redan import api
from redan.cli import common
from redan.core.text import escape_controls, plural

Columns = Annotated[
    Path | None, Option(metavar="FILE.toml", help="A mapping of columns, for a log that is not recognised.")
]


def watch(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A detector from `redan scan train`, or a flow model.")
    ],
    logs: Annotated[
        list[Path], Argument(metavar="LOG", help="A sensor's connection log, or a folder of them.")
    ],
    follow: Annotated[
        bool, Option("--follow", "-f", help="Keep reading as the log grows and rotates, until stopped.")
    ] = False,
    out: Annotated[
        Path | None,
        Option(metavar="FILE.jsonl", help="Write the alerts here. With --follow they are appended."),
    ] = None,
    settings: Annotated[
        Path | None,
        Option(metavar="FILE.toml", help="Home networks, allowed scanners, sensitivity, digest and format."),
    ] = None,
    state: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where --follow resumes from.  [default: --out with .state added]"),
    ] = None,
    columns: Columns = None,
    threshold: common.Threshold = None,
    malicious: common.Malicious = None,
    benign: common.Benign = None,
    zeros: common.Zeros = None,
    rounds: common.Rounds = None,
    precision: common.Precision = None,
    unset: common.Unset = None,
    trust_pickle: common.TrustPickle = False,
) -> None:
    """Alert on port scans or flagged flows in a connection log."""
    keywords = common.keywords_of(locals(), "model", "logs")
    stop = Event()
    if follow:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())

    def print_alert(alert: object) -> None:
        print(json.dumps(alert), flush=follow)

    on_alert = print_alert if out is None else None
    result = api.watch(model, logs, on_alert=on_alert, on_note=_remark, stop=stop, **keywords)
    for note in result.notes:
        _remark(note)
    total = f"{plural(result.alert_count, 'alert')} in {plural(result.connections, 'connection')}."
    _remark(f"{total} {out or state} already had {result.repeats:,} of them." if result.repeats else total)


def _remark(text: str) -> None:
    """Print to standard error, since standard output is for the alerts."""
    print(escape_controls(text), file=sys.stderr)
