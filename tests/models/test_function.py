import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from redan.core.errors import InputError
from redan.models.detector import NotLowerable, Options
from redan.models.load import as_detector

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
