"""Actions, terms, ranges and phrases in rules, through a whole audit."""

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier
from support.numeric_problems import dense, threat_of

import redan
from redan.auditor.referee import judge
from redan.core.errors import InputError
from redan.models.detector import Options
from redan.models.load import as_detector
from redan.rules.wording import word
from redan.search.problem import Findings, Problem

RULES = {
    "default": "none",
    "actions": [{"name": "wait", "price": 1.0, "says": "wait {} s"}],
    "terms": {"gain": "between(wait / 2, wait)"},
    "derived": {"f0": "old(f0) + gain"},
}
X = np.array([[1.0, 0.0]])


def tree(*benign):
    """Flags f0 everywhere but in these stretches."""
    grid = np.arange(0.0005, 20, 0.001)
    y = ~np.any([(low < grid) & (grid < high) for low, high in benign], axis=0)
    return DecisionTreeClassifier().fit(np.stack([grid, 0 * grid], axis=1), y.astype(int))


@pytest.mark.parametrize("opaque", [False, True])
def test_the_proof_allows_luck_and_the_evasion_needs_none(opaque):
    model = tree((4, 20))
    model = (lambda rows, model=model: model.predict_proba(rows)[:, 1]) if opaque else model
    row = redan.audit(model, X, [1], rules=RULES, budget=10, threshold=0.5).rows.row(0, named=True)
    assert row["lower"] == (0 if opaque else pytest.approx(3, rel=0.02))
    assert row["upper"] == pytest.approx(6, rel=0.02)
    assert row["edits"] == {"f0": pytest.approx(1 + 0.75 * row["upper"]), "wait": row["upper"]}


def test_the_referee_refuses_an_edit_that_needs_luck():
    threat, rows = threat_of(RULES, ("f0", "f1"), X), np.array([[1.0, 0.0, 0.0]])
    findings = Findings(np.zeros(1), dense(0, np.array([2]), np.array([[8.0]])))

    def upper(model, lowered):
        detector = as_detector(model, Options())
        form = detector.lower().remap(np.arange(2), 3) if lowered else None
        return judge(
            Problem(threat, lambda X: detector.score(X[:, :2]), form, 0.5, 10), rows, findings
        ).upper[0]

    assert upper(tree((4, 20)), lowered=True) == 8
    assert upper(tree((6, 20)), lowered=False) == np.inf
    # A sliver that no sample hits is found by the bound.
    sliver = tree((4, 7.501), (7.503, 20))
    assert upper(sliver, lowered=False) == 8
    assert upper(sliver, lowered=True) == np.inf


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": [{"name": "f1", "price": 1.0}]}, "name of a column"),
        ({"actions": [{"name": "wait", "prise": 1.0}]}, "Did you mean 'price'"),
        ({"terms": {"f1": "2", "gain": "wait"}}, "name of a column"),
        ({"terms": {"gain": "later", "later": "wait"}}, "'later'"),
        ({"derived": {"wait": "f0"}}, "is an action"),
        ({"derived": {"f0": "old(f0 + 1)"}}, "something other"),
        ({"constraints": ["gain <= 3"]}, "has a range"),
        ({"constraints": ["f0 <= 3"]}, "ranged column"),
        ({"terms": {"t0": "wait"} | {f"t{k + 1}": f"t{k} * t{k}" for k in range(40)}}, "limit"),
    ],
)
def test_faulty_rules_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        threat_of(RULES | change, ("f0", "f1"), X + 2)


def test_edits_are_worded():
    entries = [
        {"names": "a", "allow": "both", "price": 1.0, "says": ["send {} more packet(s)", "drop {}"]},
        {"names": "b", "allow": "both", "price": 1.0, "says": "up {}"},
        {"names": "c", "allow": "decrease", "price": 1.0, "says": "end {} s sooner"},
        {"names": "d", "allow": "both", "binary": True},
    ]
    threat = threat_of({"features": entries}, tuple("abcd"), np.array([[2.0, 2.0, 2.0, 0.0]]))
    changes = [(0, 2, 3), (0, 2, 5), (0, 2, 1), (1, 2, 0.5), (2, 3.3, 1.2), (3, np.nan, 0), (1, 0, 1234567)]
    assert [word(threat, *change) for change in changes] == [
        "send 1 more packet",
        "send 3 more packets",
        "drop 1",
        "lower b by 1.5",
        "end 2.1 s sooner",
        "remove d",
        "up 1,234,567",
    ]
