"""The search of trees with linear leaves, through plain trees that lie below and above them near each row.

Within the box that a row's budget can reach, each leaf is its value at the point nearest to the row, plus one
term for each column that can move. Each term is bounded by a staircase, in a copy of its tree. The sum under
all the terms gives the proof, and the sum over them gives evasions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, to_dense
from redan.models.forms import Blend, Forest, Form, LinearForest
from redan.models.trees import Nodes, Tree, just_below, step_tree
from redan.rules.threat import COST_MARGIN
from redan.search.boxes.reach import reach
from redan.search.problem import EvasionCollector, Findings, Problem, Search

# A staircase has this many steps on each side of the row's own value. They widen with the distance from it.
_STEPS = 16
_BELOW, _ABOVE = -1, 1
# A staircase over cells beyond this size would prove nothing, and might overflow.
_LARGEST_CELL = 1e30


@dataclass(frozen=True)
class _Surroundings:
    """By column: the ends of what a row's budget can reach, and its own value. NaN if it may be missing."""

    low: Floats
    high: Floats
    own: Floats
    is_whole: Bools

    def steps(self, column: int) -> tuple[Floats, Floats, Floats]:
        """The cuts of a column's staircases, and the least and the greatest value on each step."""
        low, high, own = self.low[column], self.high[column], self.own[column]
        shares = (np.arange(_STEPS) / _STEPS) ** 2
        cuts = np.concatenate([just_below(own + (low - own) * shares), own + (high - own) * shares])
        cuts = np.unique(np.floor(cuts) if self.is_whole[column] else cuts)
        cuts = cuts[(low <= cuts) & (cuts < high)]
        after = cuts + 1 if self.is_whole[column] else cuts
        return cuts, np.append(low, after), np.append(cuts, high)


def _members(form: Form) -> list[Form]:
    return [member.form for member in form.members] if isinstance(form, Blend) else [form]


class EnvelopeSearch:
    """For a `LinearForest`, or a blend that has some. `plan` gives the search of each row's plain trees."""

    name = "envelope-search"
    batch = 4
    # A row that has no envelope is searched by its scores.
    elastic = False

    def __init__(self, problem: Problem, plan: Callable[[Problem], Search]) -> None:
        assert problem.lowered is not None
        self._problem, self._lowered, self._plan = problem, problem.lowered, plan
        self._envelopes = [
            _Envelopes(form) if isinstance(form, LinearForest) else None
            for form in _members(problem.lowered.form)
        ]
        self._read = np.unique(np.concatenate([each.model.reads.indices for each in self._envelopes if each]))

    def __call__(self, X: Matrix) -> Findings:
        problem = self._problem
        evasions = EvasionCollector(problem, X)
        sampling = self._plan(replace(problem, lowered=None))
        lower = np.zeros(X.shape[0])
        for row in np.arange(X.shape[0])[:, None]:
            near = self._surroundings(X[row])
            if near is None:
                lower[row] = evasions.run(sampling, row)
                continue
            # The envelopes say nothing of edits beyond the budget.
            bound = evasions.run(self._search(near, _BELOW), row)
            lower[row] = np.minimum(bound, max(problem.budget * COST_MARGIN, 1e-300))
            if lower[row] <= problem.budget and evasions.upper[row] > lower[row]:
                evasions.run(self._search(near, _ABOVE), row)
            if lower[row] <= problem.budget < evasions.upper[row]:
                evasions.run(sampling, row)
        return Findings(lower, evasions.proposals())

    def _surroundings(self, row: Matrix) -> _Surroundings | None:
        """None if a cell that some leaf reads has no bounds, or may or may not be missing."""
        threat = self._problem.threat
        box = reach(threat, row, self._problem.budget)
        has_number = box.low <= box.high
        if (has_number & (box.missing | ~(box.size < _LARGEST_CELL)))[0, self._read].any():
            return None
        ends = (np.where(has_number & ~box.missing, end, np.nan) for end in (box.low, box.high))
        low, high = (self._lowered.filled(end)[0] for end in ends)
        low[(has_number & box.missing)[0]] = high[(has_number & box.missing)[0]] = np.nan
        own = np.clip(np.nan_to_num(to_dense(row)[0]), low, high)
        return _Surroundings(low, high, own, is_whole=threat.free & threat.integer & (own == np.floor(own)))

    def _search(self, near: _Surroundings, side: int) -> Search:
        form = self._lowered.form
        pairs = zip(_members(form), self._envelopes, strict=True)
        forms = [envelopes.forest(near, side) if envelopes else member for member, envelopes in pairs]
        if isinstance(form, Blend):
            members = tuple(
                replace(member, form=plain) for member, plain in zip(form.members, forms, strict=True)
            )
            forms = [replace(form, members=members)]
        return self._plan(replace(self._problem, lowered=replace(self._lowered, form=forms[0])))


