"""Seeded runs of each command give what release 0.2.0 gave. generate.py made the expected files.

Wording may change, and keys and lines may be added. Every figure, status and edit must stay.
"""

import gzip
import json
import re
import shutil
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import redan

HERE = Path(__file__).parent
RUNS = json.loads((HERE / "runs.json").read_text())
# These fit a model with scikit-learn, so under another version only the layout of their results is pinned.
FITTING = {"demo", "train", "harden", "flow-filter"}
# Hardening now weighs the repeats in its rows, which gives another model. A test of its own pins its values.
REWEIGHED = {"harden"}
FITTED_WITH = json.loads((HERE / "expected/demo/result.json").read_text())["versions"]["sklearn"]
# The digest of a model file changes with any key that its header gains.
NOT_PINNED = re.compile(r"\.(versions?|notes|digests\.model)$")


def leaves(value, place=""):
    """A JSON value as a flat dictionary, without prose and what else is not pinned."""
    if NOT_PINNED.search(place) or (isinstance(value, str) and " " in value):
        return {}
    if isinstance(value, dict):
        return {k: v for key, item in value.items() for k, v in leaves(item, f"{place}.{key}").items()}
    if isinstance(value, list):
        return leaves(dict(enumerate(value)) | {"length": len(value)}, place)
    return {place: value}


def read(path):
    """What is pinned of a file, as a flat dictionary."""
    if path.suffix == ".json":
        return leaves(json.loads(path.read_text()))
    if path.suffix == ".jsonl":
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        return leaves([line | {"edited": sorted(line.get("edits", ()))} for line in lines])
    if path.suffix == ".csv":
        return leaves(pl.read_csv(path).to_dict(as_series=False))
    if path.suffix == ".redan":
        model = redan.load(path)
        rows = np.random.default_rng(0).integers(2, size=(20, model.n_features_in_))
        return leaves([list(model.feature_names_in_), model.decision_function(rows).tolist()])
    return {}


def differences(old, new):
    pairs = {key: (value, new.get(key, "absent")) for key, value in old.items()}
    return {
        key: (was, now)
        for key, (was, now) in pairs.items()
        if now != (pytest.approx(was, rel=1e-6) if isinstance(was, float) else was)
    }


def figures(text):
    """The numbers in terminal output, but for versions, file sizes and those inside names."""
    text = re.sub(r"(?m)^.*(Versions|more bytes).*$", "", text)
    return Counter(re.findall(r"(?<![\w.-])\d+(?:[.,]\d+)*%?(?![\w-])", text))


@pytest.fixture
def in_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "inputs", tmp_path / "inputs"))


@pytest.mark.parametrize("name", RUNS)
def test_a_command_gives_what_it_gave(name, run, in_inputs):
    expected = HERE / "expected" / name
    same_values = name not in FITTING or (version("scikit-learn") == FITTED_WITH and name not in REWEIGHED)
    status, said = run(f"redan {RUNS[name]}")
    assert status == 0, said
    for path in expected.iterdir():
        if path.name not in ("terminal.txt", "report.html.gz"):
            old, new = read(path), read(Path("out", path.name))
            if same_values:
                assert differences(old, new) == {}, path.name
            else:
                assert {key for key in old if not re.search(r"\.\d|\.edits", key)} <= set(new), path.name
    if same_values:
        assert figures((expected / "terminal.txt").read_text("utf-8")) - figures(said) == Counter(), said


def test_harden_gives_what_it_gave_where_each_distinct_row_counts_once(run, in_inputs):
    apps = pl.read_csv("apps.csv")
    apps.with_columns(once=1 / pl.len().over(apps.columns)).write_csv("apps.csv")
    status, said = run(f"redan {RUNS['harden']} --weight once")
    assert status == 0, said
    expected = HERE / "expected/harden"
    assert differences(read(expected / "model.redan"), read(Path("out/model.redan"))) == {}
    old, new = (json.loads((folder / "result.json").read_text()) for folder in (expected, Path("out")))
    # The curve now goes on to any cost. The plain model depends on XGBoost's version.
    new["after"]["proven"] = new["after"]["proven"][: len(old["budgets"])]
    assert differences(*(leaves([record["after"], record["trials"]]) for record in (old, new))) == {}


@pytest.mark.parametrize("name", ["predict", "protect", "audit-linear", "compare", "harden", "bitflip"])
def test_a_command_replaces_its_output_from_that_release(name, run, in_inputs):
    shutil.copytree(HERE / "expected" / name, "out")
    if Path("out/result.json").exists():
        page = (HERE / "expected/audit-linear/report.html.gz").read_bytes()
        Path("out/report.html").write_bytes(gzip.decompress(page))
    status, said = run(f"redan {RUNS[name]}")
    assert status == 0, said
