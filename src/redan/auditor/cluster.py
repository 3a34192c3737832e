"""The search on a Dask cluster. Reading, the parity check and the referee stay in this process."""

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

from redan.auditor.caveats import NanTrackingScorer
from redan.auditor.repeats import spot_checked
from redan.auditor.runner import Task, joined
from redan.core.arrays import Ints, Matrix
from redan.core.errors import InputError, first_line, require
from redan.models.detector import Options
from redan.models.inputs import AlignedModel, reading_columns
from redan.models.load import as_detector
from redan.search.plan import plan
from redan.search.problem import Findings, Problem, Search

# Batches sent and not yet collected, for each thread of the cluster.
IN_FLIGHT = 4
# How long a scheduler may take to answer, and how long it may be without workers.
CONNECT_SECONDS, WORKER_SECONDS = 10, 60
# In a worker: the searches of the latest audits, by their recipes' digests.
_BUILT: dict[str, tuple[Search, NanTrackingScorer]] = {}
_BUILDING = threading.Lock()


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs to build the search. It shares no files with this process."""

    version: str
    # The model's file, with its digest, or the user's own object.
    model: Any
    digest: str | None
    options: Options
    source: Ints
    problem: Problem
    slack: float | None

    def build(self) -> tuple[Search, NanTrackingScorer]:
        if version("redan") != self.version:
            raise InputError(f"A worker has Redan {version('redan')}. Install {self.version} on every one.")
        with tempfile.TemporaryDirectory() as folder:
            model = self.model
            if isinstance(model, bytes):
                (model := Path(folder, "model")).write_bytes(self.model)
            try:
                detector = as_detector(model, replace(self.options, jobs=1))
            except InputError as error:
                raise InputError(
                    f"A worker cannot open its copy of the model ({first_line(error)}). It is sent one file "
                    "alone: save the model with its weights inside, and install its library on every worker."
                ) from error
        if detector.digest != self.digest:
            raise InputError("The model's file changed while the audit ran. Repeat the command.")
        noting = NanTrackingScorer(reading_columns(detector, self.source, self.problem.threat.names).score)
        score = noting if self.slack is None else spot_checked(noting, self.slack)
        return plan(replace(self.problem, score=score)), noting


def _search(name: str, recipe: bytes, X: Matrix) -> tuple[Findings, tuple[str, ...]]:
    with _BUILDING:
        if name not in _BUILT:
            for old in list(_BUILT)[:-3]:
                del _BUILT[old]
            _BUILT[name] = pickle.loads(recipe).build()
        search, noting = _BUILT[name]
    return search(X), noting.notes


class Cluster:
    """A connection to the scheduler at `address`. `model` is what the user gave, before it was opened."""

    def __init__(self, address: str, model: Any) -> None:
        self.dask = require("distributed", "--scheduler")
        self.address, self.model = address, model
        try:
            self.client = self.dask.Client(str(address), timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"Cannot reach a Dask scheduler at {address} ({first_line(error)}). "
                "Give the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786."
            ) from error

    def close(self) -> None:
        self.client.close()

    def searched(
        self,
        bound: AlignedModel,
        problem: Problem,
        slack: float | None,
        batch: int,
        noting: NanTrackingScorer,
        tasks: Iterable[Task],
    ) -> Iterator[tuple[Task, Findings]]:
        """Each task's findings, in order. Dask repeats the batches of a worker that dies."""
        data = self._recipe(bound, problem, slack)
        name = hashlib.sha256(data).hexdigest()
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                # A task, since scattered data is lost with its worker. Dask warns of its size.
                recipe = self.client.submit(bytes, data, key=f"recipe-{name}")
            # A batch in flight, or, with no future, the end of a task.
            queue: deque[tuple[Task, int, Any]] = deque()
            for task in tasks:
                room = IN_FLIGHT * self._threads()
                for first, end in task.gaps(batch):
                    future = self.client.submit(_search, name, recipe, task.X[first:end], pure=False)
                    queue.append((task, first, future))
                    yield from self._collect(queue, room, noting)
                queue.append((task, 0, None))
                yield from self._collect(queue, room, noting)
            yield from self._collect(queue, 0, noting)
        except (OSError, self.dask.KilledWorker, self.dask.client.CancelledError) as error:
            raise InputError(
                f"The cluster at {self.address} failed ({first_line(error)}). Mend it, and run again."
            ) from error
        except ImportError as error:
            raise InputError(f"A worker lacks a library: {first_line(error)}. Install it there.") from error

    def _collect(
        self, queue: deque[Any], room: int, noting: NanTrackingScorer
    ) -> Iterator[tuple[Task, Findings]]:
        while len(queue) > room or (queue and (queue[0][2] is None or queue[0][2].done())):
            task, first, future = queue.popleft()
            if future is None:
                yield task, joined(task.found)
                continue
            while not future.done():
                with suppress(TimeoutError):
                    future.exception(timeout=1)
                    break
                self._threads()
            findings, notes = future.result()
            noting.notes = noting.notes or notes
            task.finish(first, findings)

    def _threads(self) -> int:
        if not (threads := self.client.nthreads()):
            try:
                self.client.wait_for_workers(1, timeout=WORKER_SECONDS)
            except TimeoutError:
                raise InputError(
                    f"The scheduler at {self.address} has no workers. Start some with `dask worker`."
                ) from None
        return max(1, sum(threads.values()))

    def _recipe(self, bound: AlignedModel, problem: Problem, slack: float | None) -> bytes:
        import cloudpickle

        model = self.model.read_bytes() if isinstance(self.model, Path) else self.model
        plain = replace(problem, score=np.asarray)
        recipe = Recipe(
            version("redan"), model, bound.detector.digest, bound.options, bound.source, plain, slack
        )
        try:
            return cloudpickle.dumps(recipe)
        except Exception as error:
            raise InputError(
                f"The model cannot be sent to the workers ({first_line(error)}). Save it, and give its path."
            ) from error
