"""An audit from start to finish."""

import sys
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from typing import Any, NoReturn

from redan.auditor import freezing
from redan.auditor.baseline import GRANTED_ROWS, SAMPLED, BaselineScores, Chunk, granted, take_census
from redan.auditor.binding import bind_rules, refuse_constant
from redan.auditor.caveats import NanTrackingScorer, text_notes
from redan.auditor.limited import QueryAudit, fingerprinted
from redan.auditor.moving import chances, refuse_fpr
from redan.auditor.repeats import UnsteadyError
from redan.auditor.result import FORMAT, Result
from redan.auditor.rows import Part, evaded_at, stacked, tabulate
from redan.auditor.searching import RunContext, SearchRunner
from redan.auditor.settings import AuditSettings
from redan.auditor.summary import curve, summarise
from redan.core.errors import InputError
from redan.core.progress import Progress
from redan.core.spool import Spool, Values, join_rows
from redan.core.stats import rank_at_fpr
from redan.data import Table, digest
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.inputs import AlignedModel, open_for, threshold_in_force
from redan.models.libraries import libraries
from redan.rules.choose import RulesSource
from redan.rules.resolve import as_resolved
from redan.search.problem import Problem

_LIBRARIES = ("numpy", "scipy", "numba", "polars")


def audit_table(
    model: Any,
    table: Table,
    rules: RulesSource,
    settings: AuditSettings,
    options: Options,
    progress: Progress,
    site: RunContext = RunContext(),  # noqa: B008
) -> Result:
    """Bound the cost of evading `model` for each malicious row of `table`, a chunk at a time."""
    benign, malicious = table.counts
    if not malicious:
        raise InputError(
            f"{table.source} has no malicious rows to audit. Name their label with --malicious, or give y."
        )
    given, options = table, settings.shown_in(options)
    bound, written, threat = bind_rules(model, given, options, rules)
    detector, table = bound.detector, bound.table
    budget = threat.budget_for(settings.budget)

    census = take_census(bound, settings, progress)
    # Labels are all alike on malicious rows alone, and a target that is paid by the query is not probed.
    if settings.access == "full" or benign or not census.audited.count:
        refuse_constant(bound, census.audited, census.benign)
    threshold, origin = _threshold(detector, census.benign, settings, table.source)
    record: dict[str, Any] = {
        "format": FORMAT,
        "kind": "audit",
        **vars(settings),
        "budget": budget,
        "threshold": threshold,
        "threshold_from": origin,
        "digests": {"model": detector.digest or census.behaviour(), "data": digest(table)},
        "rules": as_resolved(written, threat),
    }

    noting = NanTrackingScorer(detector.score)
    problem = Problem(threat, noting, None, threshold, budget, settings.effort, settings.seed)
    inputs = record | {
        "read by": [_own_version(), options.zeros, options.malicious, options.benign, detector.notes]
    }
    parts, searched, fallback = _examine(
        SearchRunner(bound, census, noting, site, inputs, progress), problem, settings
    )
    first = parts[0]

    summary = summarise(problem, parts, census.benign) | first.outcome.summary
    if detector.session is not None:
        # The number expected in one query each: a benign row that few draws flag still raises alarms.
        summary["false_positives"] = round(census.benign.total)
        if not first.outcome.summary:
            summary["mean_chances"] = chances(problem, parts, census.benign)
    rows = partial(tabulate, parts, threat, table.categories, budget)
    if site.folder and searched.lowered and summary["features"]:
        sample = list(evaded_at(rows(), freezing.sample(summary, settings.seed)))
        X = join_rows([parts[number].chunk.X[index] for number, index, _ in sample])
        try:
            again = replace(searched, score=detector.score)
            summary["freezing"] = freezing.freezing(
                again, X, stacked([s[2] for s in sample]), summary, options.jobs
            )
        except NotLowerable as reason:
            # The model disagreed with its form, so no proof from that form may stand.
            formless = replace(open_for(model, given, options), lower=partial(_refuse_form, reason))
            return audit_table(formless, given, rules, settings, options, progress, site)
    notes = [*table.notes, *text_notes(table, threat)]
    if (settings.attack or first.outcome.summary) and max(table.counts) > GRANTED_ROWS:
        notes.append(SAMPLED)
    record |= {
        "fingerprint": fingerprinted(_in_memory(bound, settings), problem, first.X, first.outcome.verdicts)
        if settings.fingerprint
        else None,
        "model": {
            "description": detector.description,
            "notes": [*detector.notes, *noting.notes],
            "no_form": fallback,
            "moves": detector.session is not None,
        },
        "data": {
            "source": table.source,
            "malicious": malicious,
            "benign": benign,
            "skipped": dict(table.skipped),
            "notes": notes,
        },
        "versions": _versions(),
        "summary": summary,
        "curve": curve(parts, budget),
    }
    return Result(record, rows)


def _refuse_form(reason: NotLowerable) -> NoReturn:
    raise reason


def _threshold(detector: Detector, benign: Values, settings: AuditSettings, source: str) -> tuple[float, str]:
    if settings.fpr is not None:
        refuse_fpr(detector)
        if not benign.count:
            raise InputError(
                f"--fpr needs benign rows, and {source} has none. Add some, or give --threshold."
            )
        return benign.ranked([rank_at_fpr(benign.count, settings.fpr)])[0], "fpr"
    threshold, origin = threshold_in_force(detector, settings.threshold)
    if origin == "assumed" and settings.require is not None:
        raise InputError(
            "This model has no threshold of its own, and --require should not rest on an assumed one. "
            "Give --threshold or --fpr."
        )
    return threshold, origin


def _examine(
    searching: SearchRunner, problem: Problem, settings: AuditSettings
) -> tuple[Spool[Part], Problem, str | None]:
    """Search with full access if the settings grant it and the model's answers are steady; else attack."""
    if settings.access == "full":
        try:
            return searching.run(problem, settings.attack)
        except UnsteadyError:
            if settings.attack is not None:
                raise InputError(
                    f"The model gives one row different scores, which {settings.attack} would take for "
                    "evasions. Leave out --attack."
                ) from None
    return _inquire(searching.bound, problem, searching.census, settings, searching.progress), problem, None


def _inquire(
    bound: AlignedModel, problem: Problem, census: BaselineScores, settings: AuditSettings, progress: Progress
) -> Spool[Part]:
    """An attacker with limited access carries what it learns from row to row, so all are one chunk."""
    chunk = Chunk(*map(join_rows, zip(*census.chunks, strict=True)))
    inquiry = QueryAudit(_in_memory(bound, settings), problem, chunk.X, settings, progress)
    return Spool([Part(chunk, inquiry.run(chunk.scores, census.benign.joined(GRANTED_ROWS)))])


def _in_memory(bound: AlignedModel, settings: AuditSettings) -> AlignedModel:
    return replace(bound, table=granted(bound.table, settings.seed))


def _versions() -> dict[str, str]:
    names = [name for name in (*_LIBRARIES, *libraries()) if name in sys.modules]
    loaded = {name: str(getattr(sys.modules[name], "__version__", "unknown")) for name in names}
    return {"redan": _own_version(), "python": sys.version.split()[0]} | loaded


@cache
def _own_version() -> str:
    return version("redan")
