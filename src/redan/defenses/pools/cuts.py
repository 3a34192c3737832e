"""Calibrating a pool to a false-positive rate.

A pool's score counts its members' verdicts, so it has no threshold to move. Each member flags a row whose
margin is above its *cut*, and the cuts are moved instead.
"""

import math
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, Matrix
from redan.core.stats import threshold_at_fpr
from redan.models.detector import Detector, NotLowerable
from redan.models.forms import Lowered, Pool
from redan.models.saved import Model

# Keeps an expected number of alarms from rounding to the wrong side of a whole number.
_ROUNDING = 1e-9


def just_above(cuts: Floats) -> Floats:
    """Cuts that clear these margins. Many rows can share one, and no rounding may tip them over."""
    return cuts + 1e-6 * np.maximum(1, np.abs(cuts))


def recut(lowered: Lowered, benign: Matrix, fpr: float, conformal: bool = True) -> Lowered:
    """The pool with every member cut at one rank of its benign margins, the lowest that keeps `fpr`.

    A `conformal` rate is that of new rows, for which each of these stands in turn.
    Otherwise it is the rate on these very rows.
    """
    pool = lowered.form
    assert isinstance(pool, Pool)
    count = benign.shape[0]
    margins = np.nan_to_num(pool.margins(lowered.filled(benign)), nan=-1e300)
    # Members by ranks, the highest margin first.
    cuts = just_above(-np.sort(-margins, axis=1))
    allowed = math.floor(fpr * (count + 1 if conformal else count) + _ROUNDING) + _ROUNDING

    def alarms(rank: int) -> float:
        """The expected number of rows flagged, with every member cut at this rank."""
        scores = pool.level(pool.tally.weights @ (margins > cuts[:, [rank]]))
        return float((scores if pool.moves else scores > 0.5).sum())

    def keeps_rate(rank: int) -> bool:
        if not conformal:
            return rank < count and alarms(rank) <= allowed
        # A row that is left out faces cuts one rank lower, and one alarm is kept for the new row itself.
        return rank + 1 < count and max(alarms(rank + 1), alarms(rank) + 1) <= allowed

    # Binary search, one bit of the rank at a time.
    rank = 0
    for bit in reversed(range(count.bit_length())):
        if keeps_rate(rank + 2**bit):
            rank += 2**bit
    return replace(lowered, form=replace(pool, cuts=cuts[:, rank]))


def at_fpr(detector: Detector, benign: Matrix, fpr: float) -> tuple[Detector, float]:
    """Any detector, with a threshold, such that it flags at most the share `fpr` of these very rows."""
    try:
        lowered = detector.lower()
    except (NotLowerable, ValueError):
        lowered = None
    if lowered is None or not isinstance(lowered.form, Pool):
        return detector, threshold_at_fpr(detector.score(benign), fpr)
    moved = recut(lowered, benign, fpr, conformal=False)
    return Model(moved, detector.names, 0.5, detector.description).detector(), 0.5


def flag_chance(detector: Detector, X: Matrix, threshold: float) -> Floats:
    """The chance that each row is flagged: 0 or 1, unless the detector is a moving target."""
    scores = detector.score(X)
    return np.nan_to_num(scores) if detector.session else (scores > threshold).astype(np.float64)
