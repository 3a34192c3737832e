import shlex
import sys

import numpy as np
import onnxruntime
import polars as pl
import pytest
import xgboost
from scipy import sparse
from support.hardening_tables import FLOW_RULES, apps, flows, small_fits

import redan
from redan.cli import main


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    small_fits(monkeypatch)


def harden(X, y, method, rules="add-only"):
    return redan.harden(X, y, rules=rules, budget=1, fpr=0.05, method=method, refit=False, jobs=1)


def in_onnx(model, path, X):
    model.export(path)
    scores, flagged = onnxruntime.InferenceSession(path).run(["score", "flagged"], {"rows": X})
    return scores[:, 0], flagged[:, 0]


def in_xgboost(model, path, X):
    model.export(path)
    classifier = xgboost.XGBClassifier()
    classifier.load_model(path)
    return classifier.predict_proba(X)[:, 1], classifier.predict(X)


def assert_same(model, X, answers):
    assert np.allclose(model.predict_proba(X)[:, 1], answers[0], atol=1e-5, rtol=0)
    assert np.array_equal(model.predict(X), answers[1]) and 0 < answers[1].mean() < 1


@pytest.mark.parametrize("method", ["pieces", "sec-svm", "min-max", "monotone"])
def test_onnx_gives_the_scores_and_verdicts_on_new_rows_with_missing_cells(method, tmp_path):
    X, y = apps(300)
    X[:, 3] = 0
    model, new = harden(X, y, method), apps(500, seed=1)[0].astype(np.float32)
    new[::7, ::5] = np.nan
    assert_same(model, new, in_onnx(model, tmp_path / "m.onnx", new))


def test_xgboost_fitted_on_sparse_rows_exports_one_function_of_sparse_and_dense_ones(tmp_path):
    X, y = apps(300)
    model, new = harden(sparse.csr_array(X), y, "xgboost"), apps(500, seed=1)[0]
    for rows in (new, sparse.csr_matrix(new)):
        assert_same(model, new, in_xgboost(model, tmp_path / "m.ubj", rows))


def test_flow_trees_agree_on_either_side_of_every_threshold(tmp_path):
    frame, y = flows(400)
    model = harden(frame, y, "boosting", FLOW_RULES)
    forest = model.lowered.form
    splits = np.flatnonzero(forest.feature >= 0)
    cuts = np.concatenate([forest.threshold[splits], np.nextafter(forest.threshold[splits], np.inf)])
    rows = np.resize(frame.to_numpy(), (len(cuts), 8))
    rows[np.arange(len(cuts)), np.tile(forest.feature[splits], 2)] = cuts
    rows[::9, 5] = np.nan
    assert_same(model, rows, in_onnx(model, tmp_path / "m.onnx", rows))
    assert_same(model, rows, in_xgboost(model, tmp_path / "m.json", rows))


def test_an_export_that_scores_differently_is_not_written(tmp_path, monkeypatch):
    from redan.defenses.export import onnx

    model, written = harden(*apps(300), "sec-svm"), onnx.file_bytes
    other = harden(*apps(300, seed=1), "sec-svm")
    monkeypatch.setattr(onnx, "file_bytes", lambda _, *rest: written(other, *rest))
    with pytest.raises(redan.InputError, match="differently"):
        model.export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X, y = apps(400)
    pl.DataFrame(X, [f"call{j}" for j in range(40)]).with_columns(label=y).write_csv("apps.csv")

    def command(options):
        monkeypatch.setattr(
            sys, "argv", shlex.split(f"redan harden apps.csv --budget 2 --fpr 0.05 {options}")
        )
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return command


def test_the_command_writes_model_export_and_rows_and_prints_their_figures(command):
    status, out, err = command("--out m.redan --export m.onnx --test-out test.csv")
    assert status == 0 and "Training" in err
    rows = redan.audit("m.redan", "test.csv", budget=2).rows
    line = next(line for line in out.splitlines() if line.startswith("proven at cost 2"))
    assert f"{(rows['status'] == 'proven').mean():.1%}" in line and "every training row" in out
    assert (
        "call39"
        in onnxruntime.InferenceSession("m.onnx").get_modelmeta().custom_metadata_map["feature_names"]
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--out m.redan --export m.json", "holds only trees"),
        ("--out m.redan --export m.pkl", "End the name in .onnx"),
        ("--out apps.csv", "also uses that file"),
        ("--out m.redan --like m.redan", "also uses that file"),
    ],
)
def test_the_command_refuses_before_any_work(command, tmp_path, options, words):
    status, _, err = command(options)
    assert status == 2 and words in err and "Training" not in err
    assert [path.name for path in tmp_path.iterdir()] == ["apps.csv"]


@pytest.mark.parametrize("method", ["pieces", "sec-svm", "min-max", "monotone", "mlp"])
def test_the_onnx_file_audits_as_the_model_does(method, tmp_path):
    (X, y), rules = (flows(300), FLOW_RULES) if method == "mlp" else (apps(300), "add-only")
    model = harden(X, y, method, rules)
    model.export(tmp_path / "m.onnx")
    saved, exported = (
        redan.audit(one, X, y, rules=rules, budget=2, limit=20, jobs=1)
        for one in (model, tmp_path / "m.onnx")
    )
    assert exported.record["model"]["no_form"] is None
    assert saved.rows["status"].equals(exported.rows["status"])
    np.testing.assert_allclose(*(one.rows["lower"].clip(0, 2) for one in (saved, exported)), rtol=0.05)


def test_an_audit_of_the_onnx_file_finds_its_columns_by_name(tmp_path):
    frame, y = flows(400)
    model = harden(frame, y, "boosting", FLOW_RULES)
    model.export(tmp_path / "m.onnx")
    turned = frame.select(frame.columns[::-1])
    saved, exported = (
        redan.audit(one, turned, y, rules=FLOW_RULES, budget=1, limit=20).rows["status"]
        for one in (model, tmp_path / "m.onnx")
    )
    assert saved.equals(exported) and (saved == "proven").any()
