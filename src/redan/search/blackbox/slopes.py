"""Frank-Wolfe steps along a model's gradient, for numeric edits of a model that has no form.

The gradient is taken by finite differences of the model's own scores. So it needs no library's autograd, runs
through derived columns, and is the true effect of one step where a column holds whole numbers.
"""

import numpy as np

from redan.core.arrays import Bools, Floats, Ints
from redan.search.blackbox.edit_space import EditSpace

# Of more columns than this, a random choice is probed each time.
_MOST_PROBED = 128
# A probe moves a column by this share of its reach: well clear of float32's rounding, yet local.
_PROBE_SHARE = 0.05
# A vertex moves each column by its gain per cost, to one of these powers. The best is 0 where the dearest
# change sets the cost, 1 for the L2 norm, and a high one for a sum. The others hedge against curvature.
_POWERS = np.array([0, 1, 3, 8, 40])
# How far a step goes from the current edit to a vertex.
_STEP_SHARES = np.array([1, 0.5, 0.25, 0.1])
# The shares of the cheapest evasion's cost at which cheaper ones are sought.
_COST_SHARES = np.array([0.99, 0.93, 0.75])
_BISECTIONS = 30


class Descent:
    """One row's descent. It alternates between asking for `probes` and for `steps`."""

    def __init__(self, space: EditSpace, rng: np.random.Generator) -> None:
        self.space, self.rng = space, rng
        self._centre = space.old
        self._probed: Ints = np.empty(0, np.int64)
        self._moves = np.empty((2, 0))

    def probes(self, centre: Floats, cap: float) -> Floats:
        """The edit `centre`, and then that with each column moved down, and with each moved up."""
        space = self.space
        columns = np.sort(self.rng.permutation(len(centre))[:_MOST_PROBED])
        step = _PROBE_SHARE * np.fmin(space.costs.reach(cap), space.high - space.low)
        step = np.where(space.integer, np.ceil(step), step)
        moved = np.clip([centre - step, centre + step], space.low, space.high)[:, columns]
        self._centre, self._probed, self._moves = centre, columns, moved - centre[columns]
        edits = np.tile(centre, (1 + moved.size, 1))
        edits[np.arange(1, len(edits)), np.tile(columns, 2)] = moved.ravel()
        return edits

    def steps(self, scores: Floats, valid: Bools, cap: float, found: bool) -> Floats:
        """Edits along the gradient that the probes' `scores` show. There are none where it is flat."""
        space = self.space
        changes = np.nan_to_num(scores[1:] - scores[0], posinf=0, neginf=0).reshape(2, -1)
        slopes = np.zeros(len(space.old))
        spans = np.abs(self._moves).sum(axis=0)
        slopes[self._probed] = (changes * np.sign(self._moves)).sum(axis=0) / np.where(spans > 0, spans, 1)
        # A column whose probe breaks a constraint goes no further that way.
        ends = np.array([np.minimum(space.low, space.old), np.maximum(space.high, space.old)])
        ends[:, self._probed] = np.where(
            valid[1:].reshape(2, -1), ends[:, self._probed], self._centre[self._probed]
        )
        room = np.where(slopes > 0, ends[0], ends[1]) - space.old
        price = np.maximum(space.costs.price, 1e-9 / (np.abs(room) + 1))
        gains = np.abs(slopes) / price * (room * slopes < 0)
        if not gains.any():
            return np.empty((0, len(slopes)))
        caps = np.repeat(cap * _COST_SHARES if found else [cap], len(_POWERS))
        shares = (gains / gains.max()) ** np.resize(_POWERS, len(caps))[:, None] * (gains > 0)
        vertices = self._spending(shares / price, room, caps)
        current = space.within_costs(np.tile(space.changes(self._centre), (len(caps), 1)), caps)
        mixed = (current + _STEP_SHARES[:, None, None] * (vertices - current)).reshape(-1, len(slopes))
        # Rounding whole numbers toward no change alone would undo every short step.
        nudged = np.where(space.integer, np.floor(mixed + self.rng.random(mixed.shape)), mixed)
        nudged = space.within_costs(nudged, np.resize(caps, len(nudged)))
        return np.unique(space.nearest_edits(np.vstack([mixed, nudged])), axis=0)

    def _spending(self, sizes: Floats, room: Floats, caps: Floats) -> Floats:
        """Each row of `sizes` scaled, and held within `room`, so that the change costs its cap."""

        def changes(log_scale: Floats) -> Floats:
            size = np.minimum(np.exp(log_scale)[:, None] * sizes, np.abs(room))
            return np.sign(room) * np.where(self.space.integer, np.floor(size), size)

        low, high = np.full((2, len(caps)), [[-40.0], [120.0]])
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            affordable = self.space.costs.of_edits(changes(middle)) <= caps
            low, high = np.where(affordable, middle, low), np.where(affordable, high, middle)
        return changes(low)
