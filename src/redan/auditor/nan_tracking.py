"""Noticing edited rows for which the model gives no score."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from redan.core.arrays import Floats, Matrix

NOTE = (
    "The model gives no score (NaN) for some edited rows, as after a root or logarithm of a negative number, "
    "or an unknown category. Such an edit is no evasion, and no proof rules it out."
)


@dataclass
class NanTrackingScorer:
    """A model's score function, which sets `saw_nan` once it has returned NaN."""

    score: Callable[[Matrix], Floats]
    saw_nan: bool = False

    def __call__(self, X: Matrix) -> Floats:
        scores = self.score(X)
        if np.isnan(scores).any():
            self.saw_nan = True
        return scores
