"""Authentication: API keys, or a check that the request is local where there are none."""

import hashlib
import hmac
import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from redan.core import limits
from redan.core.errors import InputError
from redan.service.refusal import Refusal

KEYS_VARIABLE = "REDAN_API_KEYS"
OPERATOR_VARIABLE = "REDAN_OPERATOR_KEY"
SHORTEST_KEY = 16
# The one client's name where there are no keys.
LOCAL_CLIENT = "local"
_NEW_KEY = "Make one with: openssl rand -hex 24"


@dataclass(frozen=True)
class ApiKeys:
    """The SHA-256 digests of the keys. Logs and Redis name a client by the start of its key's digest."""

    clients: tuple[bytes, ...] = field(default=(), repr=False)
    # The key that gets scores and reads the guard's metrics. It is no client's.
    operator: bytes | None = field(default=None, repr=False)

    @classmethod
    def read(cls, path: Path | None = None) -> "ApiKeys":
        """The keys of the environment, and those of the file at `path`, which has one a line."""
        listed = os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split()
        clients = [_digest_of_valid(key, f"A key in {KEYS_VARIABLE}") for key in listed]
        if path is not None:
            clients += _read_key_file(path)
        given = os.environ.get(OPERATOR_VARIABLE, "").strip()
        operator = _digest_of_valid(given, OPERATOR_VARIABLE) if given else None
        if operator in clients:
            raise InputError(
                f"{OPERATOR_VARIABLE} is a client's key, which would show it the guard. {_NEW_KEY}"
            )
        return cls(tuple(dict.fromkeys(clients)), operator)

    @property
    def client_names(self) -> list[str]:
        """Every name that `authenticate` can return."""
        return [_client_name(digest) for digest in self.clients] or [LOCAL_CLIENT]

    def authenticate(self, headers: Mapping[bytes, bytes]) -> str:
        """The name of the client that sent these `headers`. Raises a Refusal for a stranger."""
        if not self.clients:
            # A web page can reach loopback through its visitor's browser, but cannot hide where it is from.
            host = b"//" + headers.get(b"host", b"localhost")
            if not (_is_local_url(host) and _is_local_url(headers.get(b"origin"))):
                raise Refusal(403, "Without API keys the service answers only as localhost. Set --api-keys.")
            return LOCAL_CLIENT
        digest = _presented_digest(headers)
        # Every key is compared, each in constant time.
        matches = [hmac.compare_digest(known, digest) for known in self.clients]
        if not any(matches):
            raise Refusal(401, "The API key is missing or wrong. Send it as: Authorization: Bearer KEY")
        return _client_name(digest)

    def is_operator(self, headers: Mapping[bytes, bytes]) -> bool:
        return self.operator is not None and hmac.compare_digest(self.operator, _presented_digest(headers))


def is_loopback(host: str) -> bool:
    """Whether `host`, a name or an address, can be reached only from this machine."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _read_key_file(path: Path) -> list[bytes]:
    try:
        limits.KEYS_BYTES.check(path.stat().st_size, path)
        lines = [line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines()]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a file of API keys.") from error
    digests = [
        _digest_of_valid(line, f"{path}, line {number},")
        for number, line in enumerate(lines, 1)
        if line and not line.startswith("#")
    ]
    if not digests:
        raise InputError(f"{path} holds no key. Write one a line. {_NEW_KEY}")
    return digests


def _client_name(digest: bytes) -> str:
    return digest[:6].hex()


def _digest_of_valid(key: str, where: str) -> bytes:
    if len(key) < SHORTEST_KEY or not re.fullmatch(r"[!-~]+", key):
        raise InputError(
            f"{where} is not a key of {SHORTEST_KEY} or more characters with no space. {_NEW_KEY}"
        )
    return hashlib.sha256(key.encode()).digest()


def _presented_digest(headers: Mapping[bytes, bytes]) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    key = token if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
    return hashlib.sha256(key.strip()).digest()


@lru_cache(maxsize=16)
def _is_local_url(url: bytes | None) -> bool:
    try:
        return url is None or is_loopback(urlsplit(url.decode("latin-1")).hostname or "")
    except ValueError:
        return False
