"""Feed-forward networks. A flip changes one unit, and only rows near the threshold need following."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.faults.engines.base import Changes, Effects, Pass, Stakes, Tensor, shared
from redan.faults.engines.sums import Cells
from redan.models.forms import Layer

_KINDS = {"identity": 0, "relu": 1, "tanh": 2, "sigmoid": 3}


@dataclass(frozen=True)
class Stage:
    """One stored matrix W between fixed steps: after(before(x) @ W).

    `before` is affine. `after` brings the bias and the activation, and has at most one weight in a row: it
    is batch normalisation, a change of sign, or the difference of two logits. Without weights of its own
    (`plain`), it passes each unit on as it is.
    """

    tensor: Tensor
    # Whether the tensor is units by inputs.
    turned: bool
    after: Layer
    plain: bool = True
    before: Layer | None = None

    def matrix(self, values: Floats) -> Floats:
        return values.T if self.turned else values

    def inputs(self, x: Any) -> Any:
        return x if self.before is None else x @ self.before.weights + self.before.bias

    def fused(self, values: Floats) -> Floats:
        """The weights from the stage's inputs to its units."""
        matrix = self.matrix(values) if self.before is None else self.before.weights @ self.matrix(values)
        return matrix if self.plain else matrix @ self.after.weights

    def targets(self) -> tuple[Ints, Floats]:
        """For each column of W, the unit that it feeds, and by what factor."""
        if self.plain:
            return np.arange(len(self.after.bias)), np.ones(len(self.after.bias))
        return np.abs(self.after.weights).argmax(axis=1), self.after.weights.sum(axis=1)


class Network:
    def __init__(self, stages: Sequence[Stage], X: Any, column: str) -> None:
        self.cells, self.column = Cells.fastest(stages[0].inputs(X)), column
        self.stages = [replace(stages[0], before=None), *stages[1:]]
        self.tensors = tuple(stage.tensor for stage in stages)

    def run(self, values: Sequence[Floats], near: Pass | None = None) -> Pass:
        same = [*shared(values, near), False].index(False)
        # For each stage: what W is multiplied by, and the sums before the activation.
        kept = list(near.kept[:same]) if near else []
        for at in range(same, len(values)):
            stage = self.stages[at]
            if near and at == same:
                cells = near.kept[at][0]
            else:
                cells = (
                    Cells(stage.inputs(self.stages[at - 1].after.activate(kept[-1][1]))) if at else self.cells
                )
            sums = cells.matrix @ stage.matrix(values[at])
            sums = sums if stage.plain else sums @ stage.after.weights
            sums += stage.after.bias
            kept.append((cells, sums))
        return Pass(values, kept[-1][1][:, 0], kept)

    def scan(self, now: Pass, at: int, changes: Changes, stakes: Stakes) -> Effects:
        stage, cells = self.stages[at], now.kept[at][0]
        unit, gain = stage.targets()
        order = (0, 1, 2) if stage.turned else (1, 0, 2)
        step = changes.step.reshape(*stage.tensor.values.shape, -1).transpose(order)
        step = np.multiply(step, gain[:, None, None], order="C")
        gap = now.margin - stakes.cut
        later = [
            own.fused(values) for own, values in list(zip(self.stages, now.values, strict=True))[at + 1 :]
        ]
        if later:
            turned = np.zeros(step.shape, np.int64)
            self._follow(now, at, later, step, stakes, turned)
        else:
            turned = np.array([cells.effects(own, gap, stakes.worth, stakes.pull).turned for own in step])
        rows = np.flatnonzero(stakes.pull)
        back = stakes.pull[rows, None]
        for k in range(len(later) - 1, -1, -1):
            back = (back @ later[k].T) * _slope(self.stages[at + k].after, now.kept[at + k][1][rows])
        drift = step * (back[:, unit].T @ cells.matrix[rows])[:, :, None]
        shape = changes.step.shape
        return Effects(turned.transpose(order).reshape(shape), drift.transpose(order).reshape(shape))

    def _follow(
        self, now: Pass, at: int, later: list[Floats], step: Floats, stakes: Stakes, turned: Ints
    ) -> None:
        # How fast the margin can rise, and fall, as a unit's output rises. Activations have slopes in [0, 1].
        rise, fall = np.ones(1), np.zeros(1)
        for weights in reversed(later):
            up, down = np.maximum(weights, 0), np.maximum(-weights, 0)
            rise, fall = up @ rise + down @ fall, up @ fall + down @ rise
        layers = [stage.after for stage in self.stages[at:]]
        # Each further layer stands units by inputs, and then has its bias.
        tail = [np.empty(0)]
        for stage, values, weights in list(
            zip(self.stages[at + 1 :], now.values[at + 1 :], later, strict=True)
        )[1:]:
            shift = stage.inputs(np.zeros(len(weights))) @ stage.matrix(values)
            tail += [
                weights.T.ravel(),
                stage.after.bias + (shift if stage.plain else shift @ stage.after.weights),
            ]
        unit, (cells, sums) = self.stages[at].targets()[0], now.kept[at]
        _hidden(
            cells.arrays,
            step,
            np.abs(step).max(axis=2),
            unit,
            (sums, now.kept[at + 1][1], np.ascontiguousarray(later[0]), np.concatenate(tail)),
            np.array([len(layer.bias) for layer in layers]),
            np.array([_KINDS[layer.activation] for layer in layers]),
            np.array([layer.leak for layer in layers], np.float64),
            np.array([rise, fall]),
            np.array([now.margin - stakes.cut, stakes.cut]),
            stakes.worth,
            turned,
        )

    def place(self, at: int, index: int) -> dict[str, int]:
        first, second = divmod(index, self.tensors[at].values.shape[1])
        source, unit = (second, first) if self.stages[at].turned else (first, second)
        return {"input" if at else self.column: source, "unit": unit}


