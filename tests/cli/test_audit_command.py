import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import redan


@pytest.fixture
def trained(run):
    assert run("redan train apps.csv --model linear --test-out test.csv --out m.redan")[0] == 0
    return run


def saved(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_an_audit_answers_first_and_writes_three_files(trained):
    status, said = trained("redan audit m.redan test.csv --out run")
    assert status == 0
    assert [line.split()[0] for line in said.splitlines()[:4]] == ["Caught", "Evasion", "Proven", "Evasions"]
    assert set(saved("run")) == {"result.json", "rows.jsonl", "report.html"}
    record = json.loads(Path("run/result.json").read_text())
    assert (record["format"], record["threshold"], record["budget"]) == (1, 0.5, 10)
    assert record["curve"][-1]["budget"] == 10

    test, model = pl.read_csv("test.csv"), redan.load("m.redan")
    rows = [json.loads(line) for line in Path("run/rows.jsonl").read_text().splitlines()]
    assert [row["row"] for row in rows] == (test["label"] == "malicious").arg_true().to_list()
    assert list(rows[0]) == ["row", "status", "lower", "upper", "edits", "attack", "queries", "old"]
    assert all(row["old"] == {name: test[row["row"], name] for name in row["edits"]} for row in rows)
    edited = pl.DataFrame([test.row(row["row"], named=True) | row["edits"] for row in rows])
    assert not model.predict(edited).any()
    assert all(len(row["edits"]) == row["upper"] == row["lower"] for row in rows)


def test_require_sets_the_exit_status(trained):
    assert trained("redan audit m.redan test.csv --budget 0 --require 0.5")[0] == 0
    status, said = trained("redan audit m.redan test.csv --budget 30 --require 0.5 --out run")
    assert status == 1 and "NOT met" in said and Path("run/report.html").exists()


def test_drafted_rules_audit_as_no_rules_do(trained):
    Path("rules.toml").write_text(trained("redan rules test.csv")[1])
    assert trained("redan audit m.redan test.csv --rules rules.toml --out a")[0] == 0
    assert trained("redan audit m.redan test.csv --out b")[0] == 0
    assert saved("a")["rows.jsonl"] == saved("b")["rows.jsonl"]


def test_a_report_is_rebuilt_from_the_saved_result(trained):
    said = trained("redan audit m.redan test.csv --fpr 0.05 --out run")[1]
    before = saved("run")
    Path("run/report.html").unlink()
    status, again = trained("redan report run")
    assert status == 0 and again in said and saved("run") == before


def test_bad_input_gets_one_message_and_leaves_earlier_output_whole(trained):
    assert trained("redan audit m.redan test.csv --out run")[0] == 0
    before, test, model = saved("run"), pl.read_csv("test.csv"), Path("m.redan").read_bytes()
    feature = redan.load("m.redan").names[3]
    test.drop(feature).write_csv("narrow.csv")
    test.filter(pl.col("label") == "malicious").write_csv("malicious.csv")
    test.filter(pl.col("label") != "malicious").write_csv("benign.csv")
    Path("cut.redan").write_bytes(model[:-9])
    Path("flipped.redan").write_bytes(model[:-9] + bytes([model[-9] ^ 1]) + model[-8:])
    Path("slip.toml").write_text('defualt = "both"')
    for words, cause in {
        "m.redan absent.csv": "absent.csv",
        "absent.redan test.csv": "absent.redan",
        "m.redan narrow.csv": feature,
        "m.redan malicious.csv --fpr 0.01": "benign rows",
        "m.redan benign.csv": "malicious",
        "cut.redan test.csv": "damaged",
        "flipped.redan test.csv": "checksum",
        "m.redan test.csv --rules slip.toml": "'default'",
        "m.redan test.csv --rules drebbin": "drebin",
        "m.redan test.csv --budget -1": "--budget",
        "m.redan test.csv --budget nan": "--budget",
        "m.redan test.csv --require 80": "0.8",
        "m.redan test.csv --fpr 0.01 --threshold 0.5": "one of them",
        "m.redan test.csv --attack advbot": "adv-bot",
    }.items():
        status, said = trained(f"redan audit {words} --out run")
        assert status == 2 and cause in said and len(said.splitlines()) == 1, (words, said)
    assert saved("run") == before


def test_help_loads_no_numerical_library():
    code = (
        "import sys, redan.cli; print(*sorted({'numpy', 'polars', 'numba', 'pydantic'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""


def test_without_out_the_last_line_offers_it(trained):
    assert "\n\nAdd --out DIR" in trained("redan audit m.redan test.csv")[1]


def test_a_result_with_any_part_missing_or_wrong_is_shown_or_refused(trained):
    assert trained("redan audit m.redan test.csv --out run")[0] == 0
    record = json.loads(Path("run/result.json").read_text())
    for key in record:
        for damaged in ({k: v for k, v in record.items() if k != key}, record | {key: "?"}):
            Path("run/result.json").write_text(json.dumps(damaged))
            status, said = trained("redan report run")
            assert status == 0 or (status == 2 and len(said.splitlines()) == 1), (key, said)
            assert status == 2 or key not in ("curve", "rules", "summary", "digests")


def test_a_model_that_does_worse_than_chance_is_questioned(trained):
    assert (
        "Check the labels" in trained("redan audit m.redan test.csv --malicious benign --benign malicious")[1]
    )
    assert "Check the labels" not in trained("redan audit m.redan test.csv")[1]
