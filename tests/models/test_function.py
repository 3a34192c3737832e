from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import redan
from redan.core.errors import InputError
from redan.models.detector import NotLowerable, Options
from redan.models.load import as_detector
from redan.models.verdicts import check_assumed_threshold

X = np.array([[1, 0, 0.25], [0, 1, 0.5], [0, 0, 0.75]])


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows[:, 2],
        lambda rows: rows[:, 2:],
        lambda rows: list(rows[:, 2]),
        lambda rows: np.column_stack([1 - rows[:, 2], rows[:, 2]]),
    ],
)
def test_each_shape_of_answer(function):
    detector = as_detector(function)
    assert detector.score(X).tolist() == detector.score(sparse.csr_array(X)).tolist() == [0.25, 0.5, 0.75]
    assert detector.score(X[:1]).tolist() == [0.25]
    assert detector.threshold is None
    with pytest.raises(NotLowerable, match="function"):
        detector.lower()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rows: rows, r"shape \(3, 3\)"),
        (lambda rows: 0.5, r"shape \(\)"),
        (lambda rows: rows[0, :2], r"shape \(2,\)"),
        (lambda rows: ["bad"] * 3, "failed on 3 rows"),
        (lambda rows: 1 // 0, "by zero"),
    ],
)
def test_a_bad_answer_is_one_input_error(function, message):
    with pytest.raises(InputError, match=message):
        as_detector(function).score(X)


def test_a_function_cannot_alter_the_rows():
    rows = X.copy()
    as_detector(lambda batch: batch.fill(7) or batch[:, 0]).score(rows)
    assert np.array_equal(rows, X)


@pytest.mark.parametrize(
    ("container", "kind"),
    [
        ("array", np.ndarray),
        ("sparse", sparse.csr_matrix),
        ("pandas", pd.DataFrame),
        ("polars", pl.DataFrame),
    ],
)
def test_rows_come_as_the_data_did(container, kind):
    seen = []
    options = Options().with_data(
        container=container, names=("p=a", "p=b", "x"), categories={"p": ("a", "b")}
    )
    as_detector(lambda batch: seen.append(batch) or np.zeros(3), options).score(X)
    assert isinstance(seen[0], kind)
    if kind.__name__ == "DataFrame":
        assert list(seen[0].columns) == ["p", "x"]
        assert list(seen[0]["p"][:2]) == ["a", "b"]


def test_objects_of_unknown_libraries():
    class Chances:
        classes_ = ("attack", "normal")

        def predict_proba(self, rows):
            return np.column_stack([rows[:, 2], 1 - rows[:, 2]])

    class Margins:
        classes_ = ("attack", "normal")

        def decision_function(self, rows):
            return rows[:, 2]

    assert as_detector(Chances()).score(X).tolist() == [0.25, 0.5, 0.75]
    assert as_detector(Margins()).score(X).tolist() == [-0.25, -0.5, -0.75]
    assert not as_detector(Margins()).probability
    for wrong in (Chances, None, 3):
        with pytest.raises(InputError, match="fitted"):
            as_detector(wrong)


class Hidden:
    """Its `predict` applies a threshold that its scores do not show."""

    def __init__(self, threshold, labels):
        self.threshold, self.labels = threshold, np.array(labels)

    def predict_proba(self, rows):
        return np.column_stack([1 - rows[:, 0], rows[:, 0]])

    def predict(self, rows):
        return self.labels[(rows[:, 0] >= self.threshold).astype(int)]


@pytest.mark.parametrize("labels", [(0, 1), (False, True), ("benign", "malware")], ids=str)
@pytest.mark.parametrize("threshold", [0.25, 0.5, 0.875])
def test_an_object_is_followed_by_its_predict(threshold, labels):
    rows = np.linspace(0, 1, 17)[:, None]
    detector = as_detector(Hidden(threshold, labels))
    scores = detector.score(rows)
    np.testing.assert_array_equal(scores > detector.threshold, rows[:, 0] >= threshold)
    np.testing.assert_array_equal(detector.public.verdicts(rows), rows[:, 0] >= threshold)
    assert (np.diff(scores[rows[:, 0] != 0.5]) > 0).all()
    with_threshold = as_detector(Hidden(threshold, labels), Options(threshold=0.3))
    np.testing.assert_array_equal(with_threshold.score(rows), rows[:, 0])


