"""A shallow copy of a model that prints nothing, and scores on one thread so as to add in one order."""

import copy

from sklearn.base import BaseEstimator

from redan.models.libraries.scikit import _compat
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.kinds import BOOSTERS, library

_QUIET_SETTINGS = {"n_jobs": None, "verbose": 0}
# The attributes in which wrappers keep the fitted models that they call.
_HOLDERS = (
    *("steps", "transformers_", "transformer_list", "estimator", "estimator_", "estimators_"),
    *("best_estimator_", "final_estimator_", "calibrated_classifiers_", _compat.category_preprocessor.name),
)


def scoring_copy(model: Estimator, jobs: int) -> tuple[Estimator, list[Estimator]]:
    """The copy, which shares the fitted arrays, and all the estimators that the model is made of."""
    parts: list[Estimator] = []
    return _copy(model, jobs, parts), parts


def _copy(thing: Estimator, jobs: int, parts: list[Estimator]) -> Estimator:
    if type(thing) in (list, tuple):
        return type(thing)(_copy(item, jobs, parts) for item in thing)
    if not isinstance(thing, BaseEstimator) and library(thing) not in {"sklearn", *BOOSTERS}:
        return thing
    parts.append(thing)
    if library(thing) == "xgboost" and hasattr(thing, "set_params"):
        return copy.deepcopy(thing).set_params(n_jobs=jobs, device="cpu")
    if library(thing) in BOOSTERS or hasattr(thing, "tree_"):
        return thing
    # scikit-learn's own `__getstate__` and `__setstate__` are slow, and may warn.
    duplicate = object.__new__(type(thing)) if library(thing) == "sklearn" else copy.copy(thing)
    state = vars(thing)
    vars(duplicate).update(state | {name: value for name, value in _QUIET_SETTINGS.items() if name in state})
    # Beside fitted models, `estimator` is only their unfitted pattern.
    has_fitted_models = any(name.endswith("_") for name in state)
    for name in _HOLDERS:
        if name in state and not (name == "estimator" and has_fitted_models):
            vars(duplicate)[name] = _copy(state[name], jobs, parts)
    return duplicate


def on_arrays(transformer: Estimator) -> Estimator:
    """A copy of a fitted transformer that takes and gives arrays."""
    duplicate = copy.copy(transformer)
    # `set_output` writes to a dict, which the copy would otherwise share with the user's model.
    vars(duplicate).update(
        {name: dict(held) for name, held in vars(transformer).items() if type(held) is dict}
    )
    vars(duplicate).pop("feature_names_in_", None)
    return duplicate.set_output(transform="default")
