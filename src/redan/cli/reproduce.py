"""`redan reproduce`: running a paper's experiments."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from redan import api
from redan.cli.common import Jobs, Seed, progress_bar, say
from redan.studies import PAPERS, PaperName


def reproduce(
    paper: Annotated[PaperName, Argument(metavar="PAPER", help=f"One of: {', '.join(PAPERS)}.")],
    data: Annotated[
        Path | None, Option(metavar="DIR", help="The folder of data sets, searched at any depth.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write PAPER.json, PAPER.md and PAPER.html here.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="One seed and few rows, to see that it runs.")] = False,
    seed: Seed = 0,
    jobs: Jobs = None,
) -> None:
    """Run a paper's experiments, and show its figures beside ours."""
    from redan.report.markdown import markdown

    with progress_bar() as progress:
        result = api.reproduce(paper, data, out=out, quick=quick, seed=seed, jobs=jobs, progress=progress)
    say(*markdown(result.document()).splitlines())
