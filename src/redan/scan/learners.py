"""The kinds of classifier that a scan detector can have. Each weighs the classes alike and stops early."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from redan.core.arrays import Floats
from redan.core.errors import InputError, listing, require, suggestion
from redan.models.forms import Dense, Layer
from redan.models.load import as_detector
from redan.scan.classifier import KERNEL, STRIDE, Classifier

_TREES, _DEPTH, _EPOCHS, _PATIENCE, _BATCH = 100, 6, 30, 3, 256


@dataclass(frozen=True)
class Rows:
    X: np.ndarray
    y: np.ndarray

    @property
    def weights(self) -> Floats:
        return (len(self.y) / 2 / np.maximum(np.bincount(self.y, minlength=2), 1))[self.y]

    def loss(self, classifier: Classifier) -> float:
        wrong = np.abs(classifier.scores(self.X) - self.y)
        return float(np.average(-np.log(1 + 1e-6 - wrong), weights=self.weights))


@dataclass(frozen=True)
class Learnt:
    classifier: Classifier
    description: str
    gains: list[float] | None = None


def _trees(train: Rows, check: Rows, seed: int) -> Learnt:
    from sklearn.ensemble import HistGradientBoostingClassifier

    model = HistGradientBoostingClassifier(
        learning_rate=0.2,
        max_iter=_TREES,
        max_depth=_DEPTH,
        max_leaf_nodes=16,
        max_features=0.3,
        l2_regularization=1.0,
        early_stopping=True,
        tol=1e-4,
        random_state=seed,
    )
    checks = {"X_val": check.X, "y_val": check.y, "sample_weight_val": check.weights}
    form: Any = as_detector(model.fit(_snapped(train.X), train.y, train.weights, **checks)).lower().form
    return Learnt(Classifier(form), f"Gradient boosting, {len(form.roots)} trees")


def _snapped(X: Floats) -> Floats:
    """Each cell at the nearest of its column's 255 quantiles: with weights, scikit-learn bins slowly."""
    snapped = np.empty(X.shape, order="F")
    for at, column in enumerate(X.T):
        levels = np.unique(column)
        if len(levels) > 255:
            levels = np.unique(np.quantile(column, np.linspace(0, 1, 255), method="lower"))
        snapped[:, at] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, column)]
    return snapped


def _xgboost(train: Rows, check: Rows, seed: int) -> Learnt:
    from xgboost import XGBClassifier

    model = XGBClassifier(n_estimators=_TREES, max_depth=_DEPTH, early_stopping_rounds=10, random_state=seed)
    checks = {"eval_set": [(check.X, check.y)], "sample_weight_eval_set": [check.weights]}
    model.fit(train.X, train.y, sample_weight=train.weights, verbose=False, **checks)
    form: Any = as_detector(model).lower().form
    return Learnt(Classifier(form), f"XGBoost, {len(form.roots)} trees", model.feature_importances_.tolist())


def _mlp(train: Rows, check: Rows, seed: int) -> Learnt:
    from sklearn.neural_network import MLPClassifier

    scaling, X = _scaled(train)
    state = np.random.RandomState(seed)
    model = MLPClassifier((128, 64), batch_size=min(_BATCH, len(X)), random_state=state)

    def epoch() -> Classifier:
        model.partial_fit(X, train.y, sample_weight=train.weights.astype(np.float32), classes=[0, 1])
        return Classifier(_dense(*zip(model.coefs_, model.intercepts_, strict=True)), scaling)

    return Learnt(_best(epoch, check), "MLP, 128 and 64 units")


def _cnn(train: Rows, check: Rows, seed: int) -> Learnt:
    import torch
    from torch import nn

    scaling, scaled = _scaled(train)
    X, y, weights = (torch.tensor(part, dtype=torch.float32) for part in (scaled, train.y, train.weights))
    rng = np.random.default_rng(seed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        convolutions = [nn.Conv1d(1, 16, KERNEL, STRIDE), nn.Conv1d(16, 32, KERNEL, STRIDE)]
        front = nn.Sequential(convolutions[0], nn.ReLU(), convolutions[1], nn.ReLU())
        head = nn.Sequential(nn.Linear(front(X[:1, None]).numel(), 64), nn.ReLU(), nn.Linear(64, 1))
    optimiser = torch.optim.Adam([*front.parameters(), *head.parameters()])

    def epoch() -> Classifier:
        for batch in torch.from_numpy(rng.permutation(len(X))).split(_BATCH):
            margins = head(front(X[batch, None]).transpose(1, 2).flatten(1))[:, 0]
            optimiser.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(margins, y[batch], weights[batch]).backward()
            optimiser.step()
        first, second, *dense = (
            (layer.weight.detach().flatten(1).numpy().T, layer.bias.detach().numpy())
            for layer in (*convolutions, head[0], head[2])
        )
        filters = tuple(np.vstack(layer).astype(np.float64) for layer in (first, second))
        return Classifier(_dense(*dense), scaling, filters)

    return Learnt(_best(epoch, check), "1D-CNN, 16 and 32 filters")


def _scaled(train: Rows) -> tuple[Floats, Floats]:
    # A feature that hardly varies in training must not be magnified when it does vary.
    scaling = np.array([train.X.mean(axis=0), np.maximum(train.X.std(axis=0), 0.1)], np.float64)
    return scaling, ((train.X - scaling[0]) / scaling[1]).astype(np.float32)


def _dense(*layers: tuple[Any, Any]) -> Dense:
    return Dense(
        tuple(
            Layer(np.array(weights, float), np.array(bias, float), "relu" if len(bias) > 1 else "identity")
            for weights, bias in layers
        )
    )


def _best(epoch: Callable[[], Classifier], check: Rows) -> Classifier:
    """The network after its best epoch, once several more have brought no gain."""
    tried: list[tuple[float, int, Classifier]] = []
    while len(tried) < _EPOCHS and (not tried or len(tried) - min(tried)[1] <= _PATIENCE):
        classifier = epoch()
        tried.append((check.loss(classifier), len(tried), classifier))
    return min(tried)[2]


# Each kind's learner, and the library that it needs.
KINDS: dict[str, tuple[Callable[[Rows, Rows, int], Learnt], str]] = {
    "trees": (_trees, "sklearn"),
    "xgboost": (_xgboost, "xgboost"),
    "mlp": (_mlp, "sklearn"),
    "cnn": (_cnn, "torch"),
}


def learner(kind: str) -> Callable[[Rows, Rows, int], Learnt]:
    """What fits this kind to rows, checked on others, with a seed. Its library is known to be installed."""
    if kind not in KINDS:
        hint = suggestion(kind, KINDS) or f" Choose from {listing(KINDS)}."
        raise InputError(f"{kind!r} is not a kind of scan detector.{hint}")
    require(KINDS[kind][1], f"The model kind {kind!r}")
    return KINDS[kind][0]
