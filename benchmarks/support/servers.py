"""What the service's benchmarks share: a Drebin-215 model, distinct rows, and processes on loopback."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pandas as pd
import xgboost

from benchmarks.support.common import split

OPERATOR = secrets.token_hex(16)
SERVE = [sys.executable, "-c", "from redan.cli import main; main()", "serve"]


class World:
    """XGBoost with its default settings, and new apps: held-out real ones with a few features changed."""

    def __init__(self, folder: Path) -> None:
        X, y, self.apps, _, self.names = split("drebin215")
        self.model = xgboost.XGBClassifier(n_jobs=1).fit(pd.DataFrame(X, columns=self.names), y)
        self.path = folder / "model.json"
        self.model.save_model(self.path)
        self.rng, self._seen = np.random.default_rng(0), set[bytes]()

    def fresh(self, count: int) -> np.ndarray:
        """Rows that no earlier call gave."""
        rows: list[np.ndarray] = []
        while len(rows) < count:
            X = self.apps[self.rng.integers(len(self.apps), size=count - len(rows))].astype(np.uint8)
            for _ in range(3):
                X[np.arange(len(X)), self.rng.integers(X.shape[1], size=len(X))] ^= 1
            for row, key in zip(X, map(bytes, np.packbits(X, axis=1)), strict=True):
                if key not in self._seen:
                    self._seen.add(key)
                    rows.append(row)
        return np.array(rows)

    def flags(self, X: np.ndarray) -> np.ndarray:
        """The library's own verdicts."""
        return self.model.predict(X, validate_features=False) == 1

    def body(self, X: np.ndarray) -> str:
        return json.dumps({"rows": [{self.names[j]: 1 for j in row.nonzero()[0].tolist()} for row in X]})


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(
    command: list[Any], log: Path, quiet: bool = False
) -> Iterator[tuple[subprocess.Popen, httpx.Client]]:
    """A server, given `--port`, once it answers. If `quiet`, its notes go to the log too."""
    port = free_port()
    plain = {name: value for name, value in os.environ.items() if not name.startswith("REDAN_")}
    settings = plain | {"REDAN_OPERATOR_KEY": OPERATOR, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with (
        log.open("ab") as output,
        subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            stdout=output,
            stderr=output if quiet else None,
            env=settings,
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client,
    ):
        try:
            while True:
                with suppress(httpx.TransportError):
                    client.get("/healthz")
                    break
                if process.poll() is not None:
                    raise SystemExit("The server did not start.")
                time.sleep(0.2)
            yield process, client
        finally:
            process.terminate()


def metric(client: httpx.Client, name: str) -> float:
    lines = client.get("/metrics", headers={"authorization": f"Bearer {OPERATOR}"}).text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))
