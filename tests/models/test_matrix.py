"""Each scikit-learn row of the table in docs/models.md, from `redan.audit` to exhaustive search."""

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from scipy import sparse
from sklearn import ensemble, linear_model, svm, tree
from sklearn import preprocessing as prep
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from support.exhaustive import assert_agrees, cheapest, every_row, random_rules
from support.parity_checks import bits, three_classes
from support.scikit_checks import fitted

import redan
from redan.core.errors import InputError

LINEAR = linear_model.LogisticRegression()
FOREST = ensemble.RandomForestClassifier(5, min_samples_leaf=2, random_state=0)
NETWORK = MLPClassifier((8, 4), max_iter=20, learning_rate_init=0.05, random_state=0)
VOTERS = [("linear", LINEAR), ("forest", FOREST), ("network", NETWORK)]
SCALER = prep.StandardScaler()

# The model, and the search that must prove its costs.
PROVEN = {
    "logistic": (LINEAR, "linear"),
    "linear SVM": (svm.LinearSVC(), "linear"),
    "SGD": (linear_model.SGDClassifier(random_state=0), "linear"),
    "ridge": (linear_model.RidgeClassifier(), "linear"),
    "LDA": (LinearDiscriminantAnalysis(), "linear"),
    "linear kernel": (svm.SVC(kernel="linear", C=0.07), "linear"),
    "tree": (tree.DecisionTreeClassifier(max_depth=5, random_state=0), "forest"),
    "random forest": (FOREST, "forest"),
    "extra trees": (ensemble.ExtraTreesClassifier(5, min_samples_leaf=2, random_state=0), "forest"),
    "bagging": (ensemble.BaggingClassifier(n_estimators=5, max_features=6, random_state=0), "forest"),
    "AdaBoost": (ensemble.AdaBoostClassifier(n_estimators=12, random_state=0), "forest"),
    "boosting": (ensemble.GradientBoostingClassifier(n_estimators=15, random_state=0), "forest"),
    "histogram boosting": (ensemble.HistGradientBoostingClassifier(max_iter=15), "forest"),
    "isolation forest": (ensemble.IsolationForest(n_estimators=8, random_state=0), "forest"),
    "network": (NETWORK, "dense"),
    "RBF": (svm.SVC(), "kernel"),
    "polynomial": (svm.NuSVC(kernel="poly", nu=0.3), "kernel"),
    "one-class SVM": (svm.OneClassSVM(nu=0.4), "kernel"),
    "scaled RBF": (make_pipeline(SCALER, svm.SVC()), "kernel"),
    "scaled forest": (make_pipeline(SCALER, SelectKBest(k=6), FOREST), "forest"),
    "projected network": (make_pipeline(SCALER, PCA(5), NETWORK), "dense"),
    "search": (GridSearchCV(LINEAR, {"C": [0.3, 3]}, cv=2), "linear"),
    "threshold": (FixedThresholdClassifier(LINEAR, threshold=0.2), "linear"),
    "sigmoid calibration": (CalibratedClassifierCV(svm.LinearSVC(), cv=3), "blend"),
    "isotonic calibration": (CalibratedClassifierCV(NETWORK, method="isotonic", cv=3), "blend"),
    "soft vote": (ensemble.VotingClassifier(VOTERS, voting="soft"), "blend"),
    "hard vote": (ensemble.VotingClassifier(VOTERS), "blend"),
}
MANY_CLASSES = {
    "logistic": (LINEAR, "blend"),
    "linear SVM": (OneVsRestClassifier(svm.LinearSVC()), "linear"),
    "forest": (FOREST, "forest"),
    "boosting": (ensemble.HistGradientBoostingClassifier(max_iter=10), "blend"),
    "network": (NETWORK, "blend"),
}
ASKED = {
    "stacking under trees": ensemble.StackingClassifier(VOTERS[:2], FOREST, cv=2),
    "splines": make_pipeline(prep.SplineTransformer(), LINEAR),
}


