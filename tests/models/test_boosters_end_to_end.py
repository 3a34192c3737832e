"""Audits of each booster, as an object and as a file, against exhaustive search with its own library."""

import catboost as cb
import joblib
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost as xgb
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support.exhaustive import assert_agrees, cheapest, random_rules
from support.parity_checks import bits, three_classes

import redan
from redan.models.load import as_detector

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")
X, y = bits(400)
ROWS = X[y == 1][:25]


def xgboost(**settings):
    return xgb.XGBClassifier(n_estimators=10, n_jobs=1, **{"max_depth": 3} | settings)


def lightgbm(**settings):
    return lgb.LGBMClassifier(
        n_estimators=15, num_leaves=6, min_child_samples=5, n_jobs=1, verbose=-1, **settings
    )


def catboost(**settings):
    return cb.CatBoostClassifier(15, 0.4, 3, verbose=0, allow_writing_files=False, thread_count=1, **settings)


MODELS = {
    "xgboost": xgboost(),
    "xgboost dart": xgboost(booster="dart", rate_drop=0.5),
    "xgboost linear": xgboost(booster="gblinear", max_depth=None),
    "xgboost forest": xgb.XGBRFClassifier(n_estimators=10, max_depth=4, n_jobs=1),
    "lightgbm": lightgbm(),
    "lightgbm dart": lightgbm(boosting_type="dart"),
    "lightgbm forest": lightgbm(boosting_type="rf", subsample=0.7, subsample_freq=1),
    "lightgbm zero as missing": lightgbm(zero_as_missing=True),
    "catboost": catboost(),
    "catboost lossguide": catboost(grow_policy="Lossguide"),
}


def check(given, score, rows=ROWS, **options):
    rules = random_rules(np.random.default_rng(3), X.shape[1])
    result = redan.audit(
        given, rows, np.ones(len(ROWS), int), rules=rules, budget=3, threshold=0.5, **options
    )
    assert result.record["model"]["no_form"] is None
    truth = cheapest(score, ROWS, rules)
    assert len(set(truth)) > 2
    assert_agrees(result, truth)


@pytest.mark.parametrize("many", [False, True], ids=["two classes", "three classes"])
@pytest.mark.parametrize("name", MODELS)
def test_objects(name, many):
    model = clone(MODELS[name]).fit(X, three_classes(X, y) if many else y)
    check(model, lambda rows: model.predict_proba(rows)[:, 1:].sum(axis=1), benign=0)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("xgboost", lambda model, path: path.write_bytes(model.get_booster().save_raw("json"))),
        ("xgboost", lambda model, path: path.write_bytes(model.get_booster().save_raw("ubj"))),
        ("xgboost", skops.io.dump),
        ("lightgbm", lambda model, path: model.booster_.save_model(path)),
        ("lightgbm", skops.io.dump),
        ("catboost", lambda model, path: model.save_model(str(path))),
        ("catboost", lambda model, path: model.save_model(str(path), "json")),
        ("catboost", joblib.dump),
    ],
)
def test_files(tmp_path, name, save):
    model = clone(MODELS[name]).fit(X, y)
    save(model, tmp_path / "model")
    check(tmp_path / "model", lambda rows: model.predict_proba(rows)[:, 1], trust_pickle=save is joblib.dump)


@pytest.mark.parametrize(
    ("fitted_as", "audited_as"),
    [(np.asarray, np.asarray), (sparse.csr_matrix, sparse.csr_matrix), (sparse.csr_matrix, np.asarray)],
)
def test_bits_are_read_as_in_training(fitted_as, audited_as):
    model = xgboost().fit(fitted_as(X), y)
    check(model, lambda rows: model.predict_proba(fitted_as(rows))[:, 1], audited_as(ROWS))


def test_b6_a_model_misread_as_constant_is_refused():
    with pytest.raises(ValueError, match="same score"):
        redan.audit(xgboost().fit(sparse.csr_matrix(X), y), X, y, zeros="value")


def test_b9_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=[f"call {number}" for number in range(8)])
    model = lightgbm().fit(frame, y)
    backwards = frame[y == 1][:25].iloc[:, ::-1]
    result = redan.audit(model.booster_, backwards, np.ones(25, int), budget=3)
    assert_agrees(result, cheapest(model.booster_.predict, ROWS))
    with pytest.raises(ValueError, match=r"call.3"):
        redan.audit(model.booster_, backwards.drop(columns="call 3"), np.ones(25, int))


def test_linear_leaves_are_proven():
    model = lightgbm(linear_tree=True).fit(X, y)
    result = redan.audit(model, ROWS, np.ones(25, int), budget=3)
    assert_agrees(result, cheapest(model.booster_.predict, ROWS))
    assert result.record["model"]["no_form"] is None
    assert (result.rows["status"] == "evaded").any()


WITH_TEXT = {
    "xgboost": xgboost(enable_categorical=True),
    "lightgbm": lightgbm(),
    "searched xgboost": GridSearchCV(xgboost(enable_categorical=True), {"max_depth": [2]}, cv=2),
    "searched lightgbm": GridSearchCV(lightgbm(), {"num_leaves": [4]}, cv=2),
    "encoder of an array": make_pipeline(
        make_column_transformer((SimpleImputer(strategy="most_frequent"), ["proto"])),
        OneHotEncoder(),
        xgboost(),
    ),
}


@pytest.mark.parametrize("model", WITH_TEXT.values(), ids=WITH_TEXT)
def test_the_attacker_can_use_a_category_that_no_audited_row_has(model):
    rng = np.random.default_rng(0)
    kinds = pd.Categorical(rng.choice(["tcp", "udp", "icmp"], 400))
    frame = pd.DataFrame({"proto": kinds, "bit": X[:, 0]})
    model = clone(model).fit(frame, kinds != "icmp")
    attacks = frame[kinds != "icmp"][:20]
    result = redan.audit(model, attacks, np.ones(20), budget=2)
    assert "known from the data or the model: 'icmp', 'tcp', 'udp'." in repr(result)
    rows = result.rows
    assert rows["upper"].to_list() == rows["lower"].to_list() == [1] * 20
    assert rows["edits"].to_list() == [{"proto": "icmp"}] * 20


@pytest.mark.parametrize("method", ["hist", "exact"])
@pytest.mark.parametrize("held", [sparse.csr_matrix, np.array])
def test_b6_behind_a_scaler(method, held):
    model = make_pipeline(StandardScaler(with_mean=False), xgboost(tree_method=method)).fit(held(X), y)
    for rows in (ROWS, held(ROWS)):
        check(model, lambda rows: model.predict_proba(held(rows))[:, 1], rows)


def test_b6_with_few_bits_among_numbers():
    numbers = np.random.default_rng(0).normal(size=(len(X), 5))
    rows = np.c_[X[:, :2], numbers]
    labels = (3 * rows[:, 0] - 3 * rows[:, 1] + numbers.sum(axis=1) > 0).astype(int)
    model = xgboost().fit(sparse.csr_matrix(rows), labels)
    expected = model.predict_proba(sparse.csr_matrix(rows))[:, 1]
    assert (model.predict_proba(rows)[:, 1] != expected).any()
    np.testing.assert_array_equal(as_detector(model).score(rows), expected)
