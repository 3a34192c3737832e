"""Whether a model of numbers that were parsed from text may be meant for float32 and not float64.

A file's loader gives float64, so that is the likeliest reading. Sums differ between the two by a rounding,
which is within their slack. Trees behind a scaler can be another function: XGBoost cuts exactly at the
scaled training values, and one rounding then sends every row with that value the other way.
"""

from collections.abc import Callable, Sequence

import numpy as np

from redan.core.arrays import Floats
from redan.models.detector import NotLowerable, Precision
from redan.models.forms import Forest, Lowered
from redan.models.forms.composite import simple_forms
from redan.models.libraries.scikit import kinds
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.boosters import xgboost_forests
from redan.models.libraries.scikit.kinds import library, sklearn_name
from redan.models.precision import between_float32, nearest_round, part_at_round_value

# These keep their statistics in the type of the training rows. StandardScaler always keeps float64.
_TYPED_STATISTICS = {
    "MinMaxScaler": "scale_",
    "MaxAbsScaler": "scale_",
    "PCA": "components_",
    "TruncatedSVD": "components_",
    "RobustScaler": "center_",
}
# These hand cells on as they are.
_EXACT_STEPS = {
    *kinds.SELECTORS,
    *("Pipeline", "ColumnTransformer", "FeatureUnion", "FrozenEstimator"),
    *("OneHotEncoder", "OrdinalEncoder", "SimpleImputer"),
}
# A split lies this close, relatively, to the training value that it was made from.
_BESIDE = 1e-5
# Continuous columns put a round value between two readings of a split only by rare chance.
_ENOUGH_SPLITS = 3


def precision_is_in_doubt(parts: Sequence[Estimator], lower_in: Callable[[Precision], Lowered]) -> bool:
    """Whether a model of these parts can tell the two apart, and shows no sign of a fit on float64."""
    statistics = [
        getattr(part, _TYPED_STATISTICS[sklearn_name(part)])
        for part in parts
        if sklearn_name(part) in _TYPED_STATISTICS
    ]
    fitted_types = {values.dtype for values in statistics if values is not None}
    if not any(map(kinds.is_stepwise, parts)) or fitted_types == {np.dtype(np.float64)}:
        return False
    if fitted_types:
        return True
    computes = any(map(_computes, parts))
    if not computes and not any(map(_compares_in_float64, parts)):
        return False
    try:
        double, single = lower_in("float64"), lower_in("float32")
    except (NotLowerable, ValueError):
        # Other trees cut half-way between training values, where a rounding seldom matters.
        return computes and any(library(part) == "xgboost" for part in parts)
    if computes and xgboost_forests(double):
        return _xgboost_in_doubt(_thresholds(xgboost_forests(double)), _thresholds(xgboost_forests(single)))
    first, second = (_thresholds(simple_forms(lowered.form)) for lowered in (double, single))
    differ = first.shape != second.shape or bool(part_at_round_value(first, second).any())
    return differ and (computes or between_float32(first))


def _computes(part: Estimator) -> bool:
    """Whether a part is a transformer whose output depends on the type of its input."""
    if sklearn_name(part) == "FunctionTransformer":
        return part.func is not None
    return (
        hasattr(part, "transform") and not hasattr(part, "predict") and sklearn_name(part) not in _EXACT_STEPS
    )


def _compares_in_float64(part: Estimator) -> bool:
    return library(part) == "lightgbm" or sklearn_name(part) == "HistGradientBoostingClassifier"


def _thresholds(forms: Sequence[object]) -> Floats:
    forests = (form for form in forms if isinstance(form, Forest))
    return np.concatenate([np.empty(0), *(forest.threshold[forest.feature >= 0] for forest in forests)])


def _xgboost_in_doubt(double: Floats, single: Floats) -> bool:
    """From the raw thresholds under each reading. Under the true one, each training value goes right."""
    if double.shape != single.shape:
        return True
    double, first = np.unique(double, return_index=True)
    single = single[first]
    value = nearest_round(double)
    parted = part_at_round_value(double, single)
    if (parted & (value <= double)).any():
        return True
    all_round = (np.abs(value - double) <= _BESIDE * np.maximum(1, np.abs(value))).all()
    return not (all_round or np.count_nonzero(parted) >= _ENOUGH_SPLITS)
