"""The ASGI application: /v1/predict written directly on ASGI, and the other routes on FastAPI."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version

import msgspec
from fastapi import FastAPI, Request, Response, Security
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import ASGIApp, Receive, Scope, Send

from redan.service import openapi
from redan.service.batcher import OPERATOR, Batcher, Reply, RowVerdicts
from redan.service.refusal import Refusal
from redan.service.rows import ParsedRequest
from redan.service.worker import HealthMonitor, Worker

PREDICT_PATH = "/v1/predict"
# The bytes of bodies that a worker holds at once, as a multiple of the largest body.
_HELD_BODIES = 8


def create_app(worker: Worker) -> ASGIApp:
    batcher = Batcher(worker)
    predict = PredictRoute(worker, batcher)
    other_routes = _other_routes(worker, batcher)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # FastAPI's layers cost more than a verdict does, so the one busy route goes round them.
        if scope.get("path") == PREDICT_PATH and scope["method"] == "POST":
            await predict(scope, receive, send)
        else:
            await other_routes(scope, receive, send)

    return app


class PredictRoute:
    """POST /v1/predict. Its answer has the same headers and shape whatever the guard suspects."""

    def __init__(self, worker: Worker, batcher: Batcher) -> None:
        self._worker = worker
        self._batcher = batcher
        self._max_bytes = worker.settings.max_bytes
        # Of all requests that have not been answered yet.
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        metrics = self._worker.metrics
        request_id = os.urandom(8).hex()
        headers = [(b"content-type", b"application/json"), (b"x-request-id", request_id.encode())]
        chunks: list[bytes] = []
        try:
            body = msgspec.json.encode(await self._answer(scope, receive, chunks, request_id))
            status = 200
        except Refusal as refusal:
            status = refusal.status
            body = msgspec.json.encode({"detail": refusal.detail})
            headers += [(name.encode(), value.encode()) for name, value in refusal.headers.items()]
        except asyncio.CancelledError:
            # Only uvicorn cancels a request, once the time for shutting down is over.
            status = 503
            body = msgspec.json.encode({"detail": "The service is stopping. Try again."})
        finally:
            self._held_bytes -= sum(map(len, chunks))
        metrics.count_request(status, time.perf_counter() - started)
        headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _answer(
        self, scope: Scope, receive: Receive, chunks: list[bytes], request_id: str
    ) -> dict[str, object]:
        worker = self._worker
        headers = dict(scope["headers"])
        keys = worker.settings.keys
        client = OPERATOR if keys.is_operator(headers) else keys.authenticate(headers)
        is_limited = client != OPERATOR
        if is_limited:
            # A request costs one row before it is read, so that bad ones too are limited.
            worker.buckets.spend(client, 1)
        self._check_size(int(headers.get(b"content-length", 0)))
        await self._receive_body(receive, chunks)
        request = worker.model.reader.read(b"".join(chunks), worker.unseen_values)
        count = len(request.rows) + len(request.errors or ())
        places: Sequence[int] = range(count)
        if request.errors:
            places = [place for place in places if place not in request.errors]
        if count and is_limited:
            worker.buckets.spend(client, count, paid=1)
        reply: Reply = RowVerdicts([], None if is_limited else [])
        if request.rows:
            address = scope["client"][0] if scope["client"] else ""
            reply = await self._batcher.submit(client, request.rows, address, request_id, places)
        if isinstance(reply, Refusal):
            raise reply
        answer = _answer_body(request, places, reply)
        worker.metrics.add("rows", len(reply.flagged) - reply.flagged.count(None))
        worker.metrics.add("flagged", reply.flagged.count(True))
        return answer

    async def _receive_body(self, receive: Receive, chunks: list[bytes]) -> None:
        """Append the body to `chunks`, whose bytes count as held until the caller releases them."""
        size = 0
        while True:
            message = await receive()
            if message["type"] != "http.request":
                raise Refusal(400, "The client hung up.")
            chunk = message.get("body", b"")
            chunks.append(chunk)
            self._held_bytes += len(chunk)
            size += len(chunk)
            self._check_size(size)
            if not message.get("more_body"):
                return
            if self._held_bytes > _HELD_BODIES * self._max_bytes:
                raise Refusal(503, "The service is busy with other large requests. Try again.", retry_after=1)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise Refusal(
                413, f"The body has more than {self._max_bytes:,} bytes. Send fewer rows at a time."
            )


def _answer_body(request: ParsedRequest, places: Sequence[int], verdicts: RowVerdicts) -> dict[str, object]:
    """The answer, given the verdicts on the rows at `places`. Only a partial request may have others."""
    answer: dict[str, object] = {} if request.id is None else {"id": request.id}
    errors = dict(request.errors or {})
    if None in verdicts.flagged:
        errors |= {
            place: f"The model cannot score row {place}. Fill its missing or odd cells, and give 0 or 1 for "
            "each feature that held only those in training."
            for place, flagged in zip(places, verdicts.flagged, strict=True)
            if flagged is None
        }
        if request.errors is None:
            raise Refusal(422, errors[min(errors)])
    for name, values in (("flagged", verdicts.flagged), ("scores", verdicts.scores)):
        if values is not None and request.errors:
            by_place = dict(zip(places, values, strict=True))
            answer[name] = [by_place.get(place) for place in range(len(places) + len(request.errors))]
        elif values is not None:
            answer[name] = values
    if request.errors is not None:
        answer["errors"] = [{"row": place, "detail": errors[place]} for place in sorted(errors)]
    return answer


def _other_routes(worker: Worker, batcher: Batcher) -> FastAPI:
    keys = worker.settings.keys

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(batcher.run()), asyncio.create_task(HealthMonitor(worker).run())]
        yield
        for task in tasks:
            task.cancel()
        worker.report()

    # FastAPI's own pages fetch their scripts from the internet.
    api = FastAPI(title="Redan", version=version("redan"), lifespan=lifespan, docs_url=None, redoc_url=None)
    # This only puts the key into the schema. `keys` does the checking.
    bearer = [Security(HTTPBearer(auto_error=False))]

    @api.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return JSONResponse({"detail": refusal.detail}, refusal.status, refusal.headers)

    # Never called: it describes `PredictRoute` in the schema.
    @api.post(
        PREDICT_PATH,
        dependencies=bearer,
        openapi_extra=openapi.PREDICT_REQUEST,
        responses=openapi.PREDICT_RESPONSES,
    )
    async def predict() -> None:
        """Whether each row is flagged as malicious."""

    @api.get("/v1/features", dependencies=bearer)
    async def features(request: Request) -> dict[str, list[str]]:
        """The names that a row may use."""
        worker.buckets.spend(keys.authenticate(dict(request.scope["headers"])), 1)
        return {"features": list(worker.model.reader.names)}

    @api.get("/healthz", responses={503: {"description": "The model failed its integrity check."}})
    async def healthz(response: Response) -> dict[str, str]:
        """The status is ok, degraded (it answers, but without Redis) or failed."""
        health = {"status": "ok", "model": "intact"}
        if worker.link:
            health["redis"] = "up" if worker.link.up else "down"
            health["status"] = "ok" if worker.link.up else "degraded"
        if not worker.intact:
            health.update(status="failed", model="damaged")
            response.status_code = 503
        return health

    @api.get("/metrics", dependencies=bearer, response_class=Response)
    async def metrics(request: Request) -> Response:
        """Prometheus metrics. The metrics of verdicts, timing and the guard take the operator's key."""
        headers = dict(request.scope["headers"])
        operator = keys.is_operator(headers)
        if not operator:
            keys.authenticate(headers)
        return Response(worker.metrics.text(operator), media_type=CONTENT_TYPE_LATEST)

    @api.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        from redan.report.html import page

        return HTMLResponse(page(openapi.document(api.openapi(), worker.settings)))

    return api
