"""DREBIN's own form: a list of feature names for each app, and a model fitted on dicts."""

import json

import numpy as np
import pytest
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from support.exhaustive import assert_agrees, cheapest
from xgboost import XGBClassifier

import redan
from redan.data import read_table
from redan.rules.draft import draft

NAMES = [f"permission::P{k}" for k in range(4)] + [f"api_call::c{k}" for k in range(4)]


def dicts(X):
    return [{name: 1 for name, cell in zip(NAMES, row, strict=True) if cell} for row in X]


@pytest.mark.parametrize("classifier", [LogisticRegression(), XGBClassifier(n_estimators=8, n_jobs=1)])
@pytest.mark.parametrize("preset", [None, "drebin"])
def test_drafted_rules_cover_the_features_that_the_audited_apps_lack(classifier, preset, tmp_path):
    X = np.random.default_rng(0).integers(0, 2, (300, 8))
    y = (X @ [3, -3, 1, 1, 2, -2, 1, 1] > 2).astype(int)
    model = make_pipeline(DictVectorizer(), classifier).fit(dicts(X), y)
    X = X[(y == 1) & (X[:, 1] == 0) & (X[:, 5] == 0)]
    apps, rules = tmp_path / "apps.jsonl", tmp_path / "rules.toml"
    apps.write_text("".join(json.dumps({"label": 1, "features": list(app)}) + "\n" for app in dicts(X)))
    rules.write_text(draft(read_table(apps), preset))

    ways = ["increase" if preset else "both"] * 4 + ["both"] * 4
    same = {"features": [{"allow": way, "price": 1.0} for way in ways]}
    truth = cheapest(lambda rows: model.predict_proba(dicts(rows))[:, 1], X, same)
    assert_agrees(redan.audit(model, apps, rules=rules), truth)
