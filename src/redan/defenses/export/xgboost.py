"""A forest as a native XGBoost classifier, whose own `predict` gives the verdicts."""

import json
from collections.abc import Callable

import numpy as np
import xgboost

from redan.core.arrays import Bools, Floats
from redan.defenses.export.trees import MeasuredTree
from redan.models.saved import Model

# What XGBoost writes as the parent of a root.
NO_PARENT = 2**31 - 1


def file_bytes(model: Model, measured: list[MeasuredTree], suffix: str) -> bytes:
    """The bytes of a .json or .ubj file. The document is built here, and XGBoost itself writes it."""
    width = str(model.n_features_in_)
    trees = [_tree(tree, place, width) for place, tree in enumerate(measured)]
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


def _tree(measured: MeasuredTree, place: int, width: str) -> dict[str, object]:
    """One tree in XGBoost's JSON schema."""
    tree = measured.tree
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
        "loss_changes": measured.gain.tolist(),
        "sum_hessian": measured.cover.astype(float).tolist(),
        **{f"categories{part}": [] for part in ("", "_nodes", "_segments", "_sizes")},
    }


def runner(data: bytes) -> Callable[[Floats], tuple[Floats, Bools]]:
    """Scores and verdicts as XGBoost gives them for this file."""
    booster = xgboost.Booster(model_file=bytearray(data))

    def run(rows: Floats) -> tuple[Floats, Bools]:
        scores = booster.inplace_predict(rows, validate_features=False)
        return scores, scores > 0.5

    return run
