"""The bound for ReLU networks on many 0/1 features, against brute force. The networks are random."""

from itertools import pairwise

import numpy as np
import pytest
from support.exhaustive import assert_agrees, cheapest, random_rules

import redan
from redan.models.detector import Detector
from redan.models.forms import Dense, Layer, Lowered
from redan.search.flips import wide_network

WIDTH = 11


def network(rng):
    """Whole weights make ties at the threshold common. A few columns are much heavier than the others."""
    sizes = [WIDTH, *rng.integers(2, 7, rng.integers(1, 4)), 1]
    weights = [rng.normal(size=shape) for shape in pairwise(sizes)]
    weights[0] *= rng.lognormal(0, 1, (WIDTH, 1))
    if rng.random() < 0.3:
        weights = [np.rint(2 * matrix) for matrix in weights]
    kinds = ["relu"] * (len(weights) - 1) + ["identity"]
    biases = [np.rint(rng.normal(size=size)) for size in sizes[1:]]
    return Lowered(Dense(tuple(map(Layer, weights, biases, kinds))))


@pytest.mark.parametrize("first_effort", [0.01, 1e-8])
def test_it_agrees_with_brute_force(monkeypatch, first_effort):
    """With next to no first effort, the bound meets rows that do have an evasion within the cost."""
    monkeypatch.setattr(wide_network, "HEAD_COLUMNS", 1)
    monkeypatch.setattr(wide_network, "_HEAD_SIZES", (3, 8))
    monkeypatch.setattr(wide_network, "_FIRST_EFFORT", first_effort)
    rules_out, verdicts = wide_network._RowBound.rules_out, []
    monkeypatch.setattr(
        wide_network._RowBound, "rules_out", lambda *given: verdicts.append(rules_out(*given)) or verdicts[-1]
    )
    for seed in range(25):
        rng = np.random.default_rng(seed)
        lowered = network(rng)
        X = (rng.random((12, WIDTH)) < 0.3).astype(float)
        scores = lowered.score(X)
        if np.ptp(scores) == 0:
            continue
        threshold = float(np.sort(scores)[1]) if np.sort(scores)[1] < scores.max() else float(scores.min())
        rules = random_rules(rng, WIDTH, prices=(1.0,) if seed % 2 else (0.5, 1.0, 2**0.5))
        model = Detector("a network", lowered.score, lambda form=lowered: form, threshold, width=WIDTH)
        result = redan.audit(model, X, np.ones(len(X)), rules=rules, budget=1 + seed % 4, jobs=1)
        assert_agrees(result, cheapest(lowered.score, X, rules, threshold), exact=False)
        assert result.summary["open"] == 0
    assert 30 < sum(verdicts) < len(verdicts) - 30
