"""Micro-batching: requests that arrive together are scored together, in one call for each client."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeAlias

from redan.core.errors import IntegrityError, first_line
from redan.service.refusal import Refusal
from redan.service.rows import SparseRow
from redan.service.worker import Worker
from redan.stateful import Answer

# A batch that should take longer than this goes to a thread. A shorter one would spend more on the handover.
_INLINE_SECONDS = 0.02
# A batch takes no further request once it has this many rows.
_BATCH_ROWS = 1024

# The client of requests with the operator's key. No key's name can be this.
OPERATOR = "operator"


class RowVerdicts(NamedTuple):
    """For each row: its verdict, or None if the model cannot score it. Only the operator gets `scores`."""

    flagged: list[bool | None]
    scores: list[float] | None = None


Reply: TypeAlias = RowVerdicts | Refusal


class QueuedRequest(NamedTuple):
    """A request that has been read, and waits for its verdicts."""

    client: str
    rows: list[SparseRow]
    # These are for the log. `places` are those of `rows` in the body, which may have had bad ones too.
    address: str
    request_id: str
    places: Sequence[int]
    reply: asyncio.Future[Reply]


class Batcher:
    """The queue of a worker's requests. `run` answers them."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._queue: deque[QueuedRequest] = deque()
        self._has_requests = asyncio.Event()
        self._seconds_per_row = _INLINE_SECONDS

    def submit(
        self, client: str, rows: list[SparseRow], address: str, request_id: str, places: Sequence[int]
    ) -> asyncio.Future[Reply]:
        reply = asyncio.get_running_loop().create_future()
        self._queue.append(QueuedRequest(client, rows, address, request_id, places, reply))
        self._has_requests.set()
        return reply

    async def run(self) -> None:
        """Answer batches until cancelled."""
        worker = self._worker
        while await self._has_requests.wait():
            async with worker.busy:
                batch, rows = self._take_batch()
                started = time.perf_counter()
                try:
                    if rows * self._seconds_per_row < _INLINE_SECONDS and not worker.redis_up:
                        replies = self._answer_batch(batch)
                    else:
                        replies = await worker.in_thread(partial(self._answer_batch, batch))
                except Exception as error:
                    worker.log("internal_error", "error", cause=first_line(error))
                    replies = [Refusal(500, "The service failed. Its log has the cause.")] * len(batch)
                self._seconds_per_row = (time.perf_counter() - started) / max(rows, 1)
            for request, reply in zip(batch, replies, strict=True):
                if not request.reply.done():
                    request.reply.set_result(reply)

    def _take_batch(self) -> tuple[list[QueuedRequest], int]:
        """The next requests, and their number of rows."""
        batch = []
        rows = 0
        while self._queue and rows < _BATCH_ROWS:
            batch.append(self._queue.popleft())
            rows += len(batch[-1].rows)
        if not self._queue:
            self._has_requests.clear()
        return batch, rows

    def _answer_batch(self, batch: list[QueuedRequest]) -> list[Reply]:
        if not self._worker.intact:
            return [_integrity_refusal()] * len(batch)
        places_by_client: dict[str, list[int]] = {}
        for place, request in enumerate(batch):
            places_by_client.setdefault(request.client, []).append(place)
        replies: dict[int, Reply] = {}
        # Redis is read before and written after, so a client's next query finds this one on any worker.
        self._sync()
        for places in places_by_client.values():
            replies.update(zip(places, self._answer_client([batch[place] for place in places]), strict=True))
        self._sync()
        return [replies[place] for place in range(len(batch))]

    def _sync(self) -> None:
        if self._worker.link and self._worker.link.up:
            self._worker.link.sync()

    def _answer_client(self, requests: list[QueuedRequest]) -> list[Reply]:
        worker = self._worker
        try:
            rows = list(chain.from_iterable(request.rows for request in requests))
            if requests[0].client == OPERATOR:
                answer, scores = worker.model.scored_answer(rows)
            else:
                answer, scores = worker.model.answer(rows, requests[0].client), None
        except IntegrityError as error:
            worker.mark_damaged(error)
            return [_integrity_refusal()] * len(requests)
        except Exception as error:
            # A row that the model's library rejects must not fail the requests beside it.
            if len(requests) > 1:
                return [self._answer_client([request])[0] for request in requests]
            worker.log("model_failed", "error", request=requests[0].request_id, cause=first_line(error))
            return [Refusal(422, "The model failed on these rows. Check for infinite or missing values.")]
        return self._split(answer, scores, requests)

    def _split(
        self, answer: Answer, scores: list[float] | None, requests: list[QueuedRequest]
    ) -> list[Reply]:
        """Each request's part of `answer`. Its alerts are queued for the log."""
        flagged = answer.flagged.tolist()
        for row in answer.unscored.nonzero()[0]:
            flagged[row] = None
        alerts = deque(answer.alerts)
        replies: list[Reply] = []
        start = 0
        for request in requests:
            end = start + len(request.rows)
            while alerts and alerts[0].row < end:
                alert = alerts.popleft()
                sender = {"client": request.client, "address": request.address, "request": request.request_id}
                self._worker.alerts.append(sender | vars(alert) | {"row": request.places[alert.row - start]})
            replies.append(RowVerdicts(flagged[start:end], scores and scores[start:end]))
            start = end
        return replies


def _integrity_refusal() -> Refusal:
    detail = "The model failed its integrity check, and gives no verdicts until it is restored."
    return Refusal(503, detail, retry_after=5)
