"""Lowering a fitted estimator, wrappers and all, to a form over the raw features."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats
from redan.models.classes import TIE_BREAK, lead_signs
from redan.models.detector import NotLowerable, Options
from redan.models.forms import (
    DOUBLE,
    SINGLE,
    Argmax,
    Blend,
    Forest,
    Layer,
    Linear,
    Link,
    Lowered,
    Preprocessed,
    Step,
)
from redan.models.forms.composite import has_linear_leaves
from redan.models.libraries.scikit import _compat, bayes, calibration, ensembles, kinds, points, sums
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.boosters import lower_booster
from redan.models.libraries.scikit.columns import Columns, agreed_fill
from redan.models.libraries.scikit.fold import fold
from redan.models.libraries.scikit.kinds import (
    OutputSpec,
    chain,
    delegate,
    is_hard_vote,
    library,
    sklearn_name,
)
from redan.models.libraries.scikit.transformers import trace
from redan.models.libraries.scikit.verdict import Scoring, own_verdict, vote_weights


def _both(family: str) -> tuple[str, str]:
    return f"{family}Classifier", f"{family}Regressor"


# Each gives a form over the estimator's own columns.
_CONVERTERS: dict[str, Callable[[Estimator, OutputSpec], Lowered]] = {
    **dict.fromkeys(kinds.LINEAR | kinds.LINEAR_REGRESSORS, sums.lower_linear),
    **dict.fromkeys(kinds.TREES | kinds.FORESTS, ensembles.forest),
    "OneVsRestClassifier": sums.one_vs_rest,
    **dict.fromkeys(_both("MLP"), sums.perceptron),
    **dict.fromkeys(_both("GradientBoosting"), ensembles.gradient_boosting),
    **dict.fromkeys(_both("HistGradientBoosting"), ensembles.histogram_boosting),
    **dict.fromkeys(("MultinomialNB", "ComplementNB"), bayes.multinomial),
    "BernoulliNB": bayes.bernoulli,
    "CategoricalNB": bayes.categorical,
    "GaussianNB": bayes.gaussian,
    "QuadraticDiscriminantAnalysis": bayes.quadratic,
    "AdaBoostClassifier": ensembles.adaboost,
    "IsolationForest": ensembles.isolation_forest,
}
# A link whose error is above this works in float32.
_DOUBLE_LINK_ERROR = 1e-9


def lower_model(model: Estimator, columns: Columns, verdict: Scoring, options: Options) -> Lowered:
    """The form of the score that `verdict` describes, for a model that is given these columns."""
    spec = OutputSpec(malicious=verdict.malicious, probability=verdict.from_probabilities, options=options)
    if verdict.top_class == "vote" and library(chain(model)[-1]) not in kinds.BOOSTERS:
        return _top_of_vote(model, columns, spec)
    return _lower(model, columns, replace(spec, top_class=verdict.top_class is not None))


def _lower(model: Estimator, columns: Columns, spec: OutputSpec) -> Lowered:
    name = sklearn_name(model)
    if (inner := delegate(model)) is not None:
        for step in kinds.transformers_of(model):
            columns = trace(step, columns)
        return _lower(inner, columns, spec)
    if name == "CalibratedClassifierCV" and len(spec.malicious) > 2:
        return calibration.many_classes(model, columns, spec)
    if name == "CalibratedClassifierCV":
        members = [_lower_calibrated(member, columns, spec) for member in model.calibrated_classifiers_]
        return _mean(members, np.ones(len(members)))
    if name in _both("Voting"):
        answer = _predicts_malicious if is_hard_vote(model) else _lower
        return _mean([answer(voter, columns, spec) for voter in model.estimators_], vote_weights(model))
    if name in _both("Bagging"):
        return _lower_bagging(model, columns, spec)
    if name in _both("Stacking"):
        return _lower_stacking(model, columns, spec)
    if name == "KNeighborsClassifier":
        return points.neighbours(model, columns, spec)
    if spec.signs is not None and name not in kinds.TREES | kinds.FORESTS:
        raise NotLowerable(f"it averages the probabilities of a {type(model).__name__} of many classes")
    if name in kinds.MACHINES:
        return points.machine(model, columns, spec)
    if library(model) in kinds.BOOSTERS:
        return lower_booster(model, columns, spec)
    if name not in _CONVERTERS:
        raise _refusal(model)
    if name in _both("HistGradientBoosting"):
        columns = _after_own_encoder(model, columns)
    single = columns.dtype.kind == "f" and columns.dtype != np.float64
    spec = replace(spec, options=spec.options.with_data(dtype=np.float32 if single else np.float64))
    return fold(_CONVERTERS[name](model, spec), columns)


def _refusal(model: Estimator) -> NotLowerable:
    name = type(model).__name__
    extends_own_class = any(
        str(parent.__module__).startswith("sklearn.") for parent in type(model).__mro__[:2]
    )
    if not sklearn_name(model) and extends_own_class:
        return NotLowerable(f"its {name} is not scikit-learn's own class, and may behave otherwise")
    return NotLowerable(f"Redan has no exact account of {name}")


def _after_own_encoder(model: Estimator, columns: Columns) -> Columns:
    """Histogram boosting numbers its categories itself, and puts those columns first."""
    preprocessor = _compat.category_preprocessor(model)
    if preprocessor is None:
        return columns
    inputs = _compat.transformer_inputs(preprocessor)
    encoded = trace(preprocessor.named_transformers_["encoder"], columns.take(inputs["encoder"]))
    return Columns.joined([encoded, columns.take(inputs["numerical"])])


def _followed_by(lowered: Lowered, steps: Sequence[Step], error: float = 0.0) -> Lowered:
    return replace(lowered, link=Link((*lowered.link.steps, *steps), max(lowered.link.error, error)))


def _top_of_vote(model: Estimator, columns: Columns, spec: OutputSpec) -> Lowered:
    """The form of `classes.top_class_vote`, for a model whose probabilities are shares of a vote."""
    class_count = len(spec.malicious)
    final = chain(model)[-1]
    # Unless a vote's shares are far apart whenever they differ, the tie-break may overturn a narrow lead.
    discrete = sklearn_name(final) == "KNeighborsClassifier" or ensembles.has_discrete_votes(final)
    error = 0.0 if discrete else class_count * TIE_BREAK

    def lead(signs: Floats) -> Lowered:
        lowered = _lower(model, columns, replace(spec, signs=signs))
        tie_break = [Step("affine", shift=-TIE_BREAK * float(signs @ np.arange(class_count)))]
        if isinstance(lowered.form, Forest):
            widened = replace(lowered.form, extra_slack=lowered.form.extra_slack + error)
            return _followed_by(replace(lowered, form=widened), tie_break)
        return _followed_by(lowered, tie_break, error)

    leads = [[lead(signs) for signs in group] for group in lead_signs(spec.malicious)]
    form = Argmax(tuple(tuple(replace(each, fill=None) for each in group) for group in leads))
    return Lowered(form, fill=leads[0][0].fill)


def _predicts_malicious(voter: Estimator, columns: Columns, spec: OutputSpec) -> Lowered:
    """1 where the voter's `predict` gives a malicious class, else 0."""
    verdict = own_verdict(voter, spec.malicious)
    if len(spec.malicious) > 2 or verdict.threshold is None or verdict.rule == "unknown":
        raise NotLowerable("its voters choose among more than two classes, or by a rule of their own")
    score = _lower(voter, columns, replace(spec, probability=verdict.from_probabilities))
    return _followed_by(score, [Step("above", shift=verdict.threshold)])


