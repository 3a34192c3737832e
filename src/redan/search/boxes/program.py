"""A threat's formulas and constraints as a flat program over numbered cells."""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, take_columns, to_dense
from redan.rules.expressions import Expression
from redan.rules.threat import NonFinite, Threat
from redan.search.boxes.cells import CELL, HUGE, Records, record

ADD, SUBTRACT, MULTIPLY, DIVIDE, RATIO, MIN, MAX, BETWEEN, WHEN = range(9)
ABS, SQRT, LOG, LOG1P, FLOOR, NUMBER, OLD, DERIVE = range(9, 17)
_CODES = {
    **{"+": ADD, "-": SUBTRACT, "*": MULTIPLY, "/": DIVIDE, "ratio": RATIO, "min": MIN, "max": MAX},
    **{"between": BETWEEN, "when": WHEN, "abs": ABS, "sqrt": SQRT, "log": LOG, "log1p": LOG1P},
    "floor": FLOOR,
}
AT_MOST, BELOW, EQUAL = range(3)

# Cell `out` is `code` of the cells a and b; WHEN chooses between them by c. DERIVE copies the formula in
# a to its column, if one of the cells inputs[b:c] has changed.
STEP = record("number", "code out a b c")
CHECK = record(ints="left right comparison")
# `feeds`: some formula or constraint reads the column.
RULE = record("price low high if_nan if_posinf if_neginf", bools="increase decrease integer binary feeds")


class FormulaProgram(NamedTuple):
    """Cells [0, free) are the free columns, [free, moving) the derived ones, [moving, width) other
    columns that something reads, and the rest intermediate results."""

    free: int
    moving: int
    width: int
    summed: bool
    rules: Records
    steps: Records
    inputs: Ints
    checks: Records
    # The intermediate results that some `when` tests.
    tests: Ints


class Program:
    """A tape, and the way from a table's columns to its cells."""

    def __init__(self, threat: Threat, read: Ints) -> None:
        """`read` lists the columns that the model reads. Free columns that affect nothing stay fixed."""
        formulas = _needed(threat, read)
        mentioned = set().union(
            *(formula.columns() for _, formula in formulas),
            *(constraint.columns() for constraint in threat.constraints),
        )
        recalled = set().union(*(formula.recalled() for _, formula in formulas))
        recalled.update(*(constraint.recalled() for constraint in threat.constraints))
        derived = [column for column, _ in formulas]
        others = np.setdiff1d(np.union1d(read, list(mentioned | recalled)), derived).astype(np.int64)
        free = threat.free[others]
        self.columns: Ints = np.concatenate([others[free], np.array(derived, np.int64), others[~free]])
        self.cell: Ints = np.full(len(threat.names), -1, np.int64)
        self.cell[self.columns] = np.arange(len(self.columns))
        self.size = len(self.columns)
        self._steps: list[tuple[float, int, int, int, int, int]] = []
        self._known: dict[object, int] = {}

        inputs: list[int] = []
        for column, formula in formulas:
            result, first = self._compile(formula), len(inputs)
            inputs += [self.cell[source] for source in sorted(formula.columns())]
            self._steps.append((0.0, DERIVE, self.cell[column], result, first, len(inputs)))
        comparisons = {"<=": AT_MOST, "<": BELOW, "==": EQUAL}
        checks = [
            (self._compile(rule.left), self._compile(rule.right), comparisons[rule.comparison])
            for rule in threat.constraints
        ]
        count, width = int(free.sum()), len(self.columns)
        self.tape = FormulaProgram(
            count,
            count + len(derived),
            width,
            threat.combine == "sum",
            _rules(threat, self.columns[: count + len(derived)], list(mentioned)),
            np.array(self._steps, STEP),
            np.array(inputs, np.int32),
            np.array(checks, CHECK),
            np.array(sorted({c for _, code, *_, c in self._steps if code == WHEN and c >= width}), np.int32),
        )

    def _compile(self, node: Expression) -> int:
        if node.operation == "column":
            return int(self.cell[node.column])
        if id(node) in self._known:
            return self._known[id(node)]
        operands = [self._compile(operand) for operand in node.operands]
        if node.operation == "number":
            code, operands = NUMBER, [0]
        elif node.operation == "old":
            code, operands = OLD, [int(self.cell[node.column])]
        else:
            code = _CODES[node.operation]
        a, b, c = (*operands[1:], operands[0]) if code == WHEN else (operands[0], operands[-1], 0)
        # Equal formulas share a cell, but two ranges with equal ends are still two unknowns.
        key = id(node) if code == BETWEEN else (code, a, b, c, node.number)
        if key not in self._known:
            self._steps.append((node.number, code, self.size, a, b, c))
            self._known[key] = self.size
            self.size += 1
        self._known[id(node)] = self._known[key]
        return self._known[key]

    def cells(self) -> Records:
        return np.zeros(self.size, CELL)

    def rows(self, X: Matrix) -> Floats:
        """The rows' recorded values, cell by cell, in an array of their own."""
        return np.array(to_dense(take_columns(X, self.columns)))


def _needed(threat: Threat, read: Ints) -> list[tuple[int, Expression]]:
    """The formulas that bear on the model, on a constraint or on a bound."""
    wanted = set(read.tolist()).union(*(constraint.columns() for constraint in threat.constraints))
    for column, formula in reversed(threat.derived):
        if column in wanted or threat.low[column] > -np.inf or threat.high[column] < np.inf:
            wanted |= {column, *formula.columns()}
    return [(column, formula) for column, formula in threat.derived if column in wanted]


def _rules(threat: Threat, columns: Ints, mentioned: list[int]) -> Records:
    rules = np.zeros(len(columns), RULE)
    for name in ("price", "increase", "decrease", "binary"):
        rules[name] = getattr(threat, name)[columns]
    binary = rules["binary"] & threat.free[columns]
    rules["integer"] = threat.integer[columns] | binary
    rules["low"] = np.maximum(threat.low[columns], np.where(binary, 0, -HUGE))
    rules["high"] = np.minimum(threat.high[columns], np.where(binary, 1, HUGE))
    recorded = np.array([threat.non_finite.get(column, NonFinite()) for column in columns.tolist()])
    rules["if_nan"], rules["if_posinf"], rules["if_neginf"] = recorded.reshape(-1, 3).T
    rules["feeds"] = np.isin(columns, mentioned)
    return rules
