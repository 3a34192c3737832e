"""Following `Columns` through the steps that look values up: encoders, imputers and categoricals."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.models.detector import NotLowerable
from redan.models.forms import Stage
from redan.models.libraries.scikit import _compat
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.columns import Columns, FeatureList, Lookup, TextColumn, agreed_fill
from redan.models.libraries.scikit.kinds import sklearn_name
from redan.models.libraries.scikit.scoring_copy import on_arrays
from redan.models.libraries.scikit.stages import (
    as_features,
    require_numeric,
    table_stage,
    with_stage,
)
from redan.models.public_rows import Categories
from redan.models.trees import Array, just_below

# Taking a filled value back to raw units, and through the steps again, rounds this often.
_FILL_ROUNDINGS = 4
# A split on a numeric column's codes becomes two splits for each of its keys, up to this many keys.
_MOST_KEYS = 64
_NO_KEYS = np.empty(0)


def _is_nan(value: object) -> bool:
    return isinstance(value, float | np.floating) and bool(np.isnan(value))


def fill_missing(columns: Columns, values: Floats) -> Columns:
    """The columns after each missing cell takes its column's value."""
    term = columns.term
    # A derived feature may be missing though its source is not, as a logarithm may.
    is_derived = (term >= len(columns.features.types)) & np.isnan(columns.fill[term])
    filled = np.flatnonzero(
        (is_derived | (np.isnan(columns.missing()) & columns.is_affine)) & ~np.isnan(values)
    )
    scale = np.asarray(columns.weights.sum(axis=0))[filled]
    raw_values = (values[filled] - columns.shift[filled]) / scale
    # One feature may feed several columns, which need not agree.
    low, high = np.full((2, columns.width), np.nan)
    np.fmin.at(low, term[filled], raw_values)
    np.fmax.at(high, term[filled], raw_values)
    after = columns.through(lambda position, cells: np.where(np.isnan(cells), values[position], cells))
    fill = agreed_fill([columns.fill, low, high])
    return replace(after, fill=fill, roundings=columns.roundings + _FILL_ROUNDINGS)


def impute(imputer: Estimator, columns: Columns) -> Columns:
    """The output of a `SimpleImputer`."""
    if not _is_nan(imputer.missing_values):
        raise NotLowerable(f"its SimpleImputer step takes {imputer.missing_values!r} for a missing value")
    statistics = np.array(imputer.statistics_, object)
    kept = [
        column for column, value in enumerate(statistics) if imputer.keep_empty_features or not _is_nan(value)
    ]
    coded = columns.coded.copy()
    for column in columns.text():
        values = [statistics[column] if _is_nan(value) else value for value in coded[column].values]
        coded[column] = TextColumn(coded[column].features, np.array(values, object))
        statistics[column] = np.nan
    if any(isinstance(value, str) for value in statistics):
        raise NotLowerable("its SimpleImputer step fills a numeric column with text")
    # The statistics are cast to the type that the imputer was fitted on, and then to that of the rows.
    dtype = columns.float_dtype if imputer.strategy in ("mean", "median") else columns.dtype
    numbers = statistics.astype(np.float64)
    for cast in (_compat.imputer_fill_type(imputer), dtype):
        if isinstance(cast, np.dtype) and (cast.kind == "f" or (cast is not dtype and cast.kind != "O")):
            numbers = np.where(np.isnan(numbers), np.nan, np.nan_to_num(numbers).astype(cast))
    after = replace(fill_missing(columns, numbers), coded=coded).take(kept)
    after = after.as_array(object if _compat.imputer_fit_type(imputer).kind == "O" else dtype)
    if imputer.indicator_ is None or not len(imputer.indicator_.features_):
        return after
    return Columns.joined([after, _missing_indicators(columns.take(imputer.indicator_.features_))]).as_array()


def _missing_indicators(columns: Columns) -> Columns:
    require_numeric(columns)
    columns = as_features(columns, ~columns.is_ordered)
    lookups = [
        Lookup(feature, _NO_KEYS, _NO_KEYS, values=_NO_KEYS, default=0.0, missing=float(np.isnan(value)))
        for feature, value in zip(columns.source, columns.missing(), strict=True)
    ]
    return _looked_up(columns, list(columns.names), lookups).as_array(bool)


