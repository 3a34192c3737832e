"""Redan's own attacks with limited access, through `redan.audit`."""

import json

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from support import adv_bot_flows
from support.query_targets import RULES, Counted, edited, grant, margin, optimum, rows, score
from typer.testing import CliRunner

import redan
from redan.attacks.meter import Meter, OverLimitError
from redan.auditor.result import Result
from redan.core.errors import InputError
from redan.rules.edits import Proposals

X, Y = rows()


def audit(model=score, X=X, y=Y, **options):
    return redan.audit(
        model, X, y, **{"rules": RULES, "budget": 6, "access": "labels", "queries": 25} | options
    )


@pytest.mark.parametrize("access", ["labels", "scores"])
def test_evasions_are_real_and_near_the_optimum(access):
    found = audit(access=access).rows
    best = np.array([optimum(row) for row in X[Y == 1]])
    assert ((found["status"] == "evaded").to_numpy() == (best <= 6)).all()
    assert (found["lower"] == 0).all()
    evaded = found.filter(status="evaded")
    assert best[best <= 6].sum() <= evaded["upper"].sum() <= 1.1 * best[best <= 6].sum()
    for row in evaded.iter_rows(named=True):
        assert margin(edited(X, row)) <= 0
        assert not row["edits"].keys() & {"f0", "f1", "f2", "f3"}


@pytest.mark.parametrize("access", ["labels", "scores", "transfer"])
@pytest.mark.parametrize("queries", [0, 1, 7])
def test_every_query_is_counted_and_the_referee_takes_three(access, queries):
    target = Counted()
    result = audit(target, access=access, queries=queries)
    spent = result.summary["queries"]
    assert result.rows["queries"].max() <= queries
    assert spent["spent"] == result.rows["queries"].sum()
    assert spent["referee"] == 3 * Y.sum()
    assert target.count == spent["spent"] + spent["referee"] + (Y == 0).sum()
    assert spent["curve"][-1]["queries"] == queries
    assert spent["curve"][-1]["evaded"] == result.summary["evaded"]
    assert (np.diff([point["evaded"] for point in spent["curve"]]) >= 0).all()


def test_labels_show_the_attacker_nothing_of_the_scores():
    assert repr(audit().rows.to_dicts()) == repr(audit(lambda X: margin(X) > 0).rows.to_dicts())


def test_one_result_whatever_the_jobs_or_the_container():
    results = [audit(jobs=1), audit(jobs=3), audit(X=sparse.csr_array(X))]
    assert all(result.rows.to_dicts() == results[0].rows.to_dicts() for result in results)


def test_nothing_is_proven_even_where_nothing_passes():
    result = audit(
        rules={"default": "none", "features": [{"names": ["f6"], "allow": "both"}]},
        require=0.5,
        threshold=0.5,
    )
    assert result.summary["open"] == Y.sum()
    assert not result.passed


def test_the_page_leads_with_evasions_and_not_with_a_proof_that_was_never_sought(tmp_path):
    evaded = audit(out=tmp_path).summary["evaded"]
    page = (tmp_path / "report.html").read_text()
    assert evaded == Y.sum()
    assert "<h1>An attacker with limited access got 100% of the malicious samples past" in page
    assert "never their absence" in page
    assert "proven to stay caught" not in page and "share proven" not in page


def test_malicious_rows_alone_are_enough():
    assert audit(X=X[Y == 1], y=Y[Y == 1]).summary["evasion_rate"] > 0.8
    many, target = rows(100, 0)[0], Counted(lambda X: margin(X) > 0)
    assert audit(target, many, np.ones(100), queries=0).summary["queries"]["referee"] == target.count == 300
    assert audit(X=X[:1], y=Y[:1], budget=10).summary["evaded"] == 1


