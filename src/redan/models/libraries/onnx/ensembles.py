"""Converting ONNX's three tree-ensemble operators to node arrays that split on the row's own columns.

TreeEnsembleClassifier and TreeEnsembleRegressor name each node by its tree and a number. The newer
TreeEnsemble numbers its inner nodes from 0, and lists its leaves apart.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from redan.core.arrays import Bools, Floats, Ints, last_float
from redan.models.containers import Cells
from redan.models.detector import NotLowerable
from redan.models.graphs.operations import UnsupportedUse
from redan.models.graphs.symbolic import LeafValues, SymbolicTensor
from redan.models.libraries.onnx.survey import Attributes
from redan.models.trees import Nodes, float32_at_most, just_below

# What a node tests, numbered as in TreeEnsemble, which has no LEAF. The older operators use the names.
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)
_MODE_BY_NAME = {
    "BRANCH_LEQ": LEQ,
    "BRANCH_LT": LT,
    "BRANCH_GTE": GTE,
    "BRANCH_GT": GT,
    "BRANCH_EQ": EQ,
    "BRANCH_NEQ": NEQ,
    "BRANCH_MEMBER": MEMBER,
    "LEAF": LEAF,
}
# The values of `aggregate_function`, by name and by number.
_SUM = ("SUM", 1)
_AVERAGE = ("AVERAGE", 0)


@dataclass(frozen=True, kw_only=True)
class _OnnxTrees:
    """The trees as the file states them, with all their nodes numbered from 0."""

    roots: Ints
    # For each node: its test, the unit and the value that it compares, and where each outcome leads.
    mode: Ints
    unit: Ints
    split: Floats
    if_true: Ints
    if_false: Ints
    missing_is_true: Bools
    # The set of values of each MEMBER node, in order.
    members: list[Floats]
    # A leaf adds a weight to each of some outputs. These have an item for each such weight.
    leaf: Ints
    output: Ints
    weight: Floats


def source_columns(x: SymbolicTensor) -> Ints:
    """The column of the row behind each unit of a cellwise tensor."""
    return sparse.csc_array(x.weights).indices


def tree_sums(operator: str, settings: Attributes, x: SymbolicTensor) -> SymbolicTensor:
    """The sum over the trees for each class or target, before any transform."""
    if not x.cellwise:
        raise NotLowerable("its trees split on values that it first computes from the columns")
    trees = _read_tree_ensemble(settings) if operator == "TreeEnsemble" else _read_older_operator(settings)
    labels = settings.get("classlabels_strings") or settings.get("classlabels_int64s")
    outputs = len(labels) if labels else settings["n_targets"]
    aggregate = settings.get("aggregate_function", "SUM")
    has_repeated_weights = len(np.unique(trees.leaf * outputs + trees.output)) < len(trees.leaf)
    if aggregate not in (*_SUM, *_AVERAGE) or has_repeated_weights:
        raise UnsupportedUse
    weight = trees.weight / len(trees.roots) if aggregate in _AVERAGE else trees.weight

    nodes = _nodes(trees, x)
    order, sizes = nodes.order()
    tree_of_node = np.zeros(len(nodes.left), np.int64)
    tree_of_node[order] = np.repeat(np.arange(len(sizes)), sizes)
    values = sparse.csr_array((weight, (trees.leaf, trees.output)), shape=(len(nodes.left), outputs))
    sums = x.with_source(outputs, x.layers, LeafValues(nodes, tree_of_node, values))
    # The older operators give float32, whatever they are given.
    sums = replace(sums, is_float32=x.is_float32 or operator != "TreeEnsemble")
    base = np.array(settings.get("base_values", ()), np.float64)
    return sums.scaled(1.0, np.pad(base, (0, outputs - len(base))))


def always_scores_both_classes(settings: Attributes) -> bool:
    """Whether each of a TreeEnsembleClassifier's two classes has a weight in every leaf of some tree."""
    is_leaf = np.array(settings["nodes_modes"]) == "LEAF"
    leaves_in_tree = np.bincount(np.array(settings["nodes_treeids"])[is_leaf])
    tree_of_weight = np.array(settings["class_treeids"])
    class_of_weight = np.array(settings["class_ids"])
    for label in (0, 1):
        weights_in_tree = np.bincount(tree_of_weight[class_of_weight == label], minlength=len(leaves_in_tree))
        if not ((weights_in_tree == leaves_in_tree) & (leaves_in_tree > 0)).any():
            return False
    return True