def encode(encoder: Estimator, columns: Columns) -> Columns:
    """The output of a `OneHotEncoder`, an `OrdinalEncoder` or a `TargetEncoder`.

    The encoder itself is asked about each value, so dropped and infrequent categories need no care.
    """
    one_hot = sklearn_name(encoder) == "OneHotEncoder"
    is_sparse = one_hot and encoder.sparse_output
    each = len(getattr(encoder, "encodings_", columns)) // len(columns)
    widths = _compat.one_hot_widths(encoder) if one_hot else [each] * len(columns)
    encoder = on_arrays(encoder)
    if one_hot:
        encoder.sparse_output = True
    columns = as_features(columns, ~columns.is_ordered & ~np.isin(np.arange(len(columns)), columns.text()))
    tried = _values_to_try(encoder, columns)
    outputs = _encode_probes(encoder, [probes for _, _, probes in tried])
    origin = np.repeat(np.arange(len(columns)), widths)
    lookups = []
    for output, column in enumerate(origin):
        keys, ends, probes = tried[column]
        values = outputs[:, [output]].toarray().ravel()[: len(probes)]
        default = values[len(keys)]
        listed = np.flatnonzero((values[: len(keys)] != default) & (keys <= ends))
        source = columns.source[column]
        lookups.append(Lookup(source, keys[listed], ends[listed], values[listed], default, values[-1]))
    encoded = _looked_up(columns, list(columns.names[origin]), lookups, as_tables=_MOST_KEYS)
    return replace(encoded.as_array(getattr(encoder, "dtype", np.float64)), sparse=is_sparse)


def _values_to_try(encoder: Estimator, columns: Columns) -> list[tuple[Array, Array, list[object]]]:
    """Each column's `Lookup.keys` and `ends`, and the cells to encode: those, an unknown one, a gap."""
    levels = []
    for name, text, known in zip(columns.names, columns.coded, encoder.categories_, strict=True):
        if isinstance(text, TextColumn):
            known = []
        if any(isinstance(value, str) for value in known):
            raise NotLowerable(f"its encoder reads text in {name!r}, which is not that column as it was")
        levels.append(np.array([value for value in known if value is not None and not _is_nan(value)], float))
    return [
        (text.features, text.features, list(text.values))
        if isinstance(text, TextColumn)
        else (np.nextafter(below, np.inf), ends, [*own, 2 * np.abs(own).max(initial=0) + 1, missing])
        for text, own, (below, ends), missing in zip(
            columns.coded, levels, columns.ranges_of(levels), columns.missing(), strict=True
        )
    ]


def is_raw(columns: Columns, column: int) -> bool:
    """Whether a column is its feature, but for missing cells."""
    if not columns.is_affine[column]:
        return False
    return bool(columns.weights[columns.source[column], column] == 1 and columns.gross_shift[column] == 0)


