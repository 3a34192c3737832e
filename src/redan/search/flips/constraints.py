"""Linear constraints between 0/1 features, tracked flip by flip.

Each is an inequality `sum(factor * row) <= bound`, and its *headroom* is the bound less the sum. The search
may pass through rows that violate one, but it accepts no such row, and goes on only by flips that ease it.
A constraint that is not linear is left out. That only frees the attacker, so proofs stay sound.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from redan.core import jit
from redan.core.arrays import Floats, Ints, Matrix
from redan.rules.edits import broken
from redan.rules.threat import Threat
from redan.search.flips.hooks import FlipNode, compiled

# An inequality counts as kept within this share of its terms' size. That favours the attacker, so is sound.
_TOLERANCE = 1e-9
# The key of the constant term in `Expression.linear`.
_CONSTANT = -1


@jit.by_reference
class LinearConstraints(NamedTuple):
    """The inequalities' factors, as the arrays of a CSR matrix and of a CSC matrix."""

    start: Ints
    column: Ints
    factor: Floats
    column_start: Ints
    column_inequality: Ints
    column_factor: Floats


class Inequalities:
    """A threat's linear constraints on free columns, as `matrix @ row <= bounds`. An equation gives two."""

    def __init__(self, threat: Threat) -> None:
        self.threat = threat
        entries: list[tuple[int, int, float]] = []
        origins: list[int] = []
        bounds: list[float] = []
        for number, constraint in enumerate(threat.constraints):
            if not threat.free[sorted(constraint.columns())].any():
                continue
            left, right = constraint.left.linear(), constraint.right.linear()
            if left is None or right is None:
                continue
            terms = {column: left.get(column, 0.0) - right.get(column, 0.0) for column in left | right}
            constant = terms.pop(_CONSTANT, 0.0)
            if constraint.comparison == "<":
                # Between whole numbers, "less" is "less by 1 or more". Otherwise it is relaxed to "<=".
                whole = all(value % 1 == 0 for value in (constant, *terms.values()))
                if whole and threat.binary[list(terms)].all():
                    constant += 1
            for sign in (1, -1) if constraint.comparison == "==" else (1,):
                entries += [(len(bounds), column, sign * value) for column, value in terms.items() if value]
                origins.append(number)
                bounds.append(-sign * constant)
        rows, columns, factors = np.array(entries).reshape(-1, 3).T
        shape = (len(bounds), len(threat.names))
        self.matrix = sparse.csr_array((factors, (rows.astype(int), columns.astype(int))), shape=shape)
        self.bounds = np.array(bounds)
        # For each inequality, the place of its constraint in `threat.constraints`.
        self.origins = np.array(origins, np.int64)

    def over(self, columns: Ints) -> LinearConstraints:
        """The inequalities over these columns, which must include all that they mention."""
        by_inequality = self.matrix[:, columns]
        by_column = by_inequality.tocsc()
        return LinearConstraints(
            start=by_inequality.indptr.astype(np.int64),
            column=by_inequality.indices.astype(np.int64),
            factor=by_inequality.data,
            column_start=by_column.indptr.astype(np.int64),
            column_inequality=by_column.indices.astype(np.int64),
            column_factor=by_column.data,
        )

    def headroom(self, unedited: Matrix, X: Matrix) -> Floats:
        """Rows of `X` by inequalities. It is infinite where a cell is missing or `unedited` violates one."""
        if not len(self.bounds):
            return np.empty((X.shape[0], 0))
        sums = (X @ self.matrix.T).toarray()
        size = (abs(X) @ abs(self.matrix.T)).toarray() + np.abs(self.bounds) + abs(self.matrix).sum(axis=1)
        headroom = self.bounds - sums + _TOLERANCE * size
        excused = broken(self.threat, unedited)[:, self.origins] | np.isnan(headroom)
        return np.ascontiguousarray(np.where(excused, np.inf, headroom))


@compiled
def flip(node: FlipNode, constraints: LinearConstraints, headroom: Floats, column: int) -> None:
    """Flip a column, or flip it back, and update the headroom of the inequalities that mention it."""
    change = 1.0 - 2.0 * node.row[column]
    node.row[column] += change
    for k in range(constraints.column_start[column], constraints.column_start[column + 1]):
        headroom[constraints.column_inequality[k]] -= change * constraints.column_factor[k]


@compiled
def first_violated(node: FlipNode, headroom: Floats) -> int:
    """An inequality that the row now violates, or -1."""
    node.steps[0] += len(headroom)
    for inequality in range(len(headroom)):
        if headroom[inequality] < 0:
            return inequality
    return -1


@compiled
def list_repairs(node: FlipNode, constraints: LinearConstraints, inequality: int) -> int:
    """List, as `lower_bound` does, the flips that ease a violated inequality. A valid row makes one."""
    count = 0
    for k in range(constraints.start[inequality], constraints.start[inequality + 1]):
        column = constraints.column[k]
        if node.is_open[column] and constraints.factor[k] * (1.0 - 2.0 * node.row[column]) < 0:
            node.credited[count], node.credit[count] = column, 1.0
            count += 1
    return count
