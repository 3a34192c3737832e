"""A least-recently-used cache of sketched rows, which can be searched by Hamming distance."""

from collections import OrderedDict, defaultdict
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from redan.stateful import hamming
from redan.stateful.sketch import RECORD, Records

# The arrays start this small, since each client may have caches of its own, and double as they fill.
_FIRST_SLOTS = 8

_Scalar = TypeVar("_Scalar", bound=np.generic)


class SketchCache:
    """Holds up to `capacity` records. When full, it evicts the one that has gone longest unasked.

    Clients are spread over `shards`, and the fullest shard gives up the record. So with many shards, a client
    that floods the cache evicts its own rows.
    """

    def __init__(self, capacity: int, shards: int = 1) -> None:
        self.capacity = capacity
        self.evicted = 0
        # The first len(self) records are in use. hamming.py describes the two arrays beside them.
        self.records = np.zeros(0, RECORD)
        self._folds = np.zeros((2, 0), np.uint64)
        self._sizes = np.zeros(0, np.int16)
        # The index in those arrays of each row, by its key.
        self.slots: dict[int, int] = {}
        # Each shard's keys, the least recently used first.
        self._shards: dict[int, OrderedDict[int, None]] = defaultdict(OrderedDict)
        self._shard_sizes = np.zeros(shards, np.int64)

    def __len__(self) -> int:
        return len(self.slots)

    def get(self, key: int) -> np.void | None:
        """A writable view of the record with this key, which becomes the most recently used."""
        slot = self.slots.get(key)
        if slot is None:
            return None
        record = self.records[slot]
        self._shards[int(record["client"]) % len(self._shard_sizes)].move_to_end(key)
        return record

    def add(self, queries: Records, row: int, key: int, client: int) -> None:
        """Store `queries[row]`, which is not stored yet. Its `key` and `client` are passed for speed."""
        slot = len(self.slots)
        if slot == self.capacity:
            slot = self._evict()
        elif slot == len(self.records):
            extra = min(max(_FIRST_SLOTS, 2 * slot), self.capacity) - slot
            self.records = _pad_with_zeros(self.records, extra)
            self._folds = _pad_with_zeros(self._folds, extra)
            self._sizes = _pad_with_zeros(self._sizes, extra)
        hamming.put(self.records, self._folds, self._sizes, slot, queries, row)
        shard = client % len(self._shard_sizes)
        self.slots[key] = slot
        self._shards[shard][key] = None
        self._shard_sizes[shard] += 1

    def nearest(self, queries: Records, row: int, scale: float, reach: float) -> tuple[int, int]:
        """`hamming.nearest_in_radius` among the stored rows."""
        if not self.slots:
            return -1, -1
        return hamming.nearest_in_radius(
            self.records, self._folds, self._sizes, len(self.slots), queries, row, scale, reach
        )

    def has_neighbours(
        self, queries: Records, row: int, status: int, radius: int, needed: int = 1, same_client: bool = False
    ) -> bool:
        """`hamming.has_neighbours` among the stored rows."""
        return hamming.has_neighbours(
            self.records, self._folds, len(self.slots), queries, row, status, radius, needed, same_client
        )

    def oldest_first(self) -> Records:
        """A copy of the records, in an order that rebuilds each shard if they are added again."""
        return self.records[[self.slots[key] for shard in self._shards.values() for key in shard]]

    def _evict(self) -> int:
        """Forget one record, and return its slot."""
        fullest = int(self._shard_sizes.argmax())
        key, _ = self._shards[fullest].popitem(last=False)
        self._shard_sizes[fullest] -= 1
        self.evicted += 1
        return self.slots.pop(key)


def _pad_with_zeros(array: NDArray[_Scalar], extra: int) -> NDArray[_Scalar]:
    return np.concatenate([array, np.zeros((*array.shape[:-1], extra), array.dtype)], axis=-1)
