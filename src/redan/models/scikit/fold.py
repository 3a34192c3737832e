"""Rewriting a model of transformed columns as one of the raw features, where rules and edits live."""

from dataclasses import replace
from typing import Any

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, last_float
from redan.models.detector import NotLowerable
from redan.models.forms import SINGLE, Blend, Dense, Forest, Form, Layer, Linear, Lowered
from redan.models.forms.blend import plain_forms
from redan.models.scikit.columns import Columns, Lookup
from redan.models.scikit.encoders import fill_missing
from redan.models.scikit.transformers import numeric
from redan.models.trees import Nodes, Tree, float32_at_most


def fold(lowered: Lowered, columns: Columns) -> Lowered:
    """The same scores from raw rows, given a model of these columns."""
    columns = numeric(columns)
    if lowered.form.width != len(columns):
        raise NotLowerable("its steps do not agree on the number of columns")
    if lowered.fill is not None:
        columns = fill_missing(columns, lowered.fill)
    form = lowered.form
    parts = plain_forms(form)
    folded = [_fold_form(part, columns) for part in parts]
    if isinstance(form, Blend):
        members = (replace(member, form=part) for member, part in zip(form.members, folded, strict=True))
        form = replace(form, members=tuple(members))
    else:
        form = folded[0]
    if all(isinstance(part, Forest) for part in parts):
        return Lowered(form, lowered.link)
    return Lowered(form, lowered.link, missing_fill(columns))


def missing_fill(columns: Columns) -> Floats | None:
    """The `Lowered.fill` of any form but a forest."""
    # A sum would carry a missing cell of a feature that the pipeline drops.
    fill = np.where(np.isnan(columns.fill) & ~reads(columns), 0.0, columns.fill)
    if np.isinf(fill).any():
        raise NotLowerable("it fills one column's missing cells with two different values")
    return None if np.isnan(fill).all() else fill


def linear_only(columns: Columns) -> Columns:
    if reason := next(filter(None, numeric(columns).bent), None):
        raise NotLowerable(
            f"its step {reason} is not linear, and only trees are followed through such a step"
        )
    return columns


def reads(columns: Columns) -> Bools:
    """For each raw feature, whether it reaches any of the columns."""
    return np.bincount(columns.gross.indices, minlength=columns.width) > 0


def _fold_form(form: Any, columns: Columns) -> Form:
    if isinstance(form, Forest):
        return _fold_forest(form, columns)
    linear_only(columns)
    precision = max(form.precision, SINGLE if columns.single or columns.rounded else 0)
    if columns.roundings == 0 and (columns.source >= 0).all() and reads(columns).sum() == len(columns):
        return replace(form.remap(columns.source, columns.width), precision=precision)
    if isinstance(form, Linear) and form.centre is None:
        return Linear(_fold_layer(form.layer, columns), precision)
    if isinstance(form, Dense) and form.centre is None:
        return Dense((_fold_layer(form.layers[0], columns), *form.layers[1:]), precision)
    raise NotLowerable("its last step has a scaler of its own")


def _fold_layer(layer: Layer, columns: Columns) -> Layer:
    # Beyond one term for each non-zero feature, the library adds one for each shifted or repeated column.
    terms = np.count_nonzero(columns.gross_shift) + columns.gross.nnz - np.count_nonzero(reads(columns))
    return replace(
        layer,
        weights=columns.weights @ layer.weights,
        bias=columns.shift @ layer.weights + layer.bias,
        gross=columns.gross @ layer.sizes,
        gross_bias=columns.gross_shift @ layer.sizes + layer.bias_sizes,
        roundings=int(layer.roundings + columns.roundings + min(terms, len(columns))),
    )


