import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support.small_audits import HOSTILE, WEIGHTS, X, Y, audit, flows_audit, line

import redan
from redan import api
from redan.auditor.rows import SCHEMA, json_lines
from redan.core.limits import UNLIMITED
from redan.report import audit as view
from redan.report import evasions, judgement, lookup, rules
from redan.report.html import page
from redan.report.markdown import markdown
from redan.report.terminal import padding_text

PINNED = Path(__file__).parents[1] / "pinned"
HOLD = {"names": ["Dur"], "allow": "increase", "price": 1, "binary": False, "says": ["hold {} s longer"]}
BYTES = {"names": ["Bytes"], "allow": "both", "price": 0.01, "binary": False, "integer": True}


@pytest.mark.parametrize(
    ("counts", "changes", "badges"),
    [
        ((5, 0, 0, 95), {}, [("Holds within this budget", "good")]),
        ((5, 0, 95, 0), {}, [("Not shown to hold", "doubt")]),
        ((5, 20, 0, 75), {}, [("Many attacks get through", "doubt")]),
        (
            (30, 30, 0, 40),
            {"require": 0.4},
            [("Requirement met", "good"), ("Most attacks get through", "bad")],
        ),
        (
            (5, 0, 0, 95),
            {"require": 0.99},
            [("Requirement NOT met", "bad"), ("Holds within this budget", "doubt")],
        ),
    ],
)
def test_the_judgement_never_takes_open_rows_for_safe(counts, changes, badges):
    record = audit().record | changes
    del record["checks"]
    record["summary"] |= dict(zip(("missed", "evaded", "open", "proven"), counts, strict=True))
    record["summary"] |= {"malicious": 100, "assured_share": counts[3] / 100, "features": []}
    assert view.document(record).badges == badges


def test_proofs_that_fall_when_a_frozen_feature_moves_earn_no_green_badge():
    record = audit().record
    relied = {"rows": 10, "broken": 10, "columns": [{"name": "a", "step": 1, "broken": 10}]}
    record["summary"] |= {"malicious": 100, "missed": 0, "evaded": 0, "proven": 100, "reliance": relied}
    assert judgement.badges(record) == [("Holds only while frozen features stay fixed", "doubt")]


def test_a_lucky_sample_does_not_make_the_unlimited_attacker_look_weaker():
    padding = {"malicious": 50, "missed": 3, "evaded": 10, "proven": 37, "open": 0}
    summary = {"malicious": 1000, "missed": 100, "evaded": 240, "padding": padding}
    assert "of all rows, it is 34.0% or more" in padding_text(summary)
    assert "of all rows" not in padding_text(summary | {"evaded": 160})


def test_an_unlimited_attacker_is_not_said_to_stop_at_the_budget():
    record = audit().record | {"budget": UNLIMITED}
    assert "budget" not in dict(judgement.brief(record))["Main assumption"]


@pytest.mark.parametrize(
    ("combine", "features", "cost", "words"),
    [
        ("max", [HOLD, BYTES], 0.07, "hold 0.07 s longer and raise or lower Bytes by 7"),
        ("sum", [HOLD, BYTES], 2, "hold 2 s longer or raise or lower Bytes by 200, or mix them"),
        ("sum", [HOLD, BYTES], 0.005, "hold 0.005 s longer"),
        ("sum", [HOLD | {"flat_price": 3}], 5, "hold 2 s longer"),
        ("sum", [HOLD | {"flat_price": 3}], 2, "change nothing"),
        ("sum", [HOLD | {"price": 0}], 2, "raise Dur at will"),
        ("l2", [BYTES | {"names": list("abcdefg")}], 2, "move the features by 200 (L2)"),
        ("sum", [HOLD, BYTES | {"names": list("abcdefg")}], 2, None),
        ("sum", [HOLD], UNLIMITED, "edit without limit"),
    ],
)
def test_a_cost_reads_in_the_attackers_units(combine, features, cost, words):
    assert rules.buys({"combine": combine, "features": features}, cost) == words


def test_many_prices_are_told_by_an_example():
    resolved = {"combine": "sum", "features": [HOLD, BYTES | {"names": list("abcdefg")}]}
    assert (
        rules.allowance(resolved, 0.005, ["a", "Dur"])
        == "spend up to 0.005, for instance to hold 0.005 s longer"
    )


def test_an_unlimited_budget_is_never_shown_as_a_number(tmp_path):
    result = flows_audit(budget=np.inf, out=tmp_path)
    shown = repr(result) + markdown(result.document())
    assert result.budget == UNLIMITED == UNLIMITED
    assert "e+100" not in shown and "--budget inf" in shown and "edit without limit" in shown


@pytest.mark.parametrize("allow", ["increase", "both"])
def test_where_protection_ends_agrees_with_brute_force(allow, tmp_path):
    rows = slice(60)
    result = audit(rows=rows, rules={"default": allow}, budget=1, out=tmp_path)
    every = np.array(list(product((0, 1), repeat=6)))
    passing = every[every @ WEIGHTS <= 1.7]
    through = 0
    for row in X[rows][Y[rows] == 1]:
        adds_only = (passing >= row).all(axis=1)
        affordable = ((passing != row).sum(axis=1) <= 1) & (allow == "both")
        through += bool((adds_only | affordable).any())
    found, summary = result.summary["padding"], result.summary
    assert (found["missed"] + found["evaded"], found["open"]) == (through, 0)
    assert 0 < found["proven"] == summary["malicious"] - through < summary["proven"]
    assert "Where protection ends" in (tmp_path / "report.html").read_text("utf-8")


