import gzip

import numpy as np
import polars as pl
import pytest

import redan


def test_the_printed_figures_are_those_of_the_saved_model_on_the_written_rows(run):
    status, said = run("redan train apps.csv --model linear --test-out test.csv --out m.redan")
    assert status == 0 and redan.load("m.redan").recipe["rows"] == 300
    assert run("redan predict m.redan test.csv --out scores.csv")[0] == 0
    test, scores = pl.read_csv("test.csv"), pl.read_csv("scores.csv")
    assert scores.columns == ["row", "score", "flagged"] and scores["row"].to_list() == list(range(100))
    malicious = scores.filter(test["label"] == "malicious")
    assert f"{malicious['flagged'].sum()} of {len(malicious)} malicious rows" in said and "AUC" in said
    assert np.array_equal(redan.load("m.redan").predict_proba(test)[:, 1], scores["score"])


def test_predict_takes_a_threshold_unlabelled_rows_and_columns_in_any_order(run):
    run("redan train apps.csv --model linear --out m.redan")
    assert redan.load("m.redan").recipe["rows"] == 400
    apps = pl.read_csv("apps.csv").drop("label", "family")
    apps.select(reversed(apps.columns)).write_csv("bare.csv")
    assert run("redan predict m.redan bare.csv --threshold 0.99 --out scores.csv")[0] == 0
    expected = redan.load("m.redan").predict_proba(apps)[:, 1] > 0.99
    assert expected.any() and np.array_equal(pl.read_csv("scores.csv")["flagged"], expected)


def test_predict_gives_no_verdict_where_a_foreign_model_has_no_score(run):
    import skops.io
    from sklearn.linear_model import LogisticRegression

    skops.io.dump(LogisticRegression().fit([[0, 0], [9, 9]], [0, 1]), "m.skops")
    pl.DataFrame({"a": [0, None, 9], "b": [0, 5, 9]}).write_csv("rows.csv")
    status, said = run("redan predict m.skops rows.csv --out scores.csv")
    assert status == 0 and "cannot score 1 row" in said
    assert pl.read_csv("scores.csv")["flagged"].to_list() == [0, None, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train apps.csv --out apps.csv", "also uses that file"),
        ("train . --out m.redan --test-out apps.csv", "also uses that file"),
        ("train apps.csv --out new.csv --test-out new.csv", "also uses that file"),
        ("train apps.csv --out m.redan --test-out test.xlsx", "'.xlsx'"),
        ("train apps.csv --out m.redan --model tree", "not a kind of model"),
        ("train apps.csv --out m.redan --test-share 25", "between 0 and 1"),
        ("train apps.csv --out m.redan --split time", "records no time"),
        ("train apps.csv --out notes.csv", "is not a model that Redan saved"),
        ("train apps.csv --out m.redan --test-out notes.csv", "is not a table as Redan wrote it"),
        ("harden apps.csv --out m.redan --export notes.csv", "is not a model that Redan exported"),
        ("train apps.csv --out m.redan --drop 'z*'", "matches no feature column"),
        ("train one.csv --out m.redan", "no benign rows"),
        ("train few.csv --out m.redan", "too few rows"),
        ("train absent.csv --out m.redan", "absent.csv"),
        ("predict m.redan apps.csv --out scores.csv", "m.redan"),
        ("predict m.redan apps.csv --out scores.parquet", "would hold CSV"),
        ("predict m.redan apps.csv --out m.redan", "also uses that file"),
        ("predict m.redan apps.csv --out scores.csv --threshold nan", "finite"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(run, tmp_path, line, cause):
    apps = pl.read_csv("apps.csv")
    apps.filter(label="malicious").write_csv("one.csv")
    apps.group_by("label").head(2).select(apps.columns).write_csv("few.csv")
    (tmp_path / "m.redan").touch()
    (tmp_path / "notes.csv").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, said = run(f"redan {line}")
    assert status == 2 and cause in said and said.count("Error:") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_demo_says_it_is_synthetic_and_its_next_steps_work(run, tmp_path):
    status, said = run("redan demo --out 'my demo'")
    assert status == 0 and "synthetic" in said and (tmp_path / "my demo/report.html").exists()
    steps = [line for line in said.splitlines() if line.startswith("  redan ")]
    assert len(steps) >= 3
    for line in steps:
        assert run(line)[0] == 0, line


def test_the_demo_writes_over_nothing_of_the_users(run, tmp_path):
    (tmp_path / "rules.toml").write_text('default = "increase"')
    status, said = run("redan demo --out .")
    assert status == 2 and "no demo wrote it" in said
    (tmp_path / "synthetic-apps.csv").touch()
    assert run("redan demo --out .")[0] == 0
    assert (tmp_path / "rules.toml").read_text() == 'default = "increase"'


def test_predict_compresses_as_the_name_says(run, tmp_path):
    run("redan train apps.csv --model linear --out m.redan")
    for name in ("s.csv", "s.csv.gz"):
        assert run(f"redan predict m.redan apps.csv --out {name}")[0] == 0
    assert gzip.decompress((tmp_path / "s.csv.gz").read_bytes()) == (tmp_path / "s.csv").read_bytes()


@pytest.mark.parametrize("model", ["h.redan", "h.onnx", "h.json"])
def test_a_gate_refuses_the_training_table_and_takes_the_held_out_rows(run, model):
    options = "--rules add-only --budget 1"
    export = "" if model == "h.redan" else f"--export {model}"
    harden = f"redan harden apps.csv {options} --fpr 0.05 --method monotone --test-out test.csv --out h.redan"
    assert run(f"{harden} {export}")[0] == 0
    pl.read_csv("apps.csv").reverse().write_parquet("again.parquet")
    options += " --threshold 0.5 --require 0.01"
    status, said = run(f"redan audit {model} again.parquet {options}")
    assert status == 2
    assert "train" in said or "fitted" in said
    assert run(f"redan audit {model} test.csv {options}")[0] == 0


def test_an_infinite_cell_gets_one_verdict_from_a_file_and_from_python(run):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"rate": rng.normal(size=90), "size": rng.normal(size=90)})
    redan.train(frame, frame["rate"] + frame["size"] > 0, model="linear", out="m.redan")
    rows = pl.DataFrame({"rate": [np.inf, -np.inf, None], "size": [-2.0, 2.0, 2.0]})
    rows.write_csv("rows.csv")
    assert run("redan predict m.redan rows.csv --out scores.csv")[0] == 0
    assert pl.read_csv("scores.csv")["flagged"].to_list() == [0, 1, 1]
    assert redan.load("m.redan").predict(rows).tolist() == [0, 1, 1]
