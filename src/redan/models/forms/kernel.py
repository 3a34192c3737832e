"""Kernel SVMs, and the row-to-point similarity that they share with nearest neighbours."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, blocks, selector, to_csr, to_dense
from redan.models.forms.dense import Activation, Dense, Layer
from redan.models.forms.link import DOUBLE

_POWERS: dict[int, Activation] = {1: "identity", 2: "square", 3: "cube"}
# The most weights in a layer of `Kernel.as_network`, which are dense.
_MOST_WEIGHTS = 2**24


@dataclass(frozen=True)
class Likeness:
    """For each stored point i: row @ pull[:, i] + bias[i] + row @ linear + row**2 @ square.

    That is a scaled dot product or minus a scaled squared distance, with any scaler folded in. The last
    two terms are the same for all points, which keeps `pull` as sparse as the points are.
    """

    pull: Matrix  # CSR, columns by points
    bias: Floats
    linear: Floats
    square: Floats
    # The terms stay within (norm(row * reach) + radius)**2, and their sum errs by `error` times that.
    reach: Floats  # a scale for each column
    radius: float
    error: float

    def __post_init__(self) -> None:
        width, points = self.pull.shape
        columns = (self.linear, self.square, self.reach)
        if self.bias.shape != (points,) or any(column.shape != (width,) for column in columns) or not points:
            raise ValueError("the points' arrays do not fit together")
        finite = all(np.isfinite(array).all() for array in (self.pull.data, self.bias, *columns))
        if not (finite and self.pull.format == "csr" and (self.reach >= 0).all() and self.radius >= 0):
            raise ValueError("a point is not finite, or its size is negative")

    def of(self, X: Matrix) -> Iterator[Floats]:
        """Rows by points, a block of rows at a time. A row with a missing cell gets NaN."""
        self._check_indices()
        for block in blocks(X.shape[0], 4 * len(self.bias)):
            rows = to_csr(X[block])
            with np.errstate(invalid="ignore", over="ignore"):
                shared = rows @ self.linear + rows.power(2) @ self.square
                yield to_dense(rows @ self.pull) + self.bias + shared[:, None]

    def _check_indices(self) -> None:
        """SciPy trusts them, so one that a memory fault has flipped would have it write anywhere."""
        starts, points = self.pull.indptr, self.pull.indices
        ordered = starts[0] == 0 and starts[-1] <= len(points) and (starts[:-1] <= starts[1:]).all()
        if not ordered or points.view(f"u{points.itemsize}").max(initial=0) >= len(self.bias):
            raise IndexError("an index of the stored points is damaged")

    def size(self, X: Matrix, flips: int) -> Floats:
        """A bound on every likeness of the rows that `Form.slack` covers."""
        flipped = np.sort(self.reach**2)[::-1][:flips].sum()
        with np.errstate(invalid="ignore", over="ignore"):
            return (np.sqrt(to_csr(X).power(2) @ self.reach**2 + flipped) + self.radius) ** 2

    def remap(self, source: Ints, width: int) -> Self:
        gather = selector(source, width)
        columns = {name: gather @ getattr(self, name) for name in ("linear", "square", "reach")}
        return replace(self, pull=to_csr(gather @ self.pull), **columns)


def with_squares(weights: Floats, bias: Floats) -> Layer:
    """A layer whose first half of the units are the identity, and whose second half are squares."""
    halves: tuple[Activation, ...] = ("identity", "square")
    return Layer(weights, bias, tuple(name for name in halves for _ in range(len(bias) // 2)))


@dataclass(frozen=True)
class Kernel:
    """The margin is `bias` plus the sum of dual[i] * curve(likeness to point i).

    An `exp` curve is the RBF kernel, whose likeness is never positive; `power` raises it to `degree`.
    """

    likeness: Likeness
    dual: Floats
    bias: float
    curve: Literal["exp", "power", "tanh"] = "exp"
    degree: int = 1

    def __post_init__(self) -> None:
        if self.dual.shape != self.likeness.bias.shape or not np.isfinite(self.dual).all() or self.degree < 0:
            raise ValueError("a kernel machine needs one finite weight for each point")
        if self.curve != "exp" and (self.likeness.linear.any() or self.likeness.square.any()):
            raise ValueError("only the RBF kernel has terms that all points share")

    @property
    def width(self) -> int:
        return int(self.likeness.pull.shape[0])

    def similarity(self, likeness: Floats) -> Floats:
        """The kernel's value."""
        if self.curve == "power":
            return likeness**self.degree
        return np.exp(likeness) if self.curve == "exp" else np.tanh(likeness)

    def margin(self, X: Matrix) -> Floats:
        with np.errstate(invalid="ignore", over="ignore"):
            parts = [self.similarity(t) @ self.dual + self.bias for t in self.likeness.of(X)]
        return np.concatenate([[], *parts])

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        # The error of each likeness passes through the curve's steepest slope. `adding` is that of the sum.
        error = self.likeness.error * self.likeness.size(X, flips)
        weights = np.abs(self.dual)
        adding = 16 * (len(self.dual) + self.degree + 8) * DOUBLE
        with np.errstate(invalid="ignore", over="ignore"):
            if self.curve != "power":
                return weights.sum() * (np.expm1(error) + adding) + adding * abs(self.bias)
            pull = abs(self.likeness.pull)
            fixed = np.abs(self.likeness.bias) + flips * to_dense(pull.max(axis=0)).ravel()
            for block in blocks(X.shape[0], 4 * len(weights)):
                highest = to_dense(abs(to_csr(X[block])) @ pull) + fixed + error[block, None]
                steepest = self.degree * highest ** max(self.degree - 1, 0)
                error[block] = (error[block, None] * steepest + adding * highest**self.degree) @ weights
            return error + adding * abs(self.bias)

    def as_network(self) -> "Dense | Kernel":
        """The same function as a network with a unit for each point, or itself if no network can hold it.

        The first layer gives each column that is read, and the square of that times its `reach`.
        """
        likeness = self.likeness
        curve = _POWERS.get(self.degree) if self.curve == "power" else self.curve
        read = np.flatnonzero(abs(likeness.pull).sum(axis=1) + abs(likeness.square) + likeness.reach)
        count, reach = len(read), likeness.reach[read]
        fits = 0 < 2 * count * max(self.width, len(self.dual)) <= _MOST_WEIGHTS
        if curve is None or not fits or not reach.all():
            return self
        gather = to_dense(selector(read, self.width))
        columns = with_squares(np.hstack([gather, gather * reach]), np.zeros(2 * count))
        squares = np.tile((likeness.square[read] / reach**2)[:, None], len(self.dual))
        weights = np.vstack([to_dense(likeness.pull[read]) + likeness.linear[read, None], squares])
        points = Layer(weights, likeness.bias, curve, gross_bias=np.ones(len(self.dual)))
        total = Layer(self.dual[:, None], np.array([self.bias]))
        # A likeness errs by at most 2 * error * (the sum of the squares + radius ** 2). That is stated in
        # units of each sum's own relative error.
        scale = 2 * likeness.error / Dense((columns, points, total)).error_rates[1][1]
        points = replace(
            points,
            gross=np.abs(weights) + np.outer(np.repeat([0, 1], count), scale),
            gross_bias=np.abs(likeness.bias) + scale * likeness.radius**2,
        )
        return Dense((columns, points, total))

    def remap(self, source: Ints, width: int) -> Self:
        return replace(self, likeness=self.likeness.remap(source, width))
