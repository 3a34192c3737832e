"""The report of `redan compare`, and the object that `redan.compare` returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from redan.auditor.comparison import (
    EVERY_ROW,
    TERMS,
    ComparedRun,
    ComparisonRecord,
    Term,
    caught_range,
    detects_less,
    differing_terms,
    is_noisier,
    rank_runs,
)
from redan.core.errors import InputError, listing
from redan.core.limits import UNLIMITED
from redan.core.text import percent, shorten
from redan.report import folder
from redan.report.commands import how_to_repeat, path_of
from redan.report.displayable import Displayable
from redan.report.document import Block, Bullets, Command, Document, Facts, Lines, Section, Series, TextTable
from redan.report.regression import worse_blocks

_MOST_CURVES = 8
_HOW_RANKED = (
    "A run ranks above another when the least that it keeps is above the most that the other keeps, "
    "unless it has clearly more false positives, or detects over 5 points less."
)


@dataclass(frozen=True, repr=False)
class Comparison(Displayable):
    """`record` is JSON, with one entry in "runs" for each audit."""

    record: ComparisonRecord

    @property
    def differences(self) -> list[Term]:
        """Which of data, sample, rules, budget and attacker are not the same in every run."""
        return differing_terms(self.record["runs"])

    def ranking(self) -> dict[str, int]:
        """Each run's rank, the best first. Raises InputError if there are `differences`."""
        runs = self.record["runs"]
        if differences := self.differences:
            raise InputError(
                f"Cannot rank {listing(run['name'] for run in runs)}: they differ in "
                f"{_join_with_and(differences)}. " + " ".join(TERMS[term] for term in differences)
            )
        return {run["name"]: rank for rank, run in rank_runs(runs)}

    def document(self) -> Document:
        return document(self.record)

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write result.json and report.html."""
        folder.save(out, self.record, self.document())


def _join_with_and(terms: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(terms[:-1]), terms[-1]]))


def _alarms(run: ComparedRun) -> str:
    return percent(run["false_positives"], run["benign"]) if run["benign"] else "unmeasured"


def _verdict(runs: list[ComparedRun]) -> str:
    if differences := differing_terms(runs):
        return f"These runs are not ranked, because they differ in {_join_with_and(differences)}."
    (_, best), (rank, second) = rank_runs(runs)[:2]
    if detects_less(second, best) and caught_range(second, runs)[0] > caught_range(best, runs)[1]:
        rows = best["malicious"]
        return (
            f"No run is ahead on both counts. {second['name']} keeps more under attack, "
            f"{percent(caught_range(second, runs)[0], rows)}, but detects only "
            f"{percent(second['detected'], rows)} of the malicious rows, where {best['name']} detects "
            f"{percent(best['detected'], rows)}."
        )
    least, most = caught_range(best, runs)[0], caught_range(second, runs)[1]
    if least <= most:
        exact = caught_range(best, runs) == caught_range(second, runs) == (most, most)
        why = (
            f"each keeps {percent(most, best['malicious'])}"
            if exact
            else "their undecided rows could put either ahead"
        )
        return f"Neither {best['name']} nor {second['name']} is shown to hold better: {why}."
    keeps = "is proven to keep" if best["proves"] else "keeps, against this attacker,"
    audited = "malicious" if best["sample"] == EVERY_ROW else "sampled"
    found = (
        f"{keeps} {percent(least, best['malicious'])} of the {audited} rows at {_alarms(best)} false "
        f"positives, where {second['name']} keeps at most {percent(most, best['malicious'])} at "
        f"{_alarms(second)}."
    )
    if rank == 1:
        return f"No run is ahead on both counts. {best['name']} {found}"
    return f"{best['name']} holds best. It {found}"


def _table(runs: list[ComparedRun]) -> TextTable:
    head = ["run", "model", "false positives", "caught", "evaded", "open", "proven", "median cost"]
    if differing_terms(runs):
        return TextTable(head, list(map(_cells, runs)))
    return TextTable(["rank", *head], [[str(rank), *_cells(run)] for rank, run in rank_runs(runs)])


def _cells(run: ComparedRun) -> list[str]:
    low, high = (None if cost is None else f"{cost:.4g}" for cost in run["median"])
    if low is None:
        median = "-"
    elif high is None:
        median = f"≥ {low}"
    else:
        median = high if low == high else f"{low} to {high}"
    counts = (run["detected"], run["evaded"], run["open"], run["proven"])
    shares = [percent(count, run["malicious"]) for count in counts]
    return [run["name"], shorten(run["model"], 60), _alarms(run), *shares, median]


def _term(run: ComparedRun, term: Term) -> str:
    if term == "budget":
        return run[term] if float(run[term]) < UNLIMITED else "unlimited"
    return f"{run['sources'][term]} ({run[term]})" if term in run["sources"] else run[term]


def _advice(runs: list[ComparedRun]) -> list[str]:
    """What would sharpen a ranking."""
    advice = []
    if not runs[0]["benign"]:
        advice.append("Audit with benign rows too: a detector that flags everything cannot be evaded.")
    if any(is_noisier(run, other) for run in runs for other in runs):
        advice.append("Audit each with the same --fpr, to compare at equal false positives.")
    if any(run["proves"] and run["open"] for run in runs):
        advice.append("Raise --effort to decide the open rows.")
    if not any(run["proves"] for run in runs):
        advice.append("Audit with full access for proofs.")
    return advice


def document(record: ComparisonRecord) -> Document:
    runs = record["runs"]
    differences = differing_terms(runs)
    shared = [(term.capitalize(), _term(runs[0], term)) for term in TERMS if term not in differences]
    tables = [_table(runs)]
    if differences:
        rows = [[run["name"], *(_term(run, term) for term in differences)] for run in runs]
        tables.append(TextTable(["run", *differences], rows))
        lead: list[Block] = [*tables, Facts(shared)]
        advice = [TERMS[term] for term in differences]
    else:
        best = [run for _, run in rank_runs(runs)[:_MOST_CURVES]]
        lead = [*tables, _curves(best), Facts([*shared, ("Ranking", _HOW_RANKED)])]
        advice = _advice(runs)
    first = runs[0]["name"]
    commands = [
        Command(run["repeat"], f"To compare {run['name']} with {first}, audit it again:")
        for run in runs
        if "repeat" in run
    ]
    worse = [
        Section(f"Where {run['name']} is worse than {first}", worse_blocks(run["worse"]))
        for run in runs
        if "worse" in run
    ]
    steps = [Section("What to do next", [Bullets(advice), *commands])] if advice else []
    folders = [str(path_of(run["name"])) for run in runs]
    repeat = how_to_repeat(Command(["redan", "compare", *folders, "--out", "comparison"]), [])
    verdict = _verdict(runs)
    listed = [block for section in worse for block in (f"{section.heading}:", *section.blocks)]
    return Document(
        f"Comparison of {len(runs)} audits",
        verdict,
        lead,
        [*steps, *worse, repeat],
        terminal=[verdict, *tables, *commands, *listed],
        badges=[("Not comparable", "doubt")] if differences else [],
    )


def _curves(runs: list[ComparedRun]) -> Lines:
    proofs = any(run["proves"] for run in runs)
    series = []
    for run in runs:
        curve = run["curve"]
        line = curve["proven"] if proofs else curve["unbroken"]
        series.append(Series(run["name"], curve["costs"], line, high=curve["unbroken"]))
    caption = "A line is what is proven. Its band reaches up to where no evasion was found."
    caption = caption if proofs else "The rows for which this attacker found no evasion."
    return Lines(
        series, "cost of the edits", "Malicious rows still caught", caption, y_scale="share", style="steps"
    )
