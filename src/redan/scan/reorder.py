"""The reorder buffer, in which records wait to be taken out in order of time."""

from collections.abc import Iterator

import numpy as np

from redan.core.arrays import Floats
from redan.scan.records import CONNECTION, Records, as_bytes, sort_keys


class ReorderBuffer:
    """Each record stays in one slot of a fixed array until it is taken. Only keys and slots are sorted."""

    def __init__(self, capacity: int) -> None:
        self._records = np.empty(capacity, CONNECTION)
        # The slots in use come first, with their keys beside them.
        self._slots = np.arange(capacity)
        self._keys = np.empty(capacity, np.complex128)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def room(self) -> int:
        """How many more records fit."""
        return len(self._slots) - self._count

    @property
    def times(self) -> Floats:
        """The times of the waiting records, in no order."""
        return self._keys[: self._count].real

    def waiting(self, size: int) -> Iterator[Records]:
        """Copies of the waiting records, `size` at a time."""
        for start in range(0, self._count, size):
            yield self._records.take(self._slots[start : min(start + size, self._count)])

    def add(self, records: Records) -> None:
        """Take in records, for which there must be room."""
        new = slice(self._count, self._count + len(records))
        as_bytes(self._records)[self._slots[new]] = as_bytes(records)
        self._keys[new] = sort_keys(records)
        self._count += len(records)

    def take_earliest(self, count: int) -> Records:
        """Remove the first `count` records of `in_order`."""
        # The keys that were left last time are still sorted, which makes this sort quick.
        order = np.argsort(self._keys[: self._count], kind="stable")
        earliest = self._records.take(self._slots[order[:count]])
        order = np.roll(order, -count)
        self._slots[: self._count] = self._slots[order]
        self._keys[: self._count] = self._keys[order]
        self._count -= count
        return earliest
