"""Resampling ensembles, stacks, naive Bayes, kernels and regressors, against brute force."""

import itertools

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from imblearn import ensemble as resampling
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline
from lightgbm import LGBMClassifier
from sklearn import calibration, ensemble, naive_bayes, svm
from sklearn.base import clone, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support.exhaustive import assert_agrees, cheapest, every_row, random_rules
from support.parity_checks import bits
from support.scikit_checks import check, fitted
from xgboost import XGBClassifier, XGBRegressor

import redan
from redan.core.errors import InputError
from redan.models.detector import NotLowerable, Options
from redan.models.forms.backprop import rounding_error
from redan.models.load import as_detector

SMALL = {"n_estimators": 5, "random_state": 0}
LINEAR = LogisticRegression()
FOREST = ensemble.RandomForestClassifier(min_samples_leaf=2, **SMALL)
XGBOOST = XGBClassifier(max_depth=3, n_jobs=1, **SMALL)
LINEAR_TREES = LGBMClassifier(
    linear_tree=True, num_leaves=5, learning_rate=0.5, n_jobs=1, verbose=-1, **SMALL
)
MEMBERS = [("forest", FOREST), ("xgboost", XGBOOST), ("svm", svm.LinearSVC())]
REGRESSORS = [("ridge", Ridge()), ("tree", DecisionTreeRegressor(max_depth=4, random_state=0))]

CLASSIFIERS = {
    "SMOTE": make_pipeline(StandardScaler(), SMOTE(random_state=0), XGBOOST),
    "balanced forest": resampling.BalancedRandomForestClassifier(min_samples_leaf=2, **SMALL),
    "balanced bagging": resampling.BalancedBaggingClassifier(max_features=0.8, **SMALL),
    "easy ensemble": resampling.EasyEnsembleClassifier(
        3, ensemble.AdaBoostClassifier(**SMALL), random_state=0
    ),
    "RUSBoost": resampling.RUSBoostClassifier(DecisionTreeClassifier(max_depth=2), **SMALL),
    "stack": ensemble.StackingClassifier(MEMBERS, cv=2),
    "stack with the columns": ensemble.StackingClassifier(MEMBERS, RidgeClassifier(), cv=2, passthrough=True),
    "stack of labels": ensemble.StackingClassifier(MEMBERS, cv=2, stack_method="predict"),
    "Bernoulli": make_pipeline(StandardScaler(), naive_bayes.BernoulliNB()),
    "multinomial": naive_bayes.MultinomialNB(),
    "complement": make_pipeline(MinMaxScaler(), naive_bayes.ComplementNB()),
    "categorical": naive_bayes.CategoricalNB(),
    "Gaussian": naive_bayes.GaussianNB(),
    "QDA": make_pipeline(StandardScaler(), QuadraticDiscriminantAnalysis(reg_param=0.05)),
    "AdaBoost": ensemble.AdaBoostClassifier(
        DecisionTreeClassifier(max_depth=2), n_estimators=9, random_state=0
    ),
    "linear trees": make_pipeline(StandardScaler(), LINEAR_TREES),
    "linear trees of logarithms": make_pipeline(FunctionTransformer(np.log1p), LINEAR_TREES),
    "RBF of components": make_pipeline(StandardScaler(), PCA(2), svm.SVC()),
    "calibrated": CalibratedClassifierCV(make_pipeline(StandardScaler(), svm.LinearSVC()), cv=2),
    "RBF": make_pipeline(StandardScaler(), svm.SVC()),
    "cubic kernel": make_pipeline(StandardScaler(), svm.SVC(kernel="poly", coef0=1)),
    "sigmoid kernel": make_pipeline(StandardScaler(), svm.SVC(kernel="sigmoid", gamma=0.1)),
}
SCORERS = {
    "ridge": Ridge(),
    "forest regressor": ensemble.RandomForestRegressor(min_samples_leaf=3, **SMALL),
    "bagging regressor": ensemble.BaggingRegressor(DecisionTreeRegressor(min_samples_leaf=3), **SMALL),
    "boosting regressor": ensemble.GradientBoostingRegressor(learning_rate=0.5, **SMALL),
    "histogram regressor": ensemble.HistGradientBoostingRegressor(max_iter=5, learning_rate=0.5),
    "network regressor": make_pipeline(
        StandardScaler(),
        MLPRegressor(hidden_layer_sizes=6, max_iter=40, learning_rate_init=0.03, random_state=0),
    ),
    "SVR": make_pipeline(StandardScaler(), svm.SVR()),
    "voting regressor": ensemble.VotingRegressor(REGRESSORS),
    "stacking regressor": ensemble.StackingRegressor(REGRESSORS, cv=2),
    "XGBoost regressor": make_pipeline(StandardScaler(), XGBRegressor(max_depth=3, n_jobs=1, **SMALL)),
}
KINDS = CLASSIFIERS | SCORERS
MANY_CLASSES = (
    "balanced forest",
    "RUSBoost",
    "Bernoulli",
    "multinomial",
    "categorical",
    "Gaussian",
    "QDA",
    "linear trees",
    "calibrated",
    "AdaBoost",
)
THRESHOLD = 0.4321


