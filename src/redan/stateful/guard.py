"""The guard: a model's verdicts, with alerts on queries near flagged ones, which it blocks only if told to.

Its two promises hold by construction. With `block="none"` a verdict is the model's, and the history is not
consulted for it: so the guard adds no false positive, and no client changes another's verdicts. With
`block="client"` each client has a history of its own, which no other client's rows enter or evict from.
"""

import copy
import hashlib
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from redan.core import limits
from redan.core.arrays import Bools, Floats, Matrix
from redan.core.errors import InputError
from redan.models.detector import Detector
from redan.models.inputs import threshold_in_force
from redan.stateful.history import QueryBatch, QueryHistory
from redan.stateful.scorer import MemberVerdicts, PoolScorer, fixed_verdicts
from redan.stateful.settings import GuardSettings
from redan.stateful.sketch import CLEARED, FLAGGED, KNOWN, RECORD, Records, Sketcher
from redan.stateful.store import SketchCache

# The groups into which a history that all clients share divides them.
_SHARDS = 1024
# An event is a tag of this many bytes, which identifies the guard's set-up, and then records.
_TAG_BYTES = 8
_SNAPSHOT_EVENT_ROWS = 4096


@dataclass(frozen=True)
class Alert:
    """A row that the guard suspects and the model passes. It is for the operator, never for the client."""

    # Its position in the batch.
    row: int
    # "walk": near a flagged query. "known-bad": at or near a preloaded row. "repeat": suspected before.
    # "veto": farther from those, and flagged by a member of the pool that was not drawn.
    reason: str
    # Edits to that row.
    distance: int
    # Whether the same client sent that row.
    same_client: bool
    # Whether the client was told "flagged".
    blocked: bool


@dataclass(frozen=True)
class Answer:
    """The outcome of a batch of queries. Only `flagged` may reach the client."""

    flagged: Bools
    alerts: list[Alert]
    # Rows that the model could not score. They are flagged, and not remembered.
    unscored: Bools


