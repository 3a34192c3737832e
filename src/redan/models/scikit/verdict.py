"""Which score a model's own `predict` follows, and at what threshold."""

from typing import Any

import numpy as np

from redan.core.arrays import Bools, Floats
from redan.models.classes import flagged_share, own_threshold
from redan.models.scikit.kinds import BOOSTERS, THRESHOLDS, chain, kind, library
from redan.models.trees import below

# These give the second class at a tie, where all others give the first.
_TIE_GOES_UP = {"SVC", "NuSVC", "GradientBoostingClassifier", "OneClassSVM"}


def hard_vote(model: Any) -> bool:
    return kind(model) == "VotingClassifier" and model.voting == "hard"


def verdict(model: Any, flagged: Bools) -> tuple[bool, float | None]:
    """Whether the score is a probability, and the threshold above which `predict` flags a row."""
    layers = chain(model)
    core = layers[-1]
    # libsvm fits its probabilities apart, and they can contradict `predict`.
    probability = hard_vote(core) or (
        hasattr(model, "predict_proba") and not hasattr(core, "support_vectors_")
    )
    tie = 0.5 if probability else 0.0
    for layer in layers:
        if kind(layer) in THRESHOLDS:
            return _chosen(layer, flagged)
        if kind(layer) == "OneVsRestClassifier":
            return probability, own_threshold(flagged, tie)
    if len(flagged) > 2 or not _predicts_as_usual(core):
        return probability, None
    if any(parent.__name__ in _TIE_GOES_UP for parent in type(core).__mro__):
        return probability, own_threshold(~flagged, tie)
    return probability, own_threshold(flagged, tie)


def _predicts_as_usual(model: Any) -> bool:
    """Whether `predict` is known to take the class with the highest score."""
    if kind(model) == "StackingClassifier":
        return all(map(_predicts_as_usual, chain(model.final_estimator_)))
    author = str(getattr(getattr(model, "predict", None), "__module__", "")).partition(".")[0]
    if author != "sklearn":
        return author in BOOSTERS and library(model) == author
    return kind(model) not in THRESHOLDS and not hasattr(model, "steps") and not hasattr(model, "cv_results_")


def _chosen(model: Any, flagged: Bools) -> tuple[bool, float]:
    """A threshold classifier gives its positive label to a score at or above the threshold."""
    method = model.response_method
    probability = method == "predict_proba" or (method == "auto" and hasattr(model, "predict_proba"))
    if kind(model) == "FixedThresholdClassifier":
        label, cut = model.pos_label, model.threshold
        cut = (0.5 if probability else 0.0) if cut == "auto" else cut
    else:
        label, cut = model._curve_scorer._get_pos_label(), model.best_threshold_
    if flagged[-1 if label is None else list(model.classes_).index(label)]:
        return probability, float(below(cut))
    return probability, (1.0 if probability else 0.0) - float(cut)


def respond(model: Any, X: Any, flagged: Bools, probability: bool, core: Any) -> Floats:
    """The scores, from the model's own methods. `core` is the last of its `chain`."""
    if hard_vote(core):
        votes = flagged[np.asarray(model.transform(X), np.int64)]
        weights = vote_weights(core)
        return (votes * weights).sum(axis=1) / weights.sum()
    if probability:
        return flagged_share(model.predict_proba(X), flagged)
    values = np.asarray(model.decision_function(X), np.float64)
    if len(flagged) > 2:
        return values[:, flagged].max(axis=1) - values[:, ~flagged].max(axis=1)
    return values.ravel() if flagged[1] else -values.ravel()


def vote_weights(model: Any) -> Floats:
    weights = model._weights_not_none
    return np.ones(len(model.estimators_)) if weights is None else np.asarray(weights, np.float64)
