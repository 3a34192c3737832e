"""Lowering decision trees, and the forests and boosted sums that are made of them."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from redan.core.arrays import Floats, Ints
from redan.models.classes import TIE_BREAK, lower_top_class, softmax, total_probability
from redan.models.detector import NotLowerable
from redan.models.forms import DOUBLE, Forest, Link, Lowered, Step
from redan.models.libraries.scikit import _compat
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.kinds import FORESTS, TREES, OutputSpec, sklearn_name, without_samplers
from redan.models.libraries.scikit.sums import class_score
from redan.models.trees import Nodes, Tree, float32_at_most

# Builds a boosted forest from a weight for each output that counts, a bias, and the slack of that bias.
_ForestBuilder = Callable[[dict[int, float], float, float], Forest]
# The library sums each class over the trees, and Redan each tree over the classes. This link changes nothing,
# and its error covers the difference.
_MEAN_LINK = Link((Step("affine"),))
# Shares that are multiples of one part in this many add up without rounding.
_EXACT_PARTS = 1024
# A generous bound on the relative error that one class's starting logit brings to a difference of two.
_BASELINE_ERROR = 1e-10


def tree_nodes(
    estimators: Sequence[Estimator], values: Sequence[Floats], columns: Sequence[Ints] | None = None
) -> Nodes:
    """The trees' nodes, with these values. `columns` are each tree's own, where it has only some."""
    trees = []
    for position, (estimator, value) in enumerate(zip(estimators, values, strict=True)):
        tree = estimator.tree_
        feature = (
            tree.feature if columns is None else np.asarray(columns[position])[np.maximum(tree.feature, 0)]
        )
        trees.append(
            Tree(
                feature,
                tree.threshold,
                tree.missing_go_to_left,
                tree.children_left,
                tree.children_right,
                value,
            )
        )
    nodes = Nodes.of(trees)
    # Rows are cast to float32 and then compared with a float64 threshold.
    inner = nodes.left >= 0
    nodes.threshold[inner] = float32_at_most(nodes.threshold[inner])
    return nodes


def _outputs(estimator: Estimator) -> Floats:
    """Nodes by classes: each node's class shares, or a regression tree's one value."""
    if sklearn_name(estimator) not in TREES:
        raise NotLowerable(f"it holds a {type(estimator).__name__} where Redan expects a tree")
    return estimator.tree_.value[:, 0]


def trees_of(model: Estimator) -> Sequence[Estimator]:
    return [model] if sklearn_name(model) in TREES else list(map(without_samplers, model.estimators_))


def _node_scores(tree: Estimator, spec: OutputSpec, classes: Ints | slice = slice(None)) -> Floats:
    """What each node adds to the score. `classes` are those for which the tree has a column."""
    if hasattr(tree, "classes_"):
        return _outputs(tree) @ spec.class_weights[classes]
    return _outputs(tree)[:, 0] * (1.0 if spec.malicious[1] else -1.0)


def forest(model: Estimator, spec: OutputSpec) -> Lowered:
    trees = trees_of(model)
    nodes = tree_nodes(trees, [_node_scores(tree, spec) for tree in trees])
    return Lowered(nodes.forest(model.n_features_in_, weights=1 / len(trees)), _MEAN_LINK)


def bagged_trees(model: Estimator, spec: OutputSpec) -> Lowered:
    trees = trees_of(model)
    # A tree that drew no row of some class has no column for it.
    values = [_node_scores(tree, spec, np.array(getattr(tree, "classes_", ()), np.int64)) for tree in trees]
    nodes = tree_nodes(trees, values, model.estimators_features_)
    return Lowered(nodes.forest(model.n_features_in_, weights=1 / model.n_estimators), _MEAN_LINK)


def has_discrete_votes(model: Estimator) -> bool:
    """Whether two classes' probabilities are always either equal, or further apart than any tie-break."""
    if sklearn_name(model) not in {*TREES, *FORESTS, "BaggingClassifier"}:
        return False
    trees = trees_of(model)
    if any(sklearn_name(tree) not in TREES for tree in trees):
        return False
    leaves = [_outputs(tree)[tree.tree_.children_left < 0] for tree in trees]
    widest_tie_break = 2 * len(model.classes_) * TIE_BREAK
    if len(trees) == 1:
        gaps = np.diff(np.sort(leaves[0], axis=1), axis=1)
        return bool(((gaps == 0) | (gaps > widest_tie_break)).all())
    adds_exactly = all((shares * _EXACT_PARTS % 1 == 0).all() for shares in leaves)
    return adds_exactly and 1 / (_EXACT_PARTS * len(trees)) > widest_tie_break


