"""Applying edits to rows: whether the rules allow them, what follows from them, and what they cost."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, cells_at, take_columns, to_dense, with_cells
from redan.rules.expressions import Constraint, Expression, RangeShare
from redan.rules.threat import Threat, settle


@dataclass(frozen=True)
class Proposals:
    """Candidate evasions, any number for each row. Only the referee can accept one.

    Candidate i belongs to row `row[i]` of the batch, and sets `column[k]` to `value[k]` for k in
    range(start[i], start[i + 1]). It lists free columns only: the referee derives the others.
    """

    row: Ints
    start: Ints
    column: Ints
    value: Floats

    @classmethod
    def none(cls) -> Self:
        """No candidates."""
        return cls(np.empty(0, np.int64), np.zeros(1, np.int64), np.empty(0, np.int64), np.empty(0))

    @classmethod
    def joined(cls, *parts: "Proposals") -> Self:
        """The candidates of all the parts, in order. Their rows must be of one batch."""
        sizes = np.concatenate([[0], *(np.diff(part.start) for part in parts)])
        row, column, value = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("row", "column", "value")
        )
        return cls(row, np.cumsum(sizes), column, value)

    @property
    def owner(self) -> Ints:
        """The candidate that each entry of `column` and `value` belongs to."""
        return np.repeat(np.arange(len(self.row)), np.diff(self.start))

    def take(self, candidates: Ints) -> "Proposals":
        """These candidates, in this order."""
        sizes = np.diff(self.start)[candidates]
        start = np.concatenate([[0], np.cumsum(sizes)])
        entries = np.arange(start[-1]) + np.repeat(self.start[candidates] - start[:-1], sizes)
        return Proposals(self.row[candidates], start, self.column[entries], self.value[entries])


@dataclass(frozen=True)
class Applied:
    """The result of `apply`. Each field has one row for each candidate."""

    # The edited rows. That of an invalid candidate is not to be scored.
    X: Matrix
    valid: Bools
    cost: Floats
    # The cells that differ from the original row, derived ones included.
    changes: Proposals


def apply(threat: Threat, X: Matrix, proposals: Proposals, range_share: RangeShare = lambda: 0.5) -> Applied:
    """Make each candidate's edits to a copy of its row of `X`, check them, and price them.

    `range_share` says where in its range each ranged column falls: by default, in the middle.
    """
    count = len(proposals.row)
    rows = X[proposals.row]
    edits = _CellEdits(proposals.owner, proposals.column, proposals.value)
    old = cells_at(rows, edits.owner, edits.column)
    moved = edits.value != old
    edits = edits.select(moved)
    valid, cost = _check_and_price(threat, edits, old[moved], count)
    edits = edits.select(valid[edits.owner])
    if threat.derived or threat.constraints:
        edits, consistent = _with_derived(threat, rows, edits, range_share)
        valid &= consistent
    owner, column, value = edits.select(np.lexsort((edits.column, edits.owner)))
    changes = Proposals(proposals.row, np.searchsorted(owner, np.arange(count + 1)), column, value)
    if not ((value == 0) | (value == 1)).all():
        rows = rows.astype(np.float64, copy=False)
    return Applied(X=with_cells(rows, owner, column, value), valid=valid, cost=settle(cost), changes=changes)


class _CellEdits(NamedTuple):
    """Candidate `owner[k]` sets `column[k]` to `value[k]`."""

    owner: Ints
    column: Ints
    value: Floats

    def select(self, index: Ints | Bools) -> "_CellEdits":
        return _CellEdits(self.owner[index], self.column[index], self.value[index])


def _check_and_price(threat: Threat, edits: _CellEdits, old: Floats, count: int) -> tuple[Bools, Floats]:
    """For each of `count` candidates, whether its columns' own rules allow its edits, and their cost."""
    owner, column, value = edits
    with np.errstate(invalid="ignore"):
        # Filling a missing 0/1 cell is one unit: up to 1, or down to 0.
        change = np.where(np.isnan(old) & threat.binary[column], 2 * value - 1, value - old)
        spent = threat.costs(column).of_columns(change)
    allowed = np.isfinite(change) & np.where(change > 0, threat.increase[column], threat.decrease[column])
    allowed &= _within_bounds(threat, column, value) & (~threat.integer[column] | (value == np.floor(value)))
    valid = np.ones(count, bool)
    valid[owner[~allowed]] = False
    # No candidate may set one cell twice.
    width = len(threat.names)
    cells = np.sort(owner * width + column)
    valid[cells[1:][cells[1:] == cells[:-1]] // width] = False
    cost = np.zeros(count)
    combine = np.maximum if threat.combine == "max" else np.add
    with np.errstate(over="ignore"):
        combine.at(cost, owner[allowed], spent[allowed] ** threat.exponent)
    return valid, cost ** (1 / threat.exponent)


def columns_of(X: Matrix, columns: Iterable[int]) -> dict[int, Floats]:
    """A dense copy of each of these columns."""
    ordered = sorted(columns)
    block = to_dense(take_columns(X, np.array(ordered, np.int64)))
    return dict(zip(ordered, block.T.copy(), strict=True))


def broken(threat: Threat, X: Matrix) -> Bools:
    """Rows by constraints: where a row breaks one unedited, so that it is not held to it."""
    cells = _involved(threat, X)
    held = [np.broadcast_to(rule.holds(cells.__getitem__), X.shape[0]) for rule in threat.constraints]
    return ~np.array(held, bool).reshape(len(held), X.shape[0]).T


def _within_bounds(threat: Threat, column: Ints | int, value: Floats) -> Bools:
    """Whether each value is within its column's `min` and `max`. A missing one is."""
    return ~(value < threat.low[column]) & ~(value > threat.high[column])


def _involved(threat: Threat, rows: Matrix) -> dict[int, Floats]:
    """A copy of each column that a formula or a constraint reads or writes."""
    columns = {column for column, _ in threat.derived}
    readers: list[Expression | Constraint] = [*threat.constraints, *(f for _, f in threat.derived)]
    for reader in readers:
        columns |= reader.columns() | reader.recalled()
    return columns_of(rows, columns)


def _with_derived(
    threat: Threat, rows: Matrix, edits: _CellEdits, range_share: RangeShare
) -> tuple[_CellEdits, Bools]:
    """The edits with the changes that follow in derived columns, and whether each row keeps the rules."""
    count = rows.shape[0]
    old = _involved(threat, rows)
    cells = {column: values.copy() for column, values in old.items()}
    changed = {column: np.zeros(count, bool) for column in cells}
    for column in cells.keys() & set(np.unique(edits.column).tolist()):
        own = edits.select(edits.column == column)
        cells[column][own.owner] = own.value
        changed[column][own.owner] = True
    valid = np.ones(count, bool)
    parts = [edits]
    memo: dict[int, Floats] = {}
    for column, formula in threat.derived:
        recomputed = np.any([np.zeros(count, bool), *(changed[read] for read in formula.columns())], axis=0)
        computed = formula.evaluate(cells.__getitem__, old.__getitem__, range_share, memo)
        new = np.where(recomputed, threat.as_recorded(column, computed), old[column])
        cells[column] = new
        changed[column] = (new != old[column]) & ~(np.isnan(new) & np.isnan(old[column]))
        valid &= ~changed[column] | ~np.isfinite(computed) | _within_bounds(threat, column, new)
        owners = np.flatnonzero(changed[column])
        parts.append(_CellEdits(owners, np.full(len(owners), column), new[owners]))
    for constraint, excused in zip(threat.constraints, broken(threat, rows).T, strict=True):
        valid &= excused | constraint.holds(cells.__getitem__, old.__getitem__)
    return _CellEdits(*(np.concatenate(field) for field in zip(*parts, strict=True))), valid
