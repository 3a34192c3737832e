"""Reading a file through whichever compression it has, within a limit."""

import bz2
import gzip
import lzma
import re
import zipfile
from pathlib import Path
from typing import Any

from redan.core import limits
from redan.data.streams import check_unpacked

ZIP_MAGIC = b"PK\x03\x04"
_CHUNK = 2**24


def _zlib(path: Path, mode: str) -> Any:
    from joblib.compressor import BinaryZlibFile

    return BinaryZlibFile(str(path), mode)


_OPENERS: tuple[tuple[bytes, Any], ...] = (
    (rb"\x1f\x8b", gzip.open),
    (rb"BZh[1-9]1AY", bz2.open),
    (rb"\xfd7zXZ|\x5d\x00\x00", lzma.open),
    (rb"\x78[\x01\x5e\x9c\xda]", _zlib),
)


def _opener(head: bytes) -> Any:
    return next((opener for pattern, opener in _OPENERS if re.match(pattern, head)), None)


def first_bytes(path: Path, head: bytes, size: int) -> bytes:
    """The first `size` bytes of what the file holds, given its own first bytes."""
    if (opener := _opener(head)) is None:
        return head
    with opener(path, "rb") as file:
        return file.read(size)


def _check(unpacked: int, path: Path) -> None:
    limits.MODEL_BYTES.check(unpacked, f"Once decompressed, {path}")
    check_unpacked(unpacked, path.stat().st_size, path)


def check_archive(archive: zipfile.ZipFile, path: Path, before: int = 0) -> int:
    """The bytes unpacked so far, within the limits. Reading stops at an entry's declared size."""
    total = before + sum(entry.file_size for entry in archive.infolist())
    _check(total, path)
    return total


def all_bytes(path: Path, head: bytes) -> bytes:
    if (opener := _opener(head)) is None:
        return path.read_bytes()
    with opener(path, "rb") as file:
        # Measured before it is kept, so that a refusal costs no memory.
        while file.read(_CHUNK):
            _check(file.tell(), path)
        file.seek(0)
        return file.read()
