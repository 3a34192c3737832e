"""Running a search over many rows, on threads."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from redan.auditor.referee import Verdicts, judge
from redan.core.arrays import Matrix
from redan.core.progress import Progress
from redan.rules.edits import Proposals
from redan.search.problem import Findings, Problem, Search

# Rows that are searched and then judged together.
CHUNK = 8192
# The clock only sizes the batches, so that progress shows and Ctrl-C is heard. No row's result depends on it.
BATCH_SECONDS = 0.25


def run(problem: Problem, search: Search, X: Matrix, jobs: int, progress: Progress) -> Verdicts:
    """Search and judge every row of `X`."""
    total, done = X.shape[0], 0

    def advance(rows: int) -> None:
        nonlocal done
        done += rows
        progress("Searching", done, total)

    parts = [Verdicts(np.empty(0), np.empty(0), Proposals.none())]
    for first in range(0, total, CHUNK):
        advance(0)
        chunk = X[first : first + CHUNK]
        verdicts = judge(problem, chunk, _search(search, chunk, jobs, advance))
        parts.append(replace(verdicts, edits=_shifted(verdicts.edits, first)))
    lower, upper = (np.concatenate([getattr(part, key) for part in parts]) for key in ("lower", "upper"))
    return Verdicts(lower, upper, Proposals.joined(*(part.edits for part in parts)))


def _search(search: Search, X: Matrix, jobs: int, advance: Callable[[int], None]) -> Findings:
    total, cursor, lock = X.shape[0], 0, threading.Lock()
    shrinks = search.elastic and jobs > 1
    found: dict[int, Findings] = {}

    def work() -> None:
        nonlocal cursor
        size = max(1, search.batch // 16) if search.elastic else search.batch
        while True:
            with lock:
                # Batches shrink towards the end, so that the threads finish together.
                fair = max((total - cursor) // (2 * jobs), size // 8, 1) if shrinks else size
                first, cursor = cursor, min(total, cursor + min(size, fair))
                end = cursor
            if first == end:
                return
            started = time.perf_counter()
            found[first] = search(X[first:end])
            pace = (end - first) * BATCH_SECONDS / max(time.perf_counter() - started, 1e-6)
            if search.elastic:
                size = int(min(max(pace, search.batch / 128, 1), 16 * size, search.batch))
            with lock:
                advance(end - first)

    def share() -> None:
        nonlocal cursor
        try:
            work()
        finally:
            with lock:
                cursor = total

    with ThreadPoolExecutor(jobs) as pool:
        others = [pool.submit(share) for _ in range(min(jobs, total) - 1)]
        share()
        for other in others:
            other.result()
    ordered = sorted(found.items())
    proposals = Proposals.joined(*(_shifted(part.proposals, first) for first, part in ordered))
    lower = np.concatenate([part.lower for _, part in ordered])
    return Findings(lower, proposals.take(np.argsort(proposals.row, kind="stable")))


def _shifted(proposals: Proposals, rows: int) -> Proposals:
    return replace(proposals, row=proposals.row + rows)
