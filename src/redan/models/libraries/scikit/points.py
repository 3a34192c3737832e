"""Lowering the models that compare a row with stored points: SVMs and nearest neighbours."""

from dataclasses import replace

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix, stored_cells, to_csr, to_dense
from redan.models.detector import NotLowerable
from redan.models.forms import (
    DOUBLE,
    SINGLE,
    Blend,
    Form,
    Kernel,
    Layer,
    Likeness,
    Linear,
    Link,
    Lowered,
    Neighbours,
    Step,
)
from redan.models.libraries.scikit import _compat
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.columns import Columns
from redan.models.libraries.scikit.fold import fold, from_features, missing_fill, summed
from redan.models.libraries.scikit.kinds import OutputSpec
from redan.models.libraries.scikit.stages import as_features

_EUCLIDEAN_METRICS = {"euclidean", "l2", "sqeuclidean"}
# On rows and points of 0 and 1, each of these rises with the number of cells that differ.
_COUNTING_METRICS = {"manhattan", "cityblock", "l1", "minkowski", "hamming"}
# Beyond this Minkowski power, distances that differ by one cell may round to the same number.
_LARGEST_POWER = 64
# libsvm approaches Platt's sigmoid by iteration, and stops within 0.005 of it.
_PLATT_ERROR = 0.0051


def machine(model: Estimator, columns: Columns, spec: OutputSpec) -> Lowered:
    """A support vector machine of two classes, or of one."""
    if len(spec.malicious) > 2:
        raise NotLowerable("it is a support vector machine that votes on more than two classes")
    if model.kernel not in ("linear", "rbf", "poly", "sigmoid"):
        raise NotLowerable("its kernel is not one of scikit-learn's own")
    # libsvm's own sum is positive for a classifier's first class, and an outlier detector's inliers.
    sign = 1.0 if spec.malicious[0 if hasattr(model, "classes_") else 1] else -1.0
    dual = sign * to_dense(_compat.dual_coefficients(model))[0]
    bias = sign * float(_compat.intercepts(model)[0])
    link = _platt_link(model, sign) if spec.probability else Link()
    points = model.support_vectors_
    if model.kernel == "linear":
        layer = Layer(
            weights=(dual @ points)[:, None],
            bias=np.array([bias]),
            gross=(np.abs(dual) @ abs(points))[:, None],
            roundings=len(dual),
        )
        return fold(Lowered(Linear(layer), link), columns)
    if model.kernel == "rbf":
        # Its squares are of one feature each, so a sum of several, as after PCA, becomes a feature.
        columns = as_features(columns, np.diff(columns.weights.indptr) > 1)
    columns = summed(columns)
    gamma = _compat.kernel_gamma(model)
    if model.kernel == "rbf":
        form = Kernel(negative_distances(points, columns, gamma), dual, bias)
    else:
        likeness = _dot_products(points, columns, gamma, model.coef0)
        form = Kernel(likeness, dual, bias, "power" if model.kernel == "poly" else "tanh", int(model.degree))
    return Lowered(from_features(form, columns), link, missing_fill(columns))


def _platt_link(model: Estimator, sign: float) -> Link:
    slope = float(_compat.platt_slopes(model)[0])
    shift = float(_compat.platt_shifts(model)[0])
    if not slope < 0:
        raise NotLowerable("its probabilities fall as its decision value rises")
    return Link((Step("sigmoid", -slope, -sign * shift),), _PLATT_ERROR)


def neighbours(model: Estimator, columns: Columns, spec: OutputSpec) -> Lowered:
    """A vote of the nearest neighbours, with equal weights."""
    if model.weights not in ("uniform", None):
        raise NotLowerable("it weights its neighbours by distance")
    points = _compat.training_rows(model)
    metric, settings = model.effective_metric_, model.effective_metric_params_
    euclidean = metric in _EUCLIDEAN_METRICS
    raw_bits = not columns.steps and not columns.roundings and np.isin(stored_cells(points), (0, 1)).all()
    unweighted = settings.get("w") is None and 1 <= settings.get("p", 1) <= _LARGEST_POWER
    if not (euclidean or (metric in _COUNTING_METRICS and raw_bits and unweighted)):
        raise NotLowerable(f"it measures {getattr(metric, '__name__', metric)} distances on these columns")
    columns = summed(columns)
    # The terms that all points share play no part in ranking them, so any linear steps will do.
    likeness = negative_distances(points, columns, 1.0)
    likeness = replace(likeness, linear=0 * likeness.linear, square=0 * likeness.square)

    def share_of(classes: Bools) -> Form:
        members = classes[_compat.training_classes(model)]
        return from_features(Neighbours(likeness, members, int(model.n_neighbors), not euclidean), columns)

    fill = missing_fill(columns)
    if spec.signs is None:
        return Lowered(share_of(spec.malicious), fill=fill)
    # One class's share less another's is its share plus that of all but the other, less 1.
    shares = Lowered(share_of(spec.signs > 0)), Lowered(share_of(spec.signs >= 0))
    return Lowered(Blend(shares, np.ones(2)), Link((Step("affine", shift=-1.0),)), fill)


def negative_distances(points: Matrix, columns: Columns, gamma: float) -> Likeness:
    """Minus `gamma` times the squared distance to each point, where no column mixes features."""
    # Measured from the image of the zero row, the points are as sparse as the rows that they came from.
    origin = columns.shift.copy()
    direct = np.flatnonzero(columns.is_affine)
    origin[direct] = columns.values(direct, 0.0)
    moved = to_csr(to_dense(points) - origin if origin.any() else points)
    shift = columns.shift - origin
    weights = columns.weights
    scales, radius, error = _error_bound(points, columns, gamma, 0.0)
    return Likeness(
        pull=to_csr(2 * gamma * (weights @ moved.T)),
        bias=-gamma * (moved.power(2).sum(axis=1) - 2 * (moved @ shift) + shift @ shift),
        linear=-2 * gamma * (weights @ shift),
        square=-gamma * weights.power(2).sum(axis=1),
        reach=scales,
        radius=radius,
        error=error,
    )


def _dot_products(points: Matrix, columns: Columns, gamma: float, constant: float) -> Likeness:
    """`gamma` times the dot product with each point, plus `constant`."""
    zeros = np.zeros(columns.width)
    scales, radius, error = _error_bound(points, columns, gamma, constant)
    return Likeness(
        pull=to_csr(gamma * (columns.weights @ to_csr(points).T)),
        bias=gamma * (points @ columns.shift) + constant,
        linear=zeros,
        square=zeros,
        reach=scales,
        radius=radius,
        error=error,
    )


def _error_bound(
    points: Matrix, columns: Columns, gamma: float, constant: float
) -> tuple[Floats, float, float]:
    """A likeness's column scales, radius and error. Both libraries sum in float64, whatever the rows are."""
    lengths = np.sqrt(to_csr(points).power(2).sum(axis=1))
    radius = np.sqrt(gamma) * (lengths.max() + np.linalg.norm(columns.gross_shift)) + np.sqrt(abs(constant))
    # By Cauchy-Schwarz, a column that adds up k features is at most k times their squares, once squared.
    scales = np.sqrt(gamma * (columns.gross.power(2) @ np.diff(columns.gross.indptr)))
    step_error = (columns.roundings + 4) * (SINGLE if columns.single else DOUBLE)
    sum_error = 16 * (len(columns) + columns.width + 8) * DOUBLE
    return scales, float(radius), 4 * step_error + sum_error
