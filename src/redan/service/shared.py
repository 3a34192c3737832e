"""What several workers share through Redis: the guard's events, the clients' spending, and a secret.

Each worker keeps its whole state itself, and Redis only carries the news. So a worker goes on without
Redis, and refills it if it comes back empty. Nothing that is read from it is ever unpickled.
"""

import secrets
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from redan.core.errors import InputError, first_line, require
from redan.service.gate import Allowance
from redan.service.log import Log
from redan.stateful import Guard

SECRET_VARIABLE = "REDAN_SECRET"
_SECRET, _SPENT = b"redan:secret", b"redan:spent"
# What an entry costs beside its event, so that small ones too are bounded in number.
_OVERHEAD = 100
_PAGE = 256
_TIMEOUT = 1.0
_Spent = dict[str, Annotated[int, msgspec.Meta(ge=0, le=2**32)]]


def connect(url: str) -> Any:
    """A client that connects when first used, and fails at once in place of trying again."""
    redis = require("redis", "--redis")
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    patience = {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT}
    try:
        return redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), protocol=2, **patience)
    except ValueError as error:
        # The address may hold a password, so it is not repeated.
        raise InputError("--redis is not a Redis address. Give one like redis://127.0.0.1:6379/0.") from error


def agreed_secret(url: str) -> bytes:
    """The secret that Redis holds, which the first service to ask makes up."""
    with connect(url) as client:
        from redis import RedisError

        try:
            return client.pipeline().setnx(_SECRET, secrets.token_bytes(32)).get(_SECRET).execute()[1]
        except (RedisError, OSError) as error:
            raise InputError(
                f"Cannot use --redis: {first_line(error)}. Check the address, or set {SECRET_VARIABLE} to "
                "start without it."
            ) from error


class Shared:
    """One worker's link. `secret`, if given, is put back whenever Redis has lost it."""

    def __init__(
        self, url: str, name: str, guard: Guard | None, allowance: Allowance, secret: bytes | None, log: Log
    ) -> None:
        # None until the first attempt.
        self.up: bool | None = None
        self._redis, self._allowance, self._secret, self._log = connect(url), allowance, secret, log
        self._events, self._epoch_key, self._written = (
            f"redan:{name}:{part}".encode() for part in ("events", "epoch", "written")
        )
        self._me, self._guard, self._epoch = secrets.token_bytes(8), guard, None
        self._cursors: dict[bytes, Any] = {}
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        # After this many bytes of events, a snapshot replaces them. It is about the size of one.
        self._span = 256 * (guard.settings.memory if guard else 1)
        if guard:
            guard.publish = self._tell

    def reachable(self) -> bool:
        """Safe to call beside `sync`, so that a dead address holds up no request."""
        from redis import RedisError

        with suppress(RedisError, OSError):
            return bool(self._redis.ping())
        return False

    def sync(self) -> None:
        """Send this worker's news, and take in all of the others'."""
        from redis import RedisError

        try:
            while self._exchange():
                pass
        except (RedisError, OSError) as error:
            if self.up is not False:
                self._log("redis_lost", "warning", cause=first_line(error), effect="using local state")
            self.up = False
        else:
            if self.up is False:
                self._log("redis_back")
            self.up = True

    def _tell(self, event: bytes) -> None:
        self._unsent.append(event)
        self._unsent_bytes += len(event) + _OVERHEAD
        if self._unsent_bytes > self._span and not self.up:
            # The outage is a long one, and its end is treated as the start of an empty Redis.
            self._unsent, self._unsent_bytes, self._epoch = [], 0, None

    def _exchange(self) -> bool:
        """One round trip. Returns whether Redis is new to this worker, which takes another."""
        pipe, added = self._redis.pipeline(transaction=False), self._unsent_bytes
        pipe.get(self._epoch_key).incrby(self._written, added)
        for event in self._unsent:
            pipe.xadd(self._events, {b"from": self._me, b"event": event})
        if (spent := self._allowance.report()) and self.up:
            pipe.xadd(_SPENT, {b"from": self._me, b"rows": msgspec.json.encode(spent)}, maxlen=4 * _PAGE)
        epoch, written, *_, streams = pipe.xread(self._cursors or {_SPENT: "$"}, _PAGE).execute()
        self._unsent, self._unsent_bytes = [], 0
        if epoch is None or epoch != self._epoch:
            self._join()
            return True
        self._read(streams)
        if written // self._span > (written - added) // self._span:
            # Exactly one worker's events cross each mark. A worker that lags gets the snapshot instead.
            self._snapshot().xtrim(
                self._events, minid=self._cursors[self._events], approximate=False
            ).execute()
        return False

    def _read(self, streams: Any) -> None:
        """These entries and all that follow them, at one go, since a snapshot must be absorbed whole."""
        cursors, news = dict(self._cursors), {stream: list[Any]() for stream in self._cursors}
        while streams:
            for stream, entries in streams:
                cursors[stream] = entries[-1][0]
                news[stream] += [fields for _, fields in entries if fields.get(b"from") != self._me]
            streams = any(len(entries) == _PAGE for _, entries in streams) and self._redis.xread(
                cursors, _PAGE
            )
        self._cursors = cursors
        if self._guard:
            self._guard.absorb(*(fields.get(b"event", b"") for fields in news[self._events]))
        # A worker that has just started, or been cut off, does not charge old spending as if it were new.
        for fields in news[_SPENT] if self.up else ():
            with suppress(msgspec.DecodeError, UnicodeError):
                self._allowance.debit(msgspec.json.decode(fields.get(b"rows", b""), type=_Spent))

    def _join(self) -> None:
        """Give Redis all that this worker knows, and start reading from the beginning."""
        pipe = self._snapshot()
        if self._secret:
            pipe.setnx(_SECRET, self._secret)
        self._epoch = pipe.setnx(self._epoch_key, secrets.token_bytes(8)).get(self._epoch_key).execute()[-1]
        self._cursors = {self._events: 0, _SPENT: 0}

    def _snapshot(self) -> Any:
        pipe = self._redis.pipeline(transaction=True)
        for event in self._guard.snapshot() if self._guard else ():
            pipe.xadd(self._events, {b"from": self._me, b"event": event})
        return pipe
