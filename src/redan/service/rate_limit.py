"""Rate limiting by a token bucket for each client, where a token pays for one row."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping

from redan.service.refusal import Refusal

# A bucket holds this many seconds' worth of tokens.
BURST_SECONDS = 10


class TokenBuckets:
    """A bucket for each of `clients`, which gains `rate` tokens per second. No rate means no limit."""

    def __init__(self, rate: float | None, clients: Iterable[str]) -> None:
        self._rate = rate or 0
        self._capacity = max(1, BURST_SECONDS * self._rate)
        # Each client's tokens, and the time at which they were counted.
        self._buckets = dict.fromkeys(clients, (self._capacity, time.monotonic()))
        self._unreported: Counter[str] = Counter()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._buckets)

    def spend(self, client: str, rows: int, paid: int = 0) -> None:
        """Charge `client` for `rows`, of which `paid` are charged already, or raise a Refusal."""
        due = rows - paid
        if not self._rate or due <= 0:
            return
        with self._lock:
            shortfall = due - self._take(client, 0)
            if shortfall > 0:
                raise Refusal(
                    429,
                    f"This client has used its {self._rate:g} rows per second. Wait for Retry-After seconds.",
                    retry_after=math.ceil((shortfall + paid) / self._rate),
                )
            self._take(client, due)
            self._unreported[client] += due

    def report(self) -> dict[str, int]:
        """What each client has spent on this worker since the last call."""
        with self._lock:
            spent = dict(self._unreported)
            self._unreported.clear()
        return spent

    def debit(self, spent: Mapping[str, int]) -> None:
        """Charge what clients have `spent` on other workers. An overdrawn bucket takes longer to fill."""
        with self._lock:
            for client in spent.keys() & self._buckets.keys():
                self._take(client, spent[client])

    def _take(self, client: str, count: int) -> float:
        """Refill the bucket for the time that has passed, take `count` tokens, and return what is left."""
        tokens, counted_at = self._buckets[client]
        now = time.monotonic()
        tokens = min(self._capacity, tokens + (now - counted_at) * self._rate) - count
        self._buckets[client] = tokens, now
        return tokens
