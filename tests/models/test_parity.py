from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from redan.core.arrays import to_dense
from redan.models.detector import Detector, NotLowerable
from redan.models.forms import Layer, Linear, Lowered
from redan.models.parity import checked
from redan.models.trees import Nodes, Tree

STUMP = Lowered(Nodes.of([Tree([1] * 3, [0.3] * 3, [0] * 3, [1, -1, -1], [2, -1, -1], [0, 0, 1])]).forest(3))
NUMBERS = np.random.default_rng(0).random((50, 3))


def check(library, X, lowered=STUMP, editable=(1, 1, 1)):
    detector = Detector("model", lambda rows: library(to_dense(rows)).astype(float), lambda: lowered, 0.5)
    return checked(detector, X, detector.score(X), np.array(editable, bool), 0)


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
        checked(detector, NUMBERS, STUMP.score(NUMBERS), np.ones(3, bool), 0)
