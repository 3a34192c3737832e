import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from redan.core.arrays import to_dense
from redan.rules.expressions import parse_constraints, parse_formula
from redan.rules.threat import Threat, settle
from redan.search.blackbox import ScoreSearch
from redan.search.blackbox.numeric import SamplingSearch
from redan.search.problem import Problem


def make_threat(width, constraints=(), **fields):
    names = tuple(f"f{j}" for j in range(width))
    position = {name: j for j, name in enumerate(names)}
    yes = np.ones(width, bool)
    parsed = tuple(c for text in constraints for c in parse_constraints(text, position))
    plain = Threat(names, "sum", yes, yes, np.ones(width), yes, yes, np.zeros(width), np.ones(width))
    return replace(plain, constraints=parsed, **fields)


def search(threat, score, X, threshold=0.5, budget=10, **options):
    problem = Problem(threat, lambda rows: score(to_dense(rows)), None, threshold, budget, **options)
    return ScoreSearch(problem)(X)


def judge(threat, score, threshold, row, edited):
    """The cost of each edited row, or infinity where it is no valid evasion."""
    changed = (edited != row) & ~(np.isnan(edited) & np.isnan(row))
    allowed = np.where(edited == 1, threat.increase, threat.decrease)
    good = (allowed | ~changed).all(axis=1) & (score(edited) <= threshold)
    for constraint in threat.constraints:
        if constraint.holds(lambda j: row[j]):
            good &= constraint.holds(lambda j: edited[:, j])
    prices = changed * threat.price
    return np.where(good, settle(prices.sum(1) if threat.combine == "sum" else prices.max(1)), np.inf)


def uppers(threat, score, X, findings, threshold=0.5):
    proposals, best = findings.proposals, np.full(len(X), np.inf)
    edited = X[proposals.row].astype(float)
    edited[proposals.owner, proposals.column] = proposals.value
    for row, candidate in zip(proposals.row, edited, strict=True):
        cost = judge(threat, score, threshold, X[row], candidate[None])[0]
        assert np.isfinite(cost)
        best[row] = min(best[row], cost)
    return best


def random_case(seed):
    rng, width = np.random.default_rng(seed), 8
    threat = make_threat(
        width,
        [(), ("f0 + f1 + f2 == 1", "f3 <= f4"), ("f0 <= f1 <= f2",)][seed % 3],
        combine="max" if seed % 4 == 3 else "sum",
        increase=rng.random(width) < 0.85,
        decrease=rng.random(width) < 0.75,
        price=rng.choice([0, 0.1, 0.2, 1, 1, 2.5] if seed % 2 else [1.0], width),
    )
    first, last = rng.integers(-3, 4, (width, 5)), rng.integers(-2, 3, 5)

    def score(X):
        # Whole numbers, so that scores tie with the threshold; one corner cannot be scored.
        values = np.abs(np.nan_to_num(X, nan=0.5) @ first) @ last
        return np.where((X[:, 5:] == 1).all(axis=1) & (seed % 5 == 0), np.nan, values)

    X = (rng.random((40, width)) < 0.4).astype(float)
    X[rng.random(X.shape) < 0.03] = np.nan
    threshold = float(np.nanquantile(score(X), 0.1, method="lower"))
    return threat, score, X[score(X) > threshold][:6], threshold, rng.choice([0.3, 2, 3, 20])


@pytest.mark.parametrize("seed", range(60))
def test_bounds_hold_against_brute_force(seed):
    threat, score, X, threshold, budget = random_case(seed)
    optimum = []
    for row in X:
        every = np.array(list(itertools.product(*([0, 1] if cell == cell else [0, 1, cell] for cell in row))))
        optimum.append(judge(threat, score, threshold, row, every).min())
    optimum = np.array(optimum)
    within = optimum <= budget
    for effort in (0.004, 0.04, 1):
        findings = search(threat, score, X, threshold, budget, effort=effort)
        assert np.isfinite(findings.lower).all() and (findings.lower <= optimum).all()
        upper = uppers(threat, score, X, findings, threshold)
    assert (upper[within] == optimum[within]).all() and np.isinf(upper[~within]).all()
    if seed % 5:
        assert (findings.lower[within] == optimum[within]).all() and (findings.lower[~within] > budget).all()


