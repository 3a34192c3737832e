"""Missing 0/1 cells. An attacker may fill one in, so its row is searched once for each way of doing so."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.rules.edits import Proposals
from redan.rules.threat import Threat

MOST_VARIANTS = 256


@dataclass(frozen=True)
class Variants:
    """Rows to search, each an original row with some of its missing cells filled."""

    X: Matrix
    # Non-zero at the cells that were missing in the original. The search leaves those alone.
    locked: Matrix
    fills: Proposals
    cost: Floats
    # For each original row, the least that a way of filling it costs which is not among these.
    unexplored: Floats

    @property
    def row(self) -> Ints:
        return self.fills.row

    def take(self, index: Ints) -> "Variants":
        if len(index) == len(self.cost):
            return self
        return Variants(
            self.X[index], self.locked[index], self.fills.take(index), self.cost[index], self.unexplored
        )

    def proposals(self, index: Ints, owner: Ints, column: Ints, value: Floats) -> Proposals:
        """One candidate for each variant in `index`: its fills, and the further edits that it owns."""
        fills = self.fills.take(index)
        owner = np.r_[fills.owner, owner]
        order = np.argsort(owner, kind="stable")
        start = np.searchsorted(owner[order], np.arange(len(index) + 1))
        return Proposals(
            fills.row, start, np.r_[fills.column, column][order], np.r_[fills.value, value][order]
        )


def variants(threat: Threat, X: Matrix, columns: Ints) -> Variants:
    """The variants of CSR rows, filling only `columns`. The first of them are the rows as they are."""
    count = X.shape[0]
    fillable = np.zeros(X.shape[1], bool)
    fillable[columns] = threat.free[columns]
    gaps = sparse.csr_array((np.isnan(X.data) & fillable[X.indices], X.indices, X.indptr), X.shape, copy=True)
    gaps.eliminate_zeros()
    unexplored = np.full(count, np.inf)
    row, cost = list(range(count)), [0.0] * count
    chosen: list[tuple[tuple[int, float], ...]] = []
    total = sum if threat.combine == "sum" else max
    for original in np.flatnonzero(np.diff(gaps.indptr)).tolist():
        missing = gaps.indices[gaps.indptr[original] : gaps.indptr[original + 1]]
        for number, fills in enumerate(_fillings(threat, missing.tolist())):
            if number == MOST_VARIANTS:
                unexplored[original] = total(np.sort(threat.price[missing])[: len(fills)])
                break
            row.append(original)
            cost.append(total(threat.price[column] for column, _ in fills))
            chosen.append(fills)
    cells = np.array([cell for fills in chosen for cell in fills]).reshape(-1, 2)
    start = np.r_[np.zeros(count + 1, np.int64), np.cumsum([len(fills) for fills in chosen], dtype=np.int64)]
    every = Proposals(np.array(row, np.int64), start, cells[:, 0].astype(np.int64), cells[:, 1])
    if chosen:
        X, gaps = X[every.row], gaps[every.row]
        X[every.owner, every.column] = every.value
        X.eliminate_zeros()
    return Variants(X, gaps, every, np.array(cost), unexplored)


def _fillings(threat: Threat, missing: list[int]) -> Iterator[tuple[tuple[int, float], ...]]:
    """Every way to fill some of these cells, fewest cells first."""
    ways = [
        [(column, value) for value, may in ((0.0, threat.decrease), (1.0, threat.increase)) if may[column]]
        for column in missing
    ]
    for size in range(1, len(missing) + 1):
        for some in itertools.combinations(ways, size):
            yield from itertools.product(*some)
