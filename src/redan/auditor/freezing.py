"""What it would buy to freeze the features that evasions lean on, measured by searching again.

An audit that writes a report keeps the result of `freezing` as summary["freezing"].
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from redan.auditor.runner import run
from redan.core.arrays import Ints, Matrix
from redan.core.progress import silent
from redan.search.plan import plan
from redan.search.problem import Problem

FEATURES = 5
# One caught row in fifty is searched again, within these limits.
SHARE, FEWEST, MOST = 0.02, 40, 400
# Of the audit's effort. A proof takes far more work than the cheap evasion that it replaces.
EFFORT = 0.1


def sample(summary: dict[str, Any], seed: int) -> Ints:
    """Which evaded rows to search again, as ascending positions among the evaded rows."""
    size = min(int(np.clip(SHARE * summary["detected"], FEWEST, MOST)), summary["evaded"])
    return np.sort(np.random.default_rng(seed).choice(summary["evaded"], size, replace=False))


def freezing(
    problem: Problem, X: Matrix, rows: pl.DataFrame, summary: dict[str, Any], jobs: int
) -> dict[str, Any]:
    """The fate of the sampled rows with each leading feature frozen, and then with all of them.

    `X` and `rows` are the sample's features and results. `problem` is that of the audit's full search.
    """
    uses: Counter[str] = Counter()
    for feature in summary["features"]:
        uses[feature["name"]] += feature["evasions"]
    names = [name for name, _ in uses.most_common(FEATURES)]
    before, evasions, trials = rows["upper"].to_numpy(), rows["edits"].to_list(), []
    for frozen in [[name] for name in names] + ([names] if len(names) > 1 else []):
        again = np.flatnonzero([_may_need(edits, frozen) for edits in evasions])
        narrowed = _with_frozen(problem, frozen)
        found = run(narrowed, plan(narrowed), X[again], jobs, silent)
        upper = before.copy()
        upper[again] = found.upper
        evaded, proven = upper <= problem.budget, int((found.lower > problem.budget).sum())
        trials.append(
            {
                "frozen": frozen,
                "evaded": int(evaded.sum()),
                "proven": proven,
                "open": int((~evaded).sum()) - proven,
                "extra_cost": float(np.maximum(upper - before, 0)[evaded].mean()) if evaded.any() else None,
            }
        )
    return {"rows": len(rows), "trials": trials}


def _may_need(edits: dict[str, Any], frozen: list[str]) -> bool:
    """An evasion that leaves the frozen features alone still stands. A text edit hides which it moves."""
    return any(name in frozen or isinstance(value, str) for name, value in edits.items())


def _with_frozen(problem: Problem, frozen: list[str]) -> Problem:
    threat = problem.threat
    kept = np.ones(len(threat.names), bool)
    kept[[threat.names.index(name) for name in frozen]] = False
    threat = replace(
        threat, increase=threat.increase & kept, decrease=threat.decrease & kept, price=threat.price * kept
    )
    return replace(problem, threat=threat, effort=EFFORT * problem.effort)
