"""Following columns through the transformers that look values up: encoders and imputers."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats
from redan.models.detector import NotLowerable
from redan.models.scikit.columns import Columns, Lookup, Text, agreed_fill
from redan.models.scikit.kinds import kind


def _absent(value: Any) -> bool:
    return isinstance(value, float | np.floating) and bool(np.isnan(value))


def fill_missing(columns: Columns, values: Floats) -> Columns:
    """The columns after each missing cell takes its column's value."""
    fresh = np.isnan(columns.missing()) & ~np.isnan(values)
    at = np.flatnonzero(fresh & (columns.source >= 0))
    scale = np.asarray(columns.weights.sum(axis=0))[at]
    raw = (values[at] - columns.shift[at]) / scale
    low, high = np.full(columns.width, np.nan), np.full(columns.width, np.nan)
    np.fmin.at(low, columns.source[at], raw)
    np.fmax.at(high, columns.source[at], raw)
    after = columns.through(lambda position, cells: np.where(np.isnan(cells), values[position], cells))
    return replace(after, fill=agreed_fill([columns.fill, low, high]), roundings=columns.roundings + 4)


def impute(imputer: Any, columns: Columns) -> Columns:
    if not _absent(imputer.missing_values):
        raise NotLowerable(f"its SimpleImputer step takes {imputer.missing_values!r} for a missing value")
    statistics = np.array(imputer.statistics_, object)
    kept = [k for k, value in enumerate(statistics) if imputer.keep_empty_features or not _absent(value)]
    coded, text = columns.coded.copy(), columns.text()
    for k in text:
        values = np.array([statistics[k] if _absent(value) else value for value in coded[k].values], object)
        coded[k], statistics[k] = Text(coded[k].features, values), np.nan
    if any(isinstance(value, str) for value in statistics):
        raise NotLowerable("its SimpleImputer step fills a numeric column with text")
    # The statistics are cast to the type that the imputer was fitted on, and then to that of the rows.
    numbers = statistics.astype(np.float64)
    for dtype in (getattr(imputer, "_fill_dtype", None), columns.dtype):
        if dtype is not None and np.dtype(dtype).kind != "O":
            numbers = np.where(np.isnan(numbers), np.nan, np.nan_to_num(numbers).astype(dtype))
    after = replace(fill_missing(columns, numbers), coded=coded).take(kept)
    if imputer._fit_dtype.kind == "O":
        after = replace(after, dtype=np.dtype(object))
    if imputer.indicator_ is None or not len(imputer.indicator_.features_):
        return after
    return Columns.joined([after, _indicators(columns.take(imputer.indicator_.features_))])


def _indicators(columns: Columns) -> Columns:
    if (columns.source < 0).any():
        raise NotLowerable("its SimpleImputer step marks the missing cells of a column that is not numeric")
    lookups = [
        Lookup(feature, np.empty(0), np.empty(0), 0.0, float(np.isnan(value)))
        for feature, value in zip(columns.source, columns.missing(), strict=True)
    ]
    reason = "SimpleImputer(add_indicator=True)"
    return replace(
        _looked_up(columns, list(columns.names), lookups, [reason] * len(lookups)), dtype=np.dtype(bool)
    )


def encode(encoder: Any, columns: Columns) -> Columns:
    """Each column's codes come from the encoder itself, so dropped and infrequent categories need no care."""
    encoder = copy.copy(encoder)
    vars(encoder).pop("feature_names_in_", None)
    encoder.set_output(transform="default")
    sizes = getattr(encoder, "_n_features_outs", [1] * len(columns))
    packed, ends = getattr(encoder, "sparse_output", False), np.cumsum(sizes)
    if kind(encoder) == "OneHotEncoder":
        encoder.sparse_output = True
    names, lookups, bent = [], [], []
    for k, missing in enumerate(columns.missing()):
        name, text, known = columns.names[k], columns.coded[k], encoder.categories_[k]
        if isinstance(text, Text):
            cells, probes = text.features, list(text.values)
        elif columns.source[k] >= 0 and _unscaled(columns, k) and not any(isinstance(v, str) for v in known):
            cells = np.array(
                [value for value in known if value is not None and not _absent(value)], np.float64
            )
            if columns.rounded:
                cells = cells[cells == cells.astype(np.float32)]
            probes = [*cells, 2 * np.abs(cells).max(initial=0) + 1, missing]
        else:
            raise NotLowerable(f"its {kind(encoder)} step reads {name!r}, which is not that column as it was")
        codes = sparse.csc_array(_codes(encoder, k, probes)[:, ends[k] - sizes[k] : ends[k]])
        for out in range(sizes[k]):
            values = codes[:, [out]].toarray().ravel()
            default, absent = values[len(cells)], values[-1]
            listed = np.flatnonzero(values[: len(cells)] != default)
            lookups.append(Lookup(columns.source[k], cells[listed], values[listed], default, absent))
            straight = isinstance(text, Text) and not np.isnan(values).any()
            bent.append(None if straight else f"{kind(encoder)} of the column {name!r}")
        names += [name] * sizes[k]
    return replace(_looked_up(columns, names, lookups, bent), dtype=np.dtype(encoder.dtype), packed=packed)


def _unscaled(columns: Columns, k: int) -> bool:
    """Whether a column is its raw feature, but for missing cells."""
    return bool(
        columns.weights[columns.source[k], k] == 1 and columns.gross_shift[k] == 0 and not columns.bent[k]
    )


def _codes(encoder: Any, column: int, probes: list[Any]) -> Any:
    """The encoder's output for each value of one column.

    A value that it refuses gets the first category's codes. Any would do: such a row has no score, so it
    is no evasion.
    """
    first = [known[0] for known in encoder.categories_]
    numbers = all(known.dtype.kind in "iufb" for known in encoder.categories_)
    rows = np.array([first] * len(probes), np.float64 if numbers else object)
    known = set(encoder.categories_[column].tolist())
    for row, value in zip(rows, probes, strict=True):
        listed = value in known or (_absent(value) and any(map(_absent, known)))
        if listed or encoder.handle_unknown != "error":
            row[column] = value
    try:
        return sparse.csr_array(encoder.transform(rows), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise NotLowerable(f"its {kind(encoder)} step cannot read the values of the data") from error


def _looked_up(before: Columns, names: list[str], lookups: list[Lookup], bent: list[Any]) -> Columns:
    coded = np.full(len(lookups), None)
    for k, lookup in enumerate(lookups):
        coded[k] = lookup
    # Only a text column's lookup is a sum: its default, and each indicator's difference from that.
    start = np.cumsum([0, *(len(lookup.keys) * (lookup.feature < 0) for lookup in lookups)])
    text = [lookup for lookup in lookups if lookup.feature < 0]
    values = np.nan_to_num(np.concatenate([np.empty(0), *(one.values - one.default for one in text)]))
    shift = np.nan_to_num([lookup.default for lookup in lookups])
    features = np.concatenate([np.empty(0, np.int64), *(lookup.keys for lookup in text)])
    weights = sparse.csc_array((values, features, start), shape=(before.width, len(lookups)))
    fresh = Columns.raw(names, np.full(len(lookups), -1), before.width, np.float64)
    return replace(
        fresh,
        coded=coded,
        bent=np.array(bent, object),
        weights=weights,
        gross=abs(weights),
        shift=shift,
        gross_shift=np.abs(shift),
        roundings=1,
        packed=before.packed,
        single=before.single,
        rounded=before.rounded,
    )
