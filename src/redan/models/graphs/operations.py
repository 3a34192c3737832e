"""Tensor operators on symbolic tensors, each written as affine maps and activations.

An operator raises `UnsupportedUse` where its result is no such thing: for the product of two tensors that
both depend on the row, say, or where it mixes the rows of a batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints
from redan.models.detector import NotLowerable
from redan.models.graphs.symbolic import SymbolicTensor, concatenate

# What flows along an edge of a graph: a `SymbolicTensor`, a `SoftmaxOutput`, a constant that NumPy can read,
# None for an input left out, or a list of these.
Operand: TypeAlias = Any

# The batch size with which a graph is executed, if it takes any. A prime is seldom the size of another axis.
EXAMPLE_ROWS = 7
# A fixed batch size is filled up with further rows, so a file may not ask for just any number.
MAX_FIXED_BATCH = 2**16
# Exporters write "no limit" for a clip as the largest float32.
_NO_LIMIT = 1e38
# Roundings beyond one product: for a quotient taken as a reciprocal, and for scale / sqrt(variance + eps).
_DIVISION_ROUNDINGS = 2
_NORMALISATION_ROUNDINGS = 8


class UnsupportedUse(Exception):
    """This use of an operator cannot be lowered. The graph's reader catches it, and names the operator."""


def unknown_operator(name: str) -> NotLowerable:
    """The error for an operator that Redan never lowers."""
    return NotLowerable(f"it uses the operator {name}, which Redan cannot bound")


def unsupported_use_of(name: str) -> NotLowerable:
    """The error for an operator that Redan lowers, but not as it is used here."""
    return NotLowerable(f"it uses the operator {name} in a way that Redan cannot follow")


@dataclass(frozen=True)
class SoftmaxOutput:
    """The probabilities of some `classes` under a softmax of `logits`, or their logarithms.

    It is no affine function of a layer, so a graph can only select from it and give it out.
    """

    logits: SymbolicTensor
    classes: Ints
    shape: tuple[int, ...]
    is_log: bool

    @property
    def rows(self) -> int:
        return self.logits.rows

    @property
    def units(self) -> int:
        return len(self.classes)

    def take(self, units: Ints, shape: Sequence[int]) -> "SoftmaxOutput":
        return replace(self, classes=self.classes[units], shape=tuple(shape))


def varies(operand: Operand) -> bool:
    """Whether it depends on the row."""
    if isinstance(operand, list | tuple):
        return any(map(varies, operand))
    return isinstance(operand, SymbolicTensor | SoftmaxOutput)


def as_symbolic(operand: Operand) -> SymbolicTensor:
    """The operand, which must be a `SymbolicTensor`."""
    if not isinstance(operand, SymbolicTensor):
        raise UnsupportedUse
    return operand


def rearrange(parts: Sequence[Operand], operator: Callable[[list[Ints]], Ints | list[Ints]]) -> Operand:
    """The result of an operator that only moves cells about, such as a reshape, a slice or a concatenation.

    The library's own `operator` runs on tensors that hold each cell's number, which shows where each goes.
    It must keep each row's cells in that row, and treat all rows alike.
    """
    if len(parts) == 1 and varies(parts[0]):
        whole = parts[0]
    else:
        whole = concatenate([as_symbolic(part) for part in parts])
    numbers = np.arange(whole.rows * whole.units).reshape(whole.rows, -1)
    pieces = np.split(numbers, np.cumsum([part.units for part in parts])[:-1], axis=1)
    result = operator([piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)])

    def tensor_of(cells: Ints) -> Operand:
        if cells.size == 0 or cells.size % whole.rows:
            raise UnsupportedUse
        units = cells.reshape(whole.rows, -1) - numbers[:, :1]
        if (units != units[0]).any() or units.min() < 0 or units.max() >= whole.units:
            raise UnsupportedUse
        return whole.take(units[0], cells.shape)

    return [tensor_of(cells) for cells in result] if isinstance(result, list) else tensor_of(result)


def _broadcast(x: Operand, other: Operand) -> SymbolicTensor:
    """`x` broadcast against another operand."""
    shape = np.broadcast_shapes(x.shape, other.shape if varies(other) else np.shape(other))
    if shape != x.shape:
        x = rearrange([x], lambda cells: np.broadcast_to(cells[0], shape))
    return as_symbolic(x)


def _per_unit(x: SymbolicTensor, constant: Operand) -> Floats:
    """The constant's value for each unit of `x`, which must be finite and the same for every row."""
    cells = np.broadcast_to(np.asarray(constant, np.float64), x.shape).reshape(x.rows, -1)
    if (cells != cells[0]).any() or not np.isfinite(cells).all():
        raise UnsupportedUse
    return cells[0]


def multiply(a: Operand, b: Operand, roundings: int = 0) -> SymbolicTensor:
    """a * b, of which one is a constant that the library works out with `roundings` roundings."""
    if varies(a) and varies(b):
        raise UnsupportedUse
    x, factor = (a, b) if varies(a) else (b, a)
    x = _broadcast(x, factor)
    return x.scaled(_per_unit(x, factor), roundings=roundings)


def divide(a: Operand, b: Operand) -> SymbolicTensor:
    """a / b, for a constant b with no zero."""
    if varies(b) or not np.all(np.asarray(b)):
        raise UnsupportedUse
    return multiply(a, 1 / np.asarray(b, np.float64), _DIVISION_ROUNDINGS)


