"""Time and peak memory of reading a large CSV, against Polars alone.

    python -m benchmarks csv-reading [--megabytes 1000] [--repeats 3]

The files are synthetic. Each reading is a process of its own, and its imports are not timed.
With $REDAN_DATA, the largest public files are read too.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

PUBLIC = ("ctu13/capture20110816.binetflow.gz", "defensedroid/defensedroid_prs.csv.gz")


def flows(rng: np.random.Generator) -> pl.DataFrame:
    """Like a flow table: identifiers, 40 counts, 38 decimals with a few gaps, a text label."""
    rows = 20_000
    counts = rng.lognormal(3, 3, (40, rows)).astype(np.int64) * (rng.random((40, rows)) < 0.6)
    rates = np.round(rng.lognormal(5, 3, (38, rows)), 6) * (rng.random((38, rows)) < 0.6)
    rates[0, rng.random(rows) < 0.001] = np.nan
    return pl.DataFrame(
        {
            "Src IP": [f"10.0.{a}.{b}" for a, b in rng.integers(256, size=(rows, 2))],
            "Dst Port": rng.integers(65536, size=rows),
            **{f"count {at}": column for at, column in enumerate(counts)},
            **{f"rate {at}": column for at, column in enumerate(rates)},
            "Label": rng.choice(["BENIGN", "DDoS", "PortScan"], rows, p=[0.8, 0.1, 0.1]),
        }
    ).fill_nan(None)


def bits(width: int, density: float) -> Callable[[np.random.Generator], pl.DataFrame]:
    def make(rng: np.random.Generator) -> pl.DataFrame:
        rows = 2_000_000 // width
        frame = pl.from_numpy((rng.random((rows, width)) < density).astype(np.uint8), orient="row")
        return frame.with_columns(label=rng.integers(2, size=rows))

    return make


KINDS = {
    "flows, 81 columns": flows,
    "0/1, 216 columns": bits(215, 0.15),
    "0/1, 2,878 columns": bits(2877, 0.005),
}


def write(frame: pl.DataFrame, path: Path, megabytes: int) -> None:
    header, _, rows = frame.write_csv().encode().partition(b"\n")
    with path.open("wb") as file:
        file.write(header + b"\n")
        while file.tell() < megabytes * 1e6:
            file.write(rows)


def read(reader: str, path: Path) -> None:
    """Read the file in this process, and print the seconds and the peak memory."""
    from redan.data import read_table

    wall, cpu = time.perf_counter(), time.process_time()
    if reader == "redan":
        read_table(path)
    else:
        # Polars needs telling that CTU-13's ports are not all decimal.
        overrides = {"Sport": pl.String, "Dport": pl.String} if "binetflow" in path.name else None
        pl.read_csv(path, schema_overrides=overrides)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(json.dumps([wall, cpu, peak]))


def compare(name: str, path: Path, repeats: int) -> None:
    runs: dict[str, list[list[float]]] = {"redan": [], "polars": []}
    for _ in range(repeats):
        for reader, results in runs.items():
            command = [sys.executable, __file__, "--read", reader, str(path)]
            results.append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
    ours, theirs = (np.min(results, axis=0) for results in runs.values())
    print(
        f"| {name} | {path.stat().st_size / 1e6:,.0f} | {ours[0]:.2f} | {theirs[0]:.2f} "
        f"| {ours[0] / theirs[0]:.2f} | {ours[1] / theirs[1]:.2f} | {ours[2]:,.0f} | {theirs[2]:,.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="of the flows; 0/1 files are a quarter")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--read", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        read(options.read[0], Path(options.read[1]))
        return
    print(f"Polars {pl.__version__} on {pl.thread_pool_size()} threads; best of {options.repeats}.\n")
    print("| file | MB | Redan s | Polars s | time ratio | CPU ratio | Redan MiB | Polars MiB |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, make in KINDS.items():
            write(make(np.random.default_rng(0)), path, options.megabytes // (1 if make is flows else 4))
            compare(f"synthetic {name}", path, options.repeats)
    for name in PUBLIC if os.environ.get("REDAN_DATA") else ():
        compare(name, Path(os.environ["REDAN_DATA"], name), options.repeats)


if __name__ == "__main__":
    main()
