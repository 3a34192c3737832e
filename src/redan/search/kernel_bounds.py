"""A quadratic lower bound on a kernel machine's margin over boxes, within a cost.

Each support vector's term is w * f(z + u), where u is linear in the move d from a box's origin. It is at
least its tangent plus h * u ** 2 / 2, for an h that holds over the range of u. Summed, the tangents and the
h's cancel as the terms do, which the terms' separate ranges would not. An RBF term takes that shape once the
margin is multiplied by exp(s), where the quadratic s holds what all exponents share. That keeps its sign.
"""

import numpy as np

from redan.core.arrays import Floats, Ints, to_dense
from redan.models.forms import Kernel

# Far above the rounding here, as a share of the sizes of the terms.
_ROUNDING = 1e-9
# Added to each range, so that dividing by it loses little to rounding.
_LEAST_RANGE = 1e-3
# Halvings of the interval that holds the cost's Lagrange multiplier. Any multiplier gives a sound bound.
_BISECTIONS = 16
# A direction in which the bound's minimiser goes all the way counts this many times more for a split.
_MOVED_WEIGHT = 5


class QuadraticBound:
    """The bound for one `row`, whose `columns` move at these prices.

    A *direction* is a column's increase or its decrease. Arrays over them have all the increases first.
    """

    def __init__(self, form: Kernel, row: Floats, columns: Ints, price: Floats) -> None:
        likeness = form.likeness
        self._form, self._price = form, np.tile(price, 2)
        self._likeness = next(likeness.of(row[None]))[0]
        self._square = likeness.square[columns]
        self._gradients = to_dense(likeness.pull[columns]).T + likeness.linear[columns]
        self._gradients += 2 * self._square * row[columns]
        # Any shared gradient is sound. That of the points near the row leaves them the smallest ranges.
        self._shared = np.zeros(len(columns))
        if form.curve == "exp":
            self._shared = np.exp(self._likeness - self._likeness.max()) * np.abs(form.dual) + 1e-300
            self._shared = self._shared @ self._gradients / self._shared.sum()
        self._own = self._gradients - self._shared
        self._pairs = np.triu_indices(len(columns))
        self._products = self._own[:, self._pairs[0]] * self._own[:, self._pairs[1]]
        self._gains = _by_direction(self._own)
        # About how far each direction moves the likenesses.
        self.scale = np.tile(np.abs(self._gradients).mean(axis=0), 2)

    def __call__(
        self, origin: Floats, reach: Floats, spare: Floats, needed: float
    ) -> tuple[Floats, Floats, Floats]:
        """Bound boxes, given each origin's change from the row, `reach` by direction and `spare` cost.

        Returns a number that is positive only if the margin stays above `needed`, the move that minimises the
        bound, and how much of its looseness is due to each direction.
        """
        count = origin.shape[1]
        z = self._likeness + origin @ self._gradients.T + (origin**2 @ self._square)[:, None]
        up = self._most(self._gains, reach, spare) + _LEAST_RANGE
        down = self._most(self._gains, np.roll(reach, count, axis=1), spare) + _LEAST_RANGE
        values, slopes, curvatures, losses = _expand(self._form, z, up, down)
        shared = -(self._shared + 2 * self._square * origin)
        level, rate = self._exponential_line(shared, reach, spare, self._form.bias - needed)
        gradient = slopes @ self._own + rate * shared
        hessian = np.zeros((len(origin), count, count))
        hessian[:, self._pairs[0], self._pairs[1]] = curvatures @ self._products
        diagonal = np.tile(hessian.diagonal(axis1=1, axis2=2) - 2 * rate * self._square, 2)
        hessian = np.triu(hessian, 1)
        hessian += hessian.transpose(0, 2, 1)
        # Each direction is charged half of the most that the other columns can take from its slope.
        crossed = self._most(_by_direction(np.hstack([-hessian, hessian])), reach, spare) / 2
        # A concave direction is above its chord.
        rates = np.hstack([gradient, -gradient]) - crossed + np.minimum(diagonal, 0) * reach / 2
        least, moves = self._minimise(rates, np.maximum(diagonal, 0), reach, spare)
        span = np.maximum(up, down)
        size = (np.abs(values) + span * (np.abs(slopes) + span * np.abs(curvatures))).sum(axis=1)
        bound = values.sum(axis=1) + level + least - _ROUNDING * (size + np.abs(level))
        bends = np.tile(losses @ self._own**2 + np.abs(rate) * shared**2, 2) + np.maximum(-diagonal, 0)
        looseness = (reach + _MOVED_WEIGHT * moves) * (crossed + reach * bends / 4)
        return bound, moves[:, :count] - moves[:, count:], looseness

    def _most(self, gains: Floats, reach: Floats, spare: Floats) -> Floats:
        """For each box and each row of `gains`, a bound on its product with any affordable move.

        For priced directions that is also at most what Hoelder's inequality gives, with the exponent 4.
        """
        is_priced = self._price > 0
        inverse = np.divide(1, self._price, out=np.zeros(len(is_priced)), where=is_priced)

        def times(matrix: Floats, vectors: Floats) -> Floats:
            return vectors @ matrix.T if matrix.ndim == 2 else (matrix @ vectors[:, :, None])[:, :, 0]

        fourth = times(np.square(np.square(gains)), reach * inverse**3) * spare**3
        priced = np.minimum(times(gains, reach * is_priced), np.sqrt(np.sqrt(fourth)))
        return priced if is_priced.all() else priced + times(gains, reach * ~is_priced)

    def _exponential_line(
        self, shared: Floats, reach: Floats, spare: Floats, weight: float
    ) -> tuple[Floats, Floats]:
        """A line in s under weight * exp(s), where s = shared @ d - square @ d ** 2: a tangent or a chord."""
        if weight >= 0 or self._form.curve != "exp":
            return np.full(len(reach), weight), np.full(spare.shape, weight)
        rises = _by_direction(shared) - np.tile(self._square, 2) * reach
        high = self._most(rises[:, None], reach, spare) + _LEAST_RANGE
        low = -self._most(_by_direction(-shared)[:, None], reach, spare)
        chord = (np.exp(high) - np.exp(low)) / (high - low)
        return weight * (np.exp(low) - chord * low)[:, 0], weight * chord

    def _minimise(
        self, rates: Floats, curvatures: Floats, reach: Floats, spare: Floats
    ) -> tuple[Floats, Floats]:
        """A bound under the sum of rate * move + curvature * move ** 2 / 2, and about where that is least."""
        price = self._price

        def best(multiplier: Floats) -> Floats:
            return np.clip(-(rates + multiplier * price) / (curvatures + 1e-300), 0, reach)

        low = np.zeros(spare.shape)
        high = np.max(-rates / np.where(price > 0, price, np.inf), axis=1, keepdims=True, initial=0)
        for _ in range(_BISECTIONS if price.any() else 0):
            middle = (low + high) / 2
            is_over = best(middle) @ price[:, None] > spare
            low, high = np.where(is_over, middle, low), np.where(is_over, high, middle)
        within, over = best(high), best(low)
        least = ((rates + high * price + curvatures * within / 2) * within).sum(axis=1) - (high * spare)[:, 0]
        share = (spare - within @ price[:, None]) / ((over - within) @ price[:, None] + 1e-300)
        return least * (1 + _ROUNDING), within + np.clip(share, 0, 1) * (over - within)


