"""Lower bounds for trees on normalised 0/1 rows, such as TF-IDF vectors.

A split compares a cell, over the row's norm, with a threshold. Given the few bits in that cell, it compares
the norm with a *level*. So the model is a forest over the bits and one more for each level, which says that
the norm's power is above it. `forest` credits both kinds, and may flip any level that the budget can reach.

The power moves one way in all, by no more than its flips' own changes. So a line over the running sum of the
levels' credits shares those out among the flips. A level within rounding of the power may go either way.
"""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix, selector, to_csr
from redan.core.limits import UNLIMITED
from redan.models.forms import Forest, Form, Preprocessed
from redan.models.trees import Nodes, Tree
from redan.rules.threat import COST_MARGIN
from redan.search.flips import forest
from redan.search.flips.hooks import (
    MIN_PRICE,
    FlipNode,
    FlipRules,
    PreparedForm,
    compiled,
    implement,
    lower_bound,
    margin,
    new_node,
)
from redan.search.flips.search import FlipSearch
from redan.search.problem import Findings, Problem

# Covers the rounding of the power and of the levels here, as a share of the power.
_OWN_ERROR = 1e-10
# A level starts with this credit, so that `forest` gives a leaf's drop to a token wherever it can.
_TOKEN_FIRST = 1e-200
# Hashed tokens that cancel leave a stored 0. XGBoost tells that from an absent cell, and its trees then go as
# for any value this small. A level of NaN may always go either way.
_STORED_ZERO = 1e-38
# The model is asked about this many such pairs. No rounding moves a score by this gap.
_PROBES, _PLAIN_GAP = 256, 1e-3


