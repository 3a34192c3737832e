"""Adapters for black boxes: plain functions, and objects of libraries that Redan does not know.

Redan can only call them, so they have no lowered form. They get rows in the user's own container and types.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix, blocks
from redan.core.errors import InputError, first_line, listing
from redan.data.labels import MALICIOUS, fold, plain_classes
from redan.models.classes import class_notes, flagged_share, follows_predict, malicious_classes
from redan.models.containers import Batch, Cells, typed_batches
from redan.models.detector import Detector, NotLowerable, Options, PublicInterface
from redan.models.verdicts import follow_verdicts

# The methods that make an object a model, the most informative first.
SCORING_METHODS = ("predict_proba", "decision_function", "predict")
_BINARY = (0, 1)


def unlowerable(reason: str) -> Callable[[], NoReturn]:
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
        lower=unlowerable("it is a function, whose workings Redan cannot see"),
        threshold=None,
        public=PublicInterface(verdicts=None, scores=public_scores),
    )


def from_object(model: Any, options: Options) -> Detector:
    """Any object with `predict_proba`, `decision_function` or `predict`.

    Unless the user gives a threshold, a row is flagged if and only if `predict` says so, whatever rule
    that applies to the scores. An object with nothing but `predict` and no `classes_` may be a regressor,
    so numbers from it are taken as scores.
    """
    name = type(model).__name__
    fitted_names = getattr(model, "feature_names_in_", None)
    # The features of a table with text columns are not the columns of its frame.
    names = None if fitted_names is None or options.data.categories else tuple(map(str, fitted_names))
    caller = _Caller(name, options, names or options.data.names)
    reader = _ObjectReader.of(model, caller, options)
    return Detector(
        name,
        score=caller.scorer(reader.score_batch),
        lower=unlowerable(f"Redan does not know the workings of {name}"),
        threshold=reader.threshold,
        probability=reader.probability,
        names=names,
        notes=class_notes(reader.labels, reader.malicious),
        public=PublicInterface(
            verdicts=reader.public_verdicts if reader.has_verdicts or reader.follows_largest_class else None,
            scores=reader.public_scores,
            columns=names,
        ),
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
                    scores[block][positions] = score_batch(batch)
            return scores

        return score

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


@dataclass(frozen=True)
class _ObjectReader:
    """Reads scores and verdicts from an object's methods."""

    model: Any
    caller: _Caller
    options: Options
    # The first of SCORING_METHODS that it has.
    method: str
    labels: tuple[object, ...]
    malicious: Bools

    @classmethod
    def of(cls, model: Any, caller: _Caller, options: Options) -> "_ObjectReader":
        method = next(name for name in SCORING_METHODS if hasattr(model, name))
        labels = tuple(getattr(model, "classes_", _BINARY))
        return cls(model, caller, options, method, labels, malicious_classes(labels, options))

    @property
    def probability(self) -> bool:
        return self.method != "decision_function"

    @property
    def has_verdicts(self) -> bool:
        """Whether it has a `predict` that is known to give classes."""
        if self.method == "predict":
            return hasattr(self.model, "classes_")
        return hasattr(self.model, "predict")

    @property
    def follows_largest_class(self) -> bool:
        """Whether its verdict is the largest of more than two scores, for lack of a `predict`."""
        return len(self.labels) > 2 and not self.has_verdicts

    @property
    def threshold(self) -> float | None:
        if not follows_predict(self.options) or not (self.has_verdicts or self.follows_largest_class):
            return None
        return 0.5 if self.probability else 0.0

    def score_batch(self, batch: Batch) -> Floats:
        if self.method == "predict":
            answer = self._predict(batch)
            are_scores = not self.has_verdicts and answer.dtype.kind in "biuf"
            return (answer if are_scores else self._flagged(answer)).astype(np.float64)
        widths = (1, 2) if len(self.labels) == 2 else (len(self.labels),)
        answer = self.caller.ask(getattr(self.model, self.method), _copy(batch), widths, np.float64)
        scores = self._malicious_score(answer)
        if self.threshold is None:
            return scores
        if self.follows_largest_class:
            flagged = self.malicious[answer.argmax(axis=1)]
        else:
            flagged = self._flagged(self._predict(batch))
        return follow_verdicts(scores, flagged, self.threshold)

    def _predict(self, batch: Batch) -> Cells:
        return self.caller.ask(self.model.predict, batch, widths=(1,))[:, 0]

    def _malicious_score(self, answer: Floats) -> Floats:
        if answer.shape[1] == 1:
            # A single column belongs to the second class.
            if self.malicious[1]:
                return answer[:, 0]
            return 1 - answer[:, 0] if self.probability else -answer[:, 0]
        if self.probability:
            return flagged_share(answer, self.malicious)
        return answer[:, self.malicious].max(axis=1) - answer[:, ~self.malicious].max(axis=1)

    def _flagged(self, predictions: Cells) -> Bools:
        comparable = predictions.astype(str) if predictions.dtype == object else predictions
        distinct, index = np.unique(comparable, return_inverse=True)
        return np.array([self._is_malicious(label) for label in distinct])[index]

    def _is_malicious(self, prediction: object) -> bool:
        """What an answer of `predict` means: by the model's classes, the user's options, or the word."""
        text = _label_text(prediction)
        known = dict(zip(map(_label_text, self.labels), self.malicious.tolist(), strict=True))
        if text in known:
            return known[text]
        if text in map(fold, self.options.malicious):
            return True
        # Outlier detectors call an outlier -1, and classifiers the benign class.
        if text != "-1" and (plain := plain_classes([text], attack_names=False)):
            return plain[text] == MALICIOUS
        if text in map(fold, self.options.benign):
            return False
        raise InputError(
            f"The `predict` of the model ({self.caller.name}) gave {str(prediction)!r}, which is none of its "
            f"classes ({listing(self.labels)}). Set its `classes_`, in the order of its scores, "
            "or give --threshold to go by its scores alone."
        )

    def public_verdicts(self, rows: Batch) -> Bools:
        if self.follows_largest_class:
            return self.malicious[_public_answer(getattr(self.model, self.method), rows).argmax(axis=1)]
        predictions = _public_answer(self.model.predict, rows)[:, 0].tolist()
        meanings = {label: self._is_malicious(label) for label in set(predictions)}
        return np.array([meanings[label] for label in predictions])

    def public_scores(self, rows: Batch) -> Floats:
        answer = _public_answer(getattr(self.model, self.method), rows)
        if self.method == "predict":
            are_classes = self.has_verdicts or answer.dtype.kind not in "biuf"
            return (self.public_verdicts(rows) if are_classes else answer[:, 0]).astype(np.float64)
        answer = answer.astype(np.float64)
        if answer.shape[1] == 1:
            answer = np.hstack([1 - answer if self.probability else np.zeros_like(answer), answer])
        malicious, benign = answer[:, self.malicious], answer[:, ~self.malicious]
        return malicious.sum(axis=1) if self.probability else malicious.max(axis=1) - benign.max(axis=1)


def _label_text(label: object) -> str:
    """A class label in one spelling, in which True is 1 and False is 0."""
    text = fold(label.decode(errors="replace") if isinstance(label, bytes) else label)
    return {"true": "1", "false": "0"}.get(text, text)


def _copy(rows: Batch) -> Batch:
    """A copy, for code that may write to the rows that it is given."""
    return rows.clone() if hasattr(rows, "clone") else rows.copy()


def _public_answer(method: Callable[[Batch], Any], rows: Batch) -> Cells:
    """The method's answer for a copy of the owner's own rows, as a matrix."""
    answer = method(_copy(rows))
    if hasattr(answer, "detach"):
        answer = answer.detach().cpu()
    return np.asarray(answer).reshape(rows.shape[0], -1)
