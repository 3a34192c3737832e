"""Models that Redan can only ask: plain functions, and objects of libraries that it does not know."""

import threading
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Matrix, blocks, to_dense
from redan.core.errors import InputError, first_line, require
from redan.data.table import indicator
from redan.models.classes import class_notes, flagged_share, malicious_classes
from redan.models.detector import Detector, NotLowerable, Options

SCORING_METHODS = ("predict_proba", "decision_function", "predict")


def unlowerable(reason: str) -> Callable[[], NoReturn]:
    """A `Detector.lower` that always declines."""

    def lower() -> NoReturn:
        raise NotLowerable(reason)

    return lower


def from_function(function: Callable[[Any], Any], options: Options) -> Detector:
    """A function from a batch of rows to one score a row, or to two columns, benign first."""
    name = f"the function {getattr(function, '__name__', type(function).__name__)}"

    def read(answer: Floats) -> Floats | None:
        if answer.shape[1] == 2:
            return flagged_share(answer, malicious_classes((0, 1), options))
        return answer[:, 0] if answer.shape[1] == 1 else None

    lower = unlowerable("it is a function, whose workings Redan cannot see")
    return Detector(name, _scorer(name, function, read, options), lower, None)


def from_object(model: Any, options: Options) -> Detector:
    """Any object with `predict_proba` or `decision_function`, or a regressor."""
    name, probability = type(model).__name__, hasattr(model, "predict_proba")
    labels = list(getattr(model, "classes_", (0, 1)))
    flagged = malicious_classes(labels, options)

    def read(answer: Floats) -> Floats | None:
        if answer.shape[1] == 1 and len(labels) == 2:
            return answer[:, 0] if flagged[1] else probability - answer[:, 0]
        if answer.shape[1] != len(labels):
            return None
        if probability:
            return flagged_share(answer, flagged)
        return answer[:, flagged].max(axis=1) - answer[:, ~flagged].max(axis=1)

    names = getattr(model, "feature_names_in_", None)
    columns = None if names is None or options.data.categories else tuple(map(str, names))
    method = next(getattr(model, name) for name in SCORING_METHODS if hasattr(model, name))
    return Detector(
        name,
        _scorer(name, method, read, options, columns),
        unlowerable(f"Redan does not know the workings of {name}"),
        None,
        probability,
        columns,
        notes=class_notes(labels, flagged),
    )


def _scorer(
    name: str,
    function: Callable[[Any], Any],
    read: Callable[[Floats], Floats | None],
    options: Options,
    columns: tuple[str, ...] | None = None,
) -> Callable[[Matrix], Floats]:
    # Nothing says that the user's code can be entered from two threads at once.
    lock = threading.Lock()

    def ask(X: Matrix) -> Floats:
        rows = X.shape[0]
        batch = as_given(X, options, columns or options.data.names)
        try:
            with lock:
                answer = function(batch)
            answer = np.array(answer.detach().cpu() if hasattr(answer, "detach") else answer, np.float64)
        except Exception as error:
            raise InputError(
                f"The model ({name}) failed on {rows:,} rows of {X.shape[1]:,} columns: {first_line(error)}. "
                "It must take a batch of rows, in the form of the data, and give one score a row."
            ) from error
        fits = answer.ndim <= 2 and np.atleast_1d(answer).shape[0] == rows
        scores = read(answer.reshape(rows, -1)) if fits else None
        if scores is None:
            raise InputError(
                f"The model ({name}) gave an array of shape {answer.shape} for {rows:,} rows. "
                "It must give one score a row, higher for malicious rows."
            )
        return scores

    def score(X: Matrix) -> Floats:
        width = 1 if options.data.container == "sparse" else X.shape[1]
        return np.concatenate([np.empty(0), *(ask(X[block]) for block in blocks(X.shape[0], width))])

    return score


def as_given(X: Matrix, options: Options, names: tuple[str, ...]) -> Any:
    """A fresh copy of the rows, in the kind of container that the user's data came in."""
    if options.data.container == "sparse":
        return sparse.csr_matrix(X, dtype=options.data.dtype, copy=True)
    cells = np.array(to_dense(X, options.data.dtype))
    if options.data.container == "array":
        return cells
    library = require(options.data.container, "A model that takes frames")
    if len(names) != cells.shape[1]:
        return library.DataFrame(cells)
    return library.DataFrame(raw_columns(cells, names, options))


def raw_columns(cells: Any, names: tuple[str, ...], options: Options) -> dict[str, Any]:
    """Columns by name, each text column put together again from its indicators; None where none is set."""
    origin = {
        indicator(column, value): (column, value)
        for column, values in options.data.categories.items()
        for value in values
    }
    columns: dict[str, Any] = {}
    for name, cell in zip(names, cells.T, strict=True):
        if name in origin:
            column, value = origin[name]
            columns.setdefault(column, np.full(len(cells), None, object))[cell == 1] = value or None
        else:
            columns[name] = cell
    return {name: column.tolist() if column.dtype == object else column for name, column in columns.items()}


def overrides(model: Any, library: str) -> bool:
    """Whether a subclass from outside `library` has its own way of scoring, which lowering would miss."""
    methods = (getattr(model, name, None) for name in SCORING_METHODS)
    return any(str(getattr(method, "__module__", library)).partition(".")[0] != library for method in methods)
