"""The language of formulas and constraints: parsed by `ast` into small trees, and never passed to `eval`."""

import ast
import keyword
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from redan.core import limits
from redan.core.arrays import Bools, Floats
from redan.core.errors import InputError, suggestion

# Constraints forgive this much relative rounding, so that 0.1 + 0.2 <= 0.3 holds.
TOLERANCE = 1e-12


def _equal(a: Floats, b: Floats) -> Bools:
    return np.isclose(a, b, rtol=TOLERANCE, atol=0)


OPERATIONS: dict[str, Callable[..., Floats]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    # Adding 0 turns -0 into 0, so that x / 0 has the sign of x.
    "/": lambda a, b: np.divide(a, b + 0.0),
    # Missing if either side is, although IEEE has 1 for NaN ** 0 and 1 ** NaN.
    "**": lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, np.power(a + 0.0, b)),
    # A comparison gives 1 where it holds, and 0 elsewhere or where a side is missing.
    "<": lambda a, b: np.where(a < b, 1.0, 0.0),
    "<=": lambda a, b: np.where((a < b) | _equal(a, b), 1.0, 0.0),
    "==": lambda a, b: np.where(_equal(a, b), 1.0, 0.0),
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "floor": np.floor,
    # Division in which x / 0 is 0, as flow meters write rates.
    "ratio": lambda a, b: np.where(b == 0, 0.0, a / b),
    "when": lambda test, a, b: np.asarray(np.where(test > 0, a, b)),
    # Some value from a to b, which the record does not settle. `share` says which to take.
    "between": lambda a, b, share: np.clip(a + share * (b - a), np.minimum(a, b), np.maximum(a, b)),
    # A library's result for a: within `Expression.number` times its size, plus an absolute error.
    "rounded": lambda a, _: a,
}
# The functions that a formula may call, and how many arguments each takes.
_ARITY = {
    "min": 2,
    "max": 2,
    "ratio": 2,
    "abs": 1,
    "sqrt": 1,
    "exp": 1,
    "log": 1,
    "log1p": 1,
    "floor": 1,
    "when": 3,
    "between": 2,
    "old": 1,
}
# Gives the cells of a column, one for each row.
Cells: TypeAlias = Callable[[int], Floats]
# Called once for each `between`. Gives where in it to fall, from 0 to 1: one share for all rows, or one each.
RangeShare: TypeAlias = Callable[[], float | Floats]
# Named formulas, which stand for themselves wherever they are used.
Terms: TypeAlias = Mapping[str, "Expression"]
_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_COMPARISONS = {ast.LtE: "<=", ast.Lt: "<", ast.GtE: ">=", ast.Gt: ">", ast.Eq: "=="}
# The key of the constant term in `Expression.linear`.
CONSTANT = -1
# The value of an expression with more nodes than this is worth the memory to keep.
_LONG_TERM = 32


@dataclass(frozen=True, eq=False)
class Polyline:
    """A function that is linear between the points (xs, ys), and level beyond them."""

    xs: Floats
    ys: Floats

    def __post_init__(self) -> None:
        fits = self.xs.ndim == 1 and self.xs.shape == self.ys.shape and len(self.xs)
        if not (fits and np.isfinite([self.xs, self.ys]).all() and (self.xs[:-1] < self.xs[1:]).all()):
            raise ValueError("a table's points are not finite and in order")

    def __call__(self, x: Floats) -> Floats:
        return np.where(np.isnan(x), np.nan, np.interp(x, self.xs, self.ys))


