"""Pipelines, searches, calibration and voting, lowered to the raw columns."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import preprocessing as prep
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.feature_selection import RFE, SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC
from support.parity_checks import beside_thresholds, bits, numbers, three_classes
from support.scikit_checks import assert_faithful, check, fitted

from redan.models.detector import NotLowerable, Options
from redan.models.forms import Linear
from redan.models.load import as_detector

LINEAR = LogisticRegression()
NETWORK = MLPClassifier((6,), max_iter=15, learning_rate_init=0.05, random_state=0)
FOREST = RandomForestClassifier(4, random_state=0)
BOOSTED = HistGradientBoostingClassifier(max_iter=4, min_samples_leaf=5)
SCALERS = [
    prep.StandardScaler(),
    prep.StandardScaler(with_mean=False, copy=False),
    prep.StandardScaler(with_std=False),
    prep.MinMaxScaler((-1, 2)),
    prep.MaxAbsScaler(),
    prep.RobustScaler(),
    make_pipeline(prep.StandardScaler(), SelectKBest(k=3), "passthrough", prep.MinMaxScaler()),
    make_union(prep.StandardScaler(), prep.MaxAbsScaler()),
    make_column_transformer((prep.RobustScaler(), [3, 0]), ("drop", [2]), remainder="passthrough"),
]


def name(thing):
    return getattr(thing, "__name__", type(thing).__name__)


def pipeline(X, y, *steps):
    return fitted(clone(make_pipeline(*steps)), X.copy(), y)


def test_a5_a_scaled_linear_model_is_lowered_in_raw_units():
    X, y = numbers()
    model = pipeline(X, y, prep.StandardScaler(), LINEAR)
    form = check(model, X).lower().form
    assert isinstance(form, Linear)
    np.testing.assert_allclose(form.layer.weights[:, 0], model[1].coef_[0] / model[0].scale_)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("step", [*SCALERS, PCA(3, whiten=True), TruncatedSVD(3, random_state=0)], ids=name)
def test_sums_behind_linear_steps(step, dtype):
    X, y = numbers()
    # The offset makes the scaler cancel most of each cell's digits.
    X = (np.arcsinh(X) + np.array([300, 0, 0, 0])).astype(dtype)
    for last in (LINEAR, NETWORK):
        model, rows = pipeline(X, y, step, last), X.copy()
        assert_faithful(
            as_detector(model, Options().with_data(dtype=dtype)), rows, 1e-7 if dtype == np.float64 else 0.2
        )
        np.testing.assert_array_equal(rows, X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "step", [*SCALERS, prep.MinMaxScaler(clip=True), prep.Binarizer(threshold=0.3)], ids=name
)
def test_trees_behind_rising_steps_split_at_the_same_floats(step, dtype):
    X, y = numbers()
    for last in (FOREST, BOOSTED):
        detector = as_detector(pipeline(X.astype(dtype), y, step, last), Options().with_data(dtype=dtype))
        assert_faithful(detector, np.vstack([X, beside_thresholds(detector, X)]))


@pytest.mark.parametrize("last", [LINEAR, NETWORK, FOREST], ids=name)
@pytest.mark.parametrize(
    "steps",
    [
        (SimpleImputer(), prep.StandardScaler()),
        (prep.MinMaxScaler(), SimpleImputer(strategy="most_frequent")),
        (make_column_transformer((SimpleImputer(strategy="median"), [0, 1, 4])),),
    ],
)
def test_imputers(steps, last):
    X, y = numbers(missing=0.1)
    X = np.column_stack([np.arcsinh(X), np.full(len(X), np.nan)])
    scores = check(pipeline(X, y, *steps, last), X).score(X)
    assert not np.isnan(scores).any()


def test_trees_behind_missing_indicators_and_numeric_codes():
    X, y = numbers(missing=0.1)
    y = y ^ np.isnan(X[:, 0])
    codes = make_column_transformer(
        (prep.OneHotEncoder(handle_unknown="ignore"), [1]),
        (prep.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), [1, 2]),
        (SimpleImputer(add_indicator=True), [0, 3]),
    )
    detector = check(pipeline(X, y, codes, prep.StandardScaler(), FOREST), X)
    assert_faithful(detector, beside_thresholds(detector, X))


def flows(seed=0):
    X, y = numbers(seed=seed)
    rng = np.random.default_rng(seed)
    proto = rng.choice(np.array(["tcp", "udp", " icmp", np.nan], object), len(X))
    state = rng.choice([f"s{k}" for k in range(12)], len(X))
    frame = pd.DataFrame({"id": range(len(X)), "proto": proto, "a": X[:, 0], "state": state, "b": X[:, 1]})
    return frame, y ^ (proto == "udp") ^ (state == "s3")


def as_table(frame, names):
    """The frame's cells under feature names such as `proto=tcp`."""
    text = frame.astype(object).fillna("").astype(str)
    cells = [text[name.split("=")[0]] == name.split("=")[1] if "=" in name else frame[name] for name in names]
    return np.column_stack(cells).astype(float)


