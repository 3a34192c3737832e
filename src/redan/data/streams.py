"""A text file's bytes: decompressed within the limits on size, and cut into chunks of whole lines."""

import codecs
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, TypeVar

import polars as pl

from redan.core import limits
from redan.core.compression import DAMAGE_ERRORS, SMALL_BYTES, check_unpacked, decompressor_for
from redan.core.errors import InputError, listing
from redan.core.limits import Limit

T = TypeVar("T")
R = TypeVar("R")
# Each thread of `map_ahead` holds a chunk in memory.
_MOST_AHEAD = 4
CHUNK_BYTES = 16 * 2**20
ZIP_MAGIC = b"PK\x03\x04"
# How much of a file's start is searched for a zero byte, which no UTF-8 text has.
_SNIFFED_BYTES = 4096


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    """Turn the failures of a missing, unreadable or damaged file into one message."""
    try:
        yield
    except (OSError, *DAMAGE_ERRORS, zipfile.BadZipFile, NotImplementedError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        raise InputError(f"{path} is damaged or cut short ({error}). Copy or export it again.") from error


def chunks(path: Path, most: Limit = limits.UNPACKED_BYTES, size: int | None = None) -> Iterator[bytes]:
    """A file's text, in pieces that each end with a line feed.

    A piece has about `size` bytes, by default `CHUNK_BYTES`. `most` limits the file's decompressed size.
    """
    unfinished_line: list[bytes] = []
    with read_errors(path):
        for number, block in enumerate(_blocks(path, most, size or CHUNK_BYTES)):
            if number == 0:
                _check_start(block, path)
                block = block.removeprefix(codecs.BOM_UTF8)
            end = block.rfind(b"\n") + 1
            if end:
                yield b"".join([*unfinished_line, memoryview(block)[:end]])
                unfinished_line = []
            unfinished_line.append(block[end:])
            limits.LINE_BYTES.check(sum(map(len, unfinished_line)), path)
    if any(unfinished_line):
        yield b"".join([*unfinished_line, b"\n"])


def decode(data: bytes) -> str:
    """UTF-8 as text. A stray byte, such as those in CICIDS2017's labels, becomes U+FFFD."""
    return data.decode(errors="replace")


def prefetch(items: Iterable[T]) -> Iterator[T]:
    """The same items, each made in a thread while the one before is used, unless Polars has one thread."""
    source = iter(items)
    if pl.thread_pool_size() == 1:
        yield from source
        return
    pool = ThreadPoolExecutor(1)
    try:
        coming = pool.submit(list, islice(source, 1))
        while made := coming.result():
            coming = pool.submit(list, islice(source, 1))
            yield made.pop()
    finally:
        # After an error the garbage collector may close this generator, in a thread that holds one of
        # `threading`'s own locks. Waiting there for the worker would deadlock.
        pool.shutdown(wait=False)


def map_ahead(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, on as many threads as Polars has, up to `_MOST_AHEAD`. Errors come in the items' order."""
    threads = min(pl.thread_pool_size(), _MOST_AHEAD)
    if threads == 1:
        yield from map(function, items)
        return
    source = iter(items)
    pool = ThreadPoolExecutor(threads)
    try:
        coming = deque(pool.submit(function, item) for item in islice(source, threads))
        while coming:
            coming[0].result()
            coming.extend(pool.submit(function, item) for item in islice(source, 1))
            yield coming.popleft().result()
    finally:
        # As in `prefetch`.
        pool.shutdown(wait=False)


def _blocks(path: Path, most: Limit, block_bytes: int) -> Iterator[bytes]:
    """The file's contents, decompressed if need be."""
    size = path.stat().st_size
    limits.DATA_BYTES.check(size, path)
    with path.open("rb") as file:
        head = file.peek(16)
        decompressor = _open_only_member if head.startswith(ZIP_MAGIC) else decompressor_for(head)
        if decompressor is None:
            yield from iter(lambda: file.read(block_bytes), b"")
            return
        stream = decompressor(file)
        unpacked = 0
        # Nothing is handed on until the expansion can be judged, so a decompression bomb is never parsed.
        held: list[bytes] = []
        while block := stream.read(block_bytes):
            unpacked += len(block)
            # A pipe has no size, and cannot tell how much of it has been read.
            packed = file.tell() if size else unpacked
            check_unpacked(unpacked, packed, path, most)
            held.append(block)
            if unpacked > SMALL_BYTES:
                # Waiting for the size that it will reach at this rate would fill the memory first.
                most.check(unpacked * size // packed, f"At the rate it unpacks, {path}")
                yield from held
                held = []
        yield from held


def _open_only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [
        name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")
    ]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise InputError(f"{file.name} is a spreadsheet that Redan does not read. Save it as .xlsx or CSV.")
    if len(names) != 1:
        raise InputError(
            f"{file.name} holds {len(names)} files ({listing(names, 3)}). Unpack it and give the folder."
        )
    try:
        return archive.open(names[0])
    except RuntimeError as error:
        raise InputError(f"Cannot open {file.name}: {error}. Unpack it yourself.") from error


def _check_start(block: bytes, path: Path) -> None:
    if b"\0" in block[:_SNIFFED_BYTES]:
        raise InputError(
            f"{path} is not UTF-8 text: it is UTF-16, or a binary format that Redan does not read. "
            "Save it as UTF-8 CSV, or as Parquet or NPZ. If it is the model, name it before the data."
        )
    if b"\n" not in block and b"\r" in block[:-1]:
        raise InputError(
            f"{path} ends its lines with a carriage return alone, as a Macintosh CSV file does. "
            "Save it as UTF-8 CSV, with LF or CRLF line ends."
        )
