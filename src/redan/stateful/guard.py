"""The guard: a detector's verdicts, made careful near rows that it has flagged."""

import copy
import hashlib
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from redan.core import limits
from redan.core.arrays import Bools, Matrix
from redan.core.errors import InputError
from redan.models.detector import Detector
from redan.models.inputs import threshold_in_force
from redan.stateful.nearness import EXCUSED, FLAGGED, KNOWN, PASSED, SUSPECTED, scale_of
from redan.stateful.panel import Opinions, Panel
from redan.stateful.settings import GuardSettings
from redan.stateful.shelf import Shelf
from redan.stateful.sketch import FLOW, RECORD, Sketcher
from redan.stateful.trail import CROWD, ENDS, JOINS, RETRIES, Trails

# Within this multiple of the reach, any member of a pool can flag a row.
WARY = 2.0
# The next version of a passed row differs from it in at most this share of its scale, or in two edits.
VERSION = 0.2
_LOTS, _TAG, _EVENT_ROWS = 1024, 8, 4096


@dataclass(frozen=True)
class Alert:
    """A row that the model alone would have passed. It is for the defender's log, never for the client."""

    # Its position in the batch.
    row: int
    # "walk": near a flagged query. "known-bad": near a preloaded row. "repeat": suspected before.
    # "veto": farther from either, and flagged by a member of the pool that was not drawn.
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

    It only ever adds flags to the model's. Workers act as one guard when they have the same model, threshold,
    settings and `secret`, and each passes what the others `publish` to `absorb`. Without a secret, a random
    one is made. `publish` is called with one event (88 bytes a row) by each `answer` that met new rows or
    numbers, and should only queue it. `clock` gives the seconds by which a pool moves.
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
        self.model, self.settings, self.publish = detector, settings or GuardSettings(), publish
        self.threshold = threshold_in_force(detector, threshold)[0]
        if not np.isfinite(self.threshold) or (detector.session and self.threshold != 0.5):
            raise InputError(
                f"The threshold is {threshold!r}. Give a finite score, or none for a pool that moves."
            )
        self._secret = hashlib.sha256(secrets.token_bytes(32) if secret is None else secret).digest()
        self._tag = self._keyed(b"events", repr((RECORD.descr, detector.digest, self.threshold)), _TAG)
        self._sketcher = Sketcher(self._secret)
        self._panel = Panel(detector, self.threshold, self._secret, self.settings.period, clock)
        # The user's model need not be safe to call from two threads.
        self._lock, self._scoring = threading.Lock(), threading.Lock()
        # Flagged rows share one lot, or a client could make its own probes the first to be forgotten.
        self._passed, self._flagged = Shelf(self.settings.memory, _LOTS), Shelf(self.settings.memory)
        self._known, self._trails = Shelf(limits.KNOWN_ROWS.most), Trails(_LOTS)
        self._counts = dict.fromkeys(("queries", "flagged", "suspected", "repeats", "absorbed", "refused"), 0)

    def answer(self, X: Matrix, client: str = "") -> Answer:
        """Verdicts on rows in the model's column order, dense or CSR, as if they came one by one."""
        flagged, alerts, fresh = np.ones(X.shape[0], bool), list[Alert](), []
        if not len(flagged):
            return Answer(flagged, alerts, flagged)
        records, owner = self._sketcher.records(X), int.from_bytes(self._keyed(b"client", client, 4))
        records["owner"], keys, kinds, moves = owner, records["key"], records["kind"], records["move"]
        numbers = records["numbers"].tolist()
        with self._scoring:
            opinions = self._panel.opinions(X, keys)
        for row, key in enumerate(keys.tolist()):
            if opinions.unscored[row]:
                continue
            with self._lock:
                record = self._recall(key)
                self._counts["repeats"] += record is not None
                # A suspicion of numbers can lapse, or one false positive could block a service for good.
                lapses = numbers[row] and record is not None and record["kind"] == SUSPECTED
                if record is None or (lapses and not opinions.some[row] and _is_routine(record)):
                    kind, alert = self._judge(records, row, opinions, record["repeats"] if lapses else 0)
                else:
                    kind, alert = int(record["kind"]), None
                    if kind > FLAGGED and not opinions.every[row]:
                        reason = "known-bad" if kind == KNOWN else "repeat"
                        alert = Alert(row, reason, 0, bool(record["owner"] == owner))
                kinds[row] = min(kind, SUSPECTED)
                if new := record is None or (lapses and kind < FLAGGED):
                    (self._passed if kind < FLAGGED else self._flagged).add(records, row, key, owner)
                if numbers[row]:
                    moves[row] |= ENDS if kind < FLAGGED else JOINS
                    self._trails.follow(records[row])
                if new or numbers[row]:
                    fresh.append(row)
            flagged[row] = kind >= FLAGGED or opinions.every[row]
            if alert:
                alerts.append(alert)
        with self._lock:
            self._counts["queries"] += len(flagged)
            self._counts["flagged"] += int(np.count_nonzero(flagged))
            self._counts["suspected"] += len(alerts)
        if fresh and self.publish:
            self.publish(self._tag + (records if len(fresh) == len(records) else records[fresh]).tobytes())
        return Answer(flagged, alerts, opinions.unscored)

    def preload(self, X: Matrix) -> None:
        """Flag these known-bad rows, and suspect their neighbours, for good. Each worker loads its own."""
        limits.KNOWN_ROWS.check(len(self._known) + X.shape[0], "The list of known-bad rows")
        records = self._sketcher.records(X)
        records["kind"] = KNOWN
        with self._lock:
            for row, key in enumerate(records["key"].tolist()):
                if key not in self._known.slots:
                    self._known.add(records, row, key, 0)
                if (passed := self._passed.recall(key)) is not None:
                    passed["kind"] = EXCUSED

    def absorb(self, *events: bytes) -> int:
        """Remember what a worker published, and count the rows that were new.

        Events may come twice, in any order, or from this guard itself. Where workers raced to different
        verdicts, the pass stands. An event that is malformed, or was made with another secret, model or
        threshold, is counted as `refused` and changes nothing. Pass a snapshot's events in one call.
        """
        # What is new is settled first. Otherwise each row added could push out the next one of a snapshot,
        # which would then be added in its turn, until the snapshot had replaced the whole memory.
        new: dict[int, tuple[Shelf, Any, int, int]] = {}
        with self._lock:
            for event in events:
                whole = event[:_TAG] == self._tag and len(event) % RECORD.itemsize == _TAG
                records = np.frombuffer(bytearray(event[_TAG:] if whole else b""), RECORD)
                kinds, owners = records["kind"].tolist(), records["owner"].tolist()
                if not whole or max(kinds, default=0) >= KNOWN:
                    self._counts["refused"] += 1
                    continue
                for record in records[records["move"] > 0]:
                    self._trails.follow(record)
                for row, key in enumerate(records["key"].tolist()):
                    shelf = self._passed if kinds[row] < FLAGGED else self._flagged
                    held = key in shelf.slots or key in self._passed.slots or key in self._known.slots
                    if not held and (key not in new or shelf is self._passed):
                        new[key] = shelf, records, row, owners[row]
            for key, (shelf, records, row, owner) in new.items():
                shelf.add(records, row, key, owner)
            self._counts["absorbed"] += len(new)
        return len(new)

    def snapshot(self) -> list[bytes]:
        """Events that hold all that is remembered of queries, to fill a store that has lost them."""
        with self._lock:
            records = np.concatenate([self._flagged.in_order(), self._passed.in_order()])
        records["move"] = 0
        starts = range(0, len(records), _EVENT_ROWS)
        return [self._tag + records[start : start + _EVENT_ROWS].tobytes() for start in starts]

    def counters(self) -> dict[str, int]:
        """`remembered` and `preloaded` are numbers of rows held now. The others only rise."""
        with self._lock:
            return self._counts | {
                "forgotten": self._passed.forgotten + self._flagged.forgotten,
                "preloaded": len(self._known),
                "remembered": len(self._passed) + len(self._flagged),
            }

    def copy(self) -> "Guard":
        """A guard that remembers what this one does now, goes its own way, and publishes nothing."""
        twin = copy.copy(self)
        with self._lock:
            state = copy.deepcopy((self._passed, self._flagged, self._known, self._trails, self._counts))
        twin._passed, twin._flagged, twin._known, twin._trails, twin._counts = state
        twin._lock, twin.publish = threading.Lock(), None
        return twin

    def _keyed(self, purpose: bytes, text: str, size: int) -> bytes:
        data = text.encode(errors="surrogatepass")
        return hashlib.blake2b(data, key=self._secret, digest_size=size, person=purpose).digest()

    def _recall(self, key: int) -> Any:
        for shelf in (self._known, self._passed, self._flagged):
            if key in shelf.slots:
                return shelf.recall(key)
        return None

    def _judge(self, records: Any, row: int, opinions: Opinions, repeats: int) -> tuple[int, Alert | None]:
        """A row's kind. The searches come first, so that their time does not tell the model's verdict."""
        passed, reach = self._passed, self.settings.reach
        scale = scale_of(records, row, passed.held, len(passed), self._flagged.held, len(self._flagged))
        near = self._nearest(records, row, scale, reach)
        wary = near or (self._nearest(records, row, scale, WARY * reach) if self._panel.moves else None)
        excused = crowded = False
        if wary:
            # A client that walks from its own flagged row gets no cover from other clients' traffic.
            version = max(2, int(VERSION * scale))
            excused = passed.among(records, row, PASSED, min(version, wary.distance), own=wary.same_client)
            if records["numbers"][row] and not excused:
                crowded = repeats >= CROWD or self._flagged.among(records, row, SUSPECTED, version, CROWD)
        lead = self._trails.lead(records[row], scale, reach) if records["numbers"][row] else None
        vouched = lead and passed.among(records, row, PASSED, lead.distance, own=lead.same_client)
        if opinions.drawn[row]:
            return FLAGGED, None
        if near and not (excused or crowded):
            return SUSPECTED, near
        if lead and not (vouched or lead.crowded or repeats > (0 if lead.distance else RETRIES)):
            records["move"][row] = ENDS * lead.weak
            return SUSPECTED, Alert(row, "repeat" if repeats else "walk", lead.distance, lead.same_client)
        if wary and not excused and opinions.some[row]:
            return SUSPECTED, Alert(row, "veto", wary.distance, wary.same_client)
        return EXCUSED if (near and excused) or vouched or opinions.some[row] else PASSED, None

    def _nearest(self, records: Any, row: int, scale: float, reach: float) -> Alert | None:
        edits, slot = self._flagged.nearest(records, row, scale, reach)
        if (known := self._known.nearest(records, row, scale, reach)[0]) >= 0 and not 0 <= edits < known:
            return Alert(row, "known-bad", known, False)
        if edits < 0:
            return None
        return Alert(row, "walk", edits, bool(self._flagged.held["owner"][slot] == records["owner"][row]))


def _is_routine(record: Any) -> bool:
    """Count a repeat of a suspected row with numbers, and say whether to judge it again: a flow, at once."""
    record["repeats"] = min(record["repeats"] + 1, CROWD)
    return bool(record["numbers"] == FLOW or record["repeats"] == CROWD)
