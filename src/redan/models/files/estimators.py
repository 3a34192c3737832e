"""Vetting the estimators in an untrusted file, before native code indexes their arrays unchecked.

Vetting fails closed: a fitted estimator that lacks something which the checks read is refused.
"""

import numpy as np
from scipy import sparse
from sklearn import ensemble, neighbors, svm
from sklearn.tree import BaseDecisionTree

from redan.core import limits
from redan.core.errors import InputError
from redan.models.detector import NotLowerable
from redan.models.libraries.lightgbm._compat import MODEL_TEXT
from redan.models.libraries.lightgbm.text import ModelText
from redan.models.libraries.scikit import _compat
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.ensembles import histogram_tree
from redan.models.libraries.scikit.kinds import is_neighbours
from redan.models.libraries.xgboost.document import BoosterDocument
from redan.models.trees import Nodes, Tree, need

# Each booster's class, and the attribute under which its saved form is stored.
BOOSTERS = {"xgboost.core.Booster": "handle", "lightgbm.basic.Booster": MODEL_TEXT}
_SCORING_METHODS = ("auto", "predict", "predict_proba", "decision_function")
_GRADIENT_BOOSTING = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
_HISTOGRAM_BOOSTING = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
_LIBSVM = (svm.SVC, svm.NuSVC, svm.SVR, svm.NuSVR, svm.OneClassSVM)
_SEARCH_INDEXES = {"kd_tree": neighbors.KDTree, "ball_tree": neighbors.BallTree}
# A categorical split of histogram boosting is a set of 256 bits, in words of 32.
_WORDS_IN_A_SET = 8


def make_safe(model: Estimator) -> None:
    """Vet every part of a freshly loaded model, and build the parts that were held back."""
    try:
        parts = _all_parts(model)
        native_tree = _compat.native_tree_class()
        limits.TREES.check(sum(isinstance(part, native_tree) for part in parts), "The model")
        for part in sorted(parts, key=_vetting_order):
            _vet(part)
    except NotLowerable as reason:
        raise InputError(
            f"Redan cannot check that the model is safe to run: {reason}. Save it with this version of "
            "scikit-learn, or load it yourself and audit it from Python."
        ) from reason


def _vetting_order(part: object) -> int:
    """Other parts are rebuilt from sparse matrices, and vetting histogram boosting runs its preprocessor."""
    if sparse.issparse(part):
        return 0
    return 2 if isinstance(part, _HISTOGRAM_BOOSTING) else 1


def _all_parts(model: object) -> list[object]:
    """Every object that the model holds, each before one that holds it."""
    pending = [model]
    seen = {id(model)}
    parts = []
    while pending:
        part = pending.pop()
        parts.append(part)
        for child in _children(part):
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
    return parts[::-1]


def _children(part: object) -> list[object]:
    if isinstance(part, np.ndarray):
        return list(part.flat) if part.dtype == object else []
    if isinstance(part, list | tuple | set):
        return list(part)
    if isinstance(part, dict):
        return list(part.values())
    return [] if isinstance(part, type) else list(getattr(part, "__dict__", {}).values())


def _vet(part: Estimator) -> None:
    state = {} if isinstance(part, type) else getattr(part, "__dict__", {})
    # The file gets to choose neither how many processes start, nor any method to call by name.
    if "n_jobs" in state:
        part.n_jobs = None
    for name in state.keys() & {"stack_method_", "response_method"}:
        methods = [state[name]] if isinstance(state[name], str) else state[name]
        need(all(type(method) is str and method in _SCORING_METHODS for method in methods), "method names")
    if sparse.issparse(part):
        part.check_format(full_check=True)
    elif f"{type(part).__module__}.{type(part).__name__}" in BOOSTERS:
        _load_booster(part)
    elif not _may_be_fitted(state):
        return
    elif isinstance(part, BaseDecisionTree):
        _vet_tree(part.tree_, part.n_features_in_)
    elif isinstance(part, _GRADIENT_BOOSTING):
        _vet_gradient_boosting(part)
    elif isinstance(part, _HISTOGRAM_BOOSTING):
        _vet_histogram_boosting(part)
    elif isinstance(part, _LIBSVM):
        _vet_machine(part)
    elif is_neighbours(part):
        _rebuild_neighbours(part)


def _may_be_fitted(state: dict[str, object]) -> bool:
    """Whether an estimator has any of the attributes by which scikit-learn lets it predict."""
    private = (_compat.tree_predictors, _compat.training_rows, _compat.dual_coefficients)
    return any(name.endswith("_") for name in state) or any(attribute.name in state for attribute in private)


