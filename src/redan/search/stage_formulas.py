"""The stages of a `Preprocessed` form as formulas for derived columns, with the library's rounding."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.models.forms import Preprocessed, Stage
from redan.rules.expressions import Expression, Polyline, parse_formula, sum_of
from redan.rules.threat import NonFinite, Threat

_ZERO = Expression("number")
_FILLED = parse_formula("when(abs(x) + 1, x, y)", {"x": 0, "y": 1})
_UNLESS_MISSING = parse_formula("when(abs(x) + 1, y, x)", {"x": 0, "y": 1})
_ABOVE = parse_formula("when(x - y, 1, 0)", {"x": 0, "y": 1})
_MOST_JUMPS = 32
# The least float keeps 0 out of the range of a norm that may be too small to divide by.
_DIVISOR = parse_formula("when(x - y, max(x, 5e-324), 1)", {"x": 0, "y": 1})
# Intervals do not know that a cell is at most its row's norm.
_QUOTIENT = parse_formula("min(max(x / y, -1), 1)", {"x": 0, "y": 1})


def rounded(value: Expression, absolute: Expression | float = 0.0, relative: float = 0.0) -> Expression:
    """What a library with these errors makes of a value. A column of this formula is always recomputed."""
    error = absolute if isinstance(absolute, Expression) else _number(absolute)
    return Expression("rounded", (value, error), number=relative)


def _number(value: float) -> Expression:
    return Expression("number", number=float(value))


def _applied(formula: Expression, *arguments: Expression) -> Expression:
    """The formula, with argument k in the place of column k."""
    if formula.operation == "column":
        return arguments[formula.column]
    return replace(formula, operands=tuple(_applied(operand, *arguments) for operand in formula.operands))


class StageFormulas:
    """Collects formulas for the columns after the first `width`. Equal formulas share a column."""

    def __init__(self, width: int, fill: Floats | None) -> None:
        self._fill = np.full(width, np.nan) if fill is None else fill
        self._width = width
        self.columns: dict[Expression, int] = {}

    def inputs_of(self, form: Preprocessed) -> Ints:
        """The column of each input of the inner form, given formulas for all that those depend on."""
        starts = form.starts
        needed = np.isin(np.arange(starts[-1]), form.inputs)
        for stage, start in zip(reversed(form.stages), starts[-2::-1], strict=True):
            own = needed[start : start + stage.width]
            own |= bool(stage.norm)
            for argument in stage.arguments:
                needed[:start] |= abs(argument.weights) @ own > 0
        features = [Expression("column", column=k) if k >= 0 else _ZERO for k in form.source.tolist()]
        filled = _filled(features, self._fill[form.source])
        for stage, start in zip(form.stages, starts, strict=False):
            outputs = self._outputs(
                stage,
                [*filled, *features[len(filled) :]],
                np.flatnonzero(needed[start : start + stage.width]),
            )
            features += [outputs.get(output, _ZERO) for output in range(stage.width)]
        read = (features[feature] for feature in form.inputs)
        return np.array(
            [(self._column(rounded(each)) if each is _ZERO else each).column for each in read], int
        )

    def _column(self, formula: Expression) -> Expression:
        return Expression("column", column=self.columns.setdefault(formula, self._width + len(self.columns)))

    def _outputs(self, stage: Stage, features: list[Expression], wanted: Ints) -> dict[int, Expression]:
        filled = _filled(features, stage.fill)
        by_output = [argument.weights.tocsc() for argument in stage.arguments]
        values = {}
        for output in wanted.tolist():
            arguments = []
            for argument, weights in zip(stage.arguments, by_output, strict=True):
                own = slice(*weights.indptr[output : output + 2])
                terms = [
                    _scaled(filled[feature], weight, argument.error)
                    for feature, weight in zip(weights.indices[own], weights.data[own], strict=True)
                ]
                shift, error = _number(argument.shift[output]), argument.shift_error[output]
                if shift.number or error or not terms:
                    terms.append(rounded(shift, error) if error else shift)
                arguments.append(sum_of(terms))
            values[output] = _applied(stage.expression, *arguments)
            if stage.tables:
                values[output] = _looked_up(stage.tables[output % len(stage.tables)], values[output])
        if stage.norm:
            divisor = self._divisor(stage, list(values.values()))
            values = {output: _applied(_QUOTIENT, value, divisor) for output, value in values.items()}
        return {
            output: self._column(rounded(value, stage.absolute_error[output], stage.error))
            for output, value in values.items()
        }

    def _divisor(self, stage: Stage, cells: list[Expression]) -> Expression:
        if stage.norm == "l2":
            squares = sum_of([Expression("**", (cell, _number(2))) for cell in cells])
            norm = Expression("sqrt", (rounded(squares, relative=stage.error),))
        else:
            sizes = [Expression("abs", (cell,)) for cell in cells]
            norm = sum_of(sizes, "+" if stage.norm == "l1" else "max")
        return self._column(rounded(_applied(_DIVISOR, norm, _number(stage.least_norm))))


def jumps_of(table: Polyline) -> Ints | None:
    """The points just above which a table jumps. None if it also slopes."""
    jumps = np.flatnonzero(np.diff(table.ys))
    return jumps if (table.xs[jumps + 1] == np.nextafter(table.xs[jumps], np.inf)).all() else None


def _looked_up(table: Polyline, cell: Expression) -> Expression:
    """A table's value. A few whole steps become tests, which bins share and the search branches on."""
    rises, jumps = np.diff(table.ys), jumps_of(table)
    if jumps is None or len(jumps) > _MOST_JUMPS or (table.ys != np.rint(table.ys)).any():
        return Expression("table", (cell,), table=table)
    steps = [_scaled(_applied(_ABOVE, cell, _number(table.xs[at])), rises[at], 0.0) for at in jumps]
    return _applied(_UNLESS_MISSING, cell, sum_of([_number(table.ys[0]), *steps]))


def _filled(features: list[Expression], fills: Floats) -> list[Expression]:
    pairs = zip(features, fills.tolist(), strict=True)
    return [
        feature if np.isnan(fill) else _applied(_FILLED, feature, _number(fill)) for feature, fill in pairs
    ]


def _scaled(feature: Expression, weight: float, error: float) -> Expression:
    term = rounded(feature, relative=error) if error else feature
    return term if weight == 1 else Expression("*", (term, _number(weight)))


def widened(threat: Threat, formulas: Mapping[int, Expression], frozen: int) -> Threat:
    """The rules, with a further column for each of `formulas`, and then `frozen` more."""
    count = len(formulas) + frozen
    return replace(
        threat,
        increase=np.pad(threat.increase, (0, count)),
        decrease=np.pad(threat.decrease, (0, count)),
        price=np.pad(threat.price, (0, count)),
        flat_price=np.pad(threat.flat_price, (0, count)),
        binary=np.pad(threat.binary, (0, count)),
        integer=np.pad(threat.integer, (0, count)),
        names=(*threat.names, *(f"output {k} of the model's steps" for k in range(count))),
        low=np.pad(threat.low, (0, count), constant_values=-np.inf),
        high=np.pad(threat.high, (0, count), constant_values=np.inf),
        derived=(*threat.derived, *formulas.items()),
        non_finite={**threat.non_finite, **dict.fromkeys(formulas, NonFinite(np.nan, np.inf, -np.inf))},
    )
