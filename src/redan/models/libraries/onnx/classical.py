"""Symbolic execution of the classical machine-learning operators (the domain ai.onnx.ml).

They are modelled as onnxruntime runs them, which for two classes is not always as they are specified.
"""

from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, to_dense
from redan.models.graphs import operations as ops
from redan.models.graphs.operations import Operand, SoftmaxOutput, UnsupportedUse, as_symbolic
from redan.models.graphs.symbolic import SymbolicTensor
from redan.models.libraries.onnx import ensembles
from redan.models.libraries.onnx.survey import TRANSFORMS, Attributes

# A bound on the roundings in p / (p + q), where p and q are sigmoids that add up to 1 in exact arithmetic.
_NORMALISER_ROUNDINGS = 32


def apply(operator: str, settings: Attributes, x: Operand) -> SymbolicTensor | SoftmaxOutput:
    """The operator's output; for a classifier, its scores."""
    if operator == "Normalizer":
        return normalise(x, settings.get("norm", "MAX"))
    if x.shape not in ((x.rows, x.units), (x.units,)):
        raise UnsupportedUse
    transform = settings.get("post_transform", "NONE")
    if isinstance(transform, int):
        transform = TRANSFORMS[transform]
    match operator:
        case "Scaler":
            return _scale(as_symbolic(x), settings)
        case "Imputer":
            if not np.isnan(settings.get("replaced_value_float", 0.0)):
                raise UnsupportedUse
            return impute(as_symbolic(x), settings["imputed_value_floats"])
        case "LinearClassifier" | "LinearRegressor":
            weights = np.array(settings["coefficients"], np.float64).reshape(-1, x.units).T
            sums = ops.to_float32(as_symbolic(x).affine(weights, np.array(settings.get("intercepts") or 0.0)))
            if operator == "LinearClassifier" and sums.units == 1:
                return _binary_scores(sums, transform, total=1)
            return _post_transform(sums, transform)
        case "TreeEnsembleRegressor" | "TreeEnsemble":
            return _post_transform(ensembles.tree_sums(operator, settings, as_symbolic(x)), transform)
        case "TreeEnsembleClassifier":
            return _tree_classifier_scores(settings, as_symbolic(x), transform)
    raise ops.unknown_operator(operator)


def _post_transform(sums: SymbolicTensor, transform: str) -> SymbolicTensor | SoftmaxOutput:
    """The sums after an operator's `post_transform`."""
    if transform in ("PROBIT", "SOFTMAX_ZERO"):
        raise UnsupportedUse
    # A single output is left as it is, whatever the transform.
    if transform == "NONE" or sums.units == 1:
        return sums
    # The transforms work in float32, whatever the type of the sums.
    sums = ops.to_float32(sums)
    return ops.softmax(sums, axis=1) if transform == "SOFTMAX" else sums.activated("sigmoid")


def _binary_scores(margin: SymbolicTensor, transform: str, total: float) -> SymbolicTensor:
    """Two classes' scores from one sum. Unless they are logistic, they add up to `total`."""
    if transform == "PROBIT":
        raise UnsupportedUse
    if transform == "LOGISTIC":
        return ops.two_classes(margin.activated("sigmoid"), total=1)
    return ops.two_classes(margin, total)


def _tree_classifier_scores(
    settings: Attributes, x: SymbolicTensor, transform: str
) -> SymbolicTensor | SoftmaxOutput:
    sums = ensembles.tree_sums("TreeEnsembleClassifier", settings, x)
    if sums.units > 2:
        return _post_transform(sums, transform)
    base_values = len(settings.get("base_values", ()))
    if not np.any(settings["class_ids"]) and base_values < 2:
        # Converters put the second class's weight under the first class's number. onnxruntime takes the sum
        # for a probability if no weight is negative, and otherwise for a margin.
        is_probability = np.min(settings["class_weights"]) >= 0
        return _binary_scores(sums.take([0]), transform, total=1.0 if is_probability else 0.0)
    # Otherwise the scores depend on which classes a row's leaves happen to name.
    if base_values or not ensembles.always_scores_both_classes(settings):
        raise UnsupportedUse
    return _post_transform(sums, transform)


def _scale(x: SymbolicTensor, settings: Attributes) -> SymbolicTensor:
    """(x - offset) * scale, in float32."""
    scale = np.array(settings["scale"], np.float64)
    scaled = x.scaled(scale, -np.array(settings["offset"]) * scale, roundings=2)
    # Trees can split on the result only if `ensembles` can replay it exactly, and it keeps the cells' order.
    can_replay = x.cellwise and x.is_float32 and not x.roundings and bool((scale > 0).all())
    return replace(scaled, is_float32=True, cellwise=can_replay)


def impute(x: SymbolicTensor, filler: Floats) -> SymbolicTensor:
    """An imputer of NaN in the row's own cells, which becomes the tensor's `fill`."""
    if not x.cellwise or x.roundings:
        raise UnsupportedUse
    columns = ensembles.source_columns(x)
    imputed = np.broadcast_to(filler, x.units)
    # An earlier imputer leaves nothing missing in its columns.
    values = np.where(np.isnan(x.fill[columns]), imputed, x.fill[columns])
    fill = x.fill.copy()
    fill[columns] = values
    if not np.array_equal(fill[columns], values, equal_nan=True):
        # Two units copy one column, and fill it differently.
        raise UnsupportedUse
    return replace(x, fill=fill)


def normalise(x: Operand, norm: str) -> SymbolicTensor | SoftmaxOutput:
    """`x` divided by its L1 norm, which is lowered only where that norm is 1 already.

    Converters add such a step after probabilities.
    """
    if norm != "L1":
        raise UnsupportedUse
    if isinstance(x, SoftmaxOutput) and not x.is_log and sorted(x.classes) == list(range(x.logits.units)):
        return x
    x = as_symbolic(x)
    if not x.layers or x.layers[-1].activation != "sigmoid" or x.units != 2:
        raise UnsupportedUse
    last = x.layers[-1]
    weights = to_dense(x.weights)
    # (1 - sigmoid(z), sigmoid(z)), or (sigmoid(-z), sigmoid(z)).
    is_complement = np.array_equal(weights, [[-1, 1]]) and np.array_equal(x.bias, [1, 0])
    is_last_layer = np.array_equal(weights, np.eye(2)) and not x.bias.any()
    has_opposite_logits = not last.weights.sum(axis=1).any() and not last.bias.sum()
    if not (is_complement or (is_last_layer and has_opposite_logits)):
        raise UnsupportedUse
    return x.scaled(roundings=_NORMALISER_ROUNDINGS)
