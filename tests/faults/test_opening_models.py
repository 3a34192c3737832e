"""`bitflip` and `protect` read a model as the options say, and refuse a doubt that the rows can show."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support.fault_models import rows, world

import redan


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stopped_early():
    """Saves rows.csv, and a booster whose best round is its first. Gives its verdicts under each --rounds."""
    xgboost = pytest.importorskip("xgboost")
    X, y = rows(binary=False)
    matrix = xgboost.DMatrix(X, y, nthread=1)
    booster = xgboost.train({"objective": "binary:logistic", "max_depth": 2, "nthread": 1}, matrix, 12)
    booster.set_attr(best_iteration="0")
    booster.save_model("m.json")
    pl.DataFrame(X).with_columns(label=y).write_csv("rows.csv")
    verdicts = {"best": booster.predict(matrix, iteration_range=(0, 1)), "all": booster.predict(matrix)}
    return X, y, {rounds: scores > 0.5 for rounds, scores in verdicts.items()}


@pytest.mark.parametrize("rounds", ["best", "all"])
def test_both_functions_use_the_rounds_that_are_given(stopped_early, rounds):
    X, y, verdicts = stopped_early
    record = redan.bitflip("m.json", "rows.csv", flips=1, trials=0, rounds=rounds, zeros="value").record
    assert record["original"]["accuracy"] == np.mean(verdicts[rounds] == y)
    assert record["inputs"]["options"] == ["--zeros", "value", "--rounds", rounds]
    redan.protect("m.json", "rows.csv", out="p.redan", rounds=rounds, zeros="value")
    assert np.array_equal(redan.load("p.redan").predict(X), verdicts[rounds])


@pytest.mark.parametrize("line", ["bitflip m.json rows.csv", "protect m.json rows.csv", "protect m.json"])
def test_rounds_that_are_in_doubt_are_refused(stopped_early, run, line):
    status, said = run(f"redan {line} --zeros value --out out.redan")
    assert status == 2
    assert "--rounds best" in said
    assert not Path("out.redan").exists()


def test_protect_takes_a_model_and_rows_in_memory():
    model, X, _ = world("linear")
    protected = redan.protect(model, X, keep_bits=12, threshold=0.25, out="p.redan")
    assert Path("p.redan").read_bytes() == protected.file
    assert protected.scrubbed.kept == 12
    assert redan.load("p.redan").threshold == 0.25


@pytest.mark.parametrize("keywords", [{"keep_bits": 53}, {"keep_bits": 1.5}, {"threshold": np.nan}])
def test_protect_refuses_a_bad_option(keywords):
    model, X, _ = world("linear")
    with pytest.raises(redan.InputError, match="Give a"):
        redan.protect(model, X, **keywords)


def test_protect_leaves_a_file_of_the_users_alone():
    Path("notes.txt").write_text("mine")
    with pytest.raises(redan.InputError, match="Cannot write"):
        redan.protect(world("linear")[0], out="notes.txt")
    assert Path("notes.txt").read_text() == "mine"
