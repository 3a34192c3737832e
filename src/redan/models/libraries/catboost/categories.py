"""CatBoost's splits on categorical columns, as decision diagrams over Redan's features.

Such a split compares a hash, or a statistic of the training rows that agree with a row in a few columns. The
library is asked which way each combination of values goes, so its arithmetic is never imitated.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, blocks
from redan.models.coding import Coding
from redan.models.detector import NotLowerable
from redan.models.libraries.catboost.export import Json, number_hashes
from redan.models.trees import just_below

# A diagram has a row for each node, its root first: feature, threshold, missing_left, left and right.
# In place of a child, these say that the split's condition fails, or holds.
FAILS, HOLDS = -1, -2
# The multiplier with which the library makes a table's key of a category's hash, and its key for no entry.
_MULTIPLIER, _EMPTY_KEY = 0x4906BA494954CB65, 2**64 - 1
# Asking about more combinations of values than this would take minutes.
_MOST_COMBINATIONS = 2**22


class _Axis(NamedTuple):
    """One column, with a row of `cells` for each of the values that a split can tell apart."""

    feature: int
    cells: Floats
    # For a column of numbers: its cuts, and the row of `cells` that stands for each gap between them.
    cuts: Floats | None = None
    gaps: Ints | None = None
    missing_left: bool = True


def missing_goes_left(column: Json) -> bool:
    return not (column["has_nans"] and column["nan_value_treatment"] == "AsTrue")


def diagrams(saved: Json, coding: Coding, leaves: Callable[[Floats], Ints]) -> dict[int, Floats]:
    """The diagram of each categorical split, by its `split_index`. `leaves` gives each row's leaves."""
    info = saved["features_info"]
    floats = {each["feature_index"]: each for each in info.get("float_features", ())}
    columns = {each["feature_index"]: each for each in info.get("categorical_features", ())}
    # Splits are numbered through the borders of numbers, then single categories, then borders of statistics.
    reads: list[Sequence[Json]] = [() for each in floats.values() for _ in each["borders"] or ()]
    reads += [[{"cat_feature_index": key}] for key, each in columns.items() for _ in each.get("values", ())]
    reads += [statistic["elements"] for statistic in info.get("ctrs", ()) for _ in statistic["borders"]]
    # For the elements that some split reads: each such split, and a tree and a level at which it stands.
    places: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
    for number, tree in enumerate(saved.get("oblivious_trees", ())):
        for level, split in enumerate(tree["splits"] or ()):
            if split["split_type"] != "FloatFeature":
                places[json.dumps(reads[split["split_index"]])][split["split_index"]] = number, level
    category_axis = cache(lambda key: _category_axis(saved, columns[key], coding))
    found: dict[int, Floats] = {}
    asked = 0
    for elements, splits in places.items():
        keys = {each["cat_feature_index"] for each in json.loads(elements) if "cat_feature_index" in each}
        axes = sorted(map(category_axis, sorted(keys)), key=lambda axis: -len(axis.cells))
        axes += _border_axes(json.loads(elements), floats, coding)
        shape = [len(axis.cells) for axis in axes]
        asked += prod(shape)
        if asked > _MOST_COMBINATIONS:
            raise NotLowerable("it combines categorical columns that have too many values")
        trees, levels = np.array(list(splits.values())).T
        holds = np.empty((prod(shape), len(splits)), bool)
        for block in blocks(len(holds), 8 * coding.width + len(saved["oblivious_trees"])):
            choices = np.unravel_index(np.arange(len(holds))[block], shape)
            rows = np.zeros((len(choices[0]), coding.width))
            for axis, choice in zip(axes, choices, strict=True):
                rows[:, axis.feature : axis.feature + axis.cells.shape[1]] = axis.cells[choice]
            holds[block] = leaves(rows)[:, trees] >> levels & 1
        found |= {
            split: _diagram(axes, table.reshape(shape)) for split, table in zip(splits, holds.T, strict=True)
        }
    return found


