"""The document in which XGBoost saves a model: reading it, and vetting it before the library does."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from redan.core import limits
from redan.core.arrays import Floats, Ints
from redan.models.libraries.xgboost import ubjson
from redan.models.trees import Nodes, Tree, float32_below, need

Json = dict[str, Any]

_PER_NODE = ("right_children", "parents", "split_indices", "split_conditions", "default_left")
_PER_SET = ("categories_nodes", "categories_segments", "categories_sizes")
# A category's code is held in a float32, which counts no further than this.
_CODES = 2**24


def _as_float32(values: Any) -> Floats:
    """Numbers as the library holds them, in float32."""
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32).astype(np.float64)


def _without_metadata(part: Json) -> Json:
    """A document without its names, attributes and categories, which Redan applies itself."""
    emptied: Json = {"feature_names": [], "feature_types": [], "attributes": {}}
    return {
        key: emptied.get(key, _without_metadata(value) if isinstance(value, dict) else value)
        for key, value in part.items()
        if key != "cats"
    }


@dataclass(frozen=True)
class BoosterDocument:
    """A saved model, as the tree of dicts and lists that its JSON or UBJSON holds."""

    root: Json

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Raises ValueError if `data` is neither JSON nor UBJSON."""
        limits.TREES.check(data.count(b"left_children"), "The model")
        # UBJSON's first key starts with the type of its length.
        is_binary = data[1:2] in b"iUIlL"
        return cls(ubjson.loads(data) if is_binary else json.loads(data))

    @cached_property
    def learner(self) -> Json:
        return self.root["learner"]

    @cached_property
    def model(self) -> Json:
        booster = self.learner["gradient_booster"]
        return booster.get("gbtree", booster)["model"]

    @property
    def is_linear(self) -> bool:
        return self.learner["gradient_booster"]["name"] == "gblinear"

    @property
    def trees(self) -> list[Json]:
        return [] if self.is_linear else self.model["trees"]

    @property
    def objective(self) -> str:
        return self.learner["objective"]["name"]

    @property
    def attributes(self) -> dict[str, str]:
        return self.learner.get("attributes", {})

    @cached_property
    def names(self) -> tuple[str, ...] | None:
        return tuple(map(str, self.learner.get("feature_names", ()))) or None

    @property
    def best_rounds(self) -> int | None:
        """The rounds up to the best one, if training used early stopping."""
        best = self.attributes.get("best_iteration")
        return None if best is None or self.is_linear else int(best) + 1

    def _count(self, name: str) -> int:
        return int(self.learner["learner_model_param"].get(name, 1))

    @property
    def width(self) -> int:
        return self._count("num_feature")

    @property
    def outputs(self) -> int:
        return max(1, self._count("num_class"), self._count("num_target"))

    @property
    def base_score(self) -> Floats:
        """One number an output. It is saved as `0.24`, as `[2.4E-1]`, or as a list with one a class."""
        text = str(self.learner["learner_model_param"]["base_score"])
        return np.broadcast_to(_as_float32(text.strip("[] ").split(",")), self.outputs)

    @cached_property
    def categories(self) -> dict[int, list[Any]]:
        """The categories of each column that was fitted from a frame; XGBoost stores them from 3.1 on."""
        known: dict[int, list[Any]] = {}
        for column, entry in enumerate(self.model.get("cats", {}).get("enc", ())):
            values = np.asarray(entry["values"])
            if len(ends := entry.get("offsets", ())):
                text = values.astype(np.uint8).tobytes()
                known[column] = [text[a:b].decode(errors="replace") for a, b in pairwise(ends)]
            elif len(values):
                known[column] = values.tolist()
        return known

    @property
    def omits_categories(self) -> bool:
        """Whether it has categorical splits, and was saved before XGBoost stored the categories."""
        return tuple(self.root.get("version", ())) < (3, 1) and bool(self.sets)

    @property
    def drop_weights(self) -> Floats | None:
        """What DART multiplies each tree by. Newer versions keep these under the name gbtree."""
        weights = self.learner["gradient_booster"].get("weight_drop", self.model.get("weight_drop", ()))
        return _as_float32(weights) if len(weights) else None

    def trees_in(self, rounds: int | None) -> int:
        """How many trees the first `rounds` rounds grew; None stands for all."""
        if rounds is None or self.is_linear:
            return len(self.trees)
        if "iteration_indptr" in self.model:
            return int(self.model["iteration_indptr"][rounds])
        return rounds * self.outputs * int(self.model["gbtree_model_param"].get("num_parallel_tree", 1))

    def joined(self, key: str) -> Any:
        """One per-node array of every tree, end to end."""
        return np.concatenate([tree[key] for tree in self.trees] or [[]])

    @cached_property
    def conditions(self) -> Floats:
        """A row goes left when its cell, as float32, is below this. At a leaf, the leaf's value."""
        return _as_float32(self.joined("split_conditions"))

    @cached_property
    def nodes(self) -> Nodes:
        keys = ("default_left", "left_children", "right_children")
        missing_left, left, right = map(self.joined, keys)
        threshold = float32_below(self.conditions)
        joined = Tree(self.joined("split_indices"), threshold, missing_left, left, right, self.conditions)
        return Nodes.flat([len(tree["left_children"]) for tree in self.trees], joined)

    @cached_property
    def used_columns(self) -> Ints:
        return np.unique(self.nodes.feature[self.nodes.left >= 0])

    @cached_property
    def sets(self) -> dict[int, Ints]:
        """The codes that go right at each split on a categorical column."""
        return {
            int(root + node): np.unique(np.asarray(tree["categories"][start : start + size], np.int64))
            for root, tree in zip(self.nodes.roots, self.trees, strict=True)
            if len(tree.get("categories_nodes", ()))
            for node, start, size in zip(*(tree[key] for key in _PER_SET), strict=True)
            if self.nodes.left[root + node] >= 0
        }

    @property
    def has_vector_leaves(self) -> bool:
        return any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in self.trees)

    def vector_leaves(self) -> Floats:
        """Nodes by outputs, for trees that serve all classes at once."""
        parts = []
        for tree in self.trees:
            leaves = _as_float32(tree.get("leaf_weights", tree["base_weights"])).reshape(-1, self.outputs)
            # From 3.2 on, a leaf's right child is its place among the leaves.
            is_leaf = np.asarray(tree["left_children"]) < 0
            parts.append(
                leaves[np.where(is_leaf, tree["right_children"], 0)] if "leaf_weights" in tree else leaves
            )
        return np.concatenate(parts)

    def vetted(self) -> bytearray:
        """The model as JSON that is safe to load. XGBoost trusts every index and count in a file."""
        limits.COLUMNS.check(self.width, "The model")
        limits.CLASSES.check(self.outputs, "The model")
        limits.TREES.check(len(self.trees), "The model")
        need(self.width > 0 and len(self.learner.get("feature_names", ())) in (0, self.width), "columns")
        need(np.isfinite(self.base_score).all(), "base score")
        need(min(self._count("num_class"), self._count("num_target") - 1) >= 0, "classes")
        if self.is_linear:
            need(len(self.model["weights"]) == (self.width + 1) * self.outputs, "weights")
        else:
            self._vet_trees()
        # Written afresh, so that the library cannot read the text in another way than it was read here.
        text = json.dumps(_without_metadata(self.root), separators=(",", ":"), default=np.ndarray.tolist)
        return bytearray(text.encode())

    def _vet_trees(self) -> None:
        count = len(self.trees)
        groups = np.asarray(self.model["tree_info"])
        need(int(self.model["gbtree_model_param"]["num_trees"]) == count == len(groups), "number of trees")
        need(((groups >= 0) & (groups < self.outputs)).all(), "classes")
        need([tree["id"] for tree in self.trees] == list(range(count)), "tree numbers")
        need(self.drop_weights is None or len(self.drop_weights) == count, "tree weights")
        need(
            self.drop_weights is not None or "gbtree" not in self.learner["gradient_booster"], "tree weights"
        )
        ends = np.asarray(self.model.get("iteration_indptr", [0, count]))
        need(ends[0] == 0 and ends[-1] == count and (np.diff(ends) >= 0).all(), "rounds")
        for tree in self.trees:
            self._vet_tree(tree)
        self.nodes.vet(self.width)
        need((self.joined("left_children") >= -1).all(), "children")
        unread = set(np.flatnonzero(np.isnan(self.conditions)).tolist())
        need(unread <= self.sets.keys() or self.has_vector_leaves, "thresholds")
        limits.MODEL_BYTES.check(sum(int(codes[-1]) // 8 for codes in self.sets.values()), "The model")
        if self.has_vector_leaves:
            need(len(self.vector_leaves()) == len(self.nodes.left), "leaves")

    def _vet_tree(self, tree: Json) -> None:
        shape = tree["tree_param"]
        size = int(shape["num_nodes"])
        vector = int(shape["size_leaf_vector"])
        left = np.asarray(tree["left_children"])
        lengths = {len(tree[key]) for key in (*_PER_NODE, "split_type") if key in tree}
        need(lengths == {size} == {len(left)} and vector in (0, 1, self.outputs), "node arrays")
        need(int(shape["num_feature"]) <= self.width, "columns")
        need((vector > 1) == (int(self.trees[0]["tree_param"]["size_leaf_vector"]) > 1), "leaves")
        parents, right = np.asarray(tree["parents"]), np.asarray(tree["right_children"])
        inner = np.flatnonzero(left >= 0)
        need(((parents[1:] >= 0) & (parents[1:] < size)).all() and parents[0] in (-1, 2**31 - 1), "parents")
        need((parents[left[inner]] == inner).all() and (parents[right[inner]] == inner).all(), "parents")
        # The library finds a right child by adding 1 to the left.
        need((right[inner] == left[inner] + 1).all(), "children")
        need("leaf_weights" not in tree or (right >= 0).all(), "leaves")
        codes = np.asarray(tree.get("categories", ()))
        at, start, length = (np.asarray(tree.get(key, ())) for key in _PER_SET)
        need(np.array_equal(at, np.flatnonzero(tree.get("split_type", ()))), "categorical splits")
        need(len(at) == len(start) == len(length) and ((codes >= 0) & (codes < _CODES)).all(), "categories")
        need(((start >= 0) & (length > 0) & (start <= len(codes) - length)).all(), "categories")
