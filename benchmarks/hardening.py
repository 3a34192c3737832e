"""What `redan harden` achieves on held-out rows, by its audits at 1% false positives.

python -m benchmarks hardening [--splits N] [PART...]
The parts are drebin and flows (the default), budgets, defensedroid, ton-iot, kronodroid, url, baselines,
retraining, wide and scaling. Settings were chosen on the seeds from 100.
"""

import argparse
import math
import resource
import sys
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
from tests.support.outside_attacks import (
    addition_breaks,
    flow_columns,
    milp_breaks,
    mimicry_breaks,
    padding_breaks,
    zeek_padding_breaks,
)

BUDGET, FPR = 5, 0.01
BUDGETS = (5, 25, math.inf)
# The most malicious rows that an outside attack is tried on.
ATTACKED_ROWS = 200
FLOW = ["Dur", "TotPkts", "SrcBytes", "DstBytes", "TotBytes", "BytesPerSec", "PktsPerSec", "BytesPerPkt"]
HEAD = (
    "| data | detector | detected | proven at each budget | range | undecided | far rows proven | "
    "false positives as shipped | worst family (worst split) | CPU seconds |\n|---|---|" + "--:|" * 8
)
# Given the model, the held-out rows and the audit, whether it breaks each of these rows.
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


def on_cells(breaks: Callable[..., np.ndarray], **more: Any) -> Attack:
    """One of the attacks that take a score function and dense rows."""

    def attack(model: Any, test: Table, result: Any, rows: np.ndarray) -> np.ndarray:
        X = np.nan_to_num(to_dense(test.keep(model.names).X)).astype(float)
        budget = result.record["budget"]
        return breaks(model.lowered.score, result.threshold, X[rows], X[test.y == 0], budget, **more)

    return attack


def mimic(rules: dict[str, Any]) -> Attack:
    return lambda model, *more: on_cells(mimicry_breaks, names=model.names, rules=rules)(model, *more)


def measure(
    name: str,
    table: Table,
    rules: Any,
    splits: range,
    method: str | None = None,
    attack: Attack | None = None,
    budgets: tuple[float, ...] = (BUDGET,),
    test: Table | None = None,
    fpr: float = FPR,
) -> list[str]:
    """Print the mean of the splits, and for the default method the plain model's too. Returns notes."""
    sides: dict[str, list[list[float]]] = {"before": [], "after": []}
    chosen, notes, losses, seconds = [], [], [], []
    for seed in splits:
        start = time.process_time()
        model = redan.harden(
            table,
            rules=rules,
            budget=budgets,
            fpr=fpr,
            method=method,
            test=test,
            refit=False,
            seed=seed,
            jobs=1,
        )
        seconds.append(time.process_time() - start)
        record = model.report.record
        for side, lines in sides.items():
            figures, moved = record[side], record[side]["at_fpr"]
            pairs = (moved["detected"], figures["open"], figures["far"]["proven"], figures["false_positives"])
            lines.append([100 * hits / rows for hits, rows in (*pairs, *moved["proven_at"])])
        pairs = [each["detected"] for each in record["families"] if each["rows"] >= 50 and each["held_out"]]
        losses.append(100 * min(now - was for was, now in pairs))
        chosen.append(model.recipe["kind"])
        latest = np.round([*sides["after"][-1], losses[-1], seconds[-1]], 1).tolist()
        print(f"{name}, seed {seed}: {latest}", file=sys.stderr, flush=True)
        for budget in budgets if attack and seed == splits[0] else ():
            notes.append(f"{name} at {budget:g}: {attacked(attack, model, test or table, rules, budget)}")
    titles = {"before": "plain XGBoost", "after": method or f"**default** ({', '.join(sorted(set(chosen)))})"}
    for side in ("after",) if method else sides:
        detected, undecided, far, alarms, *proven = np.array(sides[side]).T
        costs = (
            f"{np.mean(losses):+.1f} ({min(losses):+.1f}) | {np.median(seconds):.0f}"
            if side == "after"
            else " | "
        )
        print(
            f"| {name} | {titles[side]} | {detected.mean():.1f}% | "
            f"{', '.join(f'{each.mean():.1f}%' for each in proven)} | "
            f"{proven[0].min():.1f} to {proven[0].max():.1f} | {undecided.mean():.1f}% | {far.mean():.1f}% | "
            f"{alarms.mean():.2f}% | {costs} |",
            flush=True,
        )
    return notes


def attacked(attack: Attack, model: Any, table: Table, rules: Any, budget: float) -> str:
    """How many of a sample of proven rows, and of evaded ones, an outside attack breaks."""
    test = table.take(model.held_out)
    sample = np.random.default_rng(0).permutation(np.flatnonzero(test.y))[:ATTACKED_ROWS]
    test = test.take(np.union1d(sample, np.flatnonzero(test.y == 0)))
    result = redan.audit(model, test, rules=rules, budget=budget, fpr=FPR, jobs=1)
    status = result.rows["status"].to_numpy()
    counts = []
    for kind in ("proven", "evaded"):
        broken = attack(model, test, result, np.flatnonzero(test.y)[status == kind])
        counts.append(f"{broken.sum()} of {len(broken)} {kind}")
    return f"on one split, an outside attack broke {' and '.join(counts)} rows."


