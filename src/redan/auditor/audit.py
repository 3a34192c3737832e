"""An audit from start to finish."""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from redan.attacks.adv_bot import AdvBot
from redan.auditor.binding import Bound, bind_rules, own_threshold, refuse_constant
from redan.auditor.caveats import Watched, text_notes
from redan.auditor.limited import Inquiry, Outcome, fingerprinted
from redan.auditor.moving import chances, over_every_draw, refuse_fpr
from redan.auditor.referee import Verdicts
from redan.auditor.repeats import UnsteadyError, differ, slack_of, watched
from redan.auditor.result import FORMAT, Result
from redan.auditor.rows import tabulate
from redan.auditor.runner import run
from redan.auditor.settings import Settings
from redan.auditor.summary import curve, summarise
from redan.core.arrays import Floats, Ints, Matrix
from redan.core.errors import InputError
from redan.core.progress import Progress
from redan.data import Table, digest
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.parity import checked
from redan.rules.choose import RulesSource
from redan.rules.edits import broken
from redan.rules.resolve import as_resolved
from redan.search.plan import plan
from redan.search.problem import Problem, Search
from redan.training.metrics import threshold_at_fpr

# What --attack can name in place of the full search: a function of the problem and the whole table.
ATTACKS: dict[str, Callable[[Problem, Table], Search]] = {"adv-bot": AdvBot}
_LIBRARIES = ("numpy", "scipy", "numba", "polars", "sklearn", "xgboost", "lightgbm", "catboost", "torch")


def audit_table(
    model: Any, table: Table, rules: RulesSource, settings: Settings, options: Options, progress: Progress
) -> Result:
    """Bound the cost of evading `model` for each malicious row of `table`."""
    if table.y is None or not table.y.any():
        raise InputError(
            f"{table.source} has no malicious rows to audit. Name their label with --malicious, or give y."
        )
    malicious, benign = np.flatnonzero(table.y == 1), np.flatnonzero(table.y == 0)
    options = replace(
        options, given_threshold=settings.threshold is not None, gated=settings.require is not None
    )
    bound, written, threat = bind_rules(model, table, options, rules)
    detector, table = bound.detector, bound.table
    budget = threat.budget_for(settings.budget)
    audited = _sample(malicious, settings)

    scored = np.r_[audited, benign]
    scores = detector.score(table.X if len(audited) == len(malicious) else table.X[scored])
    scores = scores[scored] if len(audited) == len(malicious) else scores
    # Labels are all alike on malicious rows alone, and a target that is paid by the query is not probed.
    if settings.access == "full" or len(benign) or np.isnan(scores).all():
        refuse_constant(bound, scores)
    scores, benign_scores = np.split(scores, [len(audited)])
    threshold, origin = _threshold(detector, benign_scores, settings, table.source)

    noting = Watched(detector.score)
    problem = Problem(threat, noting, None, threshold, budget, settings.effort, settings.seed)
    found, fallback = _examine(
        bound, problem, audited, scores, benign_scores, settings, options.jobs, progress
    )
    flagged, verdicts = found.caught, found.verdicts
    X = table.X[audited[flagged]]
    rows = tabulate(table, threat, audited, found.missed, flagged, verdicts, budget, found.attack)
    rows = rows.with_columns(found.columns)

    summary = summarise(table, problem, rows, verdicts, X, table.rows[audited[flagged]], benign_scores)
    summary["unscored"] = int(np.isnan(scores).sum())
    summary["broke_constraints"] = int(broken(threat, table.X[audited]).any(axis=1).sum())
    summary |= found.summary
    if detector.session is not None:
        # The number expected in one query each: a benign row that few draws flag still raises alarms.
        summary["false_positives"] = round(float(np.nansum(benign_scores)))
    record = {
        "format": FORMAT,
        "kind": "audit",
        **vars(settings),
        "budget": budget,
        "threshold": threshold,
        "threshold_from": origin,
        "fingerprint": fingerprinted(bound, problem, X, verdicts) if settings.fingerprint else None,
        "model": {
            "description": detector.description,
            "notes": [*detector.notes, *noting.notes],
            "no_form": fallback,
            "moves": detector.session is not None,
        },
        "data": {
            "source": table.source,
            "malicious": len(malicious),
            "benign": len(benign),
            "skipped": dict(table.skipped),
            "notes": [*table.notes, *text_notes(table, threat)],
        },
        "digests": {"model": detector.digest or _behaviour(scores, benign_scores), "data": digest(table)},
        "versions": _versions(),
        "summary": summary,
        "curve": curve(rows, budget),
        "rules": as_resolved(written, threat),
    }
    return Result(record, rows)


