"""The linear part of a threat's formulas and constraints, as sparse matrices over a row's *terms*.

The terms are four blocks, of which the first three have an entry for each column: the current cells, the
unedited cells, the *residuals* by which derived cells differ from their formulas, and the number 1. A linear
derived column is replaced by its formula plus its residual, which an edit may keep or make 0.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import sparse

from redan.core.arrays import Matrix
from redan.rules.expressions import Constraint, Expression
from redan.rules.threat import Threat

# For some terms, the coefficient and its *gross*: the same sum without cancellation, which bounds rounding.
Affine: TypeAlias = dict[int, tuple[float, float]]


@dataclass(frozen=True)
class LinearConstraint:
    """least <= form <= most."""

    form: Affine
    least: float
    most: float
    # The rule's position in `Threat.constraints`, or -1 for the `min` and `max` of the derived `column`.
    source: int = -1
    # For a quotient, the column in its denominator. Proofs use the form only where that is surely positive.
    column: int = -1
    strict: bool = False


@dataclass(frozen=True)
class Tangent:
    """A non-linear `rule`: a part of the constraint at `source`, or the formula of the derived `column`."""

    rule: Constraint
    source: int = -1
    column: int = -1


def _comparisons(node: Expression, text: str) -> list[Constraint]:
    """The comparisons that `or` and `and` join in a constraint's right side, if it is of that kind."""
    if node.operation in ("<", "<=", "=="):
        return [Constraint(text, node.operands[0], node.operation, node.operands[1])]
    return [rule for operand in node.operands for rule in _comparisons(operand, text)]


def _combined(*parts: tuple[float, Affine]) -> Affine:
    """The sum of forms, each times its factor."""
    total: Affine = {}
    for factor, form in parts:
        for term, (coefficient, gross) in form.items():
            before = total.get(term, (0.0, 0.0))
            total[term] = (before[0] + factor * coefficient, before[1] + abs(factor) * gross)
    return total


class LinearRules:
    """The derived columns and the constraints of a threat that are linear."""

    def __init__(self, threat: Threat) -> None:
        self.width = len(threat.names)
        self.one = 3 * self.width
        self.derived: dict[int, Affine] = {}
        self.constraints: list[LinearConstraint] = []
        # The derived columns that an edit can change, and that are not linear in the free ones.
        self.nonlinear: set[int] = set()
        movable = threat.movable
        for column, formula in threat.derived:
            if not movable[column]:
                continue
            if (form := self._affine(formula)) is None or not self.nonlinear.isdisjoint(form):
                self.nonlinear.add(column)
            else:
                self.derived[column] = form | {2 * self.width + column: (1.0, 1.0)}
                if threat.low[column] > -np.inf or threat.high[column] < np.inf:
                    limits = threat.low[column], threat.high[column]
                    self.constraints.append(LinearConstraint(self.derived[column], *limits, column=column))
        for source, rule in enumerate(threat.constraints):
            left, right, column = self._affine(rule.left), self._affine(rule.right), -1
            if left is None and (quotient := self._multiplied_out(rule.left, right)):
                left, right, column = quotient
            elif right is None and (quotient := self._multiplied_out(rule.right, left)):
                right, left, column = quotient
            if left is not None and right is not None and self.nonlinear.isdisjoint(left | right):
                least = 0.0 if rule.comparison == "==" else -np.inf
                form = _combined((1, left), (-1, right))
                self.constraints.append(
                    LinearConstraint(form, least, 0.0, source, column, rule.comparison == "<")
                )
        kept = {constraint.source for constraint in self.constraints}
        self.tangents = [
            Tangent(rule, source=source)
            for source, whole in enumerate(threat.constraints)
            if source not in kept
            for rule in _comparisons(whole.right, whole.text) or [whole]
        ]

    def add_tangents(self, threat: Threat, columns: list[int]) -> None:
        """Add a tangent for each of these derived columns, and give all tangents places as constraints."""
        formulas = dict(threat.derived)
        for column in columns:
            rule = Constraint("", formulas[column], "==", Expression("column", column=column))
            self.tangents.append(Tangent(rule, column=column))
        free = threat.free
        for tangent in self.tangents:
            read = [
                j
                for j in sorted(threat.with_inputs(tangent.rule.columns()))
                if free[j] or j == tangent.column
            ]
            self.constraints.append(LinearConstraint(dict.fromkeys(read, (1.0, 1.0)), -np.inf, np.inf))

    def of_column(self, column: int) -> Affine:
        """A column's current value."""
        return self.derived.get(column, {column: (1.0, 1.0)})

    def _number(self, form: Affine | None) -> float | None:
        """The form's value, if it is a constant in which nothing cancels."""
        if form is None or set(form) != {self.one}:
            return None
        value, gross = form[self.one]
        return value if abs(value) == gross else None

    def _affine(self, node: Expression) -> Affine | None:
        if node.operation == "number":
            return {self.one: (node.number, abs(node.number))}
        if node.operation == "column":
            return self.of_column(node.column)
        if node.operation == "old":
            return {self.width + node.column: (1.0, 1.0)}
        if node.operation not in ("+", "-", "*", "/"):
            return None
        left, right = map(self._affine, node.operands)
        if left is None or right is None:
            return None
        if node.operation in ("+", "-"):
            return _combined((1, left), (1 if node.operation == "+" else -1, right))
        if node.operation == "*" and self._number(right) is None:
            left, right = right, left
        factor = self._number(right)
        if factor is None or (factor == 0 and node.operation == "/"):
            return None
        return _combined((factor if node.operation == "*" else 1 / factor, left))

    def _multiplied_out(self, side: Expression, other: Affine | None) -> tuple[Affine, Affine, int] | None:
        """For a / column on one side and a number on the other: both times the column, and that column."""
        factor = self._number(other)
        if side.operation not in ("/", "ratio") or factor is None or side.operands[1].operation != "column":
            return None
        column, numerator = side.operands[1].column, self._affine(side.operands[0])
        return None if numerator is None else (numerator, _combined((factor, self.of_column(column))), column)

    def matrices(self, forms: list[Affine]) -> tuple[Matrix, Matrix]:
        """The coefficients and their gross, with a row for each form and a column for each term."""
        starts = np.cumsum([0, *map(len, forms)])
        terms = np.array([term for form in forms for term in form], np.int64)
        values = np.array([pair for form in forms for pair in form.values()]).reshape(-1, 2)
        shape = (len(forms), self.one + 1)
        net, gross = (sparse.csr_array((part.copy(), terms.copy(), starts), shape=shape) for part in values.T)
        return net, gross
