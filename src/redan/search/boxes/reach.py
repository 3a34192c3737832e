"""The values that each column can take within a cost."""

from dataclasses import dataclass

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix, to_dense
from redan.rules.threat import Threat
from redan.search.boxes.cells import INF, SPAN, Records, copy, entry, kernel, put
from redan.search.boxes.intervals import load
from redan.search.boxes.program import FormulaProgram, Program
from redan.search.boxes.propagate import narrow, satisfied

# A cost that rounds to the budget is within it.
SETTLING = 1 + 2e-9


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
    """For each row, a box around every valid edit of it that costs at most `cost` (one, or one a row)."""
    program = Program(threat, np.flatnonzero(~threat.frozen))
    found = reachable(program, program.rows(X), cost)
    X = to_dense(X)
    missing = np.isnan(X)
    box = Box(np.where(missing, INF, X), np.where(missing, -INF, X), missing)
    for part, name in ((box.low, "lo"), (box.high, "hi"), (box.missing, "nan")):
        part[:, program.columns] = found[name]
    return box


def reachable(program: Program, rows: Floats, cost: float | Floats) -> Records:
    """As `reach`, for rows in the program's own order of columns: a SPAN record for each cell."""
    binds = np.zeros(len(program.tape.checks), bool)
    found = np.zeros(rows.shape, SPAN)
    _reach(program.tape, rows, np.full(len(rows), cost * SETTLING), program.cells(), binds, found)
    return found


@kernel
def begin(tape: FormulaProgram, cells: Records, binds: Bools, row: Floats) -> None:
    """Load a row, and note which constraints bind it."""
    load(tape, cells, row)
    for k in range(len(binds)):
        binds[k] = satisfied(tape.checks[k], cells)


@kernel
def widen(tape: FormulaProgram, cells: Records) -> None:
    """Let every free and derived column take any value."""
    for j in range(tape.moving):
        put(cells[j], -INF, INF, True)
    for j in tape.tests:
        cells[j].side = 0.0


@entry
def _reach(
    tape: FormulaProgram, rows: Floats, caps: Floats, cells: Records, binds: Bools, found: Records
) -> None:
    for i in range(len(rows)):
        begin(tape, cells, binds, rows[i])
        widen(tape, cells)
        narrow(tape, cells, binds, caps[i], np.nan)
        copy(cells, found[i], tape.width)
