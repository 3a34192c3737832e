"""Compressed files: recognised by their first bytes, and unpacked within the limits on size."""

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, cast

from isal import igzip, isal_zlib

from redan.core import limits
from redan.core.limits import Limit

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# Expansion is judged only past this size, since small files of real data pack very well.
SMALL_BYTES = 32 * 2**20
# gzip expands at most 1,030-fold, so reading further ahead than this would hide a bomb from the limit.
_LEAST_READ = 2**11
_READ_AHEAD_SHARE = 1 / 32
# What reading a damaged file raises, besides OSError.
DAMAGE_ERRORS = (EOFError, zlib.error, cast(type[Exception], isal_zlib.error), lzma.LZMAError)

# Wraps an open compressed file in one that reads its contents.
Decompressor = Callable[[IO[bytes]], IO[bytes]]


class _ShortReads(io.RawIOBase):
    """Keeps a decompressor from reading far ahead, so that the file's position shows how much it has used."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._bytes_read = 0

    def readinto(self, buffer: "WriteableBuffer") -> int:
        room = memoryview(buffer)
        data = self._file.read(min(len(room), max(_LEAST_READ, int(self._bytes_read * _READ_AHEAD_SHARE))))
        room[: len(data)] = data
        self._bytes_read += len(data)
        return len(data)

    def seekable(self) -> bool:
        return self._file.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._bytes_read = 0
        return self._file.seek(offset, whence)


_BY_MAGIC = {
    # ISA-L unpacks gzip over three times as fast as zlib.
    re.compile(rb"\x1f\x8b"): lambda file: igzip.open(_ShortReads(file)),
    re.compile(rb"BZh[1-9]1AY&SY"): bz2.open,
    re.compile(rb"\xfd7zXZ|\x5d\x00\x00"): lzma.open,
}


def decompressor_for(head: bytes) -> Decompressor | None:
    """What opens a gzip, bzip2, xz or LZMA file that starts with `head`. None for any other file."""
    return next(
        (cast(Decompressor, opener) for magic, opener in _BY_MAGIC.items() if magic.match(head)), None
    )


def check_unpacked(unpacked: int, packed: int, source: object, most: Limit = limits.UNPACKED_BYTES) -> None:
    """Refuse contents that exceed `most`, or that expand as only a decompression bomb does."""
    most.check(unpacked, source)
    if unpacked > SMALL_BYTES:
        limits.EXPANSION.check(unpacked // max(packed, 1), source)
