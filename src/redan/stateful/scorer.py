"""The verdicts of the model behind the guard: a fixed model, or a moving-target pool with a member drawn."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix
from redan.models.forms import Lowered, Pool
from redan.stateful.settings import GuardSettings


class MemberVerdicts(NamedTuple):
    """One entry a row. A fixed model counts as a pool of one member."""

    # Whether the member that was drawn flags the row. This is the model's verdict.
    drawn: Bools
    any_member: Bools
    all_members: Bools
    # Whether some member cannot score the row.
    unscored: Bools


def fixed_verdicts(scores: Floats, threshold: float) -> MemberVerdicts:
    """The verdicts of a model that gives these `scores`. A score of NaN counts as a flag."""
    flagged = ~(scores <= threshold)
    return MemberVerdicts(flagged, flagged, flagged, np.isnan(scores))


class PoolScorer:
    """Draws a pool's member for each row, by a hash of the secret, the row and the epoch.

    So a client cannot steer a draw, and asking again gives no new one. The epoch changes once
    in each period, at a secret moment. A member's chance is in proportion to its tickets, as without a guard.
    Only a guard that blocks suspects also varies the chances, by a secret factor from 1/2 to 2 an epoch.
    Any other guard must keep the pool's own false-positive rate, which those chances set.
    """

    def __init__(
        self, model: Lowered, secret: bytes, settings: GuardSettings, clock: Callable[[], float]
    ) -> None:
        assert isinstance(model.form, Pool)
        self._model = model
        self._pool = model.form
        self._secret = secret
        self._settings = settings
        self._clock = clock

    def verdicts(self, X: Matrix, keys: list[int]) -> MemberVerdicts:
        """The verdicts on the rows `X`, whose hashes are `keys`."""
        # Every member scores every row, so that the time taken does not tell which one answered.
        margins = self._pool.margins(self._model.filled(X))
        flags = ~(margins <= self._pool.cuts[:, None])
        epoch = self.epoch()
        weights = self._pool.tickets.astype(np.float64)
        if self._settings.blocks_suspects:
            weights *= 2 ** (2 * self._uniform(f"mix {epoch}", len(weights)) - 1)
        cumulative = np.cumsum(weights)
        draws = [self._uniform(f"draw {epoch} {key}")[0] for key in keys]
        members = np.searchsorted(cumulative / cumulative[-1], draws)
        return MemberVerdicts(
            drawn=flags[members, np.arange(len(keys))],
            any_member=np.any(flags, axis=0),
            all_members=np.all(flags, axis=0),
            unscored=np.any(np.isnan(margins), axis=0),
        )

    def epoch(self) -> int:
        """The number of redraws since the clock's zero."""
        periods, fraction = divmod(self._clock() / self._settings.period, 1)
        return int(periods) + int(fraction >= self._uniform(f"move {int(periods)}")[0])

    def _uniform(self, purpose: str, count: int = 1) -> Floats:
        """Numbers in [0, 1) that depend only on the secret and `purpose`."""
        digest = hashlib.shake_256(self._secret + purpose.encode()).digest(4 * count)
        return np.frombuffer(digest, "<u4") / 2**32
