"""Fitting a scan detector's classifier: gradient boosting, XGBoost, an MLP or a 1D-CNN.

Each weighs the two classes alike, and stops early on validation rows.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np

from redan.core.arrays import Floats
from redan.core.errors import InputError, listing, require, suggestion
from redan.models.forms import Dense, Forest, Layer
from redan.models.load import as_detector
from redan.scan.detection.classifier import KERNEL_SIZE, STRIDE, Classifier
from redan.training.estimators import dense_form, new_network

_MAX_TREES = 100
_MAX_DEPTH = 6
_MAX_EPOCHS = 30
# A network stops after this many epochs with no gain.
_PATIENCE = 3
_BATCH_ROWS = 256
# The bins of scikit-learn's histogram boosting.
_BINS = 255
# A feature that hardly varies in training must not be magnified when it does vary.
_MIN_SCALE = 0.1


@dataclass(frozen=True)
class FeatureRows:
    """Rows of features, and their labels: 1 for a scan."""

    X: np.ndarray
    y: np.ndarray

    @property
    def weights(self) -> Floats:
        """A weight for each row that gives both classes the same total."""
        return (len(self.y) / 2 / np.maximum(np.bincount(self.y, minlength=2), 1))[self.y]

    def loss(self, classifier: Classifier) -> float:
        """The classifier's weighted cross-entropy on these rows."""
        error = np.abs(classifier.scores(self.X) - self.y)
        return float(np.average(-np.log(1 + 1e-6 - error), weights=self.weights))


@dataclass(frozen=True)
class FittedClassifier:
    """What a learner gives."""

    classifier: Classifier
    # For people: "XGBoost, 100 trees".
    description: str
    # For XGBoost, each feature's importance.
    gains: list[float] | None = None


# Takes the training rows, the validation rows and a seed.
ClassifierLearner = Callable[[FeatureRows, FeatureRows, int], FittedClassifier]


def _fit_boosting(train: FeatureRows, validation: FeatureRows, seed: int) -> FittedClassifier:
    from sklearn.ensemble import HistGradientBoostingClassifier

    model = HistGradientBoostingClassifier(
        learning_rate=0.2,
        max_iter=_MAX_TREES,
        max_depth=_MAX_DEPTH,
        max_leaf_nodes=16,
        max_features=0.3,
        l2_regularization=1.0,
        early_stopping=True,
        tol=1e-4,
        random_state=seed,
    )
    model.fit(
        _quantise(train.X),
        train.y,
        sample_weight=train.weights,
        X_val=validation.X,
        y_val=validation.y,
        sample_weight_val=validation.weights,
    )
    forest = _forest_of(model)
    return FittedClassifier(Classifier(forest), f"Gradient boosting, {len(forest.roots)} trees")


def _quantise(X: Floats) -> Floats:
    """Each cell at the nearest of its column's quantiles. With weights, scikit-learn bins slowly."""
    quantised = np.empty(X.shape, order="F")
    for position, column in enumerate(X.T):
        levels = np.unique(column)
        if len(levels) > _BINS:
            levels = np.unique(np.quantile(column, np.linspace(0, 1, _BINS), method="lower"))
        quantised[:, position] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, column)]
    return quantised


def _fit_xgboost(train: FeatureRows, validation: FeatureRows, seed: int) -> FittedClassifier:
    from xgboost import XGBClassifier

    model = XGBClassifier(
        n_estimators=_MAX_TREES, max_depth=_MAX_DEPTH, early_stopping_rounds=10, random_state=seed
    )
    model.fit(
        train.X,
        train.y,
        sample_weight=train.weights,
        eval_set=[(validation.X, validation.y)],
        sample_weight_eval_set=[validation.weights],
        verbose=False,
    )
    forest = _forest_of(model)
    gains = model.feature_importances_.tolist()
    return FittedClassifier(Classifier(forest), f"XGBoost, {len(forest.roots)} trees", gains)


def _forest_of(model: object) -> Forest:
    return cast(Forest, as_detector(model).lower().form)