def _lower_bagging(model: Estimator, columns: Columns, spec: OutputSpec) -> Lowered:
    if all(sklearn_name(member) in kinds.TREES for member in ensembles.trees_of(model)):
        return fold(ensembles.bagged_trees(model, spec), columns)
    if any(len(getattr(member, "classes_", (0, 1))) != len(spec.malicious) for member in model.estimators_):
        raise NotLowerable("one of its members was fitted without one of the classes")
    counts_votes = spec.probability and not hasattr(model.estimators_[0], "predict_proba")
    answer = _predicts_malicious if counts_votes else _lower
    members = zip(model.estimators_, model.estimators_features_, strict=True)
    lowered = [answer(member, columns.as_array().take(features), spec) for member, features in members]
    return _mean(lowered, np.ones(len(lowered)))


def _lower_stacking(model: Estimator, columns: Columns, spec: OutputSpec) -> Lowered:
    """A linear final estimator, as a blend. A member with a negative weight answers for the other class."""
    if len(spec.malicious) > 2:
        raise NotLowerable("it stacks models of more than two classes")
    count = len(model.estimators_)
    width = count + (len(columns) if model.passthrough else 0)
    stacked = Columns.raw([f"f{k}" for k in range(width)], np.arange(width), width, np.float64)
    final = _lower(model.final_estimator_, stacked, spec)
    if not isinstance(final.form, Linear):
        raise NotLowerable(f"its final estimator, a {type(model.final_estimator_).__name__}, is not linear")
    layer = final.form.layer
    weights, shift = layer.weights[:count, 0], float(layer.bias[0])
    members = []
    for member, method, weight in zip(model.estimators_, model.stack_method_, weights, strict=True):
        gives_labels = method == "predict" and hasattr(member, "classes_")
        own = replace(
            spec, malicious=np.array([weight < 0, weight >= 0]), probability=method == "predict_proba"
        )
        members.append((_predicts_malicious if gives_labels else _lower)(member, columns, own))
        if weight < 0 and (own.probability or gives_labels):
            shift += weight
    precision = max(final.form.precision, *(_link_precision(member.link) for member in members))
    if model.passthrough:
        rest = Layer(layer.weights[count:], np.zeros(1), gross=layer.sizes[count:], roundings=layer.roundings)
        members.append(fold(Lowered(Linear(rest, precision)), columns))
        weights = np.append(weights, 1.0)
    # The library's sum may be in float32, and has terms that cancel in `shift`.
    rounding = 16 * (width + layer.roundings + 8) * precision
    error = rounding * float(1 + layer.sizes[:count].sum() + layer.bias_sizes[0])
    total = _mean(members, np.abs(weights))
    if isinstance(total.form, Blend):
        total = replace(total, form=replace(total.form, precision=rounding))
    steps = [Step("affine", float(np.abs(weights).sum()), shift), *final.link.steps]
    return _followed_by(total, steps, max(error, final.link.error))


