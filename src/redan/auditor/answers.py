"""Resuming an audit with limited access, by recording the model's answers and replaying them.

An attack depends only on its seed and on the answers that it gets. Run again, it asks the same rows in the
same calls, so it reaches the point where it stopped without a query, and with the same counts.
"""

import hashlib
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from redan.auditor import provenance
from redan.auditor.journal import RecordFile
from redan.auditor.randomness import differ, rounding_slack
from redan.auditor.result import Result
from redan.auditor.settings import AuditSettings
from redan.core.arrays import Floats, Matrix
from redan.core.errors import InputError
from redan.core.hashing import row_hashes
from redan.core.progress import Progress
from redan.core.spool import join_rows
from redan.models.inputs import AlignedModel
from redan.models.remote import Remote

# A record is the digest of a call's rows, and then scores.
_DIGEST_BYTES = hashlib.sha256().digest_size
_SCORE = np.dtype("<f8")
# Each answer is written at once, which outlasts a kill. A power cut may lose this many seconds of them.
SYNC_SECONDS = 1.0
# A model that no file identifies is asked again about this many rows of the last calls replayed.
# An attack's rows lie near the decision boundary, where another model shows soonest.
CHECKED_ROWS = 16
# Other answers show another model, and not a random one, if they hold this many times.
CHECK_REPEATS = 8


class _ModelChangedError(Exception):
    """The recorded answers are another model's."""


def resuming(
    audit: Callable[..., Result], folder: Path, model: object, settings: AuditSettings, progress: Progress
) -> Result:
    """Run `audit`, which takes the keyword `journaled`, from the answers of a stopped run in `folder`."""
    journals: list[AnswerJournal] = []

    def journaled(aligned: AlignedModel) -> AlignedModel:
        detector = aligned.detector
        remote = model if isinstance(model, Remote) else None
        if detector.session or (detector.stateful and not remote):
            # A pool's draws and a guard's memory died with the process. Only asking again rebuilds them.
            return aligned
        inputs: list[object] = [vars(settings) | {"time_limit": None}, provenance.reading_key(aligned)]
        inputs += [detector.description, detector.digest, detector.names]
        # A pickle's file only names the code that it runs. A service remembers, so it is never asked twice.
        known = bool(remote or (detector.digest and not aligned.options.trust_pickle))
        journal = AnswerJournal(folder, inputs, detector.score, known, remote.batch_rows if remote else None)
        journals.append(journal)
        if journal.recorded:
            progress(f"Resuming after {journal.recorded:,} answered queries", 0, 0)
        return replace(aligned, detector=replace(detector, score=journal.score))

    try:
        result = audit(journaled=journaled)
        for journal in journals:
            journal.check_model()
        return result
    except (_ModelChangedError, InputError) as error:
        # Replayed, the answers that led to a refusal would lead to it again, even once the model is mended.
        for journal in journals:
            if not journal.interrupted and not isinstance(error.__cause__, OSError):
                journal.truncate(0)
        if isinstance(error, InputError):
            raise
    finally:
        for journal in journals:
            journal.close()
    progress("The model has changed, so the audit starts afresh", 0, 0)
    return resuming(audit, folder, model, settings, progress)


class AnswerJournal(RecordFile):
    """A score function that records its answers, and first gives those of an earlier run.

    Each recorded answer is given once, so rows that are asked about twice get their two answers in order.
    `known` says that `inputs` identify the model. A call is recorded `batch_rows` at a time, or else whole.
    """

    def __init__(
        self,
        folder: Path,
        inputs: object,
        ask: Callable[[Matrix], Floats],
        known: bool,
        batch_rows: int | None,
    ) -> None:
        super().__init__(folder, inputs)
        self._ask = ask
        self._known = known
        self._batch_rows = batch_rows
        self._answers: dict[bytes, bytearray] = defaultdict(bytearray)
        for _, record in self.read():
            self._answers[record[:_DIGEST_BYTES]] += record[_DIGEST_BYTES:]
        self.recorded = sum(map(len, self._answers.values())) // _SCORE.itemsize
        # Whether the last call failed in the model, which says nothing against the journal.
        self.interrupted = False
        self._unchecked: deque[tuple[Matrix, Floats]] = deque(maxlen=CHECKED_ROWS)
        self._synced_at = -np.inf

    def score(self, X: Matrix) -> Floats:
        count = X.shape[0]
        digest = hashlib.sha256(row_hashes(X).tobytes()).digest()
        recorded = self._answers.get(digest, bytearray())
        parts = [np.frombuffer(recorded[: count * _SCORE.itemsize], _SCORE)]
        del recorded[: count * _SCORE.itemsize]
        replayed = len(parts[0])
        if replayed and not self._known:
            self._unchecked.append((X[:replayed][-CHECKED_ROWS:].copy(), parts[0][-CHECKED_ROWS:]))
        step = self._batch_rows or max(1, count)
        for first in range(replayed, count, step):
            self.check_model()
            self.interrupted = True
            parts.append(np.asarray(self._ask(X[first : first + step]), _SCORE))
            self.interrupted = False
            self.append(digest + parts[-1].tobytes())
            if time.monotonic() > self._synced_at + SYNC_SECONDS:
                self.sync()
                self._synced_at = time.monotonic()
        return np.concatenate(parts)

    def check_model(self) -> None:
        """Raise if the model steadily contradicts the answers that were last replayed."""
        if not self._unchecked:
            return
        X, recorded = (join_rows(parts) for parts in zip(*self._unchecked, strict=True))
        self._unchecked.clear()
        # The lowest scores and the highest, so that a model that gives labels is asked about both kinds.
        order = np.argsort(recorded, kind="stable")
        chosen = np.union1d(order[: CHECKED_ROWS // 2], order[-CHECKED_ROWS // 2 :])
        X, recorded = X[chosen], recorded[chosen]
        slack = rounding_slack(recorded)
        self.interrupted = True
        now = self._ask(X)
        changed = differ(recorded, now, slack).any() and not any(
            differ(now, self._ask(X), slack).any() for _ in range(CHECK_REPEATS - 1)
        )
        self.interrupted = False
        if changed:
            raise _ModelChangedError
