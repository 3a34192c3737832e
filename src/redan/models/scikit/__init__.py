"""scikit-learn estimators, as people fit them: alone, in pipelines, searched, calibrated or voting."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_outlier_detector
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from redan.core.arrays import Bools
from redan.core.errors import InputError, first_line
from redan.models.classes import class_notes, malicious_classes
from redan.models.detector import Detector, Options
from redan.models.forms import Lowered
from redan.models.load import as_detector
from redan.models.scikit.feed import Feed, silence
from redan.models.scikit.kinds import BOOSTERS, SEARCHES, Ask, chain, kind, library
from redan.models.scikit.layout import Layout
from redan.models.scikit.lowering import lower
from redan.models.scikit.scaled import reviewed
from redan.models.scikit.transformers import SELECTORS
from redan.models.scikit.twin import packs, twin
from redan.models.scikit.verdict import hard_vote, respond, verdict

# Not so RobustScaler, for one: it silently leaves sparse rows uncentred.
_SPARSE_ALIKE = {
    *SELECTORS,
    *("Pipeline", "FeatureUnion", "ColumnTransformer", "FrozenEstimator", "_CalibratedClassifier"),
    *("MaxAbsScaler", "StandardScaler", "SimpleImputer", "Binarizer", "Normalizer", "TfidfTransformer"),
    *("TruncatedSVD", "GaussianRandomProjection", "SparseRandomProjection", "OneClassSVM"),
}


def adapt(model: Any, options: Options) -> Detector:
    flagged, notes = _classes(model, options)
    if kind(model) == "Pipeline" and kind(model.steps[0][1]) == "DictVectorizer":
        return _after_vectorizer(model, options)
    probability, threshold = verdict(model, flagged)
    if options.threshold is not None and not probability and hasattr(model, "predict_proba"):
        probability, threshold = True, None
    layers = chain(model)
    if library(layers[-1]) in BOOSTERS and all(kind(layer) in SEARCHES for layer in layers[:-1]):
        # A search only passes the call on, and a booster's own adapter knows its categorical columns.
        return replace(as_detector(layers[-1], options), description=_describe(model))
    seen: list[Any] = []
    assumed: list[str] = []
    quiet = twin(model, options, seen, assumed)
    notes += tuple(dict.fromkeys(assumed))
    layout, description = Layout.of(model, seen, options), _describe(model)
    # A lone estimator does nothing with its columns' names but check them, and a frame is slow to make.
    alone = bool(kind(model)) and all(hasattr(part, "tree_") for part in seen[1:]) and not layout.text
    if alone and quiet is not model:
        vars(quiet).pop("feature_names_in_", None)
    framed = layout.fitted is not None and not alone
    answer = partial(respond, quiet, flagged=flagged, probability=probability, core=layers[-1])
    takes_sparse = not framed and _takes_sparse(seen)
    searches = any("_fit_X" in vars(part) for part in seen)
    feed = Feed(answer, layout, description, framed, takes_sparse, not alone, takes_sparse and searches)

    @cache
    def lowered() -> Lowered:
        with silence():
            return lower(model, layout.columns(), Ask(flagged, probability, options))

    if hard_vote(layers[-1]):
        notes += ("The model's score is the share of its voters that flag a row.",)
    elif not probability and hasattr(model, "predict_proba"):
        notes += (
            "The model's score is its decision value, which its `predict` follows, not its probability.",
        )
    detector = Detector(description, feed, lowered, threshold, probability, layout.names, layout.width, notes)
    detector = replace(detector, source=model)
    if "xgboost" in map(library, seen) and any(kind(part).endswith("Scaler") for part in seen):
        return reviewed(detector, options, partial(adapt, model))
    return detector


def _after_vectorizer(model: Any, options: Options) -> Detector:
    """A pipeline that takes a dict for each row is the rest of it, on the columns that the keys name."""
    vectorizer, rest = model[0], model[1:]
    if vectorizer.sparse and not all(kind(step) in SELECTORS for _, step in rest.steps[:-1]):
        raise InputError(
            "The model transforms a DictVectorizer's sparse rows further. Audit `model[1:]` on "
            "`model[0].transform(rows)`, from Python."
        )
    zeros = options.zeros or ("missing" if vectorizer.sparse else "value")
    dtype = np.float32 if vectorizer.dtype == np.float32 else np.float64
    detector = adapt(rest, replace(options, zeros=zeros).with_data(dtype=dtype, categories={}))
    return replace(detector, names=tuple(map(str, vectorizer.feature_names_)))


def _classes(model: Any, options: Options) -> tuple[Bools, tuple[str, ...]]:
    """Which of the model's classes are malicious, once it is known to be a fitted classifier."""
    name = type(model).__name__
    try:
        if hasattr(model, "fit"):
            check_is_fitted(model)
        core = chain(model)[-1]
    except NotFittedError as error:
        raise InputError(f"The model ({name}) is not fitted. Call its `fit` first.") from error
    except AttributeError as error:
        raise InputError(
            f"The model ({name}) holds no fitted estimator: {first_line(error)}. Fit it, with refit=True."
        ) from error
    scores = hard_vote(core) or hasattr(model, "predict_proba") or hasattr(model, "decision_function")
    if scores and is_outlier_detector(model):
        note = (
            "The model detects outliers. Its score is minus its decision value: an outlier counts as flagged."
        )
        return np.array([True, False]), (note,)
    if not scores or not hasattr(model, "classes_"):
        what = "gives no scores" if is_classifier(model) else "is not a classifier"
        raise InputError(
            f"The model ({name}) {what}. Pass a fitted classifier that has `predict_proba` or "
            "`decision_function`, or a function from a batch of rows to scores."
        )
    binarizer = getattr(core, "_label_binarizer", getattr(core, "label_binarizer_", None))
    if np.ndim(model.classes_[0]) or str(getattr(binarizer, "y_type_", "")).startswith("multilabel"):
        raise InputError(
            f"The model ({name}) gives several labels a row. Pass a function that gives one score."
        )
    if (
        hasattr(core, "support_vectors_")
        and len(model.classes_) > 2
        and core.decision_function_shape == "ovo"
    ):
        raise InputError(
            f"The model ({name}) scores pairs of classes. Set its decision_function_shape to 'ovr'."
        )
    flagged = malicious_classes(model.classes_, options)
    return flagged, class_notes(model.classes_, flagged)


