"""Fitting the audit of a live service into the most queries that the user allows."""

from dataclasses import replace

import numpy as np

from redan.attacks.fingerprint import QUERIES as FINGERPRINT_QUERIES
from redan.auditor.settings import AuditSettings
from redan.core.errors import InputError
from redan.data import Table
from redan.models.remote import Remote

# Beside the attacker's queries, a row takes one unedited, and at most one for a claim that was never sent.
REFEREE_QUERIES = 2
# Benign rows keep this share of the cap, however much the attack could use.
BENIGN_SHARE = 0.1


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
    per_row = (settings.queries or 0) + REFEREE_QUERIES
    reserved = FINGERPRINT_QUERIES if settings.fingerprint else 0
    available = remote.max_queries - reserved
    affordable = (available - min(len(benign), int(BENIGN_SHARE * available))) // per_row
    audited = min(len(malicious), settings.limit or max(1, affordable))
    if audited * per_row > available:
        raise InputError(
            f"The audit may take {reserved + audited * per_row:,} queries, and the cap is "
            f"{remote.max_queries:,}. Raise --max-queries, or lower --limit or --queries."
        )
    samples = []
    if settings.limit is None and audited < len(malicious):
        settings = replace(settings, limit=audited)
        samples.append(f"{audited:,} of the {len(malicious):,} malicious rows")
    if (left := available - audited * per_row) < len(benign):
        samples.append(f"{left:,} of the {len(benign):,} benign rows")
        kept = np.random.default_rng(settings.seed).choice(benign, left, replace=False)
        table = table.take(np.union1d(malicious, kept))
    if samples:
        note = f"To keep within --max-queries {remote.max_queries}, it samples {' and '.join(samples)}."
        table = replace(table, notes=(*table.notes, note))
    return table, settings
