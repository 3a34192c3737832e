"""The listening socket and the uvicorn server, with the limits on a connection that uvicorn lacks.

This is the only module that imports uvicorn. It subclasses `HttpToolsProtocol`, which uvicorn does not
promise to keep: hence the upper bound in pyproject.toml, and tests/service/test_listener.py.
"""

import asyncio
import logging
import math
import socket

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from redan.core.errors import InputError
from redan.service.settings import ConnectionLimits, ServiceSettings


def listen(host: str, port: int) -> socket.socket:
    """A socket that listens on `host` and `port`, for all workers to accept from."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise InputError(
            f"Cannot listen on {host}, port {port}: {cause}. Give another --port or --host."
        ) from error


def web_server(app: ASGIApp, settings: ServiceSettings) -> uvicorn.Server:
    """A server of `app`, with the certificate and limits of `settings`. Setting `should_exit` stops it."""

    class ConfiguredProtocol(_LimitedProtocol):
        limits = settings.connections

    config = uvicorn.Config(
        app,
        http=ConfiguredProtocol,
        ws="none",
        lifespan="on",
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=math.ceil(settings.connections.shutdown_seconds),
        ssl_certfile=settings.certificate,
        workers=1,
    )
    return uvicorn.Server(config)


class _LimitedProtocol(HttpToolsProtocol):
    """Hangs up on headers that do not end, a request that is too slow, and a connection too many."""

    limits: ConnectionLimits
    # Bytes that have come since the last piece of a body, or the end of the headers or of a request.
    _header_bytes = 0
    # Whether the latest data ended a request.
    _request_complete = False
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_deadline()
        if len(self.connections) > self.limits.max_connections:
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        self._request_complete = False
        super().data_received(data)
        if self._header_bytes > self.limits.max_header_bytes:
            self.transport.close()
        # While a whole request is being answered, it is not the client who takes the time.
        elif not (self._request_complete and self.cycle and not self.cycle.response_complete):
            self._start_deadline()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        self._request_complete = True
        self._cancel_deadline()
        super().on_message_complete()

    def _start_deadline(self) -> None:
        if self._deadline is None:
            self._deadline = self.loop.call_later(self.limits.request_seconds, self.transport.close)

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
