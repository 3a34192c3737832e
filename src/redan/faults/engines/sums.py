"""Margins that are weighted sums of the parameters: a flip moves each row by its step times one cell."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numba import njit
from scipy import sparse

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
        return cls(to_csr(matrix) if thin else np.asarray(matrix, np.float64))

    @cached_property
    def arrays(self) -> tuple[Any, ...]:
        """Each row's start, the cells' columns and values, and each row's largest size."""
        if sparse.issparse(self.matrix):
            starts, columns, cells = self.matrix.indptr, self.matrix.indices, self.matrix.data
        else:
            starts, columns, cells = _packed(np.ascontiguousarray(self.matrix))
        starts = starts.astype(np.int64)
        return starts, columns.astype(np.int32, copy=False), cells, _largest(starts, cells)

    def gradient(self, pull: Floats) -> Floats:
        rows = np.flatnonzero(pull)
        return pull[rows] @ self.matrix[rows]

    def effects(self, step: Floats, gap: Floats, worth: Ints, pull: Floats) -> Effects:
        """`step` is columns by candidates, and a row is flagged where its `gap` is positive."""
        step = np.ascontiguousarray(step)
        turned = np.zeros(step.shape, np.int64)
        _turn(*self.arrays, step, np.abs(step).max(axis=1), gap, worth, turned)
        return Effects(turned, step * self.gradient(pull)[:, None])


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


@njit(cache=True, nogil=True)
def _packed(matrix: Floats) -> tuple[Ints, Ints, Floats]:
    starts, count = np.zeros(len(matrix) + 1, np.int64), 0
    columns, cells = np.empty(matrix.size + 1, np.int32), np.empty(matrix.size + 1)
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            columns[count], cells[count] = column, matrix[row, column]
            count += matrix[row, column] != 0
        starts[row + 1] = count
    return starts, columns[:count], cells[:count]


@njit(cache=True, nogil=True)
def _largest(starts: Ints, cells: Floats) -> Floats:
    largest = np.zeros(len(starts) - 1)
    for row in range(len(largest)):
        for k in range(starts[row], starts[row + 1]):
            largest[row] = max(largest[row], abs(cells[k]))
    return largest


@njit(cache=True, nogil=True)
def _turn(
    starts: Ints,
    columns: Ints,
    cells: Floats,
    largest: Floats,
    step: Floats,
    reach: Floats,
    gap: Floats,
    worth: Ints,
    turned: Ints,
) -> None:
    most = 0.0
    for size in reach:
        most = max(most, size)
    for row in range(len(gap)):
        own, prize = gap[row], worth[row]
        if prize == 0 or most * largest[row] < abs(own):
            continue
        for k in range(starts[row], starts[row + 1]):
            column, cell = columns[k], cells[k]
            if reach[column] * abs(cell) >= abs(own):
                for bit in range(step.shape[1]):
                    turned[column, bit] += prize * ((own + step[column, bit] * cell > 0) != (own > 0))
