"""Recognising scikit-learn's own classes, and looking through the wrappers that only pass a call on."""

from dataclasses import dataclass

import numpy as np

from redan.core.arrays import Bools, Floats
from redan.models.detector import Options
from redan.models.libraries.scikit._compat import Estimator

SEARCHES = {"GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV"}
THRESHOLDS = {"FixedThresholdClassifier", "TunedThresholdClassifierCV"}
ELIMINATORS = {"RFE", "RFECV"}
SELECTORS = {
    *("GenericUnivariateSelect", "SelectFdr", "SelectFpr", "SelectFwe", "SelectKBest", "SelectPercentile"),
    *("SelectFromModel", "SequentialFeatureSelector", "VarianceThreshold", *ELIMINATORS),
}
SOFTMAX_LINEAR = {"LogisticRegression", "LogisticRegressionCV", "LinearDiscriminantAnalysis"}
LINEAR = {
    *SOFTMAX_LINEAR,
    *("LinearSVC", "SGDClassifier", "Perceptron", "PassiveAggressiveClassifier"),
    *("RidgeClassifier", "RidgeClassifierCV"),
}
LINEAR_REGRESSORS = {
    *("LinearRegression", "Ridge", "RidgeCV", "Lasso", "LassoCV", "ElasticNet", "ElasticNetCV"),
    *("BayesianRidge", "HuberRegressor", "SGDRegressor", "LinearSVR"),
}
TREES = {"DecisionTreeClassifier", "ExtraTreeClassifier", "DecisionTreeRegressor", "ExtraTreeRegressor"}
FORESTS = {"RandomForestClassifier", "ExtraTreesClassifier", "RandomForestRegressor", "ExtraTreesRegressor"}
GRADIENT_BOOSTING = {"GradientBoostingClassifier", "HistGradientBoostingClassifier"}
MACHINES = {"SVC", "NuSVC", "OneClassSVM", "SVR", "NuSVR"}
# The libraries whose classifiers may stand inside scikit-learn's wrappers.
BOOSTERS = {"xgboost", "lightgbm", "catboost"}
# imbalanced-learn's classes, and those of scikit-learn from which they differ only in how they are fitted.
_RESAMPLING = {
    "Pipeline": "Pipeline",
    "BalancedRandomForestClassifier": "RandomForestClassifier",
    "BalancedBaggingClassifier": "BaggingClassifier",
    "EasyEnsembleClassifier": "BaggingClassifier",
    "RUSBoostClassifier": "AdaBoostClassifier",
}

# The methods of calibration whose probabilities are positive, and so are the softmax of their logarithms.
SMOOTH_CALIBRATION = ("sigmoid", "temperature")


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """Which of a classifier's answers is to be lowered."""

    # For each class, whether it is malicious.
    malicious: Bools
    # The malicious classes' total probability, or else the decision value, signed to rise towards them.
    probability: bool
    # In place of that total, the top-class score (see `redan.models.classes`).
    top_class: bool = False
    # In place of that total, `probabilities @ signs`: the lead of one class over another.
    signs: Floats | None = None
    options: Options

    @property
    def class_weights(self) -> Floats:
        return self.malicious.astype(np.float64) if self.signs is None else self.signs


def library(thing: object) -> str:
    """The top-level module of an object's class."""
    return str(type(thing).__module__).partition(".")[0]


def sklearn_name(model: Estimator) -> str:
    """The name of the model's class if it is exactly one of scikit-learn's, with no method replaced.

    Anything else gives "": a subclass may agree with its parent on every audited row and differ on an
    edited one. imbalanced-learn's pipeline and ensembles count as scikit-learn's: see `_RESAMPLING`.
    """
    model_class = type(model)
    own_name = model_class.__name__
    name = {"sklearn": own_name, "imblearn": _RESAMPLING.get(own_name)}.get(library(model))
    if not name or any(callable(getattr(model_class, attribute, None)) for attribute in vars(model)):
        return ""
    return name


def stages(pipeline: Estimator) -> list[Estimator]:
    """A pipeline's steps that do something at prediction time."""
    steps = [step for _, step in pipeline.steps if step is not None and not isinstance(step, str)]
    if library(pipeline) == "imblearn":
        return [step for step in steps if not hasattr(step, "fit_resample")]
    return steps


def delegate(model: Estimator) -> Estimator | None:
    """The estimator whose scores a wrapper returns as its own; None for any other model."""
    name = sklearn_name(model)
    if name == "Pipeline":
        return model.steps[-1][1]
    if name in SEARCHES:
        return model.best_estimator_
    if name in ELIMINATORS:
        return model.estimator_
    if name == "FrozenEstimator":
        return model.estimator
    if name in THRESHOLDS:
        return getattr(model, "estimator_", model.estimator)
    if name == "OneVsRestClassifier" and len(model.estimators_) == 1:
        return model.estimators_[0]
    return None


def chain(model: Estimator) -> list[Estimator]:
    """The model, then each delegate in turn. The last is called its final estimator."""
    inner = delegate(model)
    return [model] if inner is None else [model, *chain(inner)]


def without_samplers(model: Estimator) -> Estimator:
    """The last step of a pipeline whose other steps do nothing at prediction time. Any other model stays."""
    return model.steps[-1][1] if sklearn_name(model) == "Pipeline" and len(stages(model)) == 1 else model


def transformers_of(model: Estimator) -> list[Estimator]:
    """The steps that a wrapper applies to the rows before its delegate gets them."""
    if sklearn_name(model) == "Pipeline":
        return stages(model)[:-1]
    return [model] if sklearn_name(model) in ELIMINATORS else []


def is_hard_vote(model: Estimator) -> bool:
    return sklearn_name(model) == "VotingClassifier" and model.voting == "hard"


def is_neighbours(model: Estimator) -> bool:
    return hasattr(type(model), "kneighbors") or hasattr(type(model), "radius_neighbors")


def is_scaler(model: Estimator) -> bool:
    return sklearn_name(model).endswith("Scaler")


def is_stepwise(model: Estimator) -> bool:
    """Whether its answer jumps, so that it can tell apart cells that differ by a rounding."""
    has_trees = bool({"tree_", "n_estimators"} & vars(model).keys()) or "GradientBoosting" in sklearn_name(
        model
    )
    return has_trees or library(model) in BOOSTERS or is_neighbours(model)


def runs_user_code(model: Estimator) -> bool:
    if sklearn_name(model) == "FunctionTransformer":
        return model.func is not None
    return not sklearn_name(model) and library(model) not in {*BOOSTERS, "imblearn"}