def _vet_tree(tree: Estimator, width: int) -> None:
    need(isinstance(tree, _compat.native_tree_class()) and 0 < tree.node_count <= tree.capacity, "trees")
    left, right = tree.children_left, tree.children_right
    need((left >= -1).all() and tree.max_n_classes > 0, "trees")
    unused = np.zeros(len(left))
    Nodes.of([Tree(tree.feature, unused, unused, left, right, unused)]).vet(width)


def _vet_gradient_boosting(model: Estimator) -> None:
    stages = model.estimators_
    need(stages.ndim == 2 and stages.shape[1] == model.n_trees_per_iteration_, "stages")
    for stage in stages.flat:
        need(isinstance(stage, BaseDecisionTree) and stage.n_features_in_ == model.n_features_in_, "stages")
        need(isinstance(stage.tree_, _compat.native_tree_class()), "stages")


def _vet_histogram_boosting(model: Estimator) -> None:
    predictors = [predictor for stage in _compat.tree_predictors(model) for predictor in stage]
    limits.TREES.check(len(predictors), "The model")
    width = model.n_features_in_
    is_categorical = _compat.bin_mapper(model).is_categorical_
    need(len(is_categorical) == width, "columns")
    preprocessor = _compat.category_preprocessor(model)
    if preprocessor is not None:
        # The trees read the preprocessor's output, and only its declared size says how wide that is.
        need(preprocessor.transform(np.full((1, width), np.nan)).shape[1] == width, "columns")
    for predictor in predictors:
        nodes, sets = predictor.nodes, predictor.raw_left_cat_bitsets
        Nodes.of([histogram_tree(nodes)]).vet(width)
        on_set = (nodes["is_leaf"] == 0) & (nodes["is_categorical"] != 0)
        need(sets.shape[1:] == (_WORDS_IN_A_SET,), "categories")
        need((nodes["bitset_idx"][on_set] < len(sets)).all(), "categories")
        need(is_categorical[nodes["feature_idx"][on_set]].all(), "categories")


def _vet_machine(model: Estimator) -> None:
    if model.kernel == "precomputed":
        raise InputError("The model takes a precomputed kernel, not rows of features. Pass a function.")
    vectors, width = model.support_vectors_.shape
    counts = _compat.support_counts(model)
    dual = _compat.dual_coefficients(model)
    classes = len(counts)
    pairs = classes * (classes - 1) // 2
    need(classes > 1 and width == model.n_features_in_ and model.support_.shape == (vectors,), "vectors")
    need(dual.shape == (classes - 1, vectors) and _compat.intercepts(model).shape == (pairs,), "weights")
    need(not _compat.fitted_on_sparse(model) or len(dual.data) == (classes - 1) * vectors, "weights")
    need(not hasattr(model, "classes_") or (counts.sum() == vectors and (counts >= 0).all()), "vectors")
    need(len(_compat.platt_slopes(model)) == len(_compat.platt_shifts(model)) in (0, pairs), "probabilities")


def _rebuild_neighbours(model: Estimator) -> None:
    """A stored search index is never loaded. It is built again from the training rows."""
    rows = _compat.training_rows(model)
    need(rows.shape == (model.n_samples_fit_, model.n_features_in_), "rows")
    if hasattr(model, "classes_"):
        labels = _compat.training_classes(model)
        need(labels.shape == rows.shape[:1], "labels")
        need(0 <= labels.min() <= labels.max() < len(model.classes_), "labels")
    if index_class := _SEARCH_INDEXES.get(_compat.index_method(model)):
        index = index_class(rows, model.leaf_size, model.effective_metric_, **model.effective_metric_params_)
        setattr(model, _compat.search_index.name, index)


def _load_booster(booster: Estimator) -> None:
    """Load an XGBoost or LightGBM booster from its saved form, once that has been vetted."""
    saved = booster.__dict__.pop("saved")
    best_iteration = booster.__dict__.pop("best")
    if isinstance(saved, str):
        booster.__init__(model_str="".join(ModelText.read(saved).vetted()))
        booster.best_iteration = int(best_iteration)
        return
    document = BoosterDocument(BoosterDocument.parse(bytes(saved)).root["Model"])
    if document.categories:
        raise InputError("Its XGBoost model has categorical columns. Save that with save_model instead.")
    booster.__init__(model_file=document.vetted())
    booster.feature_names = document.names and list(document.names)
    booster.set_attr(**document.attributes)
