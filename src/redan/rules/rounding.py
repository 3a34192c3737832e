"""How far a recorded number can be from the one that was computed, judging by its digits."""

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix, stored_cells

# Spreadsheets print as few as 3 significant digits (1.15E+08). From 7 on, float32 is the coarser.
_SIGNIFICANT_DIGITS = range(6, 2, -1)
_MOST_DECIMALS = 9
# Twice the relative spacing of float32, in which a number may have been both computed and stored.
FLOAT32_ERROR = 2.4e-7


def decimal_unit(values: Floats) -> float:
    """The last decimal place that a column uses: 1 for whole numbers, 0.01 for two decimals, 0 for many."""
    values = values[np.isfinite(values)]
    for decimals in range(_MOST_DECIMALS + 1):
        if _on_grid(values, 10.0**-decimals).all():
            return 10.0**-decimals
    return 0.0


def has_more_decimals(X: Matrix, decimals: int) -> Bools:
    """For each column, whether some finite cell has more decimals than these."""
    marks = X.astype(np.float64)
    cells = stored_cells(marks)
    with np.errstate(all="ignore"):
        cells[...] = np.abs(cells - cells.round(decimals)) > 0
    return np.asarray(marks.sum(axis=0)).ravel() > 0


def significant_unit(values: Floats) -> Floats:
    """For each number, the place of its last significant digit, assuming that at least 3 were printed."""
    size = np.where(np.isfinite(values), np.abs(values), 0.0)
    leading = 10.0 ** np.floor(np.log10(np.maximum(size, 1e-300)))
    unit = FLOAT32_ERROR * size
    for digits in _SIGNIFICANT_DIGITS:
        place = leading * 10.0 ** (1 - digits)
        unit = np.where(_on_grid(size, place), place, unit)
    return unit


def _on_grid(values: Floats, place: Floats | float) -> np.ndarray:
    """Whether each number is a multiple of `place`, as nearly as float32 can hold one."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.abs(np.rint(values / place) * place - values) <= FLOAT32_ERROR / 4 * np.abs(values)
