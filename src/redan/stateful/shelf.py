"""A bounded store of sketched rows."""

from collections import OrderedDict, defaultdict
from typing import Any

import numpy as np

from redan.stateful import nearness
from redan.stateful.sketch import RECORD


class Shelf:
    """When full, it forgets the row that has gone longest without being asked.

    With several `lots`, clients are spread over them, and the fullest lot gives up the row: a client that
    floods the shelf then displaces its own rows.
    """

    def __init__(self, capacity: int, lots: int = 1) -> None:
        self.capacity, self.forgotten = capacity, 0
        self.held, self._folds, self._sizes = (
            np.zeros(0, RECORD),
            np.zeros((2, 0), np.uint64),
            np.zeros(0, np.int16),
        )
        # Each key's slot, and each lot's keys, the stalest first.
        self.slots: dict[int, int] = {}
        self._lots: dict[int, OrderedDict[int, None]] = defaultdict(OrderedDict)
        self._filled = np.zeros(lots, np.int64)

    def __len__(self) -> int:
        return len(self.slots)

    def recall(self, key: int) -> Any:
        """The record with this key, which now counts as just asked, or None."""
        if (slot := self.slots.get(key)) is None:
            return None
        record = self.held[slot]
        self._lots[int(record["owner"]) % len(self._filled)].move_to_end(key)
        return record

    def add(self, records: Any, row: int, key: int, owner: int) -> None:
        slot, lot = len(self.slots), owner % len(self._filled)
        if slot == self.capacity:
            fullest = int(self._filled.argmax())
            slot = self.slots.pop(self._lots[fullest].popitem(last=False)[0])
            self._filled[fullest] -= 1
            self.forgotten += 1
        elif slot == len(self.held):
            room = min(max(1024, 2 * slot), self.capacity) - slot
            self.held, self._folds, self._sizes = (
                _longer(part, room) for part in (self.held, self._folds, self._sizes)
            )
        nearness.put(self.held, self._folds, self._sizes, slot, records, row)
        self.slots[key], self._lots[lot][key] = slot, None
        self._filled[lot] += 1

    def nearest(self, records: Any, row: int, scale: float, reach: float) -> tuple[int, int]:
        if not self.slots:
            return -1, -1
        return nearness.nearest_flagged(
            self.held, self._folds, self._sizes, len(self), records, row, scale, reach
        )

    def among(self, records: Any, row: int, kind: int, most: int, enough: int = 1, own: bool = False) -> bool:
        return nearness.among(self.held, self._folds, len(self), records, row, kind, most, enough, own)

    def in_order(self) -> Any:
        """A copy of the records, each lot's stalest first."""
        return self.held[[self.slots[key] for lot in self._lots.values() for key in lot]]


def _longer(array: Any, room: int) -> Any:
    return np.concatenate([array, np.zeros((*array.shape[:-1], room), array.dtype)], axis=-1)
