"""The report of an audit: its verdict, key figures, charts and sections."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Final

from redan.core.stats import wilson
from redan.core.text import percent, plural, shorten
from redan.report import evasions
from redan.report.commands import audit_command, how_to_repeat, next_steps
from redan.report.document import (
    Bars,
    Block,
    Bullets,
    Document,
    Facts,
    Figures,
    Lines,
    Section,
    Series,
    TextTable,
    Tone,
)
from redan.report.records import AuditRecord, AuditSummary, EvadedRow
from redan.report.rules import budget_in_words, cost_label, prices, restricts, rules_section
from redan.report.terminal import (
    answers,
    assumptions,
    disagreement_text,
    requirement_met,
    sample_text,
    status_rows,
    terminal_blocks,
)

_MOST_FAMILIES = 500
_MOST_BARS = 8
_MOST_NAME_CHARACTERS = 200
# Above this share of false positives the verdict names it: flagging everything cannot be evaded.
_NOISY = 0.1


def document(record: AuditRecord, rows: Iterable[EvadedRow] = ()) -> Document:
    """`rows` are the evaded rows to list: see `evasions.listed_positions`."""
    sections = [*_queries(record), *_features(record), *_families(record["summary"])]
    if (listed := evasions.table(record, rows)).rows:
        sections.append(Section("The evasions", [listed]))
    counts: list[Block] = [TextTable(("status", "rows", "share", "meaning"), status_rows(record))]
    if record["data"]["notes"]:
        counts.append(Bullets(record["data"]["notes"]))
    digests = record["digests"]
    identity = [
        ("Digests", f"model {digests['model'][:16]}, data {digests['data'][:16]} (SHA-256)"),
        ("Versions", ", ".join(f"{name} {version}" for name, version in record["versions"].items())),
    ]
    sections += [
        rules_section(record["rules"], record["summary"]["frozen"]),
        Section("How the rows were counted", counts),
        next_steps(record),
        how_to_repeat(audit_command(record, out="run"), identity),
    ]
    lead: list[Block] = [_figures(record), _chart(record), _facts(record)]
    subject = f"Audit of {record['model']['description']}"
    return Document(subject, _verdict(record), lead, sections, terminal_blocks(record))


def proves(record: AuditRecord) -> bool:
    """Whether the audit looked for proofs."""
    return "queries" not in record["summary"] and not record["attack"]


def steps(record: AuditRecord) -> tuple[list[float], list[float], list[float]]:
    """The costs, and the shares proven and unbroken from each cost until the next."""
    costs = [point["budget"] for point in record["curve"]]
    proven = [point["proven"] for point in record["curve"]]
    unbroken = [point["unbroken"] for point in record["curve"]]
    gaps = [after - before for before, after in pairwise(costs)]
    if len(gaps) >= 100 and max(gaps) < 1.001 * min(gaps):
        # Even steps mean a sampled curve. Between two samples, only the later one's proofs are known.
        return [costs[0], *costs], [proven[0], *proven[1:], proven[-1]], [unbroken[0], *unbroken]
    return costs, proven, unbroken


def _verdict(record: AuditRecord) -> str:
    summary = record["summary"]
    total, caught, proven = summary["malicious"], summary["detected"], summary["proven"]
    held, most = percent(proven, total), percent(proven + summary["open"], total)
    may = budget_in_words(record["rules"], record["budget"])
    if restricts(record["rules"], summary["frozen"]):
        may += " within the rules"
    attacker = f"an attacker may {may}"
    audited = _audited_rows_phrase(record)
    verdict = f"This detector catches {percent(caught, total)} of {audited}"
    if not caught:
        verdict = f"This detector catches none of {audited}, even unedited."
    elif not proves(record):
        who = "limited access" if "queries" in summary else f"the attack {record['attack']}"
        verdict += (
            f". {summary['evaded']:,} of {caught:,} caught rows were evaded by an attacker with {who}, "
            f"who may {may}."
        )
        verdict += "" if summary["evaded"] else " That does not prove them safe."
    elif proven == caught:
        verdict += f", and is proven to keep every one of those when {attacker}."
    elif not summary["open"] and not proven:
        verdict += f", but none when {attacker}."
    elif not summary["open"]:
        verdict += (
            f", {'but only' if 2 * proven < caught else 'and is proven to keep'} {held} when {attacker}."
        )
    elif not proven:
        verdict += f". When {attacker}, it keeps at most {most}, and none is proven."
    else:
        verdict += f". When {attacker}, it keeps at least {held}, proven, and at most {most}."
    if summary["false_positives"] > _NOISY * summary["benign"]:
        verdict += f" It flags {percent(summary['false_positives'], summary['benign'])} of the benign rows."
    if record["require"] is not None:
        met = "meets" if requirement_met(record) else "does NOT meet"
        verdict += f" It {met} the required {percent(record['require'])} proven."
    if disagreement := disagreement_text(record):
        verdict += f" Nothing is proven. {disagreement}."
    return verdict


def _audited_rows_phrase(record: AuditRecord) -> str:
    sample = f"a sample of {plural(record['summary']['malicious'], 'malicious row')}"
    return sample if sample_text(record) else "the malicious rows"


def _figures(record: AuditRecord) -> Figures:
    summary = record["summary"]
    alarms = percent(summary["false_positives"], summary["benign"])
    beside = f"at {alarms} false positives" if summary["benign"] else "false positives not measured"
    counts: list[tuple[int, str, Tone | None]] = [
        (summary["detected"], f"caught unedited, {beside}", None),
        (summary["evaded"], "caught, but evaded within the budget", "bad"),
        (summary["open"], "undecided: no evasion found, and no proof", "doubt"),
    ]
    if proves(record):
        counts.append((summary["proven"], "proven to stay caught within the budget", "good"))
    return Figures(
        [(percent(n, summary["malicious"]), label, tone if n else None) for n, label, tone in counts]
    )


def _facts(record: AuditRecord) -> Facts:
    """What evasion takes, then what the verdict rests on. How the data was read is told further down."""
    summary = record["summary"]
    found = dict(answers(record))
    assumed = assumptions(record)
    titles = ["Attacker", "Proven"] if "queries" in summary else ["Evasion cost"]
    facts = [(title, found[title]) for title in (*titles, "Mean chances", "Fingerprint") if title in found]
    if examples := summary["examples"]:
        facts.append(("For example", shorten(examples[len(examples) // 2]["says"], _MOST_NAME_CHARACTERS)))
    data = record["data"]
    malicious = f"{summary['malicious']:,} malicious{sample_text(record)}"
    facts += [
        ("Model", dict(assumed)["Model"]),
        ("Rules", f"{dict(assumed)['Rules']}. {prices(record['rules'])}"),
        ("Data", f"{data['source']}: {malicious} and {plural(summary['benign'], 'benign row')}"),
        *((title, text) for title, text in assumed if title == "Note" and text not in data["notes"]),
        ("Scope", "These rows and these rules only. An attacker who can change more is not covered."),
    ]
    return Facts(facts)


def _chart(record: AuditRecord) -> Lines:
    """By queries where the attacker had some; else by cost."""
    asked = record["summary"].get("queries")
    if not asked or not asked["limit"]:
        return _curve(record)
    x = [point["queries"] for point in asked["curve"]]
    evaded = [point["evaded"] / record["summary"]["malicious"] for point in asked["curve"]]
    caption = "What this attacker reached within the budget. Another may do better."
    series = [Series("evaded", x, evaded, tone="bad")]
    return Lines(series, "queries a row", "Malicious rows evaded", caption, y_scale="share", style="steps")


def _curve(record: AuditRecord) -> Lines:
    costs, proven, unbroken = steps(record)
    series = [Series("no evasion found", costs, unbroken, tone="doubt", dashed=True)]
    caption = "The rows for which this attacker found no evasion. Another may find more."
    if proves(record):
        series.insert(0, Series("proven caught", costs, proven, high=unbroken, tone="good"))
        caption = "The truth lies in the band between the two lines."
        if proven == unbroken:
            series = series[:1]
            caption = "Exact: every row under the line is proven, and every other one passes."
    title = "Malicious rows still caught"
    return Lines(series, cost_label(record["rules"]), title, caption, y_scale="share", style="steps")


def _queries(record: AuditRecord) -> list[Section]:
    if "queries" not in record["summary"]:
        return []
    facts = Facts([fact for fact in answers(record) if fact[0] in ("Evaded", "By queries", "Queries")])
    curve = [_curve(record)] if record["summary"]["queries"]["limit"] else []
    return [Section("What the attack took", [facts, *curve])]


def _features(record: AuditRecord) -> list[Section]:
    summary = record["summary"]
    if not summary["features"]:
        return []
    edits = [
        shorten(f"{feature['change']} {feature['name']}", _MOST_NAME_CHARACTERS)
        for feature in summary["features"]
    ]
    counts = [feature["evasions"] for feature in summary["features"]]
    shares = [count / summary["evaded"] for count in counts[:_MOST_BARS]]
    rows = [(edit, f"{n:,}", percent(n, summary["evaded"])) for edit, n in zip(edits, counts, strict=True)]
    blocks: list[Block] = [
        Bars(edits[:_MOST_BARS], [("evasions", shares)], "Evasions that make this edit", scale="share"),
        Section("The edits as a table", [TextTable(("edit", "evasions", "share"), rows)], folded=True),
    ]
    return [Section("What evasions lean on", [*blocks, *_freezing_blocks(record)])]


def _freezing_blocks(record: AuditRecord) -> list[Block]:
    summary = record["summary"]
    if not (measured := summary.get("freezing")):
        return ["Freezing was not measured. That takes full access, a model that can be proven, and --out."]
    size, evaded = measured["rows"], summary["evaded"]
    rows = []
    for trial in measured["trials"]:
        names = trial["frozen"]
        dearer = trial["extra_cost"]
        rows.append(
            [
                shorten(names[0], _MOST_NAME_CHARACTERS) if len(names) == 1 else "these together",
                f"{trial['evaded']:,}",
                "-" if dearer is None else f"{dearer:+.2g}",
                f"{trial['open']:,}",
                f"{trial['proven']:,}",
                _share_caught(summary, trial["proven"], trial["open"], size),
            ]
        )
    which = (
        "Every evaded row" if size == evaded else f"A seeded sample of {size:,} of the {evaded:,} evaded rows"
    )
    about = (
        f"{which} was searched again with the feature frozen, so that the attacker takes the next best way. "
        "A freeze is real only if you can put the feature out of the attacker's reach."
    )
    whole = (
        f"The last column is the share of {_audited_rows_phrase(record)} that stay caught, "
        f"from proven to unbroken. It is now {_share_caught(summary, 0, 0, evaded)}."
    )
    if size < evaded:
        whole += " It allows for sampling error (95%), and proves nothing until you audit with the freeze."
    last = "caught in all" if size == evaded else "estimate for all"
    head = ("frozen", "still evaded", "mean extra cost", "open", "now proven", last)
    return [Section("What freezing them would buy", [about, TextTable(head, rows), whole])]


def _share_caught(summary: AuditSummary, proven: int, still_open: int, size: int) -> str:
    """The least and the most of all rows that stay caught, if the evaded rows fare as `size` of them did."""
    least: float = proven
    most: float = proven + still_open
    if size < summary["evaded"]:
        least = summary["evaded"] * wilson(proven, size)[0]
        most = summary["evaded"] * wilson(proven + still_open, size)[1]
    ends = (summary["proven"] + least, summary["proven"] + summary["open"] + most)
    return " to ".join(dict.fromkeys(percent(end, summary["malicious"]) for end in ends))


def _families(summary: AuditSummary) -> list[Section]:
    families = sorted(summary.get("families", ()), key=lambda family: -family["malicious"])
    if len(families) < 2:
        return []
    statuses: Final = ("missed", "evaded", "open", "proven")
    rows = [
        (
            shorten(family["name"], _MOST_NAME_CHARACTERS),
            f"{family['malicious']:,}",
            *(percent(family[status], family["malicious"]) for status in statuses),
            "-" if family["median"] is None else f"{family['median']:.4g}",
        )
        for family in families[:_MOST_FAMILIES]
    ]
    cut = f"The {len(rows)} largest of {len(families):,}. All are in result.json."
    caption = cut if len(rows) < len(families) else ""
    table = TextTable(
        ("family", "rows", *statuses, "median cost found"), rows, caption, searchable=len(rows) > 20
    )
    return [Section("By family or attack class", [table])]
