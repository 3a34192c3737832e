"""The before-and-after table of a hardening run."""

import os
from dataclasses import dataclass, field
from typing import Any

from redan.core.text import counted, percent, printable
from redan.report import folder
from redan.report.document import Document
from redan.report.shown import Shown
from redan.training.metrics import wilson


@dataclass(frozen=True, repr=False)
class Report(Shown):
    """`record` is JSON. Every rate in it is a pair: hits, and rows in all."""

    record: dict[str, Any]
    # The rules and the files' names, which a saved model does not carry.
    setting: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return "\n".join(map(printable, self.lines()))

    @property
    def result(self) -> dict[str, Any]:
        """What result.json holds."""
        return {"format": folder.FORMAT, "kind": "hardening", **self.record, **self.setting}

    def document(self) -> Document:
        from redan.defenses.view import document

        return document(self.result)

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write result.json and report.html."""
        folder.save(out, self.result, self.document())

    def rows(self) -> list[tuple[str, ...]]:
        """The table, from its head down. A row of one cell is a heading."""
        record = self.record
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

    def held_out(self) -> str:
        total, benign = (self.record["after"][key][1] for key in ("detected", "false_positives"))
        return f"Held out: {total:,} malicious and {benign:,} benign rows"

    def cost(self) -> str:
        (was, total), (now, _) = (self.record[side]["at_fpr"]["detected"] for side in ("before", "after"))
        lost = f"{100 * (was - now) / total:.1f} points of" if now < was else "no"
        return f"At equal false positives, robustness cost {lost} clean detection."

    def lines(self) -> list[str]:
        record, rows = self.record, self.rows()
        first, second = (max(len(row[k]) for row in rows if len(row) > 1) + 3 for k in (0, 1))
        return [
            f"before: {record['before']['description']}",
            f"after:  {record['after']['description']}",
            f"{self.held_out()}, with 95% intervals.",
            "",
            *(row[0] if len(row) == 1 else f"{row[0]:<{first}}{row[1]:<{second}}{row[2]}" for row in rows),
            "",
            self.cost(),
            *self.warnings(),
            "",
            *record["notes"],
        ]

    def warnings(self) -> list[str]:
        record = self.record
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
