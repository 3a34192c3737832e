"""The report of a hardening run: the detectors before and after, on held-out rows."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from redan.core.stats import wilson
from redan.core.text import percent, plural
from redan.defenses.record import (
    Count,
    HardeningRecord,
    HardeningResult,
    HardeningSetting,
    HeldOutFigures,
    MethodTrial,
)
from redan.report import folder
from redan.report.commands import NO_INPUTS, flags, how_to_repeat, with_fresh_outputs
from redan.report.displayable import Displayable
from redan.report.document import (
    Block,
    Bullets,
    ColumnLayout,
    Command,
    Document,
    Facts,
    Figures,
    Lines,
    Section,
    Series,
    TerminalBlock,
    TextTable,
    Tone,
)
from redan.report.rules import budget_in_words, cost_label, prices, rules_section

_HEAD = ("", "before", "after")
_TERMINAL_LAYOUT = (ColumnLayout(gap=0), ColumnLayout(gap=3), ColumnLayout(gap=3))


@dataclass(frozen=True, repr=False)
class Report(Displayable):
    """`record` is JSON. Every rate in it is a pair: hits, and rows in all."""

    record: HardeningRecord
    setting: HardeningSetting = field(default_factory=HardeningSetting)

    @property
    def result(self) -> HardeningResult:
        """What result.json holds."""
        return {"format": folder.FORMAT, "kind": "hardening", **self.record, **self.setting}

    def document(self) -> Document:
        return document(self.result)

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write result.json and report.html."""
        folder.save(out, self.result, self.document())


def document(record: HardeningResult) -> Document:
    """A record from a `.redan` file has no rules and no command."""
    rules = record.get("rules")
    budget = record["budget"]
    before, after = record["before"], record["after"]
    at = record["budgets"].index(budget)
    was, now = before["proven"][at], after["proven"][at]
    spend = budget_in_words(rules, budget) if rules else f"spend up to {budget:g}"
    # The plain model's open rows may hold too, so its proofs alone would flatter the hardened one.
    most = percent(was[0] + before["open"][0], was[1])
    verdict = (
        f"When an attacker may {spend}, the hardened detector is proven to keep {percent(*now)} of the "
        f"malicious rows caught. The one before keeps {'at most ' if before['open'][0] else ''}{most}."
    )
    detected, alarms = percent(*before["detected"]), percent(*before["false_positives"])
    figures = Figures(
        [
            (
                percent(*now),
                f"proven to stay caught; before, {percent(*was)}",
                "good" if now > was else "bad",
            ),
            (percent(*after["detected"]), f"caught unedited; before, {detected}", None),
            (percent(*after["false_positives"]), f"false positives; before, {alarms}", None),
        ]
    )
    held_out = f"Held out: {after['detected'][1]:,} malicious and {after['false_positives'][1]:,} benign rows"
    cost = _cost(record)
    warnings = list(_warnings(record))
    rows = list(_before_and_after(record))

    facts = [("Before", before["description"]), ("After", after["description"]), ("Cost", cost)]
    if rules:
        facts.append(("Rules", f"{rules['source']}. {prices(rules)}"))
    facts += [
        ("Data", f"{record['source']}. {held_out}" if "source" in record else held_out),
        *(("Warning", warning) for warning in warnings),
        ("Scope", "An attacker who can change more than these rules allow is outside this result."),
    ]
    compared = TextTable(_HEAD, [[cell.strip() for cell in row] for row in rows], "With 95% intervals.")
    sections = [Section("Before and after", [compared, Bullets(record["notes"])]), *_trials(record["trials"])]
    if rules:
        sections.append(rules_section(rules, []))
    terminal: list[TerminalBlock] = [
        [
            f"before: {before['description']}",
            f"after:  {after['description']}",
            f"{held_out}, with 95% intervals.",
        ],
        TextTable(_HEAD, rows, layout=_TERMINAL_LAYOUT),
        [cost, *warnings],
        [*record["notes"]],
    ]
    lead: list[Block] = [figures, _curve(record), Facts(facts)]
    return Document(after["description"], verdict, lead, [*sections, *_commands(record)], terminal)


