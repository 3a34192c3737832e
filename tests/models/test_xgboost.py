import json

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from scipy import sparse
from support.parity_checks import assert_parity, beside_thresholds, bits, numbers, three_classes

from redan.core.errors import InputError
from redan.data import table_from
from redan.models.detector import NotLowerable, Options
from redan.models.libraries.xgboost import open_bytes
from redan.models.libraries.xgboost.document import BoosterDocument
from redan.models.load import as_detector


def fit(X, y, kind=xgb.XGBClassifier, **settings):
    return kind(**{"n_estimators": 8, "max_depth": 3, "n_jobs": 1} | settings).fit(X, y)


def document(model):
    return json.loads(model.get_booster().save_raw("json"))


def test_b1_cells_are_cast_to_float32_and_compared_strictly():
    model = fit(np.repeat([[0.1], [0.3]], 20, axis=0), np.repeat([0, 1], 20), n_estimators=1)
    cut = np.float32(0.3)
    X = np.array([[0.3], [cut], [np.nextafter(cut, 0)], [np.nextafter(cut, 1)], [0.29999999]], float)
    assert model.predict(X).tolist() == [1, 1, 0, 1, 0]
    assert_parity(as_detector(model), X, model.predict_proba(X)[:, 1])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tree_method": "exact", "gamma": 2.0},
        {"tree_method": "approx"},
        {"kind": xgb.XGBRFClassifier},
        {"num_parallel_tree": 3, "subsample": 0.7},
        {"booster": "dart", "rate_drop": 0.5},
        {"missing": 2.0},
        {"missing": 0.0},
        {"base_score": 0.9999, "min_child_weight": 0},
        {"objective": "binary:hinge"},
        {"objective": "binary:logitraw"},
    ],
    ids=str,
)
def test_parity_beside_thresholds(settings):
    X, y = numbers(missing=0.05)
    model, gaps = fit(X, y, **settings), table_from(X, y).gaps
    detector = as_detector(model, Options().with_data(gaps=gaps))
    X = np.vstack([X, beside_thresholds(detector, X)])
    assert_parity(detector, X, model.predict_proba(X)[:, 1])
    assert np.array_equal(detector.score(X) > detector.threshold, model.predict(X))

    flipped = as_detector(model, Options(malicious=("0",)).with_data(gaps=gaps))
    assert np.array_equal(flipped.score(X) > flipped.threshold, model.predict(X) == 0)
    assert_parity(flipped, X, flipped.probability - model.predict_proba(X)[:, 1])


@pytest.mark.parametrize(
    "objective",
    ["reg:squarederror", "reg:logistic", "reg:absoluteerror", "count:poisson", "reg:gamma", "reg:tweedie"],
)
def test_each_link(objective):
    X, y = numbers()
    model = fit(X, 0.1 + 0.8 * y, xgb.XGBRegressor, objective=objective)
    assert as_detector(model).threshold is None
    assert_parity(as_detector(model), X, model.predict(X))


@pytest.mark.parametrize(
    "settings",
    [{}, {"objective": "multi:softmax"}, {"multi_strategy": "multi_output_tree"}, {"booster": "dart"}],
    ids=str,
)
def test_many_classes(settings):
    X, y = numbers()
    model = fit(X, three_classes(X, y), **settings)
    options = Options(benign=("1",), threshold=0.5)
    for detector in (as_detector(model, options), open_bytes(bytes(model.get_booster().save_raw()), options)):
        assert detector.threshold is None
        assert_parity(detector, X, 1 - model.predict_proba(X)[:, 1].astype(float))
    with pytest.raises(InputError, match="'0', '1', '2'"):
        as_detector(model)
    with pytest.raises(NotLowerable, match="more than one benign"):
        as_detector(model, Options(benign=("0", "1"), threshold=0.5)).lower()


@pytest.mark.parametrize("many", [False, True])
def test_linear_booster(many):
    X, y = bits()
    X[::7, 1] = np.nan
    model = fit(X, three_classes(X, y) if many else y, booster="gblinear", max_depth=None)
    detector = as_detector(model, Options(benign=("0",), threshold=0.5))
    assert_parity(detector, X, model.predict_proba(X)[:, 1:].sum(axis=1))
    X[1, 0] = np.inf
    assert np.isnan(detector.score(X[:3])).tolist() == [False, True, False]


