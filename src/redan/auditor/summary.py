"""The figures that stand for a whole audit."""

from typing import Any

import numpy as np
import polars as pl

from redan.auditor.referee import Verdicts
from redan.core.arrays import Bools, Floats, Ints, Matrix, cells_at
from redan.data import Table
from redan.rules.threat import Threat, settle
from redan.rules.wording import sentences
from redan.search.problem import Problem

CURVE_POINTS = 100
MOST_FEATURES = 30
EXAMPLES = 11


def summarise(
    table: Table,
    problem: Problem,
    rows: pl.DataFrame,
    verdicts: Verdicts,
    X: Matrix,
    positions: Ints,
    benign_scores: Floats,
) -> dict[str, Any]:
    """Counts and medians. `verdicts` are for the rows `X`, at `positions` of the input."""
    counts = {
        status: int((rows["status"] == status).sum()) for status in ("missed", "evaded", "proven", "open")
    }
    threat, caught = problem.threat, len(verdicts.lower)
    evaded = verdicts.upper[verdicts.edits.row] <= problem.budget
    return {
        "malicious": len(rows),
        "detected": caught,
        **counts,
        # Of the detected rows: those whose cheapest evasion is known.
        "exact": int((verdicts.lower == verdicts.upper).sum()),
        "evasion_rate": counts["evaded"] / caught if caught else None,
        "proven_share": counts["proven"] / len(rows),
        # The true median over detected rows lies between these. A row with no evasion counts as dearest.
        "median_lower": _median(verdicts.lower),
        "median_upper": _median(verdicts.upper),
        "benign": int((~np.isnan(benign_scores)).sum()),
        "false_positives": int((benign_scores > problem.threshold).sum()),
        "features": _leaned_on(table, threat, verdicts, X, evaded),
        "examples": _examples(threat, verdicts, X, positions, evaded),
        "frozen": [table.names[column] for column in np.flatnonzero(threat.frozen)],
    }


def _median(costs: Floats) -> float | None:
    median = float(settle(np.median(costs))) if len(costs) else np.inf
    return median if np.isfinite(median) else None


def _leaned_on(
    table: Table, threat: Threat, verdicts: Verdicts, X: Matrix, evaded: Bools
) -> list[dict[str, Any]]:
    """The edits that evasions within the budget use most."""
    edits = verdicts.edits.take(np.flatnonzero(evaded))
    old = cells_at(X, edits.row[edits.owner], edits.column)
    rises = np.where(np.isnan(old), edits.value > 0, edits.value > old)
    keys, counts = np.unique((2 * edits.column + rises)[threat.free[edits.column]], return_counts=True)
    words = (("decrease", "increase"), ("remove", "add"))
    return [
        {
            "name": table.names[keys[k] // 2],
            "change": words[bool(threat.binary[keys[k] // 2])][keys[k] % 2],
            "evasions": int(counts[k]),
        }
        for k in np.argsort(-counts, kind="stable")[:MOST_FEATURES]
    ]


def _examples(
    threat: Threat, verdicts: Verdicts, X: Matrix, positions: Ints, evaded: Bools
) -> list[dict[str, Any]]:
    """Evasions within the budget, evenly spaced from the cheapest to the dearest."""
    ranked = np.flatnonzero(evaded)[np.argsort(verdicts.upper[verdicts.edits.row[evaded]], kind="stable")]
    edits = verdicts.edits.take(
        ranked[np.linspace(0, len(ranked) - 1, min(EXAMPLES, len(ranked))).astype(int)]
    )
    return [
        {"row": int(positions[row]), "cost": float(verdicts.upper[row]), "says": says}
        for row, says in zip(edits.row, sentences(threat, X, edits), strict=True)
    ]


def curve(rows: pl.DataFrame, budget: float) -> list[dict[str, float]]:
    """The shares proven and unbroken at each cost where they change, or at even steps if those are many."""
    lower, upper = np.sort(rows["lower"].to_numpy()), np.sort(rows["upper"].fill_null(np.inf).to_numpy())
    steps = np.union1d(lower[lower <= budget], upper[upper <= budget])
    if len(steps) > CURVE_POINTS:
        steps = settle(np.linspace(0, budget, CURVE_POINTS + 1))
    elif budget <= CURVE_POINTS:
        steps = np.union1d(steps, np.arange(np.floor(budget) + 1))
    steps = np.union1d(steps, [0, budget])
    proven, unbroken = ((len(rows) - np.searchsorted(a, steps, "right")) / len(rows) for a in (lower, upper))
    points = zip(steps.tolist(), proven.tolist(), unbroken.tolist(), strict=True)
    return [dict(zip(("budget", "proven", "unbroken"), point, strict=True)) for point in points]
