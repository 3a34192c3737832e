"""A service that the user runs, as a detector that gives verdicts only and may remember what it is asked."""

import json
import math
import os
import re
import time
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any
from urllib.parse import urlsplit, urlunsplit

import numpy as np

from redan.core import limits
from redan.core.arrays import Floats, Matrix, to_csr
from redan.core.errors import InputError, first_line, require
from redan.core.text import counted
from redan.data.cells import WIDE
from redan.models.detector import Detector, Options
from redan.models.function import unlowerable

KEY_VARIABLE = "REDAN_API_KEY"
RATE, TIMEOUT, MAX_QUERIES = 500.0, 10.0, 50_000
_BATCH = 100
# How often in a row a service may answer "not now", and the longest wait that it can ask for, in seconds.
_REFUSALS, _LONGEST_WAIT = 8, 30


def is_url(model: Any) -> bool:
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
            sound = is_url(self.url) and bool(parts.hostname) and parts.port != 0
        except ValueError:
            sound = False
        # The address goes into reports, so it must hold no secret, and this message does not repeat it.
        if not sound or "@" in parts.netloc or parts.query or parts.fragment:
            raise InputError(
                "The service's address should look like http://127.0.0.1:8000, with no password or query. "
                f"Give a key in {KEY_VARIABLE}."
            )
        for name, kind in (("rate", Real), ("timeout", Real), ("max_queries", Integral)):
            value = getattr(self, name)
            if not isinstance(value, kind) or not 0 < float(value) <= 1e9:
                raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give a positive number.")

    def detector(self, options: Options) -> Detector:
        """Its scores are 1 for flagged and 0 otherwise."""
        client = _Client(self)
        names = client.features()
        columns = names or options.data.names
        return Detector(
            f"the service at {self.url}",
            lambda X: client.verdicts(X, columns),
            unlowerable("it is a service, which gives verdicts only"),
            0.5,
            names=names,
            notes=("A service may remember its queries, so a second audit can differ from this one.",),
            stateful=True,
        )


class _Client:
    def __init__(self, remote: Remote) -> None:
        self.remote, self.httpx = remote, require("httpx", "Auditing a service")
        parts = urlsplit(remote.url)
        self.base = urlunsplit(parts._replace(path=parts.path.rstrip("/").removesuffix("/v1/predict")))
        key = (os.environ.get(KEY_VARIABLE, "") if remote.api_key is None else remote.api_key).strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise InputError("The API key has a space or a character beyond ASCII. Give one key alone.")
        headers = {"content-type": "application/json", "accept-encoding": "identity"}
        # Neither a proxy from the environment nor a redirect: rows and key go to the named address only.
        self.http = self.httpx.Client(
            headers=headers | ({"authorization": f"Bearer {key}"} if key else {}),
            timeout=remote.timeout,
            follow_redirects=False,
            trust_env=False,
            verify=_certificates() if parts.scheme == "https" else True,
        )
        self.sent, self.due, self.batch = 0, 0.0, max(1, min(_BATCH, int(remote.rate / 10)))

    def __del__(self) -> None:
        if hasattr(self, "http"):
            self.http.close()

    def features(self) -> tuple[str, ...] | None:
        """The names that the service reads, if it tells. Otherwise it is sent the data's own."""
        match self._request("GET", "/v1/features"):
            case 200, _, {"features": list(names)} if names and all(isinstance(n, str) for n in names):
                return tuple(names)
        return None

    def verdicts(self, X: Matrix, names: tuple[str, ...]) -> Floats:
        if self.sent + X.shape[0] > self.remote.max_queries:
            raise InputError(
                f"The audit stopped after {self.sent:,} queries to {self.base}, short of its cap. "
                "Raise --max-queries, or lower --limit or --queries."
            )
        flagged: list[bool] = []
        while len(flagged) < X.shape[0]:
            flagged += self._predict(_rows(X[len(flagged) : len(flagged) + self.batch], names))
        return np.array(flagged, np.float64)

    def _predict(self, rows: list[dict[str, Any]]) -> list[bool]:
        """The verdicts; none if the rows were too many. Only a request that was turned away is sent again."""
        body = json.dumps({"rows": rows}, separators=(",", ":"))
        for _ in range(_REFUSALS):
            time.sleep(max(0, self.due - time.monotonic()))
            self.due = time.monotonic() + len(rows) / self.remote.rate
            status, headers, answer = self._request("POST", "/v1/predict", body)
            if status not in (429, 503):
                break
            wait = headers.get("retry-after", "")
            wait = int(wait) if re.fullmatch(r"[0-9]{1,9}", wait) else 1
            self.due = max(self.due, time.monotonic() + min(wait, _LONGEST_WAIT))
        match status, answer:
            case 413, _ if len(rows) > 1:
                self.batch = len(rows) // 2
                return []
            case 200, {"flagged": list(said)} if len(said) == len(rows) and all(v in (0, 1) for v in said):
                self.sent += len(rows)
                return said
        raise InputError(f"{self.base}/v1/predict {_complaint(status, answer, len(rows))}")

    def _request(self, method: str, path: str, body: str | None = None) -> tuple[int, Any, Any]:
        """The status, the headers, and the body as JSON, or None if it is not."""
        url, text, deadline = self.base + path, bytearray(), time.monotonic() + self.remote.timeout
        try:
            with self.http.stream(method, url, content=body) as response:
                for chunk in response.iter_raw():
                    text += chunk
                    limits.ANSWER_BYTES.check(len(text), f"The answer of {url}")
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
            return response.status_code, response.headers, json.loads(text)
        except (ValueError, RecursionError):
            return response.status_code, response.headers, None


def _certificates() -> Any:
    """The system's trusted certificates, or those of $SSL_CERT_FILE, as for a private service."""
    import ssl

    return ssl.create_default_context()


def _rows(X: Matrix, names: tuple[str, ...]) -> list[dict[str, Any]]:
    """Every cell by its name; of a wide table, only those that are not 0."""
    X, blank = to_csr(X), dict.fromkeys(names if len(names) < WIDE else (), 0)
    cells = [(names[j], _cell(value)) for j, value in zip(X.indices.tolist(), X.data.tolist(), strict=True)]
    return [blank | dict(cells[X.indptr[row] : X.indptr[row + 1]]) for row in range(X.shape[0])]


def _cell(value: float) -> float | str | None:
    if math.isfinite(value):
        return 1 if value == 1 else value
    return None if math.isnan(value) else json.dumps(value)


def _complaint(status: int, answer: Any, rows: int) -> str:
    if status == 200:
        return f'did not answer {counted(rows, "row")} with {{"flagged": [...]}}. Check the address.'
    if 300 <= status < 400:
        return f"redirects (status {status}), and Redan follows no redirect. Give the final address."
    said = (
        f": {str(answer['detail'])[:400].rstrip('.')}"
        if isinstance(answer, dict) and "detail" in answer
        else ""
    )
    remedy = {
        401: f"Put a valid key in {KEY_VARIABLE}.",
        403: f"Put a valid key in {KEY_VARIABLE}.",
        422: "Give data that the service's model can score.",
        429: "Lower --rate.",
    }.get(status, "Check the address and the service's log.")
    return f"answered with status {status}{said}. {remedy}"
