"""`redan.guard`."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

from redan.api.arguments import LabelValues, label_texts, model_options
from redan.auditor.settings import AuditSettings
from redan.data import Labels, Table, table_from
from redan.models.detector import Options
from redan.stateful import Guard, GuardSettings
from redan.stateful.guarded import Guarded


def guard(
    model: Any,
    *,
    threshold: float | None = None,
    known_bad: Any = None,
    memory: int = 100_000,
    reach: float = 1.0,
    period: float = 3600.0,
    secret: str | bytes | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    trust_pickle: bool = False,
    zeros: Literal["missing", "value"] | None = None,
) -> Guarded:
    """Put a detector behind the guard of `redan serve`, which flags walks away from rows that it flagged.

    `predict(X, client)` gives the verdicts, `answer` adds alerts for your log, and `audit` measures it.
    `model` and rows are as in `audit`. `known_bad` holds rows to preload. Without a `secret`, one is drawn.
    """
    labels, settings = (
        Labels(None, label_texts(malicious), label_texts(benign)),
        GuardSettings(memory, reach, period),
    )
    threshold = AuditSettings(threshold=threshold).threshold

    def read(X: Any) -> tuple[Table, Options]:
        options = replace(model_options(X, labels, zeros, trust_pickle, 1), threshold=threshold)
        return X if isinstance(X, Table) else table_from(X), options

    key = secret.encode() if isinstance(secret, str) else secret
    guarded = Guarded(model, partial(Guard, threshold=threshold, settings=settings, secret=key), read)
    if known_bad is not None:
        guarded.preload(known_bad)
    return guarded
