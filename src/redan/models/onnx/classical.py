"""The operators of ai.onnx.ml as onnxruntime runs them, which for two classes is not as specified."""

from dataclasses import replace
from typing import Any

import numpy as np

from redan.core.arrays import to_dense
from redan.models.graphs import operations as ops
from redan.models.graphs.operations import Shares, Unsupported, signal
from redan.models.graphs.signal import Signal
from redan.models.onnx import ensembles
from redan.models.onnx.survey import TRANSFORMS


def apply(kind: str, settings: dict[str, Any], x: Any) -> Signal | Shares:
    """The operator's output; for a classifier, its scores."""
    transform = settings.get("post_transform", "NONE")
    transform = TRANSFORMS[transform] if isinstance(transform, int) else transform
    if kind == "Normalizer":
        return normalised(x, settings.get("norm", "MAX"))
    if x.shape not in ((x.rows, x.units), (x.units,)):
        raise Unsupported
    match kind:
        case "Scaler":
            return _scaled(signal(x), settings)
        case "Imputer":
            return _imputed(signal(x), settings)
        case "LinearClassifier" | "LinearRegressor":
            weights = np.array(settings["coefficients"], np.float64).reshape(-1, x.units).T
            sums = ops.narrowed(signal(x).then(weights, np.array(settings.get("intercepts") or 0.0)))
            if kind == "LinearClassifier" and sums.units == 1:
                return _second_class(sums, transform, 1)
            return _transformed(sums, transform)
        case "TreeEnsembleRegressor" | "TreeEnsemble":
            return _transformed(ensembles.sums(kind, settings, signal(x)), transform)
        case "TreeEnsembleClassifier":
            return _classified(settings, signal(x), transform)
    raise ops.declined(kind, False)


def _transformed(sums: Signal, transform: str) -> Signal | Shares:
    if transform in ("PROBIT", "SOFTMAX_ZERO"):
        raise Unsupported
    # A single output is left as it is, whatever the transform.
    if transform == "NONE" or sums.units == 1:
        return sums
    # The transforms work in float32, whatever the type of the sums.
    sums = replace(sums, single=True)
    return ops.softmax(sums, 1) if transform == "SOFTMAX" else sums.activated("sigmoid")


def _second_class(margin: Signal, transform: str, total: float) -> Signal:
    """Two classes' scores from one sum. Unless they are logistic, they add up to `total`."""
    if transform == "PROBIT":
        raise Unsupported
    return ops.pair(margin.activated("sigmoid"), 1) if transform == "LOGISTIC" else ops.pair(margin, total)


def _classified(settings: dict[str, Any], x: Signal, transform: str) -> Signal | Shares:
    sums = ensembles.sums("TreeEnsembleClassifier", settings, x)
    if sums.units > 2:
        return _transformed(sums, transform)
    bases = len(settings.get("base_values", ()))
    if not np.any(settings["class_ids"]) and bases < 2:
        return _second_class(sums.take([0]), transform, float(np.min(settings["class_weights"]) >= 0))
    # Otherwise the scores depend on which classes a row's leaves happen to name.
    if bases or not ensembles.always_scored(settings):
        raise Unsupported
    return _transformed(sums, transform)


def _scaled(x: Signal, settings: dict[str, Any]) -> Signal | Shares:
    scale = np.array(settings["scale"], np.float64)
    scaled = x.scaled(scale, -np.array(settings["offset"]) * scale, 2)
    exact = x.cellwise and x.single and not x.roundings and bool((scale > 0).all())
    return replace(scaled, single=True, cellwise=exact)


def _imputed(x: Signal, settings: dict[str, Any]) -> Signal:
    if not x.cellwise or x.roundings or not np.isnan(settings.get("replaced_value_float", 0.0)):
        raise Unsupported
    columns, values = ensembles.sources(x), np.broadcast_to(settings["imputed_value_floats"], x.units)
    values = np.where(np.isnan(x.fill[columns]), values, x.fill[columns])
    fill = x.fill.copy()
    fill[columns] = values
    if not np.array_equal(fill[columns], values, equal_nan=True):
        raise Unsupported
    return replace(x, fill=fill)


def normalised(x: Any, norm: str) -> Signal | Shares:
    """Converters divide probabilities by their sum even where that is 1 already."""
    if (
        norm == "L1"
        and isinstance(x, Shares)
        and not x.log
        and sorted(x.classes) == list(range(x.logits.units))
    ):
        return x
    if norm != "L1" or not signal(x).layers or x.layers[-1].activation != "sigmoid" or x.units != 2:
        raise Unsupported
    last, weights = x.layers[-1], to_dense(x.weights)
    paired = np.array_equal(weights, [[-1, 1]]) and np.array_equal(x.bias, [1, 0])
    plain = np.array_equal(weights, np.eye(2)) and not x.bias.any()
    if not (paired or (plain and not last.weights.sum(axis=1).any() and not last.bias.sum())):
        raise Unsupported
    # The two sums may round differently, but each is within the slack, and so is the ratio.
    return x.scaled(roundings=32)
