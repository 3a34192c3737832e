"""CatBoost's trees as a lowered form, read from its JSON export."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats
from redan.models.coding import MOST_NODES, Coding
from redan.models.containers import Batch
from redan.models.detector import NotLowerable
from redan.models.forms import DOUBLE, Form
from redan.models.heads import FormOfSigns
from redan.models.libraries.catboost import categories
from redan.models.libraries.catboost.categories import FAILS, HOLDS
from redan.models.libraries.catboost.export import Json, Native, export
from redan.models.trees import Nodes, Tree, float32_at_most

# Gives a split's feature, its border, and whether a missing cell goes left.
_SplitReader = Callable[[Json], tuple[int, float, bool]]


def forests(model: Native, outputs: int, coding: Coding, as_rows: Callable[[Floats], Batch]) -> FormOfSigns:
    """The model's margins. `as_rows` gives the library's rows for those of Redan."""
    saved = export(model)
    columns = {each["feature_index"]: each for each in saved["features_info"].get("float_features", ())}

    def read_split(split: Json) -> tuple[int, float, bool]:
        if split["split_type"] != "FloatFeature":
            raise NotLowerable("it has categorical columns, and its trees are not symmetric")
        column = columns[split["float_feature_index"]]
        feature = coding.starts[column["flat_feature_index"]]
        return feature, split["border"], categories.missing_goes_left(column)

    diagrams = categories.diagrams(
        saved, coding, lambda X: model.calc_leaf_indexes(as_rows(X), thread_count=1)
    )

    def diagram(split: Json) -> Floats:
        if split["split_type"] == "FloatFeature":
            return np.array([(*read_split(split), FAILS, HOLDS)], np.float64)
        return diagrams[split["split_index"]]

    trees = [_nested_tree(tree, read_split, outputs) for tree in saved.get("trees", ())]
    count = 0
    for tree in saved.get("oblivious_trees", ()):
        levels = list(map(diagram, tree["splits"] or ()))
        trees.append(_oblivious_tree(levels, np.reshape(tree["leaf_values"], (-1, outputs))))
        count += len(trees[-1].left)
        if diagrams and count > MOST_NODES:
            raise NotLowerable("its categorical columns have too many values")
    # Nodes by outputs.
    leaves = np.concatenate([tree.value for tree in trees])
    nodes = Nodes.of(tree._replace(value=tree.value[:, 0]) for tree in trees)
    on_floats = np.isin(
        nodes.feature, coding.starts[[each["flat_feature_index"] for each in columns.values()]]
    )
    nodes.threshold[on_floats] = float32_at_most(nodes.threshold[on_floats].astype(np.float32))
    scale, bias = model.get_scale_and_bias()
    bias = np.broadcast_to(bias, outputs)

    def form_of(signs: Floats) -> Form:
        # Each class is rounded apart, and its terms can be larger than their difference.
        largest = np.maximum.reduceat(np.abs(leaves) @ np.abs(signs), nodes.roots)
        error = (len(trees) + 16) * DOUBLE * (abs(scale) * largest.sum() + np.abs(bias) @ np.abs(signs))
        signed = replace(nodes, value=leaves @ signs)
        return signed.forest(coding.width, bias=bias @ signs, extra_slack=error, weights=scale)

    return form_of


def _oblivious_tree(levels: Sequence[Floats], leaves: Floats) -> Tree:
    """A tree whose nodes on one level share a split. `levels[k]` is the diagram of bit k of a leaf's number.

    Each level has twice the copies of the one above it, so the largest diagrams go on top.
    """
    parts = []
    numbers = np.zeros(1, np.int64)
    start = 0
    order = sorted(range(len(levels)), key=lambda bit: (-len(levels[bit]), -bit))
    for bit, size_below in zip(order, [*(len(levels[bit]) for bit in order[1:]), 1], strict=False):
        size = len(levels[bit])
        nodes = np.tile(levels[bit], (len(numbers), 1))
        copy, children = np.arange(len(nodes))[:, None] // size, nodes[:, 3:]
        exits = start + len(nodes) + (2 * copy + (children == HOLDS)) * size_below
        nodes[:, 3:] = np.where(children < 0, exits, start + copy * size + children)
        parts.append(nodes)
        start += len(nodes)
        numbers = (numbers[:, None] + (0, 1 << bit)).ravel()
    feature, border, missing_left, left, right = np.vstack([*parts, np.full((len(numbers), 5), -1.0)]).T
    value = np.vstack([np.zeros((start, leaves.shape[1])), leaves[numbers]])
    return Tree(feature, border, missing_left, left, right, value)


def _nested_tree(root: Json, read_split: _SplitReader, outputs: int) -> Tree:
    """A tree of the Depthwise or Lossguide policy, numbered breadth first."""
    queue = [root]
    rows, values = [], []
    for node in queue:
        if "split" in node:
            rows.append((*read_split(node["split"]), len(queue), len(queue) + 1))
            queue += [node["left"], node["right"]]
        else:
            rows.append((0, 0, False, -1, -1))
        values.append(np.broadcast_to(node.get("value", 0.0), outputs))
    feature, border, missing_left, left, right = np.array(rows, np.float64).T
    return Tree(feature, border, missing_left, left, right, np.array(values))
