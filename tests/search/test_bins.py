"""The search of binned columns, against every row of a small grid."""

import itertools

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer

import redan
from redan.search.bins import BinSearch

WIDTH, VALUES = 8, 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
def test_binned_columns_match_brute_force(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    grid = np.array(list(itertools.product(range(VALUES), repeat=WIDTH)), ["f8", "f4"][seed // 6])
    X = grid[rng.choice(len(grid), 400)]
    effect = rng.normal(size=(WIDTH, VALUES))[np.arange(WIDTH), X.astype(int)].sum(axis=1)
    bins = KBinsDiscretizer(3, encode="ordinal" if seed % 5 == 4 else "onehot-dense", strategy="uniform")
    last = MLPClassifier((6, 4), solver="lbfgs", max_iter=30, random_state=seed)
    model = make_pipeline(bins, last if seed % 2 else LogisticRegression()).fit(X, effect > np.median(effect))
    price, allow = rng.choice([0.5, 1.0, 1.5], WIDTH), rng.choice(["both", "increase", "decrease"], WIDTH)
    features = [
        {"names": [f"f{k}"], "allow": str(allow[k]), "price": price[k], "integer": True, "min": 0, "max": 3}
        for k in range(WIDTH)
    ]
    combine = ["sum", "l2", "max"][seed % 3]
    rules = {"combine": combine, "features": features, "constraints": ["f0 + f1 <= 4", "f2 <= f3 + 1"]}
    rows = grid[rng.choice(len(grid), 60)]
    rows = rows[model.predict(rows)][:12]
    searched, search = [], BinSearch.__call__
    monkeypatch.setattr(BinSearch, "__call__", lambda self, X: searched.append(X) or search(self, X))

    result = redan.audit(model, rows, np.ones(len(rows), int), rules=rules, budget=1.5, jobs=1).rows

    assert searched
    passing = grid[~model.predict(grid)]
    for row, status, lower, upper in zip(
        rows, result["status"], result["lower"], result["upper"], strict=True
    ):
        change = passing - row
        valid = ~((change > 0) & (allow == "decrease") | (change < 0) & (allow == "increase")).any(axis=1)
        valid &= (passing[:, 0] + passing[:, 1] <= 4) | (row[0] + row[1] > 4)
        valid &= (passing[:, 2] <= passing[:, 3] + 1) | (row[2] > row[3] + 1)
        costs = np.linalg.norm(change[valid] * price, {"sum": 1, "l2": 2, "max": np.inf}[combine], axis=1)
        least = costs.min(initial=np.inf)
        assert lower <= least + 1e-8
        assert status == ("evaded" if least <= 1.5 else "proven")
        assert status == "proven" or upper <= 1.05 * least


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_an_edit_that_ties_with_the_threshold_is_never_proven_away(dtype):
    rng = np.random.default_rng(0)
    X = rng.integers(VALUES, size=(300, WIDTH)).astype(dtype)
    y = ((X - 1.5) @ rng.normal(size=(WIDTH, 3)) + rng.normal(size=(300, 3))).argmax(axis=1)
    bins = KBinsDiscretizer(VALUES, strategy="uniform")
    model = make_pipeline(bins, CalibratedClassifierCV(LogisticRegression(), cv=2)).fit(X, y)
    names = [f"f{k}" for k in range(WIDTH)]
    options = {"rules": {"features": [{"names": names, "allow": "both", "price": 1, "integer": True}]}}
    for row in X[model.predict(X) == 1][:6]:
        edits = (row + np.r_[np.eye(WIDTH), -np.eye(WIDTH)]).astype(dtype)
        least = min(float(model.predict_proba(edit[None])[0, 1]) for edit in edits)
        result = redan.audit(model, row[None], [1], malicious="1", budget=1, threshold=least, **options)
        assert result.rows["status"][0] != "proven"
