"""A model gets the cells that it gets in use: their zeros, types and categories. All data is synthetic."""

import catboost as cb
import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost as xgb
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler
from support.exhaustive import assert_agrees, cheapest
from support.parity_checks import bits
from support.scikit_checks import require_polars_names

import redan
from redan.core.errors import InputError
from redan.data import read_table, table_from
from redan.models.detector import Options
from redan.models.inputs import open_readings

pytestmark = pytest.mark.filterwarnings("ignore")
X, y = bits(400)
FRAME = pd.DataFrame(X).add_prefix("p")
RAISE_A = {
    "default": "none",
    "features": [{"names": ["a"], "allow": "increase", "price": 1, "integer": True}],
}


def xgboost(**settings):
    return xgb.XGBClassifier(**{"n_estimators": 8, "max_depth": 3, "n_jobs": 1} | settings)


def lightgbm():
    return lgb.LGBMClassifier(n_estimators=8, num_leaves=6, learning_rate=0.4, n_jobs=1, verbose=-1)


def name(thing):
    return type(thing[-1] if hasattr(thing, "steps") else thing).__name__


def assert_exact_on_a(model, frame, labels, predict=None, data=None):
    """An audit in which only the column `a` may rise, against brute force through `predict`."""
    predict = predict or model.predict
    result = redan.audit(model, *(data or (frame, labels)), rules=RAISE_A, budget=2, jobs=1)
    rows = frame[np.asarray(labels) == 1]
    passes = np.array([np.ravel(predict(rows.assign(a=rows.a + step))) == 0 for step in range(40)])
    assert result.record["model"]["no_form"] is None
    assert result.summary["proven"] > 0
    assert_agrees(result, np.where(passes.any(axis=0), passes.argmax(axis=0), np.inf))


def counts(seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.integers(0, 9, 500), "b": rng.integers(0, 3, 500)})
    frame["proto"] = rng.choice(["tcp", "udp", "icmp"], 500)
    chance = np.where((frame.b == 0) ^ (frame.proto == "udp"), 0.2, 0.9) - 0.5 * (frame.a > 6)
    return frame, (rng.random(500) < chance).astype(int)


@pytest.mark.parametrize("kind", ["signed", "half zeros", "counts", "bits"])
def test_dense_rows_stay_dense_for_a_model_that_saw_missing_cells(kind):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        rows = {
            "signed": rng.normal(size=(600, 6)),
            "half zeros": rng.random((600, 6)) * rng.integers(0, 2, (600, 6)),
            "counts": rng.poisson(2, (600, 6)),
            "bits": rng.integers(0, 2, (600, 6)),
        }[kind].astype(float)
        labels = ((rows - rows.mean(axis=0)) @ rng.normal(size=6) > 0).astype(int)
        model = xgboost().fit(np.where(rng.random(rows.shape) < 0.05, np.nan, rows), labels)
        opened = open_readings(model, table_from(rows, labels), Options().with_data(from_file=False))
        assert not opened.ambiguities
        np.testing.assert_array_equal(opened.detector.score(rows), model.predict_proba(rows)[:, 1])


def with_stored_zeros(rows, stored):
    row, column = np.nonzero((rows != 0) | stored)
    return sparse.csr_matrix((rows[row, column], (row, column)), shape=rows.shape)


@pytest.mark.parametrize(
    "model", [xgboost(), make_pipeline(SelectKBest(k=6), xgboost())], ids=["alone", "wrapped"]
)
def test_the_zeros_that_a_sparse_matrix_stores_are_values(model):
    stored = np.arange(8) % 2 == 0
    model = clone(model).fit(with_stored_zeros(X, stored), y)
    result = redan.audit(model, with_stored_zeros(X, stored), y, budget=2, jobs=1)
    assert result.record["model"]["no_form"] is None
    assert_agrees(result, cheapest(lambda rows: model.predict(with_stored_zeros(rows, stored)), X[y == 1]))


def test_a_column_that_stores_only_some_zeros_is_refused():
    rows = with_stored_zeros(X, np.arange(len(X))[:, None] < 50)
    with pytest.raises(InputError, match="stores some of its zeros"):
        redan.audit(xgboost().fit(rows, y), rows, y, budget=1, jobs=1)


@pytest.mark.parametrize("keep_zeros", [True, False])
def test_a_dict_vectorizer_stores_the_zeros_that_its_dicts_have(keep_zeros):
    frame, labels = counts()

    def dicts(rows):
        return [
            {key: cell for key, cell in row.items() if keep_zeros or cell != 0}
            for row in rows.to_dict("records")
        ]

    model = make_pipeline(DictVectorizer(), xgboost()).fit(dicts(frame), labels)
    assert_exact_on_a(model, frame, labels, lambda rows: model.predict(dicts(rows)))


