"""A worker's periodic chores: reconnecting to Redis, checking the model's integrity, and writing reports."""

import asyncio
import ctypes
import sys
import time

from redan.core.errors import InputError, first_line
from redan.core.integrity import PACE
from redan.service.worker import Worker

TICK_SECONDS = 0.25
# However long a check takes, the next is put off by no more than this.
_LONGEST_PAUSE = 60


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