def counts():
    """Three columns of whole numbers from 0 to 11."""
    rng = np.random.default_rng(0)
    X = rng.integers(0, 12, (300, 3)).astype(float)
    return X, (X[:, 0] - X[:, 1] + 0.1 * (X[:, 2] - 5) ** 2 + rng.normal(size=300) > 0).astype(int)


def flags(model):
    return lambda rows: (model.predict(rows) > (THRESHOLD if is_regressor(model) else 0)).astype(float)


def audit(model, rows, rules, **options):
    threshold = THRESHOLD if is_regressor(model) else None
    labels = np.ones(len(rows), int)
    result = redan.audit(model, rows, labels, rules=rules, budget=3, threshold=threshold, jobs=1, **options)
    assert result.record["model"]["no_form"] is None
    assert not {"sample-search", "score-search"} & set(result.rows["attack"].drop_nulls())
    return result


def check_numeric_edits(model, rows, **options):
    entry = {"names": ["f0", "f1", "f2"], "allow": "both", "price": 1, "integer": True, "min": 0, "max": 11}
    result = audit(model, rows, {"features": [entry]}, **options)
    grid = np.array(list(itertools.product(range(12), repeat=3)), float)
    passing = grid[flags(model)(grid) == 0]
    assert_agrees(result, np.abs(rows[:, None] - passing).sum(axis=2).min(axis=1), exact=False)
    assert set(result.rows["status"]) - {"missed"} == {"evaded", "proven"}


@pytest.mark.parametrize("name", KINDS)
def test_flips(name):
    model, rows = fitted(clone(KINDS[name]), *bits()), every_row(8)[::9]
    rules = random_rules(np.random.default_rng(0), 8)
    assert_agrees(audit(model, rows, rules), cheapest(flags(model), rows, rules))


@pytest.mark.parametrize("name", KINDS)
def test_numeric_edits(name):
    X, y = counts()
    check_numeric_edits(fitted(clone(KINDS[name]), X, y), X[:40])


