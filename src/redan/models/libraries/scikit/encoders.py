"""Following `Columns` through the steps that look values up: encoders, imputers and categoricals."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.models.detector import NotLowerable
from redan.models.libraries.scikit import _compat
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.columns import Columns, Lookup, TextColumn, agreed_fill
from redan.models.libraries.scikit.kinds import sklearn_name
from redan.models.libraries.scikit.scoring_copy import on_arrays
from redan.models.public_rows import Categories

# Taking a filled value back to raw units, and through the steps again, rounds this often.
_FILL_ROUNDINGS = 4


def _is_nan(value: object) -> bool:
    return isinstance(value, float | np.floating) and bool(np.isnan(value))


def fill_missing(columns: Columns, values: Floats) -> Columns:
    """The columns after each missing cell takes its column's value."""
    filled = np.flatnonzero(np.isnan(columns.missing()) & ~np.isnan(values) & (columns.source >= 0))
    scale = np.asarray(columns.weights.sum(axis=0))[filled]
    raw_values = (values[filled] - columns.shift[filled]) / scale
    # One feature may feed several columns, which need not agree.
    low, high = np.full((2, columns.width), np.nan)
    np.fmin.at(low, columns.source[filled], raw_values)
    np.fmax.at(high, columns.source[filled], raw_values)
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
    if (columns.source < 0).any():
        raise NotLowerable("its SimpleImputer step marks the missing cells of a column that is not numeric")
    lookups = [
        Lookup(feature, keys=np.empty(0), values=np.empty(0), default=0.0, missing=float(np.isnan(value)))
        for feature, value in zip(columns.source, columns.missing(), strict=True)
    ]
    reasons = ["SimpleImputer(add_indicator=True)"] * len(lookups)
    return _looked_up(columns, list(columns.names), lookups, reasons).as_array(bool)


def encode(encoder: Estimator, columns: Columns) -> Columns:
    """The output of a `OneHotEncoder` or an `OrdinalEncoder`.

    The encoder itself is asked about each value, so dropped and infrequent categories need no care.
    """
    name = sklearn_name(encoder)
    one_hot = name == "OneHotEncoder"
    is_sparse = one_hot and encoder.sparse_output
    widths = _compat.one_hot_widths(encoder) if one_hot else [1] * len(columns)
    encoder = on_arrays(encoder)
    if one_hot:
        encoder.sparse_output = True
    names, lookups, reasons = [], [], []
    for column, (missing, end) in enumerate(zip(columns.missing(), np.cumsum(widths), strict=True)):
        keys, probes = _values_to_try(encoder, columns, column, missing)
        outputs = sparse.csc_array(_encode_probes(encoder, column, probes)[:, end - widths[column] : end])
        for output in range(widths[column]):
            values = outputs[:, [output]].toarray().ravel()
            default = values[len(keys)]
            listed = np.flatnonzero(values[: len(keys)] != default)
            lookups.append(Lookup(columns.source[column], keys[listed], values[listed], default, values[-1]))
            is_linear = columns.source[column] < 0 and not np.isnan(values).any()
            reasons.append(None if is_linear else f"{name} of the column {columns.names[column]!r}")
            names.append(columns.names[column])
    return replace(_looked_up(columns, names, lookups, reasons).as_array(encoder.dtype), sparse=is_sparse)


def _values_to_try(
    encoder: Estimator, columns: Columns, column: int, missing: float
) -> tuple[Floats | Ints, list[object]]:
    """A column's `Lookup.keys`, and the cells to encode: those keys, an unknown cell, a missing one."""
    text = columns.coded[column]
    if isinstance(text, TextColumn):
        return text.features, list(text.values)
    known = encoder.categories_[column]
    if not _is_raw(columns, column) or any(isinstance(value, str) for value in known):
        raise NotLowerable(f"its encoder reads {columns.names[column]!r}, which is not that column as it was")
    keys = np.array([value for value in known if value is not None and not _is_nan(value)], np.float64)
    unknown = 2 * np.abs(keys).max(initial=0) + 1
    return keys, [*keys, unknown, missing]


def _is_raw(columns: Columns, column: int) -> bool:
    """Whether a column is its raw feature, but for missing cells."""
    feature = columns.source[column]
    if feature < 0 or columns.nonlinear[column]:
        return False
    return bool(columns.weights[feature, column] == 1 and columns.gross_shift[column] == 0)


def _encode_probes(encoder: Estimator, column: int, probes: Sequence[object]) -> Matrix:
    """The encoder's output for each of these cells in one column.

    A cell that it refuses gets the first category's codes. Any would do: such a row has no score, so it
    is no evasion.
    """
    first_categories = [known[0] for known in encoder.categories_]
    all_numbers = all(known.dtype.kind in "iufb" for known in encoder.categories_)
    rows = np.array([first_categories] * len(probes), np.float64 if all_numbers else object)
    known = set(encoder.categories_[column].tolist())
    for row, value in zip(rows, probes, strict=True):
        is_known = value in known or (_is_nan(value) and any(map(_is_nan, known)))
        if is_known or encoder.handle_unknown != "error":
            row[column] = value
    try:
        return sparse.csr_array(encoder.transform(rows), dtype=np.float64)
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
        elif _is_raw(columns, column):
            keys = np.array(known, np.float64)
            codes = np.arange(float(len(known)))
        else:
            raise NotLowerable(
                f"its categorical column {columns.names[column]!r} is not that column as it was"
            )
        lookups.append(Lookup(columns.source[column], keys, codes, default=np.nan, missing=np.nan))
    positions = list(categories)
    others = np.setdiff1d(np.arange(len(columns)), positions)
    coded = _looked_up(columns, list(columns.names[positions]), lookups, ["categorical"] * len(lookups))
    # A code is a small integer, which joins any floating-point type as it is.
    joined = Columns.joined([coded.as_array(np.int8), columns.take(others)])
    return joined.take(np.argsort([*positions, *others]))


def _looked_up(
    before: Columns, names: list[str], lookups: list[Lookup], nonlinear: Sequence[str | None]
) -> Columns:
    """One column for each lookup. `nonlinear` has the reason for each that is no sum of indicators."""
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
    weights = sparse.csc_array((differences, features, starts), shape=(before.width, len(lookups)))
    shift = np.nan_to_num([lookup.default for lookup in lookups])
    return replace(
        Columns.raw(names, np.full(len(lookups), -1), before.width, np.float64),
        coded=coded,
        nonlinear=np.array(nonlinear, object),
        weights=weights,
        gross=abs(weights),
        shift=shift,
        gross_shift=np.abs(shift),
        roundings=1,
        single=before.single,
        sparse=before.sparse,
    )
