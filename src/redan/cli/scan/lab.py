"""`redan scan lab`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from redan.cli.common import ReportFolder, Seed, progress_bar, report_line, say

LabExperiment = StrEnum("LabExperiment", "records nmap agent")


def lab(
    model: Annotated[
        Path | None,
        Argument(metavar="MODEL", help="A scan detector.  [default: one trained on simulated traffic]"),
    ] = None,
    only: Annotated[list[LabExperiment] | None, Option(help="Run just this experiment. Repeatable.")] = None,
    timing: Annotated[
        list[int] | None,
        Option(min=0, max=5, metavar="0..5", help="One of nmap's timings. Repeatable.  [default: 2 to 5]"),
    ] = None,
    episodes: Annotated[int, Option(min=1, metavar="N", help="The agent's, of about a minute each.")] = 2,
    out: ReportFolder = None,
    seed: Seed = 0,
) -> None:
    """Test a scan detector with real probes, in a private network.

    That network reaches nothing else.
    """
    from redan.api.scans import scan_lab
    from redan.report.text import document_lines
    from redan.scan.lab.view import document

    with progress_bar() as progress:
        result = scan_lab(
            model, only=only, timing=timing, episodes=episodes, out=out, seed=seed, progress=progress
        )
    say(*result.detector.notes, *document_lines(document(result.record)))
    if out is not None:
        say(report_line(out))
