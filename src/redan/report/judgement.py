"""The first screen of an audit's page, for a reader who decides: how much gets through, and on what terms."""

from redan.core.errors import listing
from redan.core.limits import UNLIMITED
from redan.core.text import percent, plural, shorten
from redan.report.document import Breakdown, Tone
from redan.report.records import AuditRecord
from redan.report.rules import allowance, cost_text, restricts
from redan.report.terminal import (
    STOPPED_EARLY,
    WORST_TO_BEST,
    check_text,
    checks,
    disagreement_text,
    padding_text,
    reliance_text,
    requirement_met,
    sample_text,
    unsupported_text,
)

# Above this share of false positives a detector never holds: flagging everything cannot be evaded.
_NOISY = 0.1
# From this share proven, a detector is said to hold. The words describe; only a requirement passes or fails.
_HOLDS = 0.9


def proves(record: AuditRecord) -> bool:
    """Whether the audit looked for proofs."""
    return "queries" not in record["summary"] and not record["attack"]


def verdict(record: AuditRecord) -> str:
    """How much gets through. Undecided rows widen the range, and never count as caught."""
    summary, rules = record["summary"], record["rules"]
    total = summary["malicious"]
    audited = (
        f"{plural(total, 'randomly drawn malicious sample')}"
        if sample_text(record)
        else "the malicious samples"
    )
    if not summary["detected"]:
        return f"This detector catches none of {audited}, even unedited."
    through = summary["missed"] + summary["evaded"]
    least, most = percent(through, total), percent(through + summary["open"], total)
    if proves(record):
        share = f"between {least} and {most}" if summary["open"] else least if through else "none"
        text = f"An attacker gets {share} of {audited} past this detector."
    else:
        means = "limited access" if "queries" in summary else f"the attack {record['attack']}"
        text = f"An attacker with {means} got {least} of {audited} past this detector."
        text += " That does not prove the others safe." if summary["open"] else ""
    may = _allowance(record, record["budget"])
    within = ", within the rules" if restricts(rules, summary["frozen"]) else ""
    alarms = percent(summary["false_positives"], summary["benign"])
    beside = (
        f"and flags {alarms} of the benign ones" if summary["benign"] else "at unmeasured false positives"
    )
    caught = percent(summary["detected"], total)
    return f"{text} The attacker may {may}{within}. With no edits, the detector catches {caught}, {beside}."


def badges(record: AuditRecord) -> list[tuple[str, Tone]]:
    """The finding in a few words, and whether the requirement is met."""
    summary = record["summary"]
    total = summary["malicious"]
    finding: tuple[str, Tone] = ("Not shown to hold", "doubt")
    if 2 * (summary["missed"] + summary["evaded"]) > total:
        finding = ("Most attacks get through", "bad")
    elif summary["false_positives"] > _NOISY * summary["benign"]:
        finding = ("Too many false alarms", "bad")
    elif summary["proven"] >= _HOLDS * total:
        finding = ("Holds within this budget", "good" if requirement_met(record) else "doubt")
        if (relied := summary.get("reliance")) and relied["broken"] > (1 - _HOLDS) * relied["rows"]:
            finding = ("Holds only while frozen features stay fixed", "doubt")
    elif summary["missed"] + summary["evaded"] > (1 - _HOLDS) * total:
        finding = ("Many attacks get through", "doubt")
    if not checks(record):
        return [finding]
    return [
        ("Requirement met", "good") if requirement_met(record) else ("Requirement NOT met", "bad"),
        finding,
    ]


def warnings(record: AuditRecord) -> list[str]:
    found = [STOPPED_EARLY] if record.get("stopped_early") else []
    if "synthetic" in record["data"]["source"].lower():
        found.append("The data is synthetic, as its name says. No figure here is about real samples.")
    if record["data"].get("is_training_data"):
        found.append("The model was trained on these rows. New rows will do worse.")
    if disagreement := disagreement_text(record):
        found.append(f"Nothing is proven. {disagreement}.")
    elif unsupported := unsupported_text(record):
        found.append(f"{unsupported}.")
    return found


def brief(record: AuditRecord) -> list[tuple[str, str]]:
    """The first requirement that fails, or else the first, and the main assumption."""
    ordered = sorted(checks(record), key=lambda check: check["met"])
    required = check_text(ordered[0]) if ordered else ""
    if len(ordered) > 1:
        required += f" {sum(check['met'] for check in ordered)} of the {len(ordered)} checks below are met."
    unset = "None was set, so nothing has passed or failed."
    return [("Requirement", required or unset), ("Main assumption", _assumption(record))]


def _assumption(record: AuditRecord) -> str:
    summary = record["summary"]
    if "queries" in summary:
        return "The attacker cannot see inside the model. One who has its file may get far more through."
    if not proves(record):
        return "The attacker uses this one attack. Another may get far more through."
    if not (frozen := summary["frozen"]):
        if record["budget"] >= UNLIMITED:
            return "The attacker knows the model, and may make any edit that the rules allow, but no other."
        limit = "keeps to the rules, and " if restricts(record["rules"], frozen) else "and "
        return (
            f"The attacker knows the model, {limit}stops at the budget. One who goes further is not covered."
        )
    text = f"The attacker cannot change {plural(len(frozen), 'feature')}, which the rules call frozen"
    if summary.get("reliance", {}).get("broken"):
        return f"{text}. But {reliance_text(summary)}."
    return f"{text}: {listing((shorten(name, 40) for name in frozen), 3)}."


def breakdown(record: AuditRecord) -> Breakdown:
    """The rows by status, at each cost up to the budget."""
    summary = record["summary"]
    total, missed = summary["malicious"], summary["missed"]
    parts: list[tuple[str, Tone | None]] = [
        ("missed: get through unedited", "quiet"),
        ("evaded: get through once edited", "bad"),
        ("open: undecided, so may get through", "doubt"),
    ]
    if proves(record):
        parts.append(("proven to stay caught", "good" if requirement_met(record) else None))
    stops = []
    for point in record["curve"]:
        unbroken = round(point["unbroken"] * total)
        proven = round(point["proven"] * total) if proves(record) else 0
        counts = [missed, total - missed - unbroken, unbroken - proven, proven]
        stops.append((_budget_caption(record, point["budget"]), counts[: len(parts)]))
    others = []
    if padding := summary.get("padding"):
        counts = [padding[status] for status in WORST_TO_BEST]
        others.append(("Where protection ends", f"{padding_text(summary)}.", counts))
    return Breakdown(parts, stops, others)


def _allowance(record: AuditRecord, cost: float) -> str:
    return allowance(record["rules"], cost, [edit["name"] for edit in record["summary"]["features"][:3]])


def _budget_caption(record: AuditRecord, cost: float) -> str:
    which = "the audit's budget" if cost == record["budget"] else "a smaller budget"
    return f"With {which} for each sample, {cost_text(cost)}, the attacker may {_allowance(record, cost)}."
