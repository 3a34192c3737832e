"""`redan report`."""

import importlib
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from redan.cli.common import report_line, say
from redan.studies import PAPERS, study_module

# A result's "kind", and the module whose `document(record)` describes it. If the module also has
# `lines(record)`, the terminal gets those in place of the whole document. One that needs the folder's
# other files has `saved(record, folder)`.
VIEWS = {
    "audit": "redan.report.audit",
    "bitflip": "redan.faults.view",
    "comparison": "redan.report.comparison",
    "hardening": "redan.defenses.view",
    "scan-audit": "redan.scan.evaluation.audit_view",
    "scan-hardening": "redan.scan.evaluation.harden_view",
    "scan-lab": "redan.scan.lab.view",
}

Markdown = Annotated[bool, Option("--markdown", help="Print a summary for a pull request.")]


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of a run.")],
    markdown: Markdown = False,
    csv: Annotated[bool, Option("--csv", help="Print every evasion of an audit as CSV.")] = False,
) -> None:
    """Show a saved result again, and rebuild its report. With --markdown or --csv, no file is written."""
    from redan.core.errors import InputError
    from redan.core.output_kinds import result_outputs, study_outputs
    from redan.core.outputs import write_output
    from redan.report.folder import read, reading
    from redan.report.html import page
    from redan.report.markdown import summary
    from redan.report.text import document_lines

    if csv and markdown:
        raise InputError("--csv and --markdown both take standard output. Give one of them.")
    if csv:
        return _print_evasions(folder)
    results = [folder / f"{name}.json" for name in ("result", *PAPERS)]
    for path in [path for path in results if path.exists()] or results[:1]:
        record = read(path)
        is_study = path.stem in PAPERS
        with reading(folder):
            module = study_module(path.stem) if is_study else VIEWS.get(record["kind"])
            if module is None:
                raise InputError(f"{path} is a result of the unknown kind {record['kind']!r}. Upgrade Redan.")
            view = importlib.import_module(module)
            document = view.saved(record, folder) if hasattr(view, "saved") else view.document(record)
            if markdown:
                say(*summary(document).splitlines())
                continue
            lines = view.lines(record) if hasattr(view, "lines") else [*document_lines(document), ""]
            html = page(document)
        outputs = study_outputs(folder, path.stem) if is_study else result_outputs(folder, record["kind"])
        (report_page,) = (output for output in outputs if output.path.suffix == ".html")
        write_output(report_page, html.encode())
        say(*lines, report_line(folder, report_page.path.name))


def _print_evasions(folder: Path) -> None:
    from redan.core.errors import InputError
    from redan.report import evasions
    from redan.report.folder import read, reading

    record = read(folder / "result.json")
    if record.get("kind") != "audit":
        raise InputError(f"{folder} is not an audit, so it has no evasions to list. Leave out --csv.")
    with reading(folder):
        lines = evasions.csv_lines(record, evasions.read(folder / "rows.jsonl", record, every=True))
        while batch := list(islice(lines, 4096)):
            say(*batch)
