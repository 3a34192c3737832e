"""The quadratic bound on a kernel machine and its search, against the library's decision values."""

import itertools
from functools import cache

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from support.numeric_problems import cheapest, flow_problem, problem_of, sampled, threat_of

from redan.models.load import as_detector
from redan.search.kernel_bounds import QuadraticBound
from redan.search.kernel_boxes import KernelSearch
from redan.search.problem import Problem

KERNELS = {
    "rbf": {},
    "square": {"kernel": "poly", "degree": 2, "coef0": 1},
    "cube": {"kernel": "poly"},
    "quartic": {"kernel": "poly", "degree": 4, "coef0": 0.5},
    "sigmoid": {"kernel": "sigmoid", "coef0": -0.5},
}
SCALES = np.array([1.0, 4.0, 1.0, 1.0])


@cache
def fitted(name):
    """A machine on synthetic rows, its form, and the rows."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 4))
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=120) > 0
    X = X * SCALES + [0, 80, 0, 0]
    X[:, 1] = X[:, 1].round()
    model = make_pipeline(StandardScaler(), SVC(C=5, **KERNELS[name])).fit(X, y.astype(int))
    return model, as_detector(model).lower(), X


@pytest.mark.parametrize("price", [(0, 0, 0), (1, 0.3, 0), (1, 0.3, 2)], ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_the_bound_clears_no_box_that_holds_a_passing_point(name, price):
    (model, lowered, X), rng, price = fitted(name), np.random.default_rng(1), np.array(price, float)
    shares = np.array(list(itertools.product(np.linspace(-1, 1, 7), repeat=3)))
    cleared = 0
    for row in X[:40]:
        size = rng.choice([0.03, 0.3, 1.0, 3.0])
        origin = rng.normal(size=3) * SCALES[:3]
        reach = size * rng.random(6) * np.tile(SCALES[:3], 2) * (rng.random(6) < 0.7)
        moves = shares * np.where(shares > 0, reach[:3], reach[3:])
        moves *= size / np.maximum(np.abs(moves) @ price, size)[:, None]
        least = model.decision_function(row + np.pad(origin + moves, ((0, 0), (0, 1)))).min()
        bound = QuadraticBound(lowered.form, row, np.arange(3), price)
        box = origin[None], reach[None], np.array([[size]])
        assert bound(*box, least)[0] <= 0
        cleared += bound(*box, least - 0.05)[0] > 0
    assert cleared >= 8


@pytest.mark.parametrize("combine", ["sum", "max", "l2"])
@pytest.mark.parametrize("name", KERNELS)
def test_it_proves_a_row_just_when_no_affordable_point_passes(name, combine):
    model, lowered, X = fitted(name)
    entries = [
        {"names": ["f0"], "allow": "both", "price": 1.0},
        {"names": ["f1"], "allow": "increase", "price": 0.25, "integer": True},
    ]
    threat = threat_of(
        {"combine": combine, "default": "none", "features": entries}, ("f0", "f1", "f2", "f3"), X
    )
    order = {"sum": 1, "max": np.inf, "l2": 2}[combine]
    steps = np.linspace(0, 1, 5)
    spare = np.ones(5) if combine == "max" else (1 - steps**order) ** (1 / order)
    costs = np.stack(np.broadcast_arrays(np.linspace(-1, 1, 101)[:, None] * spare, steps), -1).reshape(-1, 2)
    for row in X[:2, None]:
        scores = model.decision_function(row + np.pad(costs * [1, 4], ((0, 0), (0, 2))))
        for threshold in (scores.min() - 0.02, scores.min(), np.quantile(scores, 0.05)):
            problem = Problem(threat, model.decision_function, lowered, threshold, budget=1.0, effort=0.02)
            found = KernelSearch(problem)(row)
            truth = np.linalg.norm(costs[scores <= threshold], order, axis=1).min(initial=np.inf)
            assert found.lower[0] <= truth
            assert (found.lower[0] > 1) == (truth == np.inf)
            if 0 < truth < 0.9:
                assert cheapest(problem, row, found.proposals)[0] <= 1.05 * found.lower[0]


@pytest.mark.parametrize("awkward", [False, True])
@pytest.mark.parametrize("name", ["rbf", "cube", "sigmoid"])
def test_nothing_passes_below_lower_under_any_formulas(name, awkward):
    proofs = 0
    for seed in range(3):
        rng = np.random.default_rng(seed)
        threat, X, sample = flow_problem(rng, rows=4, awkward=awkward)
        labels = sample[:60, 2] > 4 * sample[:60, 1]
        model = make_pipeline(StandardScaler(), SVC(**KERNELS[name])).fit(sample[:60], labels.astype(int))
        problem, X = problem_of(threat, as_detector(model).lower(), sample, X, 1.5, effort=0.002)
        lower = KernelSearch(problem)(X).lower
        assert (lower <= sampled(rng, problem, X)).all()
        proofs += np.count_nonzero(lower > 0.1)
    assert proofs >= 2
