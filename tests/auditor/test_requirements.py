"""The release gate: required rates, and regressions against a baseline. The rows are synthetic."""

import shlex

import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest

import redan
from redan.auditor.regression import PairedChange, level_of_each
from redan.core.startup import ReaderGone
from redan.models.detector import Detector
from redan.models.forms import Layer, Linear, Lowered
from redan.report.commands import next_steps

NAMES = ["a", "b", "c", "d", "noise"]


def table(seed=0):
    """Family "big" shows in a and b, and the rare family in c alone. A tenth of the benign rows have d."""
    rng = np.random.default_rng(seed)
    family = np.array(["big"] * 600 + ["rare"] * 20 + ["benign"] * 600)
    big, rare = family == "big", family == "rare"
    cells = [big, big & (rng.random(1220) < 0.6), rare, rng.random(1220) < 0.1, rng.random(1220) < 0.5]
    frame = pl.DataFrame(np.column_stack(cells).astype(int), NAMES, orient="row")
    return frame.with_columns(label=(family != "benign").astype(int), family=family)


def audit(weights, data=None, **options):
    names = tuple(weights)
    lowered = Lowered(Linear(Layer(np.array(list(weights.values()), float)[:, None], np.array([-0.5]))))
    model = Detector("a line", lowered.score, lambda: lowered, 0.0, width=len(names), names=names)
    options = {"budget": 1, "jobs": 1, "family": "family", "rules": {"default": "both"}} | options
    return redan.audit(model, table() if data is None else data, **options)


GOOD = {"a": 1, "b": 1, "c": 1, "d": 0, "noise": 0}


def failed(result):
    return [check["name"] for check in result.record["checks"] if not check["met"]]


def test_a_loss_of_detection_fails_though_as_much_is_proven():
    before = audit(GOOD, budget=0)
    after = audit(GOOD | {"a": 0}, budget=0, baseline=before)
    assert "Detected, against the baseline" in failed(after)
    assert not after.passed
    assert after.record["worse"]["row_count"] == before.summary["detected"] - after.summary["detected"]
    assert [family["name"] for family in after.record["worse"]["families"]] == ["big"]


def test_the_same_model_passes():
    after = audit(GOOD, baseline=audit(GOOD))
    assert after.passed
    assert len(after.record["checks"]) == 5


def test_a_lost_family_fails_within_the_overall_tolerance():
    after = audit(GOOD | {"c": 0}, baseline=audit(GOOD), tolerance=5)
    assert failed(after) == ["Detected by family, against the baseline"]


def test_more_false_positives_fail_unless_tolerated():
    before = audit(GOOD, budget=0)
    noisy = GOOD | {"d": 1}
    assert failed(audit(noisy, budget=0, baseline=before)) == ["False positives, against the baseline"]
    assert audit(noisy, budget=0, baseline=before, tolerance=15).passed


def test_a_model_of_other_columns_is_comparable_on_the_same_table_only():
    before = audit(GOOD)
    assert audit({"a": 1, "b": 1, "c": 1}, baseline=before).passed
    with pytest.raises(redan.InputError, match="differ in data"):
        audit({"a": 1, "b": 1, "c": 1}, table(seed=1), baseline=before)


def test_a_lower_threshold_fails_where_no_benign_row_shows_its_cost():
    malicious = table().filter(label=1)
    before = audit(GOOD, malicious)
    assert audit(GOOD, malicious, baseline=before).passed
    after = audit(GOOD, malicious, baseline=before, threshold=-1)
    assert failed(after) == ["False positives, against the baseline"]


def test_required_rates():
    assert audit(GOOD, require_detected=1, require_fpr=0.01).passed
    assert failed(audit(GOOD | {"c": 0}, require_detected=0.9)) == ["Detected, by family"]
    assert "Detected" in failed(audit(GOOD | {"a": 0}, require_detected=0.9))
    assert failed(audit(GOOD | {"d": 1}, require_fpr=0.05)) == ["False positives"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"require_fpr": 0.01, "fpr": 0.01}, "would test nothing"),
        ({"require_fpr": 0.0001}, "9,999 benign rows"),
        ({"tolerance": 1}, "earlier audit"),
        ({"require_detected": 90}, "a share from 0 to 1"),
    ],
)
def test_a_gate_that_shows_nothing_is_refused(options, cause):
    with pytest.raises(redan.InputError, match=cause):
        audit(GOOD, **options)


def test_a_baseline_is_never_replaced(tmp_path):
    audit(GOOD, out=tmp_path)
    with pytest.raises(redan.InputError, match="its own baseline"):
        audit(GOOD, out=tmp_path, baseline=tmp_path)


def test_the_paired_test_is_the_exact_binomial_one():
    assert PairedChange(9, 2, 100).p_value == pytest.approx(binomtest(9, 11, alternative="greater").pvalue)
    # Families in which few rows changed could never fail, so they cost the others nothing.
    assert level_of_each([0.5] * 100 + [1e-9] * 2, 0.01) == 0.005


