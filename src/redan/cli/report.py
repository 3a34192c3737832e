"""`redan report`: showing a saved result again."""

from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from redan import api
from redan.cli.common import say
from redan.core.errors import InputError

Markdown = Annotated[bool, Option("--markdown", help="Print a summary for a pull request.")]


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of a run.")],
    markdown: Markdown = False,
    csv: Annotated[bool, Option("--csv", help="Print every evasion of an audit as CSV.")] = False,
) -> None:
    """Show a saved result again, and rebuild its report. With --markdown or --csv, no file is written."""
    from redan.report.text import document_lines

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
        else:
            say(*document_lines(saved.document(), saved.page))