@pytest.mark.parametrize("last", [LINEAR, NETWORK, FOREST], ids=name)
@pytest.mark.parametrize(
    "encoder",
    [
        prep.OneHotEncoder(handle_unknown="ignore"),
        prep.OneHotEncoder(handle_unknown="infrequent_if_exist", drop="first", max_categories=4),
        prep.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-3, encoded_missing_value=-1),
        make_pipeline(SimpleImputer(strategy="most_frequent"), prep.OneHotEncoder(handle_unknown="ignore")),
    ],
    ids=name,
)
@pytest.mark.filterwarnings("ignore:Found unknown categories")
def test_text_columns(encoder, last):
    frame, y = flows()
    columns = make_column_transformer((encoder, ["state", "proto"]), (prep.StandardScaler(), ["a", "b"]))
    model = pipeline(frame, y, columns, prep.MaxAbsScaler(), last)
    # The audited rows lack most known states, hold a new protocol, and a state that Redan is not told of.
    frame.loc[:20, "proto"], frame.loc[10:30, "state"] = "sctp", "new"
    options = {"names": ("a", "b"), "categories": {"proto": ("", " icmp", "sctp", "tcp"), "state": ("s1",)}}
    names = as_detector(model, Options().with_data(**options)).names
    assert {"proto=udp", "state=s3", "proto=sctp"} <= {*names}
    assert "id" not in names
    X = as_table(frame, names)
    detector = check(model, X, frame, data=options)
    np.testing.assert_allclose(detector.score(X), model.predict_proba(frame)[:, 1], atol=1e-12)


def test_histogram_boosting_reads_text_itself():
    frame, y = flows()
    frame = frame.astype({"proto": "category", "state": "category"})
    model = fitted(clone(BOOSTED), frame, y)
    check(model, as_table(frame, as_detector(model).names), frame)


def test_an_unknown_category_that_the_encoder_refuses_has_no_score():
    frame, y = flows()
    frame = frame[["state"]].copy()
    model = pipeline(frame, y, prep.OneHotEncoder(), LINEAR)
    frame.loc[7, "state"] = "new"
    detector = as_detector(model, Options().with_data(categories={"state": ("new",)}))
    scores = assert_faithful(detector, as_table(frame, detector.names))
    assert np.flatnonzero(np.isnan(scores)).tolist() == [7]


SCALED = make_pipeline(prep.StandardScaler(), NETWORK)
VOTERS = [("linear", LINEAR), ("off", "drop"), ("forest", FOREST), ("network", SCALED)]
WRAPPERS = [
    GridSearchCV(make_pipeline(prep.StandardScaler(), LINEAR), {"logisticregression__C": [1, 9]}, cv=2),
    OneVsRestClassifier(LinearSVC()),
    OneVsRestClassifier(FOREST),
    RFE(LINEAR, n_features_to_select=4),
    FixedThresholdClassifier(FOREST, threshold=0.25),
    FixedThresholdClassifier(FOREST, threshold=0.25, pos_label=0),
    FixedThresholdClassifier(LINEAR, threshold=-1.0, response_method="decision_function"),
    make_pipeline(prep.MinMaxScaler(), TunedThresholdClassifierCV(LINEAR, cv=2, thresholds=9)),
    *(
        CalibratedClassifierCV(inner, method=method, cv=2, ensemble=ensemble)
        for inner in (LinearSVC(), FOREST)
        for method in ("sigmoid", "isotonic")
        for ensemble in (True, False)
    ),
    CalibratedClassifierCV(BOOSTED, method="temperature", cv=2),
    VotingClassifier(VOTERS, voting="soft", weights=[1, 5, 2, 3]),
    VotingClassifier([*VOTERS, ("margin", LinearSVC())]),
    make_pipeline(prep.RobustScaler(), VotingClassifier(VOTERS, weights=[1, 5, 2, 1])),
    VotingClassifier([("a", CalibratedClassifierCV(LinearSVC(), cv=2)), ("b", FOREST)], voting="soft"),
]