def test_a_target_that_punishes_rare_additions_is_evaded_by_removals():
    rng, y = np.random.default_rng(0), 1 * (np.arange(320) < 20)
    cells = rng.random((320, 600)) < np.r_[np.full(20, 0.7), np.full(580, 0.01)]
    cells[:20, 20:] |= rng.random((20, 580)) < 0.02
    result = audit(lambda X: X[:, 20:].sum(axis=1) > 6, 1 * cells, y, rules={"default": "both"}, budget=40)
    assert result.summary["evaded"] == 20


def test_transfer_evades_without_a_query():
    result = audit(access="transfer", queries=None)
    assert result.summary["queries"]["spent"] == 0
    assert result.summary["evasion_rate"] > 0.7


@pytest.mark.parametrize("combine", ["sum", "max"])
def test_prices_steer_the_attack(combine):
    dear = {"names": ["f15", "f14"], "allow": "both", "price": 50.0}
    found = audit(rules=RULES | {"combine": combine, "features": [*RULES["features"], dear]}, budget=8).rows
    furthest = X[Y == 1].copy()
    furthest[:, 8:14] = 1
    assert ((found["status"] == "evaded").to_numpy() == (margin(furthest) <= 0)).all()
    assert not any(row.keys() & {"f14", "f15"} for row in found.filter(status="evaded")["edits"].to_list())


def test_no_query_breaks_a_constraint():
    kind = np.where(Y == 1, 0, np.arange(len(Y)) % 3)
    cells = np.column_stack([np.eye(3)[kind], 1 - Y, 1 - Y, np.arange(len(Y)) % 2])
    target = Counted(lambda X: 1.0 - X[:, 2] * X[:, 3])
    constraints = ["f0 + f1 + f2 == 1", "f3 <= f4"]
    result = audit(target, cells, rules={"default": "both", "constraints": constraints}, queries=40)
    sent = np.vstack(target.batches)
    assert (sent[:, :3].sum(axis=1) == 1).all()
    assert (sent[:, 3] <= sent[:, 4]).all()
    assert result.summary["evaded"] == Y.sum()
    assert result.summary["median_upper"] == 4


def test_missing_cells_are_left_alone():
    cells = X.astype(float)
    cells[::2, 15] = np.nan
    found = audit(lambda X: score(np.nan_to_num(X)), cells).rows
    assert (found["status"] == "evaded").mean() > 0.7
    assert not any("f15" in row for row in found["edits"].to_list()[::2])


@pytest.mark.parametrize("access", ["labels", "scores", "transfer"])
def test_flows_get_valid_evasions(access):
    flows = adv_bot_flows.flows(120)
    target = Counted(lambda frame: 1 / (1 + (frame["Out"] / 600).to_numpy() ** 4))
    result = redan.audit(target, flows, rules=adv_bot_flows.RULES, access=access, queries=20)
    sent = pl.concat(target.batches[1:]).filter(pl.col("Dur") > 0)
    assert np.allclose(sent["Rate"], (sent["Out"] + sent["In"]) / sent["Dur"])
    assert (sent["Out"] + sent["In"] <= 400 * sent["Pkts"]).all()
    assert result.summary["evasion_rate"] > 0.9
    if access != "transfer":
        least = (600 - flows.filter(label=1)["Out"]) * 0.01
        assert 1 <= (result.rows["upper"] / least).median() < 1.05