def _takes_sparse(seen: list[Any]) -> bool:
    """Whether sparse rows are sure to get the scores of dense ones, but for the rounding of a sum."""
    boosters = {library(part) for part in seen} & BOOSTERS
    own = [part for part in seen if library(part) not in BOOSTERS]
    if not all(kind(part) in _SPARSE_ALIKE or (kind(part) and hasattr(part, "classes_")) for part in own):
        return False
    # Which of several equally near neighbours is taken depends on how the distances are worked out.
    if any(not sparse.issparse(part._fit_X) for part in own if "_fit_X" in vars(part)):
        return False
    # A scaler divides dense rows and multiplies sparse ones, and a tree can tell the results apart.
    stepped = boosters or any({"tree_", "n_estimators", "_fit_X"} & {*vars(part)} for part in own)
    if stepped and any(kind(part).endswith("Scaler") for part in own):
        return False
    return not ("xgboost" in boosters and packs(own))


def _describe(model: Any) -> str:
    layers = chain(model)
    core, size = layers[-1], ""
    name = type(core).__name__
    members: Any = getattr(core, "estimators_", getattr(core, "_predictors", ()))
    if "GradientBoosting" in name and len(members):
        size = f", {len(members) * len(members[0]):,} trees"
    elif len(members):
        size = f", {len(members):,} {'trees' if hasattr(members[0], 'tree_') else 'members'}"
    elif hasattr(core, "intercepts_") and len(core.intercepts_) > 1:
        size = ", " + "-".join(str(len(bias)) for bias in core.intercepts_[:-1])
    return f"{name}{size}" + (f", in a {type(model).__name__}" if len(layers) > 1 else "")
