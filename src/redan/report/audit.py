"""The report of an audit: its charts and sections, under the first screen of `judgement`."""

from collections.abc import Iterable

from redan.core.limits import UNLIMITED
from redan.core.stats import wilson
from redan.core.text import percent, plural, shorten
from redan.report import evasions, judgement, lookup
from redan.report.commands import audit_command, how_to_repeat, next_steps
from redan.report.document import (
    Bars,
    Block,
    Bullets,
    Document,
    Facts,
    Lines,
    Scale,
    Section,
    Series,
    TextTable,
)
from redan.report.judgement import proves
from redan.report.records import AuditRecord, AuditSummary, EvadedRow
from redan.report.regression import worse_blocks
from redan.report.rules import cost_label, prices, rules_section
from redan.report.terminal import (
    answers,
    assumptions,
    checks,
    family_table,
    sample_text,
    status_rows,
    terminal_blocks,
)

_TERMS = (
    "A row is one sample, such as an app or a flow. The rules say which of its features an attacker can "
    "edit, and at what cost. The others are frozen. The budget is the most that one row's edits may cost."
)
_MOST_BARS = 8
_MOST_NAME_CHARACTERS = 200
# A curve with more points than this may be sampled: see `auditor.summary.curve`.
_MOST_EXACT_POINTS = 100
# The axis of cost is logarithmic where half of the evasions cost less than this share of its length.
_CRAMPED = 0.1


def document(record: AuditRecord, rows: Iterable[EvadedRow] = (), lines: Iterable[bytes] = ()) -> Document:
    """`rows` are the evaded rows to list (`evasions.listed_positions`), and `lines` all of rows.jsonl."""
    summary = record["summary"]
    sections = [*_gate(record), *_queries(record), *_features(record), *_reliance(summary)]
    if len(summary.get("families", ())) > 1:
        sections.append(Section("By family or attack class", [family_table(summary)]))
    listed = evasions.table(record, rows, lookup.pack(record, lines))
    sections.append(Section("The evasions, and any row", [listed]))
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
    return Document(
        subject=f"Audit of {record['model']['description']}",
        verdict=judgement.verdict(record),
        lead=[judgement.breakdown(record), _chart(record), _facts(record)],
        sections=sections,
        terminal=terminal_blocks(record),
        badges=judgement.badges(record),
        warnings=judgement.warnings(record),
        brief=judgement.brief(record),
    )


def steps(record: AuditRecord) -> tuple[list[float], list[float], list[float]]:
    """The costs, and the shares proven and unbroken from each cost until the next. No axis reaches `inf`."""
    points = [point for point in record["curve"] if point["budget"] < UNLIMITED]
    costs = [point["budget"] for point in points]
    proven = [point["proven"] for point in points]
    unbroken = [point["unbroken"] for point in points]
    if len(points) > _MOST_EXACT_POINTS:
        # Between two samples, only the later one's proofs are known.
        return [costs[0], *costs], [proven[0], *proven[1:], proven[-1]], [unbroken[0], *unbroken]
    return costs, proven, unbroken


def _facts(record: AuditRecord) -> Facts:
    """What evasion takes, then what the verdict rests on. How the data was read is told further down."""
    summary = record["summary"]
    found = dict(answers(record))
    assumed = assumptions(record)
    titles = (
        ["Caught", "Attacker", "Proven"] if "queries" in summary else ["Caught", "Evasion cost", "Proven"]
    )
    facts = [(title, found[title]) for title in (*titles, "Mean chances", "Fingerprint") if title in found]
    if examples := summary["examples"]:
        facts.append(("For example", shorten(examples[len(examples) // 2]["says"], _MOST_NAME_CHARACTERS)))
    data = record["data"]
    malicious = f"{summary['malicious']:,} malicious{sample_text(record)}"
    facts += [
        ("Model", dict(assumed)["Model"]),
        ("Rules", f"{dict(assumed)['Rules']}. {prices(record['rules'])}"),
        ("Data", f"{data['source']}: {malicious} and {plural(summary['benign'], 'benign row')}"),
        ("Terms", _TERMS),
        *((title, text) for title, text in assumed if title == "Note" and text not in data["notes"]),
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
    halfway = (unbroken[0] + unbroken[-1]) / 2
    typical = next(cost for cost, share in zip(costs, unbroken, strict=True) if share <= halfway)
    scale: Scale = "log" if 0 < typical < _CRAMPED * costs[-1] else "linear"
    if scale == "log":
        # Such an axis has no 0, so the unedited rows stand just before the cheapest evasion.
        start = min(cost for cost in costs if cost) / 2
        costs = [cost or start for cost in costs]
    series = [Series("no evasion found", costs, unbroken, tone="doubt", dashed=True)]
    caption = "The rows for which this attacker found no evasion. Another may find more."
    if proves(record):
        series.insert(0, Series("proven caught", costs, proven, high=unbroken, tone="good"))
        caption = "Rows above the band get through. Those inside it are undecided, and may get through too."
        if proven == unbroken:
            series = series[:1]
            caption = "Rows under the line are proven to stay caught. All the others get through."
    title = "Malicious rows still caught"
    return Lines(series, cost_label(record["rules"]), title, caption, scale, y_scale="share", style="steps")


def _gate(record: AuditRecord) -> list[Section]:
    rows = [(check["name"], "met" if check["met"] else "NOT met", check["says"]) for check in checks(record)]
    sections = []
    if len(rows) > 1:
        sections.append(Section("The requirements", [TextTable(("check", "result", "finding"), rows)]))
    if "worse" in record:
        sections.append(Section("What got worse since the baseline", worse_blocks(record["worse"])))
    return sections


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
        f"The last column is the share of the audited malicious rows that stay caught, "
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


def _reliance(summary: AuditSummary) -> list[Section]:
    if not (found := summary.get("reliance")) or not found["columns"]:
        return []
    rows = [
        (shorten(column["name"], _MOST_NAME_CHARACTERS), f"{column['step']:g}", f"{column['broken']:,}")
        for column in found["columns"]
    ]
    caption = (
        f"{found['rows']:,} proven rows were searched again, with one frozen feature free to move by a step. "
        "If an attacker can move it, say so in the rules."
    )
    table = TextTable(("frozen feature", "step", "proofs that fall, at least"), rows, caption)
    return [Section("What the proofs lean on", [table])]
