"""Adapters for black boxes: plain functions, and objects of libraries that Redan does not know.

Redan can only call them, so they have no lowered form. They get rows in the user's own container and types.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix, blocks, storing_zeros
from redan.core.errors import InputError, first_line, listing
from redan.data.labels import MALICIOUS, fold, plain_classes
from redan.models.classes import class_notes, follows_predict, malicious_classes
from redan.models.containers import Batch, Cells, typed_batches
from redan.models.detector import Detector, NotLowerable, Options, PublicInterface
from redan.models.graphs.interpretation import Interpretation
from redan.models.public_rows import clone
from redan.models.verdicts import follow_verdicts

# The methods that make an object a model, the most informative first.
SCORING_METHODS = ("predict_proba", "decision_function", "predict")
_BINARY = (0, 1)


def never_lower(reason: str) -> Callable[[], NoReturn]:
    """A `Detector.lower` that always declines."""

    def lower() -> NoReturn:
        raise NotLowerable(reason)

    return lower


def overrides(model: object, library: str) -> bool:
    """Whether a subclass from outside `library` has its own way of scoring, which lowering would miss."""
    methods = (getattr(model, name, None) for name in SCORING_METHODS)
    return any(str(getattr(method, "__module__", library)).partition(".")[0] != library for method in methods)


def from_function(function: Callable[[Batch], object], options: Options) -> Detector:
    """A function from a batch of rows to one score a row, or to two columns, benign first."""
    name = f"the function {getattr(function, '__name__', type(function).__name__)}"
    caller = _Caller(name, options, options.data.names)

    def malicious_column(width: int) -> int:
        return 0 if width == 1 else int(np.argmax(malicious_classes(_BINARY, options)))

    def score_batch(batch: Batch) -> Floats:
        answer = caller.ask(function, batch, widths=(1, 2), dtype=np.float64)
        return answer[:, malicious_column(answer.shape[1])]

    def public_scores(rows: Batch) -> Floats:
        answer = _public_answer(function, rows).astype(np.float64)
        return answer[:, malicious_column(answer.shape[1])]

    return Detector(
        name,
        score=caller.scorer(score_batch),
        lower=never_lower("it is a function, whose workings Redan cannot see"),
        threshold=None,
        public=PublicInterface(verdicts=None, scores=public_scores),
    )


def from_object(model: Any, options: Options) -> Detector:
    """Any object with `predict_proba`, `decision_function` or `predict`.

    Unless the user sets a threshold, a row is flagged if and only if `predict` says so, whatever rule
    that applies to the scores. An object with nothing but `predict` and no `classes_` may be a regressor,
    so numbers from it are taken as scores.
    """
    name = type(model).__name__
    method_name = next(method for method in SCORING_METHODS if hasattr(model, method))
    method = getattr(model, method_name)
    only_predicts = method_name == "predict"
    has_verdicts = hasattr(model, "classes_" if only_predicts else "predict")
    labels = tuple(getattr(model, "classes_", _BINARY))
    scoring = Interpretation(
        kind="values" if method_name == "decision_function" else "probabilities",
        columns=len(labels),
        labels=labels,
        malicious=malicious_classes(labels, options),
        by_largest_class=follows_predict(options) and (has_verdicts or len(labels) > 2),
    )
    threshold = scoring.threshold
    fitted_names = getattr(model, "feature_names_in_", None)
    # The features of a table with text columns are not the columns of its frame.
    names = None if fitted_names is None or options.data.categories else tuple(map(str, fitted_names))
    caller = _Caller(name, options, names or options.data.names)

    def flagged(predictions: Cells) -> Bools:
        return _malicious_predictions(predictions[:, 0], scoring, options)

    def prediction_scores(predictions: Cells) -> Floats:
        are_classes = has_verdicts or predictions.dtype.kind not in "biuf"
        return (flagged(predictions) if are_classes else predictions[:, 0]).astype(np.float64)

    def score_batch(batch: Batch) -> Floats:
        if only_predicts:
            return prediction_scores(caller.ask(method, batch, widths=(1,)))
        answer = caller.ask(method, clone(batch), (1, 2) if len(labels) == 2 else (len(labels),), np.float64)
        if threshold is None or not has_verdicts:
            return scoring.score(answer)
        verdicts = flagged(caller.ask(model.predict, batch, widths=(1,)))
        return follow_verdicts(scoring.score(answer), verdicts, threshold)

    public = replace(scoring.public(partial(_public_answer, method)), columns=names)
    if has_verdicts:
        public = replace(public, verdicts=lambda rows: flagged(_public_answer(model.predict, rows)))
    if only_predicts:
        public = replace(public, scores=lambda rows: prediction_scores(_public_answer(method, rows)))
    return Detector(
        name,
        score=caller.scorer(score_batch),
        lower=never_lower(f"Redan does not know the workings of {name}"),
        threshold=threshold,
        probability=scoring.probability,
        names=names,
        notes=class_notes(labels, scoring.malicious),
        public=public,
    )


class _Caller:
    """Calls the user's code on one thread at a time, and turns its failures into input errors."""

    def __init__(self, name: str, options: Options, names: Sequence[str]) -> None:
        self.name = name
        self._data = options.data
        self._names = names
        self._lock = threading.Lock()

    def scorer(self, score_batch: Callable[[Batch], Floats]) -> Callable[[Matrix], Floats]:
        """A `Detector.score`. `score_batch` gets rows in the user's container, and may overwrite them."""

        def score(X: Matrix) -> Floats:
            scores = np.empty(X.shape[0])
            dense_width = 1 if self._data.container == "sparse" else X.shape[1]
            for block in blocks(X.shape[0], dense_width):
                for positions, batch in typed_batches(X[block], self._data, self._names):
                    scores[block][positions] = self._with_stored_zeros(score_batch, batch)
            return scores

        return score

    def _with_stored_zeros(self, score_batch: Callable[[Batch], Floats], batch: Batch) -> Floats:
        """The scores, with zeros stored as in the user's sparse matrix. XGBoost, for one, can tell."""
        stored = self._data.stored_zeros
        always = tuple(column for column, in_every_row in stored.items() if in_every_row)
        if len(always) == len(stored):
            return score_batch(storing_zeros(batch, always))
        with_all = score_batch(storing_zeros(batch, tuple(stored)))
        scores = score_batch(storing_zeros(batch, always))
        if not np.allclose(scores, with_all, rtol=1e-9, atol=0, equal_nan=True):
            raise InputError(
                f"The sparse matrix stores some of a column's zeros and leaves others out, and the model "
                f"({self.name}) tells the two apart. Store all of them, or none: X.eliminate_zeros()."
            )
        return scores

    def ask(
        self, method: Callable[[Batch], Any], batch: Batch, widths: Sequence[int], dtype: type | None = None
    ) -> Cells:
        """The method's answer, as a matrix with a row for each row and one of these numbers of columns."""
        rows, columns = batch.shape
        try:
            with self._lock:
                answer = method(batch)
            answer = np.array(answer.detach().cpu() if hasattr(answer, "detach") else answer, dtype)
        except Exception as error:
            raise InputError(
                f"The model ({self.name}) failed on {rows:,} rows of {columns:,} columns: "
                f"{first_line(error)}. It must take a batch of rows, in the form of the data, "
                "and give one score a row."
            ) from error
        if answer.ndim > 2 or len(np.atleast_1d(answer)) != rows or answer.size // rows not in widths:
            raise InputError(
                f"The model ({self.name}) gave an array of shape {answer.shape} for {rows:,} rows. "
                "It must give one score a row, higher for malicious rows."
            )
        return answer.reshape(rows, -1)


