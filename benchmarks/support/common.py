"""What the benchmarks share: the public tables, timing and Markdown."""

import os
import time
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from redan.data import read_table

# Peers that run in a process of their own, without Redan.
PEER_SCRIPTS = Path(__file__).parents[1] / "peers"
TABLES = {"drebin215": "drebin215/drebin-215-*.csv.gz", "defensedroid": "defensedroid/*.csv.gz"}


def data_folder() -> Path:
    if "REDAN_DATA" not in os.environ:
        raise SystemExit("Set REDAN_DATA to the folder of public data sets.")
    return Path(os.environ["REDAN_DATA"])


def split(name: str, seed: int = 0) -> tuple[Any, Any, Any, Any, tuple[str, ...]]:
    """Distinct rows, missing cells as 0, cut 70/30: training rows and labels, test rows and labels, names."""
    table = read_table(sorted(data_folder().glob(TABLES[name])))
    X = np.nan_to_num(table.X.toarray() if hasattr(table.X, "toarray") else table.X).astype(np.uint8)
    packed = np.packbits(X, axis=1)
    first = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True)[1]
    train, test = np.split(np.random.default_rng(seed).permutation(np.sort(first)), [int(0.7 * len(first))])
    X, y = X.astype(np.float64), table.y
    return X[train], y[train], X[test], y[test], table.names


def drebin_rules(names: tuple[str, ...]) -> tuple[dict[str, Any], Any]:
    """Drebin-215's rules for unnamed columns, and which features they let an attacker remove."""
    rules = tomllib.loads((data_folder() / "drebin215/rules.toml").read_text())
    removable = np.isin(names, rules["features"][0]["names"])
    rules["features"][0]["names"] = [f"f{column}" for column in np.flatnonzero(removable)]
    return rules, removable


def timed(job: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    """The job's result and its median wall time."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = job()
        seconds.append(time.perf_counter() - started)
    return result, float(np.median(seconds))


def print_row(cells: Iterable[object], header: bool = False) -> None:
    cells = list(cells)
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|---" * len(cells) + "|")
