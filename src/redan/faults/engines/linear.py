"""Bit faults in a margin that is linear in the parameters: a flip moves a row by its step times one cell."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from redan.core import jit
from redan.core.arrays import Floats, Ints, Matrix, to_csr
from redan.faults.engines.base import Changes, Effects, ForwardPass, Objective, Tensor

# Each row's start, and the columns and values of the cells that are not 0.
Csr = tuple[Ints, Ints, Floats]
# For each row: its largest absolute cell, its margin less its cutoff, its payoff and its grad.
_Rows = tuple[Floats, Floats, Ints, Floats]


class InputMatrix:
    """The matrix that a tensor multiplies, with what the kernels need of it."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix

    @classmethod
    def of(cls, matrix: Matrix) -> "InputMatrix":
        """Held sparse or dense, whichever multiplies faster."""
        is_sparse = sparse.issparse(matrix) or np.count_nonzero(matrix) < matrix.size / 4
        return cls(to_csr(matrix) if is_sparse else np.ascontiguousarray(matrix, np.float64))

    @cached_property
    def csr(self) -> Csr:
        if not sparse.issparse(self.matrix):
            return _to_csr(np.ascontiguousarray(self.matrix))
        matrix = self.matrix
        return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), matrix.data

    @cached_property
    def largest(self) -> Floats:
        """Each row's largest absolute cell."""
        return _row_maxima(self.csr) if sparse.issparse(self.matrix) else np.abs(self.matrix).max(axis=1)

    def effects(self, step: Floats, gap: Floats, payoff: Ints, grad: Floats) -> Effects:
        """`step` is columns by bits, and a row is flagged where its `gap` is positive."""
        by_bit = np.ascontiguousarray(step.T)
        totals = np.zeros(by_bit.shape, np.int64)
        rows = (self.largest, gap, payoff, grad)
        max_step = np.abs(by_bit).max(axis=1)
        if sparse.issparse(self.matrix):
            gradient = _scan_sparse(self.csr, rows, by_bit, max_step, totals)
        else:
            gradient = _scan_dense(np.ascontiguousarray(self.matrix), rows, by_bit, max_step, totals)
        return Effects(totals.T, step * gradient[:, None])


class LinearEngine:
    """The margin is the largest of `sign * cells @ weights + bias`. Most models have one such piece.

    The tensor holds the weights of one piece in any shape, or is columns by pieces.
    """

    def __init__(self, tensor: Tensor, cells: InputMatrix, bias: Floats, sign: float, column: str) -> None:
        self.tensors = (tensor,)
        self.cells, self.bias, self.sign, self.column = cells, bias, sign, column

    def run(self, values: Sequence[Floats], previous: ForwardPass | None = None) -> ForwardPass:
        pieces = self.cells.matrix @ (self.sign * values[0].reshape(-1, len(self.bias))) + self.bias
        return ForwardPass(values, pieces.max(axis=1), pieces)

    def scan(self, forward: ForwardPass, tensor_id: int, changes: Changes, objective: Objective) -> Effects:
        gaps = forward.cache - objective.cutoff[:, None]
        effects = Effects.none(changes)
        pieces = len(self.bias)
        flagging, top = (gaps > 0).sum(axis=1), gaps.argmax(axis=1)
        for piece in range(pieces):
            # While another piece flags a row, this one has no say.
            payoff = objective.payoff * (flagging == (gaps[:, piece] > 0))
            step = self.sign * changes.step[piece::pieces]
            found = self.cells.effects(step, gaps[:, piece].copy(), payoff, objective.grad * (top == piece))
            effects.totals[piece::pieces], effects.soft_gain[piece::pieces] = found.totals, found.soft_gain
        return effects

    def place(self, tensor_id: int, index: int) -> dict[str, int]:
        column, piece = divmod(index, len(self.bias))
        return {self.column: column} | ({"piece": piece} if len(self.bias) > 1 else {})


@jit.kernel
def _to_csr(matrix: Floats) -> Csr:
    """Faster than SciPy's conversion, since it has no branch: a 0 is written, and then overwritten."""
    starts = np.zeros(len(matrix) + 1, np.int64)
    count = 0
    columns, cells = np.empty(matrix.size + 1, np.int32), np.empty(matrix.size + 1)
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            columns[count], cells[count] = column, matrix[row, column]
            count += matrix[row, column] != 0
        starts[row + 1] = count
    return starts, columns[:count], cells[:count]


@jit.kernel
def _row_maxima(csr: Csr) -> Floats:
    starts, _, cells = csr
    largest = np.zeros(len(starts) - 1)
    for row in range(len(largest)):
        for k in range(starts[row], starts[row + 1]):
            largest[row] = max(largest[row], abs(cells[k]))
    return largest


@jit.kernel
def _scan_sparse(csr: Csr, rows: _Rows, step: Floats, max_step: Floats, totals: Ints) -> Floats:
    """Add each row's payoff to the candidates that change its verdict. Returns grad @ cells.

    No flip of a bit moves a row by more than that bit's `max_step` times the row's largest cell.
    """
    starts, columns, cells = csr
    largest, gaps, payoffs, grads = rows
    gradient = np.zeros(step.shape[1])
    for row in range(len(gaps)):
        gap, payoff = gaps[row], payoffs[row]
        for k in range(starts[row], starts[row + 1] if grads[row] else 0):
            gradient[columns[k]] += grads[row] * cells[k]
        for bit in range(len(step) if payoff else 0):
            if max_step[bit] * largest[row] >= abs(gap):
                for k in range(starts[row], starts[row + 1]):
                    crosses = (gap + step[bit, columns[k]] * cells[k] > 0) != (gap > 0)
                    totals[bit, columns[k]] += payoff * crosses
    return gradient


@jit.kernel
def _scan_dense(cells: Floats, rows: _Rows, step: Floats, max_step: Floats, totals: Ints) -> Floats:
    """As `_scan_sparse`, in loops that use vector instructions."""
    largest, gaps, payoffs, grads = rows
    gradient = np.zeros(step.shape[1])
    for row in range(len(gaps)):
        gap, payoff, grad = gaps[row], payoffs[row], grads[row]
        for column in range(len(gradient) if grad else 0):
            gradient[column] += grad * cells[row, column]
        for bit in range(len(step) if payoff else 0):
            if max_step[bit] * largest[row] >= abs(gap):
                for column in range(len(gradient)):
                    crosses = (gap + step[bit, column] * cells[row, column] > 0) != (gap > 0)
                    totals[bit, column] += payoff if crosses else 0
    return gradient
