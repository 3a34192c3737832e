"""Recognising scikit-learn's own classes, and looking through the wrappers that only pass a call on."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from redan.core.arrays import Bools
from redan.models.detector import Options

SEARCHES = {"GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV"}
THRESHOLDS = {"FixedThresholdClassifier", "TunedThresholdClassifierCV"}
BOOSTERS = {"xgboost", "lightgbm", "catboost"}


def library(thing: Any) -> str:
    return str(type(thing).__module__).partition(".")[0]


def kind(model: Any) -> str:
    """The name of the model's class if it is exactly one of scikit-learn's, with no method replaced.

    A subclass may agree with its parent on every audited row and differ on an edited one.
    """
    own = type(model)
    if library(model) != "sklearn" or any(callable(getattr(own, name, None)) for name in vars(model)):
        return ""
    return own.__name__


def stages(pipeline: Any) -> list[Any]:
    """A pipeline's steps that do something at prediction time."""
    return [step for _, step in pipeline.steps if step is not None and not isinstance(step, str)]


def delegate(model: Any) -> Any:
    """The estimator whose scores a wrapper returns as its own; None for any other model."""
    name = kind(model)
    if name == "Pipeline":
        return model.steps[-1][1]
    if name in SEARCHES:
        return model.best_estimator_
    if name == "FrozenEstimator":
        return model.estimator
    if name in THRESHOLDS:
        return getattr(model, "estimator_", model.estimator)
    if name == "OneVsRestClassifier" and len(model.estimators_) == 1:
        return model.estimators_[0]
    return None


def chain(model: Any) -> list[Any]:
    """The model, then each delegate in turn."""
    inner = delegate(model)
    return [model] if inner is None else [model, *chain(inner)]


@dataclass(frozen=True)
class Ask:
    """Which answer of a classifier is wanted."""

    # For each of its classes, whether it counts as malicious.
    flagged: Bools
    # Those classes' total probability, or else the decision value, signed so that they are positive.
    probability: bool
    options: Options

    def for_member(self, model: Any, packed: bool) -> Options:
        """Options for another library's model inside a wrapper; `packed` where it is given sparse rows."""
        labels = np.array([str(label) for label in model.classes_])
        return replace(
            self.options.with_data(names=(), categories={}, dtype=np.float64),
            malicious=tuple(labels[self.flagged].tolist()),
            benign=tuple(labels[~self.flagged].tolist()),
            zeros=self.options.zeros or ("missing" if packed else None),
        )

    def by(self, probability: bool) -> Self:
        return replace(self, probability=probability)