def _malicious_predictions(predictions: Cells, scoring: Interpretation, options: Options) -> Bools:
    """Whether each answer of `predict` is malicious: by the model's classes, the options, or the word."""
    known = dict(zip(map(_label_text, scoring.labels), scoring.malicious.tolist(), strict=True))

    def is_malicious(text: str) -> bool:
        if text in known:
            return known[text]
        if text in map(fold, options.malicious):
            return True
        # Outlier detectors call an outlier -1, and classifiers the benign class.
        if text != "-1" and (plain := plain_classes([text], attack_names=False)):
            return plain[text] == MALICIOUS
        if text in map(fold, options.benign):
            return False
        raise InputError(
            f"The model's `predict` gave {text!r}, which is none of its classes ({listing(scoring.labels)}). "
            "Set its `classes_`, in the order of its scores, or give --threshold to go by its scores alone."
        )

    comparable = predictions.astype(str) if predictions.dtype == object else predictions
    distinct, index = np.unique(comparable, return_inverse=True)
    return np.array([is_malicious(_label_text(label)) for label in distinct])[index]


def _label_text(label: object) -> str:
    """A class label in one spelling, in which True is 1 and False is 0."""
    text = fold(label.decode(errors="replace") if isinstance(label, bytes) else label)
    return {"true": "1", "false": "0"}.get(text, text)


def _public_answer(method: Callable[[Batch], Any], rows: Batch) -> Cells:
    """The method's answer for a copy of the owner's own rows, as a matrix."""
    answer = method(clone(rows))
    if hasattr(answer, "detach"):
        answer = answer.detach().cpu()
    return np.asarray(answer).reshape(rows.shape[0], -1)
