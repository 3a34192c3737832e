"""What several workers share through Redis: the guard's events, the clients' spending, and a secret.

Each worker keeps its whole state itself, and appends its changes to Redis streams that the others read. So a
worker goes on without Redis, and refills it with a snapshot if it comes back empty. A snapshot also replaces
old events from time to time, which bounds the stream. Nothing that is read from Redis is ever unpickled.
"""

import secrets
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, TypeAlias, cast

import msgspec

from redan.core.errors import InputError, first_line, require
from redan.service.log import Log
from redan.service.rate_limit import TokenBuckets
from redan.stateful import Guard

if TYPE_CHECKING:
    from redis import Redis
    from redis.client import Pipeline
    from redis.typing import KeyT, StreamIdT

SECRET_VARIABLE = "REDAN_SECRET"
_SECRET_KEY = b"redan:secret"
_SPENDING_STREAM = b"redan:spent"
# Bytes that a stream's entry costs beside its event, so that small ones too are bounded in number.
_ENTRY_OVERHEAD = 100
# Bytes of events, for each row of the guard's `memory`, between snapshots. It is a little over a snapshot.
_BYTES_PER_ROW = 256
# Entries that one XREAD takes from a stream.
_PAGE = 256
# Seconds of silence after which a worker goes on alone.
_TIMEOUT = 1.0
# Options of a URL that set the form of replies for the program that reads them. They suit other programs
# that share the URL, and are ignored here, where replies are raw bytes in RESP2.
_REPLY_OPTIONS = ("protocol", "decode_responses", "legacy_responses", "encoding", "encoding_errors")

_Fields: TypeAlias = dict[bytes, bytes]
# A reply to XREAD: each stream's name, with its entries' IDs and fields.
_StreamPages: TypeAlias = list[tuple[bytes, list[tuple[bytes, _Fields]]]]
_Spending = dict[str, Annotated[int, msgspec.Meta(ge=0, le=2**32)]]


def connect(url: str) -> "Redis":
    """A client of the Redis at `url`. It connects when first used, and fails at once without retrying."""
    redis = require("redis", "--redis")
    from redis.backoff import NoBackoff
    from redis.connection import parse_url
    from redis.retry import Retry

    try:
        given = {name: value for name, value in parse_url(url).items() if name not in _REPLY_OPTIONS}
        timeouts = {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT}
        pool = redis.ConnectionPool(**timeouts | given, retry=Retry(NoBackoff(), 0), protocol=2)
        # This opens no socket, but finds an option that redis-py does not have.
        pool.connection_class(**pool.connection_kwargs)
    except (ValueError, TypeError, redis.RedisError) as error:
        # The address may hold a password, so it is not repeated.
        raise InputError(
            "--redis is not a Redis address, or has an option that redis-py does not take. "
            "Give one like redis://127.0.0.1:6379/0."
        ) from error
    return redis.Redis.from_pool(pool)


def agreed_secret(url: str) -> bytes:
    """The secret that the Redis at `url` holds, which the first service to ask makes up."""
    with connect(url) as client:
        from redis import RedisError

        try:
            return client.pipeline().setnx(_SECRET_KEY, secrets.token_bytes(32)).get(_SECRET_KEY).execute()[1]
        except (RedisError, OSError) as error:
            raise InputError(
                f"Cannot use --redis: {first_line(error)}. Check the address, or set {SECRET_VARIABLE} to "
                "start without it."
            ) from error


