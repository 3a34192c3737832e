"""The share of rows left open for each kind of pipeline, at a budget where about half are evaded.

The kinds are listed in the modules of benchmarks/pipelines. An attack that shares no code with Redan is run
on the proven rows, and must break none.
"""

import argparse
import importlib
import pickle
import pkgutil
import time
import warnings
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import redan
from benchmarks import pipelines
from benchmarks.support.common import print_row
from benchmarks.support.workloads import Kind, Workload, attack, workload

# The budget is the median cost of evading this many rows, found at this effort.
PILOT_ROWS, PILOT_EFFORT = 40, 0.1


def all_kinds() -> dict[str, Kind]:
    names = [module.name for module in pkgutil.iter_modules(pipelines.__path__)]
    modules = [importlib.import_module(f"{pipelines.__name__}.{name}") for name in names]
    return {name: kind for module in modules for name, kind in module.KINDS.items()}


def trained(name: str, kind: Kind, load: Workload, cache: Path | None) -> Any:
    path = cache and cache / f"{name}.{load.name}.pickle"
    if path and path.exists():
        return pickle.loads(path.read_bytes())
    model = kind.fit(load)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(pickle.PicklingError, AttributeError):
            path.write_bytes(pickle.dumps(model))
    return model


def own_score(model: Any, rows: Any) -> Any:
    if hasattr(model, "predict_proba"):
        return model.predict_proba(rows)[:, 1]
    return model.decision_function(rows)


def measure(kind: Kind, model: Any, load: Workload, count: int) -> tuple[list[object], bool]:
    """The cells of one line of results, and whether it missed its target."""

    def audit(count: int, budget: float, effort: float = 1.0) -> Any:
        rows, labels = load.malicious[:count], np.ones(min(count, len(load.malicious)), int)
        if load.name == "tokens":
            # A hashed token can be added only if some row has it.
            benign = load.X[load.y == 0]
            rows, labels = pd.concat([rows, benign]), np.r_[labels, np.zeros(len(benign), int)]
        options = {"rules": load.rules, "budget": budget, "effort": effort, "jobs": 1} | kind.options(model)
        return redan.audit(model, rows, labels, **options)

    budget = load.most
    for _ in range(2):
        pilot = audit(PILOT_ROWS, budget, PILOT_EFFORT).rows
        costs = pilot.filter(pilot["status"] != "missed")["upper"].fill_null(np.inf).to_numpy()
        if len(costs):
            budget = min(budget, float(f"{np.quantile(costs, 0.5, method='lower'):.2g}"))
    start = time.process_time()
    result = audit(count, budget)
    seconds = time.process_time() - start
    status = result.rows["status"].to_numpy()
    evaded, proven, still_open = ((status == name).sum() for name in ("evaded", "proven", "open"))
    broken = 0
    if proven:
        rows = load.malicious.iloc[result.rows["row"].to_numpy()[status == "proven"]]
        lowest = attack(load, partial(kind.score or own_score, model), rows, budget)
        broken = int((lowest <= result.record["threshold"]).sum())
    share = still_open / len(status)
    no_form = result.record["model"]["no_form"]
    cells = [f"{budget:g}", evaded, proven, f"{share:.1%}", broken, f"{seconds:.2f}", no_form or ""]
    return cells, bool(broken or no_form or share > kind.target)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "kinds", nargs="*", default=["*"], metavar="KIND", help="names or patterns; all by default"
    )
    parser.add_argument("--table", action="append", help="ton-iot, nf-bot-iot, url or tokens; repeatable")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument(
        "--cache", type=Path, help="a folder of your own, in which trained models are pickled"
    )
    given = parser.parse_args()
    kinds = all_kinds()
    chosen = [name for name in kinds if any(fnmatch(name, pattern) for pattern in given.kinds)]
    if not chosen:
        parser.error(f"no such kind. Choose among {', '.join(kinds)}.")
    warnings.simplefilter("ignore")
    print_row(
        ["kind", "table", "budget", "evaded", "proven", "open", "broken", "CPU s", "no form"], header=True
    )
    failed = False
    for name in chosen:
        kind = kinds[name]
        for table in kind.tables:
            if given.table and table not in given.table:
                continue
            load = workload(table, kind.text)
            cells, missed = measure(kind, trained(name, kind, load, given.cache), load, given.rows)
            print_row([name, table, *cells])
            failed |= missed
    return failed
