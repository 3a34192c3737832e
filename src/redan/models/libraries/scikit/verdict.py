"""Which score a model's own `predict` follows, and at what threshold."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from sklearn.base import RegressorMixin, is_regressor

from redan.core.arrays import Bools, Floats
from redan.core.errors import InputError
from redan.models import classes
from redan.models.containers import Batch
from redan.models.detector import NotLowerable, Options
from redan.models.libraries.scikit import _compat, boosters, kinds
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.kinds import chain, is_hard_vote, library, sklearn_name
from redan.models.trees import just_below

# Their `predict` takes the class with the largest probability.
_BY_PROBABILITY = {
    *kinds.TREES,
    *kinds.FORESTS,
    *("BaggingClassifier", "CalibratedClassifierCV", "KNeighborsClassifier", "VotingClassifier"),
}
# Their `predict` follows their decision values, with which any probabilities of two classes rise.
_BY_DECISION = {*kinds.LINEAR, *kinds.GRADIENT_BOOSTING, "AdaBoostClassifier"}
# Their `predict` takes the largest of the values whose softmax is their probabilities.
_BY_SOFTMAX = {
    *("MLPClassifier", "QuadraticDiscriminantAnalysis"),
    *("BernoulliNB", "CategoricalNB", "ComplementNB", "GaussianNB", "MultinomialNB"),
}
# These give the second class at a tie, where all others give the first.
_TIE_GOES_UP = {*kinds.MACHINES, "GradientBoostingClassifier"}


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How a model's answers become a score, and which scores its `predict` flags."""

    # For each class, whether it is malicious.
    malicious: Bools
    # Whether the score comes from probabilities (or the shares of a hard vote), or from decision values.
    from_probabilities: bool
    # For more than two classes, which `classes.top_class_*` score is made of the probabilities.
    top_class: Literal["share", "vote"] | None = None
    threshold: float | None
    # How `predict` relates to the score.
    #   largest: it takes the class with the largest probability.
    #   threshold: it applies the threshold, perhaps to a value that is rounded in another way.
    #   unknown: it must be asked about every row.
    rule: Literal["largest", "threshold", "unknown"]
    # The method that gives its decision values. A regressor has only those, and no threshold.
    method: Literal["decision_function", "predict"] = "decision_function"

    @property
    def is_probability(self) -> bool:
        return self.from_probabilities and self.top_class != "vote"

    def scores(self, model: Estimator, rows: Batch, *, follow_predict: bool) -> Floats:
        """The scores from the model's own methods. `follow_predict` settles near ties as `predict` does."""
        malicious = self.malicious
        if not self.from_probabilities:
            values = np.asarray(getattr(model, self.method)(rows), np.float64)
            if len(malicious) == 2 and values.size != len(values):
                raise InputError(
                    "The model gives several numbers a row. Pass a function that gives one score."
                )
            if len(malicious) > 2:
                return classes.top_class_gap(values, malicious)
            return values.ravel() if malicious[1] else -values.ravel()
        final = chain(model)[-1]
        probabilities = _vote_shares(model, final, rows) if is_hard_vote(final) else model.predict_proba(rows)
        if self.top_class:
            top_class_score = classes.top_class_vote if self.top_class == "vote" else classes.top_class_share
            return top_class_score(probabilities, malicious)
        total = classes.malicious_share(probabilities, malicious)
        if follow_predict and self.rule == "largest" and self.threshold is not None:
            return classes.match_verdicts(total, malicious[np.argmax(probabilities, axis=1)], self.threshold)
        return total


def verdict_of(model: Estimator, malicious: Bools, options: Options) -> Scoring:
    """The score to use under these options."""
    own = own_verdict(model, malicious)
    if classes.follows_predict(options):
        return own
    # A threshold of the user's applies to a probability wherever there is one. That of --fpr applies to the
    # decision values of two classes, where `predict` follows those.
    wants_probability = options.threshold is not None or len(malicious) > 2
    from_probabilities = own.from_probabilities or (wants_probability and hasattr(model, "predict_proba"))
    same_score = (
        from_probabilities == own.from_probabilities and len(malicious) == 2 and own.rule != "unknown"
    )
    threshold = own.threshold if same_score else None
    return replace(own, from_probabilities=from_probabilities, top_class=None, threshold=threshold)


