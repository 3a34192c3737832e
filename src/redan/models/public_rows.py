"""Building a `PublicInterface`: the caller's own rows, handed to a model's own methods.

It checks `Detector.score` from outside, so it shares no code with the way in which that builds or reads rows.
"""

import importlib
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from redan.core.arrays import Bools, Floats, Matrix
from redan.models.classes import predicted_flags
from redan.models.containers import Batch
from redan.models.detector import PublicInterface

# The categories that a model knows for some of its columns, by position, in the order of their codes.
Categories = Mapping[int, Sequence[object]]
Method = Callable[[Batch], ArrayLike]


def public_interface(
    malicious: Bools,
    labels: Sequence[object],
    columns: Sequence[str] | None,
    *,
    predict: Method | None,
    values: Method | None,
    are_probabilities: bool,
) -> PublicInterface:
    """`predict` gives one of `labels`. `values` gives a column a class, or one for the second of two."""

    def call(method: Method, rows: Batch) -> Floats:
        # The model may print, warn, and write to its rows or lock them.
        with (
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            answer = method(clone(rows))
        return np.reshape(answer, (rows.shape[0], -1))

    def verdicts(rows: Batch) -> Bools:
        assert predict is not None
        return predicted_flags(call(predict, rows), labels, malicious)

    def scores(rows: Batch) -> Floats:
        assert values is not None
        answer = call(values, rows).astype(np.float64)
        if len(malicious) > 2 and not are_probabilities:
            return answer[:, malicious].max(axis=1) - answer[:, ~malicious].max(axis=1)
        if answer.shape[1] > 1 and are_probabilities:
            return answer[:, malicious].sum(axis=1)
        if malicious[1]:
            return answer[:, -1]
        return 1 - answer[:, -1] if are_probabilities else -answer[:, -1]

    return PublicInterface(
        predict and verdicts, values and scores, None if columns is None else tuple(columns)
    )


def clone(rows: Batch) -> Batch:
    return rows.clone() if hasattr(rows, "clone") else rows.copy()


def is_frame(rows: Batch) -> bool:
    return hasattr(rows, "columns")


def as_matrix(rows: Batch, categories: Categories) -> Matrix:
    """A frame as an array, with each category as its code and NaN for an unknown one. A matrix stays."""
    if not is_frame(rows):
        return rows
    if not categories:
        if hasattr(rows, "iloc"):
            return rows.to_numpy(np.float64, na_value=np.nan)
        return rows.to_numpy().astype(np.float64)
    columns = []
    for position, name in enumerate(rows.columns):
        cells = rows[name].to_list()
        if position in categories:
            codes = _codes(categories[position])
            cells = [codes.get(cell, np.nan) for cell in cells]
        columns.append([cell if isinstance(cell, int | float | np.number) else np.nan for cell in cells])
    return np.array(columns, np.float64).T


def with_categoricals(rows: Batch, categories: Categories) -> Batch:
    """A pandas frame in which these columns are categorical, as they were when the model was fitted."""
    if not categories or not is_frame(rows):
        return rows
    pandas = importlib.import_module("pandas")
    if hasattr(rows, "iloc"):
        frame = rows.copy()
    else:
        frame = pandas.DataFrame({column.name: column.to_numpy() for column in rows})
    for position, known in categories.items():
        codes = _codes(known)
        cells = [codes.get(cell, -1) for cell in frame.iloc[:, position].to_list()]
        frame.isetitem(position, pandas.Categorical.from_codes(cells, list(known)))
    return frame


def _codes(categories: Sequence[object]) -> dict[object, int]:
    """The code of each category. A file's reader gives the category "80" as the number 80."""
    as_numbers: dict[object, int] = {
        int(category): code
        for code, category in enumerate(categories)
        if isinstance(category, str) and category.isdecimal() and str(int(category)) == category
    }
    return {**as_numbers, **{category: code for code, category in enumerate(categories)}}


def as_dense(rows: Batch) -> Batch:
    return rows.toarray() if sparse.issparse(rows) else rows
