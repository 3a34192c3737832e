"""Checks of a model's parameters while they are in memory, and their repair."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from redan.core import ecc
from redan.core.arrays import Floats, Matrix
from redan.core.errors import IntegrityError

# A check holds for this many seconds, or for PACE times what it took if that is longer.
PERIOD, PACE = 1.0, 100
_TEXT = ("utf-32-le", "surrogatepass")
# Shared, so that a watch can be copied and pickled with its model.
_LOCK = threading.Lock()


class _Cell(NamedTuple):
    """An attribute that holds an array, numbers or text; with `at`, one array of a tuple of them."""

    record: Any
    name: str
    at: int | None = None

    def value(self) -> Any:
        value = getattr(self.record, self.name)
        return value if self.at is None else value[self.at]

    def as_array(self) -> NDArray[Any]:
        value = self.value()
        texts = value if isinstance(value, tuple) else (value,)
        if isinstance(texts[0], str):
            return np.frombuffer("".join(texts).encode(*_TEXT), np.uint8)
        return np.asarray(value)

    def restore(self, good: NDArray[Any]) -> None:
        old = self.value()
        if isinstance(old, np.ndarray) and old.flags.writeable:
            old[...] = good
            return
        items, new = old if isinstance(old, tuple) else (old,), list[Any]()
        if isinstance(items[0], str):
            text = good.tobytes().decode(*_TEXT)
            new += (text[start:end] for start, end in pairwise(accumulate(map(len, items), initial=0)))
        else:
            new += [good.copy()] if isinstance(old, np.ndarray) else good.ravel().tolist()
        held = vars(self.record)
        if self.at is not None:
            new = [*held[self.name][: self.at], *new, *held[self.name][self.at + 1 :]]
        held[self.name] = tuple(new) if isinstance(held[self.name], tuple) else new[0]


class Watch:
    """Keeps parity, about 3% of their size, for the arrays, numbers and names in some dataclasses.

    It covers their fields, those of the dataclasses within, and what they have cached so far, so score a
    row first. What they cache later is dropped at each check, to be worked out again from checked values.
    """

    def __init__(self, *records: Any) -> None:
        self._records = list({id(found): found for record in records for found in _within(record)}.values())
        for record in filter(sparse.issparse, self._records):
            # SciPy would otherwise sort its indices in place some day, which would look like damage.
            record.sum_duplicates()
        self._cells = [cell for record in self._records for cell in _cells(record)]
        self._covered = [set(vars(record)) for record in self._records]
        parts = self._parts()
        self._layout = _layout(parts)
        self._tail = ecc.tail_for(b"".join(map(_bytes, parts)))
        self._checked, self._period, self._failed = time.monotonic(), PERIOD, False
        # Flipped bits repaired so far.
        self.repaired = 0

    def check(self) -> int:
        """The number of flipped bits found and repaired: 0 if all was intact.

        Raises IntegrityError where the damage is beyond repair, and at every check from then on.
        """
        with _LOCK:
            began, spent = time.monotonic(), time.thread_time()
            try:
                flips = 0 if self._failed else self._mend()
            except (ecc.BeyondRepair, UnicodeError):
                self._failed = True
            if self._failed:
                raise IntegrityError(
                    "The model is damaged in memory beyond repair, and gives no answers. Load it again, and "
                    "test this machine's memory."
                )
            for record, covered in zip(self._records, self._covered, strict=True):
                for name in set(vars(record)) - covered:
                    if isinstance(getattr(type(record), name, None), cached_property):
                        vars(record).pop(name, None)
            if not flips:
                self._period = max(PERIOD, PACE * (time.thread_time() - spent))
            self._checked, self.repaired = began, self.repaired + flips
            return flips

    def scores(self, score: Callable[[Matrix], Floats], X: Matrix) -> Floats:
        """`score(X)`, with the checks that are due before and after it. A repair has it worked out again."""
        if self._failed or not 0 <= time.monotonic() - self._checked < self._period:
            self.check()
        while True:
            before = self.repaired
            try:
                scores = score(X)
            except (IndexError, ValueError):
                # A flipped index shows in this way, or as a row without a score.
                self.check()
                if self.repaired == before:
                    raise
                continue
            # The largest score is NaN if any is, and far quicker to find for a single row.
            unscored = len(scores) and math.isnan(scores[scores.argmax()])
            if unscored or self._failed or time.monotonic() - self._checked >= self._period:
                self.check()
            if self.repaired == before:
                return scores

    def _parts(self) -> list[NDArray[Any]]:
        return [cell.as_array() for cell in self._cells]

    def _mend(self) -> int:
        parts = self._parts()
        if _layout(parts) != self._layout:
            raise ecc.BeyondRepair
        if ecc.intact(map(_bytes, parts), self._tail):
            return 0
        # An array that two records share is repaired through the first, so compare with a copy.
        found = b"".join(map(_bytes, parts))
        data, self._tail, flips = ecc.mend(found, self._tail)
        spans = pairwise(accumulate((part.nbytes for part in parts), initial=0))
        for cell, part, (start, end) in zip(self._cells, parts, spans, strict=True):
            if data[start:end] != found[start:end]:
                cell.restore(np.frombuffer(data[start:end], part.dtype).reshape(part.shape))
        # A memory cell that is stuck takes no repair.
        if not ecc.intact(map(_bytes, self._parts()), self._tail):
            raise ecc.BeyondRepair
        return flips


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) or sparse.issparse(value)


def _within(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _within(item)
    elif _is_record(value):
        yield value
        yield from _within(tuple(vars(value).values()))


def _cells(record: Any) -> Iterator[_Cell]:
    for name in ("data", "indices", "indptr", "_shape") if sparse.issparse(record) else list(vars(record)):
        value = getattr(record, name)
        first = value[0] if isinstance(value, tuple) and value else value
        if isinstance(first, np.ndarray) and first is not value:
            yield from (_Cell(record, name, at) for at in range(len(value)))
        elif isinstance(first, np.ndarray | np.generic | int | float | str):
            yield _Cell(record, name)


def _bytes(part: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(part).reshape(-1).view(np.uint8).data


def _layout(parts: list[NDArray[Any]]) -> list[tuple[Any, ...]]:
    return [(part.dtype, part.shape) for part in parts]
