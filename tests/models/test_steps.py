"""Proofs behind preprocessing steps, against brute force through the pipeline's own `predict`."""

import itertools

import numpy as np
import pytest
from sklearn import preprocessing as prep
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from support.scikit_checks import fitted
from xgboost import XGBClassifier

import redan
from redan.models.forms import Forest, storage
from redan.models.load import as_detector

pytestmark = pytest.mark.filterwarnings("ignore")

Function = prep.FunctionTransformer
ONE_HOT = prep.OneHotEncoder(handle_unknown="ignore")
STEPS = {
    "log1p": [Function(np.log1p), prep.StandardScaler()],
    "tanh": [prep.StandardScaler(), Function(np.tanh)],
    "abs": [prep.StandardScaler(), Function(np.abs)],
    "clip": [Function(np.clip, kw_args={"a_min": 1, "a_max": 6.5}), Function(np.log)],
    "min-max clip": [prep.MinMaxScaler(clip=True)],
    "binarizer": [prep.StandardScaler(), prep.Binarizer()],
    "quantile": [prep.QuantileTransformer(n_quantiles=20)],
    "quantile normal": [prep.QuantileTransformer(n_quantiles=9, output_distribution="normal")],
    "yeo-johnson": [prep.StandardScaler(), prep.PowerTransformer()],
    "box-cox": [Function(np.exp), prep.PowerTransformer("box-cox")],
    "bins": [prep.RobustScaler(), prep.KBinsDiscretizer(4, strategy="uniform")],
    "one-hot": [make_column_transformer((ONE_HOT, [0, 3]), remainder=prep.StandardScaler())],
    "target": [make_column_transformer((prep.TargetEncoder(), [1, 3]), remainder="passthrough")],
    "normalizer": [prep.Normalizer(), prep.StandardScaler()],
    "normalizer l1": [prep.StandardScaler(), prep.Normalizer("l1")],
    "normalizer max": [prep.Normalizer("max")],
    "tf-idf": [TfidfTransformer(sublinear_tf=True)],
    "polynomial": [prep.StandardScaler(), prep.PolynomialFeatures(2)],
    "pca": [Function(np.log1p), PCA(3)],
}
MODELS = {
    "xgboost": XGBClassifier(n_estimators=8, max_depth=3, n_jobs=1),
    "linear": LogisticRegression(C=20),
    "mlp": MLPClassifier((8, 6), solver="lbfgs", max_iter=40, random_state=0),
}
BUDGET = 3
NAMES = [f"f{k}" for k in range(3)]
COUNTS = {
    "default": "none",
    "features": [{"names": NAMES, "allow": "both", "price": 1, "integer": True, "min": 0}],
}
COUNTS["features"].append({"names": ["f3"], "allow": "none"})


def counts(dtype=np.float64):
    rng = np.random.default_rng(0)
    X = rng.poisson([3, 2, 5, 1], (240, 4))
    return X.astype(dtype), (X @ [2, -1.5, 1, 1] + rng.normal(0, 1, len(X)) > 8).astype(int)


def bits():
    rng = np.random.default_rng(0)
    X = rng.random((240, 7)) < rng.uniform(0.2, 0.7, 7)
    return X.astype(float), (X @ [3, 2, -2, 1, 1, 2, -1] + rng.normal(0, 0.6, len(X)) > 1.6).astype(int)


def pipeline(steps, model, X, y):
    return fitted(clone(make_pipeline(*steps, model)), X, y)


def assert_matches_brute_force(model, X, rules, neighbours, most_open=0):
    """Every bound holds against the cheapest of a row's `neighbours` that `predict` passes."""
    rows = X[model.predict(X) == 1][:20]
    result = redan.audit(model, rows, np.ones(len(rows), int), rules=rules, budget=BUDGET, jobs=1)
    assert result.record["model"]["no_form"] is None
    assert result.record["outside_check"]["disagreement"] is None
    edited = [neighbours(row).astype(X.dtype) for row in rows]
    passes = np.split(model.predict(np.vstack(edited)) == 0, np.cumsum(list(map(len, edited)))[:-1])
    for row, others, passed, found in zip(
        rows, edited, passes, result.rows.iter_rows(named=True), strict=True
    ):
        best = np.nansum(np.abs(others - row), axis=1)[passed].min(initial=np.inf)
        assert found["lower"] <= best
        assert found["status"] in ("open", "evaded" if best <= BUDGET else "proven")
    assert (result.rows["status"] == "open").sum() <= most_open
    assert (result.rows["status"] == "evaded").any()


