"""An audit from start to finish: check the premises, score, search, check from outside, and summarise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from redan.auditor import freezing, gate, padding, provenance, reliance
from redan.auditor.baseline import GRANTED_ROWS, SAMPLED, BaselineScores, Chunk, granted_rows, score_baseline
from redan.auditor.binding import bind_rules, unbounded_tokens
from redan.auditor.comparison import require_comparable
from redan.auditor.moving import mean_chances, refuse_fpr
from redan.auditor.outside_check import OutsideCheck
from redan.auditor.query_audit import QueryAudit, fingerprint_target
from redan.auditor.randomness import UnsteadyError
from redan.auditor.readings import covering_notes, merge_readings
from redan.auditor.regression import what_got_worse
from redan.auditor.requirements import gate_checks
from redan.auditor.result import Result
from redan.auditor.rows import Part, tabulate
from redan.auditor.runner import NAN_NOTE, NanTrackingScorer
from redan.auditor.searching import RunContext, Searched, SearchRunner
from redan.auditor.settings import AuditSettings
from redan.auditor.summary import curve, summarise
from redan.core.errors import InputError, listing
from redan.core.progress import Progress
from redan.core.spool import Spool, join_rows
from redan.data import BaseTable, Table, indicator
from redan.models.detector import NotLowerable, Options
from redan.models.inputs import (
    THRESHOLD_SAMPLE,
    AlignedModel,
    ThresholdOrigin,
    require_agreement,
)
from redan.models.verdicts import check_assumed_threshold
from redan.report.commands import NO_INPUTS
from redan.report.folder import FORMAT
from redan.report.records import (
    AuditedData,
    AuditedModel,
    AuditHeader,
    AuditRecord,
    AuditSummary,
    DisagreementRecord,
    OutsideCheckRecord,
    ResolvedRules,
    RunInputs,
)
from redan.rules.choose import RulesSource
from redan.rules.resolve import as_resolved
from redan.rules.threat import Threat
from redan.search.problem import Problem

# A result lists its false positives up to this many, so that a later audit can pair them with its own.
MOST_LISTED_ALARMS = 20_000


def audit_table(
    model: object,
    table: BaseTable,
    rules: RulesSource,
    settings: AuditSettings,
    options: Options,
    progress: Progress,
    context: RunContext = RunContext(),  # noqa: B008
    container: object = None,
    earlier: Result | None = None,
    inputs: RunInputs = NO_INPUTS,
    with_reliance: bool = False,
    journaled: Callable[[AlignedModel], AlignedModel] = lambda aligned: aligned,
) -> Result:
    """Bound the cost of evading `model` for each malicious row of `table`, a chunk at a time.

    `container` is the caller's array, matrix or frame that `table` was made from, if any. `earlier` is the
    audit that this one must be no worse than, and `inputs` name this one's files in a message.
    `with_reliance` also measures how far the proofs rely on frozen columns. `journaled` gives the model
    whose answers are recorded, for a limited attacker to resume from.
    """
    if not table.counts[1]:
        raise InputError(
            f"{table.source} has no malicious rows to audit. Name their label with --malicious, or give y."
        )
    aligned, written, threat = bind_rules(model, table, settings.shown_in(options), rules)
    # An attack proves nothing, so it meets the likeliest reading alone, provided that the others agree.
    covers = settings.access == "full" and settings.attack is None
    require_agreement(aligned, [doubt for doubt in aligned.ambiguities if not (covers and doubt.coverable)])
    if not covers:
        aligned = journaled(replace(aligned, ambiguities=(), alternatives=()))
    budget = threat.budget_for(settings.budget)
    gated = settings.has_requirements or earlier is not None
    training_notes = gate.training_data_note(aligned, gated)
    if settings.require_fpr is not None:
        gate.require_gate_fpr_measurable(settings.require_fpr, table.counts[0], table.source)

    baselines = [score_baseline(reading, settings, progress) for reading in aligned.readings]
    threshold, origin = _threshold(aligned, baselines, settings, gated)
    header: AuditHeader = {
        "format": FORMAT,
        "kind": "audit",
        "budget": budget,
        "threshold": threshold,
        "fpr": settings.fpr,
        "attack": settings.attack,
        "limit": settings.limit,
        "require": settings.require,
        "require_detected": settings.require_detected,
        "require_fpr": settings.require_fpr,
        "baseline": settings.baseline,
        "tolerance": settings.tolerance,
        "effort": settings.effort,
        "seed": settings.seed,
        "access": settings.access,
        "queries": settings.queries,
        "threshold_from": origin,
        "digests": provenance.digests(aligned, baselines[0], written),
        "rules": cast(ResolvedRules, as_resolved(written, threat)),
    }
    if earlier is not None:
        require_comparable(earlier.record, header, inputs, table.counts[1])
    runners = [
        SearchRunner(
            aligned=reading,
            baseline=baseline,
            scorer=NanTrackingScorer(reading.detector.score),
            # A worker opens the model again, which gives only its likeliest reading.
            context=context if reading is aligned else replace(context, cluster=None),
            inputs={
                **vars(settings),
                **header,
                "time_limit": None,
                "read by": provenance.reading_key(reading),
            },
            progress=progress,
        )
        for reading, baseline in zip(aligned.readings, baselines, strict=True)
    ]
    problem = Problem(threat, aligned.detector.score, None, threshold, budget, settings.effort, settings.seed)
    unbounded = unbounded_tokens(aligned.detector, written, threat)
    audit = _Audit(
        runners, problem, settings, header, training_notes, container, earlier, with_reliance, unbounded
    )
    try:
        return audit.result()
    except NotLowerable as reason:
        # The model disagreed with its form after the search, so no proof from that form may stand.
        return audit.result(no_form=str(reason))


def _threshold(
    aligned: AlignedModel, baselines: Sequence[BaselineScores], settings: AuditSettings, gated: bool
) -> tuple[float, ThresholdOrigin]:
    """The threshold, and where it comes from. One that is set by `fpr` keeps to it under every reading."""
    if settings.fpr is not None:
        refuse_fpr(aligned.detector)
        source = aligned.table.source
        return max(gate.threshold_for_fpr(each.benign, settings.fpr, source) for each in baselines), "fpr"
    if aligned.threshold_origin == "assumed":
        if gated:
            raise InputError(
                "This model has no threshold of its own, and a gate should not rest on an assumed one. "
                "Give --threshold or --fpr."
            )
        scores = [values.joined(THRESHOLD_SAMPLE) for values in (baselines[0].audited, baselines[0].benign)]
        check_assumed_threshold(aligned.detector, np.concatenate(scores))
    return aligned.threshold, aligned.threshold_origin


@dataclass(frozen=True)
class _Audit:
    """An audit whose premises are checked and whose threshold is settled."""

    # One for each reading of the model, the likeliest first.
    runners: Sequence[SearchRunner]
    problem: Problem
    settings: AuditSettings
    header: AuditHeader
    training_notes: list[str]
    container: object
    earlier: Result | None
    with_reliance: bool
    # Why the rules allow edits that no search covers, if they do.
    unbounded: str | None

    @property
    def aligned(self) -> AlignedModel:
        return self.runners[0].aligned

    def result(self, no_form: str | None = None) -> Result:
        """Search, and write the record. With `no_form`, the reason for it, only the scores are used."""
        aligned, problem = self.aligned, self.problem
        searched = self._search(no_form)
        if self.unbounded:
            searched = searched.without_proofs(self.unbounded)
        out_of_time = self.runners[0].context.deadline.passed
        parts, outside, own_false_positives = self._checked_from_outside(searched)
        summary = self._summary(parts, own_false_positives)
        rows = partial(tabulate, parts, problem.threat, aligned.table.categories, problem.budget)
        one_reading = len(self.runners) == 1 and not (outside and outside["disagreement"])
        searches_again = searched.problem.lowered and one_reading and not out_of_time
        untracked = replace(searched.problem, score=aligned.detector.score)
        steady = aligned.detector.session is None
        wants_reliance = self.with_reliance and searches_again and steady
        if wants_reliance and (relied := reliance.measure(untracked, parts, summary, aligned)):
            summary["reliance"] = relied
        if searches_again and self.runners[0].context.folder:
            jobs = aligned.options.jobs
            if summary["features"]:
                summary["freezing"] = freezing.measure(untracked, parts, rows(), summary, jobs)
            if steady and (padded := padding.measure(untracked, parts, summary["malicious"], jobs)):
                summary["padding"] = padded
        fingerprint = None
        if self.settings.fingerprint:
            fingerprint = fingerprint_target(
                aligned.detector, self._granted(), problem, parts[0].X, parts[0].outcome.bounds
            )
        record: AuditRecord = {
            **self.header,
            "time_limit": self.settings.time_limit,
            "stopped_early": out_of_time and summary["open"] > 0,
            "fingerprint": fingerprint,
            "model": self._model_record(searched, summary["open"]),
            "data": self._data_record(parts),
            "outside_check": outside,
            "versions": provenance.versions(),
            "summary": summary,
            "curve": curve(parts, problem.budget),
        }
        result = Result(record, rows)
        if self.earlier is not None:
            record["worse"] = what_got_worse(self.earlier, result)
        record["checks"] = gate_checks(result, self.earlier, parts)
        return result

    def _search(self, no_form: str | None) -> Searched:
        """Search with full access if the settings grant it and the model is steady. Otherwise query it."""
        settings = self.settings
        problems = [replace(self.problem, score=runner.scorer) for runner in self.runners]
        if settings.access != "full":
            return self._query(problems[0])
        try:
            if settings.attack is not None:
                return self.runners[0].attack(problems[0], settings.attack)
            return merge_readings(
                [
                    runner.search(problem) if no_form is None else runner.search_scores(problem, no_form)
                    for runner, problem in zip(self.runners, problems, strict=True)
                ]
            )
        except UnsteadyError:
            if settings.attack is not None:
                raise InputError(
                    f"The model gives one row different scores, which {settings.attack} would take for "
                    "evasions. Leave out --attack."
                ) from None
            return self._query(problems[0])

    def _query(self, problem: Problem) -> Searched:
        """An attacker with limited access carries what it learns from row to row, so all are one chunk."""
        baseline = self.runners[0].baseline
        progress = self.runners[0].progress
        chunk = Chunk(*map(join_rows, zip(*baseline.chunks, strict=True)))
        audit = QueryAudit(
            self.aligned.detector,
            self._granted(),
            problem,
            chunk.X,
            self.settings,
            progress,
            self.runners[0].context.deadline,
        )
        outcome = audit.run(chunk.scores, baseline.benign.joined(GRANTED_ROWS))
        return Searched(Spool([Part(chunk, outcome)]), problem)

    def _checked_from_outside(
        self, searched: Searched
    ) -> tuple[Spool[Part], OutsideCheckRecord | None, int | None]:
        """The results that stand once the user's own object has been asked, and the record of asking it.

        The last value is the object's own count of false positives, if it contradicts Redan's reading.
        """
        parts = searched.parts
        benign = self.runners[0].baseline.benign
        problem = replace(searched.problem, score=self.aligned.detector.score)
        own_threshold = self.header["threshold_from"] == "model"
        check = OutsideCheck.of(self.aligned, problem, self.container, own_threshold)
        queried = parts[0].outcome.summary
        # A bare function has no second way in, and with limited access each call of it is a counted query.
        if check is None or "mean_chances" in queried or (queried and check.public.verdicts is None):
            return parts, None, None
        disagreement = check.first_disagreement(parts, benign)
        if disagreement is None:
            return parts, {"rows": check.rows_checked, "disagreement": None}, None
        if queried:
            raise InputError(
                f"The model's own `predict` contradicts Redan's reading of it on row {disagreement.row}. "
                "Pass a function that gives the verdicts of your deployed model, with --threshold 0.5."
            )
        parts = Spool(map(check.without_proofs, parts))
        found = DisagreementRecord(
            row=disagreement.row, edits=disagreement.edits, flagged=disagreement.flagged
        )
        false_positives = check.false_positives(benign)
        return parts, {"rows": check.rows_checked, "disagreement": found}, false_positives

    def _summary(self, parts: Spool[Part], own_false_positives: int | None) -> AuditSummary:
        problem = self.problem
        benign = self.runners[0].baseline.benign
        summary: AuditSummary = {**summarise(problem, parts, benign), **parts[0].outcome.summary}
        if own_false_positives is not None:
            summary["false_positives"] = own_false_positives
        elif self.aligned.detector.session is not None:
            # The number expected in one query each: a benign row that few draws flag still raises alarms.
            summary["false_positives"] = round(benign.total)
            if not parts[0].outcome.summary:
                summary["mean_chances"] = mean_chances(problem, parts, benign)
        else:
            counts = (runner.baseline.benign.above(problem.threshold) for runner in self.runners)
            summary["false_positives"] = max(counts)
            if len(self.runners) == 1 and summary["false_positives"] <= MOST_LISTED_ALARMS:
                flagged = [np.empty(0, bool), *(scores > problem.threshold for scores in benign)]
                summary["flagged_benign"] = np.flatnonzero(np.concatenate(flagged)).tolist()
        malicious = self.aligned.table.counts[1]
        summary["assured_share"] = gate.assured_share(summary["proven"], summary["malicious"], malicious)
        return summary

    def _model_record(self, searched: Searched, open_rows: int) -> AuditedModel:
        detector = self.aligned.detector
        notes = [*detector.notes, *covering_notes(self.aligned.ambiguities, open_rows)]
        if any(runner.scorer.saw_nan for runner in self.runners):
            notes.append(NAN_NOTE)
        return {
            "description": detector.description,
            "notes": notes,
            "no_form": searched.no_form,
            "moves": detector.session is not None,
        }

    def _data_record(self, parts: Spool[Part]) -> AuditedData:
        table = self.aligned.table
        notes = [*table.notes, *_text_notes(table, self.problem.threat), *self.training_notes]
        learns_from_data = self.settings.attack or parts[0].outcome.summary
        if learns_from_data and max(table.counts) > GRANTED_ROWS:
            notes.append(SAMPLED)
        return {
            "source": table.source,
            "malicious": table.counts[1],
            "benign": table.counts[0],
            "skipped": dict(table.skipped),
            "notes": notes,
            "is_training_data": bool(self.training_notes),
        }

    def _granted(self) -> Table:
        return granted_rows(self.aligned.table, self.settings.seed)


def _text_notes(table: BaseTable, threat: Threat) -> list[str]:
    """The values that the rules let each text column take."""
    return [
        f"The text column {column!r} may change only to a value known from the data or the model: "
        f"{listing(values)}."
        for column, values in table.categories.items()
        if any(threat.free[table.position[indicator(column, value)]] for value in values)
    ]
