from pathlib import Path

import numpy as np
import polars as pl
import pytest
import skops.io
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression

import redan


@pytest.mark.parametrize("base", [0, 1])
def test_the_model_settles_a_base_that_the_file_leaves_open(run, base):
    X = (np.random.default_rng(0).random((200, 12)) < 0.4).astype(float)
    X[:, [0, -1]] = 0
    y = (X[:, 3] + X[:, 7] > X[:, 5]).astype(int)
    model = LogisticRegression().fit(X, y)
    skops.io.dump(model, "m.skops")
    dump_svmlight_file(X, y, "rows.svm", zero_based=base == 0)

    status, said = run("redan predict m.skops rows.svm --out scores.csv")
    assert status == 0 and f"Indices start at {base}" in said
    assert np.allclose(pl.read_csv("scores.csv")["score"], model.predict_proba(X)[:, 1])
    assert redan.audit(model, Path("rows.svm")).rows.rows() == redan.audit(model, X, y).rows.rows()

    assert run(f"redan predict m.skops rows.svm --out scores.csv --index-base {1 - base}")[0] == 0
    assert not np.allclose(pl.read_csv("scores.csv")["score"], model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("rows", ["malicious only", "labels that the model does not follow"])
def test_a_base_that_nothing_settles_is_refused(tmp_path, rows):
    rng = np.random.default_rng(0)
    X = (rng.random((200, 12)) < 0.4).astype(float)
    model = LogisticRegression().fit(X, X[:, 3] + X[:, 7] > X[:, 5])
    X[:, 0] = 0
    y = np.ones(200, int) if rows == "malicious only" else rng.integers(2, size=200)
    dump_svmlight_file(X, y, str(tmp_path / "rows.svm"))
    with pytest.raises(redan.InputError, match=r"index[-_]base"):
        redan.audit(model, tmp_path / "rows.svm", jobs=1)
    settled = redan.audit(model, tmp_path / "rows.svm", index_base=0, jobs=1)
    assert settled.rows.rows() == redan.audit(model, X, y, jobs=1).rows.rows()
