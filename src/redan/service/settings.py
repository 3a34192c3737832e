"""The options of `redan serve`, checked."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from redan.core.errors import InputError
from redan.data import Labels
from redan.models.detector import Options
from redan.service.gate import BURST, KEYS_VARIABLE, Keys, is_loopback
from redan.stateful import GuardSettings

# Rows a second for each key, unless the user sets another rate.
KEYED_RATE = 1000.0


@dataclass(frozen=True)
class ServiceSettings:
    model: Path
    options: Options = field(default_factory=Options)
    threshold: float | None = None
    # Rows like those to come, which tell the features' names and kinds.
    data: Path | None = None
    known_bad: tuple[Path, ...] = ()
    labels: Labels = field(default_factory=Labels)
    # None serves the bare model.
    guard: GuardSettings | None = field(default_factory=GuardSettings)
    host: str = "127.0.0.1"
    port: int = 8000
    certificate: Path | None = None
    keys: Keys = field(default_factory=Keys)
    # Rows a second for each client; 0 for no limit.
    rate: float | None = None
    max_rows: int = 10_000
    max_bytes: int = 4 * 2**20
    workers: int = 1
    redis: str | None = field(default=None, repr=False)
    # Seconds between checks of the model's integrity.
    check_every: float = 5.0

    def __post_init__(self) -> None:
        if not is_loopback(self.host) and not self.keys.clients:
            raise InputError(
                f"--host {self.host!r} can be reached from other machines, so it needs API keys. "
                f"Give --api-keys FILE or set {KEYS_VARIABLE}, or leave --host out."
            )
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise InputError(f"--threshold is {self.threshold}. Give a finite score.")
        if self.rate is None:
            object.__setattr__(self, "rate", KEYED_RATE if self.keys.clients else 0.0)
        elif not 0 <= self.rate <= 1e9:
            raise InputError(f"--rate is {self.rate}. Give a number of rows a second, or 0 for no limit.")
        if not 0.01 <= self.check_every <= 1e9:
            raise InputError(f"--check-every is {self.check_every}. Give a positive number of seconds.")
        if self.known_bad and not self.guard:
            raise InputError("--known-bad rows are kept by the guard. Leave out --no-guard.")
        if self.workers > 1 and not self.redis and (self.guard or self.rate):
            raise InputError(
                "Several workers would each see only a part of a client's queries. Give --redis URL, "
                "through which they share the guard's memory and the rates."
            )

    @property
    def most_rows(self) -> int:
        """In one request, which cannot have more than a client can save up."""
        return min(self.max_rows, max(1, int(BURST * self.rate))) if self.rate else self.max_rows