def flags(model):
    """1 where the model's own `predict` flags a row."""
    benign = 0 if hasattr(model, "classes_") else 1
    return lambda rows: (model.predict(rows) != benign).astype(float)


def audit(model, rows, seed=0, **options):
    rules = random_rules(np.random.default_rng(seed), rows.shape[1])
    return redan.audit(
        model, rows, np.ones(rows.shape[0], int), rules=rules, budget=3, jobs=1, **options
    ), rules


def searches(result):
    return set(result.rows["attack"].drop_nulls())


@pytest.mark.parametrize("name", PROVEN)
def test_proven_kinds(name):
    X, y = bits()
    model, rows = fitted(clone(PROVEN[name][0]), X, y), every_row(8)[::5]
    for seed, given in ((0, rows), (2, sparse.csr_array(rows))):
        result, rules = audit(model, given, seed)
        assert searches(result) == {f"{PROVEN[name][1]}-search"}
        assert_agrees(result, cheapest(flags(model), rows, rules))


@pytest.mark.parametrize("name", MANY_CLASSES)
def test_many_classes_under_a_threshold(name):
    X, y = bits()
    model, rows = fitted(clone(MANY_CLASSES[name][0]), X, three_classes(X, y)), every_row(8)[::5]
    result, rules = audit(model, rows, benign=0, threshold=0.5 if hasattr(model, "predict_proba") else None)
    assert searches(result) == {f"{MANY_CLASSES[name][1]}-search"}
    score = (lambda X: 1 - model.predict_proba(X)[:, 0]) if hasattr(model, "predict_proba") else flags(model)
    assert_agrees(result, cheapest(score, rows, rules))


@pytest.mark.parametrize("voting", [None, "soft", "hard"])
def test_neighbours_alone_and_among_voters(voting):
    X, y = bits()
    model = KNeighborsClassifier(3)
    if voting:
        model = ensemble.VotingClassifier(
            [("near", model), ("rbf", svm.SVC(probability=True)), VOTERS[1]], voting=voting
        )
        model.set_params(rbf__random_state=0)
    # Noise leaves no two points equally near, so that the costs are exact.
    model, rows = fitted(model, X + np.random.default_rng(0).normal(0, 0.01, X.shape), y), every_row(8)[::5]
    result, rules = audit(model, rows)
    assert searches(result) == {"blend-search" if voting else "neighbours-search"}
    assert_agrees(result, cheapest(flags(model), rows, rules), exact=voting != "soft")


@pytest.mark.parametrize("name", ASKED)
def test_other_kinds_are_searched_by_their_scores(name):
    X, y = bits()
    model, rows = fitted(clone(ASKED[name]), X, y), every_row(8)[::5]
    result, rules = audit(model, rows)
    assert (result.rows["status"] == "evaded").any()
    assert_agrees(result, cheapest(flags(model), rows, rules), exact=False)


@pytest.mark.parametrize(
    "last", [LINEAR, FOREST, svm.SVC(), ensemble.VotingClassifier(VOTERS, voting="soft")]
)
def test_missing_cells_behind_an_imputer(last):
    X, y = bits()
    X[np.random.default_rng(0).random(X.shape) < 0.06] = np.nan
    model = fitted(clone(make_pipeline(SimpleImputer(), SCALER, last)), X, y)
    result, rules = audit(model, X[:40])
    assert_agrees(result, cheapest(flags(model), X[:40], rules))


@pytest.mark.parametrize("name", PROVEN)
def test_files(name, tmp_path):
    X, y = bits()
    model, rows = fitted(clone(PROVEN[name][0]), X, y), every_row(8)[::5]
    skops.io.dump(model, tmp_path / "model.skops")
    joblib.dump(model, tmp_path / "model.joblib")
    with pytest.raises(InputError, match="trust_pickle"):
        audit(tmp_path / "model.joblib", rows)
    for path, trust in ((tmp_path / "model.skops", False), (tmp_path / "model.joblib", True)):
        result, rules = audit(path, rows, trust_pickle=trust)
        assert_agrees(result, cheapest(flags(model), rows, rules))


