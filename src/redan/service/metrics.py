"""Prometheus metrics, kept in shared memory so that any worker can report the sum of all.

There are two views. An attacker who saw a count of flags or alerts rise would learn which verdict was the
guard's, so a client's view has nothing that moves with a verdict. The operator's has everything.
"""

import ctypes
import multiprocessing
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from redan.core.arrays import Floats

_STATUSES = (200, 400, 401, 403, 413, 422, 429, 500, 503)
# The upper ends of the buckets of the histogram of a request's seconds.
_BUCKET_ENDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, np.inf)
_PUBLIC_COUNTERS = {
    "rows": "Rows answered.",
    "unseen_values": "Text cells with a value that the model never saw.",
    "integrity_checks": "Checks of the model's integrity.",
    "integrity_repairs": "Flipped bits of the model that were repaired.",
    "integrity_failures": "Checks that found the model damaged beyond repair.",
}
GUARD_COUNTERS = {
    "suspected": "Rows that the guard suspected and the model passes.",
    "repeats": "Rows that the guard had seen before.",
    "absorbed": "Rows learnt from other workers.",
    "refused": "Events from Redis that were malformed, or made with another secret.",
    "forgotten": "Rows pushed out of the guard's memory.",
}
GUARD_GAUGES = {"remembered": "Rows in the guard's memory.", "preloaded": "Known-bad rows."}

# The shared memory is a table with a row for each worker, and these columns.
_SERIES = (
    *_STATUSES,
    *_BUCKET_ENDS,
    "seconds",
    "flagged",
    "redis_up",
    *_PUBLIC_COUNTERS,
    *GUARD_COUNTERS,
    *GUARD_GAUGES,
)
_COLUMN = {series: column for column, series in enumerate(_SERIES)}
_BUCKETS = slice(len(_STATUSES), len(_STATUSES) + len(_BUCKET_ENDS))

SharedTable: TypeAlias = "ctypes.Array[ctypes.c_double]"


def shared_table(workers: int) -> SharedTable:
    """The memory for this many `workers`. It outlives them, so totals keep rising across a restart."""
    return multiprocessing.get_context("spawn").RawArray(ctypes.c_double, workers * len(_SERIES))


class ServiceMetrics:
    """Writes the row of `worker` in `table`, and reads all rows. `redis` says whether Redis is in use."""

    def __init__(self, table: SharedTable, worker: int, redis: bool) -> None:
        self._table = np.frombuffer(memoryview(table)).reshape(-1, len(_SERIES))
        # A memoryview is quicker than an array for one number at a time.
        self._own = self._table[worker].data
        self._redis = redis

    def add(self, series: str, amount: float = 1) -> None:
        self._own[_COLUMN[series]] += amount

    def set(self, series: str, value: float) -> None:
        self._own[_COLUMN[series]] = value

    def count_request(self, status: int, seconds: float) -> None:
        self._own[_COLUMN[status]] += 1
        self._own[_BUCKETS.start + bisect_left(_BUCKET_ENDS, seconds)] += 1
        self.add("seconds", seconds)

    def text(self, operator: bool) -> bytes:
        """The view of a client, or of the `operator`, in Prometheus's text format."""
        families = list(self._public())
        if operator:
            families += self._private()
        registry = CollectorRegistry()
        registry.register(_FixedCollector(families))
        return generate_latest(registry)

    def _by_worker(self, series: str | int) -> Floats:
        return self._table[:, _COLUMN[series]]

    def _public(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("redan_requests", "Requests to /v1/predict.", labels=["status"])
        for status in _STATUSES:
            requests.add_metric([str(status)], self._by_worker(status).sum())
        yield requests
        for name, meaning in _PUBLIC_COUNTERS.items():
            yield CounterMetricFamily(f"redan_{name}", meaning, self._by_worker(name).sum())
        if self._redis:
            all_up = self._by_worker("redis_up").min()
            yield GaugeMetricFamily("redan_redis_up", "1 if all workers reach Redis.", all_up)

    def _private(self) -> Iterator[Metric]:
        yield CounterMetricFamily("redan_flagged", "Rows flagged.", self._by_worker("flagged").sum())
        counts = accumulate(self._table[:, _BUCKETS].sum(axis=0).tolist())
        buckets = list(zip([*map(str, _BUCKET_ENDS[:-1]), "+Inf"], counts, strict=True))
        seconds = self._by_worker("seconds").sum()
        yield HistogramMetricFamily("redan_request_seconds", "Time taken by /v1/predict.", buckets, seconds)
        for name, meaning in GUARD_COUNTERS.items():
            yield CounterMetricFamily(f"redan_guard_{name}", meaning, self._by_worker(name).sum())
        for name, meaning in GUARD_GAUGES.items():
            yield GaugeMetricFamily(f"redan_guard_{name}", meaning, self._by_worker(name).max())


@dataclass(eq=False)
class _FixedCollector:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families
