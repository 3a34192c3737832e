"""`redan report`: showing a saved result again."""

from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from redan.cli.common import report_line, say

Markdown = Annotated[bool, Option("--markdown", help="Print a summary for a pull request.")]


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of a run.")],
    markdown: Markdown = False,
    csv: Annotated[bool, Option("--csv", help="Print every evasion of an audit as CSV.")] = False,
) -> None:
    """Show a saved result again, and rebuild its report. With --markdown or --csv, no file is written."""
    from redan import api
    from redan.core.errors import InputError
    from redan.report.document import Facts

    if csv and markdown:
        raise InputError("--csv and --markdown both take standard output. Give one of them.")
    if csv:
        lines = api.evasions_csv(folder)
        while batch := list(islice(lines, 4096)):
            say(*batch)
        return
    for saved in api.report(folder, rebuild=not markdown):
        if markdown:
            say(*saved.markdown().splitlines())
            continue
        # The page's path joins a closing list of facts, and stands apart from anything else.
        blocks = saved.document().terminal
        gap = [] if blocks and isinstance(blocks[-1], Facts) else [""]
        say(*saved.lines(), *gap, report_line(folder, saved.page.name))