@pytest.mark.parametrize("name", MANY_CLASSES)
def test_many_classes(name):
    X, y = counts()
    model = fitted(clone(KINDS[name]), X, y * (1 + (X[:, 2] > 5)))
    check_numeric_edits(model, X[:40], benign=0)
    check(model, X, tight=1e-3, benign=("0",))
    detector = as_detector(model, Options(benign=("0",), threshold=0.5))
    assert detector.lower().score(X) == pytest.approx(1 - model.predict_proba(X)[:, 0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", KINDS)
def test_the_first_class_may_be_the_malicious_one(name, dtype):
    X, y = counts()
    X = X.astype(dtype)
    model = fitted(clone(KINDS[name]), X, y)
    check(
        model,
        X,
        tight=0.5 if dtype == np.float32 else 0.002,
        data={"dtype": dtype},
        malicious=("0",),
        benign=("1",),
    )


@pytest.mark.skipif(not hasattr(calibration, "_TemperatureScaling"), reason="new in scikit-learn 1.8")
def test_temperature_scaling_of_many_classes():
    X, y = counts()
    model = fitted(CalibratedClassifierCV(LINEAR, method="temperature", cv=2), X, y * (1 + (X[:, 2] > 5)))
    check(model, X, benign=("0",))


@pytest.mark.parametrize("benign", [["0"], ["0", "3"]])
def test_calibration_of_five_classes(benign):
    X, y = counts()
    labels = np.where(y, 1 + (X[:, 2] > 3) + 2 * (X[:, 2] > 7), 3 * (X[:, 2] > 5))
    model = fitted(clone(KINDS["calibrated"]).set_params(cv=3), X, labels)
    check(model, X, benign=tuple(benign))
    total = model.predict_proba(X)[:, ~np.isin(model.classes_.astype(str), benign)].sum(axis=1)
    assert as_detector(model, Options(benign=tuple(benign), threshold=0.5)).lower().score(X) == pytest.approx(
        total
    )


def test_an_edit_under_which_every_calibrated_curve_underflows_is_not_overlooked():
    """The library then gives all classes the same probability, and predicts the first."""
    X, y = counts()
    model = fitted(CalibratedClassifierCV(svm.LinearSVC(), cv=2), X, y * (1 + (X[:, 2] > 5)))
    for member in model.calibrated_classifiers_:
        member.estimator.coef_[:, 2] = -100 / np.abs([curve.a_ for curve in member.calibrators])
    rows = X[y == 1][:10] * [1, 1, 0]
    assert not model.predict(rows + np.array([0, 0, 9])).any()
    entry = {"names": ["f2"], "allow": "increase", "price": 1 / 3, "integer": True}
    result = redan.audit(
        model, rows, np.ones(10, int), rules={"default": "none", "features": [entry]}, budget=3, benign=0
    )
    assert "proven" not in result.rows["status"]


@pytest.mark.parametrize("seed", range(3))
def test_linear_leaves_under_continuous_edits_with_missing_cells(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(400, 3))
    y = (np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] > 0).astype(int)
    X[rng.random(400) < 0.2, 2] = np.nan
    model = fitted(clone(KINDS["linear trees"]), X, y)
    entry = {"names": ["f0", "f1"], "allow": "both", "price": 8}
    result = audit(model, X[:20], {"combine": "max", "default": "none", "features": [entry]})
    moves = np.array([(*move, 0) for move in itertools.product(np.linspace(-0.4, 0.4, 41), repeat=2)])
    passes = model.predict((X[:20, None] + moves).reshape(-1, 3)).reshape(20, -1) == 0
    on_grid = np.where(passes, 8 * np.abs(moves).max(axis=1), np.inf).min(axis=1)
    assert (result.rows["lower"].to_numpy() <= on_grid + 1e-9).all()
    assert (result.rows["status"] == "open").sum() <= 1
    assert (result.rows["status"] == "proven").any()


def test_a_network_of_seven_logarithms_is_searched_by_splitting_them():
    X = np.random.default_rng(0).lognormal(size=(200, 7))
    y = (np.log(X) @ [1, -1, 1, -1, 1, -1, 1] > 0).astype(int)
    network = MLPClassifier((8,), solver="lbfgs", max_iter=30, random_state=0)
    model = fitted(make_pipeline(FunctionTransformer(np.log1p), network), X, y)
    entry = {"match": "f*", "allow": "increase", "price": 5}
    rows = audit(model, X[y == 1][:10], {"combine": "max", "features": [entry]}).rows
    assert "open" not in rows["status"]
    assert set(rows["attack"].drop_nulls()) == {"box-search"}


def test_one_voters_imputer_does_not_fill_the_cells_of_anothers_linear_leaves():
    X, y = counts()
    gaps = np.where(np.arange(3) == 0, np.nan, X)

    def vote(*voters):
        return fitted(
            clone(ensemble.VotingClassifier(list(zip("ab", voters, strict=True)), voting="soft")), X, y
        )

    model = vote(LINEAR_TREES, make_pipeline(SimpleImputer(), LINEAR))
    low, high = as_detector(model).lower().score_range(gaps)
    scores = model.predict_proba(gaps)[:, 1]
    assert not ((scores < low) | (scores > high)).any()
    imputers = SimpleImputer(), SimpleImputer(strategy="constant")
    with pytest.raises(NotLowerable, match="fill missing cells otherwise"):
        as_detector(
            vote(make_pipeline(imputers[0], LINEAR_TREES), make_pipeline(imputers[1], LINEAR))
        ).lower()


def test_a_stack_gives_some_member_a_negative_weight():
    X, y = counts()
    model = fitted(clone(KINDS["stack"]), X, y)
    model.final_estimator_.coef_ *= [-1, 1, -1]
    check(model, X, tight=0.002)


def test_a_stack_whose_final_estimator_is_not_linear_says_so():
    model = fitted(ensemble.StackingClassifier(MEMBERS[:1], FOREST, cv=2), *counts())
    with pytest.raises(NotLowerable, match="RandomForestClassifier, is not linear"):
        as_detector(model).lower()


@pytest.mark.parametrize("name", ["Gaussian", "multinomial"])
def test_large_log_likelihoods_stay_within_the_allowance_for_rounding(name):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 3, (4000, 3)) + 1e7 * rng.integers(0, 2, (4000, 1))
    model = fitted(clone(KINDS[name]), X[X[:, 0] < 9], (X[:, 1] > X[:, 2])[X[:, 0] < 9].astype(int))
    check(model, X, tight=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["RBF", "cubic kernel", "sigmoid kernel"])
def test_a_kernel_machine_as_a_network_allows_for_the_librarys_rounding(name, dtype):
    X, y = counts()
    X = (X * [1, 1e4, 1e-3] + [0, 0, 3]).astype(dtype)
    model = fitted(clone(KINDS[name]), X, y)
    network = as_detector(model, Options().with_data(dtype=dtype)).lower().form.as_network()
    assert (np.abs(network.margin(X) - model.decision_function(X)) <= rounding_error(network, X) / 2).all()


