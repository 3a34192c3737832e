"""Lowering a fitted estimator, wrappers and all, to a form over the raw features."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from redan.core.arrays import Floats
from redan.models.detector import NotLowerable
from redan.models.forms import DOUBLE, SINGLE, Blend, Forest, Linear, Link, Lowered, Step
from redan.models.load import as_detector
from redan.models.scikit import ensembles, points, sums
from redan.models.scikit.columns import Columns, agreed_fill
from redan.models.scikit.fold import fold
from redan.models.scikit.kinds import BOOSTERS, Ask, delegate, kind, library, stages
from redan.models.scikit.transformers import trace
from redan.models.scikit.verdict import hard_vote, verdict, vote_weights

_PLAIN: dict[str, Callable[[Any, Ask], Lowered]] = {
    **dict.fromkeys(sums.LINEAR, sums.linear),
    **dict.fromkeys(ensembles.TREES | ensembles.FORESTS, ensembles.forest),
    "MLPClassifier": sums.perceptron,
    "GradientBoostingClassifier": ensembles.gradient_boosting,
    "HistGradientBoostingClassifier": ensembles.histogram_boosting,
    "AdaBoostClassifier": ensembles.adaboost,
    "IsolationForest": ensembles.isolation_forest,
}


def lower(model: Any, columns: Columns, ask: Ask) -> Lowered:
    """The answer that `ask` describes, of a model that is given these columns."""
    name, inner = kind(model), delegate(model)
    if name == "Pipeline":
        for stage in stages(model)[:-1]:
            columns = trace(stage, columns)
    if inner is not None:
        return lower(inner, columns, ask)
    if name == "CalibratedClassifierCV":
        members = [_calibrated(member, columns, ask) for member in model.calibrated_classifiers_]
        return _mean(members, np.ones(len(members)))
    if name == "VotingClassifier":
        vote = _vote if hard_vote(model) else lower
        return _mean([vote(voter, columns, ask) for voter in model.estimators_], vote_weights(model))
    if name in ("RFE", "RFECV"):
        return lower(model.estimator_, trace(model, columns), ask)
    if name == "BaggingClassifier":
        return _bagged(model, columns, ask)
    if name in points.MACHINES:
        return points.machine(model, columns, ask)
    if name == "KNeighborsClassifier":
        return points.neighbours(model, columns, ask)
    if name == "HistGradientBoostingClassifier" and model._preprocessor is not None:
        columns = _own_encoding(model._preprocessor, columns)
    single = columns.dtype is None or np.result_type(columns.dtype, np.float32) == np.float32
    ask = replace(ask, options=ask.options.with_data(dtype=np.float32 if single else np.float64))
    return fold(_plain(model, ask, columns.packed), columns)


def _plain(model: Any, ask: Ask, packed: bool) -> Lowered:
    name = kind(model)
    if name in _PLAIN:
        return _PLAIN[name](model, ask)
    if name == "OneVsRestClassifier":
        if ask.probability or any(kind(member) not in sums.LINEAR for member in model.estimators_):
            raise NotLowerable("it is one model a class, and those are not linear decision values")
        precision = sums.precision_of(ask, model.estimators_[0])
        return Lowered(Linear(sums.differences(sums.logits(model.estimators_), ask), precision))
    if library(model) in BOOSTERS:
        return _booster(model, ask, packed)
    if name or not any(str(parent.__module__).startswith("sklearn.") for parent in type(model).__mro__[:2]):
        raise NotLowerable(f"Redan has no exact account of {type(model).__name__}")
    raise NotLowerable(
        f"its {type(model).__name__} is not scikit-learn's own class, and may behave otherwise"
    )


def _booster(model: Any, ask: Ask, packed: bool) -> Lowered:
    lowered = as_detector(model, ask.for_member(model, packed)).lower()
    if ask.probability:
        return lowered
    if len(ask.flagged) > 2 or [step.kind for step in lowered.link.steps] != ["sigmoid"]:
        raise NotLowerable(f"it reads the decision values of a {type(model).__name__}")
    return Lowered(lowered.form, fill=lowered.fill)


def _own_encoding(preprocessor: Any, columns: Columns) -> Columns:
    """Histogram boosting numbers its categories itself, and puts those columns first."""
    inputs, encoder = preprocessor._transformer_to_input_indices, preprocessor.named_transformers_["encoder"]
    return Columns.joined(
        [trace(encoder, columns.take(inputs["encoder"])), columns.take(inputs["numerical"])]
    )


def _then(lowered: Lowered, steps: Sequence[Step], error: float = 0.0) -> Lowered:
    return replace(lowered, link=Link((*lowered.link.steps, *steps), max(lowered.link.error, error)))


def _vote(voter: Any, columns: Columns, ask: Ask) -> Lowered:
    """1 where the voter's `predict` gives a malicious class, else 0."""
    probability, threshold = verdict(voter, ask.flagged)
    if threshold is None:
        raise NotLowerable("its voters choose among more than two classes, or by a rule of their own")
    return _then(lower(voter, columns, ask.by(probability)), [Step("above", shift=threshold)])


