"""64-bit hashes of a matrix's rows that depend on their values alone, not on how those are stored.

Model files hold these hashes, so the function must never change.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from redan.core.arrays import Matrix, blocks


def row_hashes(X: Matrix) -> NDArray[np.uint64]:
    """For each row, the sum of its cells' hashes under a random odd key for each column."""
    # NumPy keeps a bit generator's raw stream the same in every release.
    keys = np.random.PCG64(0).random_raw(X.shape[1]) | np.uint64(1)
    if sparse.issparse(X):
        running = np.cumsum(_cell_hashes(X.data, keys[X.indices]))
        return np.diff(np.concatenate([np.zeros(1, np.uint64), running])[X.indptr])
    hashes = np.empty(X.shape[0], np.uint64)
    hashes_of_ones = _cell_hashes(np.ones(X.shape[1]), keys)
    for block in blocks(*X.shape):
        cells = X[block]
        # For a row of zeros and ones, a product gives the same sum several times as fast.
        ones = cells == 1
        binary = (ones | (cells == 0)).all(axis=1)
        hashes[block][binary] = ones[binary] @ hashes_of_ones
        hashes[block][~binary] = _cell_hashes(cells[~binary], keys).sum(axis=1)
    return hashes


def _cell_hashes(cells: Matrix, keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A xorshift-multiply hash. Zero hashes to zero, so that sparse and dense rows agree."""
    # NaN has many bit patterns, and adding 0.0 turns -0.0 into 0.0.
    bits = (np.where(np.isnan(cells), np.nan, cells.astype(np.float64)) + 0.0).view(np.uint64)
    for _ in range(2):
        bits ^= bits >> np.uint64(31)
        bits *= keys
    return bits ^ (bits >> np.uint64(29))