def _before_and_after(record: HardeningRecord) -> Iterator[tuple[str, ...]]:
    """The rows of the main table. A row of one cell is a heading."""
    before, after, budget = record["before"], record["after"], record["budget"]
    yield _row("false positives", before["false_positives"], after["false_positives"])
    yield _row("detected", before["detected"], after["detected"])
    for cost, was, now in zip(record["budgets"], before["proven"], after["proven"], strict=True):
        yield _row(f"proven at cost {cost:g}", was, now)
    if before["open"][0] or after["open"][0]:
        yield _row(f"undecided at cost {budget:g}", before["open"], after["open"])
    far = "farthest" if record["distance"] is None else f"at least {plural(record['distance'], 'feature')}"
    far_rows = f"The {plural(after['far']['detected'][1], 'malicious row')} {far} from every training row:"
    moved = f"With both thresholds moved to {100 * record['fpr']:g}% false positives on these rows:"
    for heading, old, new in (
        (far_rows, before["far"], after["far"]),
        (moved, before["at_fpr"], after["at_fpr"]),
    ):
        yield (heading,)
        yield _row("  detected", old["detected"], new["detected"])
        yield _row(f"  proven at cost {budget:g}", old["proven"], new["proven"])


def _row(name: str, *counts: Count) -> tuple[str, ...]:
    """Each rate with its 95% interval. The padding lines the rates up in a terminal."""
    cells = []
    for hits, total in counts:
        low, high = wilson(hits, total)
        cells.append(f"{percent(hits, total):>6} ({100 * low:.1f} to {100 * high:.1f})")
    return (name, *cells)


def _cost(record: HardeningRecord) -> str:
    was, total = record["before"]["at_fpr"]["detected"]
    now, _ = record["after"]["at_fpr"]["detected"]
    lost = f"{100 * (was - now) / total:.1f} points of" if now < was else "no"
    return f"At equal false positives, robustness cost {lost} clean detection."


def _warnings(record: HardeningRecord) -> Iterator[str]:
    before, after = record["before"], record["after"]
    if wilson(*after["false_positives"])[0] > record["fpr"]:
        yield (
            "The held-out false-positive rate is above the one asked for: few benign rows set the "
            "threshold, or the held-out ones differ from them. Harden on more, or more recent, ones."
        )
    if after["at_fpr"]["proven"][0] <= before["at_fpr"]["proven"][0]:
        yield (
            "At equal false positives, hardening proved no more rows than before. "
            "Try another --method, or a lower --budget."
        )


def _curve(record: HardeningResult) -> Lines:
    def line(name: str, figures: HeldOutFigures, tone: Tone) -> Series:
        shares = [hits / rows for hits, rows in (figures["detected"], *figures["proven"])]
        return Series(name, [0, *record["budgets"]], shares, tone=tone)

    series = [line("after", record["after"], "good"), line("before", record["before"], "quiet")]
    label = cost_label(record["rules"]) if "rules" in record else "cost of the edits"
    caption = "On held-out rows. Each dot is proven; the lines only join them."
    return Lines(series, label, "Malicious rows proven to stay caught", caption, y_scale="share")


def _trials(trials: list[MethodTrial]) -> list[Section]:
    rows = [
        (
            trial["method"] + "".join(f", {name} {value}" for name, value in trial["settings"].items()),
            percent(trial["detected"]),
            percent(trial["proven"]),
        )
        for trial in trials
    ]
    tried = TextTable(
        ("method", "caught", "proven"), rows, "On validation rows, apart from the held-out ones."
    )
    return [Section("The methods tried", [tried])] if rows else []


def _commands(record: HardeningResult) -> list[Section]:
    given = record.get("inputs", NO_INPUTS)
    shared = flags(rules=given.get("rules", "RULES"), budget=record["budget"])
    model = given["model"] or "hardened.redan"
    unseen = given.get("held_out")
    why = "Audit it on the held-out rows" if unseen else "Audit it on DATA, rows that it never saw,"
    why += " for the evasions that remain:"
    audit_words = ["redan", "audit", model, unseen or "DATA", *given["options"], *shared, "--out", "run"]
    audit: list[Block] = [with_fresh_outputs(audit_words, why, run=record["after"])]
    words = ["redan", "harden", *(given["data"] or ["DATA"]), *given["options"], *shared]
    words += [*record.get("wishes", flags(fpr=record["fpr"])), *flags(test_out=unseen, out=model)]
    return [Section("What to do next", audit), how_to_repeat(Command(words), [])]
