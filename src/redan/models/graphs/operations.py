"""Tensor operators on symbolic tensors, each written as affine maps and activations.

An operator raises `UnsupportedUse` where its result is no such thing, as where it mixes the rows of a batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import is_
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, to_dense
from redan.models.detector import NotLowerable
from redan.models.forms.activations import Activation
from redan.models.graphs.symbolic import SymbolicTensor, concatenate

# What flows along an edge of a graph: a `SymbolicTensor`, a `SoftmaxOutput`, `Codes`, a constant that NumPy
# can read, None for an input left out, or a list of these.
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
# Weights that differ by no more than this share were scaled from the same ones in float64.
_SAME_TO = 2e-15
# For each gate g, the activation z * g(z).
_GATED: dict[Activation, Activation] = {"sigmoid": "silu", "normal_cdf": "gelu"}
_POWERS: dict[float, Activation] = {2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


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


@dataclass(frozen=True)
class Codes:
    """Cells of the row cast to integers. A graph can only select from them, and look them up."""

    cells: SymbolicTensor
    # Whether something has been added to them. They can then only be left out.
    shifted: bool = False

    def __post_init__(self) -> None:
        if not as_symbolic(self.cells).cellwise or self.cells.roundings:
            raise UnsupportedUse

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cells.shape


def varies(operand: Operand) -> bool:
    """Whether it depends on the row."""
    if isinstance(operand, list | tuple):
        return any(map(varies, operand))
    return isinstance(operand, SymbolicTensor | SoftmaxOutput | Codes)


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
    if all(isinstance(part, Codes) and not part.shifted for part in parts):
        moved = rearrange([part.cells for part in parts], operator)
        return list(map(Codes, moved)) if isinstance(moved, list) else Codes(moved)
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


def per_unit(x: SymbolicTensor, constant: Operand) -> Floats:
    """The constant's value for each unit of `x`, which must be finite and the same for every row."""
    cells = np.broadcast_to(np.asarray(constant, np.float64), x.shape).reshape(x.rows, -1)
    if (cells != cells[0]).any() or not np.isfinite(cells).all():
        raise UnsupportedUse
    return cells[0]


def multiply(a: Operand, b: Operand, roundings: int = 0) -> SymbolicTensor:
    """a * b. The library takes `roundings` roundings to work out a factor that is constant."""
    if a is b:
        return activate(a, "square")
    if varies(a) and varies(b):
        a, b = _broadcast(a, b), _broadcast(b, a)
        return _gated(a, b) or _gated(b, a) or _product(a, b)
    x, factor = (a, b) if varies(a) else (b, a)
    x = _broadcast(x, factor)
    return x.scaled(per_unit(x, factor), roundings=roundings)


def _product(a: SymbolicTensor, b: SymbolicTensor) -> SymbolicTensor:
    """a * b = ((a + b) ** 2 - (a - b) ** 2) / 4."""
    identity = sparse.eye_array(a.units)
    sums = concatenate([a, b]).affine(sparse.kron([[1, 1], [1, -1]], identity, format="csr"))
    product = sums.activated("square").affine(sparse.kron([[0.25], [-0.25]], identity, format="csr"))
    return replace(product, shape=a.shape)


def _gated(x: SymbolicTensor, gate: SymbolicTensor) -> SymbolicTensor | None:
    """x * gate as one activation, if `gate` is a multiple of g(k * x). Exporters spell SiLU and GELU so."""
    if not gate.layers or gate.layers[-1].activation not in _GATED or gate.bias.any():
        return None
    z = gate.last_preactivation()
    scales = gate.weights.diagonal()
    same_source = len(z.layers) == len(x.layers) and all(map(is_, z.layers, x.layers))
    if (
        not same_source
        or z.units != x.units
        or abs(gate.weights).sum(axis=0).tolist() != abs(scales).tolist()
    ):
        return None
    own, inner = (np.vstack([to_dense(part.weights), part.bias]) for part in (x, z))
    largest = np.abs(inner).argmax()
    ratio = own.flat[largest] / (inner.flat[largest] or 1.0)
    if x.leaves is not z.leaves or not np.allclose(own, ratio * inner, rtol=_SAME_TO, atol=0):
        return None
    gated = z.activated(_GATED[gate.layers[-1].activation])
    return replace(gated.scaled(ratio * scales, roundings=x.roundings + gate.roundings), shape=x.shape)