def count_edits(row, least=0):
    changes = np.array(list(itertools.product(range(-BUDGET, BUDGET + 1), repeat=3)))
    edited = row + np.pad(changes[np.abs(changes).sum(axis=1) <= BUDGET], ((0, 0), (0, 1)))
    return edited[~((edited < least) & (edited != row)).any(axis=1)]


def bit_edits(row):
    return np.array(list(itertools.product((0, 1), repeat=len(row))))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("step", STEPS)
def test_numeric_edits(step, model):
    X, y = counts()
    assert_matches_brute_force(pipeline(STEPS[step], MODELS[model], X, y), X, COUNTS, count_edits)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("step", STEPS)
def test_flips(step, model):
    X, y = bits()
    steps = [prep.Binarizer(threshold=0.5)] if step == "clip" else STEPS[step]
    assert_matches_brute_force(pipeline(steps, MODELS[model], X, y), X, None, bit_edits)


WIDE = 8
WIDE_CHANGES = np.unique(
    [
        sum(steps)
        for steps in itertools.product([*np.eye(WIDE), *-np.eye(WIDE), np.zeros(WIDE)], repeat=BUDGET)
    ],
    axis=0,
)
PRODUCTS = {
    "l2": [prep.StandardScaler(), prep.Normalizer()],
    "l1": STEPS["normalizer l1"],
    "raw l2": [prep.Normalizer()],
    "curved l2": [prep.StandardScaler(), Function(np.tanh), prep.Normalizer()],
    "pairs": STEPS["polynomial"],
    "scaled pairs": [prep.PolynomialFeatures(2, interaction_only=True), prep.StandardScaler()],
}


@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 0), (np.float32, 0), (np.float32, 300)])
@pytest.mark.parametrize("model", ["linear", "mlp"])
@pytest.mark.parametrize("step", PRODUCTS)
def test_many_columns_behind_a_norm_or_products(step, model, dtype, offset):
    """Such a step is searched as layers of a network. The first row is one edit from a norm of 0."""
    rng = np.random.default_rng(0)
    X = np.vstack([np.eye(1, WIDE), rng.poisson(2, (240, WIDE))])
    y = ((X - 2) @ np.linspace(2, -2, WIDE) + (X[:, 0] - 2) * (X[:, 1] - 2) > 0).astype(int)
    X = (X + offset * (step != "raw l2")).astype(dtype)
    names = [f"f{k}" for k in range(WIDE)]
    rules = {"default": "none", "features": [{"names": names, "allow": "both", "price": 1, "integer": True}]}
    fit = pipeline(PRODUCTS[step], MODELS[model], X, y)
    assert_matches_brute_force(fit, X, rules, lambda row: row + WIDE_CHANGES, most_open=2)


@pytest.mark.parametrize("model", ["xgboost", "linear"])
@pytest.mark.parametrize("step", ["log1p", "quantile", "yeo-johnson", "bins", "one-hot", "normalizer", "pca"])
def test_float32(step, model):
    """XGBoost cuts exactly at training values, which a mixing step's rounding may put on either side."""
    X, y = counts(np.float32)
    most_open = 20 if model == "xgboost" and step in ("normalizer", "pca") else 0
    assert_matches_brute_force(pipeline(STEPS[step], MODELS[model], X, y), X, COUNTS, count_edits, most_open)


