import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from support.saved_forms import NAMES, ROWS, small_models

from redan.core import container
from redan.core.errors import InputError
from redan.models.forms import storage
from redan.models.saved import Model, open_model
from redan.scan.detector import open_detector
from redan.scan.probes import Port, Probe, probe

FORMAT_1 = Path(__file__).parent / "format1"
# The scores of ROWS when the files were written. Neither the files nor these may ever change.
SCORES = {
    "linear": [0.531209, 0.7773, 0.754915, 0.437823, 0.979668],
    "forest": [0.2227, 0.952574, 0.2227, 0.952574, 0.851953],
    "dense": [0.55447, 0.896251, 0.122523, 0.651355, 0.997065],
    "blend": [0.451183, 0.815292, 0.055675, 0.671737, 0.962988],
    "argmax": [0.531209, 0.7773, 0.2227, 0.437823, 0.979668],
    "kernel": [0.285058, 0.889253, 0.268931, 0.743652, 0.542247],
    "neighbours": [0.333333, 0.666667, 0.333333, 0.666667, 0.666667],
    "pool": [0, 1, 0, 1, 1],
    "hmm": [0.5, 0.707965, 0.304348, 0.517304, 0.517304],
    "lstm": [0.555208, 0.420603, 0.326573, 0.294165, 0.633049],
    "preprocessed": [0.55447, 0.849955, 0.183578, 0.642024, 0.655308],
}


@pytest.mark.parametrize("form", storage.FORMS)
def test_format_1_keeps_opening(form):
    model = open_model(FORMAT_1 / f"{form}.redan")
    assert model.names == NAMES
    assert model.predict_proba(ROWS)[:, 1] == pytest.approx(SCORES[form], abs=1e-6)


def test_a_protected_file_of_format_1_keeps_opening():
    model = open_model(FORMAT_1 / "protected.redan")
    assert model.predict_proba(ROWS)[:, 1] == pytest.approx(SCORES["linear"], abs=1e-6)


def test_a_scan_detector_of_format_1_keeps_its_verdicts():
    number = np.arange(12)
    scan = probe(Probe.SYN, Port.CLOSED, ts=1e9 + 20.0 * number, port=number + 1)
    verdicts = open_detector(FORMAT_1 / "scan.redan").monitor().observe(scan)
    assert verdicts["score"][:2] == pytest.approx([0.853806, 0.401685], abs=1e-6)
    assert np.flatnonzero(verdicts["first"]).tolist() == [5]


@pytest.mark.parametrize("form", storage.FORMS)
def test_a_model_comes_back_bit_for_bit(form, tmp_path):
    model = small_models()[form]
    model.save(tmp_path / "model.redan")
    opened = open_model(tmp_path / "model.redan")
    assert opened.pack() == model.pack()
    assert np.array_equal(opened.lowered.score_range(ROWS), model.lowered.score_range(ROWS))
    assert np.array_equal(pickle.loads(pickle.dumps(opened)).predict(ROWS), model.predict(ROWS))


