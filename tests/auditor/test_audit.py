import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier
from support.exhaustive import assert_agrees, cheapest, every_row

import redan
from redan.auditor import runner, searching
from redan.auditor.referee import judge
from redan.data import read_table, table_from
from redan.models.detector import Detector
from redan.models.forms import Layer, Linear, Lowered
from redan.rules.edits import Proposals
from redan.rules.resolve import resolve
from redan.rules.schema import parse_rules
from redan.search.problem import Findings, Problem

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def line(weights, bias, **changes):
    lowered = Lowered(Linear(Layer(np.array(weights, float)[:, None], np.array([bias], float))))
    return replace(Detector("a line", lowered.score, lambda: lowered, 0.0, width=len(weights)), **changes)


@pytest.fixture(scope="module")
def apps():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (400, 10))
    return X, (X @ np.linspace(3, -1, 10) + rng.normal(size=400) > 5).astype(int)


def scorers(apps):
    forest = RandomForestClassifier(10, random_state=0).fit(*apps)
    network = MLPClassifier((8, 4), max_iter=60, learning_rate_init=0.02, random_state=0).fit(*apps)
    return [LogisticRegression().fit(*apps), forest, network, lambda X: forest.predict_proba(X)[:, 1]]


def test_a_frozen_feature_is_never_edited(apps):
    rules = {"default": "both", "features": [{"names": ["f0"], "allow": "none"}]}
    for model in scorers(apps):
        result = redan.audit(model, *apps, rules=rules)
        assert result.summary["evaded"] > 100 and result.summary["frozen"] == ["f0"]
        assert not any("f0" in edits for edits in result.rows["edits"])


def test_a_one_hot_group_stays_valid(apps):
    X = apps[0].copy()
    X[:, :3] = np.eye(3)[X[:, 0] + X[:, 1]]
    for model in scorers((X, apps[1])):
        result = redan.audit(model, X, apps[1], rules={"default": "both", "one_hot": [{"match": "f[012]"}]})
        moved = [row for row in result.rows.to_dicts() if {"f0", "f1", "f2"} & set(row["edits"])]
        assert moved
        for row in moved:
            assert sorted(row["edits"].get(f"f{k}", X[row["row"], k]) for k in range(3)) == [0, 0, 1]


def test_a_tree_that_turns_on_one_bit_is_evaded_at_cost_one():
    X = every_row(5)
    tree = DecisionTreeClassifier().fit(X, 1 - X[:, 3])
    rows = redan.audit(tree, X, 1 - X[:, 3], rules="add-only", budget=1).rows
    assert rows["edits"].to_list() == [{"f3": 1}] * 16 and set(rows["status"]) == {"evaded"}


def test_rows_missed_anyway_are_no_evasions():
    X = np.array([[0, 0]] * 3 + [[1, 0]] * 7)
    summary = redan.audit(line([1, 1], -0.5), X, np.ones(10), budget=0).summary
    assert [summary[key] for key in ("missed", "evaded", "proven", "evasion_rate")] == [3, 0, 7, 0]
    result = redan.audit(line([1, 1], -0.5), X[:3], np.ones(3), budget=0)
    assert result.summary["evasion_rate"] is None and "undefined" in repr(result)
    assert result.rows.row(0) == (0, "missed", 0, 0, {}, None, None, {})


def test_one_seed_gives_one_result_on_any_threads_and_chunks(apps, monkeypatch):
    for model in scorers(apps):
        first = redan.audit(model, *apps, jobs=1, limit=90, seed=3, effort=1e-4)
        with monkeypatch.context() as patch:
            patch.setattr(runner, "CHUNK", 17)
            second = redan.audit(model, *apps, jobs=3, limit=90, seed=3, effort=1e-4)
        assert len(first.rows) == 90 and first.rows.equals(second.rows) and first.record == second.record


def test_every_container_gives_the_same_rows_and_is_left_alone(apps):
    X, y = apps
    model = LogisticRegression().fit(X, y)
    names = [f"f{k}" for k in range(10)]
    given = [X, X.astype(np.float32), X.astype(bool), np.asfortranarray(X), sparse.csc_matrix(X)]
    given += [
        pd.DataFrame(X, columns=names, index=np.arange(400)[::-1]),
        pl.DataFrame(X, names, orient="row"),
    ]
    before = pickle.dumps((model, given[:5]))
    results = [redan.audit(model, each, y).rows for each in given]
    assert all(rows.equals(results[0]) for rows in results)
    assert pickle.dumps((model, given[:5])) == before


def test_fpr_takes_the_lowest_threshold_within_the_rate(apps):
    model = LogisticRegression().fit(*apps)
    result = redan.audit(model, *apps, fpr=0.05)
    benign = model.predict_proba(apps[0])[apps[1] == 0, 1]
    assert (benign > result.threshold).mean() <= 0.05 < (benign >= result.threshold).mean()
    truth = cheapest(
        lambda X: model.predict_proba(X)[:, 1] - 1e-15, apps[0][apps[1] == 1], None, result.threshold
    )
    assert_agrees(result, truth)


def test_the_curve_brackets_the_truth(apps):
    forest = RandomForestClassifier(10, random_state=0).fit(*apps)
    truth = cheapest(lambda X: forest.predict_proba(X)[:, 1], apps[0][apps[1] == 1])
    quick, full = (redan.audit(forest, *apps, budget=3, effort=effort).curve for effort in (1e-6, 1))
    assert [point["budget"] for point in full] == [0, 1, 2, 3]
    assert all(p["proven"] == p["unbroken"] == (truth > p["budget"]).mean() for p in full)
    assert all(p["proven"] <= (truth > p["budget"]).mean() <= p["unbroken"] for p in quick)
    assert any(p["proven"] < p["unbroken"] for p in quick)


