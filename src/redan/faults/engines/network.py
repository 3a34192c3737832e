"""Bit faults in feed-forward networks: a flip changes one unit, and Lipschitz bounds rule out most rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints, Matrix
from redan.faults.engines.base import Changes, Effects, ForwardPass, Objective, Tensor, unchanged_tensors
from redan.faults.engines.linear import Csr, InputMatrix
from redan.models.forms import Layer
from redan.models.forms.backprop import through_activation

_IDENTITY, _RELU, _TANH, _SIGMOID = range(4)
_ACTIVATIONS = {"identity": _IDENTITY, "relu": _RELU, "tanh": _TANH, "sigmoid": _SIGMOID}
# Rows whose sums stay in the processor's cache while every unit is tried on them.
_BLOCK = 128
# The flipped layer and those above it: their sizes, activations and leaks. Then, from the third on and in one
# flat array, each one's weights (units by inputs) and bias.
_Layers = tuple[Ints, Ints, Floats, Floats]


@dataclass(frozen=True)
class StoredLayer:
    """One stored matrix W between fixed steps: after(before(x) @ W).

    `before` is affine. `after` brings the bias and the activation, and has at most one weight in a row: it
    is batch normalisation, a change of sign, or the difference of two logits. Its weights apply only
    where it is `rescaled`.
    """

    tensor: Tensor
    after: Layer
    # Whether the tensor is units by inputs.
    transposed: bool = False
    rescaled: bool = False
    before: Layer | None = None

    def matrix(self, values: Floats) -> Floats:
        return values.T if self.transposed else values

    def inputs(self, x: Matrix) -> Matrix:
        return x if self.before is None else x @ self.before.weights + self.before.bias

    def rescale(self, sums: Floats) -> Floats:
        return sums @ self.after.weights if self.rescaled else sums

    def fused(self, values: Floats) -> Floats:
        """The weights from the layer's inputs to its units."""
        matrix = self.matrix(values) if self.before is None else self.before.weights @ self.matrix(values)
        return self.rescale(matrix)

    def targets(self) -> tuple[Ints, Floats]:
        """For each column of W, the unit that it feeds, and by what factor."""
        if not self.rescaled:
            return np.arange(len(self.after.bias)), np.ones(len(self.after.bias))
        return np.abs(self.after.weights).argmax(axis=1), self.after.weights.sum(axis=1)


class NetworkEngine:
    def __init__(self, layers: Sequence[StoredLayer], X: Matrix, column: str) -> None:
        self.cells = InputMatrix.of(layers[0].inputs(X))
        self.layers = [replace(layers[0], before=None), *layers[1:]]
        self.tensors = tuple(layer.tensor for layer in layers)
        self.column = column

    def run(self, values: Sequence[Floats], previous: ForwardPass | None = None) -> ForwardPass:
        """For each layer, the cache holds what W multiplies, and the sums before the activation."""
        first_changed = [*unchanged_tensors(values, previous), False].index(False)
        cache = list(previous.cache[:first_changed]) if previous else []
        for k, layer in enumerate(self.layers[first_changed:], first_changed):
            if k == 0:
                cells = self.cells
            elif previous and k == first_changed:
                cells = previous.cache[k][0]
            else:
                cells = InputMatrix(layer.inputs(self.layers[k - 1].after.activate(cache[-1][1])))
            sums = layer.rescale(cells.matrix @ layer.matrix(values[k]))
            sums += layer.after.bias
            cache.append((cells, sums))
        return ForwardPass(values, cache[-1][1][:, 0], cache)

    def scan(self, forward: ForwardPass, tensor_id: int, changes: Changes, objective: Objective) -> Effects:
        layer, cells = self.layers[tensor_id], forward.cache[tensor_id][0]
        unit, factor = layer.targets()
        # The work is done in the order: columns of W, inputs, bits.
        order = (0, 1, 2) if layer.transposed else (1, 0, 2)
        step = changes.step.reshape(*layer.tensor.values.shape, -1).transpose(order)
        step = np.multiply(step, factor[:, None, None], order="C")
        above = [self.layers[k].fused(forward.values[k]) for k in range(tensor_id + 1, len(self.layers))]
        gap = forward.margin - objective.cutoff
        if above:
            totals = _scan_hidden(
                (cells.csr, cells.largest),
                (step, np.abs(step).max(axis=2), unit),
                (
                    forward.cache[tensor_id][1],
                    forward.cache[tensor_id + 1][1],
                    np.ascontiguousarray(above[0]),
                ),
                self._packed(forward, tensor_id, above),
                _lipschitz_bounds(above),
                (gap, objective.cutoff, objective.payoff),
            )
        else:
            totals = np.array(
                [cells.effects(part, gap, objective.payoff, objective.grad).totals for part in step]
            )
        rows = np.flatnonzero(objective.grad)
        grad = objective.grad[rows, None]
        for k, weights in reversed(list(enumerate(above, tensor_id))):
            after = self.layers[k].after
            grad = through_activation(after, after.activate(forward.cache[k][1][rows]), grad @ weights.T)
        soft_gain = step * (grad[:, unit].T @ cells.matrix[rows])[:, :, None]
        return Effects(*(part.transpose(order).reshape(changes.step.shape) for part in (totals, soft_gain)))

    def _packed(self, forward: ForwardPass, tensor_id: int, above: list[Floats]) -> _Layers:
        flat = [np.empty(0)]
        for k, weights in enumerate(above[1:], tensor_id + 2):
            layer = self.layers[k]
            shift = layer.inputs(np.zeros(len(weights))) @ layer.matrix(forward.values[k])
            flat += [weights.T.ravel(), layer.after.bias + layer.rescale(shift)]
        layers = [layer.after for layer in self.layers[tensor_id:]]
        sizes = np.array([len(layer.bias) for layer in layers])
        kinds = np.array([_ACTIVATIONS[str(layer.activation)] for layer in layers])
        return sizes, kinds, np.array([layer.leak for layer in layers], np.float64), np.concatenate(flat)

    def place(self, tensor_id: int, index: int) -> dict[str, int]:
        first, second = divmod(index, self.tensors[tensor_id].values.shape[1])
        source, unit = (second, first) if self.layers[tensor_id].transposed else (first, second)
        return {"input" if tensor_id else self.column: source, "unit": unit}


