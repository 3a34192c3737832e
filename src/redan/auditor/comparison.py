"""Comparing audits: whether they asked the same question, and if so their ranking."""

import hashlib
import json
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Literal, NotRequired, cast

from pydantic import Field
from typing_extensions import TypedDict

from redan.core.errors import InputError
from redan.core.stats import wilson
from redan.report.audit import steps
from redan.report.commands import NO_INPUTS, audit_command, with_fresh_outputs
from redan.report.folder import FORMAT
from redan.report.judgement import proves
from redan.report.records import AuditHeader, AuditRecord, ResolvedRules, RunInputs, Worse

if TYPE_CHECKING:
    from redan.auditor.result import Result

Term = Literal["data", "sample", "rules", "budget", "attacker"]
# What must be equal for a ranking, and how to make it so.
TERMS: dict[Term, str] = {
    "data": "Audit the same rows, labels and columns.",
    "sample": "Give the same --limit and --seed, or no --limit.",
    "rules": "Give the same --rules.",
    "budget": "Give the same --budget.",
    "attacker": "Give the same --access, --queries, --attack and --effort, and no --time-limit.",
}
EVERY_ROW = "every row"
# A run that detects this much less of the malicious rows, beyond chance, does not outrank the other.
DETECTION_TOLERANCE = 0.05


class StepCurve(TypedDict):
    costs: list[float]
    proven: list[float]
    unbroken: list[float]


class ComparedRun(TypedDict):
    name: str
    model: str
    # The `TERMS`, each as a text that is equal in two runs exactly when the term is.
    data: str
    sample: str
    rules: str
    budget: str
    attacker: str
    # The names of the data and the rules.
    sources: dict[str, str]
    proves: bool
    malicious: int
    detected: int
    evaded: int
    open: int
    proven: int
    benign: int
    false_positives: int
    # The lower and the upper bound of the median cost.
    median: Annotated[list[float | None], Field(min_length=2, max_length=2)]
    curve: StepCurve
    # Against the first run: what got worse, or else the command that gives a run comparable with it.
    worse: NotRequired[Worse]
    repeat: NotRequired[list[str]]


class ComparisonRecord(TypedDict):
    format: int
    kind: Literal["comparison"]
    runs: Annotated[list[ComparedRun], Field(min_length=2)]


def compare_results(results: Mapping[str, "Result"]) -> ComparisonRecord:
    """The audits side by side, each with what got worse since the first."""
    from redan.auditor.regression import what_got_worse

    audits = {name: result.record for name, result in results.items()}
    records = list(audits.values())
    runs = [_compared_run(name, record, records) for name, record in audits.items()]
    if all(record["access"] == "full" and "queries" in record["summary"] for record in audits.values()):
        # Models that answer at random are queried, by --effort. Fewer queries would pass for a better model.
        for run, record in zip(runs, audits.values(), strict=True):
            run["attacker"] += f", {record['summary']['queries']['limit']:,} queries a row"
    for run, record in zip(runs, records, strict=True):
        if record.get("stopped_early") and not any(map(proves, records)):
            # The rows that its attacker never reached would pass for rows that held.
            run["attacker"] += f", stopped with {run['open']:,} rows open"
    first, *later = results.values()
    for run, result in zip(runs[1:], later, strict=True):
        if differing_terms([runs[0], run]):
            # Its own baseline asks another question than the first run does.
            own = {**result.record, "baseline": None, "tolerance": None}
            run["repeat"] = comparable_command(first.record, result.record.get("inputs", NO_INPUTS), own)
        else:
            run["worse"] = what_got_worse(first, result)
    return ComparisonRecord(format=FORMAT, kind="comparison", runs=runs)


def require_comparable(baseline: AuditRecord, audit: AuditHeader, inputs: RunInputs, malicious: int) -> None:
    """Refuse an audit of a table with so many `malicious` rows, unless it asks the baseline's question."""
    both = [baseline, audit]
    earlier, later = _terms(baseline, baseline["data"]["malicious"], both), _terms(audit, malicious, both)
    if differences := [term for term in TERMS if earlier[term] != later[term]]:
        command = shlex.join(comparable_command(baseline, inputs, audit))
        raise InputError(
            f"This audit and the baseline differ in {' and '.join(differences)}. Audit the earlier model "
            f"again on today's terms, or this one on the baseline's: `{command}`"
        )


def comparable_command(reference: AuditRecord, inputs: RunInputs, own: Mapping[str, object]) -> list[str]:
    """The command that audits the model of `inputs` on the terms of `reference`, at its `own` threshold."""
    given = {
        **inputs,
        **{key: reference.get("inputs", NO_INPUTS).get(key, "RULES") for key in ("data", "rules", "family")},
    }
    threshold = own["threshold"] if own.get("threshold_from", "given") == "given" else None
    gate = {
        name: own.get(name) or None
        for name in ("require", "require_detected", "require_fpr", "baseline", "tolerance")
    }
    record = cast(AuditRecord, {**reference, "inputs": given, "time_limit": None})
    command = audit_command(record, "", threshold=threshold, fpr=own["fpr"], out="comparable", **gate)
    return list(with_fresh_outputs(command.words, run=own.get("digests")).words)


