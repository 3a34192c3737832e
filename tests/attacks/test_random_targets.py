"""Targets that move: the referee's repeats, and fingerprinting."""

import numpy as np
import polars as pl
import pytest
from support.query_targets import RULES, Counted, edited, margin, rows, score

import redan
from redan.attacks.fingerprint import fingerprint
from redan.auditor.randomness import measure_pass_rates
from redan.auditor.result import Result
from redan.models.detector import Detector
from redan.models.function import never_lower

X, Y = rows(20, 60)


def audit(model, **options):
    return redan.audit(model, X, Y, **{"rules": RULES, "budget": 6} | options)


def drawing(chance, seed=0):
    """A function that flags each row with this chance."""
    rng = np.random.default_rng(seed)
    return lambda X: 1.0 * (rng.random(len(X)) < chance(X))


@pytest.mark.parametrize(
    "options",
    [{}, {"access": "labels"}, {"access": "scores"}, {"access": "transfer"}, {"attack": "query-gray"}],
)
def test_a_lucky_verdict_is_no_evasion_and_no_miss(options):
    result = audit(drawing(lambda X: np.full(len(X), 0.75)), effort=0.1, **options)
    assert result.summary["open"] == Y.sum()
    low, high = result.summary["mean_chances"]["interval"]
    assert 0.15 < low < high < 0.4


@pytest.mark.parametrize("shift", [-2.0, 2.0])
@pytest.mark.parametrize("access", ["full", "scores"])
def test_a_model_that_depends_on_the_batch_keeps_the_verdicts_that_it_gave_the_table(access, shift):
    def by_batch(rows):
        return margin(rows) - 2 + shift * (len(rows) != len(X))

    result = audit(by_batch, access=access, threshold=0, effort=0.1)
    passed = by_batch(X)[Y == 1] <= 0
    assert 0 < passed.sum() < len(passed) and not result.summary["proven"]
    assert (result.rows["status"] == "missed").to_list() == passed.tolist()


def test_a_function_that_is_random_only_on_edited_rows_gets_no_proof():
    known = {row.tobytes(): label for row, label in zip(X, Y, strict=True)}
    target = drawing(lambda X: np.array([known.get(row.tobytes(), 0.9) for row in X]))
    assert audit(target, budget=1, effort=0.1).summary["open"] == Y.sum()
    steady = drawing(lambda X: np.array([known.get(row.tobytes(), 1) for row in X]))
    assert audit(steady, budget=1).summary["proven"] > Y.sum() / 2


def test_rounding_noise_is_not_randomness():
    rng = np.random.default_rng(0)
    result = audit(lambda X: score(X) * (1 + 1e-7 * rng.normal(size=len(X))), access="labels", queries=10)
    assert "mean_chances" not in result.summary
    assert result.summary["queries"]["referee"] == 3 * Y.sum()


@pytest.mark.parametrize("options", [{"access": "labels"}, {"access": "scores"}, {}])
@pytest.mark.parametrize(("noise", "random"), [(3e-6, False), (1e-3, True)])
def test_a_margin_near_zero_keeps_the_rounding_of_its_terms(options, noise, random):
    rng = np.random.default_rng(0)

    def rounded(X):
        """Evasions land just under the threshold, where float32 sums differ from batch to batch."""
        return np.maximum(margin(X), -1e-4) + noise * rng.uniform(-1, 1, len(X))

    assert ("mean_chances" in audit(rounded, threshold=0, effort=0.05, **options).summary) == random


def test_chances_and_their_intervals_match_the_truth(tmp_path):
    target = Counted(drawing(score))
    result = audit(target, access="labels", queries=60, out=tmp_path)
    evaded = result.rows.filter(status="evaded")
    truth = pl.Series([1 - score(edited(X, row)) for row in evaded.iter_rows(named=True)])
    assert len(evaded) >= 17
    assert truth.min() > 0.45
    assert ((evaded["chance_low"] <= truth) & (truth <= evaded["chance_high"])).mean() > 0.8
    assert result.summary["mean_chances"]["evaded"] == pytest.approx(truth.mean(), abs=0.05)
    spent = result.summary["queries"]
    assert target.count == spent["spent"] + spent["referee"] + (Y == 0).sum()
    assert Result.load(tmp_path).rows["chance"].equals(result.rows["chance"])
    assert "95% interval" in repr(result)


def test_only_close_calls_take_many_draws():
    found = measure_pass_rates(drawing(lambda X: X[:, 0]), 0.5, np.array([[0.0], [1.0], [0.5]]))
    assert found.draws.tolist() == [32, 32, 512]
    assert found.chance == pytest.approx([1, 0, 0.5], abs=0.06)


def test_a_session_is_attacked_live_in_its_own_column_order_and_judged_by_its_chance():
    def chance(X):
        return score(X[:, ::-1])

    live = []

    def session(seed):
        live.append(Counted(drawing(chance, seed)))
        return live[-1]

    names = [f"f{column}" for column in range(X.shape[1])]
    detector = Detector(
        "moving", chance, never_lower("a test"), 0.5, names=tuple(names[::-1]), session=session
    )
    frame, options = pl.DataFrame(X, names, orient="row"), {"rules": RULES, "access": "labels", "queries": 40}
    result = redan.audit(detector, frame, Y, **options)
    assert live[0].count == result.summary["queries"]["spent"]
    assert result.summary["evaded"] >= 17
    for row in result.rows.filter(status="evaded").iter_rows(named=True):
        assert 0.5 <= row["chance_low"] == row["chance_high"] == pytest.approx(1 - score(edited(X, row)))
    assert redan.audit(detector, frame, Y, **options).rows.to_dicts() == result.rows.to_dicts()


def renewing(period, clock=0):
    """A target that takes a new boundary every `period` queries."""
    shifts = np.random.default_rng(1).normal(0, 1, 20_000)

    def flagged(X):
        nonlocal clock
        clock += len(X)
        return margin(X) > shifts[np.arange(clock - len(X), clock) // period]

    return flagged


PROBES = np.random.default_rng(0).integers(2, size=(200, X.shape[1]))
PROBES = PROBES[np.argsort(np.abs(margin(PROBES)))]


@pytest.mark.parametrize(("period", "clock"), [(1000, 0), (1000, 377), (2500, 11), (730, 0), (60, 5)])
def test_the_query_budget_of_a_hybrid_is_found(period, clock):
    found = fingerprint(renewing(period, clock), PROBES)
    assert found.nature == "hybrid"
    assert found.query_budget_range[0] <= period <= found.query_budget_range[1]
    assert found.query_budget == pytest.approx(period, rel=0.01)


@pytest.mark.parametrize(
    ("target", "nature"),
    [
        (lambda X: margin(X) > 0, "static"),
        (renewing(1), "dynamic"),
        (drawing(lambda X: np.full(len(X), 0.9995)), "dynamic"),
    ],
)
def test_static_and_dynamic_targets_are_told_apart(target, nature):
    counted = Counted(target)
    found = fingerprint(counted, PROBES)
    assert (found.nature, found.query_budget) == (nature, None)
    assert found.queries == counted.count <= 10_000


def test_an_audit_fingerprints_a_function():
    found = audit(renewing(1000), access="labels", queries=20, fingerprint=True).record["fingerprint"]
    assert (found["nature"], found["query_budget"]) == ("hybrid", 1000)
