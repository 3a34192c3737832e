"""The steps that map each column alone, by a curve. To add one, give its own arithmetic and its formula.

Trees' thresholds are taken back through the library's own arithmetic. Other models read a stage.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn import config_context

from redan.core.arrays import Floats, Ints
from redan.models.detector import NotLowerable
from redan.models.forms import DOUBLE, SINGLE, Stage
from redan.models.libraries.scikit import _compat
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.columns import Columns, MonotoneStep
from redan.models.libraries.scikit.encoders import encode, fill_missing
from redan.models.libraries.scikit.scoring_copy import on_arrays
from redan.models.libraries.scikit.stages import as_features, stage_of, table_stage, with_stage
from redan.rules.expressions import Polyline

CLIP = "min(max(x, y), z)"
# NumPy's non-decreasing functions. `FORMULAS` adds some others.
_RISING = {
    np.log: "log(x)",
    np.log1p: "log1p(x)",
    np.log2: f"log(x) / {np.log(2)}",
    np.log10: f"log(x) / {np.log(10)}",
    np.sqrt: "sqrt(x)",
    np.cbrt: "max(x, 0) ** (1 / 3) - max(-x, 0) ** (1 / 3)",
    np.exp: "exp(x)",
    np.expm1: "exp(x) - 1",
    np.tanh: "1 - 2 / (1 + exp(2 * x))",
    np.arcsinh: "log(max(x, 0) + sqrt(max(x, 0) ** 2 + 1)) - log(max(-x, 0) + sqrt(max(-x, 0) ** 2 + 1))",
    np.floor: "floor(x)",
    np.ceil: "-floor(-x)",
    np.sign: "when(x, 1, when(-x, -1, x))",
    special.expit: "1 / (1 + exp(-x))",
}
FORMULAS = _RISING | {np.abs: "abs(x)", np.square: "x ** 2", np.negative: "-x"}
# The formulas of these add and take away 1, so near 0 their error is not relative.
_CANCELLING = (np.expm1, np.tanh, np.arcsinh)
_BOX_COX = "(x ** y - 1) / y"
_YEO_JOHNSON = "((1 + max(x, 0)) ** y - 1) / y - ((1 + max(-x, 0)) ** z - 1) / z"
# The normal quantile function is tabulated this finely, as far as the library clips it.
# A chord is then off by at most the square of the spacing, times that limit over 8.
_PROBIT_POINTS, _PROBIT_ERROR = 100_001, 1e-8
_PROBIT_LIMIT = -special.ndtri(1e-7 - np.spacing(1))


def function(step: Estimator, columns: Columns) -> Columns:
    """A `FunctionTransformer` of a function that is known by its identity. No other is ever sampled."""
    apply, settings = step.func, step.kw_args or {}
    if step.validate or columns.polars:
        columns = columns.as_array()
    if apply is np.nan_to_num and not settings:
        return fill_missing(columns, np.zeros(len(columns)))
    if apply is np.clip and settings.keys() <= {"a_min", "a_max", "min", "max"}:
        return _clip(
            columns, settings.get("a_min", settings.get("min")), settings.get("a_max", settings.get("max"))
        )
    if settings or not (isinstance(apply, np.ufunc) and apply in FORMULAS):
        raise NotLowerable(
            f"its FunctionTransformer step runs {getattr(apply, '__name__', 'a function')}, of which Redan "
            "knows no formula. Use NumPy's own functions, one a step, as in FunctionTransformer(np.log1p). "
            "Or audit the later steps alone, on data that has this step's outputs as columns, and state each "
            'in the rules, as in [derived] log_bytes = "log1p(max(bytes, 0))"'
        )
    types = {dtype: apply(np.ones(1, dtype)).dtype for dtype in set(columns.dtypes)}
    for given, result in types.items():
        # NumPy takes small integers to half or single precision, and lets squares of integers overflow.
        if result != np.float64 and given != np.float32 and (result.kind != "i" or apply is np.square):
            raise NotLowerable(f"its step {apply.__name__} works in {result}. Give it float32 or float64")
    dtypes = np.array([types[dtype] for dtype in columns.dtypes], object)
    is_single = dtypes == np.dtype(np.float32)
    before = replace(columns, dtypes=dtypes, single=columns.single or bool(is_single.any()))
    error = 16 * DOUBLE if apply in _CANCELLING else 0.0
    build = partial(stage_of, before, FORMULAS[apply], absolute_error=error)
    after = with_stage(before, build, keeps_order=apply in _RISING)

    def own_arithmetic(position: Ints, values: Floats) -> Floats:
        return np.where(is_single[position], apply(values.astype(np.float32)), apply(values))

    return after.through(own_arithmetic) if apply in _RISING else after


def _clip(columns: Columns, low: ArrayLike | None, high: ArrayLike | None) -> Columns:
    bounds = (-np.inf if low is None else low, np.inf if high is None else high)
    lows, highs = (np.broadcast_to(np.asarray(bound, np.float64), len(columns)) for bound in bounds)
    # Only Python's own numbers leave float32 cells in their type, and are themselves rounded to it.
    is_weak = all(type(bound) in (int, float) for bound in bounds)
    is_single = (columns.dtypes == np.dtype(np.float32)) & is_weak
    lows, highs = (np.where(is_single, bound.astype(np.float32), bound) for bound in (lows, highs))
    dtypes = np.array([np.clip(np.ones(1, dtype), *bounds).dtype for dtype in columns.dtypes], np.object_)
    after = with_stage(columns, lambda: stage_of(columns, CLIP, (lows, highs)), keeps_order=True)
    return replace(after, dtypes=dtypes).through(lambda at, values: np.clip(values, lows[at], highs[at]))


def power(step: Estimator, columns: Columns) -> Columns:
    """A `PowerTransformer`, before it standardises."""
    bare = on_arrays(step)
    bare.standardize = False
    before = columns.as_array(columns.float_dtype)
    powers = np.asarray(step.lambdas_, np.float64)
    own_arithmetic = _by_rows(bare.transform, before)
    formula, exponents = _YEO_JOHNSON, np.array([powers, 2 - powers])
    if step.method == "box-cox":
        formula, exponents = _BOX_COX, exponents[:1]
        # It refuses a row with any other cell, so such a cell may count as the least positive one.
        least = float(np.finfo(before.dtype).smallest_subnormal)
        own_arithmetic = _by_rows(lambda rows: bare.transform(np.maximum(rows, least)), before)

    def build() -> Stage:
        if not exponents.all():
            raise NotLowerable("its PowerTransformer step has an exponent of exactly 0 or 2")
        # Taking away 1 leaves the power's error, which the division then magnifies.
        rounding = 16 * (SINGLE if before.single else DOUBLE)
        return stage_of(before, formula, list(exponents), rounding / np.abs(exponents).min(axis=0))

    return with_stage(before, build, keeps_order=True).through(own_arithmetic)


def bins(step: Estimator, columns: Columns) -> Columns:
    """A `KBinsDiscretizer`."""
    before = columns.as_array(step.dtype or columns.float_dtype)
    ordinal = on_arrays(step)
    ordinal.encode = "ordinal"
    levels = [np.arange(float(count)) for count in step.n_bins_]
    after = staircase(before, _by_rows(ordinal.transform, before), levels)
    if step.encode == "ordinal":
        return after
    return encode(_compat.bin_encoder(step), after).as_array(before.dtype)


def staircase(columns: Columns, step: MonotoneStep, levels: Sequence[Floats]) -> Columns:
    """The columns after a step that is level, but for a jump above each of a column's `levels`."""
    chain = as_features(columns, ~columns.is_ordered).through(step)

    def build() -> Stage:
        return table_stage(
            chain.features, chain.source, [cuts[1] for cuts in chain.ranges_of(levels)], chain.values
        )

    return fill_missing(with_stage(columns, build, keeps_order=True).through(step), chain.missing())


