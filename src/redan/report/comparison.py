"""Audits side by side, ranked only where they asked the same question."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from redan.core.errors import InputError, listing
from redan.core.stats import wilson
from redan.core.text import percent, shortened
from redan.report import folder, text
from redan.report.audit import proves, steps
from redan.report.commands import path_of, repeating
from redan.report.displayable import Displayable
from redan.report.document import Block, Bullets, Command, Document, Facts, Lines, Section, Series, Table
from redan.report.folder import FORMAT, Record

# What must be equal for a ranking, and how to make it so.
_TERMS = {
    "data": "Audit the same rows, labels and columns.",
    "sample": "Give the same --limit and --seed, or no --limit.",
    "rules": "Give the same --rules.",
    "budget": "Give the same --budget.",
    "attacker": "Give the same --access, --queries, --attack and --effort.",
}
_MOST_CURVES, _EVERY = 8, "every row"


@dataclass(frozen=True, repr=False)
class Comparison(Displayable):
    """`record` is JSON, with one entry in "runs" for each audit."""

    record: Record

    @property
    def differences(self) -> list[str]:
        """Which of data, sample, rules, budget and attacker are not the same in every run."""
        return _differences(self.record["runs"])

    def ranking(self) -> dict[str, int]:
        """Each run's rank, the best first. Raises InputError if there are `differences`."""
        runs = self.record["runs"]
        if differences := self.differences:
            raise InputError(
                f"Cannot rank {listing(run['name'] for run in runs)}: they differ in "
                f"{_joined(differences)}. " + " ".join(_TERMS[term] for term in differences)
            )
        return {run["name"]: rank for rank, run in _ranked(runs)}

    def document(self) -> Document:
        return document(self.record)

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write result.json and report.html."""
        folder.save(out, self.record, self.document())

    def __repr__(self) -> str:
        return "\n".join(lines(self.record))


def compare(*runs: Any) -> Comparison:
    """Each run is an audit's folder or its Result. One mapping of such runs gives them names."""
    if len(runs) == 1 and isinstance(runs[0], Mapping):
        named = {str(name): run for name, run in runs[0].items()}
    else:
        named = {path_of(run) or f"run {number}": run for number, run in enumerate(runs, 1)}
    if len(named) < 2:
        raise InputError("There is nothing to compare. Give two or more different audits.")
    compared, asked = [], []
    for name, run in named.items():
        record = folder.read(Path(run, "result.json")) if path_of(run) else getattr(run, "record", None)
        with folder.reading(name):
            if record is None or record.get("kind") != "audit":
                raise InputError(
                    f"{name} is not an audit, and only audits compare. Audit each model on the same rows, "
                    "and give the --out folders."
                )
            compared.append(_run(name, record))
            if record["access"] == "full" and "queries" in record["summary"]:
                asked.append(f", {record['summary']['queries']['limit']:,} queries a row")
    if len(asked) == len(compared):
        # Models that answer at random are queried, by --effort. Fewer queries would pass for a better model.
        compared = [run | {"attacker": run["attacker"] + n} for run, n in zip(compared, asked, strict=True)]
    return Comparison({"format": FORMAT, "kind": "comparison", "runs": compared})


def _run(name: str, record: Record) -> Record:
    summary, data = record["summary"], record["data"]
    sampled = summary["malicious"] < data["malicious"]
    attacker = f"{record['access']} access" + (f", {record['attack']}" if record["attack"] else "")
    costs, proven, unbroken = steps(record)
    counts = ("malicious", "detected", "evaded", "open", "proven", "benign", "false_positives")
    return {
        "name": name,
        "model": str(record["model"]["description"]),
        "data": f"digest {record['digests']['data'][:16]}",
        "sample": f"{summary['malicious']:,} rows, seed {record['seed']}" if sampled else _EVERY,
        "rules": f"digest {_rules_digest(record['rules'])}",
        "budget": f"{record['budget']:.10g}",
        "attacker": attacker
        + ("" if record["queries"] is None else f", {record['queries']:,} queries a row"),
        "sources": {"data": str(data["source"]), "rules": str(record["rules"]["source"])},
        "proves": proves(record),
        **{key: int(summary[key]) for key in counts},
        "median": [summary[key] and float(summary[key]) for key in ("median_lower", "median_upper")],
        "curve": {"costs": costs, "proven": proven, "unbroken": unbroken},
    }


def _rules_digest(rules: Record) -> str:
    """Of what the rules allow, whatever their file's name, order and wording."""

    def plain(entry: Record) -> str:
        return json.dumps({key: entry[key] for key in entry.keys() - {"names", "says"}}, sort_keys=True)

    allowed = rules | {
        "source": None,
        "features": {
            name: shared
            for entry in rules["features"]
            for shared in [plain(entry)]
            for name in entry["names"]
        },
        "actions": sorted(map(plain, rules.get("actions", ()))),
        "constraints": sorted(rules["constraints"]),
    }
    return hashlib.sha256(json.dumps(allowed, sort_keys=True).encode()).hexdigest()[:16]


def _differences(runs: list[Record]) -> list[str]:
    return [term for term in _TERMS if len({run[term] for run in runs}) > 1]


def _joined(terms: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(terms[:-1]), terms[-1]]))


def _kept(run: Record, runs: list[Record]) -> tuple[int, int]:
    """The least and the most rows that stay caught. Where no run seeks proofs, against that attacker."""
    unbroken = run["proven"] + run["open"]
    return run["proven"] if any(other["proves"] for other in runs) else unbroken, unbroken


