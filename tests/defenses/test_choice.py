"""Choosing among candidates on validation rows."""

import numpy as np
import pytest

from redan.data import table_from
from redan.defenses.choice import Candidate, choose
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Layer, Linear, Lowered
from redan.rules.resolve import resolve
from redan.rules.schema import Rules

RULES = Rules.model_validate({"features": [{"names": ["f0", "f1"], "allow": "both", "price": 1}]})


def by_column(task, column):
    return Fit(Lowered(Linear(Layer(np.eye(2)[:, [column]], np.zeros(1)))))


@pytest.mark.parametrize(("advantage", "winner"), [(0, 0), (3, 1)])
def test_a_lucky_threshold_does_not_displace_the_preferred_method(advantage, winner):
    """Without an advantage the two columns are equally good, and only a few benign rows tell them apart."""
    candidates = [Candidate(Method(f"f{k}", "one column", by_column), {"column": k}) for k in range(2)]
    y = np.arange(2_000) >= 700
    for seed in range(8):
        X = np.random.default_rng(seed).normal(size=(len(y), 2)) + np.outer(y, [2.3, 2.3 + advantage])
        table = table_from(X, y)
        task = Task(
            table, resolve(RULES, table, "the rules"), budget=0.1, fpr=0.01, inputs=np.arange(2), seed=seed
        )
        assert choose(task, candidates)[0] is candidates[winner]
