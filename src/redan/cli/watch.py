import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import Annotated, TextIO

from typer import Argument, Option

from redan.core.errors import InputError
from redan.core.text import counted, printable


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
    from redan.core.atomic import check_outputs
    from redan.data.streams import reading
    from redan.scan.logs import log_files
    from redan.scan.watch import Watcher, Written

    if follow and len(logs) > 1:
        raise InputError(f"--follow takes one log, not {len(logs)}. Name the live conn.log.")
    if out is not None:
        check_outputs(out, inputs=(model, *log_files(logs)))
    watcher, stop = Watcher(model), Event()
    for note in watcher.detector.notes:
        print(printable(note), file=sys.stderr)
    if follow:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
    written, repeats = Written(), 0
    if follow and out is not None and out.exists():
        with reading(out), out.open("rb") as earlier:
            written = Written(earlier)
    with _output(out, follow) as file:
        for alert in watcher.follow(logs[0], stop) if follow else watcher.read(logs):
            if alert in written:
                repeats += 1
            else:
                print(json.dumps(alert), file=file, flush=follow)
    total = f"{counted(watcher.alerts, 'alert')} in {counted(watcher.tally.records, 'connection')}."
    total += f" {out} already had {repeats:,} of them." * (repeats > 0)
    print(*map(printable, [*watcher.notes(), total]), sep="\n", file=sys.stderr)


@contextmanager
def _output(out: Path | None, follow: bool) -> Iterator[TextIO]:
    from redan.core.atomic import replacing

    if out is None:
        yield sys.stdout
    elif follow:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            with out.open("a") as file, out.open("rb") as earlier:
                # A crash may have cut the last line short.
                earlier.seek(max(file.tell() - 1, 0))
                if earlier.read() not in (b"", b"\n"):
                    print(file=file)
                yield file
        except OSError as error:
            raise InputError(f"Cannot write {out}: {error.strerror}. Choose a writable place.") from error
    else:
        with replacing(out) as (scratch,), scratch.open("w") as file:
            yield file
