"""Two workers under steady traffic, through a killed worker and a Redis restart. Needs redis-server.

    python -m benchmarks serve-soak --seconds 600

Every verdict is checked, and the exit status is 1 if one is wrong or memory grows. Each request has a new
connection, so either worker may get it. `--sabotage` serves something else, to show that the checks bite.

- An app that XGBoost itself flags is flagged. Any other is flagged only with an alert in the log.
- A synthetic row, far from all others, gets XGBoost's verdict, and the same again when repeated.
- An evasion one edit from a flagged row is flagged: at once, and after the kill or the outage if its row
  was sent before or during that.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
import redis

from benchmarks.support.common import print_row
from benchmarks.support.servers import SERVE, World, free_port, metric, running

# The guard's memory is small and full from the start, so that it turns over during the run.
MEMORY = 10_000
# When things happen, as shares of the run.
SETTLED, KILL, REDIS_DOWN, REDIS_UP = 0.2, 0.3, 0.6, 0.65
MOST_GROWTH = 5e6
SABOTAGE = {"threshold": ["--threshold", "0.9"], "guard": ["--block", "none"]}


class Checker:
    def __init__(self, world: World, client: httpx.Client) -> None:
        self.world, self.client = world, client
        self.checked, self.wrong, self.retried = Counter[str](), Counter[str](), 0
        # The request and row of each flag that the model alone would not give.
        self.extra: list[tuple[str, int]] = []

    def ask(self, X: np.ndarray) -> tuple[np.ndarray, str]:
        request = {"content": self.world.body(X), "headers": {"connection": "close"}}
        try:
            response = self.client.post("/v1/predict", **request)
        except httpx.TransportError:
            self.retried += 1
            response = self.client.post("/v1/predict", **request)
        return np.array(response.raise_for_status().json()["flagged"]), response.headers["x-request-id"]

    def note(self, what: str, right: Any) -> None:
        self.checked[what] += np.size(right)
        self.wrong[what] += np.size(right) - np.count_nonzero(right)

    def expect(self, what: str, row: np.ndarray, verdict: bool) -> None:
        self.note(what, self.ask(row[None])[0] == verdict)

    def apps(self, X: np.ndarray) -> None:
        (said, request), own = self.ask(X), self.world.flags(X)
        self.note("apps: the model's flags are kept", said >= own)
        self.extra += [(request, row) for row in np.flatnonzero(said > own).tolist()]


def far_rows(world: World) -> Iterator[tuple[np.ndarray, bool, np.ndarray | None]]:
    """Random rows, each with its verdict and, if one added feature makes it pass, that evasion."""
    flips = np.eye(len(world.names), dtype=np.uint8)
    while True:
        X = (world.rng.random((100, len(flips))) < 0.35).astype(np.uint8)
        for row, flagged in zip(X, world.flags(X).tolist(), strict=True):
            passing = (row | flips)[~world.flags(row | flips)] if flagged else []
            yield row, flagged, passing[0] if len(passing) else None


def events(log: Path, name: str) -> list[dict[str, Any]]:
    lines = log.read_text().split("\n")[:-1]
    return [json.loads(line) for line in lines if f'"event": "{name}"' in line]


def start_redis(stack: ExitStack, port: int, folder: Path) -> subprocess.Popen:
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=folder))
    stack.callback(process.kill)
    while process.poll() is None:
        with suppress(redis.ConnectionError), redis.Redis(port=port) as probe:
            probe.ping()
            return process
    raise SystemExit("Redis did not start.")


def soak(stack: ExitStack, seconds: int, rate: int, sabotage: str | None) -> bool:
    folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
    world, log, store = World(folder), folder / "log", start_redis(stack, port, folder)
    options = [
        "--workers",
        2,
        "--redis",
        f"redis://127.0.0.1:{port}",
        "--memory",
        MEMORY,
        "--block",
        "client",
    ]
    _, client = stack.enter_context(running([*SERVE, world.path, *options, *SABOTAGE.get(sabotage, [])], log))
    checker, far = Checker(world, client), far_rows(world)
    while not events(log, "started"):
        time.sleep(0.2)
    for _ in range(4 * MEMORY // 200):
        checker.ask(world.fresh(200))
    victim, survivor = (psutil.Process(line["pid"]) for line in events(log, "worker_ready"))

    recent, held = deque[tuple[np.ndarray, bool]](maxlen=50), list[np.ndarray]()
    memory: dict[str, list[int]] = {"the surviving worker": [], "the new worker": [], "Redis": []}
    phase, started, steps, looked = "steady", time.monotonic(), 0, 0.0
    while (share := (time.monotonic() - started) / seconds) < 1:
        # A step is three requests, or four with an evasion.
        time.sleep(max(0, started + steps * 3.2 / rate - time.monotonic()))
        steps += 1
        checker.apps(world.fresh(1 + steps % 4))
        row, flagged, evasion = next(far)
        checker.expect("far rows: the model's verdict", row, flagged)
        recent.append((row, flagged))
        checker.expect("far rows: the same when repeated", *recent[world.rng.integers(len(recent))])
        if evasion is not None and phase in ("steady", "replaced", "recovered"):
            checker.expect("evasions, at once", evasion, True)
        elif evasion is not None:
            held.append(evasion)
        if time.monotonic() < looked + 1:
            continue
        looked, ready = time.monotonic(), events(log, "worker_ready")
        if share > SETTLED:
            memory["the surviving worker"].append(survivor.memory_info().rss)
            if len(ready) > 2 and phase != "killed":
                memory["the new worker"].append(psutil.Process(ready[2]["pid"]).memory_info().rss)
            if store.poll() is None:
                memory["Redis"].append(psutil.Process(store.pid).memory_info().rss)
        if phase == "steady" and share > KILL:
            # Its last alerts are written within a tick, and the checks need them.
            time.sleep(1)
            victim.kill()
            phase = "killed"
        elif phase == "replaced" and share > REDIS_DOWN:
            store.kill()
            store.wait()
            phase = "down"
        elif phase == "down" and share > REDIS_UP and len(events(log, "redis_lost")) >= 2:
            checker.note("the outage is reported", client.get("/healthz").json()["status"] == "degraded")
            store, phase = start_redis(stack, port, folder), "up"
        elif (phase == "killed" and len(ready) > 2) or (phase == "up" and metric(client, "redan_redis_up")):
            what, phase = ("the kill", "replaced") if phase == "killed" else ("the outage", "recovered")
            while held:
                checker.expect(f"evasions, after {what}", held.pop(), True)

    time.sleep(1)
    alerts = {(line["request"], line["row"]) for line in events(log, "alert")}
    checker.note("apps: any other flag has an alert", [pair in alerts for pair in checker.extra])
    checker.note("it recovered from both", phase == "recovered")
    print_row(("check", "cases", "wrong"), header=True)
    for what, count in sorted(checker.checked.items()):
        print_row((what, f"{count:,}", checker.wrong[what]))
    print(f"\n{seconds} s; {checker.retried} requests lost their connection and were sent again.\n")
    print_row(("memory of", "first MB", "last MB", "most MB"), header=True)
    grew = False
    for name, sizes in memory.items():
        first, last = (np.median(part) for part in np.array_split(sizes or [0] * 4, 4)[::3])
        print_row((name, *(f"{size / 1e6:.1f}" for size in (first, last, max(sizes, default=0)))))
        grew |= last - first > MOST_GROWTH
    return grew or checker.wrong.total() > 0


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--rate", type=int, default=100, help="Requests a second, about.")
    parser.add_argument("--sabotage", choices=SABOTAGE)
    with ExitStack() as resources:
        return soak(resources, **vars(parser.parse_args()))
