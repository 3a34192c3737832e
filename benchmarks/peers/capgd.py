"""TabularBench's CAPGD and its check of constraints, under a Redan threat. Needs tabularbench 0.1.0."""

from typing import Any

import joblib
import numpy as np
import torch
from tabularbench.attacks.capgd.capgd import CAPGD
from tabularbench.constraints import relation_constraint as relation
from tabularbench.constraints.constraints import Constraints
from tabularbench.constraints.constraints_backend_executor import ConstraintsExecutor
from tabularbench.constraints.numpy_backend import NumpyBackend
from tabularbench.models.tab_scaler import TabScaler

from redan.rules.expressions import Expression
from redan.rules.threat import Threat

TOLERANCE = 0.001


def _value(node: Expression) -> Any:
    if node.operation == "number":
        return relation.Constant(node.number)
    if node.operation == "column":
        return relation.Feature(node.column)
    left, right = map(_value, node.operands)
    if node.operation == "ratio":
        return relation.SafeDivision(left, right, relation.Constant(0))
    return relation.MathOperation(node.operation, left, right)


def _relations(threat: Threat) -> list[Any]:
    kinds = {"<=": relation.LessEqualConstraint, "==": relation.EqualConstraint}
    return [kinds[rule.comparison](_value(rule.left), _value(rule.right)) for rule in threat.constraints]


def within_tolerance(threat: Threat, X: np.ndarray) -> np.ndarray:
    """Which rows TabularBench takes to meet the constraints."""
    return (
        ConstraintsExecutor(relation.AndConstraint(_relations(threat)), NumpyBackend()).execute(X)
        <= TOLERANCE
    )


def attack(
    network: torch.nn.Module, threat: Threat, ends: np.ndarray, X: np.ndarray, budget: float
) -> np.ndarray:
    """CAPGD's edited rows, after 10 steps and 2 restarts. `network` reads columns scaled by `ends`."""
    types = np.where(threat.integer, "int", "real")
    constraints = Constraints(types, threat.free, *ends, _relations(threat))
    scaler = TabScaler(one_hot_encode=False).fit(torch.tensor(ends, dtype=torch.float32), cat_idx=[])

    # CAPGD hands the model unscaled rows.
    network.register_forward_pre_hook(lambda _, inputs: scaler.transform(inputs[0]))

    def probabilities(rows: np.ndarray) -> np.ndarray:
        return network(torch.tensor(rows, dtype=torch.float32)).softmax(1).detach().numpy()

    capgd = CAPGD(constraints, scaler, network, probabilities, norm="L2", eps=budget, steps=10, n_restarts=2)
    with joblib.parallel_config(backend="sequential"):
        return (
            capgd(torch.tensor(X, dtype=torch.float32), torch.ones(len(X), dtype=torch.long)).detach().numpy()
        )
