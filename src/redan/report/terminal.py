"""An audit's findings as titled sentences. They are all that the terminal shows, and the page reuses them."""

from collections.abc import Iterator
from typing import Final

from redan.core.errors import listing
from redan.core.limits import UNLIMITED
from redan.core.text import percent, plural, shorten
from redan.report.document import ColumnLayout, Facts, TerminalBlock, TextTable
from redan.report.records import AuditRecord, AuditSummary, Check, FingerprintRecord, MeanChances
from redan.report.regression import worse_blocks
from redan.report.rules import buys, cost_text, counts_features

_ATTACKER_SEES = {"labels": "verdicts only", "scores": "scores", "transfer": "substitutes", "full": "scores"}
# The numbers of queries after which the share evaded is told.
_QUERY_STEPS = (1, 5, 25, 100, 500)
WORST_TO_BEST: Final = ("missed", "evaded", "open", "proven")
_MOST_FAMILIES = 500
STOPPED_EARLY = (
    "The time limit ended the search, and left the undecided rows open. With --out, the same command goes on."
)
_STATUS_LAYOUT = (
    ColumnLayout(width=7),
    ColumnLayout(gap=0, width=10, right=True),
    ColumnLayout(gap=0, width=8, right=True),
    ColumnLayout(),
)


def terminal_blocks(record: AuditRecord) -> list[TerminalBlock]:
    """The answers first, then what they rest on."""
    assumed = f"Threshold {record['threshold']:g} assumed: the model has none of its own."
    found = Facts(answers(record))
    named = record.get("inputs", {}).get("family")
    return [
        [assumed, found] if record["threshold_from"] == "assumed" else found,
        TextTable((), status_rows(record), layout=_STATUS_LAYOUT),
        *([family_table(record["summary"])] if named else []),
        *(worse_blocks(record["worse"]) if "worse" in record else []),
        Facts(assumptions(record)),
    ]


def family_table(summary: AuditSummary) -> TextTable:
    """The largest first."""
    families = sorted(summary.get("families", ()), key=lambda family: -family["malicious"])
    rows = [
        (
            shorten(family["name"], 200),
            f"{family['malicious']:,}",
            *(percent(family[status], family["malicious"]) for status in WORST_TO_BEST),
            "-" if family["median"] is None else f"{family['median']:.4g}",
        )
        for family in families[:_MOST_FAMILIES]
    ]
    cut = f"The {len(rows)} largest of {len(families):,}. All are in result.json."
    caption = cut if len(rows) < len(families) else ""
    head = ("family", "rows", *WORST_TO_BEST, "median cost found")
    return TextTable(head, rows, caption, searchable=len(rows) > 20)


def status_rows(record: AuditRecord) -> list[tuple[str, str, str, str]]:
    """Each status, with its rows, their share and its meaning."""
    summary = record["summary"]
    often = _how_often_a_row_passes(record)
    budget = cost_text(record["budget"])
    affordable = "is allowed by the rules" if budget == "unlimited" else f"costs {budget} or less"
    statuses = [
        (
            "missed",
            summary["missed"],
            f"passes {often} even unedited" if often else "not flagged even unedited",
        ),
        (
            "evaded",
            summary["evaded"],
            f"an evasion {affordable}" + (f", and passes {often}" if often else ""),
        ),
        ("proven", summary["proven"], f"no evasion {affordable}"),
        ("open", summary["open"], "no evasion found within the budget, and no proof"),
    ]
    return [(name, f"{rows:,}", percent(rows, summary["malicious"]), says) for name, rows, says in statuses]


def _how_often_a_row_passes(record: AuditRecord) -> str | None:
    """How often a row must pass to count, where the model's answers vary."""
    if "mean_chances" not in record["summary"]:
        return None
    # The threshold of a model that moves is on its chance of flagging.
    share = 1 - record["threshold"] if record["model"].get("moves") else 0.5
    if share >= 1:
        return "on every draw"
    return "at least half the time" if share == 0.5 else f"at least {percent(max(share, 0))} of the time"