def _noisier(run: Record, other: Record) -> bool:
    """Whether `run` has more false positives than chance explains."""
    return (
        bool(other["benign"])
        and other["false_positives"] / other["benign"]
        < wilson(run["false_positives"], run["benign"])[0] - 1e-12
    )


def _ranked(runs: list[Record]) -> list[tuple[int, Record]]:
    """A run's rank is 1, plus the runs that surely keep more without paying in false positives."""

    def rank(run: Record) -> int:
        return 1 + sum(
            _kept(other, runs)[0] > _kept(run, runs)[1] and not _noisier(other, run) for other in runs
        )

    return sorted(
        ((rank(run), run) for run in runs), key=lambda pair: (pair[0], [-n for n in _kept(pair[1], runs)])
    )


def _alarms(run: Record) -> str:
    return percent(run["false_positives"], run["benign"]) if run["benign"] else "unmeasured"


def _verdict(runs: list[Record]) -> str:
    if differences := _differences(runs):
        return f"These runs are not ranked, because they differ in {_joined(differences)}."
    (_, best), (rank, second) = _ranked(runs)[:2]
    least, most = _kept(best, runs)[0], _kept(second, runs)[1]
    if least <= most:
        exact = _kept(best, runs) == _kept(second, runs) == (most, most)
        why = (
            f"each keeps {percent(most, best['malicious'])}"
            if exact
            else "their undecided rows could put either ahead"
        )
        return f"Neither {best['name']} nor {second['name']} is shown to hold better: {why}."
    keeps = "is proven to keep" if best["proves"] else "keeps, against this attacker,"
    rows = "malicious" if best["sample"] == _EVERY else "sampled"
    found = (
        f"{keeps} {percent(least, best['malicious'])} of the {rows} rows at {_alarms(best)} false "
        f"positives, where {second['name']} keeps at most {percent(most, best['malicious'])} at "
        f"{_alarms(second)}."
    )
    if rank == 1:
        return f"No run is ahead on both counts. {best['name']} {found}"
    return f"{best['name']} holds best. It {found}"


def _table(runs: list[Record]) -> Table:
    ranked = not _differences(runs)
    rows = []
    for rank, run in _ranked(runs) if ranked else [(0, run) for run in runs]:
        low, high = (None if cost is None else f"{cost:.4g}" for cost in run["median"])
        median = (
            "-"
            if low is None
            else f"≥ {low}"
            if high is None
            else high
            if low == high
            else f"{low} to {high}"
        )
        shares = [percent(run[key], run["malicious"]) for key in ("detected", "evaded", "open", "proven")]
        rows.append(
            [*[str(rank)] * ranked, run["name"], shortened(run["model"], 60), _alarms(run), *shares, median]
        )
    head = ["run", "model", "false positives", "caught", "evaded", "open", "proven", "median cost"]
    return Table([*["rank"] * ranked, *head], rows)


def _term(run: Record, term: str) -> str:
    return f"{run['sources'][term]} ({run[term]})" if term in run["sources"] else run[term]


def _what_differs(runs: list[Record]) -> list[Block]:
    terms = _differences(runs)
    return [
        Table(["run", *terms], [[run["name"], *(_term(run, term) for term in terms)] for run in runs])
    ] * bool(terms)


def lines(record: Record) -> list[str]:
    runs = record["runs"]
    return [*text.lines([_verdict(runs), _table(runs), *_what_differs(runs)]), ""]


def document(record: Record) -> Document:
    runs = record["runs"]
    differences = _differences(runs)
    shared = [(term.capitalize(), _term(runs[0], term)) for term in _TERMS if term not in differences]
    if differences:
        lead: list[Block] = [_table(runs), *_what_differs(runs), Facts(shared)]
        advice = [_TERMS[term] for term in differences]
    else:
        order = [run for _, run in _ranked(runs)]
        how = (
            "A run ranks above another when the least that it keeps is above the most that the other keeps, "
            "unless it has clearly more false positives."
        )
        lead = [_table(runs), _curves(order[:_MOST_CURVES]), Facts([*shared, ("Ranking", how)])]
        advice = [
            *["Audit with benign rows too: a detector that flags everything cannot be evaded."]
            * (not runs[0]["benign"]),
            *["Audit each with the same --fpr, to compare at equal false positives."]
            * any(_noisier(a, b) for a in runs for b in runs),
            *["Raise --effort to decide the open rows."] * any(run["proves"] and run["open"] for run in runs),
            *["Audit with full access for proofs."] * (not any(run["proves"] for run in runs)),
        ]
    sections = [Section("What to do next", [Bullets(advice)])] * bool(advice)
    command = Command(
        ["redan", "compare", *(str(path_of(run["name"])) for run in runs), "--out", "comparison"]
    )
    return Document(
        f"Comparison of {len(runs)} audits", _verdict(runs), lead, [*sections, repeating(command, [])]
    )


def _curves(runs: list[Record]) -> Lines:
    proofs = any(run["proves"] for run in runs)
    series = [
        Series(run["name"], curve["costs"], curve["proven" if proofs else "unbroken"], curve["unbroken"])
        for run in runs
        for curve in [run["curve"]]
    ]
    caption = "A line is what is proven. Its band reaches up to where no evasion was found."
    caption = caption if proofs else "The rows for which this attacker found no evasion."
    return Lines(
        series, "cost of the edits", "Malicious rows still caught", caption, y_scale="share", style="steps"
    )
