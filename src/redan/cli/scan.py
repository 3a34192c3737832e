"""`redan scan`: the commands for port scans, after the paper "Adversarial RL for Port-Scan Evasion"."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from redan import api
from redan.cli import common
from redan.cli.common import keywords_of, progress_bar, report_line, say
from redan.cli.watch import Columns

app = Typer(
    help="Train a port-scan detector, attack it and harden it.", no_args_is_help=True, rich_markup_mode=None
)

Logs = Annotated[
    list[Path] | None,
    Argument(metavar="LOG", help="A sensor's connection logs.  [default: simulated traffic]"),
]
ScanLabel = Annotated[list[str] | None, Option(metavar="VALUE", help="A scan's label. Repeatable.")]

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

LabExperiment = StrEnum("LabExperiment", "records nmap agent")


@app.command()
def train(
    out: Annotated[Path, Option(metavar="FILE.redan", help="Where to save the detector.")],
    logs: Logs = None,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="KIND",
            help="trees, xgboost, mlp or cnn. Repeat it to compare; the best is saved.  [default: trees]",
        ),
    ] = None,
    plain: Annotated[
        bool,
        Option("--plain", help="The paper's detector: each record is judged alone, with no long memory."),
    ] = False,
    split: Annotated[Literal["time", "random"], Option(help="How records are held out.")] = "time",
    columns: Columns = None,
    label: common.Label = None,
    malicious: ScanLabel = None,
    benign: common.Benign = None,
    seed: common.Seed = 0,
    jobs: common.Jobs = None,
) -> None:
    """Train a port-scan detector for `redan watch`, and judge it."""
    keywords = keywords_of(locals(), "logs", "model")
    with progress_bar() as progress:
        result = api.scan_train(logs or (), model=model or "trees", progress=progress, **keywords)
    say(
        *result.lines(),
        f"Saved {out}: {result.detector.title}. "
        "Run it with `redan watch`, and attack it with `redan scan audit`.",
    )


@app.command()
def audit(
    model: Annotated[Path, Argument(metavar="MODEL", help="A detector from `redan scan train` or `harden`.")],
    out: common.ReportFolder = None,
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
    seed: common.Seed = 0,
) -> None:
    """Count the ports that scanners resolve before the first alarm.

    The scanners adapt, and are simulated: no packet is sent.
    """
    keywords = keywords_of(locals())
    with progress_bar() as progress:
        result = api.scan_audit(progress=progress, **keywords)
    if result.detector.notes:
        say(*result.detector.notes, "")
    say(*result.lines(), "", report_line(out) if out else "For a report, add --out DIR.")


@app.command()
def harden(
    out: Annotated[Path, Option(metavar="FILE.redan", help="Where to save the detector.")],
    logs: Logs = None,
    report: common.ReportFolder = None,
    model: Annotated[str, Option(metavar="KIND", help="trees, xgboost, mlp or cnn.")] = "trees",
    rounds: Annotated[int, Option(min=0, max=20, metavar="N", help="Of retraining against scanners.")] = 3,
    ports: Ports = 1000,
    sources: Sources = None,
    episodes: Episodes = None,
    columns: Columns = None,
    label: common.Label = None,
    malicious: ScanLabel = None,
    benign: common.Benign = None,
    seed: common.Seed = 0,
    jobs: common.Jobs = None,
) -> None:
    """Train a detector against adaptive scanners.

    Fresh scanners judge it, and show what each part buys.
    """
    keywords = keywords_of(locals(), "logs")
    with progress_bar() as progress:
        result = api.scan_harden(logs or (), progress=progress, **keywords)
    say(*result.lines(), "", f"Saved {out}, the very detector judged above.")
    if report is not None:
        say(report_line(report))


@app.command()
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
    out: common.ReportFolder = None,
    seed: common.Seed = 0,
) -> None:
    """Test a scan detector with real probes, in a private network.

    That network reaches nothing else.
    """
    keywords = keywords_of(locals())
    with progress_bar() as progress:
        result = api.scan_lab(progress=progress, **keywords)
    say(*result.detector.notes, *result.lines())
    if out is not None:
        say(report_line(out))