class RedisLink:
    """One worker's connection to the others that have the same `namespace`.

    `secret`, if given, is put back whenever Redis has lost it.
    """

    def __init__(
        self,
        url: str,
        *,
        namespace: str,
        guard: Guard | None,
        buckets: TokenBuckets,
        secret: bytes | None,
        log: Log,
    ) -> None:
        # Whether the latest exchange worked. None before the first.
        self.up: bool | None = None
        self._redis = connect(url)
        self._guard = guard
        self._buckets = buckets
        self._secret = secret
        self._log = log
        self._event_stream = f"redan:{namespace}:events".encode()
        # Holds a random value, whose change shows that Redis has lost its data.
        self._epoch_key = f"redan:{namespace}:epoch".encode()
        # Counts the bytes of events that all workers have written.
        self._written_key = f"redan:{namespace}:written".encode()
        self._worker_id = secrets.token_bytes(8)
        self._epoch: bytes | None = None
        # The ID of the last entry that was read from each stream.
        self._cursors: dict[KeyT, StreamIdT] = {}
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._snapshot_interval = _BYTES_PER_ROW
        if guard:
            guard.publish = self._queue
            histories = len(buckets) if guard.settings.block == "client" else 1
            self._snapshot_interval *= guard.settings.memory * histories

    def reachable(self) -> bool:
        """Whether Redis answers. Safe to call beside `sync`, so that a dead address holds up no request."""
        from redis import RedisError

        with suppress(RedisError, OSError):
            return bool(self._redis.ping())
        return False

    def sync(self) -> None:
        """Send this worker's changes, and take in all of the others'."""
        from redis import RedisError

        try:
            while not self._exchange():
                self._join()
        except (RedisError, OSError) as error:
            if self.up is not False:
                self._log("redis_lost", "warning", cause=first_line(error), effect="using local state")
            self.up = False
        else:
            if self.up is False:
                self._log("redis_back")
            self.up = True

    def _queue(self, event: bytes) -> None:
        self._unsent.append(event)
        self._unsent_bytes += len(event) + _ENTRY_OVERHEAD
        if self._unsent_bytes > self._snapshot_interval and not self.up:
            # The outage is a long one. Forgetting the epoch makes its end send a snapshot instead.
            self._clear_queue()
            self._epoch = None

    def _clear_queue(self) -> None:
        self._unsent = []
        self._unsent_bytes = 0

    def _exchange(self) -> bool:
        """Write and read in one round trip. Returns False, having absorbed nothing, if the epoch is new."""
        sent_bytes = self._unsent_bytes
        pipe = self._redis.pipeline(transaction=False)
        pipe.get(self._epoch_key)
        pipe.incrby(self._written_key, sent_bytes)
        for event in self._unsent:
            pipe.xadd(self._event_stream, {b"from": self._worker_id, b"event": event})
        spent = self._buckets.report()
        if spent and self.up:
            rows = msgspec.json.encode(spent)
            pipe.xadd(_SPENDING_STREAM, {b"from": self._worker_id, b"rows": rows}, maxlen=4 * _PAGE)
        pipe.xread(self._cursors or {_SPENDING_STREAM: "$"}, _PAGE)
        epoch, written, *_, pages = pipe.execute()
        self._clear_queue()
        if epoch is None or epoch != self._epoch:
            return False
        self._absorb(pages)
        # Exactly one worker's events cross each multiple of the interval, and it writes the snapshot.
        if written // self._snapshot_interval > (written - sent_bytes) // self._snapshot_interval:
            pipe = self._snapshot_transaction()
            pipe.xtrim(self._event_stream, minid=self._cursors[self._event_stream], approximate=False)
            pipe.execute()
        return True

    def _absorb(self, pages: _StreamPages) -> None:
        """Take in these pages and all that follow, at one go, since a snapshot must be absorbed whole."""
        cursors = dict(self._cursors)
        news: dict[KeyT, list[_Fields]] = {stream: [] for stream in cursors}
        while pages:
            for stream, entries in pages:
                cursors[stream] = entries[-1][0]
                news[stream] += [fields for _, fields in entries if fields.get(b"from") != self._worker_id]
            if all(len(entries) < _PAGE for _, entries in pages):
                break
            pages = cast(_StreamPages, self._redis.xread(cursors, _PAGE))
        self._cursors = cursors
        if self._guard:
            self._guard.absorb(*(fields.get(b"event", b"") for fields in news[self._event_stream]))
        # A worker that has just started, or been cut off, does not charge old spending as if it were new.
        if self.up:
            for fields in news[_SPENDING_STREAM]:
                with suppress(msgspec.DecodeError, UnicodeError):
                    self._buckets.debit(msgspec.json.decode(fields.get(b"rows", b""), type=_Spending))

    def _join(self) -> None:
        """Give Redis all that this worker knows, adopt its epoch, and read its streams from the start."""
        pipe = self._snapshot_transaction()
        if self._secret:
            pipe.setnx(_SECRET_KEY, self._secret)
        pipe.setnx(self._epoch_key, secrets.token_bytes(8))
        pipe.get(self._epoch_key)
        self._epoch = pipe.execute()[-1]
        self._cursors = {self._event_stream: b"0", _SPENDING_STREAM: b"0"}

    def _snapshot_transaction(self) -> "Pipeline":
        pipe = self._redis.pipeline(transaction=True)
        for event in self._guard.snapshot() if self._guard else ():
            pipe.xadd(self._event_stream, {b"from": self._worker_id, b"event": event})
        return pipe
