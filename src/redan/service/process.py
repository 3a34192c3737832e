"""The life of one worker: it loads the model, says that it is ready, and answers until it is told to stop."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from redan.service.app import create_app
from redan.service.listener import web_server
from redan.service.log import Log
from redan.service.metrics import Metrics, SharedTable
from redan.service.served_model import ModelSummary
from redan.service.settings import ServiceSettings
from redan.service.worker import SharedSecret, Worker


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """All that a worker is handed. It can be sent to a new process."""

    settings: ServiceSettings
    listener: socket.socket
    secret: SharedSecret
    metrics: SharedTable
    index: int = 0
    # The SHA-256 that the model's file must have, for a worker that replaces another.
    digest: str | None = None


def run_worker(
    config: WorkerConfig, log: Log, ready: Callable[[ModelSummary], None], stop: threading.Event
) -> None:
    """Serve as `config` says, writing to `log`. Call `ready` once loaded, and return once `stop` is set."""
    metrics = Metrics(config.metrics, config.index, redis=bool(config.settings.redis))
    worker = Worker(config.settings, config.secret, metrics, log, config.digest)
    server = web_server(create_app(worker), config.settings)

    def await_stop() -> None:
        stop.wait()
        server.should_exit = True

    threading.Thread(target=await_stop, daemon=True).start()
    # uvicorn raises a signal again once it has shut down, which must not end the process as a failure.
    with signals_setting(stop):
        ready(worker.model.summary())
        server.run([config.listener])


@contextmanager
def signals_setting(stop: threading.Event) -> Iterator[None]:
    """Within the block, SIGINT and SIGTERM only set `stop`. Outside the main thread, this does nothing."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    kinds = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    earlier = {kind: signal.signal(kind, lambda *_: stop.set()) for kind in kinds}
    try:
        yield
    finally:
        for kind, handler in earlier.items():
            signal.signal(kind, handler)
