"""A forest as a native XGBoost classifier, whose own `predict` gives the verdicts."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import xgboost

from redan.core.arrays import Bools, Floats
from redan.defenses.export.trees import plain_trees
from redan.models.forms import Forest
from redan.models.saved import Model
from redan.models.trees import Tree

NO_PARENT = 2**31 - 1


def written(model: Model, zero_one: Bools, suffix: str) -> bytes:
    lowered, width = model.lowered, str(model.n_features_in_)
    assert isinstance(lowered.form, Forest)
    # One more tree, a single leaf, moves the threshold to a margin of 0.
    shift = Tree(
        *([value] for value in (0, 0.0, False, -1, -1, lowered.form.bias + lowered.link.steps[0].shift))
    )
    trees = [_tree(tree, place, width) for place, tree in enumerate([*plain_trees(lowered, zero_one), shift])]
    names = list(model.names or ())
    learner = {
        "attributes": {},
        # XGBoost refuses these characters in the names of its input.
        "feature_names": [] if set("".join(names)) & set("[]<") else names,
        "feature_types": [],
        "gradient_booster": {
            "name": "gbtree",
            "model": {
                "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
                "iteration_indptr": list(range(len(trees) + 1)),
                "tree_info": [0] * len(trees),
                "trees": trees,
            },
        },
        "learner_model_param": {
            "base_score": "5E-1",
            "num_class": "0",
            "num_feature": width,
            "num_target": "1",
        },
        "objective": {"name": "binary:logistic", "reg_loss_param": {"scale_pos_weight": "1"}},
    }
    document = json.dumps({"learner": learner, "version": [2, 1, 0]}, ensure_ascii=False)
    return bytes(xgboost.Booster(model_file=bytearray(document.encode())).save_raw(suffix[1:]))


def _tree(tree: Tree, place: int, width: str) -> dict[str, Any]:
    left, right, count = np.array(tree.left), np.array(tree.right), len(tree.left)
    inner, parents = np.flatnonzero(left >= 0), np.full(count, NO_PARENT)
    parents[left[inner]] = parents[right[inner]] = inner
    # XGBoost sends a row left when its cell, as float32, is below the condition.
    with np.errstate(over="ignore"):
        cuts = np.nextafter(np.array(tree.threshold).astype(np.float32), np.float32(np.inf))
    conditions = np.where(left >= 0, np.nan_to_num(cuts), np.array(tree.value)).tolist()
    return {
        "id": place,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": width,
            "num_nodes": str(count),
            "size_leaf_vector": "1",
        },
        "left_children": left.tolist(),
        "right_children": right.tolist(),
        "parents": parents.tolist(),
        "split_indices": np.array(tree.feature).tolist(),
        "split_conditions": conditions,
        "split_type": [0] * count,
        "default_left": np.array(tree.missing_left, int).tolist(),
        "base_weights": np.array(tree.value, float).tolist(),
        "loss_changes": [0.0] * count,
        "sum_hessian": [1.0] * count,
        **{f"categories{part}": [] for part in ("", "_nodes", "_segments", "_sizes")},
    }


def runner(data: bytes) -> Callable[[Floats], tuple[Any, Any]]:
    """Scores and verdicts as XGBoost gives them for this file."""
    booster = xgboost.Booster(model_file=bytearray(data))

    def run(rows: Floats) -> tuple[Any, Any]:
        scores = booster.inplace_predict(rows, validate_features=False)
        return scores, scores > 0.5

    return run
