"""Confidence intervals of rates, and thresholds at a false-positive rate."""

import math

import numpy as np

from redan.core.arrays import Floats
from redan.core.errors import InputError

# The standard normal's 97.5th percentile.
Z95 = 1.959963984540054


def wilson(hits: int, total: int) -> tuple[float, float]:
    """The 95% Wilson interval of a rate; (0, 1) where there are no trials."""
    if total == 0:
        return 0.0, 1.0
    centre = (hits + Z95**2 / 2) / (total + Z95**2)
    half = Z95 * math.sqrt(hits * (total - hits) / total + Z95**2 / 4) / (total + Z95**2)
    return 0.0 if hits == 0 else centre - half, 1.0 if hits == total else centre + half


def threshold_at_fpr(benign_scores: Floats, fpr: float) -> float:
    """The lowest threshold that at most the share `fpr` of the scores exceed. NaN scores are left out."""
    if not 0 <= fpr < 1:
        raise InputError(f"The false-positive rate {fpr} is not in [0, 1). For 1%, give 0.01.")
    scores = np.asarray(benign_scores, np.float64)
    scores = scores[~np.isnan(scores)]
    if not len(scores):
        raise InputError("A false-positive rate needs benign rows. Add some, or give a threshold instead.")
    rank = rank_at_fpr(len(scores), fpr)
    return float(np.partition(scores, rank)[rank])


def rank_at_fpr(count: int, fpr: float) -> int:
    """The place of that threshold among `count` benign scores, sorted."""
    # The margin lets 0.29 of 100 rows be 29, which the product of the floats falls just short of.
    return max(0, count - 1 - math.floor(fpr * count + 1e-9))


def fewest_benign(fpr: float) -> int:
    """The fewest unseen benign rows whose highest score a new one passes with a chance of at most `fpr`."""
    return max(1, math.ceil(1 / fpr - 1 - 1e-9))
