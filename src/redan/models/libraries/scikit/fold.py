"""Folding a pipeline's steps into its model, to give a form over the raw features, where edits are made.

A first layer is multiplied by the steps' linear map. A tree's thresholds are taken back to raw units.
"""

from dataclasses import replace

import numpy as np

from redan.core.arrays import Bools, Floats, Ints
from redan.models.detector import NotLowerable
from redan.models.forms import SINGLE, Dense, Forest, Form, Layer, Linear, LinearForest, Lowered
from redan.models.forms.composite import has_linear_leaves, map_forms, simple_forms
from redan.models.libraries.scikit.columns import LARGEST, Columns, Lookup
from redan.models.libraries.scikit.encoders import fill_missing
from redan.models.libraries.scikit.stages import as_features, over_raw, require_linear, require_numeric
from redan.models.trees import Nodes, Tree


def fold(lowered: Lowered, columns: Columns) -> Lowered:
    """The same scores from raw rows, given a model of these columns."""
    require_numeric(columns)
    if lowered.form.width != len(columns):
        raise NotLowerable("its steps do not agree on the number of columns")
    if lowered.fill is not None:
        columns = fill_missing(columns, lowered.fill)
    only_trees = all(isinstance(part, Forest) for part in simple_forms(lowered.form))
    if only_trees:
        columns = as_features(columns, (columns.source < 0) & ~columns.coded.astype(bool))
    else:
        columns = summed(columns)
    is_mixed = ((columns.source < 0) & ~columns.coded.astype(bool)).any()
    if has_linear_leaves(lowered.form) and (is_mixed or _reads_stages(columns)):
        if not isinstance(lowered.form, LinearForest):
            raise NotLowerable("it has linear leaves and many classes, behind a step that is not a scaler")
        # Splits and leaves must read the same features.
        own = as_features(columns, np.ones(len(columns), bool))
        return Lowered(from_features(lowered.form.remap(own.source, own.width), own), lowered.link)
    form = map_forms(lambda part: _fold_form(part, columns), lowered.form)
    return Lowered(form, lowered.link, None if only_trees else missing_fill(columns))


def summed(columns: Columns) -> Columns:
    """The columns for a model that reads their linear description. Behind a stage, stages fill the gaps."""
    require_linear(columns)
    if not _reads_stages(columns):
        return columns
    return as_features(columns, ~np.isnan(columns.fill) @ columns.gross > 0)


def from_features(form: Form, columns: Columns) -> Form:
    """A form over the features of `summed` columns, as one of the raw features."""
    return over_raw(form, np.flatnonzero(_features_read(columns)), columns.features)


def missing_fill(columns: Columns) -> Floats | None:
    """The `Lowered.fill` of any form but a forest, whose splits each say where a missing cell goes."""
    if _reads_stages(columns):
        return None
    # A sum would carry a missing cell of a feature that the pipeline drops.
    fill = np.where(np.isnan(columns.fill) & ~_features_read(columns), 0.0, columns.fill)
    fill = fill[: len(columns.features.types)]
    if np.isinf(fill).any():
        raise NotLowerable("it fills one column's missing cells with two different values")
    return None if np.isnan(fill).all() else fill


def _reads_stages(columns: Columns) -> bool:
    return bool(_features_read(columns)[len(columns.features.types) :].any())


def _features_read(columns: Columns) -> Bools:
    """For each feature, whether it reaches any of the columns."""
    return np.bincount(columns.gross.indices, minlength=columns.width) > 0


def _fold_form(form: Form, columns: Columns) -> Form:
    if isinstance(form, Forest):
        forest = _fold_forest(form, columns)
        return over_raw(forest, forest.used, columns.features)
    if not isinstance(form, Linear | Dense) or form.centre is not None:
        raise NotLowerable("its last step has a scaler of its own")
    if columns.single:
        form = replace(form, precision=SINGLE)
    all_raw = columns.roundings == 0 and (columns.source >= 0).all()
    if all_raw and _features_read(columns).sum() == len(columns):
        form = form.remap(columns.source, columns.width)
    elif isinstance(form, Linear):
        form = replace(form, layer=_fold_layer(form.layer, columns))
    else:
        form = replace(form, layers=(_fold_layer(form.layers[0], columns), *form.layers[1:]))
    return from_features(form, columns)


def _fold_layer(layer: Layer, columns: Columns) -> Layer:
    # Beyond one term for each non-zero feature, the library adds one for each shifted or repeated column.
    repeated = columns.gross.nnz - np.count_nonzero(_features_read(columns))
    more_terms = min(np.count_nonzero(columns.gross_shift) + repeated, len(columns))
    return replace(
        layer,
        weights=columns.weights @ layer.weights,
        bias=columns.shift @ layer.weights + layer.bias,
        gross=columns.gross @ layer.sizes,
        gross_bias=columns.gross_shift @ layer.sizes + layer.bias_sizes,
        roundings=int(layer.roundings + columns.roundings + more_terms),
    )