def kronodroid_rules(path: Path) -> dict[str, Any]:
    """The rules at `path`, and for 1 also a manifest entry, 100 more files or another megabyte."""
    rules = tomllib.loads(path.read_text())
    entries = ["nr_custom", "Activities", "NrServices", "TotalIntentFilters"]
    entries += [
        f"NrInt{kind}{end}" for kind in ("Services", "Activities", "Receivers") for end in ("", "Actions")
    ]
    for names, price in ((entries, 1), (["FilesInsideAPK"], 0.01), (["CFileSize", "UFileSize"], 1e-6)):
        rules["features"].append({"names": names, "allow": "increase", "integer": True, "price": price})
    rules["features"].append({"names": ["custom_yes"], "allow": "increase", "binary": True, "price": 1})
    return rules


def scaling(name: str, table: Table, rules: Any, rows: int) -> str:
    """The time for ten times the rows, once everything is compiled."""
    order, seconds = np.random.default_rng(0).permutation(len(table)), []
    for size in (rows, rows, 10 * rows):
        start = time.process_time()
        redan.harden(table.take(np.sort(order[:size])), rules=rules, jobs=1)
        seconds.append(time.process_time() - start)
    return (
        f"{name}: {rows:,} rows take {seconds[1]:.1f} CPU seconds, and {10 * rows:,} take {seconds[2]:.1f}."
    )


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
    parser.add_argument("--first", type=int, default=0, help="the first split's seed")
    args = parser.parse_args()
    data, splits, notes = data_folder(), range(args.first, args.first + args.splits), []
    drebin, drebin_rules = next(data.glob("drebin215/drebin-215*.csv.gz")), data / "drebin215/rules.toml"
    flow_rules = data / "ctu13/rules.toml"
    print(HEAD)
    if "wide" in args.parts:
        measure("synthetic, 58,975 columns", wide(), "add-only", splits[:1])
        notes.append(
            f"Peak memory, wide: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10:,.0f} MiB."
        )
    if "drebin" in args.parts:
        removable = tomllib.loads(drebin_rules.read_text())["features"][0]["names"]
        notes += measure("Drebin-215", apps(drebin), drebin_rules, splits, attack=highs(removable))
    if "flows" in args.parts:
        notes += measure("CTU-13", flows(data), flow_rules, splits, attack=on_cells(padding_breaks))
    defensedroid, ton_iot = next(data.glob("defensedroid/*.gz")), data / "ton-iot/train_test_network.parquet"
    for part, name, path in (
        ("budgets", "Drebin-215", drebin),
        ("defensedroid", "DefenseDroid", defensedroid),
    ):
        if part in args.parts:
            mimicry = on_cells(addition_breaks)
            notes += measure(
                f"{name}, add-only", apps(path), "add-only", splits, attack=mimicry, budgets=BUDGETS
            )
    if "ton-iot" in args.parts:
        table = read_table([ton_iot])
        padding = on_cells(zeek_padding_breaks, names=table.names)
        notes += measure("TON_IoT", table, data / "ton-iot/rules.toml", splits, attack=padding, budgets=(20,))
    if "scaling" in args.parts:
        notes.append(scaling("TON_IoT", read_table([ton_iot]), data / "ton-iot/rules.toml", 20_000))
    if "kronodroid" in args.parts:
        old, new = (read_table([data / f"kronodroid/{year}.csv.gz"]) for year in (2019, 2020))
        rules = kronodroid_rules(data / "kronodroid/rules.toml")
        notes += measure("KronoDroid", old, rules, splits, attack=mimic(rules), test=new)
    if "url" in args.parts:
        table = read_table([data / "published/url/table.csv.gz"], Labels("status", ("phishing",)))
        rules = tomllib.loads((data / "published/url/rules.toml").read_text()) | {"combine": "l2"}
        notes += measure("URL, l2", table, rules, splits, attack=mimic(rules), budgets=(0.5,))
        measure("URL, l2, at 10%", table, rules, splits[:1], budgets=(0.5,), fpr=0.1)
    if "baselines" in args.parts:
        others = {
            "Drebin-215, add-only": drebin,
            "DefenseDroid, add-only": defensedroid,
        }
        for name, path in others.items():
            for method in (None, "sec-svm", "monotone", "min-max"):
                measure(name, apps(path), "add-only", splits, method)
    if "retraining" in args.parts:
        for method in ("xgboost", "lightgbm", "mlp"):
            measure("Drebin-215", apps(drebin), drebin_rules, splits, method)
        measure("CTU-13", flows(data), flow_rules, splits, "xgboost")
    print("", *notes, sep="\n")