def _fit_mlp(train: FeatureRows, validation: FeatureRows, seed: int) -> FittedClassifier:
    scaling, X = _standardise(train.X)
    # An integer seed would give every epoch the same order of rows.
    state = np.random.RandomState(seed)
    model = new_network((128, 64), state, batch_size=min(_BATCH_ROWS, len(X)))

    def run_epoch() -> Classifier:
        model.partial_fit(X, train.y, sample_weight=train.weights.astype(np.float32), classes=[0, 1])
        return Classifier(dense_form(model), scaling)

    return FittedClassifier(_best_epoch(run_epoch, validation), "MLP, 128 and 64 units")


def _fit_cnn(train: FeatureRows, validation: FeatureRows, seed: int) -> FittedClassifier:
    import torch
    from torch import nn

    scaling, scaled = _standardise(train.X)
    X, y, weights = (torch.tensor(part, dtype=torch.float32) for part in (scaled, train.y, train.weights))
    rng = np.random.default_rng(seed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        convolutions = [nn.Conv1d(1, 16, KERNEL_SIZE, STRIDE), nn.Conv1d(16, 32, KERNEL_SIZE, STRIDE)]
        body = nn.Sequential(convolutions[0], nn.ReLU(), convolutions[1], nn.ReLU())
        head = nn.Sequential(nn.Linear(body(X[:1, None]).numel(), 64), nn.ReLU(), nn.Linear(64, 1))
    optimiser = torch.optim.Adam([*body.parameters(), *head.parameters()])

    def run_epoch() -> Classifier:
        for batch in torch.from_numpy(rng.permutation(len(X))).split(_BATCH_ROWS):
            margins = head(body(X[batch, None]).transpose(1, 2).flatten(1))[:, 0]
            optimiser.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(margins, y[batch], weights[batch]).backward()
            optimiser.step()
        first, second, *dense = (
            (layer.weight.detach().flatten(1).numpy().T, layer.bias.detach().numpy())
            for layer in (*convolutions, head[0], head[2])
        )
        filters = tuple(np.vstack(layer).astype(np.float64) for layer in (first, second))
        return Classifier(_dense_network(dense), scaling, filters)

    return FittedClassifier(_best_epoch(run_epoch, validation), "1D-CNN, 16 and 32 filters")


def _standardise(X: Floats) -> tuple[Floats, Floats]:
    """The `Classifier.scaling` for these rows, and the rows under it."""
    scaling = np.array([X.mean(axis=0), np.maximum(X.std(axis=0), _MIN_SCALE)], np.float64)
    return scaling, ((X - scaling[0]) / scaling[1]).astype(np.float32)


def _dense_network(layers: Iterable[tuple[Floats, Floats]]) -> Dense:
    """The network with these weights and biases, and ReLU after each layer but the output."""
    return Dense(
        tuple(
            Layer(np.array(weights, float), np.array(bias, float), "relu" if len(bias) > 1 else "identity")
            for weights, bias in layers
        )
    )


def _best_epoch(run_epoch: Callable[[], Classifier], validation: FeatureRows) -> Classifier:
    """Early stopping: the network after the epoch with the least validation loss."""
    best = run_epoch()
    best_loss = validation.loss(best)
    epochs_without_gain = 0
    for _ in range(_MAX_EPOCHS - 1):
        classifier = run_epoch()
        if (loss := validation.loss(classifier)) < best_loss:
            best, best_loss = classifier, loss
            epochs_without_gain = 0
        else:
            epochs_without_gain += 1
        if epochs_without_gain == _PATIENCE:
            break
    return best


# Each kind's learner, and the library that it needs.
KINDS = {
    "trees": (_fit_boosting, "sklearn"),
    "xgboost": (_fit_xgboost, "xgboost"),
    "mlp": (_fit_mlp, "sklearn"),
    "cnn": (_fit_cnn, "torch"),
}


def learner(kind: str) -> ClassifierLearner:
    """The learner of this `kind`. One that is unknown, or whose library is not installed, is refused."""
    if kind not in KINDS:
        hint = suggestion(kind, KINDS) or f" Choose from {listing(KINDS)}."
        raise InputError(f"{kind!r} is not a kind of scan detector.{hint}")
    fit_classifier, library = KINDS[kind]
    require(library, f"The model kind {kind!r}")
    return fit_classifier
