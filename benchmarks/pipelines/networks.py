"""PyTorch networks beyond ReLU layers. Each scales its own inputs, and is trained by Adam."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.support.workloads import Kind, Workload

EPOCHS, BATCH = 15, 128
# An autoencoder's threshold flags this share of the benign training rows.
FALSE_POSITIVES = 0.1
# A column of whole numbers from 0 counts as categorical up to these sizes: if it is fixed, and if not.
MOST_CODES, MOST_EDITED_CODES = 256, 10


class Scaler(nn.Module):
    """Standardises the columns, after log1p if asked."""

    def __init__(self, rows: Tensor, log: bool = False) -> None:
        super().__init__()
        self.log = log
        cells = rows.clamp(min=0).log1p() if log else rows
        self.register_buffer("mean", cells.mean(0))
        self.register_buffer("spread", cells.std(0).clamp(min=1e-3))

    def forward(self, x: Tensor) -> Tensor:
        return ((x.clamp(min=0).log1p() if self.log else x) - self.mean) / self.spread


class Embedded(nn.Module):
    """The scaled columns, beside embeddings of the two columns that have the most codes."""

    def __init__(self, rows: Tensor, load: Workload) -> None:
        super().__init__()
        every = np.vstack([load.X, load.malicious])
        fixed = {entry["names"][0] for entry in load.rules["features"] if entry["allow"] == "none"}
        # The rules must keep a code within its table: they freeze it, or bound it as a whole number.
        last = {
            entry["names"][0]: entry["max"]
            for entry in load.rules["features"]
            if entry.get("integer") and entry.get("min") == 0
        }
        counts = np.maximum(every.max(axis=0), [last.get(name, 0) for name in load.X]) + 1
        is_code = np.isin(every, range(MOST_CODES)).all(axis=0) & (counts <= MOST_CODES)
        is_code &= np.isin(
            load.X.columns, [*fixed, *(name for name in last if last[name] <= MOST_EDITED_CODES)]
        )
        self.columns = np.argsort(-counts * is_code, kind="stable")[:2].tolist()
        self.scaler = Scaler(rows)
        self.tables = nn.ModuleList(nn.Embedding(int(counts[j]), 4) for j in self.columns)

    def forward(self, x: Tensor) -> Tensor:
        looked_up = [table(x[:, j].long()) for table, j in zip(self.tables, self.columns, strict=True)]
        return torch.cat([self.scaler(x), *looked_up], 1)


class Autoencoder(nn.Module):
    """Scores a row by the mean squared error of its reconstruction."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        width = rows.shape[1]
        self.scaler = Scaler(rows)
        self.encoder = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 8), nn.ReLU())
        self.decoder = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, width))
        self.threshold = 0.0

    def forward(self, x: Tensor) -> Tensor:
        scaled = self.scaler(x)
        return ((self.decoder(self.encoder(scaled)) - scaled) ** 2).mean(1)


def perceptron(first: nn.Module, width: int, *after: Callable[[int], nn.Module]) -> nn.Module:
    """Two hidden layers of 64 and 32 units, each followed by the modules `after`."""
    hidden = [[nn.Linear(a, b), *(make(b) for make in after)] for a, b in ((width, 64), (64, 32))]
    return nn.Sequential(first, *hidden[0], *hidden[1], nn.Linear(32, 1))


def convolutional(rows: Tensor, _: Workload) -> nn.Module:
    width = rows.shape[1]
    return nn.Sequential(
        *(Scaler(rows), nn.Unflatten(1, (1, width))),
        *(nn.Conv1d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Flatten(), nn.Linear(16 * (width // 4), 32), nn.ReLU(), nn.Linear(32, 1)),
    )


def train(model: nn.Module, loss: Callable[[Tensor], Tensor], count: int) -> nn.Module:
    """`loss` takes the numbers of a batch's rows, among `count`."""
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(count).split(BATCH):
            optimiser.zero_grad()
            loss(batch).backward()
            optimiser.step()
    return model.eval()


def tensor(frame: Any) -> Tensor:
    return torch.tensor(np.asarray(frame), dtype=torch.float32)


def fit_classifier(make: Callable[[Tensor, Workload], nn.Module], load: Workload) -> nn.Module:
    torch.manual_seed(0)
    rows, labels = tensor(load.X), tensor(load.y)
    model, loss = make(rows, load), nn.BCEWithLogitsLoss()
    return train(model, lambda batch: loss(model(rows[batch])[:, 0], labels[batch]), len(rows))


def fit_autoencoder(load: Workload) -> nn.Module:
    torch.manual_seed(0)
    benign = tensor(load.X[load.y == 0])
    model = Autoencoder(benign)
    train(model, lambda batch: model(benign[batch]).mean(), len(benign))
    model.threshold = float(np.quantile(score(model, benign), 1 - FALSE_POSITIVES))
    return model


def score(model: nn.Module, frame: Any) -> Any:
    with torch.no_grad():
        return model(tensor(frame)).double().numpy().ravel()


def classifier(make: Callable[[Tensor, Workload], nn.Module], target: float = 0.05) -> Kind:
    return Kind(
        partial(fit_classifier, make), score=score, options=lambda _: {"threshold": 0.0}, target=target
    )


def activation(make: Callable[[], nn.Module], log: bool = False) -> Kind:
    return classifier(lambda rows, _: perceptron(Scaler(rows, log), rows.shape[1], lambda _: make()))


KINDS = {
    "net-relu": activation(nn.ReLU),
    "net-gelu": activation(nn.GELU),
    "net-gelu-tanh": activation(partial(nn.GELU, "tanh")),
    "net-silu": activation(nn.SiLU),
    "net-elu": activation(nn.ELU),
    "net-softplus": activation(nn.Softplus),
    "net-log1p": activation(nn.ReLU, log=True),
    "net-embedding": classifier(
        lambda rows, load: perceptron(Embedded(rows, load), rows.shape[1] + 8, lambda _: nn.ReLU())
    ),
    "net-layer-norm": classifier(
        lambda rows, _: perceptron(Scaler(rows), rows.shape[1], nn.LayerNorm, lambda _: nn.ReLU()),
        target=0.15,
    ),
    "net-convolution": classifier(convolutional, target=0.15),
    "net-autoencoder": Kind(
        fit_autoencoder, score=score, options=lambda model: {"threshold": model.threshold}, target=0.15
    ),
}
