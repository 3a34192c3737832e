"""`redan scan audit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from redan.cli.common import ReportFolder, Seed, progress_bar, report_line, say

Ports = Annotated[int, Option(min=20, max=65_535, metavar="N", help="The ports in one scan.")]
Sources = Annotated[
    list[int] | None,
    Option(min=1, max=256, metavar="N", help="Addresses that share a scan. Repeatable.  [default: 1 and 8]"),
]
Episodes = Annotated[
    int | None,
    Option(
        min=0,
        max=20_000,
        metavar="N",
        help="Of each learning scanner; 0 leaves them out.  [default: 500, with the agents extra]",
    ),
]


def audit(
    model: Annotated[Path, Argument(metavar="MODEL", help="A detector from `redan scan train` or `harden`.")],
    out: ReportFolder = None,
    ports: Ports = 1000,
    sources: Sources = None,
    agent: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="dqn, double-dqn or bandit. Repeatable.  [default: dqn]"),
    ] = None,
    visibility: Annotated[
        list[str] | None,
        Option(
            metavar="BOX", help="The features it sees: black, gray or white. Repeatable.  [default: black]"
        ),
    ] = None,
    weight: Annotated[float, Option(metavar="W", help="The weight of delay in its reward.")] = 1.0,
    episodes: Episodes = None,
    seed: Seed = 0,
) -> None:
    """Count the ports that scanners resolve before the first alarm.

    The scanners adapt, and are simulated: no packet is sent.
    """
    from redan.api.scans import scan_audit
    from redan.report.text import document_lines
    from redan.scan.evaluation.audit_view import document

    with progress_bar() as progress:
        result = scan_audit(
            model,
            out=out,
            ports=ports,
            sources=sources,
            agent=agent,
            visibility=visibility,
            weight=weight,
            episodes=episodes,
            seed=seed,
            progress=progress,
        )
    if result.detector.notes:
        say(*result.detector.notes, "")
    say(
        *document_lines(document(result.record)),
        "",
        report_line(out) if out else "For a report, add --out DIR.",
    )
