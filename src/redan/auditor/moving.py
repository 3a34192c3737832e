"""Auditing a moving target with full access. Its score is the chance that a random draw flags the row."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from redan.auditor.referee import Bounds
from redan.auditor.rows import Part
from redan.core.arrays import with_cells
from redan.core.errors import InputError
from redan.core.spool import Values
from redan.models.detector import Detector
from redan.report.records import MeanChances
from redan.search.pools import PoolSearch
from redan.search.problem import Problem, Search


def refuse_fpr(detector: Detector) -> None:
    """Refuse to set a moving target's threshold: one on the chance would not change what any draw answers."""
    if detector.session is not None:
        raise InputError(
            "This model moves, so no threshold on its score sets its false-positive rate. "
            "Leave out --fpr, or build it again with `redan harden --fpr`."
        )


def over_every_draw(bounds: Bounds, search: Search) -> Bounds:
    """Drop the proofs, unless the search bounds every draw, as only `PoolSearch` does."""
    return bounds if isinstance(search, PoolSearch) else replace(bounds, lower=np.zeros_like(bounds.lower))


def mean_chances(problem: Problem, parts: Iterable[Part], benign: Values) -> MeanChances:
    """The mean chance of passing for attacked rows and for evasions, and of being flagged for benign rows."""
    detected, evaded = Values(), Values()
    for part in parts:
        edits = part.outcome.bounds.within(problem.budget)
        passing = 1 - part.chunk.scores[part.outcome.caught]
        edited = with_cells(part.X[edits.row].astype(np.float64), edits.owner, edits.column, edits.value)
        passing[edits.row] = 1 - problem.score(edited)
        detected.add(passing)
        evaded.add(passing[edits.row])
    return MeanChances(detected=_mean(detected), evaded=_mean(evaded), false_positive=_mean(benign))


def _mean(values: Values) -> float | None:
    return values.total / values.count if values.count else None
