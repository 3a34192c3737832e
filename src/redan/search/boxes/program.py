"""Compiling a threat's formulas and constraints to straight-line code over numbered registers."""

from typing import NamedTuple

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints, Matrix, take_columns, to_dense
from redan.rules.expressions import Constraint, Expression, Polyline
from redan.rules.threat import NonFinite, Threat
from redan.search.boxes.registers import HUGE, REGISTER, Records, record_type

# Operation codes. Those below ABS have two operands, and the kernels rely on this order.
ADD, SUBTRACT, MULTIPLY, DIVIDE, RATIO, MIN, MAX, BETWEEN, POWER, ROUNDED = range(10)
AT_MOST, BELOW, EQUAL, WHEN = range(10, 14)
ABS, SQRT, EXP, LOG, LOG1P, FLOOR, TABLE, RISING_TABLE, NUMBER, OLD, DERIVE = range(14, 25)
_CODES = {
    "+": ADD,
    "-": SUBTRACT,
    "*": MULTIPLY,
    "/": DIVIDE,
    "**": POWER,
    "rounded": ROUNDED,
    "<=": AT_MOST,
    "<": BELOW,
    "==": EQUAL,
    "ratio": RATIO,
    "min": MIN,
    "max": MAX,
    "between": BETWEEN,
    "when": WHEN,
    "abs": ABS,
    "sqrt": SQRT,
    "exp": EXP,
    "log": LOG,
    "log1p": LOG1P,
    "floor": FLOOR,
}

# One instruction: register `out` becomes the operation `code` of the registers a and b.
# - NUMBER loads `number`, and OLD the unedited value of a.
# - WHEN gives a where register c is above 0, and otherwise b.
# - DERIVE copies the formula in a to the derived column `out`, if one of inputs[b:c] has changed.
#   If `number` is 1 it always does: a library's rounding moves even an unedited row's value.
# - ROUNDED is a, give or take `number` times its size, and b.
# - TABLE interpolates between the `number` points of `tables` from c on. A RISING_TABLE never falls.
STEP = record_type(floats="number", ints="code out a b c")
# The registers of a constraint's two sides, and AT_MOST, BELOW or EQUAL.
CONSTRAINT = record_type(ints="left right comparison")
# A column's entries in the Threat. `if_nan`, `if_posinf` and `if_neginf` are its NonFinite, and
# `is_input` says that some formula or constraint reads it.
RULE = record_type(
    floats="price flat_price low high if_nan if_posinf if_neginf",
    bools="increase decrease integer binary is_input",
)


@jit.by_reference
class FormulaProgram(NamedTuple):
    """The rules as the kernels read them.

    Registers [0, n_free) hold the free columns, [n_free, n_moving) the derived ones, [n_moving, n_columns)
    the frozen ones that something reads, and the rest hold intermediate results.
    """

    n_free: int
    n_moving: int
    n_columns: int
    # Whether a row's cost comes from a sum over its columns, and whether from a sum of squares.
    # Otherwise it is their maximum.
    costs_add: bool
    squared: bool
    # A RULE for each free or derived column.
    rules: Records
    steps: Records
    inputs: Ints
    constraints: Records
    # The intermediate results that some `when` tests. The search can branch on their signs.
    conditions: Ints
    # The x and the y of the points of all tables, as two rows.
    tables: Floats


