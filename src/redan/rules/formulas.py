"""Comparing the formulas of derived columns with the values that a table records for them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix, blocks
from redan.rules.edits import columns_of
from redan.rules.expressions import Expression
from redan.rules.rounding import decimal_unit, significant_unit
from redan.rules.threat import NonFinite, Threat

# Operations that choose between cases. An unedited row can be a case that a formula never has to handle.
_CHOICES = ("when", "min", "max")
# A formula with ranges is evaluated with all of them low, all high, and at this many other corners.
_CORNERS = 14
# One whole unit is more than rounding or truncation can explain.
_UNDER_ONE = 0.999


def checkable(threat: Threat) -> dict[int, Expression]:
    """The formulas that must hold on unedited rows, by column.

    Left out are updates, which start from their column's own recorded value, and formulas that choose
    between cases by the size of an edit. Both describe edited rows only.
    """
    actions = set(range(len(threat.names) - threat.actions, len(threat.names)))

    def chooses_by_edit(node: Expression) -> bool:
        measures_edit = bool(node.columns() & (actions | node.recalled()))
        return measures_edit and (node.operation in _CHOICES or any(map(chooses_by_edit, node.operands)))

    return {
        column: formula
        for column, formula in threat.derived
        if column not in formula.recalled() and not chooses_by_edit(formula)
    }


def calibrated(threat: Threat, sample: Matrix) -> Threat:
    """The threat, with the printed digits of its formulas' columns and what the table records for x / 0."""
    formulas = checkable(threat)
    cells = _cells(formulas, sample)
    non_finite = {}
    memo: dict[int, Floats] = {}
    for column, formula in formulas.items():
        computed = np.broadcast_to(formula.evaluate(cells.__getitem__, memo=memo), cells[column].shape)
        recorded = NonFinite(
            nan=_usual_value(cells[column][np.isnan(computed)]),
            posinf=_usual_value(cells[column][computed == np.inf]),
            neginf=_usual_value(cells[column][computed == -np.inf]),
        )
        if not np.isnan(recorded).all():
            non_finite[column] = recorded
    units = {column: decimal_unit(values) for column, values in cells.items()}
    return replace(threat, non_finite=non_finite, decimal_units=units)


def _usual_value(recorded: Floats) -> float:
    """The value of most of these cells; NaN if none has a majority."""
    values, counts = np.unique(recorded, return_counts=True)
    return float(values[counts.argmax()]) if 2 * counts.max(initial=0) > len(recorded) else np.nan


def contradicted(threat: Threat, X: Matrix) -> Bools:
    """The rows that contradict a formula on which the model's input depends.

    The rules do not say what an edit does to such a row, so nothing may be proven about it.
    """
    formulas = {column: formula for column, formula in threat.derived if column in threat.relied_on}
    rows = np.zeros(X.shape[0], bool)
    for wrong in contradictions(threat, formulas, X).values():
        rows |= wrong
    return rows


def contradictions(threat: Threat, formulas: Mapping[int, Expression], X: Matrix) -> dict[int, Bools]:
    """For each formula, the rows whose recorded value is further from it than rounding explains."""
    cells = _cells(formulas, X)
    memo: dict[int, Floats] = {}
    with np.errstate(all="ignore"):
        return {key: _contradicts(threat, key, formula, cells, memo) for key, formula in formulas.items()}


def _cells(formulas: Mapping[int, Expression], X: Matrix) -> dict[int, Floats]:
    inputs = (formula.columns() | formula.recalled() for formula in formulas.values())
    return columns_of(X, set(formulas).union(*inputs))


def _contradicts(
    threat: Threat, column: int, formula: Expression, cells: Mapping[int, Floats], memo: dict[int, Floats]
) -> Bools:
    recorded = cells[column]
    low, high = (threat.as_recorded(column, end) for end in _span(formula, cells, len(recorded), memo))
    agrees = (recorded == low) | (np.isnan(recorded) & np.isnan(low))
    distance = np.maximum(low - recorded, recorded - high)
    unit = _UNDER_ONE * threat.decimal_units.get(column, 0.0)
    wrong = ~(agrees | (distance <= unit))
    # Only the few rows that are left need the rounding of each single cell.
    suspects = np.flatnonzero(wrong & np.isfinite(distance))
    inputs = sorted(formula.columns() | formula.recalled())
    for block in blocks(len(suspects), len(inputs) ** 2):
        rows = suspects[block]
        from_inputs = _input_error(threat, formula, {key: cells[key][rows] for key in inputs})
        wrong[rows] = distance[rows] > np.maximum(unit, significant_unit(recorded[rows])) + from_inputs
    return wrong


def _span(
    formula: Expression, cells: Mapping[int, Floats], rows: int, memo: dict[int, Floats]
) -> tuple[Floats, Floats]:
    """The formula's least and greatest value in each row, over corners of its ranges."""
    rng = np.random.default_rng(0)

    def corners() -> Floats:
        return np.r_[0, 1, rng.integers(2, size=_CORNERS)][:, None]

    values = np.atleast_2d(formula.evaluate(cells.__getitem__, range_share=corners, memo=memo))
    return np.broadcast_to(values.min(axis=0), rows), np.broadcast_to(values.max(axis=0), rows)


def _input_error(threat: Threat, formula: Expression, cells: Mapping[int, Floats]) -> Floats:
    """How far the rounding of its inputs can move the formula, to first order."""
    inputs = np.array(list(cells))

    @cache
    def nudged(column: int) -> Floats:
        """The column once for each input, and moved by its last digit in its own turn."""
        unit = threat.decimal_units.get(column, 0.0)
        # A column of whole numbers is a count, which is exact unless it is long.
        step = np.maximum(significant_unit(cells[column]), unit if unit < 1 else 0.0)
        return cells[column] - (inputs == column)[:, None] * step

    moved = np.abs(formula.evaluate(nudged) - formula.evaluate(cells.__getitem__))
    return np.nansum(np.atleast_2d(np.where(np.isinf(moved), 0.0, moved)), axis=0)
