"""Requests a second of `redan serve` with a full guard, against a plain FastAPI wrapper. Needs wrk.

    python -m benchmarks serve-throughput

Each server is one process on uvicorn. A request holds one row, and no row is sent twice to a server.
The servers take turns, and each figure is the median of the rounds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

from benchmarks.support.common import PEER_SCRIPTS, print_row
from benchmarks.support.servers import SERVE, World, metric, running

REMEMBERED = 100_000
# Rows prepared for each second of a round. A server that outruns them stops the benchmark.
SUPPLY = 25_000
SCRIPT = """
local bodies
function init(args) bodies = io.open(args[1]) end
function request()
  return wrk.format("POST", nil, {["Content-Type"] = "application/json"}, bodies:read("*l") or "")
end
function done(summary, latency)
  local e = summary.errors
  io.stderr:write(string.format("[%d, %d, %d, %d, %d]", summary.requests, summary.duration,
    latency:percentile(50), latency:percentile(99), e.connect + e.read + e.write + e.status + e.timeout))
end
"""


def load(url: str, pid: int, folder: Path, connections: int, seconds: int) -> tuple[float, ...]:
    """Requests a second, p50 and p99 in ms, and the server's CPU in microseconds a request."""
    options = ["-t1", f"-c{connections}", f"-d{seconds}", "--timeout", "10", "-s", folder / "load.lua"]
    before = sum(psutil.Process(pid).cpu_times()[:2])
    done = subprocess.run(["wrk", *options, url, "--", folder / "bodies"], capture_output=True, check=True)
    cpu = sum(psutil.Process(pid).cpu_times()[:2]) - before
    requests, duration, p50, p99, errors = json.loads(done.stderr)
    if errors:
        raise SystemExit(f"{errors} requests to {url} failed, or it outran the rows.")
    return 1e6 * requests / duration, p50 / 1e3, p99 / 1e3, 1e6 * cpu / requests


def compare_servers(folder: Path, seconds: int, rounds: int) -> None:
    world = World(folder)
    (folder / "load.lua").write_text(SCRIPT)
    peer = [sys.executable, PEER_SCRIPTS / "fastapi_server.py", world.path]
    with (
        running([*SERVE, world.path], folder / "redan.log") as (redan, client),
        running(peer, folder / "plain.log") as (plain, other),
    ):
        for _ in range(REMEMBERED // 1000):
            X = world.fresh(1000)
            flagged = client.post("/v1/predict", content=world.body(X)).json()["flagged"]
            assert flagged == world.flags(X).tolist()
        said = other.post("/async", json=json.loads(world.body(X))).json()["flagged"]
        assert said == world.flags(X).tolist()
        servers = {
            "FastAPI, `def`": (str(other.base_url.join("/def")), plain.pid),
            "FastAPI, `async def`": (str(other.base_url.join("/async")), plain.pid),
            "`redan serve`, guard on": (str(client.base_url.join("/v1/predict")), redan.pid),
        }
        head = ("connections", "server", "requests a second", "times the best peer", "p50 ms", "p99 ms")
        print_row((*head, "CPU µs a request"), header=True)
        for connections in (32, 1):
            figures: dict[str, list[tuple[float, ...]]] = {name: [] for name in servers}
            for _ in range(rounds):
                X = world.fresh(SUPPLY * seconds // (1 if connections > 1 else 3))
                (folder / "bodies").write_text("".join(world.body(row) + "\n" for row in X[:, None]))
                for name, server in servers.items():
                    figures[name].append(load(*server, folder, connections, seconds))
            medians = {name: np.median(runs, axis=0) for name, runs in figures.items()}
            best = max(row[0] for name, row in medians.items() if name.startswith("FastAPI"))
            for name, (rate, p50, p99, cpu) in medians.items():
                cells = f"{rate:,.0f}", f"{rate / best:.1f}", f"{p50:.2f}", f"{p99:.2f}", f"{cpu:.0f}"
                print_row((connections, name, *cells))
        remembered = metric(client, "redan_guard_remembered")
        assert remembered >= REMEMBERED
        print(
            f"\nThe guard had seen {REMEMBERED:,} rows at the start, and held {remembered:,.0f} at the end."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        compare_servers(Path(scratch), **vars(parser.parse_args()))