@dataclass(frozen=True)
class Expression:
    """A number ("number"), a column ("column"), its unedited value ("old"), or one of OPERATIONS.

    Only a model's preprocessing, and no rules file, has the operations "rounded" and "table".
    """

    operation: str
    operands: tuple["Expression", ...] = ()
    number: float = 0.0
    column: int = -1
    table: Polyline | None = None

    def columns(self) -> set[int]:
        """The columns whose current values it reads. A change to one of them recomputes it."""
        return {column for operation, column in self._reads if operation == "column"}

    def recalled(self) -> set[int]:
        """The columns whose unedited values it reads."""
        return {column for operation, column in self._reads if operation == "old"}

    @cached_property
    def _reads(self) -> frozenset[tuple[str, int]]:
        own = [(self.operation, self.column)] if self.column >= 0 else []
        return frozenset(own).union(*(operand._reads for operand in self.operands))

    @cached_property
    def extent(self) -> tuple[int, int]:
        """Its nodes and its depth, with every use of a term written out."""
        extents = [operand.extent for operand in self.operands]
        return 1 + sum(size for size, _ in extents), 1 + max((depth for _, depth in extents), default=0)

    @cached_property
    def ranged(self) -> bool:
        """Whether it has a `between`, so that its value is known only to lie in a range."""
        return self.operation == "between" or any(operand.ranged for operand in self.operands)

    def evaluate(
        self,
        cells: Cells,
        old: Cells | None = None,
        range_share: RangeShare = lambda: 0.5,
        memo: dict[int, Floats] | None = None,
    ) -> Floats:
        """The value in IEEE arithmetic, given functions from a column to its cells, edited and unedited.

        Each range asks `range_share` where in it to fall, from 0 to 1. Formulas that are evaluated on the
        same cells can share a `memo`, so that a long term in all of them is computed once.
        """
        if memo is not None and id(self) in memo:
            return memo[id(self)]
        if self.operation == "number":
            return np.asarray(self.number)
        if self.operation == "column":
            return cells(self.column)
        if self.operation == "old":
            return (old or cells)(self.column)
        values = [operand.evaluate(cells, old, range_share, memo) for operand in self.operands]
        if self.operation == "between":
            values.append(np.asarray(range_share()))
        with np.errstate(all="ignore"):
            result = (self.table or OPERATIONS[self.operation])(*values)
        if memo is not None and self.extent[0] > _LONG_TERM and not self.ranged:
            memo[id(self)] = result
        return result

    def linear(self) -> dict[int, float] | None:
        """Coefficients by column, with the constant under CONSTANT; None if the expression is not linear."""
        if self.operation == "number":
            return {CONSTANT: self.number}
        if self.operation == "column":
            return {self.column: 1.0}
        if self.operation not in ("+", "-", "*", "/"):
            return None
        left, right = (operand.linear() for operand in self.operands)
        if left is None or right is None:
            return None
        if self.operation in ("+", "-"):
            for key, value in right.items():
                left[key] = left.get(key, 0.0) + (value if self.operation == "+" else -value)
            return left
        if self.operation == "*" and set(right) != {CONSTANT}:
            left, right = right, left
        if set(right) != {CONSTANT}:
            return None
        factor = right[CONSTANT]
        if self.operation == "*":
            return {key: value * factor for key, value in left.items()}
        return {key: value / factor for key, value in left.items()} if factor else None


_TRUE = Expression("number", number=1.0)


@dataclass(frozen=True)
class Constraint:
    """left <= right, left < right or left == right. Alternatives are 1 <= an expression that tests them."""

    text: str
    left: Expression
    comparison: str
    right: Expression

    def columns(self) -> set[int]:
        """The columns whose current values it reads."""
        return self.left.columns() | self.right.columns()

    def recalled(self) -> set[int]:
        """The columns whose unedited values it reads."""
        return self.left.recalled() | self.right.recalled()

    @property
    def truth(self) -> Expression:
        """An expression that is 1 where the constraint holds, and 0 elsewhere."""
        return Expression(self.comparison, (self.left, self.right))

    def holds(self, cells: Cells, old: Cells | None = None) -> Bools:
        """Where it holds. It does not where a side is missing."""
        return self.truth.evaluate(cells, old) > 0


def parse_formula(text: str, position: Mapping[str, int], terms: Terms | None = None) -> Expression:
    """Parse a formula over the columns in `position` and `terms`. Backticks quote any other name."""
    tree, quoted = _syntax(text)
    return _ExpressionReader(text, position, quoted, terms or {}).read_within_limits(tree)


def parse_constraints(text: str, position: Mapping[str, int], terms: Terms | None = None) -> list[Constraint]:
    """Parse comparisons joined by `and` and `or`. A chain such as `0 <= a <= b` gives one for each link."""
    tree, quoted = _syntax(text)
    return _ExpressionReader(text, position, quoted, terms or {}).read_constraints(tree)


def quote_name(name: str) -> str:
    """A column's name as a formula must spell it."""
    return name if name.isascii() and name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"


