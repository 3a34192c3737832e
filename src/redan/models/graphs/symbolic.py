"""Symbolic tensors: the values in a computation graph, held as functions of the input row.

A tensor is an affine function of a source, which is the row, the last of some dense layers, or the leaves of
some trees. Affine operators are multiplied into its matrix, and an activation closes a layer.

A proof must hold for the library's floating-point arithmetic, which does those steps one at a time. So each
tensor also carries the same sums over absolute values (`gross`), and a count of roundings. The library's
error is at most about `roundings * precision` times those sums.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from inspect import unwrap
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from redan.core.arrays import Bools, Floats, Ints, Matrix, selector, to_dense
from redan.models.detector import NotLowerable
from redan.models.forms import DOUBLE, SINGLE, Dense, Forest, Form, Layer, Linear, Lowered
from redan.models.forms.activations import Activation
from redan.models.parameters import LibraryParameters
from redan.models.trees import Nodes

# The most weights in one dense layer: 1 GiB of float64.
MAX_WEIGHTS = 2**27
# Roundings to spare after a sum over trees, for the base value, an average and a cast.
_FOREST_ROUNDINGS = 8
_KEEP_MATRICES_APART = ContextVar("keep_matrices_apart", default=False)


def matrices_apart(lower: Callable[[], Lowered]) -> Lowered:
    """Lower a graph with each of its weight matrices as a layer of its own, and no scaler folded into one.

    Bit faults need the weights as the model stores them.
    """
    token = _KEEP_MATRICES_APART.set(True)
    try:
        return lower()
    finally:
        _KEEP_MATRICES_APART.reset(token)


@dataclass(frozen=True)
class LeafValues:
    """An ensemble of trees with several outputs."""

    nodes: Nodes
    # The tree of each node.
    tree: Ints
    # Sparse, with a row for each node and a column for each output.
    values: Matrix


@dataclass(frozen=True, kw_only=True)
class SymbolicTensor:
    """A tensor whose values for one row, its *units*, are `source @ weights + bias`.

    The source is the output of the last of `layers`, or else `leaves`, or else the row.
    """

    # The shape for an example batch of `rows` rows. Flattened, the tensor lists each row's units in turn.
    shape: tuple[int, ...]
    rows: int
    # The matrices stay sparse until a dense one is applied.
    weights: Matrix
    bias: Floats
    # `weights` and `bias` as they would be if every step had used absolute values.
    gross: Matrix
    gross_bias: Floats
    # The library's roundings since the source, beyond those of one weighted sum.
    roundings: int = 0
    # Whether it has passed through float32.
    is_float32: bool
    # What a missing cell is read as, for each column of the row. NaN where it stays missing.
    fill: Floats
    layers: tuple[Layer, ...] = ()
    # Sums over trees, or a layer of which the largest unit is taken.
    leaves: LeafValues | Layer | None = None
    # Whether each unit is one cell of the row, as it is or after one ONNX Scaler. Trees can split on those.
    cellwise: bool = False

    @classmethod
    def of_input(cls, columns: Ints, width: int, shape: Sequence[int], *, is_float32: bool) -> Self:
        """A graph's input, which holds these columns of rows that have `width` columns."""
        selection = selector(columns, width).astype(np.float64)
        zeros = np.zeros(len(columns))
        return cls(
            shape=tuple(shape),
            rows=int(np.prod(shape)) // len(columns),
            weights=selection,
            bias=zeros,
            gross=selection,
            gross_bias=zeros,
            is_float32=is_float32,
            fill=np.full(width, np.nan),
            cellwise=True,
        )

    @property
    def units(self) -> int:
        return len(self.bias)

    @property
    def precision(self) -> float:
        """The relative error of one rounding."""
        return SINGLE if self.is_float32 else DOUBLE

    @property
    def reads(self) -> Bools:
        """The columns of the row that can affect it."""
        if isinstance(self.leaves, Layer):
            return self.leaves.sizes.sum(axis=1) > 0
        if self.leaves is not None:
            return np.ones(len(self.fill), bool)
        return (self.layers[0].sizes if self.layers else self.gross).sum(axis=1) > 0

    def with_source(self, units: int, layers: tuple[Layer, ...], leaves: LeafValues | Layer | None) -> Self:
        """The outputs of a new source, unchanged."""
        identity = sparse.eye_array(units, format="csr")
        return replace(
            self,
            shape=(self.rows, units),
            weights=identity,
            bias=np.zeros(units),
            gross=identity,
            gross_bias=np.zeros(units),
            roundings=0,
            layers=layers,
            leaves=leaves,
            cellwise=False,
        )

    def affine(self, matrix: Matrix, shift: Floats | float = 0.0, roundings: int = 0) -> Self:
        """`units @ matrix + shift`, for which the library takes `roundings` more than for a plain sum."""
        if not sparse.issparse(matrix) or not sparse.issparse(self.weights):
            check_size(self.weights.shape[0], matrix.shape[1])
        magnitudes = abs(matrix)
        # A layer's error bound allows for one sum over the source. The terms of further sums count here.
        terms = 0 if self._is_scaled_selection() else int((magnitudes > 0).sum(axis=0).max())
        return replace(
            self,
            shape=(self.rows, matrix.shape[1]),
            weights=self.weights @ matrix,
            bias=self.bias @ matrix + shift,
            gross=self.gross @ magnitudes,
            gross_bias=self.gross_bias @ magnitudes + np.abs(shift),
            # The product and the shift round once each.
            roundings=self.roundings + terms + roundings + 2,
            cellwise=False,
        )

    def times_weights(self, matrix: Floats) -> Self:
        """The product with one of the model's own weight matrices. See `matrices_apart`."""
        if not _KEEP_MATRICES_APART.get():
            return self.affine(matrix)
        is_source = (
            self._is_scaled_selection()
            and self.weights.shape[0] == self.units
            and (self.weights.diagonal() == 1).all()
        )
        before = self if is_source else self.activated("identity")
        return before.affine(matrix).activated("identity")

    def _is_scaled_selection(self) -> bool:
        """Whether no sum has been taken yet: each unit is a multiple of its own output of the source."""
        if not sparse.issparse(self.gross) or self.gross_bias.any():
            return False
        return all((self.gross > 0).sum(axis=axis).max() <= 1 for axis in (0, 1))

    def scaled(self, scale: Floats | float = 1.0, shift: Floats | float = 0.0, roundings: int = 0) -> Self:
        """Each unit times its scale, plus its shift."""
        scales = np.broadcast_to(np.asarray(scale, np.float64), self.units)
        diagonal = sparse.diags_array(scales, format="csr")
        return replace(self.affine(diagonal, shift, roundings), shape=self.shape)

    def take(self, units: ArrayLike, shape: Sequence[int] | None = None) -> Self:
        """These units, in this order. By default they make a matrix with a row for each row."""
        chosen = np.asarray(units, np.int64)
        return replace(
            self,
            shape=(self.rows, len(chosen)) if shape is None else tuple(shape),
            weights=self.weights[:, chosen],
            bias=self.bias[chosen],
            gross=self.gross[:, chosen],
            gross_bias=self.gross_bias[chosen],
        )

    def activated(self, activation: Activation | tuple[Activation, ...], leak: float = 0.0) -> Self:
        """The activation of each unit, which closes a layer. `leak` is a ReLU's slope below zero."""
        layers = (*self.layers, self._as_layer(activation, leak))
        return replace(self.with_source(self.units, layers, self.leaves), shape=self.shape)

    def largest(self) -> Self:
        """The largest unit of an affine function of the row."""
        return self.with_source(1, (), self._as_layer())

    def input_of(self, activation: Activation) -> Self | None:
        """The tensor z, if this one is just that activation of z."""
        if not self.layers or self.layers[-1].activation != activation or self.bias.any():
            return None
        weights = sparse.csc_array(self.weights)
        if (np.diff(weights.indptr) != 1).any() or (weights.data != 1).any():
            return None
        return self.last_preactivation().take(weights.indices, self.shape)

    def last_preactivation(self) -> Self:
        """What went into the activation of the last layer."""
        last = self.layers[-1]
        return replace(
            self.with_source(len(last.bias), self.layers[:-1], self.leaves),
            weights=last.weights,
            bias=last.bias,
            gross=last.sizes,
            gross_bias=last.bias_sizes,
            roundings=last.roundings,
        )

    def form(self) -> Form:
        """The lowered form of a tensor with one unit."""
        if isinstance(self.leaves, Layer):
            return self._as_pieces(self.leaves)
        if self.leaves is not None:
            return self._as_forest(self.leaves)
        if self.layers:
            return Dense((*self.layers, self._as_layer()), self.precision)
        return Linear(self._as_layer(), self.precision)

    def _as_layer(
        self, activation: Activation | tuple[Activation, ...] = "identity", leak: float = 0.0
    ) -> Layer:
        check_size(*self.weights.shape)
        return Layer(
            weights=to_dense(self.weights),
            bias=self.bias,
            activation=activation,
            leak=leak,
            gross=to_dense(self.gross),
            gross_bias=self.gross_bias,
            roundings=self.roundings,
        )

    def _as_pieces(self, pieces: Layer) -> Linear:
        outer = self._as_layer()
        scale, size = outer.weights[0, 0], outer.sizes[0, 0]
        if self.layers or scale <= 0:
            raise NotLowerable("its largest sum passes through further layers")
        layer = Layer(
            weights=pieces.weights * scale,
            bias=pieces.bias * scale + outer.bias,
            gross=pieces.sizes * size,
            gross_bias=pieces.bias_sizes * size + outer.bias_sizes,
            roundings=pieces.roundings + outer.roundings,
        )
        return Linear(layer, self.precision)

    def _as_forest(self, leaves: LeafValues) -> Forest:
        if self.layers:
            raise NotLowerable("the sums of its trees pass through further layers")
        leaf_values = leaves.values @ to_dense(self.weights)[:, 0]
        # A forest's own error bound sees only the combined leaves, in which outputs may cancel. So the
        # library's error is bounded here, from the largest magnitude that each tree can add.
        largest = np.zeros(len(leaves.nodes.roots))
        np.maximum.at(largest, leaves.tree, abs(leaves.values) @ to_dense(self.gross)[:, 0])
        roundings = np.count_nonzero(largest) + self.roundings + _FOREST_ROUNDINGS
        error = np.expm1(roundings * self.precision) * (largest.sum() + self.gross_bias[0])
        nodes = replace(leaves.nodes, value=leaf_values)
        return nodes.forest(len(self.fill), self.bias[0], DOUBLE, error, largest > 0)


