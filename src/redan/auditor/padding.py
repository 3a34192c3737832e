"""Where protection ends: a sample of the rows, searched again with every increase free of charge.

Padding a sample, with unused permissions or idle time, costs an attacker next to nothing. An audit that
writes a report keeps the result of `measure` as summary["padding"].
"""

from dataclasses import replace

import numpy as np

from redan.auditor.rows import STATUSES, Part
from redan.auditor.runner import run
from redan.core.limits import UNLIMITED
from redan.core.progress import no_progress
from redan.core.spool import Spool, join_rows
from redan.models.detector import NotLowerable
from redan.report.records import StatusCounts
from redan.search.plan import plan
from redan.search.problem import Problem

ROWS = 50
# Of the audit's effort. At no price, the first evasion found is the cheapest, and ends the row's search.
EFFORT = 0.1


def measure(problem: Problem, parts: Spool[Part], total: int, jobs: int) -> StatusCounts | None:
    """The statuses of some of the `total` rows, if the attacker may spend the budget or add without limit.

    None where that attacker is the audit's own, or where the model departs from its form on such rows.
    """
    threat = problem.threat
    if problem.budget >= UNLIMITED or not threat.increase.any():
        return None
    picked = np.random.default_rng(problem.seed).choice(total, min(ROWS, total), replace=False)
    sampled, rows = [], []
    for part in parts:
        here = np.sort(picked[(picked >= 0) & (picked < len(part.chunk.rows))])
        picked = picked - len(part.chunk.rows)
        status = part.statuses(problem.budget)[here]
        # A row that is open with no verdict of the model's, or none that its readings share, stays open.
        again = (status >= STATUSES.index("proven")) & np.isin(here, part.outcome.caught)
        sampled.append(np.stack([status, again]))
        rows.append(part.chunk.X[here[again]])
    status, again = np.hstack(sampled)
    missed, evaded, proven, _ = np.bincount(status[again == 0], minlength=len(STATUSES)).tolist()
    if again.any():
        free = np.zeros_like(threat.price)
        adding = replace(threat, decrease=np.zeros_like(threat.decrease), price=free, flat_price=free)
        padded = replace(problem, threat=adding, effort=EFFORT * problem.effort)
        try:
            found = run(padded, plan(padded), join_rows(rows), jobs, no_progress)
        except NotLowerable:
            return None
        evaded += int((found.upper <= problem.budget).sum())
        was_proven = status[again == 1] == STATUSES.index("proven")
        proven = int(((found.lower > problem.budget) & was_proven).sum())
    still_open = len(status) - missed - evaded - proven
    return StatusCounts(malicious=len(status), missed=missed, evaded=evaded, proven=proven, open=still_open)
