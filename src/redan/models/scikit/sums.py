"""Models made of weighted sums: linear models and multi-layer perceptrons."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from redan.core.arrays import Floats, to_dense
from redan.models.classes import negated, softmax, sole_benign
from redan.models.detector import NotLowerable
from redan.models.forms import DOUBLE, SINGLE, Dense, Form, Layer, Linear, Link, Lowered, Step
from redan.models.scikit.kinds import Ask, kind

_SOFTMAX = {"LogisticRegression", "LogisticRegressionCV", "LinearDiscriminantAnalysis"}
LINEAR = {
    *_SOFTMAX,
    *("LinearSVC", "SGDClassifier", "Perceptron", "PassiveAggressiveClassifier"),
    *("RidgeClassifier", "RidgeClassifierCV"),
}


def precision_of(ask: Ask, model: Any) -> float:
    """A model fitted on float32 keeps float32 weights, and then adds bytes and booleans in float32 too."""
    weights = getattr(model, "coef_", None)
    return SINGLE if np.float32 in (ask.options.data.dtype, getattr(weights, "dtype", np.float64)) else DOUBLE


def signed(form: Form, ask: Ask) -> Form:
    """A margin for the second of two classes, turned towards the malicious one."""
    return form if ask.flagged[1] else negated(form)


def layer_of(weights: Any, bias: Any, activation: Any = "identity") -> Layer:
    weights = to_dense(weights)
    bias = np.array(np.broadcast_to(bias, weights.shape[1:]), np.float64)
    if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
        raise NotLowerable("some of its weights are not finite")
    return Layer(weights, bias, activation)


def differences(logits: Layer, ask: Ask) -> Layer:
    """Each malicious class's logit less the benign class's."""
    benign = [sole_benign(ask.flagged)]
    return Layer(
        logits.weights[:, ask.flagged] - logits.weights[:, benign],
        logits.bias[ask.flagged] - logits.bias[benign],
        gross=logits.sizes[:, ask.flagged] + logits.sizes[:, benign],
        gross_bias=logits.bias_sizes[ask.flagged] + logits.bias_sizes[benign],
    )


def _units(layer: Layer) -> list[Layer]:
    def unit(k: int) -> Layer:
        gross, gross_bias = layer.sizes[:, [k]], layer.bias_sizes[[k]]
        return replace(
            layer, weights=layer.weights[:, [k]], bias=layer.bias[[k]], gross=gross, gross_bias=gross_bias
        )

    return [unit(k) for k in range(len(layer.bias))]


def logits(models: Sequence[Any]) -> Layer:
    """The decision values of linear models, side by side."""
    parts = [layer_of(model.coef_.reshape(-1, model.coef_.shape[-1]).T, model.intercept_) for model in models]
    return Layer(np.hstack([part.weights for part in parts]), np.concatenate([part.bias for part in parts]))


def linear(model: Any, ask: Ask) -> Lowered:
    layer, precision = logits([model]), precision_of(ask, model)
    if len(ask.flagged) == 2:
        form = signed(Linear(layer, precision), ask)
        if not ask.probability:
            return Lowered(form)
        if getattr(model, "loss", None) == "modified_huber":
            return Lowered(form, Link((Step("table", xs=(-1.0, 1.0), ys=(0.0, 1.0)),), 16 * precision))
        return softmax([form], precision)
    if not ask.probability:
        return Lowered(Linear(differences(layer, ask), precision))
    # Before scikit-learn 1.8, logistic regression could be fitted one class against the rest.
    apart = getattr(model, "multi_class", "") == "ovr" or getattr(model, "solver", "") == "liblinear"
    if kind(model) not in _SOFTMAX or apart:
        raise NotLowerable("its probabilities are those of one model a class, rescaled to add up to 1")
    return softmax([Linear(unit, precision) for unit in _units(differences(layer, ask))], precision)


def perceptron(model: Any, ask: Ask) -> Lowered:
    activation = {"logistic": "sigmoid"}.get(model.activation, model.activation)
    pairs: list[tuple[Floats, Floats]] = list(zip(model.coefs_, model.intercepts_, strict=True))
    hidden = tuple(layer_of(*pair, activation) for pair in pairs[:-1])
    last, precision = layer_of(*pairs[-1]), precision_of(ask, model)
    if len(ask.flagged) == 2:
        return softmax([signed(Dense((*hidden, last), precision), ask)], precision)
    return softmax([Dense((*hidden, unit), precision) for unit in _units(differences(last, ask))], precision)
