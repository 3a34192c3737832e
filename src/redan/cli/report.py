import importlib
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from redan.cli.common import say
from redan.cli.reproduce import PAPERS, study_module

# A result's "kind", and the module whose `document(record)` describes it. If the module also has
# `lines(record)`, the terminal gets those in place of the whole document.
VIEWS = {
    "audit": "redan.report.audit",
}


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of a run.")],
    markdown: Annotated[
        bool, Option("--markdown", help="Print a summary for a pull request, and write nothing.")
    ] = False,
) -> None:
    """Show a saved result again, and rebuild its report."""
    from redan.core.atomic import replacing
    from redan.core.errors import InputError
    from redan.report.folder import read, reading
    from redan.report.html import page
    from redan.report.markdown import summary
    from redan.report.text import document_lines

    results = [folder / f"{name}.json" for name in ("result", *PAPERS)]
    for path in [path for path in results if path.exists()] or results[:1]:
        record, is_study = read(path), path.stem in PAPERS
        with reading(path):
            module = study_module(path.stem) if is_study else VIEWS.get(record["kind"])
            if module is None:
                raise InputError(f"{path} is a result of the unknown kind {record['kind']!r}. Upgrade Redan.")
            view = importlib.import_module(module)
            document = view.document(record)
            if markdown:
                say(*summary(document).splitlines())
                continue
            lines = view.lines(record) if hasattr(view, "lines") else [*document_lines(document), ""]
            html = page(document)
        target = path.with_suffix(".html") if is_study else folder / "report.html"
        with replacing(target) as (scratch,):
            scratch.write_text(html, encoding="utf-8")
        say(*lines, f"{'Report':<14}{target}")