def _sample(malicious: Ints, settings: Settings) -> Ints:
    if settings.limit is None or settings.limit >= len(malicious):
        return malicious
    return np.sort(np.random.default_rng(settings.seed).choice(malicious, settings.limit, replace=False))


def _threshold(
    detector: Detector, benign_scores: Floats, settings: Settings, source: str
) -> tuple[float, str]:
    if settings.fpr is not None:
        refuse_fpr(detector)
        if not len(benign_scores):
            raise InputError(
                f"--fpr needs benign rows, and {source} has none. Add some, or give --threshold."
            )
        return threshold_at_fpr(benign_scores, settings.fpr), "fpr"
    if settings.threshold is not None:
        return settings.threshold, "given"
    threshold, origin = own_threshold(detector)
    if origin == "assumed" and settings.require is not None:
        raise InputError(
            "This model has no threshold of its own, and --require should not rest on an assumed one. "
            "Give --threshold or --fpr."
        )
    return threshold, origin


def _examine(
    bound: Bound,
    problem: Problem,
    audited: Ints,
    scores: Floats,
    benign_scores: Floats,
    settings: Settings,
    jobs: int,
    progress: Progress,
) -> tuple[Outcome, str | None]:
    """Search with full access if the settings grant it and the model's answers are steady; else attack."""
    if settings.access == "full":
        flagged, moves = np.flatnonzero(scores > problem.threshold), bound.detector.session is not None
        X, missed = bound.table.X[audited[flagged]], scores <= problem.threshold
        try:
            verdicts, search, fallback = _search(bound, problem, X, scores[flagged], settings, jobs, progress)
            if fallback and differ(scores, problem.score(bound.table.X[audited]), slack_of(scores)).any():
                raise UnsteadyError
        except UnsteadyError:
            if settings.attack is not None:
                raise InputError(
                    f"The model gives one row different scores, which {settings.attack} would take for "
                    "evasions. Leave out --attack."
                ) from None
        else:
            verdicts = over_every_draw(verdicts, search) if moves else verdicts
            means = (
                {"mean_chances": chances(problem, verdicts, X, scores[flagged], benign_scores)}
                if moves
                else {}
            )
            return Outcome(search.name, flagged, missed, verdicts, [], means), fallback
    inquiry = Inquiry(bound, problem, bound.table.X[audited], settings, progress)
    return inquiry.run(scores, benign_scores), None


def _search(
    bound: Bound,
    problem: Problem,
    X: Matrix,
    scores: Floats,
    settings: Settings,
    jobs: int,
    progress: Progress,
) -> tuple[Verdicts, Search, str | None]:
    """The verdicts, the search that gave them and, where it had to do without a lowered form, why."""
    # Without a form, all rests on the model's single answers.
    asked = replace(problem, score=watched(problem.score, slack_of(scores)))
    if settings.attack is not None:
        search = ATTACKS[settings.attack](problem, bound.table)
        return run(asked, search, X, jobs, progress), search, None
    try:
        lowered = checked(bound.detector, X, scores, ~problem.threat.frozen, settings.seed)
        full = replace(problem, lowered=lowered)
        search = plan(full)
        return run(full, search, X, jobs, progress), search, None
    except NotLowerable as reason:
        search = plan(asked)
        return run(asked, search, X, jobs, progress), search, str(reason)


def _behaviour(*scores: Floats) -> str:
    """A model with no file is known by its scores on the data."""
    return hashlib.sha256(np.concatenate(scores).astype(np.float32).tobytes()).hexdigest()


def _versions() -> dict[str, str]:
    loaded = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    return {"redan": _own_version(), "python": sys.version.split()[0]} | loaded


@cache
def _own_version() -> str:
    return version("redan")
