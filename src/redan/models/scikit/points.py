"""Models that compare a row with stored points: support vector machines and nearest neighbours."""

from dataclasses import replace
from typing import Any

import numpy as np

from redan.core.arrays import Floats, stored, to_csr, to_dense
from redan.models.detector import NotLowerable
from redan.models.forms import (
    DOUBLE,
    SINGLE,
    Kernel,
    Layer,
    Likeness,
    Linear,
    Link,
    Lowered,
    Neighbours,
    Step,
)
from redan.models.scikit.columns import Columns
from redan.models.scikit.fold import fold, linear_only, missing_fill
from redan.models.scikit.kinds import Ask, kind

MACHINES = {"SVC", "NuSVC", "OneClassSVM"}
# On rows and points of 0 and 1, each of these rises with the number of cells that differ.
_COUNTING = {"manhattan", "cityblock", "l1", "minkowski", "hamming"}


def machine(model: Any, columns: Columns, ask: Ask) -> Lowered:
    if len(ask.flagged) > 2:
        raise NotLowerable("it is a support vector machine that votes on more than two classes")
    if model.kernel not in ("linear", "rbf", "poly", "sigmoid"):
        raise NotLowerable("its kernel is not one of scikit-learn's own")
    # libsvm's own sum is positive for the first class, which for an outlier detector is the inliers.
    sign = -1.0 if ask.flagged[1] or kind(model) == "OneClassSVM" else 1.0
    dual, bias = sign * to_dense(model._dual_coef_)[0], sign * float(model._intercept_[0])
    link, points = _platt(model, sign) if ask.probability else Link(), model.support_vectors_
    if model.kernel == "linear":
        weights, gross = (dual @ points)[:, None], (np.abs(dual) @ abs(points))[:, None]
        layer = Layer(weights, np.array([bias]), gross=gross, roundings=len(dual))
        return fold(Lowered(Linear(layer), link), columns)
    if model.kernel == "rbf":
        if np.diff(linear_only(columns).weights.indptr).max() > 1:
            raise NotLowerable("its RBF kernel reads columns that each mix several features")
        form = Kernel(nearness(points, columns, model._gamma), dual, bias)
    else:
        likeness = _products(points, linear_only(columns), model._gamma, model.coef0)
        form = Kernel(likeness, dual, bias, "power" if model.kernel == "poly" else "tanh", int(model.degree))
    return Lowered(form, link, missing_fill(columns))


def _platt(model: Any, sign: float) -> Link:
    slope, shift = float(model._probA[0]), float(model._probB[0])
    if not slope < 0:
        raise NotLowerable("its probabilities fall as its decision value rises")
    # libsvm then approaches this value by iteration, and stops within 0.005 of it.
    return Link((Step("sigmoid", -slope, -sign * shift),), 0.0051)


def neighbours(model: Any, columns: Columns, ask: Ask) -> Lowered:
    if model.weights not in ("uniform", None):
        raise NotLowerable("it weights its neighbours by distance")
    metric, settings = model.effective_metric_, model.effective_metric_params_
    euclidean = metric in ("euclidean", "l2", "sqeuclidean")
    plain = not columns.steps and not columns.roundings and np.isin(stored(model._fit_X), (0, 1)).all()
    counting = plain and metric in _COUNTING and settings.get("w") is None and 1 <= settings.get("p", 1) <= 64
    if not (euclidean or counting):
        raise NotLowerable(f"it measures {getattr(metric, '__name__', metric)} distances on these columns")
    # The terms that all points share play no part in ranking them, so any linear steps will do.
    likeness = nearness(model._fit_X, linear_only(columns), 1.0)
    likeness = replace(likeness, linear=0 * likeness.linear, square=0 * likeness.square)
    form = Neighbours(likeness, ask.flagged[model._y], int(model.n_neighbors), not euclidean)
    return Lowered(form, fill=missing_fill(columns))


def nearness(points: Any, columns: Columns, gamma: float) -> Likeness:
    """Minus `gamma` times the squared distance, where no column mixes features."""
    # Measured from the image of the zero row, the points are as sparse as the rows that they came from.
    origin = columns.shift.copy()
    direct = np.flatnonzero(columns.source >= 0)
    origin[direct] = columns.values(direct, 0.0)
    moved = to_csr(to_dense(points) - origin if origin.any() else points)
    shift, weights = columns.shift - origin, columns.weights
    return Likeness(
        to_csr(2 * gamma * (weights @ moved.T)),
        -gamma * (moved.power(2).sum(axis=1) - 2 * (moved @ shift) + shift @ shift),
        -2 * gamma * (weights @ shift),
        -gamma * weights.power(2).sum(axis=1),
        *_sizes(points, columns, gamma, 0.0),
    )


def _products(points: Any, columns: Columns, gamma: float, constant: float) -> Likeness:
    zeros = np.zeros(columns.width)
    pull = to_csr(gamma * (columns.weights @ to_csr(points).T))
    bias = gamma * (points @ columns.shift) + constant
    return Likeness(pull, bias, zeros, zeros, *_sizes(points, columns, gamma, constant))


def _sizes(points: Any, columns: Columns, gamma: float, constant: float) -> tuple[Floats, float, float]:
    """A likeness's reach, radius and error. Both libraries' sums are in float64, whatever the rows are."""
    lengths = np.sqrt(to_csr(points).power(2).sum(axis=1))
    radius = np.sqrt(gamma) * (lengths.max() + np.linalg.norm(columns.gross_shift)) + np.sqrt(abs(constant))
    # By Cauchy and Schwarz, a column that adds up k features is at most k times their squares, once squared.
    reach = np.sqrt(gamma * (columns.gross.power(2) @ np.diff(columns.gross.indptr)))
    steps = (columns.roundings + 4) * (SINGLE if columns.single or columns.rounded else DOUBLE)
    return reach, float(radius), 4 * steps + 16 * (len(columns) + columns.width + 8) * DOUBLE
