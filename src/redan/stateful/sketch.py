"""Any row as 512 bits, such that the bits in which two rows differ count the edits between them.

A 0/1 cell is one token. A number is one more token for each doubling or halving that parts it from 1, so no
column's unit has to be known. Each token toggles one bit, chosen by the secret. Up to 512 columns of 0/1
features have a bit each, and the count is exact. Otherwise tokens can cancel, and it errs a little low.
"""

import hashlib
import math
from typing import Any

import numpy as np
from scipy import sparse

from redan.core import jit
from redan.core.arrays import BLOCK_CELLS, Matrix, blocks, to_csr

WORDS = 8
BITS = 64 * WORDS
# Magnitudes beyond this many doublings from 1 are all alike.
OCTAVES = 40
# What is kept of a row, and what workers send each other. `key` stands for its exact cells, `size` counts its
# tokens, and `numbers` says how many of its cells are other than 0 or 1: none, SOME, or a quarter or more of
# those set, as in a FLOW. `move` is what it did to its client's trail.
RECORD = np.dtype(
    [
        ("code", "<u8", WORDS),
        ("key", "<u8"),
        ("owner", "<u4"),
        ("size", "<i2"),
        ("kind", "u1"),
        ("numbers", "u1"),
        ("repeats", "<i4"),
        ("move", "<u4"),
    ]
)
SOME, FLOW = 1, 2
LARGEST = 2**14


class Sketcher:
    def __init__(self, secret: bytes) -> None:
        self._hash = hashlib.blake2b(key=secret, digest_size=8, person=b"row")
        stream = np.frombuffer(hashlib.shake_256(b"bits" + secret).digest(8 * BITS + 8), "<u8")
        self._places, self._salt = np.argsort(stream[1:]), int(stream[0] >> np.uint64(1))

    def records(self, X: Matrix) -> Any:
        """A RECORD for each row, the same whether it came dense or sparse, and in whatever type."""
        if not sparse.issparse(X) and X.size > BLOCK_CELLS and len(X) > 1:
            return np.concatenate([self.records(X[block]) for block in blocks(*X.shape)])
        if sparse.issparse(X):
            X = to_csr(X)
            if not X.has_canonical_format:
                X = X.copy()
                X.sum_duplicates()
            cells, starts = _sparse_cells(X.data, X.indices.astype(np.int64), X.indptr.astype(np.int64))
        else:
            cells, starts = _dense_cells(np.ascontiguousarray(X, np.float64))
        records = np.zeros(X.shape[0], RECORD)
        _encode(cells, starts, self._places, self._salt, records)
        keys, bounds = records["key"], starts.tolist()
        for row in range(len(records)):
            digest = self._hash.copy()
            digest.update(cells[bounds[row] : bounds[row + 1]])
            keys[row] = int.from_bytes(digest.digest(), "little")
        return records


@jit.kernel
def _dense_cells(X: Any) -> tuple[Any, Any]:
    """The column and value of each cell that is not 0, and where each row's begin."""
    cells, starts, count = np.empty((X.size, 2)), np.zeros(len(X) + 1, np.int64), 0
    for row in range(len(X)):
        for column in range(X.shape[1]):
            count = _append(cells, count, column, X[row, column])
        starts[row + 1] = count
    return cells, starts


@jit.kernel
def _sparse_cells(values: Any, columns: Any, bounds: Any) -> tuple[Any, Any]:
    cells, starts, count = np.empty((len(values), 2)), np.zeros(len(bounds), np.int64), 0
    for row in range(len(bounds) - 1):
        for at in range(bounds[row], bounds[row + 1]):
            count = _append(cells, count, columns[at], values[at])
        starts[row + 1] = count
    return cells, starts


@jit.kernel(inline=True)
def _append(cells: Any, count: int, column: int, value: float) -> int:
    if value != 0:
        # NaN has many bit patterns, and a row must have one key.
        cells[count, 0], cells[count, 1] = column, value if value == value else np.nan
        count += 1
    return count


@jit.kernel
def _encode(cells: Any, starts: Any, places: Any, salt: int, records: Any) -> None:
    for row in range(len(records)):
        code, size, numbers = records[row].code, 0, 0
        for at in range(starts[row], starts[row + 1]):
            column, value = int(cells[at, 0]), cells[at, 1]
            _toggle(code, places[column] if column < BITS else _scatter(salt, column, 0))
            size += 1
            if not value > 0:
                _toggle(code, _scatter(salt, column, OCTAVES + 1 + (value < 0)))
                size += 1
            if value != 1 and value == value:
                numbers += 1
                level = round(min(max(math.log2(abs(value)), -OCTAVES), OCTAVES))
                for step in range(1, abs(level) + 1):
                    _toggle(code, _scatter(salt, column, step if level > 0 else -step))
                size += abs(level)
        records[row].size = min(size, LARGEST)
        if numbers:
            records[row].numbers = FLOW if 4 * numbers >= starts[row + 1] - starts[row] else SOME


@jit.kernel(inline=True)
def _toggle(code: Any, bit: int) -> None:
    code[bit >> 6] ^= np.uint64(1) << np.uint64(bit & 63)


@jit.kernel
def _scatter(salt: int, column: int, token: int) -> int:
    """The bit of one of a column's tokens, by SplitMix64's mixing."""
    z = np.uint64(salt) + np.uint64(128 * column + 64 + token) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(z >> np.uint64(32))) % BITS
