"""A gate is not met by luck of the sample, on training data, or at a rate that the rows cannot measure."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import redan
from redan.data import table_from
from redan.training.fit import train


def synthetic(seed, rows=1000):
    rng = np.random.default_rng(seed)
    y = np.arange(rows) % 2
    return (rng.random((rows, 30)) < np.where(y[:, None], 0.62, 0.38)).astype(np.uint8), y


@pytest.fixture(scope="module")
def model():
    return LogisticRegression().fit(*synthetic(0))


def test_a_lucky_sample_does_not_meet_the_gate(model):
    X, y = synthetic(1)
    required = redan.audit(model, X, y, budget=1).summary["proven_share"] + 0.03
    samples = [
        redan.audit(model, X, y, budget=1, limit=20, require=required, seed=seed) for seed in range(12)
    ]
    lucky = [sample for sample in samples if sample.summary["proven_share"] >= required]
    assert lucky
    assert not any(sample.passed for sample in lucky)
    assert "NOT met" in repr(lucky[0])


def test_all_the_rows_meet_the_gate_by_their_own_share(model):
    X, y = synthetic(1)
    share = redan.audit(model, X, y, budget=1).summary["proven_share"]
    assert redan.audit(model, X, y, budget=1, require=share, limit=500).passed
    assert redan.audit(model, X, y, budget=1, require=share - 0.15, limit=200).passed


@pytest.mark.parametrize("fpr", [0.0, 0.00001, 0.0019])
def test_a_rate_that_the_benign_rows_cannot_measure_is_refused(model, fpr):
    with pytest.raises(redan.InputError, match="fpr"):
        redan.audit(model, *synthetic(1), fpr=fpr)


def test_the_least_measurable_rate_flags_no_benign_row(model):
    assert redan.audit(model, *synthetic(1), fpr=1 / 501, budget=1).summary["false_positives"] == 0


def test_the_training_table_meets_no_gate():
    X, y = synthetic(0)
    trained = train(table_from(X, y), "linear").model
    with pytest.raises(redan.InputError, match="was trained on"):
        redan.audit(trained, X[::-1], y[::-1], budget=1, require=0.01)
    assert "was trained on" in repr(redan.audit(trained, X, y, budget=1))
    assert redan.audit(trained, *synthetic(1), budget=1, require=0.01).passed
