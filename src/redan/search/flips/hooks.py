"""The contract between the branch and bound and a lowered form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from redan.core import jit
from redan.core.arrays import Bools, Floats, Ints, Matrix

# Sums may be reordered and fused, which the slack allows for. Infinities and NaN keep their meaning.
# Kernels allocate nothing, so they do without reference counts, which threads would contend for.
OPTIONS = jit.Options(fastmath={"reassoc", "contract"}, ieee_division=True, allocates=False)
inner = jit.jitable(**OPTIONS)
inlined = jit.inlined

# As `room`, asks `floor` for its best guess at what each single edit gains. A guess need not be sound.
GUESS = -1.0


class Moves(NamedTuple):
    """What may be done to each column, in every row."""

    add: Bools
    remove: Bools
    price: Floats
    # Whether a constraint mentions the column.
    tied: Bools


class Walk(NamedTuple):
    """Where the search stands. A form writes only to `column`, `credit` and `work`."""

    # The row with the edits made so far. A column that cannot be edited may hold any number, or NaN.
    x: Floats
    # The columns that may still be flipped.
    open: Bools
    price: Floats
    tied: Bools
    # The columns flipped so far: path[:depth].
    path: Ints
    # The columns that were not zero in the unedited row: active[:active_count[0]].
    active: Ints
    active_count: Ints
    # Where `floor` lists its credits.
    column: Ints
    credit: Floats
    # work[0] counts the steps spent on this row, of very roughly a nanosecond each.
    work: Ints


@dataclass(frozen=True)
class Plugin:
    # A state with scratch arrays of its own, for one thread.
    state: Callable[[], tuple[Any, ...]]
    # How far the library's margin may be from the one that the kernels compute; see `Form.slack`.
    slack: Callable[[Matrix, int], Floats]
    # The steps that one row may take at effort 1.
    work: float
    # Whether the state holds typed lists, which need reference counts.
    allocates: bool = False


def begin(state: Any, walk: Walk) -> None:
    """Prepare for a new row, which `walk.x` holds unedited."""
    raise NotImplementedError


def margin(state: Any, walk: Walk, depth: int) -> float:
    """The margin of `walk.x`."""
    raise NotImplementedError


def floor(state: Any, walk: Walk, depth: int, room: float) -> tuple[float, int]:
    """Return (base, n), having listed n distinct open columns in `walk` with positive credits.

    For every set S of open columns that costs at most `room`, flipping S must leave a margin of at
    least base minus the credits of S. A column that is not listed has no credit.
    """
    raise NotImplementedError


def implement(state_class: type, on_begin: Any, on_margin: Any, on_floor: Any) -> None:
    """Make `begin`, `margin` and `floor` call these kernels when they are compiled for `state_class`."""
    for hook, kernel in ((begin, on_begin), (margin, on_margin), (floor, on_floor)):
        jit.implement(hook, state_class, kernel, **OPTIONS)
