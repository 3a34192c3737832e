"""Lowering the models that are made of weighted sums: linear models and multi-layer perceptrons."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from redan.core.arrays import Floats, Matrix, to_dense
from redan.models.classes import lower_top_class, negate, softmax, total_probability
from redan.models.detector import NotLowerable
from redan.models.forms import DOUBLE, SINGLE, Dense, Form, Layer, Linear, Link, Lowered, Step
from redan.models.forms.dense import Activation
from redan.models.heads import FormOfSigns
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.kinds import LINEAR, SOFTMAX_LINEAR, OutputSpec, sklearn_name


def class_score(form_of: FormOfSigns, spec: OutputSpec, precision: float = DOUBLE) -> Lowered:
    """The answer that `spec` asks of a softmax classifier, where `form_of(signs)` is `logits @ signs`."""
    if len(spec.malicious) == 2:
        form = form_of(np.where(spec.malicious, 1.0, -1.0))
        return softmax([form], precision) if spec.probability else Lowered(form)
    if not spec.probability:
        return lower_top_class(form_of, spec.malicious)
    lower = lower_top_class if spec.top_class else total_probability
    return lower(form_of, spec.malicious, precision)


def lower_linear(model: Estimator, spec: OutputSpec) -> Lowered:
    logits = decision_layer([model])
    precision = _precision(model, spec)
    if len(spec.malicious) == 2:
        form = _towards_malicious(Linear(logits, precision), spec)
        if not spec.probability:
            return Lowered(form)
        if getattr(model, "loss", None) == "modified_huber":
            return Lowered(form, Link((Step("table", xs=(-1.0, 1.0), ys=(0.0, 1.0)),), 16 * precision))
        return softmax([form], precision)
    if not spec.probability:
        return lower_top_class(_linear_forms(logits, precision), spec.malicious)
    # Before scikit-learn 1.8, logistic regression could be fitted one-vs-rest.
    one_model_a_class = (
        getattr(model, "multi_class", "") == "ovr" or getattr(model, "solver", "") == "liblinear"
    )
    if sklearn_name(model) not in SOFTMAX_LINEAR or one_model_a_class:
        raise NotLowerable("its probabilities are those of one model a class, rescaled to add up to 1")
    return total_probability(_linear_forms(logits, precision), spec.malicious, precision)


def one_vs_rest(model: Estimator, spec: OutputSpec) -> Lowered:
    """A `OneVsRestClassifier` of more than two classes."""
    if spec.probability or any(sklearn_name(member) not in LINEAR for member in model.estimators_):
        raise NotLowerable("it is one model a class, and those are not linear decision values")
    precision = _precision(model.estimators_[0], spec)
    return lower_top_class(_linear_forms(decision_layer(model.estimators_), precision), spec.malicious)


def perceptron(model: Estimator, spec: OutputSpec) -> Lowered:
    activation: Activation = "sigmoid" if model.activation == "logistic" else model.activation
    *hidden_parameters, last_parameters = zip(model.coefs_, model.intercepts_, strict=True)
    hidden = tuple(plain_layer(weights, bias, activation) for weights, bias in hidden_parameters)
    logits = plain_layer(*last_parameters)
    precision = _precision(model, spec)
    if len(spec.malicious) == 2:
        if model.out_activation_ == "exp":
            raise NotLowerable("its output is an exponential")
        form = _towards_malicious(Dense((*hidden, logits), precision), spec)
        return softmax([form], precision) if spec.probability else Lowered(form)
    return class_score(lambda signs: Dense((*hidden, signed_sum(logits, signs)), precision), spec, precision)


def _precision(model: Estimator, spec: OutputSpec) -> float:
    """The unit roundoff. With float32 weights, uint8 and bool inputs are also summed in float32."""
    weights = model.coefs_[0] if hasattr(model, "coefs_") else model.coef_
    return SINGLE if np.float32 in (spec.options.data.dtype, weights.dtype) else DOUBLE


def _towards_malicious(form: Form, spec: OutputSpec) -> Form:
    """A binary margin rises towards the second class, so it is negated if the first is the malicious one."""
    return form if spec.malicious[1] else negate(form)


def plain_layer(weights: Matrix, bias: ArrayLike, activation: Activation = "identity") -> Layer:
    weights = to_dense(weights)
    biases = np.array(np.broadcast_to(bias, weights.shape[1:]), np.float64)
    if not (np.isfinite(weights).all() and np.isfinite(biases).all()):
        raise NotLowerable("some of its weights are not finite")
    return Layer(weights, biases, activation)


def decision_layer(models: Sequence[Estimator]) -> Layer:
    """The decision values of linear models, side by side."""
    parts = [
        plain_layer(model.coef_.reshape(-1, model.coef_.shape[-1]).T, model.intercept_) for model in models
    ]
    return Layer(np.hstack([part.weights for part in parts]), np.concatenate([part.bias for part in parts]))


def signed_sum(logits: Layer, signs: Floats) -> Layer:
    """The one unit `logits @ signs`. Each logit is rounded separately, so their error bounds add up."""
    column = signs[:, None]
    return Layer(
        weights=logits.weights @ column,
        bias=logits.bias @ column,
        gross=logits.sizes @ np.abs(column),
        gross_bias=logits.bias_sizes @ np.abs(column),
    )


def _linear_forms(logits: Layer, precision: float) -> FormOfSigns:
    return lambda signs: Linear(signed_sum(logits, signs), precision)