def names_in(text: str) -> set[str]:
    """Every name that a formula or a constraint mentions."""
    tree, quoted = _syntax(text)
    return {quoted.get(node.id, node.id) for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _syntax(text: str) -> tuple[ast.expr, dict[str, str]]:
    """Python's syntax tree for the text, and the name in backticks that each placeholder stands for."""
    quoted: dict[str, str] = {}

    def stand_in(match: re.Match[str]) -> str:
        key = f"__quoted{len(quoted)}"
        quoted[key] = match[1]
        return f" {key} "

    try:
        return ast.parse(f"({re.sub('`([^`]*)`', stand_in, text)}\n)", mode="eval").body, quoted
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(
            f"cannot read the expression {text[:200]!r}. Check its brackets and signs, "
            "and put backticks round any name that has spaces or punctuation."
        ) from error


@dataclass(frozen=True)
class _ExpressionReader:
    """Turns a syntax tree into an Expression, and refuses whatever the language does not have."""

    text: str
    position: Mapping[str, int]
    quoted: dict[str, str]
    terms: Terms

    def read_constraints(self, node: ast.expr, depth: int = 0) -> list[Constraint]:
        """Constraints that all hold just where the node is true."""
        text = self.text
        if isinstance(node, ast.BoolOp):
            limits.NESTING.check(depth, f"the expression {text[:60]!r}")
            parts = [self.read_constraints(part, depth + 1) for part in node.values]
            if isinstance(node.op, ast.And):
                return [constraint for part in parts for constraint in part]
            alternatives = [_balanced([link.truth for link in part], _both) for part in parts]
            return [Constraint(text, _TRUE, "<=", _balanced(alternatives, _either))]
        if not isinstance(node, ast.Compare) or any(type(sign) not in _COMPARISONS for sign in node.ops):
            raise InputError(f"the constraint {text!r} compares nothing. Use <=, <, >=, > or ==.")
        sides = [self.read_within_limits(side) for side in (node.left, *node.comparators)]
        if any(side.ranged for side in sides):
            raise InputError(
                f"the constraint {text!r} has a range in it. Compare with one of the range's ends."
            )
        constraints = []
        for left, sign, right in zip(sides, node.ops, sides[1:], strict=False):
            comparison = _COMPARISONS[type(sign)]
            if comparison[0] == ">":
                constraints.append(Constraint(text, right, comparison.replace(">", "<"), left))
            else:
                constraints.append(Constraint(text, left, comparison, right))
        return constraints

    def read_within_limits(self, node: ast.expr) -> Expression:
        """As `read`, and refuses terms that nest into something too large to evaluate."""
        expression = self.read(node)
        if self.terms:
            limits.FORMULA.check(expression.extent[0], f"the expression {self.text[:60]!r}")
            limits.NESTING.check(expression.extent[1], f"the expression {self.text[:60]!r}")
        return expression

    def read(self, node: ast.expr, depth: int = 0) -> Expression:
        limits.NESTING.check(depth, f"the expression {self.text[:60]!r}")
        match node:
            case ast.Constant(value=int() | float() as value) if abs(value) < 1e308:
                return Expression("number", number=float(value))
            case ast.Name(id=key):
                name = self.quoted.get(key, key)
                if name in self.terms:
                    return self.terms[name]
                if name not in self.position:
                    hint = suggestion(name, [*self.position, *self.terms]) or " Check its spelling."
                    raise InputError(f"{name!r}, in {self.text!r}, is not a column of the data.{hint}")
                return Expression("column", column=self.position[name])
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return Expression("-", (Expression("number"), self.read(operand, depth + 1)))
            case ast.BinOp(op=ast.Add()):
                return self._sum(node, depth)
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _SIGNS:
                return Expression(
                    _SIGNS[type(sign)], (self.read(left, depth + 1), self.read(right, depth + 1))
                )
            case ast.Call(func=ast.Name(id="old"), args=[argument], keywords=[]):
                if (inner := self.read(argument, depth + 1)).operation == "column":
                    return Expression("old", column=inner.column)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if _ARITY.get(name) == len(args):
                return Expression(name, tuple(self.read(arg, depth + 1) for arg in args))
        raise InputError(
            f"the expression {self.text[:200]!r} has something other than numbers, columns, + - * / ** and "
            f"{', '.join(_ARITY)}. Put backticks round any name that has spaces or punctuation."
        )

    def _sum(self, node: ast.expr, depth: int) -> Expression:
        """A chain of additions, read without recursion since it may have thousands of terms."""
        terms = []
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            terms.append(self.read(node.right, depth + 1))
            node = node.left
        return sum_of([self.read(node, depth + 1), *reversed(terms)])


def sum_of(terms: list[Expression], operation: str = "+") -> Expression:
    """The terms added, or otherwise joined, as a balanced tree, so that a long sum is not a deep one."""
    return _balanced(terms, lambda a, b: Expression(operation, (a, b)))


def _balanced(parts: list[Expression], join: Callable[[Expression, Expression], Expression]) -> Expression:
    if len(parts) == 1:
        return parts[0]
    half = (len(parts) + 1) // 2
    return join(_balanced(parts[:half], join), _balanced(parts[half:], join))


# `and` and `or` are written with `when`, since the box search can branch on the test of one.
def _both(a: Expression, b: Expression) -> Expression:
    return Expression("when", (a, b, Expression("number")))


def _either(a: Expression, b: Expression) -> Expression:
    return Expression("when", (a, _TRUE, b))
