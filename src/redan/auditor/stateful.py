"""Auditing a target that remembers. Each question changes it, so none is put twice and all are counted."""

from dataclasses import replace

import numpy as np

from redan.attacks.fingerprint import QUERIES as FINGERPRINT
from redan.auditor.repeats import row_keys
from redan.auditor.settings import AuditSettings
from redan.core.arrays import Bools, Matrix
from redan.core.errors import InputError
from redan.data import Table
from redan.models.remote import Remote

# Beside the attacker's queries, a row takes one unedited, and at most one for a claim that was never sent.
_REFEREE = 2
# Benign rows keep this share of the cap, however much the attack could use.
_BENIGN_SHARE = 0.1


class Transcript:
    """The verdicts that the attacker received."""

    def __init__(self) -> None:
        self._passed: dict[int, bool] = {}

    def hear(self, X: Matrix, passed: Bools) -> None:
        for key, verdict in zip(row_keys(X), passed.tolist(), strict=True):
            self._passed[key] = verdict or self._passed.get(key, False)

    def recall(self, X: Matrix) -> tuple[Bools, Bools]:
        """For each row, whether it was sent, and whether it ever passed."""
        verdicts = [self._passed.get(key) for key in row_keys(X)]
        return np.array([v is not None for v in verdicts], bool), np.array(
            [v is True for v in verdicts], bool
        )


def within_cap(remote: Remote, table: Table, settings: AuditSettings) -> tuple[Table, AuditSettings]:
    """The rows and settings of an audit that cannot run into the service's query cap, sampling if need be."""
    if settings.access not in ("labels", "transfer") or (settings.threshold, settings.fpr) != (None, None):
        raise InputError(
            "A service gives verdicts only, at its own threshold. Leave out --threshold and --fpr, "
            "and use --access labels or transfer."
        )
    if table.y is None:
        return table, settings
    malicious, benign = np.flatnonzero(table.y == 1), np.flatnonzero(table.y == 0)
    each, spare = (settings.queries or 0) + _REFEREE, remote.max_queries - settings.fingerprint * FINGERPRINT
    fitting = (spare - min(len(benign), int(_BENIGN_SHARE * spare))) // each
    rows = min(len(malicious), settings.limit or max(1, fitting))
    if rows * each > spare:
        raise InputError(
            f"The audit may take {remote.max_queries - spare + rows * each:,} queries, and the cap is "
            f"{remote.max_queries:,}. Raise --max-queries, or lower --limit or --queries."
        )
    notes, room = [], spare - rows * each
    if settings.limit is None and rows < len(malicious):
        settings = replace(settings, limit=rows)
        notes.append(f"{rows:,} of the {len(malicious):,} malicious rows")
    if room < len(benign):
        notes.append(f"{room:,} of the {len(benign):,} benign rows")
        kept = np.random.default_rng(settings.seed).choice(benign, room, replace=False)
        table = table.take(np.union1d(malicious, kept))
    if notes:
        note = f"To keep within --max-queries {remote.max_queries}, it samples {' and '.join(notes)}."
        table = replace(table, notes=(*table.notes, note))
    return table, settings
