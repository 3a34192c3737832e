"""ONNX's three tree operators as node arrays over the row's own columns."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, last_float
from redan.models.detector import NotLowerable
from redan.models.graphs.operations import Unsupported
from redan.models.graphs.signal import Leaves, Signal
from redan.models.trees import Nodes, below, float32_at_most

# In the order of their numbers in TreeEnsemble.
_MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")] + ["LEAF"]
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)


class _Trees(NamedTuple):
    """The nodes as the file has them, and a (node, output, weight) for each entry of a leaf."""

    roots: Ints
    mode: Ints
    feature: Ints
    split: Floats
    missing_true: Any
    true: Ints
    false: Ints
    members: list[Floats]
    entries: tuple[Ints, Ints, Floats]


def sources(x: Signal) -> Ints:
    """The column of the row behind each unit of a cellwise signal."""
    return sparse.csc_array(x.weights).indices


def sums(kind: str, settings: dict[str, Any], x: Signal) -> Signal:
    """The sum over the trees for each class or target, before any transform."""
    if not x.cellwise:
        raise NotLowerable("its trees split on values that it first computes from the columns")
    trees = _numbered(settings) if kind == "TreeEnsemble" else _keyed(settings)
    labels = settings.get("classlabels_strings") or settings.get("classlabels_int64s")
    outputs = len(labels) if labels else settings["n_targets"]
    node, output, weight = trees.entries
    aggregate = settings.get("aggregate_function", "SUM")
    if aggregate not in ("SUM", 1, "AVERAGE", 0) or len(np.unique(node * outputs + output)) < len(node):
        raise Unsupported
    if aggregate in ("AVERAGE", 0):
        weight = weight / len(trees.roots)
    nodes = _nodes(trees, x)
    order, sizes = nodes.order()
    tree = np.zeros(len(nodes.left), np.int64)
    tree[order] = np.repeat(np.arange(len(sizes)), sizes)
    values = sparse.csr_array((weight, (node, output)), shape=(len(nodes.left), outputs))
    base = np.array(settings.get("base_values", ()), np.float64)
    single = x.single or kind != "TreeEnsemble"
    result = x.restarted(outputs, leaves=Leaves(nodes, tree, values), single=single)
    return result.scaled(1.0, np.pad(base, (0, outputs - len(base))))


def always_scored(settings: dict[str, Any]) -> bool:
    """Whether each of two classes is named by every leaf of some tree."""
    leaf = np.array(settings["nodes_modes"]) == "LEAF"
    leaves = np.bincount(np.array(settings["nodes_treeids"])[leaf])
    tree, named = np.array(settings["class_treeids"]), np.array(settings["class_ids"])
    counts = (np.bincount(tree[named == label], minlength=len(leaves)) for label in (0, 1))
    return all(((count == leaves) & (leaves > 0)).any() for count in counts)


def _keyed(settings: dict[str, Any]) -> _Trees:
    """TreeEnsembleClassifier and TreeEnsembleRegressor, whose nodes are named by tree and number."""
    prefix = "class" if "class_ids" in settings else "target"
    tree = np.array(settings["nodes_treeids"])
    keys = tree + 1j * np.array(settings["nodes_nodeids"])
    order = np.argsort(keys)

    def find(trees: Any, numbers: Any, needed: Any = True) -> Ints:
        wanted = np.asarray(trees) + 1j * np.asarray(numbers)
        found = order[np.minimum(np.searchsorted(keys, wanted, sorter=order), len(keys) - 1)]
        if ((keys[found] != wanted) & needed).any():
            raise ValueError("a node points outside its tree")
        return found

    number = {name: code for code, name in enumerate(_MODES)}
    mode = np.array([number[name] for name in settings["nodes_modes"]])
    roots = np.sort(np.unique(tree, return_index=True)[1])
    if (mode == MEMBER).any() or np.count_nonzero(np.diff(tree)) != len(roots) - 1:
        raise Unsupported
    return _Trees(
        roots,
        mode,
        np.array(settings["nodes_featureids"]),
        np.array(settings["nodes_values"], np.float64),
        _missing_true(settings, len(mode)),
        find(tree, settings["nodes_truenodeids"], mode != LEAF),
        find(tree, settings["nodes_falsenodeids"], mode != LEAF),
        [],
        (
            find(settings[f"{prefix}_treeids"], settings[f"{prefix}_nodeids"]),
            np.array(settings[f"{prefix}_ids"]),
            np.array(settings[f"{prefix}_weights"], np.float64),
        ),
    )


def _numbered(settings: dict[str, Any]) -> _Trees:
    """TreeEnsemble, which lists its leaves apart. Each branch that ends in one gets a node of its own."""
    inner = len(settings["nodes_modes"])
    children = np.array([settings["nodes_truenodeids"], settings["nodes_falsenodeids"]])
    ends = np.array([settings["nodes_trueleafs"], settings["nodes_falseleafs"]], bool)
    leaf = children[ends]
    children[ends] = added = inner + np.arange(len(leaf))
    listed = np.asarray(settings.get("membership_values", ()), np.float64)
    members = [part[~np.isnan(part)] for part in np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)]

    def padded(values: Any, rest: int = 0) -> Any:
        return np.pad(values, (0, len(leaf)), constant_values=rest)

    return _Trees(
        np.array(settings["tree_roots"]),
        padded(settings["nodes_modes"], LEAF),
        padded(settings["nodes_featureids"]),
        padded(settings["nodes_splits"].astype(np.float64)),
        padded(_missing_true(settings, inner)),
        padded(children[0]),
        padded(children[1]),
        members,
        (
            added,
            np.array(settings["leaf_targetids"])[leaf],
            settings["leaf_weights"][leaf].astype(np.float64),
        ),
    )


def _missing_true(settings: dict[str, Any], count: int) -> Any:
    tracks = np.array(settings.get("nodes_missing_value_tracks_true", ()), np.int64) == 1
    return np.pad(tracks, (0, count - len(tracks)))


def _nodes(trees: _Trees, x: Signal) -> Nodes:
    inner = trees.mode != LEAF
    unit = np.where(inner, trees.feature, 0)
    if ((unit < 0) | (unit >= x.units)).any() or np.isnan(trees.split[inner]).any():
        raise Unsupported
    # Left is the side of the small values, or of the members of a set.
    swapped = np.isin(trees.mode, (GTE, GT, NEQ))
    left, right = np.where(swapped, trees.false, trees.true), np.where(swapped, trees.true, trees.false)
    missing_left = (trees.missing_true | (trees.mode == NEQ)) != swapped
    split = np.where(np.isin(trees.mode, (LT, GTE)), below(trees.split), trees.split)
    threshold = np.zeros(len(unit))
    threshold[inner] = _raw(x, unit[inner], split[inner])
    nodes = Nodes(trees.roots, sources(x)[unit], threshold, missing_left, left, right, np.zeros(len(unit)))
    nodes = replace(nodes, left=np.where(inner, left, -1), right=np.where(inner, right, -1))

    sets = {node: trees.split[[node]] for node in np.flatnonzero(np.isin(trees.mode, (EQ, NEQ))).tolist()}
    sets |= dict(
        zip(np.flatnonzero(trees.mode == MEMBER).tolist(), map(np.unique, trees.members), strict=False)
    )
    if not sets:
        return nodes
    sizes = [len(members) for members in sets.values()]
    units, members = np.repeat(unit[list(sets)], sizes), np.concatenate(list(sets.values()))
    lows, highs = np.nextafter(_raw(x, units, below(members)), np.inf), _raw(x, units, members)
    ranges = np.split(np.array([lows, highs]), np.cumsum(sizes)[:-1], axis=1)
    return nodes.on_sets(
        {node: tuple(ends[:, ends[0] <= ends[1]]) for node, ends in zip(sets, ranges, strict=True)}
    )


def _raw(x: Signal, unit: Ints, most: Floats) -> Floats:
    """The largest cell that leaves each of these units at most `most`."""
    if not x.roundings:
        return float32_at_most(most) if x.single else most
    # A product of two float32 numbers is exact in float64, so the Scaler's own numbers come back.
    scale = sparse.csc_array(x.weights).data[unit]
    offset, scale = (-x.bias[unit] / scale).astype(np.float32), scale.astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return last_float(lambda cell: (cell.astype(np.float32) - offset) * scale <= most, len(unit))