def _terms(audit: AuditHeader, malicious: int, among: Sequence[AuditHeader]) -> dict[Term, str]:
    """Each term as text. Models that read other columns are compared by the table and the rules as given."""
    digests = audit["digests"]
    columns = {other["digests"].get("columns") for other in among}
    as_given = len(columns) > 1 and None not in columns
    sampled = audit["limit"] is not None and audit["limit"] < malicious
    attacker = f"{audit['access']} access"
    if audit["attack"]:
        attacker += f", {audit['attack']}"
    if audit["queries"] is not None:
        attacker += f", {audit['queries']:,} queries a row"
    return {
        "data": f"digest {(digests['source'] if as_given else digests['data'])[:16]}",
        "sample": f"{audit['limit']:,} rows, seed {audit['seed']}" if sampled else EVERY_ROW,
        "rules": f"digest {digests['rules'][:16] if as_given else _rules_digest(audit['rules'])}",
        "budget": f"{audit['budget']:.10g}",
        "attacker": attacker,
    }


def _compared_run(name: str, record: AuditRecord, among: Sequence[AuditRecord]) -> ComparedRun:
    summary, data = record["summary"], record["data"]
    terms = _terms(record, data["malicious"], among)
    costs, proven, unbroken = steps(record)
    return ComparedRun(
        name=name,
        model=record["model"]["description"],
        data=terms["data"],
        sample=terms["sample"],
        rules=terms["rules"],
        budget=terms["budget"],
        attacker=terms["attacker"],
        sources={"data": data["source"], "rules": record["rules"]["source"]},
        proves=proves(record),
        malicious=summary["malicious"],
        detected=summary["detected"],
        evaded=summary["evaded"],
        open=summary["open"],
        proven=summary["proven"],
        benign=summary["benign"],
        false_positives=summary["false_positives"],
        median=[summary["median_lower"], summary["median_upper"]],
        curve=StepCurve(costs=costs, proven=proven, unbroken=unbroken),
    )


def _rules_digest(rules: ResolvedRules) -> str:
    """A digest of what the rules allow, whatever their file's name, order and wording."""

    def settings(entry: Mapping[str, object]) -> str:
        return json.dumps({key: entry[key] for key in entry.keys() - {"names", "says"}}, sort_keys=True)

    features: dict[str, str] = {}
    for entry in rules["features"]:
        features |= dict.fromkeys(entry["names"], settings(entry))
    allowed = {
        **rules,
        "source": None,
        "features": features,
        "actions": sorted(map(settings, rules.get("actions", ()))),
        "constraints": sorted(rules["constraints"]),
    }
    return hashlib.sha256(json.dumps(allowed, sort_keys=True).encode()).hexdigest()[:16]


def differing_terms(runs: Sequence[ComparedRun]) -> list[Term]:
    return [term for term in TERMS if len({run[term] for run in runs}) > 1]


def caught_range(run: ComparedRun, runs: Sequence[ComparedRun]) -> tuple[int, int]:
    """The least and the most rows that stay caught. Where no run seeks proofs, against that attacker."""
    unbroken = run["proven"] + run["open"]
    least = run["proven"] if any(other["proves"] for other in runs) else unbroken
    return least, unbroken


def is_noisier(run: ComparedRun, other: ComparedRun) -> bool:
    """Whether the other run's false-positive rate lies below the 95% interval of this one's."""
    if not other["benign"]:
        return False
    lowest, _ = wilson(run["false_positives"], run["benign"])
    return other["false_positives"] / other["benign"] < lowest - 1e-12


def detects_less(run: ComparedRun, other: ComparedRun) -> bool:
    """Whether the other run's detection rate is well above the 95% interval of this one's."""
    _, highest = wilson(run["detected"], run["malicious"])
    return other["detected"] / other["malicious"] > highest + DETECTION_TOLERANCE


def rank_runs(runs: Sequence[ComparedRun]) -> list[tuple[int, ComparedRun]]:
    """The runs from best to worst. A rank is 1, plus the runs that surely keep more at no other loss."""

    def rank(run: ComparedRun) -> int:
        return 1 + sum(
            caught_range(other, runs)[0] > caught_range(run, runs)[1]
            and not is_noisier(other, run)
            and not detects_less(other, run)
            for other in runs
        )

    most_kept_first = sorted(runs, key=lambda run: caught_range(run, runs), reverse=True)
    ordered = sorted(
        most_kept_first, key=lambda run: (rank(run), any(detects_less(run, other) for other in runs))
    )
    return [(rank(run), run) for run in ordered]