def activate(x: Operand, activation: Activation) -> SymbolicTensor:
    """The activation of each unit."""
    return as_symbolic(x).activated(activation)


def power(x: Operand, exponent: Operand) -> SymbolicTensor:
    """x ** exponent, for a few constant exponents."""
    if varies(exponent) or np.size(exponent) != 1 or np.ndim(exponent) > len(x.shape):
        raise UnsupportedUse
    exponent = float(np.ravel(exponent)[0])
    if exponent not in _POWERS:
        raise UnsupportedUse
    if exponent == -1 and (under_root := as_symbolic(x).input_of("sqrt")):
        return under_root.activated("rsqrt")
    return activate(x, _POWERS[exponent])


def divide(a: Operand, b: Operand) -> SymbolicTensor:
    """a / b, for a constant b with no zero. Any other b has bounds only where it is positive."""
    if varies(b):
        return multiply(a, power(b, -1))
    if not np.all(np.asarray(b)):
        raise UnsupportedUse
    return multiply(a, 1 / np.asarray(b, np.float64), _DIVISION_ROUNDINGS)


def add(a: Operand, b: Operand, factor: float = 1.0) -> SymbolicTensor:
    """a + factor * b."""
    if not varies(b):
        a = _broadcast(a, b)
        return a.scaled(1.0, factor * per_unit(a, b))
    b = _broadcast(b, a)
    if not varies(a):
        return b.scaled(factor, per_unit(b, a))
    a = _broadcast(a, b)
    identity = sparse.eye_array(b.units)
    total = concatenate([a, b]).affine(sparse.vstack([identity, factor * identity], format="csr"))
    return replace(total, shape=a.shape)


def subtract(a: Operand, b: Operand) -> SymbolicTensor:
    """a - b."""
    return add(a, b, -1)


def matmul(x: Operand, matrix: Operand) -> SymbolicTensor:
    """The last axis times a constant matrix or vector."""
    x = as_symbolic(x)
    if varies(matrix) or np.ndim(matrix) not in (1, 2) or x.units % x.shape[-1]:
        raise UnsupportedUse
    shape = x.shape[:-1] + np.shape(matrix)[1:]
    matrix = np.asarray(matrix, np.float64).reshape(x.shape[-1], -1)
    if x.shape[-1] != x.units:
        return replace(
            x.affine(sparse.block_diag([matrix] * (x.units // len(matrix)), format="csr")), shape=shape
        )
    return replace(x.times_weights(matrix), shape=shape)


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
    slopes = per_unit(x, slope)
    if (slopes == slopes[0]).all() and 0 <= slopes[0] <= 1:
        return x.activated("relu", float(slopes[0]))
    # A layer has one slope, between 0 and 1. Any others are relu(x) - slope * relu(-x).
    return add(relu(x), relu(x.scaled(-1.0)).scaled(-slopes))


def larger(a: Operand, b: Operand) -> SymbolicTensor:
    """max(a, b) = b + relu(a - b), with a constant as b."""
    a, b = (a, b) if varies(a) else (b, a)
    return add(b, relu(subtract(a, b)))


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


def maximum(x: SymbolicTensor, windows: Sequence[Ints] | None = None) -> SymbolicTensor:
    """The largest unit in each window, by default of all, from a tournament of pairs."""
    groups = [np.arange(x.units)] if windows is None else windows
    size = max(map(len, groups))
    # A short window repeats its units.
    units = np.array([np.resize(group, size) for group in groups])
    while units.shape[1] > 1:
        half = (units.shape[1] + 1) // 2
        x = larger(x.take(units[:, :half].ravel()), x.take(units[:, -half:].ravel()))
        units = np.arange(x.units).reshape(-1, half)
    return x.take(units[:, 0])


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
    """The exponential, which may undo the logarithm of a log-softmax."""
    if not isinstance(x, SoftmaxOutput) or not x.is_log:
        return activate(x, "exp")
    if x.logits.units == 2:
        return softmax(x.logits.take([0, 1]), axis=1).take(x.classes, x.shape)
    return replace(x, is_log=False)


def to_float32(x: Operand) -> Operand:
    """`x` cast to float32, which widens the bound on its rounding errors."""
    if isinstance(x, SoftmaxOutput):
        return replace(x, logits=to_float32(x.logits))
    return replace(as_symbolic(x), is_float32=True)
