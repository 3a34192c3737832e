"""DeLong's test: under which of several readings of a table a model tells the classes apart best."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from redan.core.arrays import Bools, Floats
from redan.data.table import BaseTable, Table

# The readings are compared on at most this many rows of each class.
_TRIAL_ROWS = 1000
# One reading must beat another, and chance, by this many standard errors of the AUC.
_STANDARD_ERRORS = 3


def plausible_readings(table: BaseTable, scores_of: Callable[[Table], Sequence[Floats]]) -> list[int]:
    """The readings whose AUC is not significantly below the best, the lowest Brier score first.

    `scores_of` gives some rows' probabilities under each reading. There are none if no reading beats chance,
    or if the two measures contradict each other.
    """
    if not all(table.counts):
        return []
    benign, malicious = (np.arange(0, count, math.ceil(count / _TRIAL_ROWS)) for count in table.counts)
    trial = table.gather(benign, malicious, side=True)
    scores = scores_of(trial)
    is_malicious = np.asarray(trial.y == 1)
    wins = [_wins(each, is_malicious) for each in scores]
    best = max(wins, key=np.mean)
    if not _is_significant(best - 0.5):
        return []
    weights = np.where(is_malicious, table.counts[1] / len(malicious), table.counts[0] / len(benign))
    by_brier = np.argsort([np.nansum(weights * (each - is_malicious) ** 2) for each in scores], kind="stable")
    kept = [int(reading) for reading in by_brier if not _is_significant(best - wins[reading])]
    return kept if kept[0] == by_brier[0] else []


def _wins(scores: Floats, is_malicious: Bools) -> Floats:
    """Malicious rows by benign ones: 1 where the first scores higher, 0.5 at a tie. The mean is the AUC."""
    malicious = scores[is_malicious][:, None]
    benign = scores[~is_malicious]
    return (malicious > benign) + 0.5 * (malicious == benign)


def _is_significant(gains: Floats) -> bool:
    """DeLong's test that the mean over pairs of a malicious and a benign row is above 0."""
    variance = 0.0
    for axis in (0, 1):
        by_row = gains.mean(axis=axis)
        # The second term keeps a few rows that all agree from counting as certain.
        variance += by_row.var() / len(by_row) + 1 / len(by_row) ** 2
    return bool(gains.mean() > _STANDARD_ERRORS * math.sqrt(variance))
