"""The before-and-after table of a hardening run."""

from typing import Any

from redan.core.stats import wilson
from redan.core.text import counted, percent
from redan.report.folder import Record


def table(record: Record) -> list[tuple[str, ...]]:
    """The table, from its head down. A row of one cell is a heading."""
    before, after, budget, fpr = (record[key] for key in ("before", "after", "budget", "fpr"))
    rows: list[tuple[str, ...]] = [("", "before", "after")]

    def add(name: str, *keys: Any) -> None:
        rows.append((name, *(_rate(*_at(side, keys)) for side in (before, after))))

    def add_pair(heading: str, key: str) -> None:
        rows.append((heading,))
        add("  detected", key, "detected")
        add(f"  proven at cost {budget:g}", key, "proven")

    add("false positives", "false_positives")
    add("detected", "detected")
    for place, step in enumerate(record["budgets"]):
        add(f"proven at cost {step:g}", "proven", place)
    if before["open"][0] or after["open"][0]:
        add(f"undecided at cost {budget:g}", "open")
    far, distance = counted(after["far"]["detected"][1], "malicious row"), record["distance"]
    if distance is None:
        add_pair(f"The {far} farthest from every training row:", "far")
    else:
        add_pair(f"The {far} at least {counted(distance, 'feature')} from every training row:", "far")
    add_pair(f"With both thresholds moved to {100 * fpr:g}% false positives on these rows:", "at_fpr")
    return rows


def held_out(record: Record) -> str:
    total, benign = (record["after"][key][1] for key in ("detected", "false_positives"))
    return f"Held out: {total:,} malicious and {benign:,} benign rows"


def cost(record: Record) -> str:
    (was, total), (now, _) = (record[side]["at_fpr"]["detected"] for side in ("before", "after"))
    lost = f"{100 * (was - now) / total:.1f} points of" if now < was else "no"
    return f"At equal false positives, robustness cost {lost} clean detection."


def hardening_lines(record: Record) -> list[str]:
    rows = table(record)
    first, second = (max(len(row[k]) for row in rows if len(row) > 1) + 3 for k in (0, 1))
    return [
        f"before: {record['before']['description']}",
        f"after:  {record['after']['description']}",
        f"{held_out(record)}, with 95% intervals.",
        "",
        *(row[0] if len(row) == 1 else f"{row[0]:<{first}}{row[1]:<{second}}{row[2]}" for row in rows),
        "",
        cost(record),
        *warnings(record),
        "",
        *record["notes"],
    ]


def warnings(record: Record) -> list[str]:
    before, after = record["before"], record["after"]
    lines = []
    if wilson(*after["false_positives"])[0] > record["fpr"]:
        lines.append(
            "The held-out false-positive rate is above the one asked for: few benign rows set the "
            "threshold, or the held-out ones differ from them. Harden on more, or more recent, ones."
        )
    if after["at_fpr"]["proven"][0] <= before["at_fpr"]["proven"][0]:
        lines.append(
            "At equal false positives, hardening proved no more rows than before. "
            "Try another --method, or a lower --budget."
        )
    return lines


def _at(value: Any, keys: tuple[Any, ...]) -> Any:
    return _at(value[keys[0]], keys[1:]) if keys else value


def _rate(hits: int, total: int) -> str:
    low, high = wilson(hits, total)
    return f"{percent(hits, total):>6} ({100 * low:.1f} to {100 * high:.1f})"
