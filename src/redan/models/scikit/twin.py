"""A shallow twin of a model that scores on one thread, to add in one order, and prints nothing."""

import copy
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from redan.core.arrays import to_csr
from redan.models.detector import Options
from redan.models.load import as_detector
from redan.models.scikit.kinds import BOOSTERS, Ask, library

_QUIET = {"n_jobs": None, "verbose": 0}
# The attributes in which wrappers keep the fitted models that they call.
_HOLDERS = (
    *("steps", "transformers_", "transformer_list", "estimator", "estimator_", "estimators_"),
    *("best_estimator_", "final_estimator_", "calibrated_classifiers_", "_preprocessor"),
)


def twin(thing: Any, options: Options, seen: list[Any], notes: list[str]) -> Any:
    """A copy that shares the fitted arrays. It adds its estimators to `seen`, and assumptions to `notes`."""
    if type(thing) in (list, tuple):
        return type(thing)(twin(item, options, seen, notes) for item in thing)
    if library(thing) in BOOSTERS:
        seen.append(thing)
        if library(thing) != "xgboost" or not hasattr(thing, "classes_"):
            return thing
        booster = Booster(thing, options, packs(seen))
        notes += () if booster.encoded else booster.zeros_notes()
        return booster
    if not isinstance(thing, BaseEstimator) and library(thing) != "sklearn":
        return thing
    seen.append(thing)
    if hasattr(thing, "tree_"):
        return thing
    made = object.__new__(type(thing)) if library(thing) == "sklearn" else copy.copy(thing)
    state = vars(thing)
    vars(made).update(state | {name: value for name, value in _QUIET.items() if name in state})
    # Beside fitted models, `estimator` is only their unfitted pattern.
    fitted = any(name.endswith("_") for name in state)
    for name in _HOLDERS:
        if name in state and not (name == "estimator" and fitted):
            vars(made)[name] = twin(state[name], options, seen, notes)
    return made


def packs(parts: list[Any]) -> bool:
    """Whether any of these transformers can make sparse columns of dense ones."""
    return any(
        getattr(part, "sparse_output", False) or getattr(part, "sparse_output_", False) for part in parts
    )


class Booster(ClassifierMixin, BaseEstimator):
    """Stands for an XGBoost model, to which a zero is a value or a missing cell by how it was fitted."""

    def __init__(self, model: Any, options: Options, encoded: bool) -> None:
        # Sparse rows that an encoder has made were sparse when the model was fitted, too.
        self.encoded = encoded
        self.model, self.options, self.classes_ = model, options, np.asarray(model.classes_)
        self.detectors: dict[tuple[int, bool], Any] = {}

    def fit(self, X: Any, y: Any) -> None:
        raise NotImplementedError("it stands for a fitted model")

    def detector(self, column: int, packed: bool = False) -> Any:
        if (column, packed) not in self.detectors:
            ask = Ask(np.arange(len(self.classes_)) == column, True, self.options)
            self.detectors[column, packed] = as_detector(self.model, ask.for_member(self.model, packed))
        return self.detectors[column, packed]

    def zeros_notes(self) -> list[str]:
        return [note for note in self.detector(1).notes if note.startswith("XGBoost")]

    def predict_proba(self, X: Any) -> Any:
        packed = self.encoded and hasattr(X, "tocsr")
        try:
            rows = to_csr(X) if hasattr(X, "tocsr") else np.asarray(X, np.float64)
        except (TypeError, ValueError):
            return self.model.predict_proba(X)
        if len(self.classes_) > 2:
            columns = [self.detector(k, packed).score(rows) for k in range(len(self.classes_))]
            return np.column_stack(columns).astype(np.float32)
        second = self.detector(1, packed).score(rows).astype(np.float32)
        return np.column_stack([1 - second, second])

    def predict(self, X: Any) -> Any:
        return self.classes_[self.predict_proba(X).argmax(axis=1)]
