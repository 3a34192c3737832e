"""Reading the kind and settings of the user's own model, so that a hardened one can take its place."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from redan.core.arrays import Bools
from redan.defenses.export.trees import plain_trees
from redan.models.detector import Detector, NotLowerable
from redan.models.forms import Dense, Forest
from redan.models.trees import Tree
from redan.training.kinds import KINDS

# The kinds of model that hardening can train again.
RETRAINED = ("xgboost", "lightgbm", "mlp", "forest")
# Settings that belong to one run, one machine or one set of labels and columns, not to the kind of model.
_RUN_SETTINGS = re.compile(
    "n_jobs|nthread|num_threads|random_state|seed|device|verbose|verbosity|objective|num_class|base_score|"
    "early_stopping_rounds?|eval_metric|missing|enable_categorical|feature_types|warm_start|oob_score|"
    "num_machines?"
)
# The only text settings that are kept. Others can name files and machines, which a model file must not make
# Redan touch.
_SAFE_TEXT_SETTINGS = re.compile(
    "activation|solver|learning_rate|booster|boosting_type|tree_method|grow_policy|criterion|max_features|"
    "class_weight"
)
# A line of LightGBM's file that gives a setting worth keeping.
_LIGHTGBM_SETTING = re.compile(
    r"\[(num_leaves|max_depth|learning_rate|min_data_in_leaf|min_sum_hessian_in_leaf|feature_fraction|"
    r"bagging_fraction|bagging_freq|lambda_l[12]|max_bin): (-?\d+(?:\.\d+)?(?:e-?\d+)?)\]"
)


@dataclass(frozen=True)
class TrainingRecipe:
    """How to train a model like the user's."""

    # One of RETRAINED, or None where Redan cannot.
    kind: str | None = None
    # Parameters of the library's classifier, as JSON values.
    settings: dict[str, object] = field(default_factory=dict)
    # Where the settings were read from, as a phrase: "its parameters".
    origin: str = ""


def recipe_of(model: object, detector: Detector, zero_one: Bools) -> TrainingRecipe:
    """The recipe of `model`, which was opened as `detector` over columns of which `zero_one` are 0/1."""
    kind = detector.kind if detector.kind in RETRAINED else None
    if detector.recipe is not None:
        settings = detector.recipe.get("settings")
        return TrainingRecipe(kind, _as_json(settings) if isinstance(settings, dict) else {}, "its recipe")
    estimator = _final_estimator(model)
    if kind and hasattr(estimator, "get_params") and type(estimator).__name__ == KINDS[kind].estimator:
        return TrainingRecipe(kind, _as_json(estimator.get_params()), "its parameters")

    try:
        lowered = detector.lower()
    except NotLowerable:
        return TrainingRecipe()
    if isinstance(lowered.form, Dense):
        hidden = [len(layer.bias) for layer in lowered.form.layers[:-1]]
        return TrainingRecipe("mlp", {"hidden_layer_sizes": hidden}, "its layers")
    if not isinstance(lowered.form, Forest):
        return TrainingRecipe()
    trees = plain_trees(lowered, zero_one)
    size: dict[str, object] = {"n_estimators": len(trees), "max_depth": max(1, *map(_depth, trees))}
    if kind != "lightgbm":
        return TrainingRecipe(kind, size, "the number and depth of its trees")
    saved = _lightgbm_settings(estimator)
    leaves = max(2, *((len(tree.left) + 1) // 2 for tree in trees))
    return TrainingRecipe(kind, {**size, "num_leaves": leaves, **saved}, "its file" if saved else "its trees")


def _final_estimator(model: object) -> object:
    """The model inside any parameter searches and pipelines."""
    if hasattr(model, "best_estimator_"):
        return _final_estimator(model.best_estimator_)
    if hasattr(model, "steps"):
        return _final_estimator(model.steps[-1][1])
    return model


def _as_json(parameters: Mapping[str, object]) -> dict[str, object]:
    """The parameters that describe the kind of model, as JSON values."""
    return {
        name: np.asarray(value).tolist()
        for name, value in parameters.items()
        if _is_simple(name, value) and not _RUN_SETTINGS.fullmatch(name)
    }


def _is_simple(name: str, value: object) -> bool:
    """Whether the value is a number, a list of whole numbers, or safe text."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | np.integer) for item in value)
    if isinstance(value, str):
        return bool(_SAFE_TEXT_SETTINGS.fullmatch(name))
    return isinstance(value, int) or (isinstance(value, float | np.number) and not np.isnan(value))


def _depth(tree: Tree) -> int:
    level = np.zeros(1, np.int64)
    depth = 0
    while len(splits := level[tree.left[level] >= 0]):
        level = np.concatenate([tree.left[splits], tree.right[splits]])
        depth += 1
    return depth


def _lightgbm_settings(model: object) -> dict[str, object]:
    """LightGBM, unlike XGBoost, writes its training settings after its trees."""
    if hasattr(model, "model_to_string"):
        lines = model.model_to_string().splitlines()
    elif isinstance(model, str | os.PathLike):
        with open(model, encoding="utf-8", errors="replace") as file:
            lines = [line for line in file if line.startswith("[")]
    else:
        return {}
    saved = {found[1]: json.loads(found[2]) for line in lines if (found := _LIGHTGBM_SETTING.match(line))}
    return {name.replace("min_data_in_leaf", "min_child_samples"): value for name, value in saved.items()}
