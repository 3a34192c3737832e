"""Compressed files: recognised by their first bytes, and unpacked within the limits on size."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable
from typing import IO, cast

from redan.core import limits
from redan.core.limits import Limit

# Expansion is judged only past this size, since small files of real data pack very well.
SMALL_BYTES = 32 * 2**20

# Wraps an open compressed file in one that reads its contents.
Decompressor = Callable[[IO[bytes]], IO[bytes]]
_BY_MAGIC = {
    re.compile(rb"\x1f\x8b"): gzip.open,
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
