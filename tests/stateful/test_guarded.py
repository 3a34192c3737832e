import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from support.hardening_tables import apps

import redan
from redan.attacks.meter import Grant, Meter
from redan.attacks.query import query_attack
from redan.data import table_from
from redan.defenses.methods import minmax
from redan.report.commands import audit_command
from redan.rules.resolve import resolve
from redan.rules.schema import Rules

X, Y = apps(900, width=80)
ATTACK = {"rules": {"default": "increase"}, "budget": 20, "attack": "query-gray", "limit": 40}


@pytest.fixture(scope="module")
def model():
    return LogisticRegression().fit(X[:600], Y[:600])


def test_an_audit_measures_a_copy_of_the_guard(model):
    guarded = redan.guard(model, block="client", secret="key")
    assert (guarded.predict(X[:300]) == model.predict(X[:300])).mean() > 0.99
    bare, first, second = (redan.audit(m, X[600:], Y[600:], **ATTACK) for m in (model, guarded, guarded))
    assert bare.summary["evaded"] >= 10 and first.summary["evaded"] == first.summary["proven"] == 0
    assert first.summary["false_positives"] <= bare.summary["false_positives"] + 2
    assert first.rows.equals(second.rows) and guarded._guard.counters()["queries"] == 300


def test_the_guard_option_keeps_the_models_threshold_and_can_be_repeated(model):
    bare, alerting, result = (
        redan.audit(model, X[600:], Y[600:], fpr=0.05, **guard, **ATTACK)
        for guard in ({}, {"guard": True}, {"guard": True, "block": "client"})
    )
    assert alerting.summary["evaded"] == bare.summary["evaded"]
    assert alerting.summary["false_positives"] == bare.summary["false_positives"]
    assert result.record["threshold"] == bare.record["threshold"] != 0.5
    assert result.summary["evaded"] < bare.summary["evaded"] / 2
    assert {"--guard", "--block", "client", "--fpr"} <= set(audit_command(result.record).words)


def test_what_a_guard_cannot_be_asked_is_refused(model):
    for target, options, message in (
        (model, {"guard": True, "access": "scores"}, "verdicts only"),
        (redan.guard(model), {"threshold": 0.3}, "threshold already"),
    ):
        with pytest.raises(redan.InputError, match=message):
            redan.audit(target, X, Y, **options)
    with pytest.raises(redan.InputError, match="80"):
        redan.guard(model).predict(X[:, :5])


def test_rows_are_known_again_in_another_container_or_column_order(model):
    benign = X[Y == 0][:2]
    assert redan.guard(model, block="known", known_bad=benign[:1]).predict(
        sparse.csr_array(benign)
    ).tolist() == [1, 0]
    frame = pl.DataFrame(benign, [f"p{column}" for column in range(80)])
    guarded = redan.guard(lambda rows: np.zeros(len(rows)), block="known", known_bad=frame[:1])
    assert guarded.predict(frame[:, ::-1]).tolist() == [1, 0]


def test_a_batch_is_read_in_its_own_type_whatever_came_first():
    def model(rows):
        return 1.0 * (rows[:, 0] > 2**24)

    guarded = redan.guard(model, threshold=0.5)
    guarded.predict(np.full((2, 2), 0.5, np.float32), "first")
    assert guarded.predict(np.array([[2.0**24 + 1, 0], [2.0**24, 0]]), "second").tolist() == [1, 0]


@pytest.mark.parametrize("library", ["function", "catboost"])
def test_a_text_value_is_read_although_the_first_batch_lacked_it(library):
    flows = pd.DataFrame({"size": np.arange(60.0), "proto": ["tcp", "udp", "gre"] * 20})
    bad = (flows["proto"] == "udp").to_numpy(int)
    if library == "catboost":
        options = {"iterations": 20, "verbose": False, "allow_writing_files": False, "thread_count": 1}
        model = pytest.importorskip("catboost").CatBoostClassifier(cat_features=["proto"], **options)
        guarded = redan.guard(model.fit(flows, bad))
    else:
        guarded = redan.guard(lambda frame: (frame["proto"] == "udp").to_numpy(float), threshold=0.5)
    verdicts = [guarded.predict(flows[row : row + 1], str(row))[0] for row in range(6)]
    assert verdicts == bad[:6].tolist()
    assert guarded.predict(flows).tolist() == bad.tolist()


def test_a_row_that_the_model_cannot_score_is_flagged(model):
    answer = redan.guard(model).answer(np.vstack([X[Y == 0][0], np.full(80, np.nan)]))
    assert answer.flagged.tolist() == [False, True]
    assert answer.unscored.tolist() == [False, True]


def test_the_adaptive_pool_has_three_families_and_its_guard_only_adds_flags(tmp_path, monkeypatch):
    monkeypatch.setattr(minmax, "STEPS", 100)
    options = {"rules": {"default": "increase"}, "budget": 2, "fpr": 0.05, "refit": False}
    redan.harden(X[:500, :30], Y[:500], method="adaptive", **options).save(tmp_path / "pool.redan")
    pool = redan.load(tmp_path / "pool.redan")
    assert {type(member).__name__ for member in pool.lowered.form.members} == {"Linear", "Dense", "Forest"}
    guarded, unseen = redan.guard(tmp_path / "pool.redan", block="all", secret="key"), X[500:, :30]
    flags = guarded.predict(unseen)
    assert flags[pool.predict_proba(unseen)[:, 1] == 1].all() and (flags == Y[500:]).mean() > 0.85
    assert (guarded.predict(unseen) == flags).all()


def test_malprotect_stops_a_walk_and_passes_ordinary_rows(model):
    baseline = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/peers/malprotect.py"))
    threat = resolve(Rules(default="increase"), table_from(X, Y), "the rules")
    grant = Grant(threat, 20, X[:600][Y[:600] == 0])
    defense, victims = (
        baseline["MalProtect"](lambda rows: model.predict(rows) == 1, X[:600], grant),
        X[600:][Y[600:] == 1],
    )
    assert defense.flagged(X[600:])[Y[600:] == 0].mean() < 0.05
    bare, protected = (
        len(query_attack(Meter(target, 0.5, threat, victims, 50), grant, gray=True).spent)
        for target in (model.predict, defense.flagged)
    )
    assert protected < bare / 4
