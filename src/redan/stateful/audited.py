"""Setting up an audit of a guard, which gives verdicts only and proves nothing."""

from dataclasses import replace
from typing import Any

import numpy as np

from redan.auditor.moving import refuse_fpr
from redan.auditor.settings import AuditSettings
from redan.core.errors import InputError
from redan.core.stats import threshold_at_fpr
from redan.data import Table
from redan.models.detector import Detector, Options
from redan.models.inputs import bind, open_for, threshold_in_force
from redan.stateful.guard import Guard
from redan.stateful.guarded import Guarded, as_target


def behind_guard(
    model: Any, table: Table, settings: AuditSettings, options: Options
) -> tuple[Detector, AuditSettings, dict[str, Any]]:
    """The target, the settings to audit it with, and the record's fields on the threshold behind it.

    A model gets a new guard, whose secret comes from the seed and whose pool does not move meanwhile.
    """
    if settings.access not in ("labels", "transfer"):
        raise InputError(
            "A guard gives verdicts only. Use --access labels or transfer, or one of their attacks."
        )
    if isinstance(model, Guarded):
        if (settings.threshold, settings.fpr) != (None, None):
            raise InputError("This guard has its threshold already. Leave out threshold and fpr.")
        guard = model.fork(table, options)
        threshold, origin = guard.threshold, threshold_in_force(guard.model)
        return (
            as_target(guard),
            settings,
            _fields(threshold, origin[1] if threshold == origin[0] else "given"),
        )
    detector = open_for(model, table, settings.shown_in(options))
    threshold, source = threshold_in_force(detector, settings.threshold)
    if settings.fpr is not None:
        refuse_fpr(detector)
        bound = bind(detector, table, options)
        if not len(benign := np.flatnonzero(bound.table.y == 0)):
            raise InputError(f"--fpr needs benign rows, and {table.source} has none. Give --threshold.")
        threshold, source = threshold_at_fpr(bound.detector.score(bound.table.X[benign]), settings.fpr), "fpr"
    guard = Guard(detector, threshold, secret=str(settings.seed).encode(), clock=float)
    fields = _fields(threshold, source) | {"fpr": settings.fpr}
    return as_target(guard), replace(settings, threshold=None, fpr=None), fields


def _fields(threshold: float, origin: str) -> dict[str, Any]:
    return {"guard": True, "threshold": threshold, "threshold_from": origin}
