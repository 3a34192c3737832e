"""The report that comes with a hardened model, and its document."""

import os
from dataclasses import dataclass, field

from redan.core.text import percent, printable
from redan.defenses.terminal import cost, hardening_lines, held_out, table, warnings
from redan.report import document as page
from redan.report import folder
from redan.report.commands import flags, repeating, rules_word, suggested
from redan.report.displayable import Displayable
from redan.report.document import Document, Section
from redan.report.folder import Record
from redan.report.rules import cost_label, prices, rules_section, spending


@dataclass(frozen=True, repr=False)
class Report(Displayable):
    """`record` is JSON. Every rate in it is a pair: hits, and rows in all."""

    record: Record
    # The rules and the files' names, which a saved model does not carry.
    setting: Record = field(default_factory=dict)

    def __repr__(self) -> str:
        return "\n".join(map(printable, self.lines()))

    @property
    def result(self) -> Record:
        """What result.json holds."""
        return {"format": folder.FORMAT, "kind": "hardening", **self.record, **self.setting}

    def document(self) -> Document:
        return document(self.result)

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write result.json and report.html."""
        folder.save(out, self.result, self.document())

    def lines(self) -> list[str]:
        return hardening_lines(self.record)


def lines(record: Record) -> list[str]:
    return [*hardening_lines(record), ""]


def document(record: Record) -> Document:
    """Records in released `.redan` files have no rules and no command."""
    rules, budget = record.get("rules"), record["budget"]
    before, after = record["before"], record["after"]
    at = record["budgets"].index(budget)
    was, now = before["proven"][at], after["proven"][at]
    spend = spending(rules, budget) if rules else f"spend up to {budget:g}"
    # The plain model's open rows may hold too, so its proofs alone would flatter the hardened one.
    most = percent(was[0] + before["open"][0], was[1])
    verdict = (
        f"When an attacker may {spend}, the hardened detector is proven to keep {percent(*now)} of the "
        f"malicious rows caught. The one before keeps {'at most ' if before['open'][0] else ''}{most}."
    )
    figures = page.Figures(
        [
            (
                percent(*now),
                f"proven to stay caught; before, {percent(*was)}",
                "good" if now > was else "bad",
            ),
            (percent(*after["detected"]), f"caught unedited; before, {percent(*before['detected'])}", None),
            (
                percent(*after["false_positives"]),
                f"false positives; before, {percent(*before['false_positives'])}",
                None,
            ),
        ]
    )
    facts = [("Before", before["description"]), ("After", after["description"]), ("Cost", cost(record))]
    facts += [("Rules", f"{rules['source']}. {prices(rules)}")] if rules else []
    facts += [
        ("Data", f"{record['source']}. {held_out(record)}" if "source" in record else held_out(record)),
        *(("Warning", warning) for warning in warnings(record)),
        ("Scope", "An attacker who can change more than these rules allow is outside this result."),
    ]
    head, *rows = table(record)
    compared = page.Table(head, [[cell.strip() for cell in row] for row in rows], "With 95% intervals.")
    sections = [
        Section("Before and after", [compared, page.Bullets(record["notes"])]),
        *_trials(record["trials"]),
    ]
    sections += [rules_section(rules, [])] if rules else []
    lead: list[page.Block] = [figures, _curve(record), page.Facts(facts)]
    return Document(after["description"], verdict, lead, [*sections, *_commands(record)])


def _curve(record: Record) -> page.Lines:
    costs, series = [0, *record["budgets"]], []
    for name, tone in (("after", "good"), ("before", "quiet")):
        shares = [hits / rows for hits, rows in (record[name]["detected"], *record[name]["proven"])]
        series.append(page.Series(name, costs, shares, tone=tone))  # type: ignore[arg-type]
    label = cost_label(record["rules"]) if "rules" in record else "cost of the edits"
    caption = "On held-out rows. Each dot is proven; the lines only join them."
    return page.Lines(series, label, "Malicious rows proven to stay caught", caption, y_scale="share")


def _trials(trials: list[Record]) -> list[Section]:
    rows = [
        (
            trial["method"] + "".join(f", {name} {value}" for name, value in trial["settings"].items()),
            percent(trial["detected"]),
            percent(trial["proven"]),
        )
        for trial in trials
    ]
    tried = page.Table(
        ("method", "caught", "proven"), rows, "On validation rows, apart from the held-out ones."
    )
    return [Section("The methods tried", [tried])] if rows else []


def _commands(record: Record) -> list[Section]:
    given, rules = (
        record.get("inputs", {}),
        rules_word(record["rules"]["source"]) if "rules" in record else "RULES",
    )
    shared = flags(rules=rules, budget=record["budget"])
    model, unseen = given.get("model") or "hardened.redan", given.get("held_out")
    why = "Audit it on the held-out rows" if unseen else "Audit it on DATA, rows that it never saw,"
    why += " for the evasions that remain:"
    reading = given.get("options", ())
    audit_words = ["redan", "audit", model, unseen or "DATA", *reading, *shared, "--out", "run"]
    audit: list[page.Block] = [suggested(audit_words, why, run=record["after"])]
    words = ["redan", "harden", *(given.get("data") or ["DATA"]), *reading, *shared]
    words += [*record.get("wishes", flags(fpr=record["fpr"])), *flags(test_out=unseen, out=model)]
    return [Section("What to do next", audit), repeating(page.Command(words), [])]