def test_the_meter_refuses_to_pass_its_limit_and_sends_nothing_invalid():
    target = Counted()
    meter = Meter(target, 0.5, grant(X, Y).threat, X[:2], 1)
    flips = Proposals(np.arange(2), np.arange(3), np.array([0, 15]), 1.0 - X[[0, 1], [0, 15]])
    answers = meter.ask(flips)
    assert answers.valid.tolist() == [False, True]
    assert np.isnan(answers.score).all()
    assert (meter.spent.tolist(), target.count) == ([0, 1], 1)
    with pytest.raises(OverLimitError):
        meter.ask(flips)
    with pytest.raises(OverLimitError):
        meter.flagged(X[:2])
    assert target.count == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"access": "some"}, "Give full, scores, labels or transfer"),
        ({"access": "full"}, "`queries` limits"),
        ({"queries": -1}, "queries is -1"),
        ({"attack": "uap"}, "choose from: query-black, query-gray"),
        ({"attack": "adv-bot"}, "does not go with"),
        ({"attack": "query-grey", "access": "full", "queries": None}, "query-gray"),
        ({"attack": "query-grey"}, "query-gray"),
        ({"attack": "query-grey", "access": "full"}, "query-gray"),
        ({"access": "transfer", "X": X[Y == 1], "y": Y[Y == 1]}, "benign rows"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        audit(**options)


def test_the_command_writes_queries_and_reads_them_back(tmp_path):
    from redan.cli import app

    data, model, out = (str(tmp_path / name) for name in ("rows.csv", "model.redan", "run"))
    pl.DataFrame(X).with_columns(label=pl.Series(Y)).write_csv(data)
    assert CliRunner().invoke(app, ["train", data, "--model", "linear", "--out", model]).exit_code == 0
    options = ["--access", "labels", "--queries", "9", "--fingerprint", "--out", out]
    run = CliRunner().invoke(app, ["audit", model, data, *options])
    assert run.exit_code == 0
    assert "verdicts only and 9 queries a row" in run.stdout
    assert "static" in run.stdout
    first = json.loads((tmp_path / "run" / "rows.jsonl").read_text().splitlines()[0])
    assert 1 <= first["queries"] <= 9
    assert Result.load(out).record["access"] == "labels"


@pytest.mark.parametrize("access", ["labels", "transfer"])
@pytest.mark.parametrize(("budget", "least", "most"), [(0, 0, 0), (1e9, 0.7, 1)])
def test_extreme_budgets(access, budget, least, most):
    assert least <= audit(access=access, budget=budget, queries=10).summary["evasion_rate"] <= most
    options = {"rules": adv_bot_flows.RULES, "access": access, "budget": budget, "queries": 10}
    flows = redan.audit(lambda frame: frame["Out"] < 600, adv_bot_flows.flows(40), **options)
    assert least <= flows.summary["evasion_rate"] <= most


def test_an_edit_that_gets_no_score_is_no_evasion():
    def patchy(X):
        return np.where((X[:, 0] * X[:, 15] == 1) & (margin(X) < 1), np.nan, score(X))

    found = audit(patchy, access="scores", queries=60)
    assert found.summary["evaded"] >= 0.8 * audit(patchy, access="full", queries=None).summary["evaded"] > 0
    for row in found.rows.filter(status="evaded").iter_rows(named=True):
        assert not edited(X, row)[[0, 15]].all()


def test_a_text_column_changes_beside_numeric_ones():
    frame = adv_bot_flows.flows(80).with_columns(Proto=pl.Series(["udp", "tcp", "icmp", "tcp"] * 20))
    text = {"match": ["Proto=*"], "allow": "both", "binary": True}
    rules = adv_bot_flows.RULES | {"features": [*adv_bot_flows.RULES["features"], text]}
    found = redan.audit(
        lambda rows: rows["Proto"] == "tcp", frame, rules=rules, access="labels", queries=20
    ).rows
    assert (found["upper"] == 1).all()
    assert all(edits["Proto"] in ("udp", "icmp") for edits in found["edits"])


def test_a_wide_sparse_table_is_attacked_in_several_cohorts():
    many, y = rows(1100, 300)
    wide = sparse.csr_array(
        sparse.hstack([sparse.csr_array(many), sparse.csr_array((len(y), 20_000), dtype=np.uint8)])
    )

    def target(batch):
        assert sparse.issparse(batch)
        return score(batch[:, :16])

    result = audit(target, wide, y, queries=4)
    assert result.summary["evaded"] >= 0.9 * sum(optimum(row) <= 6 for row in many[y == 1])