@pytest.mark.parametrize("model", WRAPPERS, ids=name)
def test_wrappers_follow_their_own_predict(model):
    if getattr(model, "method", None) == "temperature":
        pytest.importorskip("sklearn", "1.8", "temperature scaling is newer")
    X, y = bits()
    model = fitted(clone(model), X, y)
    for malicious in "01":
        check(model, X, malicious=(malicious,))


def test_frozen_and_many_class_wrappers():
    X, y = bits()
    frozen = FrozenEstimator(fitted(clone(SCALED), X, y))
    check(frozen, X)
    check(fitted(CalibratedClassifierCV(frozen), X, y), X)
    for model in (
        OneVsRestClassifier(LinearSVC()),
        SCALED,
        VotingClassifier([("a", FOREST), ("b", FOREST)], voting="soft"),
    ):
        check(fitted(clone(model), X, three_classes(X, y)), X, benign=("0",))


def test_voters_that_treat_a_missing_cell_differently_are_never_misread():
    X, y = numbers(missing=0.1)
    filled = [
        (how, make_pipeline(SimpleImputer(strategy=how), prep.StandardScaler(), LINEAR))
        for how in ("mean", "median")
    ]
    for voters, agreed in (
        ([filled[0], ("b", filled[0][1])], True),
        (filled, False),
        ([filled[0], ("f", FOREST)], False),
    ):
        detector = as_detector(fitted(VotingClassifier(voters, voting="soft"), X, y))
        scores, (low, high) = detector.score(X), detector.lower().score_range(X)
        assert not ((scores < low) | (scores > high)).any()
        assert np.isnan(low).any() != agreed


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosters_inside_wrappers(library):
    module = pytest.importorskip(library)
    options = {"n_estimators": 4, "n_jobs": 1}
    booster = (
        module.XGBClassifier(**options)
        if library == "xgboost"
        else module.LGBMClassifier(verbose=-1, **options)
    )
    X, y = numbers()
    detector = check(pipeline(X, y, prep.StandardScaler(), booster), X, tight=1e-4)
    assert_faithful(detector, beside_thresholds(detector, X), 1e-4)
    for model in (
        CalibratedClassifierCV(booster, cv=2),
        *(
            VotingClassifier([("a", booster), ("b", FOREST), ("c", SCALED)], voting=how)
            for how in ("soft", "hard")
        ),
    ):
        check(fitted(model, X, y), X, tight=1e-3)
    # To XGBoost, the zeros of a sparse matrix are missing cells, whoever made the matrix.
    X, y = bits()
    check(pipeline(sparse.csr_matrix(X), y, SelectKBest(k=6), booster), X, sparse.csr_matrix(X), tight=1e-4)
    check(pipeline(X, y, SelectKBest(k=6), booster), X, tight=1e-4)
    frame, y = flows()
    model = pipeline(frame, y, make_column_transformer((prep.OneHotEncoder(), ["state"])), booster)
    options = {"names": ("state=s1",), "categories": {"state": ("s1",)}}
    check(
        model,
        as_table(frame, as_detector(model, Options().with_data(**options)).names),
        frame,
        1e-4,
        data=options,
    )


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ((prep.SplineTransformer(), LINEAR), "SplineTransformer"),
        ((prep.FunctionTransformer(np.sin), FOREST), "FunctionTransformer step runs sin"),
        ((SimpleImputer(missing_values=0), LINEAR), "takes 0 for a missing value"),
    ],
)
def test_steps_that_are_not_modelled_still_score(steps, reason):
    X, y = bits()
    model = pipeline(X, y, *steps)
    detector = as_detector(model)
    np.testing.assert_allclose(detector.score(sparse.csr_array(X)), model.predict_proba(X)[:, 1], atol=1e-12)
    with pytest.raises(NotLowerable, match=reason):
        detector.lower()