@pytest.mark.parametrize(
    "model",
    [
        SVC(),
        SVC(kernel="poly"),
        KNeighborsClassifier(1),
        VotingClassifier(list(MODELS.items()), voting="soft"),
    ],
    ids=["rbf", "cubic", "neighbour", "vote"],
)
def test_other_models(model):
    X, y = bits()
    ties = 20 * isinstance(model, KNeighborsClassifier)
    assert_matches_brute_force(pipeline(STEPS["log1p"], model, X, y), X, None, bit_edits, ties)
    if not ties:
        X, y = counts()
        assert_matches_brute_force(pipeline(STEPS["log1p"], model, X, y), X, COUNTS, count_edits)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "steps",
    [
        [SimpleImputer(add_indicator=True), Function(np.log1p)],
        [Function(np.log1p), SimpleImputer(), PCA(3)],
        [prep.QuantileTransformer(n_quantiles=9), Function(np.nan_to_num)],
        [SimpleImputer(), make_column_transformer((Function(np.sqrt), [0]), remainder="passthrough")],
    ],
    ids=["before", "after", "table", "beside"],
)
def test_missing_cells(steps, model):
    X, y = counts()
    X[::3, 0] = X[1::4, 3] = np.nan
    assert_matches_brute_force(pipeline(steps, MODELS[model], X, y), X, COUNTS, count_edits)


def test_a_jump_behind_a_curve_is_covered_on_both_sides():
    """The curve's rounding may put a tied value on either side of its rank, so some rows stay open."""
    X, y = counts()
    model = pipeline([Function(np.sqrt), *STEPS["quantile"]], MODELS["linear"], X, y)
    assert_matches_brute_force(model, X, COUNTS, count_edits, most_open=8)


@pytest.mark.parametrize("imputes", [False, True])
def test_trees_get_a_cell_below_a_logarithms_domain_as_missing(imputes):
    X, y = counts()
    X[:, :3] = np.where(X[:, :3] < 2, X[:, :3] - 3, X[:, :3])
    steps = [Function(np.sqrt), *[SimpleImputer()] * imputes]
    rules = COUNTS | {"features": [{**COUNTS["features"][0], "min": -9}, COUNTS["features"][1]]}
    model = pipeline(steps, RandomForestClassifier(5, max_depth=4, random_state=0), X, 1 - y)
    assert_matches_brute_force(model, X, rules, lambda row: count_edits(row, -9))


@pytest.mark.parametrize("step", ["log1p", "quantile normal", "box-cox", "bins", "target"])
def test_a_monotone_step_or_a_lookup_leaves_trees_plain(step):
    assert isinstance(as_detector(pipeline(STEPS[step], MODELS["xgboost"], *counts())).lower().form, Forest)


def test_each_function_has_the_formula_that_numpy_computes():
    from redan.models.libraries.scikit.curves import FORMULAS

    X = np.r_[0, np.geomspace(1e-12, 30, 40), -np.geomspace(1e-12, 30, 40)][:, None]
    for function in FORMULAS:
        expected = function(X)
        usable = np.isfinite(expected[:, 0])
        model = pipeline([Function(function)], LogisticRegression(), X[usable], np.arange(usable.sum()) % 2)
        form = as_detector(model).lower().form
        stage = form.stages[0]
        error = stage.error * np.abs(expected[usable]) + stage.absolute_error
        assert (np.abs(form.features(X[usable])[:, -1:] - expected[usable]) <= error).all(), function


def test_an_arbitrary_function_gets_no_proof_and_the_message_shows_a_formula():
    X, y = counts()
    model = pipeline([Function(lambda rows: np.log1p(rows))], MODELS["linear"], X, y)
    result = redan.audit(model, X[:40], y[:40], rules=COUNTS, budget=1, jobs=1)
    assert "FunctionTransformer" in result.record["model"]["no_form"]
    assert "[derived]" in result.record["model"]["no_form"]


@pytest.mark.parametrize("step", ["quantile normal", "normalizer", "yeo-johnson"])
def test_a_model_behind_stages_survives_saving(step):
    X, y = counts()
    lowered = as_detector(pipeline(STEPS[step], MODELS["mlp"], X, y)).lower()
    arrays = {}
    node = storage.encode(lowered, arrays)
    np.testing.assert_array_equal(storage.decode(node, arrays).score(X), lowered.score(X))
    node["fields"]["form"]["fields"]["stages"][0]["fields"]["formula"] = "__import__('os')"
    with pytest.raises(ValueError, match="formula"):
        storage.decode(node, arrays)
