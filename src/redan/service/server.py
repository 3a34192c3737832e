"""Starting the service: its secret, its socket, and one worker in this process or several in others."""

import os
import secrets
import ssl
import threading
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from redan.core.errors import InputError, first_line
from redan.service.auth import SHORTEST_KEY
from redan.service.listener import listen
from redan.service.log import JsonLog
from redan.service.metrics import shared_table
from redan.service.process import WorkerConfig, run_worker
from redan.service.redis_link import SECRET_VARIABLE, agreed_secret
from redan.service.served_model import ModelSummary
from redan.service.settings import ServiceSettings
from redan.service.supervisor import supervise
from redan.service.worker import SharedSecret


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

        run = run_worker if settings.workers == 1 else supervise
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
