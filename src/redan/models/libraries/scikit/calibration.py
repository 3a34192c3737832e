"""Lowering a calibrated linear model of more than two classes, as a network."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, Ints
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

# Where all the curves underflow, the library gives each class the same probability. So the margin has a
# negligible term, the logarithm of a sum's height above these floors, which has no bound at or under them.
_LOG_FLOOR = {SINGLE: -69.0, DOUBLE: -650.0}
_NEGLIGIBLE = 1e-30
_IDENTITY: Activation = "identity"


def many_classes(model: Estimator, columns: Columns, spec: OutputSpec) -> Lowered:
    """Each member gives class k the probability exp(l[k] - log(sum(exp(l)))), and the model takes the mean.

    l is the logarithm of the class's sigmoid, or with temperature scaling its scaled decision value.
    The network works on logarithms throughout, since lines enclose softplus far more tightly than exp.
    """
    members = model.calibrated_classifiers_
    if model.method not in kinds.SMOOTH_CALIBRATION or spec.signs is not None:
        raise NotLowerable(f"it calibrates more than two classes by the method {model.method!r}")
    own = Columns.raw(list(columns.names), np.arange(len(columns)), len(columns), columns.float_dtype)
    forms = [_curve_inputs(member, own) for member in members]
    precision = max(form.precision for form in forms)
    parts = [form.layer for form in forms]
    first = Layer(
        weights=np.hstack([part.weights for part in parts]),
        bias=np.hstack([part.bias for part in parts]),
        activation="softplus" if model.method == "sigmoid" else "identity",
        gross=np.hstack([part.sizes for part in parts]),
        gross_bias=np.hstack([part.bias_sizes for part in parts]),
        roundings=max(part.roundings for part in parts),
    )
    # The first layer gives -l. `place` numbers its units by member and class.
    layers, count = [first], len(first.bias)
    place = np.arange(count).reshape(len(members), -1)
    values = _pooled(layers, -np.eye(count), [*place.reshape(-1, 1), *place], "softplus")
    logs, sums = values[:, :count], values[:, count:]
    logs = logs - np.repeat(sums, place.shape[1], axis=1)
    if model.method == "sigmoid":
        bias = np.repeat([0.0, -_LOG_FLOOR[precision]], [count, len(members)])
        layers.append(Layer(np.hstack([logs, sums]), bias, _identities_then("log", count, len(members))))
        logs = np.eye(len(bias), count)
        logs[count:, place[:, spec.malicious].ravel()] = _NEGLIGIBLE
    # Both scores are the sigmoid of a gap: between the two sides' top classes, or between their totals.
    by_class = _pooled(layers, logs, list(place.T), "softplus")
    sides = [np.flatnonzero(spec.malicious), np.flatnonzero(~spec.malicious)]
    gap = _pooled(layers, by_class, sides, "relu" if spec.top_class else "softplus") @ [[1.0], [-1.0]]
    network = Dense((*layers, Layer(gap, np.zeros(1))), precision)
    return fold(Lowered(network, Link((Step("sigmoid"),), 8 * (count + 8) * precision)), columns)


def _identities_then(activation: Activation, identities: int, others: int) -> tuple[Activation, ...]:
    return (_IDENTITY,) * identities + (activation,) * others


def _pooled(layers: list[Layer], values: Floats, groups: Sequence[Ints], activation: Activation) -> Floats:
    """Add layers that pool each group of `values`, which are columns of weights on the last layer's units.

    a + f(b - a) is the larger of two if f is a ReLU, and the logarithm of exp(a) + exp(b) if it is softplus.
    """
    while max(map(len, groups)) > 1:
        firsts = np.concatenate([group[::2] for group in groups])
        seconds = np.concatenate([np.append(group, -1)[1::2] for group in groups])
        paired = seconds >= 0
        weights = np.hstack([values[:, firsts], values[:, seconds[paired]] - values[:, firsts[paired]]])
        names = _identities_then(activation, len(firsts), int(paired.sum()))
        layers.append(Layer(weights, np.zeros(len(names)), names))
        values = np.vstack([np.eye(len(firsts)), np.eye(len(firsts))[paired]])
        groups = np.split(np.arange(len(firsts)), np.cumsum([len(group[::2]) for group in groups])[:-1])
    return values[:, np.concatenate(groups)]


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
