"""The search of a linear model or a network on binned columns, as a choice among the bins within reach.

Boxes let every column change its bin at once, though the budget pays for only a few. So each row is restated
with a 0/1 column for each other bin, priced as the cheapest move into it, and at most one for each column.
The rules' own constraints are left out. That only frees the attacker, so proofs stay sound.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, to_dense
from redan.models.forms import Dense, Form, Linear, Lowered, Preprocessed
from redan.models.forms.substitution import Substitution
from redan.rules.edits import Proposals
from redan.rules.expressions import Constraint, Expression, sum_of
from redan.rules.threat import COST_MARGIN, Threat
from redan.search.problem import Findings, Problem, Search
from redan.search.stage_formulas import jumps_of

# With fewer free columns than this, boxes do better.
_MANY_COLUMNS = 8


@dataclass(frozen=True)
class Bins:
    """The free columns' bins: `column` is from `low` to `high`. No input of the model changes within one."""

    column: Ints
    low: Floats
    high: Floats
    # The library's inputs are off by this share of their size, and this much.
    relative_error: float
    absolute_error: float

    @classmethod
    def of(cls, problem: Problem) -> Self | None:
        """None unless the model reads many free columns, and those only through tables of level steps."""
        threat, form = problem.threat, problem.lowered and problem.lowered.form
        if not isinstance(form, Preprocessed) or not isinstance(form.inner, Linear | Dense):
            return None
        cuts: dict[int, Floats] = {}
        is_steady = (form.source < 0) | ~threat.movable[form.source]
        for stage in form.stages:
            argument = stage.arguments[0]
            terms = argument.weights.tocsc()
            copies = (np.diff(terms.indptr) == 1).all() and (terms.data == 1).all()
            if not (copies and replace(stage, tables=()).keeps_zeros) or stage.norm:
                return None
            for table, feature in zip(stage.tables * stage.width, terms.indices, strict=False):
                jumps = jumps_of(table)
                if jumps is None or argument.error or feature >= len(form.source):
                    return None
                source = int(form.source[feature])
                cuts[source] = np.union1d(cuts.get(source, []), table.xs[jumps])
            is_steady = np.r_[is_steady, is_steady[terms.indices] | bool(stage.tables)]
        free = [column for column in cuts if column >= 0 and threat.free[column]]
        if threat.derived or len(free) < _MANY_COLUMNS or not is_steady[form.inputs].all():
            return None
        column = np.repeat(free, [len(cuts[each]) + 1 for each in free])
        low = np.concatenate([np.r_[-np.inf, np.nextafter(cuts[each], np.inf)] for each in free])
        high = np.concatenate([np.r_[cuts[each], np.inf] for each in free])
        relative = np.prod([(1 + stage.error) * (1 + stage.arguments[0].error) for stage in form.stages])
        absolute = relative * sum(stage.absolute_error.max(initial=0) for stage in form.stages)
        return cls(column, low, high, 2 * float(relative - 1), float(absolute))

    def moves(self, threat: Threat, row: Floats, budget: float) -> tuple[Ints, Floats, Floats]:
        """The column, value and cost of the cheapest edit into each other bin that the budget pays for."""
        column, old = self.column, row[self.column]
        low, high = np.maximum(self.low, threat.low[column]), np.minimum(self.high, threat.high[column])
        is_whole = threat.integer[column]
        low, high = np.where(is_whole, np.ceil(low), low), np.where(is_whole, np.floor(high), high)
        value = np.clip(old, low, high)
        cost = threat.costs(column).of_columns(value - old)
        allowed = np.where(value > old, threat.increase[column], threat.decrease[column]) & (low <= high)
        kept = allowed & ((old < self.low) | (old > self.high)) & (cost <= budget * COST_MARGIN)
        return column[kept], value[kept], cost[kept]


class BinSearch:
    """`plan` gives the search of each row's restated problem."""

    name = "bin-search"
    batch = 16
    elastic = True

    def __init__(self, problem: Problem, bins: Bins, plan: Callable[[Problem], Search]) -> None:
        assert problem.lowered is not None
        self._problem, self._lowered, self._bins, self._plan = problem, problem.lowered, bins, plan

    def __call__(self, X: Matrix) -> Findings:
        lower, found = np.zeros(X.shape[0]), [Proposals.none()]
        for i, row in enumerate(to_dense(X)):
            if not np.isfinite(row[self._bins.column]).all():
                continue
            column, value, cost = self._bins.moves(self._problem.threat, row, self._problem.budget)
            if not len(column) or (form := self._over_moves(row, column, value)) is None:
                continue
            lowered = Lowered(form, self._lowered.link)
            threat = _one_move_a_column(self._problem.threat, column, cost)
            score = partial(_least_score, lowered)
            search = self._plan(replace(self._problem, threat=threat, lowered=lowered, score=score))
            findings = search(np.zeros((1, len(column))))
            # The moves say nothing of edits beyond the budget.
            lower[i] = min(findings.lower[0], max(self._problem.budget * COST_MARGIN, 1e-300))
            made = findings.proposals
            found.append(Proposals(made.row + i, made.start, column[made.column], value[made.column]))
        return Findings(lower, Proposals.joined(*found))

    def _over_moves(self, row: Floats, column: Ints, value: Floats) -> Form | None:
        """The model as a function of which moves are made. None if one of its inputs is missing."""
        form = self._lowered.form
        assert isinstance(form, Preprocessed)
        rows = np.tile(row, (1 + len(column), 1))
        rows[1 + np.arange(len(column)), column] = value
        inputs = form.features(self._lowered.filled(rows))[:, form.inputs]
        if not np.isfinite(inputs).all():
            return None
        count = len(form.inputs)
        error = self._bins.relative_error * np.abs(inputs).max(axis=0) + self._bins.absolute_error
        around = Substitution(count, np.arange(count), np.ones(count), inputs[0], np.full(count, -1), error)
        inner = around.into(form.inner)
        assert isinstance(inner, Linear | Dense)
        first, *rest = inner.layers if isinstance(inner, Dense) else (inner.layer,)
        changes = inputs[1:] - inputs[0]
        first = replace(first, weights=changes @ first.weights, gross=np.abs(changes) @ first.sizes)
        return (
            replace(inner, layers=(first, *rest)) if isinstance(inner, Dense) else replace(inner, layer=first)
        )


def _least_score(lowered: Lowered, X: Matrix) -> Floats:
    """What stands for the model's own score, on which enumeration rests. Rounding counts for the attacker."""
    return lowered.score_range(X)[0]


def _one_move_a_column(threat: Threat, column: Ints, cost: Floats) -> Threat:
    """The rules over moves, each of which is a 0/1 column."""
    groups = (np.flatnonzero(column == each).tolist() for each in np.unique(column))
    sums = [sum_of([Expression("column", column=k) for k in group]) for group in groups if len(group) > 1]
    yes, one = np.ones(len(cost), bool), Expression("number", number=1.0)
    return Threat(
        names=tuple(f"move {k}" for k in range(len(cost))),
        combine=threat.combine,
        increase=yes,
        decrease=~yes,
        price=cost,
        binary=yes,
        integer=yes,
        low=0.0 * yes,
        high=1.0 * yes,
        constraints=tuple(Constraint("one move a column", total, "<=", one) for total in sums),
    )
