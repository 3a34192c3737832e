"""The caller's own rows, in the shape that a library's public methods take.

These serve `PublicInterface`, and so share no code with the way in which `Detector.score` builds rows.
"""

import importlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import numpy as np
from scipy import sparse

from redan.core.arrays import Matrix
from redan.models.containers import Batch

# The categories that a model knows for some of its columns, by position, in the order of their codes.
Categories = Mapping[int, Sequence[object]]


@contextmanager
def quietly() -> Iterator[None]:
    """Hide what a verbose model prints, and its warnings."""
    with (
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
    ):
        yield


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
    as_numbers = {
        int(category): code
        for code, category in enumerate(categories)
        if isinstance(category, str) and category.isdecimal() and str(int(category)) == category
    }
    return {**as_numbers, **{category: code for code, category in enumerate(categories)}}


def as_dense(rows: Batch) -> Batch:
    return rows.toarray() if sparse.issparse(rows) else rows


def copied(rows: Batch) -> Batch:
    """A copy, for a model that may write to its rows."""
    return rows.clone() if hasattr(rows, "clone") else rows.copy()
