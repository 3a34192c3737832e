"""Evasions of networks that get no proof, an LSTM and a transformer, against gradient attacks.

FMN-L0 runs on Drebin-215, and needs secml-torch. CAPGD runs on the URL table under TabularBench's rules and
L2 cost, and needs tabularbench 0.1.0 and torchattacks. It fails if a peer evades more rows, or more cheaply.
"""

import argparse
import copy
import time
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import redan
from benchmarks.peers.attacks import fmn_on_module
from benchmarks.pipelines.networks import tensor, train
from benchmarks.support.common import drebin_rules, print_row, split
from benchmarks.support.workloads import workload
from redan.data import Table
from redan.rules.resolve import resolve
from redan.rules.schema import parse_rules

TOKENS, WIDTH = 4, 16
TRAINING_ROWS = 2_000
FLIPS, FMN_STEPS = 20, 1_000
L2_BUDGET = 0.5


class Sequence(nn.Module):
    """Projects a row to a few tokens, passes them through attention or recurrence, and gives two logits."""

    def __init__(self, columns: int, kind: str) -> None:
        super().__init__()
        self.project, self.head = nn.Linear(columns, TOKENS * WIDTH), nn.Linear(WIDTH, 2)
        self.body: nn.Module = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        if kind == "attention":
            self.body = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.body(self.project(x).unflatten(1, (TOKENS, WIDTH)))
        return self.head(tokens[0][:, -1] if isinstance(tokens, tuple) else tokens.mean(1))


class Scaled(nn.Module):
    """A network behind min-max scaling."""

    def __init__(self, network: nn.Module, ends: Any) -> None:
        super().__init__()
        self.network = network
        self.low, self.span = tensor(ends[0]), tensor(ends[1] - ends[0])

    def forward(self, x: Tensor) -> Tensor:
        return self.network((x - self.low) / self.span)


def fitted(kind: str, X: Any, y: Any) -> nn.Module:
    torch.manual_seed(0)
    rows, labels = tensor(X[:TRAINING_ROWS]), torch.tensor(y[:TRAINING_ROWS]).long()
    model = Sequence(rows.shape[1], kind)
    return train(
        model, lambda batch: nn.functional.cross_entropy(model(rows[batch]), labels[batch]), len(rows)
    )


def predict(model: nn.Module, X: Any) -> Any:
    with torch.no_grad():
        return model(tensor(X)).argmax(1).numpy()


def compare(name: str, model: nn.Module, rows: Any, rules: Any, budget: float, peer: Any) -> bool:
    """Print a line, given the peer's cost for each row. Returns whether the peer does better."""
    start = time.process_time()
    result = redan.audit(model, rows, np.ones(len(rows), int), rules=rules, budget=budget, jobs=1)
    seconds = time.process_time() - start
    ours = result.rows["upper"].fill_null(np.inf).to_numpy()
    evaded, theirs = ours <= budget, peer <= budget
    medians = [np.median(costs[evaded & theirs]) for costs in (ours, peer)]
    cheaper = (peer < ours)[theirs].sum()
    print_row(
        [
            name,
            len(rows),
            evaded.sum(),
            theirs.sum(),
            *(f"{m:.3g}" for m in medians),
            cheaper,
            f"{seconds:.1f}",
        ]
    )
    return bool(theirs.sum() > evaded.sum() or medians[1] < medians[0])


def on_flips(kind: str, count: int) -> bool:
    X, y, test, labels, names = split("drebin215")
    order = np.random.default_rng(0).permutation(len(y))
    model = fitted(kind, X[order], y[order])
    rules, removable = drebin_rules(names)
    rows = test[(labels == 1) & (predict(model, test) == 1)][:count]
    peer = fmn_on_module(model, lambda edited: predict(model, edited), rows, removable, FMN_STEPS)
    return compare(f"{kind}, Drebin-215, FMN-L0", model, rows, rules, FLIPS, peer)


def on_numbers(kind: str, count: int) -> bool:
    # TabularBench was written for NumPy 1, which had this name.
    vars(np).setdefault("float_", np.float64)
    from benchmarks.peers import capgd

    load = workload("url", False)
    rules, names = load.rules | {"combine": "l2"}, tuple(load.X.columns)
    threat = resolve(
        parse_rules(rules, "url"), Table(names, load.X.to_numpy(), None, np.arange(len(load.X))), "url"
    )
    ends = np.array([threat.low, threat.low + 1 / threat.price])
    network = fitted(kind, (load.X.to_numpy() - ends[0]) * threat.price, load.y)
    model = Scaled(network, ends)
    rows = load.malicious[predict(model, load.malicious) == 1][:count]
    X = rows.to_numpy()
    # The attack adds a hook to the network that it is given.
    edited = capgd.attack(copy.deepcopy(network), threat, ends, X, L2_BUDGET).astype(float)
    passes = capgd.within_tolerance(threat, edited) & (predict(model, edited) == 0)
    peer = np.where(passes, np.linalg.norm((edited - X) * threat.price, axis=1), np.inf)
    return compare(f"{kind}, URL, CAPGD", model, rows, rules, L2_BUDGET, peer)


def main() -> bool:
    parts = {"flips": on_flips, "numbers": on_numbers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--only", nargs="*", choices=list(parts), default=list(parts))
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    titles = ["rows", "evaded", "by the peer", "median cost", "the peer's", "peer cheaper", "CPU s"]
    print_row(["network, table and peer", *titles], header=True)
    return any([parts[part](kind, given.rows) for part in given.only for kind in ("attention", "lstm")])  # noqa: C419
