"""Audits of one million and ten million synthetic flows: time, peak memory, and two workers' efficiency.

The flows are CTU-13 scenario 6, drawn again and again with their durations and byte counts jittered.
Each row of the table is one `redan audit` command in a process of its own, with its report.
With --dask, there is one audit, on two new workers.
"""

import argparse
import gzip
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from benchmarks.support.common import data_folder, print_row
from redan.data import Labels, read_table

CTU = "ctu13/capture20110816.binetflow.gz"
BENIGN = ("Normal", "Background")
BLOCK = 250_000
# A child's peak memory counts from its parent's at the fork, so a small process stands between.
MEASURED = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-c", "from redan.cli import main; main()", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def write_flows(source: Path, path: Path, rows: int, seed: int = 0) -> None:
    numbers = {"Dur": pl.Float64, "TotBytes": pl.Int64, "SrcBytes": pl.Int64}
    flows = pl.read_csv(gzip.decompress(source.read_bytes()), infer_schema=False).cast(numbers)
    rng = np.random.default_rng(seed)
    with path.open("wb") as file:
        for start in range(0, rows, BLOCK):
            block = flows[rng.integers(len(flows), size=min(BLOCK, rows - start))]
            longer, larger = (pl.Series(rng.lognormal(0, 0.05, len(block))) for _ in range(2))
            counts = (pl.col("TotBytes", "SrcBytes") * larger).round().cast(pl.Int64)
            block.with_columns((pl.col("Dur") * longer).round(6), counts).write_csv(
                file, include_header=not start
            )
        # Otherwise the audit would share the machine with the writing of its input.
        os.fsync(file.fileno())


def write_model(source: Path, path: Path) -> None:
    import xgboost

    table = read_table(source, Labels(None, ("Botnet",), BENIGN))
    rows = xgboost.DMatrix(table.X, table.y, feature_names=list(table.names))
    xgboost.train({"objective": "binary:logistic"}, rows, 100).save_model(path)


@contextmanager
def cluster(workers: int) -> Iterator[str]:
    from distributed import LocalCluster

    quiet = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    own = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": quiet}
    with LocalCluster(n_workers=workers, threads_per_worker=1, **own) as local:
        yield local.scheduler_address


def audit(folder: Path, data: Path, jobs: int, *options: object) -> dict[str, float]:
    """Wall seconds in all and from the start of the search, peak memory, and the result."""
    labels = ["--malicious", "Botnet", *(word for name in BENIGN for word in ("--benign", name))]
    words = [
        "audit",
        folder / "model.json",
        data,
        *labels,
        "--zeros",
        "value",
        "--fpr",
        0.01,
        "--jobs",
        jobs,
    ]
    command = [sys.executable, "-c", MEASURED, *map(str, [*words, "--out", folder / "run", *options])]
    threads = dict.fromkeys(("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(jobs))
    started = searching = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | threads
    ) as child:
        lines = []
        for line in child.stdout:
            lines.append(line)
            searching = time.perf_counter() if line.startswith("Searching...") else searching
    ended = time.perf_counter()
    if child.returncode:
        raise SystemExit("".join(lines))
    record = json.loads((folder / "run/result.json").read_text())
    with (folder / "run/rows.jsonl").open("rb") as file:
        rows = hashlib.file_digest(file, "sha256").hexdigest()[:8]
    times = {"all": ended - started, "search": ended - searching}
    return (
        times
        | {"memory": int(lines[-1]), "rows": rows, "of": record["data"]["malicious"]}
        | record["summary"]
    )


def show(flows: int, way: str, run: dict[str, float], alone: dict[str, float] | None = None) -> None:
    counts = (f"{count:,}" for count in (flows, run["of"], run["malicious"], run["detected"]))
    shares = "" if alone is None else " / ".join(f"{alone[k] / (2 * run[k]):.0%}" for k in ("all", "search"))
    times = (f"{run[key]:.1f}" for key in ("all", "search"))
    print_row([way, *counts, *times, f"{run['memory'] / 2**20:.0f}", shares, run["rows"]])


def on_dask(folder: Path, data: Path) -> None:
    """One audit. CPU time is sampled over the command, the scheduler and the workers."""
    own, peak, cpu = psutil.Process(), 0, {}
    with cluster(2) as address, ThreadPoolExecutor(1) as pool:
        before, workers = time.process_time(), own.children(recursive=True)
        running = pool.submit(audit, folder, data, 2, "--scheduler", address)
        while wait([running], timeout=0.5).not_done:
            peak = max(peak, *(worker.memory_info().rss for worker in workers))
            for process in (own, *own.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    cpu[process.pid] = sum(process.cpu_times()[:2])
    run = running.result()
    print_row(["malicious", "seconds", "from the search on", "CPU s", "peak MiB", "a worker's peak"], True)
    figures = run["of"], run["all"], run["search"], sum(cpu.values()) - before, run["memory"] / 2**20
    print_row(f"{figure:,.0f}" for figure in (*figures, peak / 2**20))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--flows", type=int, default=1_000_000, help="the smaller file; the other has ten times it"
    )
    parser.add_argument("--dask", type=int, metavar="FLOWS", help="audit only this many, on Dask")
    arguments = parser.parse_args()
    source, flows = data_folder() / CTU, arguments.flows
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = folder / "synthetic.binetflow"
        write_flows(source, data, BLOCK, seed=1)
        write_model(data, folder / "model.json")
        # The kernels are compiled before anything is timed.
        write_flows(source, data, 5000)
        audit(folder, data, 1)

        print("Synthetic flows; XGBoost, 100 trees; the argus preset; 1% false positives.\n")
        if arguments.dask:
            write_flows(source, data, arguments.dask)
            on_dask(folder, data)
            return
        counts = ["flows", "malicious", "audited", "searched"]
        figures = ["seconds", "from the search on", "peak MiB", "efficiency (all / search)", "rows.jsonl"]
        print_row(["run", *counts, *figures], header=True)
        write_flows(source, data, flows)
        show(flows, "1 thread", alone := audit(folder, data, 1))
        show(flows, "2 threads", audit(folder, data, 2), alone)
        with cluster(2) as address:
            # New workers must first import the libraries and load the kernels.
            for state in ("new", "used"):
                show(flows, f"Dask, 2 {state} workers", audit(folder, data, 2, "--scheduler", address), alone)
        write_flows(source, data, 10 * flows)
        show(10 * flows, "2 threads", audit(folder, data, 2))
    print("\nEfficiency is one thread's time over twice the run's. With Dask, memory is the command's own.")
