"""A long short-term memory network (LSTM) that reads a row's cells one step after another."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, blocks, moved_columns, take_columns, to_dense

# Rows that run side by side. Their gates stay in the processor's cache.
_BATCH = 256
# Far above what two float64 implementations differ by, and far below any mistake of conversion.
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Lstm:
    """One LSTM layer as PyTorch defines it. The margin is its last hidden state @ head + head_bias.

    The input of step t is row[columns[t]] * scale[t] + shift[t], a column -1 reading as 0. The gates are
    input @ inputs + hidden @ recurrent + bias, in the order input, forget, cell, output.
    """

    # Inputs of one step by gates, and hidden units by gates. There are four gates for each unit.
    inputs: Floats
    recurrent: Floats
    bias: Floats
    head: Floats
    head_bias: float
    # Each is steps by inputs of one step.
    columns: Ints
    scale: Floats
    shift: Floats
    width: int

    def __post_init__(self) -> None:
        units = self.head.size
        cells = self.columns.shape
        arrays = (self.inputs, self.recurrent, self.bias, self.head, self.scale, self.shift)
        shapes = [(*cells[1:], 4 * units), (units, 4 * units), (4 * units,), (units,), cells, cells]
        if len(cells) != 2 or not (units and self.columns.size) or [a.shape for a in arrays] != shapes:
            raise ValueError("an LSTM's arrays do not fit together")
        if not all(np.isfinite(array).all() for array in arrays):
            raise ValueError("an LSTM has a weight that is not finite")
        if not -1 <= self.columns.min() <= self.columns.max() < self.width:
            raise ValueError("an LSTM reads a column that is not there")

    def sequences(self, X: Matrix) -> Floats:
        """Rows by steps by inputs."""
        cells = to_dense(take_columns(X, self.columns.ravel())).reshape(-1, *self.columns.shape)
        with np.errstate(invalid="ignore", over="ignore"):
            return cells * self.scale + self.shift

    def margin(self, X: Matrix) -> Floats:
        return self.states(X) @ self.head + self.head_bias

    def states(self, X: Matrix) -> Floats:
        """Each row's last hidden state."""
        states = np.empty((X.shape[0], len(self.head)))
        for block in blocks(X.shape[0], self.columns.size):
            sequences = np.ascontiguousarray(self.sequences(X[block]))
            # Sorting brings together the rows that begin alike, which then share their first steps.
            keys = sequences.reshape(len(sequences), -1).view(f"V{8 * self.columns.size}")[:, 0]
            _, first, copy_of = np.unique(keys, return_index=True, return_inverse=True)
            with np.errstate(invalid="ignore", over="ignore"):
                parts = [self._run(sequences[first[at : at + _BATCH]]) for at in range(0, len(first), _BATCH)]
            states[block] = np.concatenate(parts)[copy_of]
        return states

    def _run(self, sequences: Floats) -> Floats:
        """The last states of distinct rows. A row shares the state of the one before until they part."""
        units = len(self.head)
        # The first step at which each row differs from the one before it.
        diverges_at = np.append(0, (sequences[1:] != sequences[:-1]).any(axis=2).argmax(axis=1))
        divergences = set(diverges_at.tolist())
        # sigmoid(z) = (1 + tanh(z / 2)) / 2, so one tanh serves all four gates. Sigmoids come out doubled.
        halves = np.repeat([0.5, 0.5, 1, 0.5], units)
        weights = (np.vstack([self.recurrent, self.inputs, self.bias]) * halves).T.copy()
        # The rows whose states differ so far. Arrays are units by rows, so that each gate is contiguous.
        rows = np.zeros(1, np.int64)
        cell = np.zeros((units, 1))
        # The hidden state, the step's input, and a 1 for the bias.
        stacked = np.zeros((weights.shape[1], 1))
        stacked[-1] = 1
        for step in range(sequences.shape[1]):
            if step in divergences:
                before = rows
                rows = np.flatnonzero(diverges_at <= step)
                parent = np.searchsorted(before, rows, "right") - 1
                stacked, cell = stacked.take(parent, axis=1), cell.take(parent, axis=1)
            stacked[units:-1] = sequences[rows, step].T
            gates = weights @ stacked
            input_gate, forget_gate, candidate, output_gate = np.tanh(gates, out=gates).reshape(4, units, -1)
            gates[: 2 * units] += 1
            output_gate += 1
            cell *= forget_gate
            cell += np.multiply(input_gate, candidate, out=candidate)
            cell *= 0.5
            output_gate *= np.tanh(cell, out=candidate)
            np.multiply(output_gate, 0.5, out=stacked[:units])
        return stacked[:units].T

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        """A tolerance for the parity check, on which no proof rests: a true bound grows with every step."""
        return np.full(X.shape[0], _TOLERANCE * (1 + np.abs(self.head).sum() + abs(self.head_bias)))

    def remap(self, source: Ints, width: int) -> Self:
        return replace(self, columns=moved_columns(self.columns, source), width=width)