def _read_older_operator(settings: Attributes) -> _OnnxTrees:
    """The trees of a TreeEnsembleClassifier or a TreeEnsembleRegressor."""
    prefix = "class" if "class_ids" in settings else "target"
    tree = np.array(settings["nodes_treeids"])
    # NumPy sorts complex numbers by their real part first, so they serve as (tree, number) pairs.
    keys = tree + 1j * np.array(settings["nodes_nodeids"])
    order = np.argsort(keys)

    def positions(trees: ArrayLike, numbers: ArrayLike, required: Bools | bool = True) -> Ints:
        wanted = np.asarray(trees) + 1j * np.asarray(numbers)
        found = order[np.minimum(np.searchsorted(keys, wanted, sorter=order), len(keys) - 1)]
        if ((keys[found] != wanted) & required).any():
            raise ValueError("a node points outside its tree")
        return found

    mode = np.array([_MODE_BY_NAME[name] for name in settings["nodes_modes"]])
    # onnxruntime takes the first node of each run of equal tree numbers for a root.
    roots = np.sort(np.unique(tree, return_index=True)[1])
    trees_are_interleaved = np.count_nonzero(np.diff(tree)) != len(roots) - 1
    if (mode == MEMBER).any() or trees_are_interleaved:
        raise UnsupportedUse
    return _OnnxTrees(
        roots=roots,
        mode=mode,
        unit=np.array(settings["nodes_featureids"]),
        split=np.array(settings["nodes_values"], np.float64),
        if_true=positions(tree, settings["nodes_truenodeids"], required=mode != LEAF),
        if_false=positions(tree, settings["nodes_falsenodeids"], required=mode != LEAF),
        missing_is_true=_missing_is_true(settings, len(mode)),
        members=[],
        leaf=positions(settings[f"{prefix}_treeids"], settings[f"{prefix}_nodeids"]),
        output=np.array(settings[f"{prefix}_ids"]),
        weight=np.array(settings[f"{prefix}_weights"], np.float64),
    )


def _read_tree_ensemble(settings: Attributes) -> _OnnxTrees:
    """The trees of a TreeEnsemble. Each branch that ends in a leaf gets a node after the inner ones."""
    inner_count = len(settings["nodes_modes"])
    children = np.array([settings["nodes_truenodeids"], settings["nodes_falsenodeids"]])
    child_is_leaf = np.array([settings["nodes_trueleafs"], settings["nodes_falseleafs"]], bool)
    listed_leaf = children[child_is_leaf]
    leaf_nodes = inner_count + np.arange(len(listed_leaf))
    children[child_is_leaf] = leaf_nodes
    # The sets stand in one list, each ended by NaN.
    all_members = np.asarray(settings.get("membership_values", ()), np.float64)
    sets = np.split(all_members, np.flatnonzero(np.isnan(all_members)) + 1)

    def with_leaves(inner_values: ArrayLike, leaf_value: int = 0) -> Cells:
        return np.pad(inner_values, (0, len(leaf_nodes)), constant_values=leaf_value)

    return _OnnxTrees(
        roots=np.array(settings["tree_roots"]),
        mode=with_leaves(settings["nodes_modes"], LEAF),
        unit=with_leaves(settings["nodes_featureids"]),
        split=with_leaves(settings["nodes_splits"].astype(np.float64)),
        if_true=with_leaves(children[0]),
        if_false=with_leaves(children[1]),
        missing_is_true=with_leaves(_missing_is_true(settings, inner_count)),
        members=[members[~np.isnan(members)] for members in sets],
        leaf=leaf_nodes,
        output=np.array(settings["leaf_targetids"])[listed_leaf],
        weight=settings["leaf_weights"][listed_leaf].astype(np.float64),
    )


