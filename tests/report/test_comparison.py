import copy

import numpy as np
import polars as pl
import pytest
from support.small_audits import WEIGHTS, X, Y, audit, line

import redan


def with_counts(result, proven, open_=0, false_positives=10):
    record = copy.deepcopy(result.record)
    counts = {"proven": proven, "open": open_, "false_positives": false_positives, "benign": 1000}
    record["summary"] |= counts
    return redan.Result(record, result.rows)


def test_the_run_that_keeps_more_is_first():
    runs = {"weak": audit(line([6, 0, 0, 0, 0, 0], -1), fpr=0.1), "strong": audit(fpr=0.1)}
    comparison = redan.compare(runs)
    assert list(comparison.ranking().items()) == [("strong", 1), ("weak", 2)]
    assert repr(comparison).startswith("strong holds best") and "false positives" in comparison.markdown()


@pytest.mark.parametrize(
    ("term", "options"),
    [
        ("data", {"rows": slice(150)}),
        ("rules", {"rules": {"default": "increase"}}),
        ("rules", {"rules": {"default": "both", "constraints": ["a <= b"]}}),
        (
            "rules",
            {"rules": {"default": "both", "features": [{"names": "a", "allow": "both", "price": 2.0}]}},
        ),
        ("budget", {"budget": 1}),
        ("sample", {"limit": 20}),
        ("attacker", {"access": "labels", "queries": 3}),
    ],
)
def test_runs_that_asked_different_questions_are_not_ranked(term, options):
    comparison = redan.compare(audit(), audit(**options))
    assert comparison.differences == [term] and "rank " not in repr(comparison)
    assert "not ranked" in comparison._repr_html_()
    with pytest.raises(redan.InputError, match=f"differ in {term}"):
        comparison.ranking()


def test_a_bound_on_a_derived_column_is_a_rule():
    def run(most):
        bound = {"names": "f", "allow": "none", "max": most}
        frame = pl.DataFrame(X, list("abcdef"), orient="row").with_columns(f=pl.col("d") + pl.col("e"))
        free = {"names": list("abcde"), "allow": "both", "price": 1.0}
        rules = {"default": "none", "derived": {"f": "d + e"}, "features": [free, bound]}
        return redan.audit(line(), frame, Y, rules=rules, budget=2, jobs=1)

    assert redan.compare(run(2.0), run(3.0)).differences == ["rules"]
    assert "f \\<= 2.0" in run(2.0).markdown()


def test_a_lazier_attacker_does_not_rank_a_random_model():
    def run(effort):
        rng = np.random.default_rng(0)
        model = lambda rows: rows.to_numpy() @ WEIGHTS + rng.normal(size=len(rows))  # noqa: E731
        return audit(model, threshold=1.7, limit=5, effort=effort)

    assert redan.compare(run(0.002), run(0.02)).differences == ["attacker"]
    assert not redan.compare(run(0.002), run(0.002)).differences


def test_only_what_changes_the_question_counts():
    spelled = {"features": [{"names": list("fedcba"), "allow": "both", "says": "flip it"}]}
    assert not redan.compare(audit(), audit(rules=spelled, seed=3, effort=2, limit=10**6)).differences
    assert redan.compare(audit(limit=20), audit(limit=20, seed=1)).differences == ["sample"]


def test_neither_open_rows_nor_false_positives_buy_a_rank():
    base = audit()
    for other, words in (
        (with_counts(base, 20, open_=60), "undecided rows"),
        (with_counts(base, 90, false_positives=200), "No run is ahead on both"),
    ):
        comparison = redan.compare(with_counts(base, 50), other)
        assert set(comparison.ranking().values()) == {1} and words in repr(comparison)
    chance = redan.compare(with_counts(base, 50), with_counts(base, 90, false_positives=12))
    assert chance.ranking() == {"run 2": 1, "run 1": 2}


def test_anything_but_two_audits_is_refused(tmp_path):
    redan.compare(audit(), audit()).save(tmp_path)
    for runs, cause in (
        ([audit()], "two or more"),
        ([audit(), tmp_path], "not an audit"),
        ([audit(), 3], "not an audit"),
    ):
        with pytest.raises(redan.InputError, match=cause):
            redan.compare(*runs)
