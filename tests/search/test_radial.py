"""The Taylor bound on an RBF machine, against its own decision values on a fine grid."""

import itertools

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from redan.data import table_from
from redan.models.load import as_detector
from redan.rules.resolve import resolve
from redan.rules.schema import Rules
from redan.search.problem import Problem
from redan.search.radial import RadialSearch

PRICES = np.array([1.0, 0.02])


@pytest.mark.parametrize("combine", ["sum", "max"])
@pytest.mark.parametrize("seed", range(2))
def test_it_proves_a_row_just_when_no_affordable_point_passes(seed, combine):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 3))
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=200) > 0
    X = X * [1, 50, 1] + [0, 1000, 0]
    model = make_pipeline(StandardScaler(), SVC(C=5)).fit(X, y.astype(int))
    entries = [
        {"names": ["f0"], "allow": "both", "price": PRICES[0]},
        {"names": ["f1"], "allow": "increase", "price": PRICES[1]},
    ]
    rules = Rules.model_validate({"combine": combine, "default": "none", "features": entries})
    threat, detector = resolve(rules, table_from(X, y), "the rules"), as_detector(model)
    costs = np.array(list(itertools.product(np.linspace(-1, 1, 41), np.linspace(0, 1, 21))))
    if combine == "sum":
        costs = costs[np.abs(costs).sum(axis=1) <= 1 + 1e-12]
    moves = np.pad(costs / PRICES, ((0, 0), (0, 1)))
    for row in X[:6, None]:
        least = model.decision_function(row + moves).min()
        for threshold, is_safe in ((least + 1e-6, False), (least - 0.05, True)):
            problem = Problem(threat, detector.score, detector.lower(), threshold, budget=1.0)
            assert (RadialSearch(problem)(row).lower[0] > 1) == is_safe