def _by_direction(slopes: Floats) -> Floats:
    """What each direction adds to a function with these slopes along the last axis, if anything."""
    return np.maximum(np.concatenate([slopes, -slopes], axis=-1), 0)


def _expand(form: Kernel, z: Floats, up: Floats, down: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Each term's value and slope at z, its h for u in [-down, up], and its curvature less that."""
    weights = form.dual
    if form.curve == "exp":
        # (exp(u) - 1 - u) / u ** 2 rises with u.
        values, worst = weights * np.exp(z), np.where(weights < 0, up, -down)
        curvatures = 2 * values * (np.expm1(worst) - worst) / worst**2
        return values, values, curvatures, values - curvatures
    # By Taylor's theorem, h is the second derivative plus u / 3 times the third, somewhere in the range.
    nearest = np.clip(0, z - down, z + up)
    if form.curve == "tanh":
        value = np.tanh(z)
        slope = 1 - value**2
        second, steepest = -2 * value * slope, np.minimum(2, 4 / np.cosh(nearest) ** 2)
        losses = np.abs(weights) * steepest * np.minimum(np.maximum(up, down) / 3, 1)
    else:
        value, slope, second = (_power_derivative(z, form.degree, order) for order in range(3))
        thirds = [weights * _power_derivative(at, form.degree, 3) for at in (z - down, nearest, z + up)]
        losses = np.maximum(np.max(thirds, axis=0) * down, -np.min(thirds, axis=0) * up) / 3
    return weights * value, weights * slope, weights * second - losses, losses


def _power_derivative(z: Floats, degree: int, order: int) -> Floats:
    """By multiplications, which are far quicker than NumPy's power."""
    result = np.full(z.shape, float(np.prod(np.arange(degree, degree - order, -1))))
    for _ in range(degree - order):
        result *= z
    return result
