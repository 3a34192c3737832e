"""Finding columns that are monotone functions of a small expression in other columns.

Sorted by the right expression, such a column never turns back. That one test covers copies, logarithms,
roots, ranks, bins and threshold flags, at any scale and any number of printed digits.
"""

from collections.abc import Callable

import numpy as np

from redan.core.arrays import Bools, Floats, Ints
from redan.rules.relations.linear import fit_linear, holds
from redan.rules.relations.sample import MANY_VALUES, Relation, Sample, linear_text, off_mode, short_number
from redan.rules.relations.shapes import (
    COMPOUND,
    DISTANCE,
    PLAIN_SHAPES,
    SINGLE,
    Operands,
    Shape,
    operand_choices,
)
from redan.rules.rounding import decimal_unit

# Targets are tried in the order of how well others predict them. These many may be tried in vain against
# single variables, and these many against compound expressions.
_MOST_TARGETS = 100
_MOST_COMPOUND_TARGETS = 8
# With this many numeric drivers or fewer, all are tried. Matching pursuit picks a few variables more.
_FEW_DRIVERS = 8
_MOST_OPERANDS = 11
# Pursuit is misled where many columns are alike, as in flow records. So up to this many other numeric
# variables are tried too, alone and in pairs, drivers first.
_MOST_OTHERS = 100
_PURSUIT_STEPS = 3
_PURSUIT_ROWS = 256
# Operands are tried on pairs of rows first, expressions on a few rows, and only the best few on all.
_ROW_PAIRS = 200
_SCREEN_ROWS = 32
_MOST_SURVIVORS = 12
# A column with many values may step back by this share of the rows, since its inputs are rounded too,
# and may do worse in this share of its rows. One with few values may do neither.
_RANK_SLACK = 0.02
_MOST_VIOLATIONS = 0.01
# If frozen operands alone misplace less than this share of its rows, the target follows from them.
_LEAST_DISORDER = 0.1
# An expression must be finite in this share of the rows where the target is off its commonest value.
_LEAST_DEFINED = 0.8
# The monotone functions that a formula is stated with, where one fits.
_FUNCTIONS: dict[str, Callable[[Floats], Floats]] = {
    "({0})": lambda x: x,
    "floor({0})": np.floor,
    "log1p({0})": np.log1p,
    "log({0})": np.log,
    "sqrt({0})": np.sqrt,
    "({0}) * ({0})": np.square,
    "1 / ({0})": np.reciprocal,
    "({0}) / (1 + {0})": lambda x: x / (1 + x),
}


def monotone_relations(sample: Sample, targets: list[int]) -> list[Relation]:
    """The targets that rise or fall with an expression in other variables."""
    if not targets or (sample.is_flag[sample.drivers].all() and sample.is_flag[targets].all()):
        return []
    relations: list[Relation] = []
    failures = compound_failures = 0
    numeric = np.flatnonzero(~sample.is_flag).tolist()
    others = sorted(numeric, key=lambda variable: not sample.drivers[variable])[:_MOST_OTHERS]
    with np.errstate(all="ignore"):
        for target, variables in _shortlists(sample, targets):
            compound = compound_failures < _MOST_COMPOUND_TARGETS * sample.effort**2
            if compound:
                variables = list(dict.fromkeys(variables + sample.usable(target, others)))
            if relation := _simplest(sample, target, variables, compound=compound):
                relations.append(relation)
                continue
            failures += 1
            compound_failures += compound and not sample.is_coarse(target)
            if failures == _MOST_TARGETS * sample.effort:
                break
    return relations


def _shortlists(sample: Sample, targets: list[int]) -> list[tuple[int, list[int]]]:
    """Each target with the few variables that may explain it, best explained targets first."""
    values = sample.values[sample.fit][:_PURSUIT_ROWS]
    finite = np.where(np.isfinite(values), values, 0.0)
    usable = np.column_stack([sample.usable_marks(target) for target in targets])
    spaces = (_ranks(finite), _logarithms(finite))
    picks, unexplained = zip(*(_matching_pursuit(space, targets, usable) for space in spaces), strict=True)
    numeric = np.flatnonzero(sample.drivers & ~sample.is_flag).tolist()
    always = numeric if len(numeric) <= _FEW_DRIVERS else []
    # The two spaces' picks alternate, so that a list which is cut short keeps the best of each.
    chosen = np.stack(picks, axis=1).reshape(-1, len(targets)).T.tolist()
    return [
        (targets[k], sample.usable(targets[k], list(dict.fromkeys(always + chosen[k]))))
        for k in np.argsort(np.minimum(*unexplained), kind="stable")
    ]


