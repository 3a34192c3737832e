"""Running a search over many rows, on threads, and noticing edited rows that get no score."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

import numpy as np

from redan.auditor.referee import Bounds, judge
from redan.core.arrays import Floats, Matrix
from redan.core.deadline import NEVER, Deadline
from redan.core.progress import Progress
from redan.rules.edits import Proposals
from redan.search.problem import Findings, Problem, Search

# Rows that are searched and then judged together.
CHUNK = 8192
# The clock only sizes the batches, so that progress shows and Ctrl-C is heard. No row's result depends on it.
BATCH_SECONDS = 0.25
NAN_NOTE = (
    "The model gives no score (NaN) for some edited rows, as after a root or logarithm of a negative number, "
    "or an unknown category. Such an edit is no evasion, and no proof rules it out."
)


@dataclass
class NanTrackingScorer:
    """A model's score function, which sets `saw_nan` once it has returned NaN."""

    score: Callable[[Matrix], Floats]
    saw_nan: bool = False

    def __call__(self, X: Matrix) -> Floats:
        scores = self.score(X)
        if np.isnan(scores).any():
            self.saw_nan = True
        return scores


@dataclass(frozen=True)
class SearchTask:
    """Rows to search, and the findings for those that are done."""

    X: Matrix
    # Told of each batch as it is finished, by one thread at a time.
    on_batch: Callable[[int, Findings], None]
    # By each batch's first row.
    found: dict[int, Findings] = field(default_factory=dict)

    def findings(self) -> Findings:
        """Those of all batches as one. Nothing is known of a row that was not searched."""
        nothing = {
            first: Findings(np.zeros(end - first), Proposals.none()) for first, end in self.gaps(CHUNK)
        }
        return join_findings(self.found | nothing)

    def finish(self, first: int, findings: Findings) -> None:
        self.found[first] = findings
        self.on_batch(first, findings)

    def gap(self, first: int, size: int) -> tuple[int, int]:
        """The next rows that have no findings: from `first` or later, and at most `size` of them."""
        while first in self.found:
            first += len(self.found[first].lower)
        return first, min(first + size, self.X.shape[0], *(at for at in self.found if at > first))

    def gaps(self, size: int) -> Iterator[tuple[int, int]]:
        """Every run of rows that have no findings, as its first row and its end."""
        first, end = self.gap(0, size)
        while first < end:
            yield first, end
            first, end = self.gap(end, size)


def run(problem: Problem, search: Search, X: Matrix, jobs: int, progress: Progress) -> Bounds:
    """Search and judge every row of `X`."""
    total = X.shape[0]
    done = 0

    def advance(_: int, findings: Findings) -> None:
        nonlocal done
        done += len(findings.lower)
        progress("Searching", done, total)

    parts = [Bounds(np.empty(0), np.empty(0), Proposals.none())]
    for first in range(0, total, CHUNK):
        progress("Searching", done, total)
        chunk = X[first : first + CHUNK]
        bounds = judge(problem, chunk, search_on_threads(search, SearchTask(chunk, advance), jobs))
        parts.append(replace(bounds, edits=_shift_rows(bounds.edits, first)))
    lower, upper = (np.concatenate([getattr(part, key) for part in parts]) for key in ("lower", "upper"))
    return Bounds(lower, upper, Proposals.joined(*(part.edits for part in parts)))


def search_on_threads(search: Search, task: SearchTask, jobs: int, deadline: Deadline = NEVER) -> Findings:
    """Search until the task or the time ends. Threads take batches in turn, of about `BATCH_SECONDS` each."""
    total = task.X.shape[0]
    # The first row that no thread has taken.
    cursor = 0
    lock = threading.Lock()
    shrinks = search.elastic and jobs > 1
    # The threads do not look among their own findings for gaps, which would take ever longer.
    before = replace(task, found=dict(task.found))

    def work() -> None:
        nonlocal cursor
        size = max(1, search.batch // 16) if search.elastic else search.batch
        while True:
            with lock:
                # Batches shrink towards the end, so that the threads finish together.
                fair = max((total - cursor) // (2 * jobs), size // 8, 1) if shrinks else size
                first, end = before.gap(cursor, min(size, fair))
                cursor = end
            if first == end or deadline.passed:
                return
            started = time.perf_counter()
            findings = search(task.X[first:end])
            pace = (end - first) * BATCH_SECONDS / max(time.perf_counter() - started, 1e-6)
            if search.elastic:
                size = int(min(max(pace, search.batch / 128, 1), 16 * size, search.batch))
            with lock:
                if not deadline.passed:
                    task.finish(first, findings)

    def work_then_stop_others() -> None:
        """A thread that fails leaves no rows for the others to take."""
        nonlocal cursor
        try:
            work()
        finally:
            with lock:
                cursor = total

    if deadline.seconds_left is not None:
        _run_until(deadline, work_then_stop_others, jobs)
        with lock:
            return task.findings()
    with ThreadPoolExecutor(jobs) as pool:
        others = [pool.submit(work_then_stop_others) for _ in range(min(jobs, total) - 1)]
        work_then_stop_others()
        for other in others:
            other.result()
    return task.findings()


def _run_until(deadline: Deadline, work: Callable[[], None], jobs: int) -> None:
    """Run `work` on several threads. A late one is left to end alone: compiled code cannot be stopped."""

    def report_to(future: Future[None]) -> None:
        try:
            work()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    futures = [Future[None]() for _ in range(0 if deadline.passed else jobs)]
    for future in futures:
        threading.Thread(target=report_to, args=(future,), daemon=True).start()
    for future in wait(futures, deadline.seconds_left, FIRST_EXCEPTION).done:
        future.result()


def join_findings(found: dict[int, Findings]) -> Findings:
    """Batches' findings, given by their first rows, as one."""
    ordered = sorted(found.items()) or [(0, Findings(np.empty(0), Proposals.none()))]
    proposals = Proposals.joined(*(_shift_rows(part.proposals, first) for first, part in ordered))
    lower = np.concatenate([part.lower for _, part in ordered])
    return Findings(lower, proposals.take(np.argsort(proposals.row, kind="stable")))


def _shift_rows(proposals: Proposals, rows: int) -> Proposals:
    return replace(proposals, row=proposals.row + rows)
