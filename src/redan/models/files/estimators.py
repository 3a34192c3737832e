"""Vetting estimators built from a file's word, before native code indexes their arrays unchecked."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn import ensemble, neighbors
from sklearn.svm._base import BaseLibSVM
from sklearn.tree import BaseDecisionTree
from sklearn.tree._tree import Tree as NativeTree

from redan.core import limits
from redan.core.errors import InputError
from redan.models.trees import Nodes, Tree, need

# Each booster's class, and the attribute under which its saved form is stored.
BOOSTERS = {"xgboost.core.Booster": "handle", "lightgbm.basic.Booster": "_handle"}
_METHODS = ("auto", "predict", "predict_proba", "decision_function")
_STAGED = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
_BINNED = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)


def make_safe(model: Any) -> None:
    """Vet every part of a freshly loaded model, and build the parts that were held back."""
    pending, seen, parts = [model], {id(model)}, []
    while pending:
        parts.append(part := pending.pop())
        for child in _inside(part):
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
    limits.TREES.check(sum(isinstance(part, NativeTree) for part in parts), "The model")
    # Other parts are rebuilt from sparse matrices, and vetting a histogram booster runs its preprocessor.
    parts.reverse()
    for part in sorted(parts, key=lambda part: isinstance(part, _BINNED) - sparse.issparse(part)):
        _vet(part)


def _inside(part: Any) -> list[Any]:
    if isinstance(part, np.ndarray):
        return list(part.flat) if part.dtype == object else []
    if isinstance(part, list | tuple | set):
        return list(part)
    if isinstance(part, dict):
        return list(part.values())
    return [] if isinstance(part, type) else list(getattr(part, "__dict__", {}).values())


def _vet(part: Any) -> None:
    settings = {} if isinstance(part, type) else getattr(part, "__dict__", {})
    # The file gets to choose neither how many processes start, nor any method to call by name.
    if "n_jobs" in settings:
        part.n_jobs = None
    for name in settings.keys() & {"stack_method_", "response_method"}:
        methods = [settings[name]] if isinstance(settings[name], str) else settings[name]
        need(all(type(method) is str and method in _METHODS for method in methods), "method names")
    if sparse.issparse(part):
        part.check_format(full_check=True)
    elif f"{type(part).__module__}.{type(part).__name__}" in BOOSTERS:
        _load_booster(part)
    elif isinstance(part, BaseDecisionTree) and hasattr(part, "tree_"):
        _vet_tree(part.tree_, part.n_features_in_)
    elif isinstance(part, _STAGED) and hasattr(part, "estimators_"):
        stages = part.estimators_
        need(stages.ndim == 2 and stages.shape[1] == part.n_trees_per_iteration_, "stages")
        for stage in stages.flat:
            need(
                isinstance(stage, BaseDecisionTree) and stage.n_features_in_ == part.n_features_in_, "stages"
            )
            need(isinstance(stage.tree_, NativeTree), "stages")
    elif isinstance(part, _BINNED) and hasattr(part, "_predictors"):
        _vet_binned(part)
    elif isinstance(part, BaseLibSVM) and hasattr(part, "support_"):
        _vet_machine(part)
    elif hasattr(part, "_fit_X") and hasattr(part, "_fit_method"):
        _rebuild_neighbours(part)


def _vet_tree(tree: Any, width: int) -> None:
    need(isinstance(tree, NativeTree) and 0 < tree.node_count <= tree.capacity, "trees")
    left, right = tree.children_left, tree.children_right
    need((left >= -1).all() and tree.max_n_classes > 0, "trees")
    Nodes.of([Tree(tree.feature, tree.threshold, left < 0, left, right, tree.threshold)]).vet(width)


def _vet_binned(model: Any) -> None:
    predictors = [predictor for stage in model._predictors for predictor in stage]
    limits.TREES.check(len(predictors), "The model")
    width = model.n_features_in_
    need(len(model._bin_mapper.is_categorical_) == width, "columns")
    if model._preprocessor is not None:
        # The trees read the preprocessor's output, and only its declared size says how wide that is.
        need(model._preprocessor.transform(np.full((1, width), np.nan)).shape[1] == width, "columns")
    for predictor in predictors:
        nodes = predictor.nodes
        inner = nodes["is_leaf"] == 0
        left = np.where(inner, nodes["left"].astype(np.int64), -1)
        tree = Tree(nodes["feature_idx"], nodes["num_threshold"], inner, left, nodes["right"], nodes["value"])
        Nodes.of([tree]).vet(width)
        sets, on_set = predictor.raw_left_cat_bitsets, inner & (nodes["is_categorical"] != 0)
        need(sets.shape[1:] == (8,) and (nodes["bitset_idx"][on_set] < len(sets)).all(), "categories")
        need(model._bin_mapper.is_categorical_[nodes["feature_idx"][on_set]].all(), "categories")


def _vet_machine(model: Any) -> None:
    if model.kernel == "precomputed":
        raise InputError("The model takes a precomputed kernel, not rows of features. Pass a function.")
    (vectors, width), counts = model.support_vectors_.shape, model._n_support
    classes = len(counts)
    pairs = classes * (classes - 1) // 2
    need(classes > 1 and width == model.n_features_in_ and model.support_.shape == (vectors,), "vectors")
    need(model._dual_coef_.shape == (classes - 1, vectors) and model._intercept_.shape == (pairs,), "weights")
    need(not model._sparse or len(model._dual_coef_.data) == (classes - 1) * vectors, "weights")
    need(not hasattr(model, "classes_") or (counts.sum() == vectors and (counts >= 0).all()), "vectors")
    need(len(model._probA) == len(model._probB) in (0, pairs), "probabilities")


def _rebuild_neighbours(model: Any) -> None:
    rows = model._fit_X
    need(rows.shape == (model.n_samples_fit_, model.n_features_in_), "rows")
    if hasattr(model, "classes_"):
        labels = model._y
        need(
            labels.shape == rows.shape[:1] and 0 <= labels.min() <= labels.max() < len(model.classes_),
            "labels",
        )
    if kind := {"kd_tree": neighbors.KDTree, "ball_tree": neighbors.BallTree}.get(model._fit_method):
        model._tree = kind(rows, model.leaf_size, model.effective_metric_, **model.effective_metric_params_)


def _load_booster(booster: Any) -> None:
    saved, best = vars(booster).pop("saved"), vars(booster).pop("best")
    if isinstance(saved, str):
        from redan.models.lightgbm.text import Text

        booster.__init__(model_str=Text.read(saved).vetted())
        booster.best_iteration = int(best)
        return
    from redan.models.xgboost import Document, read

    document = Document(read(bytes(saved)).root["Model"])
    if document.categories:
        raise InputError("Its XGBoost model has categorical columns. Save that with save_model instead.")
    booster.__init__(model_file=document.vetted())
    booster.feature_names = list(document.learner.get("feature_names", ())) or None
    booster.set_attr(**document.learner.get("attributes", {}))
