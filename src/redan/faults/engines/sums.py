"""Margins that are weighted sums of the parameters: a flip moves each row by its step times one cell."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from redan.core import jit
from redan.core.arrays import Floats, Ints, Matrix, to_csr
from redan.faults.engines.base import Changes, Effects, Pass, Stakes, Tensor


class Cells:
    """A matrix, and its non-zero cells row by row for the kernels."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix

    @classmethod
    def fastest(cls, matrix: Matrix) -> "Cells":
        """Held sparse or dense, whichever multiplies faster."""
        thin = sparse.issparse(matrix) or np.count_nonzero(matrix) < matrix.size / 4
        return cls(to_csr(matrix) if thin else np.ascontiguousarray(matrix, np.float64))

    @cached_property
    def arrays(self) -> tuple[Any, ...]:
        """Each row's start, the cells' columns and values, and each row's largest size."""
        if sparse.issparse(self.matrix):
            starts, columns, cells = self.matrix.indptr, self.matrix.indices, self.matrix.data
        else:
            starts, columns, cells = _packed(np.ascontiguousarray(self.matrix))
        starts = starts.astype(np.int64)
        return starts, columns.astype(np.int32, copy=False), cells, _largest(starts, cells)

    @cached_property
    def largest(self) -> Floats:
        return self.arrays[3] if sparse.issparse(self.matrix) else np.abs(self.matrix).max(axis=1)

    def effects(self, step: Floats, gap: Floats, worth: Ints, pull: Floats) -> Effects:
        """`step` is columns by candidates, and a row is flagged where its `gap` is positive."""
        across = np.ascontiguousarray(step.T)
        turned, gradient = np.zeros(across.shape, np.int64), np.zeros(len(step))
        rows, reach = (self.largest, gap, worth, pull), np.abs(across).max(axis=1)
        if sparse.issparse(self.matrix):
            _turn_sparse(self.arrays[:3], rows, across, reach, turned, gradient)
        else:
            _turn_dense(np.ascontiguousarray(self.matrix), rows, across, reach, turned, gradient)
        return Effects(turned.T, step * gradient[:, None])


class Sums:
    """The margin is the largest of `sign * cells @ weights + bias`. Most models have one such piece.

    The tensor holds the weights of one piece in any shape, or is columns by pieces.
    """

    def __init__(self, tensor: Tensor, cells: Cells, bias: Floats, sign: float, column: str) -> None:
        self.tensors, self.cells, self.bias, self.sign, self.column = (tensor,), cells, bias, sign, column

    def run(self, values: Sequence[Floats], near: Pass | None = None) -> Pass:
        pieces = self.cells.matrix @ (self.sign * values[0].reshape(-1, len(self.bias))) + self.bias
        return Pass(values, pieces.max(axis=1), pieces)

    def scan(self, now: Pass, at: int, changes: Changes, stakes: Stakes) -> Effects:
        gaps, effects, count = now.kept - stakes.cut[:, None], Effects.none(changes), len(self.bias)
        flagging, top = (gaps > 0).sum(axis=1), gaps.argmax(axis=1)
        for piece in range(count):
            # While another piece flags a row, this one has no say.
            worth = stakes.worth * (flagging == (gaps[:, piece] > 0))
            step, gap = self.sign * changes.step[piece::count], gaps[:, piece].copy()
            own = self.cells.effects(step, gap, worth, stakes.pull * (top == piece))
            effects.turned[piece::count], effects.drift[piece::count] = own.turned, own.drift
        return effects

    def place(self, at: int, index: int) -> dict[str, int]:
        column, piece = divmod(index, len(self.bias))
        return {self.column: column} | ({"piece": piece} if len(self.bias) > 1 else {})


@jit.kernel
def _packed(matrix: Floats) -> tuple[Ints, Ints, Floats]:
    starts, count = np.zeros(len(matrix) + 1, np.int64), 0
    columns, cells = np.empty(matrix.size + 1, np.int32), np.empty(matrix.size + 1)
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            columns[count], cells[count] = column, matrix[row, column]
            count += matrix[row, column] != 0
        starts[row + 1] = count
    return starts, columns[:count], cells[:count]


@jit.kernel
def _largest(starts: Ints, cells: Floats) -> Floats:
    largest = np.zeros(len(starts) - 1)
    for row in range(len(largest)):
        for k in range(starts[row], starts[row + 1]):
            largest[row] = max(largest[row], abs(cells[k]))
    return largest


@jit.kernel
def _turn_sparse(matrix: Any, rows: Any, step: Floats, reach: Floats, turned: Ints, gradient: Floats) -> None:
    starts, columns, cells = matrix
    largest, gap, worth, pull = rows
    for row in range(len(gap)):
        own, prize = gap[row], worth[row]
        for k in range(starts[row], starts[row + 1] if pull[row] else 0):
            gradient[columns[k]] += pull[row] * cells[k]
        for bit in range(len(step) if prize else 0):
            if reach[bit] * largest[row] >= abs(own):
                for k in range(starts[row], starts[row + 1]):
                    turned[bit, columns[k]] += prize * (
                        (own + step[bit, columns[k]] * cells[k] > 0) != (own > 0)
                    )


@jit.kernel
def _turn_dense(
    cells: Floats, rows: Any, step: Floats, reach: Floats, turned: Ints, gradient: Floats
) -> None:
    largest, gap, worth, pull = rows
    for row in range(len(gap)):
        own, prize, weight = gap[row], worth[row], pull[row]
        for column in range(len(gradient) if weight else 0):
            gradient[column] += weight * cells[row, column]
        for bit in range(len(step) if prize else 0):
            if reach[bit] * largest[row] >= abs(own):
                for column in range(len(gradient)):
                    crosses = (own + step[bit, column] * cells[row, column] > 0) != (own > 0)
                    turned[bit, column] += prize if crosses else 0
