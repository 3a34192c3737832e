"""Checking rules against the table, before anything is proven under them.

Rules that do not describe the table make a detector look harder to evade than it is. Each check here
refuses such rules, and says which line to change.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.core.errors import InputError, listing
from redan.data.table import BaseTable
from redan.rules import formulas
from redan.rules.edits import broken, columns_of
from redan.rules.expressions import Expression
from redan.rules.frozen import check_frozen, sample_rows
from redan.rules.schema import Rules
from redan.rules.selection import covered_by_entries
from redan.rules.threat import Threat

# Real flow records have up to a few percent of outliers, such as negative durations. Those get no proof.
_MOST_CONTRADICTING = 0.1
_FEWEST_CONTRADICTING = 3
# A constraint does not bind the rows that break it, and a cell may start outside its bounds. Either is
# taken for a slip only where it is so for nearly all of many rows.
_MOST_OUTSIDE = 0.9
_FEWEST_OUTSIDE = 20


def check_rules(
    rules: Rules, threat: Threat, table: BaseTable, read: Ints, uncut: BaseTable | None = None
) -> Threat:
    """Refuse rules that do not describe the table, of which the model reads the columns at `read`.

    `threat` is `rules` resolved against `table`. The result is the threat to search under: it also knows what
    the table records where a formula is not finite, and which formulas `formulas.contradicted` must test.
    `uncut` is the table with the columns that neither the model nor the rules read.
    """
    is_read = np.zeros(len(threat.names), bool)
    is_read[read] = True
    try:
        _check_reach(rules, threat, table, is_read)
        bounded = threat.free & ~threat.binary & (np.isfinite(threat.low) | np.isfinite(threat.high))
        if not (threat.derived or rules.constraints or bounded.any() or (is_read & threat.frozen).any()):
            return threat
        sample = sample_rows(table)
        threat = formulas.calibrated(threat, sample)
        _check_formulas(threat, sample)
        _check_bounds(threat, sample, bounded)
        _check_constraints(rules, threat, sample)
        check_frozen(rules, threat, table, sample, is_read, table if uncut is None else uncut)
    except InputError as error:
        raise InputError(f"{threat.source}: {error}") from error
    feeding = threat.with_inputs(np.flatnonzero(is_read & threat.movable).tolist())
    return replace(threat, relied_on=frozenset(feeding & formulas.checkable(threat).keys()))


def _names(threat: Threat, columns: Iterable[int]) -> str:
    return listing(threat.names[column] for column in columns)


def _check_reach(rules: Rules, threat: Threat, table: BaseTable, is_read: Bools) -> None:
    """Refuse rules whose edits all miss the model's columns. Rules that free nothing say so plainly."""
    if not threat.free.any() or (is_read & threat.movable).any():
        return
    if len(by_default := np.flatnonzero(is_read & threat.frozen & ~covered_by_entries(rules, table))):
        raise InputError(
            "the attacker can change nothing that the model reads, since the default freezes "
            f"{_names(threat, by_default)}. Give those that can change an entry under [[features]], "
            'and name the rest with allow = "none".'
        )


def _check_formulas(threat: Threat, sample: Matrix) -> None:
    checkable = formulas.checkable(threat)
    most = max(_MOST_CONTRADICTING * sample.shape[0], _FEWEST_CONTRADICTING - 1)
    found = formulas.contradictions(threat, checkable, sample)
    failing = [column for column, wrong in found.items() if wrong.sum() > most]
    if not failing:
        return
    column = failing[0]
    wrong = found[column]
    others = f" They also contradict those for {_names(threat, failing[1:])}." if failing[1:] else ""
    raise InputError(
        f"{wrong.mean():.0%} of the unedited rows contradict the formula for {threat.names[column]!r}. "
        f"{_difference(column, checkable[column], sample[np.flatnonzero(wrong)])}{others} "
        "Correct the formula under [derived], or write between(low, high) for what the row does not settle."
    )


def _difference(column: int, formula: Expression, rows: Matrix) -> str:
    """How the recorded values differ from the formula's: by one factor, or else as in the first row."""
    cells = columns_of(rows, {column} | formula.columns() | formula.recalled())
    recorded = cells[column]
    computed: Floats = np.broadcast_to(formula.evaluate(cells.__getitem__), recorded.shape)
    with np.errstate(all="ignore"):
        factors = recorded / computed
    factors = factors[np.isfinite(factors) & (factors != 0)]
    if len(factors) > len(recorded) / 2:
        factor = np.median(factors)
        if np.isclose(factors, factor, rtol=0.02, atol=0).mean() > 0.9:
            return (
                f"The table has {factor:.3g} times what it gives, as happens with other units "
                "(seconds and microseconds, bytes and bits)."
            )
    return f"One has {recorded[0]:.9g} where it gives {computed[0]:.9g}."


def _nearly_all(rows: Bools) -> bool:
    return bool(rows.sum() >= _FEWEST_OUTSIDE and rows.mean() > _MOST_OUTSIDE)


def _check_bounds(threat: Threat, sample: Matrix, bounded: Bools) -> None:
    """Refuse a `min` or `max` that the rows are already beyond, since it forbids their edits."""
    derived = ~threat.free & ~threat.frozen
    rises, falls = threat.increase | derived, threat.decrease | derived
    for column, values in columns_of(sample, np.flatnonzero(bounded | derived).tolist()).items():
        for key, bound, beyond in (
            ("max", threat.high[column], rises[column] & (values > threat.high[column])),
            ("min", threat.low[column], falls[column] & (values < threat.low[column])),
        ):
            if _nearly_all(beyond):
                raise InputError(
                    f"{beyond.mean():.0%} of the unedited rows are beyond {key} = {bound:g} for "
                    f"{threat.names[column]!r}. Check its units, and correct or delete that bound."
                )


def _check_constraints(rules: Rules, threat: Threat, sample: Matrix) -> None:
    if not rules.constraints:
        return
    for constraint, breaking in zip(threat.constraints, broken(threat, sample).T, strict=True):
        if constraint.text in rules.constraints and _nearly_all(breaking):
            # A row with a missing cell breaks a constraint without saying anything against it.
            cells = columns_of(sample, constraint.columns() | constraint.recalled())
            if _nearly_all(breaking & ~np.isnan(list(cells.values())).any(axis=0)):
                raise InputError(
                    f"{breaking.mean():.0%} of the unedited rows break the constraint "
                    f"{constraint.text[:200]!r}. Check its units, and correct or delete it."
                )
