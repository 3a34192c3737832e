"""Time and memory of `redan train`'s kinds on a synthetic table of DREBIN's width.

Each kind runs in a process of its own, on one thread: python -m benchmarks training [--rows N] [KIND...]
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time

WIDTH, ACTIVE = 58_975, 60


def measure(kind: str, rows: int) -> dict[str, float]:
    import numpy as np
    from scipy import sparse

    from redan.data import table_from
    from redan.training.fit import train
    from redan.training.kinds import kind_named

    # Feature frequencies fall off as a power, and each class favours its own few hundred features.
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=rows)
    chances = np.exp(rng.normal(0, 0.5, (2, WIDTH))) / (10 + np.arange(WIDTH))
    columns = np.empty((rows, ACTIVE), np.int32)
    for label, weights in enumerate(chances):
        columns[y == label] = rng.choice(WIDTH, ((y == label).sum(), ACTIVE), p=weights / weights.sum())
    places = (np.repeat(np.arange(rows), ACTIVE), columns.ravel())
    table = table_from(sparse.csr_array((np.ones(columns.size, bool), places), (rows, WIDTH)), y)
    kind_named(kind)
    start = time.process_time()
    trained = train(table, kind, refit=False)
    size = len(trained.model.pack())
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": seconds, "peak": peak / 2**10, "file": size / 2**20, "auc": trained.metrics.auc}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["linear", "xgboost", "lightgbm", "mlp", "forest", "knn"])
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.kinds[0], args.rows)))
        return
    print(f"Synthetic: {args.rows:,} rows, {WIDTH:,} columns, about {ACTIVE} set in a row.\n")
    print("| kind | CPU seconds | peak memory, MiB | file, MiB | held-out AUC |\n|---|--:|--:|--:|--:|")
    one = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
    for kind in args.kinds:
        command = [sys.executable, __file__, kind, "--child", "--rows", str(args.rows)]
        got = json.loads(subprocess.check_output(command, env=os.environ | one))
        print(f"| {kind} | {got['seconds']:.1f} | {got['peak']:.0f} | {got['file']:.1f} | {got['auc']:.3f} |")


if __name__ == "__main__":
    main()
