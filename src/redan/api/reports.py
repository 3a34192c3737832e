"""`redan.api.report` and `redan.compare`: what is made from saved results."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple, cast

from redan.auditor.comparison import compare_results
from redan.auditor.comparison_view import Comparison
from redan.core.errors import InputError
from redan.core.output_kinds import result_outputs, study_outputs
from redan.core.outputs import check_outputs, write_output
from redan.report import audit, evasions
from redan.report.commands import path_of
from redan.report.displayable import Displayable
from redan.report.document import Document
from redan.report.folder import read, validate_record
from redan.report.records import AuditRecord

if TYPE_CHECKING:
    from redan.auditor.result import Result


class View(NamedTuple):
    """The type of a record, and the function that makes its `Document`. Each is imported only if needed."""

    record_type: str
    document: str


# By the "kind" of a result.json.
VIEWS = {
    "audit": View("redan.report.records:AuditRecord", "redan.report.audit:document"),
    "bitflip": View("redan.faults.record:BitflipRecord", "redan.faults.view:document"),
    "comparison": View("redan.auditor.comparison:ComparisonRecord", "redan.auditor.comparison_view:document"),
    "hardening": View("redan.defenses.record:HardeningResult", "redan.defenses.view:document"),
    "scan-audit": View(
        "redan.scan.evaluation.record:ScanAuditRecord", "redan.scan.evaluation.audit_view:document"
    ),
    "scan-hardening": View(
        "redan.scan.evaluation.record:ScanHardeningRecord", "redan.scan.evaluation.harden_view:document"
    ),
    "scan-lab": View("redan.scan.lab.record:LabRecord", "redan.scan.lab.view:document"),
}
# By the name of a study's PAPER.json.
STUDY_VIEWS = {
    "adv-bot": View("redan.studies.adv_bot.experiments:AdvBotResult", "redan.studies.adv_bot:document"),
    "bit-level": View(
        "redan.studies.bit_level.experiments:BitLevelResult", "redan.studies.bit_level:document"
    ),
    "mtd": View("redan.studies.mtd.experiments:MtdResult", "redan.studies.mtd:document"),
    "port-scan": View(
        "redan.studies.port_scan.experiments:PortScanResult", "redan.studies.port_scan:document"
    ),
}


@dataclass(frozen=True, repr=False)
class SavedReport(Displayable):
    """A result that was read back: the contents of its JSON file, and where its page belongs."""

    record: Mapping[str, object]
    page: Path
    _document: Document

    def document(self) -> Document:
        return self._document


def report(folder: str | os.PathLike[str], *, rebuild: bool = True) -> list[SavedReport]:
    """Read the saved results in a folder, and rebuild their pages.

    Args:
        folder: Where a run wrote its result.
        rebuild: Whether to write each result's page again.

    Returns:
        One report for each result. Only studies share a folder, so most often there is one.
    """
    paths = [Path(folder, f"{name}.json") for name in ("result", *STUDY_VIEWS)]
    return [_report(path, rebuild) for path in [path for path in paths if path.exists()] or paths[:1]]


def _report(path: Path, rebuild: bool) -> SavedReport:
    stored = read(path)
    kind = str(stored["kind"])
    if path.stem in STUDY_VIEWS:
        view, outputs = STUDY_VIEWS[path.stem], study_outputs(path.parent, path.stem)
    elif kind in VIEWS:
        view, outputs = VIEWS[kind], result_outputs(path.parent, kind)
    else:
        raise InputError(f"{path} is a result of the unknown kind {kind!r}. Upgrade Redan.")
    record = validate_record(stored, resolve_name(view.record_type), path)
    if view is VIEWS["audit"]:
        rows = path.with_name("rows.jsonl")
        document = audit.document(record, evasions.read(rows, record), evasions.lines_of(rows))
    else:
        document = resolve_name(view.document)(record)
    (page_file,) = (output for output in outputs if output.path.suffix == ".html")
    if rebuild:
        from redan.report.html import page

        write_output(page_file, page(document).encode())
    return SavedReport(record, page_file.path, document)


def evasions_csv(folder: str | os.PathLike[str]) -> Iterator[str]:
    """Every evasion of a saved audit, as lines of CSV that are safe to open in a spreadsheet.

    Args:
        folder: Where the audit wrote its result.
    """
    record = _audit_record(
        folder, f"{folder} is not an audit, so it has no evasions to list. Leave out --csv."
    )
    return evasions.csv_lines(record, evasions.read(Path(folder, "rows.jsonl"), record, every=True))


def compare(*runs: object, out: str | os.PathLike[str] | None = None) -> Comparison:
    """Set audits side by side.

    Args:
        *runs: Each a result's folder or a `Result`. One dict of such runs gives them names.
        out: A folder for result.json and report.html.

    Returns:
        The comparison. Its `ranking()` is refused where the data, sample, rules, budget or attacker differ.
    """
    if out is not None:
        check_outputs(*result_outputs(out, "comparison"))
    if len(runs) == 1 and isinstance(runs[0], Mapping):
        named = {str(name): run for name, run in runs[0].items()}
    else:
        named = {path_of(run) or f"run {number}": run for number, run in enumerate(runs, 1)}
    if len(named) < 2:
        raise InputError("There is nothing to compare. Give two or more different audits.")
    remedy = "Audit each model on the same rows, and give the --out folders."
    audits = {
        name: saved_audit(run, f"{name} is not an audit, and only audits compare. {remedy}")
        for name, run in named.items()
    }
    comparison = Comparison(compare_results(audits))
    if out is not None:
        comparison.save(out)
    return comparison


def saved_audit(run: object, refusal: str) -> "Result":
    """An audit's folder or `Result`, with its rows. Anything else is refused with the message `refusal`."""
    from redan.auditor.result import Result

    _audit_record(run, refusal)
    return run if isinstance(run, Result) else Result.load(cast(str, run))


def _audit_record(run: object, refusal: str) -> AuditRecord:
    """The record of an audit's folder or `Result`. Anything else is refused with the message `refusal`."""
    if isinstance(run, str | os.PathLike):
        path = Path(run, "result.json")
        if (stored := read(path))["kind"] == "audit":
            return validate_record(stored, AuditRecord, path)
    elif (record := getattr(run, "record", None)) and record.get("kind") == "audit":
        return record
    raise InputError(refusal)