def check_size(inputs: int, units: int) -> None:
    """Decline a layer that is too large to hold as a dense matrix."""
    if inputs * units > MAX_WEIGHTS:
        raise NotLowerable(f"one of its layers would need {inputs:,} by {units:,} weights")


def concatenate(parts: Sequence[SymbolicTensor]) -> SymbolicTensor:
    """The units of all the parts, side by side. The parts may come from different branches of a network."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if any(part.leaves is not first.leaves for part in parts):
        raise NotLowerable("it combines trees, or a largest sum, with another model")
    shared = 0
    while all(len(part.layers) > shared and part.layers[shared] is first.layers[shared] for part in parts):
        shared += 1
    same_precision = all(part.is_float32 == first.is_float32 for part in parts)
    return replace(
        _merge_branches(parts, shared),
        fill=_common_fill(parts),
        is_float32=any(part.is_float32 for part in parts),
        cellwise=same_precision and all(part.cellwise for part in parts),
    )


def _common_fill(parts: Sequence[SymbolicTensor]) -> Floats:
    """What a missing cell is read as, on which all the parts that read its column must agree."""
    fill = np.full(len(parts[0].fill), np.nan)
    already_read = np.zeros(len(fill), bool)
    for part in parts:
        reads = part.reads
        both = already_read & reads
        if not np.array_equal(fill[both], part.fill[both], equal_nan=True):
            raise NotLowerable("it reads one column's missing cells in two ways")
        fill[reads] = part.fill[reads]
        already_read |= reads
    return fill


def _merge_branches(parts: Sequence[SymbolicTensor], shared: int) -> SymbolicTensor:
    """Join parts that have only their first `shared` layers in common.

    Their later layers become block-diagonal layers of one network, from the last backwards.
    """
    depth = max(len(part.layers) for part in parts)
    if depth == shared:
        return _stack_units(parts, sparse.hstack, parts[0].layers)
    # A shorter branch, such as a skip connection, passes its units on unchanged.
    parts = [part if len(part.layers) == depth else part.activated("identity") for part in parts]
    lasts = [part.layers[-1] for part in parts]
    leaks = {last.leak for last in lasts if "relu" in last.names}
    if len(leaks) > 1:
        raise NotLowerable("its branches use ReLUs of different slopes")
    before = _merge_branches([part.last_preactivation() for part in parts], shared)
    names = tuple(name for last in lasts for name in last.names)
    return _stack_units(parts, sparse.block_diag, before.activated(names, max(leaks, default=0.0)).layers)


def _stack_units(
    parts: Sequence[SymbolicTensor], stack: Callable[..., Matrix], layers: tuple[Layer, ...]
) -> SymbolicTensor:
    """The parts' units on top of `layers`, with their matrices joined by `stack`."""
    return replace(
        parts[0],
        shape=(parts[0].rows, sum(part.units for part in parts)),
        weights=stack([sparse.csr_array(part.weights) for part in parts], format="csr"),
        gross=stack([sparse.csr_array(part.gross) for part in parts], format="csr"),
        bias=np.concatenate([part.bias for part in parts]),
        gross_bias=np.concatenate([part.gross_bias for part in parts]),
        roundings=max(part.roundings for part in parts),
        layers=layers,
    )


def graph_parameters(
    lower: Callable[[], Lowered], arrays: Callable[[], Mapping[str, Floats]]
) -> LibraryParameters:
    """A network's own weights. The cache of the detector's `lower` is bypassed: no audit uses this form."""
    return LibraryParameters(arrays=arrays, lower=partial(matrices_apart, unwrap(lower)))
