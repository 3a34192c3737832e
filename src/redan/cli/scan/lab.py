from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from redan.cli.common import ReportFolder, Seed, progress_bar, report_line, say

Part = StrEnum("Part", "records nmap agent")


def lab(
    model: Annotated[
        Path | None,
        Argument(metavar="MODEL", help="A scan detector.  [default: one trained on simulated traffic]"),
    ] = None,
    only: Annotated[list[Part] | None, Option(help="Run just this experiment. Repeatable.")] = None,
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
    from redan.core.atomic import check_outputs
    from redan.report import folder
    from redan.report.commands import flags
    from redan.report.text import document_lines
    from redan.scan import training
    from redan.scan.detector import open_detector
    from redan.scan.lab.run import run_lab
    from redan.scan.lab.view import document

    if out is not None:
        check_outputs(*(out / name for name in folder.FILES))
    with progress_bar() as progress:
        if model is None:
            progress("Training on simulated traffic", 0, 1)
        detector = open_detector(model) if model else training.fit(training.simulated(seed=seed), seed=seed)
        record = run_lab(detector, only or list(Part), timing or (2, 3, 4, 5), episodes, seed, progress)
    options = flags(only=only, timing=timing, episodes=episodes, seed=seed)
    record["command"] = ["redan", "scan", "lab", *([str(model)] if model else []), *options]
    say(*detector.notes, *document_lines(document(record)))
    if out is not None:
        folder.save(out, record, document(record))
        say(report_line(out))