def _encode_probes(encoder: Estimator, probes: Sequence[Sequence[object]]) -> Matrix:
    """The encoder's output for rows that have, in each column, that column's cells to try.

    A cell that it refuses gets the first category's codes. Any would do: such a row has no score, so it
    is no evasion.
    """
    first_categories = [known[0] for known in encoder.categories_]
    all_numbers = all(known.dtype.kind in "iufb" for known in encoder.categories_)
    rows = np.array([first_categories] * max(map(len, probes)), np.float64 if all_numbers else object)
    for column, cells in enumerate(probes):
        known = set(encoder.categories_[column].tolist())
        for row, value in zip(rows, cells, strict=False):
            is_known = value in known or (_is_nan(value) and any(map(_is_nan, known)))
            if is_known or getattr(encoder, "handle_unknown", None) != "error":
                row[column] = value
    try:
        return sparse.csc_array(encoder.transform(rows), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise NotLowerable(f"its {sklearn_name(encoder)} step cannot read the values of the data") from error


def category_codes(columns: Columns, categories: Categories) -> Columns:
    """The columns as a booster reads a frame: each categorical one as its code, or NaN if it is unknown."""
    if not categories:
        return columns
    lookups = []
    for column, known in categories.items():
        text = columns.coded[column]
        if isinstance(text, TextColumn):
            code_of = {category: code for code, category in enumerate(known)}
            keys = text.features
            codes = np.array([code_of.get(value, np.nan) for value in text.values[:-1]], np.float64)
        elif is_raw(columns, column):
            keys = np.array(known, np.float64)
            codes = np.arange(float(len(known)))
        else:
            raise NotLowerable(
                f"its categorical column {columns.names[column]!r} is not that column as it was"
            )
        lookups.append(Lookup(columns.source[column], keys, keys, codes, default=np.nan, missing=np.nan))
    positions = np.array(list(categories))
    # A code is a small integer, which joins any floating-point type as it is.
    coded = _looked_up(columns, list(columns.names[positions]), lookups).as_array(np.int8)
    return replace(columns.replaced(positions, coded), polars=False)


def _looked_up(
    before: Columns, names: list[str], lookups: list[Lookup], as_tables: float = np.inf
) -> Columns:
    """One column for each lookup. Trees split on the table of a numeric one with over `as_tables` keys."""
    coded = np.full(len(lookups), None)
    for column, lookup in enumerate(lookups):
        coded[column] = lookup
    # Only a text column's lookup is a sum: its default, and each indicator's difference from that.
    texts = [lookup for lookup in lookups if lookup.feature < 0]
    starts = np.cumsum([0, *(len(lookup.keys) if lookup.feature < 0 else 0 for lookup in lookups)])
    differences = np.nan_to_num(
        np.concatenate([np.empty(0), *(text.values - text.default for text in texts)])
    )
    features = np.concatenate([np.empty(0, np.int64), *(text.keys for text in texts)])
    weights = sparse.csc_array((differences, features, starts), shape=(before.features.count, len(lookups)))
    shift = np.nan_to_num([lookup.default for lookup in lookups])
    has_gaps = np.array([np.isnan([*lookup.values, lookup.default]).any() for lookup in lookups])
    nonlinear = np.array([f"that gives {name!r} missing codes" for name in names], object)
    nonlinear[~has_gaps] = None
    columns = replace(
        before.of_features(names, np.full(len(lookups), -1)),
        coded=coded,
        nonlinear=nonlinear,
        weights=weights,
        gross=abs(weights),
        shift=shift,
        gross_shift=np.abs(shift),
    )
    numeric = ~has_gaps & [lookup.feature >= 0 for lookup in lookups]
    is_long = np.array([len(lookup.keys) > as_tables for lookup in lookups])
    for keeps_order, chosen in ((True, numeric & ~is_long), (False, numeric & is_long)):
        if len(index := np.flatnonzero(chosen)):
            own = [lookups[column] for column in index]
            build = partial(_lookup_tables, before.features, own)
            tables = with_stage(columns.take(index), build, keeps_order=keeps_order)
            columns = columns.replaced(index, fill_missing(tables, np.array([one.missing for one in own])))
    return columns


def _lookup_tables(features: FeatureList, lookups: Sequence[Lookup]) -> Stage:
    def values(table: Ints, cells: Floats) -> Floats:
        found = []
        for lookup, own in zip(lookups, np.split(cells, np.flatnonzero(np.diff(table)) + 1), strict=True):
            order = np.argsort(lookup.keys)
            # The last key that starts at or below each cell. Before the first, it is the one appended here.
            key = np.append(order, -1)[np.searchsorted(lookup.keys[order], own, "right") - 1]
            inside = own <= np.append(lookup.ends, -np.inf)[key]
            found.append(np.append(lookup.values, lookup.default)[np.where(inside, key, -1)])
        return np.concatenate(found)

    cuts = [np.r_[just_below(lookup.keys), lookup.ends] for lookup in lookups]
    return table_stage(features, np.array([lookup.feature for lookup in lookups]), cuts, values)
