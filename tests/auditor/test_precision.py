"""A model must be audited in the precision in which its user calls it, even where every cell is 0 or 1."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.linear_model import Perceptron
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.exhaustive import assert_agrees, cheapest
from xgboost import XGBClassifier

import redan

NAMES = [f"f{column}" for column in range(8)]


@pytest.fixture(scope="module")
def scaled():
    """XGBoost cuts exactly at a scaled 1, which falls a rounding short of that in the other precision."""
    pytest.importorskip(
        "sklearn", "1.8", "older scalers give these rows the same verdicts in both precisions"
    )
    rng = np.random.default_rng(0)
    X = (rng.random((300, 8)) < rng.uniform(0.2, 0.8, 8)).astype(np.float32)
    y = (X.sum(axis=1) > 4).astype(int)
    model = make_pipeline(StandardScaler(), XGBClassifier(n_estimators=9, n_jobs=1)).fit(X, y)
    truth, other = (
        cheapest(lambda rows, dtype=dtype: model.predict_proba(rows.astype(dtype))[:, 1], X[y == 1])
        for dtype in (np.float32, np.float64)
    )
    assert (truth != other).any()
    return model, X, y, truth, other


@pytest.mark.parametrize(
    "held",
    [np.array, sparse.csr_array, pd.DataFrame, lambda X: pl.DataFrame(X, NAMES, orient="row")],
    ids=["array", "sparse", "pandas", "polars"],
)
def test_float32_bits_reach_the_model_as_float32(scaled, held):
    model, X, y, truth, _ = scaled
    if isinstance(held(X), pl.DataFrame):
        # scikit-learn itself widens a Polars frame to float64.
        truth = cheapest(lambda rows: model.predict_proba(held(rows.astype(np.float32)))[:, 1], X[y == 1])
    assert_agrees(redan.audit(model, held(X), y, budget=2), truth)


def test_float64_rows_reach_the_model_as_float64(scaled):
    model, X, y, _, other = scaled
    assert_agrees(redan.audit(model, X.astype(np.float64), y, budget=2), other)


def test_a_text_file_is_proven_in_both_precisions_unless_one_is_named(scaled, tmp_path):
    model, X, y, single, double = scaled
    path = tmp_path / "rows.csv"
    pl.DataFrame(X, NAMES, orient="row").with_columns(label=y).write_csv(path)
    proven = redan.audit(model, path, budget=1).rows["status"] == "proven"
    assert proven.to_list() == (np.minimum(single, double) > 1).tolist()
    assert_agrees(redan.audit(model, path, budget=2, precision="float32"), single)
    assert_agrees(redan.audit(model, path, budget=2, precision="float64"), double)


def test_files_keep_their_float32(scaled, tmp_path):
    model, X, y, truth, _ = scaled
    np.savez(tmp_path / "rows.npz", X=X, y=y)
    frame = pl.DataFrame(X, NAMES, orient="row").with_columns(label=y)
    frame[:100].write_parquet(tmp_path / "a.parquet")
    frame[100:].write_parquet(tmp_path / "b.parquet")
    for paths in ([tmp_path / "rows.npz"], sorted(tmp_path.glob("*.parquet"))):
        assert_agrees(redan.audit(model, paths, budget=2), truth)


def test_a_function_gets_the_precision_of_the_data():
    X = np.eye(3)
    for dtype in (np.float32, np.float64):
        seen = set()

        def score(rows, seen=seen):
            seen.add(rows.dtype.type)
            return rows[:, 0]

        redan.audit(score, X.astype(dtype), [1, 0, 0])
        assert seen == {dtype}


def test_float32_weights_add_bytes_in_float32():
    model = Perceptron().fit(np.eye(3, dtype=np.float32), [1, 0, 0])
    model.coef_, model.intercept_ = np.float32([[1, 2**-25, 5]]), np.float32([-1])
    rows = np.uint8([[1, 1, 1], [1, 1, 0]])
    assert model.predict(rows).tolist() == [1, 0]
    rules = {"default": "none", "features": [{"names": ["f2"], "allow": "decrease"}]}
    assert redan.audit(model, rows[:1], [1], rules=rules).rows["lower"].to_list() == [1]
