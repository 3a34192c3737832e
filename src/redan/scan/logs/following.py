"""Following a growing log by name, through rotation and truncation, and from where an earlier run stopped."""

import glob
import gzip
import os
import stat
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import IO, BinaryIO, cast

from redan.core.compression import decompressor_for
from redan.core.errors import InputError
from redan.data.flows.sensors import SensorFormat
from redan.data.streams import read_errors
from redan.scan.logs.reading import (
    ENOUGH_LINES,
    PIECE_BYTES,
    ConnectionReader,
    FlowBatch,
    ReadCounts,
    log_text,
    unknown_protocols,
    unreadable_log,
)

# So many of the bytes last read tell whether a file is still the one that they came from.
_TAIL_BYTES = 256
# So much of a log's start shows its layout.
_HEAD_BYTES = 2**14
# The rest of a longer line is dropped, so that a file with no line ends cannot fill the memory.
_MAX_LINE_BYTES = 2**20
# How often a rotated file that is cut short is looked at again: for some minutes.
_MAX_LOOKS = 3000
_GZIP_MAGIC = b"\x1f\x8b"


@dataclass
class LogPosition:
    """How far a log has been read. A file is known by its contents, which survive a copy or compression."""

    # The end of the last whole line, and the bytes before it.
    offset: int = 0
    tail: bytes = b""
    # When the file had last been written to. None until it has been seen.
    modified: float | None = None
    # The lines that gave the layout. A log that is emptied under its writer does not repeat them.
    head: bytes = b""


def follow(
    path: Path, reader: ConnectionReader, position: LogPosition | None = None
) -> Iterator[list[FlowBatch] | None]:
    """The flows from `position` on, without end. None says that there is nothing new just now.

    At each yield, `position` is just past the flows given so far and those that wait in `reader.joiner`.
    """
    position = position or LogPosition()
    counts = reader.counts
    with read_errors(path):
        # A watch that resumes may find the log between its rotation and its next line.
        if (position.modified is None or path.exists()) and not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"Cannot follow {path}: it is not a plain file. Name the live conn.log.")
        before, waiting = replace(counts), reader.joiner.waiting
        for head in [position.head] if position.head else map(_head_of, _rotated(path)[-1:]):
            with suppress(InputError):
                list(chain(reader.feed(head), reader.finish()))
                position.head = head
        vars(counts).update(vars(before))
        reader.joiner.waiting = waiting
        reader.restart()

        for text in _new_text(path, position):
            if text is None:
                yield None
                continue
            starts_file = position.offset == len(text)
            if starts_file:
                reader.restart()
                text = text.removeprefix(BOM_UTF8)
            # A writer that keeps its offset in an emptied file leaves zeros before it.
            text = text.lstrip(b"\0")
            batches = list(reader.feed(text))
            if counts.unreadable >= ENOUGH_LINES and not counts.records:
                raise unreadable_log(path, counts)
            if counts.records >= ENOUGH_LINES and not counts.known_protocol:
                raise unknown_protocols(path)
            header_at = text.rfind(b"#fields") if b"#" in text else -1
            if starts_file or header_at >= 0:
                _remember_head(position, text[max(header_at, 0) :], reader.mapping)
            yield batches


def _remember_head(position: LogPosition, text: bytes, sensor: SensorFormat | None) -> None:
    """Keep the first lines of `text`, if they show a layout by themselves."""
    head = text[: text.rfind(b"\n", 0, _HEAD_BYTES) + 1]
    with suppress(InputError):
        list(ConnectionReader("", ReadCounts(), sensor=sensor).feed(head))
        position.head = head if head.strip() else position.head


def _head_of(path: Path) -> bytes:
    with suppress(InputError):
        return next(log_text(path, _HEAD_BYTES), b"")
    return b""


def _rotated(path: Path) -> list[Path]:
    """The log's earlier files, oldest first: beside it, and in the dated folders of zeekctl's archive."""
    name, stem = glob.escape(path.name), glob.escape(path.stem)
    files = {*path.parent.glob(f"{name}[.-][0-9]*"), *path.parent.glob(f"{stem}[.-][0-9]*")}
    files.update(path.absolute().parent.parent.glob(f"[0-9]*-[0-9]*-[0-9]*/{stem}.[0-9]*"))
    times = {}
    for file in files:
        with suppress(FileNotFoundError):
            times[file] = file.stat().st_mtime
    return sorted(times, key=lambda file: (times[file], file))


