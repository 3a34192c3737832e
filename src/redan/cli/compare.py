"""`redan compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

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
    from redan.core.output_kinds import result_outputs
    from redan.core.outputs import check_outputs
    from redan.report.comparison import compare, lines

    if out is not None:
        check_outputs(*result_outputs(out, "comparison"))
    comparison = compare(*folders)
    if out is not None:
        comparison.save(out)
    if markdown:
        say(*comparison.markdown().splitlines())
    else:
        say(*lines(comparison.record))
        if out is not None:
            say(report_line(out))
    # It raises where the audits cannot be ranked, once the table has shown why.
    comparison.ranking()