def _boosted_score(spec: OutputSpec, baseline: Floats, build: _ForestBuilder) -> Lowered:
    """A boosted model's score, given each output's starting logit."""
    if len(spec.malicious) == 2:
        sign = 1.0 if spec.malicious[1] else -1.0
        form = build({0: sign}, sign * baseline[0], 0.0)
        return softmax([form]) if spec.probability else Lowered(form)

    def form_of(signs: Floats) -> Forest:
        outputs = {int(signs.argmax()): 1.0, int(signs.argmin()): -1.0}
        return build(outputs, float(baseline @ signs), _BASELINE_ERROR * np.abs(baseline).max())

    return (
        total_probability(form_of, spec.malicious)
        if spec.probability
        else lower_top_class(form_of, spec.malicious)
    )


def gradient_boosting(model: Estimator, spec: OutputSpec) -> Lowered:
    start = sklearn_name(model.init_)
    is_constant = start == "DummyRegressor" or (
        start == "DummyClassifier" and model.init_.strategy == "prior"
    )
    if model.init_ != "zero" and not is_constant:
        raise NotLowerable("its boosting starts from another model")
    width = model.n_features_in_

    def build(outputs: dict[int, float], bias: float, error: float) -> Forest:
        trees = model.estimators_[:, list(outputs)].ravel()
        nodes = tree_nodes(trees, [_outputs(tree)[:, 0] for tree in trees])
        weights = np.tile(list(outputs.values()), len(model.estimators_)) * model.learning_rate
        return nodes.forest(width, bias=bias, extra_slack=error, weights=weights)

    baseline = _compat.initial_raw_prediction(model)(np.zeros((1, width), np.float32))[0]
    lowered = _boosted_score(spec, baseline, build)
    if model.loss == "exponential" and spec.probability:
        return Lowered(lowered.form, Link((Step("sigmoid", 2.0),), lowered.link.error))
    return lowered


def histogram_boosting(model: Estimator, spec: OutputSpec) -> Lowered:
    """A model of the columns after the model's own encoder, which numbers each category from 0."""
    if model.loss in ("poisson", "gamma"):
        raise NotLowerable("its output is an exponential")
    stages = _compat.tree_predictors(model)

    def build(outputs: dict[int, float], bias: float, error: float) -> Forest:
        predictors = [stage[output] for stage in stages for output in outputs]
        nodes = Nodes.of(histogram_tree(predictor.nodes) for predictor in predictors)
        sets = {}
        for root, predictor in zip(nodes.roots, predictors, strict=True):
            for node in np.flatnonzero(predictor.nodes["is_categorical"] & ~predictor.nodes["is_leaf"]):
                words = predictor.raw_left_cat_bitsets[predictor.nodes["bitset_idx"][node]]
                codes = np.flatnonzero((words[:, None] >> np.arange(32)) & 1)
                sets[root + node] = (codes, codes)
        weights = np.tile(list(outputs.values()), len(stages))
        return nodes.on_sets(sets).forest(model.n_features_in_, bias=bias, extra_slack=error, weights=weights)

    return _boosted_score(spec, _compat.baseline_prediction(model).ravel(), build)


def histogram_tree(nodes: NDArray[np.void]) -> Tree:
    """One of histogram boosting's record arrays as a tree, apart from its categorical splits."""
    return Tree(
        feature=nodes["feature_idx"],
        threshold=nodes["num_threshold"],
        missing_left=nodes["missing_go_to_left"],
        left=np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64)),
        right=nodes["right"],
        value=nodes["value"],
    )


def adaboost(model: Estimator, spec: OutputSpec) -> Lowered:
    """SAMME: a tree adds its share of the weight to its own class, and takes as much from the others."""
    trees = trees_of(model)
    others = len(spec.malicious) - 1
    votes = [np.searchsorted(model.classes_, tree.classes_)[_outputs(tree).argmax(axis=1)] for tree in trees]
    weights = model.estimator_weights_[: len(trees)] / model.estimator_weights_.sum() * (1 + 1 / others)
    # The library adds a term for every tree, even where it cancels in the difference of two classes.
    error = 4 * (len(trees) + 8) * DOUBLE

    def form_of(signs: Floats) -> Forest:
        nodes = tree_nodes(trees, [signs[vote] / (others if spec.probability else 1) for vote in votes])
        return nodes.forest(model.n_features_in_, weights=weights, extra_slack=error)

    return class_score(form_of, spec)


def isolation_forest(model: Estimator, spec: OutputSpec) -> Lowered:
    """Minus the decision value: 2 ** -(mean path length, over that of a random tree), plus the offset."""
    trees = model.estimators_
    lengths = zip(_compat.node_depths(model), _compat.leaf_path_lengths(model), strict=True)
    # The trees know their own columns only where each was given some of them.
    columns = model.estimators_features_ if _compat.features_per_tree(model) != model.n_features_in_ else None
    nodes = tree_nodes(trees, [1.0 - (depth + beyond) for depth, beyond in lengths], columns)
    random_total = len(trees) * _compat.average_path_length()([model.max_samples_])[0]
    if random_total == 0:
        raise NotLowerable("its trees were each fitted on one row")
    steps = Step("exp", float(np.log(2))), Step("affine", shift=float(model.offset_))
    return Lowered(nodes.forest(model.n_features_in_, weights=1 / random_total), Link(steps))