def test_trees_behind_a_scaler_get_sparse_rows_as_sparse():
    rows = sparse.csr_matrix(X * np.random.default_rng(0).integers(1, 30, X.shape), dtype=np.float32)
    model = make_pipeline(StandardScaler(with_mean=False), xgboost(n_estimators=30)).fit(rows, y)
    options = Options().with_data(container="sparse", from_file=False)
    opened = open_readings(model, table_from(rows, y), options)
    np.testing.assert_array_equal(opened.detector.score(opened.table.X), model.predict_proba(rows)[:, 1])


@pytest.mark.parametrize(
    "categories", [["tcp", "udp", "icmp"], [80, 53, 22], ["080", "80", "-1"], ["80", "53", "22"]], ids=str
)
@pytest.mark.parametrize("booster", [xgboost(enable_categorical=True), lightgbm()], ids=name)
@pytest.mark.parametrize("wrapper", ["pipeline", "calibrated", "scaled"])
def test_a_wrapped_booster_keeps_its_categorical_columns(wrapper, booster, categories):
    frame, labels = counts()
    frame["proto"] = frame.proto.map(dict(zip(["tcp", "udp", "icmp"], categories, strict=True))).astype(
        "category"
    )
    scale = make_column_transformer((StandardScaler(), ["a"]), remainder="passthrough")
    model = {
        "pipeline": make_pipeline(booster),
        "calibrated": CalibratedClassifierCV(booster, cv=2),
        "scaled": make_pipeline(scale.set_output(transform="pandas"), booster),
    }[wrapper]
    assert_exact_on_a(clone(model).fit(frame, labels), frame, labels)


@pytest.mark.parametrize(
    "types",
    [
        ["float16"],
        ["float32", "int8"],
        ["float32", "int64"],
        ["float32", "float64"],
        ["bool", "float32"],
        ["uint8"],
    ],
    ids=str,
)
@pytest.mark.parametrize("by_column", [False, True])
def test_a_scaler_works_in_the_frames_own_types(types, by_column):
    dtypes = dict(zip(FRAME, np.resize(types, 8), strict=True))
    scaler = StandardScaler()
    if by_column:
        scaler = make_column_transformer((scaler, ["p0", "p2", "p4"]), (StandardScaler(), ["p1", "p3"]))
    model = make_pipeline(scaler, xgboost()).fit(FRAME.astype(dtypes), y)
    result = redan.audit(model, FRAME.astype(dtypes), y, budget=2, jobs=1)
    truth = cheapest(
        lambda rows: model.predict(pd.DataFrame(rows, columns=FRAME.columns).astype(dtypes)), X[y == 1]
    )
    assert result.record["model"]["no_form"] is None
    assert_agrees(result, truth)


@pytest.mark.parametrize("fitted_on", ["polars", "array"])
@pytest.mark.parametrize(
    "first",
    [
        "passthrough",
        SelectKBest(k=7),
        make_column_transformer((StandardScaler(), [0, 1, 2]), remainder="passthrough"),
    ],
    ids=name,
)
def test_a_scaler_widens_a_polars_frame(first, fitted_on):
    if hasattr(first, "transformers"):
        require_polars_names()

    def in_polars(rows):
        return pl.DataFrame(rows.astype(np.float32), orient="row")

    model = clone(make_pipeline(first, StandardScaler(), xgboost()))
    model.fit(in_polars(X) if fitted_on == "polars" else X.astype(np.float32), y)
    result = redan.audit(model, in_polars(X), y, budget=2, jobs=1)
    assert result.record["model"]["no_form"] is None
    assert_agrees(result, cheapest(lambda rows: model.predict(in_polars(rows)), X[y == 1]))


def test_the_users_own_step_gets_the_users_own_integers():
    # In uint8, 0 - 1 is 255.
    model = make_pipeline(
        FunctionTransformer(lambda rows: rows - 1), RandomForestClassifier(3, random_state=0)
    )
    model.fit(X.astype(np.uint8), y)
    result = redan.audit(model, X.astype(np.uint8), y, budget=1, jobs=1)
    assert_agrees(result, cheapest(lambda rows: model.predict(rows.astype(np.uint8)), X[y == 1]))


