"""A quicker way to a library's verdicts: its model converted to arrays, with the library as the fallback."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, Matrix, stored_cells
from redan.models.detector import Detector, NotLowerable
from redan.models.forms import Blend, Dense, Forest, Linear, Lowered, Preprocessed
from redan.models.forms.composite import simple_forms
from redan.models.parity import checked_form

# Libraries cast to float32, and each has its own way with what overflows. Smaller cells are safe.
LARGEST_ORDINARY = 1e30
# The forms that score a few rows sooner than their libraries do.
FAST_FORMS = (Forest, Linear, Dense, Blend)


def verified_form(detector: Detector, X: Matrix) -> Lowered | None:
    """The conversion of `detector`, if it agrees with the library on the rows `X` and on edits of them."""
    try:
        scores = detector.score(X)
        converted = checked_form(detector, X, scores, editable=np.ones(X.shape[1], bool))
    except NotLowerable:
        return None
    # The check passes over rows that the library refuses, and a conversion would answer those.
    # The slack of a model behind stages is no bound.
    has_stages = any(isinstance(part, Preprocessed) for part in simple_forms(converted.form))
    return None if np.isnan(scores).any() or has_stages else converted


def with_fast_path(detector: Detector, converted: Lowered, threshold: float) -> Detector:
    """A detector that scores by `converted`, and has the verdicts of `detector` at `threshold`.

    The library is still asked about a batch with a missing or huge cell, and about any row whose margin is
    within the bound on rounding error of the threshold.
    """
    form, link = converted.form, converted.link
    passes_up_to, flagged_above = link.cuts(threshold)
    rounding_error = _rounding_error(converted)

    def score(X: Matrix) -> Floats:
        # A missing cell makes this comparison false too.
        if not np.abs(stored_cells(X)).max(initial=0) < LARGEST_ORDINARY:
            return detector.score(X)
        margin = form.margin(X)
        error = rounding_error(X)
        scores = link(margin)
        certain = (margin + error <= passes_up_to) | (margin - error > flagged_above)
        if not certain.all():
            close = np.flatnonzero(~certain)
            scores[close] = detector.score(X[close])
        return scores

    return replace(detector, score=score, lower=lambda: converted)


def _rounding_error(converted: Lowered) -> Callable[[Matrix], Floats]:
    if not isinstance(converted.form, Forest):
        return converted.form.slack
    # A forest's bound is the same for every row.
    constant = converted.form.slack(np.zeros((1, 0)))
    return lambda _: constant