def test_a_code_that_categorical_naive_bayes_never_saw_is_no_evasion():
    X, y = counts()
    model = fitted(naive_bayes.CategoricalNB(), X, y)
    rules = {
        "default": "none",
        "features": [{"names": ["f0"], "allow": "increase", "price": 1, "integer": True}],
    }
    rows = X[(X[:, 0] == 11) & (model.predict(X) == 1)]
    assert set(audit(model, rows, rules).rows["status"]) == {"proven"}


def test_a_regressor_needs_a_threshold_and_one_output():
    X, y = counts()
    with pytest.raises(InputError, match="estimates of the labels"):
        redan.predict(fitted(clone(SCORERS["forest regressor"]), X, y), X)
    with pytest.raises(InputError, match="several numbers a row"):
        redan.predict(Ridge().fit(X, X), X, threshold=1)


BOOSTERS = {
    "xgboost": lambda: clone(XGBOOST).set_params(enable_categorical=True),
    "lightgbm": lambda: LGBMClassifier(n_jobs=1, verbose=-1, min_data_per_group=5, cat_smooth=1, **SMALL),
    "catboost": lambda: CatBoostClassifier(
        12, depth=3, cat_features=("proto", "port"), verbose=0, allow_writing_files=False, thread_count=1
    ),
}
WRAPPERS = {
    "bare": lambda booster: booster,
    "calibrated": lambda booster: CalibratedClassifierCV(booster, cv=2),
    "stacked": lambda booster: ensemble.StackingClassifier([("booster", booster)], cv=2),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("library", BOOSTERS)
def test_boosters_with_their_own_categories(library, wrapper):
    X, y = counts()
    protos, ports = ["icmp", "sctp", "tcp", "udp"], [53, 80, 443]

    def frame(cells):
        proto, port = (
            np.array(protos)[cells[:, 1].astype(int) // 3],
            np.array(ports)[cells[:, 2].astype(int) // 4],
        )
        if library != "catboost":
            proto, port = pd.Categorical(proto, protos), pd.Categorical(port, ports)
        return pd.DataFrame({"size": cells[:, 0].astype(int), "proto": proto, "port": port})

    model = fitted(WRAPPERS[wrapper](BOOSTERS[library]()), frame(X), y)
    entries = [
        {"names": ["size"], "allow": "decrease", "price": 1, "integer": True, "min": 0},
        {"match": "proto=*", "allow": "both", "price": 1},
    ]
    result = audit(model, frame(X[:40]), {"default": "none", "features": entries})
    truth = np.full(40, np.inf)
    for size, proto in itertools.product(range(12), range(4)):
        edited = np.column_stack([np.full(40, size), np.full(40, 3 * proto), X[:40, 2]])
        cost = X[:40, 0] - size + (X[:40, 1] // 3 != proto)
        passes = (np.ravel(model.predict(frame(edited))) == 0) & (size <= X[:40, 0])
        truth = np.where(passes, np.minimum(truth, cost), truth)
    assert_agrees(result, truth)


@pytest.mark.parametrize(
    ("wrapper", "entry", "largest", "has_proofs"),
    [
        ("bare", {"allow": "none"}, 70_000, False),
        ("calibrated", {"allow": "none"}, 70_000, False),
        ("calibrated", {"allow": "none"}, 443, True),
        ("bare", {"allow": "both", "price": 1, "integer": True, "min": 0, "max": 65_535}, 443, True),
        ("bare", {"allow": "both", "price": 1, "integer": True, "min": 0}, 443, False),
        ("bare", {"allow": "both", "price": 1, "integer": False, "min": 0, "max": 500}, 443, False),
    ],
)
def test_catboost_is_proven_only_for_numbers_whose_hashes_are_known(wrapper, entry, largest, has_proofs):
    X, y = counts()
    ports = np.array([53, 80, 443])[X[:, 2].astype(int) // 4]
    frame = pd.DataFrame({"size": X[:, 0], "proto": np.where(X[:, 1] > 5, "tcp", "udp"), "port": ports})
    model = fitted(WRAPPERS[wrapper](BOOSTERS["catboost"]()), frame, y)
    rules = {
        "default": "none",
        "features": [{"names": ["port"], **entry}, {"match": "proto=*", "allow": "both"}],
    }
    rows = frame[y == 1][:20].replace({"port": {443: largest}})
    result = redan.audit(model, rows, np.ones(20, int), rules=rules, budget=1, effort=0.1, jobs=1)
    reason = result.record["model"]["no_form"]
    assert reason is None if has_proofs else "hashes 'port' as a category" in reason
