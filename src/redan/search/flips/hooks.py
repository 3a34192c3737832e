"""The interface between the branch and bound and a form of model.

A form keeps its arrays in a named tuple, its state. It implements `begin`, `margin` and `lower_bound` for
that class, and Numba picks the implementation by the state's type when it compiles the search.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from redan.core import jit
from redan.core.arrays import Bools, Floats, Ints, Matrix

# Sums may be reordered and fused, which each form's slack allows for. Infinities and NaN keep their meaning.
OPTIONS = jit.CompileOptions(fastmath={"reassoc", "contract"}, ieee_division=True, allocates=False)
compiled = jit.jitable(**OPTIONS)

# As `budget_left`, asks `lower_bound` to estimate what each single flip gains. That need not be sound.
ESTIMATE = -1.0
# Stands in for a price of 0 where flips are ranked by credit over price.
MIN_PRICE = 1e-100
# Stands in for a credit that is infinite or NaN. It prunes nothing, and sums of it stay finite.
MAX_CREDIT = 1e200

FormState: TypeAlias = tuple[object, ...]


class FlipRules(NamedTuple):
    """What the attacker may do to each column, in every row."""

    # Whether it may go from 0 to 1, and from 1 to 0.
    add: Bools
    remove: Bools
    price: Floats
    # Whether a linear constraint mentions it.
    constrained: Bools

    def allowed_prices(self) -> Floats:
        return self.price[self.add | self.remove]

    def cheapest(self) -> float:
        """The lowest price of any flip; infinite if there is none."""
        return float(self.allowed_prices().min(initial=np.inf))


@jit.by_reference
class FlipNode(NamedTuple):
    """The current node of the search tree. A form writes only to `credited`, `credit` and `steps`.

    Compiled code cannot assign to a field, so each counter is an array of one element.
    """

    # The row with the flips made so far. A column that cannot be flipped may hold any number, or NaN.
    row: Floats
    # The columns that may still be flipped.
    is_open: Bools
    price: Floats
    constrained: Bools
    # The columns flipped so far: path[:depth].
    path: Ints
    # The columns that were not zero in the unedited row: nonzero[:nonzero_count[0]].
    nonzero: Ints
    nonzero_count: Ints
    # Where `lower_bound` lists columns, and their credits.
    credited: Ints
    credit: Floats
    # The work spent on this row. Each function adds a rough count of its nanoseconds. The counts decide
    # where a search gives up, so changing one changes results.
    steps: Ints


def new_node(rules: FlipRules, max_flips: int) -> FlipNode:
    """A node's arrays, for paths of up to `max_flips` flips."""
    width = len(rules.price)
    return FlipNode(
        row=np.zeros(width),
        is_open=np.zeros(width, bool),
        price=rules.price,
        constrained=rules.constrained,
        path=np.zeros(max_flips, np.int64),
        nonzero=np.zeros(width, np.int64),
        nonzero_count=np.zeros(1, np.int64),
        credited=np.zeros(width, np.int64),
        credit=np.zeros(width),
        steps=np.zeros(1, np.int64),
    )


@dataclass(frozen=True)
class PreparedForm:
    """A form made ready for the search under one `FlipRules`. Each form's `build` returns one."""

    # Makes a state with scratch arrays of its own, for one thread.
    new_state: Callable[[], FormState]
    # How far the library's margin may be from the one that is computed here; see `Form.slack`.
    slack: Callable[[Matrix, int], Floats]
    # The steps that one row may take at effort 1.
    max_steps: float
    # Whether the state holds typed lists, which need reference counts.
    allocates: bool = False


def begin(state: FormState, node: FlipNode) -> None:
    """Prepare for a new row, which `node.row` holds unedited."""
    raise NotImplementedError


def margin(state: FormState, node: FlipNode, depth: int) -> float:
    """The margin of `node.row`, which is the unedited row with `node.path[:depth]` flipped."""
    raise NotImplementedError


def lower_bound(state: FormState, node: FlipNode, depth: int, budget_left: float) -> tuple[float, int]:
    """Return (base, n), having listed n distinct open columns in `node`, each with a positive credit.

    For every set S of open columns that costs at most `budget_left`, flipping S must leave a margin of at
    least base minus the credits of S. A column that is not listed has no credit.
    """
    raise NotImplementedError


def implement(
    state_class: type, *, on_begin: jit.Compiled, on_margin: jit.Compiled, on_lower_bound: jit.Compiled
) -> None:
    """Make the three hooks call these functions where their state is a `state_class`."""
    for hook, function in ((begin, on_begin), (margin, on_margin), (lower_bound, on_lower_bound)):
        jit.implement(hook, state_class, function, **OPTIONS)
