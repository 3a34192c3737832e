"""Applying edits to rows: whether the rules allow them, what follows from them, and what they cost."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, cells_at, take_columns, to_dense, with_cells
from redan.rules.expressions import Constraint, Expression, Luck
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
        return cls(np.empty(0, np.int64), np.zeros(1, np.int64), np.empty(0, np.int64), np.empty(0))

    @classmethod
    def joined(cls, *parts: "Proposals") -> Self:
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
    """One row of each field for every candidate."""

    X: Matrix
    valid: Bools
    cost: Floats
    # The cells that differ from the original row, derived ones included.
    changes: Proposals


def apply(threat: Threat, X: Matrix, proposals: Proposals, luck: Luck = lambda: 0.5) -> Applied:
    """Make each candidate's edits to a copy of its row of `X`. Ranged columns fall where `luck` says."""
    count, rows = len(proposals.row), X[proposals.row]
    owner, column, value = proposals.owner, proposals.column, proposals.value
    old = cells_at(rows, owner, column)
    moved = value != old
    owner, column, value, old = owner[moved], column[moved], value[moved], old[moved]

    with np.errstate(invalid="ignore"):
        change = np.where(np.isnan(old) & threat.binary[column], 2 * value - 1, value - old)
        spent = threat.price[column] * np.abs(change)
    allowed = np.isfinite(change) & np.where(change > 0, threat.increase[column], threat.decrease[column])
    allowed &= _fits(threat, column, value) & (~threat.integer[column] | (value == np.floor(value)))
    valid = np.ones(count, bool)
    valid[owner[~allowed]] = False
    cell = np.sort(owner * X.shape[1] + column)
    valid[cell[1:][cell[1:] == cell[:-1]] // X.shape[1]] = False
    cost = np.zeros(count)
    (np.add if threat.combine == "sum" else np.maximum).at(cost, owner[allowed], spent[allowed])

    kept = valid[owner]
    owner, column, value = owner[kept], column[kept], value[kept]
    if threat.derived or threat.constraints:
        owner, column, value = _follow(threat, rows, owner, column, value, valid, luck)
    order = np.lexsort((column, owner))
    owner, column, value = owner[order], column[order], value[order]
    changes = Proposals(proposals.row, np.searchsorted(owner, np.arange(count + 1)), column, value)
    if not ((value == 0) | (value == 1)).all():
        rows = rows.astype(np.float64, copy=False)
    return Applied(with_cells(rows, owner, column, value), valid, settle(cost), changes)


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


def _fits(threat: Threat, column: Ints | int, value: Floats) -> Bools:
    return ~(value < threat.low[column]) & ~(value > threat.high[column])


def _involved(threat: Threat, rows: Matrix) -> dict[int, Floats]:
    """A copy of each column that a formula or a constraint reads or writes."""
    columns = {column for column, _ in threat.derived}
    readers: list[Expression | Constraint] = [*threat.constraints, *(f for _, f in threat.derived)]
    for reader in readers:
        columns |= reader.columns() | reader.recalled()
    return columns_of(rows, columns)


def _follow(
    threat: Threat, rows: Matrix, owner: Ints, column: Ints, value: Floats, valid: Bools, luck: Luck
) -> tuple[Ints, Ints, Floats]:
    """Add the changes to derived columns, and clear `valid` where a bound or a constraint breaks."""
    old = _involved(threat, rows)
    cells = {key: values.copy() for key, values in old.items()}
    changed = {key: np.zeros(len(valid), bool) for key in cells}
    for key in cells.keys() & set(np.unique(column).tolist()):
        here = column == key
        cells[key][owner[here]] = value[here]
        changed[key][owner[here]] = True
    parts = [(owner, column, value)]
    for key, formula in threat.derived:
        due = np.any([np.zeros(len(valid), bool), *(changed[read] for read in formula.columns())], axis=0)
        computed = formula.evaluate(cells.__getitem__, old.__getitem__, luck)
        result = np.where(due, threat.as_recorded(key, computed), cells[key])
        changed[key] = (result != cells[key]) & ~(np.isnan(result) & np.isnan(cells[key]))
        valid &= ~changed[key] | ~np.isfinite(computed) | _fits(threat, key, result)
        cells[key], where = result, np.flatnonzero(changed[key])
        parts.append((where, np.full(len(where), key), result[where]))
    for constraint, excused in zip(threat.constraints, broken(threat, rows).T, strict=True):
        valid &= excused | constraint.holds(cells.__getitem__, old.__getitem__)
    owner, column, value = (np.concatenate(part) for part in zip(*parts, strict=True))
    return owner, column, value
