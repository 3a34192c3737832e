"""The adapter for a detector behind HTTP: a rate-limited client of `POST /v1/predict`, as `redan serve` has.

A service gives verdicts only, and may remember what it is asked, so no answered query is ever sent twice.
"""

import itertools
import json
import math
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from numbers import Integral, Real
from typing import TypeAlias
from urllib.parse import urlsplit, urlunsplit

import numpy as np

from redan.core import limits
from redan.core.arrays import Floats, Matrix, to_csr
from redan.core.errors import InputError, first_line, require
from redan.core.text import plural
from redan.data.cells import SPARSE_FROM_COLUMNS
from redan.models.detector import Detector, Options
from redan.models.function import never_lower

KEY_VARIABLE = "REDAN_API_KEY"
# The defaults of `Remote`.
RATE = 500.0
TIMEOUT = 10.0
MAX_QUERIES = 50_000
# A request holds at most this many rows, and at most a tenth of a second's worth, which keeps the rate even.
_MAX_BATCH_ROWS = 100
_REQUESTS_PER_SECOND = 10
# The statuses that mean "not now", how often in a row a service may give them, and the longest wait that
# it can ask for.
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_MAX_ATTEMPTS = 8
_MAX_WAIT_SECONDS = 30
# Larger settings would overflow the system's timers.
_MAX_SETTING = 1e9
_REMEDIES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: f"Put a valid key in {KEY_VARIABLE}.",
    HTTPStatus.FORBIDDEN: f"Put a valid key in {KEY_VARIABLE}.",
    HTTPStatus.UNPROCESSABLE_ENTITY: "Give data that the service's model can score.",
    HTTPStatus.TOO_MANY_REQUESTS: "Lower --rate.",
}

_JsonRow: TypeAlias = dict[str, float | str | None]


def is_url(model: object) -> bool:
    """Whether the model is given as the address of a service."""
    return isinstance(model, str) and re.match(r"https?://", model, re.IGNORECASE) is not None


@dataclass(frozen=True)
class Remote:
    """Where a service that speaks `POST /v1/predict` is, and how hard it may be asked. A query is one row."""

    url: str
    # None takes the key from $REDAN_API_KEY, if that is set.
    api_key: str | None = field(default=None, repr=False)
    # Queries a second.
    rate: float = RATE
    # Seconds to wait for an answer.
    timeout: float = TIMEOUT
    # Queries in all, whoever asks them.
    max_queries: int = MAX_QUERIES

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_valid = is_url(self.url) and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_valid = False
        # The address goes into reports, so it must hold no secret, and this message does not repeat it.
        if not is_valid or "@" in parts.netloc or parts.query or parts.fragment:
            raise InputError(
                "The service's address should look like http://127.0.0.1:8000, with no password or query. "
                f"Give a key in {KEY_VARIABLE}."
            )
        for name, kind in (("rate", Real), ("timeout", Real), ("max_queries", Integral)):
            value = getattr(self, name)
            if not isinstance(value, kind) or not 0 < float(value) <= _MAX_SETTING:
                raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give a positive number.")

    @property
    def batch_rows(self) -> int:
        """The most rows in one request."""
        return max(1, min(_MAX_BATCH_ROWS, int(self.rate / _REQUESTS_PER_SECOND)))

    def detector(self, options: Options) -> Detector:
        """Its scores are 1 for flagged and 0 otherwise."""
        client = _ServiceClient(self)
        names = client.feature_names()
        columns = names or options.data.names
        return Detector(
            f"the service at {self.url}",
            score=lambda X: client.verdicts(X, columns),
            lower=never_lower("it is a service, which gives verdicts only"),
            threshold=0.5,
            names=names,
            notes=("A service may remember its queries, so a second audit can differ from this one.",),
            stateful=True,
        )


@dataclass(frozen=True)
class _Reply:
    status: int
    headers: Mapping[str, str]
    # The parsed JSON, or None if the body is none.
    body: object


