"""The lines that an audit with limited access adds."""

from typing import Any

from redan.core.text import percent

Record = dict[str, Any]

_SEES = {"labels": "verdicts only", "scores": "scores", "transfer": "substitutes", "full": "scores"}
_SHOWN = (1, 5, 25, 100, 500)


def access_answers(record: Record) -> list[tuple[str, str]]:
    """What the attacker had, what it achieved and how soon. These stand in place of the bounds."""
    summary = record["summary"]
    queries, caught = summary["queries"], summary["detected"]
    attack = record["attack"] or "Redan's"
    found = [("Attacker", f"{attack}, with {_SEES[record['access']]} and {_queries(queries['limit'])} a row")]
    if caught:
        evaded = (
            f"{percent(summary['evaded'], caught)} of the caught rows, within a cost of {record['budget']:g}"
        )
        if summary["evaded"]:
            evaded += f" (mean {queries['curve'][-1]['mean_cost']:.3g})"
        found.append(("Evaded", evaded))
    if summary["evaded"] and queries["limit"]:
        early = [point for point in queries["curve"][:-1] if point["queries"] in _SHOWN]
        rates = [
            f"{percent(point['evaded'], caught)} after {point['queries']:,}"
            for point in (*early, queries["curve"][-1])
        ]
        found.append(
            ("By queries", f"{', '.join(rates)}; the first took {queries['mean_to_evade']:.3g} on average")
        )
    found.append(("Queries", f"{queries['spent']:,} by the attacker, {queries['referee']:,} by the referee"))
    return [*found, ("Proven", "nothing: answers to queries show evasions, never their absence")]


def passing(record: Record) -> str | None:
    """How often a row must pass to count, where the model's answers vary."""
    if "mean_chances" not in record["summary"]:
        return None
    # The threshold of a model that moves is on its chance of flagging.
    share = 1 - record["threshold"] if record["model"].get("moves") else 0.5
    if share >= 1:
        return "on every draw"
    return "at least half the time" if share == 0.5 else f"at least {percent(max(share, 0))} of the time"


def access_notes(record: Record) -> list[str]:
    if not record["summary"]["open"]:
        return []
    more = "" if record["access"] == "full" else " --access full looks for more evasions, and for proofs."
    if is_service(record):
        more = " An audit of the model's file looks for more evasions, and for proofs."
    return [f"Open is not safe.{more}"]


def is_service(record: Record) -> bool:
    return "://" in str(record.get("inputs", {}).get("model"))


def interval_text(means: Record) -> str:
    """The interval of a caught row's mean chance, where that chance is an estimate."""
    low, high = means.get("interval", (0, 0))
    return f" (95% interval {percent(low)} to {percent(high)})" if low < high else ""


def fingerprint_text(found: Record) -> str:
    seen = f"{found['changed']} of {found['probes']} rows changed verdict in {_queries(found['queries'])}"
    if found["nature"] != "hybrid":
        return f"{found['nature']}: {seen}"
    if found["query_budget"] is None:
        return f"hybrid, with no fixed query budget seen: {seen}"
    return f"hybrid, moving about every {_queries(found['query_budget'])}: {seen}"


def _queries(count: int) -> str:
    return f"{count:,} {'query' if count == 1 else 'queries'}"
