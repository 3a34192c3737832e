"""Who scores a row: a steady model, or the members of a pool with one of them drawn."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from redan.core.arrays import Bools, Matrix
from redan.models.detector import Detector
from redan.models.forms import Pool


class Opinions(NamedTuple):
    """For each row, whether the drawn member flags it, any does, all do, and one cannot score it."""

    drawn: Bools
    some: Bools
    every: Bools
    unscored: Bools


class Panel:
    """A pool's draw depends on the secret, the row and the clock, and on nothing that a client does.

    The pool moves once in each period, at a secret moment. A move deals every row afresh, and scales each
    member's tickets by a secret factor from 1/2 to 2.
    """

    def __init__(
        self, detector: Detector, threshold: float, secret: bytes, period: float, clock: Callable[[], float]
    ) -> None:
        self._score, self._threshold = detector.score, threshold
        self._secret, self._period, self._clock = secret, period, clock
        self._lowered = detector.lower() if detector.session else None
        self.moves = self._lowered is not None

    def opinions(self, X: Matrix, keys: Any) -> Opinions:
        if self._lowered is None:
            scores = self._score(X)
            flagged = ~(scores <= self._threshold)
            return Opinions(flagged, flagged, flagged, np.isnan(scores))
        pool = self._lowered.form
        assert isinstance(pool, Pool)
        # Every member scores every row, so that the time taken does not tell who answered.
        margins: Any = pool.margins(self._lowered.filled(X))
        flags, epoch = ~(margins <= pool.cuts[:, None]), self.epoch()
        shares = np.cumsum(pool.tickets * 2 ** (2 * self._uniform(f"mix {epoch}", len(pool.tickets)) - 1))
        rolls = [self._uniform(f"draw {epoch} {key}", 1)[0] for key in keys.tolist()]
        drawn = flags[np.searchsorted(shares / shares[-1], rolls), np.arange(len(rolls))]
        return Opinions(drawn, flags.any(axis=0), flags.all(axis=0), np.isnan(margins).any(axis=0))

    def epoch(self) -> int:
        """The number of moves so far."""
        whole, part = divmod(self._clock() / self._period, 1)
        return int(whole) + int(part >= self._uniform(f"move {int(whole)}", 1)[0])

    def _uniform(self, purpose: str, count: int) -> Any:
        return (
            np.frombuffer(hashlib.shake_256(self._secret + purpose.encode()).digest(4 * count), "<u4") / 2**32
        )
