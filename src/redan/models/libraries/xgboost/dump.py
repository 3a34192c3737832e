"""XGBoost's JSON dumps, which hold only trees, as the documents in which it saves a whole model.

A dump lacks the objective and the base score, which the user states, and the list of the model's columns,
which the data must settle. Only models with one output are read.
"""

import json
import re
from collections import defaultdict

import numpy as np

from redan.core import limits
from redan.core.arrays import Floats
from redan.core.errors import InputError
from redan.data.table import default_names
from redan.models.detector import DataFacts, Options
from redan.models.libraries.xgboost.document import BoosterDocument, Json

# A list of trees, or of the strings that `get_dump` gives.
START = rb'\s*\[\s*(\{\s*"(nodeid|children|depth|leaf)"|"(\s|\\n)*\{\s*\\"nodeid)'
_NUMBERED = re.compile(r"f\d+")
_NO_PARENT = 2**31 - 1
# Every version of the library treats the base score of these alike.
_OBJECTIVES = ("binary:logistic", "binary:hinge", "reg:logistic", "reg:squarederror")
# The test for classes tries the first trees on so many rows. The ratio of variances was at most 0.93 in 15
# models of 3 to 10 classes, and at least 1.02 in 12 of one output.
_PROBED_TREES, _PROBED_ROWS, _CANCELLING_RATIO = 256, 256, 0.95
_SAVE_IT = "Save the model itself, with model.save_model('model.json')."


def document_of(data: bytes, options: Options) -> BoosterDocument:
    """The model whose dump is `data`. Raises ValueError or KeyError if it is damaged."""
    if options.objective is None or options.base_score is None:
        raise InputError(
            "An XGBoost dump lacks the model's objective and base score. Give `audit` or `predict` its "
            "--objective, and its --base-score, which before XGBoost 2.0 was 0.5 unless set. All the dump's "
            f"trees then count in full, so DART and early stopping need more than a dump. {_SAVE_IT}"
        )
    if options.objective not in _OBJECTIVES:
        raise InputError(
            f"--objective is {options.objective!r}. A dump does not hold all of such a model: only those of "
            f"{', '.join(_OBJECTIVES)} are read. {_SAVE_IT}"
        )
    roots = json.loads(data)
    limits.TREES.check(len(roots), "The model")
    trees = [_breadth_first(json.loads(root) if isinstance(root, str) else root) for root in roots]
    if _has_classes(trees):
        raise InputError(
            "The dump's trees take turns and cancel one another, as they do with several classes. "
            f"It is not read as {options.objective}. {_SAVE_IT}"
        )
    splits = {node["split"] for tree in trees for node in tree if "leaf" not in node}
    column_of, names, width = _columns(splits, options.data)
    model = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": list(range(len(trees) + 1)),
        "tree_info": [0] * len(trees),
        "trees": [{"id": number, **_arrays(tree, column_of, width)} for number, tree in enumerate(trees)],
    }
    shape = {"base_score": str(options.base_score), "num_class": "0", "num_feature": str(width)}
    learner = {
        "attributes": {},
        "feature_names": names,
        "gradient_booster": {"name": "gbtree", "model": model},
        "learner_model_param": shape,
        "objective": {"name": options.objective, "reg_loss_param": {"scale_pos_weight": "1"}},
    }
    return BoosterDocument({"learner": learner, "version": [3, 2, 0]})


def _breadth_first(root: Json) -> list[Json]:
    """A tree's nodes, each split with its children's places. `yes` is the child below the cut."""
    nodes = [{**root, "parent": _NO_PARENT}]
    for place, node in enumerate(nodes):
        if not isinstance(node.get("leaf", node.get("split_condition")), int | float):
            raise InputError(
                f"The dump lacks the cuts of boolean or categorical columns, or has many outputs. {_SAVE_IT}"
            )
        if "leaf" not in node:
            children = {child["nodeid"]: child for child in node["children"]}
            node["left"] = len(nodes)
            nodes += [{**children.pop(node[side]), "parent": place} for side in ("yes", "no")]
    return nodes


def _has_classes(trees: list[list[Json]]) -> bool:
    """Whether, for some number of classes, the classes' margins vary more apart than their sum does.

    A softmax's gradients add up to 0, so its margins cancel. The trees of one output pull the same way.
    """
    probed = trees[:_PROBED_TREES]
    cuts = defaultdict(list)
    for node in (node for tree in probed for node in tree if "leaf" not in node):
        cuts[node["split"]].append(node["split_condition"])
    rng = np.random.default_rng(0)
    cells = {split: rng.choice([-np.inf, *own], _PROBED_ROWS) for split, own in cuts.items()}
    leaves = np.array([_leaves_reached(tree, cells) for tree in probed])
    for classes in (count for count in range(2, len(probed) // 2 + 1) if len(trees) % count == 0):
        margins = leaves[: len(probed) // classes * classes].reshape(-1, classes, _PROBED_ROWS).sum(axis=0)
        if margins.sum(axis=0).var() < _CANCELLING_RATIO * margins.var(axis=1).sum():
            return True
    return False


def _leaves_reached(nodes: list[Json], cells: dict[int | str, Floats]) -> Floats:
    values: dict[int, Floats] = {}
    for place, node in reversed(list(enumerate(nodes))):
        if "leaf" in node:
            values[place] = np.full(_PROBED_ROWS, node["leaf"])
        else:
            is_below = cells[node["split"]] < node["split_condition"]
            values[place] = np.where(is_below, values.pop(node["left"]), values.pop(node["left"] + 1))
    return values[0]


def _columns(splits: set[int | str], data: DataFacts) -> tuple[dict[int | str, int], list[str], int]:
    """The column of each name that a split reads, the names of the columns if it has any, and their count."""
    is_unnamed = data.names == default_names(len(data.names))
    if not all(isinstance(split, int) or _NUMBERED.fullmatch(split) for split in splits):
        if is_unnamed:
            raise InputError("The dump names its columns but lacks their order. Give data with those names.")
        names = sorted(map(str, splits))
        return {name: column for column, name in enumerate(names)}, names, len(names)
    # A header such as f1, f2, ... could give the same names to other columns.
    is_renumbered = any(name in splits and name != f"f{column}" for column, name in enumerate(data.names))
    if not data.only_features or is_renumbered:
        raise InputError(
            "The dump numbers its columns but does not count them, so nothing shows which of the data's they "
            "are. Give only the model's columns, in order and as numbers, and for svmlight its --index-base."
        )
    column_of = {split: int(str(split).removeprefix("f")) for split in splits}
    return column_of, [], max(len(data.names), max(column_of.values(), default=0) + 1)


def _arrays(nodes: list[Json], column_of: dict[int | str, int], width: int) -> Json:
    zeros = [0.0] * len(nodes)
    shape = {"num_deleted": 0, "num_feature": width, "num_nodes": len(nodes), "size_leaf_vector": 1}
    return {
        **dict.fromkeys(("base_weights", "loss_changes", "sum_hessian"), zeros),
        "tree_param": {key: str(value) for key, value in shape.items()},
        "parents": [node["parent"] for node in nodes],
        "left_children": [-1 if "leaf" in node else node["left"] for node in nodes],
        "right_children": [-1 if "leaf" in node else node["left"] + 1 for node in nodes],
        "split_indices": [0 if "leaf" in node else column_of[node["split"]] for node in nodes],
        "split_conditions": [float(node["leaf" if "leaf" in node else "split_condition"]) for node in nodes],
        "default_left": [int("leaf" not in node and node["missing"] == node["yes"]) for node in nodes],
    }
