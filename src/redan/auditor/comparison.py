"""Comparing audits: whether they asked the same question, and if so their ranking."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field
from typing_extensions import TypedDict

from redan.core.stats import wilson
from redan.report.audit import proves, steps
from redan.report.folder import FORMAT
from redan.report.records import AuditRecord, ResolvedRules

Term = Literal["data", "sample", "rules", "budget", "attacker"]
# What must be equal for a ranking, and how to make it so.
TERMS: dict[Term, str] = {
    "data": "Audit the same rows, labels and columns.",
    "sample": "Give the same --limit and --seed, or no --limit.",
    "rules": "Give the same --rules.",
    "budget": "Give the same --budget.",
    "attacker": "Give the same --access, --queries, --attack and --effort.",
}
EVERY_ROW = "every row"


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


class ComparisonRecord(TypedDict):
    format: int
    kind: Literal["comparison"]
    runs: Annotated[list[ComparedRun], Field(min_length=2)]


def compare_records(audits: Mapping[str, AuditRecord]) -> ComparisonRecord:
    runs = [_compared_run(name, record) for name, record in audits.items()]
    if all(record["access"] == "full" and "queries" in record["summary"] for record in audits.values()):
        # Models that answer at random are queried, by --effort. Fewer queries would pass for a better model.
        for run, record in zip(runs, audits.values(), strict=True):
            run["attacker"] += f", {record['summary']['queries']['limit']:,} queries a row"
    return ComparisonRecord(format=FORMAT, kind="comparison", runs=runs)


def _compared_run(name: str, record: AuditRecord) -> ComparedRun:
    summary, data = record["summary"], record["data"]
    sampled = summary["malicious"] < data["malicious"]
    attacker = f"{record['access']} access"
    if record["attack"]:
        attacker += f", {record['attack']}"
    if record["queries"] is not None:
        attacker += f", {record['queries']:,} queries a row"
    costs, proven, unbroken = steps(record)
    return ComparedRun(
        name=name,
        model=record["model"]["description"],
        data=f"digest {record['digests']['data'][:16]}",
        sample=f"{summary['malicious']:,} rows, seed {record['seed']}" if sampled else EVERY_ROW,
        rules=f"digest {_rules_digest(record['rules'])}",
        budget=f"{record['budget']:.10g}",
        attacker=attacker,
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


def rank_runs(runs: Sequence[ComparedRun]) -> list[tuple[int, ComparedRun]]:
    """The runs from best to worst. A rank is 1, plus the runs that surely keep more and are no noisier."""

    def rank(run: ComparedRun) -> int:
        return 1 + sum(
            caught_range(other, runs)[0] > caught_range(run, runs)[1] and not is_noisier(other, run)
            for other in runs
        )

    most_kept_first = sorted(runs, key=lambda run: caught_range(run, runs), reverse=True)
    return [(rank(run), run) for run in sorted(most_kept_first, key=rank)]
