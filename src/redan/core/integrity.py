"""Memory scrubbing: periodic checks of a model's parameters in memory, and their repair by `ecc`.

The parameters are found by walking the model's dataclasses and sparse matrices, and are treated as one run
of bytes. A check hashes them. Where the hash differs, they are repaired in place.
"""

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
PERIOD = 1.0
PACE = 100
# A fixed width for each character, so that repaired text can be cut at the old lengths.
_TEXT_ENCODING = ("utf-32-le", "surrogatepass")
# Shared, so that a watch can be copied and pickled with its model.
_LOCK = threading.Lock()


class _Attribute(NamedTuple):
    """An attribute that holds an array, numbers or text; with `at`, one array of a tuple of them."""

    owner: object
    name: str
    at: int | None = None

    def value(self) -> Any:
        value = getattr(self.owner, self.name)
        return value if self.at is None else value[self.at]

    def as_array(self) -> NDArray[Any]:
        value = self.value()
        texts = value if isinstance(value, tuple) else (value,)
        if isinstance(texts[0], str):
            return np.frombuffer("".join(texts).encode(*_TEXT_ENCODING), np.uint8)
        return np.asarray(value)

    def restore(self, good: NDArray[Any]) -> None:
        """Set it to the value whose `as_array` is `good`: in place if it can be, and even if it is frozen."""
        old = self.value()
        if isinstance(old, np.ndarray) and old.flags.writeable:
            old[...] = good
            return
        old_items = old if isinstance(old, tuple) else (old,)
        items: list[object]
        if isinstance(old, np.ndarray):
            items = [good.copy()]
        elif isinstance(old_items[0], str):
            text = good.tobytes().decode(*_TEXT_ENCODING)
            items = [text[start:end] for start, end in pairwise(accumulate(map(len, old_items), initial=0))]
        else:
            items = good.ravel().tolist()
        whole = getattr(self.owner, self.name)
        if self.at is not None:
            items = [*whole[: self.at], *items, *whole[self.at + 1 :]]
        vars(self.owner)[self.name] = tuple(items) if isinstance(whole, tuple) else items[0]


class Watch:
    """Keeps parity, about 3% of their size, for the arrays, numbers and names in some models.

    Each model is a dataclass. It covers their fields, those of the dataclasses within, and what they have
    cached so far, so score a row first. What they cache later is dropped at each check, to be worked out
    again from checked values.
    """

    def __init__(self, *models: object) -> None:
        self._owners = list({id(owner): owner for owner in _owners_within(models)}.values())
        for owner in filter(sparse.issparse, self._owners):
            # SciPy would otherwise sort its indices in place some day, which would look like damage.
            owner.sum_duplicates()
        self._attributes = [attribute for owner in self._owners for attribute in _attributes(owner)]
        self._covered_names = [set(vars(owner)) for owner in self._owners]
        arrays = self._arrays()
        self._layout = _layout(arrays)
        self._trailer = ecc.trailer_for(b"".join(map(_bytes, arrays)))
        self._checked_at = time.monotonic()
        self._period = PERIOD
        self._failed = False
        # Flipped bits repaired so far.
        self.repaired = 0

    def check(self) -> int:
        """The number of flipped bits found and repaired: 0 if all was intact.

        Raises IntegrityError where the damage is beyond repair, and at every check from then on.
        """
        with _LOCK:
            began = time.monotonic()
            cpu_time_before = time.thread_time()
            try:
                flips = 0 if self._failed else self._repair()
            except (ecc.BeyondRepair, UnicodeError):
                self._failed = True
            if self._failed:
                raise IntegrityError(
                    "The model is damaged in memory beyond repair, and gives no answers. Load it again, and "
                    "test this machine's memory."
                )
            self._drop_later_caches()
            if not flips:
                self._period = max(PERIOD, PACE * (time.thread_time() - cpu_time_before))
            self._checked_at = began
            self.repaired += flips
            return flips

    def scores(self, score: Callable[[Matrix], Floats], X: Matrix) -> Floats:
        """`score(X)`, with the checks that are due before and after it. A repair has it worked out again."""
        if self._failed or not 0 <= time.monotonic() - self._checked_at < self._period:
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
            unscored = len(scores) > 0 and math.isnan(scores[scores.argmax()])
            if unscored or self._failed or time.monotonic() - self._checked_at >= self._period:
                self.check()
            if self.repaired == before:
                return scores

    def _drop_later_caches(self) -> None:
        for owner, covered in zip(self._owners, self._covered_names, strict=True):
            for name in set(vars(owner)) - covered:
                if isinstance(getattr(type(owner), name, None), cached_property):
                    vars(owner).pop(name, None)

    def _arrays(self) -> list[NDArray[Any]]:
        return [attribute.as_array() for attribute in self._attributes]

    def _repair(self) -> int:
        """The number of flipped bits, which are now repaired."""
        arrays = self._arrays()
        if _layout(arrays) != self._layout:
            raise ecc.BeyondRepair
        if ecc.is_intact(map(_bytes, arrays), self._trailer):
            return 0
        # An array that two owners share is repaired through the first, so compare with a copy.
        found = b"".join(map(_bytes, arrays))
        data, self._trailer, flips = ecc.repair(found, self._trailer)
        spans = pairwise(accumulate((array.nbytes for array in arrays), initial=0))
        for attribute, array, (start, end) in zip(self._attributes, arrays, spans, strict=True):
            if data[start:end] != found[start:end]:
                attribute.restore(np.frombuffer(data[start:end], array.dtype).reshape(array.shape))
        # A memory cell that is stuck takes no repair.
        if not ecc.is_intact(map(_bytes, self._arrays()), self._trailer):
            raise ecc.BeyondRepair
        return flips


def _owners_within(value: object) -> Iterator[Any]:
    """The dataclasses and sparse matrices in `value`, at any depth, through tuples too."""
    if isinstance(value, tuple):
        for item in value:
            yield from _owners_within(item)
    elif dataclasses.is_dataclass(value) or sparse.issparse(value):
        yield value
        yield from _owners_within(tuple(vars(value).values()))


def _attributes(owner: object) -> Iterator[_Attribute]:
    """Those that hold parameters: arrays, numbers, text, and tuples of one of these."""
    for name, value in vars(owner).items():
        if sparse.issparse(owner) and not isinstance(value, np.ndarray | tuple):
            # Beside its arrays and its shape, SciPy keeps flags that it may set at any time.
            continue
        first = value[0] if isinstance(value, tuple) and value else value
        if isinstance(first, np.ndarray) and first is not value:
            yield from (_Attribute(owner, name, at) for at in range(len(value)))
        elif isinstance(first, np.ndarray | np.generic | int | float | str):
            yield _Attribute(owner, name)


def _bytes(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _layout(arrays: list[NDArray[Any]]) -> list[tuple[object, ...]]:
    return [(array.dtype, array.shape) for array in arrays]