def _ranks(values: Floats) -> Floats:
    """Each cell's mean rank in its column."""
    ranks = np.empty_like(values)
    for k, (column, ordered) in enumerate(zip(values.T, np.sort(values, axis=0).T, strict=True)):
        ranks[:, k] = (ordered.searchsorted(column, "left") + ordered.searchsorted(column, "right")) / 2
    return ranks


def _logarithms(values: Floats) -> Floats:
    """A signed logarithm, in which products and ratios are sums. Zeros go just under the smallest size."""
    size = np.abs(values)
    smallest = np.where(size > 0, size, np.inf).min(axis=0)
    return np.sign(values) * np.log(np.maximum(2 * size / smallest, 1))


def _matching_pursuit(values: Floats, targets: list[int], usable: Bools) -> tuple[Ints, Floats]:
    """Greedily, the `usable` best predictors of each target (steps by targets), and the variance left."""
    values = np.nan_to_num(values - values.mean(axis=0), posinf=0, neginf=0)
    values /= np.maximum(np.linalg.norm(values, axis=0), 1e-300)
    residuals = values[:, targets]
    # For each variable and target, the share of the variable that the picks so far do not span.
    novel = usable.astype(np.float64)
    picks = []
    directions: list[Floats] = []
    for _ in range(_PURSUIT_STEPS):
        gains = np.where(novel > 1e-9, (values.T @ residuals) ** 2 / novel, -1.0)
        picks.append(gains.argmax(axis=0))
        if not directions:
            # A near copy of the target would otherwise hide the column that both follow from.
            runners_up = np.argsort(-gains, axis=0, kind="stable")[1:3]
        direction = values[:, picks[-1]]
        for earlier in directions:
            direction = direction - earlier * (earlier * direction).sum(axis=0)
        direction = direction / np.maximum(np.linalg.norm(direction, axis=0), 1e-300)
        directions.append(direction)
        residuals = residuals - direction * (direction * residuals).sum(axis=0)
        novel -= (values.T @ direction) ** 2
    return np.vstack([*picks, runners_up]), (residuals**2).sum(axis=0)


def _simplest(sample: Sample, target: int, variables: list[int], *, compound: bool) -> Relation | None:
    """The target's relation to the simplest expression that it is monotone in, if that reads a driver."""
    test = _MonotoneTest(sample, target)
    # Among thousands of expressions, some would happen to sort a column that has few values.
    coarse = sample.is_coarse(target)
    shapes = COMPOUND[:PLAIN_SHAPES] if coarse else COMPOUND
    found: list[Relation] = []
    for shape in (SINGLE, *shapes) if compound else (SINGLE,):
        tries_all = shape is SINGLE or (shape.operands in ("pair", "ordered pair") and not coarse)
        passing = test.passing(shape, variables if tries_all else variables[: _MOST_OPERANDS * sample.effort])
        found += _relations(test, shape, passing)
        # Without a formula, go on: the expression may only resemble the true one.
        if any(relation.formula for relation in found) or (passing and not found and shape is not SINGLE):
            break
        if shape is SINGLE:
            # A frozen copy of the target may itself follow from drivers, so it explains nothing.
            for (twin,) in passing:
                variables = sample.usable(twin, variables)
            variables = [variable for variable in variables if not sample.is_flag[variable]]
    else:
        found = found or (_folded(sample, test, variables[:_MOST_OPERANDS]) if compound else [])
    return min(found, key=lambda relation: len(relation.formula or "") or np.inf, default=None)


