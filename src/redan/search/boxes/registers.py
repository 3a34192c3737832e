"""Interval registers: the record that the box kernels keep for each column and each intermediate result."""

from typing import Any, TypeAlias

import numpy as np

from redan.core import jit

# A structured array, and one element of it, which Numba passes by reference.
Records: TypeAlias = Any
Record: TypeAlias = Any

INF = np.inf
# The largest finite float64.
HUGE = np.finfo(np.float64).max
# The smallest positive float64.
TINY = 5e-324

# The decorators of `core.jit`, with this package's options.
# Kernels allocate nothing, so they go without reference counts, which would cost more than their work.
kernel = jit.kernel(ieee_division=True, allocates=False)
helper = jit.helper(ieee_division=True, allocates=False)


def record_type(floats: str = "", ints: str = "", bools: str = "") -> np.dtype[Any]:
    """A structured type with the float64, int32 and Boolean fields that these strings list."""
    kinds = ((floats, np.float64), (ints, np.int32), (bools, np.bool_))
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


# The set of values that a register may take: the numbers in [lo, hi], and NaN if `maybe_nan`.
# With no number in it, lo is INF and hi is -INF.
INTERVAL = record_type(floats="lo hi", bools="maybe_nan")
# An INTERVAL, and what the bounds note about it.
#   old         the unedited row's value
#   ref         its value at the box's reference point, which is the box's cheapest corner
#   net_lo, net_hi, net_ref   lo, hi and ref as a network reads them, with a missing value filled in
#   slope       its coefficient in a linear bound
#   argmin      its value where that bound is lowest
#   looseness   how much of the bound's gap is due to it, which guides branching
#   split_gain  the most that one split on it can give, and for trees `split_node`, that split's node
#   sign        for the condition of a `when`: 1 if the box holds it above 0, -1 if not, 0 if it is open
REGISTER = record_type(
    floats="lo hi old ref net_lo net_hi net_ref slope argmin looseness split_gain sign",
    ints="split_node",
    bools="maybe_nan",
)


@helper
def set_interval(reg: Record, lo: float, hi: float, maybe_nan: bool) -> None:
    """Set the register to [lo, hi], which has no number if lo > hi or an end is NaN."""
    if lo <= hi:
        reg.lo, reg.hi = lo, hi
    else:
        reg.lo, reg.hi = INF, -INF
    reg.maybe_nan = maybe_nan


@helper
def set_value(reg: Record, value: float) -> None:
    """Leave the register one value, which may be NaN."""
    set_interval(reg, value, value, np.isnan(value))


@helper
def contains(reg: Record, value: float) -> bool:
    """Whether the register may take `value`, which may be NaN."""
    return reg.maybe_nan if np.isnan(value) else reg.lo <= value <= reg.hi


@helper
def is_empty(reg: Record) -> bool:
    """Whether the register has no value left, so that its box holds no row."""
    return reg.lo > reg.hi and not reg.maybe_nan


@helper
def is_single(reg: Record) -> bool:
    """Whether the register has exactly one value."""
    return reg.lo > reg.hi if reg.maybe_nan else reg.lo == reg.hi


@helper
def is_finite(reg: Record) -> bool:
    """Whether the register has values, and all are finite numbers."""
    return not reg.maybe_nan and -INF < reg.lo <= reg.hi < INF


@helper
def same_value(a: float, b: float) -> bool:
    """Equality in which NaN equals NaN."""
    return a == b or (np.isnan(a) and np.isnan(b))


@helper
def nearest(reg: Record, value: float) -> float:
    """The register's value that is closest to `value`."""
    if contains(reg, value):
        return value
    if reg.lo > reg.hi:
        return np.nan
    return reg.hi if value > reg.hi else reg.lo


@helper
def copy_intervals(source: Records, target: Records, count: int) -> None:
    """Copy the intervals of the first `count` registers."""
    for j in range(count):
        target[j].lo, target[j].hi, target[j].maybe_nan = source[j].lo, source[j].hi, source[j].maybe_nan
