"""The comparison of a lowered graph with its library."""

import numpy as np
from scipy import sparse


def assert_faithful(detector, X, expected=None, tolerance=2e-3):
    """The library's score lies within the lowered form's range, which is narrow, dense or sparse."""
    lowered = detector.lower()
    for rows in (X, sparse.csr_array(X)):
        scores = detector.score(rows)
        if expected is not None:
            np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-5)
        low, high = lowered.score_range(rows)
        assert np.isfinite(scores).all() and ((low <= scores) & (scores <= high)).all()
        assert (high - low <= tolerance * np.maximum(1, np.abs(scores))).all()
