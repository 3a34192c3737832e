"""The report of a hardening run: the detectors before and after, on held-out rows."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from redan.core.errors import listing
from redan.core.limits import UNLIMITED
from redan.core.stats import wilson
from redan.core.text import percent, plural
from redan.defenses.record import (
    MAX_FAMILY_LOSS,
    PROTECTED_ROWS,
    Count,
    FamilyShares,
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
    NEXT_STEPS,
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
from redan.training.metrics import SHOWN_FAMILIES

_REFIT = (
    "The saved model is a second fit, on all rows. These figures are of the first, which never saw the "
    "held-out rows. To save that one, add --test-out."
)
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
    for higher in _asked(record)[1:]:
        verdict += f" Proven {_at(higher)}: {percent(*after['proven'][record['budgets'].index(higher)])}."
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
    held_out += ", all distinct"
    cost = _cost(record)
    caveats = [caveat] if (caveat := record.get("caveat")) else []
    warnings = list(_warnings(record))
    families = _families(record)
    rows = list(_before_and_after(record))

    facts = [("Before", before["description"]), ("After", after["description"]), ("Cost", cost)]
    if rules:
        facts.append(("Rules", f"{rules['source']}. {prices(rules)}"))
    facts += [
        ("Data", f"{record['source']}. {held_out}" if "source" in record else held_out),
        ("Scope", "An attacker who can change more than these rules allow is outside this result."),
    ]
    notes = [*_threshold_note(record), *record["notes"]]
    compared = TextTable(_HEAD, [[cell.strip() for cell in row] for row in rows], "With 95% intervals.")
    sections = [Section("Before and after", [compared, Bullets(notes)])]
    if families:
        sections.append(Section("By family", families))
    sections += _trials(record["trials"])
    if rules:
        sections.append(rules_section(rules, []))
    terminal: list[TerminalBlock] = [
        [
            *caveats,
            f"before: {before['description']}",
            f"after:  {after['description']}",
            f"{held_out}, with 95% intervals.",
        ],
        TextTable(_HEAD, rows, layout=_TERMINAL_LAYOUT),
        *families,
        [cost, *warnings],
        [*notes],
    ]
    lead: list[Block] = [figures, _curve(record), Facts(facts)]
    helped = after["at_fpr"]["proven"][0] > before["at_fpr"]["proven"][0]
    badges: list[tuple[str, Tone]] = [("Hardening helped", "good") if helped else ("No gain proven", "bad")]
    if _given_up(record):
        badges.append(("Detection was lost", "doubt"))
    return Document(
        after["description"],
        verdict,
        lead,
        [*sections, *_commands(record)],
        terminal,
        badges=badges,
        warnings=[*caveats, *([_REFIT] if record.get("refit") else []), *warnings],
    )


def _asked(record: HardeningRecord) -> list[float]:
    return record.get("asked", [record["budget"]])


def _at(cost: float) -> str:
    return "at any cost" if cost >= UNLIMITED else f"at cost {cost:g}"


def _before_and_after(record: HardeningRecord) -> Iterator[tuple[str, ...]]:
    """The rows of the main table. A row of one cell is a heading."""
    before, after, budget = record["before"], record["after"], record["budget"]
    yield _row("false positives", before["false_positives"], after["false_positives"])
    yield _row("detected", before["detected"], after["detected"])
    for at, cost in enumerate(record["budgets"]):
        yield _row(f"proven {_at(cost)}", before["proven"][at], after["proven"][at])
    for cost in _asked(record):
        at = record["budgets"].index(cost)
        was, now = (
            side["undecided"][at] if "undecided" in side else side["open"] for side in (before, after)
        )
        if was[0] or now[0]:
            yield _row(f"undecided {_at(cost)}", was, now)
    if "as_they_occur" in after:
        yield from _as_they_occur(record)
    far = "farthest" if record["distance"] is None else f"at least {plural(record['distance'], 'feature')}"
    yield (f"The {plural(after['far']['detected'][1], 'malicious row')} {far} from every training row:",)
    yield _row("  detected", before["far"]["detected"], after["far"]["detected"])
    yield _row(f"  proven {_at(budget)}", before["far"]["proven"], after["far"]["proven"])

    yield (f"With both thresholds moved to {100 * record['fpr']:g}% false positives on these rows:",)
    moved = before["at_fpr"], after["at_fpr"]
    yield _row("  detected", *(side["detected"] for side in moved))
    if all("detected_range" in side for side in moved):
        ranges = (" to ".join(map(percent, side["detected_range"])) for side in moved)
        yield ("  as that threshold varies", *ranges)
    for at, cost in enumerate(_asked(record)):
        yield _row(f"  proven {_at(cost)}", *(side.get("proven_at", [side["proven"]])[at] for side in moved))


def _as_they_occur(record: HardeningRecord) -> Iterator[tuple[str, ...]]:
    old, new = record["before"]["as_they_occur"], record["after"]["as_they_occur"]
    shares = {
        "false positives": (old["false_positives"], new["false_positives"]),
        "detected": (old["detected"], new["detected"]),
        **{
            f"proven {_at(cost)}": (was, now)
            for cost, was, now in zip(record["budgets"], old["proven"], new["proven"], strict=True)
            if cost in (*_asked(record), UNLIMITED)
        },
        "detected in training": (old["detected_in_training"], new["detected_in_training"]),
    }
    yield ("As the rows occur, with repeats and weights:",)
    for name, pair in shares.items():
        yield (f"  {name}", *(f"{percent(share):>6}" for share in pair))


def _families(record: HardeningRecord) -> list[Block]:
    """A table of the largest families, and of any that were given up."""
    families, given_up = record.get("families", []), _given_up(record)
    if len(families) < 2:
        return []
    rows = []
    for rank, family in enumerate(families):
        if rank < SHOWN_FAMILIES or family in given_up:
            pairs = family.get("detected"), family.get("proven"), family.get("repeats_detected")
            changes = (" to ".join(map(percent, pair)) if pair else "-" for pair in pairs)
            rows.append((family["name"], f"{family['held_out']:,}", *changes))
    head = ("family", "held out", "detected", "proven", "training repeats detected")
    caption = f"{len(rows):,} of {len(families):,} families as the rows occur, before and after. "
    caption += "Held-out rows are judged at equal false positives."
    return [TextTable(head, rows, caption)]


def _given_up(record: HardeningRecord) -> list[FamilyShares]:
    def loss(family: FamilyShares) -> float:
        pairs = family.get("detected", [0, 0]), family.get("repeats_detected", [0, 0])
        return max(was - now for was, now in pairs)

    families = record.get("families", [])
    return [each for each in families if each["rows"] >= PROTECTED_ROWS and loss(each) > MAX_FAMILY_LOSS]


def _threshold_note(record: HardeningRecord) -> list[str]:
    if "fpr_interval" not in record:
        return []
    low, high = map(percent, record["fpr_interval"])
    return [
        f"The threshold rests on {record['threshold_rows']:,} benign rows. With so many, one that is set for "
        f"{100 * record['fpr']:g}% flags {low} to {high} of new rows like them (95% interval)."
    ]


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
    if given_up := _given_up(record):
        names = listing([family["name"] for family in given_up])
        whose = f" on {names}" if len(record["families"]) > 1 else ""
        yield (
            f"Counted as the rows occur, detection fell by over {100 * MAX_FAMILY_LOSS:g} points{whose}. "
            "Give those rows more --weight, or lower --budget."
        )
    if after["at_fpr"]["proven"][0] <= before["at_fpr"]["proven"][0]:
        yield (
            "At equal false positives, hardening proved no more rows than before. "
            "Try another --method, or a lower --budget."
        )


def _curve(record: HardeningResult) -> Lines:
    def line(name: str, figures: HeldOutFigures, tone: Tone) -> Series:
        shares = [hits / rows for hits, rows in (figures["detected"], *figures["proven"])]
        costs = [0, *(cost for cost in record["budgets"] if cost < UNLIMITED)]
        return Series(name, costs, shares[: len(costs)], tone=tone)

    series = [line("after", record["after"], "good"), line("before", record["before"], "quiet")]
    label = cost_label(record["rules"]) if "rules" in record else "cost of the edits"
    caption = "On held-out rows. Each dot is proven; the lines only join them."
    if record["budgets"][-1] >= UNLIMITED:
        caption += f" At any cost: {percent(*record['after']['proven'][-1])}."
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
    budgets = [math.inf if cost >= UNLIMITED else cost for cost in _asked(record)]
    rules, model = given.get("rules", "RULES"), given["model"] or "hardened.redan"
    written = given.get("held_out")
    unseen = [written] if written else record.get("test")
    shared = [*(unseen or ["DATA"]), *given["options"]]
    shared += flags(rules=rules, budget=budgets[0], fpr=record["fpr"])
    rows = "the held-out rows" if unseen else "DATA, rows that it never saw,"
    hardened, yours = (
        with_fresh_outputs(["redan", "audit", audited, *shared, "--out", out], why, run=record["after"])
        for audited, out, why in (
            (model, "run", f"Audit it on {rows} for the evasions that remain:"),
            (record.get("like") or "MODEL", "before", "Audit your own model on the same rows:"),
        )
    )
    compare = Command(["redan", "compare", yours.words[-1], hardened.words[-1]], "Then rank the two:")
    words = ["redan", "harden", *(given["data"] or ["DATA"]), *given["options"]]
    words += flags(rules=rules, budget=budgets)
    words += [*record.get("wishes", flags(fpr=record["fpr"])), *flags(test_out=written, out=model)]
    return [Section(NEXT_STEPS, [hardened, yours, compare]), how_to_repeat(Command(words), [])]
