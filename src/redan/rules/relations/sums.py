"""Finding the columns that add up to a total: by their names, by prefix sums, or by integer programming.

Least squares cannot tell apart the terms that few rows set, and knows nothing of those that none sets.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, stored_cells

# What ends the prefix of a family of columns, as in "permission::SEND_SMS".
_PREFIX = re.compile(r".+?(?=\s*::|[_.:/ ])")
# Whole cells up to this size are exact in the fingerprints of columns, and in the integer program.
_LARGEST = 2.0**53
_MOST_NODES = 200


def prefix_families(names: Sequence[str], columns: Iterable[int]) -> list[list[int]]:
    """The columns grouped by the first word of their names, largest group first."""
    families: dict[str, list[int]] = {}
    for column in columns:
        if prefix := _PREFIX.match(names[column]):
            families.setdefault(prefix[0], []).append(column)
    return sorted(families.values(), key=len, reverse=True)


def runs_with_sums(X: Matrix, totals: Floats) -> list[Ints]:
    """The runs of adjacent whole-number columns that add up to a column of `totals`, with any empty ends.

    A column's fingerprint is a random combination of its rows, modulo 2**64. That of a run is then the
    difference of two prefix sums.
    """
    weights = np.random.default_rng(0).integers(2**64, size=X.shape[0], dtype=np.uint64)

    def fingerprints(matrix: Matrix) -> np.ndarray:
        matrix = matrix.astype(np.float64)
        cells = stored_cells(matrix)
        # Any other cell gets a value that no total has, so that no run includes it.
        cells[~(np.abs(cells) < _LARGEST) | (cells != np.floor(cells))] = _LARGEST - 1
        return matrix.astype(np.int64).astype(np.uint64).T @ weights

    prefixes = np.concatenate([np.zeros(1, np.uint64), np.cumsum(fingerprints(X))])
    distinct, first = np.unique(prefixes, return_index=True)
    last = len(prefixes) - 1 - np.unique(prefixes[::-1], return_index=True)[1]
    runs = []
    for total in fingerprints(totals[:, (totals == np.floor(totals)).all(axis=0)]):
        ends = np.searchsorted(distinct, distinct + total) % len(distinct)
        for start in np.flatnonzero(distinct[ends] == distinct + total):
            # A total alone, between empty columns, is no run.
            if np.count_nonzero(np.diff(prefixes[first[start] : last[ends[start]] + 1])) > 1:
                runs.append(np.arange(first[start], last[ends[start]]))
    return sorted(runs, key=lambda run: run[0])


def subset_sum(values: Floats, total: int, candidates: list[int], near: float) -> list[int]:
    """The candidate columns of `values` that add up to the column `total` in every row. Empty if none do.

    Where the rows allow a choice, it takes few columns, and those that stand `near` the sum's other terms.
    """
    from scipy.optimize import LinearConstraint, milp

    cells = values[:, candidates]
    parts = np.sort(np.compress(((cells >= 0) & (cells <= values[:, [total]])).all(axis=0), candidates))
    if not len(parts):
        return []
    equations = np.unique(values[:, np.r_[parts, total]], axis=0)
    sums = LinearConstraint(equations[:, :-1], equations[:, -1], equations[:, -1])
    costs = 1 + np.abs(parts - near)
    chosen = milp(
        costs, integrality=1, bounds=(0, 1), constraints=sums, options={"node_limit": _MOST_NODES}
    ).x
    return [] if chosen is None else parts[chosen > 0.5].tolist()
