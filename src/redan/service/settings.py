"""The options of `redan serve`, and their validation."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field

from redan.core.errors import InputError
from redan.core.validation import validate_fields
from redan.data import Labels
from redan.models.detector import Options
from redan.service.auth import KEYS_VARIABLE, ApiKeys, is_loopback
from redan.service.rate_limit import BURST_SECONDS
from redan.stateful import GuardSettings

# Rows per second for each key, unless the user sets another rate.
DEFAULT_RATE_WITH_KEYS = 1000.0


@dataclass(frozen=True, kw_only=True)
class ConnectionLimits:
    """What a worker allows its connections, so that slow or endless ones cannot exhaust it."""

    max_connections: int = 1000
    max_header_bytes: int = 32 * 2**10
    # The time that a client may take to send a request.
    request_seconds: float = 30
    # The time that requests in flight get at shutdown.
    shutdown_seconds: float = 10


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    """All that a worker needs in order to start. `redan.serve` documents the options."""

    model: Path
    options: Options = field(default_factory=Options)
    data: Path | None = None
    known_bad: tuple[Path, ...] = ()
    # How `data` and `known_bad` are read.
    labels: Labels = field(default_factory=Labels)
    # None serves the bare model.
    guard: GuardSettings | None = field(default_factory=GuardSettings)
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535, description="a port, or 0 for any free one")] = 8000
    certificate: Path | None = None
    keys: ApiKeys = field(default_factory=ApiKeys)
    # Rows per second for each client, or 0 for no limit. None is replaced by the default.
    rate: Annotated[float | None, Field(ge=0, le=1e9, description="rows per second, or 0 for no limit")] = (
        None
    )
    max_rows: Annotated[int, Field(ge=1, description="a number of rows, 1 or more")] = 10_000
    max_bytes: Annotated[int, Field(ge=1, description="a number of bytes, 1 or more")] = 4 * 2**20
    connections: ConnectionLimits = ConnectionLimits()
    workers: Annotated[int, Field(ge=1, le=256, description="a number from 1 to 256")] = 1
    redis: str | None = field(default=None, repr=False)
    # Seconds between checks of the model's integrity.
    check_every: Annotated[float, Field(ge=0.01, le=1e9, description="a positive number of seconds")] = 5.0

    def __post_init__(self) -> None:
        validate_fields(self)
        if not is_loopback(self.host) and not self.keys.clients:
            raise InputError(
                f"--host {self.host!r} can be reached from other machines, so it needs API keys. "
                f"Give --api-keys FILE or set {KEYS_VARIABLE}, or leave --host out."
            )
        if self.rate is None:
            object.__setattr__(self, "rate", DEFAULT_RATE_WITH_KEYS if self.keys.clients else 0.0)
        if self.known_bad and not self.guard:
            raise InputError("--known-bad rows are kept by the guard. Leave the guard on.")
        if self.workers > 1 and not self.redis and (self.guard or self.rate):
            raise InputError(
                "Several workers would each see only a part of a client's queries. Give --redis URL, "
                "through which they share the guard's memory and the rates."
            )

    @property
    def rows_per_request(self) -> int:
        """The most rows in one request, which cannot exceed what a client's token bucket holds."""
        if not self.rate:
            return self.max_rows
        return min(self.max_rows, max(1, int(BURST_SECONDS * self.rate)))
