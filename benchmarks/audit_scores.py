"""The search on scores alone, against the exact optimum, on Drebin-215 without duplicate rows.

Each model is audited as it is, which gives the optimum, and again wrapped in a plain function.
One thread: python -m benchmarks audit-scores [--rows N] [--effort E...]
"""

import argparse
import time

import numpy as np
import polars as pl
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier
from xgboost import XGBClassifier

import redan
from benchmarks.support.common import data_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--effort", type=float, nargs="*", default=[1.0])
    args = parser.parse_args()
    folder = data_folder() / "drebin215"
    frame = pl.read_csv(next(folder.glob("drebin-215-*.csv.gz")), null_values="?").drop_nulls()
    frame = frame.unique(pl.exclude("class"), keep="first", maintain_order=True)
    y, frame = (frame["class"] == "S").to_numpy(), frame.drop("class")
    held = np.random.default_rng(0).random(len(y)) < 0.3
    X, malware = frame.to_numpy().astype(np.float32), frame.filter(held & y)
    # The held-out malware is repeated as far as the row count asks. No row's work is shared with its copies.
    distinct, rows = len(malware), malware[np.arange(args.rows) % len(malware)]

    def audit(model: object, batch: pl.DataFrame, effort: float) -> tuple[pl.DataFrame, float]:
        start = time.process_time()
        settings = {"rules": folder / "rules.toml", "budget": 10, "threshold": 0.5, "jobs": 1}
        result = redan.audit(model, batch, np.ones(len(batch)), effort=effort, **settings)
        return result.rows.head(distinct), time.process_time() - start

    print(f"{args.rows:,} rows, of which {min(distinct, args.rows):,} are distinct and held out.\n")
    print(
        "| model | gives | effort | compared | evaded | optimal | cost / optimum "
        "| exact | asked a row | CPU s |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    models = {
        "XGBoost": XGBClassifier(n_jobs=1),
        "random forest": RandomForestClassifier(100, random_state=0),
        "MLP 128-64": MLPClassifier((128, 64), early_stopping=True, random_state=0),
    }
    for name, model in models.items():
        exact, _ = audit(model.fit(X[~held], y[~held]), rows.head(distinct), 1)
        known = (exact["status"] == "evaded") & (exact["lower"] == exact["upper"])
        optimum = exact.filter(known)["upper"]
        for gives in ("scores", "labels") if name == "XGBoost" else ("scores",):
            for effort in args.effort:
                asked = []

                def function(batch: pl.DataFrame, model=model, gives=gives, asked=asked) -> np.ndarray:  # noqa: ANN001
                    asked.append(len(batch))
                    scores = model.predict_proba(batch.to_numpy().astype(np.float32))[:, 1]
                    return scores if gives == "scores" else scores > 0.5

                audit(function, rows.head(2), effort)
                asked.clear()
                found, seconds = audit(function, rows, effort)
                found = found.filter(known)
                evaded = found["status"] == "evaded"
                shares = [
                    evaded,
                    found["upper"].eq_missing(optimum),
                    found["upper"].eq_missing(found["lower"]),
                ]
                hit, optimal, proven = (f"{share.mean():.1%}" for share in shares)
                ratio = found.filter(evaded)["upper"].sum() / optimum.filter(evaded).sum()
                print(
                    f"| {name} | {gives} | {effort:g} | {len(found)} | {hit} | {optimal} | {ratio:.3f} "
                    f"| {proven} | {sum(asked) / len(rows):,.0f} | {seconds:.1f} |"
                )
