"""Audits of large tree ensembles on numeric columns, against Veritas.

One thread: python -m benchmarks audit-trees [--veritas] [--only NAME...]

`--veritas` needs dtai-veritas 0.3.1, which gets 2 s of CPU a row and, like Redan, stops at a gap of 1%.
A row is closed when it is proven at the budget, or `upper` is within 5% of `lower`. Redan's times are for
the whole of `redan.audit`, and Veritas's for its search alone.
"""

import argparse
import gzip
import json
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import xgboost

import redan
from benchmarks.support.common import data_folder, print_row

# For each workload: the largest change that is allowed, and the rows.
PUBLISHED = {"higgs": (0.015, 50), "webspam_robust": (0.05, 50)}
# For each workload: the trees, their depth, the largest change and the rows.
TRAINED = {"url-300": (300, 6, 0.03, 30), "url-1000": (1000, 8, 0.03, 20)}
EMBER = ("imports", "imports-and-append")
LARGEST_CHANGE = {"combine": "max", "features": [{"match": "*", "allow": "both", "price": 1.0}]}


def published(name: str) -> tuple[xgboost.Booster, np.ndarray, float]:
    budget, rows = PUBLISHED[name]
    folder = data_folder() / "published/trees"
    booster = xgboost.Booster(
        model_file=bytearray(gzip.decompress((folder / f"{name}.json.gz").read_bytes()))
    )
    return booster, np.load(folder / f"{name}.rows.npz")["X"][:rows].astype(float), budget


def trained(name: str) -> tuple[xgboost.Booster, np.ndarray, float]:
    """XGBoost on the min-max scaled URL table, and flagged rows that it never saw."""
    trees, depth, budget, rows = TRAINED[name]
    table = pl.read_csv(data_folder() / "published/url/table.csv.gz").unique(maintain_order=True)
    X, y = table.drop("status").to_numpy().astype(float), (table["status"] == "phishing").to_numpy()
    X = ((X - X.min(axis=0)) / np.maximum(np.ptp(X, axis=0), 1e-9)).astype(np.float32)
    train, test = np.split(np.random.default_rng(0).permutation(len(X)), [len(X) * 7 // 10])
    model = xgboost.XGBClassifier(n_estimators=trees, max_depth=depth, learning_rate=0.1, n_jobs=1)
    document = json.loads(model.fit(X[train], y[train]).get_booster().save_raw("json"))
    # XGBoost cuts exactly at data values, where any change would cross. Each cut moves to a midpoint.
    values = [np.unique(column) for column in X.T]
    for tree in document["learner"]["gradient_booster"]["model"]["trees"]:
        for node in np.flatnonzero(np.array(tree["left_children"]) >= 0):
            seen = values[tree["split_indices"][node]]
            above = np.searchsorted(seen, np.float32(tree["split_conditions"][node]))
            tree["split_conditions"][node] = float(seen[max(above - 1, 0) : above + 1].mean())
    booster = xgboost.Booster(model_file=bytearray(json.dumps(document).encode()))
    flagged = X[test][y[test] & (booster.inplace_predict(X[test]) > 0.5)]
    return booster, flagged[:rows].astype(float), budget


def audited(model: Any, X: np.ndarray, **options: Any) -> tuple[np.ndarray, np.ndarray, float]:
    """Redan's bounds for the flagged rows, and its CPU time."""
    y = np.ones(len(X), int)
    redan.audit(model, X, y, limit=1, threshold=0.5, jobs=1, **options)
    start = time.process_time()
    rows = redan.audit(model, X, y, threshold=0.5, jobs=1, **options).rows
    seconds = time.process_time() - start
    rows = rows.filter(rows["status"] != "missed")
    return rows["lower"].to_numpy(), rows["upper"].fill_null(np.inf).to_numpy(), seconds


def by_veritas(
    booster: xgboost.Booster, X: np.ndarray, budget: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """What Veritas proves, its cheapest examples that the model passes, and its CPU time."""
    from benchmarks.peers import veritas_search

    trees = veritas_search.convert(booster, X)
    start = time.process_time()
    found = [veritas_search.search(trees, row, budget) for row in X]
    seconds = time.process_time() - start
    upper = np.full(len(X), np.inf)
    for index, (_, examples) in enumerate(found):
        if len(examples):
            passed = examples[booster.inplace_predict(examples) <= 0.5]
            upper[index] = np.abs(passed - X[index]).max(axis=1).min(initial=np.inf)
    return np.array([lower for lower, _ in found]), upper, seconds


def cells(lower: np.ndarray, upper: np.ndarray, seconds: float, budget: float) -> Iterator[object]:
    proven, evaded = lower > budget, upper <= budget
    yield from (len(lower), evaded.sum(), proven.sum(), (~proven & ~evaded).sum())
    yield from ((proven | (upper <= 1.05 * lower)).sum(), f"{1e3 * seconds / len(lower):.3g}")


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--veritas", action="store_true")
    parser.add_argument("--only", nargs="*", choices=[*PUBLISHED, *TRAINED, *EMBER])
    args = parser.parse_args()
    print_row(["model", "by", "rows", "evaded", "proven", "open", "closed", "ms a row"], header=True)
    contradicted = False
    for name in args.only or [*PUBLISHED, *TRAINED, *EMBER]:
        if name in EMBER:
            folder = data_folder() / "published/ember"
            X = np.load(folder / "synthetic-rows.npz")["X"].astype(float)
            found = audited(folder / "model.txt.gz", X, rules=folder / f"{name}.toml", budget=5.0)
            print_row([f"ember, {name}", "Redan", *cells(*found, 5.0)])
            continue
        booster, X, budget = published(name) if name in PUBLISHED else trained(name)
        lower, upper, seconds = audited(booster, X, rules=LARGEST_CHANGE, budget=budget)
        print_row([name, "Redan", *cells(lower, upper, seconds, budget)])
        if args.veritas:
            theirs = by_veritas(booster, X, budget)
            print_row([name, "Veritas", *cells(*theirs, budget)])
            # The model passes each of Veritas's examples, so none may cost less than Redan has proven.
            contradicted |= bool((theirs[1] < lower * (1 - 1e-9)).any())
    return contradicted