def test_a_row_with_no_score_stays_in_the_count_as_open(apps):
    X, y = apps[0].astype(float), apps[1]
    X[np.argmax(y), 2] = np.nan
    result = redan.audit(LogisticRegression().fit(*apps), X, y)
    assert (
        len(result.rows) == y.sum() and result.rows["status"][0] == "open" and result.summary["unscored"] == 1
    )


def test_an_assumed_threshold_is_stated_first_and_gates_nothing(apps):
    def model(X):
        return X[:, :3].mean(axis=1)

    assert repr(redan.audit(model, *apps)).startswith("Threshold 0.5 assumed")
    with pytest.raises(redan.InputError, match="`threshold` or `fpr`"):
        redan.audit(model, *apps, require=0.5)
    assert not redan.audit(model, *apps, require=0.5, threshold=0.5).passed


def test_a_model_with_one_score_for_everything_is_refused(apps):
    with pytest.raises(redan.InputError, match="same score"):
        redan.audit(lambda X: np.ones(len(X)), *apps)


def test_an_unfaithful_form_proves_nothing(apps):
    true, wrong = line(np.linspace(3, -1, 10), -5), line(np.linspace(3, -1, 10), -1)
    result = redan.audit(replace(true, lower=wrong.lower), *apps)
    assert "disagrees" in repr(result)
    assert_agrees(result, cheapest(true.score, apps[0][apps[1] == 1], threshold=0), exact=False)


def test_a_form_found_unfaithful_by_the_referee_proves_nothing(apps, monkeypatch):
    true, wrong = line(np.linspace(3, -1, 10), -5), line(np.linspace(3, -1, 10), -1)
    monkeypatch.setattr(searching, "checked_in_chunks", lambda *_: wrong.lower())
    result = redan.audit(true, *apps)
    assert "disagrees" in repr(result)
    assert_agrees(result, cheapest(true.score, apps[0][apps[1] == 1], threshold=0), exact=False)


def test_a_close_call_that_the_model_flags_is_searched_again():
    # Removing f0 lands a hair above the threshold: too close for a proof, and no evasion.
    result = redan.audit(line([1, 1], -1), [[1, 1]], [1], threshold=-1e-17)
    assert result.rows.row(0)[1:4] == ("evaded", 1, 2)


@pytest.mark.parametrize(
    ("columns", "values", "upper"),
    [
        ([0], [0], 1),
        ([0, 3], [0, 0], 1),
        ([3], [1], np.inf),
        ([0], [0.5], np.inf),
        ([0], [-1], np.inf),
        ([0], [np.nan], np.inf),
        ([0, 0], [0, 0], np.inf),
        ([1], [0], np.inf),
        ([2], [0], np.inf),
        ([4], [0], np.inf),
    ],
)
def test_the_referee_accepts_only_valid_edits_that_pass(columns, values, upper):
    X = np.array([[1, 1, 1, 0, 1]])
    entries = [{"names": "f1", "allow": "increase"}, {"names": "f2", "allow": "none"}]
    rules = parse_rules({"default": "both", "features": entries, "constraints": ["f2 <= f4"]}, "rules")
    problem = Problem(
        resolve(rules, table_from(X), "rules"), line([2, 2, 2, 0, 2], -7.5).score, None, 0.0, 10
    )
    proposals = Proposals(
        np.array([0]), np.array([0, len(columns)]), np.array(columns), np.array(values, float)
    )
    assert judge(problem, X, Findings(np.zeros(1), proposals)).upper == upper
    if upper == 1:
        with pytest.raises(redan.ProofError):
            judge(problem, X, Findings(np.array([2.0]), proposals))


def test_a_saved_result_opens_as_it_was(apps, tmp_path):
    result = redan.audit(LogisticRegression().fit(*apps), *apps, budget=2, out=tmp_path)
    again = redan.Result.load(tmp_path)
    assert again.record == result.record and again.rows.equals(result.rows)
    (tmp_path / "rows.jsonl").write_text("")
    with pytest.raises(redan.InputError, match="damaged"):
        redan.Result.load(tmp_path)


def test_hostile_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script>", "\x1b[2J\u202e", "{{ 7 * 7 }}[/b]"]
    frame = pl.DataFrame([[1, 1, 1]], names, orient="row")
    result = redan.audit(line([1, 1, 1], -0.5), frame, [1], out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<script>alert" not in page and "&lt;script&gt;" in page and "{{ 7 * 7 }}" in page
    assert "\x1b" not in repr(result) + page and "\\x1b[2J" in repr(result)
    assert list(redan.Result.load(tmp_path).rows["edits"][0]) == names


def test_drebin_evasions_are_exact_and_pass_xgboost_itself(real_data):
    from xgboost import XGBClassifier

    table = read_table(sorted(real_data.glob("drebin215/drebin-215-*")))
    frame = pd.DataFrame(table.X, columns=table.names)
    model = XGBClassifier(n_estimators=100, n_jobs=1).fit(frame[::2], table.y[::2])
    result = redan.audit(
        model, frame[1::2], table.y[1::2], rules=real_data / "drebin215/rules.toml", limit=300
    )
    assert result.summary["exact"] == result.summary["evaded"] > 280
    rows = frame[1::2].iloc[result.rows["row"].to_list()].to_dict("records")
    edited = pd.DataFrame([row | edits for row, edits in zip(rows, result.rows["edits"], strict=True)])
    assert not model.predict(edited).any()
