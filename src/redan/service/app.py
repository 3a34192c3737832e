"""The HTTP interface."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

import msgspec
from fastapi import FastAPI, Request, Response, Security
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import ASGIApp, Receive, Scope, Send

from redan.service import manual
from redan.service.desk import Desk
from redan.service.refusal import Refusal

PREDICT = "/v1/predict"
# The bodies that a worker holds at once, as a multiple of the largest.
_HELD_BODIES = 8


def create_app(desk: Desk) -> ASGIApp:
    api, predict = _api(desk), Predict(desk)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # The framework's layers cost more than a verdict does, so the one busy route goes round them.
        await (predict if scope.get("path") == PREDICT and scope["method"] == "POST" else api)(
            scope, receive, send
        )

    return app


class Predict:
    """POST /v1/predict. Its answer has the same headers and shape whatever the guard suspects."""

    def __init__(self, desk: Desk) -> None:
        self.desk, self.keys, self.most = desk, desk.settings.keys, desk.settings.max_bytes
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        desk, started, chunks = self.desk, time.perf_counter(), list[bytes]()
        number = os.urandom(8).hex()
        headers = [(b"content-type", b"application/json"), (b"x-request-id", number.encode())]
        try:
            flagged = await self._verdicts(scope, receive, chunks, number)
            status, body = 200, msgspec.json.encode({"flagged": flagged})
            desk.metrics.add("rows", len(flagged))
            desk.metrics.add("flagged", sum(flagged))
        except Refusal as refusal:
            status, body = refusal.status, msgspec.json.encode({"detail": refusal.detail})
            headers += [(name.encode(), value.encode()) for name, value in refusal.headers.items()]
        except asyncio.CancelledError:
            # Only uvicorn cancels a request, once the time for shutting down is over.
            status, body = 503, msgspec.json.encode({"detail": "The service is stopping. Try again."})
        finally:
            self._held -= sum(map(len, chunks))
        desk.metrics.request(status, time.perf_counter() - started)
        headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _verdicts(self, scope: Scope, receive: Receive, chunks: list[bytes], number: str) -> list[bool]:
        desk, headers = self.desk, dict(scope["headers"])
        client = self.keys.client(headers)
        # A request costs one row before it is read, so that bad ones too are limited.
        desk.allowance.spend(client, 1)
        size, more = 0, True
        while more:
            if max(size, int(headers.get(b"content-length", 0))) > self.most:
                raise self._too_large()
            message = await receive()
            if message["type"] != "http.request":
                raise Refusal(400, "The client hung up.")
            chunks.append(chunk := message.get("body", b""))
            size, more = size + len(chunk), message.get("more_body", False)
            self._held += len(chunk)
            if more and self._held > _HELD_BODIES * self.most:
                raise Refusal(503, "The service is busy with other large requests. Try again.", 1)
        if size > self.most:
            raise self._too_large()
        rows = desk.engine.reader.read(b"".join(chunks))
        if not rows:
            return []
        desk.allowance.spend(client, len(rows), paid=1)
        result = await desk.submit(client, rows, (scope["client"] or ("",))[0], number)
        if isinstance(result, Refusal):
            raise result
        return result

    def _too_large(self) -> Refusal:
        return Refusal(413, f"The body has more than {self.most:,} bytes. Send fewer rows at a time.")


def _api(desk: Desk) -> FastAPI:
    keys = desk.settings.keys

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(desk.answer_forever()), asyncio.create_task(desk.tend_forever())]
        yield
        for task in tasks:
            task.cancel()
        desk.record()

    # The framework's own pages fetch their scripts from the internet.
    api = FastAPI(title="Redan", version=version("redan"), lifespan=lifespan, docs_url=None, redoc_url=None)
    bearer = [Security(HTTPBearer(auto_error=False))]

    @api.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return JSONResponse({"detail": refusal.detail}, refusal.status, refusal.headers)

    @api.post(PREDICT, dependencies=bearer, openapi_extra=manual.BODY, responses=manual.ANSWERS)
    async def predict() -> None:
        """Whether each row is flagged as malicious."""

    @api.get("/v1/features", dependencies=bearer)
    async def features(request: Request) -> dict[str, list[str]]:
        """The names that a row may use."""
        desk.allowance.spend(keys.client(dict(request.scope["headers"])), 1)
        return {"features": list(desk.engine.reader.names)}

    @api.get("/healthz", responses={503: {"description": "The model failed its integrity check."}})
    async def healthz(response: Response) -> dict[str, str]:
        """The status is ok, degraded (it answers, but without Redis) or failed."""
        redis = {"redis": "up" if desk.shared.up else "down"} if desk.shared else {}
        response.status_code = 200 if desk.intact else 503
        status = "failed" if not desk.intact else "degraded" if "down" in redis.values() else "ok"
        return {"status": status, "model": "intact" if desk.intact else "damaged"} | redis

    @api.get("/metrics", dependencies=bearer, response_class=Response)
    async def metrics(request: Request) -> Response:
        """Prometheus metrics. Those of verdicts, timing and the guard take the operator's key."""
        headers = dict(request.scope["headers"])
        if not (operator := keys.is_operator(headers)):
            keys.client(headers)
        return Response(desk.metrics.text(operator), media_type=CONTENT_TYPE_LATEST)

    @api.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        from redan.report.html import page

        return HTMLResponse(page(manual.document(api.openapi(), desk.settings)))

    return api
