"""One worker process: the state that its routes and its batcher share, and its periodic chores.

The chores are reconnecting to Redis, checking the model's integrity, and writing reports.
"""

import asyncio
import ctypes
import hashlib
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from redan.core.errors import InputError, first_line
from redan.core.integrity import PACE
from redan.service.log import Log
from redan.service.metrics import GUARD_COUNTERS, GUARD_GAUGES, ServiceMetrics
from redan.service.rate_limit import TokenBuckets
from redan.service.redis_link import RedisLink
from redan.service.served_model import ServedModel
from redan.service.settings import ServiceSettings

_Result = TypeVar("_Result")

TICK_SECONDS = 0.25
# However long a check takes, the next is put off by no more than this.
_LONGEST_PAUSE = 60


class SharedSecret(NamedTuple):
    """The guard's secret, which all workers must have in common."""

    value: bytes
    # Whether Redis is where other machines get it from.
    kept_in_redis: bool = False


class Worker:
    """Loads the model on creation. `digest`, if given, is the SHA-256 that the model's file must have."""

    def __init__(
        self,
        settings: ServiceSettings,
        secret: SharedSecret,
        metrics: ServiceMetrics,
        log: Log,
        digest: str | None = None,
    ) -> None:
        self.settings = settings
        self.metrics = metrics
        self.log = log
        self.buckets = TokenBuckets(settings.rate, settings.keys.client_names)
        # Held by whoever uses the model or the link to Redis, which take one thread at a time.
        self.busy = asyncio.Lock()
        # Alerts wait for `report`, so that writing one does not show in the time of its answer.
        self.alerts: deque[dict[str, object]] = deque()
        # For each text column, the cells since the last report whose value the model never saw.
        self.unseen_values: Counter[str] = Counter()
        self._secret = secret
        # Always the same thread, since the allocator keeps freed memory apart for each.
        self._thread = ThreadPoolExecutor(1)
        self.load(digest)

    def load(self, digest: str | None) -> None:
        """Load the model, whose file must have this `digest`, and catch up with the other workers."""
        model = ServedModel(self.settings, self._secret.value, digest)
        model.check()
        self.metrics.add("integrity_checks")
        self.link = self._linked(model)
        self.model = model
        self.intact = True
        self._reported_counts = dict.fromkeys(GUARD_COUNTERS, 0)
        self._update_metrics()

    @property
    def redis_up(self) -> bool:
        """Whether Redis is in use and answered last time."""
        return bool(self.link and self.link.up)

    def in_thread(self, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
        """Do `work` outside the event loop, which goes on serving the sockets."""
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    def mark_damaged(self, error: Exception) -> None:
        """Stop giving verdicts, because of `error`, until `load` succeeds."""
        self.intact = False
        self.metrics.add("integrity_failures")
        self.log("integrity_failure", "error", cause=first_line(error))

    def report(self) -> None:
        """Write the waiting warnings to the log, and bring the metrics up to date."""
        while self.alerts:
            self.log("alert", "warning", **self.alerts.popleft())
        while self.unseen_values:
            column, count = self.unseen_values.popitem()
            self.metrics.add("unseen_values", count)
            self.log("unseen_values", "warning", column=column, count=count)
        self._update_metrics()

    def _update_metrics(self) -> None:
        self.metrics.set("redis_up", self.redis_up)
        if self.model.guard is None:
            return
        counts = self.model.guard.counters()
        if refused := counts["refused"] - self._reported_counts["refused"]:
            self.log("events_refused", "warning", count=refused, remedy="give all machines one secret")
        for name in GUARD_COUNTERS:
            self.metrics.add(name, counts[name] - self._reported_counts[name])
        for name in GUARD_GAUGES:
            self.metrics.set(name, counts[name])
        self._reported_counts = counts

    def _linked(self, model: ServedModel) -> RedisLink | None:
        if not self.settings.redis:
            return None
        block = model.guard and model.guard.settings.block
        setup = f"{model.detector.digest} {model.threshold!r} {block}"
        link = RedisLink(
            self.settings.redis,
            namespace=hashlib.sha256(setup.encode()).hexdigest()[:16],
            guard=model.guard,
            buckets=self.buckets,
            secret=self._secret.value if self._secret.kept_in_redis else None,
            log=self.log,
        )
        link.sync()
        return link


class HealthMonitor:
    """Does the chores of `worker` between its batches."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._next_check = time.monotonic() + worker.settings.check_every
        self._intact_at_last_check = True

    async def run(self) -> None:
        """Do the chores at every tick, until cancelled."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            try:
                await self._tick()
            except Exception as error:
                self._worker.log("internal_error", "error", cause=first_line(error))

    async def _tick(self) -> None:
        worker = self._worker
        # A Redis that is down is tried without the lock, so that no request waits for its timeout.
        if worker.link and (worker.link.up or await asyncio.to_thread(worker.link.reachable)):
            async with worker.busy:
                await worker.in_thread(worker.link.sync)
        async with worker.busy:
            newly_damaged = self._intact_at_last_check and not worker.intact
            if newly_damaged or time.monotonic() >= self._next_check:
                await worker.in_thread(self._check_model)
            worker.report()

    def _check_model(self) -> None:
        """Repair the model, or else load its file again. Until one of these works there are no verdicts."""
        worker = self._worker
        started = time.thread_time()
        if worker.intact:
            worker.metrics.add("integrity_checks")
            try:
                if bits := worker.model.check():
                    worker.metrics.add("integrity_repairs", bits)
                    worker.log("model_repaired", "warning", bits=bits)
            except Exception as error:
                worker.mark_damaged(error)
        if not worker.intact:
            try:
                worker.load(worker.model.detector.digest)
                worker.log("model_restored")
            except InputError as error:
                worker.log("model_not_restored", "error", cause=str(error))
        self._intact_at_last_check = worker.intact
        _release_freed_memory()
        # However large the model, checks take a small share of the time.
        pause = PACE * (time.thread_time() - started) if worker.intact else 0
        self._next_check = time.monotonic() + max(worker.settings.check_every, min(pause, _LONGEST_PAUSE))


def _release_freed_memory() -> None:
    """Snapshots and large requests leave much freed memory behind, which glibc would keep."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)
