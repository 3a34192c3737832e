import numpy as np
import polars as pl
import pytest
from hardening_worlds import apps
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import redan
from redan.attacks.meter import Grant, Meter
from redan.attacks.query import query_attack
from redan.data import table_from
from redan.defenses.methods import minmax
from redan.report.commands import audit_command
from redan.rules.resolve import resolve
from redan.rules.schema import Rules
from redan.stateful.malprotect import MalProtect

X, Y = apps(900, width=80)
ATTACK = {"rules": {"default": "increase"}, "budget": 20, "attack": "query-gray", "limit": 40}


@pytest.fixture(scope="module")
def model():
    return LogisticRegression().fit(X[:600], Y[:600])


def test_an_audit_measures_a_copy_of_the_guard(model):
    guarded = redan.guard(model, secret="key")
    assert (guarded.predict(X[:300]) == model.predict(X[:300])).mean() > 0.99
    bare, first, second = (redan.audit(m, X[600:], Y[600:], **ATTACK) for m in (model, guarded, guarded))
    assert bare.summary["evaded"] >= 10 and first.summary["evaded"] == first.summary["proven"] == 0
    assert first.summary["false_positives"] <= bare.summary["false_positives"] + 2
    assert first.rows.equals(second.rows) and guarded._guard.counters()["queries"] == 300


def test_the_guard_option_keeps_the_models_threshold_and_can_be_repeated(model):
    bare, result = (
        redan.audit(model, X[600:], Y[600:], fpr=0.05, guard=on, **ATTACK) for on in (False, True)
    )
    assert result.record["threshold"] == bare.record["threshold"] != 0.5
    assert result.summary["evaded"] < bare.summary["evaded"] / 2
    assert {"--guard", "--fpr"} <= set(audit_command(result.record).words)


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
    assert redan.guard(model, known_bad=benign[:1]).predict(sparse.csr_array(benign)).tolist() == [1, 0]
    frame = pl.DataFrame(benign, [f"p{column}" for column in range(80)])
    guarded = redan.guard(lambda rows: np.zeros(len(rows)), known_bad=frame[:1])
    assert guarded.predict(frame[:, ::-1]).tolist() == [1, 0]


def test_the_adaptive_pool_has_three_families_and_its_guard_only_adds_flags(tmp_path, monkeypatch):
    monkeypatch.setattr(minmax, "STEPS", 100)
    options = {"rules": {"default": "increase"}, "budget": 2, "fpr": 0.05, "refit": False}
    redan.harden(X[:500, :30], Y[:500], method="adaptive", **options).save(tmp_path / "pool.redan")
    pool = redan.load(tmp_path / "pool.redan")
    assert {type(member).__name__ for member in pool.lowered.form.members} == {"Linear", "Dense", "Forest"}
    guarded, unseen = redan.guard(tmp_path / "pool.redan", secret="key"), X[500:, :30]
    flags = guarded.predict(unseen)
    assert flags[pool.predict_proba(unseen)[:, 1] == 1].all() and (flags == Y[500:]).mean() > 0.85
    assert (guarded.predict(unseen) == flags).all()


def test_malprotect_stops_a_walk_and_passes_ordinary_rows(model):
    threat = resolve(Rules(default="increase"), table_from(X, Y), "the rules")
    grant = Grant(threat, 20, X[:600][Y[:600] == 0])
    defense, victims = (
        MalProtect(lambda rows: model.predict(rows) == 1, X[:600], grant),
        X[600:][Y[600:] == 1],
    )
    assert defense.flagged(X[600:])[Y[600:] == 0].mean() < 0.05
    bare, protected = (
        len(query_attack(Meter(target, 0.5, threat, victims, 50), grant, gray=True).spent)
        for target in (model.predict, defense.flagged)
    )
    assert protected < bare / 4
