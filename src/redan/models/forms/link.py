"""The link function: a non-decreasing map from a form's margin to the model's score."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from redan.core.arrays import Floats, last_float

# The relative error of one rounding.
SINGLE = 2.0**-24
DOUBLE = 2.0**-53
# Values are kept within this size, so that adding an error to one never gives NaN.
_HUGE = 1e300


@dataclass(frozen=True)
class Step:
    """One non-decreasing function of m.

    affine: scale * m + shift, with scale > 0.    sigmoid, exp, softplus: of scale * m + shift.
    odds: m / (1 + m), for m >= 0.                above: 1 where m > shift, else 0.
    table: linear between the points (xs, ys), level beyond them.
    """

    kind: Literal["affine", "sigmoid", "exp", "softplus", "odds", "above", "table"]
    scale: float = 1.0
    shift: float = 0.0
    xs: tuple[float, ...] = ()
    ys: tuple[float, ...] = ()

    def __call__(self, m: Floats) -> Floats:
        if self.kind == "table":
            return np.interp(m, self.xs, self.ys)
        if self.kind == "above":
            return np.heaviside(m - self.shift, 0.0)
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            if self.kind == "odds":
                return 1 / (1 + 1 / np.maximum(m, 0))
            z = self.scale * m + self.shift
            if self.kind == "sigmoid":
                return 1 / (1 + np.exp(-z))
            if self.kind == "softplus":
                return np.logaddexp(z, 0)
            return np.exp(z) if self.kind == "exp" else z


@dataclass(frozen=True)
class Link:
    """Steps applied in order. With none, the score is the margin."""

    steps: tuple[Step, ...] = ()
    # The library's error in each step's result y is at most error * max(1, |y|).
    error: float = 16 * DOUBLE

    def __call__(self, margin: ArrayLike, lean: int = 0) -> Floats:
        """The score; with `lean` -1 or 1, the least or the most that the library could make of it."""
        value = np.asarray(margin, np.float64)
        for step in self.steps:
            value = np.clip(step(value), -_HUGE, _HUGE)
            if lean and step.kind != "above":
                value = value + lean * self.error * np.maximum(1, np.abs(value))
        return value

    def cuts(self, threshold: float) -> tuple[float, float]:
        """Margins (a, b): one at most a is surely not flagged, and one above b surely is."""
        return self._last_passing(threshold, lean=1), self._last_passing(threshold, lean=-1)

    def _last_passing(self, threshold: float, lean: int) -> float:
        if self(_HUGE, lean) <= threshold:
            return np.inf
        if self(-_HUGE, lean) > threshold:
            return -np.inf
        return float(last_float(lambda margin: self(margin, lean) <= threshold, 1, halvings=8)[0])