def _slope(layer: Layer, z: Floats) -> Any:
    if layer.activation in ("identity", "relu"):
        return 1.0 if layer.activation == "identity" else np.where(z > 0, 1.0, layer.leak)
    h = layer.activate(z)
    return 1 - h * h if layer.activation == "tanh" else h * (1 - h)


@jit.kernel(inline=True)
def _activate(z: float, kind: int, leak: float) -> float:
    if kind <= 1:
        return z if kind == 0 else max(z, leak * z)
    return np.tanh(z) if kind == 2 else 0.5 + 0.5 * np.tanh(z / 2)


# Reordering a sum changes only its rounding, and lets it use vector instructions.
@jit.kernel(fastmath={"reassoc", "contract"})
def _margin(work: Floats, tail: Floats, sizes: Ints, kinds: Ints, leaks: Floats) -> float:
    """Finish a row whose sums in the next layer stand in `work[0]`."""
    start = 0
    for layer in range(1, len(sizes) - 1):
        inputs, units, side = sizes[layer], sizes[layer + 1], (layer + 1) % 2
        kind, leak, own = kinds[layer], leaks[layer], work[side]
        if kind == 1:
            for k in range(inputs):
                own[k] = own[k] if own[k] > 0 else leak * own[k]
        elif kind > 1:
            for k in range(inputs):
                own[k] = _activate(own[k], kind, leak)
        for unit in range(units):
            total, weights = tail[start + inputs * units + unit], tail[start + unit * inputs :]
            for k in range(inputs):
                total += own[k] * weights[k]
            work[1 - side, unit] = total
        start += (inputs + 1) * units
    return work[len(sizes) % 2, 0]


@jit.kernel
def _hidden(
    inputs: Any,
    step: Floats,
    reach: Floats,
    units: Ints,
    net: Any,
    sizes: Ints,
    kinds: Ints,
    leaks: Floats,
    slopes: Floats,
    rows: Floats,
    worth: Ints,
    turned: Ints,
) -> None:
    """Add each row's worth to the candidates (columns of W by inputs by bits) that turn its verdict."""
    starts, columns, cells, largest = inputs
    sums, following, onward, tail = net
    bits, kind, leak, widest = step.shape[2], kinds[0], leaks[0], 1
    for size in sizes:
        widest = max(widest, size)
    work, most = np.empty((2, widest)), np.zeros(len(units))
    for own in range(len(units)):
        for size in reach[own]:
            most[own] = max(most[own], size)
    # On 0/1 rows in int8, a unit moves by one of two amounts for each bit. Each is followed once.
    asked, answer = np.zeros(2 * bits), np.zeros(2 * bits, np.int64)
    for first in range(0, len(worth), 128):
        for own in range(len(units)):
            unit = units[own]
            for row in range(first, min(first + 128, len(worth))):
                flagged, room, z = rows[0, row] > 0, abs(rows[0, row]), sums[row, unit]
                up, down = slopes[int(flagged), unit], slopes[1 - int(flagged), unit]
                # Moves of the sum strictly between `low` and `high` cannot turn the verdict.
                high, low = room / (up + 1e-300), -room / (down + 1e-300)
                if kind == 1 and leak == 0:
                    high, low = high + max(-z, 0.0), -np.inf if z + low < 0 else low
                safe = min(high, -low)
                if worth[row] == 0 or most[own] * largest[row] < safe:
                    continue
                h = _activate(z, kind, leak)
                for slot in range(2 * bits):
                    asked[slot] = 0.0
                for k in range(starts[row], starts[row + 1]):
                    column, cell = columns[k], cells[k]
                    if reach[own, column] * abs(cell) < safe:
                        continue
                    for bit in range(bits):
                        move = step[own, column, bit] * cell
                        if low < move < high or move == 0:
                            continue
                        change, slot = _activate(z + move, kind, leak) - h, 2 * bit + (move > 0)
                        if change == 0:
                            continue
                        if asked[slot] != change:
                            for v in range(sizes[1]):
                                work[0, v] = following[row, v] + change * onward[unit, v]
                            margin = (
                                _margin(work, tail, sizes, kinds, leaks) if len(sizes) > 2 else work[0, 0]
                            )
                            asked[slot], answer[slot] = change, (margin > rows[1, row]) != flagged
                        turned[own, column, bit] += worth[row] * answer[slot]
