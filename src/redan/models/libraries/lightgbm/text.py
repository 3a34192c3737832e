"""The text in which LightGBM saves a model: reading it, and vetting it before the library does."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from redan.core import limits
from redan.core.arrays import Bools, Floats, Ints
from redan.models.trees import Array, Nodes, Tree, need

# LightGBM reads any cell no larger than this as 0.
ZERO = float(np.float32(1e-35))
# The two low bits of a split's `decision_type`, and the values of the two above them.
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_ZERO_MISSING, _NAN_MISSING = 1, 2

_PER_SPLIT = ("split_feature", "threshold", "decision_type", "left_child", "right_child")
_LINEAR = {"leaf_const": float, "num_features": np.int32, "leaf_features": np.int32, "leaf_coeff": float}
_TREE = ("num_leaves", "num_cat", *_PER_SPLIT, "leaf_value", "cat_boundaries", "cat_threshold", "is_linear")
_HEADER = ("version", "num_class", "num_tree_per_iteration", "max_feature_idx", "objective", "feature_names")
_START, _END = re.compile(b"\nTree="), b"\nend of trees"
_NUMBER_CHARACTERS = b"-+.0123456789einf "
# Numbers are parsed from about this much text at a time, since each takes several times its room meanwhile.
PARSED_BYTES = 2**21


def _fields(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.split("\n") if line)


@dataclass(frozen=True)
class ModelText:
    """A saved model: `key=value` lines for the whole and for each tree, then the training settings."""

    header: dict[str, str]
    trees: list[dict[str, str]]
    tail: str

    @classmethod
    def read(cls, text: str | bytes) -> Self:
        """A large model is never copied whole, and of its trees only what scoring needs is kept."""
        data = (text.encode() if isinstance(text, str) else text).replace(b"\r", b"")
        starts = [found.start() for found in islice(_START.finditer(data), limits.TREES.most + 1)]
        limits.TREES.check(len(starts), "The model")
        end = data.find(_END)
        if end < 0:
            raise ValueError("it is cut short")
        starts = [start for start in starts if start < end]
        blocks = (_fields(data[a:b].decode(errors="replace")) for a, b in pairwise([0, *starts, end]))
        header = next(blocks)
        trees = [{key: block[key] for key in (*_TREE, *_LINEAR) if key in block} for block in blocks]
        return cls(header, trees, data[end + len(_END) :].decode(errors="replace"))

    @property
    def names(self) -> list[str]:
        return self.header["feature_names"].split(" ")

    @property
    def width(self) -> int:
        return int(self.header["max_feature_idx"]) + 1

    @property
    def outputs(self) -> int:
        return int(self.header["num_tree_per_iteration"])

    @property
    def objective(self) -> str:
        """The first word of a line such as `binary sigmoid:1`."""
        return next(iter(self.header.get("objective", "").split()), "custom")

    @property
    def objective_settings(self) -> dict[str, str]:
        """The rest of that line."""
        return dict(setting.partition(":")[::2] for setting in self.header.get("objective", "").split()[1:])

    @property
    def is_linear(self) -> bool:
        return any(int(tree.get("is_linear", 0)) for tree in self.trees)

    @property
    def categorical(self) -> list[int]:
        """The columns that were declared categorical."""
        if found := re.search(r"^\[categorical_feature: (\d+(,\d+)*)\]$", self.tail, re.MULTILINE):
            return sorted({int(column) for column in found[1].split(",")})
        ranges = self.header.get("feature_infos", "").split(" ")
        return [column for column, seen in enumerate(ranges) if seen[:1] not in "[n"]

    @property
    def frame_categories(self) -> list[list[object]]:
        """The categories of each categorical column of the training frame, in order."""
        found = re.search(r"^pandas_categorical:(.*)$", self.tail, re.MULTILINE)
        return (json.loads(found[1]) if found else None) or []

    @property
    def metadata(self) -> dict[str, str]:
        """The `key=value` lines after the trees, where Redan's own exports record their training rows."""
        return _fields(self.tail)

    def _joined(self, key: str, kind: type, counts: Ints | None = None) -> Array:
        """The numbers under `key` of all the trees, end to end. Each tree must have its one of `counts`."""
        texts = [tree.get(key, "") for tree in self.trees]
        batch = np.cumsum([len(text) for text in texts]) // PARSED_BYTES
        parts: list[Array] = [np.empty(0, kind)]
        for first, end in pairwise([0, *np.flatnonzero(np.diff(batch)) + 1, len(texts)]):
            lists = (
                pl.Series(texts[first:end], dtype=pl.String).str.split(" ").list.filter(pl.element() != "")
            )
            need(counts is None or np.array_equal(lists.list.len(), counts[first:end]), "node arrays")
            words = lists.explode().drop_nulls()
            numbers = words.cast(pl.Series(parts[0]).dtype, strict=False)
            need(not numbers.has_nulls(), "numbers")
            parts.append(numbers.to_numpy().copy())
        return np.concatenate(parts)

    @cached_property
    def _leaves(self) -> Ints:
        """How many each tree has. None can claim more than its text has room for."""
        leaves = [int(tree["num_leaves"]) for tree in self.trees]
        need(
            all(0 < n <= len(tree["leaf_value"]) for n, tree in zip(leaves, self.trees, strict=True)),
            "leaves",
        )
        return np.array(leaves, np.int32)

    @cached_property
    def _is_split(self) -> Bools:
        """Each tree's nodes are its splits and then its leaves."""
        leaves = self._leaves
        return np.repeat(np.tile([True, False], len(leaves)), np.column_stack([leaves - 1, leaves]).ravel())

    def per_split(self, key: str, kind: type) -> Array:
        """A number for each split, as it is written."""
        return self._joined(key, kind, self._leaves - 1)

    def _per_node(self, per_split: Array, at_leaves: ArrayLike = 0) -> Array:
        column = np.empty(len(self._is_split), per_split.dtype)
        column[self._is_split], column[~self._is_split] = per_split, at_leaves
        return column

    @cached_property
    def _decisions(self) -> Ints:
        return self._per_node(self.per_split("decision_type", np.int8))

    @property
    def zero_as_missing(self) -> Bools:
        return (self._decisions >> 2 == _ZERO_MISSING) & (self._decisions & _CATEGORICAL == 0)

    @cached_property
    def nodes(self) -> Nodes:
        splits = np.repeat(self._leaves - 1, self._leaves - 1)

        def children(key: str) -> Ints:
            child = self.per_split(key, np.int32)
            need(((child < splits) & (~child <= splits)).all(), "children")
            # A negative child is the bitwise complement of a leaf's number.
            return self._per_node(np.where(child < 0, splits + ~child, child), -1)

        cut = self.per_split("threshold", np.float64)
        need(not np.isnan(cut).any(), "thresholds")
        # Every cell within ZERO of 0 goes the way that 0 does.
        tiny = np.abs(cut) <= ZERO
        cut[tiny] = np.where(cut[tiny] < 0, np.nextafter(-ZERO, -1), ZERO)
        cut = self._per_node(cut, ZERO)
        # A split that knows of no missing cells reads one as 0.
        decides = (self._decisions >> 2 == _ZERO_MISSING) | (self._decisions >> 2 == _NAN_MISSING)
        missing_left = np.where(decides, self._decisions & _DEFAULT_LEFT > 0, cut >= 0)
        missing_left &= self._decisions & _CATEGORICAL == 0
        value = self._per_node(np.zeros(1), self._joined("leaf_value", np.float64, self._leaves))
        feature = self._per_node(self.per_split("split_feature", np.int32))
        left, right = children("left_child"), children("right_child")
        nodes = Nodes.flat(2 * self._leaves - 1, Tree(feature, cut, missing_left, left, right, value))
        # These are kept for as long as the model is, so they take half the room.
        left[:], right[:] = nodes.left, nodes.right
        return replace(nodes, feature=feature, left=left, right=right)

    def linear_leaves(self) -> tuple[Floats, Ints, Ints, Floats]:
        """Each leaf's constant; and for each term of a leaf, that leaf, its column and its coefficient."""
        need(all(int(tree.get("is_linear", 0)) for tree in self.trees), "linear leaves")
        constants, counts, columns, slopes = (self._joined(key, kind) for key, kind in _LINEAR.items())
        return constants, np.repeat(np.arange(len(counts)), counts), columns, slopes

    @cached_property
    def sets(self) -> dict[int, Ints]:
        """The codes that go left at each split on a categorical column."""
        sets: dict[int, Ints] = {}
        categorical = np.flatnonzero(self._decisions & _CATEGORICAL)
        owners = np.searchsorted(self.nodes.roots, categorical, "right") - 1
        for owner in np.unique(owners):
            tree = self.trees[owner]
            ends = np.array(tree["cat_boundaries"].split(), np.int64)
            words = np.array(tree["cat_threshold"].split(), "<u4")
            need(len(ends) == int(tree["num_cat"]) + 1 and ends[-1] == len(words), "categories")
            need(ends[0] == 0 and (np.diff(ends) >= 0).all(), "categories")
            for node in categorical[owners == owner]:
                place = self.nodes.threshold[node]
                need(0 <= place < len(ends) - 1, "categories")
                bits = words[ends[int(place)] : ends[int(place) + 1]].view(np.uint8)
                sets[int(node)] = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
        return sets

    def vetted(self) -> Iterator[str]:
        """The model as safe pieces of text to load. LightGBM trusts every index and count in a file."""
        limits.COLUMNS.check(self.width, "The model")
        limits.CLASSES.check(self.outputs, "The model")
        classes = int(self.objective_settings["num_class"]) if self.objective.startswith("multiclass") else 1
        need(0 < self.outputs == int(self.header["num_class"]), "classes")
        need(classes == self.outputs or self.objective == "custom", "classes")
        need(self.trees and len(self.trees) % self.outputs == 0, "number of trees")
        need(len(self.names) == self.width and all(self.names), "column names")
        self._vet_trees()
        owners = set(np.searchsorted(self.nodes.roots, list(self.sets), "right") - 1)

        lines = ["tree", *(f"{key}={self.header[key]}" for key in _HEADER if key in self.header)]
        lines += ["label_index=0", "feature_infos=" + " ".join(["none"] * self.width)]
        if "average_output" in self.header:
            lines.append("average_output")
        need(not any("\0" in line for line in lines), "header")
        yield "\n".join([*lines, ""])
        for number, tree in enumerate(self.trees):
            need(not "".join(tree.values()).encode().translate(None, _NUMBER_CHARACTERS), "numbers")
            kept = tree if number in owners else tree | {"num_cat": "0"}
            yield "\n".join(
                ["", f"Tree={number}", *(f"{key}={value}" for key, value in kept.items()), "", ""]
            )
        declared = f"[categorical_feature: {','.join(map(str, self.categorical))}]"
        yield "\n".join(["", "end of trees", "", "parameters:", declared, "", "end of parameters", ""])
        yield f"\npandas_categorical:{json.dumps(self.frame_categories or None)}\n"

    def _vet_trees(self) -> None:
        for tree, leaves in zip(self.trees, self._leaves, strict=True):
            if int(tree.get("is_linear", 0)):
                constants, counts, features, weights = (
                    np.array(tree[key].split(), kind) for key, kind in _LINEAR.items()
                )
                need(len(constants) == len(counts) == leaves and (counts >= 0).all(), "linear leaves")
                need(len(features) == len(weights) == counts.sum(), "linear leaves")
                need(((features >= 0) & (features < self.width)).all(), "linear leaves")
        need(((self._decisions >= 0) & (self._decisions < 12)).all(), "splits")
        self.nodes.vet(self.width)
