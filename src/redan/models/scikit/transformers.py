"""Following columns through fitted transformers."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import config_context

from redan.core.arrays import Floats, Ints, to_dense
from redan.models.detector import NotLowerable
from redan.models.scikit.columns import Columns
from redan.models.scikit.encoders import encode, impute
from redan.models.scikit.kinds import kind, stages

_SCALERS = {"StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Binarizer"}
_PROJECTIONS = {"PCA", "IncrementalPCA", "TruncatedSVD", "GaussianRandomProjection", "SparseRandomProjection"}
SELECTORS = {
    *("GenericUnivariateSelect", "SelectFdr", "SelectFpr", "SelectFwe", "SelectKBest", "SelectPercentile"),
    *("RFE", "RFECV", "SelectFromModel", "SequentialFeatureSelector", "VarianceThreshold"),
}


def trace(step: Any, columns: Columns) -> Columns:
    """The columns that a transformer makes of these."""
    name = "" if isinstance(step, str) else kind(step)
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
        return columns.take(step.get_support(indices=True))
    if name in ("OneHotEncoder", "OrdinalEncoder"):
        return encode(step, columns)
    if name == "SimpleImputer":
        return impute(step, columns)
    if name in _SCALERS:
        return _scale(step, numeric(columns))
    if name in _PROJECTIONS:
        return _project(step, numeric(columns))
    raise NotLowerable(f"Redan has no exact account of its {type(step).__name__} step")


def numeric(columns: Columns) -> Columns:
    if text := columns.text():
        raise NotLowerable(f"the text column {columns.names[text[0]]!r} reaches it without an encoder")
    return columns


def _side_by_side(step: Any, columns: Columns) -> Columns:
    if step.transformer_weights:
        raise NotLowerable(f"its {kind(step)} weights its transformers")
    if kind(step) == "FeatureUnion":
        parts = [trace(part, columns) for _, part in step.transformer_list if part != "drop"]
    else:
        inputs = step._transformer_to_input_indices
        parts = [
            trace(part, columns.take(inputs[name]))
            for name, part, _ in step.transformers_
            if part != "drop" and len(inputs[name])
        ]
    joined = Columns.joined(parts)
    if getattr(step, "_sklearn_output_config", {}).get("transform", "default") != "default":
        # A frame keeps each column's own type, so a later step's arithmetic depends on which it is given.
        types = {str(part.dtype) for part in parts}
        mixed = len(types) > 1 and "float32" in types
        return replace(joined, dtype=None if mixed else joined.dtype)
    return replace(joined, packed=getattr(step, "sparse_output_", joined.packed))


def _floating(columns: Columns, step: Any) -> Any:
    """The type in which a step works on these columns."""
    if columns.dtype is None or columns.dtype == np.float16:
        raise NotLowerable(f"its {kind(step)} step gets columns of mixed or half precision")
    return columns.dtype if columns.dtype == np.float32 else np.dtype(np.float64)


def _scale(scaler: Any, columns: Columns) -> Columns:
    name, dtype = kind(scaler), _floating(columns, scaler)
    fitted = {key: value for key, value in vars(scaler).items() if isinstance(value, np.ndarray)}
    fitted = {key: value for key, value in fitted.items() if key in ("scale_", "mean_", "center_", "min_")}

    def rising(position: Ints, values: Floats) -> Floats:
        # The scaler's own code does the arithmetic, on one long row with a column for each value.
        wide = copy.copy(scaler)
        vars(wide).pop("feature_names_in_", None)
        vars(wide).update({key: value[position] for key, value in fitted.items()})
        wide.n_features_in_ = len(values)
        wide.set_output(transform="default")
        with config_context(assume_finite=True), np.errstate(all="ignore"):
            row = values[None].astype(dtype)
            return to_dense(wide.transform(sparse.csr_array(row) if columns.packed else row))[0]

    scale = np.asarray(fitted.get("scale_", np.ones(len(columns))), np.float64)
    if (scale <= 0).any():
        raise NotLowerable(f"its {name} step has a scale that is not positive")
    if name == "MinMaxScaler":
        shift = np.asarray(scaler.min_, np.float64)
    else:
        scaled = getattr(scaler, "with_std", True) and getattr(scaler, "with_scaling", True)
        centred = getattr(scaler, "with_mean", False) or getattr(scaler, "with_centering", False)
        scale = 1 / scale if scaled else np.ones(len(columns))
        shift = -scale * fitted["mean_" if name == "StandardScaler" else "center_"] if centred else 0 * scale
    empty = ~np.isfinite(scale + shift)
    scale, shift = np.where(empty, 1.0, scale), np.where(empty, 0.0, shift)
    after = columns.through(rising).mapped(sparse.diags_array(scale), shift, np.abs(shift))
    after = replace(after, bent=np.where(empty, f"{name} of an empty column", after.bent))
    if name == "Binarizer" or getattr(scaler, "clip", False):
        after = replace(
            after, bent=np.full(len(after), name if name == "Binarizer" else f"{name}(clip=True)")
        )
    single = dtype == np.float32 or any(value.dtype == np.float32 for value in fitted.values())
    return replace(after, dtype=dtype, single=after.single or single)


def _project(step: Any, columns: Columns) -> Columns:
    matrix, dtype = (
        to_dense(step.components_).T,
        np.result_type(_floating(columns, step), step.components_.dtype),
    )
    if getattr(step, "whiten", False):
        spread = np.sqrt(step.explained_variance_)
        matrix = matrix / np.maximum(spread, np.finfo(spread.dtype).eps)
    mean = np.asarray(getattr(step, "mean_", np.zeros(len(matrix))), np.float64)
    after = columns.mapped(matrix, -mean @ matrix, np.abs(mean) @ np.abs(matrix), sum(matrix.shape) + 8)
    size = matrix.shape[1]
    return replace(
        after,
        names=np.full(size, kind(step), object),
        source=np.full(size, -1),
        coded=np.full(size, None),
        steps=(),
        bent=np.full(size, next(filter(None, columns.bent), None)),
        dtype=dtype,
        single=after.single or step.components_.dtype == np.float32,
        packed=columns.packed and sparse.issparse(step.components_) and not step.dense_output,
    )
