from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from support.saved_forms import small_models

import redan
from redan.core.arrays import to_dense
from redan.models.detector import Detector, NotLowerable
from redan.models.forms import Layer, Linear, Lowered
from redan.models.parity import checked_form
from redan.models.trees import Nodes, Tree

STUMP = Lowered(Nodes.of([Tree([1] * 3, [0.3] * 3, [0] * 3, [1, -1, -1], [2, -1, -1], [0, 0, 1])]).forest(3))
NUMBERS = np.random.default_rng(0).random((50, 3))


def check(library, X, lowered=STUMP, editable=(1, 1, 1)):
    detector = Detector("model", lambda rows: library(to_dense(rows)).astype(float), lambda: lowered, 0.5)
    return checked_form(detector, X, detector.score(X), np.array(editable, bool), 0)


@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
def test_faults_that_show_only_beside_a_threshold_are_caught(kind):
    assert check(lambda X: X[:, 1] > 0.3, kind(NUMBERS)) is STUMP
    for library in (lambda X: X[:, 1] >= 0.3, lambda X: X[:, 1].astype(np.float32).astype(float) > 0.3):
        with pytest.raises(NotLowerable, match="edited rows"):
            check(library, kind(NUMBERS))
    with pytest.raises(NotLowerable, match="50 of 50 audited rows"):
        check(lambda X: X[:, 1] <= 0.3, kind(NUMBERS))


@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
def test_a_lost_column_is_caught_where_it_may_be_edited(kind):
    X = kind(np.array([[0, 1, 0], [1, 0, 0]], np.uint8))
    with pytest.raises(NotLowerable, match="edited rows"):
        check(lambda X: X[:, 1] + X[:, 2], X)
    assert check(lambda X: X[:, 1] + X[:, 2], X, editable=(1, 1, 0)) is STUMP


def test_rows_without_a_margin_are_passed_over():
    line = Lowered(Linear(Layer(np.ones((3, 1)), np.zeros(1))))
    X = np.vstack([NUMBERS, [np.nan, 1, 1]])
    assert check(lambda X: np.nansum(X, axis=1), X, line) is line


def test_a_converters_error_becomes_the_reason():
    detector = Detector("model", STUMP.score, lambda: Lowered(replace(STUMP.form, width=1)), 0.5)
    with pytest.raises(NotLowerable, match="points outside"):
        checked_form(detector, NUMBERS, STUMP.score(NUMBERS), np.ones(3, bool), 0)


@pytest.mark.parametrize("cell", [np.nan, np.inf])
@pytest.mark.parametrize("most", [1, 3], ids=["0/1 edits", "numeric edits"])
@pytest.mark.parametrize("name", ["linear", "dense", "kernel", "neighbours", "blend", "argmax"])
def test_no_proof_rests_on_a_row_that_the_form_cannot_score(name, most, cell):
    """On such rows the library is another function, which passes each of them after one edit at most."""
    lowered = replace(small_models()[name].lowered, fill=None).remap(np.array([0, 1, 2]), 4)
    rows = np.array([[most, 0, 1, cell], [most, 1, 1, cell]])
    assert np.isnan(lowered.score_range(rows)).any(axis=0).all()

    def library(X):
        X = to_dense(X)
        return np.where(np.isfinite(X[:, 3]), lowered.score(np.nan_to_num(X)), X[:, 1] == 0)

    edits = {"names": ["f0", "f1"], "allow": "both", "price": 1, "integer": True, "min": 0, "max": most}
    rules = {"default": "none", "features": [edits]}
    detector = Detector(name, library, lambda: lowered, 0.5, width=4)
    assert redan.audit(detector, rows, [1, 1], rules=rules, budget=1, jobs=1).summary["proven"] == 0
