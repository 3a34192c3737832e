"""The attacks that the audit is measured against. They read the user's model, never Redan's form of it."""

import json
from typing import Any

import numpy as np
from scipy import optimize, sparse


class TreeMilp:
    """The program of "Evasion and Hardening of Tree Ensemble Classifiers", for 0/1 features, on HiGHS."""

    def __init__(self, model: Any, width: int) -> None:
        trees, offset = _trees(model)
        self.width, values = width, []
        rows: list[tuple[list[int], list[float], float, float]] = []

        def leaves(tree: tuple[Any, ...], node: int) -> list[int]:
            left, right, feature, value = tree
            if left[node] < 0:
                values.append(value[node])
                return [width + len(values) - 1]
            zero, one = leaves(tree, left[node]), leaves(tree, right[node])
            rows.append(([*zero, feature[node]], [1] * len(zero) + [1], -np.inf if node else 1, 1))
            rows.append(([*one, feature[node]], [1] * len(one) + [-1], -np.inf if node else 0, 0))
            return zero + one

        for tree in trees:
            every = leaves(tree, 0)
            rows.append((every, [1] * len(every), 1, 1))
        rows.append((list(range(width, width + len(values))), values, -np.inf, -offset))
        columns, factors, low, high = zip(*rows, strict=True)
        start = np.cumsum([0, *map(len, columns)])
        matrix = sparse.csr_array((np.concatenate(factors), np.concatenate(columns), start))
        self.constraints = optimize.LinearConstraint(matrix.tocsc(), low, high)
        self.leaves = len(values)

    def __call__(self, row: Any, removable: Any, seconds: float = 60) -> tuple[float, bool]:
        """The fewest edits found, and whether that is proven optimal."""
        rest = np.zeros(self.leaves)
        answer = optimize.milp(
            np.r_[1 - 2 * row, rest],
            constraints=self.constraints,
            integrality=np.r_[np.ones(self.width), rest],
            bounds=optimize.Bounds(np.r_[row * ~removable, rest], 1),
            options={"time_limit": seconds},
        )
        return np.inf if answer.x is None else round(answer.fun + row.sum()), answer.status == 0


def _trees(model: Any) -> tuple[list[tuple[Any, ...]], float]:
    """Each tree's children, features and values, and the offset that puts the threshold at 0."""
    if hasattr(model, "estimators_"):
        trees = [estimator.tree_ for estimator in model.estimators_]
        return [(t.children_left, t.children_right, t.feature, t.value[:, 0, 1] - 0.5) for t in trees], 0.0
    learner = json.loads(model.get_booster().save_raw("json"))["learner"]
    base = float(learner["learner_model_param"]["base_score"].strip("[]"))
    keys = ("left_children", "right_children", "split_indices", "split_conditions")
    trees = [tuple(tree[key] for key in keys) for tree in learner["gradient_booster"]["model"]["trees"]]
    return trees, float(np.log(base / (1 - base)))


def fmn_edits(model: Any, X: Any, removable: Any, steps: int = 1000) -> Any:
    """The edits that secml-torch's FMN-L0 needs on each row against a scikit-learn MLP, or inf."""
    import torch

    layers: list[Any] = []
    for weights, bias in zip(model.coefs_, model.intercepts_, strict=True):
        if len(bias) == 1:
            weights, bias = np.c_[-weights, weights] / 2, np.r_[-bias, bias] / 2
        layer = torch.nn.Linear(*weights.shape).requires_grad_(False)
        layer.weight.copy_(torch.tensor(weights.T))
        layer.bias.copy_(torch.tensor(bias))
        layers += [layer, torch.nn.ReLU()]
    return fmn_on_module(torch.nn.Sequential(*layers[:-1]).eval(), model.predict, X, removable, steps)


def fmn_on_module(module: Any, predict: Any, X: Any, removable: Any, steps: int) -> Any:
    """The same against a PyTorch module that gives two logits. `predict` judges the edits."""
    import torch
    from secmlt.adv.evasion.fmn import FMN
    from secmlt.models.pytorch.base_pytorch_nn import BasePyTorchClassifier

    torch.set_num_threads(1)
    rows = torch.tensor(X, dtype=torch.float32)
    least = rows * torch.tensor(~removable)
    attack = FMN("l0", steps, step_size=1.0, lb=least, ub=torch.ones_like(rows), backend="native")
    data = torch.utils.data.TensorDataset(rows, torch.ones(len(X), dtype=torch.long))
    network = BasePyTorchClassifier(module)
    moved = np.abs(
        next(iter(attack(network, torch.utils.data.DataLoader(data, len(X)))))[0].detach().numpy() - X
    )
    # Its answer is not 0/1. It is credited with the better of two ways of rounding.
    edits = np.full(len(X), np.inf)
    for flipped in (moved > 0.5, moved > 1e-6):
        passes = predict(np.where(flipped, 1 - X, X)) == 0
        edits = np.minimum(edits, np.where(passes, flipped.sum(axis=1), np.inf))
    return edits
