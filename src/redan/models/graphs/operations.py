"""Tensor operations on signals. An operand is a `Signal`, `Shares`, or a constant that NumPy can read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints
from redan.models.detector import NotLowerable
from redan.models.graphs.signal import Signal, joined


class Unsupported(Exception):
    """This use of an operator cannot be lowered. The graph's reader knows the operator's name."""


@dataclass(frozen=True)
class Shares:
    """The probabilities of some `classes` under a softmax of `logits`, or their logarithms."""

    logits: Signal
    classes: Ints
    shape: tuple[int, ...]
    log: bool

    @property
    def rows(self) -> int:
        return self.logits.rows

    @property
    def units(self) -> int:
        return len(self.classes)

    def take(self, units: Ints, shape: Sequence[int]) -> "Shares":
        return replace(self, classes=self.classes[units], shape=tuple(shape))


def varies(operand: Any) -> bool:
    """Whether it depends on the row."""
    return (
        any(map(varies, operand))
        if isinstance(operand, list | tuple)
        else isinstance(operand, Signal | Shares)
    )


def signal(operand: Any) -> Signal:
    if not isinstance(operand, Signal):
        raise Unsupported
    return operand


def moved(parts: Sequence[Any], move: Callable[[list[Ints]], Any]) -> Any:
    """The result of an operator that only moves cells about, found by running it on their numbers.

    `move` gives one array or a list of them. The operator must keep each row's cells in that row.
    """
    whole = parts[0] if len(parts) == 1 and varies(parts[0]) else joined([signal(part) for part in parts])
    numbers = np.arange(whole.rows * whole.units).reshape(whole.rows, -1)
    pieces = np.split(numbers, np.cumsum([part.units for part in parts])[:-1], axis=1)
    result = move([piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)])

    def read(cells: Ints) -> Any:
        if cells.size == 0 or cells.size % whole.rows:
            raise Unsupported
        units = cells.reshape(whole.rows, -1) - numbers[:, :1]
        if (units != units[0]).any() or units.min() < 0 or units.max() >= whole.units:
            raise Unsupported
        return whole.take(units[0], cells.shape)

    return [read(cells) for cells in result] if isinstance(result, list) else read(result)


def _spread(x: Any, other: Any) -> Signal:
    """`x` broadcast against another operand."""
    shape = np.broadcast_shapes(x.shape, other.shape if varies(other) else np.shape(other))
    return signal(x if shape == x.shape else moved([x], lambda cells: np.broadcast_to(cells[0], shape)))


def _per_unit(x: Signal, constant: Any) -> Floats:
    cells = np.broadcast_to(np.asarray(constant, np.float64), x.shape).reshape(x.rows, -1)
    if (cells != cells[0]).any() or not np.isfinite(cells).all():
        raise Unsupported
    return cells[0]


def multiply(a: Any, b: Any, roundings: int = 0) -> Signal:
    if varies(a) and varies(b):
        raise Unsupported
    x, factor = (a, b) if varies(a) else (b, a)
    x = _spread(x, factor)
    return x.scaled(_per_unit(x, factor), roundings=roundings)


def divide(a: Any, b: Any) -> Signal:
    if varies(b) or not np.all(np.asarray(b)):
        raise Unsupported
    return multiply(a, 1 / np.asarray(b, np.float64), 2)


def add(a: Any, b: Any, factor: float = 1.0) -> Signal:
    """a + factor * b."""
    if not varies(b):
        a = _spread(a, b)
        return a.scaled(1.0, factor * _per_unit(a, b))
    b = _spread(b, a)
    if not varies(a):
        return b.scaled(factor, _per_unit(b, a))
    a, same = _spread(a, b), sparse.eye_array(b.units)
    return replace(joined([a, b]).then(sparse.vstack([same, factor * same], format="csr")), shape=a.shape)


def matmul(x: Any, matrix: Any) -> Signal:
    """Each row's units times a constant matrix or vector."""
    x = signal(x)
    if varies(matrix) or np.ndim(matrix) not in (1, 2) or x.shape[-1] != x.units:
        raise Unsupported
    matrix = np.asarray(matrix, np.float64)
    return replace(x.times(matrix.reshape(x.units, -1)), shape=x.shape[:-1] + matrix.shape[1:])


def batch_norm(x: Any, mean: Any, variance: Any, scale: Any, shift: Any, epsilon: float) -> Signal:
    """Normalisation by stored statistics, along the second axis."""
    if varies([mean, variance, scale, shift]):
        raise Unsupported
    mean, variance, scale, shift = (
        np.asarray(part, np.float64).reshape(-1, *[1] * (len(x.shape) - 2))
        for part in (mean, variance, 1 if scale is None else scale, 0 if shift is None else shift)
    )
    return add(multiply(add(x, mean, -1), scale / np.sqrt(variance + epsilon), 8), shift)


def rectify(x: Any, slope: Any = 0.0) -> Signal:
    """x above zero, and slope * x below."""
    x = signal(x)
    if varies(slope):
        raise Unsupported
    slopes = _per_unit(x, slope)
    if (slopes == slopes[0]).all() and 0 <= slopes[0] <= 1:
        return x.activated("relu", float(slopes[0]))
    return add(rectify(x), rectify(x.scaled(-1.0)).scaled(-slopes))


def clip(x: Any, low: Any, high: Any) -> Signal:
    """`x` held between two constants, either of which may be None."""
    if varies([low, high]):
        raise Unsupported
    low, high = (
        None if end is None or np.all(np.abs(np.asarray(end)) > 1e38) else end for end in (low, high)
    )
    if low is not None and high is not None and np.any(np.asarray(low) > np.asarray(high)):
        raise Unsupported
    raised = signal(x) if low is None else add(rectify(add(x, low, -1)), low)
    return raised if high is None else add(raised, rectify(add(x, high, -1)), -1)


def maximum(x: Signal) -> Signal:
    """Each row's largest unit, by a tournament of max(a, b) = b + relu(a - b)."""
    while x.units > 1:
        half = (x.units + 1) // 2
        a, b = x.take(np.arange(half)), x.take(np.arange(x.units - half, x.units))
        x = add(b, rectify(add(a, b, -1)))
    return x


def pair(x: Signal, total: float) -> Signal:
    """The two units (total - x, x), from one."""
    return x.then(np.array([[-1.0, 1.0]]), np.array([total, 0.0]))


def softmax(x: Any, axis: int, log: bool = False) -> Signal | Shares:
    x = signal(x)
    if x.shape[axis] != x.units or x.units < 2 or (x.rows > 1 and axis % len(x.shape) == 0):
        raise Unsupported
    if x.units == 2 and not log:
        return replace(pair(x.then(np.array([[-1.0], [1.0]])).activated("sigmoid"), 1), shape=x.shape)
    return Shares(x, np.arange(x.units), x.shape, log)


def exponential(x: Any) -> Signal | Shares:
    if not isinstance(x, Shares) or not x.log:
        raise Unsupported
    if x.logits.units == 2:
        return softmax(x.logits.take([0, 1]), 1).take(x.classes, x.shape)
    return replace(x, log=False)


def narrowed(x: Any) -> Any:
    """`x` cast to float32."""
    return replace(x, logits=narrowed(x.logits)) if isinstance(x, Shares) else replace(x, single=True)


def declined(operator: str, known: bool) -> NotLowerable:
    how = "in a way that Redan cannot follow" if known else "which Redan cannot bound"
    return NotLowerable(f"it uses the operator {operator}{' ' if known else ', '}{how}")
