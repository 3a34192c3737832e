"""`redan compare`: saved audits side by side."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from redan import api
from redan.cli.common import ReportFolder, report_line, say
from redan.cli.report import Markdown


def compare(
    folders: Annotated[list[Path], Argument(metavar="DIR", help="The --out folders of audits.")],
    out: ReportFolder = None,
    markdown: Markdown = False,
) -> None:
    """Set audits side by side.

    They are ranked if their data, rules, budget and attacker are the same.
    """
    comparison = api.compare(*folders, out=out)
    if markdown:
        say(*comparison.markdown().splitlines())
    else:
        say(*comparison.lines(), "")
        if out is not None:
            say(report_line(out))
    # It raises where the audits cannot be ranked, once the table has shown why.
    comparison.ranking()
