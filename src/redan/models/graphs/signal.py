"""A tensor of a graph, held as a function of the row."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from redan.core.arrays import Bools, Floats, Ints, selector, to_dense
from redan.models.detector import NotLowerable
from redan.models.forms import DOUBLE, SINGLE, Dense, Forest, Form, Layer, Linear, Lowered
from redan.models.trees import Nodes

MOST_WEIGHTS = 2**27
_APART = ContextVar("apart", default=False)


def matrices_apart(lower: Callable[[], Lowered]) -> Lowered:
    """Lower a graph with each of its matrices as a layer of its own, and no scaler folded into one."""
    token = _APART.set(True)
    try:
        return lower()
    finally:
        _APART.reset(token)


@dataclass(frozen=True)
class Leaves:
    """Trees with several outputs: `values` is sparse, with a row a node and a column an output."""

    nodes: Nodes
    tree: Ints
    values: Any


@dataclass(frozen=True)
class Signal:
    """units = source @ weights + bias, where the source is the last of `layers`, or `leaves`, or the row.

    Affine steps are multiplied together as they come. `gross`, `gross_bias` and `roundings` keep what
    the library's rounding errors need, as in `Layer`. The matrices are sparse until a dense one is applied.
    """

    # The tensor's shape for a batch of `rows` rows. Flattened, it lists each row's units in turn.
    shape: tuple[int, ...]
    rows: int
    weights: Any
    bias: Floats
    gross: Any
    gross_bias: Floats
    # What a missing cell is read as, for each column of the row.
    fill: Floats
    # Whether it has passed through float32.
    single: bool
    roundings: int = 0
    layers: tuple[Layer, ...] = ()
    leaves: Leaves | None = None
    # Whether each unit is one cell, as it is or after one ONNX Scaler. Trees can split on those.
    cellwise: bool = False

    @classmethod
    def cells(cls, columns: Ints, width: int, shape: Sequence[int], single: bool) -> Self:
        """A graph's input, which holds these columns of the rows."""
        picks, zeros = selector(columns, width).astype(np.float64), np.zeros(len(columns))
        rows, fill = int(np.prod(shape)) // len(columns), np.full(width, np.nan)
        return cls(tuple(shape), rows, picks, zeros, picks, zeros, fill, single, cellwise=True)

    @property
    def units(self) -> int:
        return len(self.bias)

    @property
    def precision(self) -> float:
        return SINGLE if self.single else DOUBLE

    @property
    def reads(self) -> Bools:
        """The columns of the row that can affect it."""
        if self.leaves is not None:
            return np.ones(len(self.fill), bool)
        return (self.layers[0].sizes if self.layers else self.gross).sum(axis=1) > 0

    def restarted(self, units: int, **source: Any) -> Self:
        """The outputs of a new source, unchanged."""
        same, zeros = sparse.eye_array(units, format="csr"), np.zeros(units)
        fresh = {"weights": same, "gross": same, "bias": zeros, "gross_bias": zeros}
        return replace(self, **fresh, **source, roundings=0, cellwise=False, shape=(self.rows, units))

    def then(self, matrix: Any, shift: Any = 0.0, roundings: int = 0) -> Self:
        """units @ matrix + shift, for which the library takes `roundings` more than a plain sum."""
        if not sparse.issparse(matrix) or not sparse.issparse(self.weights):
            _affordable(self.weights.shape[0], matrix.shape[1])
        sizes = abs(matrix)
        # A layer's slack allows for one sum, over the non-zero cells. Further sums are counted here.
        terms = 0 if self._unmixed() else int((sizes > 0).sum(axis=0).max())
        return replace(
            self,
            shape=(self.rows, matrix.shape[1]),
            weights=self.weights @ matrix,
            bias=self.bias @ matrix + shift,
            gross=self.gross @ sizes,
            gross_bias=self.gross_bias @ sizes + np.abs(shift),
            roundings=self.roundings + terms + roundings + 2,
            cellwise=False,
        )

    def times(self, matrix: Floats) -> Self:
        """The product with one of the model's own matrices."""
        if not _APART.get():
            return self.then(matrix)
        same = (
            self._unmixed() and self.weights.shape[0] == self.units and (self.weights.diagonal() == 1).all()
        )
        return (self if same else self.activated("identity")).then(matrix).activated("identity")

    def _unmixed(self) -> bool:
        if not sparse.issparse(self.gross) or self.gross_bias.any():
            return False
        return all((self.gross > 0).sum(axis=axis).max() <= 1 for axis in (0, 1))

    def scaled(self, scale: Any = 1.0, shift: Any = 0.0, roundings: int = 0) -> Self:
        """Each unit times its scale, plus its shift."""
        diagonal = sparse.diags_array(
            np.broadcast_to(np.asarray(scale, np.float64), self.units), format="csr"
        )
        return replace(self.then(diagonal, shift, roundings), shape=self.shape)

    def take(self, units: Any, shape: Sequence[int] | None = None) -> Self:
        """These units, in this order."""
        units = np.asarray(units, np.int64)
        matrices = {"weights": self.weights[:, units], "gross": self.gross[:, units]}
        shape = (self.rows, len(units)) if shape is None else tuple(shape)
        return replace(
            self, shape=shape, bias=self.bias[units], gross_bias=self.gross_bias[units], **matrices
        )

    def layer(self, activation: Any = "identity", leak: float = 0.0) -> Layer:
        _affordable(*self.weights.shape)
        weights, gross = to_dense(self.weights), to_dense(self.gross)
        return Layer(weights, self.bias, activation, leak, gross, self.gross_bias, self.roundings)

    def activated(self, activation: str, leak: float = 0.0) -> Self:
        layers = (*self.layers, self.layer(activation, leak))
        return replace(self.restarted(self.units, layers=layers), shape=self.shape)

    def undone(self) -> Self:
        """What went into the last layer's activation."""
        last = self.layers[-1]
        return replace(
            self.restarted(len(last.bias), layers=self.layers[:-1]),
            weights=last.weights,
            bias=last.bias,
            gross=last.sizes,
            gross_bias=last.bias_sizes,
            roundings=last.roundings,
        )

    def form(self) -> Form:
        """Its one unit as a lowered form."""
        if self.leaves is not None:
            return self._forest(self.leaves)
        if self.layers:
            return Dense((*self.layers, self.layer()), self.precision)
        return Linear(self.layer(), self.precision)

    def _forest(self, leaves: Leaves) -> Forest:
        if self.layers:
            raise NotLowerable("the sums of its trees pass through further layers")
        value = leaves.values @ to_dense(self.weights)[:, 0]
        largest = np.zeros(len(leaves.nodes.roots))
        np.maximum.at(largest, leaves.tree, abs(leaves.values) @ to_dense(self.gross)[:, 0])
        roundings = np.count_nonzero(largest) + self.roundings + 8
        error = np.expm1(roundings * self.precision) * (largest.sum() + self.gross_bias[0])
        # A forest's own slack sees only the combined leaves, so the library's rounding is stated whole.
        return replace(leaves.nodes, value=value).forest(
            len(self.fill), self.bias[0], DOUBLE, error, largest > 0
        )


