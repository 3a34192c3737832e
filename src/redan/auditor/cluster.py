"""The search on a Dask cluster. Data loading, the parity check and the referee stay in this process."""

import hashlib
import pickle
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from redan.auditor.randomness import spot_checked
from redan.auditor.runner import NanTrackingScorer, SearchTask
from redan.core.arrays import Ints, Matrix
from redan.core.deadline import Deadline
from redan.core.errors import InputError, first_line, require
from redan.models.detector import Options
from redan.models.inputs import AlignedModel, reading_columns
from redan.models.load import as_detector
from redan.search.plan import plan
from redan.search.problem import Findings, Problem, Search

# Batches sent and not yet collected, for each thread of the cluster.
IN_FLIGHT = 4
# How long a scheduler may take to answer, and how long it may be without workers.
CONNECT_SECONDS = 10
WORKER_SECONDS = 60
# In a worker: the searches of the latest audits, by their recipes' digests.
KEPT_SEARCHES = 3
_BUILT: dict[str, tuple[Search, NanTrackingScorer]] = {}
_BUILDING = threading.Lock()


@dataclass(frozen=True)
class WorkerRecipe:
    """All that a worker needs to build the search. It shares no files with this process."""

    version: str
    # The model's file, with its digest, or the user's own object.
    model: object
    digest: str | None
    options: Options
    # The table's column for each of the model's inputs.
    source: Ints
    problem: Problem
    # How far a row's score may vary when it is queried again to detect randomness. None skips that test.
    slack: float | None

    def build(self) -> tuple[Search, NanTrackingScorer]:
        if version("redan") != self.version:
            raise InputError(f"A worker has Redan {version('redan')}. Install {self.version} on every one.")
        with tempfile.TemporaryDirectory() as folder:
            model = self.model
            if isinstance(model, bytes):
                path = Path(folder, "model")
                path.write_bytes(model)
                model = path
            try:
                detector = as_detector(model, replace(self.options, jobs=1))
            except InputError as error:
                raise InputError(
                    f"A worker cannot open its copy of the model ({first_line(error)}). It is sent one file "
                    "alone: save the model with its weights inside, and install its library on every worker."
                ) from error
        if detector.digest != self.digest:
            raise InputError("The model's file changed while the audit ran. Repeat the command.")
        scorer = NanTrackingScorer(reading_columns(detector, self.source, self.problem.threat.names).score)
        score = scorer if self.slack is None else spot_checked(scorer, self.slack)
        return plan(replace(self.problem, score=score)), scorer


def _search(name: str, recipe: bytes, X: Matrix) -> tuple[Findings, bool]:
    """Run in a worker: the findings for a batch, and whether the model has given NaN for any edit."""
    with _BUILDING:
        if name not in _BUILT:
            for old in list(_BUILT)[:-KEPT_SEARCHES]:
                del _BUILT[old]
            _BUILT[name] = pickle.loads(recipe).build()
        search, scorer = _BUILT[name]
    return search(X), scorer.saw_nan


class Cluster:
    """A connection to the scheduler at `address`. `model` is what the user gave, before it was opened."""

    def __init__(self, address: str, model: object) -> None:
        self.dask = require("distributed", "--scheduler")
        self.address = address
        self.model = model
        try:
            self.client = self.dask.Client(str(address), timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"Cannot reach a Dask scheduler at {address} ({first_line(error)}). "
                "Give the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786."
            ) from error

    def close(self) -> None:
        self.client.close()

    def search(
        self,
        aligned: AlignedModel,
        problem: Problem,
        slack: float | None,
        batch: int,
        scorer: NanTrackingScorer,
        tasks: Iterable[SearchTask],
        deadline: Deadline,
    ) -> Iterator[tuple[SearchTask, Findings]]:
        """Each task's findings, in order. Dask repeats the batches of a worker that dies."""
        data = self._recipe(aligned, problem, slack)
        name = hashlib.sha256(data).hexdigest()
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                # Submitted, since data from `scatter` is lost with its worker. Dask warns of its size.
                recipe = self.client.submit(bytes, data, key=f"recipe-{name}")
            # A batch in flight, or, with no future, the end of a task.
            queue: deque[tuple[SearchTask, int, Any]] = deque()
            for task in tasks:
                room = IN_FLIGHT * self._threads()
                for first, end in task.gaps(batch):
                    if deadline.passed:
                        break
                    future = self.client.submit(_search, name, recipe, task.X[first:end], pure=False)
                    queue.append((task, first, future))
                    yield from self._collect(queue, room, scorer, deadline)
                queue.append((task, 0, None))
                yield from self._collect(queue, room, scorer, deadline)
            yield from self._collect(queue, 0, scorer, deadline)
        except (OSError, self.dask.KilledWorker, self.dask.client.CancelledError) as error:
            raise InputError(
                f"The cluster at {self.address} failed ({first_line(error)}). Mend it, and run again."
            ) from error
        except ImportError as error:
            raise InputError(f"A worker lacks a library: {first_line(error)}. Install it there.") from error

    def _collect(
        self, queue: deque[Any], room: int, scorer: NanTrackingScorer, deadline: Deadline
    ) -> Iterator[tuple[SearchTask, Findings]]:
        """Take the finished batches off the queue's front, and wait until at most `room` remain."""
        while len(queue) > room or (queue and (queue[0][2] is None or queue[0][2].done())):
            task, first, future = queue.popleft()
            if future is None:
                yield task, task.findings()
                continue
            while not (future.done() or deadline.passed):
                with suppress(TimeoutError):
                    future.exception(timeout=1)
                    break
                self._threads()
            if not future.done():
                future.cancel()
                continue
            findings, saw_nan = future.result()
            scorer.saw_nan |= saw_nan
            task.finish(first, findings)

    def _threads(self) -> int:
        """The cluster's threads. If it has none, this waits for a worker."""
        if not (threads := self.client.nthreads()):
            try:
                self.client.wait_for_workers(1, timeout=WORKER_SECONDS)
            except TimeoutError:
                raise InputError(
                    f"The scheduler at {self.address} has no workers. Start some with `dask worker`."
                ) from None
        return max(1, sum(threads.values()))

    def _recipe(self, aligned: AlignedModel, problem: Problem, slack: float | None) -> bytes:
        import cloudpickle

        model = self.model.read_bytes() if isinstance(self.model, Path) else self.model
        # The scorer holds a lock and cannot be pickled. Each worker replaces this placeholder with its own.
        plain = replace(problem, score=np.asarray)
        recipe = WorkerRecipe(
            version("redan"), model, aligned.detector.digest, aligned.options, aligned.source, plain, slack
        )
        try:
            return cloudpickle.dumps(recipe)
        except Exception as error:
            raise InputError(
                f"The model cannot be sent to the workers ({first_line(error)}). Save it, and give its path."
            ) from error