def _new_text(path: Path, position: LogPosition) -> Iterator[bytes | None]:
    """Whole lines, from one file after another. At each yield, `position` is past them."""
    failures = 0
    while True:
        try:
            missed = _missed_files(path, position)
            with path.open("rb", buffering=0) as file:
                # A copy counts before the live file, whose header alone may be like the last one's.
                was_copied = any(start for _, start in missed)
                if was_copied or not (position.offset and _has_tail(file, position)):
                    for rotated, start in missed:
                        yield from _rest_of(rotated, start, position)
                    position.offset, position.tail = 0, b""
                failures = 0
                yield from _until_replaced(path, file, position)
        except (FileNotFoundError, EOFError) as error:
            # In the midst of a rotation, the log may be gone and its copy half compressed.
            failures += isinstance(error, EOFError)
            if failures > _MAX_LOOKS:
                raise InputError(f"A rotated copy of {path} is cut short. Move it away.") from error
            yield None


def _missed_files(path: Path, position: LogPosition) -> list[tuple[Path, int]]:
    """The files that were rotated since `position` was reached, and where each one's unread lines start."""
    missed: list[tuple[Path, int]] = []
    for file in _rotated(path) if position.modified is not None else ():
        lead = file.stat().st_mtime - (position.modified or 0)
        if lead >= 0 and position.offset:
            with _opened(file) as stream:
                if _has_tail(stream, position):
                    # Any file before it has been read, and was only compressed later.
                    missed = [*(each for each in missed if each[1]), (file, position.offset)]
                    continue
        if lead > 0:
            missed.append((file, 0))
    return missed


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        # The usual reader of gzip cannot seek.
        decompress = gzip.open if file.peek().startswith(_GZIP_MAGIC) else decompressor_for(file.peek())
        yield cast(IO[bytes], decompress(file)) if decompress else file


def _rest_of(path: Path, start: int, position: LogPosition) -> Iterator[bytes]:
    """The lines of a rotated file from the offset `start` on."""
    with _opened(path) as stream:
        stream.seek(max(start - _TAIL_BYTES, 0))
        position.offset, position.tail = start, stream.read(min(start, _TAIL_BYTES))
        position.modified = path.stat().st_mtime
        while text := stream.read(PIECE_BYTES) + stream.readline(_MAX_LINE_BYTES):
            _pass(position, text)
            yield text if text.endswith(b"\n") else text + b"\n"


def _pass(position: LogPosition, text: bytes) -> None:
    position.offset += len(text)
    position.tail = (position.tail + text[-_TAIL_BYTES:])[-_TAIL_BYTES:]


def _has_tail(file: IO[bytes], position: LogPosition) -> bool:
    file.seek(position.offset - len(position.tail))
    return file.read(len(position.tail)) == position.tail


def _until_replaced(path: Path, file: BinaryIO, position: LogPosition) -> Iterator[bytes | None]:
    """As `_new_text`, until the open file is emptied, or `path` names another."""
    replaced = False
    while True:
        modified = os.fstat(file.fileno()).st_mtime
        file.seek(position.offset)
        block = file.read(_MAX_LINE_BYTES)
        # A file that was emptied may have grown past this offset again, so its size alone does not tell.
        if not _has_tail(file, position):
            return
        if position.offset == 0 and block.startswith(_GZIP_MAGIC):
            raise InputError(f"Cannot follow {path}: it is compressed. Leave out --follow.")
        position.modified = modified
        lines = block[: block.rfind(b"\n") + 1]
        if lines:
            _pass(position, lines)
            yield lines
        elif len(block) >= _MAX_LINE_BYTES:
            _pass(position, block)
        elif replaced:
            if block:
                _pass(position, block)
                yield block + b"\n"
            position.offset, position.tail, position.modified = 0, b"", None
            return
        else:
            # The old file is read once more after the pause, for what was written as it was renamed.
            replaced = _is_replaced(path, file)
            yield None


def _is_replaced(path: Path, file: BinaryIO) -> bool:
    """Whether the name now belongs to another file, to which the writer has moved."""
    try:
        new = path.stat()
    except FileNotFoundError:
        return False
    return new.st_size > 0 and not os.path.samestat(new, os.fstat(file.fileno()))