def _lipschitz_bounds(above: Sequence[Floats]) -> Floats:
    """How fast the margin can rise, and fall, as each unit's sum rises. Activations have slopes in [0, 1]."""
    rise, fall = np.ones(1), np.zeros(1)
    for weights in reversed(above):
        up, down = np.maximum(weights, 0), np.maximum(-weights, 0)
        rise, fall = up @ rise + down @ fall, up @ fall + down @ rise
    return np.array([rise, fall])


@jit.kernel(inline=True)
def _activate(z: float, kind: int, leak: float) -> float:
    if kind <= _RELU:
        return z if kind == _IDENTITY else max(z, leak * z)
    return np.tanh(z) if kind == _TANH else 0.5 + 0.5 * np.tanh(z / 2)


# Reordering a sum changes only its rounding, and lets it use vector instructions.
@jit.kernel(fastmath={"reassoc", "contract"})
def _finish(work: Floats, flat: Floats, sizes: Ints, kinds: Ints, leaks: Floats) -> float:
    """Finish a row from its sums in the next layer, in `work[0]`. Layers use the two buffers in turn."""
    start = 0
    for layer in range(1, len(sizes) - 1):
        inputs, units, side = sizes[layer], sizes[layer + 1], (layer + 1) % 2
        kind, leak, x = kinds[layer], leaks[layer], work[side]
        if kind == _RELU:
            for k in range(inputs):
                x[k] = x[k] if x[k] > 0 else leak * x[k]
        elif kind != _IDENTITY:
            for k in range(inputs):
                x[k] = _activate(x[k], kind, leak)
        for unit in range(units):
            total, weights = flat[start + inputs * units + unit], flat[start + unit * inputs :]
            for k in range(inputs):
                total += x[k] * weights[k]
            work[1 - side, unit] = total
        start += (inputs + 1) * units
    return work[len(sizes) % 2, 0]


@jit.kernel
def _scan_hidden(
    inputs: tuple[Csr, Floats],
    candidates: tuple[Floats, Floats, Ints],
    state: tuple[Floats, Floats, Floats],
    layers: _Layers,
    slopes: Floats,
    objective: tuple[Floats, Floats, Ints],
) -> Ints:
    """Each candidate's total payoff. A row is evaluated only if `slopes` let the flip reach its cutoff."""
    (starts, columns, cells), largest = inputs
    step, max_step, units = candidates
    sums, next_sums, next_weights = state
    sizes, kinds, leaks, flat = layers
    gaps, cutoffs, payoffs = objective
    bits, kind, leak = step.shape[2], kinds[0], leaks[0]
    totals = np.zeros(step.shape, np.int64)
    work = np.empty((2, sizes.max()))
    unit_max_step = np.array([steps.max() for steps in max_step])
    # On 0/1 rows in int8, a unit moves by one of two amounts for each bit. Each is evaluated once.
    last_change, crosses = np.zeros(2 * bits), np.zeros(2 * bits, np.int64)
    for first in range(0, len(gaps), _BLOCK):
        for w, unit in enumerate(units):
            for row in range(first, min(first + _BLOCK, len(gaps))):
                flagged, distance, z = gaps[row] > 0, abs(gaps[row]), sums[row, unit]
                up, down = slopes[int(flagged), unit], slopes[1 - int(flagged), unit]
                # Moves of the sum strictly between `low` and `high` cannot change the verdict.
                high, low = distance / (up + 1e-300), -distance / (down + 1e-300)
                if kind == _RELU and leak == 0:
                    high, low = high + max(-z, 0.0), -np.inf if z + low < 0 else low
                safe = min(high, -low)
                if payoffs[row] == 0 or unit_max_step[w] * largest[row] < safe:
                    continue
                output = _activate(z, kind, leak)
                for slot in range(2 * bits):
                    last_change[slot] = 0.0
                for k in range(starts[row], starts[row + 1]):
                    column, cell = columns[k], cells[k]
                    if max_step[w, column] * abs(cell) < safe:
                        continue
                    for bit in range(bits):
                        move = step[w, column, bit] * cell
                        if low < move < high or move == 0:
                            continue
                        change = _activate(z + move, kind, leak) - output
                        if change == 0:
                            continue
                        slot = 2 * bit + (move > 0)
                        if last_change[slot] != change:
                            for v in range(sizes[1]):
                                work[0, v] = next_sums[row, v] + change * next_weights[unit, v]
                            margin = (
                                _finish(work, flat, sizes, kinds, leaks) if len(sizes) > 2 else work[0, 0]
                            )
                            last_change[slot], crosses[slot] = change, (margin > cutoffs[row]) != flagged
                        totals[w, column, bit] += payoffs[row] * crosses[slot]
    return totals