def _border_axes(elements: Sequence[Json], floats: Mapping[int, Json], coding: Coding) -> list[_Axis]:
    """The numeric columns that a statistic reads, each only as far as which side of its borders a cell is."""
    axes = []
    for key in sorted({each["float_feature_index"] for each in elements if "border" in each}):
        cuts = np.unique([each["border"] for each in elements if each.get("float_feature_index") == key])
        feature = int(coding.starts[floats[key]["flat_feature_index"]])
        cells = np.append(cuts, np.inf)[:, None]
        axes.append(_Axis(feature, cells, cuts, np.arange(len(cells)), missing_goes_left(floats[key])))
    return axes


def _category_axis(saved: Json, column: Json, coding: Coding) -> _Axis:
    """Each of a categorical column's values, and then one that the model does not know."""
    position: int = column["flat_feature_index"]
    if position in coding.texts:
        count = len(coding.texts[position])
        return _Axis(coding.starts[position], np.eye(count + 1, count))
    values = _known_numbers(saved, column)
    gaps = np.full(2 * len(values) + 1, len(values))
    gaps[1::2] = np.arange(len(values))
    cuts = np.column_stack([just_below(values), values]).ravel()
    return _Axis(coding.starts[position], np.append(values, np.nan)[:, None], cuts, gaps)


def _known_numbers(saved: Json, column: Json) -> Floats:
    """The numbers that the model knows in a categorical column. It keeps hashes: all must be found."""

    def key_of(category_hash: int) -> int:
        signed = (category_hash + 2**31) % 2**32 - 2**31
        return _MULTIPLIER**2 * signed % 2**64

    keys = set(map(key_of, column.get("values", ())))
    alone = [{"cat_feature_index": column["feature_index"], "combination_element": "cat_feature_value"}]
    for name, table in saved.get("ctr_data", {}).items():
        if json.loads(name)["identifier"] == alone:
            keys |= set(map(int, table["hash_map"][:: table["hash_stride"]])) - {_EMPTY_KEY}
    known = sorted(float(each["value"]) for each in number_hashes() if key_of(each["hash"]) in keys)
    if not keys or len(known) < len(keys):
        raise NotLowerable(
            f"it does not show which numbers it knows in its categorical column {column['feature_id']!r}"
        )
    return np.array(known)


def _diagram(axes: Sequence[_Axis], holds: Bools) -> Floats:
    """A reduced ordered decision diagram of the truth table `holds`, which has a dimension for each axis."""
    nodes: dict[tuple[int, float, bool, int, int], int] = {}
    done: dict[tuple[int, bytes], int] = {}

    def node(feature: int, threshold: float, missing_left: bool, left: int, right: int) -> int:
        if left == right:
            return left
        return nodes.setdefault((feature, threshold, missing_left, left, right), len(nodes))

    def between(axis: _Axis, cuts: Floats, children: Sequence[int]) -> int:
        if len(set(children)) == 1:
            return children[0]
        middle = len(cuts) // 2
        left = between(axis, cuts[:middle], children[: middle + 1])
        right = between(axis, cuts[middle + 1 :], children[middle + 1 :])
        return node(axis.feature, cuts[middle], axis.missing_left, left, right)

    def decide(table: Bools) -> int:
        if table.all() or not table.any():
            return HOLDS if table.all() else FAILS
        key = table.ndim, table.tobytes()
        if key not in done:
            axis, children = axes[-table.ndim], list(map(decide, table))
            if axis.cuts is not None:
                done[key] = between(axis, axis.cuts, np.array(children)[axis.gaps].tolist())
            else:
                # As in `Coding`, the first indicator that is set decides.
                done[key] = children[-1]
                for offset, child in reversed(list(enumerate(children[:-1]))):
                    done[key] = node(axis.feature + offset, 0.5, True, done[key], child)
        return done[key]

    root = decide(holds)
    rows = np.array([*nodes][: root + 1] if root >= 0 else [(0, 0.0, True, root, root)], np.float64)[::-1]
    rows[:, 3:] = np.where(rows[:, 3:] < 0, rows[:, 3:], len(rows) - 1 - rows[:, 3:])
    return rows
