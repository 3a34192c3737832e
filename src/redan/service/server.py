"""Running the service: one worker in this process, or several under a supervisor that replaces the dead."""

import multiprocessing
import os
import secrets
import signal
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

from redan.core.errors import InputError, first_line
from redan.service.app import create_app
from redan.service.auth import SHORTEST_KEY
from redan.service.listener import listen, web_server
from redan.service.log import JsonLog, Log
from redan.service.metrics import ServiceMetrics, SharedTable, shared_table
from redan.service.redis_link import SECRET_VARIABLE, agreed_secret
from redan.service.served_model import ModelSummary
from redan.service.settings import ServiceSettings
from redan.service.worker import TICK_SECONDS, SharedSecret, Worker

# A worker that keeps failing is started no more often than this.
_RESTART_SECONDS = 5
_SPAWN = multiprocessing.get_context("spawn")
_Ready = Callable[[ModelSummary], None]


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


def run_service(
    settings: ServiceSettings, ready: Callable[[str, ModelSummary], None] | None, stop: threading.Event
) -> None:
    """Serve as `settings` say, until SIGINT, SIGTERM or `stop`. `ready` is given the URL and the model."""
    if settings.certificate:
        _check_certificate(settings.certificate)
    secret = _shared_secret(settings.redis)
    with listen(settings.host, settings.port) as listener:
        scheme = "https" if settings.certificate else "http"
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"{scheme}://{host}:{listener.getsockname()[1]}"
        config = WorkerConfig(
            settings=settings, listener=listener, secret=secret, metrics=shared_table(settings.workers)
        )
        log = JsonLog()

        def announce(summary: ModelSummary) -> None:
            log("started", url=url, pid=os.getpid(), **asdict(summary))
            if ready:
                ready(url, summary)

        run = _run_worker if settings.workers == 1 else _supervise
        try:
            run(config, log, announce, stop)
            log("stopped")
        finally:
            log.close()


def _shared_secret(redis_url: str | None) -> SharedSecret:
    """The secret from the environment, or else from Redis, or else a random one."""
    if given := os.environ.get(SECRET_VARIABLE):
        if len(given) < SHORTEST_KEY:
            raise InputError(
                f"{SECRET_VARIABLE} is too short. Give {SHORTEST_KEY} or more random characters."
            )
        return SharedSecret(os.fsencode(given))
    if redis_url:
        return SharedSecret(agreed_secret(redis_url), kept_in_redis=True)
    return SharedSecret(secrets.token_bytes(32))


def _check_certificate(path: Path) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(path, password="")
    except OSError as error:
        raise InputError(
            f"Cannot use {path}: {first_line(error)}. Give one PEM file with the certificate "
            "and its unencrypted private key."
        ) from error


def _run_worker(config: WorkerConfig, log: Log, ready: _Ready, stop: threading.Event) -> None:
    """Serve as `config` says, writing to `log`. Call `ready` once loaded, and return once `stop` is set."""
    metrics = ServiceMetrics(config.metrics, config.index, redis=bool(config.settings.redis))
    worker = Worker(config.settings, config.secret, metrics, log, config.digest)
    server = web_server(create_app(worker), config.settings)

    def await_stop() -> None:
        stop.wait()
        server.should_exit = True

    threading.Thread(target=await_stop, daemon=True).start()
    # uvicorn raises a signal again once it has shut down, which must not end the process as a failure.
    with _signals_setting(stop):
        ready(worker.model.summary())
        server.run([config.listener])


@contextmanager
def _signals_setting(stop: threading.Event) -> Iterator[None]:
    """Within the block, SIGINT and SIGTERM only set `stop`. Outside the main thread, this does nothing."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    kinds = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    earlier = {kind: signal.signal(kind, lambda *_: stop.set()) for kind in kinds}
    try:
        yield
    finally:
        for kind, handler in earlier.items():
            signal.signal(kind, handler)


def _supervise(config: WorkerConfig, log: Log, ready: _Ready, stop: threading.Event) -> None:
    """As `_run_worker`, in several processes. `ready` is called once all have loaded the model."""
    children = [_Child(replace(config, index=index)) for index in range(config.settings.workers)]
    # What each place's first worker loaded.
    loaded: dict[int, ModelSummary] = {}
    try:
        with _signals_setting(stop):
            while not stop.is_set():
                for index, child in enumerate(children):
                    started = len(loaded) == len(children)
                    message = child.poll()
                    if isinstance(message, InputError):
                        if not started and not stop.is_set():
                            raise message
                        log("worker_failed", "error", worker=index, cause=str(message))
                    elif message is not None:
                        log("worker_ready", worker=index, pid=child.process.pid)
                        loaded.setdefault(index, message)
                        if not started and len(loaded) == len(children):
                            ready(message)
                    elif started and child.needs_restart():
                        log("worker_died", "error", worker=index, status=child.process.exitcode)
                        # Its successor must serve the same model, whatever has become of the file.
                        children[index] = _Child(replace(config, index=index, digest=loaded[index].digest))
                time.sleep(TICK_SECONDS)
    finally:
        for child in children:
            child.process.terminate()
        for child in children:
            child.process.join(config.settings.connections.shutdown_seconds + 2)
            child.process.kill()


class _Child:
    """A worker's process, and the pipe on which it sends one message: that it serves, or why it cannot."""

    def __init__(self, config: WorkerConfig) -> None:
        self._started = time.monotonic()
        self._pipe, sending_end = _SPAWN.Pipe(duplex=False)
        self.process = _SPAWN.Process(target=_child_main, args=(config, sending_end))
        self.process.start()
        sending_end.close()

    def poll(self) -> ModelSummary | InputError | None:
        """Its message, if that has come since the last call."""
        if self._pipe.closed or not self._pipe.poll():
            return None
        with self._pipe:
            try:
                return self._pipe.recv()
            except EOFError:
                return InputError("A worker died while it loaded the model. Try --workers 1 to see why.")

    def needs_restart(self) -> bool:
        return not self.process.is_alive() and time.monotonic() > self._started + _RESTART_SECONDS


def _child_main(config: WorkerConfig, pipe: Connection) -> None:
    # Ctrl-C reaches the whole process group, and should not print a traceback for each worker.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    stop = threading.Event()

    def stop_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            stop.set()

    threading.Thread(target=stop_with_parent, daemon=True).start()
    log = JsonLog(config.index)
    try:
        _run_worker(config, log, pipe.send, stop)
    except InputError as error:
        pipe.send(error)
    finally:
        log.close()