def test_a_prediction_of_minus_one_needs_classes():
    model = Hidden(0.5, (1, -1))
    with pytest.raises(InputError, match="classes_"):
        as_detector(model).score(X)
    model.classes_ = (1, -1)
    detector = as_detector(model, Options(malicious=("-1",)))
    assert (detector.score(X) > detector.threshold).tolist() == [True, False, False]


def test_many_classes_without_predict_go_by_the_largest():
    class Chances:
        classes_ = ("normal", "dos", "scan")

        def predict_proba(self, rows):
            return rows

    detector = as_detector(Chances())
    rows = np.array([[0.4, 0.3, 0.3], [0.3, 0.4, 0.3], [0.4, 0.4, 0.2]])
    assert (detector.score(rows) > detector.threshold).tolist() == [False, True, False]


@pytest.mark.parametrize("container", ["array", "sparse"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32, bool])
def test_cells_keep_their_type_unless_it_cannot_hold_them(container, dtype):
    names = ("a", "b")
    options = Options().with_data(
        container=container, names=names, dtypes=dict.fromkeys(names, np.dtype(dtype))
    )
    detector = as_detector(lambda rows: np.full(rows.shape[0], rows.dtype == dtype), options)
    kept = detector.score(np.array([[0, 1], [0.5, 1], [1, 1], [np.nan, 0]]))
    assert kept.tolist() == ([1, 1, 1, 1] if dtype == np.float32 else [1, 0, 1, 0])


@pytest.mark.parametrize("container", ["pandas", "polars"])
def test_each_column_of_a_frame_keeps_its_type(container):
    dtypes = {"count": np.dtype(np.int16), "flag": np.dtype(bool), "rate": np.dtype(np.float32)}
    seen = []

    def function(frame):
        seen.append([frame[name].to_numpy().dtype for name in dtypes])
        return frame["count"].to_numpy()

    options = Options().with_data(container=container, names=tuple(dtypes), dtypes=dtypes)
    scores = as_detector(function, options).score(np.array([[2.5, 0, 1], [3, 1, 0.5], [4, 0, 2]]))
    assert scores.tolist() == [2.5, 3, 4]
    assert seen == [list(dtypes.values()), [np.float64, bool, np.float32]]


@pytest.mark.parametrize(
    ("probability", "scores", "doubt"),
    [
        (True, [0, 0.3, 1, np.nan], None),
        (True, [-2, 0.3, 4], "not probabilities"),
        (True, [0, 35, 90], "not probabilities"),
        (False, [-2, 0.3, 4], None),
        (False, [-0.1, 0.3, 1.1], "estimates of the labels"),
        (False, [0.2, 3, 40], "never negative"),
    ],
)
def test_an_assumed_threshold_must_suit_the_scores(probability, scores, doubt):
    detector = replace(as_detector(lambda rows: np.abs(rows[:, 0])), probability=probability, width=1)
    expectation = pytest.raises(InputError, match=f"{doubt}.*--threshold") if doubt else nullcontext()
    with expectation:
        check_assumed_threshold(detector, np.array(scores))


def count_stored(rows):
    return np.diff(rows.indptr) / 4


def test_a_function_gets_the_zeros_that_a_sparse_matrix_stores():
    X = sparse.csr_matrix(([0.0, 1, 1, 1], [0, 1, 0, 2], [0, 2, 4]), shape=(2, 3))
    assert redan.predict(count_stored, X, threshold=0.5).rows["score"].to_list() == [0.5, 0.5]
    rules = {"default": "none", "features": [{"names": ["f0"], "allow": "decrease"}]}
    assert redan.audit(count_stored, X, [1, 1], rules=rules, threshold=0.3).summary["proven"] == 2


def test_zeros_stored_in_some_rows_are_refused_if_the_function_can_tell():
    X = sparse.csr_matrix(([0.0, 1, 1], [0, 1, 2], [0, 2, 3]), shape=(2, 3))
    assert redan.predict(lambda rows: rows.toarray()[:, 1], X, threshold=0.5).flagged == 1
    with pytest.raises(InputError, match="eliminate_zeros"):
        redan.predict(count_stored, X, threshold=0.5)
