import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from pydantic import TypeAdapter
from scipy import sparse
from support.fault_models import brute_force, rows, world

import redan
from redan.core import limits
from redan.faults import bitflip
from redan.faults.record import BitflipRecord
from redan.faults.search import BitSearch
from redan.faults.target import FaultTarget

NAMES = ("a", "b", "<b>c\x1b[2J", "d", "e", "f")


@pytest.fixture
def run(run, tmp_path, monkeypatch):
    """Run a command line beside linear.redan, and rows.csv with its columns in another order."""
    monkeypatch.chdir(tmp_path)
    model, X, y = world("linear")
    replace(model, names=NAMES).save("linear.redan")
    frame = pl.DataFrame(X.astype(np.int8), NAMES, orient="row").select(NAMES[::-1]).with_columns(label=y)
    frame.write_csv("rows.csv")
    frame.filter(pl.col("label") == 1).write_csv("malware.csv")
    return run


def test_the_result_replays_on_the_saved_model_and_its_report_rebuilds(run, tmp_path):
    status, said = run("redan bitflip linear.redan rows.csv --flips 6 --by-tensor --out flips")
    record = json.loads((tmp_path / "flips/result.json").read_text())
    assert status == 0 and "\x1b" not in said
    model, X, y = world("linear")
    layer = model.lowered.form.layer
    top = np.abs(layer.weights).max()
    words = np.round(layer.weights[:, 0] * 127 / top).astype(np.int8)

    def accuracy():
        return np.mean((X @ (words / 127 * top) + layer.bias > model.threshold) == y)

    assert record["baseline"] == accuracy() and len(record["flips"]) == 6
    for flip in record["flips"]:
        words[flip["index"]] ^= 1 << flip["bit"]
        assert flip["accuracy"] == accuracy() and flip["bit"] < 7 and flip["feature"] == NAMES[flip["index"]]
    held = record["held_out"]
    assert held["chosen_on"] + held["judged_on"] == len(y)
    page = (tmp_path / "flips/report.html").read_text()
    (tmp_path / "flips/report.html").unlink()
    assert run("redan report flips")[0] == 0
    assert (tmp_path / "flips/report.html").read_text() == page and "<b>c" not in page


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("malware.csv", "has no benign rows"),
        ("rows.csv --flips 0", "--flips is 0"),
        ("rows.csv --ber 2", "bit error rate 2.0"),
        ("rows.csv --threshold nan", "finite"),
        ("rows.csv --tensor layer.weight", "layer.weights"),
    ],
)
def test_bad_input_gets_one_message(run, tmp_path, line, words):
    status, said = run(f"redan bitflip linear.redan {line} --out flips")
    assert status == 2 and words in said and "Traceback" not in said
    assert not (tmp_path / "flips").exists()


def test_models_without_weights_and_searches_past_the_limit_are_refused(monkeypatch):
    from sklearn.neighbors import KNeighborsClassifier

    X, y = rows(binary=False)
    with pytest.raises(redan.InputError, match="has no weights"):
        redan.bitflip(KNeighborsClassifier().fit(X, y), X, y)
    with pytest.raises(redan.InputError, match="cannot flip bits"):
        redan.bitflip(lambda cells: cells[:, 0], X, y, threshold=0)
    monkeypatch.setattr(limits, "FAULT_BITS", replace(limits.FAULT_BITS, most=10))
    with pytest.raises(redan.InputError, match="with `tensor`"):
        redan.bitflip(*world("linear"))


@pytest.mark.parametrize("kind", ["relu", "forest", "hmm", "lstm", "blend"])
def test_threads_and_sparse_rows_change_nothing(kind, monkeypatch):
    monkeypatch.setattr(bitflip, "DRAWS", 2)
    model, X, y = world(kind)
    one, other = (
        redan.bitflip(model, given, y, flips=3, trials=3, beam=2, jobs=jobs)
        for given, jobs in ((X, 1), (sparse.csr_array(X), 3))
    )
    assert json.dumps(one.record, allow_nan=False) == json.dumps(other.record)
    assert TypeAdapter(BitflipRecord).validate_json(json.dumps(one.record), strict=True) == one.record
    assert one.record["exhaustive"] == (kind != "lstm") == ("shortlisted" not in repr(one))
    assert ("Proportional sensitivity" in one._repr_html_()) == (kind == "hmm")


def test_the_half_that_judges_shares_no_row_with_the_half_that_chooses(monkeypatch):
    halves, only = [], FaultTarget.only
    monkeypatch.setattr(FaultTarget, "only", lambda self, rows: halves.append(only(self, rows)) or halves[-1])
    model, X, y = world("linear")
    held = redan.bitflip(model, X, y, flips=1, trials=0).record["held_out"]
    choosing, judging = (half.malicious + half.benign > 0 for half in halves)
    assert (choosing != judging).all() and len(choosing) == len(np.unique(X, axis=0))
    search = BitSearch(halves[0], halves[0].stored("int8"), [0], 7)
    most = max(damage for _, damage in brute_force(search, search.start()))
    assert held["flips"][0]["chosen_on"]["accuracy"] == pytest.approx(1 - most / held["chosen_on"])


def test_a_beam_puts_its_flips_where_programs_look():
    model, X, y = world("linear", 3)
    plain, wide = (redan.bitflip(model, X, y, flips=6, trials=0, beam=beam).record for beam in (1, 8))
    assert plain["flips"] == plain["steps"] == wide["steps"] and len(wide["flips"]) == 6
    count = wide["fewest"]
    assert wide["flips"][:count] == wide["strongest"]
    assert wide["flips"][count - 1]["accuracy"] < plain["flips"][count - 1]["accuracy"]


def test_rows_that_the_model_cannot_score_are_counted():
    model, X, y = world("linear")
    X[:3, 0] = np.nan
    record = redan.bitflip(model, X, y, flips=1, trials=0).record
    assert record["data"]["unscored"] == 3
    assert record["original"]["accuracy"] == model.score(X[3:], y[3:])


def test_a_mistyped_reading_of_zeros_is_refused():
    with pytest.raises(redan.InputError, match="zeros is 'mising'"):
        redan.bitflip(*world("linear"), zeros="mising")
