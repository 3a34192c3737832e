"""An audit as a document."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from redan.core.stats import wilson
from redan.core.text import counted, percent, shortened
from redan.report import evasions
from redan.report.commands import audit_command, next_steps, repeating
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
    Table,
    Tone,
)
from redan.report.folder import Record
from redan.report.rules import cost_label, prices, restricts, rules_section, spending
from redan.report.terminal import (
    answers,
    assumptions,
    audit_lines,
    disagreement_text,
    meanings,
    requirement_met,
)

lines = audit_lines
_MOST_FAMILIES, _MOST_BARS = 500, 8
# Above this share of false positives the verdict names it: flagging everything cannot be evaded.
_NOISY = 0.1


def saved(record: Record, folder: Path) -> Document:
    """The document of a saved audit, whose evasions are in rows.jsonl."""
    return document(record, evasions.read(folder / "rows.jsonl", record))


def document(record: Record, rows: Iterable[Record] = ()) -> Document:
    """`rows` are the evaded rows to list: see `evasions.shown`."""
    listed = evasions.table(record, rows)
    sections = [*_queries(record), *_features(record), *_families(record["summary"])]
    sections += [Section("The evasions", [listed])] if listed.rows else []
    reading = record["data"]["notes"]
    summary, digests = record["summary"], record["digests"]
    statuses = [
        (status, f"{summary[status]:,}", percent(summary[status], summary["malicious"]), meaning)
        for status, meaning in meanings(record).items()
    ]
    counted_as: list[Block] = [
        Table(("status", "rows", "share", "meaning"), statuses),
        *([Bullets(reading)] if reading else []),
    ]
    run = [
        ("Digests", f"model {digests['model'][:16]}, data {digests['data'][:16]} (SHA-256)"),
        ("Versions", ", ".join(f"{name} {version}" for name, version in record["versions"].items())),
    ]
    sections += [
        rules_section(record["rules"], summary["frozen"]),
        Section("How the rows were counted", counted_as),
        next_steps(record),
        repeating(audit_command(record, out="run"), run),
    ]
    lead: list[Block] = [_figures(record), _chart(record), _facts(record)]
    return Document(f"Audit of {record['model']['description']}", _verdict(record), lead, sections)


def proves(record: Record) -> bool:
    """Whether the audit looked for proofs."""
    return "queries" not in record["summary"] and not record["attack"]


def steps(record: Record) -> tuple[list[float], list[float], list[float]]:
    """The costs, and the shares proven and unbroken from each cost until the next."""
    costs, proven, unbroken = (
        [point[key] for point in record["curve"]] for key in ("budget", "proven", "unbroken")
    )
    gaps = [after - before for before, after in pairwise(costs)]
    if len(gaps) >= 100 and max(gaps) < 1.001 * min(gaps):
        # The curve was sampled. Between two samples, only the later one's proofs are known to hold.
        return [costs[0], *costs], [proven[0], *proven[1:], proven[-1]], [unbroken[0], *unbroken]
    return costs, proven, unbroken


def _verdict(record: Record) -> str:
    summary = record["summary"]
    total, caught, proven = summary["malicious"], summary["detected"], summary["proven"]
    held, most = percent(proven, total), percent(proven + summary["open"], total)
    may = spending(record["rules"], record["budget"])
    may += " within the rules" * restricts(record["rules"], summary["frozen"])
    attacker, audited = f"an attacker may {may}", _audited(record)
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
    elif not summary["open"]:
        verdict += (
            f", {'but only' if 2 * proven < caught else 'and is proven to keep'} {held}"
            if proven
            else ", but none"
        )
        verdict += f" when {attacker}."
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


def _audited(record: Record) -> str:
    total = record["summary"]["malicious"]
    sampled = total < record["data"]["malicious"]
    return f"a sample of {counted(total, 'malicious row')}" if sampled else "the malicious rows"


def _figures(record: Record) -> Figures:
    summary = record["summary"]
    alarms = percent(summary["false_positives"], summary["benign"])
    beside = f"at {alarms} false positives" if summary["benign"] else "false positives not measured"
    parts: list[tuple[str, str, Tone | None]] = [
        ("detected", f"caught unedited, {beside}", None),
        ("evaded", "caught, but evaded within the budget", "bad"),
        ("open", "undecided: no evasion found, and no proof", "doubt"),
        ("proven", "proven to stay caught within the budget", "good"),
    ]
    return Figures(
        [
            (percent(summary[key], summary["malicious"]), label, tone if summary[key] else None)
            for key, label, tone in parts[: 3 + proves(record)]
        ]
    )


def _facts(record: Record) -> Facts:
    """What evasion takes, then what the verdict rests on. How the data was read is told further down."""
    summary, found, assumed = record["summary"], dict(answers(record)), assumptions(record)
    titles = ["Attacker", "Proven"] if "queries" in summary else ["Evasion cost"]
    facts = [(title, found[title]) for title in (*titles, "Mean chances", "Fingerprint") if title in found]
    if examples := summary["examples"]:
        facts.append(("For example", shortened(examples[len(examples) // 2]["says"], 200)))
    return Facts(
        [
            *facts,
            ("Model", dict(assumed)["Model"]),
            ("Rules", f"{dict(assumed)['Rules']}. {prices(record['rules'])}"),
            ("Data", _rows_text(record)),
            *(fact for fact in assumed if fact[0] == "Note" and fact[1] not in record["data"]["notes"]),
            ("Scope", "These rows and these rules only. An attacker who can change more is not covered."),
        ]
    )


def _rows_text(record: Record) -> str:
    summary, data = record["summary"], record["data"]
    sample = f" (a sample of {data['malicious']:,})" if summary["malicious"] < data["malicious"] else ""
    benign = counted(summary["benign"], "benign row")
    return f"{data['source']}: {summary['malicious']:,} malicious{sample} and {benign}"


def _chart(record: Record) -> Lines:
    """By queries where the attacker had some; else by cost."""
    asked = record["summary"].get("queries")
    if not asked or not asked["limit"]:
        return _curve(record)
    x = [point["queries"] for point in asked["curve"]]
    evaded = [point["evaded"] / record["summary"]["malicious"] for point in asked["curve"]]
    caption = "What this attacker reached within the budget. Another may do better."
    series = [Series("evaded", x, evaded, tone="bad")]
    return Lines(series, "queries a row", "Malicious rows evaded", caption, y_scale="share", style="steps")


def _curve(record: Record) -> Lines:
    costs, proven, unbroken = steps(record)
    series = [Series("no evasion found", costs, unbroken, tone="doubt", dashed=True)]
    caption = "The rows for which this attacker found no evasion. Another may find more."
    if proves(record):
        series.insert(0, Series("proven caught", costs, proven, high=unbroken, tone="good"))
        caption = "The truth lies in the band between the two lines."
        if proven == unbroken:
            series, caption = (
                series[:1],
                "Exact: every row under the line is proven, and every other one passes.",
            )
    title = "Malicious rows still caught"
    return Lines(series, cost_label(record["rules"]), title, caption, y_scale="share", style="steps")


def _queries(record: Record) -> list[Section]:
    if "queries" not in record["summary"]:
        return []
    facts = Facts([fact for fact in answers(record) if fact[0] in ("Evaded", "By queries", "Queries")])
    curve = [_curve(record)] if record["summary"]["queries"]["limit"] else []
    return [Section("What the attack took", [facts, *curve])]


def _features(record: Record) -> list[Section]:
    summary = record["summary"]
    if not summary["features"]:
        return []
    edits = [shortened(f"{feature['change']} {feature['name']}", 200) for feature in summary["features"]]
    counts = [feature["evasions"] for feature in summary["features"]]
    shares = [count / summary["evaded"] for count in counts[:_MOST_BARS]]
    rows = [(edit, f"{n:,}", percent(n, summary["evaded"])) for edit, n in zip(edits, counts, strict=True)]
    blocks: list[Block] = [
        Bars(edits[:_MOST_BARS], [("evasions", shares)], "Evasions that make this edit", scale="share"),
        Section("The edits as a table", [Table(("edit", "evasions", "share"), rows)], folded=True),
    ]
    return [Section("What evasions lean on", [*blocks, *_freezing(record)])]


def _freezing(record: Record) -> list[Block]:
    summary = record["summary"]
    if not (measured := summary.get("freezing")):
        return ["Freezing was not measured. That takes full access, a model that can be proven, and --out."]
    size, evaded, rows = measured["rows"], summary["evaded"], []
    for trial in measured["trials"]:
        names, dearer = trial["frozen"], trial["extra_cost"]
        rows.append(
            [
                shortened(names[0], 200) if len(names) == 1 else "these together",
                f"{trial['evaded']:,}",
                "-" if dearer is None else f"{dearer:+.2g}",
                f"{trial['open']:,}",
                f"{trial['proven']:,}",
                _scaled(summary, trial, size),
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
        f"The last column is the share of {_audited(record)} that stay caught, from proven to unbroken. "
        f"It is now {_scaled(summary, {'proven': 0, 'open': 0}, evaded)}."
    )
    if size < evaded:
        whole += " It allows for sampling error (95%), and proves nothing until you audit with the freeze."
    last = "caught in all" if size == evaded else "estimate for all"
    head = ("frozen", "still evaded", "mean extra cost", "open", "now proven", last)
    return [Section("What freezing them would buy", [about, Table(head, rows), whole])]


def _scaled(summary: Record, trial: Record, size: int) -> str:
    """The least and the most of all rows that stay caught, if the evaded fare as `size` of them did."""
    proven, unbroken = trial["proven"], trial["proven"] + trial["open"]
    if size < summary["evaded"]:
        proven = summary["evaded"] * wilson(proven, size)[0]
        unbroken = summary["evaded"] * wilson(unbroken, size)[1]
    ends = (summary["proven"] + proven, summary["proven"] + summary["open"] + unbroken)
    return " to ".join(dict.fromkeys(percent(end, summary["malicious"]) for end in ends))


def _families(summary: Record) -> list[Section]:
    families = sorted(summary.get("families") or (), key=lambda family: -family["malicious"])
    if len(families) < 2:
        return []
    statuses = ("missed", "evaded", "open", "proven")
    rows = [
        (
            shortened(str(family["name"]), 200),
            f"{family['malicious']:,}",
            *(percent(family[status], family["malicious"]) for status in statuses),
            "-" if family["median"] is None else f"{family['median']:.4g}",
        )
        for family in families[:_MOST_FAMILIES]
    ]
    cut = f"The {len(rows)} largest of {len(families):,}. All are in result.json." * (
        len(rows) < len(families)
    )
    table = Table(("family", "rows", *statuses, "median cost found"), rows, cut, searchable=len(rows) > 20)
    return [Section("By family or attack class", [table])]