def test_numeric_padding_goes_past_the_budget_and_limited_access_is_asked_no_more(tmp_path):
    assert flows_audit(out=tmp_path / "full").summary["padding"]["evaded"] == 2
    limited = audit(access="labels", queries=5, out=tmp_path / "labels")
    assert "padding" not in limited.summary


def test_cheap_evasions_are_not_lost_on_a_long_axis():
    seconds = 4.5 - np.linspace(0.001, 0.08, 150)
    frame = pl.DataFrame({"seconds": seconds, "risk": np.zeros(150)})
    entry = {"names": ["seconds"], "allow": "increase", "price": 1.0}
    result = redan.audit(
        line([-1, 1], 4.5), frame, np.ones(150), rules={"default": "none", "features": [entry]}, budget=20
    )
    assert next(p["unbroken"] for p in result.curve if p["budget"] == 0.04) == pytest.approx(0.5, abs=0.02)
    assert result.document().lead[1].x_scale == "log"


def test_an_unsupported_model_says_so_first():
    rules = {"features": [{"match": ["*"], "allow": "both", "price": 1.0, "binary": False}]}
    result = audit(lambda rows: rows.to_numpy() @ WEIGHTS, rules=rules, threshold=1.7, limit=2, effort=0.01)
    reason = f"Nothing can be proven for this model, because {result.record['model']['no_form']}"
    assert reason in result.lines()[0] and result.document().warnings == [f"{reason}."]


def test_families_are_printed_without_a_folder():
    frame = pl.DataFrame(X, list("abcdef"), orient="row").with_columns(kin=pl.Series(["Neris", "Rbot"] * 100))
    said = repr(redan.audit(line(), frame, Y, budget=1, family="kin"))
    assert "Neris" in said and "Rbot" in said


def test_every_feature_of_the_rules_is_named():
    names = [f"feature{number}" for number in range(140)]
    resolved = {"combine": "sum", "constraints": [], "features": [BYTES | {"names": names[5:]}]}
    listed = rules.rules_section(resolved, names[:5]).blocks[1].blocks[0]
    assert sorted(row[0] for row in listed.rows) == sorted(names)


def test_rows_that_do_not_compress_still_give_a_page_under_10_mb():
    names = [f"{n}" + '"' * 400 for n in range(6)]
    record = audit(names=names).record
    record["summary"] |= {"frozen": [f"{n}" + '"' * 400 for n in range(5000)], "evaded": 10**6}
    rows = [{"row": 1, "upper": 1, "edits": dict.fromkeys(names, 1)}] * evasions.MOST_ROWS
    rng = np.random.default_rng(0)
    lines = (rng.bytes(10_000) for _ in range(1000))
    assert lookup.MOST_PACKED_BYTES < len(page(view.document(record, rows, lines)).encode()) < 10e6


def test_warnings_stand_on_the_first_screen(tmp_path):
    record = audit().record
    record["data"]["source"] = "demo/synthetic-test.csv"
    assert "The data is synthetic" in page(view.document(record)).split("<h1")[0]
    for study in ("adv-bot", "bit-level", "mtd", "port-scan"):
        (saved,) = api.report(PINNED / "stored" / study, rebuild=False)
        assert "quick run" in saved.document().warnings[0] and "quick run" in saved.lines()[2]


def test_a_bit_search_shows_no_stalled_steps_and_no_false_strongest(tmp_path):
    path = shutil.copytree(PINNED / "expected/bitflip", tmp_path / "bits") / "result.json"
    record = json.loads(path.read_text())
    first, second, *_ = record["steps"]
    record["steps"] = [first, *[second | {"accuracy": first["accuracy"]}] * 3]
    record["held_out"]["frontier"][-1]["accuracy"] = 0.26
    path.write_text(json.dumps(record))
    text = markdown(api.report(path.parent, rebuild=False)[0].document())
    assert "1 flip, each the most damaging" in text and "to 26.0%" in text
    assert "if it is stored as float32 instead" in text and "overwritten unnoticed" not in text


def test_a_protected_model_is_not_told_to_protect_itself(tmp_path):
    model, data = PINNED / "inputs/linear.redan", PINNED / "inputs/test.csv"
    redan.protect(model, out=tmp_path / "safe.redan")
    plain, safe = (
        markdown(redan.bitflip(file, data, flips=2, trials=0, jobs=1).document())
        for file in (model, tmp_path / "safe.redan")
    )
    assert "redan protect" in plain and "redan protect" not in safe
    assert "Without its protection" in safe and "Without its protection" not in plain


def test_rows_are_written_as_json_reads_them():
    edits = [{}, {HOSTILE[2]: 1.0, HOSTILE[1]: None}, {}, {HOSTILE[3]: -np.inf, "inf": 1e-7, "b": 0.1 + 0.2}]
    chunk = pl.DataFrame(
        {"row": range(4), "upper": [None, 2.0, 1e22, 0.5], "attack": [None, "a", None, None]}
    ).with_columns(edits=pl.Series(edits, dtype=SCHEMA["edits"]))
    for rows in (chunk, chunk[:1]):
        assert [json.loads(line) for line in json_lines(rows).splitlines()] == rows.to_dicts()
    assert json_lines(chunk[1:2]).startswith(b'{"row": 1, "upper": 2, "attack": "a", "edits": {"=cmd')
