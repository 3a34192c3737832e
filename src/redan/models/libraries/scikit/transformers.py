"""Following `Columns` through fitted transformers."""

from dataclasses import replace

import numpy as np
from scipy import sparse
from sklearn import config_context

from redan.core.arrays import Floats, Ints, to_dense
from redan.models.detector import NotLowerable
from redan.models.libraries.scikit import _compat, curves, products
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.columns import Columns, MonotoneStep
from redan.models.libraries.scikit.encoders import encode, impute
from redan.models.libraries.scikit.kinds import SELECTORS, sklearn_name, stages
from redan.models.libraries.scikit.scoring_copy import on_arrays
from redan.models.libraries.scikit.stages import require_numeric, stage_of, with_stage
from redan.models.libraries.scikit.tokens import VECTORIZERS

# Each maps every column alone, by a function that never decreases.
_SCALERS = {"StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Binarizer"}
_PROJECTIONS = {"PCA", "IncrementalPCA", "TruncatedSVD", "GaussianRandomProjection", "SparseRandomProjection"}
_NON_LINEAR = {
    "FunctionTransformer": curves.function,
    "QuantileTransformer": curves.quantiles,
    "PowerTransformer": curves.power,
    "KBinsDiscretizer": curves.bins,
    "Normalizer": products.normalizer,
    "PolynomialFeatures": products.polynomial,
    "TfidfTransformer": products.tf_idf,
}
_SCALER_STATISTICS = ("scale_", "mean_", "center_", "min_")
# A scaler casts its two statistics, shifts and multiplies.
_SCALER_ROUNDINGS = 4


def trace(step: Estimator, columns: Columns) -> Columns:
    """The columns that a transformer makes of these."""
    name = "" if isinstance(step, str) else sklearn_name(step)
    if isinstance(step, str) or (name == "FunctionTransformer" and step.func is None):
        return columns
    if name == "FrozenEstimator":
        return trace(step.estimator, columns)
    if name == "Pipeline":
        for stage in stages(step):
            columns = trace(stage, columns)
        return columns
    if name in ("ColumnTransformer", "FeatureUnion"):
        return _side_by_side(step, columns)
    if name in SELECTORS:
        held = columns if _compat.outputs_frames(step) else columns.as_array()
        return held.take(step.get_support(indices=True))
    if name in ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder"):
        return encode(step, columns)
    if name == "SimpleImputer":
        return impute(step, columns)
    if name in _SCALERS:
        return _scale(step, columns)
    if name in _PROJECTIONS:
        return _project(step, columns)
    if name in VECTORIZERS:
        return products.vectorize(step, columns)
    if name in _NON_LINEAR:
        require_numeric(columns)
        after = _NON_LINEAR[name](step, columns)
        standardises = name == "PowerTransformer" and step.standardize
        return _scale(_compat.power_scaler(step), after) if standardises else after
    raise NotLowerable(f"Redan has no exact account of its {type(step).__name__} step")


def _side_by_side(step: Estimator, columns: Columns) -> Columns:
    if step.transformer_weights:
        raise NotLowerable(f"its {sklearn_name(step)} weights its transformers")
    if sklearn_name(step) == "FeatureUnion":
        parts = [trace(part, columns) for _, part in step.transformer_list if part != "drop"]
    else:
        inputs = _compat.transformer_inputs(step)
        parts = [
            trace(part, columns.take(inputs[name]))
            for name, part, _ in step.transformers_
            if part != "drop" and len(inputs[name])
        ]
    joined = Columns.joined(parts)
    if _compat.outputs_frames(step):
        return joined
    return replace(joined.as_array(), sparse=getattr(step, "sparse_output_", joined.sparse))


def _scale(scaler: Estimator, columns: Columns) -> Columns:
    require_numeric(columns)
    name = sklearn_name(scaler)
    dtype = columns.float_dtype
    statistics = {
        key: value for key in _SCALER_STATISTICS if isinstance(value := vars(scaler).get(key), np.ndarray)
    }
    scale, shift = _scale_and_shift(scaler, statistics, len(columns))
    # A column that had no values in training has no statistics.
    empty = ~np.isfinite(scale + shift)
    scale, shift = np.where(empty, 1.0, scale), np.where(empty, 0.0, shift)
    own_arithmetic = _own_arithmetic(scaler, statistics, dtype, columns.sparse)
    if name == "Binarizer":
        return curves.staircase(columns, own_arithmetic, [np.zeros(1)] * len(columns)).as_array(dtype)
    after = columns.through(own_arithmetic).mapped(
        sparse.diags_array(scale), shift, np.abs(shift), _SCALER_ROUNDINGS
    )
    nonlinear = np.where(empty, f"{name} of an empty column", after.nonlinear)
    if dtype == np.float16:
        nonlinear[:] = f"{name} in float16"
    single = after.single or any(
        each.dtype == np.float32 for each in (np.empty(0, dtype), *statistics.values())
    )
    after = replace(after.as_array(dtype), nonlinear=nonlinear, single=single)
    if getattr(scaler, "clip", False):
        bounds = getattr(scaler, "feature_range", (-1, 1))
        return with_stage(after, lambda: stage_of(after, curves.CLIP, bounds), keeps_order=True)
    return after


def _scale_and_shift(scaler: Estimator, statistics: dict[str, Floats], count: int) -> tuple[Floats, Floats]:
    """The scaler as `cell * scale + shift`, in exact arithmetic."""
    name = sklearn_name(scaler)
    own_scale = np.asarray(statistics.get("scale_", np.ones(count)), np.float64)
    if (own_scale <= 0).any():
        raise NotLowerable(f"its {name} step has a scale that is not positive")
    if name == "MinMaxScaler":
        return own_scale, np.asarray(scaler.min_, np.float64)
    divides = getattr(scaler, "with_std", True) and getattr(scaler, "with_scaling", True)
    scale = 1 / own_scale if divides else np.ones(count)
    if getattr(scaler, "with_mean", False) or getattr(scaler, "with_centering", False):
        return scale, -scale * statistics["mean_" if name == "StandardScaler" else "center_"]
    return scale, 0 * scale


def _own_arithmetic(
    scaler: Estimator, statistics: dict[str, Floats], dtype: np.dtype, is_sparse: bool
) -> MonotoneStep:
    """The scaler's own code, run on one long row that has a column for each value."""

    def step(position: Ints, values: Floats) -> Floats:
        wide = on_arrays(scaler)
        wide.__dict__.update({key: value[position] for key, value in statistics.items()})
        wide.n_features_in_ = len(values)
        with config_context(assume_finite=True), np.errstate(all="ignore"):
            row = values[None].astype(dtype)
            return to_dense(wide.transform(sparse.csr_array(row) if is_sparse else row))[0]

    return step


def _project(step: Estimator, columns: Columns) -> Columns:
    require_numeric(columns)
    components = step.components_
    dtype = np.result_type(np.float32 if columns.float_dtype == np.float32 else np.float64, components.dtype)
    matrix = to_dense(components).T
    if getattr(step, "whiten", False):
        spread = np.sqrt(step.explained_variance_)
        matrix = matrix / np.maximum(spread, np.finfo(spread.dtype).eps)
    mean = np.asarray(getattr(step, "mean_", np.zeros(len(matrix))), np.float64)
    after = columns.mixed(matrix, -mean @ matrix, np.abs(mean) @ np.abs(matrix), sum(matrix.shape) + 8)
    projected = replace(
        after,
        single=after.single or components.dtype == np.float32,
        sparse=columns.sparse and sparse.issparse(components) and not step.dense_output,
    )
    return projected.as_array(dtype)
