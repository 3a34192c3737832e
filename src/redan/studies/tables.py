"""What every study's tables are made of."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np

from redan.report.document import Bars, Bullets, Command, Section
from redan.report.folder import FORMAT

# A table's figures: for each row and column, one from each seed.
Rows = dict[str, dict[str, list[float | None]]]


def seeds_from(seed: int, count: int) -> list[int]:
    return [(seed + at) % 2**32 for at in range(count)]


def opening(
    title: str, seeds: list[int], size: Any, differences: Iterable[str], notes: list[str]
) -> dict[str, Any]:
    """What every study's result starts with. `size` is a dataclass."""
    return {
        "format": FORMAT,
        "kind": "reproduction",
        "paper": title,
        "seeds": seeds,
        "size": asdict(size),
        "differences": list(differences),
        "notes": notes,
    }


def enter(tables: dict[str, Any], figure: tuple[str, str, str, float], at: int, seeds: int) -> None:
    """Put the figure of seed number `at` in its table, row and column."""
    table, row, column, value = figure
    cells = tables.setdefault(table, {}).setdefault(row, {}).setdefault(column, [None] * seeds)
    cells[at] = float(value) if math.isfinite(value) else None


def cell(values: list[float | None], scale: float) -> str:
    known = scale * np.array([value for value in values if value is not None])
    if not len(known):
        return "-"
    digits = 1 if scale > 1 or known.max() >= 10 or not known.any() else 3 if known.max() < 1 else 2
    mean, low, high = (f"{value:,.{digits}f}" for value in (known.mean(), known.min(), known.max()))
    partly = f" [{len(known)} of {len(values)} seeds]" if len(known) < len(values) else ""
    return (mean if low == high else f"{mean} ({low} to {high})") + partly


def mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def bars(rows: Rows, columns: dict[str, str], title: str, caption: str, unit: float = 1) -> Bars:
    """The seeds' mean shares in some columns, each under a name for the legend. `unit` is a whole share."""
    means = {
        name: [mean(cells.get(column, [])) for cells in rows.values()] for column, name in columns.items()
    }
    series = [(name, [value and value / unit for value in values]) for name, values in means.items()]
    return Bars(list(rows), series, title, caption, "share")


def seeds_text(result: dict[str, Any]) -> str:
    means = ". A cell is their mean, with the range where they differ." * (len(result["seeds"]) > 1)
    return ", ".join(map(str, result["seeds"])) + means


def closing(result: dict[str, Any]) -> list[Section]:
    """How the study differs from its paper, and the command that ran it."""
    sections = [Section("Differences from the paper", [Bullets([*result["differences"], *result["notes"]])])]
    if "command" in result:
        sections.append(Section("How to repeat this run", [Command(result["command"])]))
    return sections