def own_verdict(model: Estimator, malicious: Bools) -> Scoring:
    """The score that `predict` follows. The outermost wrapper with a rule of its own decides."""
    layers = chain(model)
    final = layers[-1]
    if is_regressor(model) or isinstance(final, RegressorMixin):
        return Scoring(
            malicious=malicious, from_probabilities=False, threshold=None, rule="threshold", method="predict"
        )
    if len(malicious) > 2:
        return _top_class_verdict(model, final, malicious)
    # libsvm fits its probabilities apart, and they can contradict `predict`.
    from_probabilities = is_hard_vote(final) or (
        hasattr(model, "predict_proba") and not hasattr(final, "support_vectors_")
    )
    tie = 0.5 if from_probabilities else 0.0
    usual = Scoring(
        malicious=malicious,
        from_probabilities=from_probabilities,
        threshold=classes.own_threshold(malicious, tie),
        rule="threshold",
    )
    for layer in layers:
        if sklearn_name(layer) in kinds.THRESHOLDS:
            return _chosen_threshold(layer, usual)
        if sklearn_name(layer) == "OneVsRestClassifier":
            # It prefers its member's decision values, and passes over that member's own `predict`.
            if hasattr(layer, "decision_function") and sklearn_name(final) not in _BY_DECISION:
                return replace(
                    usual, from_probabilities=False, threshold=classes.own_threshold(malicious, 0.0)
                )
            return usual
    if sklearn_name(final) == "StackingClassifier":
        return own_verdict(final.final_estimator_, malicious)
    if sklearn_name(final) in _TIE_GOES_UP:
        # The mask is inverted so that a tie goes to the second class, and not to the first.
        return replace(usual, threshold=classes.own_threshold(~malicious, tie))
    if sklearn_name(final) in _BY_PROBABILITY:
        return replace(usual, rule="largest")
    if sklearn_name(final) in {*_BY_DECISION, *_BY_SOFTMAX, "IsolationForest"}:
        return usual
    if library(final) in kinds.BOOSTERS and (cut := boosters.probability_cut(final)) is not None:
        return replace(usual, threshold=classes.own_threshold(malicious, cut if malicious[1] else 1 - cut))
    return replace(usual, threshold=tie, rule="unknown")


def _top_class_verdict(model: Estimator, final: Estimator, malicious: Bools) -> Scoring:
    name = sklearn_name(final)
    is_linear_one_vs_rest = (
        name == "OneVsRestClassifier" and sklearn_name(final.estimators_[0]) in kinds.LINEAR
    )
    if name in _BY_DECISION or is_linear_one_vs_rest:
        return Scoring(malicious=malicious, from_probabilities=False, threshold=0.0, rule="threshold")
    is_booster = library(final) in kinds.BOOSTERS and boosters.probability_cut(final) is not None
    is_smooth = name == "CalibratedClassifierCV" and final.method in kinds.SMOOTH_CALIBRATION
    if (name in _BY_PROBABILITY and not is_smooth) or (is_booster and boosters.is_one_vs_rest(final)):
        return Scoring(
            malicious=malicious, from_probabilities=True, top_class="vote", threshold=0.0, rule="largest"
        )
    if hasattr(final, "support_vectors_") or not hasattr(model, "predict_proba"):
        return Scoring(malicious=malicious, from_probabilities=False, threshold=0.0, rule="unknown")
    is_softmax = is_booster or is_smooth or name in _BY_SOFTMAX
    return Scoring(
        malicious=malicious,
        from_probabilities=True,
        top_class="share",
        threshold=0.5,
        rule="threshold" if is_softmax else "unknown",
    )


def _chosen_threshold(model: Estimator, usual: Scoring) -> Scoring:
    """A threshold classifier gives its positive label to a score at or above its threshold."""
    method = model.response_method
    from_probabilities = method == "predict_proba" or (method == "auto" and hasattr(model, "predict_proba"))
    if sklearn_name(model) == "FixedThresholdClassifier":
        label, cut = model.pos_label, model.threshold
        if cut == "auto":
            cut = 0.5 if from_probabilities else 0.0
    else:
        try:
            label, cut = _compat.tuned_positive_label(model), model.best_threshold_
        except NotLowerable:
            return replace(usual, rule="unknown")
    if usual.malicious[-1 if label is None else list(model.classes_).index(label)]:
        threshold = float(just_below(cut))
    else:
        threshold = 1 - float(cut) if from_probabilities else -float(cut)
    return replace(usual, from_probabilities=from_probabilities, threshold=threshold)


def _vote_shares(model: Estimator, vote: Estimator, rows: Batch) -> Floats:
    """Rows by classes: the weighted share of a hard vote's members that predict each class."""
    choices = np.asarray(_choices(model, rows), np.int64)
    weights = vote_weights(vote)
    totals = np.zeros((len(choices), len(vote.classes_)))
    # Added voter by voter, as the library does.
    for choice, weight in zip(choices.T, weights, strict=True):
        totals[np.arange(len(choices)), choice] += weight
    return totals / weights.sum()


def _choices(model: Estimator, rows: Batch) -> Batch:
    """The class that each voter predicts, from a hard vote that may be inside wrappers."""
    layers = chain(model)
    for layer in layers:
        for step in kinds.transformers_of(layer):
            rows = step.transform(rows)
    return layers[-1].transform(rows)


def vote_weights(model: Estimator) -> Floats:
    """The weight of each voter that has not been dropped."""
    if model.weights is None:
        return np.ones(len(model.estimators_))
    pairs = zip(model.estimators, model.weights, strict=True)
    return np.array([weight for (_, voter), weight in pairs if voter != "drop"], np.float64)
