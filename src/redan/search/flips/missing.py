"""Missing 0/1 cells. An attacker may fill one in, so its row is searched once for each way of doing so."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.rules.edits import Proposals
from redan.rules.threat import Threat

# The ways grow exponentially with a row's missing cells. Those past this many cap the row's lower bound.
_MAX_FILLINGS = 256

# Some of a row's missing columns, each with its new value.
_Filling: TypeAlias = tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class FilledRows:
    """Rows to search, each an original row with some of its missing cells filled."""

    X: Matrix
    # Non-zero at the cells that were missing in the original. The search leaves those alone.
    locked: Matrix
    # The edits that fill each row, and their cost.
    fills: Proposals
    cost: Floats
    # For each original row, the least cost of a way of filling it that is not among these.
    unexplored: Floats

    @property
    def origin(self) -> Ints:
        """The original row of each."""
        return self.fills.row

    def take(self, index: Ints) -> Self:
        """The rows at `index`, which is sorted and has no repeats."""
        if len(index) == len(self.cost):
            return self
        return replace(
            self,
            X=self.X[index],
            locked=self.locked[index],
            fills=self.fills.take(index),
            cost=self.cost[index],
        )

    def proposals(self, index: Ints, owner: Ints, column: Ints, value: Floats) -> Proposals:
        """One proposal for each row in `index`: its fills, and each edit whose `owner` is its place there."""
        fills = self.fills.take(index)
        owner = np.r_[fills.owner, owner]
        order = np.argsort(owner, kind="stable")
        return Proposals(
            row=fills.row,
            start=np.searchsorted(owner[order], np.arange(len(index) + 1)),
            column=np.r_[fills.column, column][order],
            value=np.r_[fills.value, value][order],
        )


def fill_missing(threat: Threat, X: Matrix, columns: Ints) -> FilledRows:
    """The CSR rows `X` as they are, followed by each way of filling their missing cells in `columns`."""
    count = X.shape[0]
    fillable = np.zeros(X.shape[1], bool)
    fillable[columns] = threat.free[columns]
    gaps = sparse.csr_array((np.isnan(X.data) & fillable[X.indices], X.indices, X.indptr), X.shape, copy=True)
    gaps.eliminate_zeros()

    combine = sum if threat.combine == "sum" else max
    unexplored = np.full(count, np.inf)
    origins = list(range(count))
    fillings: list[_Filling] = [()] * count
    costs = [0.0] * count
    for row in np.flatnonzero(np.diff(gaps.indptr)).tolist():
        missing = gaps.indices[gaps.indptr[row] : gaps.indptr[row + 1]]
        for number, filling in enumerate(_fillings(threat, missing.tolist())):
            if number == _MAX_FILLINGS:
                # Every way that is left fills at least this many cells.
                unexplored[row] = combine(np.sort(threat.price[missing])[: len(filling)])
                break
            origins.append(row)
            fillings.append(filling)
            costs.append(combine(threat.price[column] for column, _ in filling))

    cells = np.array([cell for filling in fillings for cell in filling]).reshape(-1, 2)
    fills = Proposals(
        row=np.array(origins, np.int64),
        start=np.cumsum([0, *map(len, fillings)], dtype=np.int64),
        column=cells[:, 0].astype(np.int64),
        value=cells[:, 1],
    )
    if len(cells):
        X, gaps = X[fills.row], gaps[fills.row]
        X[fills.owner, fills.column] = fills.value
        X.eliminate_zeros()
    return FilledRows(X=X, locked=gaps, fills=fills, cost=np.array(costs), unexplored=unexplored)


def _fillings(threat: Threat, missing: list[int]) -> Iterator[_Filling]:
    """Every way to fill some of these cells, fewest cells first. A 0 is a decrease, and a 1 an increase."""
    allowed = ((0.0, threat.decrease), (1.0, threat.increase))
    choices = [[(column, value) for value, may in allowed if may[column]] for column in missing]
    for size in range(1, len(missing) + 1):
        for chosen in itertools.combinations(choices, size):
            yield from itertools.product(*chosen)
