import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from support.parity_checks import assert_parity, beside_thresholds, numbers, three_classes

import redan
from redan.core.errors import InputError
from redan.models.detector import NotLowerable, Options
from redan.models.libraries.lightgbm import open_bytes
from redan.models.load import as_detector

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")
BAGGING = {"subsample": 0.7, "subsample_freq": 1}


def fit(X, y, kind=lgb.LGBMClassifier, categorical_feature="auto", **settings):
    small = {"n_estimators": 8, "num_leaves": 6, "min_child_samples": 5, "min_data_per_group": 5}
    return kind(**small | settings, n_jobs=1, verbose=-1).fit(X, y, categorical_feature=categorical_feature)


def every_way(model, options=Options()):  # noqa: B008
    """The wrapper, its booster and its file."""
    booster = model.booster_
    saved = open_bytes(booster.model_to_string().encode(), options)
    return as_detector(model, options), as_detector(booster, options), saved


def test_b2_equality_goes_left_in_float64():
    model = fit(np.repeat([[0.1], [0.3]], 20, axis=0), np.repeat([0, 1], 20), n_estimators=1)
    cut = model.booster_.dump_model()["tree_info"][0]["tree_structure"]["threshold"]
    X = np.array([[np.nextafter(cut, 0)], [cut], [np.nextafter(cut, 1)]])
    assert model.predict(X).tolist() == [0, 0, 1]
    for detector in every_way(model):
        assert_parity(detector, X, model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"boosting_type": "dart", "drop_rate": 0.5, "skip_drop": 0},
        {"boosting_type": "rf", **BAGGING},
        {"data_sample_strategy": "goss"},
        {"sigmoid": 0.7},
        {"zero_as_missing": True},
        {"use_missing": False},
        {"objective": "cross_entropy"},
    ],
    ids=str,
)
def test_b7_parity_beside_thresholds_zeros_and_gaps(settings, missing):
    X, y = numbers(missing=missing)
    model = fit(X, y, **settings)
    X = np.vstack([X, beside_thresholds(as_detector(model), X)])
    for detector in every_way(model):
        assert_parity(detector, X, model.predict_proba(X)[:, 1])
    flipped = as_detector(model, Options(malicious=("0",)))
    assert_parity(flipped, X, model.predict_proba(X)[:, 0])
    assert np.array_equal(flipped.score(X) > flipped.threshold, model.predict(X) == 0)


@pytest.mark.parametrize(
    "objective", ["regression", "huber", "quantile", "poisson", "gamma", "tweedie", "cross_entropy_lambda"]
)
def test_each_link(objective):
    X, y = numbers()
    model = fit(X, 0.1 + 0.8 * y, lgb.LGBMRegressor, objective=objective)
    for detector in every_way(model):
        assert_parity(detector, X, model.predict(X))


@pytest.mark.parametrize(
    "settings", [{}, {"objective": "multiclassova"}, {"boosting_type": "rf", **BAGGING}], ids=str
)
def test_many_classes(settings):
    X, y = numbers()
    model = fit(X, np.array(["normal", "dos", "probe"])[three_classes(X, y)], **settings)
    expected = model.predict_proba(X)[:, [0, 2]].sum(axis=1)
    assert_parity(as_detector(model, Options(threshold=0.5)), X, expected)
    assert_parity(every_way(model, Options(benign=("1",), threshold=0.5))[2], X, expected)


def test_a_custom_objective_gives_margins():
    X, y = numbers()
    model = fit(X, y, objective=lambda y, margin: (margin - 2 * y + 1, np.ones(len(y))))
    for detector in every_way(model):
        assert not detector.probability
        assert_parity(detector, X, model.predict(X, raw_score=True))


def test_a_booster_that_keeps_later_rounds_stops_at_its_best():
    X, y = numbers()
    booster = fit(X, y).booster_
    booster.best_iteration = 3
    assert_parity(as_detector(booster), X, booster.predict(X, num_iteration=3))


def test_a_model_without_splits():
    X, y = numbers()
    model = fit(X, y, min_child_samples=1000)
    for detector in every_way(model):
        assert_parity(detector, X, model.predict_proba(X)[:, 1])


def test_linear_leaves():
    X, y = numbers(missing=0.1)
    model = fit(X, y, linear_tree=True)
    for detector in every_way(model):
        assert_parity(detector, X, model.predict_proba(X)[:, 1])