def _fold_forest(forest: Forest, columns: Columns) -> Forest:
    inner = np.flatnonzero(forest.feature >= 0)
    column = forest.feature[inner]
    for used in forest.used[columns.source[forest.used] < 0]:
        if columns.coded[used] is None:
            raise NotLowerable(f"its trees split on the output of {columns.names[used]}, which mixes columns")
    feature, threshold = forest.feature.copy(), forest.threshold.copy()
    missing_left = forest.missing_left.copy()
    direct = columns.source[column] >= 0
    nodes, column = inner[direct], column[direct]
    feature[nodes] = columns.source[column]
    missing_left[nodes] = _goes_left(forest, nodes, columns.missing()[column])
    if columns.steps:
        threshold[nodes] = _raw_thresholds(columns, column, threshold[nodes])
    elif columns.rounded:
        threshold[nodes] = float32_at_most(threshold[nodes])
    if direct.all():
        return replace(
            forest, width=columns.width, feature=feature, threshold=threshold, missing_left=missing_left
        )
    left = np.where(forest.feature < 0, -1, forest.left)
    tree = Nodes(forest.roots, feature, threshold, missing_left, left, np.array(forest.right), forest.value)
    looked_up = {used: _transformed(columns, used) for used in forest.used if columns.source[used] < 0}
    asked = {node: looked_up[forest.feature[node]] for node in inner[~direct]}
    return _expand(tree, forest, asked, columns.rounded).forest(
        columns.width, forest.bias, forest.precision, forest.extra_slack
    )


def _goes_left(forest: Forest, nodes: Any, values: Any) -> Bools:
    return np.where(np.isnan(values), forest.missing_left[nodes], values <= forest.threshold[nodes])


def _raw_thresholds(columns: Columns, column: Ints, threshold: Floats) -> Floats:
    """For each split, the largest raw value that the steps take to its left, by bisecting the floats."""
    largest = np.finfo(np.float64).max
    pairs, back = np.unique(column + 1j * np.clip(threshold, -largest, largest), return_inverse=True)
    column, threshold = pairs.real.astype(np.int64), pairs.imag
    return last_float(lambda raw: columns.values(column, columns.cast(raw)) <= threshold, len(pairs))[back]


def _transformed(columns: Columns, column: int) -> Lookup:
    """A column's lookup, with the later steps applied to its values."""
    lookup = columns.coded[column]
    start = np.array([*lookup.values, lookup.default, lookup.missing])
    values = columns.values(np.full(len(start), column), start)
    return lookup._replace(values=values[:-2], default=values[-2], missing=values[-1])


def _expand(nodes: Nodes, forest: Forest, asked: dict[int, Lookup], rounded: bool) -> Nodes:
    """Turn each split on a looked-up column into questions about raw features. Writes to `nodes`."""
    added: list[tuple[int, float, bool, int, int, float]] = []
    sets = {}
    for node, lookup in asked.items():
        sides = _goes_left(forest, node, np.array([*lookup.values, lookup.default, lookup.missing]))
        usual, other = (forest.left, forest.right) if sides[-2] else (forest.right, forest.left)
        differ = sides[:-2] != sides[-2]
        if lookup.feature >= 0:
            nodes.feature[node], nodes.missing_left[node] = lookup.feature, sides[-1] != sides[-2]
            nodes.left[node], nodes.right[node] = other[node], usual[node]
            keys = lookup.keys[differ]
            sets[node] = (-float32_at_most(-keys), float32_at_most(keys)) if rounded else (keys, keys)
            continue
        features = lookup.keys[differ]
        # One indicator of a text column is set: ask in turn after those that lead the other way.
        rest = usual[node]
        for feature in features[1:]:
            added.append((feature, 0.5, True, rest, other[node], 0.0))
            rest = len(nodes.left) + len(added) - 1
        nodes.feature[node], nodes.threshold[node] = (features[0] if len(features) else 0), 0.5
        nodes.missing_left[node], nodes.left[node] = True, rest
        nodes.right[node] = other[node] if len(features) else rest
    return nodes.extended(Tree(*np.array(added, np.float64).reshape(-1, 6).T)).on_sets(sets)
