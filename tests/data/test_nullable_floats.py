"""Nullable float32 columns, on synthetic rows. Behind a scaler, XGBoost tells float32 from float64."""

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

import redan


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("dtype", ["Float32", "float32[pyarrow]"])
def test_they_reach_the_model_as_scikit_learn_reads_them(tmp_path, dtype, in_file):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(0, 8, (240, 3)), columns=["a", "b", "c"]).astype(dtype)
    y = (X.sum(axis=1).to_numpy(float) + rng.normal(size=240) < 10).astype(int)
    model = make_pipeline(StandardScaler(), XGBClassifier(n_estimators=6, n_jobs=1)).fit(X, y)
    data = X.assign(label=y)
    data.to_parquet(tmp_path / "rows.parquet")
    rules = {"default": "none", "features": [{"names": ["a"], "allow": "increase", "price": 1}]}
    result = redan.audit(model, tmp_path / "rows.parquet" if in_file else data, rules=rules, budget=1, jobs=1)
    np.testing.assert_array_equal(result.rows["status"] != "missed", model.predict(X[y == 1]))
    assert result.summary["proven"]
