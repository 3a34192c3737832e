"""Decision trees, and the forests and boosted sums made of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from redan.core.arrays import Floats
from redan.models.classes import softmax, sole_benign
from redan.models.detector import NotLowerable
from redan.models.forms import Forest, Link, Lowered, Step
from redan.models.scikit.kinds import Ask, kind
from redan.models.trees import Nodes, Tree, float32_at_most

TREES = {"DecisionTreeClassifier", "ExtraTreeClassifier"}
FORESTS = {"RandomForestClassifier", "ExtraTreesClassifier"}


def _nodes(estimators: Sequence[Any], leaves: Callable[[Any], Floats], columns: Any = None) -> Nodes:
    """The trees' nodes. `leaves` makes one value a node of a `tree_`; `columns` are each tree's own."""
    trees = []
    for k, estimator in enumerate(estimators):
        if kind(estimator) not in {*TREES, "DecisionTreeRegressor", "ExtraTreeRegressor"}:
            raise NotLowerable(f"it holds a {type(estimator).__name__} where Redan expects a tree")
        tree = estimator.tree_
        feature = tree.feature if columns is None else np.asarray(columns[k])[np.maximum(tree.feature, 0)]
        sides = tree.children_left, tree.children_right
        trees.append(Tree(feature, tree.threshold, tree.missing_go_to_left, *sides, leaves(tree)))
    nodes = Nodes.of(trees)
    # Rows are cast to float32 and then compared with a float64 threshold.
    inner = nodes.left >= 0
    nodes.threshold[inner] = float32_at_most(nodes.threshold[inner])
    return nodes


def forest(model: Any, ask: Ask) -> Lowered:
    estimators = model.estimators_ if kind(model) in FORESTS else [model]
    nodes = _nodes(estimators, lambda tree: tree.value[:, 0, ask.flagged].sum(axis=1))
    # The library sums each class over the trees, and Redan each tree over the classes.
    return Lowered(nodes.forest(model.n_features_in_, weights=1 / len(estimators)), Link((Step("affine"),)))


def boosted(ask: Ask, baseline: Floats, build: Callable[[dict[int, float], float, float], Forest]) -> Lowered:
    """A boosted model's score. `build` makes a forest of a weight for each output, a bias and its slack."""
    if len(ask.flagged) == 2:
        sign = 1.0 if ask.flagged[1] else -1.0
        form = build({0: sign}, sign * baseline[0], 0.0)
        return softmax([form]) if ask.probability else Lowered(form)
    if not ask.probability:
        raise NotLowerable("its decision values for more than two classes are recalibrated or thresholded")
    benign, error = sole_benign(ask.flagged), 1e-10 * np.abs(baseline).max()
    flagged = np.flatnonzero(ask.flagged).tolist()
    return softmax([build({k: 1.0, benign: -1.0}, baseline[k] - baseline[benign], error) for k in flagged])


def gradient_boosting(model: Any, ask: Ask) -> Lowered:
    if model.init_ != "zero" and not (
        kind(model.init_) == "DummyClassifier" and model.init_.strategy == "prior"
    ):
        raise NotLowerable("its boosting starts from another model")
    width = model.n_features_in_

    def build(outputs: dict[int, float], bias: float, error: float) -> Forest:
        nodes = _nodes(model.estimators_[:, list(outputs)].ravel(), lambda tree: tree.value[:, 0, 0])
        weights = np.tile(list(outputs.values()), len(model.estimators_)) * model.learning_rate
        return nodes.forest(width, bias, extra_slack=error, weights=weights)

    lowered = boosted(ask, model._raw_predict_init(np.zeros((1, width), np.float32))[0], build)
    if model.loss == "exponential" and ask.probability:
        return Lowered(lowered.form, Link((Step("sigmoid", 2.0),), lowered.link.error))
    return lowered


def histogram_boosting(model: Any, ask: Ask) -> Lowered:
    """A model of the columns after the model's own encoder, which numbers each category from 0."""

    def build(outputs: dict[int, float], bias: float, error: float) -> Forest:
        predictors = [stage[k] for stage in model._predictors for k in outputs]
        nodes = Nodes.of(histogram_tree(predictor.nodes) for predictor in predictors)
        sets = {}
        for root, predictor in zip(nodes.roots, predictors, strict=True):
            for node in np.flatnonzero(predictor.nodes["is_categorical"] & ~predictor.nodes["is_leaf"]):
                bits = predictor.raw_left_cat_bitsets[predictor.nodes["bitset_idx"][node]]
                codes = np.flatnonzero((bits[:, None] >> np.arange(32)) & 1)
                sets[root + node] = (codes, codes)
        weights = np.tile(list(outputs.values()), len(model._predictors))
        return nodes.on_sets(sets).forest(model.n_features_in_, bias, extra_slack=error, weights=weights)

    return boosted(ask, model._baseline_prediction.ravel(), build)


def histogram_tree(nodes: Any) -> Tree:
    left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64))
    split = nodes["feature_idx"], nodes["num_threshold"], nodes["missing_go_to_left"]
    return Tree(*split, left, nodes["right"], nodes["value"])


def adaboost(model: Any, ask: Ask) -> Lowered:
    if len(ask.flagged) > 2:
        raise NotLowerable("it is AdaBoost with more than two classes")
    nodes = _nodes(
        model.estimators_, lambda tree: np.where(ask.flagged[tree.value[:, 0].argmax(axis=1)], 2, -2)
    )
    weights = model.estimator_weights_[: len(model.estimators_)] / model.estimator_weights_.sum()
    form = nodes.forest(model.n_features_in_, weights=weights)
    return softmax([form]) if ask.probability else Lowered(form)


def bagged_trees(model: Any, ask: Ask) -> Lowered:
    # A tree that drew no row of some class has no column for it.
    classes = iter([tree.classes_.astype(np.int64) for tree in model.estimators_])
    nodes = _nodes(
        model.estimators_,
        lambda tree: tree.value[:, 0, ask.flagged[next(classes)]].sum(axis=1),
        model.estimators_features_,
    )
    return Lowered(
        nodes.forest(model.n_features_in_, weights=1 / model.n_estimators), Link((Step("affine"),))
    )


def isolation_forest(model: Any, ask: Ask) -> Lowered:
    """Minus the decision value: 2 ** -(mean path length, over that of a random tree) plus the offset."""
    from sklearn.ensemble._iforest import _average_path_length

    lengths = iter(zip(model._decision_path_lengths, model._average_path_length_per_tree, strict=True))
    # The trees know their own columns only where each was given some of them.
    columns = model.estimators_features_ if model._max_features != model.n_features_in_ else None
    nodes = _nodes(model.estimators_, lambda _: 1.0 - np.add(*next(lengths)), columns)
    usual = len(model.estimators_) * _average_path_length([model._max_samples])[0]
    if usual == 0:
        raise NotLowerable("its trees were each fitted on one row")
    steps = Step("exp", float(np.log(2))), Step("affine", shift=float(model.offset_))
    return Lowered(nodes.forest(model.n_features_in_, weights=1 / usual), Link(steps))