def answers(record: AuditRecord) -> list[tuple[str, str]]:
    """How much is caught, what evasion costs, how much is proven, and which edits evasions use."""
    summary = record["summary"]
    total = summary["malicious"]
    alarms = summary["false_positives"]
    beside = "with no benign rows to measure false positives on"
    if summary["benign"]:
        beside = (
            f"at {percent(alarms, summary['benign'])} false positives ({alarms:,} of {summary['benign']:,})"
        )
    caught = f"{percent(summary['detected'], total)} of {plural(total, 'malicious row')}"
    found = [("Caught", f"{caught}{sample_text(record)}, {beside}")]
    found += _query_answers(record) if "queries" in summary else _bound_answers(record)
    if "mean_chances" in summary:
        found.append(("Mean chances", _chances_text(summary["mean_chances"])))
    if record["fingerprint"]:
        found.append(("Fingerprint", _fingerprint_text(record["fingerprint"])))
    if summary["features"]:
        uses = [
            f"{edit['change']} {edit['name']} ({percent(edit['evasions'], summary['evaded'])})"
            for edit in summary["features"][:4]
        ]
        example = summary["examples"][len(summary["examples"]) // 2]
        found.append(("Evasions use", ", ".join(uses)))
        found.append(("For example", f"row {example['row']}, cost {example['cost']:.4g}: {example['says']}"))
    further = [("No limit", padding_text(summary)), ("If unfrozen", reliance_text(summary))]
    found += [(title, text) for title, text in further if text]
    found += [("Required", check_text(check)) for check in checks(record)]
    if reason := disagreement_text(record) or unsupported_text(record):
        found.insert(0, ("No proofs" if not summary["proven"] else "Few proofs", reason))
    if record.get("stopped_early"):
        found.insert(0, ("Unfinished", STOPPED_EARLY))
    return found


def checks(record: AuditRecord) -> list[Check]:
    """The requirements that were set. Release 0.2.0 had only --require, and stored no finding."""
    summary = record["summary"]
    if "checks" in record or record["require"] is None:
        return record.get("checks", [])
    assured = assured_share(summary)
    says = f"{percent(summary['proven_share'])} of the malicious rows are proven"
    if assured != summary["proven_share"]:
        says += f" in a sample, which assures {percent(assured)}"
    says += f"; {percent(record['require'])} is required."
    return [Check(name="Proven", met=assured >= record["require"], says=says)]


def check_text(check: Check) -> str:
    return f"{'Met' if check['met'] else 'NOT met'}. {check['says']}"


def unsupported_text(record: AuditRecord) -> str:
    """Why the model has no bounds. A row with very few possible edits can still be proven by trying all."""
    if not (reason := record["model"]["no_form"]) or "queries" in record["summary"]:
        return ""
    but = ", except by trying every edit" if record["summary"]["proven"] else ""
    return f"Nothing can be proven for this model{but}, because {reason.rstrip('.')}"


def padding_text(summary: AuditSummary) -> str:
    """Where protection ends: what an attacker achieves who adds without limit."""
    if not (found := summary.get("padding")):
        return ""
    size = found["malicious"]
    rows = f"all {size:,} rows" if size == summary["malicious"] else f"a sample of {size:,} rows"
    passing, within_budget = (counts["missed"] + counts["evaded"] for counts in (found, summary))
    if passing * summary["malicious"] < within_budget * size:
        # This attacker can do all that the audit's can, so only the sample can make it look weaker.
        rows += f"; of all rows, it is {percent(within_budget, summary['malicious'])} or more"
    through = ("at least " if found["open"] else "") + percent(passing, size)
    text = f"{through} get through if the attacker may instead add without limit ({rows})"
    text += f"; {percent(found['proven'], size)} are proven to stay caught"
    return text + (f", and {percent(found['open'], size)} are undecided" if found["open"] else "")


def reliance_text(summary: AuditSummary) -> str:
    """How many proofs fall if a frozen column moves."""
    if not (found := summary.get("reliance")):
        return ""
    sampled = f"{found['broken']:,} of {found['rows']:,} sampled"
    if not found["broken"]:
        return f"no proof was seen to fall when one frozen feature moves a little ({sampled})"
    moves = ", ".join(
        f"{shorten(column['name'], 60)} by {column['step']:g}" for column in found["columns"][:3]
    )
    share = ("at least " if found["broken"] < found["rows"] else "") + percent(found["broken"], found["rows"])
    return f"{share} of proofs ({sampled}) fall if one frozen feature moves a little: {moves}"


def _bound_answers(record: AuditRecord) -> list[tuple[str, str]]:
    """The median cost of evasion, and the share proven."""
    summary = record["summary"]
    low, high, total = summary["median_lower"], summary["median_upper"], summary["malicious"]
    if not summary["detected"]:
        median = "undefined, since no row is caught"
    elif high is None and (low or 0) >= UNLIMITED:
        median = "no cost is enough for half or more of the caught rows"
    elif high is None:
        median = f"median at least {low:.4g}; no evasion was found for half or more of the caught rows"
    else:
        cost = f"{high:.4g}" if f"{low:.4g}" == f"{high:.4g}" else f"between {low:.4g} and {high:.4g}"
        median = f"median {cost} over the caught rows"
        if summary["exact"]:
            median += f"; exact for {percent(summary['exact'], summary['detected'])} of them"
        if not counts_features(record["rules"]) and (bought := buys(record["rules"], high)):
            median += f". For {high:.4g}, the attacker may {bought}"
    proven = f"{percent(summary['proven'], total)} stay caught against any edits"
    budget = cost_text(record["budget"])
    proven += " that the rules allow" if budget == "unlimited" else f" that cost up to {budget}"
    if summary["open"]:
        proven += f"; {percent(summary['open'], total)} more are open"
    return [("Evasion cost", median), ("Proven", proven)]


def _query_answers(record: AuditRecord) -> list[tuple[str, str]]:
    """What an attacker with limited access had, what it achieved and how soon."""
    summary = record["summary"]
    queries = summary["queries"]
    caught = summary["detected"]
    *earlier, last = queries["curve"]
    attack = record["attack"] or "Redan's"
    means = f"{_ATTACKER_SEES[record['access']]} and {_queries_text(queries['limit'])} a row"
    found = [("Attacker", f"{attack}, with {means}")]
    if caught:
        budget = cost_text(record["budget"])
        evaded = f"{percent(summary['evaded'], caught)} of the caught rows, "
        evaded += "at any cost" if budget == "unlimited" else f"within a cost of {budget}"
        found.append(("Evaded", f"{evaded} (mean {last['mean_cost']:.3g})" if summary["evaded"] else evaded))
    if summary["evaded"] and queries["limit"]:
        points = [*(point for point in earlier if point["queries"] in _QUERY_STEPS), last]
        rates = ", ".join(
            f"{percent(point['evaded'], caught)} after {point['queries']:,}" for point in points
        )
        found.append(("By queries", f"{rates}; the first took {queries['mean_to_evade']:.3g} on average"))
    found.append(("Queries", f"{queries['spent']:,} by the attacker, {queries['referee']:,} by the referee"))
    return [*found, ("Proven", "nothing: answers to queries show evasions, never their absence")]


def sample_text(record: AuditRecord) -> str:
    """Words to follow the number of audited rows, if they are a sample."""
    every = record["data"]["malicious"]
    return f" (a sample of {every:,})" if record["summary"]["malicious"] < every else ""


def assured_share(summary: AuditSummary) -> float:
    """The proven share that a gate is held to. Release 0.2.0 made no allowance for sampling."""
    return summary.get("assured_share", summary["proven_share"])


def requirement_met(record: AuditRecord) -> bool:
    return all(check["met"] for check in checks(record))


def disagreement_text(record: AuditRecord) -> str | None:
    """The row on which the check from outside failed, if it did."""
    check = record.get("outside_check")
    if not check or not (found := check["disagreement"]):
        return None
    row = f"row {found['row']}" + (f" with {found['edits']}" if found["edits"] else "")
    own, read = ("flags", "passes") if found["flagged"] else ("passes", "flags")
    return (
        f"The model's own `predict` {own} {row}, which Redan's reading of the model {read}. Verdicts and "
        "evasions below are those of `predict`. For proofs, give the rows exactly as the model gets them"
    )


def _chances_text(means: MeanChances) -> str:
    low, high = means.get("interval", (0, 0))
    interval = f" (95% interval {percent(low)} to {percent(high)})" if low < high else ""
    phrases = [
        (means["detected"], "a caught row passes {} of queries under attack" + interval),
        (means["evaded"], "an evasion passes {}"),
        (means["false_positive"], "a benign row is flagged in {}"),
    ]
    return "; ".join(phrase.format(percent(chance)) for chance, phrase in phrases if chance is not None)


def _fingerprint_text(found: FingerprintRecord) -> str:
    seen = (
        f"{found['changed']} of {found['probes']} rows changed verdict in {_queries_text(found['queries'])}"
    )
    if found["nature"] != "hybrid":
        return f"{found['nature']}: {seen}"
    if found["query_budget"] is None:
        return f"hybrid, with no fixed query budget seen: {seen}"
    return f"hybrid, moving about every {_queries_text(found['query_budget'])}: {seen}"


def _queries_text(count: int) -> str:
    return f"{count:,} {'query' if count == 1 else 'queries'}"


def is_service(record: AuditRecord) -> bool:
    """Whether the audited model was a URL."""
    return "inputs" in record and "://" in (record["inputs"]["model"] or "")


def threshold_text(record: AuditRecord) -> str:
    # A model that flags a tie at 0 has the float just below as its threshold.
    return f"{record['threshold'] if abs(record['threshold']) > 1e-300 else 0:.6g}"


def assumptions(record: AuditRecord) -> list[tuple[str, str]]:
    """The model, rules and data that the figures rest on, and the notes."""
    rules = record["rules"]
    frozen = record["summary"]["frozen"]
    origins = {"model": "the model's own", "given": "as given", "assumed": "assumed"}
    if record["fpr"] is not None:
        origins["fpr"] = f"set for at most {percent(record['fpr'])} false positives on these rows"
    model = record["model"]["description"]
    if not is_service(record):
        model += f"; flags scores above {threshold_text(record)} ({origins[record['threshold_from']]})"
    allowed = f"{plural(sum(len(entry['names']) for entry in rules['features']), 'feature')} may change"
    if actions := rules.get("actions"):
        allowed += f", {plural(len(actions), 'action')}"
    allowed += f"; frozen: {listing(frozen, 8)}" if frozen else "; none is frozen"
    facts = [("Model", model), ("Rules", f"{rules['source']}: {allowed}"), ("Data", record["data"]["source"])]
    return facts + [("Note", note) for note in _notes(record)]


def _notes(record: AuditRecord) -> Iterator[str]:
    summary, model, data = record["summary"], record["model"], record["data"]
    yield from (*model["notes"], *data["notes"])
    yield from (f"{plural(count, 'row')} left out: {reason}." for reason, count in data["skipped"].items())
    if summary["false_positives"] * summary["malicious"] > summary["detected"] * summary["benign"]:
        yield (
            "Benign rows are flagged more often than malicious ones. Check the labels, the order of the "
            "columns, and that the model belongs to this data."
        )
    if summary["unscored"]:
        yield f"Open because the model gives no score (NaN): {plural(summary['unscored'], 'row')}."
    if summary["broke_constraints"]:
        rows = plural(summary["broke_constraints"], "row")
        yield f"Not held to a constraint that they break unedited: {rows}."

    # At most one reason why rows are open.
    if "queries" in summary:
        advice = (
            "" if record["access"] == "full" else " --access full looks for more evasions, and for proofs."
        )
        if is_service(record):
            advice = " An audit of the model's file looks for more evasions, and for proofs."
        if summary["open"]:
            yield f"Open is not safe.{advice}"
    elif record["attack"]:
        yield f"Only the attack {record['attack']} ran. It proves nothing; for proofs, leave --attack out."
    elif disagreement_text(record) or record.get("stopped_early"):
        yield "Open is not safe."
    elif model["no_form"]:
        yield "Any bounds come only from trying the cheapest edits. Open is not safe."
    elif summary["open"] > summary["unscored"]:
        yield f"Open is not safe. --effort {10 * record['effort']:g} searches ten times as long."
        if model.get("moves"):
            yield "No effort closes a row whose best edits pass some draws, but too few to evade."
