"""What the detector's hash tables share: the hash function, and quick copies of structured arrays."""

import numpy as np

from redan.core import jit
from redan.scan.records import Records


@jit.helper
def hash_pair(key: int, value: int) -> int:
    """A hash of two 64-bit integers, by SplitMix64's finaliser."""
    x = (np.uint64(key) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(value)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x ^ (x >> np.uint64(31)))  # type: ignore[return-value]


def copy_table(table: Records) -> Records:
    """A copy made as plain bytes. NumPy copies a structured array field by field, which is slow."""
    return table.view(np.uint8).copy().view(table.dtype)


def repeat_table(table: Records) -> Records:
    """The table followed by itself, copied as in `copy_table`."""
    return np.concatenate([table.view(np.uint8)] * 2).view(table.dtype)