def _lower_calibrated(member: Estimator, columns: Columns, spec: OutputSpec) -> Lowered:
    """One of a `CalibratedClassifierCV`'s classifiers, followed by its calibration curve."""
    if len(member.estimator.classes_) != 2:
        raise NotLowerable("one of its members was fitted without one of the classes")
    reads_probability = not hasattr(member.estimator, "decision_function")
    inner = _lower(member.estimator, columns, replace(spec, probability=reads_probability))
    curve = member.calibrators[0]
    precision = max(getattr(inner.form, "precision", DOUBLE), _link_precision(inner.link))
    # The curve reads the second class's answer, which is `total` less the first class's.
    total = 1.0 if reads_probability else 0.0
    if member.method == "isotonic":
        xs, ys = np.asarray([curve.X_thresholds_, curve.y_thresholds_], np.float64)
        if not spec.malicious[1]:
            xs, ys = total - xs[::-1], 1 - ys[::-1]
        if curve.X_thresholds_.dtype == np.float32:
            precision = SINGLE
        # The first step changes nothing but takes the error of the cast, which a steep table magnifies.
        table = Step("table", xs=tuple(xs.tolist()), ys=tuple(ys.tolist()))
        return _followed_by(inner, [Step("affine"), table], 16 * precision)
    if member.method == "sigmoid":
        scale = -float(curve.a_)
        shift = -float(curve.b_) if spec.malicious[1] else float(curve.b_ + total * curve.a_)
    elif member.method == "temperature" and not reads_probability:
        scale = 2 * float(curve.beta_)
        shift = 0.0
    else:
        raise NotLowerable(f"it rescales probabilities by the method {member.method!r}")
    if not scale > 0:
        raise NotLowerable("its calibration turns the model's scores upside down")
    return _followed_by(inner, [Step("sigmoid", scale, shift)], 16 * precision * (1 + abs(shift)))


def _link_precision(link: Link) -> float:
    return SINGLE if link.error > _DOUBLE_LINK_ERROR else DOUBLE


def _mean(members: Sequence[Lowered], weights: Floats) -> Lowered:
    """The weighted mean of the members' scores. A member that is itself a plain mean is flattened."""
    if (weights < 0).any() or not weights.any():
        raise NotLowerable("it gives a voter a negative weight")
    if len(members) == 1:
        return members[0]
    counted = [member for member, weight in zip(members, weights, strict=True) if weight]
    terms: list[Lowered] = []
    shares: list[float] = []
    for member, share in zip(counted, weights[weights > 0] / weights.sum(), strict=True):
        if not isinstance(member.form, Blend):
            # A forest has its own fills built in. The other members' are merged below.
            terms.append(replace(member, fill=None))
            shares.append(share)
        elif member.link.steps:
            raise NotLowerable("it averages models that are themselves averages, or have many classes")
        else:
            terms += member.form.members
            shares += list(share * member.form.weights)
    precision = max(_link_precision(member.link) for member in counted)
    return Lowered(Blend(tuple(terms), np.array(shares), precision), fill=_shared_fill(counted, terms))


def _shared_fill(members: Sequence[Lowered], terms: Sequence[Lowered]) -> Floats | None:
    """One value for each missing cell that serves every member; NaN where they treat it differently."""
    fills = [member.fill for member in members if member.fill is not None]
    if not fills:
        return None
    fill = agreed_fill(fills)
    if any(isinstance(term.form, Preprocessed) for term in terms):
        fill[:] = np.nan
    for forest in (term.form for term in terms if isinstance(term.form, Forest)):
        # Trees have their own way with a missing cell. A value may stand in only if it goes that way.
        differs = (fill[forest.feature] <= forest.threshold) != forest.missing_left
        fill[forest.feature[differs & (forest.feature >= 0)]] = np.nan
    # Where a sum has no margin without its fill, linear leaves have another one.
    linear_leaves = [member for member in members if has_linear_leaves(member.form)]
    own_fills = [member.filled(np.full((1, len(fill)), np.nan))[0] for member in linear_leaves]
    for own in own_fills:
        fill[np.isnan(own)] = np.nan
    if any((own != fill)[~np.isnan(own)].any() for own in own_fills):
        raise NotLowerable("its trees with linear leaves fill missing cells otherwise than its other members")
    return np.where(np.isfinite(fill), fill, np.nan) if np.isfinite(fill).any() else None
