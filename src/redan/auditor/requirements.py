"""The release gate: judging an audit by its requirements, and against a baseline audit of the same rows."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import polars as pl
from scipy.special import bdtr

from redan.auditor.gate import assured_share
from redan.auditor.regression import Outcomes, PairedChange, level_of_each
from redan.auditor.result import Result
from redan.auditor.rows import Part
from redan.core.arrays import Bools, Ints
from redan.core.errors import listing
from redan.core.text import percent
from redan.report.judgement import proves
from redan.report.records import AuditRecord, Check

# The chance that the luck of the rows fails one test. A baseline has five, or seven if it has open rows.
LEVEL = 0.01


def gate_checks(result: Result, baseline: Result | None, parts: Iterable[Part]) -> list[Check]:
    """One check for each requirement that the result's settings state. `parts` hold its rows' families."""
    record, summary = result.record, result.summary
    by_family = baseline is not None or record["require_detected"] is not None
    families = _positions_by_family(parts) if by_family else {}
    checks = []
    audited, malicious = summary["malicious"], record["data"]["malicious"]
    for name, required, count in (
        ("proven", record["require"], summary["proven"]),
        ("detected", record.get("require_detected"), summary["detected"]),
    ):
        if required is not None:
            share = assured_share(count, audited, malicious)
            found = f"{percent(count, audited)} of the malicious rows are {name}"
            if audited < malicious:
                found += f" in a sample, which assures {percent(share)}"
            checks.append(_check(name, share >= required, f"{found}; {percent(required)} is required."))
    if (required := record.get("require_detected")) is not None and len(families) > 1:
        checks.append(_families_detected(Outcomes.of(result), families, required))
    if (allowed := record.get("require_fpr")) is not None:
        alarms, benign = summary["false_positives"], summary["benign"]
        says = f"{percent(alarms, benign)} of the benign rows are flagged; {percent(allowed)} is allowed."
        checks.append(_check("false positives", alarms <= allowed * benign + 1e-9, says))
    if baseline is not None:
        checks += _against_baseline(baseline, result, families, record["tolerance"])
    return checks


def _positions_by_family(parts: Iterable[Part]) -> dict[str, Ints]:
    names = pl.concat(pl.Series("name", part.chunk.family.tolist(), pl.String) for part in parts)
    groups = names.to_frame().with_row_index().group_by("name", maintain_order=True).all()
    return {name: rows.to_numpy() for name, rows in zip(groups["name"], groups["index"], strict=True)}


def _check(name: str, met: bool, says: str) -> Check:
    return Check(name=name.capitalize(), met=bool(met), says=says)


def _families_detected(outcomes: Outcomes, families: Mapping[str, Ints], required: float) -> Check:
    """A family fails by the exact binomial test, so that one miss among a few rows fails no release."""
    level = level_of_each([(1 - required) ** len(rows) for rows in families.values()], LEVEL)
    detected = outcomes.detected
    short = [
        name for name, rows in families.items() if bdtr(detected[rows].sum(), len(rows), required) <= level
    ]
    below = f"clearly below {percent(required)}"
    says = f"Detection is {below} for {listing(short)}." if short else f"No family's detection is {below}."
    return _check("detected, by family", not short, says)


def _against_baseline(
    baseline: Result, result: Result, families: Mapping[str, Ints], tolerance: float
) -> Iterator[Check]:
    """A loss fails if it is over `tolerance` points, and more than chance explains."""
    old, new = Outcomes.of(baseline), Outcomes.of(result)

    def fails(change: PairedChange, level: float) -> bool:
        return change.points_lost > tolerance + 1e-9 and change.p_value <= level

    def overall(name: str, change: PairedChange, before: int, after: int) -> Check:
        now, then = percent(after, change.total), percent(before, change.total)
        says = f"{name.capitalize()}: {now}, against {then} in the baseline."
        if change.points_lost > 0:
            why = "within the tolerance" if change.points_lost <= tolerance + 1e-9 else "within chance"
            says += f" {change.worse:,} rows got worse and {change.better:,} better"
            says += "." if fails(change, LEVEL) else f", which is {why}."
        return _check(f"{name}, against the baseline", not fails(change, LEVEL), says)

    measures: list[tuple[str, Bools | Ints, Bools | Ints]] = [("detected", old.detected, new.detected)]
    if proves(result.record):
        measures.append(("proven", old.proven, new.proven))
    # Where the baseline has open rows, proofs alone would not show that they are now evaded.
    if not proves(result.record) or baseline.summary["open"]:
        measures.append(("not evaded", old.not_evaded, new.not_evaded))
    for name, before, after in measures:
        change = PairedChange.between(before, after)
        yield overall(name, change, int(np.count_nonzero(before)), int(np.count_nonzero(after)))
        if len(families) > 1:
            changes = {
                family: PairedChange.between(before[rows], after[rows]) for family, rows in families.items()
            }
            level = level_of_each([change.least_p_value for change in changes.values()], LEVEL)
            lost = [family for family, change in changes.items() if fails(change, level)]
            says = f"The share {name} clearly fell for {listing(lost)}."
            says = says if lost else f"No family's share {name} clearly fell."
            yield _check(f"{name} by family, against the baseline", not lost, says)
    if result.summary["benign"]:
        counts = baseline.summary["false_positives"], result.summary["false_positives"]
        yield overall("false positives", _change_in_alarms(baseline.record, result.record), *counts)
    elif result.threshold < baseline.threshold:
        says = (
            "The threshold is lower than the baseline's, and no benign row shows what that costs. Add some."
        )
        yield _check("false positives, against the baseline", False, says)


def _change_in_alarms(before: AuditRecord, after: AuditRecord) -> PairedChange:
    """Where a result does not list its false positives, none is taken to be shared with the other's."""
    old, new = (record["summary"].get("flagged_benign") for record in (before, after))
    shared = 0 if old is None or new is None else len(np.intersect1d(old, new))
    return PairedChange(
        worse=after["summary"]["false_positives"] - shared,
        better=before["summary"]["false_positives"] - shared,
        total=after["summary"]["benign"],
    )