def _folded(sample: Sample, test: "_MonotoneTest", variables: list[int]) -> list[Relation]:
    """Relations to a driver's remainder, or to its distance from where the target peaks, as in `x == 1`."""
    values = sample.values[:, test.target]
    drivers = [variable for variable in variables if sample.drivers[variable]]
    cells = sample.values[:, drivers]
    least, most = np.nanmin(values), np.nanmax(values)
    found = []
    for driver in np.compress((cells % (most + 1) == values[:, None]).all(axis=0), drivers).tolist():
        formula = "{0} - {1:.9g} * floor({0} / {1:.9g})".format(sample.text(driver), most + 1)
        found.append(sample.relation(test.target, [driver], formula))
    for peak in (least, most):
        at_peak = cells[values == peak]
        low, high = at_peak.min(axis=0), at_peak.max(axis=0)
        # Where the target is at its peak, the driver has an interval nearly to itself.
        for k in np.flatnonzero(((low <= cells) & (cells <= high)).sum(axis=0) < 2 * len(at_peak)):
            centre = (low[k] + high[k]) / 2
            text = f"abs({linear_text([(1.0, '{}')], -centre)})"
            shape = Shape(text, lambda a, centre=centre: abs(a - centre), "one")
            # One kind of flow often has a size to itself, and more often a band. So these need more rows.
            thinned = values[sample.confirm][:: 2 if low[k] == high[k] else 4]
            is_inner = (cells[:, k] < low[k]).any() and (high[k] < cells[:, k]).any()
            if is_inner and sample.enough_evidence(thinned):
                found += _relations(test, shape, test.passing(shape, [drivers[k]]))
    return found


def _relations(test: "_MonotoneTest", shape: Shape, choices: list[list[int]]) -> list[Relation]:
    """The relations to report for these choices of operands, which have passed the test."""
    allowed = (
        way for way in choices if test.sample.allows(test.target, way) and test.needs_drivers(shape, way)
    )
    return [found for inputs in allowed if (found := _stated(test.sample, test.target, shape, inputs))]


