"""The guard: a detector's verdicts, made careful near rows that it has flagged."""

import hashlib
import secrets
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from redan.auditor.binding import own_threshold
from redan.core.arrays import Bools, Matrix
from redan.defenses.guard.settings import GuardSettings
from redan.defenses.guard.sketch import RECORD, Sketcher
from redan.models.detector import Detector

PASSED, FLAGGED, SUSPECTED, KNOWN = range(4)


@dataclass(frozen=True)
class Alert:
    """A row that the model alone would have passed. It is for the defender's log, never for the client."""

    # Its position in the batch.
    row: int
    # "walk": near a flagged query. "known-bad": near a preloaded row. "repeat": suspected before.
    reason: str
    # Edits to that row.
    distance: int
    # Whether the same client sent that row.
    same_client: bool


@dataclass(frozen=True)
class Answer:
    """Only `flagged` may reach the client."""

    flagged: Bools
    alerts: list[Alert]
    # Rows that the model could not score. They are flagged, and not remembered.
    unscored: Bools


class Guard:
    """A detector with a memory. Every method is safe to call from several threads.

    Workers act as one guard when they have the same model, threshold, settings and `secret`, and each
    passes what the others `publish` to `absorb`. Without a secret, a random one is made. `publish` is
    called with one event (96 bytes a row) by each `answer` that met new rows, and should only queue it.
    """

    def __init__(
        self,
        detector: Detector,
        threshold: float | None = None,
        settings: GuardSettings | None = None,
        secret: bytes | None = None,
        publish: Callable[[bytes], None] | None = None,
    ) -> None:
        self.model, self.settings, self.publish = detector, settings or GuardSettings(), publish
        self.threshold = own_threshold(detector)[0] if threshold is None else threshold
        secret = hashlib.sha256(secrets.token_bytes(32) if secret is None else secret).digest()
        self._tag = hashlib.blake2b(
            repr((detector.digest, self.threshold)).encode(), key=secret, digest_size=8
        ).digest()
        self._sketcher, self._lock = Sketcher(secret), threading.Lock()
        self._kinds: dict[int, int] = {}
        self._counts: Counter[str] = Counter()
        self._flagged = np.zeros(0, RECORD)

    def answer(self, X: Matrix, client: str = "") -> Answer:
        """Verdicts on rows in the model's column order, dense or CSR, as if they came one by one."""
        records, alerts = self._sketcher.records(X), []
        with self._lock:
            scores = self.model.score(X)
            flagged, fresh = ~(scores <= self.threshold), []
            for row, record in enumerate(records):
                if (kind := self._kinds.get(int(record["key"]))) is None:
                    apart = np.bitwise_count(self._flagged["code"] ^ record["code"]).sum(axis=1)
                    near = len(apart) and apart.min() <= record["size"] / 2
                    record["kind"] = kind = FLAGGED if flagged[row] else SUSPECTED if near else PASSED
                    if kind == SUSPECTED:
                        alerts.append(Alert(row, "walk", int(apart.min()), True))
                    self._keep(records[row : row + 1])
                    fresh.append(row)
                flagged[row] = kind != PASSED
            self._counts.update(queries=len(records), flagged=int(flagged.sum()), suspected=len(alerts))
        if fresh and self.publish:
            self.publish(self._tag + records[fresh].tobytes())
        return Answer(flagged, alerts, np.isnan(scores))

    def preload(self, X: Matrix) -> None:
        """Flag these known-bad rows, and suspect their neighbours, for good. Each worker loads its own."""
        records = self._sketcher.records(X)
        records["kind"] = KNOWN
        with self._lock:
            self._keep(records)

    def absorb(self, event: bytes) -> int:
        """Remember what a worker published, and count the rows that were new.

        Events may come twice, in any order, or from this guard itself. One that is malformed, or was made
        with another secret, model or threshold, is counted as `refused` and changes nothing.
        """
        with self._lock:
            if event[:8] != self._tag or len(event) % RECORD.itemsize != 8:
                self._counts["refused"] += 1
                return 0
            return self._keep(np.frombuffer(event, RECORD, offset=8))

    def snapshot(self) -> list[bytes]:
        """Events that hold all that is remembered, to fill a store that has lost them."""
        with self._lock:
            return [self._tag + self._flagged.tobytes()]

    def counters(self) -> dict[str, int]:
        """`remembered` and `preloaded` are numbers of rows held now. The others only rise."""
        names = (
            "queries",
            "flagged",
            "suspected",
            "repeats",
            "absorbed",
            "refused",
            "forgotten",
            "preloaded",
        )
        with self._lock:
            return {name: self._counts[name] for name in names} | {"remembered": len(self._kinds)}

    def _keep(self, records: Any) -> int:
        records = records[[key not in self._kinds for key in records["key"].tolist()]]
        self._kinds.update(zip(records["key"].tolist(), records["kind"].tolist(), strict=True))
        self._flagged = np.r_[self._flagged, records[records["kind"] % 2 == 1]]
        return len(records)
