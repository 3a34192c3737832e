"""The check from outside, on detectors whose reading is wrong on purpose."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.scikit_checks import require_polars_names

import redan
from redan.models.detector import Detector, PublicInterface
from redan.models.forms import Layer, Linear, Lowered

WEIGHTS = np.array([3.0, 2, 1, 1, -1, -2])
NAMES = list("abcdef")
CONTAINERS = {
    "array": lambda X: X,
    "sparse": sparse.csr_matrix,
    "pandas": lambda X: pd.DataFrame(X, columns=NAMES),
    "mixed": lambda X: pd.DataFrame(X, columns=NAMES).astype({"a": bool, "b": "Int64", "c": np.float32}),
    "polars": lambda X: pl.DataFrame(X, NAMES, orient="row"),
}


def cells(rows):
    if sparse.issparse(rows):
        return rows.toarray()
    return rows.to_numpy().astype(float) if hasattr(rows, "to_numpy") else np.asarray(rows, float)


def read_as_linear(deployed):
    """A detector that Redan takes for a linear model, and whose public verdicts are `deployed`."""
    lowered = Lowered(Linear(Layer(WEIGHTS[:, None], np.array([-1.5]))))
    public = PublicInterface(lambda rows: deployed(cells(rows)), None)
    return Detector("line", lowered.score, lambda: lowered, 0.0, probability=False, width=6, public=public)


@pytest.fixture
def rows():
    X = (np.random.default_rng(0).random((300, 6)) < 0.5).astype(np.int64)
    return X, (X @ WEIGHTS > 0.5).astype(int)


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_true_reading_keeps_its_proofs(rows, container):
    X, y = rows
    result = redan.audit(read_as_linear(lambda X: X @ WEIGHTS > 1.5), CONTAINERS[container](X), y, budget=1)
    assert result.record["outside_check"]["disagreement"] is None
    assert result.record["outside_check"]["rows"] > len(X)
    assert result.summary["proven"] > 0


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("cut", [-0.5, 3.5])
def test_a_misread_threshold_leaves_only_what_the_object_confirms(rows, container, cut):
    X, y = rows

    def deployed(X):
        return cut < X @ WEIGHTS

    result = redan.audit(read_as_linear(deployed), CONTAINERS[container](X), y, budget=1, require=0.01)
    assert result.rows["lower"].max() == 0
    assert not result.passed
    assert (result.rows["status"] == "missed").to_list() == (~deployed(X[y == 1])).tolist()
    assert result.summary["false_positives"] == deployed(X[y == 0]).sum()
    for row, edits in result.rows.filter(status="evaded").select("row", "edits").iter_rows():
        edited = X[row].astype(float)
        for name, value in edits.items():
            edited[int(name[1:]) if len(name) > 1 else NAMES.index(name)] = value
        assert not deployed(edited)
    row = result.record["outside_check"]["disagreement"]["row"]
    assert deployed(X[row]) != (X[row] @ WEIGHTS > 1.5)
    assert f"row {row}," in repr(result).splitlines()[0]


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_misreading_that_only_edits_show_is_found(rows, container):
    X, y = rows
    X[:, 3] = 0
    model = read_as_linear(lambda X: (X @ WEIGHTS > 1.5) & (X[:, 3] == 0))
    result = redan.audit(model, CONTAINERS[container](X), y, budget=1)
    assert result.summary["proven"] == 0
    assert "= 1" in result.record["outside_check"]["disagreement"]["edits"]


def test_the_rows_come_from_the_callers_container_and_not_from_the_table(rows):
    X, y = rows
    seen = []
    model = read_as_linear(None)

    def verdicts(frame):
        seen.append(frame.dtypes.tolist())
        return cells(frame) @ WEIGHTS > 1.5

    frame = CONTAINERS["mixed"](X)
    before = frame.copy()
    redan.audit(replace(model, public=PublicInterface(verdicts, None)), frame.assign(label=y), budget=1)
    assert seen[0] == frame.dtypes.tolist()
    assert frame.equals(before)


def test_a_files_rows_are_checked_too(rows, tmp_path):
    X, y = rows
    CONTAINERS["pandas"](X).assign(label=y).to_csv(tmp_path / "rows.csv", index=False)
    result = redan.audit(read_as_linear(lambda X: X @ WEIGHTS > 3.5), tmp_path / "rows.csv", budget=1)
    assert result.summary["proven"] == 0


def test_a_model_that_fails_from_outside_is_refused(rows):
    with pytest.raises(redan.InputError, match="own `predict` fails"):
        redan.audit(read_as_linear(lambda X: X[:, 99]), *rows, budget=1)


@pytest.mark.parametrize("library", [pd, pl])
def test_edits_to_text_columns_are_made_in_the_callers_frame(library):
    if library is pl:
        require_polars_names()
    rng = np.random.default_rng(0)
    frame = library.DataFrame(
        {"proto": rng.choice(["tcp", "udp", "icmp"], 200), "n": rng.integers(9, size=200)}
    )
    y = ((np.asarray(frame["proto"]) == "udp") * 4 + np.asarray(frame["n"]) > 5).astype(int)
    encode = make_column_transformer((OneHotEncoder(), ["proto"]), remainder="passthrough")
    model = make_pipeline(encode, LogisticRegression()).fit(frame, y)
    rules = {"default": "none", "features": [{"match": ["proto=*"], "allow": "both"}]}
    result = redan.audit(model, frame, y, rules=rules, budget=2)
    assert result.summary["evaded"] > 0
    assert result.record["outside_check"]["rows"] >= 200 + min(64, result.summary["evaded"])
    assert result.record["outside_check"]["disagreement"] is None


def test_a_mask_that_the_model_ignores_leaves_no_false_proof(rows):
    X = np.where(rows[0] == 1, np.nan, 0.0)
    y = (np.isnan(X[:, :4]).sum(axis=1) >= 2).astype(int)
    model = HistGradientBoostingClassifier(max_iter=30).fit(X, y)
    masked = np.ma.masked_array(np.zeros_like(X), mask=np.isnan(X))
    assert not model.predict(masked).any()
    assert redan.audit(model, X, y, budget=0).summary["proven"] > 0
    assert redan.audit(model, masked, y, budget=0).summary["proven"] == 0
