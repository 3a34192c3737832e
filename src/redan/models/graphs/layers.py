"""A network's larger operators, built from `operations`: windows, normalisation, embeddings and curves."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.models.graphs import operations as ops
from redan.models.graphs.operations import Codes, Operand, UnsupportedUse, as_symbolic, varies
from redan.models.graphs.symbolic import SymbolicTensor, check_size

# The library's own operator, on a batch of any size.
Operator: TypeAlias = Callable[[Floats], Floats]

# The slope of SELU above zero, and its alpha.
SELU_SCALE = 1.0507009873554805
SELU_ALPHA = 1.6732632423543772
# Roundings beyond those of one sum: for weights that are read off the library in float32, such as 1 / 3.
_PROBE_ROUNDINGS = 2
# Above this threshold, softplus is its input to within a rounding of float32.
_SOFTPLUS_IS_LINEAR = 17


def _response(x: SymbolicTensor, operator: Operator) -> tuple[Matrix, tuple[int, ...]]:
    """The operator's output for a 1 in each unit of `x` alone, as a matrix; and the shape of its result."""
    if x.shape[0] != x.rows:
        raise UnsupportedUse
    check_size(x.units, x.units)
    # The last row is all zeros. It also makes the batch longer than any axis that could take its place.
    result = np.asarray(operator(np.eye(x.units + 1, x.units).reshape(-1, *x.shape[1:])), np.float64)
    if result.shape[:1] != (x.units + 1,) or result[-1].any():
        raise UnsupportedUse
    return sparse.csc_array(result[:-1].reshape(x.units, -1)), (x.rows, *result.shape[1:])


def linear_map(x: Operand, operator: Operator) -> SymbolicTensor:
    """An operator that is linear in each row: a convolution with no bias, a sum, a mean or padding by 0."""
    x = as_symbolic(x)
    matrix, shape = _response(x, operator)
    return replace(x.affine(sparse.csr_array(matrix), roundings=_PROBE_ROUNDINGS), shape=shape)


def window_maximum(x: Operand, operator: Operator) -> SymbolicTensor:
    """An operator that takes the largest unit in each of some windows: max pooling, or `amax`."""
    x = as_symbolic(x)
    members, shape = _response(x, operator)
    if members.shape[1] == 1 and not x.layers and x.leaves is None:
        return replace(x.largest(), shape=shape)
    windows: list[Ints] = np.split(members.indices, members.indptr[1:-1])
    if not all(map(len, windows)):
        raise UnsupportedUse
    # The largest of some ReLUs is the ReLU of their largest input, which takes fewer units.
    inputs = x.input_of("relu")
    largest = ops.maximum(x if inputs is None else inputs, windows)
    return replace(largest if inputs is None else largest.activated("relu", x.layers[-1].leak), shape=shape)


def total(x: Operand, axes: Sequence[int] | None, *, keep: bool, mean: bool = False) -> SymbolicTensor:
    """The sum or the mean along `axes`. None stands for all, and so mixes the rows."""
    reduce = np.mean if mean else np.sum
    return linear_map(x, lambda cells: reduce(cells, _axes(axes), keepdims=keep))


def largest(x: Operand, axes: Sequence[int] | None, *, keep: bool) -> SymbolicTensor:
    """The maximum along `axes`."""
    return window_maximum(x, lambda cells: cells.max(_axes(axes), keepdims=keep))


def _axes(axes: Sequence[int] | None) -> tuple[int, ...]:
    if axes is None or varies(axes) or not len(axes):
        raise UnsupportedUse
    return tuple(map(int, axes))


def norm(x: Operand, order: float, axes: Sequence[int] | None, *, keep: bool) -> SymbolicTensor:
    """The L1 or the L2 norm along `axes`."""
    if order not in (1, 2):
        raise UnsupportedUse
    summed = total(ops.activate(x, "abs" if order == 1 else "square"), axes, keep=keep)
    return summed if order == 1 else summed.activated("sqrt")