def test_noise_rarely_fails_and_a_real_loss_rarely_passes():
    rng = np.random.default_rng(0)

    def share_failed(worse, better):
        draws = rng.multinomial(1000, [worse, better, 1 - worse - better], 500)
        return np.mean([PairedChange(b, c, 1000).p_value <= 0.01 for b, c, _ in draws])

    assert share_failed(0.02, 0.02) < 0.025
    assert share_failed(0.04, 0.01) > 0.9


def test_compare_does_not_put_a_blind_model_first():
    """The second detects far fewer rows, and keeps more of them against one edit."""
    runs = {"old": audit(GOOD | {"b": 0}), "new": audit({"a": 0.3, "b": 0.3, "c": 0, "d": 0, "noise": 0})}
    assert list(redan.compare(runs).ranking()) == ["old", "new"]
    stiff = {"default": "none", "features": [{"names": ["a", "c"], "allow": "both"}]}
    runs = {"old": audit(GOOD | {"b": 0}, rules=stiff), "new": audit(GOOD | {"a": 0}, rules=stiff)}
    comparison = redan.compare(runs)
    assert runs["new"].summary["proven"] > runs["old"].summary["proven"]
    assert next(iter(comparison.ranking())) == "old"
    assert "detects only" in comparison.lines()[0]
    assert any("family that got worse" in line for line in comparison.lines())


def test_incomparable_runs_come_with_the_command_that_makes_them_comparable(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    table().drop("family").write_csv("rows.csv")
    run("redan train rows.csv --model svm --keep a --out model.redan")
    run("redan audit model.redan rows.csv --budget 1 --out one")
    run("redan audit model.redan rows.csv --budget 2 --limit 50 --out two")
    _, said = run("redan compare one two")
    command = next(line.strip().removeprefix("$ ") for line in said.splitlines() if "redan audit" in line)
    assert run(command)[0] == 0
    assert not redan.compare("one", shlex.split(command)[-1]).differences


def test_a_baseline_that_was_cut_short_is_refused():
    """With every row open, any model would prove as much."""
    with pytest.raises(redan.InputError, match="cut short"):
        audit(GOOD, baseline=audit(GOOD, time_limit=1e-9))


def test_a_gate_takes_the_families_of_its_baseline():
    after = audit(GOOD | {"c": 0}, baseline=audit(GOOD), tolerance=5, family=None)
    assert failed(after) == ["Detected by family, against the baseline"]


def audit_function(cut, **options):
    """A model that gets no proofs: it flags a number above `cut`."""
    X = np.r_[np.linspace(10, 11, 30), np.zeros(30)][:, None]
    rules = {"features": [{"match": ["*"], "allow": "both", "price": 1}]}
    options = {"rules": rules, "budget": 2, "threshold": cut, "jobs": 1, "effort": 0.01} | options
    return redan.audit(lambda rows: rows[:, 0], X, X[:, 0] > 0, **options)


def test_rows_that_were_open_and_are_now_evaded_fail():
    before = audit_function(5)
    assert before.summary["open"] == 30
    assert audit_function(5, baseline=before).passed
    assert failed(audit_function(9.5, baseline=before)) == ["Not evaded, against the baseline"]


def test_an_attack_that_was_cut_short_neither_passes_nor_ranks():
    before = audit_function(5, access="scores", queries=20)
    after = audit_function(9.5, access="scores", queries=20, baseline=before, time_limit=1e-9)
    assert failed(after) == ["Not evaded, against the baseline"]
    assert redan.compare(before, after).differences == ["attacker"]


def test_a_next_step_that_changes_the_attacker_drops_the_baseline(tmp_path):
    audit_function(5, access="scores", queries=20, out=tmp_path)
    after = audit_function(5, access="scores", queries=20, baseline=tmp_path)
    full_access = next_steps(after.record).blocks[0].words
    assert full_access[:2] == ["redan", "audit"]
    assert not {"--access", "--baseline"} & set(full_access)


def test_a_release_with_more_false_positives_is_held_back_and_sets_no_new_floor():
    after = audit(GOOD | {"d": 1}, budget=0, baseline=audit(GOOD, budget=0))
    first, *later = next_steps(after.record).blocks
    assert first.startswith("Hold this release back")
    assert not any("--require" in command.words for command in later)


def test_a_failed_gate_exits_with_1_though_nobody_reads_its_output(run, tmp_path, monkeypatch):
    def closed_pipe(*lines):
        raise ReaderGone

    monkeypatch.chdir(tmp_path)
    table().drop("family").write_csv("rows.csv")
    run("redan train rows.csv --model svm --keep a --test-out test.csv --out model.redan")
    monkeypatch.setattr("redan.cli.audit.say", closed_pipe)
    assert run("redan audit model.redan test.csv --budget 5 --require 1")[0] == 1
