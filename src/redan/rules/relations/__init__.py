"""Finding the columns of a table that are functions of other columns.

A relation is looked for in one half of the distinct rows and confirmed on the other, so that none holds
by chance. Five kinds are found:

- totals of a group of columns, or of a run or a subset of them (`sums.py`);
- linear combinations of any number of columns, by Gram-Schmidt elimination (`linear.py`);
- monotone functions of a column, of a group's sum, or of a sum, difference, product or ratio of up to
  four columns, by sorting the rows (`monotone.py`);
- other functions of one column (`curves.py`);
- 0/1 columns that say whether any of several others is set.
"""

from collections.abc import Sequence

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, stored_cells, take_columns, to_dense, zero_one
from redan.rules.relations.curves import curve_relations
from redan.rules.relations.linear import linear_relations
from redan.rules.relations.monotone import monotone_relations
from redan.rules.relations.sample import LONG_SUM, Relation, Sample, informative_rows
from redan.rules.relations.sums import runs_with_sums

__all__ = ["Relation", "find_relations"]

# The columns that vary most often are searched, up to this many.
_MOST_COLUMNS = 2500
# Larger cells, infinite ones included, count as missing: their squares would overflow.
_LARGEST = 1e100


def find_relations(
    X: Matrix,
    names: Sequence[str],
    targets: Bools,
    drivers: Bools,
    groups: Sequence[Ints] = (),
    excluded: dict[int, set[int]] | None = None,
    *,
    linear_only: bool = False,
    effort: int = 1,
) -> list[Relation]:
    """The relations that give `targets` columns of the sample `X` from at least one of the `drivers`.

    A relation may read other columns too, except those that `excluded` lists for its target. The sum of each
    of the `groups` of columns is tried as well, however wide and sparse the group is, and so is each run of
    adjacent columns. `effort` multiplies the numbers of targets and of operands that are tried.
    """
    if not targets.any():
        return []
    X = _distinct_rows(X)
    varying = np.asarray((X != 0).sum(axis=0)).ravel()
    columns = np.sort(np.argsort(-varying, kind="stable")[: min(_MOST_COLUMNS, np.count_nonzero(varying))])
    values = to_dense(take_columns(X, columns))
    informative = informative_rows(values)
    columns, values = columns[informative > 0], values[:, informative > 0]
    if not targets[columns].any():
        return []
    totals = values[:, targets[columns] & ~zero_one(values)]
    groups = [*groups, *(run for run in runs_with_sums(X, totals) if len(run) > LONG_SUM)]
    with np.errstate(all="ignore"):
        sums = [np.asarray(take_columns(X, group).sum(axis=1, dtype=np.float64)).ravel() for group in groups]
    values = np.column_stack([values, *sums])
    sample = Sample(
        values=np.where(np.abs(values) < _LARGEST, values, np.nan),
        members=[*(columns[:, None]), *groups],
        names=names,
        targets=np.r_[targets[columns], np.zeros(len(groups), bool)],
        drivers=np.r_[drivers[columns], [drivers[group].any() for group in groups]].astype(bool),
        excluded=excluded or {},
        effort=effort,
    )
    found: dict[int, Relation] = {}
    confirmable = sample.confirmable_targets()
    nonlinear = () if linear_only else (monotone_relations, _disjunctions, curve_relations)
    for finder in (_totals, linear_relations, *nonlinear):
        left = [target for target in confirmable if columns[target] not in found]
        found |= {relation.column: relation for relation in finder(sample, left)}
    return list(found.values())


def _distinct_rows(X: Matrix) -> Matrix:
    """One of each row, shuffled. A repeat in both halves would confirm a relation with its own evidence."""
    rng = np.random.default_rng(0)
    bounded = X.astype(np.float64)
    cells = stored_cells(bounded)
    np.arcsinh(np.nan_to_num(cells, nan=-1e300), out=cells)
    fingerprints = (bounded * rng.normal(size=X.shape[1])).sum(axis=1)
    first = np.sort(np.unique(np.asarray(fingerprints).ravel(), return_index=True)[1])
    return X[rng.permutation(first)]


def _totals(sample: Sample, targets: list[int]) -> list[Relation]:
    """The targets that equal a group's sum. A fit would get the terms wrong that few rows have."""
    return [
        sample.relation(target, [group], sample.text(group)[1:-1])
        for group in np.flatnonzero(~sample.is_column).tolist()
        for target in np.compress(
            (sample.values[:, targets] == sample.values[:, [group]]).all(axis=0), targets
        )
        if sample.allows(target, [group])
    ]


def _disjunctions(sample: Sample, targets: list[int]) -> list[Relation]:
    """The 0/1 targets that are set where any of some 0/1 drivers is, and those that are the opposite."""
    flags = [target for target in targets if sample.is_flag[target]]
    drivers = np.flatnonzero(sample.is_flag & sample.drivers & sample.is_column)
    if not flags or not len(drivers):
        return []
    is_set = (sample.values[:, drivers] == 1).astype(np.float32)
    fit, confirm = sample.fit, sample.confirm
    relations = []
    for negated in (False, True):
        expected: Floats = (sample.values[:, flags] == (0 if negated else 1)).astype(np.float32)
        # The drivers that imply a target: they are set in some rows, and in none where it is not.
        implies = (is_set[fit].T @ (1 - expected[fit]) == 0) & is_set[fit].any(axis=0)[:, None]
        predicted = is_set @ implies.astype(np.float32) > 0
        for k in np.flatnonzero((predicted == expected)[fit].all(axis=0)):
            errors = np.count_nonzero(predicted[confirm, k] != expected[confirm, k])
            inputs = drivers[implies[:, k] & (is_set.T @ (1 - expected[:, k]) == 0)].tolist()
            # Rare members of a long list can be absent from the first half.
            if errors <= (len(inputs) - 1) / 10 and sample.allows(flags[k], inputs):
                total = " + ".join(map(sample.text, inputs))
                formula = total if len(inputs) == 1 else f"min({total}, 1)"
                relations.append(sample.relation(flags[k], inputs, f"1 - {formula}" if negated else formula))
    return relations
