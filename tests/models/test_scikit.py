"""Lone scikit-learn estimators: scores, thresholds and lowered forms against the library."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import ensemble, linear_model, svm, tree
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from support.parity_checks import beside_thresholds, bits, numbers, three_classes
from support.scikit_checks import assert_faithful, check, fitted

from redan.core.errors import InputError
from redan.models.detector import NotLowerable, Options
from redan.models.load import as_detector

SUMS = [
    linear_model.LogisticRegression(),
    linear_model.LogisticRegressionCV(Cs=2, cv=2),
    linear_model.SGDClassifier(random_state=0),
    linear_model.Perceptron(),
    linear_model.RidgeClassifier(),
    svm.LinearSVC(),
    LinearDiscriminantAnalysis(),
    *(
        MLPClassifier((6, 4), activation, max_iter=15, learning_rate_init=0.05, random_state=0)
        for activation in ("relu", "tanh", "logistic", "identity")
    ),
]
TREES = [
    tree.DecisionTreeClassifier(random_state=0),
    tree.ExtraTreeClassifier(random_state=0),
    ensemble.RandomForestClassifier(4, random_state=0),
    ensemble.ExtraTreesClassifier(4, random_state=0),
    ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0),
    ensemble.HistGradientBoostingClassifier(max_iter=5),
    ensemble.BaggingClassifier(n_estimators=4, max_features=3, bootstrap_features=True, random_state=0),
]
TWO_CLASSES_ONLY = [
    linear_model.SGDClassifier("log_loss", random_state=0),
    linear_model.SGDClassifier("modified_huber", alpha=0.1, random_state=0),
    ensemble.GradientBoostingClassifier(loss="exponential", n_estimators=5, random_state=0),
    ensemble.AdaBoostClassifier(n_estimators=6, random_state=0),
    ensemble.BaggingClassifier(linear_model.LogisticRegression(), 3, max_features=5, random_state=0),
    ensemble.BaggingClassifier(svm.LinearSVC(), 4, max_features=5, random_state=0),
]


def name(model):
    return type(model).__name__


@pytest.mark.parametrize("model", SUMS + TREES + TWO_CLASSES_ONLY, ids=name)
def test_two_classes_either_way_round(model):
    X, y = bits()
    model = fitted(clone(model), X, y)
    for malicious in "01":
        check(model, X.astype(np.uint8), X, malicious=(malicious,))


@pytest.mark.parametrize("model", SUMS + TREES, ids=name)
def test_every_class_but_the_benign_one_is_flagged(model):
    X, y = bits()
    model = fitted(clone(model), X, np.array(["dos", "normal", "scan"])[(three_classes(X, y) + 1) % 3])
    assert check(model, X, malicious=("dos", "scan")).threshold is not None
    if hasattr(model, "predict_proba"):
        total = check(model, X, threshold=0.5)
        np.testing.assert_allclose(total.score(X), 1 - model.predict_proba(X)[:, 1], atol=1e-12)


@pytest.mark.parametrize("model", SUMS, ids=name)
def test_slack_covers_float32(model):
    X, y = numbers()
    X = np.arcsinh(X).astype(np.float32)
    check(fitted(clone(model), X, y), X, tight=0.01, data={"dtype": np.float32})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("model", TREES, ids=name)
def test_b2_rows_on_and_beside_each_threshold(model, dtype):
    X, y = numbers(missing=0 if isinstance(model, ensemble.GradientBoostingClassifier) else 0.1)
    detector = check(fitted(clone(model), X.astype(dtype), y), X.astype(dtype), data={"dtype": dtype})
    assert_faithful(detector, beside_thresholds(detector, X))


def test_histogram_boosting_splits_categories_by_set():
    X, y = numbers(missing=0.05)
    X[:, 1] = np.random.default_rng(0).choice([1, 4, 5, 9, 20, np.nan], len(X))
    y = y ^ np.isin(X[:, 1], [4, 20])
    model = ensemble.HistGradientBoostingClassifier(max_iter=5, categorical_features=[1], min_samples_leaf=5)
    detector = check(fitted(model, X, y), X)
    X[:, 1] = np.resize([0, 1, 3.5, 4, np.nextafter(4, 5), 5, 9, 20, 21, 300, -1, np.nan], len(X))
    assert_faithful(detector, X)


@pytest.mark.parametrize("features", [1.0, 0.5])
def test_outliers_are_the_flagged_side(features):
    X, _ = numbers()
    model = fitted(ensemble.IsolationForest(n_estimators=5, max_features=features, random_state=0), X, None)
    detector = check(model, X, malicious=("-1",))
    assert_faithful(detector, beside_thresholds(detector, X))


@pytest.mark.parametrize("model", [SUMS[0], TREES[4], GaussianNB()], ids=name)
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_refused_rows_get_nan_and_spare_the_batch(model, container):
    X, y = numbers()
    model = fitted(clone(model), X, y)
    expected = model.predict_proba(X)[:, 1]
    X[3:90:2, 0], X[10, 1], X[200, 3] = np.nan, np.nan, np.inf
    expected[~np.isfinite(X).all(axis=1)] = np.nan
    np.testing.assert_allclose(as_detector(model).score(container(X)), expected, atol=1e-12)
    assert as_detector(model).score(container(X[:0])).shape == (0,)


def test_a10_a_model_fitted_on_a_frame_scores_arrays_quietly():
    X, y = numbers()
    frame = pd.DataFrame(X, columns=list("abcd"), index=np.arange(len(X))[::-1]).astype({"b": int, "c": int})
    for model in (SUMS[0], TREES[0], TREES[2], TREES[5]):
        model = fitted(clone(model), frame, y)
        with warnings.catch_warnings(action="error"):
            detector = check(model, X, frame)
        assert detector.names == ("a", "b", "c", "d")
        np.testing.assert_allclose(detector.score(X), model.predict_proba(frame)[:, 1], atol=1e-12)


def test_threads_and_chatter_are_off_and_the_model_is_untouched(capfd):
    X, y = numbers()
    model = fitted(ensemble.RandomForestClassifier(30, min_samples_leaf=7, random_state=0), X, y)
    expected = model.predict_proba(X)[:, 1]
    before = pickle.dumps(model.set_params(n_jobs=4, verbose=3))
    detector = as_detector(model)
    np.testing.assert_array_equal(detector.score(X), expected)
    detector.lower()
    assert pickle.dumps(model) == before
    assert capfd.readouterr() == ("", "")


class Gated(linear_model.LogisticRegression):
    def predict_proba(self, X):
        return np.where(X[:, :1] > 100, [1.0, 0.0], super().predict_proba(X))


def test_a_changed_class_is_scored_but_never_lowered():
    X, y = bits()
    patched = fitted(linear_model.LogisticRegression(), X, y)
    patched.decision_function = lambda X: X[:, 0]
    for model in (fitted(Gated(), X, y), patched):
        detector = as_detector(model, Options(threshold=0.5))
        np.testing.assert_array_equal(detector.score(X), model.predict_proba(X)[:, 1])
        with pytest.raises(NotLowerable, match="not scikit-learn's own class"):
            detector.lower()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda X, y: linear_model.LogisticRegression(), "not fitted"),
        (lambda X, y: KMeans(2).fit(X), "not a classifier"),
        (lambda X, y: tree.DecisionTreeClassifier().fit(X, X[:, :2]), "several labels"),
        (lambda X, y: linear_model.RidgeClassifier().fit(X, X[:, :2]), "several labels"),
        (lambda X, y: tree.DecisionTreeClassifier().fit(X, 0 * y), "one class"),
    ],
)
def test_what_is_no_detector_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        as_detector(make(*bits()), Options())