@pytest.mark.parametrize(
    "name",
    [
        "logistic",
        "random forest",
        "boosting",
        "network",
        "RBF",
        "sigmoid calibration",
        "soft vote",
        "hard vote",
    ],
)
def test_a5_a10_numeric_edits_of_a_frame_in_raw_units(name):
    rng, last = np.random.default_rng(0), PROVEN[name][0]
    frame = pd.DataFrame({"bytes": rng.integers(0, 30, 300), "rate": rng.normal(500, 90, 300)})
    frame.index = rng.permutation(300)
    y = (frame["rate"] / 20 - frame["bytes"] + rng.normal(size=300) > 10).to_numpy(int)
    model, rows = fitted(clone(make_pipeline(SCALER, last)), frame, y), frame[y == 1][:12]
    entry = {"names": ["bytes"], "allow": "increase", "price": 0.5, "integer": True}
    rules = {"default": "none", "features": [entry]}
    result = redan.audit(model, rows[["rate", "bytes"]], np.ones(12, int), rules=rules, budget=4, jobs=1)
    passes = np.array([model.predict(rows.assign(bytes=rows["bytes"] + more)) == 0 for more in range(200)])
    truth = np.where(passes.any(axis=0), passes.argmax(axis=0) / 2, np.inf)
    assert_agrees(result, truth)
    assert "sample-search" not in searches(result)


@pytest.mark.parametrize("last", [LINEAR, FOREST])
def test_a_text_column_may_change_to_a_value_that_only_the_model_has_seen(last, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"proto": rng.choice(["tcp", "udp", "icmp"], 200), "flag": rng.integers(0, 2, 200)})
    encoder = make_column_transformer((prep.OneHotEncoder(), ["proto"]), remainder="passthrough")
    model = fitted(clone(make_pipeline(encoder, last)), frame, frame["proto"] != "icmp")
    rows = frame[frame["proto"] != "icmp"]
    rows.assign(label=1).to_csv(tmp_path / "rows.csv", index=False)
    for result in (
        redan.audit(model, rows, np.ones(len(rows), int)),
        redan.audit(model, tmp_path / "rows.csv"),
    ):
        assert_agrees(result, np.ones(len(rows)))


def test_a_pipeline_fitted_on_a_whole_flow_file_reads_it_as_published(real_data, tmp_path):
    flows = pd.read_csv(real_data / "ctu13" / "capture20110816.binetflow.gz", nrows=200_000)
    flows = flows[flows["Label"].str.contains("Botnet|Normal")]
    flows.to_csv(tmp_path / "flows.binetflow", index=False)
    frame, y = flows.drop(columns="Label"), flows["Label"].str.contains("Botnet").to_numpy(int)
    columns = make_column_transformer(
        (prep.OneHotEncoder(handle_unknown="ignore"), ["Proto", "Dir", "State"]),
        (make_pipeline(SimpleImputer(), SCALER), ["Dur", "TotPkts", "TotBytes", "SrcBytes", "dTos"]),
    )
    model = fitted(clone(make_pipeline(columns, FOREST)), frame, y)
    rules = {
        "default": "none",
        "features": [{"names": ["TotPkts"], "allow": "increase", "price": 1.0, "integer": True}],
    }
    result = redan.audit(model, tmp_path / "flows.binetflow", rules=rules, budget=8, limit=40, jobs=1)
    rows = frame.iloc[result.rows["row"].to_list()]
    passes = np.array([model.predict(rows.assign(TotPkts=rows["TotPkts"] + more)) == 0 for more in range(60)])
    assert_agrees(result, np.where(passes.any(axis=0), passes.argmax(axis=0), np.inf))


def test_a_row_that_the_model_refuses_stays_in_the_count():
    X, y = bits()
    model = fitted(clone(LINEAR), X, y)
    X[0, 0] = np.nan
    assert audit(model, X[:9])[0].rows["status"].to_list()[0] == "open"
