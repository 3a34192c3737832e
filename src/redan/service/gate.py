"""Who may ask, and how much."""

import hashlib
import hmac
import ipaddress
import math
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from redan.core import limits
from redan.core.errors import InputError
from redan.service.refusal import Refusal

KEYS_VARIABLE, OPERATOR_VARIABLE = "REDAN_API_KEYS", "REDAN_OPERATOR_KEY"
SHORTEST_KEY = 16
# The client's name where there are no keys.
LOCAL = "local"
# A client may save up this many seconds of its rate.
BURST = 10
_NEW_KEY = "Make one with: openssl rand -hex 24"


@dataclass(frozen=True)
class Keys:
    """Only digests are kept. A client goes by the start of its key's digest, in logs and in Redis."""

    clients: tuple[bytes, ...] = field(default=(), repr=False)
    # The key that reads the guard's metrics. It is no client's.
    operator: bytes | None = field(default=None, repr=False)

    @classmethod
    def read(cls, path: Path | None = None) -> "Keys":
        """The keys of a file with one a line, and those of the environment."""
        listed = os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split()
        found = [_checked(key, f"A key in {KEYS_VARIABLE}") for key in listed]
        if path is not None:
            try:
                limits.KEYS_BYTES.check(path.stat().st_size, path)
                lines = map(str.strip, path.read_text("utf-8-sig", "replace").splitlines())
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror}. Give a file of API keys.") from error
            own = [_checked(k, f"{path}, line {n},") for n, k in enumerate(lines, 1) if k and k[0] != "#"]
            if not own:
                raise InputError(f"{path} holds no key. Write one a line. {_NEW_KEY}")
            found += own
        given = os.environ.get(OPERATOR_VARIABLE, "").strip()
        operator = _checked(given, OPERATOR_VARIABLE) if given else None
        if operator in found:
            raise InputError(
                f"{OPERATOR_VARIABLE} is a client's key, which would show it the guard. {_NEW_KEY}"
            )
        return cls(tuple(dict.fromkeys(found)), operator)

    @property
    def names(self) -> list[str]:
        return [*map(_name, self.clients)] or [LOCAL]

    def client(self, headers: Mapping[bytes, bytes]) -> str:
        """The name of the client that sent these headers."""
        if not self.clients:
            # A web page can reach loopback through its visitor's browser, but cannot hide where it is from.
            if not (_local(b"//" + headers.get(b"host", b"localhost")) and _local(headers.get(b"origin"))):
                raise Refusal(403, "Without API keys the service answers only as localhost. Set --api-keys.")
            return LOCAL
        digest = _presented(headers)
        # Every key is compared, each in constant time.
        if not [known for known in self.clients if hmac.compare_digest(known, digest)]:
            raise Refusal(401, "The API key is missing or wrong. Send it as: Authorization: Bearer KEY")
        return _name(digest)

    def is_operator(self, headers: Mapping[bytes, bytes]) -> bool:
        return self.operator is not None and hmac.compare_digest(self.operator, _presented(headers))


def _name(digest: bytes) -> str:
    return digest[:6].hex()


def _checked(key: str, where: str) -> bytes:
    if len(key) < SHORTEST_KEY or not re.fullmatch(r"[!-~]+", key):
        raise InputError(
            f"{where} is not a key of {SHORTEST_KEY} or more characters with no space. {_NEW_KEY}"
        )
    return hashlib.sha256(key.encode()).digest()


def _presented(headers: Mapping[bytes, bytes]) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    key = token if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
    return hashlib.sha256(key.strip()).digest()


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=16)
def _local(url: bytes | None) -> bool:
    try:
        return url is None or is_loopback(urlsplit(url.decode("latin-1")).hostname or "")
    except ValueError:
        return False


class Allowance:
    """A bucket of rows for each client, which fills at `rate` a second. With no rate there is no limit."""

    def __init__(self, rate: float | None, clients: Iterable[str]) -> None:
        self.rate, self.size = rate or 0, max(1, BURST * (rate or 0))
        self._buckets = dict.fromkeys(clients, (self.size, time.monotonic()))
        self._unreported: Counter[str] = Counter()
        self._lock = threading.Lock()

    def spend(self, client: str, rows: int, paid: int = 0) -> None:
        """Take `rows`, of which `paid` have been taken already, or refuse."""
        if not self.rate or rows <= paid:
            return
        with self._lock:
            if (short := rows - paid - self._take(client, 0)) > 0:
                detail = (
                    f"This client has used its {self.rate:g} rows a second. Wait for Retry-After seconds."
                )
                raise Refusal(429, detail, math.ceil((short + paid) / self.rate))
            self._take(client, rows - paid)
            self._unreported[client] += rows - paid

    def report(self) -> dict[str, int]:
        """What clients have spent here since the last call."""
        with self._lock:
            spent, self._unreported = self._unreported, Counter()
        return dict(spent)

    def debit(self, spent: Mapping[str, int]) -> None:
        """Count what clients have spent elsewhere. A bucket that is overdrawn takes longer to fill."""
        with self._lock:
            for client in spent.keys() & self._buckets.keys():
                self._take(client, spent[client])

    def _take(self, client: str, rows: int) -> float:
        (left, then), now = self._buckets[client], time.monotonic()
        left = min(self.size, left + (now - then) * self.rate) - rows
        self._buckets[client] = left, now
        return left
