"""The hardened detector's memory of first contacts: the two hash tables of `tallies`, grown as needed."""

import copy
from dataclasses import astuple
from typing import Self

import numpy as np

from redan.core.arrays import Floats
from redan.scan.detection.tallies import CONTACT, ENTRIES_PER_BUCKET, TALLY, judge, must_grow
from redan.scan.detection.verdicts import VERDICT, AlarmLimits
from redan.scan.records import Records, copy_table, repeat_table

MAX_BUCKETS = 2**16


class FailureMemory:
    """Turns scores into verdicts. Without limits, a score above the threshold is an alarm.

    `secret` keys the hash tables and each source's jitter. When a table is full, the entry with the lowest
    count makes way. So a flood of sources that fail once each displaces no scanner that has failed twice.
    """

    def __init__(
        self, limits: AlarmLimits | None, threshold: float, secret: int, max_buckets: int = MAX_BUCKETS
    ) -> None:
        self._limits = np.array(astuple(limits) if limits else (), np.float64)
        self._threshold = threshold
        self._secret = secret
        self._max_buckets = max_buckets
        self._tables = [np.zeros((16, ENTRIES_PER_BUCKET), entry) for entry in (CONTACT, TALLY)]
        self._counters = np.zeros(3, np.int64)

    def copy(self) -> Self:
        """An independent memory that knows the same."""
        clone = copy.copy(self)
        clone.arrays = list(map(copy_table, self.arrays))
        return clone

    @property
    def arrays(self) -> list[np.ndarray]:
        """All that it knows. Setting them restores a memory that has the same secret."""
        return [self._counters, *self._tables]

    @arrays.setter
    def arrays(self, arrays: list[np.ndarray]) -> None:
        self._counters, *self._tables = arrays

    def judge(self, records: Records, scores: Floats) -> Records:
        """A `VERDICT` for each of `records`, which are in order of time and have these `scores`."""
        verdicts = np.zeros(len(records), VERDICT)
        settings = (self._limits, self._threshold, self._secret, self._max_buckets)
        done = 0
        while True:
            done = judge(records, scores, done, verdicts, self._counters, *self._tables, *settings)
            if done == len(records):
                return verdicts
            for number, table in enumerate(self._tables):
                if must_grow(len(table), self._counters[number], self._max_buckets):
                    self._tables[number] = _double_table(table)


def _double_table(table: Records) -> Records:
    """The table at twice the size. One more bit of each key now says in which half it belongs."""
    larger = repeat_table(table)
    in_upper_half = table["key"] & len(table) != 0
    larger["expires"][: len(table)][in_upper_half] = 0
    larger["expires"][len(table) :][~in_upper_half] = 0
    return larger
