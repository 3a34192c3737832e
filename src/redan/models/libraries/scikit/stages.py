"""Describing a step's outputs as new features, where they are no linear function of the features before it.

A stage is built only if the model turns out to read it. Trees behind a monotone step read none.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from redan.core.arrays import Bools, Floats, Ints, selector, to_csr
from redan.models.detector import NotLowerable
from redan.models.forms import DOUBLE, SINGLE, Argument, Form, Lowered, Preprocessed, Stage
from redan.models.forms.preprocessed import MOST_ERROR
from redan.models.libraries.scikit.columns import Columns, FeatureList
from redan.models.precision import CellRounding
from redan.models.trees import rounded_at_most
from redan.rules.expressions import Polyline

# A library's function errs by a few roundings. A power magnifies them by its logarithm, which is at most
# about 90 in float32 and 710 in float64.
_SINGLE_ERROR, _DOUBLE_ERROR = 16 * SINGLE, 16 * DOUBLE
_SINGLE_POWER, _DOUBLE_POWER = 90, 710


def require_numeric(columns: Columns) -> None:
    if text := columns.text():
        raise NotLowerable(f"the text column {columns.names[text[0]]!r} reaches it without an encoder")


def require_linear(columns: Columns) -> None:
    require_numeric(columns)
    if step := next(filter(None, columns.nonlinear), None):
        raise NotLowerable(f"only trees are followed through its step {step}")


def stage_of(
    columns: Columns,
    formula: str = "x",
    others: Sequence[Columns | ArrayLike] = (),
    absolute_error: Floats | float = 0.0,
) -> Stage:
    """The stage whose arguments are `columns` and then `others`, which are columns or constants."""
    count = len(columns)
    arguments = [_argument(columns)]
    for other in others:
        if isinstance(other, Columns):
            arguments.append(_argument(other))
        else:
            constant = np.broadcast_to(np.asarray(other, np.float64), count).copy()
            arguments.append(
                Argument(sparse.csr_array((columns.width, count)), constant, 0.0, np.zeros(count))
            )
    error = _SINGLE_ERROR if columns.single else _DOUBLE_ERROR
    if "**" in formula:
        error *= (_SINGLE_POWER if columns.single else _DOUBLE_POWER) / 4
    fill = np.where(np.isinf(columns.fill), np.nan, columns.fill)
    return Stage(tuple(arguments), fill, error, np.zeros(count) + absolute_error, formula)


def _argument(columns: Columns) -> Argument:
    require_linear(columns)
    fill = columns.fill[columns.gross.indices]
    stays_missing = np.isnan(columns.missing()) & columns.is_affine
    if np.isinf(fill).any() or not np.isnan(columns.fill[columns.source[stays_missing]]).all():
        raise NotLowerable("it fills one column's missing cells in two different ways")
    terms = np.diff(columns.gross.indptr).max(initial=1) - 1
    rate = 2 * (columns.roundings + terms + columns.single) * (SINGLE if columns.single else DOUBLE)
    # Where the library's terms cancel, their errors are large beside what is left of them.
    gross = columns.gross.tocoo()
    with np.errstate(divide="ignore"):
        growth = gross.data / np.abs(columns.weights[gross.row, gross.col]) if gross.nnz else np.ones(1)
    error = rate * float(np.nanmax(growth, initial=1.0))
    if not error <= MOST_ERROR or np.dtype(np.float16) in columns.features.types:
        raise NotLowerable("its steps round too coarsely")
    return Argument(to_csr(columns.weights), columns.shift, error, rate * columns.gross_shift)


def with_stage(columns: Columns, build: Callable[[], Stage], *, keeps_order: bool) -> Columns:
    """These columns as the outputs of a new stage. Unless it `keeps_order`, trees too split on those."""
    outputs = columns.of_features(columns.names, columns.features.add(len(columns), build))
    outputs = replace(outputs, dtypes=columns.dtypes, polars=columns.polars)
    if keeps_order:
        return replace(outputs, source=columns.source, coded=columns.coded, steps=columns.steps)
    return outputs


def as_features(columns: Columns, chosen: Bools) -> Columns:
    """The same columns, of which each `chosen` one is a feature of its own."""
    if not chosen.any():
        return columns
    part = columns.take(np.flatnonzero(chosen))
    return columns.replaced(
        np.flatnonzero(chosen), with_stage(part, lambda: stage_of(part), keeps_order=False)
    )


def table_stage(
    features: FeatureList, source: Ints, cuts: Sequence[Floats], values: Callable[[Ints, Floats], Floats]
) -> Stage:
    """Tables of the features `source`, which may jump just above their `cuts`, and are linear between those.

    `values(table, cells)` is the function itself. The cuts are exact, so that no error straddles a jump.
    """
    types = [features.type_of(feature) for feature in source.tolist()]
    xs = []
    for own, dtype in zip(cuts, types, strict=True):
        own = rounded_at_most(own, dtype) if dtype != np.float64 else own
        own = own[np.abs(own) < np.finfo(dtype).max]
        xs.append(np.union1d(own, np.nextafter(own, np.inf)) if len(own) else np.zeros(1))
    sizes = list(map(len, xs))
    cells = np.concatenate(
        [own.astype(dtype) for own, dtype in zip(xs, types, strict=True)], dtype=np.float64
    )
    ys = np.split(values(np.repeat(np.arange(len(xs)), sizes), cells), np.cumsum(sizes)[:-1])
    width = source.max() + 1
    zeros = np.zeros(len(source))
    exact = Argument(to_csr(selector(source, width)), zeros, 0.0, zeros)
    return Stage((exact,), np.full(width, np.nan), 0.0, zeros, tables=tuple(map(Polyline, xs, ys)))


def over_raw(form: Form, read: Ints, features: FeatureList) -> Form:
    """A form that reads the features `read`, as one of the raw features."""
    raw = len(features.types)
    stages = features.stages_behind(read)
    if not stages:
        return form if form.width == raw else form.remap(np.r_[:raw, np.full(form.width - raw, -1)], raw)
    kept = np.r_[:raw, *(first + np.arange(stage.width) for first, stage in stages.items())]
    place = np.full(form.width, -1)
    place[read] = np.arange(len(read))
    rounding = CellRounding([features.type_of(feature) for feature in read.tolist()])
    return Preprocessed(
        width=raw,
        source=np.arange(raw),
        stages=tuple(_reading_only(stage, kept[kept < first]) for first, stage in stages.items()),
        inputs=np.searchsorted(kept, read),
        inner=rounding.lowered(Lowered(form.remap(place, len(read)))).form,
    )


def _reading_only(stage: Stage, kept: Ints) -> Stage:
    """The stage over the features `kept`. It reads no others, and may not know the last of them."""
    known = np.where(kept < len(stage.fill), kept, -1)
    gather = selector(known, len(stage.fill)).T
    arguments = tuple(replace(each, weights=to_csr(gather @ each.weights)) for each in stage.arguments)
    return replace(stage, arguments=arguments, fill=np.append(stage.fill, np.nan)[known])
