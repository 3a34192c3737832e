"""`l2`, `flat_price` and an unlimited budget, against brute force. The rows are synthetic."""

import itertools
import json
import math

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from support.exhaustive import cheapest, random_rules

import redan
from redan.rules.costs import CostModel

MODELS = {
    "linear": LogisticRegression,
    "forest": lambda: RandomForestClassifier(5, max_depth=4, random_state=0),
}


def bits(seed, kind="linear"):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 2, (80, 8)).astype(float)
    y = (X @ rng.normal(size=8) + rng.normal(size=80) * 0.3).argsort().argsort() >= 40
    return rng, X, y.astype(int), MODELS[kind]().fit(X, y.astype(int))


def bounds(result):
    return result.rows["lower"].to_numpy(), result.rows["upper"].fill_null(np.inf).to_numpy()


@pytest.mark.parametrize("kind", ["linear", "forest", "function"])
@pytest.mark.parametrize(
    ("combine", "budget"), [("l2", 2.0), ("l2", math.inf), ("sum", math.inf), ("max", math.inf)]
)
def test_flips_agree_with_brute_force(kind, combine, budget):
    for seed in range(3):
        rng, X, y, model = bits(seed, "linear" if kind == "function" else kind)
        rules = random_rules(rng, 8) | {"combine": combine}
        rules["features"][0]["flat_price"] = 0.5
        for entry in rules["features"][1 : 2 * seed + 1]:
            entry["allow"] = "none"

        def score(rows, model=model):
            return model.predict_proba(rows)[:, 1]

        truth = cheapest(score, X[y == 1], rules)
        result = redan.audit(score if kind == "function" else model, X, y, rules=rules, budget=budget, jobs=1)
        lower, upper = bounds(result)
        within = np.isfinite(truth) & (truth <= budget + 1e-9)
        assert (lower <= truth + 1e-8).all()
        assert upper[within] == pytest.approx(truth[within])
        assert (result.rows["status"] == "proven").to_list() == (~within).tolist()


def counts(combine, **prices):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 7, (60, 3)).astype(float)
    weights = np.array([1.0, 2.0, -1.5])
    entry = {"match": "*", "allow": "both", "integer": True, "min": 0, "max": 6, **prices}
    rules = {"combine": combine, "features": [entry]}

    def score(rows):
        return 1 / (1 + np.exp(4.2 - rows @ weights))

    y = (score(X) > 0.5).astype(int)
    points = np.array(list(itertools.product(range(7), repeat=3)), float)
    changes = np.abs(points[score(points) <= 0.5] - X[y == 1][:, None])
    spent = prices.get("price", 0) * changes + prices.get("flat_price", 0) * (changes > 0)
    truth = {"sum": np.sum, "max": np.max, "l2": np.linalg.norm}[combine](spent, axis=2).min(axis=1)
    return score, X, y, rules, truth


@pytest.mark.parametrize("combine", ["sum", "max", "l2"])
@pytest.mark.parametrize(
    "prices", [{"price": 1.0}, {"flat_price": 2.0}, {"price": 0.5, "flat_price": 1.0}], ids=str
)
def test_a_function_of_counts_agrees_with_brute_force(combine, prices):
    score, X, y, rules, truth = counts(combine, **prices)
    result = redan.audit(score, X, y, rules=rules, budget=2.5, jobs=1)
    lower, upper = bounds(result)
    assert (lower <= truth + 1e-8).all()
    assert upper[truth <= 2.5] == pytest.approx(truth[truth <= 2.5])
    assert result.summary["proven"] == np.count_nonzero(truth > 2.5)


@pytest.mark.parametrize("access", ["scores", "labels", "transfer"])
@pytest.mark.parametrize("budget", [4.0, math.inf])
def test_limited_access_keeps_to_the_new_costs(access, budget):
    rng, X, y, model = bits(0)
    rules = random_rules(rng, 8) | {"combine": "l2"}
    truth = cheapest(lambda rows: model.predict_proba(rows)[:, 1], X[y == 1], rules)
    for problem in (model, X, y, rules, truth), counts("l2", price=0.5, flat_price=1.0):
        target, X, y, rules, truth = problem
        queries = None if access == "transfer" else 30
        result = redan.audit(target, X, y, rules=rules, budget=budget, access=access, queries=queries)
        upper = bounds(result)[1]
        possible = np.count_nonzero((truth > 0) & np.isfinite(truth) & (truth <= budget))
        assert (upper >= truth - 1e-8).all()
        assert result.summary["evaded"] >= (0.4 if access == "transfer" else 0.9) * possible


@pytest.mark.parametrize("combine", ["sum", "max", "l2"])
def test_changes_are_cut_back_to_the_cap_and_no_further(combine):
    rng = np.random.default_rng(0)
    costs = CostModel(combine, rng.random(5) + 0.1, rng.random(5) * [1, 1, 1, 0, 0])
    changes, caps = rng.normal(size=(200, 5)) * 100, 3 * rng.random((200, 1))
    assert costs.of_edits(changes * costs.affordable_share(changes, caps)) == pytest.approx(
        caps[:, 0], abs=1e-5
    )


def test_an_unlimited_audit_is_plain_json(tmp_path):
    _, X, y, model = bits(0)
    result = redan.audit(
        model,
        X,
        y,
        rules={"default": "none", "features": [{"match": "f[0-3]", "allow": "increase"}]},
        budget=math.inf,
        jobs=1,
    )
    result.save(tmp_path)
    record = json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    assert record["summary"]["proven"] == result.summary["proven"] > 0
    assert record["summary"]["open"] == 0
