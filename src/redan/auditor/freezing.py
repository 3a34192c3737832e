"""What it would buy to freeze the features that evasions use most, measured by searching again.

An audit that writes a report keeps the result of `measure` as summary["freezing"].
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from redan.auditor.rows import Part, evaded_at, stack_chunks
from redan.auditor.runner import run
from redan.core.arrays import Ints
from redan.core.progress import no_progress
from redan.core.spool import Spool, join_rows
from redan.report.records import AuditSummary, Freezing, FreezingTrial
from redan.search.plan import plan
from redan.search.problem import Problem

# The most used features that are tried.
FEATURES = 5
# Evaded rows searched again: this share of the number detected, within these limits.
SHARE = 0.02
FEWEST = 40
MOST = 400
# Of the audit's effort. A proof takes far more work than the cheap evasion that it replaces.
EFFORT = 0.1


def sample(summary: AuditSummary, seed: int) -> Ints:
    """Which evaded rows to search again, as ascending positions among the evaded rows."""
    size = min(int(np.clip(SHARE * summary["detected"], FEWEST, MOST)), summary["evaded"])
    return np.sort(np.random.default_rng(seed).choice(summary["evaded"], size, replace=False))


def measure(
    problem: Problem, parts: Spool[Part], results: Iterable[pl.DataFrame], summary: AuditSummary, jobs: int
) -> Freezing:
    """Search a sample of the evaded rows again, with each leading feature frozen and then with all of them.

    `results` are the lines of rows.jsonl for each of `parts`.
    """
    picked = list(evaded_at(results, sample(summary, problem.seed)))
    X = join_rows([parts[number].chunk.X[index] for number, index, _ in picked])
    rows = stack_chunks([lines for _, _, lines in picked])
    # The summary lists a feature once for each direction of edit.
    uses: Counter[str] = Counter()
    for feature in summary["features"]:
        uses[feature["name"]] += feature["evasions"]
    names = [name for name, _ in uses.most_common(FEATURES)]
    before = rows["upper"].to_numpy()
    evasions = rows["edits"].to_list()
    choices = [[name] for name in names]
    if len(names) > 1:
        choices.append(names)
    trials: list[FreezingTrial] = []
    for frozen in choices:
        again = np.flatnonzero([_may_need(edits, frozen) for edits in evasions])
        narrowed = _with_frozen(problem, frozen)
        found = run(narrowed, plan(narrowed), X[again], jobs, no_progress)
        upper = before.copy()
        upper[again] = found.upper
        evaded = upper <= problem.budget
        proven = int((found.lower > problem.budget).sum())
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


def _may_need(edits: dict[str, object], frozen: list[str]) -> bool:
    """An evasion that leaves the frozen features alone still stands. A text edit names no indicator."""
    return any(name in frozen or isinstance(value, str) for name, value in edits.items())


def _with_frozen(problem: Problem, frozen: list[str]) -> Problem:
    threat = problem.threat
    kept = np.ones(len(threat.names), bool)
    kept[[threat.names.index(name) for name in frozen]] = False
    threat = replace(
        threat, increase=threat.increase & kept, decrease=threat.decrease & kept, price=threat.price * kept
    )
    return replace(problem, threat=threat, effort=EFFORT * problem.effort)
