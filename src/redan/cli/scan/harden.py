"""`redan scan harden`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from redan.cli.common import Benign, Jobs, Label, ReportFolder, Seed, progress_bar, report_line, say
from redan.cli.scan.audit import Episodes, Ports, Sources
from redan.cli.scan.train import Logs, ScanLabel


def harden(
    out: Annotated[Path, Option(metavar="FILE.redan", help="Where to save the detector.")],
    logs: Logs = None,
    report: ReportFolder = None,
    model: Annotated[str, Option(metavar="KIND", help="trees, xgboost, mlp or cnn.")] = "trees",
    rounds: Annotated[int, Option(min=0, max=20, metavar="N", help="Of retraining against scanners.")] = 3,
    ports: Ports = 1000,
    sources: Sources = None,
    episodes: Episodes = None,
    label: Label = None,
    malicious: ScanLabel = None,
    benign: Benign = None,
    seed: Seed = 0,
    jobs: Jobs = None,
) -> None:
    """Train a detector against adaptive scanners.

    Fresh scanners judge it, and show what each part buys.
    """
    from redan.api.scans import scan_harden
    from redan.report.text import document_lines
    from redan.scan.evaluation.harden_view import document

    with progress_bar() as progress:
        result = scan_harden(
            logs or (),
            out=out,
            report=report,
            model=model,
            rounds=rounds,
            ports=ports,
            sources=sources,
            episodes=episodes,
            label=label,
            malicious=malicious,
            benign=benign,
            seed=seed,
            jobs=jobs,
            progress=progress,
        )
    say(*document_lines(document(result.record)), "", f"Saved {out}, the very detector judged above.")
    if report is not None:
        say(report_line(report))
