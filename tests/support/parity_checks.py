"""Small tables, and the comparison of a converted booster with its library."""

import numpy as np
from scipy import sparse

from redan.models.forms.composite import simple_forms
from redan.models.parity import checked_form


def bits(rows=300, width=8, seed=0):
    rng = np.random.default_rng(seed)
    X = (rng.random((rows, width)) < 0.35).astype(float)
    return X, (X[:, 0] + X[:, 1] - X[:, 2] + X[:, 3] * X[:, 4] + rng.random(rows) > 1.2).astype(int)


def numbers(rows=300, seed=0, missing=0.0):
    """Signed reals, counts and a 0/1 column, with many zeros."""
    rng = np.random.default_rng(seed)
    columns = [
        rng.normal(size=rows),
        rng.poisson(1.2, rows),
        rng.random(rows) < 0.4,
        rng.lognormal(5, 3, rows),
    ]
    X = np.column_stack(columns) * (rng.random((rows, 4)) < 0.8)
    y = (X[:, 0] + X[:, 1] / 2 + X[:, 2] + (X[:, 3] > 100) + rng.normal(size=rows) / 2 > 1.2).astype(int)
    return np.where(rng.random(X.shape) < missing, np.nan, X), y


def three_classes(X, y):
    return y * (1 + (X[:, 1] > 0))


def beside_thresholds(detector, X, seed=0):
    """Rows of X with one cell on a split or a float32 or float64 step from it, zero, tiny or missing."""
    rng = np.random.default_rng(seed)
    form = simple_forms(detector.lower().form)[0]
    rows = []
    for node in rng.permutation(np.flatnonzero(form.feature >= 0))[:60]:
        cut = np.clip(form.threshold[node], -1e38, 1e38)
        near = [
            np.nextafter(kind(cut), kind(to)) for kind in (np.float32, np.float64) for to in (-3e38, 3e38)
        ]
        for value in (cut, np.float32(cut), *near, 0, 1e-36, -1e-50, np.nan):
            rows.append(X[rng.integers(len(X))].astype(float))
            rows[-1][form.feature[node]] = value
    return np.array(rows)


def assert_parity(detector, X, expected):
    """The detector gives the library's scores, dense or sparse, and its lowered form agrees."""
    for rows in (X, sparse.csr_array(X)):
        scores = detector.score(rows)
        np.testing.assert_allclose(scores, expected, rtol=1e-6, atol=1e-7)
        lowered = checked_form(detector, rows, scores, np.ones(X.shape[1], bool))
        np.testing.assert_allclose(lowered.score(rows), expected, rtol=1e-5, atol=1e-5)
