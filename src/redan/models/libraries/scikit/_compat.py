"""Every private name of scikit-learn that Redan reads.

A release may rename any of them. Each reader then raises `NotLowerable`, so that the model is searched by
its scores, and a model file that cannot be vetted is refused.
"""

import importlib
from dataclasses import dataclass
from typing import Any

from redan.models.detector import NotLowerable

# A fitted object of scikit-learn, or of a library that follows its interface. They have no type stubs.
Estimator = Any


@dataclass(frozen=True)
class PrivateAttribute:
    """Calling it with an estimator gives the attribute's value."""

    name: str

    def __call__(self, estimator: Estimator) -> Any:
        try:
            return getattr(estimator, self.name)
        except AttributeError as error:
            raise _missing_name(f"{type(estimator).__name__}.{self.name}") from error


@dataclass(frozen=True)
class PrivateImport:
    """Calling it gives the class or function."""

    module: str
    name: str

    def __call__(self) -> Any:
        try:
            return getattr(importlib.import_module(self.module), self.name)
        except (ImportError, AttributeError) as error:
            raise _missing_name(f"{self.module}.{self.name}") from error


def _missing_name(name: str) -> NotLowerable:
    return NotLowerable(f"this version of scikit-learn has no {name}, which Redan reads")


# Decision trees and gradient boosting.
native_tree_class = PrivateImport("sklearn.tree._tree", "Tree")
initial_raw_prediction = PrivateAttribute("_raw_predict_init")

# Histogram gradient boosting.
tree_predictors = PrivateAttribute("_predictors")
baseline_prediction = PrivateAttribute("_baseline_prediction")
category_preprocessor = PrivateAttribute("_preprocessor")
bin_mapper = PrivateAttribute("_bin_mapper")

# Isolation forests.
average_path_length = PrivateImport("sklearn.ensemble._iforest", "_average_path_length")
node_depths = PrivateAttribute("_decision_path_lengths")
leaf_path_lengths = PrivateAttribute("_average_path_length_per_tree")
features_per_tree = PrivateAttribute("_max_features")

# Support vector machines, as libsvm holds them.
dual_coefficients = PrivateAttribute("_dual_coef_")
intercepts = PrivateAttribute("_intercept_")
kernel_gamma = PrivateAttribute("_gamma")
platt_slopes = PrivateAttribute("_probA")
platt_shifts = PrivateAttribute("_probB")
support_counts = PrivateAttribute("_n_support")
fitted_on_sparse = PrivateAttribute("_sparse")

# Nearest neighbours.
training_rows = PrivateAttribute("_fit_X")
training_classes = PrivateAttribute("_y")
index_method = PrivateAttribute("_fit_method")
search_index = PrivateAttribute("_tree")

# Transformers and wrappers.
transformer_inputs = PrivateAttribute("_transformer_to_input_indices")
bin_encoder = PrivateAttribute("_encoder")
power_scaler = PrivateAttribute("_scaler")
one_hot_widths = PrivateAttribute("_n_features_outs")
imputer_fit_type = PrivateAttribute("_fit_dtype")
_curve_scorer = PrivateAttribute("_curve_scorer")
_positive_label_getter = PrivateAttribute("_get_pos_label")
CALIBRATED_MEMBER = "_CalibratedClassifier"

# Private classes that only store what they are given, as a skops file names them. Some are in few versions.
PLAIN_CLASSES = (
    f"sklearn.calibration.{CALIBRATED_MEMBER}",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.multiclass._ConstantPredictor",
)
NATIVE_TREE = f"{native_tree_class.module}.{native_tree_class.name}"
FITTING_STATE = ("_scorer", "_checked_cv_orig", "_optimizer")


def tuned_positive_label(model: Estimator) -> object:
    """The class that a `TunedThresholdClassifierCV` gives at or above its threshold; None for the second."""
    return _positive_label_getter(_curve_scorer(model))()


# These three exist only on some estimators or versions. Where a rename hides one, the parity check fails.
def outputs_frames(transformer: Estimator) -> bool:
    """Whether `set_output` has made a transformer give frames."""
    return bool(getattr(transformer, "_sklearn_output_config", {}).get("transform", "default") != "default")


def imputer_fill_type(imputer: Estimator) -> object:
    return getattr(imputer, "_fill_dtype", None)


def label_binarizer(model: Estimator) -> Estimator:
    return getattr(model, "_label_binarizer", getattr(model, "label_binarizer_", None))
