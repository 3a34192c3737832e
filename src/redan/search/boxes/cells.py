"""The record that the kernels keep for each column and each intermediate result."""

from typing import Any, TypeAlias

import numpy as np

from redan.core import jit

# A structured array, and one element of it, which Numba passes by reference.
Records: TypeAlias = Any
Record: TypeAlias = Any

INF = np.inf
HUGE = np.finfo(np.float64).max
TINY = 5e-324

# Kernels allocate nothing, so they go without reference counts, which would cost more than their work.
entry = jit.kernel(ieee_division=True, allocates=False)
kernel = jit.helper(ieee_division=True, allocates=False)
part = jit.inlined


def record(floats: str = "", ints: str = "", bools: str = "") -> np.dtype[Any]:
    """A record type, from its fields' names."""
    kinds = ((floats, np.float64), (ints, np.int32), (bools, np.bool_))
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


# lo, hi, nan   the values that the cell may take: the numbers in [lo, hi], and missing if `nan`
# old           the row's recorded value
# at            its value at the box's reference point
# least, most, mid   lo, hi and at as a network reads them, a missing cell being filled
# slope, aim    its coefficient in a linear bound, and its value where that bound is lowest
# blame         how much of the bound's looseness is due to it
# gain, cut     the most that one split on it can give and, for trees, that split's node
# side          for the test of a `when`: 1 where the box holds it above 0, -1 where not, otherwise 0
CELL = record("lo hi old at least most mid slope aim blame gain side", "cut", "nan")
SPAN = record("lo hi", bools="nan")


@kernel
def put(cell: Record, lo: float, hi: float, nan: bool) -> None:
    if lo <= hi:
        cell.lo, cell.hi = lo, hi
    else:
        cell.lo, cell.hi = INF, -INF
    cell.nan = nan


@kernel
def pin(cell: Record, value: float) -> None:
    """Leave the cell one value, which may be missing."""
    put(cell, value, value, value != value)


@kernel
def holds(cell: Record, value: float) -> bool:
    return cell.nan if value != value else cell.lo <= value <= cell.hi


@kernel
def empty(cell: Record) -> bool:
    return cell.lo > cell.hi and not cell.nan


@kernel
def single(cell: Record) -> bool:
    """Whether the cell has exactly one value."""
    return cell.lo > cell.hi if cell.nan else cell.lo == cell.hi


@kernel
def finite(cell: Record) -> bool:
    return not cell.nan and -INF < cell.lo <= cell.hi < INF


@kernel
def same(a: float, b: float) -> bool:
    return a == b or (a != a and b != b)


@kernel
def nearest(cell: Record, value: float) -> float:
    """The cell's value that is closest to `value`."""
    if holds(cell, value):
        return value
    if cell.lo > cell.hi:
        return np.nan
    return cell.hi if value > cell.hi else cell.lo


@kernel
def copy(source: Records, target: Records, count: int) -> None:
    for j in range(count):
        target[j].lo, target[j].hi, target[j].nan = source[j].lo, source[j].hi, source[j].nan
