"""Comparing Redan's view of a scikit-learn model with the model itself."""

import warnings

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn.preprocessing import StandardScaler

from redan.models.detector import Options
from redan.models.load import as_detector


def fitted(model, X, y):
    with warnings.catch_warnings(action="ignore"):
        return model.fit(X, y)


def assert_faithful(detector, X, tight=1e-7):
    """Dense or sparse, the library's scores lie in the lowered form's range, which is mostly narrow."""
    lowered = detector.lower()
    for rows in (X, sparse.csr_array(X)):
        scores = detector.score(rows)
        low, high = lowered.score_range(rows)
        scored = ~np.isnan(scores)
        assert scored.mean() > 0.5
        assert ((low <= scores) & (scores <= high))[scored].all()
        assert np.median((high - low)[scored]) <= tight
    return scores


def check(model, X, given=None, tight=1e-7, data=None, **options):
    """The detector is faithful, and flags the rows to which `predict` gives a malicious class."""
    detector = as_detector(model, Options(**options).with_data(**data or {}))
    scores = assert_faithful(detector, X, tight)
    if detector.threshold is not None:
        with warnings.catch_warnings(action="ignore"):
            labels = model.predict(X if given is None else given)
        malicious = np.isin(labels.astype(str), options.get("malicious", ("1",)))
        if "benign" in options:
            malicious = ~np.isin(labels.astype(str), options["benign"])
        np.testing.assert_array_equal(scores > detector.threshold, malicious)
    return detector


def require_polars_names():
    """Skip the test where scikit-learn, as 1.7 does, misses the column names of a Polars frame."""
    if not hasattr(StandardScaler().fit(pl.DataFrame({"a": [0.0]})), "feature_names_in_"):
        pytest.skip("this scikit-learn cannot read the names of a Polars frame")
