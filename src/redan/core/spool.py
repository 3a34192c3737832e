"""Sequences that may outgrow memory: read in order, as often as needed, from a file with no name."""

import io
import math
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from typing import IO, Any, Generic, TypeVar

import numpy as np
import polars as pl
from scipy import sparse

from redan.core.arrays import Floats
from redan.core.errors import InputError

T = TypeVar("T")
# What a spool keeps in memory, so that a small job never touches the disk.
HELD_BYTES = 32 * 2**20
_SIGN = np.uint64(1 << 63)


class Spool(Generic[T]):
    """Items in the order appended. The system frees the file however the process ends."""

    def __init__(self, items: Iterable[T] = (), share: float = 1) -> None:
        self._room = HELD_BYTES * share
        self._held: list[T] = []
        self._ends, self._lock = [0], threading.Lock()
        self._file: IO[bytes] | None = None
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return len(self._held) + len(self._ends) - 1

    def __getitem__(self, index: int) -> T:
        if index < len(self._held):
            return self._held[index]
        at = index - len(self._held)
        start, end = self._ends[at : at + 2]
        assert self._file is not None
        with self._lock:
            self._file.seek(start)
            data = self._file.read(end - start)
        return pickle.loads(data)

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def append(self, item: T) -> None:
        self._room -= _size(item)
        if self._room > 0 or not self._held:
            self._held.append(item)
            return
        # /tmp is memory on many systems.
        folder = os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else None)
        try:
            with self._lock:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                    weakref.finalize(self, _discard, self._file)
                self._file.seek(self._ends[-1])
                _Packer(self._file, 5).dump(item)
                self._file.flush()
                self._ends.append(self._file.tell())
        except OSError as error:
            raise InputError(
                f"Cannot keep working files in {folder or tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for three times the data."
            ) from error


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):
        file.close()


class _Packer(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, pl.DataFrame) or not item.width or pl.Object in item.dtypes:
            return NotImplemented
        item.write_ipc(packed := io.BytesIO(), compression="lz4")
        return pl.read_ipc, (packed.getvalue(),)


def _size(item: Any) -> int:
    if isinstance(item, np.ndarray):
        return item.nbytes + 128
    if isinstance(item, pl.DataFrame | pl.Series):
        # The estimate leaves out the 16 bytes that point to each string.
        return int(item.estimated_size()) + 16 * math.prod(item.shape)
    if sparse.issparse(item):
        return item.data.nbytes + item.indices.nbytes + item.indptr.nbytes
    if isinstance(item, tuple | list):
        return 8 * len(item) if item and isinstance(item[0], str) else sum(map(_size, item))
    return sum(map(_size, vars(item).values())) if is_dataclass(item) else 8


class Values:
    """Any number of floats, with their exact order statistics. Only iteration sees those that are NaN."""

    def __init__(self, share: float = 1 / 4) -> None:
        self._pieces = Spool[Floats](share=share)
        self.count, self.low, self.high, self.total = 0, np.inf, -np.inf, 0.0

    def add(self, values: Floats) -> None:
        values = np.array(values, np.float64)
        if len(values):
            self._pieces.append(values)
        if len(known := values[~np.isnan(values)]):
            self.count += len(known)
            self.low, self.high = min(self.low, known.min()), max(self.high, known.max())
            with np.errstate(invalid="ignore", over="ignore"):
                self.total += float(known.sum())

    def __iter__(self) -> Iterator[Floats]:
        return iter(self._pieces)

    def joined(self, most: float = np.inf) -> Floats:
        """All of them, or about `most` that are evenly spaced."""
        step, seen, parts = max(1, int(self.count / most)), 0, [np.empty(0)]
        for piece in self:
            parts.append(piece[-seen % step :: step].copy())
            seen += len(piece)
        return np.concatenate(parts)

    def above(self, cut: float) -> int:
        return sum(int((piece > cut).sum()) for piece in self)

    def ranked(self, ranks: Sequence[int]) -> list[float]:
        """The values at these places of the sorted order, counted from 0."""
        if not len(ranks) or 8 * self.count < HELD_BYTES / 4:
            return np.sort(self.joined())[np.array(ranks, np.int64)].tolist()
        # Each pass settles 16 more bits of every answer.
        found, left = [0] * len(ranks), list(ranks)
        for shift in (48, 32, 16, 0):
            counts = {start: np.zeros(2**16, np.int64) for start in found}
            for piece in self:
                bits = piece[~np.isnan(piece)].view(np.uint64)
                keys = np.where(bits < _SIGN, bits | _SIGN, ~bits) >> shift
                for start, tally in counts.items():
                    np.add.at(tally, keys[keys >> 16 == start] & 0xFFFF, 1)
            for at, start in enumerate(found):
                digit = int(np.searchsorted(np.cumsum(counts[start]), left[at], "right"))
                found[at], left[at] = start << 16 | digit, left[at] - int(counts[start][:digit].sum())
        keys = np.array(found, np.uint64)
        return np.where(keys < _SIGN, ~keys, keys ^ _SIGN).view(np.float64).tolist()

    def median(self) -> float:
        """NaN where there are none."""
        middle = [(self.count - 1) // 2, self.count // 2]
        return sum(self.ranked(middle)) / 2 if self.count else np.nan


def recut(pieces: Iterable[tuple[Any, ...]], size: int) -> Iterator[tuple[Any, ...]]:
    """The same rows, `size` at a time. A piece is matrices, arrays and series that go row for row."""
    waiting: list[tuple[Any, ...]] = []
    have = 0
    for piece in pieces:
        start, height = 0, piece[0].shape[0]
        while start < height:
            end = min(height, start + size - have)
            waiting.append(piece if end - start == height else tuple(part[start:end] for part in piece))
            have, start = have + end - start, end
            if have == size:
                yield tuple(map(join_rows, zip(*waiting, strict=True)))
                waiting, have = [], 0
    if waiting:
        yield tuple(map(join_rows, zip(*waiting, strict=True)))


def join_rows(pieces: Sequence[Any]) -> Any:
    """Matrices, arrays, frames or series, one under another."""
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], pl.Series | pl.DataFrame):
        return pl.concat(pieces)
    if any(sparse.issparse(piece) for piece in pieces):
        return sparse.vstack([sparse.csr_array(piece) for piece in pieces], format="csr")
    return np.concatenate(pieces)
