"""Support vector machines and nearest neighbours against the library."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.ensemble import VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC, NuSVC, OneClassSVM
from support.parity_checks import bits, numbers, three_classes
from support.scikit_checks import assert_faithful, check, fitted

from redan.models.detector import NotLowerable, Options
from redan.models.forms import storage
from redan.models.load import as_detector

MODELS = [
    SVC(),
    NuSVC(nu=0.4, gamma=0.7),
    SVC(kernel="linear"),
    SVC(kernel="poly", coef0=0.5),
    SVC(kernel="sigmoid", gamma=0.1, coef0=-0.2),
    KNeighborsClassifier(),
    KNeighborsClassifier(4, algorithm="brute"),
]


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
@pytest.mark.parametrize("model", [*MODELS, KNeighborsClassifier(3, p=1)], ids=str)
def test_rows_of_bits_with_all_their_ties(model, container):
    X, y = bits()
    model = fitted(clone(model), container(X), y)
    for malicious in "01":
        check(
            model,
            X,
            container(X),
            tight=0.5 if hasattr(model, "kneighbors") else 1e-6,
            malicious=(malicious,),
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_behind_an_imputer_and_scalers(model, dtype):
    X, y = numbers(missing=0.05)
    X = (np.arcsinh(X) + 5).astype(dtype)
    model = fitted(clone(make_pipeline(SimpleImputer(), MinMaxScaler(), StandardScaler(), model)), X, y)
    assert_faithful(
        as_detector(model, Options().with_data(dtype=dtype)), X, 1e-3 if dtype == np.float64 else np.inf
    )


def test_projections_and_many_classes():
    X, y = numbers()
    X = np.arcsinh(X)
    check(fitted(make_pipeline(PCA(3), SVC(kernel="poly")), X, y), X, tight=1e-3)
    check(fitted(make_pipeline(PCA(3), KNeighborsClassifier()), X, three_classes(X, y)), X, benign=("0",))
    check(fitted(OneClassSVM(nu=0.3), X, None), X + 0.01, malicious=("-1",))


def test_the_score_of_a_machine_with_probabilities_is_what_its_predict_follows():
    X, y = bits()
    model = fitted(SVC(C=0.05, probability=True, random_state=0), X, y)
    assert ((model.predict_proba(X)[:, 1] > 0.5) != model.predict(X)).any()
    detector = check(model, X)
    assert not detector.probability
    assert "decision value" in detector.notes[0]
    given = check(model, X, tight=0.5, threshold=0.5)
    np.testing.assert_allclose(given.score(X), model.predict_proba(X)[:, 1])
    vote = fitted(VotingClassifier([("a", model), ("b", KNeighborsClassifier())], voting="soft"), X, y)
    for malicious in "01":
        check(vote, X, tight=0.5, malicious=(malicious,))


def test_a_counting_metric_makes_no_claim_about_other_rows():
    X, y = bits()
    lowered = as_detector(fitted(KNeighborsClassifier(p=1), X, y)).lower()
    X[0, 0] = 2
    assert np.isnan(lowered.score(X[:2])).tolist() == [True, False]


@pytest.mark.parametrize("model", [MODELS[0], MODELS[3], MODELS[5]], ids=str)
def test_forms_survive_storage_and_remapping(model):
    X, y = bits()
    lowered, arrays = as_detector(fitted(clone(model), X, y)).lower(), {}
    stored = storage.decode(storage.encode(lowered, arrays), arrays)
    np.testing.assert_array_equal(stored.score(X), lowered.score(X))
    X[:, 0] = 0
    moved = lowered.remap(np.array([-1, 6, 5, 4, 3, 2, 1, 0]), 7)
    np.testing.assert_allclose(moved.score(X[:, :0:-1]), lowered.score(X), atol=1e-9)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (KNeighborsClassifier(weights="distance"), "by distance"),
        (KNeighborsClassifier(metric="cosine"), "cosine"),
        (make_pipeline(StandardScaler(), KNeighborsClassifier(p=1)), "manhattan"),
        (SVC(kernel=lambda a, b: a @ b.T), "kernel"),
    ],
)
def test_the_rest_still_score(model, reason):
    X, y = numbers()
    X = np.arcsinh(X) + np.random.default_rng(0).normal(size=X.shape)
    detector = as_detector(fitted(model, X, y))
    np.testing.assert_array_equal(detector.score(X) > detector.threshold, model.predict(X))
    with pytest.raises(NotLowerable, match=reason):
        detector.lower()
