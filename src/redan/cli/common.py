"""Options and progress display that the commands share."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from redan.core.progress import Progress
from redan.core.text import escape_controls

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A .redan file, or a model saved by its library.")]
ModelOrUrl = Annotated[
    str, Argument(metavar="MODEL", help="A model file, or the URL of your service (key: $REDAN_API_KEY).")
]
QueryRate = Annotated[float, Option(metavar="N", help="For a URL: the most queries a second.")]
QueryTimeout = Annotated[float, Option(metavar="SECONDS", help="For a URL: the longest wait for an answer.")]
MaxQueries = Annotated[int, Option(metavar="N", help="For a URL: the most queries in all.")]
DataFiles = Annotated[list[Path], Argument(metavar="DATA", help="Data files or folders, read as one table.")]
Label = Annotated[str | None, Option(metavar="COLUMN", help="The label column, where it is not plain.")]
Malicious = Annotated[list[str] | None, Option(metavar="VALUE", help="A malicious label. Repeatable.")]
Benign = Annotated[list[str] | None, Option(metavar="VALUE", help="A benign label. Repeatable.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="One seed gives one result.")]
Jobs = Annotated[int | None, Option(min=1, metavar="N", help="Threads.  [default: every core]")]
TrustPickle = Annotated[bool, Option("--trust-pickle", help="Open a pickled model, which can run any code.")]
Zeros = Annotated[
    Literal["missing", "value"] | None,
    Option(help="How an XGBoost model reads a zero.  [default: as the model and the data show]"),
]
Rounds = Annotated[
    Literal["best", "all"] | None,
    Option(help="Whether a booster that records a best round is used up to that round, or whole."),
]
Objective = Annotated[str | None, Option(metavar="NAME", help="The objective of an XGBoost dump.")]
BaseScore = Annotated[float | None, Option(metavar="P", help="The base score of an XGBoost dump.")]
Precision = Annotated[
    Literal["float32", "float64"] | None,
    Option(help="The type in which your deployed model gets a text file's numbers."),
]
Unset = Annotated[
    Literal["missing", "zero"] | None,
    Option(help="How your deployed model gets the unset durations and byte counts of a flow log."),
]
IndexBase = Annotated[
    int | None, Option(min=0, max=1, metavar="0|1", help="The first feature index of an svmlight file.")
]
Threshold = Annotated[
    float | None, Option(metavar="T", help="Flag scores above T.  [default: the model's own]")
]
RulesFile = Annotated[
    str | None,
    Option(
        "--rules",
        metavar="FILE|PRESET",
        help="What the attacker may change: a file from `redan rules`, or a preset.",
    ),
]
Budget = Annotated[
    float | None,
    Option(metavar="COST", help="The most that the attacker spends, or inf.  [default: 10 on 0/1 data]"),
]
ReportFolder = Annotated[Path | None, Option(metavar="DIR", help="Write result.json and report.html here.")]

TestOut = Annotated[
    Path | None,
    Option(metavar="FILE", help="Write the held-out rows here, and keep them out of the saved model."),
]
TestShare = Annotated[float, Option(metavar="F", help="The share of each class to hold out.")]


def keywords_of(parameters: dict[str, Any], *positional: str) -> dict[str, Any]:
    """A command's options, from the `locals()` that it starts with. Each is a keyword of its function."""
    return {name: value for name, value in parameters.items() if name not in positional}


def report_line(folder: Path) -> str:
    """Where the report is, in line with the facts above it."""
    return f"{'Report':<14}{folder / 'report.html'}"


def say(*lines: str) -> None:
    """Print results. Users' text in them stays text."""
    try:
        print("\n".join(map(escape_controls, lines)), flush=True)
    except BrokenPipeError:
        # The reader, `head` perhaps, has had enough. The exit status should still be the command's own.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Show progress on standard error: a bar on a terminal, a line a stage elsewhere."""
    from rich import progress as bars
    from rich.console import Console

    from redan.core import jit

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
    )
    shown = sys.stderr.isatty()
    display = bars.Progress(
        *columns, bars.TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False
    )
    tasks: dict[str, bars.TaskID] = {}

    def report(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            for earlier in tasks.values():
                display.update(earlier, visible=False)
            tasks[stage] = display.add_task(escape_controls(stage), total=total or None)
            if not shown:
                console.print(f"{escape_controls(stage)}...")
        display.update(tasks[stage], completed=done, total=total or None, visible=True)

    compiling = "Compiling for this machine. The compiled code is kept for later runs."
    with jit.on_compile(lambda: console.print(compiling)):
        try:
            if shown:
                display.start()
            yield report
        finally:
            if shown:
                display.stop()
