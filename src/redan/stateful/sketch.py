"""A parity sketch ("odd sketch"): 512 bits a row, whose Hamming distances count the edits between rows.

A row is first turned into a set of tokens. A 0/1 cell that is set is one token. A number is thermometer-coded
on a log scale: one more token for each doubling or halving that parts it from 1, so that no column's unit has
to be known. Each token then toggles one bit, chosen by a secret. The XOR of two sketches is therefore the
sketch of the tokens in which the rows differ.

Up to 512 columns of 0/1 features have a bit each, and the distance is exact. Otherwise two tokens can share
a bit and cancel, so the distance is sometimes a little low, and never high.
"""

import hashlib
import math
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from redan.core.arrays import BLOCK_CELLS, Floats, Ints, Matrix, blocks, to_csr
from redan.core.jit import helper, inlined, kernel

WORDS = 8
BITS = 64 * WORDS
# Magnitudes beyond this many doublings from 1 are all alike.
MAX_DOUBLINGS = 40
# A row's count of tokens is capped, to fit its field.
MAX_TOKENS = 2**14
# A cell's column and its value, as two float64.
_PAIR_BYTES = 16

# All that is remembered of a row, and what workers send each other.
RECORD = np.dtype(
    [
        ("sketch", "<u8", WORDS),
        # A keyed hash of the exact cells, by which a repeat is recognised.
        ("key", "<u8"),
        # A keyed hash of the client's name.
        ("client", "<u8"),
        ("tokens", "<i2"),
        ("status", "u1"),
        ("row_type", "u1"),
        # How often it was sent again while suspected.
        ("repeats", "<u2"),
        # What it did to its client's run of flagged queries: see runs.py.
        ("run_effect", "<u2"),
    ]
)
Records: TypeAlias = NDArray[np.void]
Words: TypeAlias = NDArray[np.uint64]

# Values of `row_type`. A BINARY row holds only 0, 1 and missing cells. In a FLOW, a quarter or more of the
# cells that are not 0 hold other numbers. A MIXED row lies between.
BINARY, MIXED, FLOW = range(3)
# Values of `status`.
#   PASSED: answered as benign, with nothing against it. It can clear a similar row of suspicion.
#   CLEARED: answered as benign although near a flagged row. It clears no other, or a walk could clear itself.
#   FLAGGED: flagged by the model.
#   SUSPECTED: passed by the model, but near a flagged row.
#   KNOWN: preloaded by the operator as known bad.
PASSED, CLEARED, FLAGGED, SUSPECTED, KNOWN = range(5)


class Sketcher:
    """Makes the records of rows. Records are comparable only if they were made with the same secret."""

    def __init__(self, secret: bytes) -> None:
        self._hash = hashlib.blake2b(key=secret, digest_size=8, person=b"row")
        random_words = np.frombuffer(hashlib.shake_256(b"bits" + secret).digest(8 * BITS + 8), "<u8")
        self._salt = int(random_words[0] >> np.uint64(1))
        # A permutation, so that each of the first 512 columns has a bit of its own.
        self._column_bits = np.argsort(random_words[1:])

    def records(self, X: Matrix) -> Records:
        """A record for each row of `X`, the same whether it is dense or sparse, and of whatever type."""
        if not sparse.issparse(X) and X.size > BLOCK_CELLS and len(X) > 1:
            return np.concatenate([self.records(X[block]) for block in blocks(*X.shape)])
        cells, starts = _nonzero_cells(X)
        records = np.zeros(X.shape[0], RECORD)
        _encode(cells, starts, self._column_bits, self._salt, records)
        data = cells.tobytes()
        keys = []
        for start, end in pairwise(starts.tolist()):
            digest = self._hash.copy()
            digest.update(data[_PAIR_BYTES * start : _PAIR_BYTES * end])
            keys.append(digest.digest())
        records["key"] = np.frombuffer(b"".join(keys), "<u8")
        return records


def _nonzero_cells(X: Matrix) -> tuple[Floats, Ints]:
    """A (column, value) pair for each cell that is not 0, and the index at which each row's pairs start."""
    if not sparse.issparse(X):
        rows, columns = np.divmod((X != 0).ravel().nonzero()[0], X.shape[1])
        starts = rows.searchsorted(np.arange(len(X) + 1))
        return _pairs(X[rows, columns].astype(np.float64, copy=False), columns, starts)
    X = to_csr(X)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return _pairs(X.data, X.indices.astype(np.int64), X.indptr.astype(np.int64))


@kernel
def _pairs(values: Floats, columns: Ints, indptr: Ints) -> tuple[Floats, Ints]:
    cells = np.empty((len(values), 2))
    starts = np.zeros(len(indptr), np.int64)
    count = 0
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            if values[at] != 0:
                cells[count, 0] = columns[at]
                # NaN has many bit patterns, and a row must have one key.
                cells[count, 1] = np.nan if math.isnan(values[at]) else values[at]
                count += 1
        starts[row + 1] = count
    return cells, starts


@kernel
def _encode(cells: Floats, starts: Ints, column_bits: Ints, salt: int, records: Records) -> None:
    """Fill in each record's sketch, count of tokens and type.

    A column's tokens are numbered: 0 for "not zero", 1, 2, ... for doublings, -1, -2, ... for halvings, and
    the two numbers after the last doubling for "missing" and "negative".
    """
    for row in range(len(records)):
        sketch = records[row]["sketch"]
        tokens = 0
        numbers = 0
        for at in range(starts[row], starts[row + 1]):
            column = int(cells[at, 0])
            value = cells[at, 1]
            _toggle(sketch, column_bits[column] if column < BITS else _token_bit(salt, column, 0))
            tokens += 1
            if not value > 0:
                _toggle(sketch, _token_bit(salt, column, MAX_DOUBLINGS + (2 if value < 0 else 1)))
                tokens += 1
            if value != 1 and not math.isnan(value):
                numbers += 1
                doublings = round(min(max(math.log2(abs(value)), -MAX_DOUBLINGS), MAX_DOUBLINGS))
                for step in range(1, abs(doublings) + 1):
                    _toggle(sketch, _token_bit(salt, column, step if doublings > 0 else -step))
                tokens += abs(doublings)
        records[row]["tokens"] = min(tokens, MAX_TOKENS)
        if numbers:
            records[row]["row_type"] = FLOW if 4 * numbers >= starts[row + 1] - starts[row] else MIXED


@inlined
def _toggle(sketch: Words, bit: int) -> None:
    sketch[bit >> 6] ^= np.uint64(1) << np.uint64(bit & 63)


@helper
def _token_bit(salt: int, column: int, token: int) -> int:
    """The bit of one of a column's tokens, by SplitMix64's mixing function."""
    z = np.uint64(salt) + np.uint64(128 * column + 64 + token) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(z >> np.uint64(32))) % BITS
