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
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import redan
from benchmarks import pipelines
from benchmarks.support.common import print_row
from benchmarks.support.workloads import Kind, Workload, attack, workload

# The budget is the median cost of evading this many rows, found at this effort, within these shares of a
# table's largest budget in turn.
PILOT_ROWS, PILOT_EFFORT, PILOT_SHARES = 24, 0.2, (0.05, 0.2, 1.0)
FAMILIES = [module.name for module in pkgutil.iter_modules(pipelines.__path__)]
COLUMNS = ["kind", "table", "budget", "evaded", "proven", "open", "broken", "CPU s", "no form"]


@dataclass(frozen=True)
class Case:
    """A kind of detector, trained on a table."""

    kind: Kind
    load: Workload
    model: Any

    def audit(self, count: int, budget: float, effort: float = 1.0) -> Any:
        rows = self.load.malicious[:count]
        options = {"rules": self.load.rules, "budget": budget, "effort": effort, "jobs": 1}
        return redan.audit(
            self.model, rows, np.ones(len(rows), int), **options | self.kind.options(self.model)
        )


def all_kinds(families: list[str]) -> dict[str, Kind]:
    modules = [importlib.import_module(f"{pipelines.__name__}.{name}") for name in families]
    return {name: kind for module in modules for name, kind in module.KINDS.items()}


def prepared(name: str, kind: Kind, table: str, cache: Path | None) -> tuple[Case, float]:
    """The trained model and its budget. Both are kept in `cache`, and read from there."""
    load = workload(table, kind.text)
    if cache is None:
        case = Case(kind, load, kind.fit(load))
        return case, median_cost(case)
    cache.mkdir(parents=True, exist_ok=True)
    model_file, budget_file = cache / f"{name}.{table}.pickle", cache / f"{name}.{table}.budget"
    if model_file.exists():
        case = Case(kind, load, pickle.loads(model_file.read_bytes()))
    else:
        case = Case(kind, load, kind.fit(load))
        with suppress(pickle.PicklingError, AttributeError):
            model_file.write_bytes(pickle.dumps(case.model))
    if not budget_file.exists():
        budget_file.write_text(repr(median_cost(case)))
    return case, float(budget_file.read_text())


def median_cost(case: Case) -> float:
    """The budgets rise, since a search finds cheaper evasions within a small one."""
    for share in PILOT_SHARES:
        pilot = case.audit(PILOT_ROWS, share * case.load.most, PILOT_EFFORT).rows
        costs = pilot.filter(pilot["status"] != "missed")["upper"].fill_null(np.inf).to_numpy()
        if len(costs) and (median := np.quantile(costs, 0.5, method="lower")) <= share * case.load.most:
            return float(f"{median:.2g}")
    return case.load.most


def own_score(model: Any, rows: Any) -> Any:
    if hasattr(model, "predict_proba"):
        return model.predict_proba(rows)[:, 1]
    return model.decision_function(rows)


def measure(case: Case, budget: float, count: int) -> tuple[list[object], bool]:
    """The cells of one line of results, and whether it missed its target."""
    start = time.process_time()
    result = case.audit(count, budget)
    seconds = time.process_time() - start
    status = result.rows["status"].to_numpy()
    evaded, proven, still_open = ((status == name).sum() for name in ("evaded", "proven", "open"))
    if still_open and evaded > 3 * (proven + still_open):
        # The pilot's evasions were dear, and so high a budget hides open rows.
        costs = result.rows["upper"].to_numpy()[status == "evaded"]
        if (median := float(f"{np.median(costs):.2g}")) < budget:
            return measure(case, median, count)
    broken = 0
    if proven:
        rows = case.load.malicious.iloc[result.rows["row"].to_numpy()[status == "proven"]]
        lowest = attack(case.load, partial(case.kind.score or own_score, case.model), rows, budget)
        cut = result.record["threshold"] if case.kind.cut is None else case.kind.cut
        broken = int((lowest <= cut).sum())
    # The share is of the rows that the model flags.
    share = still_open / max(evaded + proven + still_open, 1)
    no_form = result.record["model"]["no_form"]
    cells = [f"{budget:g}", evaded, proven, f"{share:.1%}", broken, f"{seconds:.2f}", no_form or ""]
    return cells, bool(broken or no_form or share > case.kind.target)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "kinds", nargs="*", default=["*"], metavar="KIND", help="names or patterns; all by default"
    )
    parser.add_argument("--family", action="append", choices=FAMILIES, help="import only these; repeatable")
    parser.add_argument("--table", action="append", help="ton-iot, nf-bot-iot, url or tokens; repeatable")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--cache", type=Path, help="a folder of your own, for pickled models and budgets")
    parser.add_argument("--append", type=Path, help="a file to which each line of results is added")
    given = parser.parse_args()
    kinds = all_kinds(given.family or FAMILIES)
    chosen = [name for name in kinds if any(fnmatch(name, pattern) for pattern in given.kinds)]
    if not chosen:
        parser.error(f"no such kind. Choose among {', '.join(kinds)}.")
    warnings.simplefilter("ignore")
    print_row(COLUMNS, header=True)
    failed = False
    for name in chosen:
        for table in kinds[name].tables:
            if given.table and table not in given.table:
                continue
            cells, missed = measure(*prepared(name, kinds[name], table, given.cache), given.rows)
            print_row([name, table, *cells])
            if given.append:
                with given.append.open("a") as file:
                    print(name, table, *cells, sep="\t", file=file)
            failed |= missed
    return failed
