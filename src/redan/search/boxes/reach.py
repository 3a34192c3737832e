"""The reachable box: an interval for each column that holds every valid edit within a cost.

It comes from constraint propagation alone (`propagate.narrow`), so it may also hold rows that no edit gives.
"""

from dataclasses import dataclass

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix, to_dense
from redan.rules.threat import COST_MARGIN, Threat
from redan.search.boxes.intervals import load_row
from redan.search.boxes.program import CompiledRules, FormulaProgram
from redan.search.boxes.propagate import narrow, satisfied
from redan.search.boxes.registers import INF, INTERVAL, Records, copy_intervals, helper, kernel, set_interval


@dataclass(frozen=True)
class Box:
    """Rows by columns. A cell is in [low, high], or missing where `missing`; low > high if it must be."""

    low: Floats
    high: Floats
    missing: Bools

    @property
    def size(self) -> Floats:
        """The largest absolute value of each cell."""
        return np.where(self.low > self.high, 0, np.maximum(-self.low, self.high))


def reach(threat: Threat, X: Matrix, cost: float | Floats) -> Box:
    """For each row, a box around every valid edit of it that is within a cost.

    Args:
        threat: The rules, resolved against the columns of `X`.
        X: The unedited rows.
        cost: The most that an edit may cost: one number, or one for each row.
    """
    rules = CompiledRules(threat, np.flatnonzero(~threat.frozen))
    intervals = reachable_intervals(rules, rules.rows(X), cost)
    X = to_dense(X)
    missing = np.isnan(X)
    box = Box(low=np.where(missing, INF, X), high=np.where(missing, -INF, X), missing=missing)
    box.low[:, rules.columns] = intervals["lo"]
    box.high[:, rules.columns] = intervals["hi"]
    box.missing[:, rules.columns] = intervals["maybe_nan"]
    return box


def reachable_intervals(rules: CompiledRules, rows: Floats, cost: float | Floats) -> Records:
    """As `reach`, for rows from `rules.rows`: an INTERVAL for each of their cells."""
    binding = np.zeros(len(rules.program.constraints), bool)
    intervals = np.zeros(rows.shape, INTERVAL)
    caps = np.full(len(rows), cost * COST_MARGIN)
    _narrow_rows(rules.program, rows, caps, rules.new_registers(), binding, intervals)
    return intervals


@helper
def start_row(program: FormulaProgram, registers: Records, binding: Bools, row: Floats) -> None:
    """Load an unedited row, and note which constraints bind it: those that it satisfies."""
    load_row(program, registers, row)
    for k in range(len(binding)):
        binding[k] = satisfied(program.constraints[k], registers)


@helper
def reset_box(program: FormulaProgram, registers: Records) -> None:
    """Let every free and derived column take any value, and every condition either sign."""
    for j in range(program.n_moving):
        set_interval(registers[j], -INF, INF, True)
    for j in program.conditions:
        registers[j].sign = 0.0


@kernel
def _narrow_rows(
    program: FormulaProgram,
    rows: Floats,
    caps: Floats,
    registers: Records,
    binding: Bools,
    intervals: Records,
) -> None:
    for i in range(len(rows)):
        start_row(program, registers, binding, rows[i])
        reset_box(program, registers)
        narrow(program, registers, binding, caps[i], np.nan)
        copy_intervals(registers, intervals[i], program.n_columns)
