"""Linear constraints between 0/1 features, as the search keeps track of them."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.rules.edits import broken
from redan.rules.threat import Threat
from redan.search.flips.hooks import Walk, inner

# The search takes a constraint as kept when it is this near. Erring that way cannot inflate a proof.
NEAR = 1e-9


class Ties(NamedTuple):
    """Inequalities `sum(factor * x) <= bound`, stored by inequality and by column."""

    start: Ints
    column: Ints
    factor: Floats
    column_start: Ints
    column_tie: Ints
    column_factor: Floats


class Inequalities:
    """A threat's linear constraints as rows of a matrix."""

    def __init__(self, threat: Threat) -> None:
        self.threat = threat
        places: list[tuple[int, int, float]] = []
        origin: list[int] = []
        bounds: list[float] = []
        for number, constraint in enumerate(threat.constraints):
            if not threat.free[sorted(constraint.columns())].any():
                continue
            left, right = constraint.left.linear(), constraint.right.linear()
            if left is None or right is None:
                continue
            terms = {key: left.get(key, 0.0) - right.get(key, 0.0) for key in left | right}
            constant = terms.pop(-1, 0.0)
            if constraint.comparison == "<":
                # Between whole numbers, "less" is "less by 1 or more".
                whole = all(value % 1 == 0 for value in (constant, *terms.values()))
                constant += whole and threat.binary[list(terms)].all()
            for sign in (1, -1) if constraint.comparison == "==" else (1,):
                places += [(len(origin), key, sign * value) for key, value in terms.items() if value]
                origin.append(number)
                bounds.append(-sign * constant)
        rows, columns, factors = np.array(places).reshape(-1, 3).T
        shape = (len(origin), len(threat.names))
        self.matrix = sparse.csr_array((factors, (rows.astype(int), columns.astype(int))), shape=shape)
        self.origin, self.bounds = np.array(origin, np.int64), np.array(bounds)

    def over(self, columns: Ints) -> Ties:
        """The inequalities over these columns, which include all that they mention."""
        by_tie = self.matrix[:, columns]
        parts = [
            (m.indptr.astype(np.int64), m.indices.astype(np.int64), m.data) for m in (by_tie, by_tie.tocsc())
        ]
        return Ties(*parts[0], *parts[1])

    def spare(self, unedited: Matrix, X: Matrix) -> Floats:
        """Rows by inequalities: how far each row of `X` is from breaking it; inf where it does not bind."""
        if not len(self.origin):
            return np.empty((X.shape[0], 0))
        used = (X @ self.matrix.T).toarray()
        size = (abs(X) @ abs(self.matrix.T)).toarray() + np.abs(self.bounds) + abs(self.matrix).sum(axis=1)
        spare = self.bounds - used + NEAR * size
        excused = broken(self.threat, unedited)[:, self.origin] | np.isnan(spare)
        return np.ascontiguousarray(np.where(excused, np.inf, spare))


@inner
def flip(walk: Walk, ties: Ties, spare: Floats, column: int) -> None:
    """Flip a column, or flip it back."""
    change = 1.0 - 2.0 * walk.x[column]
    walk.x[column] += change
    for k in range(ties.column_start[column], ties.column_start[column + 1]):
        spare[ties.column_tie[k]] -= change * ties.column_factor[k]


@inner
def first_broken(walk: Walk, spare: Floats) -> int:
    """An inequality that the row now breaks, or -1."""
    walk.work[0] += len(spare)
    for tie in range(len(spare)):
        if spare[tie] < 0:
            return tie
    return -1


@inner
def list_repairs(walk: Walk, ties: Ties, tie: int) -> int:
    """List, as `floor` does, the edits that ease a broken inequality. A valid row makes at least one."""
    count = 0
    for k in range(ties.start[tie], ties.start[tie + 1]):
        column = ties.column[k]
        if walk.open[column] and ties.factor[k] * (1.0 - 2.0 * walk.x[column]) < 0:
            walk.column[count], walk.credit[count] = column, 1.0
            count += 1
    return count
