"""An audit in a few lines of text."""

from typing import Any

from redan.core.errors import listing
from redan.core.text import counted, percent
from redan.report.access import (
    access_answers,
    access_notes,
    fingerprint_text,
    interval_text,
    is_service,
    passing,
)

Record = dict[str, Any]


def audit_lines(record: Record) -> list[str]:
    """The answers first, then what they rest on."""
    lines = [f"{title:<14}{text}" for title, text in answers(record)]
    if record["threshold_from"] == "assumed":
        lines.insert(0, f"Threshold {record['threshold']:g} assumed: the model has none of its own.")
    summary = record["summary"]
    lines.append("")
    for status, meaning in meanings(record).items():
        share = percent(summary[status], summary["malicious"])
        lines.append(f"  {status:<7}{summary[status]:>10,}{share:>8}  {meaning}")
    return [*lines, "", *(f"{title:<14}{text}" for title, text in assumptions(record))]


def meanings(record: Record) -> dict[str, str]:
    """What each status says."""
    often = passing(record)
    return {
        "missed": f"passes {often} even unedited" if often else "not flagged even unedited",
        "evaded": f"an evasion costs {record['budget']:g} or less"
        + (f", and passes {often}" if often else ""),
        "proven": f"no evasion costs {record['budget']:g} or less",
        "open": "no evasion found within the budget, and no proof",
    }


