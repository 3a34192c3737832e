"""Audits of flow detectors: how often the bounds meet, how fast, and against Adv-Bot and MOEVA.

One thread: python -m benchmarks audit-flows [--rows N] [--peer PYTHON] [--only PART...]

PYTHON has tabularbench 0.1.0, pymoo 0.5.0, NumPy 1.23, PyTorch and XGBoost; see peers/moeva.py.
Models are fitted on 70% of the distinct rows and audited on the rest. A row is closed when it is proven
at the budget, or `upper` is within 5% of `lower`. Times are for the whole of `redan.audit`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

import redan
from benchmarks.support.common import PEER_SCRIPTS, data_folder
from redan.data import Labels, Table, read_table
from redan.rules.column_types import spread
from redan.rules.edits import Proposals, apply
from redan.rules.resolve import resolve
from redan.rules.schema import read_rules
from redan.training.fit import fit

CTU, BUDGET, MOST_ROWS = "ctu13/capture20110816.binetflow.gz", 20.0, 30_000
LAYOUTS = {
    "Argus, CTU-13": CTU,
    "Zeek, IoT-23 34-1": "iot23/34-1*",
    "CICFlowMeter, corrected 2017": "cicids2017-improved/*.gz",
    "CICFlowMeter, 2017": "cicids2017/cicids2017_sample*",
}
COLUMNS = (
    "flows | false positives | evaded | proven | open | closed | median lower | median upper | ms a flow"
)


def heading(title: str, columns: str) -> None:
    print(f"\n{title}\n\n| {columns} |\n|{'---|' * (columns.count('|') + 1)}", flush=True)


def line(*cells: Any) -> None:
    print("| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)


def halves(table: Table, rows: int) -> tuple[Table, Table]:
    """Rows to fit on, and held-out ones with at most `rows` malicious. No feature vector comes twice."""
    distinct = np.unique(np.nan_to_num(table.X, nan=-1), axis=0, return_index=True)[1]
    order = np.random.default_rng(0).permutation(distinct)
    order = order[(table.y[order] == 1) | (np.cumsum(table.y[order] == 0) <= MOST_ROWS)]
    train, test = np.split(np.random.default_rng(1).permutation(order), [len(order) * 7 // 10])
    return table.take(train), table.take(test[(table.y[test] == 0) | (np.cumsum(table.y[test]) <= rows)])


def audited(model: Any, table: Table, **options: Any) -> tuple[np.ndarray, np.ndarray, float, list[Any]]:
    """The detected rows' bounds, the CPU time for each, and the cells under COLUMNS."""
    redan.audit(model, table, limit=4, jobs=1, **options)
    start = time.process_time()
    result = redan.audit(model, table, jobs=1, **options)
    seconds = time.process_time() - start
    rows, summary = result.rows.filter(result.rows["status"] != "missed"), result.summary
    lower, upper = rows["lower"].to_numpy(), rows["upper"].fill_null(np.inf).to_numpy()
    closed = (rows["status"] == "proven").to_numpy() | (upper <= 1.05 * lower)
    counts = [summary[status] for status in ("evaded", "proven", "open")]
    cells = [
        len(rows),
        f"{summary['false_positives'] / summary['benign']:.2%}",
        *counts,
        f"{closed.mean():.1%}",
    ]
    each = seconds / len(rows)
    return lower, upper, each, [*cells, np.median(lower), np.median(upper), 1e3 * each]


def tcp_flows(data: Path, benign: tuple[str, ...]) -> Table:
    table = read_table(data / CTU, Labels(None, ("Botnet",), benign))
    return table.take(np.flatnonzero((table.side["Proto"] == "tcp").to_numpy() & (table.X[:, 0] > 0)))


def libraries() -> dict[str, Any]:
    network = MLPClassifier((128, 64), max_iter=40, random_state=0)
    return {
        "XGBoost": XGBClassifier(n_estimators=100, n_jobs=1),
        "MLP": make_pipeline(StandardScaler(), network),
        "random forest": RandomForestClassifier(100, random_state=0),
    }


def ctu(args: argparse.Namespace) -> None:
    options = {"rules": data_folder() / "ctu13/rules.toml", "budget": BUDGET}
    heading("CTU-13's TCP flows under Adv-Bot's four factors, budget 20.", f"benign | model | {COLUMNS}")
    walks, races = [], []
    for benign in (("Normal",), ("Normal", "Background")):
        train, test = halves(tcp_flows(data_folder(), benign), args.rows)
        test = replace(test, in_model_order=True)
        for name, model in libraries().items():
            model.fit(train.X, train.y)
            _, upper, each, cells = audited(model, test, **options)
            line(" and ".join(benign), name, *cells)
            theirs = audited(model, test, attack="adv-bot", **options)[1]
            within = (int((costs <= BUDGET).sum()) for costs in (upper, theirs))
            medians = np.median(upper), np.median(theirs)
            dearer = int(((upper > theirs) & (theirs <= BUDGET)).sum())
            walks.append([" and ".join(benign), name, *within, *medians, medians[0] / medians[1], dearer])
            if args.peer and len(benign) == 1 and name != "random forest":
                races.append([name, *against_moeva(args, model, test, upper, each)])
    columns = (
        "evaded | Adv-Bot evaded | median cost | Adv-Bot's | ratio | flows that cost more than Adv-Bot's"
    )
    heading(
        "Against Adv-Bot, which asks the same model, under the same rules.", f"benign | model | {columns}"
    )
    for cells in walks:
        line(*cells)
    if races:
        columns = "evaded | MOEVA evaded | median cost | MOEVA's | ms a flow | MOEVA's | times faster"
        heading("Against TabularBench's MOEVA, at its default settings.", f"model | flows | {columns}")
    for cells in races:
        line(*cells)


