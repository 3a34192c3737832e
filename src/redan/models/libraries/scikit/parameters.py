"""A scikit-learn model's weights and trees, as its own attributes hold them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Matrix, to_csr, to_dense
from redan.models.libraries.scikit import _compat, kinds
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.ensembles import histogram_tree, tree_nodes
from redan.models.libraries.scikit.scorer import Scorer, silence
from redan.models.libraries.scikit.scoring_copy import scoring_copy
from redan.models.parameters import FinalStep, LibraryParameters, StoredTrees
from redan.models.trees import Nodes


def parameters_of(model: Estimator, scorer: Scorer) -> LibraryParameters:
    common = partial(LibraryParameters, fitted_with_missing_cells=partial(_fitted_with_missing_cells, model))
    if len(kinds.chain(model)) > 1:
        return common(final_step=partial(_final_step, model, scorer))
    return common(arrays=partial(_arrays, model), trees=partial(_trees, model))


def _fitted_with_missing_cells(model: Estimator) -> bool | None:
    """Whether a split sends them to its smaller child, which is never the default. None without trees."""
    # For each tree, by node: its training rows, its children, and whether a missing cell goes left.
    trees = []
    for part in scoring_copy(model, jobs=1)[1]:
        if tree := getattr(part, "tree_", None):
            trees.append(
                (tree.n_node_samples, tree.children_left, tree.children_right, tree.missing_go_to_left)
            )
        elif kinds.sklearn_name(part) == "HistGradientBoostingClassifier":
            for predictor in np.ravel(_compat.tree_predictors(part)):
                trees.append(
                    tuple(predictor.nodes[key] for key in ("count", "left", "right", "missing_go_to_left"))
                )
    for rows, left, right, missing_left in trees:
        splits = left > 0
        if np.any((rows[left] > rows[right])[splits] != missing_left[splits]):
            return True
    return False if trees else None


def _arrays(model: Estimator) -> dict[str, Floats]:
    if hasattr(model, "coefs_"):
        return {f"coefs_[{k}]": weights for k, weights in enumerate(model.coefs_)}
    return {name: getattr(model, name) for name in ("coef_", "dual_coef_") if hasattr(model, name)}


def _trees(model: Estimator) -> list[StoredTrees]:
    def stored(members: Sequence[Estimator], output: int, gain: float = 1, divisor: int = 1) -> StoredTrees:
        nodes = tree_nodes(members, [member.tree_.value[:, 0, output] for member in members])
        return StoredTrees(nodes, gain, divisor, casts_to_float32=True)

    name = kinds.sklearn_name(model)
    if name == "HistGradientBoostingClassifier":
        trees = (histogram_tree(stage[0].nodes) for stage in _compat.tree_predictors(model))
        return StoredTrees(Nodes.of(trees)).either_sign()
    if name == "GradientBoostingClassifier":
        return stored(model.estimators_[:, 0], 0, gain=model.learning_rate).either_sign()
    if name in kinds.TREES | kinds.FORESTS and len(model.classes_) == 2:
        members = getattr(model, "estimators_", [model])
        return [stored(members, output, divisor=len(members)) for output in (1, 0)]
    return []


def _final_step(model: Estimator, scorer: Scorer, X: Matrix, names: Sequence[str] | None) -> FinalStep:
    layers = kinds.chain(model)
    layout = scorer.layout
    steps = [step for layer in layers for step in kinds.transformers_of(layer)]
    if steps:
        dtype = layout.common_type(layout.float_dtypes)
        if scorer.needs_sparse or (sparse.issparse(X) and scorer.takes_sparse):
            X = sparse.csr_matrix(X, dtype=dtype, copy=True)
        else:
            X = np.array(to_dense(X, dtype))
            X = layout.frame(X, layout.float_dtypes) if layout.fitted else X
        names = layout.fitted or names
    with silence():
        for step in steps:
            X = step.transform(X)
            try:
                names = names and tuple(map(str, step.get_feature_names_out(names)))
            except (AttributeError, ValueError):
                names = None
    X = to_csr(X, X.dtype) if sparse.issparse(X) else np.asarray(X)
    X = X if X.dtype.kind == "f" else X.astype(np.float64)
    return FinalStep(layers[-1], X, names, is_sparse=sparse.issparse(X) and bool(steps))
