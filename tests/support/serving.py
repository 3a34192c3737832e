"""Services and a Redis on loopback, for tests."""

import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import httpx
import numpy as np
import pytest

from redan.models.forms import Layer, Linear, Lowered
from redan.models.saved import Model
from redan.service.app import create_app
from redan.service.listener import listen, web_server
from redan.service.metrics import ServiceMetrics, shared_table
from redan.service.settings import ServiceSettings
from redan.service.worker import SharedSecret, Worker
from redan.stateful import GuardSettings

NAMES = ("bad", "good", *(f"p{k}" for k in range(60)))
BLOCKING = GuardSettings(block="client")


def save_model(path):
    """It flags a row that has `bad` and lacks `good`."""
    weights = np.zeros((len(NAMES), 1))
    weights[:2, 0] = 1, -2
    Model(Lowered(Linear(Layer(weights, np.array([-0.5])))), NAMES, 0.0, "Tiny", probability=False).save(path)
    return path


def family(k):
    """A flagged row, far from those of the other `k` up to 4, and its evasion."""
    row = {"bad": 1} | {f"p{j}": 1 for j in range(12 * k, 12 * k + 12)}
    return row, row | {"good": 1}


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Client(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, trust_env=False, verify=False, timeout=60)
        self.url = url

    def ask(self, *rows, key=None):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return self.post("/v1/predict", json={"rows": rows}, headers=headers)

    def flagged(self, *rows, key=None):
        response = self.ask(*rows, key=key)
        assert response.status_code == 200, response.text
        return response.json()["flagged"]


@contextmanager
def served(model, **settings):
    """A client of a service that runs in a thread, with the service's `worker` and its log as `lines`."""
    settings, lines = ServiceSettings(model=model, **settings), []
    metrics = ServiceMetrics(shared_table(1), 0, bool(settings.redis))

    def log(event, level="info", **fields):
        lines.append({"event": event} | fields)

    scheme = "https" if settings.certificate else "http"
    worker = Worker(settings, SharedSecret(b"a secret for tests", True), metrics, log)
    with (
        listen("127.0.0.1", 0) as listener,
        Client(f"{scheme}://127.0.0.1:{listener.getsockname()[1]}") as client,
    ):
        server = web_server(create_app(worker), settings)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        client.worker, client.lines = worker, lines
        try:
            yield client
        finally:
            client.close()
            server.should_exit = True
            thread.join(30)


class Redis:
    """It listens on a socket in `folder` only, and keeps nothing."""

    def __init__(self, folder):
        if not shutil.which("redis-server"):
            pytest.skip("install redis-server")
        self.path, self.url = f"{folder}/redis", f"unix://{folder}/redis"

    def start(self):
        command = ["redis-server", "--port", "0", "--unixsocket", self.path, "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=self.path.rpartition("/")[0])

        def answers():
            with socket.socket(socket.AF_UNIX) as probe:
                return probe.connect_ex(self.path) == 0

        until(answers)

    def stop(self):
        self.process.kill()
        self.process.wait()
