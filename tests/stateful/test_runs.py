"""The guard on flows, where only an unbroken run of flagged queries raises suspicion."""

import numpy as np
import pytest

from redan.models.detector import Detector
from redan.stateful import Guard, GuardSettings
from redan.stateful.runs import CROWD

SHORT = Detector("short flows", lambda X: -X[:, 0], None, -10.0)
ORDINARY = np.array([[1e9, 0, 0, 0]])


def blocking(model, **options):
    return Guard(model, settings=GuardSettings(block="all"), **options)


def flows(*durations):
    return np.column_stack([durations, np.full((len(durations), 3), [8, 900, 4000])])


def verdicts(guard, X, client=""):
    return guard.answer(X, client).flagged.tolist()


def traffic(standardised):
    """Synthetic flows, a third of them malicious, in one cloud with the rest."""
    X = np.exp(np.random.default_rng(0).normal(4, 1, (3000, 4)))
    X = (X - X.mean(axis=0)) / X.std(axis=0) if standardised else X
    return X, Detector("short flows", SHORT.score, None, -np.quantile(X[:, 0], 1 / 3))


@pytest.mark.parametrize("standardised", [False, True])
@pytest.mark.parametrize("order", ["shuffled", "malware first", "by falling score"])
def test_ordinary_flows_among_malicious_ones_are_passed_in_any_order(standardised, order):
    X, model = traffic(standardised)
    bad = model.score(X) > model.threshold
    keys = {"shuffled": np.zeros(len(X)), "malware first": ~bad, "by falling score": X[:, 0]}
    arrival = np.argsort(keys[order], kind="stable")
    assert blocking(model).answer(X[arrival]).flagged[~bad[arrival]].mean() <= 0.01


def test_a_long_walk_is_followed_while_other_clients_send_ordinary_flows():
    guard, said = blocking(SHORT, secret=b"key"), []
    for step in flows(*9 * 1.5 ** np.arange(60)):
        said += verdicts(guard, step[None], "walker")
        assert verdicts(guard, ORDINARY, "gateway") == [False]
    assert all(said)


def test_a_walk_from_a_new_account_each_step_is_followed():
    guard = blocking(SHORT)
    answers = [guard.answer(step[None], str(k)) for k, step in enumerate(flows(9, 12, 20, 30))]
    assert [[alert.same_client for alert in answer.alerts] for answer in answers] == [[], *[[False]] * 3]


def test_a_leap_is_suspected_once_and_an_ordinary_flow_ends_the_suspicion():
    guard = blocking(SHORT)
    assert verdicts(guard, flows(9, 9000, 9000, 11)) == [True, True, True, False]
    assert verdicts(guard, flows(9, 9000)) == [True, False]


def test_a_repeat_of_a_flagged_flow_starts_a_run_again():
    guard = blocking(SHORT)
    assert verdicts(guard, np.vstack([flows(9), ORDINARY, flows(9, 12)])) == [True, False, True, True]


def test_rows_of_mostly_zeros_and_ones_are_remembered_past_an_ordinary_row():
    X = np.hstack([flows(9, 1e9, 12)[:, :1], np.outer([1, 0, 1], np.ones(30))])
    assert verdicts(blocking(SHORT), X) == [True, False, True]
    assert verdicts(blocking(SHORT), X[[0, *[2] * 20]]) == [True] * (1 + CROWD) + [False] * (20 - CROWD)


def test_a_batch_gets_the_verdicts_of_its_rows_one_by_one_on_workers_that_take_turns():
    X, model = traffic(False)
    X = np.vstack([X[:300], X[:100], flows(*9 * 1.5 ** np.arange(20)), ORDINARY, X[:100]])
    events, said = [], []
    workers = [blocking(model, secret=b"key", publish=events.append) for _ in range(2)]
    for turn, row in enumerate(X):
        said += verdicts(workers[turn % 2], row[None])
        workers[1 - turn % 2].absorb(events.pop())
    assert said == verdicts(blocking(model, secret=b"key"), X) and all(said[400:420])
    assert not any(worker.counters()["refused"] for worker in workers)


def test_a_snapshot_or_a_copy_leaves_a_run_as_it_is():
    guard = blocking(SHORT, secret=b"key")
    guard.answer(np.vstack([ORDINARY, flows(9)]))
    guard.absorb(*guard.snapshot())
    guard.copy().answer(ORDINARY)
    assert verdicts(guard, flows(12)) == [True]