class CompiledRules:
    """A threat's FormulaProgram, for a model that reads the columns `read`.

    `columns` gives the table's column for each column register, and `register` is the reverse. It is -1 for a
    column that bears on neither the model nor a rule.
    """

    def __init__(self, threat: Threat, read: Ints) -> None:
        formulas = _needed_formulas(threat, read)
        readers: list[Expression | Constraint] = [*(formula for _, formula in formulas), *threat.constraints]
        inputs: set[int] = set().union(*(reader.columns() for reader in readers))
        recalled: set[int] = set().union(*(reader.recalled() for reader in readers))
        derived = np.array([column for column, _ in formulas], np.int64)
        others = np.setdiff1d(np.union1d(read, list(inputs | recalled)), derived).astype(np.int64)
        free = threat.free[others]
        self.columns: Ints = np.concatenate([others[free], derived, others[~free]])
        self.register: Ints = np.full(len(threat.names), -1, np.int64)
        self.register[self.columns] = np.arange(len(self.columns))
        self._n_registers = len(self.columns)
        self._steps: list[tuple[float, int, int, int, int, int]] = []
        self._compiled: dict[object, int] = {}
        self._table_starts: dict[Polyline, int] = {}
        self._n_points = 0

        formula_inputs: list[int] = []
        for column, formula in formulas:
            result = self._compile(formula)
            first = len(formula_inputs)
            formula_inputs += [self.register[source] for source in sorted(formula.columns())]
            always = float(formula.operation == "rounded")
            self._steps.append((always, DERIVE, self.register[column], result, first, len(formula_inputs)))
        constraints = [
            (
                self._compile(constraint.left),
                self._compile(constraint.right),
                _CODES[constraint.comparison],
            )
            for constraint in threat.constraints
        ]
        steps = np.array(self._steps, STEP)
        tested = steps["c"][steps["code"] == WHEN]
        n_free = int(free.sum())
        self.program = FormulaProgram(
            n_free=n_free,
            n_moving=n_free + len(derived),
            n_columns=len(self.columns),
            costs_add=threat.combine != "max",
            squared=threat.combine == "l2",
            rules=_column_rules(threat, self.columns[: n_free + len(derived)], inputs),
            steps=steps,
            inputs=np.array(formula_inputs, np.int32),
            constraints=np.array(constraints, CONSTRAINT),
            conditions=np.unique(tested[tested >= len(self.columns)]),
            tables=np.hstack([np.empty((2, 0)), *([table.xs, table.ys] for table in self._table_starts)]),
        )

    def _compile(self, node: Expression) -> int:
        """Emit the steps for an expression, unless an equal one has them. Returns its register."""
        if node.operation == "column":
            return int(self.register[node.column])
        if id(node) in self._compiled:
            return self._compiled[id(node)]
        operands = [self._compile(operand) for operand in node.operands]
        number = node.number
        if node.table is not None:
            number = len(node.table.xs)
            if node.table not in self._table_starts:
                self._table_starts[node.table] = self._n_points
                self._n_points += number
            code = RISING_TABLE if (np.diff(node.table.ys) >= 0).all() else TABLE
            instruction = (code, operands[0], operands[0], self._table_starts[node.table])
        elif node.operation == "number":
            instruction = (NUMBER, 0, 0, 0)
        elif node.operation == "old":
            source = int(self.register[node.column])
            instruction = (OLD, source, source, 0)
        elif node.operation == "when":
            instruction = (WHEN, operands[1], operands[2], operands[0])
        else:
            instruction = (_CODES[node.operation], operands[0], operands[-1], 0)
        code, a, b, c = instruction
        # Equal formulas share a register, but two ranges with equal ends are still two unknowns.
        key = id(node) if code == BETWEEN else (*instruction, number)
        if key not in self._compiled:
            self._steps.append((number, code, self._n_registers, a, b, c))
            self._compiled[key] = self._n_registers
            self._n_registers += 1
        self._compiled[id(node)] = self._compiled[key]
        return self._compiled[key]

    def new_registers(self) -> Records:
        """A blank REGISTER for each column and each intermediate result."""
        return np.zeros(self._n_registers, REGISTER)

    def rows(self, X: Matrix) -> Floats:
        """A dense copy of the rows, with their columns in the order of the registers."""
        return np.array(to_dense(take_columns(X, self.columns)))


def _needed_formulas(threat: Threat, read: Ints) -> list[tuple[int, Expression]]:
    """The formulas that bear on the model, on a constraint or on a column's `min` or `max`."""
    wanted = set(read.tolist()).union(*(constraint.columns() for constraint in threat.constraints))
    for column, formula in reversed(threat.derived):
        if column in wanted or threat.low[column] > -np.inf or threat.high[column] < np.inf:
            wanted |= {column, *formula.columns()}
    return [(column, formula) for column, formula in threat.derived if column in wanted]


def _column_rules(threat: Threat, columns: Ints, inputs: set[int]) -> Records:
    rules = np.zeros(len(columns), RULE)
    for name in ("price", "flat_price", "increase", "decrease", "binary"):
        rules[name] = getattr(threat, name)[columns]
    binary = rules["binary"] & threat.free[columns]
    rules["integer"] = threat.integer[columns] | binary
    rules["low"] = np.maximum(threat.low[columns], np.where(binary, 0, -HUGE))
    rules["high"] = np.minimum(threat.high[columns], np.where(binary, 1, HUGE))
    recorded = np.array([threat.non_finite.get(column, NonFinite()) for column in columns.tolist()])
    rules["if_nan"], rules["if_posinf"], rules["if_neginf"] = recorded.reshape(-1, 3).T
    rules["is_input"] = np.isin(columns, list(inputs))
    return rules
