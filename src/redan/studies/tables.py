"""What every study's tables are made of."""

import math
import re
from typing import Any

import numpy as np

from redan.core.text import printable


def enter(tables: dict[str, Any], figure: tuple[str, str, str, float], at: int, seeds: int) -> None:
    """Put the figure of seed number `at` in its table, row and column."""
    table, row, column, value = figure
    cells = tables.setdefault(table, {}).setdefault(row, {}).setdefault(column, [None] * seeds)
    cells[at] = float(value) if math.isfinite(value) else None


def line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def cell(values: list[float | None], scale: float) -> str:
    known = scale * np.array([value for value in values if value is not None])
    if not len(known):
        return "-"
    digits = 1 if scale > 1 or known.max() >= 10 or not known.any() else 3 if known.max() < 1 else 2
    mean, low, high = (f"{value:,.{digits}f}" for value in (known.mean(), known.min(), known.max()))
    partly = f" [{len(known)} of {len(values)} seeds]" if len(known) < len(values) else ""
    return (mean if low == high else f"{mean} ({low} to {high})") + partly


def escaped(name: str) -> str:
    """A name from the user's files, which must not become markup."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", printable(name))
