"""Sequences that may outgrow memory: a list that spills to a temporary file, and order statistics on one."""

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

from redan.core.arrays import Floats, Matrix
from redan.core.errors import InputError

T = TypeVar("T")
# What a spool keeps in memory, so that a small job never touches the disk.
HELD_BYTES = 32 * 2**20
# Radix selection settles this many bits of an answer in each pass.
_DIGIT_BITS = 16
_SIGN = np.uint64(1 << 63)


class Spool(Generic[T]):
    """An append-only list that keeps `share` of HELD_BYTES in memory, and pickles the rest to a file.

    The file has no name, so the system frees it however the process ends. Threads may read at once.
    """

    def __init__(self, items: Iterable[T] = (), share: float = 1) -> None:
        self._free_bytes = HELD_BYTES * share
        self._held: list[T] = []
        # The k-th item in the file lies from _offsets[k] to _offsets[k + 1].
        self._offsets = [0]
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return len(self._held) + len(self._offsets) - 1

    def __getitem__(self, index: int) -> T:
        if index < len(self._held):
            return self._held[index]
        assert self._file is not None
        with self._lock:
            self._file.seek(self._offsets[index - len(self._held)])
            # From a file, an array is read straight into its own memory.
            return pickle.load(self._file)

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def append(self, item: T) -> None:
        self._free_bytes -= _size(item)
        if self._free_bytes > 0 or not self._held:
            self._held.append(item)
            return
        # /tmp is memory on many systems.
        folder = os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else None)
        try:
            with self._lock:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                    weakref.finalize(self, _discard, self._file)
                self._file.seek(self._offsets[-1])
                _CompressingPickler(self._file, protocol=5).dump(item)
                self._file.flush()
                self._offsets.append(self._file.tell())
        except OSError as error:
            raise InputError(
                f"Cannot keep working files in {folder or tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for three times the data."
            ) from error


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):
        file.close()


class _CompressingPickler(pickle.Pickler):
    """Stores Polars frames as compressed Arrow."""

    def reducer_override(self, item: object) -> Any:
        if not isinstance(item, pl.DataFrame) or not item.width or pl.Object in item.dtypes:
            return NotImplemented
        packed = io.BytesIO()
        item.write_ipc(packed, compression="lz4")
        return pl.read_ipc, (packed.getvalue(),)


def _size(item: Any) -> int:
    """About how many bytes of memory an item takes."""
    if isinstance(item, np.ndarray):
        return item.nbytes + 128
    if isinstance(item, pl.DataFrame | pl.Series):
        # The estimate leaves out the 16 bytes that point to each string.
        return int(item.estimated_size()) + 16 * math.prod(item.shape)
    if sparse.issparse(item):
        return item.data.nbytes + item.indices.nbytes + item.indptr.nbytes
    if isinstance(item, tuple | list):
        if item and isinstance(item[0], str):
            # Column names, whose text the items share.
            return 8 * len(item)
        return sum(map(_size, item))
    return sum(map(_size, vars(item).values())) if is_dataclass(item) else 8


class Values:
    """Any number of floats, with their exact order statistics. Only iteration sees those that are NaN."""

    def __init__(self, share: float = 1 / 4) -> None:
        self._pieces = Spool[Floats](share=share)
        self.count = 0
        self.total = 0.0
        self.low, self.high = np.inf, -np.inf

    def add(self, values: Floats) -> None:
        values = np.array(values, np.float64)
        if len(values):
            self._pieces.append(values)
        known = values[~np.isnan(values)]
        if len(known):
            self.count += len(known)
            self.low, self.high = min(self.low, known.min()), max(self.high, known.max())
            with np.errstate(invalid="ignore", over="ignore"):
                self.total += float(known.sum())

    def __iter__(self) -> Iterator[Floats]:
        return iter(self._pieces)

    def joined(self, most: float = np.inf) -> Floats:
        """All of them, or about `most` that are evenly spaced."""
        step = max(1, int(self.count / most))
        seen = 0
        parts = [np.empty(0)]
        for piece in self:
            parts.append(piece[-seen % step :: step].copy())
            seen += len(piece)
        return np.concatenate(parts)

    def above(self, cut: float) -> int:
        """How many are greater than `cut`."""
        return sum(int((piece > cut).sum()) for piece in self)

    def ranked(self, ranks: Sequence[int]) -> list[float]:
        """The values at these places of the sorted order, counted from 0."""
        if not len(ranks) or 8 * self.count < HELD_BYTES / 4:
            return np.sort(self.joined())[np.array(ranks, np.int64)].tolist()
        return self._radix_select(ranks)

    def _radix_select(self, ranks: Sequence[int]) -> list[float]:
        """As `ranked`, in bounded memory, unlike partitioning a memory map. Each pass settles one digit."""
        prefixes = [0] * len(ranks)
        # Each answer's rank among the values that share its prefix.
        ranks_within = list(ranks)
        radix = 2**_DIGIT_BITS
        for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
            histograms = {prefix: np.zeros(radix, np.int64) for prefix in prefixes}
            for piece in self:
                bits = piece[~np.isnan(piece)].view(np.uint64)
                # These whole numbers sort as the floats do.
                keys = np.where(bits < _SIGN, bits | _SIGN, ~bits) >> shift
                for prefix, histogram in histograms.items():
                    np.add.at(histogram, keys[keys >> _DIGIT_BITS == prefix] & (radix - 1), 1)
            for at, prefix in enumerate(prefixes):
                digit = int(np.searchsorted(np.cumsum(histograms[prefix]), ranks_within[at], "right"))
                prefixes[at] = prefix << _DIGIT_BITS | digit
                ranks_within[at] -= int(histograms[prefix][:digit].sum())
        keys = np.array(prefixes, np.uint64)
        return np.where(keys < _SIGN, ~keys, keys ^ _SIGN).view(np.float64).tolist()

    def median(self) -> float:
        """NaN where there are none."""
        middle = [(self.count - 1) // 2, self.count // 2]
        return sum(self.ranked(middle)) / 2 if self.count else np.nan


def recut(pieces: Iterable[tuple[Matrix, ...]], size: int) -> Iterator[tuple[Matrix, ...]]:
    """The same rows, `size` at a time. A piece is matrices, arrays or series of one height."""
    waiting: list[tuple[Matrix, ...]] = []
    waiting_rows = 0
    for piece in pieces:
        height = piece[0].shape[0]
        start = 0
        while start < height:
            end = min(height, start + size - waiting_rows)
            waiting.append(piece if end - start == height else tuple(part[start:end] for part in piece))
            waiting_rows += end - start
            start = end
            if waiting_rows == size:
                yield tuple(map(join_rows, zip(*waiting, strict=True)))
                waiting = []
                waiting_rows = 0
    if waiting:
        yield tuple(map(join_rows, zip(*waiting, strict=True)))


def join_rows(pieces: Sequence[Matrix]) -> Matrix:
    """Matrices, arrays, frames or series, one under another."""
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], pl.Series | pl.DataFrame):
        return pl.concat(pieces)
    if any(sparse.issparse(piece) for piece in pieces):
        return sparse.vstack([sparse.csr_array(piece) for piece in pieces], format="csr")
    return np.concatenate(pieces)
