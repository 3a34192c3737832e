import subprocess

import catboost as cb
import numpy as np
import pandas as pd
import pytest
from support.parity_checks import assert_parity, beside_thresholds, numbers, three_classes

from redan.core.errors import InputError
from redan.models.detector import NotLowerable, Options
from redan.models.load import as_detector


def fit(X, y, kind=cb.CatBoostClassifier, **settings):
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return kind(**{"iterations": 8, "depth": 3} | settings, **quiet).fit(X, y)


@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nan_mode": "Max"},
        {"boosting_type": "Ordered", "boost_from_average": True},
        {"grow_policy": "Depthwise", "nan_mode": "Max"},
        {"grow_policy": "Lossguide"},
        {"loss_function": "CrossEntropy"},
        {"model_shrink_rate": 0.1},
        {"depth": 0},
    ],
    ids=str,
)
def test_parity_beside_thresholds(settings, missing):
    X, y = numbers(missing=missing)
    model = fit(X, y, **settings)
    detector = as_detector(model)
    X = np.vstack([X, *beside_thresholds(detector, X)])
    assert_parity(detector, X, model.predict_proba(X)[:, 1])
    assert np.array_equal(detector.score(X) > detector.threshold, model.predict(X))


def test_scale_bias_threshold_and_a_malicious_first_class():
    X, y = numbers()
    model = fit(X, np.array(["normal", "attack"])[y])
    model.set_scale_and_bias(7.0, [0.3])
    model.set_probability_threshold(0.3)
    detector = as_detector(model)
    assert_parity(detector, X, model.predict_proba(X)[:, list(model.classes_).index("attack")])
    assert np.array_equal(detector.score(X) > detector.threshold, model.predict(X) == "attack")


@pytest.mark.parametrize("loss", ["RMSE", "MAE", "Poisson", "Tweedie:variance_power=1.5"])
def test_each_link(loss):
    X, y = numbers()
    model = fit(X, y + 0.1, cb.CatBoostRegressor, loss_function=loss)
    assert_parity(as_detector(model), X, model.predict(X))


@pytest.mark.parametrize(
    "settings", [{}, {"loss_function": "MultiClassOneVsAll"}, {"grow_policy": "Lossguide"}], ids=str
)
def test_many_classes(settings):
    X, y = numbers()
    model = fit(X, np.array(["normal", "dos", "probe"])[three_classes(X, y)], **settings)
    total = model.predict_proba(X)[:, model.classes_ != "normal"].sum(axis=1)
    assert_parity(as_detector(model, Options(threshold=0.5)), X, total)


def test_two_classes_under_a_many_class_loss():
    X, y = numbers()
    model = fit(X, y, loss_function="MultiClass")
    assert_parity(as_detector(model), X, model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("settings", [{}, {"one_hot_max_size": 99}, {"loss_function": "MultiClass"}], ids=str)
def test_categorical_columns(settings):
    X, y = numbers()
    protos = ("udp", "tcp", "icmp")
    frame = pd.DataFrame(
        {"proto": np.array(protos)[three_classes(X, y)], "x": X[:, 0], "n": X[:, 1].astype(int)}
    )
    frame["n"] = frame["n"].abs() % 7 * 80
    X[:, 1] = frame["n"]
    y = (frame["n"] > 200) ^ (frame["proto"] == "udp") ^ (X[:, 0] > np.median(X[:, 0]))
    model = fit(frame, y.astype(int), cat_features=["proto", "n"], iterations=220, **settings)
    names = (*(f"proto={proto}" for proto in protos), "x", "n")
    detector = as_detector(model, Options().with_data(names=names, categories={"proto": protos}))
    assert detector.names == names
    rows = np.column_stack([*(frame.proto == proto for proto in protos), X[:, :2]])
    assert detector.score(rows) == pytest.approx(model.predict_proba(frame)[:, 1])
    # Every mix of indicators, with known and unknown numbers.
    rng = np.random.default_rng(0)
    rows = np.column_stack(
        [rng.integers(0, 2, (3000, 3)), rng.choice([*X[:, 0], np.nan], 3000), rng.integers(-2, 15, 3000) * 40]
    )
    assert_parity(detector, rows, detector.score(rows))


def test_numeric_categories_that_cannot_all_be_found_get_no_proof():
    X, y = numbers()
    frame = pd.DataFrame({"x": X[:, 2], "port": np.where(y, 10**6, np.arange(len(y)) % 3)})
    with pytest.raises(NotLowerable, match=r"which numbers it knows.*port"):
        as_detector(fit(frame, y, cat_features=["port"])).lower()


def test_the_rows_are_left_writable():
    X, y = numbers()
    rows = np.asfortranarray(X, np.float32)
    as_detector(fit(X, y)).score(rows)
    assert rows.flags.writeable


@pytest.mark.parametrize("layout", ["cbm", "json"])
def test_files(tmp_path, layout):
    X, y = numbers(missing=0.1)
    model = fit(pd.DataFrame(X, columns=list("abcd")), np.array(["normal", "attack"])[y], nan_mode="Max")
    model.save_model(str(tmp_path / "model"), layout)
    detector = as_detector(tmp_path / "model")
    assert detector.names == tuple("abcd")
    assert_parity(detector, X, model.predict_proba(X)[:, list(model.classes_).index("attack")])


def test_only_the_very_file_that_passed_its_trial_is_not_tried_again(tmp_path, monkeypatch):
    path = tmp_path / "model.cbm"
    fit(*numbers()).save_model(path)
    as_detector(path)

    def crash(command, **_):
        raise subprocess.CalledProcessError(-11, command)

    monkeypatch.setattr(subprocess, "run", crash)
    assert as_detector(path).description == "CatBoost, 8 trees"
    path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(InputError, match="CatBoost cannot read it"):
        as_detector(path)


def test_a_file_cut_short_and_an_unfitted_model_are_refused(tmp_path):
    fit(*numbers()).save_model(str(tmp_path / "model"))
    (tmp_path / "model").write_bytes((tmp_path / "model").read_bytes()[:900])
    with pytest.raises(InputError, match="model is damaged"):
        as_detector(tmp_path / "model")
    with pytest.raises(InputError, match="not fitted"):
        as_detector(cb.CatBoostClassifier())
