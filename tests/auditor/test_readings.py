"""A model that can be read in two ways: audits cover both, and other commands need them to agree."""

import numpy as np
import pytest
from support.exhaustive import cheapest

import redan
from redan.models.detector import Ambiguity, Detector, Options
from redan.models.forms import Layer, Linear, Lowered
from redan.models.inputs import open_alone

WEIGHTS = {"float64": [3.0, 2, 1, 1, -1, -2], "float32": [2.0, 3, 1, 0.5, -1, -2]}


def linear(precision):
    return Lowered(Linear(Layer(np.array(WEIGHTS[precision])[:, None], np.array([-1.25]))))


class TwoWays:
    def __init__(self, coverable=True):
        self.doubt = Ambiguity("precision", tuple(WEIGHTS), "which weights apply", coverable)

    def detector(self, options):
        lowered = linear(options.precision or "float64")
        doubts = () if options.precision else (self.doubt,)
        return Detector("line", lowered.score, lambda: lowered, 0.0, False, width=6, ambiguities=doubts)


@pytest.fixture
def rows():
    X = (np.random.default_rng(0).random((200, 6)) < 0.6).astype(np.uint8)
    return X, (X[:, :3].sum(axis=1) > 0).astype(int)


def test_an_audit_reports_only_what_holds_under_both_readings(rows):
    X, y = rows
    result = redan.audit(TwoWays(), X, y, budget=1)
    costs = np.array([cheapest(linear(name).score, X[y == 1], threshold=0) for name in WEIGHTS])
    status = result.rows["status"].to_numpy()
    assert np.array_equal(status == "proven", costs.min(axis=0) > 1)
    assert np.array_equal(status == "missed", costs.max(axis=0) == 0)
    assert set(status) == {"missed", "evaded", "proven", "open"}
    for row, edits in result.rows.filter(status="evaded").select("row", "edits").iter_rows():
        edited = X[[row]].astype(float)
        edited[0, [int(name[1:]) for name in edits]] = list(edits.values())
        assert max(linear(name).score(edited)[0] for name in WEIGHTS) <= 0
    alarms = [(linear(name).score(X[y == 0]) > 0).sum() for name in WEIGHTS]
    assert result.summary["false_positives"] == max(alarms)
    assert "--precision float64 and --precision float32" in repr(result)


def test_the_option_settles_the_doubt(rows):
    result = redan.audit(TwoWays(), *rows, budget=1, precision="float32")
    costs = cheapest(linear("float32").score, rows[0][rows[1] == 1], threshold=0)
    assert result.summary["proven"] == (costs > 1).sum()
    assert result.summary["open"] == 0


@pytest.mark.parametrize(
    "run",
    [
        lambda X, y: redan.audit(TwoWays(coverable=False), X, y),
        lambda X, y: redan.audit(TwoWays(), X, y, access="labels"),
        lambda X, y: redan.predict(TwoWays(), X),
        lambda X, y: open_alone(TwoWays(), Options()),
    ],
)
def test_a_doubt_that_is_not_covered_is_refused_by_name(rows, run):
    with pytest.raises(redan.InputError, match=r"which weights apply.*precision"):
        run(*rows)


def test_a_doubt_that_changes_no_verdict_stops_nothing():
    X = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 1]])
    assert redan.predict(TwoWays(), X).rows["flagged"].to_list() == [1, 0]