def answers(record: Record) -> list[tuple[str, str]]:
    """How much is caught, what evasion costs, how much is proven, and which features evasions lean on."""
    summary = record["summary"]
    total, caught, alarms = summary["malicious"], summary["detected"], summary["false_positives"]
    sample = f" (a sample of {record['data']['malicious']:,})" if total < record["data"]["malicious"] else ""
    beside = (
        f"at {percent(alarms, summary['benign'])} false positives ({alarms:,} of {summary['benign']:,})"
        if summary["benign"]
        else "with no benign rows to measure false positives on"
    )
    proven = f"{percent(summary['proven'], total)} stay caught against any edits"
    proven += f" that cost up to {record['budget']:g}"
    if summary["open"]:
        proven += f"; {percent(summary['open'], total)} more are open"
    found = [
        ("Caught", f"{percent(caught, total)} of {counted(total, 'malicious row')}{sample}, {beside}"),
        ("Evasion cost", _median(summary)),
        ("Proven", proven),
    ]
    if "queries" in summary:
        found[1:] = access_answers(record)
    if means := summary.get("mean_chances"):
        found.append(("Mean chances", _chances(means)))
    if record.get("fingerprint"):
        found.append(("Fingerprint", fingerprint_text(record["fingerprint"])))
    if summary["features"]:
        uses = [
            f"{feature['change']} {feature['name']} ({percent(feature['evasions'], summary['evaded'])})"
            for feature in summary["features"][:4]
        ]
        found.append(("Evasions use", ", ".join(uses)))
        example = summary["examples"][len(summary["examples"]) // 2]
        found.append(("For example", f"row {example['row']}, cost {example['cost']:.4g}: {example['says']}"))
    if record["require"] is not None:
        met = "met" if requirement_met(record) else "NOT met"
        found.append(("Required", f"{percent(record['require'])} proven: {met}{_sample_margin(summary)}"))
    if disagreement := disagreement_text(record):
        found.insert(0, ("No proofs", disagreement))
    return found


def requirement_met(record: Record) -> bool:
    """Whether the audit passes its gate. A result of Redan 0.2 has no `assured_share`."""
    summary = record["summary"]
    return summary.get("assured_share", summary["proven_share"]) >= (record["require"] or 0)


def _sample_margin(summary: Record) -> str:
    assured: float = summary.get("assured_share", summary["proven_share"])
    if assured == summary["proven_share"]:
        return ""
    return f"; a sample counts at the low end of its 95% interval, {percent(assured)}"


def disagreement_text(record: Record) -> str | None:
    """The row on which the check from outside failed, if it did."""
    found = (record.get("outside_check") or {}).get("disagreement")
    if not found:
        return None
    row = f"row {found['row']}" + (f" with {found['edits']}" if found["edits"] else "")
    own, read = ("flags", "passes") if found["flagged"] else ("passes", "flags")
    return (
        f"The model's own `predict` {own} {row}, which Redan's reading of the model {read}. Verdicts and "
        "evasions below are those of `predict`. For proofs, give the rows exactly as the model gets them"
    )


def _chances(means: Record) -> str:
    wording = {
        "detected": "a caught row passes {} of queries under attack" + interval_text(means),
        "evaded": "an evasion passes {}",
        "false_positive": "a benign row is flagged in {}",
    }
    return "; ".join(
        text.format(percent(means[key])) for key, text in wording.items() if means[key] is not None
    )


def _median(summary: Record) -> str:
    low, high, caught = summary["median_lower"], summary["median_upper"], summary["detected"]
    if not caught:
        return "undefined, since no row is caught"
    if high is None:
        return f"median at least {low:.4g}; no evasion was found for half or more of the caught rows"
    cost = f"{high:.4g}" if f"{low:.4g}" == f"{high:.4g}" else f"between {low:.4g} and {high:.4g}"
    exact = f"; exact for {percent(summary['exact'], caught)} of them" if summary["exact"] else ""
    return f"median {cost} over the caught rows{exact}"


def assumptions(record: Record) -> list[tuple[str, str]]:
    """What the figures rest on, and what was left out of them."""
    summary, model, data = record["summary"], record["model"], record["data"]
    origin = {"model": "the model's own", "given": "as given", "assumed": "assumed"}.get(
        record["threshold_from"]
    )
    origin = origin or f"set for at most {percent(record['fpr'])} false positives on these rows"
    # A model that flags a tie at 0 has the float just below as its threshold.
    threshold = record["threshold"] if abs(record["threshold"]) > 1e-300 else 0
    free = sum(len(entry["names"]) for entry in record["rules"]["features"])
    actions = len(record["rules"].get("actions", ()))
    moves = f"{counted(free, 'feature')} may change" + (f", {counted(actions, 'action')}" if actions else "")
    frozen = f"frozen: {listing(summary['frozen'], 8)}" if summary["frozen"] else "none is frozen"
    notes = [*model["notes"], *data["notes"]]
    notes += [f"{counted(count, 'row')} left out: {reason}." for reason, count in data["skipped"].items()]
    if summary["false_positives"] * summary["malicious"] > summary["detected"] * summary["benign"]:
        notes.append(
            "Benign rows are flagged more often than malicious ones. Check the labels, the order of the "
            "columns, and that the model belongs to this data."
        )
    if summary["unscored"]:
        notes.append(f"Open because the model gives no score (NaN): {counted(summary['unscored'], 'row')}.")
    if summary["broke_constraints"]:
        rows = counted(summary["broke_constraints"], "row")
        notes.append(f"Not held to a constraint that they break unedited: {rows}.")
    if "queries" in summary:
        notes += access_notes(record)
    elif record["attack"]:
        notes.append(
            f"Only the attack {record['attack']} ran. It proves nothing; for proofs, leave --attack out."
        )
    elif disagreement_text(record):
        notes.append("Open is not safe.")
    elif model["no_form"]:
        notes.append(
            f"Bounds come only from trying the cheapest edits, because {model['no_form'].rstrip('.')}."
        )
    elif summary["open"] > summary["unscored"] and not record["attack"]:
        notes.append(f"Open is not safe. --effort {10 * record['effort']:g} searches ten times as long.")
        if model.get("moves"):
            notes.append("No effort closes a row whose best edits pass some draws, but too few to evade.")
    flags = "" if is_service(record) else f"; flags scores above {threshold:.6g} ({origin})"
    return [
        ("Model", f"{model['description']}{flags}"),
        ("Rules", f"{record['rules']['source']}: {moves}; {frozen}"),
        ("Data", data["source"]),
        *(("Note", note) for note in notes),
    ]