def quantiles(step: Estimator, columns: Columns) -> Columns:
    """A `QuantileTransformer`: a table of ranks, and for a normal output one more, of its quantiles."""
    before = columns.as_array(columns.float_dtype)
    own_arithmetic = _by_rows(on_arrays(step).transform, before)
    if columns.sparse and own_arithmetic(np.arange(len(columns)), np.zeros(len(columns))).any():
        raise NotLowerable("its QuantileTransformer step moves only the zeros that a sparse row stores")
    is_normal = step.output_distribution == "normal"
    base = as_features(before, ~before.is_affine)
    chain = base.through(own_arithmetic)
    ranks = chain.through(lambda _, values: special.ndtr(values)) if is_normal else chain
    rounding = SINGLE if before.single else DOUBLE

    def build() -> Stage:
        knots = np.asarray(step.quantiles_, np.float64).T
        levels = own_arithmetic(np.repeat(np.arange(len(knots)), knots.shape[1]), knots.ravel())
        cuts = [
            np.unique(each) for each in chain.ranges_of(list(map(np.unique, levels.reshape(knots.shape))))
        ]
        stage = table_stage(chain.features, chain.source, cuts, ranks.values)
        offsets = base.gross_shift / np.abs(base.weights.sum(axis=0))
        rate = 4 * (base.roundings + base.single) * rounding
        errors = [_drift(table, rate, offset) for table, offset in zip(stage.tables, offsets, strict=True)]
        return replace(stage, error=4 * rounding, absolute_error=np.array(errors) + 4 * rounding * is_normal)

    after = with_stage(before, build, keeps_order=True).through(own_arithmetic)
    after = fill_missing(after, ranks.missing())
    return with_stage(after, partial(_probit, after), keeps_order=True) if is_normal else after


def _drift(table: Polyline, rate: float, offset: float) -> float:
    """How far a table's value moves between its jumps, if x moves by `rate` times its size plus `offset`."""
    left, right = table.xs[:-1], table.xs[1:]
    share = np.minimum(rate * (np.maximum(-left, right) + offset) / (right - left), 1)
    return float((np.diff(table.ys) * share)[right > np.nextafter(left, np.inf)].max(initial=0)) + 4 * DOUBLE


def _probit(ranks: Columns) -> Stage:
    ys = np.linspace(-_PROBIT_LIMIT, _PROBIT_LIMIT, _PROBIT_POINTS)
    stage = stage_of(replace(ranks, roundings=0), absolute_error=_PROBIT_ERROR)
    return replace(stage, tables=(Polyline(special.ndtr(ys), ys),))


def _by_rows(transform: Callable[[Floats], Floats], columns: Columns) -> MonotoneStep:
    """A transformer's own code, run on rows in which each value stands in its own column."""

    def step(position: Ints, values: Floats) -> Floats:
        order = np.argsort(position, kind="stable")
        row = np.empty(len(order), np.int64)
        row[order] = np.arange(len(order)) - np.searchsorted(position[order], position[order])
        rows = np.ones((row.max() + 1, len(columns)), columns.dtype, order="F")
        rows[row, position] = values
        with config_context(assume_finite=True):
            return transform(rows)[row, position]

    return step