def _missing_is_true(settings: Attributes, count: int) -> Bools:
    stated = np.array(settings.get("nodes_missing_value_tracks_true", ()), np.int64) == 1
    return np.pad(stated, (0, count - len(stated)))


def _nodes(trees: _OnnxTrees, x: SymbolicTensor) -> Nodes:
    """The trees with every test as `cell <= threshold`, which sends a row to the left."""
    is_inner = trees.mode != LEAF
    unit = np.where(is_inner, trees.unit, 0)
    if ((unit < 0) | (unit >= x.units)).any() or np.isnan(trees.split[is_inner]).any():
        raise UnsupportedUse
    # Left is the side of the small values, or of the members of a set.
    true_is_right = np.isin(trees.mode, (GTE, GT, NEQ))
    left = np.where(true_is_right, trees.if_false, trees.if_true)
    right = np.where(true_is_right, trees.if_true, trees.if_false)
    # NaN is unequal to everything.
    missing_is_true = trees.missing_is_true | (trees.mode == NEQ)
    last_on_left = np.where(np.isin(trees.mode, (LT, GTE)), just_below(trees.split), trees.split)
    threshold = np.zeros(len(unit))
    threshold[is_inner] = _largest_cell(x, unit[is_inner], last_on_left[is_inner])
    nodes = Nodes(
        roots=trees.roots,
        feature=source_columns(x)[unit],
        threshold=threshold,
        missing_left=missing_is_true != true_is_right,
        left=np.where(is_inner, left, -1),
        right=np.where(is_inner, right, -1),
        value=np.zeros(len(unit)),
    )
    ranges = _member_ranges(trees, x)
    return nodes.on_sets(ranges) if ranges else nodes


def _member_ranges(trees: _OnnxTrees, x: SymbolicTensor) -> dict[int, tuple[Floats, Floats]]:
    """For each node that tests equality or membership, the ranges of cells that match, as (lows, highs)."""
    equality_nodes = np.flatnonzero(np.isin(trees.mode, (EQ, NEQ))).tolist()
    member_nodes = np.flatnonzero(trees.mode == MEMBER).tolist()
    sets = {node: trees.split[[node]] for node in equality_nodes}
    sets |= dict(zip(member_nodes, map(np.unique, trees.members), strict=False))
    if not sets:
        return {}
    sizes = [len(members) for members in sets.values()]
    units = np.repeat(trees.unit[list(sets)], sizes)
    members = np.concatenate(list(sets.values()))
    all_lows = np.nextafter(_largest_cell(x, units, just_below(members)), np.inf)
    all_highs = _largest_cell(x, units, members)
    ends = np.cumsum(sizes)[:-1]
    return {
        node: (lows[lows <= highs], highs[lows <= highs])
        for node, lows, highs in zip(sets, np.split(all_lows, ends), np.split(all_highs, ends), strict=True)
    }


def _largest_cell(x: SymbolicTensor, unit: Ints, limit: Floats) -> Floats:
    """The largest float64 cell that leaves each of these units at most its limit, after casts and scaling."""
    is_scaled = x.roundings > 0
    if not is_scaled:
        return float32_at_most(limit) if x.is_float32 else limit
    # A product of two float32 numbers is exact in float64, so the Scaler's own numbers come back.
    weights = sparse.csc_array(x.weights).data[unit]
    offset = (-x.bias[unit] / weights).astype(np.float32)
    scale = weights.astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return last_float(lambda cell: (cell.astype(np.float32) - offset) * scale <= limit, len(unit))
