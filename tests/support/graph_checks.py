"""The comparison of a lowered graph with its library."""

import numpy as np
from scipy import sparse

import redan
from support.exhaustive import assert_agrees, cheapest, random_rules


def assert_faithful(detector, X, expected=None, tolerance=2e-3):
    """The library's score lies within the lowered form's range, which is narrow, dense or sparse."""
    lowered = detector.lower()
    for rows in (X, sparse.csr_array(X)):
        scores = detector.score(rows)
        if expected is not None:
            np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-5)
        low, high = lowered.score_range(rows)
        assert np.ptp(scores) > 0 and ((low <= scores) & (scores <= high)).all()
        assert (high - low <= tolerance * np.maximum(1, np.abs(scores))).all()


def assert_exact(model, score, X, threshold, lowered=True, exact=True):
    """An audit agrees with brute force over `score`. `lowered` says which search it must have used."""
    X, rules = X[:40], random_rules(np.random.default_rng(3), X.shape[1])
    result = redan.audit(model, X, np.ones(len(X)), rules=rules, budget=3, threshold=threshold, benign=0)
    assert_agrees(result, cheapest(score, X, rules, threshold), exact)
    attacks = set(result.rows.filter(status="evaded")["attack"])
    assert attacks and lowered in (None, "score-search" not in attacks)
