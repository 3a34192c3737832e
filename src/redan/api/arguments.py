"""The arguments that the functions of `redan.api` share."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import polars as pl
from scipy import sparse

from redan.core.arrays import Matrix
from redan.core.errors import InputError
from redan.core.threads import thread_count
from redan.data import Labels, Table, read_table, table_from
from redan.data.memory import as_documents
from redan.data.reading import files_in
from redan.data.table import TableT
from redan.models.detector import DataFacts, Options

if TYPE_CHECKING:
    from redan.report.records import RunInputs

PathLike = str | os.PathLike[str]
LabelValues = str | int | Iterable[str | int] | None
# A longer list is taken to be rows, and is not searched for paths.
_MOST_FILES = 1000


def label_texts(values: LabelValues) -> tuple[str, ...]:
    if values is None:
        return ()
    return tuple(
        map(str, values if isinstance(values, Iterable) and not isinstance(values, str) else [values])
    )


def model_options(
    X: object, labels: Labels, chosen: Options, trust_pickle: bool, jobs: int | None
) -> Options:
    """How to open a model for the data `X`. `chosen` has the user's threshold and choices of reading."""
    return replace(
        chosen,
        malicious=labels.malicious,
        benign=labels.benign,
        trust_pickle=trust_pickle,
        jobs=thread_count(jobs),
        data=DataFacts(container=_container(X), from_file=_from_file(X), stored_zeros=_stored_zeros(X)),
    )


def recorded_inputs(
    model: object, X: object, labels: Labels, options: Options, index_base: int | None
) -> "RunInputs":
    """The files of a run and how they were read, from which its report words the command that repeats it."""
    from redan.report.commands import flags, path_of

    of_boosters = ("zeros", "rounds", "objective", "base_score")
    names = ("malicious", "benign", *of_boosters, "precision", "unset", "trust_pickle")
    chosen = {name: getattr(options, name) for name in names}
    parts = X if isinstance(X, list | tuple) and 0 < len(X) <= _MOST_FILES else [X]
    files = [path for part in parts if (path := path_of(part))]
    return {
        "model": path_of(model),
        "data": files if len(files) == len(parts) else None,
        "family": labels.family,
        "options": flags(label=labels.column, **chosen, index_base=index_base),
    }


def paths_in(X: object) -> list[Path]:
    """The paths, if `X` is one or a list of them. Otherwise an empty list."""
    items: Sequence[Any] = X if isinstance(X, list | tuple) else [X]
    return (
        [Path(item) for item in items] if all(isinstance(item, str | os.PathLike) for item in items) else []
    )


def documents_or(X: object, y: object) -> object:
    """`X`, or its column of documents. Files bring their own labels, so strings with a `y` name none."""
    first = X[0] if y is not None and isinstance(X, list | tuple) and len(X) else None
    documents = as_documents(X) if isinstance(first, str) and not os.path.exists(first) else None
    return X if documents is None else documents


def files_of(model: object, X: object, rules: object = None) -> list[Path]:
    """Every file that a run reads, so that none of its outputs can replace one."""
    data = paths_in(X)
    return [*paths_in(model), *paths_in(rules), *(files_in(data) if data else ())]


def _from_file(X: object) -> bool:
    return X is None or isinstance(X, Table) or bool(paths_in(X))


def _stored_zeros(X: Matrix) -> dict[int, bool]:
    """See `DataFacts.stored_zeros`."""
    if not sparse.issparse(X) or X.ndim != 2 or (cells := X.tocoo()).data.all():
        return {}
    is_full = np.bincount(cells.col) == X.shape[0]
    columns = np.union1d(cells.col[cells.data == 0], np.flatnonzero(is_full))
    return {int(column): bool(is_full[column]) for column in columns}


def _container(X: Any) -> Literal["array", "sparse", "pandas", "polars"]:
    if isinstance(X, pl.DataFrame | pl.LazyFrame):
        return "polars"
    is_frame = hasattr(X, "iloc") and hasattr(X, "columns")
    return "sparse" if sparse.issparse(X) else "pandas" if is_frame else "array"


def labelled_table(
    X: Any,
    y: Any,
    labels: Labels,
    index_base: int | None = None,
    read: Callable[..., TableT] = read_table,  # type: ignore[assignment]
) -> TableT | Table:
    if isinstance(X, Table):
        return X
    if paths := paths_in(X):
        if y is not None:
            raise InputError(
                "X is a file, which brings its own labels. Leave y out, or name them with label=."
            )
        return read(paths, labels, index_base=index_base)
    table = table_from(X, y, labels)
    if table.y is None and not table.named:
        raise InputError("X comes with no labels. Give y: one for each row, 1 for malicious.")
    # A frame's label column is read as a file's is: unlabelled rows are left out, and a doubt is named.
    return table if table.y is not None else table_from(X, y, labels, need_labels=True)
