"""Time and peak memory of opening a large LightGBM model, against LightGBM alone.

    python -m benchmarks model-opening [--trees 1000] [--repeats 3]

The model is synthetic: ten trees of 1,600 leaves, fitted on noise and repeated. Each opening is a process of
its own. Its imports are not timed, but count towards its memory.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import lightgbm
import numpy as np

from benchmarks.support.common import print_row

FITTED_TREES, LEAVES = 10, 1600
OPENERS = {
    "Redan": (
        "from redan.models.detector import Options; from redan.models.load import as_detector",
        "as_detector(sys.argv[1], Options(jobs=os.cpu_count()))",
    ),
    "LightGBM": ("", "lightgbm.Booster(model_file=sys.argv[1])"),
}
# Linux alone gives a peak that does not start from the parent's.
MEASURED = """
import os, re, sys, time, lightgbm
{}
wall, cpu = time.perf_counter(), time.process_time()
{}
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
print(time.perf_counter() - wall, time.process_time() - cpu, peak)
"""


def write_model(path: Path, trees: int) -> None:
    rng = np.random.default_rng(0)
    rows = lightgbm.Dataset(rng.normal(size=(40_000, 20)), rng.integers(2, size=40_000))
    settings = {"objective": "binary", "num_leaves": LEAVES, "min_data_in_leaf": 5, "verbose": -1}
    body, end, tail = lightgbm.train(settings, rows, FITTED_TREES).model_to_string().partition("end of trees")
    header, *fitted = re.split(r"Tree=\d+\n", body)
    blocks = [f"Tree={number}\n{fitted[number % FITTED_TREES]}" for number in range(trees)]
    sizes = " ".join(str(len(block)) for block in blocks)
    with path.open("w") as file:
        file.writelines([re.sub("tree_sizes=.*", f"tree_sizes={sizes}", header), *blocks, end, tail])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.txt")
        write_model(path, given.trees)
        size = f"{given.trees * LEAVES:,} leaves, {path.stat().st_size / 1e6:,.0f} MB"
        print(f"{given.trees:,} trees, {size}; best of {given.repeats}.\n")
        print_row(["opened by", "seconds", "CPU s", "peak MiB"], header=True)
        for name, lines in OPENERS.items():
            command = [sys.executable, "-c", MEASURED.format(*lines), path]
            runs = [subprocess.check_output(command).split() for _ in range(given.repeats)]
            wall, cpu, peak = np.array(runs, float).min(axis=0)
            print_row([name, f"{wall:.2f}", f"{cpu:.2f}", f"{peak:,.0f}"])
