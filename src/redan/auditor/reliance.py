"""How far proofs rely on frozen columns: sampled proven rows are searched again with one of them moved.

The model's scores choose the most promising steps for each row, and the referee confirms each evasion. So
the counts are lower bounds. An audit keeps the result of `measure` as summary["reliance"].
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from redan.auditor.rows import STATUSES, Part
from redan.auditor.runner import run
from redan.core.arrays import Floats, Ints, Matrix, blocks, take_columns, to_dense
from redan.core.progress import no_progress
from redan.core.spool import Spool, join_rows
from redan.data import indicator
from redan.models.detector import NotLowerable
from redan.models.inputs import AlignedModel
from redan.report.records import AuditSummary, Reliance, ReliedColumn
from redan.rules.column_types import spread
from redan.rules.edits import Proposals, apply, columns_of
from redan.rules.frozen import sample_rows
from redan.search.plan import plan
from redan.search.problem import Problem

# Proven rows searched again: this share of the number detected, within these limits.
_SHARE = 0.1
_FEWEST = 10
_MOST = 100
# The steps that are searched from, for each of those rows.
_TRIES = 3
# Of the audit's effort. Only evasions count here, and they take far less work than proofs.
_EFFORT = 0.1
# A step is this share of a column's interquartile range, and at least 1 in whole numbers.
_STEP = 0.1
# Of more frozen columns than this, those that most rows set are tried.
_MOST_COLUMNS = 200
_MOST_LISTED = 10


def measure(
    problem: Problem, parts: Spool[Part], summary: AuditSummary, aligned: AlignedModel
) -> Reliance | None:
    """None where nothing is proven, or no frozen number bears on the model."""
    frozen = _frozen_inputs(problem, aligned)
    if not summary["proven"] or not len(frozen):
        return None
    sample = sample_rows(aligned.table)
    busiest = np.argsort(-(take_columns(sample, frozen) != 0).sum(axis=0), kind="stable")
    columns = np.sort(frozen[busiest[:_MOST_COLUMNS]])
    steps, low = np.array([_step(values) for values in columns_of(sample, columns.tolist()).values()]).T
    high = np.where(aligned.table.zero_one[columns], 1.0, np.inf)
    # The frozen columns become free of charge, so that `apply` recomputes what follows from them.
    moving = np.isin(np.arange(len(problem.threat.names)), columns)
    thawed = replace(problem, threat=replace(problem.threat, increase=moving, decrease=moving))

    X = _proven_sample(problem, parts, summary)
    moves = [
        _best_moves(thawed, X, np.arange(X.shape[0])[block], columns, steps, (low, high))
        for block in blocks(X.shape[0], 2 * len(columns) * X.shape[1])
    ]
    edited, scores, row, column = map(join_rows, zip(*moves, strict=True))
    broken = scores <= problem.threshold
    again = np.flatnonzero(~broken)
    if len(again):
        brief = replace(problem, effort=_EFFORT * problem.effort)
        try:
            found = run(brief, plan(brief), edited[again], aligned.options.jobs, no_progress)
        except NotLowerable:
            # The converted model need only be faithful on rows that the rules allow.
            return None
        broken[again] = found.upper <= problem.budget
    # A row that falls to a step either way counts once.
    counts = Counter(np.unique(np.c_[row, column][broken], axis=0)[:, 1].tolist())
    listed = [
        ReliedColumn(name=problem.threat.names[k], step=float(steps[columns == k][0]), broken=count)
        for k, count in counts.most_common(_MOST_LISTED)
    ]
    return Reliance(rows=X.shape[0], broken=len(np.unique(row[broken])), columns=listed)


def _frozen_inputs(problem: Problem, aligned: AlignedModel) -> Ints:
    """The frozen columns that the model reads, directly or through formulas. Text has no small step."""
    threat, table = problem.threat, aligned.table
    if not threat.frozen.any():
        return np.empty(0, np.int64)
    text = {indicator(name, value) for name, values in table.categories.items() for value in values}
    read = np.array(sorted(threat.with_inputs(aligned.source.tolist())), np.int64)
    return np.array([k for k in read[threat.frozen[read]] if threat.names[k] not in text], np.int64)


def _step(values: Floats) -> tuple[float, float]:
    """A small step for a column with these values, and the least value that it may step to."""
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    step = float(f"{_STEP * spread(values):.1g}")
    return max(step, 1.0) if (values == values.round()).all() else step, 0.0 if values.min() >= 0 else -np.inf


def _proven_sample(problem: Problem, parts: Spool[Part], summary: AuditSummary) -> Matrix:
    """A seeded sample of the proven rows, which does not depend on how they are cut into parts."""
    size = min(int(np.clip(_SHARE * summary["detected"], _FEWEST, _MOST)), summary["proven"])
    wanted = np.sort(np.random.default_rng(problem.seed).choice(summary["proven"], size, replace=False))
    rows = []
    for part in parts:
        proven = np.flatnonzero(part.statuses(problem.budget) == STATUSES.index("proven"))
        rows.append(part.chunk.X[proven[wanted[(wanted >= 0) & (wanted < len(proven))]]])
        wanted = wanted - len(proven)
    return join_rows(rows)


def _best_moves(
    thawed: Problem, X: Matrix, rows: Ints, columns: Ints, steps: Floats, ends: tuple[Floats, Floats]
) -> tuple[Matrix, Floats, Ints, Ints]:
    """The few steps that lower each row's score most: the edited row, its score, its row and its column."""
    values = to_dense(take_columns(X[rows], columns))[:, None] + np.array([steps, -steps])
    row, way, place = np.nonzero((ends[0] <= values) & (values <= ends[1]))
    moves = Proposals(rows[row], np.arange(len(row) + 1), columns[place], values[row, way, place])
    applied = apply(thawed.threat, X, moves)
    scores = thawed.score(applied.X)
    order = np.lexsort((scores, row))
    order = order[(applied.valid & (scores < thawed.score(X[rows])[row]))[order]]
    best = order[np.arange(len(order)) - np.searchsorted(row[order], row[order]) < _TRIES]
    return applied.X[best], scores[best], moves.row[best], moves.column[best]
