"""A forest in LightGBM's text format, as a binary classifier whose `predict` gives the scores."""

import re
from collections.abc import Callable

import lightgbm
import numpy as np

from redan.core.arrays import Bools, Floats
from redan.defenses.export.trees import MeasuredTree
from redan.models.saved import Model

# A split's `decision_type`: NaN is missing, and with one more bit it goes left.
_NAN_MISSING, _DEFAULT_LEFT = 8, 2
# The gaps between trees are part of the format.
_TREE_GAP = "\n\n\n"


def file_bytes(model: Model, measured: list[MeasuredTree], suffix: str) -> bytes:
    """The bytes of a .txt file."""
    width = model.n_features_in_
    # LightGBM itself writes a space as an underscore. Its other default is these names.
    names = [re.sub(r"\s", "_", name) for name in model.names or (f"Column_{at}" for at in range(width))]
    header = {
        "producer": "redan",
        "version": "v4",
        "num_class": 1,
        "num_tree_per_iteration": 1,
        "label_index": 0,
        "max_feature_idx": width - 1,
        "objective": "binary sigmoid:1",
        "feature_names": " ".join(names),
        "feature_infos": " ".join(["[-inf:inf]"] * width),
    }
    trees = "".join(_lines({"Tree": place, **_tree(tree)}) + _TREE_GAP for place, tree in enumerate(measured))
    # LightGBM skips what it does not know after the trees, and reads the last line apart.
    tail = _lines(dict(model.metadata))
    return f"tree\n{_lines(header)}\n\n{trees}end of trees\n\n{tail}\n\npandas_categorical:null\n".encode()


def _lines(fields: dict[str, object]) -> str:
    return "\n".join(f"{key}={value}" for key, value in fields.items())


def _tree(measured: MeasuredTree) -> dict[str, object]:
    tree, cover, gain = measured
    is_split = tree.left >= 0
    # Splits and leaves are numbered apart, and a leaf is written as the bitwise complement of its number.
    number = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split))
    per_split = {
        "split_feature": tree.feature,
        "split_gain": gain,
        "threshold": tree.threshold,
        "decision_type": _NAN_MISSING + _DEFAULT_LEFT * tree.missing_left.astype(int),
        "left_child": number[tree.left],
        "right_child": number[tree.right],
    }
    per_node = {"value": tree.value, "weight": cover, "count": cover}
    arrays = {key: values[is_split] for key, values in per_split.items()}
    arrays |= {f"leaf_{key}": values[~is_split] for key, values in per_node.items()}
    arrays |= {f"internal_{key}": values[is_split] for key, values in per_node.items()}
    lists = {key: " ".join(map(repr, values.tolist())) for key, values in arrays.items()}
    return {"num_leaves": int((~is_split).sum()), "num_cat": 0, **lists, "is_linear": 0, "shrinkage": 1}


def runner(data: bytes) -> Callable[[Floats], tuple[Floats, Bools]]:
    """Scores and verdicts as LightGBM gives them for this file."""
    booster = lightgbm.Booster(model_str=data.decode())

    def run(rows: Floats) -> tuple[Floats, Bools]:
        scores = np.asarray(booster.predict(rows))
        return scores, scores > 0.5

    return run
