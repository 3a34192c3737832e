"""A model fitted on encoded labels, of which the malicious one sorts first. The rows are synthetic."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import LabelEncoder

import redan


def test_it_is_refused_until_the_class_is_named():
    X = np.random.default_rng(0).integers(0, 2, (200, 6))
    y = np.where(X[:, :3].sum(axis=1) > 1, "attack", "normal")
    model = LogisticRegression().fit(X, LabelEncoder().fit_transform(y))
    with pytest.raises(redan.InputError, match="LabelEncoder"):
        redan.audit(model, X, y, budget=1, jobs=1)
    result = redan.audit(model, X, y, malicious=["attack", 0], budget=1, jobs=1)
    assert result.summary["detected"] == np.count_nonzero(model.predict(X[y == "attack"]) == 0)