def _affordable(inputs: int, units: int) -> None:
    if inputs * units > MOST_WEIGHTS:
        raise NotLowerable(f"one of its layers would need {inputs:,} by {units:,} weights")


def joined(parts: Sequence[Signal]) -> Signal:
    """The units of all the parts, side by side."""
    if len(parts) == 1:
        return parts[0]
    if any(part.leaves is not parts[0].leaves for part in parts):
        raise NotLowerable("it combines trees with another model")
    fill, read = np.full(len(parts[0].fill), np.nan), np.zeros(len(parts[0].fill), bool)
    for part in parts:
        reads = part.reads
        if not np.array_equal(fill[read & reads], part.fill[read & reads], equal_nan=True):
            raise NotLowerable("it reads one column's missing cells in two ways")
        fill[reads], read = part.fill[reads], read | reads
    shared = 0
    while all(len(part.layers) > shared and part.layers[shared] is parts[0].layers[shared] for part in parts):
        shared += 1
    whole = _beside(parts, shared)
    singles = {part.single for part in parts}
    cellwise = len(singles) == 1 and all(part.cellwise for part in parts)
    return replace(whole, fill=fill, single=any(singles), cellwise=cellwise)


def _beside(parts: Sequence[Signal], shared: int) -> Signal:
    """Join parts that have only their first `shared` layers in common, by running their branches abreast."""
    depth = max(len(part.layers) for part in parts)
    if depth == shared:
        return _stacked(parts, sparse.hstack, parts[0].layers)
    last = next(part.layers[-1] for part in parts if len(part.layers) == depth)
    parts = [part if len(part.layers) == depth else _delayed(part, last) for part in parts]
    if any(
        (part.layers[-1].activation, part.layers[-1].leak) != (last.activation, last.leak) for part in parts
    ):
        raise NotLowerable("its branches use different activations")
    before = _beside([part.undone() for part in parts], shared)
    return _stacked(parts, sparse.block_diag, before.activated(last.activation, last.leak).layers)


def _delayed(part: Signal, like: Layer) -> Signal:
    """The same units, one layer later: z = (relu(z) - relu(-z)) / (1 + leak)."""
    if like.activation != "relu":
        raise NotLowerable(f"it has a branch that skips a {like.activation} layer")
    same = sparse.eye_array(part.units)
    both = part.then(sparse.hstack([same, -same], format="csr")).activated("relu", like.leak)
    return both.then(sparse.vstack([same, -same], format="csr") / (1 + like.leak))


def _stacked(parts: Sequence[Signal], stack: Callable[..., Any], layers: tuple[Layer, ...]) -> Signal:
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
