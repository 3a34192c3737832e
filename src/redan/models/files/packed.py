"""Reading a model file through whichever compression it has, within the limits on size."""

import re
import zipfile
from pathlib import Path
from typing import IO

from redan.core import limits
from redan.core.compression import Decompressor, check_unpacked, decompressor_for

ZIP_MAGIC = b"PK\x03\x04"
# A zlib stream, which is joblib's default compression.
_ZLIB_MAGIC = rb"\x78[\x01\x5e\x9c\xda]"
_CHUNK_BYTES = 2**24


def first_bytes(path: Path, head: bytes, size: int) -> bytes:
    """The first `size` bytes of what the file holds, given its own first bytes in `head`."""
    decompress = _decompressor(head)
    if decompress is None:
        return head
    with path.open("rb") as file, decompress(file) as content:
        return content.read(size)


def all_bytes(path: Path, head: bytes) -> bytes:
    """All that the file holds, given its own first bytes in `head`."""
    decompress = _decompressor(head)
    if decompress is None:
        return path.read_bytes()
    with path.open("rb") as file, decompress(file) as content:
        # Measured before it is kept, so that a refusal costs no memory.
        while content.read(_CHUNK_BYTES):
            _check_size(content.tell(), path)
        content.seek(0)
        return content.read()


def check_archive(archive: zipfile.ZipFile, path: Path, unpacked_before: int = 0) -> int:
    """Refuse an archive that unpacks to too much, and otherwise give the bytes unpacked so far.

    The declared sizes can be trusted, since `zipfile` stops reading an entry at its declared size.
    """
    total = unpacked_before + sum(entry.file_size for entry in archive.infolist())
    _check_size(total, path)
    return total


def _decompressor(head: bytes) -> Decompressor | None:
    return _open_zlib if re.match(_ZLIB_MAGIC, head) else decompressor_for(head)


def _open_zlib(file: IO[bytes]) -> IO[bytes]:
    from joblib.compressor import BinaryZlibFile

    return BinaryZlibFile(file)


def _check_size(unpacked: int, path: Path) -> None:
    limits.MODEL_BYTES.check(unpacked, f"Once decompressed, {path}")
    check_unpacked(unpacked, path.stat().st_size, path)
