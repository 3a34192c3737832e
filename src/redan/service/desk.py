"""One worker's work: requests that arrive together are answered together, with chores in between."""

import asyncio
import ctypes
import hashlib
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import chain
from typing import Any, NamedTuple

from redan.core.errors import InputError, IntegrityError, first_line
from redan.core.integrity import PACE
from redan.service.engine import Engine
from redan.service.gate import Allowance
from redan.service.log import Log
from redan.service.metrics import GUARD_LEVELS, GUARD_TOTALS, Metrics
from redan.service.refusal import Refusal
from redan.service.rows import Row
from redan.service.settings import ServiceSettings
from redan.service.shared import Shared

TICK = 0.25
# A batch that should take longer than this many seconds goes to a thread, and the sockets are still served.
_BRIEF = 0.02
_BATCH_ROWS = 1024
_DAMAGED = "The model failed its integrity check, and gives no verdicts until it is restored."
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", int) if sys.platform == "linux" else int


class Secret(NamedTuple):
    value: bytes
    # Whether Redis is where other machines get it from.
    stored: bool = False


class Job(NamedTuple):
    client: str
    rows: list[Row]
    # What the log says of it.
    address: str
    number: str
    done: asyncio.Future[list[bool] | Refusal]


class Desk:
    def __init__(
        self, settings: ServiceSettings, secret: Secret, metrics: Metrics, log: Log, digest: str | None = None
    ) -> None:
        self.settings, self.metrics, self.log, self._secret = settings, metrics, log, secret
        self.allowance = Allowance(settings.rate, settings.keys.names)
        self._jobs: deque[Job] = deque()
        # Alerts wait for the next tick, so that writing one does not show in the time of its answer.
        self._alerts: deque[dict[str, Any]] = deque()
        self._wake, self._busy, self._per_row = asyncio.Event(), asyncio.Lock(), _BRIEF
        # Always the same thread, since the allocator keeps freed memory apart for each.
        self._thread = ThreadPoolExecutor(1)
        self._open(digest)

    def _open(self, digest: str | None) -> None:
        """Load the model, and learn what the other workers know before answering anything."""
        settings, secret = self.settings, self._secret
        engine, shared = Engine(settings, secret.value, digest), None
        engine.check()
        self.metrics.add("integrity_checks")
        if settings.redis:
            name = hashlib.sha256(f"{engine.detector.digest} {engine.threshold!r}".encode()).hexdigest()[:16]
            stored = secret.value if secret.stored else None
            shared = Shared(settings.redis, name, engine.guard, self.allowance, stored, self.log)
            shared.sync()
        self.engine, self.shared, self.intact = engine, shared, True
        self._counted = dict.fromkeys(GUARD_TOTALS, 0)
        self._next_check = time.monotonic() + settings.check_every
        self.record()

    def submit(self, client: str, rows: list[Row], address: str, number: str) -> "asyncio.Future[Any]":
        """Gives the verdicts, or a Refusal."""
        self._jobs.append(
            job := Job(client, rows, address, number, asyncio.get_running_loop().create_future())
        )
        self._wake.set()
        return job.done

    async def answer_forever(self) -> None:
        while await self._wake.wait():
            async with self._busy:
                jobs, rows = [], 0
                while self._jobs and rows < _BATCH_ROWS:
                    jobs.append(self._jobs.popleft())
                    rows += len(jobs[-1].rows)
                if not self._jobs:
                    self._wake.clear()
                started, brief = time.perf_counter(), rows * self._per_row < _BRIEF and not self._linked
                try:
                    results = self._answer(jobs) if brief else await self._aside(self._answer, jobs)
                except Exception as error:
                    self.log("internal_error", "error", cause=first_line(error))
                    results = [Refusal(500, "The service failed. Its log has the cause.")] * len(jobs)
                self._per_row = (time.perf_counter() - started) / max(rows, 1)
            for job, result in zip(jobs, results, strict=True):
                if not job.done.done():
                    job.done.set_result(result)

    async def tend_forever(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            try:
                await self._tend()
            except Exception as error:
                self.log("internal_error", "error", cause=first_line(error))

    def record(self) -> None:
        """Write the waiting alerts, and bring the metrics up to date."""
        while self._alerts:
            self.log("alert", "warning", **self._alerts.popleft())
        self.metrics.set("redis", self._linked)
        if self.engine.guard:
            counts = self.engine.guard.counters()
            if refused := counts["refused"] - self._counted["refused"]:
                self.log("events_refused", "warning", count=refused, remedy="give all machines one secret")
            for name in GUARD_TOTALS:
                self.metrics.add(name, counts[name] - self._counted[name])
            for name in GUARD_LEVELS:
                self.metrics.set(name, counts[name])
            self._counted = counts

    @property
    def _linked(self) -> bool:
        return bool(self.shared and self.shared.up)

    def _aside(self, work: Callable[..., Any], *arguments: Any) -> "asyncio.Future[Any]":
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def _tend(self) -> None:
        if self.shared and (self.shared.up or await asyncio.to_thread(self.shared.reachable)):
            async with self._busy:
                await self._aside(self.shared.sync)
        async with self._busy:
            if time.monotonic() >= self._next_check:
                await self._aside(self._check)
            self.record()

    def _check(self) -> None:
        """Repair the model, or else load its file again. Until one of these works there are no verdicts."""
        started = time.thread_time()
        if self.intact:
            self.metrics.add("integrity_checks")
            try:
                if bits := self.engine.check():
                    self.metrics.add("integrity_repairs", bits)
                    self.log("model_repaired", "warning", bits=bits)
            except Exception as error:
                self._fail(error)
        if not self.intact:
            try:
                self._open(self.engine.detector.digest)
                self.log("model_restored")
            except InputError as error:
                self.log("model_not_restored", "error", cause=str(error))
        # Snapshots and large requests leave much freed memory behind, which glibc would keep.
        _TRIM(0)
        # However large the model, checks take a small share of the time.
        pace = PACE * (time.thread_time() - started) if self.intact else 0
        self._next_check = time.monotonic() + max(self.settings.check_every, min(pace, 60))

    def _fail(self, error: Exception) -> None:
        self.intact, self._next_check = False, 0.0
        self.metrics.add("integrity_failures")
        self.log("integrity_failure", "error", cause=first_line(error))

    def _answer(self, jobs: list[Job]) -> list[list[bool] | Refusal]:
        """Redis is read before and written after, so a client's next query finds this one on any worker."""
        if not self.intact:
            return [Refusal(503, _DAMAGED, 5)] * len(jobs)
        clients: dict[str, list[int]] = {}
        for at, job in enumerate(jobs):
            clients.setdefault(job.client, []).append(at)
        results: dict[int, list[bool] | Refusal] = {}
        self._sync()
        for own in clients.values():
            results.update(zip(own, self._judge([jobs[at] for at in own]), strict=True))
        self._sync()
        return [results[at] for at in range(len(jobs))]

    def _sync(self) -> None:
        if self.shared and self.shared.up:
            self.shared.sync()

    def _judge(self, jobs: list[Job]) -> list[list[bool] | Refusal]:
        """The requests of one client."""
        try:
            X = self.engine.reader.matrix(list(chain.from_iterable(job.rows for job in jobs)))
            answer = self.engine.answer(X, jobs[0].client)
        except IntegrityError as error:
            self._fail(error)
            return [Refusal(503, _DAMAGED, 5)] * len(jobs)
        except Exception as error:
            # A row that the model's library rejects must not fail the requests beside it.
            if len(jobs) > 1:
                return [self._judge([job])[0] for job in jobs]
            self.log("model_failed", "error", request=jobs[0].number, cause=first_line(error))
            return [Refusal(422, "The model failed on these rows. Check for infinite or missing values.")]
        flagged, unscored, alerts = answer.flagged.tolist(), answer.unscored.tolist(), deque(answer.alerts)
        results: list[list[bool] | Refusal] = []
        start = 0
        for job in jobs:
            end = start + len(job.rows)
            while alerts and alerts[0].row < end:
                alert = alerts.popleft()
                who = {"client": job.client, "address": job.address, "request": job.number}
                self._alerts.append(who | asdict(alert) | {"row": alert.row - start})
            if True in unscored[start:end]:
                row = unscored.index(True, start) - start
                results.append(
                    Refusal(422, f"The model cannot score row {row}. Fill its missing or odd cells.")
                )
            else:
                results.append(flagged[start:end])
            start = end
        return results
