"""Searching in two stages, where a few free columns each move dozens of derived ones.

Recomputing those formulas takes nearly all of a row's work. So such *hub* columns are set first, to their
recorded values or to a sample, and the other columns are then searched without the formulas. The search with
the recorded values is that of the rules without the hubs, so allowing them never loses its evasions.
Nothing here bears on a proof.
"""

from dataclasses import replace

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix, take_columns, to_dense
from redan.models.forms import Lowered
from redan.rules.edits import Proposals, apply
from redan.rules.threat import Threat
from redan.search.problem import Problem, Search

# A hub moves more derived columns than this.
_MANY_DERIVED = 32
# The shares of the budget to spend on the hubs, and the samples of which the best is kept at each.
_SHARES = (0.1, 0.25, 0.5, 0.8)
_SAMPLES = 32


def find_hubs(threat: Threat) -> Bools:
    """The free columns that move many derived ones."""
    sources: dict[int, set[int]] = {}
    moved = np.zeros(len(threat.names), int)
    for column, formula in threat.derived:
        sources[column] = set().union(*(sources.get(read, {read}) for read in formula.columns()))
        moved[list(sources[column])] += 1
    return threat.free & (moved > _MANY_DERIVED)


def freeze(threat: Threat, columns: Bools) -> Threat:
    """The threat without edits to these columns, and without the formulas that only they move."""
    frozen = replace(threat, increase=threat.increase & ~columns, decrease=threat.decrease & ~columns)
    movable = frozen.movable
    return replace(frozen, derived=tuple(entry for entry in threat.derived if movable[entry[0]]))


def search_from_samples(
    problem: Problem, lowered: Lowered, hubs: Bools, search_rest: Search, X: Matrix
) -> Proposals:
    """Evasions that set the hubs to the lowest-scoring of some random values, and then search the rest."""
    threat = problem.threat
    columns = np.flatnonzero(hubs)
    count = len(_SHARES) * _SAMPLES
    changes = _random_changes(threat, hubs, problem.budget, np.random.default_rng(problem.seed))
    found = [Proposals.none()]
    for row, old in enumerate(to_dense(take_columns(X, columns))):
        values = np.where(threat.integer[columns], np.round(old + changes), old + changes)
        values = np.clip(values, threat.low[columns], threat.high[columns])
        # A cell that is missing stays so.
        known = np.isfinite(old)
        start = known.sum() * np.arange(count + 1)
        samples = Proposals(
            np.full(count, row), start, np.tile(columns[known], count), values[:, known].ravel()
        )
        applied = apply(threat, X, samples)
        scores = np.where(applied.valid, lowered.score(applied.X), np.inf).reshape(len(_SHARES), _SAMPLES)
        best = np.arange(0, count, _SAMPLES) + scores.argmin(axis=1)
        rest = search_rest(applied.X[best]).proposals
        enough = best[scores.ravel()[best] <= problem.threshold]
        found += [samples.take(enough), _combined(samples.take(best[rest.row]), rest)]
    return Proposals.joined(*found)


def _random_changes(threat: Threat, hubs: Bools, budget: float, rng: np.random.Generator) -> Floats:
    """_SAMPLES changes to the hubs for each of _SHARES of the budget. Most are mainly to one column."""
    caps = budget * np.repeat(_SHARES, _SAMPLES)[:, None]
    costs = threat.costs(hubs)
    changes = np.nan_to_num(costs.reach(caps), posinf=1.0) * rng.random((len(caps), hubs.sum())) ** 3
    rises = threat.increase[hubs] & (~threat.decrease[hubs] | (rng.random(changes.shape) < 0.5))
    spent = costs.of_edits(changes)[:, None]
    return changes * np.where(rises, 1, -1) * np.divide(caps, spent, out=np.ones_like(caps), where=spent > 0)


def _combined(first: Proposals, second: Proposals) -> Proposals:
    """Each candidate of `first` with the edits of the same candidate of `second`, to other columns."""
    order = np.argsort(np.concatenate([first.owner, second.owner]), kind="stable")
    both = Proposals.joined(first, second)
    return Proposals(first.row, first.start + second.start, both.column[order], both.value[order])