def _fold_forest(forest: Forest, columns: Columns) -> Forest:
    looked_up = forest.used[columns.source[forest.used] < 0]
    nodes = Nodes.from_forest(forest)
    splits = np.flatnonzero(forest.feature >= 0)
    is_raw = columns.source[forest.feature[splits]] >= 0
    on_raw = splits[is_raw]
    column = forest.feature[on_raw]
    nodes.feature[on_raw] = columns.source[column]
    nodes.missing_left[on_raw] = _goes_left(forest, on_raw, columns.missing()[column])
    threshold = forest.threshold[on_raw]
    # A split that parts missing cells from all others sends an infinite cell left, too.
    nodes.threshold[on_raw] = np.where(threshold == np.inf, np.inf, columns.last_at_most(column, threshold))
    nodes = _guard_domains(nodes, forest, on_raw[~columns.is_ordered[column]], columns)
    if is_raw.all() and len(nodes.left) == len(forest.left):
        return replace(
            forest,
            width=columns.width,
            feature=nodes.feature,
            threshold=nodes.threshold,
            missing_left=nodes.missing_left,
        )
    lookups = {column: _after_steps(columns, column) for column in looked_up}
    nodes = _expand_lookups(nodes, forest, {node: lookups[forest.feature[node]] for node in splits[~is_raw]})
    return nodes.forest(
        columns.width, bias=forest.bias, precision=forest.precision, extra_slack=forest.extra_slack
    )


def _goes_left(forest: Forest, nodes: Ints | int, values: Floats) -> Bools:
    return np.where(np.isnan(values), forest.missing_left[nodes], values <= forest.threshold[nodes])


def _guard_domains(nodes: Nodes, forest: Forest, splits: Ints, columns: Columns) -> Nodes:
    """A step makes a cell below its domain missing. Where that goes right, a further split sends it there."""
    if not len(splits):
        return nodes
    column, place = np.unique(forest.feature[splits], return_inverse=True)
    last = columns.last_undefined(column)
    below = columns.values(column, last)
    if not np.array_equal(below, columns.values(column, -LARGEST), equal_nan=True):
        raise NotLowerable("two of its steps are each undefined for some values of one column")
    goes_right = ~_goes_left(forest, splits, below[place])
    at, cut = splits[goes_right], last[place[goes_right]]
    guards = Tree(nodes.feature[at], cut, np.zeros(len(at), bool), nodes.right[at], nodes.left[at], 0.0 * at)
    guarded = nodes.extended(guards)
    guarded.left[at] = len(nodes.left) + np.arange(len(at))
    return guarded


def _after_steps(columns: Columns, column: int) -> Lookup:
    """A column's lookup, with the later steps applied to its values."""
    lookup = columns.coded[column]
    before = np.array([*lookup.values, lookup.default, lookup.missing])
    values = columns.values(np.full(len(before), column), before)
    return lookup._replace(values=values[:-2], default=values[-2], missing=values[-1])


def _expand_lookups(nodes: Nodes, forest: Forest, lookups: dict[int, Lookup]) -> Nodes:
    """Turn the splits on looked-up columns, the keys of `lookups`, into splits on raw features."""
    added: list[tuple[int, float, bool, int, int, float]] = []
    sets = {}
    for node, lookup in lookups.items():
        *keys_left, default_left, missing_left = _goes_left(
            forest, node, np.array([*lookup.values, lookup.default, lookup.missing])
        )
        usual, other = forest.left[node], forest.right[node]
        if not default_left:
            usual, other = other, usual
        # The keys that lead to the other child than the default does.
        differs = np.array(keys_left, bool) != default_left
        keys = lookup.keys[differs]
        if lookup.feature >= 0:
            nodes.feature[node] = lookup.feature
            nodes.missing_left[node] = missing_left != default_left
            nodes.left[node], nodes.right[node] = other, usual
            sets[node] = (keys, lookup.ends[differs])
            continue
        # At most one indicator of a text column is set, so ask after those keys in turn.
        if_unset = usual
        for feature in keys[1:]:
            added.append((feature, 0.5, True, if_unset, other, 0.0))
            if_unset = len(nodes.left) + len(added) - 1
        nodes.feature[node] = keys[0] if len(keys) else 0
        nodes.threshold[node] = 0.5
        nodes.missing_left[node] = True
        nodes.left[node] = if_unset
        nodes.right[node] = other if len(keys) else if_unset
    return nodes.extended(Tree.from_rows(added)).on_sets(sets)
