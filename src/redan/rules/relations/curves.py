"""Finding columns that are functions of one driver, though they rise and fall with it.

Sorted by that driver, such a column is equal where the driver is, and seldom turns. Noise, however
small, turns in two rows of three.
"""

import numpy as np

from redan.core.arrays import Floats
from redan.rules.relations.sample import MANY_VALUES, Relation, Sample, informative_rows

# Pairs of a driver and a target are tried on few rows first, and only the smoothest few on all.
_SCREEN_ROWS = 64
_MOST_PAIRS = 20_000
_MOST_SURVIVORS = 3
# A curve has at least this many steps. It may turn once, and again at this share of them.
_FEWEST_STEPS = 7
_MOST_TURNS = 0.15
# With this many rows to each value of the driver, equal outputs for equal inputs are evidence enough.
_MANY_REPEATS = 5


def curve_relations(sample: Sample, targets: list[int]) -> list[Relation]:
    """The targets, of more than a few values, that one driver determines."""
    drivers = np.flatnonzero(sample.drivers & ~sample.is_flag)
    # The drivers that vary most are tried, so that a wide table takes little longer.
    busiest = np.argsort(-informative_rows(sample.values[:_SCREEN_ROWS, drivers]), kind="stable")
    drivers = drivers[busiest[: _MOST_PAIRS // max(len(targets), 1)]]
    screen = sample.values[:_SCREEN_ROWS]
    order = np.argsort(screen[:, drivers].T, axis=1)
    tied = np.diff(screen[order, drivers[:, None]]) == 0
    relations = []
    for target in (target for target in targets if not sample.is_coarse(target)):
        steps = np.sign(np.diff(screen[:, target][order]))
        turns = (steps[:, 1:] * steps[:, :-1] < 0).sum(axis=1)
        plausible = np.flatnonzero(~(tied & (np.abs(steps) > 0)).any(axis=1))
        smoothest = drivers[plausible[np.argsort(turns[plausible], kind="stable")]]
        for driver in sample.usable(target, smoothest.tolist())[:_MOST_SURVIVORS]:
            pairs = sample.values[:, [driver, target]]
            if _is_curve(pairs[sample.fit]) and _is_curve(pairs[sample.confirm]):
                relations.append(sample.relation(target, [driver], None))
                break
    return relations


def _is_curve(pairs: Floats) -> bool:
    """Whether these rows of an input and an output are a function, and unlikely to be one by chance."""
    pairs = pairs[np.isfinite(pairs).all(axis=1)]
    inputs, outputs = pairs[np.argsort(pairs[:, 0])].T
    steps = np.sign(np.diff(outputs))
    levels = len(np.unique(outputs))
    if levels <= _FEWEST_STEPS or steps[np.diff(inputs) == 0].any():
        return False
    steps = steps[steps != 0]
    is_smooth = np.count_nonzero(np.diff(steps)) <= 1 + _MOST_TURNS * len(steps)
    is_lookup = levels >= MANY_VALUES and len(inputs) >= _MANY_REPEATS * len(np.unique(inputs))
    return bool(is_smooth or is_lookup)
