"""What a lowered form adds to a library: a quicker way to its verdicts, and the kinds of its features."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, Matrix, stored
from redan.models.detector import Detector, NotLowerable
from redan.models.forms import Blend, Dense, Forest, Linear, Lowered
from redan.models.parity import checked
from redan.service.rows import Kinds

# Libraries cast to float32 and refuse what overflows, each in its own way.
_ORDINARY = 1e30


def faithful(detector: Detector, X: Matrix) -> Lowered | None:
    """The lowered form, if it is a quick one and agrees with the library on `X` and on edits of it."""
    try:
        scores = detector.score(X)
        lowered = checked(detector, X, scores, np.ones(X.shape[1], bool))
    except NotLowerable:
        return None
    # The check passes over rows that the library refuses, and a form would answer those.
    quick = isinstance(lowered.form, Forest | Linear | Dense | Blend) and not np.isnan(scores).any()
    return lowered if quick else None


def hastened(detector: Detector, lowered: Lowered, threshold: float) -> Detector:
    """The same verdicts: the library is asked wherever rounding or an odd cell could matter."""
    form, link, library = lowered.form, lowered.link, detector.score
    passes, flags = link.cuts(threshold)
    slack: Callable[[Matrix], Floats] = form.slack
    if isinstance(form, Forest):
        constant = form.slack(np.zeros((1, 0)))
        slack = lambda _: constant  # noqa: E731

    def score(X: Matrix) -> Floats:
        if not np.abs(stored(X)).max(initial=0) < _ORDINARY:
            return library(X)
        margin, error = form.margin(X), slack(X)
        scores, sure = link(margin), (margin + error <= passes) | (margin - error > flags)
        if not sure.all():
            doubt = np.flatnonzero(~sure)
            scores[doubt] = library(X[doubt])
        return scores

    return replace(detector, score=score, lower=lambda: lowered)


def kinds_from(lowered: Lowered | None, names: tuple[str, ...]) -> Kinds:
    """Which features are numeric, going by where trees split them. Other forms do not tell."""
    if lowered is None or not isinstance(form := lowered.form, Forest):
        return Kinds(doubtful=names)
    # A 0/1 feature is split at 0, a half or 1, and by XGBoost from a missing cell just above 2.
    size = np.abs(form.threshold)
    odd = (
        (form.feature >= 0) & (size < _ORDINARY) & (np.abs(size[:, None] - [0, 0.5, 1, 2]).min(axis=1) > 1e-4)
    )
    # Random cuts and imputed values can put a split anywhere near those.
    numeric, doubtful = ([names[j] for j in np.unique(form.feature[at])] for at in (odd & (size > 2), odd))
    return Kinds(numeric, doubtful)