@pytest.mark.parametrize("seed", range(1, 7))
def test_findings_do_not_depend_on_the_batch_or_its_storage(seed):
    threat, score, X, threshold, _ = random_case(seed)
    before = X.copy()

    def describe(findings, row):
        mine = findings.proposals.row[findings.proposals.owner] == row
        return findings.lower[row], findings.proposals.column[mine].tolist()

    together = search(threat, score, X, threshold, effort=0.06)
    for row in range(len(X)):
        alone = search(threat, score, sparse.csr_array(X[row : row + 1]), threshold, effort=0.06)
        assert describe(alone, 0) == describe(together, row)
    np.testing.assert_array_equal(X, before)


def test_rows_keep_their_places_in_a_batch_of_several_groups():
    threat, X = make_threat(5), np.tile(np.tril(np.ones((5, 5))), (30, 1))

    def score(X):
        return X.sum(axis=1)

    findings = search(threat, score, X)
    assert (uppers(threat, score, X, findings) == score(X)).all() and (findings.lower == score(X)).all()


def test_hard_labels_that_need_four_edits_at_once():
    def score(X):
        return 1.0 - X[:, [7, 50, 90, 140]].all(axis=1)

    threat, X = make_threat(150), np.eye(150)[:5]
    findings = search(threat, score, X)
    assert (uppers(threat, score, X, findings) == 4).all() and (findings.lower == 2).all()


def test_one_hot_groups_change_in_pairs():
    groups = [" + ".join(f"f{j}" for j in range(start, start + 10)) + " == 1" for start in range(0, 60, 10)]
    threat, X = make_threat(60, groups), (np.arange(60) % 10 == 0)[None].astype(float)

    def score(X):
        return 4.0 - X[:, 7::10].sum(axis=1)

    assert uppers(threat, score, X, search(threat, score, X)) == 8


def test_derived_columns_follow_their_inputs():
    free = np.arange(4) < 3
    total = parse_formula("f0 + f1 + f2", {"f0": 0, "f1": 1, "f2": 2})
    threat = make_threat(4, increase=free, decrease=free, binary=free, derived=((3, total),))
    threat = replace(threat, high=np.array([1, 1, 1, np.inf]))
    for X in (np.array([[1, 1, 1, 3]]), sparse.csr_array([[1, 1, 1, 3]])):
        findings = search(threat, lambda X: X[:, 3], X, threshold=1.5)
        assert findings.lower == 2 and np.diff(findings.proposals.start).min() == 2


def test_doubtful_scores_prove_nothing():
    threat, X, rng = make_threat(4), np.zeros((1, 4)), np.random.default_rng(0)
    assert search(threat, lambda X: np.ones(len(X)), X).lower > 10
    assert search(threat, lambda X: np.where(X.sum(1) == 2, 0.5 + 1e-7, 1), X).lower == 2
    assert search(threat, lambda X: 0.6 + 0.3 * rng.random(len(X)), X).lower == 0
    unscored = search(threat, lambda X: np.where(X[:, 0] == 1, np.nan, 1), X)
    assert unscored.lower == 1 and not len(unscored.proposals.row)
    assert search(replace(threat, binary=np.arange(4) > 0), lambda X: np.ones(len(X)), X).lower == 0


def test_doubtful_scores_prove_nothing_of_whole_numbers():
    threat = make_threat(2, binary=np.zeros(2, bool), high=np.full(2, 3.0))
    rng = np.random.default_rng(0)

    def lower(score):
        return SamplingSearch(Problem(threat, score, None, 0.5, budget=10))(np.zeros((1, 2))).lower

    assert lower(lambda X: np.ones(len(X))) > 10
    assert lower(lambda X: np.where(X.sum(1) == 3, 0.5 + 1e-7, 1)) == 3
    assert lower(lambda X: np.where(X.sum(1) == 2, np.nan, 1)) == 2
    assert lower(lambda X: 0.6 + 0.3 * rng.random(len(X))) <= 1


def test_wide_sparse_rows_stay_sparse_and_in_small_batches():
    width, rng, sizes = 58_975, np.random.default_rng(0), []
    weights = rng.normal(0, 0.1, width)
    weights[[11, 30_000, 58_000]] = -2
    X = sparse.csr_array((np.ones(60), np.arange(100, 160), [0, 60]), shape=(1, width))

    def score(rows):
        assert sparse.issparse(rows) and rows.has_sorted_indices and rows.data.all()
        sizes.append(rows.nnz)
        return rows @ weights - X @ weights + 5.5

    findings = ScoreSearch(Problem(make_threat(width), score, None, 0.0, 10, effort=0.7))(X)
    assert findings.lower == 2 and max(sizes) < 10**6
    assert findings.proposals.column[findings.proposals.start[-2] :].tolist() == [11, 30_000, 58_000]
