"""`redan reproduce`."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from typer import Argument, Option

from redan.cli.common import Jobs, Seed, progress_bar, say

# Each is a package in redan.studies, with `run` and `document`. One that can do without --data sets
# `NEEDS_DATA = False`, and its `run` may then get None.
Paper = Literal["adv-bot", "bit-level", "mtd", "port-scan"]
PAPERS = get_args(Paper)


def study_module(paper: str) -> str:
    return f"redan.studies.{paper.replace('-', '_')}"


def reproduce(
    paper: Annotated[Paper, Argument(metavar="PAPER", help=f"One of: {', '.join(PAPERS)}.")],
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
    import importlib

    from redan.core.errors import InputError
    from redan.core.output_kinds import study_outputs
    from redan.core.outputs import check_outputs, replacing
    from redan.core.threads import thread_count
    from redan.report.commands import flags
    from redan.report.folder import dump
    from redan.report.markdown import markdown

    outputs = [] if out is None else study_outputs(out, paper)
    check_outputs(*outputs)
    study = importlib.import_module(study_module(paper))
    if data is None and getattr(study, "NEEDS_DATA", True):
        raise InputError(f"The study {paper} runs on data sets. Name their folder with --data.")
    with progress_bar() as progress:
        result = study.run(data, quick, seed, thread_count(jobs), progress)
    result["command"] = ["redan", "reproduce", paper, *flags(data=data, quick=quick, seed=seed)]
    document = study.document(result)
    text = markdown(document)
    say(*text.splitlines())
    if outputs:
        with replacing(*outputs) as (page, tables, record):
            dump(page, record, result, document)
            tables.write(text.encode())
