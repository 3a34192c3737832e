"""Setting up the audit of a guard, which gives verdicts only and proves nothing."""

from dataclasses import replace

import numpy as np

from redan.auditor.gate import require_measurable
from redan.auditor.moving import refuse_fpr
from redan.auditor.settings import AuditSettings
from redan.core.arrays import Floats, Matrix
from redan.core.errors import InputError
from redan.core.stats import threshold_at_fpr
from redan.data import Table
from redan.models.detector import Detector, Options
from redan.models.function import never_lower
from redan.models.inputs import AlignedModel, open_inputs, threshold_in_force
from redan.stateful.guard import Guard
from redan.stateful.guarded import Guarded
from redan.stateful.settings import Block, GuardSettings


def behind_guard(
    model: object, table: Table, settings: AuditSettings, options: Options, block: Block = "none"
) -> tuple[Detector, AuditSettings, dict[str, object]]:
    """The target of an audit, the settings to audit it with, and the result's fields about the guard.

    What `redan.guard` returns is copied. Any other model gets a new guard with the mode `block`, whose secret
    comes from the seed and whose pool is not redrawn meanwhile.
    """
    if settings.access not in ("labels", "transfer"):
        raise InputError(
            "A guard gives verdicts only. Use --access labels or transfer, or one of their attacks."
        )
    origin: str
    if isinstance(model, Guarded):
        if (settings.threshold, settings.fpr, block) != (None, None, "none"):
            raise InputError(
                "This guard has its threshold already, and its mode. "
                "Leave out --threshold, --fpr and --block."
            )
        guard = model.fork(table, options)
        own_threshold, origin = threshold_in_force(guard.model)
        if guard.threshold != own_threshold:
            origin = "given"
    else:
        guard_settings = GuardSettings(block=block)
        aligned = open_inputs(model, table, settings.shown_in(options))
        threshold, origin = aligned.threshold, aligned.threshold_origin
        if settings.fpr is not None:
            threshold = _threshold_at(settings.fpr, aligned)
            origin = "fpr"
        secret = str(settings.seed).encode()
        guard = Guard(aligned.unaligned, threshold, guard_settings, secret, clock=lambda: 0.0)
    fields: dict[str, object] = {
        "guard": True,
        "block": guard.settings.block,
        "threshold": guard.threshold,
        "threshold_from": origin,
        "fpr": settings.fpr,
    }
    return _as_target(guard), replace(settings, threshold=None, fpr=None), fields


def _threshold_at(fpr: float, aligned: AlignedModel[Table]) -> float:
    refuse_fpr(aligned.detector)
    benign = np.flatnonzero(aligned.table.y == 0)
    require_measurable(fpr, len(benign), aligned.table.source)
    return threshold_at_fpr(aligned.detector.score(aligned.table.X[benign]), fpr)


def _as_target(guard: Guard) -> Detector:
    """The guard as a stateful detector, whose scores are 1 for flagged and 0 otherwise."""

    def score(X: Matrix) -> Floats:
        answer = guard.answer(X)
        return np.where(answer.unscored, np.nan, answer.flagged)

    if guard.settings.blocks_suspects:
        note = "The guard is sent the unedited rows first, in the data's order, and remembers them."
    else:
        note = "This guard raises alerts and stops no walk. To measure one that blocks, give --block client."
    model = guard.model
    return Detector(
        description=f"{model.description}, behind a guard",
        score=score,
        lower=never_lower("its guard gives verdicts only"),
        threshold=0.5,
        names=model.names,
        width=model.width,
        # A pool's notes speak of proofs, which this audit does not give.
        notes=(note,) if model.session else (*model.notes, note),
        digest=model.digest,
        stateful=True,
        unknown_values=model.unknown_values,
        native=model.native,
        training_rows=model.training_rows,
    )
