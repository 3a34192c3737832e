"""Bringing a pool to a false-positive rate. Its score is a count of verdicts, so the members' cuts move."""

import math
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, Matrix
from redan.core.stats import threshold_at_fpr
from redan.models.detector import Detector, NotLowerable
from redan.models.forms import Lowered, Pool
from redan.models.saved import Model


def clear(cuts: Floats) -> Floats:
    """Just above `cuts`. Many rows can share a tree's margin, and no rounding may tip them over."""
    return cuts + 1e-6 * np.maximum(1, np.abs(cuts))


def recut(lowered: Lowered, benign: Matrix, fpr: float, lasting: bool = True) -> Lowered:
    """The pool with every member cut at one rank of its benign margins, the lowest that keeps `fpr`.

    A `lasting` rate is that of new rows, for which each of these stands in turn; otherwise it is theirs.
    """
    pool = lowered.form
    assert isinstance(pool, Pool)
    margins = np.nan_to_num(pool.margins(lowered.filled(benign)), nan=-1e300)
    ranked, count = clear(-np.sort(-margins, axis=1)), benign.shape[0]

    def alarms(rank: int) -> float:
        scores = pool.level(pool.tally.weights @ (margins > ranked[:, [rank]]))
        return float((scores if pool.moves else scores > 0.5).sum())

    allowed = math.floor(fpr * (count + lasting) + 1e-9)

    def keeps(rank: int) -> bool:
        if not lasting:
            return rank < count and alarms(rank) <= allowed + 1e-9
        # A row that is left out faces cuts one rank lower, and one alarm is kept for the new row itself.
        return rank + 1 < count and max(alarms(rank + 1), alarms(rank) + 1) <= allowed + 1e-9

    rank = 0
    for step in reversed(range(count.bit_length())):
        rank += 2**step * keeps(rank + 2**step)
    return replace(lowered, form=replace(pool, cuts=ranked[:, rank]))


def at_fpr(detector: Detector, benign: Matrix, fpr: float) -> tuple[Detector, float]:
    """Any detector, with a threshold, such that it flags at most the share `fpr` of these very rows."""
    try:
        lowered = detector.lower()
    except (NotLowerable, ValueError):
        lowered = None
    if lowered is None or not isinstance(lowered.form, Pool):
        return detector, threshold_at_fpr(detector.score(benign), fpr)
    moved = recut(lowered, benign, fpr, lasting=False)
    return Model(moved, detector.names, 0.5, detector.description).detector(), 0.5


def flag_chance(detector: Detector, X: Matrix, threshold: float) -> Floats:
    """The chance that each row is flagged: 0 or 1, unless the detector moves."""
    scores = detector.score(X)
    return np.nan_to_num(scores) if detector.session else (scores > threshold).astype(np.float64)
