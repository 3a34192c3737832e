import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from support.hardening_tables import FLOW_RULES, apps, flows
from support.outside_attacks import milp_breaks, padding_breaks

import redan
from redan.data import table_from
from redan.defenses.choice import conformal_threshold
from redan.defenses.methods import methods, minmax, pieces, retrain, secsvm
from redan.defenses.task import Method, Task
from redan.rules.resolve import resolve
from redan.rules.schema import Rules
from redan.training import fit as training

BOTH = {"default": "both"}


@pytest.fixture(scope="module", autouse=True)
def small_fits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "MEMBERS", 3)
        patch.setattr(pieces, "PIECES", 32)
        patch.setattr(minmax, "STEPS", 200)
        patch.setattr(retrain, "ROUNDS", 4)
        yield


def harden(X, y, **options):
    return redan.harden(
        X, y, **{"rules": BOTH, "budget": 2, "fpr": 0.02, "refit": False, "jobs": 1, **options}
    )


def share(model, side, key="proven"):
    hits, rows = model.report.record[side]["at_fpr"][key]
    return hits / rows


@pytest.fixture(scope="module")
def hardened(small_fits):
    return harden(*apps(1_200))


def test_the_default_proves_far_more_than_a_plain_model_and_detects_as_much(hardened):
    assert share(hardened, "after") > 0.75 > 0.5 > share(hardened, "before")
    assert share(hardened, "after", "detected") >= share(hardened, "before", "detected") - 0.02


def test_the_report_is_what_an_audit_of_the_saved_file_gives(hardened, tmp_path):
    X, y = (part[hardened.held_out] for part in apps(1_200))
    hardened.save(tmp_path / "m.redan")
    record = redan.load(tmp_path / "m.redan").recipe["report"]
    assert record == json.loads(json.dumps(hardened.report.record))

    def proven(**options):
        return (
            redan.audit(tmp_path / "m.redan", X, y, rules=BOTH, **options).rows["status"] == "proven"
        ).sum()

    assert [hits for hits, _ in record["after"]["proven"]] == [proven(budget=b) for b in record["budgets"]]
    assert record["after"]["at_fpr"]["proven"] == [proven(budget=2, fpr=0.02), y.sum()]
    assert record["after"]["false_positives"] == [hardened.predict(X[y == 0]).sum(), (y == 0).sum()]


def test_far_rows_are_those_at_the_stated_distance_from_every_training_row(hardened):
    X, y = apps(1_200)
    held, known = X[hardened.held_out][y[hardened.held_out] == 1], np.delete(X, hardened.held_out, axis=0)
    far = (held[:, None] != known).sum(axis=2).min(axis=1) >= hardened.report.record["distance"]
    assert hardened.report.record["after"]["far"]["detected"] == [
        hardened.predict(held[far]).sum(),
        far.sum(),
    ]
    assert len(held) / 4 <= far.sum() < len(held)


def test_the_false_positive_rate_holds_on_new_rows(hardened):
    X, y = apps(30_000, seed=1)
    assert 0 < hardened.predict(X[y == 0]).mean() < 0.03
    assert np.array_equal(hardened.predict(X), hardened.predict_proba(X)[:, 1] > 0.5)


def test_a_new_row_passes_the_threshold_no_more_often_than_promised():
    rng = np.random.default_rng(0)
    rates = [1 - conformal_threshold(rng.random(250), 0.01) for _ in range(4_000)]
    assert 0.0075 < np.mean(rates) <= 0.01


def test_a_milp_breaks_every_evaded_row_and_no_proven_one(hardened):
    X, y = apps(150, seed=2)
    status = redan.audit(hardened, X, y, rules=BOTH, budget=4).rows["status"].to_numpy()
    layer, shift = hardened.lowered.form.layer, hardened.lowered.link.steps[0].shift
    broken = milp_breaks(layer.weights, layer.bias + shift, X[y == 1], True, True, 4)
    assert {"proven", "evaded"} <= set(status) and np.array_equal(broken, status != "proven")


def test_one_seed_gives_one_file_whatever_the_threads_or_the_storage(hardened):
    X, y = apps(1_200)
    assert (
        harden(sparse.csr_array(X), y, jobs=3).lowered.score(X).tolist() == hardened.lowered.score(X).tolist()
    )
    assert np.array_equal(X, apps(1_200)[0])


def test_held_out_rows_reach_the_model_only_with_refit():
    X, y = apps(600)
    apart, whole = (harden(X, y, method="monotone", rules="add-only", refit=refit) for refit in (False, True))
    assert apart.report.record == whole.report.record
    assert not np.array_equal(apart.predict_proba(X), whole.predict_proba(X))


@pytest.mark.parametrize("method", ["monotone", "min-max", "xgboost", "lightgbm", "forest"])
def test_each_method_leaves_fewer_rows_evadable_than_a_plain_model(method):
    X, y = apps(700)
    model = harden(X, y, method=method, rules="add-only", budget=4)
    after, rows = model.report.record["after"], y[model.held_out].sum()
    assert model.recipe["kind"] == method
    assert (after["at_fpr"]["proven"][0] + after["open"][0]) / rows > share(model, "before") + 0.03