def variance(x: Operand, axes: Sequence[int] | None, *, keep: bool, correction: float = 0) -> SymbolicTensor:
    """The sum of squared deviations along `axes`, over their number less `correction`."""
    mean = total(x, axes, keep=True, mean=True)
    count = x.units // mean.units
    squares = ops.subtract(x, mean).activated("square")
    # A library may take it as mean(x ** 2) - mean ** 2. That adds nothing, but rounds at the size of those.
    offset = mean.activated("square")
    offset = replace(offset, weights=offset.weights * 0, gross=offset.gross * 2)
    return ops.divide(total(ops.add(squares, offset), axes, keep=keep), count - correction)


def layer_norm(
    x: Operand, axes: Sequence[int], *, scale: Operand, shift: Operand, epsilon: float, centre: bool = True
) -> SymbolicTensor:
    """Layer normalisation, or without `centre` RMS normalisation. `scale` and `shift` may be None."""
    if centre:
        spread = variance(x, axes, keep=True)
        x = ops.subtract(x, total(x, axes, keep=True, mean=True))
    else:
        spread = total(ops.activate(x, "square"), axes, keep=True, mean=True)
    normalised = ops.multiply(x, ops.add(spread, epsilon).activated("rsqrt"))
    scaled = normalised if scale is None else ops.multiply(normalised, scale)
    return scaled if shift is None else ops.add(scaled, shift)


def embedding(table: Operand, codes: Operand) -> SymbolicTensor:
    """The row of `table` that each code names, as the sum over k of max(0, 1 - |code - k|) * table[k].

    That holds for whole numbers within the table, to which `models.codes` holds the rules.
    """
    if varies(table) or not isinstance(codes, Codes) or codes.shifted:
        raise UnsupportedUse
    x, count = codes.cells, len(table)
    check_size(x.units * count, x.units * count)
    each = x.take(np.repeat(np.arange(x.units), count))
    distances = each.scaled(1.0, -np.tile(np.arange(float(count)), x.units)).activated("code")
    chosen = distances.scaled(-1.0, 1.0).activated("relu")
    rows = np.asarray(table, np.float64).reshape(count, -1)
    looked_up = chosen.affine(sparse.block_diag([rows] * x.units, format="csr"))
    return replace(looked_up, shape=(*x.shape, *table.shape[1:]))


def wrap_step(operator: str, inputs: Sequence[Operand]) -> Operand:
    """A step of where(codes < 0, codes + n, codes), as Keras wraps negative codes round. Valid ones stay."""
    match operator, inputs:
        case "less", [Codes(shifted=False) as codes, limit] if not varies(limit) and not np.any(
            np.asarray(limit)
        ):
            return np.zeros(codes.shape, bool)
        case "add", [Codes(), *_]:
            return replace(inputs[0], shifted=True)
        case "where", [test, _, Codes() as codes] if not varies(test) and not np.any(np.asarray(test)):
            return codes
    raise UnsupportedUse


def elu(x: Operand, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> SymbolicTensor:
    """scale * x above zero, and scale * alpha * (exp(input_scale * x) - 1) below."""
    if input_scale <= 0:
        raise UnsupportedUse
    curve = ops.multiply(x, input_scale).activated("elu").scaled(alpha)
    if alpha * input_scale != 1:
        curve = ops.add(curve, ops.relu(x), 1 - alpha * input_scale)
    return curve.scaled(scale)


def softplus(x: Operand, beta: float = 1.0, threshold: float = np.inf) -> SymbolicTensor:
    """log(1 + exp(beta * x)) / beta, for which the library gives x itself where beta * x > `threshold`."""
    if threshold < _SOFTPLUS_IS_LINEAR:
        raise UnsupportedUse
    result = ops.divide(ops.multiply(x, beta).activated("softplus"), beta)
    return result if threshold == np.inf else ops.to_float32(result)


def erf(x: Operand) -> SymbolicTensor:
    """The error function, of which older exports build GELU."""
    return ops.multiply(x, 2**0.5).activated("normal_cdf").scaled(2.0, -1.0)
