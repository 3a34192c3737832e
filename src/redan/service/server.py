"""Running the service: in this process, or in workers that are replaced when they die."""

import logging
import multiprocessing
import os
import secrets
import signal
import socket
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import Any

import uvicorn

from redan.core.errors import InputError, first_line
from redan.service.app import create_app
from redan.service.desk import TICK, Desk, Secret
from redan.service.gate import SHORTEST_KEY
from redan.service.listener import Protocol, listen
from redan.service.log import Log
from redan.service.metrics import WIDTH, Metrics
from redan.service.settings import ServiceSettings
from redan.service.shared import SECRET_VARIABLE, agreed_secret

# Seconds that requests in flight get at shutdown.
GRACE = 10
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SPAWN = multiprocessing.get_context("spawn")
Facts = dict[str, Any]


@dataclass(frozen=True)
class Post:
    """All that a worker is handed."""

    settings: ServiceSettings
    socket: socket.socket
    secret: Secret
    counts: Any
    number: int = 0
    digest: str | None = None


def serve(settings: ServiceSettings, announce: Callable[[Facts], None]) -> None:
    """Answer until SIGINT or SIGTERM. `announce` is told what is served, once it is."""
    _check_certificate(settings)
    secret, log = _secret(settings), Log()
    with listen(settings.host, settings.port) as listener:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http{'s' if settings.certificate else ''}://{host}:{listener.getsockname()[1]}"

        def ready(facts: Facts) -> None:
            log("started", url=url, pid=os.getpid(), **facts)
            announce({"url": url} | facts)

        post = Post(settings, listener, secret, _SPAWN.RawArray("d", settings.workers * WIDTH))
        try:
            (_work if settings.workers == 1 else _supervise)(post, log, ready)
            log("stopped")
        finally:
            log.close()


def _secret(settings: ServiceSettings) -> Secret:
    if given := os.environ.get(SECRET_VARIABLE):
        if len(given) < SHORTEST_KEY:
            raise InputError(
                f"{SECRET_VARIABLE} is too short. Give {SHORTEST_KEY} or more random characters."
            )
        return Secret(os.fsencode(given))
    return Secret(agreed_secret(settings.redis), True) if settings.redis else Secret(secrets.token_bytes(32))


def _check_certificate(settings: ServiceSettings) -> None:
    try:
        if settings.certificate:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.certificate, password="")
    except OSError as error:
        raise InputError(
            f"Cannot use {settings.certificate}: {first_line(error)}. Give one PEM file with the certificate "
            "and its unencrypted private key."
        ) from error


def web_server(desk: Desk) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(desk),
        http=Protocol,
        ws="none",
        lifespan="on",
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=GRACE,
        ssl_certfile=desk.settings.certificate,
        workers=1,
    )
    return uvicorn.Server(config)


def _work(post: Post, log: Log, ready: Callable[[Facts], None]) -> None:
    metrics = Metrics(post.counts, post.number, bool(post.settings.redis))
    desk = Desk(post.settings, post.secret, metrics, log, post.digest)
    server, engine = web_server(desk), desk.engine

    def stop(*_: Any) -> None:
        server.should_exit = True

    # uvicorn raises a signal again once it has shut down, which must not end the process as a failure.
    for number in _SIGNALS:
        signal.signal(number, stop)
    if parent := multiprocessing.parent_process():
        threading.Thread(target=lambda: stop(wait([parent.sentinel])), daemon=True).start()
    ready(
        {
            "model": engine.detector.description,
            "digest": engine.detector.digest,
            "features": len(engine.reader.names),
            "threshold": engine.threshold,
            "threshold_from": engine.origin,
            "guard": engine.guard and engine.guard.counters(),
            "notes": engine.detector.notes,
        }
    )
    server.run([post.socket])


def _worker(post: Post, report: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    log = Log(post.number)
    try:
        _work(post, log, report.send)
    except InputError as error:
        report.send(error)
    finally:
        log.close()


class _Worker:
    def __init__(self, post: Post) -> None:
        self.post, self.started, (self.report, theirs) = post, time.monotonic(), _SPAWN.Pipe(duplex=False)
        self.process = _SPAWN.Process(target=_worker, args=(post, theirs))
        self.process.start()
        theirs.close()

    def news(self) -> Facts | InputError | None:
        """What it has said since the last call: that it serves, or why it cannot."""
        if self.report.closed or not self.report.poll():
            return None
        with self.report:
            try:
                return self.report.recv()
            except EOFError:
                return InputError("A worker died while it loaded the model. Try --workers 1 to see why.")


def _supervise(post: Post, log: Log, ready: Callable[[Facts], None]) -> None:
    stopping = threading.Event()
    for kind in _SIGNALS:
        signal.signal(kind, lambda *_: stopping.set())
    workers = [_Worker(replace(post, number=number)) for number in range(post.settings.workers)]
    first: dict[int, Facts] = {}
    try:
        while not stopping.is_set():
            for number, worker in enumerate(workers):
                news, serving = worker.news(), len(first) == len(workers)
                if isinstance(news, InputError) and not serving and not stopping.is_set():
                    raise news
                if isinstance(news, InputError):
                    log("worker_failed", "error", worker=number, cause=str(news))
                elif news:
                    log("worker_ready", worker=number, pid=worker.process.pid)
                    if first.setdefault(number, news) and not serving and len(first) == len(workers):
                        ready(news)
                elif serving and not worker.process.is_alive() and time.monotonic() > worker.started + 5:
                    log("worker_died", "error", worker=number, status=worker.process.exitcode)
                    # Its successor must serve the same model, whatever has become of the file.
                    workers[number] = _Worker(replace(worker.post, digest=first[number]["digest"]))
            time.sleep(TICK)
    finally:
        for worker in workers:
            worker.process.terminate()
        for worker in workers:
            worker.process.join(GRACE + 2)
            worker.process.kill()
