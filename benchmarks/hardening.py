"""What `redan harden` achieves on held-out rows, by `redan audit --fpr 0.01` on the saved model.

python -m benchmarks hardening [--splits N] [PART...]
The parts are drebin and flows (the default), baselines, retraining and wide.
"""

import argparse
import resource
import tempfile
import time
import tomllib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import redan
from benchmarks.support.common import data_folder
from redan.core.arrays import to_dense
from redan.data import Labels, Table, read_table, table_from
from redan.training.splits import distinct_rows, row_groups
from tests.support.outside_attacks import flow_columns, milp_breaks, padding_breaks

BUDGET, FPR = 5, 0.01
FLOW = ["Dur", "TotPkts", "SrcBytes", "DstBytes", "TotBytes", "BytesPerSec", "PktsPerSec", "BytesPerPkt"]
HEAD = (
    "| data | detector | detected | proven at 5 | range | undecided | far rows proven | "
    "false positives as shipped | CPU seconds |\n|---|---|--:|--:|--:|--:|--:|--:|--:|"
)
# Given the saved model, the held-out rows and the audit, whether it breaks each of these rows.
Attack = Callable[[Any, Table, Any, np.ndarray], np.ndarray]


@cache
def apps(path: Path) -> Table:
    """The table without duplicate rows."""
    table = read_table([path], Labels())
    return table.take(distinct_rows(row_groups(table.X), table.y))


def flows(data: Path) -> Table:
    """The TCP flows with a duration that are labelled Botnet or Normal."""
    frame = pl.read_csv(data / "ctu13/capture20110816.binetflow.gz", infer_schema_length=0)
    frame = frame.with_columns(pl.col("Dur", "TotPkts", "TotBytes", "SrcBytes").cast(float))
    frame = frame.filter(pl.col("Label").str.contains("Botnet|Normal"), pl.col("Dur") > 0, Proto="tcp")
    factors = frame.select(*FLOW[:3], DstBytes=pl.col("TotBytes") - pl.col("SrcBytes")).to_numpy()
    return table_from(pl.DataFrame(flow_columns(factors), FLOW), frame["Label"].str.contains("Botnet"))


def highs(removable: list[str]) -> Attack:
    def attack(model: Any, test: Table, result: Any, rows: np.ndarray) -> np.ndarray:
        layer, shift = model.lowered.form.layer, model.lowered.link.steps[0].shift
        bias = layer.bias + shift - np.log(result.threshold / (1 - result.threshold))
        can_remove = np.isin(model.names, removable)
        return milp_breaks(
            layer.weights, bias, np.nan_to_num(to_dense(test.X[rows])), True, can_remove, BUDGET
        )

    return attack


def padding(model: Any, test: Table, result: Any, rows: np.ndarray) -> np.ndarray:
    return padding_breaks(model.lowered.score, result.threshold, test.X[rows], test.X[test.y == 0], BUDGET)


def measure(
    name: str, table: Table, rules: Any, splits: int, method: str | None = None, attack: Attack | None = None
) -> list[str]:
    """Print the mean of the splits, and for the default method the plain model's too. Returns notes."""
    sides: dict[str, list[list[float]]] = {"before": [], "after": []}
    chosen, tally = [], np.zeros((2, 2), int)
    for seed in range(splits):
        start = time.process_time()
        hardened = redan.harden(
            table, rules=rules, budget=BUDGET, fpr=FPR, method=method, refit=False, seed=seed
        )
        seconds, test = time.process_time() - start, table.take(hardened.held_out)
        with tempfile.TemporaryDirectory() as folder:
            hardened.save(Path(folder, "model.redan"))
            model = redan.load(Path(folder, "model.redan"))
        result = redan.audit(model, test, rules=rules, budget=BUDGET, fpr=FPR)
        status = result.rows["status"].to_numpy()
        for side, lines in sides.items():
            figures = hardened.report.record[side]
            pairs = (
                *figures["at_fpr"].values(),
                figures["open"],
                figures["far"]["proven"],
                figures["false_positives"],
            )
            lines.append([*(100 * hits / rows for hits, rows in pairs), seconds])
        sides["after"][-1][:3] = [
            100 * marks.mean() for marks in (status != "missed", status == "proven", status == "open")
        ]
        chosen.append(hardened.recipe["kind"])
        for k, kind in enumerate(("proven", "evaded") if attack and seed == 0 else ()):
            broken = attack(model, test, result, np.flatnonzero(test.y)[status == kind])
            tally[k] += broken.sum(), len(broken)
    titles = {"before": "plain XGBoost", "after": method or f"**default** ({', '.join(sorted(set(chosen)))})"}
    for side in ("after",) if method else sides:
        detected, proven, undecided, far, alarms, seconds = np.array(sides[side]).T
        print(
            f"| {name} | {titles[side]} | {detected.mean():.1f}% | {proven.mean():.2f}% | "
            f"{proven.min():.1f} to {proven.max():.1f} | {undecided.mean():.1f}% | {far.mean():.1f}% | "
            f"{alarms.mean():.2f}% | {f'{np.median(seconds):.0f}' if side == 'after' else ''} |",
            flush=True,
        )
    (wrong, proofs), (found, evasions) = tally
    note = (
        f"{name}: on one split, an outside attack broke {wrong}/{proofs} proven, {found}/{evasions} evaded."
    )
    return [note] if attack else []


def wide(rows: int = 10_000, width: int = 58_975, active: int = 60) -> Table:
    """Synthetic: frequencies fall off as a power, and each class favours its own features."""
    from scipy import sparse

    rng = np.random.default_rng(0)
    y = rng.integers(2, size=rows)
    chances = np.exp(rng.normal(0, 0.7, (2, width))) / (10 + np.arange(width))
    drawn = np.array([rng.choice(width, (rows, active), p=own / own.sum()) for own in chances])
    places = (np.repeat(np.arange(rows), active), drawn[y, np.arange(rows)].ravel())
    return table_from(sparse.csr_array((np.ones(rows * active, bool), places), (rows, width)), y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["drebin", "flows"])
    parser.add_argument("--splits", type=int, default=5)
    args = parser.parse_args()
    data, splits, notes = data_folder(), args.splits, []
    drebin, drebin_rules = next(data.glob("drebin215/drebin-215*.csv.gz")), data / "drebin215/rules.toml"
    flow_rules = data / "ctu13/rules.toml"
    print(HEAD)
    if "wide" in args.parts:
        measure("synthetic, 58,975 columns", wide(), "add-only", 1)
        notes.append(
            f"Peak memory, wide: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10:,.0f} MiB."
        )
    if "drebin" in args.parts:
        removable = tomllib.loads(drebin_rules.read_text())["features"][0]["names"]
        notes += measure("Drebin-215", apps(drebin), drebin_rules, splits, attack=highs(removable))
    if "flows" in args.parts:
        notes += measure("CTU-13", flows(data), flow_rules, splits, attack=padding)
    if "baselines" in args.parts:
        others = {
            "Drebin-215, add-only": drebin,
            "DefenseDroid, add-only": next(data.glob("defensedroid/*.gz")),
        }
        for name, path in others.items():
            for method in (None, "sec-svm", "monotone", "min-max"):
                measure(name, apps(path), "add-only", splits, method)
    if "retraining" in args.parts:
        for method in ("xgboost", "lightgbm", "mlp"):
            measure("Drebin-215", apps(drebin), drebin_rules, splits, method)
        measure("CTU-13", flows(data), flow_rules, splits, "xgboost")
    print("", *notes, sep="\n")
