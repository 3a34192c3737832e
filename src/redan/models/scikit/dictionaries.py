"""Pipelines that start with a `DictVectorizer`, and so take a dict for each row."""

from collections.abc import Collection

from redan.models.containers import Batch
from redan.models.public_rows import as_dense, is_frame
from redan.models.scikit._compat import Estimator


def numeric_keys(vectorizer: Estimator) -> list[int]:
    """The output columns that hold a key's number. The others stand for one text value, as in `proto=tcp`."""
    return [
        column
        for column, name in enumerate(vectorizer.feature_names_)
        if vectorizer.separator not in str(name)
    ]


def input_columns(vectorizer: Estimator, text_columns: Collection[str]) -> tuple[str, ...]:
    """The data's columns that hold the vectorizer's features."""
    names = map(str, vectorizer.feature_names_)
    keys = ((name.partition(vectorizer.separator)[0], name) for name in names)
    return tuple(dict.fromkeys(key if key in text_columns else name for key, name in keys))


def as_dictionaries(
    rows: Batch, columns: tuple[str, ...], keep_zeros: Collection[str]
) -> list[dict[str, object]]:
    """One dict for each row. It leaves out the zeros of all columns but `keep_zeros`."""
    if is_frame(rows):
        cells = zip(*(rows[name].to_list() for name in rows.columns), strict=True)
    else:
        cells = as_dense(rows).tolist()
    return [
        {name: cell for name, cell in zip(columns, row, strict=True) if name in keep_zeros or cell != 0}
        for row in cells
    ]
