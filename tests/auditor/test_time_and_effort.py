"""The time limit, and the effort that open rows get from decided ones. The rows are synthetic."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from support.small_audits import audit, line

from redan.auditor import searching


def with_search(monkeypatch, wrap):
    """Plan as usual, and let `wrap(problem, search, X)` answer for the search."""
    plan = searching.plan

    class Wrapped:
        elastic, batch, name = False, 10, "wrapped"

        def __init__(self, problem):
            self.problem, self.search = problem, plan(problem)

        def __call__(self, X):
            return wrap(self.problem, self.search, X)

    monkeypatch.setattr(searching, "plan", Wrapped)


def test_a_stuck_search_is_left_behind_and_the_same_command_goes_on(monkeypatch, tmp_path):
    whole = audit()
    release, calls = threading.Event(), []

    def sticks_at_the_third_batch(problem, search, X):
        calls.append(X.shape[0])
        if len(calls) == 3:
            release.wait(60)
        return search(X)

    with_search(monkeypatch, sticks_at_the_third_batch)
    stopped = audit(time_limit=2, out=tmp_path, require=0.01)
    release.set()
    assert stopped.record["stopped_early"]
    assert stopped.summary["open"] == whole.summary["detected"] - 20
    resumed = audit(out=tmp_path, require=0.01)
    assert not resumed.record["stopped_early"]
    assert resumed.rows["status"].equals(whole.rows["status"])
    assert sum(calls[3:]) == stopped.summary["open"]


@pytest.mark.parametrize("access", ["full", "labels"])
def test_with_no_time_nothing_is_claimed(access):
    result = audit(time_limit=1e-9, access=access)
    assert result.summary["open"] == result.summary["detected"] > 0


def test_ample_time_changes_nothing():
    assert audit(time_limit=1e6, jobs=2).rows.equals(audit().rows)


def test_rows_left_open_get_more_effort(monkeypatch):
    whole = audit(line())
    efforts = []

    def gives_up_on_one_row(problem, search, X):
        findings = search(X)
        efforts.append(problem.effort)
        if len(efforts) > 1:
            return findings
        others = findings.proposals.take(np.flatnonzero(findings.proposals.row > 0))
        return replace(findings, lower=np.r_[0, findings.lower[1:]], proposals=others)

    with_search(monkeypatch, gives_up_on_one_row)
    result = audit(line())
    assert efforts[-2:] == [1, 8]
    assert result.rows.drop("attack").equals(whole.rows.drop("attack"))
