"""The audit of 0/1 detectors beside its peers: one thread, budget 10, default effort.

Redan's times include the model's conversion, the parity check and the referee.
The peers need `pip install --no-deps secml-torch`. The forest's MILP takes up to ten minutes.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier

import redan
from benchmarks.peers.attacks import TreeMilp, fmn_edits
from benchmarks.support.common import TABLES, data_folder, drebin_rules, print_row, split, timed

MODELS = {
    "linear": lambda: LogisticRegression(max_iter=1000),
    "xgboost": lambda: XGBClassifier(n_estimators=100, n_jobs=1),
    "forest": lambda: RandomForestClassifier(100, random_state=0),
    "mlp": lambda: MLPClassifier((128, 64), random_state=0),
    "xgboost-500": lambda: XGBClassifier(n_estimators=500, max_depth=8, n_jobs=1),
}


def audit(model: Any, X: Any, rules: Any, jobs: int = 1, repeats: int = 1) -> tuple[Any, float]:
    redan.audit(model, X[:2], [1, 1], rules=rules, effort=0.01)
    return timed(lambda: redan.audit(model, X, np.ones(len(X)), rules=rules, budget=10, jobs=jobs), repeats)


def against_peer(kind: str, model: Any, X: Any, rules: Any, removable: Any) -> str:
    if kind == "linear":
        many = X[np.random.default_rng(0).integers(len(X), size=100_000)]
        return f"100,000 resampled rows in {audit(model, many, rules)[1]:.2f} s"
    if kind == "forest":
        X = X[np.random.default_rng(0).choice(len(X), 10, replace=False)]
    result, ours = audit(model, X, rules, repeats=5)
    upper = result.rows["upper"].fill_null(np.inf).to_numpy()
    if kind == "mlp":
        fmn_edits(model, X[:2], removable, steps=2)
        theirs, seconds = timed(lambda: fmn_edits(model, X, removable))
        quality = f"FMN-L0 evades {np.isfinite(theirs).mean():.1%}"
    else:
        milp = TreeMilp(model, X.shape[1])
        answers, seconds = timed(lambda: [milp(row, removable) for row in X])
        theirs, optimal = np.array(answers).T
        same = np.count_nonzero((theirs == upper) & (optimal == 1))
        quality = f"MILP solves {int(optimal.sum())}, the same optimum on {same}"
    return (
        f"{len(X)} rows: {seconds / ours:,.0f} times faster than its {1e3 * seconds / len(X):,.1f} ms a row; "
        f"{quality}; ours has fewer edits on {(upper < theirs).sum()}, more on {(upper > theirs).sum()}"
    )


def models(name: str, kinds: list[str], peers: bool, limit: int | None) -> None:
    X, y, test, labels, names = split(name)
    rules, removable = drebin_rules(names) if name == "drebin215" else ("add-only", None)
    for kind in kinds:
        model = MODELS[kind]().fit(X, y)
        flagged = test[(labels == 1) & (model.predict(test) == 1)][:limit]
        result, seconds = audit(model, flagged, rules, repeats=1 if kind == "forest" or limit else 3)
        summary, rows = result.summary, len(flagged)
        peer = against_peer(kind, model, flagged, rules, removable) if peers and kind != "xgboost-500" else ""
        shares = (f"{summary[key] / rows:.1%}" for key in ("exact", "proven", "open"))
        print_row((name, kind, rows, *shares, summary["median_upper"], f"{1e3 * seconds / rows:.3g}", peer))


def threads() -> None:
    X, y, test, labels, names = split("drebin215")
    rules, malicious = drebin_rules(names)[0], np.r_[X[y == 1], test[labels == 1]]
    print_row(("model", "rows", "one thread, s", "two threads, s", "ratio"), header=True)
    for kind, rows in (
        ("xgboost", np.tile(malicious, (8, 1))),
        ("forest", malicious[-300:]),
        ("mlp", malicious),
    ):
        model = MODELS[kind]().fit(X, y)
        one, two = (audit(model, rows, rules, jobs, repeats=3)[1] for jobs in (1, 2))
        print_row((kind, len(rows), f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}"))


def commands() -> None:
    data, rules = next(data_folder().glob(TABLES["drebin215"])), data_folder() / "drebin215/rules.toml"
    jobs = {
        "--help": [],
        "train": [data.resolve(), "--model", "xgboost", "--test-out", "test.csv", "--out", "xgb.redan"],
        "audit": ["xgb.redan", "test.csv", "--rules", rules.resolve(), "--budget", "10", "--out", "run"],
    }
    print_row(("whole process, kernels cached", "s"), header=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, words in jobs.items():
            line = [Path(sys.executable).with_name("redan"), name, *words]
            seconds = timed(
                lambda line=line: subprocess.run(line, cwd=folder, check=True, capture_output=True), 3
            )
            print_row((f"redan {name}", f"{seconds[1]:.2f}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*TABLES, "threads", "commands"])
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--limit", type=int, help="audit only this many of the flagged rows")
    given = parser.parse_args()
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        if given.part not in TABLES:
            return threads() if given.part == "threads" else commands()
        print_row(
            ("data", "model", "rows", "exact", "proven", "open", "median", "ms a row", "peer"), header=True
        )
        models(given.part, given.models, given.part == "drebin215" and not given.no_peers, given.limit)
