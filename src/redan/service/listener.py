"""The socket, and the bounds on a connection that uvicorn's fast parser lacks."""

import asyncio
import socket
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from redan.core.errors import InputError

MOST_CONNECTIONS = 1000
HEAD_BYTES = 32 * 2**10
# Seconds that a client may take to send a request.
PATIENCE = 30


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise InputError(
            f"Cannot listen on {host}, port {port}: {cause}. Give another --port or --host."
        ) from error


class Protocol(HttpToolsProtocol):
    """Hangs up on headers that do not end, a request that is too slow, and a connection too many."""

    # Bytes that have come since the last piece of a body, or the end of a head or request.
    _overhead = 0
    _patience: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._patience = self.loop.call_later(PATIENCE, transport.close)
        if len(self.connections) > MOST_CONNECTIONS:
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._relax()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._overhead, self._whole = self._overhead + len(data), False
        super().data_received(data)
        if self._overhead > HEAD_BYTES:
            self.transport.close()
        # While a whole request is being answered, it is not the client who takes the time.
        elif not (self._whole and self.cycle and not self.cycle.response_complete):
            self._patience = self._patience or self.loop.call_later(PATIENCE, self.transport.close)

    def on_headers_complete(self) -> None:
        self._overhead = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._overhead = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._overhead, self._whole = 0, True
        self._relax()
        super().on_message_complete()

    def _relax(self) -> None:
        if self._patience:
            self._patience.cancel()
            self._patience = None