def test_sec_svm_is_the_svm_until_its_bound_binds():
    from sklearn.svm import SVC

    X, y = apps(400)
    table = table_from(X, y)
    task = Task(table, resolve(Rules(default="both"), table, "the rules"), 2, 0.02, np.arange(40))
    loose, tight = (secsvm.fit(task, bound).lowered.form.layer.weights[:, 0] for bound in (10, 0.1))
    assert np.allclose(loose, SVC(kernel="linear", C=secsvm.C).fit(X, y).coef_[0], atol=0.05)
    assert np.abs(tight).max() == pytest.approx(0.1) and np.abs(loose).max() > 0.3


def test_a_monotone_model_holds_against_any_number_of_additions():
    X, y = apps(600)
    model = harden(X, y, method="monotone", rules="add-only")
    assert set(redan.audit(model, X, y, rules="add-only", budget=40).rows["status"]) <= {"proven", "missed"}


def test_prices_and_missing_cells_are_respected():
    X, y = apps(700)
    X = np.where(np.random.default_rng(0).random(X.shape) < 0.01, np.nan, X)
    cheap = [
        {"names": [f"f{j}" for j in range(k, k + 8)], "allow": "both", "price": p}
        for k, p in ((0, 0), (8, 0.5))
    ]
    model = harden(X, y, rules={**BOTH, "features": cheap}, budget=1.5, method="pieces")
    assert not model.lowered.form.layer.weights[:8].any() and share(model, "after") > 0.4 > share(
        model, "before"
    )


def test_flows_are_proven_and_padding_breaks_no_proof():
    frame, y = flows(1_200)
    model = harden(frame, y, rules=FLOW_RULES, budget=3)
    assert share(model, "after") > 0.9 > 0.3 > share(model, "before")
    frame, y = flows(200, seed=1)
    X = frame.to_numpy()
    for budget, expected in ((3, "proven"), (30, "evaded")):
        status = redan.audit(model, frame, y, rules=FLOW_RULES, budget=budget).rows["status"].to_numpy()
        broken = padding_breaks(model.lowered.score, 0.5, X[y == 1], X[y == 0], budget, tries=300)
        assert expected in status and not broken[status == "proven"].any()
    assert broken.any()


def test_like_keeps_the_kind_settings_and_columns_of_the_users_model(tmp_path):
    import lightgbm
    import pandas as pd
    import xgboost
    from sklearn.neural_network import MLPClassifier

    X, y = apps(500)
    frame = pl.DataFrame(X, [f"call{j}" for j in range(40)])
    own = xgboost.XGBClassifier(n_estimators=12, max_depth=3, learning_rate=0.5).fit(
        pd.DataFrame(X[:, 5:], columns=frame.columns[5:]), y
    )
    own.save_model(tmp_path / "own.json")
    light = lightgbm.LGBMClassifier(n_estimators=9, num_leaves=5, learning_rate=0.4, verbose=-1).fit(X, y)
    light.booster_.save_model(tmp_path / "own.txt")
    network = MLPClassifier((6,), max_iter=40, learning_rate_init=0.05, tol=0.1, random_state=0).fit(X, y)
    for like, kind, settings in (
        (own, "xgboost", {"n_estimators": 12, "max_depth": 3, "learning_rate": 0.5}),
        (tmp_path / "own.json", "xgboost", {"n_estimators": 12, "max_depth": 3}),
        (tmp_path / "own.txt", "lightgbm", {"n_estimators": 9, "num_leaves": 5, "learning_rate": 0.4}),
        (network, "mlp", {"hidden_layer_sizes": [6]}),
    ):
        model = harden(frame, y, like=like, budget=1)
        assert model.recipe["kind"] == kind and settings.items() <= model.recipe["settings"].items()
        assert model.names == tuple(frame.columns[5:] if kind == "xgboost" else frame.columns)
        assert str(settings.get("n_estimators", "")) in model.report.record["before"]["description"]


def test_a_model_file_cannot_pass_file_names_to_the_library_or_crash_it(tmp_path):
    X, y = apps(400)
    own = training.fit(table_from(X, y), "lightgbm", {"n_estimators": 5})
    settings = {"n_estimators": 5, "forcedsplits_filename": str(tmp_path / "other.json")}
    model = harden(X, y, like=replace(own, recipe={"kind": "lightgbm", "settings": settings}))
    assert model.recipe["settings"] == {"n_estimators": 5}
    with pytest.raises(redan.InputError, match="settings of the `like` model"):
        harden(X, y, like=replace(own, recipe={"kind": "lightgbm", "settings": {"num_leaves": -3}}))