class Guard:
    """A detector with a history of its queries. Every method is safe to call from several threads.

    Workers act as one guard if they are built alike, and each passes to `absorb` what the others `publish`.
    `publish` is given one event (88 bytes a row) by each `answer` that has news, and should only queue it.
    `secret` keys the sketches and a pool's draws, and is random by default. `clock` times a pool's redraws.
    """

    def __init__(
        self,
        detector: Detector,
        threshold: float | None = None,
        settings: GuardSettings | None = None,
        secret: bytes | None = None,
        publish: Callable[[bytes], None] | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        if detector.stateful:
            raise InputError("This target remembers its queries already. Guard the model behind it.")
        self.model = detector
        self.settings = settings or GuardSettings()
        self.publish = publish
        self.threshold, _ = threshold_in_force(detector, threshold)
        if not np.isfinite(self.threshold) or (detector.session and self.threshold != 0.5):
            raise InputError(
                f"The threshold is {threshold!r}. Give a finite score, or none for a pool that moves."
            )
        self._secret = hashlib.sha256(secrets.token_bytes(32) if secret is None else secret).digest()
        setup = repr((RECORD.descr, detector.digest, self.threshold, self.settings.block))
        self._tag = self._keyed_hash(b"events", setup, _TAG_BYTES)
        self._sketcher = Sketcher(self._secret)
        self.pool = (
            PoolScorer(detector.lower(), self._secret, self.settings, clock) if detector.session else None
        )
        # The user's model need not be safe to call from two threads.
        self.model_lock = threading.Lock()
        # Guards the three fields below.
        self._lock = threading.Lock()
        self._known = SketchCache(limits.KNOWN_ROWS.most)
        self._histories: dict[int, QueryHistory] = {}
        self._counts = dict.fromkeys(("queries", "flagged", "suspected", "repeats", "absorbed", "refused"), 0)

    def answer(self, X: Matrix, client: str = "", scores: Floats | None = None) -> Answer:
        """Judge the rows `X`, in the model's column order, as if `client` sent them one by one.

        `scores` are the model's for them, if the caller has those already. A pool ignores them.
        """
        flagged = np.ones(X.shape[0], bool)
        if not len(flagged):
            return Answer(flagged, [], flagged)
        client_id = int.from_bytes(self._keyed_hash(b"client", client, 8))
        queries = self._sketcher.records(X)
        queries["client"] = client_id
        keys = queries["key"].tolist()
        model = self._model_verdicts(X, keys, scores)
        batch = QueryBatch(queries, client_id, keys, model)
        alerts = []
        news = []
        repeats = 0
        with self._lock:
            history = self._history(client_id)
        for row, unscored in enumerate(model.unscored.tolist()):
            if unscored:
                continue
            with self._lock:
                status, evidence, seen_before, is_news = history.observe(batch, row)
            flagged[row] = self._verdict(status, model, row)
            if evidence:
                alerts.append(Alert(row, *evidence, blocked=bool(flagged[row])))
            if is_news:
                news.append(row)
            repeats += seen_before
        with self._lock:
            self._counts["queries"] += len(flagged)
            self._counts["flagged"] += int(np.count_nonzero(flagged))
            self._counts["suspected"] += len(alerts)
            self._counts["repeats"] += repeats
        if news and self.publish:
            self.publish(self._tag + (queries if len(news) == len(queries) else queries[news]).tobytes())
        return Answer(flagged, alerts, model.unscored)

    def preload(self, X: Matrix) -> None:
        """Remember the rows `X` as known bad, for good. They are not published: each worker loads its own."""
        limits.KNOWN_ROWS.check(len(self._known) + X.shape[0], "The list of known-bad rows")
        records = self._sketcher.records(X)
        records["status"] = KNOWN
        keys = records["key"].tolist()
        with self._lock:
            for row, key in enumerate(keys):
                if key not in self._known.slots:
                    self._known.add(records, row, key, client=0)
            # Such a row may have passed before, but must no longer clear its neighbours.
            for history in self._histories.values():
                for key in history.passed.slots.keys() & self._known.slots.keys():
                    history.passed.records["status"][history.passed.slots[key]] = CLEARED

    def absorb(self, *events: bytes) -> int:
        """Remember the `events` that workers published, and return the number of rows that were new.

        Events may come twice, in any order, or from this guard itself. Where workers raced to different
        verdicts, the pass stands. An event that is malformed, or comes from a guard that was built otherwise,
        is counted as `refused` and changes nothing. Pass a snapshot's events in one call.
        """
        # The new rows are chosen before any is added. Otherwise each could evict the next one of a snapshot,
        # which would then be added in its turn, until the snapshot had replaced the whole history.
        new: dict[tuple[QueryHistory, int], tuple[SketchCache, Records, int, int]] = {}
        with self._lock:
            for event in events:
                records = self._records_of(event)
                if records is None:
                    self._counts["refused"] += 1
                    continue
                fields = records[["key", "client", "status", "run_effect"]].tolist()
                for row, (key, client_id, status, run_effect) in enumerate(fields):
                    history = self._history(client_id)
                    if run_effect:
                        history.runs.update(records[row])
                    cache = history.cache_for(status)
                    stored = key in cache.slots or key in history.passed.slots or key in self._known.slots
                    if not stored and ((history, key) not in new or cache is history.passed):
                        new[history, key] = cache, records, row, client_id
            for (_, key), (cache, records, row, client_id) in new.items():
                cache.add(records, row, key, client_id)
            self._counts["absorbed"] += len(new)
        return len(new)

    def snapshot(self) -> list[bytes]:
        """Events that hold every remembered query, for a worker or a Redis that lacks them."""
        with self._lock:
            records = np.concatenate([np.zeros(0, RECORD), *(c.oldest_first() for c in self._caches())])
        records["run_effect"] = 0
        return [
            self._tag + records[start : start + _SNAPSHOT_EVENT_ROWS].tobytes()
            for start in range(0, len(records), _SNAPSHOT_EVENT_ROWS)
        ]

    def counters(self) -> dict[str, int]:
        """Statistics. `remembered` and `preloaded` are numbers of rows held now, and the others only rise."""
        with self._lock:
            return self._counts | {
                "forgotten": sum(cache.evicted for cache in self._caches()),
                "preloaded": len(self._known),
                "remembered": sum(map(len, self._caches())),
            }

    def copy(self) -> "Guard":
        """An independent guard that remembers what this one does now, and publishes nothing."""
        other = copy.copy(self)
        with self._lock:
            state = copy.deepcopy((self._known, self._histories, self._counts))
        other._known, other._histories, other._counts = state
        other._lock = threading.Lock()
        other.publish = None
        return other

    def _model_verdicts(self, X: Matrix, keys: list[int], scores: Floats | None) -> MemberVerdicts:
        with self.model_lock:
            if self.pool:
                return self.pool.verdicts(X, keys)
            return fixed_verdicts(self.model.score(X) if scores is None else scores, self.threshold)

    def _verdict(self, status: int, model: MemberVerdicts, row: int) -> bool:
        """What the client is told of a row to which the history gave this status."""
        if self.settings.block == "none":
            return model.drawn[row]
        if self.settings.block == "known":
            return status == KNOWN or model.drawn[row]
        # The status includes the draw of the first time that the row was sent, which therefore stands.
        return status >= FLAGGED or model.all_members[row]

    def _history(self, client_id: int) -> QueryHistory:
        """The history by which this client is judged: its own, or the one that all share."""
        isolated = self.settings.block == "client"
        owner = client_id if isolated else 0
        if owner not in self._histories:
            shards = 1 if isolated else _SHARDS
            self._histories[owner] = QueryHistory(self.settings, self._known, shards, self.pool is not None)
        return self._histories[owner]

    def _caches(self) -> list[SketchCache]:
        return [cache for history in self._histories.values() for cache in (history.flagged, history.passed)]

    def _records_of(self, event: bytes) -> Records | None:
        """The records of an event, or None if it is to be refused."""
        if event[:_TAG_BYTES] != self._tag or len(event) % RECORD.itemsize != _TAG_BYTES:
            return None
        records = np.frombuffer(bytearray(event[_TAG_BYTES:]), RECORD)
        return records if max(records["status"].tolist(), default=0) < KNOWN else None

    def _keyed_hash(self, purpose: bytes, text: str, size: int) -> bytes:
        data = text.encode(errors="surrogatepass")
        return hashlib.blake2b(data, key=self._secret, digest_size=size, person=purpose).digest()
