"""Lowering a calibrated linear model of more than two classes, as a network."""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from redan.models.detector import NotLowerable
from redan.models.forms import DOUBLE, SINGLE, Dense, Layer, Linear, Link, Lowered, Step
from redan.models.forms.activations import Activation
from redan.models.libraries.scikit import kinds
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.columns import Columns
from redan.models.libraries.scikit.fold import fold
from redan.models.libraries.scikit.kinds import OutputSpec, chain, sklearn_name
from redan.models.libraries.scikit.sums import decision_layer
from redan.models.libraries.scikit.transformers import trace

# Where all the curves underflow, the library gives each class the same probability. A logarithm has no bound
# below 1e-100, so this factor leaves a sum without one before even float32 underflows.
_SUM_SCALE = 1e-70


def many_classes(model: Estimator, columns: Columns, spec: OutputSpec) -> Lowered:
    """Each member gives class k the probability exp(l[k] - log(sum(exp(l)))), and the model takes the mean.

    l is the logarithm of the class's sigmoid, or with temperature scaling its scaled decision value.
    """
    members = model.calibrated_classifiers_
    if model.method not in ("sigmoid", "temperature") or spec.top_class:
        raise NotLowerable(f"it calibrates more than two classes by the method {model.method!r}")
    own = Columns.raw(list(columns.names), np.arange(len(columns)), len(columns), columns.float_dtype)
    forms = [_curve_inputs(member, own) for member in members]
    parts = [form.layer for form in forms]
    first = Layer(
        weights=np.hstack([part.weights for part in parts]),
        bias=np.hstack([part.bias for part in parts]),
        activation="softplus" if model.method == "sigmoid" else "identity",
        gross=np.hstack([part.sizes for part in parts]),
        gross_bias=np.hstack([part.bias_sizes for part in parts]),
        roundings=max(part.roundings for part in parts),
    )
    classes, counted = len(spec.malicious), np.flatnonzero(spec.class_weights)
    count = len(counted)

    def for_each_member(weights: np.ndarray, activations: list[Activation], bias: float = 0.0) -> Layer:
        stacked = block_diag(*[weights] * len(members))
        return Layer(stacked, np.full(stacked.shape[1], bias), tuple(activations * len(members)))

    # The first layer gives -l. The classes that count are carried past the sum.
    carried: list[Activation] = ["identity"] * count
    exp: list[Activation] = ["exp"]
    layers = (
        first,
        for_each_member(-np.eye(classes)[:, [*counted, *range(classes)]], [*carried, *exp * classes]),
        for_each_member(block_diag(np.eye(count), np.full((classes, 1), _SUM_SCALE)), [*carried, "log"]),
        for_each_member(np.vstack([np.eye(count), -np.ones(count)]), exp * count, np.log(_SUM_SCALE)),
        Layer(np.tile(spec.class_weights[counted] / len(members), len(members))[:, None], np.zeros(1)),
    )
    network = Dense(layers, max(form.precision for form in forms))
    return fold(Lowered(network, Link((Step("affine"),))), columns)


def _curve_inputs(member: Estimator, columns: Columns) -> Linear:
    """A unit for each class: its decision value, scaled and shifted as by its calibrator, and negated."""
    *wrappers, final = chain(member.estimator)
    if sklearn_name(final) not in kinds.LINEAR or len(final.classes_) != len(member.classes):
        raise NotLowerable(f"it calibrates a {type(final).__name__} of more than two classes")
    for step in (step for wrapper in wrappers for step in kinds.transformers_of(wrapper)):
        columns = trace(step, columns)
    if member.method == "sigmoid":
        scale, shift = np.array([(curve.a_, curve.b_) for curve in member.calibrators], np.float64).T
    else:
        scale, shift = np.array([-float(member.calibrators[0].beta_)]), np.zeros(1)
    values = decision_layer([final])
    gross_bias = np.abs(scale * values.bias) + np.abs(shift)
    layer = replace(
        values, weights=values.weights * scale, bias=values.bias * scale + shift, gross_bias=gross_bias
    )
    form = fold(Lowered(Linear(layer, SINGLE if final.coef_.dtype == np.float32 else DOUBLE)), columns).form
    if not isinstance(form, Linear):
        raise NotLowerable("it calibrates more than two classes, and has a step inside that is not linear")
    return form
