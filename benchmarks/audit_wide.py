"""Audits at DREBIN's width, on synthetic rows: the time and peak memory of the whole `redan` process."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from benchmarks.support.common import print_row, timed
from redan import Result

WIDTH, SET = 58_975, 60
# A child's peak memory starts from its parent's, so a small process stands between.
WATCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def apps(labels: Any, seed: int) -> Any:
    """About 60 features a row, most of them common to both classes, with a long tail of rare ones."""
    popularity = 1 / np.arange(1, WIDTH + 1) ** 0.95
    taste = popularity * np.random.default_rng(0).lognormal(0, 0.6, (2, WIDTH))
    rng, columns = np.random.default_rng(seed), np.zeros((len(labels), SET + 8), np.int32)
    for label, weights in enumerate(taste):
        rows = labels == label
        columns[rows] = rng.choice(WIDTH, (rows.sum(), SET + 8), p=weights / weights.sum())
    columns[0, :2] = 0, WIDTH - 1
    start = np.arange(0, columns.size + 1, SET + 8, dtype=np.int32)
    X = sparse.csr_array((np.ones(columns.size), columns.ravel(), start), (len(labels), WIDTH))
    X.sum_duplicates()
    return X.sign()


def run(folder: str, *words: str) -> tuple[float, float]:
    """Seconds, and peak MiB."""
    line = [sys.executable, "-c", WATCHER, Path(sys.executable).with_name("redan"), *words]
    done, seconds = timed(lambda: subprocess.run(line, cwd=folder, check=True, capture_output=True))
    return seconds, int(done.stdout.split()[-1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="the kinds of model; by default, all")
    kinds = parser.parse_args().kinds
    sizes = {"linear": (10_000, 100_000), "xgboost": (1_000,), "mlp": (200,)}
    with tempfile.TemporaryDirectory() as folder:
        y = np.arange(12_000) % 2
        dump_svmlight_file(apps(y, 1), y, f"{folder}/train.svm")
        print_row(
            ("model", "train, s", "MiB", "rows", "audit, s", "MiB", "exact", "open", "median"), header=True
        )
        for kind in kinds or sizes:
            seconds, memory = run(folder, "train", "train.svm", "--model", kind, "--out", "m.redan")
            for rows in (2, *sizes[kind]):
                dump_svmlight_file(apps(np.ones(rows), 2), np.ones(rows), f"{folder}/rows.svm")
                cost = run(
                    folder,
                    "audit",
                    "m.redan",
                    "rows.svm",
                    "--rules",
                    "add-only",
                    "--out",
                    "run",
                    "--jobs",
                    "1",
                )
                # Two rows serve only to have the kernels compiled.
                if rows > 2:
                    summary = Result.load(f"{folder}/run").summary
                    shares = (f"{summary[key] / summary['detected']:.1%}" for key in ("exact", "open"))
                    figures = (
                        f"{seconds:.1f}",
                        f"{memory:.0f}",
                        f"{rows:,}",
                        f"{cost[0]:.1f}",
                        f"{cost[1]:.0f}",
                    )
                    print_row((kind, *figures, *shares, summary["median_upper"]))
