"""A file's bytes, decompressed within the limits and cut between lines."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

import polars as pl

from redan.core import limits
from redan.core.errors import InputError, listing
from redan.core.limits import Limit

T = TypeVar("T")
CHUNK_BYTES = 16 * 2**20
# Expansion is judged only past this size, since small files of real data pack very well.
SMALL_BYTES = 32 * 2**20
ZIP = b"PK\x03\x04"


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [
        name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")
    ]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise InputError(f"{file.name} is a spreadsheet. Save it as CSV.")
    if len(names) != 1:
        raise InputError(
            f"{file.name} holds {len(names)} files ({listing(names, 3)}). Unpack it and give the folder."
        )
    return archive.open(names[0])


_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    ZIP: _only_member,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the failures of a missing, unreadable or damaged file into one message."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        raise InputError(f"{path} is damaged or cut short ({error}). Copy or export it again.") from error


def check_unpacked(unpacked: int, packed: int, source: object, most: Limit = limits.UNPACKED_BYTES) -> None:
    most.check(unpacked, source)
    if unpacked > SMALL_BYTES:
        limits.EXPANSION.check(unpacked // max(packed, 1), source)


def _blocks(path: Path, most: Limit, step: int) -> Iterator[bytes]:
    size = path.stat().st_size
    limits.DATA_BYTES.check(size, path)
    with path.open("rb") as file:
        head = file.peek(16)
        unpack = next((unpack for magic, unpack in _UNPACKERS.items() if head.startswith(magic)), None)
        if unpack is None:
            yield from iter(lambda: file.read(step), b"")
            return
        try:
            stream = unpack(file)
        except RuntimeError as error:
            raise InputError(f"Cannot open {path}: {error}. Unpack it yourself.") from error
        unpacked, held = 0, []
        while block := stream.read(step):
            unpacked += len(block)
            packed = file.tell() if size else unpacked
            check_unpacked(unpacked, packed, path, most)
            # Nothing is handed on until the expansion can be judged, so a bomb is never parsed.
            held.append(block)
            if unpacked > SMALL_BYTES:
                # The size that it will reach at this rate: waiting for it would fill the memory first.
                most.check(unpacked * size // packed, f"At the rate it unpacks, {path}")
                yield from held
                held = []
        yield from held


def chunks(path: Path, most: Limit = limits.UNPACKED_BYTES, size: int | None = None) -> Iterator[bytes]:
    """The text in pieces that each end with a line feed."""
    pending: list[bytes | memoryview] = []
    old_mac = None
    with reading(path):
        for block in _blocks(path, most, size or CHUNK_BYTES):
            if old_mac is None:
                block = _checked_start(block, path)
                old_mac = b"\n" not in block and b"\r" in block[:-1]
            if old_mac:
                block = block.replace(b"\r", b"\n")
            end = block.rfind(b"\n") + 1
            if end:
                yield b"".join([*pending, memoryview(block)[:end]])
                pending = []
            pending.append(block[end:])
            limits.LINE_BYTES.check(sum(map(len, pending)), path)
    if any(pending):
        yield b"".join([*pending, b"\n"])


def _checked_start(block: bytes, path: Path) -> bytes:
    if b"\0" in block[:4096]:
        raise InputError(
            f"{path} is not UTF-8 text: it is UTF-16, or a binary format that Redan does not read. "
            "Save it as UTF-8 CSV, or as Parquet or NPZ. If it is the model, name it before the data."
        )
    return block.removeprefix(b"\xef\xbb\xbf")


def ahead(items: Iterable[T]) -> Iterator[T]:
    """The same items, each made while the one before is used, unless Polars is held to one thread."""
    source = iter(items)
    if pl.thread_pool_size() == 1:
        yield from source
        return
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(list, islice(source, 1))
        while made := coming.result():
            coming = pool.submit(list, islice(source, 1))
            yield made.pop()


def decode(data: bytes) -> str:
    return data.decode(errors="replace")
