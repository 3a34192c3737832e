"""Keeping `score > threshold` equal to a model's verdict, and checking a threshold that is only assumed."""

import numpy as np

from redan.core.arrays import Bools, Floats
from redan.core.errors import InputError
from redan.models.detector import Detector

# How far past the threshold a corrected score goes, relative to the threshold's size. It must exceed the
# noise that the black-box searches allow for in a score, or no such row could be proven by enumeration.
_CORRECTION = 1e-3
# Rounding can take a probability this far outside [0, 1].
PROBABILITY_TOLERANCE = 1e-4
# A regression on labels of 0 and 1 gives nearly all its scores in this range. Useful logits leave it.
_REGRESSION_RANGE = (-0.5, 1.5)
_NEARLY_ALL = 0.95
# The most cells in each of the two halves of `probes`.
_PROBE_CELLS = 2**20


def follow_verdicts(scores: Floats, flagged: Bools, threshold: float) -> Floats:
    """The scores, changed only where `score > threshold` contradicts the model's own verdict.

    Such a score moves just across the threshold. The moved scores keep their order, so a search can
    still tell which row is closer to passing. NaN stays NaN.
    """
    wrong = ((scores > threshold) != flagged) & ~np.isnan(scores)
    if not wrong.any():
        return scores
    closeness = 1 + 1 / (1 + np.abs(scores[wrong] - threshold))
    step = _CORRECTION * max(1.0, abs(threshold)) * closeness
    corrected = scores.copy()
    corrected[wrong] = np.where(flagged[wrong], threshold + step, threshold - step)
    return corrected


def are_probabilities(scores: Floats) -> bool:
    """Whether no score lies outside [0, 1] by more than rounding."""
    return not ((scores < -PROBABILITY_TOLERANCE) | (scores > 1 + PROBABILITY_TOLERANCE)).any()


def check_assumed_threshold(detector: Detector, scores: Floats) -> None:
    """Refuse a model with no threshold of its own, unless its scores bear out the conventional one.

    The convention is 0.5 for probabilities and 0 for logits. `scores` are those of the user's rows.
    """
    scores = scores[~np.isnan(scores)]
    if detector.threshold is not None or not len(scores):
        return
    low, high = _REGRESSION_RANGE
    if detector.probability:
        if are_probabilities(scores):
            return
        doubt = "are not probabilities"
    elif np.mean((low <= scores) & (scores <= high)) >= _NEARLY_ALL:
        doubt = "could be logits, or estimates of the labels 0 and 1"
    elif (scores < 0).any() or _can_be_negative(detector):
        return
    else:
        doubt = "are never negative, so they are not logits"
    raise InputError(
        f"The model has no threshold of its own, and its scores ({scores.min():.3g} to {scores.max():.3g}) "
        f"{doubt}. Give the score above which it flags a row with --threshold."
    )


def _can_be_negative(detector: Detector) -> bool:
    """Whether some made-up row scores below 0, as none does under a distance or a reconstruction error."""
    if detector.width is None:
        return False
    try:
        return bool((detector.score(probes(detector.width)) < 0).any())
    except InputError:
        return False


def probes(width: int) -> Floats:
    """Made-up rows that show the range of a model's output.

    The first half hold 0 and 1, ever more densely. The second half hold whole numbers of growing size.
    """
    rng = np.random.default_rng(0)
    count = int(np.clip(_PROBE_CELLS // width, 4, 64))
    densities = np.append(0, np.geomspace(0.5 / width, 1, count - 1))
    bits = rng.random((count, width)) < densities[:, None]
    sizes = np.geomspace(1, 1e4, count)
    return np.vstack([bits, np.round(rng.normal(size=bits.shape) * sizes[:, None])])