def test_lightgbm_rounds_an_array_of_large_integers():
    rows = 2**25 + np.random.default_rng(0).integers(0, 40, (400, 1))
    model = lightgbm().fit(rows.astype(float), rows[:, 0] % 8 < 3)
    assert (model.predict(rows) != model.predict(rows.astype(float))).any()
    opened = open_readings(model, table_from(rows, y), Options())
    np.testing.assert_array_equal(opened.detector.score(opened.table.X), model.predict_proba(rows)[:, 1])


@pytest.mark.parametrize(
    ("steps", "dtype", "in_doubt"),
    [
        ((StandardScaler(), xgboost()), "float32", True),
        ((StandardScaler(), xgboost()), "float64", False),
        ((MinMaxScaler(), RandomForestClassifier(3)), "float32", True),
        ((MinMaxScaler(), RandomForestClassifier(3)), "float64", False),
        ((StandardScaler(), LogisticRegression()), "float32", False),
        ((SelectKBest(k=2), xgboost()), "float32", False),
        ((lightgbm(),), "float64", False),
    ],
)
def test_a_text_file_leaves_the_precision_in_doubt_only_where_it_can_matter(tmp_path, steps, dtype, in_doubt):
    frame = (FRAME * np.random.default_rng(0).integers(1, 4, X.shape)).astype(dtype)
    frame.assign(label=y).to_csv(tmp_path / "rows.csv", index=False)
    model = clone(make_pipeline(*steps)).fit(frame, y)
    table = read_table(tmp_path / "rows.csv")
    likeliest = open_readings(model, table, Options())
    if not likeliest.ambiguities:
        flagged = likeliest.detector.score(likeliest.table.X) > 0.5
        np.testing.assert_array_equal(flagged, model.predict(frame))
    if in_doubt and isinstance(steps[0], StandardScaler):
        pytest.importorskip("sklearn", "1.8", "older scalers round these rows alike in both precisions")
    assert bool(likeliest.ambiguities) == in_doubt
    stated = open_readings(model, table, Options(precision=dtype))
    assert not stated.ambiguities
    np.testing.assert_allclose(
        stated.detector.score(stated.table.X), model.predict_proba(frame)[:, 1], atol=1e-6
    )


@pytest.mark.parametrize(
    "model",
    [
        lightgbm(),
        HistGradientBoostingClassifier(max_iter=8),
        make_pipeline(make_column_transformer((StandardScaler(), ["a", "b"])), LogisticRegression()),
    ],
    ids=name,
)
def test_infinite_cells_reach_a_model_that_reads_or_drops_them(model):
    frame, labels = counts()
    rate = np.select([frame.proto == "udp", frame.proto == "icmp"], [np.inf, -np.inf], frame.b)
    frame = frame.drop(columns="proto").assign(rate=rate)
    assert_exact_on_a(clone(model).fit(frame, labels), frame, labels)


def test_catboost_is_searched_by_its_scores_if_it_splits_at_infinity():
    rows = np.c_[X, np.where(y & (X[:, 7] == 0), -np.inf, 1.0)]
    model = cb.CatBoostClassifier(4, 0.5, 2, verbose=0, allow_writing_files=False, thread_count=1).fit(
        rows, y
    )
    result = redan.audit(model, rows, y, rules={"default": "none"}, budget=1, jobs=1)
    assert "cannot export" in result.record["model"]["no_form"]
    assert result.summary["missed"] == np.count_nonzero(model.predict(rows[y == 1]) == 0)


def test_lowering_leaves_a_pipelines_output_setting_alone():
    model = (
        make_pipeline(StandardScaler(), RandomForestClassifier(2))
        .set_output(transform="pandas")
        .fit(FRAME, y)
    )
    open_readings(model, table_from(FRAME, y), Options()).detector.lower()
    assert isinstance(model[0].transform(FRAME), pd.DataFrame)


@pytest.mark.parametrize("spellings", [["080", "80", "1.0"], ["80", "53", "22"]], ids=str)
def test_catboost_gets_categories_as_they_are_spelt(spellings):
    frame, labels = counts()
    frame["proto"] = frame.proto.map(dict(zip(["tcp", "udp", "icmp"], spellings, strict=True)))
    model = cb.CatBoostClassifier(8, 0.5, 3, verbose=0, allow_writing_files=False, thread_count=1)
    model.fit(frame, labels, cat_features=["proto"])
    opened = open_readings(model, table_from(frame, labels), Options())
    assert opened.table.categories == {"proto": tuple(sorted(spellings))}
    np.testing.assert_allclose(opened.detector.score(opened.table.X), model.predict_proba(frame)[:, 1])