class _Envelopes:
    """The plain forests below and above one model."""

    def __init__(self, model: LinearForest) -> None:
        self.model = model
        trees = model.trees
        self._columns = np.union1d(trees.used, model.reads.indices)
        # Nodes by those columns: a box around the numbers with which a row can reach the node.
        self._low = np.full((len(trees.feature), len(self._columns)), np.inf)
        self._high = -self._low
        self._low[trees.roots], self._high[trees.roots] = -np.inf, np.inf
        for node in np.flatnonzero(trees.feature >= 0):
            column, cut = np.searchsorted(self._columns, trees.feature[node]), trees.threshold[node]
            low, high = self._low[node].copy(), self._high[node].copy()
            low[column], high[column] = max(low[column], np.nextafter(cut, np.inf)), min(high[column], cut)
            for child, box in (
                (trees.left[node], (self._low[node], high)),
                (trees.right[node], (low, self._high[node])),
            ):
                self._low[child] = np.minimum(self._low[child], box[0])
                self._high[child] = np.maximum(self._high[child], box[1])

    def forest(self, near: _Surroundings, side: int) -> Forest:
        """Trees whose sum is on that side of the library's margin, for every row of the surroundings."""
        model, columns = self.model, self._columns
        # NaN rules out no node.
        low, high = np.maximum(self._low, near.low[columns]), np.minimum(self._high, near.high[columns])
        is_reached = ~(low > high).any(axis=1)
        nodes = Nodes.from_forest(model.trees)
        leaves = np.flatnonzero(is_reached & (nodes.left < 0))
        nodes.left[~is_reached] = -1
        units, low, high = nodes.value[leaves].astype(np.int64), low[leaves], high[leaves]
        layer = model.leaves.layer
        reads_gap = (model.reads @ np.isnan(near.own))[units] > 0
        slopes = np.where(reads_gap[:, None], 0.0, layer.weights[np.ix_(columns, units)].T)
        nearest = np.where(slopes != 0, np.clip(near.own[columns], low, high), 0.0)
        values = np.where(
            reads_gap, model.if_missing[units], (slopes * nearest).sum(axis=1) + layer.bias[units]
        )
        sizes = np.minimum(np.nan_to_num(np.maximum(-near.low, near.high)), _LARGEST_CELL)
        nodes.value[:] = 0
        parts = [replace(nodes, value=nodes.value.copy())]
        parts[0].value[leaves] = values + side * model.leaf_errors(sizes[None])[0, units]
        is_term = (slopes != 0) & (low < high)
        for k in np.flatnonzero(is_term.any(axis=0)):
            at = is_term[:, k]
            cuts, least, most = near.steps(columns[k])
            ends = np.where(side * slopes[at, k, None] > 0, most, least).clip(
                low[at, k, None], high[at, k, None]
            )
            heights = slopes[at, k, None] * (ends - nearest[at, k, None])
            parts.append(_with_staircases(nodes, leaves[at], columns[k], cuts, heights))
        return Nodes.joined(parts).forest(model.width)


def _with_staircases(nodes: Nodes, leaves: Ints, column: int, cuts: Floats, heights: Floats) -> Nodes:
    """The trees that have these leaves, each of which leads to its row of `heights` between the cuts."""
    stairs = step_tree(column, cuts, np.arange(len(cuts) + 1.0))
    starts = len(nodes.left) + len(stairs.left) * np.arange(len(leaves))
    left, right = (
        np.where(stairs.left < 0, -1, child + starts[:, None]).ravel()
        for child in (stairs.left, stairs.right)
    )
    feature, threshold, missing_left = (np.tile(array, len(leaves)) for array in stairs[:3])
    values = heights[:, stairs.value.astype(np.int64)].ravel()
    grown = nodes.extended(Tree(feature, threshold, missing_left, left, right, values))
    grown.feature[leaves] = column
    grown.left[leaves] = grown.right[leaves] = starts
    return replace(grown, roots=nodes.roots[np.unique(np.searchsorted(nodes.roots, leaves, "right") - 1)])