def add(a: Operand, b: Operand, factor: float = 1.0) -> SymbolicTensor:
    """a + factor * b."""
    if not varies(b):
        a = _broadcast(a, b)
        return a.scaled(1.0, factor * _per_unit(a, b))
    b = _broadcast(b, a)
    if not varies(a):
        return b.scaled(factor, _per_unit(b, a))
    a = _broadcast(a, b)
    identity = sparse.eye_array(b.units)
    total = concatenate([a, b]).affine(sparse.vstack([identity, factor * identity], format="csr"))
    return replace(total, shape=a.shape)


def subtract(a: Operand, b: Operand) -> SymbolicTensor:
    """a - b."""
    return add(a, b, -1)


def matmul(x: Operand, matrix: Operand) -> SymbolicTensor:
    """Each row's units times a constant matrix or vector."""
    x = as_symbolic(x)
    if varies(matrix) or np.ndim(matrix) not in (1, 2) or x.shape[-1] != x.units:
        raise UnsupportedUse
    matrix = np.asarray(matrix, np.float64)
    return replace(x.times_weights(matrix.reshape(x.units, -1)), shape=x.shape[:-1] + matrix.shape[1:])


def batch_norm(
    x: Operand, *, mean: Operand, variance: Operand, scale: Operand, shift: Operand, epsilon: float
) -> SymbolicTensor:
    """Batch normalisation by stored statistics. `scale` and `shift` may be None."""
    if varies([mean, variance, scale, shift]):
        raise UnsupportedUse
    scale = per_channel(1 if scale is None else scale, x)
    shift = per_channel(0 if shift is None else shift, x)
    factor = scale / np.sqrt(per_channel(variance, x) + epsilon)
    centred = subtract(x, per_channel(mean, x))
    return add(multiply(centred, factor, _NORMALISATION_ROUNDINGS), shift)


def per_channel(constant: Operand, x: Operand) -> Floats:
    """The constant, shaped to broadcast along the second axis of `x`."""
    trailing_axes = (1,) * (len(x.shape) - 2)
    return np.asarray(constant, np.float64).reshape(-1, *trailing_axes)


def relu(x: Operand, slope: Operand = 0.0) -> SymbolicTensor:
    """x above zero, and slope * x below."""
    x = as_symbolic(x)
    if varies(slope):
        raise UnsupportedUse
    slopes = _per_unit(x, slope)
    if (slopes == slopes[0]).all() and 0 <= slopes[0] <= 1:
        return x.activated("relu", float(slopes[0]))
    # A layer has one slope, between 0 and 1. Any others are relu(x) - slope * relu(-x).
    return add(relu(x), relu(x.scaled(-1.0)).scaled(-slopes))


def absolute(x: Operand) -> SymbolicTensor:
    """|x|."""
    return relu(x, slope=-1)


def clip(x: Operand, low: Operand = None, high: Operand = None) -> SymbolicTensor:
    """`x` held between two constants: low + relu(x - low) - relu(x - high)."""
    if varies([low, high]):
        raise UnsupportedUse
    has_low = low is not None and not np.all(np.abs(np.asarray(low)) > _NO_LIMIT)
    has_high = high is not None and not np.all(np.abs(np.asarray(high)) > _NO_LIMIT)
    if has_low and has_high and np.any(np.asarray(low) > np.asarray(high)):
        raise UnsupportedUse
    raised = add(relu(subtract(x, low)), low) if has_low else as_symbolic(x)
    return subtract(raised, relu(subtract(x, high))) if has_high else raised


def maximum(x: SymbolicTensor) -> SymbolicTensor:
    """Each row's largest unit, by a tournament of max(a, b) = b + relu(a - b)."""
    while x.units > 1:
        half = (x.units + 1) // 2
        a = x.take(np.arange(half))
        b = x.take(np.arange(x.units - half, x.units))
        x = add(b, relu(subtract(a, b)))
    return x


def two_classes(x: SymbolicTensor, total: float) -> SymbolicTensor:
    """The two units (total - x, x), from the one unit x."""
    return x.affine(np.array([[-1.0, 1.0]]), np.array([total, 0.0]))


def softmax(x: Operand, axis: int, *, log: bool = False) -> SymbolicTensor | SoftmaxOutput:
    """The softmax, or its logarithm, over all of a row's units."""
    x = as_symbolic(x)
    is_across_rows = x.rows > 1 and axis % len(x.shape) == 0
    if x.shape[axis] != x.units or x.units < 2 or is_across_rows:
        raise UnsupportedUse
    if x.units == 2 and not log:
        # The softmax of two logits is the sigmoid of their difference.
        second = x.affine(np.array([[-1.0], [1.0]])).activated("sigmoid")
        return replace(two_classes(second, total=1), shape=x.shape)
    return SoftmaxOutput(x, np.arange(x.units), x.shape, is_log=log)


def exp(x: Operand) -> SymbolicTensor | SoftmaxOutput:
    """The exponential, which is lowered only where it undoes the logarithm of a log-softmax."""
    if not isinstance(x, SoftmaxOutput) or not x.is_log:
        raise UnsupportedUse
    if x.logits.units == 2:
        return softmax(x.logits.take([0, 1]), axis=1).take(x.classes, x.shape)
    return replace(x, is_log=False)


def to_float32(x: Operand) -> Operand:
    """`x` cast to float32, which widens the bound on its rounding errors."""
    if isinstance(x, SoftmaxOutput):
        return replace(x, logits=to_float32(x.logits))
    return replace(x, is_float32=True)
