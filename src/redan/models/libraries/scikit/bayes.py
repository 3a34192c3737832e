"""Lowering naive Bayes and quadratic discriminant analysis, which give each class a log-likelihood."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats
from redan.models.detector import NotLowerable
from redan.models.forms import DOUBLE, SINGLE, Dense, Form, Layer, Linear, Lowered
from redan.models.forms.kernel import with_squares
from redan.models.heads import FormOfSigns
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.kinds import OutputSpec
from redan.models.libraries.scikit.sums import class_score, plain_layer, signed_sum
from redan.models.trees import Nodes, float32_at_most, just_below, step_tree

# A network has a weight for each column and unit, and these models have two units for each column.
_MOST_SQUARED_COLUMNS = 2_000


def multinomial(model: Estimator, spec: OutputSpec) -> Lowered:
    """`MultinomialNB`, or `ComplementNB`, which has no prior."""
    prior = 0.0 if hasattr(model, "feature_all_") else model.class_log_prior_
    return _linear(
        plain_layer(model.feature_log_prob_.T, prior), spec, _precision(model.feature_log_prob_, spec)
    )


def bernoulli(model: Estimator, spec: OutputSpec) -> Lowered:
    """The model of the columns after its own `binarize`."""
    with np.errstate(divide="ignore"):
        if_unset = np.log(1 - np.exp(model.feature_log_prob_))
    logits = plain_layer(
        (model.feature_log_prob_ - if_unset).T, model.class_log_prior_ + if_unset.sum(axis=1)
    )
    precision = _precision(model.feature_log_prob_, spec)
    if model.binarize is None:
        return _linear(logits, spec, precision)
    dtype = spec.options.data.dtype
    cut = np.array([dtype(model.binarize)], np.float64)
    cut = float32_at_most(cut) if dtype == np.float32 else cut
    tables = [np.column_stack([0 * weights, weights]) for weights in logits.weights]
    return _tables(tables, [cut] * len(tables), logits.bias, spec, precision)


def categorical(model: Estimator, spec: OutputSpec) -> Lowered:
    """The library truncates a cell to its code. It refuses unknown codes, so any value will do for those."""
    cuts = [just_below(np.arange(1, table.shape[1])) for table in model.feature_log_prob_]
    return _tables(model.feature_log_prob_, cuts, model.class_log_prior_, spec, DOUBLE)


def gaussian(model: Estimator, spec: OutputSpec) -> Lowered:
    """Two classes' squares of one column are merged, since bounds on each would not cancel."""
    _require_narrow(model)
    precision = _precision(model.var_, spec)
    means, curvature = model.theta_.astype(np.float64), 0.5 / model.var_.astype(np.float64)
    logs = np.column_stack([np.log(model.class_prior_), -0.5 * np.log(np.pi / curvature)])
    width = means.shape[1]

    def form_of(signs: Floats) -> Form:
        sizes = np.abs(signs)
        centre = means[(curvature * sizes[:, None]).argmax(axis=0), np.arange(width)]
        offsets = means - centre
        units = with_squares(np.tile(np.eye(width), 2), -np.tile(centre, 2))
        # Each class has -curvature * (unit - offset) ** 2.
        terms = np.hstack([2 * curvature * offsets, -curvature])
        constants = np.column_stack([logs, -curvature * offsets**2])
        logits = Layer(terms.T, constants.sum(axis=1), gross_bias=np.abs(constants).sum(axis=1))
        return Dense((units, _margin_layer(logits, signs, precision)), precision)

    return _score(form_of, spec, precision)


def quadratic(model: Estimator, spec: OutputSpec) -> Lowered:
    """Each class has the sum of the squares of the row, whitened."""
    _require_narrow(model)
    precision = _precision(model.means_, spec)
    whitening = [
        plain_layer(rotation * scaling**-0.5, 0.0).weights
        for rotation, scaling in zip(model.rotations_, model.scalings_, strict=True)
    ]
    logs = [
        np.append(-0.5 * np.log(each), np.log(prior))
        for each, prior in zip(model.scalings_, model.priors_, strict=True)
    ]

    def form_of(signs: Floats) -> Form:
        pair = np.flatnonzero(signs)
        weights = np.hstack([whitening[k] for k in pair])
        owner = np.repeat(pair, [whitening[k].shape[1] for k in pair])
        shifts = weights * model.means_[owner].T
        units = Layer(weights, -shifts.sum(axis=0), "square", gross_bias=np.abs(shifts).sum(axis=0))
        logits = Layer(
            weights=-0.5 * np.eye(len(signs))[owner],
            bias=np.array([each.sum() for each in logs], np.float64),
            gross_bias=np.array([np.abs(each).sum() for each in logs], np.float64),
        )
        return Dense((units, _margin_layer(logits, signs, precision)), precision)

    return _score(form_of, spec, precision)


def _require_narrow(model: Estimator) -> None:
    if model.n_features_in_ > _MOST_SQUARED_COLUMNS:
        raise NotLowerable(f"it squares more than {_MOST_SQUARED_COLUMNS:,} columns")


def _precision(parameters: Floats, spec: OutputSpec) -> float:
    return SINGLE if np.float32 in (spec.options.data.dtype, parameters.dtype) else DOUBLE


def _spare_roundings(precision: float) -> int:
    """The roundings, R, that each margin allows for beyond its own. They pay for the library's softmax.

    That takes exp(z - logsumexp(z)), so a probability p errs by up to min(1 - p, d), where d is one rounding
    of the log-likelihoods z. A slack of R * d in the margin covers that unless 1 - p and d are both below
    1 / R, and then the link's error of 2 / R does. This power keeps both allowances small.
    """
    return round(precision**-0.4)


def _margin_layer(logits: Layer, signs: Floats, precision: float) -> Layer:
    return replace(signed_sum(logits, signs), roundings=_spare_roundings(precision))


def _score(form_of: FormOfSigns, spec: OutputSpec, precision: float) -> Lowered:
    lowered = class_score(form_of, spec, precision)
    return replace(
        lowered, link=replace(lowered.link, error=lowered.link.error + 2 / _spare_roundings(precision))
    )


def _linear(logits: Layer, spec: OutputSpec, precision: float) -> Lowered:
    return _score(lambda signs: Linear(_margin_layer(logits, signs, precision), precision), spec, precision)


def _tables(
    tables: Sequence[Floats], cuts: Sequence[Floats], bias: Floats, spec: OutputSpec, precision: float
) -> Lowered:
    """A tree for each column. Its table has a row a class, and an entry for each gap between its cuts."""
    sizes = np.abs(bias) + sum(np.abs(table).max(axis=1) for table in tables)
    error = (_spare_roundings(precision) + 2 * len(tables)) * precision
    if not np.isfinite(sizes).all():
        raise NotLowerable("it gives some value the probability 0")

    def form_of(signs: Floats) -> Form:
        trees = (step_tree(k, cuts[k], signs @ table) for k, table in enumerate(tables))
        return Nodes.of(trees).forest(
            len(tables), float(bias @ signs), extra_slack=error * sizes @ np.abs(signs)
        )

    return _score(form_of, spec, precision)