def _bagged(model: Any, columns: Columns, ask: Ask) -> Lowered:
    if all(kind(member) in ensembles.TREES for member in model.estimators_):
        return fold(ensembles.bagged_trees(model, ask), columns)
    if any(len(member.classes_) != len(ask.flagged) for member in model.estimators_):
        raise NotLowerable("one of its members was fitted without one of the classes")
    answer = lower if hasattr(model.estimators_[0], "predict_proba") or not ask.probability else _vote
    members = zip(model.estimators_, model.estimators_features_, strict=True)
    lowered = [answer(member, columns.take(features), ask) for member, features in members]
    return _mean(lowered, np.ones(len(lowered)))


def _calibrated(member: Any, columns: Columns, ask: Ask) -> Lowered:
    if len(ask.flagged) > 2 or len(member.estimator.classes_) != 2:
        raise NotLowerable("it calibrates more than two classes")
    probability = not hasattr(member.estimator, "decision_function")
    inner, curve = lower(member.estimator, columns, ask.by(probability)), member.calibrators[0]
    precision = max(getattr(inner.form, "precision", DOUBLE), SINGLE if inner.link.error > 1e-9 else DOUBLE)
    # The curve reads the second class's answer, which is `top` less the first class's.
    top = float(probability)
    if member.method == "isotonic":
        xs, ys = (np.asarray(points, np.float64) for points in (curve.X_thresholds_, curve.y_thresholds_))
        xs, ys = (xs, ys) if ask.flagged[1] else (top - xs[::-1], 1 - ys[::-1])
        precision = max(precision, SINGLE if curve.X_thresholds_.dtype == np.float32 else DOUBLE)
        # The first step changes nothing but takes the error of the cast, which a steep table magnifies.
        table = Step("table", xs=tuple(xs.tolist()), ys=tuple(ys.tolist()))
        return _then(inner, [Step("affine"), table], 16 * precision)
    if member.method == "sigmoid":
        scale, shift = (
            -float(curve.a_),
            -float(curve.b_) if ask.flagged[1] else float(curve.b_ + top * curve.a_),
        )
    elif member.method == "temperature" and not probability:
        scale, shift = 2 * float(curve.beta_), 0.0
    else:
        raise NotLowerable(f"it rescales probabilities by the method {member.method!r}")
    if not scale > 0:
        raise NotLowerable("its calibration turns the model's scores upside down")
    return _then(inner, [Step("sigmoid", scale, shift)], 16 * precision * (1 + abs(shift)))


def _mean(members: Sequence[Lowered], weights: Floats) -> Lowered:
    """The weighted mean of the members' scores."""
    if (weights < 0).any() or not weights.any():
        raise NotLowerable("it gives a voter a negative weight")
    kept = [
        (member, weight / weights.sum()) for member, weight in zip(members, weights, strict=True) if weight
    ]
    if len(members) == 1:
        return members[0]
    flat: list[tuple[Lowered, float]] = []
    precision = DOUBLE
    for member, weight in kept:
        if not isinstance(member.form, Blend):
            flat.append((replace(member, fill=None), weight))
        elif member.link.steps:
            raise NotLowerable("it averages models that are themselves averages, or have many classes")
        else:
            flat += zip(member.form.members, weight * member.form.weights, strict=True)
        precision = max(precision, SINGLE if member.link.error > 1e-9 else DOUBLE)
    parts, shares = zip(*flat, strict=True)
    blend = Blend(parts, np.array(shares), precision)
    return Lowered(blend, fill=_shared_fill([member for member, _ in kept]))


def _shared_fill(members: Sequence[Lowered]) -> Floats | None:
    """One value for each missing cell that serves every member; NaN where they treat it differently."""
    fills = [member.fill for member in members if member.fill is not None]
    if not fills:
        return None
    fill = agreed_fill(fills)
    for member in members:
        parts = member.form.members if isinstance(member.form, Blend) else [member]
        for forest in (part.form for part in parts if isinstance(part.form, Forest)):
            # Trees have their own way with a missing cell. A value may stand in only if it goes that way.
            differs = (fill[forest.feature] <= forest.threshold) != forest.missing_left
            fill[forest.feature[differs & (forest.feature >= 0)]] = np.nan
    return np.where(np.isfinite(fill), fill, np.nan) if np.isfinite(fill).any() else None