class _ServiceClient:
    """Sends rows to a service, within its `Remote`'s rate and total of queries."""

    def __init__(self, remote: Remote) -> None:
        import ssl

        self.remote = remote
        self.httpx = require("httpx", "Auditing a service")
        parts = urlsplit(remote.url)
        self.base = urlunsplit(parts._replace(path=parts.path.rstrip("/").removesuffix("/v1/predict")))
        # Neither a proxy from the environment nor a redirect: rows and key go to the named address only.
        self.http = self.httpx.Client(
            headers=_headers(remote.api_key),
            timeout=remote.timeout,
            follow_redirects=False,
            trust_env=False,
            # The system's trusted certificates, or those of $SSL_CERT_FILE, as for a private service.
            verify=ssl.create_default_context() if parts.scheme == "https" else True,
        )
        self.answered = 0
        self.next_request_at = 0.0
        self.batch_rows = remote.batch_rows

    def __del__(self) -> None:
        if hasattr(self, "http"):
            self.http.close()

    def feature_names(self) -> tuple[str, ...] | None:
        """The names that the service reads, if it tells. Otherwise it is sent the data's own."""
        match self._request("GET", "/v1/features"):
            case _Reply(status=HTTPStatus.OK, body={"features": list(names)}):
                if names and all(isinstance(name, str) for name in names):
                    return tuple(names)
        return None

    def verdicts(self, X: Matrix, names: tuple[str, ...]) -> Floats:
        """1 for each row that the service flags, and 0 for the others."""
        if self.answered + X.shape[0] > self.remote.max_queries:
            raise InputError(
                f"The audit stopped after {self.answered:,} queries to {self.base}, short of its cap. "
                "Raise --max-queries, or lower --limit or --queries."
            )
        flagged: list[bool] = []
        while (done := len(flagged)) < X.shape[0]:
            flagged += self._predict(_json_rows(X[done : done + self.batch_rows], names))
        return np.array(flagged, np.float64)

    def _predict(self, rows: list[_JsonRow]) -> list[bool]:
        """The verdicts. If the service finds the rows too many, there are none, and later batches shrink."""
        reply = self._post_rows(rows)
        match reply:
            case _Reply(status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE) if len(rows) > 1:
                self.batch_rows = len(rows) // 2
                return []
            case _Reply(status=HTTPStatus.OK, body={"flagged": list(flagged)}):
                if len(flagged) == len(rows) and all(verdict in (0, 1) for verdict in flagged):
                    self.answered += len(rows)
                    return flagged
        raise InputError(f"{self.base}/v1/predict {_complaint(reply, len(rows))}")

    def _post_rows(self, rows: list[_JsonRow]) -> _Reply:
        """Send the rows when the rate allows, and again for as long as the service is busy."""
        body = json.dumps({"rows": rows}, separators=(",", ":"))
        for _ in range(_MAX_ATTEMPTS):
            time.sleep(max(0, self.next_request_at - time.monotonic()))
            self.next_request_at = time.monotonic() + len(rows) / self.remote.rate
            reply = self._request("POST", "/v1/predict", body)
            if reply.status not in _BUSY:
                break
            asked = reply.headers.get("retry-after", "")
            seconds = min(int(asked), _MAX_WAIT_SECONDS) if re.fullmatch(r"[0-9]{1,9}", asked) else 1
            self.next_request_at = max(self.next_request_at, time.monotonic() + seconds)
        return reply

    def _request(self, method: str, path: str, body: str | None = None) -> _Reply:
        """One exchange, bounded in time and size however slowly or endlessly the service answers."""
        url = self.base + path
        deadline = time.monotonic() + self.remote.timeout
        content = bytearray()
        try:
            with self.http.stream(method, url, content=body) as response:
                for chunk in response.iter_raw():
                    content += chunk
                    limits.ANSWER_BYTES.check(len(content), f"The answer of {url}")
                    if time.monotonic() > deadline:
                        raise self.httpx.ReadTimeout("")
        except self.httpx.TimeoutException as error:
            raise InputError(
                f"{url} did not answer in {self.remote.timeout:g} s. Check the service, or raise --timeout."
            ) from error
        except (self.httpx.HTTPError, self.httpx.InvalidURL, UnicodeError) as error:
            raise InputError(
                f"Cannot reach {url}: {first_line(error)}. Check the address, and that the service runs."
            ) from error
        try:
            parsed = json.loads(content)
        except (ValueError, RecursionError):
            parsed = None
        return _Reply(response.status_code, response.headers, parsed)


def _headers(api_key: str | None) -> dict[str, str]:
    key = (os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key).strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError("The API key has a space or a character beyond ASCII. Give one key alone.")
    headers = {"content-type": "application/json", "accept-encoding": "identity"}
    if key:
        headers["authorization"] = f"Bearer {key}"
    return headers


def _json_rows(X: Matrix, names: tuple[str, ...]) -> list[_JsonRow]:
    """Every cell by its name; of a wide table, only those that are not 0."""
    X = to_csr(X)
    zeros: _JsonRow = dict.fromkeys(names if len(names) < SPARSE_FROM_COLUMNS else (), 0)
    cells = [
        (names[column], _json_cell(value))
        for column, value in zip(X.indices.tolist(), X.data.tolist(), strict=True)
    ]
    return [zeros | dict(cells[start:end]) for start, end in itertools.pairwise(X.indptr)]


def _json_cell(value: float) -> float | str | None:
    """JSON has no NaN or infinity, so a missing cell is null and an infinite one is text."""
    if math.isnan(value):
        return None
    if math.isinf(value):
        return json.dumps(value)
    # The commonest cell is shorter as "1" than as "1.0".
    return 1 if value == 1 else value


def _complaint(reply: _Reply, rows: int) -> str:
    """What is wrong with a reply that holds no verdicts, and the remedy."""
    if reply.status == HTTPStatus.OK:
        return f'did not answer {plural(rows, "row")} with {{"flagged": [...]}}. Check the address.'
    if HTTPStatus.MULTIPLE_CHOICES <= reply.status < HTTPStatus.BAD_REQUEST:
        return f"redirects (status {reply.status}), and Redan follows no redirect. Give the final address."
    detail = ""
    if isinstance(reply.body, dict) and "detail" in reply.body:
        detail = f": {str(reply.body['detail'])[:400].rstrip('.')}"
    remedy = _REMEDIES.get(reply.status, "Check the address and the service's log.")
    return f"answered with status {reply.status}{detail}. {remedy}"
