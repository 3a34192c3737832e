"""The rows in which relations are sought, and the record of one that is found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, zero_one
from redan.rules.expressions import quote_name

# To confirm a relation, the second half needs this many rows off the column's commonest value. Eight
# different values fall in order by chance once in 40,320 times.
_FEWEST_ROWS = 8
# A column with fewer values than this is coarse: it says little in each row, and in a wide table many
# such columns share their zeros. It needs 15 rows, or 3 for each doubling of the pairs of columns tried.
_COARSE_VALUES = 8
_FEWEST_ROWS_IF_COARSE = 15
_ROWS_PER_DOUBLING = 3
# A column with this many values is taken to be a quantity, which may have been rounded.
MANY_VALUES = 20
# A sum of more terms than this can have some that the sample seldom or never shows.
LONG_SUM = 10


@dataclass(frozen=True)
class Relation:
    """A column that is a function of others."""

    column: int
    inputs: tuple[int, ...]
    # In the language of rules. None where it is unknown, or known only to be monotone in `argument`.
    formula: str | None
    argument: str | None = None


@dataclass(frozen=True)
class Sample:
    """Distinct rows in random order. A variable is a column of the table, or the sum of a group of them."""

    # Rows by variables.
    values: Floats
    # For each variable, the table's columns that it adds up.
    members: Sequence[Ints]
    # The names of the table's columns.
    names: Sequence[str]
    # By variable: those to find a relation for, and those that an edit can change. See `find_relations`.
    targets: Bools
    drivers: Bools
    # By column of the table, as in `find_relations`.
    excluded: Mapping[int, set[int]]
    # Multiplies the numbers of targets and of operands that are tried.
    effort: int

    @property
    def fit(self) -> slice:
        """The rows in which a relation is found."""
        return slice(0, len(self.values) // 2)

    @property
    def confirm(self) -> slice:
        """The rows on which it must then hold."""
        return slice(len(self.values) // 2, None)

    @cached_property
    def is_flag(self) -> Bools:
        return zero_one(self.values)

    @cached_property
    def is_column(self) -> Bools:
        return np.array([len(members) == 1 for members in self.members])

    def confirmable_targets(self) -> list[int]:
        """The targets that vary enough in the second half to confirm a relation."""
        values = self.values[self.confirm]
        # A quick count first, which rules out most columns of a sparse table.
        candidates = np.flatnonzero(self.targets & (np.count_nonzero(values, axis=0) >= _FEWEST_ROWS))
        return [target for target in candidates.tolist() if self.enough_evidence(values[:, target])]

    def enough_evidence(self, values: Floats) -> bool:
        """Whether a relation that holds for these values of its column is unlikely to hold by chance."""
        counts = np.unique(values[np.isfinite(values)], return_counts=True)[1]
        fewest = self._fewest_rows_if_coarse if len(counts) < _COARSE_VALUES else _FEWEST_ROWS
        return bool(counts.sum() - counts.max(initial=0) >= fewest)

    @cached_property
    def _fewest_rows_if_coarse(self) -> float:
        pairs = max(int(self.targets.sum()) * int(self.drivers.sum()), 1)
        return max(_FEWEST_ROWS_IF_COARSE, _ROWS_PER_DOUBLING * float(np.log2(pairs)))

    def is_coarse(self, variable: int) -> bool:
        return bool(self.is_flag[variable]) or len(np.unique(self.values[:, variable])) < _COARSE_VALUES

    def columns(self, variables: Sequence[int]) -> set[int]:
        """The table's columns behind these variables."""
        return {column for variable in variables for column in self.members[variable].tolist()}

    def usable(self, target: int, variables: Sequence[int]) -> list[int]:
        """Those of the variables that the target's relation may read."""
        column = int(self.members[target][0])
        forbidden = {column, *self.excluded.get(column, ())}
        return [variable for variable in variables if forbidden.isdisjoint(self._member_sets[variable])]

    def usable_marks(self, target: int) -> Bools:
        """For each variable, whether the target's relation may read it."""
        marks = np.zeros(len(self.members), bool)
        marks[self.usable(target, range(len(marks)))] = True
        return marks

    @cached_property
    def _member_sets(self) -> list[set[int]]:
        return [set(members.tolist()) for members in self.members]

    def allows(self, target: int, inputs: list[int]) -> bool:
        """Whether a relation from these inputs to the target is one to report."""
        return bool(self.drivers[inputs].any()) and self.usable(target, inputs) == inputs

    def text(self, variable: int) -> str:
        """The variable as an operand in a formula."""
        total = " + ".join(quote_name(self.names[column]) for column in self.members[variable])
        return total if self.is_column[variable] else f"({total})"

    def relation(
        self, target: int, inputs: Sequence[int], formula: str | None, argument: str | None = None
    ) -> Relation:
        return Relation(int(self.members[target][0]), tuple(sorted(self.columns(inputs))), formula, argument)


def informative_rows(values: Floats) -> Ints:
    """For each column, how many of its cells differ from its first one, or from 0 if those are fewer."""
    present = np.isfinite(values)
    first = values[present.argmax(axis=0), np.arange(values.shape[1])] if len(values) else 0.0
    return np.minimum((present & (values != first)).sum(axis=0), (present & (values != 0)).sum(axis=0))


def off_mode(values: Floats) -> Bools:
    """The cells that are finite and differ from the commonest value."""
    distinct, counts = np.unique(values, return_counts=True)
    return np.isfinite(values) & (values != distinct[counts.argmax()])


def short_number(value: float, tolerance: float) -> float:
    """The number with the fewest significant digits that is within `tolerance` of `value`."""
    if abs(value) <= tolerance:
        return 0.0
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 9))
    return next((short for short in candidates if abs(short - value) <= tolerance), float(f"{value:.9g}"))


def linear_text(terms: Sequence[tuple[float, str]], constant: float) -> str:
    """The formula for the sum of coefficient * operand over `terms`, plus `constant`."""
    parts = [(weight, text if abs(weight) == 1 else f"{abs(weight):.9g} * {text}") for weight, text in terms]
    if constant:
        parts.append((constant, f"{abs(constant):.9g}"))
    parts.sort(key=lambda part: part[0] < 0)
    signed = " ".join(f"{'-' if weight < 0 else '+'} {text}" for weight, text in parts)
    return signed.removeprefix("+ ")