def test_what_cannot_be_lowered_still_scores():
    X, y = numbers()
    model = fit(X, 3 * y, lgb.LGBMRegressor, reg_sqrt=True)
    for detector in every_way(model):
        assert detector.score(X) == pytest.approx(model.predict(X))
        with pytest.raises(NotLowerable, match="reg_sqrt"):
            detector.lower()


def test_b8_categorical_splits_are_set_membership():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.choice([0, 1, 2, 3, 4, 7, 8, 40, 70], 400), rng.random(400)])
    model = fit(X, np.isin(X[:, 0], [0, 3, 4, 40]) ^ (X[:, 1] > 0.8), categorical_feature=[0])
    X = np.vstack([X, [[code, 0.5] for code in (-1, -0.5, 0.5, 2.99, 5, 39, 41, 500, 1e12, np.nan)]])
    for detector in every_way(model):
        assert_parity(detector, X, model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("ordered", [False, True])
def test_categories_of_a_frame_are_matched_by_value(ordered):
    rng = np.random.default_rng(0)
    protos = ("udp", "tcp", "icmp", "arp", "gre", "unseen")
    frame = pd.DataFrame(
        {"ip proto": rng.choice(protos[:5], 400), "port": rng.choice([22, 53, 80, 443, 8080], 400)}
    )
    y = frame["ip proto"].isin(["tcp", "arp"]) ^ frame.port.isin([53, 8080])
    kinds = {"ip proto": pd.CategoricalDtype(ordered=ordered), "port": "category"}
    model = fit(frame.astype(kinds), y)
    frame.loc[::7, "ip proto"], frame.loc[::9, "ip proto"], frame.loc[::11, "port"] = "unseen", None, 1
    names = (*(f"ip proto={proto}" for proto in protos), "port")
    X = np.column_stack([*(frame["ip proto"] == proto for proto in protos), frame.port]).astype(float)
    for detector in every_way(model, Options().with_data(names=names, categories={"ip proto": protos})):
        assert detector.names == names
        assert_parity(detector, X, model.predict_proba(frame.astype(kinds))[:, 1])


def test_b9_names_are_spelt_as_the_data_spells_them():
    X, y = numbers()
    model = fit(pd.DataFrame(X, columns=["Flow Duration", " Total Bytes", "a_b", "c"]), y)
    options = Options().with_data(names=("c", "a b", "a_b", "Total Bytes", "Flow Duration"))
    for detector in every_way(model, options):
        assert detector.names == ("Flow Duration", "Total Bytes", "a_b", "c")
    assert as_detector(model, options.with_data(names=("c",))).names[0] == "Flow_Duration"
    assert as_detector(fit(X, y)).names is None


def test_a_large_model_is_parsed_in_batches_and_loaded_from_a_file(monkeypatch):
    monkeypatch.setattr("redan.models.libraries.lightgbm.adapter.LARGE_BYTES", 0)
    monkeypatch.setattr("redan.models.libraries.lightgbm.text.PARSED_BYTES", 100)
    X = np.random.default_rng(0).normal(size=(400, 3))
    model = fit(X, X[:, 0] * X[:, 1] > 0)
    assert_parity(every_way(model)[2], X, model.predict_proba(X)[:, 1])


def test_a_number_that_moves_to_the_next_tree_is_refused():
    X = np.random.default_rng(0).normal(size=(400, 3))
    head, first, rest = fit(X, X[:, 0] > X[:, 1]).booster_.model_to_string().split("\nthreshold=", 2)
    number, first = first.split(" ", 1)
    with pytest.raises(ValueError, match="node arrays"):
        open_bytes(f"{head}\nthreshold={first}\nthreshold={number} {rest}".encode(), Options())


def test_an_unfitted_model_is_refused():
    with pytest.raises(InputError, match="not fitted"):
        as_detector(lgb.LGBMClassifier())


@pytest.mark.parametrize(("allow", "start", "way"), [("increase", 0, 1), ("decrease", 1, -1)])
def test_bounds_and_edits_hold_in_the_float32_of_the_data(allow, start, way):
    X = np.repeat(2.0**24 + 2 * np.arange(40), 10).astype(np.float32)[:, None]
    y = (X[:, 0] >= 2**24 + 40) == start
    model, row = fit(X, y), X[y][-start:][:1]
    rules = {"features": [{"names": ["f0"], "allow": allow, "price": 1, "integer": True}]}
    found = redan.audit(model, row, [1], rules=rules, budget=100).rows.row(0, named=True)
    tried = (row.astype(float) + way * np.arange(100)[:, None]).astype(np.float32)
    assert found["lower"] == found["upper"] == np.argmin(model.predict(tried))
