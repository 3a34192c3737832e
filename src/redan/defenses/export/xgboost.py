"""A forest as a native XGBoost classifier, whose own `predict` gives the verdicts."""

import json
from collections.abc import Callable

import numpy as np
import xgboost

from redan.core.arrays import Bools, Floats
from redan.defenses.export.trees import plain_trees
from redan.models.forms import Forest
from redan.models.saved import Model
from redan.models.trees import Tree

# What XGBoost writes as the parent of a root.
NO_PARENT = 2**31 - 1


def file_bytes(model: Model, zero_one: Bools, suffix: str) -> bytes:
    """The bytes of a .json or .ubj file. The document is built here, and XGBoost itself writes it."""
    lowered = model.lowered
    width = str(model.n_features_in_)
    assert isinstance(lowered.form, Forest)
    # One more tree, a single leaf, moves the threshold to a margin of 0.
    leaf = (0, 0.0, False, -1, -1, lowered.form.bias + lowered.link.steps[0].shift)
    shift = Tree(*(np.array([field]) for field in leaf))
    trees = [_tree(tree, place, width) for place, tree in enumerate([*plain_trees(lowered, zero_one), shift])]
    names = list(model.names or ())
    learner = {
        # Its trees read a zero as a value. Nothing else in an XGBoost file says so.
        "attributes": {"zeros": "value", **model.metadata},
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


def _tree(tree: Tree, place: int, width: str) -> dict[str, object]:
    """One tree in XGBoost's JSON schema."""
    left, right = tree.left, tree.right
    count = len(left)
    inner = np.flatnonzero(left >= 0)
    parents = np.full(count, NO_PARENT)
    parents[left[inner]] = parents[right[inner]] = inner
    # XGBoost sends a row left when its cell, as float32, is below the condition.
    with np.errstate(over="ignore"):
        cuts = np.nextafter(tree.threshold.astype(np.float32), np.float32(np.inf))
    conditions = np.where(left >= 0, np.nan_to_num(cuts), tree.value).tolist()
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
        "split_indices": tree.feature.tolist(),
        "split_conditions": conditions,
        "split_type": [0] * count,
        "default_left": np.array(tree.missing_left, int).tolist(),
        "base_weights": np.array(tree.value, float).tolist(),
        "loss_changes": [0.0] * count,
        # By this, a later run knows the file for an export that it may replace.
        "sum_hessian": [1.0] * count,
        **{f"categories{part}": [] for part in ("", "_nodes", "_segments", "_sizes")},
    }


def runner(data: bytes) -> Callable[[Floats], tuple[Floats, Bools]]:
    """Scores and verdicts as XGBoost gives them for this file."""
    booster = xgboost.Booster(model_file=bytearray(data))

    def run(rows: Floats) -> tuple[Floats, Bools]:
        scores = booster.inplace_predict(rows, validate_features=False)
        return scores, scores > 0.5

    return run