class _MonotoneTest:
    """Tests expressions against one target: on a few rows, then on the first half, then on the second."""

    def __init__(self, sample: Sample, target: int) -> None:
        self.sample = sample
        self.target = target
        values = sample.values[:, target]
        known = np.flatnonzero(np.isfinite(values))
        fit = known[known < sample.fit.stop]
        self.halves = (fit, known[len(fit) :])
        self.ranks = np.zeros(len(values))
        self.ranks[known] = _ranks(_five_digits(values[known])[:, None])[:, 0]
        self.varied = off_mode(values)
        self.exact = len(np.unique(self.ranks[known])) < MANY_VALUES
        usual = fit[~self.varied[fit]][: _SCREEN_ROWS // 2]
        self.screen = np.r_[usual, fit[self.varied[fit]]][:_SCREEN_ROWS]
        # Rows with different values, in rising order.
        self.rising = self.screen[np.unique(self.ranks[self.screen], return_index=True)[1]]
        # Pairs of rows in which the target clearly rises. Its extremes may stand for x / 0, so they stay out.
        inner = fit[(self.ranks[fit] > self.ranks[known].min()) & (self.ranks[fit] < self.ranks[known].max())]
        inner = inner[self.varied[inner]][:_ROW_PAIRS]
        inner = inner[np.argsort(self.ranks[inner])]
        apart = max(len(inner) // 4, 1)
        pairs = np.array([inner[:-apart], inner[apart:]])
        self.pairs = pairs[:, np.diff(self.ranks[pairs], axis=0)[0] > _RANK_SLACK * self.varied.sum()]
        self._possible: dict[tuple[Operands, tuple[int, ...]], Ints] = {}

    def possible(self, operands: Operands, variables: list[int]) -> Ints:
        """The choices of operands that pass a test which all shapes but `DISTANCE` share.

        Where its operands are not negative, such a shape moves one way with each. So wherever the target
        rises, some operand has moved in its own direction. Matrix products count the exceptions.
        """
        key = (operands, tuple(variables))
        if key not in self._possible:
            ways = operand_choices(operands, len(variables))
            if len(ways) > 1 and ways.size and self.pairs.size:
                count = ways.max() + 1
                low, high = self.sample.values[self.pairs[:, None], np.c_[variables[:count]]]
                against = np.vstack([high <= low, high >= low]) & np.tile((low >= 0) & (high >= 0), (2, 1))
                one = against.astype(np.float32)
                two = (one[:, None] * one).reshape(-1, one.shape[1]) if len(ways) > 2 else one
                exceptions = two @ (two if len(ways) == 4 else one).T
                for axis in range(len(ways)):
                    exceptions = np.minimum(*exceptions.reshape(count**axis, 2, -1).swapaxes(0, 1))
                fewest = exceptions.reshape([count] * len(ways))[tuple(ways)]
                ways = ways[:, fewest <= 1 + 2 * _MOST_VIOLATIONS * one.shape[1]]
            self._possible[key] = ways
        return self._possible[key]

    def passing(self, shape: Shape, variables: list[int]) -> list[list[int]]:
        """The choices of operands among `variables` for which the target is monotone in the shape."""
        if shape is DISTANCE:
            ways = operand_choices("pair", len(variables))
        else:
            ways = self.possible(shape.operands, variables)
        for rows in (self.rising[::4], self.rising):
            if not ways.size:
                return []
            cells = self.sample.values[rows][:, variables]
            arguments = shape.evaluate(*(cells.take(operand, axis=1) for operand in ways))
            ways = ways.compress(_reversals(arguments) <= 1 + len(rows) // 16, axis=1)
        choices = np.array(variables, np.int64)[ways.T]
        if not len(choices):
            return []
        arguments = self._arguments(shape, choices, self.screen)
        violations = _violations(arguments, self.ranks[self.screen], 0.0)
        # A ratio that is seldom defined has no violations either.
        undefined = (~np.isfinite(arguments)).sum(axis=1)
        best = np.lexsort((undefined, violations))[: None if shape is SINGLE else _MOST_SURVIVORS]
        choices = choices[best[violations[best] <= (0 if self.exact else 1)]]
        for rows in self.halves:
            if not len(choices):
                return []
            varied = 0 if self.exact else np.count_nonzero(self.varied[rows])
            arguments = self._arguments(shape, choices, rows)
            violations = _violations(arguments, self.ranks[rows], slack=_RANK_SLACK * varied)
            choices = choices[violations <= _MOST_VIOLATIONS * varied]
        return [inputs for inputs in choices.tolist() if self._confirmed(shape, inputs)]

    def _arguments(self, shape: Shape, choices: Ints, rows: Ints) -> Floats:
        return shape.evaluate(*self.sample.values[rows, choices.T[:, :, None]])

    def _confirmed(self, shape: Shape, inputs: list[int]) -> bool:
        """Whether the rows of the second half in which the expression is defined are enough evidence."""
        rows = self.halves[1]
        argument = self._arguments(shape, np.array([inputs]), rows)[0]
        defined = np.isfinite(argument)
        covered = defined[self.varied[rows]].sum() >= _LEAST_DEFINED * self.varied[rows].sum()
        # Between two values of the argument, any column that tells two kinds of row apart is monotone.
        varies = len(np.unique(argument[defined])) > 2
        if not (covered and varies):
            return False
        # So many expressions and cuts are tried that repeats of one value are no further evidence, unless
        # the cut is at 0, as in a comparison.
        sides = (self.ranks[rows[side]] for side in (argument > 0, argument <= 0))
        if self.exact and len(inputs) > 1 and any(len(np.unique(side)) > 1 for side in sides):
            defined &= np.isin(np.arange(len(rows)), np.unique(argument, return_index=True)[1])
        return self.sample.enough_evidence(self.ranks[rows[defined]])

    def needs_drivers(self, shape: Shape, inputs: list[int]) -> bool:
        """Whether the target falls out of order when the drivers among the operands are held still."""
        rows, is_driver = self.halves[1], self.sample.drivers[inputs]
        if is_driver.all():
            return True
        cells = self.sample.values[rows[:, None], inputs]
        held = shape.evaluate(*np.where(is_driver, np.nanmedian(cells[self.varied[rows]], axis=0), cells).T)
        disorder = _violations(held[None], self.ranks[rows], slack=0.0)[0]
        is_lost = np.isfinite(held).mean() < _LEAST_DEFINED or len(np.unique(held)) <= 2
        return bool(is_lost or disorder > _LEAST_DISORDER * self.varied[rows].sum())


def _reversals(arguments: Floats) -> Ints:
    """How many steps along the first axis fail to rise, or fail to fall if those are fewer."""
    # Infinite arguments become NaN, which compares as neither.
    arguments = arguments + 0 * arguments
    before, after = arguments[:-1], arguments[1:]
    return np.minimum(
        (after <= before).sum(axis=0, dtype=np.int8), (after >= before).sum(axis=0, dtype=np.int8)
    )


def _violations(arguments: Floats, ranks: Floats, slack: float) -> Ints:
    """For each row of `arguments`, how often `ranks` turns back when it is sorted by that row.

    A change between equal arguments counts too. Changes of up to `slack` do not, nor do arguments that
    are not finite.
    """
    arguments = np.where(np.isfinite(arguments), arguments, np.nan)
    order = np.argsort(arguments, axis=1)
    gaps = np.diff(np.take_along_axis(arguments, order, axis=1), axis=1)
    steps = np.where(gaps >= 0, np.diff(ranks[order], axis=1), 0)
    steps *= np.where(steps.sum(axis=1, keepdims=True) < 0, -1, 1)
    return ((steps < -slack) | ((gaps == 0) & (steps > slack))).sum(axis=1)


def _five_digits(values: Floats) -> Floats:
    """The values rounded, so that an epsilon in a denominator does not part equal ratios."""
    spread = np.ptp(values) if len(values) else 0.0
    place = 10.0 ** (np.floor(np.log10(np.maximum(np.minimum(np.abs(values), spread), 1e-290))) - 4)
    return np.rint(values / place) * place


def _stated(sample: Sample, target: int, shape: Shape, inputs: list[int]) -> Relation | None:
    """The relation, with a formula if the function is a clip, a few steps, or one of `_FUNCTIONS`, scaled."""
    text = shape.template.format(*map(sample.text, inputs))
    argument, values = shape.evaluate(*sample.values.T[inputs]), sample.values[:, target]
    known = np.isfinite(argument) & np.isfinite(values)
    argument, values = argument[known], values[known]
    levels = np.unique(values)
    functions = _FUNCTIONS if len(levels) > 2 else {}
    low, high = levels[0], levels[-1]
    if len(levels) > 2 and np.array_equal(argument.clip(low, high), values):
        text = f"max({text}, {low:.9g})" if argument.min() < low else text
        return sample.relation(target, inputs, f"min({text}, {high:.9g})" if argument.max() > high else text)
    for template, function in functions.items():
        mapped = function(argument)
        defined = np.isfinite(mapped)
        if not sample.enough_evidence(values[defined]):
            continue
        weights, constant = fit_linear(mapped[defined, None], values[defined])
        if holds(mapped[defined, None], weights, constant, values[defined], most_misses=_MOST_VIOLATIONS):
            plain = template == "({0})" and (len(inputs) == 1 or weights[0] == 1)
            formula = linear_text([(weights[0], text if plain else template.format(text))], constant)
            return sample.relation(target, inputs, formula)
    if len(levels) < MANY_VALUES:
        is_lookup = shape is SINGLE and len(np.unique(argument)) == len(levels)
        is_function = is_lookup or not are_codes(levels)
        return sample.relation(target, inputs, _steps(text, argument, values)) if is_function else None
    # Whole kilobytes, hours and the like: no row with a quotient bounds the divisor more closely than this.
    divisor = np.floor((argument[values > 0] / values[values > 0]).min(initial=np.inf))
    if divisor > 1 and np.array_equal(np.floor(argument / divisor), values):
        return sample.relation(target, inputs, f"floor(({text}) / {divisor:.9g})")
    # A scaled copy with too few decimals for `holds`, such as kilobytes.
    scale = argument @ values / (argument @ argument)
    if (np.abs(scale * argument - values) < decimal_unit(values)).all():
        return sample.relation(target, inputs, f"{scale:.6g} * ({text})")
    return sample.relation(target, inputs, None, argument=text)


def are_codes(levels: Floats) -> bool:
    """Whether these are scattered whole numbers, as protocols and TTLs are. Bins are numbered evenly.

    In a capture of a few kinds of flow, such a column often happens to be in the order of another.
    """
    if (levels != levels.round()).any():
        return False
    step = np.diff(levels).min() if len(levels) > 3 else 1
    return bool(((levels - levels[0]) % step).any() or np.ptp(levels) > 3 * step * len(levels))


def _steps(text: str, argument: Floats, values: Floats) -> str:
    """A formula for bins, or for a flag: one test of the expression `text` for each change of value."""
    order = np.argsort(argument)
    argument, values = argument[order], values[order]
    formula = f"{values[0]:.9g}"
    for k in np.flatnonzero(np.diff(values)):
        last, first = argument[k], argument[k + 1]
        settled = last == 0 or first - last == 1
        cut = last if settled else short_number((last + first) / 2, (first - last) / 2.01)
        formula = f"when({linear_text([(1.0, text)], -cut)}, {values[k + 1]:.9g}, {formula})"
    return formula