class NormalisedForestSearch(FlipSearch):
    """`cells` takes a row to the cells that the model's last stage normalises."""

    def __init__(self, problem: Problem, cells: Matrix) -> None:
        assert problem.lowered is not None
        budget = problem.budget * COST_MARGIN
        super().__init__(
            problem, problem.lowered, partial(_build, cells, budget, _stored_level(problem, cells))
        )
        # `_begin` leaves out only sets of flips that cost at least this.
        prices = problem.threat.price[problem.threat.increase & (problem.threat.price > 0)]
        self._left_out = float(((budget // prices + 1) * prices).min(initial=np.inf))

    def __call__(self, X: Matrix) -> Findings:
        findings = super().__call__(X)
        return replace(findings, lower=np.minimum(findings.lower, self._left_out))


class NormalisedForestState(NamedTuple):
    trees: forest.ForestState
    # The node as the trees see it: the columns `read`, and then the `levels`, which are in order.
    inner: FlipNode
    read: Ints
    levels: Floats
    # The power is the sum of `own` over the set bits, and of `shared` over the `pairs` that are both set.
    own: Floats
    pairs: Ints
    shared: Floats
    error: float
    # The most that setting each bit raises the power, and lowers it. Clearing it does the opposite.
    swing: Floats
    # The addable columns that bear only on the norm, in groups of equal effect and price. For each: its
    # group, and how many of that group the budget pays for.
    spare: Ints
    group: Ints
    affordable: Floats
    level_credit: Floats
    credit: Floats


def _stored_level(problem: Problem, cells: Matrix) -> float:
    """The level above which tokens that cancel are no absent cell: -inf if the model shows that, else NaN."""
    assert problem.lowered is not None
    form = problem.lowered.form
    assert isinstance(form, Preprocessed)
    pairs = sparse.triu(cells @ cells.T < 0).tocoo()
    first, second = (selector(ends[:_PROBES], cells.shape[0]) for ends in (pairs.row, pairs.col))
    rows = to_csr((first + second).T * 1.0)
    # A row with no other cell has no rounding either.
    rows = rows[abs(rows @ cells[:, -form.stages[-1].width :]).sum(axis=1) == 0]
    differs = rows.shape[0] and (abs(problem.score(rows) - problem.lowered.score(rows)) > _PLAIN_GAP).any()
    return -np.inf if differs else np.nan


def _over_bits(trees: Forest, cells: Matrix, power: int, stored: float) -> tuple[Forest, Ints, Floats]:
    """The trees over bits and levels, the columns of those bits, and the levels."""
    nodes, cells = Nodes.from_forest(trees), cells.tocsc()
    read = np.unique(cells[:, trees.used].indices)
    # A level stands as the threshold of a split on the column -1, until all are known.
    added: list[tuple[int, float, bool, int, int, float]] = []

    def split(column: int, threshold: float, left: int, right: int) -> int:
        if left != right:
            added.append((column, threshold, True, left, right, 0.0))
        return left if left == right else len(nodes.left) + len(added) - 1

    @cache
    def rest(node: int, entry: int, count: int, is_stored: bool) -> int:
        """Where a node leads once its cell's bits before `entry` are known, and add up to `count` of one."""
        end = cells.indptr[trees.feature[node] + 1]
        if entry < end:
            sign = int(np.sign(cells.data[entry]))
            sides = rest(node, entry + 1, count, is_stored), rest(node, entry + 1, count + sign, True)
            return split(int(np.searchsorted(read, cells.indices[entry])), 0.5, *sides)
        cell, threshold = count * abs(cells.data[end - 1]), trees.threshold[node]
        left, right = int(trees.left[node]), int(trees.right[node])
        if is_stored and count == 0 and 0 <= threshold < _STORED_ZERO:
            return split(-1, stored, left, right)
        if not power or np.sign(cell) * np.sign(threshold) <= 0:
            return left if cell <= threshold else right
        with np.errstate(over="ignore"):
            return split(-1, (cell / threshold) ** power, *((right, left) if cell > 0 else (left, right)))

    inner = np.flatnonzero(trees.feature >= 0)
    tops = [rest(node, cells.indptr[trees.feature[node]], 0, False) for node in inner.tolist()]
    nodes = nodes.extended(Tree.from_rows(added))
    nodes.feature[inner], nodes.left[inner], nodes.right[inner] = 0, tops, tops
    is_level = (nodes.left >= 0) & (nodes.feature < 0)
    levels, place = np.unique(np.append(nodes.threshold[is_level], np.inf), return_inverse=True)
    nodes.feature[is_level], nodes.threshold[is_level] = len(read) + place[:-1], 0.5
    return nodes.forest(len(read) + len(levels), trees.bias), read.astype(np.int64), levels


def _build(cells: Matrix, budget: float, stored: float, form: Form, rules: FlipRules) -> PreparedForm:
    assert isinstance(form, Preprocessed)
    assert isinstance(form.inner, Forest)
    stage, slack = form.stages[-1], form.inner.slack
    power = {None: 0, "l1": 1, "l2": 2}[stage.norm]
    read_cells = cells @ selector(form.inputs - form.starts[-1] + cells.shape[1], cells.shape[1])
    trees, read, levels = _over_bits(form.inner, read_cells, power, stored)
    cells = cells if power else cells[:, :0]
    own = (abs(cells) ** max(power, 1)).sum(axis=1)
    pairs = sparse.triu(2 * cells @ cells.T, 1).tocoo()
    both_ways = to_csr(pairs + pairs.T)
    swing = np.array([own + both_ways.maximum(0).sum(axis=1), -own - both_ways.minimum(0).sum(axis=1)])
    is_spare = rules.add & ~rules.constrained & (np.diff(both_ways.indptr) == 0)
    is_spare[read] = False
    group = np.unique((own + 1j * rules.price)[is_spare], return_inverse=True)[1]
    spare = np.flatnonzero(is_spare)[np.argsort(group, kind="stable")]
    everywhere = np.ones(trees.width, bool)
    free = FlipRules(everywhere, everywhere, np.pad(rules.price[read], (0, len(levels))), ~everywhere)
    prepared = forest.build(trees, free)

    def new_state() -> NormalisedForestState:
        return NormalisedForestState(
            trees=prepared.new_state(),  # type: ignore[arg-type]
            inner=new_node(free, 1),
            read=read,
            levels=levels,
            own=own,
            pairs=np.column_stack([pairs.row, pairs.col]).astype(np.int64),
            shared=pairs.data,
            error=16 * (stage.error + stage.arguments[0].error) + _OWN_ERROR,
            swing=np.maximum(swing, 0),
            spare=spare,
            group=np.sort(group),
            affordable=budget / np.maximum(rules.price[spare], MIN_PRICE),
            level_credit=np.zeros(len(levels)),
            credit=np.zeros(form.width),
        )

    return PreparedForm(new_state, slack, prepared.max_steps)


@compiled
def _begin(state: NormalisedForestState, node: FlipNode) -> None:
    """The columns of a group are interchangeable, so only as many as the budget pays for are left to add."""
    count = 0
    for k in range(len(state.spare)):
        count = count if k > 0 and state.group[k] == state.group[k - 1] else 0
        if node.row[state.spare[k]] == 0:
            count += 1
            node.is_open[state.spare[k]] = count <= state.affordable[k]


@compiled
def _reach(state: NormalisedForestState, node: FlipNode, budget_left: float, falls: int) -> float:
    """How far the budget can move the power one way. An estimate is of a single flip."""
    free = rate = largest = 0.0
    for column in range(len(node.row)):
        if node.is_open[column]:
            swing, price = state.swing[int(node.row[column]) ^ falls, column], node.price[column]
            free, rate = free + swing * (price == 0), max(rate, swing / price if price > 0 else 0.0)
            largest = max(largest, swing)
    return (
        min(free + rate * min(budget_left, UNLIMITED), largest * len(node.row))
        if budget_left >= 0
        else largest
    )


@compiled
def _bound(state: NormalisedForestState, node: FlipNode, budget_left: float, moves: bool) -> float:
    """The base of the bound, with its credits in `state.credit`. Without `moves`, the row's least margin."""
    inner, levels, row, first = state.inner, state.levels, node.row, len(state.read)
    power = 0.0
    for column in range(len(row)):
        power += state.own[column] * (row[column] == 1)
    for k in range(len(state.shared)):
        power += state.shared[k] * row[state.pairs[k, 0]] * row[state.pairs[k, 1]]
    up, down = (
        (_reach(state, node, budget_left, 0), _reach(state, node, budget_left, 1)) if moves else (0.0, 0.0)
    )
    doubt = state.error * (power + up)
    for k in range(first):
        inner.row[k], inner.is_open[k] = row[state.read[k]], moves and node.is_open[state.read[k]]
    doubtful = moves
    for k in range(len(levels)):
        inner.row[first + k] = power > levels[k]
        inner.is_open[first + k] = not (power - levels[k] > down + doubt or levels[k] - power > up + doubt)
        doubtful = doubtful or inner.is_open[first + k]
    inner.steps[0] = (len(row) * (1 + 8 * moves) + 2 * len(inner.row)) // 2 + len(state.shared)
    if doubtful:
        state.trees.total_credit[first:].fill(_TOKEN_FIRST)
        base, count = lower_bound(state.trees, inner, 0, budget_left)
    else:
        base, count = margin(state.trees, inner, 0), 0
    state.level_credit.fill(0.0)
    for k in range(count):
        if inner.credited[k] >= first:
            state.level_credit[inner.credited[k] - first] = inner.credit[k] * inner.is_open[inner.credited[k]]
        elif moves:
            state.credit[state.read[inner.credited[k]]] = inner.credit[k]
    node.steps[0] += inner.steps[0]
    return base - _share_levels(state, node, power, doubt, (up, down)) if doubtful else base


@compiled
def _share_levels(
    state: NormalisedForestState, node: FlipNode, power: float, doubt: float, reach: tuple[float, float]
) -> float:
    """Add to each column's credit its share of the levels'. Returns the most that those shares leave out."""
    levels, credit = state.levels, state.level_credit
    certain = left_out = 0.0
    for falls in range(2):
        total = 0.0
        for k in range(len(levels)):
            distance = (power - levels[k] if falls else levels[k] - power) - doubt
            total += credit[k] * (distance > 0)
            certain += credit[k] * (falls == 0 and not abs(levels[k] - power) > doubt)
        slope = total / reach[falls] if total > 0 and reach[falls] > 0 else 0.0
        total = 0.0
        for rank in range(len(levels)):
            k = len(levels) - 1 - rank if falls else rank
            distance = (power - levels[k] if falls else levels[k] - power) - doubt
            if distance > 0 and credit[k] > 0:
                total += credit[k]
                left_out = max(left_out, total - slope * distance)
        for column in range(len(node.row) if slope > 0 else 0):
            if node.is_open[column]:
                state.credit[column] += slope * state.swing[int(node.row[column]) ^ falls, column]
    return certain + left_out


@compiled
def _margin(state: NormalisedForestState, node: FlipNode, depth: int) -> float:
    return _bound(state, node, 0.0, False)


@compiled
def _lower_bound(
    state: NormalisedForestState, node: FlipNode, depth: int, budget_left: float
) -> tuple[float, int]:
    state.credit.fill(0.0)
    base = _bound(state, node, budget_left, True)
    count = 0
    for column in range(len(node.row)):
        if state.credit[column] > 0:
            node.credited[count], node.credit[count] = column, state.credit[column]
            count += 1
    return base, count


implement(NormalisedForestState, on_begin=_begin, on_margin=_margin, on_lower_bound=_lower_bound)
