"""Audits of published networks on numeric columns, against CROWN with a MILP, and against CAPGD.

One thread: python -m benchmarks audit-networks [--milp] [--capgd] [--only PART...]

`--capgd` needs tabularbench 0.1.0 and torchattacks. A row is closed when it is proven at the budget, or
`upper` is within 5% of `lower`. Redan's times are for the whole of `redan.audit`, on the network in float32
ONNX, and the peers' for their searches alone.
"""

import argparse
import tempfile
import time
import tomllib
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import polars as pl
from onnx import TensorProto, helper, numpy_helper
from sklearn.neural_network import MLPClassifier

import redan
from benchmarks.peers.network_milp import Layers, decide
from benchmarks.support.common import data_folder, print_row
from redan.data import Table
from redan.rules.resolve import resolve
from redan.rules.schema import parse_rules

PEER_SECONDS = 10.0
# nnenum's published verdicts on the BODMAS boxes: those that fail, and those that hold.
NNENUM = (66, 34)


@dataclass(frozen=True)
class Network:
    """ReLU layers over `row * scale + shift`. The second output is the malicious class."""

    layers: Layers
    scale: np.ndarray
    shift: np.ndarray

    def margin_layers(self) -> Layers:
        *hidden, (weights, bias) = [(w.astype(float), b.astype(float)) for w, b in self.layers]
        return [*hidden, (weights[:, 1:] - weights[:, :1], bias[1:] - bias[:1])]

    def flags(self, X: np.ndarray) -> np.ndarray:
        values = X * self.scale + self.shift
        for weights, bias in self.margin_layers():
            margin = values @ weights + bias
            values = np.maximum(margin, 0)
        return margin[:, 0] > 0

    def save(self, path: Path) -> None:
        steps = [("Mul", self.scale), ("Add", self.shift)]
        for weights, bias in self.layers:
            steps += [("MatMul", weights), ("Add", bias), ("Relu", None)]
        steps[-1] = ("Softmax", None)
        nodes, constants = [], []
        for k, (operation, constant) in enumerate(steps):
            nodes.append(
                helper.make_node(
                    operation, [f"v{k}", *([] if constant is None else [f"c{k}"])], [f"v{k + 1}"]
                )
            )
            if constant is not None:
                constants.append(numpy_helper.from_array(constant.astype(np.float32), f"c{k}"))
        ends = (("v0", len(self.scale)), (f"v{len(steps)}", 2))
        first, last = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, size])] for name, size in ends
        )
        graph = helper.make_graph(nodes, "network", first, last, constants)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def published(name: str) -> tuple[Network, pl.DataFrame, dict[str, Any]]:
    """The network, the malicious rows that it flags, and the rules."""
    folder = data_folder() / "published" / name
    saved = np.load(folder / "network.npz")
    layers = [(saved[f"W{k}"], saved[f"b{k}"]) for k in range(len(saved) // 2 - 1)]
    network = Network(layers, saved["scale"], saved["shift"])
    rows = pl.read_csv(folder / "rows.csv.gz", infer_schema_length=None)[:, : len(network.scale)].cast(
        pl.Float64
    )
    return (
        network,
        rows.filter(network.flags(rows.to_numpy())),
        tomllib.loads((folder / "rules.toml").read_text()),
    )


def audited(network: Network, rows: Any, rules: dict[str, Any], budget: float) -> tuple[pl.DataFrame, float]:
    """The flagged rows' results, and the CPU time."""
    with tempfile.TemporaryDirectory() as folder:
        network.save(path := Path(folder) / "network.onnx")
        options = {"rules": rules, "budget": budget, "threshold": 0.5, "jobs": 1}
        redan.audit(path, rows, np.ones(len(rows), int), limit=2, **options)
        start = time.process_time()
        found = redan.audit(path, rows, np.ones(len(rows), int), **options).rows
        return found.with_columns(pl.col("upper").fill_null(np.inf)), time.process_time() - start


def report(name: str, by: str, statuses: list[str], closed: object, seconds: float) -> None:
    counts = Counter(statuses)
    cells = [counts[status] for status in ("evaded", "proven", "open")]
    print_row([name, by, len(statuses), *cells, closed, f"{1e3 * seconds / len(statuses):.3g}"])


def report_audit(name: str, found: pl.DataFrame, seconds: float) -> None:
    closed = ((found["status"] == "proven") | (found["upper"] <= 1.05 * found["lower"])).sum()
    report(name, "Redan", found["status"].to_list(), closed, seconds)


def against_milp(args: argparse.Namespace, name: str, network: Network, combine: str, budget: float) -> bool:
    """Every URL column moves freely within its range. Returns whether the two disagree on some row."""
    _, rows, rules = published("url")
    rows = rows.filter(network.flags(rows.to_numpy()))[: args.rows]
    free = {"combine": combine, "features": [entry | {"integer": False} for entry in rules["features"]]}
    found, seconds = audited(network, rows, free, budget)
    report_audit(name := f"{name}, {combine} {budget}", found, seconds)
    if not args.milp:
        return False
    # A column with a single value cannot move, so it belongs in the bias.
    moves = np.array([entry["min"] < entry["max"] for entry in rules["features"]])
    scaled = rows.to_numpy()[: args.peer_rows] * network.scale + network.shift
    (weights, bias), *rest = network.margin_layers()
    start = time.process_time()
    theirs = [
        decide(
            [(weights[moves], bias + row[~moves] @ weights[~moves]), *rest],
            row[moves],
            combine,
            budget,
            PEER_SECONDS,
        )
        for row in scaled
    ]
    report(name, "CROWN and MILP", theirs, "", time.process_time() - start)
    return any(
        {ours, other} == {"evaded", "proven"} for ours, other in zip(found["status"], theirs, strict=False)
    )


def url(args: argparse.Namespace) -> bool:
    network = published("url")[0]
    return against_milp(args, "URL", network, "max", 0.037) | against_milp(args, "URL", network, "sum", 0.41)


def larger(args: argparse.Namespace) -> bool:
    small, rows, _ = published("url")
    table = pl.read_csv(data_folder() / "published/url/table.csv.gz", infer_schema_length=None)
    X, y = table[rows.columns].to_numpy() * small.scale + small.shift, table["status"] == "phishing"
    model = MLPClassifier((128, 64), max_iter=40, random_state=0).fit(X, y.to_numpy())
    *hidden, (weights, bias) = zip(model.coefs_, model.intercepts_, strict=True)
    layers = [*hidden, (np.hstack([0 * weights, weights]), np.append(0, bias))]
    return against_milp(args, "128-64", Network(layers, small.scale, small.shift), "max", 0.045)


def bodmas(_: argparse.Namespace) -> bool:
    """Each box is a row at its centre, with prices at which a cost of 1 reaches its sides."""
    folder = data_folder() / "published/bodmas"
    boxes = np.load(folder / "boxes.npz")
    first, bias, last, end = map(numpy_helper.to_array, onnx.load(folder / "16-2.onnx").graph.initializer)
    radii = np.median(boxes["high"] - boxes["low"], axis=0) / 2
    entries = [
        {"names": f"f{j}", "allow": "both", "price": 1 / radii[j], "binary": False}
        for j in np.flatnonzero(radii)
    ]
    rules = {"combine": "max", "default": "none", "features": entries}
    parts = []
    for label, order in ((0, [1, 0]), (1, [0, 1])):
        network = Network(
            [(first.T, bias), (last.T[:, order], end[order])], np.ones(len(radii)), np.zeros(len(radii))
        )
        parts.append(
            audited(network, ((boxes["low"] + boxes["high"]) / 2)[boxes["label"] == label], rules, 1.0)
        )
    # A box whose centre is already misclassified fails at no cost.
    found = pl.concat(part["status", "lower", "upper"] for part, _ in parts)
    found = found.with_columns(pl.col("status").replace("missed", "evaded"))
    report_audit("BODMAS", found, sum(seconds for _, seconds in parts))
    return tuple((found["status"] == status).sum() for status in ("evaded", "proven")) != NNENUM


def with_rules(args: argparse.Namespace) -> bool:
    """TabularBench's own threat models. Returns whether CAPGD beats Redan, or an evasion fails its check."""
    failed = False
    count = args.rows // 2
    for name in ("url", "botnet"):
        network, rows, rules = published(name)
        for budget in (0.1, 0.5):
            found, seconds = audited(network, rows[:count], rules | {"combine": "l2"}, budget)
            report_audit(title := f"{name} with its rules, l2 {budget}", found, seconds)
            if args.capgd:
                shared = count if name == "url" else min(count, args.peer_rows // 2)
                failed |= against_capgd(title, network, rows[:shared], rules, budget, found[:shared])
    return failed


def against_capgd(
    name: str, network: Network, rows: pl.DataFrame, rules: dict[str, Any], budget: float, found: pl.DataFrame
) -> bool:
    import torch

    # TabularBench was written for NumPy 1, which had this name.
    vars(np).setdefault("float_", np.float64)
    from benchmarks.peers import capgd

    X = rows.to_numpy()
    threat = resolve(parse_rules(rules, name), Table(tuple(rows.columns), X, None, np.arange(len(X))), name)
    modules: list[torch.nn.Module] = []
    for weights, bias in network.layers:
        modules += [linear := torch.nn.Linear(*weights.shape), torch.nn.ReLU()]
        linear.weight.data, linear.bias.data = torch.tensor(weights.T), torch.tensor(bias)
    ends = (np.array([[0], [1]]) - network.shift) / network.scale
    start = time.process_time()
    edited = capgd.attack(torch.nn.Sequential(*modules[:-1]).eval(), threat, ends, X, budget).astype(float)
    seconds = time.process_time() - start
    # Its rows come back in float32, so they are judged against the rules with that much room.
    room = 1e-6 * (1 + np.abs(X))
    allowed = (
        (edited >= np.where(threat.decrease, threat.low, X) - room) & (edited <= threat.high + room)
    ).all(axis=1)
    cost = np.linalg.norm((edited - X) * network.scale, axis=1)
    evaded = allowed & capgd.within_tolerance(threat, edited) & ~network.flags(edited) & (cost <= budget)
    report(name, "CAPGD", np.where(evaded, "evaded", "open").tolist(), "", seconds)
    dearer = (found["upper"].to_numpy() > cost)[evaded].sum()
    ours = X.copy()
    for row, edits in zip(ours, found["edits"].to_list(), strict=True):
        for column, value in (edits or {}).items():
            row[rows.columns.index(column)] = value
    refused = (capgd.within_tolerance(threat, X) & ~capgd.within_tolerance(threat, ours)).sum()
    print_row(
        [name, f"Redan dearer than CAPGD: {dearer}; outside TabularBench's tolerance: {refused}", *[""] * 6]
    )
    return bool(dearer or refused)


def main() -> bool:
    parts = {part.__name__: part for part in (url, larger, bodmas, with_rules)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--peer-rows", type=int, default=20, help="the first rows, for the slow peers")
    parser.add_argument("--milp", action="store_true")
    parser.add_argument("--capgd", action="store_true")
    parser.add_argument("--only", nargs="*", choices=list(parts), default=list(parts))
    args = parser.parse_args()
    warnings.filterwarnings("ignore", message="Stochastic Optimizer")
    print_row(["workload", "by", "rows", "evaded", "proven", "open", "closed", "ms a row"], header=True)
    return sum(parts[name](args) for name in args.only) > 0
