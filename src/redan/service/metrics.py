"""Counts that all workers write, and their two views: a client's and the operator's."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

STATUSES = (200, 400, 401, 403, 413, 422, 429, 500, 503)
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, np.inf)
# Nothing here moves with the guard's suspicion, or with any verdict.
_OPEN = {
    "rows": "Rows answered.",
    "integrity_checks": "Checks of the model's integrity.",
    "integrity_repairs": "Flipped bits of the model that were repaired.",
    "integrity_failures": "Checks that found the model damaged beyond repair.",
}
GUARD_TOTALS = {
    "suspected": "Rows that the guard flagged and the model alone would have passed.",
    "repeats": "Rows that the guard had seen before.",
    "absorbed": "Rows learnt from other workers.",
    "refused": "Events from Redis that were malformed, or made with another secret.",
    "forgotten": "Rows pushed out of the guard's memory.",
}
GUARD_LEVELS = {"remembered": "Rows in the guard's memory.", "preloaded": "Known-bad rows."}
_CELLS = (*STATUSES, *SECONDS, "seconds", "flagged", "redis", *_OPEN, *GUARD_TOTALS, *GUARD_LEVELS)
_PLACE = {cell: place for place, cell in enumerate(_CELLS)}
# The numbers that each worker takes in the shared array.
WIDTH = len(_CELLS)
_BUCKETS = slice(len(STATUSES), len(STATUSES) + len(SECONDS))


class Metrics:
    """`array` has WIDTH doubles a worker and outlives them, so totals rise across a worker's restart."""

    def __init__(self, array: Any, worker: int, redis: bool) -> None:
        self._all, self._redis = np.frombuffer(array).reshape(-1, WIDTH), redis
        self._own = self._all[worker].data

    def add(self, cell: str, amount: float = 1) -> None:
        self._own[_PLACE[cell]] += amount

    def set(self, cell: str, value: float) -> None:
        self._own[_PLACE[cell]] = value

    def request(self, status: int, seconds: float) -> None:
        self._own[_PLACE[status]] += 1
        self._own[_BUCKETS.start + bisect_left(SECONDS, seconds)] += 1
        self.add("seconds", seconds)

    def text(self, operator: bool) -> bytes:
        registry, families = CollectorRegistry(), [*self._open(), *(self._private() if operator else ())]
        registry.register(_Fixed(families))
        return generate_latest(registry)

    def _column(self, cell: str | int) -> Any:
        return self._all[:, _PLACE[cell]]

    def _open(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("redan_requests", "Requests to /v1/predict.", labels=["status"])
        for status in STATUSES:
            requests.add_metric([str(status)], self._column(status).sum())
        yield requests
        for name, meaning in _OPEN.items():
            yield CounterMetricFamily(f"redan_{name}", meaning, self._column(name).sum())
        if self._redis:
            yield GaugeMetricFamily(
                "redan_redis_up", "1 if all workers reach Redis.", self._column("redis").min()
            )

    def _private(self) -> Iterator[Metric]:
        yield CounterMetricFamily("redan_flagged", "Rows flagged.", self._column("flagged").sum())
        counts = accumulate(self._all[:, _BUCKETS].sum(axis=0).tolist())
        buckets = list(zip([*map(str, SECONDS[:-1]), "+Inf"], counts, strict=True))
        total = self._column("seconds").sum()
        yield HistogramMetricFamily("redan_request_seconds", "Time taken by /v1/predict.", buckets, total)
        for name, meaning in GUARD_TOTALS.items():
            yield CounterMetricFamily(f"redan_guard_{name}", meaning, self._column(name).sum())
        for name, meaning in GUARD_LEVELS.items():
            yield GaugeMetricFamily(f"redan_guard_{name}", meaning, self._column(name).max())


class _Fixed:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
