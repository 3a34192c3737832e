"""The kind and settings of the user's own model, so that a hardened one can take its place."""

import json
import os
import re
from typing import Any

import numpy as np

from redan.defenses.export.trees import plain_trees
from redan.models.detector import Detector, NotLowerable
from redan.models.forms import Dense, Forest
from redan.models.saved import Model, open_model
from redan.training.kinds import KINDS

RETRAINED = ("xgboost", "lightgbm", "mlp", "forest")
# Settings that belong to one run, one machine or one set of labels and columns, not to the kind of model.
_NOT_KEPT = re.compile(
    "n_jobs|nthread|num_threads|random_state|seed|device|verbose|verbosity|objective|num_class|base_score|"
    "early_stopping_rounds?|eval_metric|missing|enable_categorical|feature_types|warm_start|oob_score|"
    "num_machines?"
)
# Other text settings can name files and machines, which a model file must not make Redan touch.
_WORDS = re.compile(
    "activation|solver|learning_rate|booster|boosting_type|tree_method|grow_policy|criterion|max_features|"
    "class_weight"
)
# A line of LightGBM's file that gives a setting worth keeping.
_LIGHTGBM = re.compile(
    r"\[(num_leaves|max_depth|learning_rate|min_data_in_leaf|min_sum_hessian_in_leaf|feature_fraction|"
    r"bagging_fraction|bagging_freq|lambda_l[12]|max_bin): (-?\d+(?:\.\d+)?(?:e-?\d+)?)\]"
)


def recipe_of(model: Any, detector: Detector, zero_one: Any) -> tuple[str | None, dict[str, Any], str]:
    """The kind, if it is one that can be retrained; the settings; and a phrase for where those came from."""
    is_file = isinstance(model, str | os.PathLike)
    if is_file and os.fspath(model).endswith(".redan"):
        model = open_model(model)
    if isinstance(model, Model):
        kind, settings = model.recipe.get("kind"), model.recipe.get("settings")
        settings = settings if isinstance(settings, dict) else {}
        return kind if kind in RETRAINED else None, _plain(settings), "its recipe"
    while hasattr(model, "best_estimator_") or hasattr(model, "steps"):
        model = model.best_estimator_ if hasattr(model, "best_estimator_") else model.steps[-1][1]
    for kind in RETRAINED:
        if type(model).__name__ == KINDS[kind].estimator:
            return kind, _plain(model.get_params()), "its parameters"
    try:
        lowered = detector.lower()
    except NotLowerable:
        return None, {}, ""
    form, name = lowered.form, detector.description.casefold()
    if isinstance(form, Dense):
        return "mlp", {"hidden_layer_sizes": [len(layer.bias) for layer in form.layers[:-1]]}, "its layers"
    if not isinstance(form, Forest):
        return None, {}, ""
    trees = plain_trees(lowered, zero_one)
    size = {
        "n_estimators": len(trees),
        "max_depth": max(1, *(_depth(tree.left, tree.right) for tree in trees)),
    }
    if "lightgbm" in name:
        saved = _lightgbm_settings(model)
        leaves = max(2, *((len(tree.left) + 1) // 2 for tree in trees))
        return "lightgbm", size | {"num_leaves": leaves} | saved, "its file" if saved else "its trees"
    kind = "xgboost" if "xgboost" in name else "forest" if "forest" in name else None
    return kind, size, "the number and depth of its trees"


def _plain(parameters: dict[str, Any]) -> dict[str, Any]:
    """The parameters that are set, and that JSON can hold."""
    values = {name: np.asarray(value) for name, value in parameters.items() if _flat(name, value)}
    return {name: value.tolist() for name, value in values.items() if not _NOT_KEPT.fullmatch(name)}


def _flat(name: str, value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | np.integer) for item in value)
    if isinstance(value, str):
        return bool(_WORDS.fullmatch(name))
    return isinstance(value, int | float | np.number) and value == value


def _depth(left: Any, right: Any) -> int:
    level, depth = np.zeros(1, np.int64), 0
    while len(level := level[left[level] >= 0]):
        level, depth = np.concatenate([left[level], right[level]]), depth + 1
    return depth


def _lightgbm_settings(model: Any) -> dict[str, Any]:
    """LightGBM, unlike XGBoost, writes its training settings after its trees."""
    if hasattr(model, "model_to_string"):
        lines = model.model_to_string().splitlines()
    elif isinstance(model, str | os.PathLike):
        with open(model, encoding="utf-8", errors="replace") as file:
            lines = [line for line in file if line.startswith("[")]
    else:
        return {}
    saved = {found[1]: json.loads(found[2]) for line in lines if (found := _LIGHTGBM.match(line))}
    return {name.replace("min_data_in_leaf", "min_child_samples"): value for name, value in saved.items()}