@pytest.mark.parametrize("text", ["[2.4E-1]", "2.4E-1", "0.24"])
def test_b3_base_score_in_each_spelling(text):
    X, _ = bits(100)
    model = fit(X, np.arange(100) < 24)
    saved = document(model)
    assert saved["learner"]["learner_model_param"]["base_score"] == "[2.4E-1]"
    saved["learner"]["learner_model_param"]["base_score"] = text
    detector = open_bytes(json.dumps(saved).encode(), Options())
    assert detector.lower().form.bias == pytest.approx(np.log(0.24 / 0.76))
    assert_parity(detector, X, model.predict_proba(X)[:, 1])


def test_b4_the_wrapper_stops_early_and_the_booster_does_not(tmp_path):
    X, y = numbers()
    model = xgb.XGBClassifier(n_estimators=60, learning_rate=1, early_stopping_rounds=5)
    model.fit(X[:200], y[:200], eval_set=[(X[200:], y[200:])], verbose=False)
    booster = model.get_booster()
    stopped, whole = model.predict_proba(X)[:, 1], booster.predict(xgb.DMatrix(X))
    assert np.abs(stopped - whole).max() > 0.01
    model.save_model(tmp_path / "wrapper.json")
    booster.save_model(tmp_path / "booster.json")
    assert_parity(as_detector(model), X, stopped)
    assert_parity(as_detector(booster), X, whole)
    assert_parity(open_bytes((tmp_path / "wrapper.json").read_bytes(), Options()), X, stopped)
    assert_parity(open_bytes((tmp_path / "booster.json").read_bytes(), Options()), X, whole)
    assert as_detector(booster).threshold is None


def test_b5_drop_weights_apply_under_either_name():
    X, y = numbers()
    model = fit(X, y, booster="dart", rate_drop=0.5)
    saved = document(model)
    dart = saved["learner"]["gradient_booster"]
    assert min(dart["weight_drop"]) < 1
    assert_parity(as_detector(model), X, model.predict_proba(X)[:, 1])
    saved["learner"]["gradient_booster"] = dart["gbtree"] | {"weight_drop": dart["weight_drop"]}
    assert BoosterDocument(saved).drop_weights == pytest.approx(dart["weight_drop"])


def counts():
    X, y = bits(600)
    return X * np.random.default_rng(1).integers(1, 6, X.shape), y


def weights():
    X, y = bits(600)
    return X * np.random.default_rng(1).random(X.shape), y


@pytest.mark.parametrize("method", ["hist", "approx", "exact"])
@pytest.mark.parametrize("table", [bits, counts, weights])
@pytest.mark.parametrize("fitted_on", ["sparse", "dense", "dense with gaps"])
def test_b6_zeros_are_read_as_in_training(method, table, fitted_on):
    X, y = table()
    if fitted_on == "dense with gaps":
        X[np.random.default_rng(2).random(X.shape) < 0.1] = np.nan
    rows = sparse.csr_matrix(X) if fitted_on == "sparse" else X
    model = fit(rows, y, tree_method=method)
    names = tuple("abcdefgh")
    gaps = frozenset(names if np.isnan(X).any() else ())
    # Fractions fitted as a sparse matrix leave no sign in the splits, so only their container tells.
    container = "sparse" if fitted_on == "sparse" and table is weights else "array"
    detector = as_detector(model, Options().with_data(names=names, gaps=gaps, container=container))
    assert ("zero as missing" if fitted_on == "sparse" else "zero as a value") in detector.notes[0]
    assert_parity(detector, X, model.predict_proba(rows)[:, 1])


def test_b6_the_option_overrides_the_splits():
    X, y = bits()
    model = fit(sparse.csr_matrix(X), y)
    assert np.ptp(model.predict_proba(X)[:, 1]) == 0
    assert_parity(as_detector(model, Options(zeros="value")), X, model.predict_proba(X)[:, 1])
    model = fit(X, y)
    expected = model.predict_proba(sparse.csr_matrix(X))[:, 1]
    assert_parity(as_detector(model, Options(zeros="missing")), X, expected)


def test_categorical_codes():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, 9, 300), rng.random(300)])
    model = fit(
        X, np.isin(X[:, 0], [0, 3, 4, 7]) ^ (X[:, 1] > 0.8), feature_types=["c", "q"], enable_categorical=True
    )
    odd = [[code, 0.5] for code in (-1, -0.5, 0.5, 2.9999999999, 3.5, 9, 40, 1e9, np.nan)]
    X = np.vstack([X, odd])
    assert_parity(as_detector(model), X, model.predict_proba(X)[:, 1])