def against_moeva(
    args: argparse.Namespace, model: Any, test: Table, upper: np.ndarray, each: float
) -> list[Any]:
    threat = resolve(read_rules(data_folder() / "ctu13/rules.toml"), test, "the rules")
    X = test.X[(test.y == 1) & (model.predict(test.X) == 1)][: args.peer_rows]
    given = {"rows": X[:, :4], "prices": threat.price[:4], "budget": BUDGET}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if isinstance(model, XGBClassifier):
            model.save_model(folder / "model.json")
        else:
            for k, layer in enumerate(folded_layers(model)):
                given |= {f"weights{k}": layer[0], f"bias{k}": layer[1]}
        np.savez(folder / "given.npz", **given)
        script = PEER_SCRIPTS / "moeva.py"
        subprocess.run([args.peer, script, folder], check=True, stdout=subprocess.DEVNULL)
        with np.load(folder / "found.npz") as answer:
            found, seconds = answer["found"], float(answer["seconds"]) / len(X)
    count = found.shape[0] * found.shape[1]
    owners = np.repeat(np.arange(len(X)), found.shape[1])
    applied = apply(
        threat, X, Proposals(owners, 4 * np.arange(count + 1), np.tile(np.arange(4), count), found.ravel())
    )
    passed = applied.valid & (model.predict(applied.X) == 0)
    costs = [upper[: len(X)], np.where(passed, applied.cost, np.inf).reshape(len(X), -1).min(axis=1)]
    evaded = [int((cost <= BUDGET).sum()) for cost in costs]
    return [len(X), *evaded, *map(np.median, costs), 1e3 * each, round(1e3 * seconds), round(seconds / each)]


def folded_layers(pipeline: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """The network's layers with its scaler folded in, since the peer's scikit-learn is too old to load it."""
    scaler, network = pipeline[0], pipeline[-1]
    layers = list(zip(network.coefs_, network.intercepts_, strict=True))
    first = layers[0][0] / scaler.scale_[:, None]
    return [(first, layers[0][1] - scaler.mean_ @ first), *layers[1:]]


def presets(args: argparse.Namespace) -> None:
    heading("Models from `redan train`, under each layout's preset, budget 20.", f"data | model | {COLUMNS}")
    for name, pattern in LAYOUTS.items():
        train, test = halves(read_table(sorted(data_folder().glob(pattern))), args.rows // 2)
        for kind in ("xgboost", "mlp", "forest"):
            line(name, kind, *audited(fit(train, kind), test)[3])


def plain(args: argparse.Namespace) -> None:
    table = read_table(sorted(data_folder().glob(LAYOUTS["CICFlowMeter, 2017"])))
    train, test = halves(replace(table, layout=None), args.rows // 5)
    # Each column moves alone, and a cost of 1 moves it by its spread.
    features = []
    for name, values in zip(train.names, train.X.T, strict=True):
        values = values[np.isfinite(values)]
        price = float(f"{1 / spread(values):.2g}") if not np.isin(values, (0, 1)).all() else 1.0
        kind = {"integer": bool((values % 1 == 0).all()), "min": 0.0 if values.min() >= 0 else None}
        features.append({"names": name, "allow": "both", "price": price} | kind)
    rules = {"budget": 1.0, "features": features}
    title = f"The 2017 sample as a plain table: {len(table.names)} free columns."
    heading(title, f"cost | model | {COLUMNS}")
    for kind in ("linear", "xgboost", "mlp", "forest"):
        model = fit(train, kind)
        for combine in ("sum", "max"):
            line(combine, kind, *audited(model, test, rules=rules | {"combine": combine})[3])


def memory(args: argparse.Namespace) -> None:
    heading(
        "The whole CTU-13 file, each command in a process of its own.", "benign | command | peak MiB | CPU s"
    )
    program = Path(sys.executable).with_name("redan")
    with tempfile.TemporaryDirectory() as name:
        model = Path(name) / "model.redan"
        for benign in (["Normal"], ["Normal", "Background"]):
            labels = ["--malicious", "Botnet", *(part for label in benign for part in ("--benign", label))]
            commands = (
                ["train", data_folder() / CTU, "--model", "xgboost", "--out", model],
                ["audit", model, data_folder() / CTU],
            )
            for command in commands:
                process = subprocess.Popen(
                    [program, *command, *labels, "--jobs", "1"], stdout=subprocess.DEVNULL
                )
                _, status, usage = os.wait4(process.pid, 0)
                if status:
                    raise SystemExit(f"redan {command[0]} failed")
                line(
                    " and ".join(benign), command[0], usage.ru_maxrss // 1024, usage.ru_utime + usage.ru_stime
                )


def main() -> None:
    # A child's peak memory starts from its parent's, so that part goes first.
    parts = {part.__name__: part for part in (memory, ctu, presets, plain)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--peer-rows", type=int, default=8)
    parser.add_argument("--only", nargs="*", choices=list(parts), default=list(parts))
    args = parser.parse_args()
    warnings.filterwarnings("ignore", message="Stochastic Optimizer")
    for name in args.only:
        parts[name](args)