def test_frozen_numbers_beside_the_bits_do_not_rule_out_pieces():
    X, y = apps(900)
    X = np.column_stack([X, np.random.default_rng(0).lognormal(8, 2, len(X))])
    bits = {"names": [f"f{j}" for j in range(40)], "allow": "both", "binary": True}
    model = harden(X, y, rules={"default": "none", "features": [bits]})
    assert model.recipe["kind"] == "pieces" and share(model, "after") > 0.6


def test_a_clearly_better_candidate_displaces_the_trusted_one(monkeypatch):
    seen = []

    def blinkered(task):
        seen.append(task)
        return methods()["sec-svm"].fit(replace(task, inputs=np.arange(3)), bound=0.5)

    monkeypatch.setitem(methods(), "pieces", Method("pieces", "", blinkered, competes=("binary",), rank=0))
    assert harden(*apps(600)).recipe["kind"] == "sec-svm" and len(seen) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fpr": 0}, "above 0"),
        ({"fpr": 1e-4}, "at least 19,998 distinct benign"),
        ({"budget": -1}, "budget is -1"),
        ({"method": "peices"}, "Did you mean 'pieces'"),
        ({"method": "boosting"}, "not for the 0/1 columns"),
        ({"method": "monotone"}, "both ways"),
        ({"rules": {**BOTH, "combine": "max"}}, "cannot set at will"),
        ({"like": lambda rows: rows[:, 0]}, "cannot retrain"),
        ({"test_share": 2}, "held-out share"),
    ],
)
def test_what_cannot_be_done_is_refused(options, words):
    with pytest.raises(redan.InputError, match=words):
        harden(*apps(300), **options)


def test_the_rate_holds_where_one_benign_flow_is_much_of_the_traffic():
    X, y = flows(1_500)
    heartbeat = X.filter(y == 1).head(1)
    X, y = pl.concat([X, *[heartbeat] * 300]), np.r_[y, np.zeros(300, np.int8)]
    flagged = harden(X, y, rules=FLOW_RULES).predict(X)
    assert flagged[y == 0].mean() <= 0.02 and flagged[y == 1].mean() > 0.9


def test_few_benign_rows_all_set_the_threshold_and_the_rate_holds():
    frame, y = flows(700)
    model = redan.harden(frame, y, rules=FLOW_RULES, budget=3, fpr=0.02, refit=False, jobs=1)
    assert model.report.record["threshold_rows"] == (np.delete(y, model.held_out) == 0).sum()
    frame, y = flows(5_000, seed=1)
    flagged = model.predict(frame)
    assert flagged[y == 0].mean() < 0.035 and flagged[y == 1].mean() > 0.95


def test_a_second_fit_that_belies_the_table_is_not_kept():
    X, y = flows(1_500)
    first = harden(X, y, rules=FLOW_RULES)
    # Held-out benign rows that look malicious, as after a drift, push the second fit's threshold up.
    drifted = first.held_out[y[first.held_out] == 0][:200]
    cells = X.to_numpy().copy()
    cells[drifted] = cells[y == 1][:200] * (1 + 1e-9)
    X = pl.DataFrame(cells, X.columns)
    model = harden(X, y, rules=FLOW_RULES, refit=True)
    malicious = model.held_out[y[model.held_out] == 1]
    assert model.report.record["after"]["detected"] == [model.predict(X[malicious]).sum(), len(malicious)]
    assert "judged here is kept" in repr(model.report) and not model.recipe["refit"]


def test_too_few_malicious_rows_are_counted_after_the_split():
    X, y = apps(600)
    kept = np.r_[np.flatnonzero(y)[:4], np.flatnonzero(y == 0)]
    with pytest.raises(redan.InputError, match="leaves 3 once some are held out"):
        harden(X[kept], y[kept])


def test_a_column_that_the_model_does_not_read_makes_no_repeat_look_unseen():
    X, y = apps(600)
    frame = pl.DataFrame(np.vstack([X, X]), [f"call{j}" for j in range(40)])
    frame = frame.with_columns(size=np.random.default_rng(0).random(1_200))
    calls = {"match": ["call*"], "allow": "increase", "binary": True}
    rules = {"default": "none", "features": [calls, {"names": ["size"], "allow": "none"}]}
    model = harden(frame, np.tile(y, 2), rules=rules, method="monotone", drop="size")
    assert model.held_out.max() < 600
    assert model.training_rows.overlap(table_from(X[model.held_out], y[model.held_out])).share == 0


def test_like_goes_by_what_a_model_is_and_not_by_its_name(tmp_path):
    from sklearn.ensemble import ExtraTreesClassifier, IsolationForest

    X, y = apps(400)
    training.fit(table_from(X, y), "forest", {"n_estimators": 5}).save(tmp_path / "m.bin")
    assert harden(X, y, like=tmp_path / "m.bin", budget=1).recipe["settings"] == {"n_estimators": 5}
    assert (
        harden(X, y, like=ExtraTreesClassifier(5, random_state=0).fit(X, y), budget=1).recipe["kind"]
        == "forest"
    )
    with pytest.raises(redan.InputError, match="cannot retrain"):
        harden(X, y, like=IsolationForest(n_estimators=5, random_state=0).fit(X))
