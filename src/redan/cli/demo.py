"""`redan demo`: training and auditing a detector on synthetic data."""

from pathlib import Path
from typing import Annotated

from typer import Option

from redan import api
from redan.cli.common import Jobs, Seed, progress_bar, say


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to put the demo's files.")] = Path("redan-demo"),
    seed: Seed = 0,
    jobs: Jobs = None,
) -> None:
    """Train a detector on synthetic Android apps, and audit it."""
    with progress_bar() as progress:
        run = api.demo(out, seed=seed, jobs=jobs, progress=progress)
    say(*run.lines())
