"""A pair of hidden Markov models that read a row as the sequence of features it has."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints, Matrix, blocks, moved_columns, stored_cells, take_columns, to_csr
from redan.models.forms.link import DOUBLE

# The least probability that training leaves, so that no row is impossible under either model.
FLOOR = 1e-10
# No positive float64 has a logarithm larger than this in size.
_LARGEST_LOG = 745


@dataclass(frozen=True)
class Chain:
    """One hidden Markov model. As trained, `start` and each row of the two matrices add up to 1."""

    start: Floats
    # States by states: the chance of going from the row's state to the column's.
    transitions: Floats
    # States by symbols.
    emissions: Floats

    def __post_init__(self) -> None:
        states = self.start.size
        is_square = self.start.ndim == 1 and self.transitions.shape == (states, states)
        emits = self.emissions.ndim == 2 and len(self.emissions) == states and self.emissions.size > 0
        if not (is_square and emits):
            raise ValueError("a hidden Markov model's arrays do not fit together")
        parts = (self.start, self.transitions, self.emissions)
        if not all(((part >= 0) & (part <= 1)).all() for part in parts):
            raise ValueError("a hidden Markov model has a probability outside [0, 1]")

    def log_likelihood(self, sequences: Matrix) -> Floats:
        """Of each row of `Hmm.sequences`: 0 for an empty one, and -inf for one that it cannot emit."""
        if sequences.shape[1] != self.emissions.shape[1]:
            raise ValueError("the sequences have other symbols than the model")
        places = sequences.indptr.astype(np.int64), sequences.indices.astype(np.int64)
        # Fresh copies have one layout and are writable, so that the kernel is compiled once.
        matrices = (np.array(part, np.float64, order="C") for part in (self.transitions.T, self.emissions.T))
        return _forward(*places, np.array(self.start, np.float64), *matrices)


@dataclass(frozen=True)
class Hmm:
    """The margin is a row's log-likelihood under `malicious` less that under `benign`.

    A row emits symbol k if its cell in column `columns[k]` is not zero, in rising order of k. The symbol
    of a column -1 is never emitted. An empty row has the margin 0.
    """

    malicious: Chain
    benign: Chain
    columns: Ints
    width: int

    def __post_init__(self) -> None:
        if not self.columns.shape == self.malicious.emissions.shape[1:] == self.benign.emissions.shape[1:]:
            raise ValueError("a pair of hidden Markov models needs one column for each symbol")
        if not -1 <= self.columns.min() <= self.columns.max() < self.width:
            raise ValueError("a hidden Markov model reads a column that is not there")

    def sequences(self, X: Matrix) -> Matrix:
        """CSR rows by symbols, whose `indices` are each row's sequence."""
        rows = take_columns(to_csr(X), self.columns)
        if not (rows.has_canonical_format and rows.data.all()):
            rows = rows.copy()
            rows.sum_duplicates()
            rows.eliminate_zeros()
        return rows

    def margin(self, X: Matrix) -> Floats:
        margins = np.empty(X.shape[0])
        for block in blocks(X.shape[0], stored_cells(X).size // max(X.shape[0], 1)):
            rows = self.sequences(X[block])
            with np.errstate(invalid="ignore"):
                # The last term is 0, or NaN for a row with a missing or infinite cell.
                gaps = rows @ np.zeros(rows.shape[1])
                margins[block] = self.malicious.log_likelihood(rows) - self.benign.log_likelihood(rows) + gaps
        return margins

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        # Each step rounds a sum over the states, and a logarithm that grows with the steps so far.
        steps = np.diff(to_csr(X).indptr) + flips + 1.0
        states = max(len(self.malicious.start), len(self.benign.start))
        return 16 * DOUBLE * steps * (states + _LARGEST_LOG * steps)

    def remap(self, source: Ints, width: int) -> Self:
        return replace(self, columns=moved_columns(self.columns, source), width=width)


@jit.kernel
def _forward(first: Ints, symbols: Ints, start: Floats, into: Floats, emitted: Floats) -> Floats:
    """The forward algorithm, rescaled only as often as the float's range needs. Matrices are transposed."""
    states, result = len(start), np.zeros(len(first) - 1)
    prior, joint = np.empty(states), np.empty(states)
    for row in range(len(result)):
        total = 1.0
        for state in range(states):
            prior[state] = start[state]
        for at in range(first[row], first[row + 1]):
            total = 0.0
            for state in range(states):
                joint[state] = prior[state] * emitted[symbols[at], state]
                total += joint[state]
            if total > 0 and not 1e-30 < total < 1e30:
                result[row] += np.log(total)
                for state in range(states):
                    joint[state] /= total
                total = 1.0
            for state in range(states):
                chance = 0.0
                for before in range(states):
                    chance += joint[before] * into[state, before]
                prior[state] = chance
        result[row] += np.log(total)
    return result