def test_scoring_needs_no_training_library():
    script = (
        "import sys, numpy; from redan.models.saved import open_model;"
        "open_model(sys.argv[1]).predict(numpy.eye(3));"
        "print(sorted({'sklearn', 'xgboost', 'lightgbm', 'torch'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, FORMAT_1 / "blend.redan"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == "[]"


def test_rows_come_in_any_container_and_columns_in_any_order():
    model = small_models()["dense"]
    expected = model.predict_proba(ROWS)
    columns = {"extra": np.arange(5), **dict(reversed(list(zip(NAMES, ROWS.T, strict=True))))}
    for X in (sparse.csr_matrix(ROWS), ROWS.tolist(), pd.DataFrame(columns), pl.DataFrame(columns)):
        assert model.predict_proba(X) == pytest.approx(expected)
    with pytest.raises(InputError, match="'b'"):
        model.predict(pl.DataFrame(columns).drop("b"))
    with pytest.raises(InputError, match="3 columns"):
        model.predict(ROWS[:, :2])


def test_many_rows_of_a_frame_get_the_scores_that_they_get_alone():
    model = small_models()["forest"]
    rows = np.random.default_rng(0).choice([-1, 0, 0.5, 1, 2, np.nan, np.inf], (10_000, len(NAMES)))
    distinct, place = np.unique(np.nan_to_num(rows, nan=np.inf, posinf=np.inf), axis=0, return_inverse=True)
    alone = np.concatenate([model.predict_proba(row[None]) for row in distinct])
    assert len(np.unique(alone, axis=0)) > 1
    np.testing.assert_array_equal(model.predict_proba(pd.DataFrame(rows, columns=NAMES)), alone[place])


def test_a_row_that_cannot_be_scored_is_never_called_benign():
    row = np.array([[1, np.nan, 0]])
    assert small_models()["linear"].predict(row).shape == (1,)
    with pytest.raises(InputError, match="cannot score row 0"):
        small_models()["dense"].predict(row)


def test_scikit_learn_scorers_and_inspection_accept_it():
    from sklearn.inspection import permutation_importance
    from sklearn.metrics import get_scorer

    model, y = small_models()["forest"], np.array([0, 1, 0, 1, 1])
    for name in ("accuracy", "roc_auc", "f1", "average_precision"):
        assert get_scorer(name)(model, ROWS, y) == 1
    assert get_scorer("neg_log_loss")(model, ROWS, y) > -0.2
    importance = permutation_importance(model, ROWS, y, random_state=0).importances_mean
    assert importance[0] > importance[1] == 0
    assert list(model.feature_names_in_) == list(NAMES)
    plain = Model(model.lowered, None, 0.9, "no names", probability=False)
    assert not hasattr(plain, "predict_proba") and not hasattr(plain, "feature_names_in_")
    assert np.array_equal(plain.decision_function(ROWS) > 0, [0, 1, 0, 1, 0])


def places(node):
    """Every (container, key) in a JSON tree."""
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(item, dict | list):
            yield from places(item)


def crafted(contents):
    """Copies of a file's contents, each with one part changed."""
    for at in range(len(list(places(contents.meta)))):
        for value in (None, -1, 10**30, -1.0, float("nan"), "x", [], {}, {"array": "x"}):
            meta = copy.deepcopy(contents.meta)
            node, key = list(places(meta))[at]
            node[key] = value
            yield container.Contents(contents.kind, meta, contents.arrays)
    for name, array in contents.arrays.items():
        changes = (array[:-1], array[:0], array[None], array.ravel()[0], array.astype(np.float16), array.T)
        for changed in (*changes, array.astype(np.int8), array[::-1], np.full_like(array, 99)):
            yield container.Contents(
                contents.kind, contents.meta, {**contents.arrays, name: np.array(changed)}
            )


@pytest.mark.parametrize("form", storage.FORMS)
def test_a_crafted_file_is_refused_or_scores_safely(form, tmp_path):
    path, refused = tmp_path / "crafted.redan", 0
    for contents in crafted(container.unpack(FORMAT_1 / f"{form}.redan")):
        path.write_bytes(container.pack(contents))
        try:
            lowered = open_model(path).lowered
        except InputError as error:
            assert str(path) in str(error)
            refused += 1
        else:
            with np.errstate(all="ignore"):
                (low, high), score = lowered.score_range(ROWS), lowered.score(ROWS)
            assert not ((score < low) | (score > high)).any()
    assert refused > 200


@pytest.mark.parametrize(
    ("form", "path", "value"),
    [
        ("forest", ("form", "fields", "precision"), -1e-3),
        ("forest", ("link", "fields", "steps", 0, "fields", "scale"), -1.0),
        ("forest", ("link", "fields", "steps", 0, "fields", "kind"), "sine"),
        ("linear", ("form", "type"), "hologram"),
    ],
)
def test_what_would_make_a_proof_false_is_refused(form, path, value, tmp_path):
    contents = container.unpack(FORMAT_1 / f"{form}.redan")
    node = contents.meta["model"]["fields"]
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    (tmp_path / "m.redan").write_bytes(container.pack(contents))
    with pytest.raises(InputError, match="not a valid model"):
        open_model(tmp_path / "m.redan")


def test_a_damaged_file_is_refused(tmp_path):
    whole = (FORMAT_1 / "dense.redan").read_bytes()
    for damaged in (b"", whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1])):
        (tmp_path / "m.redan").write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            open_model(tmp_path / "m.redan")


@pytest.mark.parametrize("form", ["linear", "forest"])
def test_an_infinite_cell_is_a_missing_one_in_every_way_of_scoring(form):
    model = open_model(FORMAT_1 / f"{form}.redan")
    expected = model.predict_proba(np.where(np.eye(3), np.nan, ROWS[:3]))[:, 1]
    for infinity in (np.inf, -np.inf):
        X = np.where(np.eye(3), infinity, ROWS[:3])
        assert np.array_equal(model.predict_proba(X)[:, 1], expected)
        assert np.array_equal(model.detector().score(sparse.csr_array(X)), expected)
        assert np.array_equal(model.detector().lower().score(X), expected)


def test_a_zeek_model_of_the_first_release_reads_an_unset_count_as_zero(tmp_path):
    contents = container.unpack(FORMAT_1 / "dense.redan")
    contents.meta["names"] = ["duration", "orig_bytes", "orig_pkts"]
    (tmp_path / "m.redan").write_bytes(container.pack(contents))
    scores = open_model(tmp_path / "m.redan").decision_function([[np.nan, np.nan, 2], [0, 0, 2]])
    assert scores[0] == scores[1]
