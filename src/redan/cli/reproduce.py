from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from redan.cli.common import Jobs, Seed, progress_bar, say


def reproduce(
    paper: Annotated[Literal["adv-bot", "mtd"], Argument(metavar="PAPER", help="adv-bot or mtd.")],
    data: Annotated[Path, Option(metavar="DIR", help="The folder of data sets, searched at any depth.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Write PAPER.json and PAPER.md here.")] = None,
    quick: Annotated[bool, Option("--quick", help="One seed and few rows, to see that it runs.")] = False,
    seed: Seed = 0,
    jobs: Jobs = None,
) -> None:
    """Run a paper's experiments on the data at hand, and show its figures beside ours."""
    import importlib
    import json

    from redan.core.atomic import check_outputs, replacing
    from redan.core.threads import thread_count

    outputs = [] if out is None else [out / f"{paper}.json", out / f"{paper}.md"]
    check_outputs(*outputs)
    study = importlib.import_module(f"redan.studies.{paper.replace('-', '_')}")
    with progress_bar() as progress:
        result = study.run(data, quick, seed, thread_count(jobs), progress)
    report = study.markdown(result)
    say(*report.splitlines())
    if outputs:
        with replacing(*outputs) as (record, page):
            record.write_text(json.dumps(result, indent=1, allow_nan=False) + "\n", encoding="utf-8")
            page.write_text(report, encoding="utf-8")
