"""An audit from start to finish."""

import hashlib
import sys
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from redan.attacks.adv_bot import AdvBot
from redan.auditor.binding import Bound, bind_rules, own_threshold, refuse_constant
from redan.auditor.chances import chances, over_every_draw, refuse_fpr
from redan.auditor.referee import Verdicts
from redan.auditor.result import FORMAT, Result
from redan.auditor.rows import tabulate
from redan.auditor.runner import run
from redan.auditor.settings import Settings
from redan.auditor.summary import curve, summarise
from redan.core.arrays import Floats, Ints, Matrix
from redan.core.errors import InputError, suggestion
from redan.core.progress import Progress
from redan.data import Table, digest
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.parity import checked
from redan.rules.choose import RulesSource
from redan.rules.edits import broken
from redan.rules.resolve import as_resolved
from redan.rules.threat import settle
from redan.search.plan import plan
from redan.search.problem import Problem, Search
from redan.training.metrics import threshold_at_fpr

# What --attack can name in place of the full search: a function of the problem and the whole table.
ATTACKS: dict[str, Any] = {"adv-bot": AdvBot}
_LIBRARIES = ("numpy", "scipy", "numba", "polars", "sklearn", "xgboost", "lightgbm", "catboost", "torch")


def audit_table(
    model: Any, table: Table, rules: RulesSource, settings: Settings, options: Options, progress: Progress
) -> Result:
    """Bound the cost of evading `model` for each malicious row of `table`."""
    if table.y is None or not table.y.any():
        raise InputError(
            f"{table.source} has no malicious rows to audit. Name their label with --malicious; in Python, y is 1."
        )
    if settings.attack is not None and settings.attack not in ATTACKS:
        hint = suggestion(settings.attack, ATTACKS) or f" Choose from: {', '.join(ATTACKS)}."
        raise InputError(f"There is no attack {settings.attack!r}.{hint}")
    malicious, benign = np.flatnonzero(table.y == 1), np.flatnonzero(table.y == 0)
    bound, written, threat = bind_rules(model, table, options, rules)
    detector, table = bound.detector, bound.table
    budget = threat.budget if settings.budget is None else settings.budget
    if budget is None:
        raise InputError(f"{threat.source} sets no budget for these numeric columns. Give one with --budget.")
    budget = float(settle(budget))
    audited = _sample(malicious, settings)

    scored = np.r_[audited, benign]
    scores = detector.score(table.X if len(audited) == len(malicious) else table.X[scored])
    scores = scores[scored] if len(audited) == len(malicious) else scores
    refuse_constant(bound, scores)
    scores, benign_scores = np.split(scores, [len(audited)])
    threshold, origin = _threshold(detector, benign_scores, settings, table.source)

    flagged = np.flatnonzero(scores > threshold)
    X = table.X[audited[flagged]]
    problem = Problem(threat, detector.score, None, threshold, budget, settings.effort, settings.seed)
    verdicts, search, fallback = _search(bound, problem, X, scores[flagged], settings, options.jobs, progress)
    if detector.session is not None:
        verdicts = over_every_draw(verdicts, search)
    rows = tabulate(table, threat, audited, scores <= threshold, flagged, verdicts, budget, search.name)

    summary = summarise(table, problem, rows, verdicts, X, benign_scores)
    summary["unscored"] = int(np.isnan(scores).sum())
    summary["broke_constraints"] = int(broken(threat, table.X[audited]).any(axis=1).sum())
    if detector.session is not None:
        summary["mean_chances"] = chances(problem, verdicts, X, scores[flagged], benign_scores)
    record = {
        "format": FORMAT,
        "kind": "audit",
        **vars(settings),
        "budget": budget,
        "threshold": threshold,
        "threshold_from": origin,
        "access": "full",
        "model": {"description": detector.description, "notes": list(detector.notes), "no_form": fallback},
        "data": {
            "source": table.source,
            "malicious": len(malicious),
            "benign": len(benign),
            "skipped": dict(table.skipped),
            "notes": list(table.notes),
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
    if settings.attack is not None:
        search = ATTACKS[settings.attack](problem, bound.table)
        return run(problem, search, X, jobs, progress), search, None
    try:
        lowered = checked(bound.detector, X, scores, ~problem.threat.frozen, settings.seed)
        full = replace(problem, lowered=lowered)
        search = plan(full)
        return run(full, search, X, jobs, progress), search, None
    except NotLowerable as reason:
        search = plan(problem)
        return run(problem, search, X, jobs, progress), search, str(reason)


def _behaviour(*scores: Floats) -> str:
    """A model with no file is known by its scores on the data."""
    return hashlib.sha256(np.concatenate(scores).astype(np.float32).tobytes()).hexdigest()


def _versions() -> dict[str, str]:
    loaded = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    return {"redan": _own_version(), "python": sys.version.split()[0]} | loaded


@cache
def _own_version() -> str:
    return version("redan")
