"""`redan scan train`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from redan.cli.common import Benign, Jobs, Label, Seed, progress_bar, say

Logs = Annotated[
    list[Path] | None,
    Argument(metavar="LOG", help="Zeek, Argus or TON_IoT logs.  [default: simulated traffic]"),
]
ScanLabel = Annotated[list[str] | None, Option(metavar="VALUE", help="A scan's label. Repeatable.")]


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
    label: Label = None,
    malicious: ScanLabel = None,
    benign: Benign = None,
    seed: Seed = 0,
    jobs: Jobs = None,
) -> None:
    """Train a port-scan detector for `redan watch`, and judge it."""
    from redan.api.scans import scan_train
    from redan.scan.training import view

    with progress_bar() as progress:
        result = scan_train(
            logs or (),
            out=out,
            model=model or "trees",
            plain=plain,
            split=split,
            label=label,
            malicious=malicious,
            benign=benign,
            seed=seed,
            jobs=jobs,
            progress=progress,
        )
    say(
        *view.lines(result.corpus, result.candidates),
        *view.warnings(result.detector, result.metrics),
        f"Saved {out}: {result.detector.title}. "
        "Run it with `redan watch`, and attack it with `redan scan audit`.",
    )
