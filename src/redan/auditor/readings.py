"""Merging the searches of a model's plausible readings: only what holds under all of them is reported.

A row is missed, evaded or proven if it is so under each reading. Where the readings differ, it is open.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from redan.auditor.referee import EveryReading, SteadyModel, judge
from redan.auditor.rows import Part
from redan.auditor.searching import Searched
from redan.core.spool import Spool
from redan.core.text import plural
from redan.models.detector import Ambiguity
from redan.rules.edits import Proposals
from redan.search.problem import Findings


def merge_readings(searches: Sequence[Searched]) -> Searched:
    """One result from those of the same rows under each reading, the likeliest first."""
    if len(searches) == 1:
        return searches[0]
    chunks = zip(*(search.parts for search in searches), strict=True)
    parts = Spool(_cover_chunk(searches, parts) for parts in chunks)
    no_form = next((search.no_form for search in searches if search.no_form), None)
    return Searched(parts, searches[0].problem, no_form)


def covering_notes(ambiguities: Sequence[Ambiguity], open_rows: int) -> list[str]:
    """A sentence for each doubt that the audit has covered."""
    advice = f" Giving the one that you deploy with may close {plural(open_rows, 'open row')}."
    return [
        f"Nothing shows {doubt.question}, so every figure holds for each of "
        + " and ".join(f"--{doubt.option} {value}" for value in doubt.values)
        + (f".{advice}" if open_rows else ".")
        for doubt in ambiguities
    ]


def _cover_chunk(searches: Sequence[Searched], parts: Sequence[Part]) -> Part:
    first = parts[0]
    problem = searches[0].problem
    rows = np.arange(len(first.chunk.rows))
    caught = np.flatnonzero(np.all([np.isin(rows, part.outcome.caught) for part in parts], axis=0))
    missed = np.all([part.outcome.missed for part in parts], axis=0)
    lower = np.min([part.bounds()[0][caught] for part in parts], axis=0)
    proposals = Proposals.joined(*(part.evasions_of(caught, problem.threat) for part in parts))
    policy = EveryReading([SteadyModel(search.problem) for search in searches])
    bounds = judge(problem, first.chunk.X[caught], Findings(lower, proposals), policy)
    return Part(first.chunk, replace(first.outcome, caught=caught, missed=missed, bounds=bounds))