def test_categories_of_a_frame_are_matched_by_value():
    rng = np.random.default_rng(0)
    protos, ports = ("udp", "tcp", "icmp", "arp", "gre"), [22, 53, 80, 443, 8080]
    frame = pd.DataFrame({"proto": rng.choice(protos, 300), "port": rng.choice(ports, 300)}).astype(
        "category"
    )
    frame.loc[::9, "proto"] = None
    model = fit(
        frame, frame.proto.isin(["tcp", "arp"]) ^ frame.port.isin([53, 8080]), enable_categorical=True
    )
    names = (*(f"proto={proto}" for proto in protos), "port")
    X = np.column_stack([*(frame.proto == proto for proto in protos), frame.port]).astype(float)
    options = Options().with_data(names=names, categories={"proto": protos})
    for detector in (as_detector(model, options), open_bytes(bytes(model.get_booster().save_raw()), options)):
        assert detector.names == names
        assert_parity(detector, X, model.predict_proba(frame)[:, 1])


def test_the_model_is_left_as_it_was():
    X, y = bits()
    model = fit(X, y)
    before = model.get_booster().save_config(), model.get_booster().save_raw()
    detector = as_detector(model, Options(jobs=2))
    assert detector.score(X.astype(np.uint8)).tolist() == detector.score(X).tolist()
    assert detector.score(X[:0]).shape == (0,)
    assert (model.get_booster().save_config(), model.get_booster().save_raw()) == before


def test_a_subclass_that_scores_in_its_own_way_is_only_asked():
    class Shy(xgb.XGBClassifier):
        def predict_proba(self, X):
            return super().predict_proba(X) / 2

    X, y = bits()
    model = fit(X, y, Shy)
    assert as_detector(model, Options(threshold=0.4)).score(X) == pytest.approx(model.predict_proba(X)[:, 1])
    with pytest.raises(NotLowerable):
        as_detector(model).lower()


def test_a_regressor_with_its_own_predict_is_only_asked():
    class Doubled(xgb.XGBRegressor):
        def predict(self, X):
            return 2 * super().predict(X)

    X, y = bits()
    model = fit(X, y, Doubled)
    assert as_detector(model).score(X) == pytest.approx(model.predict(X))


def test_unfitted_and_many_target_models_are_refused():
    X, y = bits()
    with pytest.raises(InputError, match="not fitted"):
        as_detector(xgb.XGBClassifier())
    with pytest.raises(InputError, match="2 targets"):
        as_detector(fit(X, np.column_stack([y, 1 - y])))


def test_a_cut_at_one_among_fractions_does_not_hide_a_sparse_fit():
    rng = np.random.default_rng(0)
    X = np.c_[rng.poisson(1.5, (600, 5)), np.round(2 * rng.exponential(1, 600)) / 2]
    y = X[:, :5] @ [1, -1, 1, -1, 0.5] + 4 * (X[:, 5] == 0.5) > 1
    rows = sparse.csr_matrix(X)
    model = fit(rows, y, n_estimators=20)
    assert_parity(
        as_detector(model, Options().with_data(container="sparse")), X, model.predict_proba(rows)[:, 1]
    )


def test_an_old_file_without_its_categories_is_not_given_raw_values_as_codes():
    frame = pd.DataFrame({"port": pd.Categorical(np.resize([22, 80, 443], 90))})
    saved = document(fit(frame, frame.port == 80, enable_categorical=True))
    del saved["learner"]["gradient_booster"]["model"]["cats"]
    data = json.dumps(saved | {"version": [2, 1, 0]}).encode()
    with pytest.raises(InputError, match="holds the codes"):
        open_bytes(data, Options().with_data(names=("port",)))
    detector = open_bytes(data, Options().with_data(names=("f0",)))
    assert (detector.score(np.arange(3.0)[:, None]) > 0.5).tolist() == [False, True, False]


def test_a_classifiers_file_keeps_its_cut_on_margins(tmp_path):
    X = np.arange(200.0)[:, None]
    model = fit(X, np.random.default_rng(0).random(200) < X[:, 0] / 200, objective="binary:logitraw")
    model.save_model(tmp_path / "model.json")
    detector = as_detector(tmp_path / "model.json", Options())
    np.testing.assert_array_equal(detector.score(X) > detector.threshold, model.predict(X))
